"""A trainer of each framework that joins a run at step 8, and is saved at step 13 with a fragment in flight.

All rows of its data are alike, so the result doesn't depend on how a release of the framework shuffles. AdamW and the
default outer optimizer round differently from one processor to another, so the model is compared with a tolerance.
"""

import contextlib
import json
import logging
import shutil
import tempfile
import warnings
from pathlib import Path

import torch

import p2pavg
from tests.stored import fixtures, values_of, where
from tests.stored.loops import STREAMING

JOINED_AT, SAVED_AT, LAST_STEP = 8, 13, 24
RANKS = 2
OPTIONS = {"run_id": "run", "matchmaking_time": 0, **STREAMING}
ROW = {"x": torch.tensor([1.0, -0.5, 0.25, 2.0]), "labels": torch.tensor([3.0, -1.0])}


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        for each in self.parameters():
            torch.nn.init.zeros_(each)

    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


@contextlib.contextmanager
def earlier_peer(model):
    """Yields a function that makes the joiner's DHT, and one that ends this peer."""
    options = {"model": model, "batch_size": 2, "inner_optimizer": torch.optim.AdamW(model.parameters(), lr=0.05)}
    with p2pavg.DHT([], name="first") as dht, p2pavg.DiLoCoOptimizer(dht=dht, **options, **OPTIONS) as optimizer:
        for _ in range(JOINED_AT):
            optimizer.zero_grad()
            model(**ROW)["loss"].backward()
            optimizer.step()
        optimizer.finish()
        yield lambda: p2pavg.DHT(dht.get_visible_maddrs(), name="joiner"), optimizer.shutdown


class Framework:
    def store(self, folder):
        """Return how the unbroken run ends."""
        with earlier_peer(self.make_model()) as (dht, leave):
            return self._run(dht, leave, folder, resumes=False)

    def resume(self, folder):
        with p2pavg.DHT([]) as dht:
            return self._run(dht, lambda: None, folder, resumes=True)

    def _run(self, dht, leave, folder, *, resumes):
        model, diloco, seen = self.make_model(), self.callback(dht=dht, **OPTIONS), {"rates": []}

        def before_step(step):
            leave()
            if step == SAVED_AT:
                seen["start"] = where(diloco.optimizer)
            if step >= SAVED_AT:
                seen["rates"].append(diloco.optimizer.param_groups[0]["lr"])

        def on_begin():
            if resumes:  # its batches follow from its slot, which is another now, and the step at which it joined
                seen["seed"] = torch.initial_seed()

        torch.manual_seed(0)
        seen["step"] = self.train(model, diloco, on_begin, before_step, folder, resumes)
        return seen | {"end": where(diloco.optimizer), "model": values_of(model.state_dict())}


class Sharded(Framework):
    """On two ranks under FSDP2."""

    def store(self, folder):
        return self._on_ranks(super().store, folder, resumes=False)

    def resume(self, folder):
        return self._on_ranks(super().resume, folder, resumes=True)

    def _on_ranks(self, lead, folder, *, resumes):
        from tests.integrations.sharded import on_ranks

        def run():
            if torch.distributed.get_rank():
                self._run(None, lambda: None, folder, resumes=resumes)
            else:
                result.write_text(json.dumps(lead(folder)))

        with tempfile.TemporaryDirectory() as scratch:
            result = Path(scratch, "result.json")
            on_ranks(RANKS, run)
            return json.loads(result.read_text())


class Transformers(Framework):
    make_model = Net

    def callback(self, **options):
        from p2pavg.integrations.transformers import DiLoCoCallback

        return DiLoCoCallback(**options)

    def train(self, model, diloco, on_begin, before_step, folder, resumes):
        import transformers

        class Witness(transformers.TrainerCallback):
            def on_train_begin(self, *_, **__):
                on_begin()

            def on_step_begin(self, args, state, control, **_):
                before_step(state.global_step)

            def on_step_end(self, args, state, control, **_):
                control.should_save = state.global_step == SAVED_AT and not resumes

        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=LAST_STEP,
            per_device_train_batch_size=2,
            learning_rate=0.05,
            warmup_steps=3,
            save_strategy="no",
            fsdp=isinstance(self, Sharded) or None,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=[ROW] * 14, callbacks=[diloco, Witness])
        trainer.remove_callback(transformers.PrinterCallback)
        checkpoint = folder / f"checkpoint-{SAVED_AT}"
        trainer.train(str(checkpoint) if resumes else None)
        if not resumes and arguments.should_save:
            for each in [*checkpoint.glob("rng_state*"), checkpoint / "training_args.bin"]:
                each.unlink()  # they are large, and have nothing of p2pavg's
        return trainer.state.global_step


class ShardedTransformers(Sharded, Transformers):
    pass


class Lightning(Framework):
    def callback(self, **options):
        from p2pavg.integrations.lightning import DiLoCoCallback

        return DiLoCoCallback(**options)

    def make_model(self):
        from lightning import pytorch as pl

        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = Net()

            def forward(self, **batch):
                return self.net(**batch)

            def training_step(self, batch):
                return self(**batch)["loss"]

            def configure_optimizers(self):
                optimizer, schedulers = torch.optim.AdamW(self.parameters(), lr=0.05), torch.optim.lr_scheduler
                by_step = {"scheduler": schedulers.ExponentialLR(optimizer, 0.97), "interval": "step"}
                return [optimizer], [by_step, schedulers.StepLR(optimizer, 1, 0.5)]

        return Module()

    def train(self, model, diloco, on_begin, before_step, folder, resumes):
        from lightning import pytorch as pl

        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module="lightning")
        checkpoint = folder / "checkpoint.ckpt"

        class Witness(pl.Callback):
            def on_train_start(self, *_):
                on_begin()

            def on_train_batch_start(self, trainer, *_):
                before_step(trainer.global_step)

            def on_train_batch_end(self, trainer, *_):
                if trainer.global_step == SAVED_AT and not resumes:
                    trainer.save_checkpoint(checkpoint)

        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
        trainer = pl.Trainer(accelerator="cpu", max_epochs=LAST_STEP // 6, callbacks=[diloco, Witness()], **quiet)
        loader = torch.utils.data.DataLoader([ROW] * 12, 2, shuffle=True)
        trainer.fit(model, loader, ckpt_path=checkpoint if resumes else None)
        return trainer.global_step


FRAMEWORKS = {
    "transformers-fsdp2": ShardedTransformers(),  # first, since it forks
    "transformers": Transformers(),  # with the state in optimizer.pt
    "transformers-file": Transformers(),
    "lightning": Lightning(),
}


def check(program, name, scratch):
    """That it resumes each fixture of that name as its release did."""
    for stored, expected in fixtures(name):
        resumed = program.resume(shutil.copytree(stored, Path(scratch, *stored.parts[-2:])))
        for rounded in ("model", "rates"):
            torch.testing.assert_close(resumed.pop(rounded), expected.pop(rounded), rtol=1e-5, atol=1e-7)
        assert resumed == expected, (stored, resumed, expected)


def main(framework, folder):
    """tests/integrations/matrix.py calls this, in a process that has imported the framework anyway."""
    for name, program in FRAMEWORKS.items():
        if name.startswith(framework):
            check(program, name, folder)

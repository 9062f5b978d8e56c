"""An ordinary training script for each framework, with a callback that records what it did. `matrix.py` runs them."""

import hashlib
import json
import logging
import multiprocessing
import os
import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch

import p2pavg
from tests.devices import DEVICE

BATCH = 2
STEPS_PER_PASS = 7
WAIT_SECONDS = 600


def wait_for(condition, what):
    deadline = time.monotonic() + WAIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting for {what}")
        time.sleep(0.1)


def make_data(job):
    """With accumulation, a pass ends in a short step."""
    batches = (STEPS_PER_PASS - 1) * job.accumulation + 1
    x = torch.randn(batches * BATCH * job.ranks, 4, generator=torch.Generator().manual_seed(0))
    return [{"x": row, "labels": row.sum(), "index": index} for index, row in enumerate(x)]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
        self.seen, self.losses, self.dtypes = [], [], set()

    def forward(self, x, labels, index):
        output = self.layers(x).squeeze(1)
        loss = (output.float() - labels).square().mean()
        self.seen += index.tolist()
        self.losses.append(loss.item())
        self.dtypes.add(str(output.dtype))
        return {"loss": loss}


def digest(tensors):
    return hashlib.sha256(repr([each.tolist() for each in tensors]).encode()).hexdigest()[:12]


class Witness:
    """It also holds the trainer at the steps at which the others join or are killed."""

    def __init__(self, job, net):
        self.job, self.net, self.folder = job, net, Path(job.folder)
        self.rank = int(os.environ.get("RANK", "0"))
        self.rates, self.logged, self.callbacks = {}, [], []

    def make_callbacks(self, kind):
        if (job := self.job).seed:
            options = {"run_id": "run", "num_inner_steps": 4, "matchmaking_time": 0.1, **job.options}
            self.callbacks.append(kind(dht=lambda: p2pavg.DHT(job.seed, name=job.name), **options))
        return self.callbacks

    def mark(self, what):
        (self.folder / f"{self.job.name}.{what}").touch()

    def before_step(self, step, optimizer):
        if step not in self.rates and len(self.rates) < 2:  # steps take so little that a run might end without a peer
            self.mark(what := "stepped" if self.rates else "joined")
            wait_for(lambda: all((self.folder / f"{each}.{what}").exists() for each in self.job.company), "the others")
        if step == self.job.hold_at:
            self.mark("held")
            wait_for((self.folder / self.job.gate).exists, self.job.gate)
        elif self.job.hold_at is not None and step > self.job.hold_at:
            self.mark("went-on")
        if step == self.job.die_at:
            self.mark("dying")
            time.sleep(WAIT_SECONDS)
        self.rates[step] = optimizer.param_groups[0]["lr"]

    def report(self, step, checkpoint):
        last = self.callbacks[0].optimizer.last_round if self.callbacks else None
        report = {
            "step": step,
            "weights": digest(self.net.parameters()),
            "checkpoint": digest(checkpoint[name] for name in self.net.state_dict()) if checkpoint else None,
            "rates": self.rates,
            "logged": self.logged,
            "round": last and {"peers": last.num_peers, "samples": last.global_batch, **last.metrics},
            "seen": self.net.seen,
            "losses": self.net.losses,
            "dtypes": sorted(self.net.dtypes),
        }
        (self.folder / f"{self.job.name}.{self.rank}.json").write_text(json.dumps(report))


def train_with_transformers(job):
    import transformers
    from safetensors.torch import load_file

    from p2pavg.integrations.transformers import DiLoCoCallback

    witness, output = Witness(job, Net()), Path(job.folder, job.name)

    class Recorder(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            witness.before_step(state.global_step, optimizer)

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == job.stop_at

        def on_log(self, *_, logs, **__):
            witness.logged += [(logs["loss"], len(witness.net.losses))] if "loss" in logs else []

    arguments = transformers.TrainingArguments(
        output,
        use_cpu=DEVICE.type == "cpu",
        num_train_epochs=3,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=job.accumulation,
        bf16=job.bf16,
        learning_rate=0.02,
        lr_scheduler_type="cosine",
        warmup_steps=3,
        logging_steps=1,
        save_steps=5,
        dataloader_num_workers=job.workers,
        disable_tqdm=True,
    )
    callbacks = [*witness.make_callbacks(DiLoCoCallback), Recorder]
    trainer = transformers.Trainer(witness.net, arguments, train_dataset=make_data(job), callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=job.resume and str(output / f"checkpoint-{job.resume}"))
    last = output / f"checkpoint-{trainer.state.global_step}" / "model.safetensors"
    witness.report(trainer.state.global_step, load_file(last) if witness.rank == 0 and last.exists() else None)


def train_with_lightning(job):
    from lightning import pytorch as pl

    from p2pavg.integrations.lightning import DiLoCoCallback

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    witness, output = Witness(job, Net()), Path(job.folder, job.name)
    pl.seed_everything(0)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = witness.net

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            optimizer, schedulers = torch.optim.AdamW(self.parameters(), lr=0.02), torch.optim.lr_scheduler
            by_step = schedulers.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
            by_pass = schedulers.StepLR(optimizer, 1, 0.5)
            return [optimizer], [{"scheduler": by_step, "interval": "step"}, by_pass]

        def on_train_batch_start(self, *_):
            witness.before_step(self.global_step, self.trainer.optimizers[0])

        def on_train_batch_end(self, *_):
            self.trainer.should_stop |= self.global_step == job.stop_at

    saving = pl.callbacks.ModelCheckpoint(output, "{step}", every_n_train_steps=3, save_top_k=-1)
    trainer = pl.Trainer(
        accelerator=DEVICE.type,
        devices=job.ranks,
        max_epochs=3,
        accumulate_grad_batches=job.accumulation,
        precision="bf16-mixed" if job.bf16 else None,
        gradient_clip_val=1.0,
        callbacks=[*witness.make_callbacks(DiLoCoCallback), saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(make_data(job), BATCH, shuffle=True, num_workers=job.workers)
    trainer.fit(Module(), loader, ckpt_path=job.resume and output / f"step={job.resume}.ckpt")
    last = output / f"step={trainer.global_step}.ckpt"
    saved = torch.load(last, weights_only=True)["state_dict"] if witness.rank == 0 and last.exists() else {}
    witness.report(trainer.global_step, {name.removeprefix("net."): each for name, each in saved.items()})


def main(text):
    job = SimpleNamespace(**json.loads(text))
    multiprocessing.set_start_method("fork", force=True)  # for a loader's workers, as in a script of its own
    torch.set_num_threads(1)
    torch.manual_seed(job.init)
    {"transformers": train_with_transformers, "lightning": train_with_lightning}[job.framework](job)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])

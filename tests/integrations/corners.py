"""Refusals, interruptions and odd settings, each on a lone peer. `matrix.py` calls this."""

import contextlib
import itertools
import logging
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import p2pavg
from p2pavg.integrations.attachment import Attachment
from p2pavg.optim.engine.driver import Driver
from p2pavg.run.keeping.listing import list_runs
from tests.integrations.trainers import BATCH, Net, digest, make_data

DATA = make_data(SimpleNamespace(accumulation=1, ranks=1))
OPTIONS = {"run_id": "run", "num_inner_steps": 4, "matchmaking_time": 0}
_runs = itertools.count()


def options(run_id=None):
    """Of a new run, unless it is named."""
    return OPTIONS | {"run_id": run_id or f"run {next(_runs)}"}


def states(dht, *run_ids):
    runs = [dht._service.run(lambda it, each=each: list_runs(it, each, 5))[0] for each in run_ids]
    return [(each.state, each.epoch) for each in runs]


@contextlib.contextmanager
def reported(*kinds):
    """The swarm is told of just those failures."""
    with mock.patch.object(Driver, "on_failure", autospec=True, side_effect=Driver.on_failure) as told:
        yield
    assert [type(each.args[1]) for each in told.call_args_list] == list(kinds)


def check_arguments(kind, dht):
    with pytest.raises(TypeError, match=r"DiLoCoCallback\(\) got an unexpected keyword argument 'inner_steps'"):
        kind(dht=dht, inner_steps=3, **OPTIONS)
    with pytest.raises(TypeError, match="takes no inner_optimizer"):
        kind(dht=dht, inner_optimizer=torch.optim.SGD, **OPTIONS)
    with pytest.raises(TypeError, match=r"dht must be a p2pavg\.DHT"):
        kind(dht="127.0.0.1:7000", **OPTIONS)


def check_transformers(dht, folder):
    import transformers

    from p2pavg.integrations.transformers import DiLoCoCallback
    from tests.integrations import configs, folders, saves

    check_arguments(DiLoCoCallback, dht)
    folders.check(folder)
    configs.check(folder)
    saves.check(folder / "saves")

    class Interrupt(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 6:
                raise KeyboardInterrupt

    def make(*others, run_id=None, dht=dht, **settings):
        torch.manual_seed(0)
        settings = {"max_steps": 11, "save_steps": 5, "per_device_train_batch_size": BATCH, **settings}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **settings)
        callbacks = [DiLoCoCallback(dht=dht, num_fragments=2, overlap_steps=2, **options(run_id)), *others]
        return transformers.Trainer(Net(), arguments, train_dataset=DATA, eval_dataset=DATA, callbacks=callbacks)

    (unbroken := make(run_id="over")).train()
    with pytest.raises(p2pavg.MatchmakingException, match=r"it has finished, .* no trainer or seed serves it"):
        make(run_id="over").train()
    lone = make(dht=lambda: p2pavg.DHT([]))
    with pytest.raises(ValueError, match=r"would train alone.* P2PAVG_INITIAL_PEERS"):
        lone.train()
    with reported(FloatingPointError):
        try:
            (failing := make()).compute_loss = mock.Mock(side_effect=FloatingPointError)
            failing.train()
        except FloatingPointError:  # which is no failure of the second try's
            make(max_steps=1).train()
    with reported(), pytest.raises(KeyboardInterrupt):
        make(Interrupt, run_id="resumed").train()
    for step in (5, 11):  # with a fragment in flight, and after the end
        (resumed := make(run_id="resumed")).train(str(folder / f"checkpoint-{step}"))
        assert (resumed.state.global_step, digest(resumed.model.parameters())) == (
            11,
            digest(unbroken.model.parameters()),
        )

    class TimeLimit(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 3

    make(TimeLimit, run_id="out of time").train()
    early = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
    make(transformers.EarlyStoppingCallback(1, 1e9), run_id="converged", **early).train()
    assert states(dht, "out of time", "converged") == [("stopped", 1), ("finished", 1)]

    best = make(eval_strategy="steps", eval_steps=5, load_best_model_at_end=True, greater_is_better=True)
    best.train()
    assert best.state.best_global_step == 5
    assert digest(best.model.parameters()) != digest(unbroken.model.parameters())

    class Pretend(transformers.TrainerCallback):
        """None of these gets as far as this on CPUs."""

        def on_train_begin(self, *_, **__):
            setattr(*change)

    for words in ("DeepSpeed", "FSDP1", "FSDP on XLA", "pipeline parallelism"):
        (unfit := make()).callback_handler.callbacks.insert(0, Pretend())
        change = {
            "DeepSpeed": (unfit, "is_deepspeed_enabled", True),
            "FSDP1": (unfit, "is_fsdp_enabled", True),
            "FSDP on XLA": (unfit, "is_fsdp_xla_enabled", True),
        }.get(words, (unfit.model, "config", SimpleNamespace(distributed_config=SimpleNamespace(pp_size=2))))
        with pytest.raises(ValueError, match=f"doesn't work with {words}"):
            unfit.train()

    class Renamed(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            del changed._initial_global_step

    (changed := make()).callback_handler.callbacks.insert(0, Renamed())
    with pytest.raises(RuntimeError, match=r"Trainer\._initial_global_step, which transformers 5\.\S+ has changed"):
        changed.train()


def check_lightning(dht, folder):
    from lightning import pytorch as pl

    from p2pavg.integrations.lightning import DiLoCoCallback

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    check_arguments(DiLoCoCallback, dht)

    class Module(pl.LightningModule):
        fail_at = None

        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            if self.global_step == self.fail_at:
                raise FloatingPointError
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(DATA, BATCH, shuffle=True, generator=torch.Generator().manual_seed(0))

    def fit(module, *others, loader=None, **settings):
        diloco._options |= options()
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
        trainer = pl.Trainer(accelerator="cpu", max_steps=8, callbacks=[diloco, *others], **quiet, **settings)
        trainer.fit(module, loader)
        return trainer

    diloco = DiLoCoCallback(dht=dht, **OPTIONS)
    with reported(FloatingPointError), mock.patch.object(Module, "fail_at", 2), pytest.raises(FloatingPointError):
        fit(Module())
    assert not diloco.optimizer.is_alive()

    batches = list(torch.utils.data.DataLoader(DATA * 3, 3))
    fit(Module(), loader=iter(batches)).save_checkpoint(folder / "after.ckpt")  # no length, and no batch size
    assert diloco.optimizer.last_round.global_batch == 4 * 3
    assert torch.load(folder / "after.ckpt", weights_only=True)["callbacks"]["DiLoCoCallback"]["outer"]["state"]

    class Validated(Module):
        def validation_step(self, batch):
            self.log("loss", 0.0, batch_size=BATCH)

        def val_dataloader(self):
            return self.train_dataloader()

    for stopper, state in [
        (pl.callbacks.LambdaCallback(on_train_batch_end=lambda it, *_: setattr(it, "should_stop", True)), "stopped"),
        (pl.callbacks.EarlyStopping("loss", stopping_threshold=1), "finished"),
    ]:
        fit(Validated(), stopper, val_check_interval=2)
        assert states(dht, diloco.optimizer.run_id) == [(state, 1)]

    fit(first := Module(), reload_dataloaders_every_n_epochs=1)
    with mock.patch.object(Attachment, "salt", 1):
        fit(later := Module(), reload_dataloaders_every_n_epochs=1)
    assert later.net.seen[-BATCH:] != first.net.seen[-BATCH:]  # from the second pass, and so from a new loader

    with mock.patch.object(pl.Trainer, "current_epoch", 0), pytest.raises(RuntimeError, match="counters, which lightn"):
        fit(Module())

    with pytest.raises(ValueError, match="GradientAccumulationScheduler"):
        fit(Module(), pl.callbacks.GradientAccumulationScheduler({0: 2}))
    (manual := Module()).automatic_optimization = False
    with pytest.raises(ValueError, match="manual optimization"):
        fit(manual)


def main(framework, folder):
    with p2pavg.DHT([]) as dht:
        {"transformers": check_transformers, "lightning": check_lightning}[framework](dht, Path(folder))

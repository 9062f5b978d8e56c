"""A lone trainer of each framework, whose run an owner gives orders about. `matrix.py` calls this.

A run has 21 steps, in epochs of 4, and is rolled back to step 4. Its score falls with each step, but is far worse after
the rollback. So a best checkpoint or an early stopper that remembered the undone history would show.
"""

import contextlib
import functools
import io
import itertools
import os
import sys
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch

import p2pavg
from p2pavg import cli
from p2pavg.integrations.attachment import Attachment, _Counter
from p2pavg.run.keeping import scribe
from p2pavg.run.keeping.inquiry import inquire
from p2pavg.run.keeping.messages import Inquiry
from tests.examples import frameworks_program
from tests.integrations.corners import reported, states
from tests.integrations.trainers import BATCH, Net, digest, wait_for
from tests.seed.loopback import keeping_seed

TOTAL, TARGET = 21, 4
KEY = (Path(__file__).parents[1] / "fixtures" / "swarm-v1.key").read_text().strip()
RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
IS_FIRST_RANK = RANK == 0
_runs = itertools.count()


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(list(arguments)) == 0
    return output.getvalue().strip()


def assert_secret(folder, secret, error=""):
    """A checkpoint of torch's is a zip file, whose members might be compressed."""
    contents = {"the error": error.encode()}
    for file in filter(Path.is_file, Path(folder).rglob("*")):
        contents[file] = file.read_bytes()
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                contents |= {file / name: archive.read(name) for name in archive.namelist()}
    assert len(contents) > 2
    assert not [name for name, data in contents.items() if secret[-40:].encode() in data]


@contextlib.contextmanager
def captured_output(path):
    """Of the descriptors, since loggers hold streams of their own."""
    with path.open("w") as file, contextlib.ExitStack() as stack:
        for stream in (sys.stdout, sys.stderr):
            stack.callback(os.close, saved := os.dup(stream.fileno()))
            stack.callback(os.dup2, saved, stream.fileno())
            stack.callback(stream.flush)
            os.dup2(file.fileno(), stream.fileno())
        yield


class Run:
    """Each `train` is a start of the script. Its `events` happen once each, before the step of their number."""

    def __init__(self, folder, owner, *, passes=3, accumulation=1):
        self.id, self.owner, self.passes, self.accumulation = f"run {next(_runs)}", owner, passes, accumulation
        self.folder, self.dht = folder / self.id, p2pavg.DHT
        rows = TOTAL // passes * accumulation * BATCH * RANKS
        x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(0))
        self.data = [{"x": row, "labels": row.sum(), "index": index} for index, row in enumerate(x)]
        self.rates, self.steps, self.earlier_steps = {}, [], []

    def train(self, events=(), *, resume=None, **settings):
        self.earlier_steps += self.steps
        self.events, self.steps = {TARGET: self.await_snapshot, **dict(events)}, []
        options = {"run_id": self.id, "num_inner_steps": 4, "matchmaking_time": 0}
        self.diloco, self.net = self.callback(dht=self.dht, **options), Net()
        self.fit(resume, **settings)

    def before_step(self, step, rate):
        if event := self.events.pop(step, None):
            event()
        self.steps.append(step)
        assert self.rates.setdefault(step, rate) == rate

    def score(self, step):
        return 100.0 * self.diloco.optimizer.rollbacks - step

    def await_snapshot(self):
        def ask(kademlia):
            return inquire(kademlia, Inquiry(self.id), 5)

        if IS_FIRST_RANK:
            wait_for(lambda: any(it.lineage.epoch for _, it in self.owner._service.run(ask).snapshots()), "a snapshot")

    def roll_back(self):
        """It returns once a live trainer has heard."""
        if IS_FIRST_RANK:
            command("rollback", f"--run-id={self.id}", "--epoch=1")
            if self.diloco.optimizer.is_alive():
                wait_for(lambda: self.diloco.optimizer._stepper._bridge._driver._orders.latest, "the order")

    @contextlib.contextmanager
    def rolled_back_in_finish(self):
        orders, end = [self.roll_back], _Counter.end

        def late_end(optimizer, **options):
            while orders:
                orders.pop()()
            end(optimizer, **options)

        with mock.patch.object(_Counter, "end", late_end):
            yield

    def is_listed_as(self, state):
        return not IS_FIRST_RANK or states(self.owner, self.id)[0][0] == state

    def check_end(self, undone):
        """`undone` are the steps before the rollback."""
        assert self.steps == [*undone, *range(TARGET, TOTAL)], self.steps
        assert self.trainer_step() == self.diloco.optimizer.global_step == TOTAL
        assert self.is_listed_as("finished")
        self.check_framework()


class Transformers(Run):
    def callback(self, **options):
        from p2pavg.integrations.transformers import DiLoCoCallback

        return DiLoCoCallback(**options)

    def trainer_step(self):
        return self.trainer.state.global_step

    def last_checkpoint(self):
        from transformers.trainer_utils import get_last_checkpoint

        return get_last_checkpoint(self.folder)

    def stop(self, *, converged=False):
        if converged:  # at the next evaluation
            self.stopper.early_stopping_patience = 0
        self.trainer.control.should_training_stop = not converged

    def fit(self, resume, *, stream=None, **settings):
        import transformers

        with mock.patch.dict(sys.modules, dict.fromkeys(["IPython", "IPython.display"], mock.Mock())):
            from transformers.utils.notebook import NotebookProgressCallback
        run, notebook, terminal = self, NotebookProgressCallback(), transformers.ProgressCallback()
        notebook.on_evaluate = notebook.on_prediction_step = lambda *_, **__: None

        class Witness(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, optimizer, **_):
                run.before_step(state.global_step, optimizer.param_groups[0]["lr"])

            def on_step_end(self, args, state, control, **_):
                assert not IS_FIRST_RANK or terminal.training_bar.n == state.global_step
                assert notebook.training_tracker.last_value <= state.global_step + 1

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return stream()

        settings = {"save_total_limit": 2, "max_steps": TOTAL if stream else -1, **settings}
        arguments = transformers.TrainingArguments(
            self.folder,
            use_cpu=True,
            num_train_epochs=self.passes,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=self.accumulation,
            logging_steps=3,
            eval_strategy="steps",
            eval_steps=6,
            save_steps=6,
            metric_for_best_model="score",
            greater_is_better=False,
            load_best_model_at_end=True,
            disable_tqdm=True,
            accelerator_config={"dispatch_batches": False},  # or Accelerate raises for an empty pass
            **settings,
        )
        self.stopper = transformers.EarlyStoppingCallback(2)
        self.trainer = transformers.Trainer(
            self.net,
            arguments,
            train_dataset=Stream() if stream else self.data,
            eval_dataset=self.data[:2],
            compute_metrics=lambda _: {"score": self.score(self.trainer_step())},
            callbacks=[self.diloco, self.stopper, notebook, terminal, Witness],
        )
        self.trainer.train(resume)

    def check_framework(self):
        state = self.trainer.state
        assert (state.best_global_step, state.best_metric) == (TOTAL, 100 - TOTAL)
        assert state.best_model_checkpoint == self.last_checkpoint() == str(self.folder / f"checkpoint-{TOTAL}")
        assert [each["step"] for each in state.log_history if "loss" in each][-6:] == [6, 9, 12, 15, 18, 21]
        assert [each["step"] for each in state.log_history if "eval_score" in each][-4:] == [6, 12, 18, 21]
        assert {each.name for each in self.folder.glob("checkpoint-*")} == {"checkpoint-18", "checkpoint-21"}
        undone = [*self.earlier_steps, *self.steps[: TARGET - TOTAL]]
        assert bool(list(self.folder.glob("_undone-1/checkpoint-*/model.safetensors"))) == (max(undone) >= 6)


class Lightning(Run):
    def callback(self, **options):
        from p2pavg.integrations.lightning import DiLoCoCallback

        return DiLoCoCallback(**options)

    def trainer_step(self):
        return self.trainer.global_step

    def last_checkpoint(self):
        return self.best.last_model_path

    def stop(self, *, converged=False):
        self.stopper.stopping_threshold = 1e9 if converged else None
        self.trainer.should_stop = True

    def fit(self, resume, *, stream=None, bar="TQDMProgressBar", at_pass_end=True, **settings):
        from lightning import pytorch as pl

        warnings.filterwarnings("ignore", module="lightning")
        run, per_pass = self, TOTAL // self.passes
        self.logged, self.validated, self.bar = [], [], []

        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = run.net

            def training_step(self, batch):
                self.log("loss", loss := self.net(**batch)["loss"])
                return loss

            def validation_step(self, _):
                run.validated.append(self.global_step)
                self.log("score", run.score(self.global_step), batch_size=1)

            def configure_optimizers(self):
                optimizer, schedulers = torch.optim.AdamW(self.parameters(), lr=0.02), torch.optim.lr_scheduler
                by_step = {"scheduler": schedulers.CosineAnnealingLR(optimizer, TOTAL), "interval": "step"}
                return [optimizer], [by_step, *([] if stream else [schedulers.StepLR(optimizer, 1, 0.5)])]

            def on_train_batch_start(self, _, index):
                if index % run.accumulation == 0:
                    run.before_step(self.global_step, self.trainer.optimizers[0].param_groups[0]["lr"])
                    run.bar.append((self.current_epoch, index // run.accumulation))
                    if (shown := getattr(self.trainer.progress_bar_callback, "_train_progress_bar", None)) is not None:
                        assert shown.desc.startswith(f"Epoch {self.current_epoch}") or resume or not IS_FIRST_RANK

        class Logger(pl.loggers.CSVLogger):
            def log_metrics(self, metrics, step):
                run.logged += [step + 1] * ("loss" in metrics)
                super().log_metrics(metrics, step)

        class Stream:
            def __iter__(self):
                rows = stream()
                while batch := list(itertools.islice(rows, BATCH)):
                    yield torch.utils.data.default_collate(batch)

        saver = functools.partial(pl.callbacks.ModelCheckpoint, self.folder)
        self.best = saver("best-{step}", "score", save_top_k=2, save_last=True, save_on_train_epoch_end=at_pass_end)
        self.regular = saver("{step}", every_n_train_steps=6, save_top_k=-1)
        self.stopper = pl.callbacks.EarlyStopping("score", patience=1, strict=False)
        self.trainer = pl.Trainer(
            accelerator="cpu",
            devices=RANKS,
            accumulate_grad_batches=self.accumulation,
            callbacks=[self.diloco, self.best, self.regular, self.stopper, getattr(pl.callbacks, bar)()],
            logger=Logger(self.folder),
            log_every_n_steps=3,
            num_sanity_val_steps=0,
            enable_model_summary=False,
            **{"max_epochs": self.passes, "max_steps": TOTAL if stream else -1, **settings},
        )
        loader = Stream() if stream else torch.utils.data.DataLoader(self.data, BATCH, shuffle=True)
        self.trainer.fit(Module(), loader, torch.utils.data.DataLoader([0]), ckpt_path=resume)
        self.places = None if stream or resume else [divmod(each, per_pass) for each in self.steps]

    def check_framework(self):
        assert self.places in (None, self.bar), self.bar
        assert self.trainer.current_epoch <= self.passes or self.trainer.max_epochs == -1
        assert (self.validated[-1], self.best.best_model_score) == (TOTAL, 100 - TOTAL)
        assert min(self.best.best_k_models.values()) > 0
        assert self.logged[-6:] == [6, 9, 12, 15, 18, 21] or not IS_FIRST_RANK, self.logged
        saved = torch.load(self.best.best_model_path, weights_only=True)["state_dict"]
        assert digest(saved.values()) == digest(self.net.parameters())
        for step in (6, 12, 18):  # the undone ones have stayed
            saves = self.earlier_steps.count(step) + self.steps.count(step)
            assert len(list(self.folder.glob(f"step={step}[.-]*"))) == saves, step


def live(make, at=14, settings=(), **options):
    run = make(**options)
    run.train({at: run.roll_back}, **dict(settings))
    run.check_end(range(at + 1))


def in_finish(make, settings=(), **options):
    with (run := make(**options)).rolled_back_in_finish():
        run.train(**dict(settings))
    run.check_end(range(TOTAL))


def resumed(make, stop_at=None, settings=(), **options):
    """From a checkpoint of the undone history, by default its last."""
    run = make(**options)
    run.train({stop_at: run.stop}, **dict(settings))
    run.roll_back()
    run.train(resume=run.last_checkpoint(), **dict(settings))
    run.check_end([])


def back_for_another_reason(make):
    """As on taking a lineage that has more work and fewer steps. The best checkpoint stays."""
    (run := make(passes=1)).score = lambda step: -len(run.steps)
    with mock.patch.object(Attachment, "take_rollback", return_value=False):
        run.train({14: run.roll_back})
    assert (run.steps, run.is_listed_as("finished")) == ([*range(15), *range(TARGET, TOTAL)], True)


def resumed_at_the_end(make):
    """With no rollback, there is nothing to do."""
    (run := make()).train()
    weights = digest(run.net.parameters())
    run.train(resume=run.last_checkpoint())
    assert (run.steps, run.trainer_step(), digest(run.net.parameters())) == ([], TOTAL, weights)
    assert run.is_listed_as("finished")


def stopped_at_once(make):
    """A notebook's bar raises if training ends two steps after it began, as it may after a join or a rollback."""
    (run := make()).train({1: run.stop})
    assert (run.trainer_step(), run.is_listed_as("stopped")) == (2, True)


def after_a_time_limit(make):
    with (run := make()).rolled_back_in_finish():
        run.train({13: run.stop})
    assert (run.trainer_step(), run.is_listed_as("stopped")) == (TARGET, True)


def after_converging(make):
    """Lightning has left its loop by then."""
    run = make()
    raises = pytest.raises(p2pavg.MatchmakingException, match="Start this trainer again")
    with run.rolled_back_in_finish(), raises if isinstance(run, Lightning) else contextlib.nullcontext():
        run.train({12: functools.partial(run.stop, converged=True)})
    assert run.is_listed_as("stopped" if isinstance(run, Lightning) else "finished")


def out_of_data(make, settings=()):
    """It has enough for an unbroken run, and can be read only once."""
    run = make(passes=1)
    rows = iter(run.data)
    words = r"hasn't finished, and is at step 10\. Start this trainer"
    with reported(p2pavg.MatchmakingException), pytest.raises(p2pavg.MatchmakingException, match=words):
        run.train({14: run.roll_back}, stream=lambda: rows, **dict(settings))
    assert run.is_listed_as("stopped")
    run.train(stream=lambda: iter(run.data), **dict(settings))
    assert (run.steps, run.is_listed_as("finished")) == (list(range(10, TOTAL)), True)


def revoked(make):
    def revoke():
        if IS_FIRST_RANK:
            command("revoke", name)
            wait_for(lambda: not run.diloco.optimizer.is_alive(), "the revocation")

    run = make()
    if IS_FIRST_RANK:
        address, invitation = command("invite", name := f"guest of {run.id}").split("/key/")
        run.dht = functools.partial(p2pavg.DHT, initial_peers=[address], swarm_key=invitation)
    with pytest.raises(p2pavg.ShutdownError if IS_FIRST_RANK else p2pavg.AllreduceException, match="revoked") as caught:
        run.train({7: revoke})
    assert run.steps[-1] == 7
    if IS_FIRST_RANK:
        assert_secret(run.folder.parent, invitation, str(caught.value))


def check(kind, make):
    live(make)
    in_finish(make, passes=1)
    resumed(make)
    back_for_another_reason(make)
    out_of_data(make)
    stopped_at_once(make)
    revoked(make)


def check_widely(kind, make):
    for passes, accumulation in itertools.product((1, 3), (1, 3)):
        options = {"passes": passes, "accumulation": accumulation}
        for at in (5, 6, 20):
            live(make, at, **options)
        in_finish(make, **options)
        for stop_at in (None, 12):
            resumed(make, stop_at, **options)
    live(make, passes=TOTAL)  # to the end of a pass
    for scenario in (resumed_at_the_end, after_a_time_limit, after_converging):
        scenario(make)
    variants = [{"max_steps": TOTAL}]
    if kind is Lightning:
        variants += [{"max_steps": TOTAL, "max_epochs": -1}, {"at_pass_end": False}, {"bar": "RichProgressBar"}]
        out_of_data(make, {"max_epochs": -1})
    else:  # a scheduler that remembered the undone scores would cut the rate
        variants += [{"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}]
    for settings, scenario, passes in itertools.product(variants, (live, in_finish, resumed), (1, 3)):
        scenario(make, settings=settings, passes=passes)


def check_ranks(kind, make):
    for scenario in (live, in_finish, resumed, revoked):
        scenario(make)


def check_sharded(kind, make):
    for scenario in (live, in_finish, resumed):
        scenario(make, settings={"fsdp": True})


@contextlib.contextmanager
def closed_seed(path):
    """Yields its address, which ends in the key."""
    with contextlib.ExitStack() as stack:
        with mock.patch.dict(os.environ, P2PAVG_SWARM_KEY=KEY):
            address = stack.enter_context(keeping_seed(path))
        yield f"{address}/key/{KEY}"


def train(framework, folder, checks):
    kind, owner = {"transformers": Transformers, "lightning": Lightning}[framework], None
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(scribe, "PACE_SECONDS", 0.05))  # for which each snapshot would wait
        if IS_FIRST_RANK:
            os.environ["P2PAVG_INITIAL_PEERS"] = stack.enter_context(closed_seed(folder / "seed"))
            owner = stack.enter_context(p2pavg.DHT())
        globals()[checks](kind, functools.partial(kind, folder, owner))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


def main(framework, folder, checks="check"):
    """Whatever it runs, the key is in none of the files that this leaves, and not in its output."""
    output = Path(folder, f"output.{RANK}")
    try:
        with captured_output(output), mock.patch.object(frameworks_program, "keeping_seed", closed_seed):
            if checks == "examples":
                frameworks_program.main(framework, folder)
            else:
                train(framework, Path(folder), checks)
    except BaseException:
        print(output.read_text()[-3000:], file=sys.stderr)
        raise
    assert_secret(folder, KEY)


if __name__ == "__main__":
    main(*sys.argv[1:])

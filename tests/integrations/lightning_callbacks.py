"""Lightning's own callbacks and schedulers beside p2pavg's, on peers that are threads. `matrix.py` calls this."""

import concurrent.futures
import copy
import functools
import itertools
import logging
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from lightning import pytorch as pl
from lightning.pytorch import callbacks as stock
from lightning.pytorch.tuner import Tuner
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, IterableDataset

import p2pavg
from p2pavg.integrations.lightning import DiLoCoCallback
from tests.integrations.ordered import closed_seed, command
from tests.integrations.trainers import digest, wait_for

BATCH, PER_PASS, PASSES = 4, 6, 4
TOTAL, WAIT_SECONDS = PER_PASS * PASSES, 120
_runs = itertools.count()


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Net(pl.LightningModule):
    def __init__(self, job):
        super().__init__()
        generator = torch.Generator().manual_seed(job.init)
        self.backbone = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh())
        self.head = torch.nn.Linear(8, 1)
        for each in self.parameters():
            torch.nn.init.normal_(each, std=0.5, generator=generator)
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)
        self.batch_size, self.lr, self.rates, self.job = BATCH, 0.02, {}, lambda: job

    def train_dataloader(self):
        job = self.job()
        rows = torch.randn(job.batches * BATCH, 4, generator=torch.Generator().manual_seed(job.data))
        return DataLoader(Rows(rows) if job.streams else rows, self.batch_size)

    def val_dataloader(self):
        return DataLoader([0])

    def on_train_batch_start(self, *_):
        self.job().events.pop(self.global_step, lambda: None)()
        self.rates[self.global_step] = [float(each["lr"]) for each in self.trainer.optimizers[0].param_groups]

    def training_step(self, batch):
        loss = (self.head(self.backbone(batch)) - batch.sum(1, keepdim=True)).square().mean()
        return loss * (torch.inf if self.global_step in self.job().overflows else 1)

    def on_train_batch_end(self, *_):
        with torch.no_grad():
            self.teacher.weight.lerp_(self.head.weight, 0.1)

    def validation_step(self, _):
        self.log("score", float(self.job().score(self.global_step)), batch_size=1)

    def configure_optimizers(self):
        trained = [each for each in self.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=self.lr, fused=self.job().fused)
        return [optimizer], self.job().schedule(self, optimizer)


class Job:
    """A script. `events` happen once each, before the step of their number."""

    batches, data, init, streams, overflows, fused = PER_PASS, 0, 0, False, (), None

    def __init__(self, folder, *callbacks, settings=(), options=(), **changes):
        self.folder, self.callbacks, self.events = folder / str(next(_runs)), callbacks, {}
        self.settings, self.options, self.score, self.schedule = dict(settings), dict(options), float, lambda *_: []
        vars(self).update(changes)

    def fit(self, run_id=None, checkpoint=None, place=0, **options):
        """Without a `run_id` there is no callback."""
        callbacks = list(self.callbacks)
        if run_id:
            options = {"run_id": run_id, "num_inner_steps": 4, "matchmaking_time": 0.1, **self.options, **options}
            self.diloco = DiLoCoCallback(dht=functools.partial(p2pavg.DHT), **options)  # another for each peer
            callbacks.insert(place, self.diloco)
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        settings = {"max_epochs": PASSES, "num_sanity_val_steps": 1, "default_root_dir": self.folder, **self.settings}
        self.net, self.trainer = Net(self), pl.Trainer(accelerator="cpu", callbacks=callbacks, **quiet, **settings)
        self.trainer.fit(self.net, ckpt_path=checkpoint)
        return self

    @property
    def state(self):
        return digest(self.net.state_dict().values())

    @property
    def last_checkpoint(self):
        return self.trainer.checkpoint_callback.best_model_path


def new_run():
    return f"run {next(_runs)}"


def saved_state(path):
    return digest(torch.load(path, weights_only=True)["state_dict"].values())


def together(first, second, *, joins_at=0, place=0):
    """They end at one step, with one model. The first is a step ahead, or they start at once."""
    run_id, held, joined = new_run(), threading.Event(), threading.Event()
    options = {"place": place, **({} if joins_at else {"expected_peers": 2})}
    if joins_at:
        first.events[joins_at] = lambda: (held.set(), joined.wait(WAIT_SECONDS))
        second.events[joins_at + 1] = joined.set
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        running = [pool.submit(first.fit, run_id, **options)]
        wait_for(lambda: held.is_set() or not joins_at or running[0].done(), "the first peer")
        running.append(pool.submit(second.fit, run_id, **options))
        running[1].add_done_callback(lambda _: joined.set())
    for each in running:
        each.result()
    assert (first.trainer.global_step, first.state) == (second.trainer.global_step, second.state)
    assert first.diloco.optimizer.last_round.num_peers == 2
    return first, second


def follows(job, plain):
    assert job.net.rates.items() <= plain.net.rates.items(), (job.net.rates, plain.net.rates)


def stopped_at(job, step, run_id):
    """Return its checkpoint."""
    job.events[step - 1] = lambda: setattr(job.trainer, "should_stop", True)
    job.callbacks += (saver := stock.ModelCheckpoint(job.folder, every_n_train_steps=step),)
    job.fit(run_id)
    return saver.best_model_path


def rolled_back(job, step):
    """To step 4."""
    run_id = new_run()

    def await_snapshot():
        wait_for(
            lambda: '"epoch": 1' in command("runs", f"--run-id={run_id}", "--json").partition("snapshots")[2], "it"
        )

    def roll_back():
        command("rollback", f"--run-id={run_id}", "--epoch=1")
        wait_for(lambda: job.diloco.optimizer._stepper._bridge._driver._orders.latest, "the order")

    job.events = {4: await_snapshot, step: roll_back}
    job.fit(run_id)
    assert (job.diloco.optimizer.rollbacks, job.trainer.global_step) == (1, TOTAL)
    return job


def weight_averages(folder):
    def make(**changes):
        return Job(folder, stock.EMAWeightAveraging(decay=0.9, update_starting_at_epoch=1), **changes)

    streaming = {"num_fragments": 2, "overlap_steps": 1}
    for place, joins_at, options in [(0, 0, {}), (1, 9, {}), (1, 9, streaming)]:
        peers = together(
            make(options=options), make(data=1, init=joins_at, options=options), joins_at=joins_at, place=place
        )
        assert {saved_state(each.last_checkpoint) for each in peers} == {peers[0].state}
    plain = make().fit().net.head.weight
    torch.testing.assert_close(make().fit(new_run()).net.head.weight, plain)
    checkpoint = stopped_at(make(), 9, new_run())
    torch.testing.assert_close(make().fit(new_run(), checkpoint).net.head.weight, plain)
    rolled_back(make(), 14)


def teacher(folder):
    first, _ = together(Job(folder), Job(folder, data=1), joins_at=9)
    with p2pavg.DHT() as dht:
        pulled = p2pavg.fetch_model(dht, first.diloco.optimizer.run_id)
    assert torch.equal(pulled.tensors["teacher.weight"], first.net.teacher.weight)


def finetuning(folder):
    def make(at=1, **changes):
        unfreezing = stock.BackboneFinetuning(at, lambda _: 1.5)
        return Job(folder, unfreezing, schedule=lambda _, it: [schedulers.StepLR(it, 1, 0.8)], **changes)

    plain = make().fit()
    for joins_at, batches in [(0, PER_PASS), (13, PER_PASS), (2, 4)]:
        for each in together(make(), make(data=1, batches=batches), joins_at=joins_at, place=1):
            follows(each, plain)
    for step in (3, 6, 15):
        checkpoint = stopped_at(make(), step, new_run())
        follows(resumed := make().fit(new_run(), checkpoint), plain)
        torch.testing.assert_close(resumed.net.backbone[0].weight, plain.net.backbone[0].weight)
    follows(rolled_back(make(0), 14), make(0).fit())
    with pytest.raises(ValueError, match="BackboneFinetuning counts passes"):
        Job(folder, stock.BackboneFinetuning(1), streams=True).fit(new_run())


def lengths(folder):
    def by_estimate(net, optimizer):
        total = net.trainer.estimated_stepping_batches
        parts = [schedulers.LinearLR(optimizer, total_iters=2), schedulers.LambdaLR(optimizer, lambda n: 1 - n / total)]
        by_step = {"scheduler": schedulers.SequentialLR(optimizer, parts, [2]), "interval": "step"}
        return [by_step]

    def by_loader(net, optimizer):
        cycle = schedulers.OneCycleLR(optimizer, 0.1, epochs=PASSES, steps_per_epoch=len(net.train_dataloader()))
        return [{"scheduler": cycle, "interval": "step"}]

    def by_pass(net, optimizer):
        return [schedulers.CosineAnnealingLR(optimizer, net.trainer.max_epochs)]

    for schedule, batches in itertools.product([by_estimate, by_pass], [4, 9]):
        peers = together(*(Job(folder, schedule=schedule, batches=n) for n in (PER_PASS, batches)), joins_at=5)
        plain = Job(folder, schedule=schedule).fit()
        assert peers[0].trainer.global_step == TOTAL
        for each in peers:
            follows(each, plain)
            assert each.trainer.max_epochs == PASSES
    by_steps = {"schedule": lambda _, it: [schedulers.StepLR(it, 1, 0.5)], "settings": {"max_steps": 15}}
    first, second = together(*(Job(folder, batches=each, **by_steps) for each in (PER_PASS, 4)))
    assert list(first.net.rates.items())[4:] == list(second.net.rates.items())[4:]
    assert first.diloco.optimizer.adoptions + second.diloco.optimizer.adoptions == 1  # which brings the pass's length
    with pytest.raises(ValueError, match=rf"OneCycleLR was made for a trainer .* max_steps={TOTAL}"):
        together(Job(folder, schedule=by_loader), Job(folder, schedule=by_loader, batches=4), joins_at=5)
    with pytest.raises(ValueError, match="CosineAnnealingLR counts passes"):
        Job(folder, schedule=by_pass, streams=True).fit(new_run())
    limited = Job(folder, schedule=by_pass, streams=True, settings={"limit_train_batches": PER_PASS}).fit(new_run())
    follows(limited, Job(folder, schedule=by_pass).fit())

    checkpoint = Job(folder, schedule=by_estimate).fit(run_id := new_run()).last_checkpoint
    longer = {"schedule": by_estimate, "settings": {"max_epochs": PASSES + 2}}
    follows(Job(folder, **longer).fit(run_id, checkpoint), Job(folder, **longer).fit())


def unknown_lengths(folder):
    for options, batches in itertools.product([{}, {"num_fragments": 2}], [(4, 9), (6, 9), (5, 9), (5, 5)]):
        settings = {"streams": True, "options": options, "settings": {"max_epochs": 3}}
        peers = together(*(Job(folder, batches=each, **settings) for each in batches))
        assert 0 <= peers[0].trainer.global_step - 3 * batches[0] <= (0 if batches[0] == batches[1] else 8)
        assert len({saved_state(each.last_checkpoint) for each in peers}) == 1


def early_stops(folder):
    def make(score, **settings):
        stopper = stock.EarlyStopping("score", patience=1)
        return Job(folder, stopper, score=score, settings={"max_epochs": 8, **settings})

    for settings, latest in [({}, 16), ({"val_check_interval": 3}, 8), ({"min_epochs": 3}, 20)]:
        first, second = together(make(float, **settings), make(lambda step: -step, **settings))
        assert first.trainer.global_step == latest
        assert saved_state(first.last_checkpoint) == saved_state(second.last_checkpoint)
    assert make(float).fit(new_run()).trainer.global_step == make(float).fit().trainer.global_step


def best_checkpoints(folder):
    def make(best, *others):
        saver = stock.ModelCheckpoint(folder / new_run(), monitor="score")
        return Job(folder, saver, *others, data=best, score=lambda step: abs(step - best))

    for bests, others in [((6, 18), []), ((24, 24), []), ((24, 24), [stock.EMAWeightAveraging])]:
        peers = together(*(make(each, *(kind() for kind in others)) for each in bests))
        (state,) = {saved_state(each.last_checkpoint) for each in peers}
        assert (state == peers[0].state) == (bests[0] == TOTAL)
        for each in peers:
            each.trainer.validate(each.net, ckpt_path="best", verbose=False)
        assert peers[0].state == peers[1].state


def plateaus(folder):
    def plateau(_, optimizer):
        return [{"scheduler": schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0), "monitor": "score"}]

    def make(*callbacks, **changes):
        return Job(folder, *callbacks, schedule=plateau, settings={"max_epochs": 6}, **changes)

    for callbacks in ([], [stock.BackboneFinetuning]):
        made = [[kind(1) for kind in callbacks] for _ in range(2)]
        first, second = together(make(*made[0]), make(*made[1], score=lambda step: -step), joins_at=21)
        follows(second, first)
        assert first.net.rates[35][0] < first.net.rates[21][0] < 0.02
    follows(make().fit(new_run()), make().fit())
    with pytest.raises(ValueError, match="ReduceLROnPlateau in step on all peers together with StepLR"):
        Job(folder, schedule=lambda *it: [*plateau(*it), schedulers.StepLR(it[1], 1)]).fit(new_run())


def overflows(folder):
    def make(**changes):
        def schedule(_, optimizer):
            return [{"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "step"}]

        scaling = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))
        return Job(folder, schedule=schedule, settings={"plugins": [scaling]}, **changes)

    for fused in (None, True):
        first, second = together(make(fused=fused), make(fused=fused, overflows=(2, 3, 11)))
        assert first.net.rates == second.net.rates
        assert sum(first.diloco.optimizer.ledger.values()) == (2 * TOTAL - 3) * BATCH


def tuners_and_refusals(folder):
    for refused in (
        stock.StochasticWeightAveraging(0.1),
        stock.ModelPruning("l1_unstructured"),
        stock.LearningRateFinder(),
    ):
        with pytest.raises(ValueError, match=f"doesn't work with {type(refused).__name__}"):
            Job(folder, refused).fit(new_run())
    finders = [stock.BatchSizeFinder(init_val=2, max_trials=trials) for trials in (1, 2)]
    first, second = together(*(Job(folder, each) for each in finders), joins_at=1)
    assert first.net.batch_size < second.net.batch_size

    job = Job(folder).fit(new_run())
    diloco = DiLoCoCallback(dht=p2pavg.DHT, run_id=new_run(), num_inner_steps=4, matchmaking_time=0)
    trainer = pl.Trainer(max_steps=5, callbacks=[diloco], default_root_dir=folder, enable_progress_bar=False)
    Tuner(trainer).lr_find(net := Net(job), num_training=30)
    trainer.fit(net)
    assert diloco.optimizer.global_step == 5


def changing_passes(folder):
    for later in (2, 3), (9, 9):
        jobs = [Job(folder, settings={"reload_dataloaders_every_n_epochs": 1}) for _ in later]
        for job, batches in zip(jobs, later, strict=True):
            job.events[2] = functools.partial(setattr, job, "batches", batches)
        together(*jobs)


def second_fit(folder):
    job = Job(folder).fit(new_run())
    job.trainer.fit_loop.max_epochs = 2 * PASSES
    job.trainer.fit(job.net)
    assert job.diloco.optimizer.global_step == 2 * TOTAL


CHECKS = [
    *(weight_averages, teacher, finetuning, lengths, unknown_lengths, changing_passes, second_fit),
    *(early_stops, best_checkpoints, plateaus, overflows, tuners_and_refusals),
]


def main(framework, folder, *only):
    if framework != "lightning":
        return
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    with closed_seed(Path(folder, "seed")) as address, pytest.MonkeyPatch.context() as patch:
        patch.setenv("P2PAVG_INITIAL_PEERS", address)
        patch.setattr("p2pavg.run.keeping.scribe.PACE_SECONDS", 0.05)
        for check in CHECKS:
            if not only or check.__name__ in only:
                check(Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])

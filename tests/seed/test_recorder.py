"""A seed keeps its runs' histories: through a restart, a full disk and damage, and until a run is forgotten."""

import errno
import os
import sqlite3
from contextlib import closing

import pytest
import trio
from msgspec.structs import replace

from p2pavg.diagnose.diagnosis import Survey
from p2pavg.diagnose.history_format import MAX_POINTS
from p2pavg.diagnose.monitor import ASK_SECONDS, Monitor
from p2pavg.run.keeping import ordering
from p2pavg.seed import folder, recorder, room
from tests.dht import swarm
from tests.dht.swarm import KEY, guest
from tests.diagnose.scenes import look
from tests.seed.seeds import Seed
from tests.seed.test_orders import as_owner
from tests.sim.learners import add_learner
from tests.sim.world import simulated

CALM = {"key": KEY, "peer_timeout": 60}


async def start(world, path, run_id="run"):
    seed = await Seed(world, path, records=True, **CALM).start()
    await trio.sleep(0.5)
    return seed, await add_trainer(world, run_id)


async def add_trainer(world, run_id="run"):
    learner = await add_learner(world, run_id=run_id, pace=3, **CALM)
    learner.begin(learner.train, 10_000)
    await trio.sleep(35)
    return learner


def monitor_of(seed):
    return Monitor(Survey([swarm.address_of(seed.host)], KEY))


def rows(path):
    with closing(sqlite3.connect(path / folder.DATABASE)) as database:
        return database.execute("SELECT count(*) FROM history").fetchone()[0]


@simulated
async def test_a_killed_seed_loses_no_point_and_draws_no_line_through_its_absence(world, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_PARTS", 2)
    seed, learner = await start(world, tmp_path)
    before = seed.recorder.histories()
    assert (len(before["run"].times), rows(tmp_path)) == (4, 2)
    seed.kill()
    await trio.sleep(100)
    await seed.start()
    assert seed.recorder.histories() == before
    await trio.sleep(45)
    (history,) = seed.recorder.histories().values()
    assert (history.peers[:6], history.changes) == ((1, 1, 1, 1, None, 1), before["run"].changes)

    learner.process.kill()
    await seed.restart()
    await trio.sleep(80)
    (history,) = (await look(world, monitor_of(seed))).history
    assert (history.peers[-1], [each.joined for each in history.changes]) == (0, [True, False])
    assert history.epochs[-1] == learner.opt.local_epoch
    streams = []
    world.on_send = lambda *_: streams.append(None)
    await trio.sleep(100)
    assert streams == []  # with no trainers it doesn't crawl


@pytest.mark.parametrize("run_id", ["run", "a\nb"])
@simulated
async def test_forgetting_a_run_takes_its_history_from_the_seed_and_from_a_watcher(world, tmp_path, run_id):
    seed, learner = await start(world, tmp_path, run_id)
    assert (await look(world, monitor := monitor_of(seed))).history
    await learner.process.exit()
    await trio.sleep(200)
    await seed.restart()
    await as_owner(world, ordering.forget, run_id, 5)
    assert (await look(world, monitor)).history == ()
    await trio.sleep(2)
    assert rows(tmp_path) == 0
    began = seed.host.wall_time()
    await add_trainer(world, run_id)
    await seed.restart()
    (history,) = seed.recorder.histories().values()
    assert history.times[0] > began


@simulated
async def test_a_run_that_has_died_is_no_error_once_it_is_forgotten(world, tmp_path):
    seed, learner = await start(world, tmp_path)
    monitor = monitor_of(seed)

    async def gone():
        views = [await seed.peer.process.run(seed.recorder.diagnose), await look(world, monitor)]
        return [[each.kind for each in view.findings].count("run_gone") + len(view.runs) for view in views]

    learner.process.kill()
    await trio.sleep(200)
    assert await gone() == [2, 2]
    await as_owner(world, ordering.forget, "run", 5)
    await trio.sleep(ASK_SECONDS)
    assert await gone() == [0, 0]


@simulated
async def test_a_watcher_doesnt_take_the_restart_of_a_seed_with_no_folder_for_the_forgetting_of_a_dead_run(world):
    seed, learner = await start(world, None)
    learner.process.kill()
    await trio.sleep(200)
    assert (await look(world, monitor := monitor_of(seed))).history
    await seed.restart()
    await trio.sleep(ASK_SECONDS)
    assert [each.kind for each in (await look(world, monitor)).findings] == ["run_gone"]


@pytest.mark.parametrize("fault", ["no folder", "nearly full", "full"])
@simulated
async def test_without_a_disk_the_history_is_still_told_and_is_written_once_there_is_room(
    world, tmp_path, monkeypatch, caplog, fault
):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patches:
        patches.setattr(
            folder.Folder, *(("save_history", refuse) if fault == "full" else ("free_bytes", lambda _: 1e6))
        )
        seed, learner = await start(world, None if fault == "no folder" else tmp_path)
        learner.process.kill()
        await trio.sleep(30)
        (history,) = (await look(world, monitor_of(seed))).history
        assert (history.peers, caplog.text.count("histories can't be written")) == ((1, 1, 1, 1, 0), bool(seed.path))
    await trio.sleep(15)
    await seed.restart()
    assert list(seed.recorder.histories().values()) == [history] * bool(seed.path)


@simulated
async def test_a_damaged_part_costs_only_itself(world, tmp_path, caplog):
    seed, _ = await start(world, tmp_path)
    seed.kill()
    with closing(sqlite3.connect(tmp_path / folder.DATABASE)) as database, database:
        database.execute("UPDATE history SET part = x'c1' WHERE rowid = 2")
    await seed.start()
    assert (len(seed.recorder.histories()["run"].times), caplog.text.count("is damaged")) == (3, 1)


@simulated
async def test_a_history_that_is_malformed_or_a_guests_isnt_taken(world, tmp_path, caplog):
    seed, _ = await start(world, tmp_path)
    (good,) = seed.recorder.histories().values()
    many = MAX_POINTS + 1
    long = {"times": tuple(range(many)), **dict.fromkeys(["epochs", "generations", "peers"], (1,) * many)}
    for changes in (
        {"run_id": "another"},
        {"generations": ()},
        {"peers": (-1.0,) * len(good.times)},
        {**long, "samples_per_second": (1,) * many, "lines": ()},
    ):
        seed.peer.dht.reporter.histories = lambda changes=changes: {"run": replace(good, **changes)}
        diagnosis = await look(world, monitor_of(seed))
        assert (diagnosis.history, len(diagnosis.runs)) == ((), 1)
    assert caplog.text.count("gave no history of 'run'") == 4

    seed.peer.dht.reporter.histories = None
    other = await Seed(world, None, records=True, name="ana", key=guest(world, "ana")).start(seed.peer)
    other.peer.dht.reporter.histories = lambda: {"run": good}
    assert (await look(world, monitor_of(other))).history == ()


@simulated
async def test_a_watcher_goes_on_with_a_seeds_history_when_that_has_lost_it(world):
    seed, _ = await start(world, None)
    (first,) = (await look(world, monitor := monitor_of(seed))).history
    await trio.sleep(ASK_SECONDS)
    await seed.restart()
    await trio.sleep(ASK_SECONDS)
    (later,) = (await look(world, monitor)).history
    assert later.times[:-1] == first.times


@simulated
async def test_the_snapshot_before_a_spike_isnt_thinned_away(world, tmp_path):
    def train(epoch, loss):
        while learner.opt.local_epoch < epoch:
            learner.step()
            learner.opt.log_metrics({"loss": loss - learner.steps / 1000})

    seed = await Seed(world, tmp_path, records=True, **CALM).start()
    learner = await add_learner(world, pace=10, num_inner_steps=1, **CALM)
    await learner.do(train, 10, 1.0)
    await learner.do(train, 22, 5.0)
    (spike,) = seed.recorder.marks("run")
    entries = seed.keeper.store.entries["run"]
    assert 8 <= spike.epoch < 10
    assert [each.served.lineage.epoch for each in room.thinned(entries)] == [spike.epoch]

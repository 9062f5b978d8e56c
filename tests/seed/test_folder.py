"""A seed's folder: who may use it, what a crash or a full disk leaves of it, and which snapshots stay."""

import errno
import itertools
import os
import shutil
import sqlite3
import stat
from contextlib import closing

import pytest
import torch
import trio

from p2pavg.run.keeping.messages import Served
from p2pavg.run.lineage import Lineage, Tally
from p2pavg.seed import room
from p2pavg.seed.folder import DATABASE, Entry, Folder, FolderRefusedError, open_folder
from tests.optim.trainers import flat
from tests.seed.seeds import Seed, add_reader, fetch, runs
from tests.sim.learners import add_learner, train
from tests.sim.world import simulated, until


def contents(path):
    return {each: (each.stat().st_mode, each.is_file() and each.read_bytes()) for each in [path, *path.rglob("*")]}


async def keep(world, seed, epoch, **options):
    """A trainer takes the seed's state, trains to that epoch and leaves."""
    learner = await add_learner(world, pace=0, **options)
    await train([learner], epoch)
    await learner.do(learner.opt.shutdown)
    return learner


def test_a_folder_that_another_seed_is_using_is_refused_and_untouched(tmp_path):
    with open_folder(tmp_path):
        (tmp_path / "snapshots" / "under way.draft").write_text("half")
        before = contents(tmp_path)
        with pytest.raises(FolderRefusedError, match=f"another seed is using {tmp_path}"), open_folder(tmp_path):
            pass
        assert contents(tmp_path) == before


@pytest.mark.parametrize(("fault", "words"), [("later", "of version 4, and this p2pavg reads 3"), ("junk", "Move it")])
def test_a_later_or_damaged_folder_is_refused_and_untouched(tmp_path, fault, words):
    with open_folder(tmp_path):
        (tmp_path / "snapshots" / "theirs.draft").write_text("half")
    with closing(sqlite3.connect(tmp_path / DATABASE)) as database:
        database.execute("PRAGMA user_version = 4")
    if fault == "junk":
        (tmp_path / DATABASE).write_text("not a database" * 100)
    before = contents(tmp_path)
    with pytest.raises(FolderRefusedError, match=words), open_folder(tmp_path):
        pass
    assert contents(tmp_path) == before


@simulated
async def test_only_its_user_can_read_it_and_a_run_id_is_never_a_path(world, tmp_path):
    (path := tmp_path / "deep" / "seed").mkdir(0o755, parents=True)
    seed = await Seed(world, path).start()
    await keep(world, seed, 1, run_id=(run_id := "../../x/\0'; DROP TABLE records; --"))
    await seed.restart()
    assert seed.epochs(run_id) == [1]
    assert {each.name for each in tmp_path.rglob("*") if not each.is_relative_to(path)} == {"deep"}
    assert [each for each in [path, *path.rglob("*")] if stat.S_IMODE(each.stat().st_mode) & 0o077] == []


@pytest.mark.parametrize("loss", ["the database", "its last write"])
@simulated
async def test_whole_snapshots_that_arent_listed_are_listed_at_the_start(world, tmp_path, loss):
    seed = await Seed(world, tmp_path / "seed").start()
    await keep(world, seed, 1)
    shutil.copy(seed.path / DATABASE, tmp_path / "earlier")
    last = await keep(world, seed, 2)
    seed.kill()
    (seed.path / "snapshots" / "cut.draft").write_text("half")
    (seed.path / DATABASE).unlink()
    if loss == "its last write":
        shutil.copy(tmp_path / "earlier", seed.path / DATABASE)
    last.process.kill()
    await seed.start()
    assert (seed.epochs(), sorted(seed.path.glob("snapshots/*"))) == ([1, 2], sorted(seed.files()))
    assert [(each.state, each.epoch) for each in await runs(await add_reader(world))] == [("stopped", 2)]


@pytest.mark.parametrize("noticed", ["beforehand", "at a write", "at the sync", "by the database"])
@simulated
async def test_a_full_disk_loses_nothing_and_the_seed_goes_on(world, tmp_path, monkeypatch, caplog, noticed):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    seed = await Seed(world, tmp_path).start()
    await keep(world, seed, 1)
    second = await keep(world, seed, 2)
    with monkeypatch.context() as patches:
        faults = {
            "beforehand": (Folder, "free_bytes", lambda _: 1000),
            "at a write": (os, "pwrite", refuse),
            "at the sync": (os, "fsync", refuse),
            "by the database": (Folder, "_write", refuse),
        }
        patches.setattr(*faults[noticed])
        await keep(world, seed, 3)
        assert "hasn't kept epoch 3" in caplog.text
        assert (seed.epochs(), sorted(tmp_path.glob("snapshots/*"))) == ([1, 2], sorted(seed.files()))
        assert list(seed.keeper.unkept()) == ["run"]
        got = await fetch(await add_reader(world))
        assert torch.equal(flat(got.tensors.values()), second.parameters)
    await keep(world, seed, 4)
    await seed.restart()
    assert seed.epochs() == [1, 2, 4]


@simulated
async def test_room_is_made_from_old_snapshots_and_never_from_a_runs_newest(world, tmp_path, caplog):
    seed = await Seed(world, tmp_path).start()
    await keep(world, seed, 1)
    seed.keeper.store.room = int(2.6 * seed.files()[0].stat().st_size)
    await keep(world, seed, 2)
    await keep(world, seed, 1, run_id="other")
    assert (seed.epochs(), seed.epochs("other")) == ([2], [1])
    await keep(world, seed, 3)
    assert (seed.epochs(), seed.epochs("other")) == ([2], [1])
    assert "doesn't fit in its room" in caplog.text


@pytest.mark.parametrize("on_disk", [True, False])
@simulated
async def test_a_seed_without_room_keeps_the_record_and_nobody_waits_for_it(world, tmp_path, caplog, on_disk):
    seed = await Seed(world, tmp_path if on_disk else None, room=0 if on_disk else None).start()
    await train([learner := await add_learner(world)], 2)
    began = trio.current_time()
    await learner.do(learner.opt.shutdown)
    assert (trio.current_time() - began < 1, caplog.messages, seed.keeper.unkept()) == (True, [], {})
    learner.process.kill()
    await seed.restart()
    assert [each.epoch for each in await runs(await add_reader(world))] == [2] * on_disk


@simulated
async def test_a_seed_at_its_limit_of_runs_says_so(world, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("p2pavg.seed.store.MAX_RUNS", 1)
    seed = await Seed(world, tmp_path).start()
    await keep(world, seed, 1)
    await keep(world, seed, 1, run_id="one more")
    await until(seed.keeper.unkept, 1)
    assert (list(seed.keeper.store.records), "it takes no more runs" in caplog.text) == (["run"], True)


def entry(number, birth=b"birth", samples=None, saved=None):
    lineage = Lineage(b"root", b"%d" % number, number, work=Tally(number, samples or number), birth=birth)
    return Entry(str(number), "run", number, Served(lineage, size=10, saved=saved or number))


def test_older_snapshots_are_kept_ever_more_thinly():
    kept = []
    for number in range(1, 1001):
        kept.append(entry(number))
        kept = [each for each in kept if each not in room.thinned(kept)]
    ages = [1000 - each.number for each in reversed(kept)]
    assert ages[:4] == [0, 1, 2, 3]
    assert len(ages) < 25
    assert ages[-1] > 500
    assert all(older <= 2 * newer for newer, older in itertools.pairwise(ages[1:]))


@pytest.mark.parametrize("birth", [b"birth", b"false"])
@pytest.mark.parametrize(("fitting", "pause"), [(100, 0.01), (100, 5), (6, 0.01), (6, 1)])
def test_a_flood_of_snapshots_leaves_one_from_shortly_before_it(birth, fitting, pause):
    honest = [entry(number, saved=300 * number) for number in range(1, 24)]
    began, kept = honest[-1].served.saved, []
    for each in [*honest, *(entry(23 + count, birth, saved=began + pause * count) for count in range(1, 401))]:
        going = room.make_room(kept, 10, 10 * fitting)
        kept = [*(it for it in kept if it not in going), each]
        going = room.thinned(kept)
        kept = [it for it in kept if it not in going]
    assert began - max(each.served.saved for each in kept if each in honest) <= 300 + 400 * pause
    assert len(kept) < 30


def test_the_best_snapshot_and_an_earlier_runs_newest_are_never_deleted():
    entries = [entry(1, b"earlier"), entry(2), entry(3, samples=99), entry(4), entry(5)]
    assert [each.number for each in room.make_room(entries, 10, 40)] == [2, 4]
    assert [each.number for each in room.make_room(entries, 10, 50)] == [2]
    assert room.make_room(entries, 10, 39) is None


def test_the_default_room_is_half_of_what_is_free_and_never_less_than_is_kept():
    assert (room.default_room([entry(1)], 990), room.default_room([entry(1)], 0)) == (500, 10)


@simulated
async def test_a_disk_that_fails_for_a_while_costs_no_snapshot(world, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    seed = await Seed(world, tmp_path).start()
    await keep(world, seed, 1)
    last, joiner = await keep(world, seed, 2), await add_learner(world, seed=3)
    with monkeypatch.context() as patches:
        patches.setattr(os, "pread", fail)
        joiner.begin(joiner.opt.load_state_from_peers)
        await trio.sleep(10)
    await until(lambda: not joiner.busy, 70)
    assert (joiner.error, seed.epochs()) == (None, [1, 2])
    assert joiner.position.current.head == last.position.current.head


def test_a_file_that_cant_be_read_doesnt_keep_a_seed_from_its_folder(tmp_path, caplog):
    (tmp_path / "snapshots" / "odd.snapshot").mkdir(parents=True)
    (tmp_path / "snapshots" / "junk.snapshot").write_text("junk")
    with open_folder(tmp_path) as folder:
        assert (folder.entries, caplog.text.count("won't be served")) == ([], 2)

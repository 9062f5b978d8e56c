"""A seed's folder of each version opens whole. `expected.json` beside it has what its trainers and `runs` had."""

import json
import shutil
import sqlite3

import msgspec
import pytest
import torch

from p2pavg.dht.join import JoinError
from p2pavg.diagnose.diagnosis import Survey
from p2pavg.diagnose.monitor import Monitor
from p2pavg.net.access.text import read_key
from p2pavg.optim.reading import Reader
from p2pavg.run.orders import orders_of
from p2pavg.seed.folder import HistoryPart, open_folder
from tests.dht.swarm import address_of, guest
from tests.diagnose.scenes import look
from tests.net.access.test_text import SWARM_KEY
from tests.optim.trainers import flat, make_model
from tests.seed.seeds import Seed, add_reader, runs
from tests.sim.learners import add_learner
from tests.sim.world import simulated
from tests.stored import FIXTURES
from tests.test_stored import leaves

FOLDER = FIXTURES / "seed-v1"
# The second one's snapshot has a round that hasn't landed.
RUNS = {
    "finished": {"named": True, "outer_optimizer": None},
    "held": {"num_inner_steps": 8, "num_fragments": 2, "overlap_steps": 2},
}


def normalized(seed=0):
    return make_model(seed).insert(1, torch.nn.BatchNorm1d(8))


def describe(learner):
    replica, position = learner.opt._stepper.replica, learner.position
    momentum = [replica.optimizer.state[each]["momentum_buffer"] for each in replica.shared]
    buffers = learner.model.buffers() if learner.opt._model.names else ()
    values = flat([*replica.shared, *momentum, *buffers]).tolist()
    ledger = msgspec.json.decode(msgspec.json.encode(position.ledger))
    return {
        "head": position.current.head.hex(),
        "birth": position.current.birth.hex(),
        "ledger": ledger,
        "values": values,
    }


@simulated
async def test_its_runs_are_listed_read_and_joined(world, tmp_path):
    expected = json.loads((FOLDER / "expected.json").read_text())
    await Seed(world, shutil.copytree(FOLDER, tmp_path / "seed")).start()
    reader = await add_reader(world)
    assert msgspec.json.decode(msgspec.json.encode(await runs(reader))) == expected["runs"]
    reading = await reader.process.run(Reader(reader.dht, "finished", 5).fetch)
    assert {name: each.tolist() for name, each in reading.snapshot.tensors.items()} == expected["model"]
    assert (reading.pretrained.files, reading.pretrained.names) == ({"config.json": b"{}"}, {"weight": "0.weight"})
    for run_id, options in RUNS.items():
        joiner = await add_learner(world, run_id=run_id, model=normalized(5), **options)
        await joiner.do(joiner.opt.load_state_from_peers)
        assert describe(joiner) == expected[run_id]


@simulated
async def test_version_2_has_its_rollback_its_revocation_and_its_forgotten_run(world, tmp_path):
    folder, key = FIXTURES / "seed-v2", read_key(SWARM_KEY)
    expected = json.loads((folder / "expected.json").read_text())
    await Seed(world, shutil.copytree(folder, tmp_path / "seed"), key=key).start()
    assert msgspec.json.decode(msgspec.json.encode(await runs(await add_reader(world, key=key)))) == expected["runs"]
    joiner = await add_learner(world, model=normalized(5), named=True, key=guest(world, "ana", key=key))
    await joiner.do(joiner.opt.load_state_from_peers)
    assert (describe(joiner), joiner.position.current.generation) == (expected["run"], 1)
    assert orders_of(joiner.node.gate, "forgotten").forgotten == {bytes.fromhex(expected["forgotten"])}
    with pytest.raises(JoinError, match="revoked"):
        await add_reader(world, key=guest(world, "mallory", key=key))


@simulated
async def test_version_3_has_its_history(world, tmp_path):
    folder, key = FIXTURES / "seed-v3", read_key(SWARM_KEY)
    expected = json.loads((folder / "expected.json").read_text())
    seed = await Seed(world, shutil.copytree(folder, tmp_path / "seed"), key=key, records=True).start()
    assert msgspec.json.decode(msgspec.json.encode(await runs(await add_reader(world, key=key)))) == expected["runs"]
    (history,) = (await look(world, Monitor(Survey([address_of(seed.host)], key)))).history
    assert leaves(expected["history"]).items() <= leaves(msgspec.json.decode(msgspec.json.encode(history))).items()


@pytest.mark.parametrize(("version", "is_full"), [(1, False), (2, False), (2, True)])
def test_an_earlier_folder_gets_its_table_of_histories_as_soon_as_its_disk_has_room(
    tmp_path, monkeypatch, version, is_full
):
    def connect(*args, **options):
        database = real(*args, **options)
        database.execute("VACUUM")
        database.execute(f"PRAGMA max_page_count = {1 if is_full else 1000}")  # at least those that it has
        return database

    real, part = sqlite3.connect, HistoryPart("run", 0, b"part")
    monkeypatch.setattr(sqlite3, "connect", connect)
    with open_folder(path := shutil.copytree(FIXTURES / f"seed-v{version}", tmp_path / "seed")) as folder:
        before = folder.records, folder.entries, folder.orders
        assert (bool(folder.records and folder.entries), folder.read_history()) == (True, [])
        if is_full:
            with pytest.raises(OSError, match="disk is full"):
                folder.save_history(part, True)
            folder._database.execute("PRAGMA max_page_count = 1000")
        folder.save_history(part, True)
    with open_folder(path) as folder:
        assert (folder.records, folder.entries, folder.orders, folder.read_history()) == (*before, [part])

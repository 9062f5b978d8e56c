"""A seed's folder of each version opens whole. `expected.json` beside it has what its trainers and `runs` had."""

import json
import shutil

import msgspec
import pytest
import torch

from p2pavg.dht.join import JoinError
from p2pavg.net.access.text import read_key
from p2pavg.optim.reading import Reader
from p2pavg.run.orders import orders_of
from tests.dht.swarm import guest
from tests.net.access.test_text import SWARM_KEY
from tests.optim.trainers import flat, make_model
from tests.seed.seeds import Seed, add_reader, runs
from tests.sim.learners import add_learner
from tests.sim.world import simulated
from tests.stored import FIXTURES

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

"""Which ids a run may have."""

import pytest

from p2pavg import DHT, DiLoCoOptimizer, Optimizer, fetch_model
from p2pavg.run.record import MAX_RUN_ID
from tests.seed.seeds import Seed, add_reader, fetch, runs
from tests.sim.learners import add_learner, train
from tests.sim.world import simulated

REFUSED = {
    "one too many": "r" * (MAX_RUN_ID + 1),
    "long": "é" * 100_000,
    "empty": "",
    "bytes": b"r" * 100_000,
    "a number": 10**5000,
    "no UTF-8": "r\udc80",
}


@pytest.mark.parametrize("run_id", REFUSED.values(), ids=REFUSED)
@simulated
async def test_a_bad_one_is_refused_by_name_and_not_echoed(world, run_id):
    for kind in (DiLoCoOptimizer, Optimizer):
        with pytest.raises(ValueError, match=r"^run_id must be .{,100}$"):
            await add_learner(world, kind=kind, run_id=run_id)
    with pytest.raises(ValueError, match=r"^run_id must be .{,100}$"):
        fetch_model(DHT([], start=False), run_id)


@simulated
async def test_the_longest_one_is_trained_kept_listed_and_read(world, tmp_path):
    run_id, seed = "\U0001f600" * MAX_RUN_ID, await Seed(world, tmp_path).start()
    await train([first := await add_learner(world, run_id=run_id, named=True)], 1)
    await first.do(first.opt.shutdown)
    await seed.restart()
    await train([await add_learner(world, run_id=run_id, named=True)], 2)
    reader = await add_reader(world)
    assert [(each.run_id, each.epoch) for each in await runs(reader)] == [(run_id, 2)]
    assert (await fetch(reader, run_id)).epoch == 2

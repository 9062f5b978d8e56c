"""What a trainer has counted along a history that an owner undoes."""

import math

from tests.seed.test_orders import kept_run, roll_back, step_until_back
from tests.sim.learners import Learner, together, train
from tests.sim.world import simulated


@simulated
async def test_rollbacks_in_a_row_bench_nobody(world, tmp_path):
    _, learners = await kept_run(world, tmp_path, epochs=4)
    for epoch in (3, 2):
        await together(learners, Learner.step)
        await roll_back(world, epoch)
        await together(learners, step_until_back)
    learners[0].pace = 1
    await train(learners, 3)
    assert [(each.opt.last_round.epoch, each.opt.last_round.num_peers) for each in learners] == [(3, 2)] * 2


@simulated
async def test_the_next_report_has_nothing_of_the_rounds_that_were_undone(world, tmp_path):
    def land_a_fragment(learner):
        learner.opt.log_metrics({"loss": math.inf})
        while not learner.position.current.fragment:
            learner.step()

    _, learners = await kept_run(world, tmp_path, epochs=3, num_inner_steps=8, num_fragments=2)
    await together(learners, land_a_fragment)
    done = await roll_back(world, 2)
    await together(learners, step_until_back)
    await train(learners, done.target.epoch + 1)
    for each in learners:
        report = each.opt.last_round
        assert (report.global_batch, report.metrics) == (each.position.current.samples - done.target.samples, {})

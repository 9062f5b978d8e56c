"""A bad number stays at home, and a run that can't go on raises."""

import functools
import math

import pytest
import torch

from p2pavg import AllreduceException, MatchmakingException
from p2pavg.run.messages import NORMS_KEPT
from tests.optim.trainers import BATCH, STEPS, assert_identical
from tests.sim.learners import add_learner, named, resume, save, start_learners, train
from tests.sim.world import simulated

SGD = functools.partial(torch.optim.SGD, lr=0.01)


def outer_momentum(learner):
    return next(iter(learner.opt.state_averager.optimizer.state.values()))["momentum_buffer"]


@pytest.mark.parametrize("value", [math.nan, 1e30])
@simulated
async def test_a_nan_or_a_huge_value_is_named_and_its_peer_takes_the_shared_parameters(world, value):
    learners = await start_learners(world, 3)
    await train(learners, 1)
    learners[1].model[0].weight.data[0, 0] = value
    await train(learners, 2)
    report = learners[0].opt.last_round
    assert (named(report), report.global_batch) == ([("t1", "non_finite")], 2 * STEPS * BATCH)
    assert len(learners[1].opt.state) == 0
    await train(learners, 3)
    assert_identical(learners)
    assert learners[1].opt.last_round.global_batch == 3 * STEPS * BATCH
    assert learners[0].parameters.abs().max() < 10


@simulated
async def test_an_update_is_not_wild_for_having_many_more_steps(world):
    options = {"all_reduce_strategy": "NO_WAIT", "num_inner_steps": 20, "inner_optimizer": SGD, "max_update_ratio": 4}
    fast, slow = learners = await start_learners(world, 2, **options)
    for each in learners:
        each.step = functools.partial(step_downhill, each)
    fast.pace, slow.pace = 0.05, 1.5
    await train(learners, 1)
    assert (named(fast.opt.last_round), fast.opt.last_round.global_batch) == ([], 21 * BATCH)


def step_downhill(learner, slope=1.0):
    learner.sleep(learner.pace)
    for each in learner.model.parameters():
        each.grad = torch.full_like(each, slope)
    learner.opt.step()


@simulated
async def test_a_usual_update_is_not_wild_beside_a_peer_that_has_stopped_learning(world):
    sound, stuck = learners = await start_learners(world, 2)
    await train(learners, 1)
    stuck.opt.inner_optimizer.step = lambda: stuck.model[0].bias.data.add_(1e-6)
    await train(learners, 2 + NORMS_KEPT)
    assert named(sound.opt.last_round) == []


@simulated
async def test_a_lone_peers_wild_update_counts_with_a_warning(world, caplog):
    (loner,) = await start_learners(world, 1)
    await train([loner], 1)
    loner.model[0].weight.data[0, 0] = 1e6
    await train([loner], 2)
    assert "It counts, since there is no other to compare it to" in caplog.text
    assert loner.opt.last_round.global_batch == STEPS * BATCH


@simulated
async def test_a_peer_that_was_found_wild_does_not_ruin_the_run_once_it_is_alone(world):
    sound, broken = learners = await start_learners(world, 2)
    await train(learners, 1)
    broken.step = functools.partial(step_downhill, broken)
    broken.opt.inner_optimizer.step = lambda: broken.model[0].bias.data.add_(1e4)
    await train(learners, 2)
    kept = sound.parameters.clone()
    sound.process.kill()
    with pytest.raises(AllreduceException, match="no peer has had a sound update for 3 epochs"):
        await broken.do(broken.train, 9)
    assert torch.equal(broken.parameters, kept)


@simulated
async def test_a_lone_peers_update_does_not_overflow_the_outer_optimizer(world):
    (loner,) = await start_learners(world, 1, outer_optimizer=torch.optim.Adam)
    await train([loner], 1)
    loner.opt.inner_optimizer.step = lambda: loner.model[0].bias.data.add_(1e25)
    await train([loner], 2)
    assert named(loner.opt.last_round) == [("t0", "non_finite")]
    assert all(each["exp_avg_sq"].isfinite().all() for each in loner.opt.state_averager.optimizer.state.values())


@simulated
async def test_a_run_with_no_finite_update_raises_after_three_epochs(world):
    (loner,) = await start_learners(world, 1)
    loner.step = functools.partial(step_downhill, loner, math.nan)
    with pytest.raises(AllreduceException, match="no peer has had a sound update for 3 epochs"):
        await loner.do(loner.train, 5)
    assert (loner.opt.local_epoch, bool(loner.parameters.isfinite().all())) == (3, True)


@simulated
async def test_a_checkpoint_with_a_nan_in_its_outer_momentum_is_refused(world):
    (first,) = await start_learners(world, 1)
    await train([first], 1)
    outer_momentum(first)[0, 0] = math.nan
    with pytest.raises(ValueError, match="shared optimizer state has a NaN"):
        await resume(world, save(first))


@simulated
async def test_a_state_with_a_nan_is_never_taken(world):
    (first,) = await start_learners(world, 1)
    await train([first], 1)
    outer_momentum(first)[0, 0] = math.nan
    joiner = await add_learner(world, seed=9, load_state_timeout=3)
    with pytest.raises(MatchmakingException, match="a NaN or an infinity"):
        await joiner.do(joiner.opt.load_state_from_peers)

"""Schedulers that a trainer makes outside the optimizer, and steps itself."""

import pytest
import torch
from torch.optim import lr_scheduler

from p2pavg import DiLoCoOptimizer, Optimizer
from p2pavg.optim.engine.schedule import Rates
from tests.optim.trainers import assert_identical, decay
from tests.sim.learners import add_learner, together
from tests.sim.world import simulated


def warm_up(optimizer):
    return lr_scheduler.SequentialLR(optimizer, [lr_scheduler.LinearLR(optimizer), decay(optimizer)], [4])


def plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=3)


async def add(world, make, *, on_inner=False, **options):
    learner = await add_learner(world, **{"scheduler": None} | options)
    learner.scheduler, learner.rates = make(learner.opt.inner_optimizer if on_inner else learner.opt), {}
    learner.opt.inner_optimizer.register_step_pre_hook(
        lambda inner, *_: learner.rates.update({learner.opt.global_step: inner.param_groups[0]["lr"]})
    )
    return learner


def train(learner, until, every=1):
    """With `every` None it steps the scheduler once an epoch. A plateau's metric never improves."""
    while (before := learner.opt.global_step) < until:
        learner.step()
        if learner.steps % every == 0 if every else learner.opt.global_step != before:
            learner.scheduler.step(*[1.0] * isinstance(learner.scheduler, lr_scheduler.ReduceLROnPlateau))


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    ("make", "every", "start", "options"),
    [
        (warm_up, 1, 6, {}),
        (decay, 4, 9, {"on_inner": True}),
        (decay, None, 2, {"kind": Optimizer, "target_batch_size": 8}),
        (plateau, 1, 6, {}),
        (plateau, None, 6, {"kind": Optimizer, "target_batch_size": 8, "on_inner": True}),
    ],
)
@simulated
async def test_a_joiner_trains_at_the_runs_rate(world, make, every, start, options):
    founder = await add(world, make, **options)
    await founder.do(train, founder, start, every)
    joiner = await add(world, make, **options)
    await joiner.do(joiner.opt.load_state_from_peers)
    await together([founder, joiner], train, start + 9, every)
    assert joiner.rates == {step: rate for step, rate in founder.rates.items() if step >= start}
    assert 0.02 > joiner.rates[start] > joiner.rates[start + 8]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(("kind", "start"), [(DiLoCoOptimizer, 2), (Optimizer, 1)])
@simulated
async def test_a_scheduler_of_the_optimizer_that_steps_on_the_mean_keeps_peers_identical(world, caplog, kind, start):
    async def add_with_scheduler():
        learner = await add_learner(world, kind=kind, scheduler=None)
        learner.scheduler = lr_scheduler.LambdaLR(learner.opt.state_averager.optimizer, lambda epoch: 1 / (1 + epoch))
        return learner

    def train_epochs(learner, until):
        while learner.opt.local_epoch < until:
            learner.train(learner.opt.local_epoch + 1)
            learner.scheduler.step()

    founder = await add_with_scheduler()
    await founder.do(train_epochs, founder, start)
    joiner = await add_with_scheduler()
    await joiner.do(joiner.opt.load_state_from_peers)
    await together([founder, joiner], lambda each: (train_epochs(each, start + 2), each.step(), each.opt.finish()))
    assert_identical([founder, joiner])
    assert "drifted" not in caplog.text


@simulated
async def test_a_lone_peer_takes_a_cut_at_once(world):
    learner = await add(world, plateau)
    await learner.do(train, learner, 10)
    assert list(learner.rates.values()) == [0.02] * 5 + [0.01] * 4 + [0.005]


@pytest.mark.parametrize(("make", "founders"), [(decay, decay), (plateau, None)])
@simulated
async def test_a_joiner_whose_scheduler_cannot_follow_is_refused_before_it_trains(world, make, founders):
    founder = await add_learner(world, scheduler=founders)
    await founder.do(founder.train, 1)
    joiner = await add(world, make, scheduler=None if founders else decay)
    await joiner.do(joiner.step)
    with pytest.raises(ValueError, match=f"its {type(joiner.scheduler).__name__} can't be brought to the run's"):
        await joiner.do(joiner.step)
    assert torch.equal(joiner.parameters, founder.parameters)


def test_rates_are_replayed_with_a_group_that_was_added():
    scheduler = decay(optimizer := torch.optim.SGD([torch.zeros(1)], lr=1.0))
    rates = Rates(optimizer, [scheduler], lambda _: scheduler.step())
    rates.move(0, 3)
    optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 0.5})
    rates.move(3, 6)
    rates.move(6, 5)
    assert [each["lr"] for each in optimizer.param_groups] == pytest.approx([0.97**5, 0.5 * 0.97**2])

"""A signal or an error that strikes while the trainer changes the shared state leaves that state whole."""

import signal
from unittest import mock

import pytest
import torch

from p2pavg import DiLoCoOptimizer, Optimizer
from p2pavg.optim.replica.outer_step import SlicedStep
from tests.optim.trainers import assert_identical
from tests.sim.learners import CtrlC, add_learner, resume, save, train
from tests.sim.world import simulated


@pytest.fixture
def on_sigterm():
    before = signal.getsignal(signal.SIGTERM)
    yield lambda handler: signal.signal(signal.SIGTERM, lambda *_: handler())
    signal.signal(signal.SIGTERM, before)


def strike_in_outer_step(learner):
    def strike(*_):
        hook.remove()
        signal.raise_signal(signal.SIGTERM)

    hook = learner.opt._stepper.replica.optimizer.register_step_post_hook(strike)


async def twins(world, **options):
    learners = [await add_learner(world, run_id=name, index=0, **options) for name in ("struck", "spared")]
    await train(learners, 1)
    return learners


def interrupt():
    raise CtrlC


@pytest.mark.parametrize("kind", [DiLoCoOptimizer, Optimizer])
@simulated
async def test_a_trainer_that_goes_on_after_a_signal_takes_the_outer_step_once(world, on_sigterm, kind):
    struck, spared = await twins(world, kind=kind)
    on_sigterm(interrupt)
    handler = signal.getsignal(signal.SIGTERM)
    strike_in_outer_step(struck)

    def train_and_go_on():
        with pytest.raises(CtrlC):
            struck.train(2)
        struck.train(3)

    await struck.do(train_and_go_on)
    await train([spared], 3)
    assert_identical([struck, spared])
    assert signal.getsignal(signal.SIGTERM) is handler


@simulated
async def test_a_checkpoint_that_a_signal_handler_saves_is_whole(world, on_sigterm):
    struck, spared = await twins(world)
    saved = []
    on_sigterm(lambda: saved.append(save(struck)))
    strike_in_outer_step(struck)
    await train([struck], 2)
    struck.process.kill()
    resumed = await resume(world, saved[0], index=0, run_id="struck")
    await train([resumed, spared], 3)
    assert_identical([resumed, spared])


@simulated
async def test_a_model_that_cant_be_written_doesnt_repeat_the_outer_step(world):
    struck, spared = await twins(world)

    def fail_once_and_finish():
        site, error = struck.opt._stepper.site, torch.OutOfMemoryError
        with mock.patch.object(site, "write", side_effect=error), pytest.raises(error):
            struck.train(2)
        struck.opt.finish()

    await struck.do(fail_once_and_finish)
    await train([spared], 2)
    assert_identical([struck, spared])


@simulated
async def test_a_signal_doesnt_split_the_step_that_streaming_keeps_after_a_landing(world, on_sigterm):
    struck, spared = await twins(
        world, num_inner_steps=4, num_fragments=2, overlap_steps=1, outer_optimizer=torch.optim.Adam
    )
    on_sigterm(interrupt)
    replica, keep = struck.opt._stepper.replica, SlicedStep._keep

    def keep_and_strike(*arguments, **options):
        keep(*arguments, **options)
        signal.raise_signal(signal.SIGTERM)

    def save_at_a_landing():
        struck.train_to(8, finish=False)
        with mock.patch.object(replica, "settle"):  # as if the trainer came before the worker
            struck.step()
        assert not replica.is_settled
        with mock.patch.object(SlicedStep, "_keep", keep_and_strike), pytest.raises(CtrlC):
            struck.opt.state_dict()
        struck.train_to(16)

    await struck.do(save_at_a_landing)
    await spared.do(spared.train_to, 16)
    assert_identical([struck, spared])

"""DiLoCoOptimizer against the plain algorithm, and as a torch optimizer."""

import dataclasses
import logging
import math
import pickle

import pytest
import torch
import trio
from torch import nn

from p2pavg import AllReduceStrategy, Float16Compression, MatchmakingException
from p2pavg.errors import ShutdownError
from p2pavg.optim.engine.warnings import advise
from p2pavg.run.position import Cadence
from tests.devices import DEVICE
from tests.optim.trainers import (
    BATCH,
    INNER,
    OUTER,
    STEPS,
    assert_identical,
    batch,
    decay,
    flat,
    loss_of,
    make_model,
    reference_diloco,
    until,
)
from tests.sim.learners import add_learner, start_learners, train
from tests.sim.world import simulated


def assert_matches(trainers, expected):
    assert_identical(trainers)
    torch.testing.assert_close(trainers[0].parameters, expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize("peers", [1, 2, 4])
def test_it_matches_the_plain_algorithm(run, peers):
    trainers = run.start(peers)
    run.train(trainers, 4)
    assert_matches(trainers, reference_diloco(peers, 4))
    for trainer in trainers:
        report, tracker = trainer.opt.last_round, trainer.opt.tracker
        assert (report.epoch, report.global_batch, trainer.steps) == (4, peers * STEPS * BATCH, 4 * STEPS)
        assert (tracker.global_epoch, tracker.global_progress.num_peers, len(report.members)) == (4, peers, peers)


@simulated
async def test_groups_frozen_and_tied_parameters(world):
    def make():
        model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), make_model()).to(DEVICE)
        for parameter in model[:2].parameters():
            nn.init.normal_(parameter, std=0.3, generator=torch.Generator().manual_seed(1))
        model[1].weight = model[0].weight
        model[2][0].requires_grad_(False)
        return model

    def groups(model):
        return [{"params": model[:2].parameters(), "lr": 0.005}, {"params": model[2].parameters(), "weight_decay": 0}]

    trainers = [await add_learner(world, model=(model := make()), params=groups(model)) for _ in range(2)]
    await trio.sleep(2)
    await train(trainers, 2)
    assert_matches(trainers, reference_diloco(2, 2, make, groups))
    trainable = 25 + 5 + 5 + 8 + 1
    assert sum(trainers[0].opt.last_round.bytes_sent.values()) == 4 * trainable
    assert len(flat(trainers[0].opt.state_averager.optimizer.param_groups[0]["params"])) == trainable
    trainers[0].model.requires_grad_(True)
    await train(trainers, 3)
    assert not torch.equal(trainers[0].model[2][0].weight, make()[2][0].weight)
    assert torch.equal(flat(trainers[0].model.parameters()), flat(trainers[1].model.parameters()))


@simulated
async def test_frozen_parameters_that_differ_are_refused_without_a_model_too(world):
    trainers = [await add_learner(world, model=make_model(seed).apply(freeze_biases)) for seed in range(2)]
    await trio.sleep(2)
    await trainers[0].do(trainers[0].step)
    with pytest.raises(MatchmakingException, match=r"frozen parameters aren't the run's, in 0\.bias, 2\.bias"):
        await trainers[1].do(trainers[1].step)


def freeze_biases(module):
    if isinstance(module, nn.Linear):
        module.bias.requires_grad_(False)


@simulated
async def test_a_bf16_model_keeps_fp32_outer_state(world):
    trainers = [
        await add_learner(world, model=make_model(dtype=torch.bfloat16), grad_compression=Float16Compression())
        for _ in range(2)
    ]
    await trio.sleep(2)
    await train(trainers, 3)
    assert_identical(trainers)
    outer = trainers[0].opt.state_averager.optimizer
    shared = outer.param_groups[0]["params"]
    assert {each.dtype for each in (*shared, *(outer.state[each]["momentum_buffer"] for each in shared))} == {
        torch.float32
    }
    assert torch.equal(flat(each.bfloat16() for each in shared), trainers[0].parameters)
    assert not torch.equal(flat(shared), trainers[0].parameters)
    torch.testing.assert_close(trainers[0].parameters, reference_diloco(2, 3), rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("unscaled", "through_scaler"),
    [(None, False), ("inner", False), ("wrapper", False), (None, True), ("wrapper", True), ("inner", True)],
)
def test_grad_scaler_and_clipping(run, unscaled, through_scaler):
    trainer, scaler = run.add(), torch.amp.GradScaler(DEVICE.type, init_scale=1024)
    opt, clip = trainer.opt, lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    def step(number, factor=1.0):
        opt.zero_grad()
        scaler.scale(factor * loss_of(trainer.model, *batch(0, number))).backward()
        if unscaled:
            scaler.unscale_(opt.inner_optimizer if unscaled == "inner" else opt)
            clip(trainer.model)
        scaler.step(opt) if through_scaler else opt.step(scaler=scaler)
        scaler.update()

    for number in range(2 * STEPS):
        step(number)
    assert_matches([trainer], reference_diloco(1, 2, before_step=clip if unscaled else None))
    for number in range(STEPS):
        step(number, math.inf if number == 1 else 1.0)
    assert (opt.local_epoch, opt.last_round.global_batch, scaler.get_scale()) == (3, (STEPS - 1) * BATCH, 512)


def test_an_instance_a_closure_and_a_scheduler_made_outside(run):
    model = make_model()
    trainer = run.add(model=model, inner_optimizer=INNER(model.parameters()), scheduler=None)
    opt, scheduler = trainer.opt, decay(trainer.opt)
    assert isinstance(opt, torch.optim.Optimizer)
    assert opt.param_groups is opt.state_averager.inner_optimizer.param_groups
    for _ in range(2 * STEPS):
        assert opt.step(lambda: trainer.backward() or 1.5) == 1.5
        scheduler.step()
    assert_matches([trainer], reference_diloco(1, 2))


def test_weights_loaded_after_the_optimizer_was_made_are_the_start(run):
    trainer = run.add(seed=5)
    trainer.model.load_state_dict(make_model().state_dict())
    trainer.train(2)
    assert_matches([trainer], reference_diloco(1, 2))


@simulated
async def test_no_wait_calls_the_others_in_and_weighs_them_by_samples(world):
    fast, slow = await start_learners(world, 2, all_reduce_strategy=AllReduceStrategy.NO_WAIT, num_inner_steps=50)
    await slow.do(slow.opt.load_state_from_peers)
    fast.pace, slow.pace = 0.01, 1
    await train([fast, slow], 1)
    assert_identical([fast, slow])
    assert (fast.opt.last_round.global_batch, fast.opt.last_round.total_weight) == (51 * BATCH, 51 * BATCH)


@simulated
async def test_a_straggler_is_named_with_its_pause_and_catches_up(world, caplog):
    first, second = await start_learners(world, 2, timeout_waiting_for_peers=12)
    await train([first, second], 1)
    with second.opt.tracker.pause_updates():
        await train([first], 2)
    assert "announced a pause" in caplog.text
    assert [(each.name, each.reason) for each in first.opt.last_round.excluded] == [("t1", "straggler")]
    await train([first, second], 4)
    assert_identical([first, second])


@simulated
async def test_other_outer_hyperparameters_are_refused(world):
    pair, odd = (
        await start_learners(world, 2),
        await add_learner(world, outer_optimizer=lambda params: OUTER(params, lr=0.1)),
    )
    odd.begin(odd.train, 1)
    await train(pair, 1)
    with pytest.raises(MatchmakingException, match=r"outer optimizer's lr is 0\.1 on t2 .* but 0\.7"):
        raise odd.error


def test_the_log_has_each_epoch_and_the_advice_once(run, caplog):
    caplog.set_level(logging.INFO, "p2pavg.optim")
    trainers = run.start(2, num_inner_steps=1)

    def train_with_no_work(trainer):
        for _ in range(6):
            trainer.opt.step()

    run.each(trainers, train_with_no_work)
    assert caplog.text.count("epoch 6: 2 peers, global batch 8;") == 2
    assert caplog.text.count("For under 5%, use num_inner_steps=") == 2
    report = dataclasses.replace(trainers[0].opt.last_round, compute_seconds=1.0, exchange_seconds=2.0)
    advice = advise(report, Cadence(steps=10), "grad_compression", 4)
    assert "num_inner_steps=380, or 190 with grad_compression=Float16Compression(), or 95 with" in advice
    assert advise(dataclasses.replace(report, compute_seconds=30.0), Cadence(steps=10), "", 4) is None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_inner_steps": 0}, ValueError, "num_inner_steps"),
        ({"outer_optimizer": 0.7}, TypeError, "must be a factory"),
        ({"outer_optimizer": lambda _: OUTER(make_model().parameters())}, ValueError, "that it is given"),
        ({"scheduler": lambda _: None}, TypeError, "must return a learning-rate scheduler"),
        ({"all_reduce_strategy": "wait"}, ValueError, "WAIT_FOR_ALL or NO_WAIT"),
        ({"averager_opts": {"timeout": 5}}, TypeError, "unexpected keyword argument 'timeout'"),
        ({"params": None}, ValueError, "params is needed"),
        ({"delay_optimizer_step": True}, ValueError, "pass False"),
        ({"inner_steps": 5}, TypeError, "unexpected keyword"),
        ({"averager_opts": {"target_group_size": 2}}, ValueError, "one group"),
        ({"all_reduce_strategy": "NO_WAIT", "timeout_waiting_for_peers": 5}, ValueError, "is for WAIT_FOR_ALL"),
        ({"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau}, ValueError, "different metrics"),
    ],
)
def test_bad_arguments(run, options, error, message):
    with pytest.raises(error, match=message):
        run.add(**options)


def test_bad_arguments_of_step(run):
    opt = run.add().opt
    with pytest.raises(TypeError, match="by name"):
        opt.step(BATCH)
    with pytest.raises(TypeError, match="GradScaler"):
        opt.step(scaler=True)
    assert opt.tracker.local_progress.samples_accumulated == 0


def test_shutdown_ends_a_wait_and_later_steps(run):
    trainer = run.add(min_peers=2, delay_optimizer_step=False, delay_grad_averaging=False, tracker_opts={})
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(trainer.opt)
    waiting = run.spawn(trainer.train, 1)
    until(lambda: trainer.rounds.steps)
    trainer.opt.shutdown()
    assert isinstance(waiting.exception(30), ShutdownError)
    assert not trainer.opt.is_alive()
    with pytest.raises(ShutdownError):
        trainer.step()

"""The default outer optimizer, and whose settings a run has."""

import functools
import re
from pathlib import Path

import pytest
import torch
import trio
from torch.optim.lr_scheduler import CyclicLR

from p2pavg import AllreduceException, Blockwise4BitQuantization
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
    make_wide_model,
)
from tests.sim.learners import Learner, add_learner, resume, save, start_learners, together, train
from tests.sim.world import simulated

DEFAULT = {"outer_optimizer": None}
STREAMING = {"num_fragments": 3, "overlap_steps": 1, "grad_compression": Blockwise4BitQuantization()}
CALM = functools.partial(OUTER, lr=0.3, momentum=0.5)
FIXTURE = Path(__file__).parents[2] / "fixtures" / "diloco-checkpoint-v3.pt"
either_way = pytest.mark.parametrize("options", [DEFAULT, DEFAULT | STREAMING], ids=["blocking", "streaming"])


def group_of(learner):
    return learner.opt.state_averager.optimizer.param_groups[0]


def said(caplog):
    return [each for each in caplog.messages if "this peer has taken" in each]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@simulated
async def test_a_lone_peer_ends_where_plain_torch_does(world, dtype):
    loner, model = await add_learner(world, model=make_model(dtype=dtype), **DEFAULT), make_model(dtype=dtype)
    await loner.do(loner.train_to, 10 * STEPS + 1)
    scheduler = decay(plain := INNER(model.parameters()))
    for step in range(10 * STEPS + 1):
        plain.zero_grad()
        loss_of(model, *batch(0, step)).backward()
        plain.step()
        scheduler.step()
    torch.testing.assert_close(loner.parameters, flat(model.parameters()), rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("options", [{}, {"num_fragments": 2}], ids=["blocking", "streaming"])
@simulated
async def test_the_momentum_follows_each_rounds_weights_and_the_buffer_its_means(world, options, dtype):
    """Each step moves every value of t0 by -1, and of t1 by -2. One epoch has only t0's samples."""

    def step(learner, samples):
        for _ in range(2):
            learner.model[0].grad = torch.full_like(learner.model[0], learner.index + 1)
            learner.opt._step(None, samples[learner.index], None)

    def make():
        return torch.nn.ParameterList([torch.zeros(2, dtype=dtype)])

    plain = {"inner_optimizer": functools.partial(torch.optim.SGD, lr=1), "scheduler": None, "num_inner_steps": 2}
    learners, shared, buffer = await start_learners(world, 2, make, **DEFAULT, **plain, **options), 0.0, 0.0
    top = 0.9 * (2 / 16) ** 0.5
    for epoch, samples in enumerate([(1, 1), (3, 1), (1, 0), (1, 1)], 1):
        await together(learners, step, samples)
        peers = sum(samples) ** 2 / sum(each**2 for each in samples)
        momentum, mean = top * (1 - 1 / peers) * epoch / (epoch + 5), 2 * (samples[0] + 2 * samples[1]) / sum(samples)
        buffer = momentum * buffer + mean
        shared -= mean + momentum * buffer
        assert group_of(learners[1])["momentum"] == pytest.approx(momentum)
        assert learners[1].model[0][-1].item() == pytest.approx(shared)
    assert type(learners[0].opt.state_averager.optimizer) is torch.optim.SGD


@either_way
@simulated
async def test_all_have_the_same_bits_through_a_slow_join_a_death_and_a_resume(world, caplog, options):
    (first,) = learners = await start_learners(world, 1, make_wide_model, **options)
    await train(learners, 2)
    for batch_size in (BATCH, 3 * BATCH):
        learners.append(await add_learner(world, model=make_wide_model(), batch_size=batch_size, **options))
        learners[-1].host.rate = 8000  # so that it replays the rounds which pass meanwhile
        await train(learners, first.opt.local_epoch + 4)
    saved = save(learners[1])
    learners.pop(1).process.kill()
    await train(learners, 12)
    learners.append(resumed := await add_learner(world, model=make_wide_model(), **options))
    resumed.model.load_state_dict(saved["model"])
    await resumed.do(resumed.opt.load_state_dict, saved["optimizer"])
    await together(learners, Learner.train_to, 16 * STEPS + 1)
    assert_identical(learners)
    assert len({group_of(each)["momentum"] for each in learners}) == 1
    assert (group_of(first)["momentum"] > 0.05, "drifted" in caplog.text, said(caplog)) == (True, False, [])


@either_way
@simulated
async def test_a_resume_gives_the_bits_of_an_unbroken_run(world, options):
    unbroken = await start_learners(world, 2, **options)
    await together(unbroken, lambda each: each.train_to(2 * STEPS + 1, finish=False))
    checkpoints = [save(each) for each in unbroken]
    await together(unbroken, Learner.train_to, 4 * STEPS)
    resumed = [await resume(world, each, index, run_id="resumed", **options) for index, each in enumerate(checkpoints)]
    await trio.sleep(2)
    await together(resumed, Learner.train_to, 4 * STEPS)
    assert_identical(unbroken + resumed)


@simulated
async def test_the_third_format_loads_with_its_rule_and_its_signs(world):
    saved = torch.load(FIXTURE, weights_only=True)
    resumed = [await resume(world, each, index, **DEFAULT) for index, each in enumerate(saved)]
    assert resumed[0].opt._stepper.replica.signs.memory.response.weight > 0
    unbroken = [await add_learner(world, index=index, run_id="unbroken", **DEFAULT) for index in range(2)]
    await trio.sleep(2)
    await train(resumed + unbroken, 5)
    torch.testing.assert_close(resumed[0].parameters, unbroken[0].parameters, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("earlier", "later", "words"),
    [
        (OUTER, CALM, "lr=0.7, momentum=0.9 from {}, in place of the settings of its outer_optimizer"),
        (OUTER, None, "default_rule=False, lr=0.7, momentum=0.9 from {}, in place of the settings of its default"),
        (None, CALM, "default_rule=True, lr=1.0 from {}"),
    ],
    ids=["given", "to the default", "from the default"],
)
@simulated
async def test_peers_whose_settings_lose_say_so_and_their_advice_works(world, caplog, earlier, later, words):
    async def stop(learners):
        checkpoints = [save(each) for each in learners]
        await together(learners, lambda each: each.opt.shutdown())
        return checkpoints

    await train(first := await start_learners(world, 1, outer_optimizer=earlier), 2)
    learners = [await resume(world, (await stop(first))[0], outer_optimizer=later)]
    await train(learners, 3)
    learners.append(await add_learner(world, outer_optimizer=later))
    await train(learners, 5)
    assert_identical(learners)
    for text, source in zip(said(caplog), ("its checkpoint", "the other peers"), strict=True):
        assert words.format(source) in text

    (advice,) = {re.search(r"call (.*) before", each)[1] for each in said(caplog)}
    caplog.clear()
    learners = [await resume(world, each, outer_optimizer=later) for each in await stop(learners)]
    for each in learners:
        await each.do(each.opt.load_state_from_peers)
        exec(advice, {"optimizer": each.opt})
    learners.append(await add_learner(world, outer_optimizer=later))
    await train(learners, 7)
    assert_identical(learners)
    expected = (0.3, 0.5) if later else (1.0, pytest.approx(0.15, abs=0.01))
    assert ([(group_of(each)["lr"], group_of(each)["momentum"]) for each in learners], said(caplog)) == (
        [expected] * 3,
        [],
    )


@simulated
async def test_a_checkpoint_from_before_the_first_round_gives_its_settings_to_a_fresh_peer(world, caplog):
    first = await add_learner(world, run_id="earlier")
    await first.do(first.step)
    resumed = await resume(world, save(first), **DEFAULT)
    await resumed.do(resumed.step)
    await train(learners := [resumed, await add_learner(world, **DEFAULT)], 2)
    assert_identical(learners)
    assert ([group_of(each)["lr"] for each in learners], "drifted" in caplog.text) == ([0.7, 0.7], False)


@simulated
async def test_new_settings_hold_for_a_fragment_that_was_in_flight_too(world, caplog):
    options = {"num_inner_steps": 4, "overlap_steps": 2}
    first, second = await start_learners(world, 2, **options)
    await together([first, second], lambda each: each.train_to(3 + each.index, finish=False))
    learners = [await resume(world, save(each), run_id="resumed", **options) for each in (first, second)]
    for each in learners:
        await each.do(each.opt.load_state_from_peers)
        group_of(each).update(lr=0.1)
    await together(learners, Learner.train_to, 12)
    assert_identical(learners)
    assert "drifted" not in caplog.text


@pytest.mark.parametrize("schedule", [decay, functools.partial(CyclicLR, base_lr=0.7, max_lr=1, step_size_up=4)])
@simulated
async def test_what_a_scheduler_has_moved_is_no_other_setting(world, caplog, schedule):
    async def add():
        learner = await add_learner(world)
        return learner, schedule(learner.opt.state_averager.optimizer)

    first, scheduler = await add()
    await train([first], 1)
    scheduler.step()
    joiner, _ = await add()
    await train([first, joiner], 3)
    assert (group_of(joiner)["lr"], said(caplog)) == (scheduler.get_last_lr()[0], [])


@pytest.mark.parametrize(("earlier", "later"), [(None, torch.optim.Adam), (torch.optim.Adam, None)])
@simulated
async def test_a_checkpoint_of_another_kind_of_outer_optimizer_is_refused(world, earlier, later):
    await train(first := await start_learners(world, 1, outer_optimizer=earlier), 1)
    await train(other := await start_learners(world, 1, outer_optimizer=later, run_id="other"), 2)
    before = other[0].bits
    with pytest.raises(
        ValueError, match=r"outer optimizer is no (Adam|SGD).*Pass the outer_optimizer that it was saved"
    ):
        await other[0].do(other[0].opt.load_state_dict, save(first[0])["optimizer"])
    assert other[0].bits == before


@simulated
async def test_a_peer_with_an_outer_optimizer_of_its_own_is_refused_by_a_run_with_the_default(world):
    await train(await start_learners(world, 2, **DEFAULT), 1)
    joiner = await add_learner(world, outer_optimizer=functools.partial(OUTER, lr=1.0))
    with pytest.raises(AllreduceException, match="the outer optimizer's default_rule is missing on"):
        await train([joiner], 3)

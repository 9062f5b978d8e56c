"""One broken trainer can't spoil the model, and one that is only different is left alone. t3 is the odd one."""

import functools
import itertools

import pytest
import torch
import trio
from torch import nn

from p2pavg import Optimizer
from tests.diagnose.scenes import diagnose, summary, text_of
from tests.optim.trainers import assert_identical, flat
from tests.sim.learners import add_learner, named, save, start_learners, together
from tests.sim.world import simulate, simulated

pytestmark = pytest.mark.usefixtures("one_thread")

INPUTS, CLASSES, BATCH, STEPS, EPOCHS = 12, 6, 32, 15, 12
INNERS = {"SGD": functools.partial(torch.optim.SGD, lr=0.1), "AdamW": functools.partial(torch.optim.AdamW, lr=0.01)}
OPTIONS = {
    "batch_size": BATCH,
    "num_inner_steps": STEPS,
    "outer_optimizer": None,
    "scheduler": None,
    "peer_timeout": 60,
}


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(INPUTS, 48), nn.ReLU(), nn.Linear(48, CLASSES))


def examples(seed, size=BATCH, teacher=0):
    inputs = torch.randn(size, INPUTS, generator=torch.Generator().manual_seed(seed))
    weights = torch.randn(INPUTS, CLASSES, generator=torch.Generator().manual_seed(10**6 + teacher))
    return inputs, (inputs.tanh() @ weights + inputs.flip(0)[:, :CLASSES]).argmax(1)


def loss_of(model, inputs, labels):
    return nn.functional.cross_entropy(model(inputs), labels)


def honest(learner, seed):
    return loss_of(learner.model, *examples(seed))


def climbs(learner, seed):
    return -honest(learner, seed)


def other_labels(learner, seed):
    return loss_of(learner.model, *examples(seed, teacher=1))


def small_batch(learner, seed):
    learner.opt.batch_size_per_step = BATCH // 4
    return loss_of(learner.model, *examples(seed, BATCH // 4))


def replacing_its_update(change):
    """After the inner optimizer's last step of each epoch."""

    def loss(learner, seed):
        def replace(*_):
            hook.remove()
            for own, shared in zip(learner.model.parameters(), learner.opt._stepper.replica.shared, strict=True):
                own.data = shared.data + change(own.data - shared.data, learner.opt.local_epoch)

        if (learner.opt.global_step + 1) % STEPS == 0:
            hook = learner.opt.inner_optimizer.register_step_post_hook(replace)
        return honest(learner, seed)

    return loss


too_large = replacing_its_update(lambda update, _: 10 * update)
noise = replacing_its_update(lambda update, _: 10 * update.square().mean().sqrt() * torch.randn_like(update))
diverges_slowly = replacing_its_update(lambda update, epoch: (-1.6) ** epoch * update)


async def train(learners, odd, epochs=EPOCHS):
    def loop(learner):
        while learner.opt.local_epoch < epochs:
            learner.sleep(0.1)
            learner.opt.zero_grad()
            (odd if learner.index == 3 else honest)(learner, 1000 * learner.index + learner.opt.global_step).backward()
            learner.opt.step()

    await together(learners, loop)
    return loss_of(learners[0].model, *examples(-1, 2000)).item()


async def start(world, count=4, inner="SGD", **options):
    return await start_learners(world, count, make_model, inner_optimizer=INNERS[inner], **OPTIONS | options)


@functools.cache
def loss_of_three(inner):
    async def run(world):
        return await train(await start(world, 3, inner), honest)

    return simulate(run, 0)


def warned_of(caplog, words):
    return [each for each in caplog.records if each.levelname == "WARNING" and words in each.getMessage()]


@pytest.mark.parametrize(
    ("flaw", "inner"),
    [(climbs, "SGD"), (climbs, "AdamW"), (too_large, "AdamW"), (noise, "SGD"), (diverges_slowly, "SGD")],
    ids=["climbs under SGD", "climbs under AdamW", "too large", "noise", "diverges slowly"],
)
def test_a_broken_trainer_costs_little_and_is_named_on_all_peers(caplog, flaw, inner):
    async def run(world):
        loss = await train(learners := await start(world, 4, inner), flaw)
        assert_identical(learners)
        return loss, await diagnose(world)

    loss, diagnosis = simulate(run, 0)
    assert loss < 1.05 * loss_of_three(inner)
    assert ["t3 (.." in each.getMessage() for each in warned_of(caplog, "was clipped or dropped in")] == [True] * 4
    (_, kind, peers), *_ = summary(diagnosis)
    assert (kind in ("updates_clipped", "updates_dropped"), peers) == (True, ["t3"])


@pytest.mark.parametrize(
    ("difference", "inner"), [(other_labels, "SGD"), (other_labels, "AdamW"), (small_batch, "SGD")]
)
def test_an_honest_trainer_that_differs_is_left_alone(caplog, difference, inner):
    """With other labels it ends twice as large as the others, and squarely opposed."""

    async def run(world, **options):
        return await train(await start(world, 4, inner, **options), difference), summary(await diagnose(world))

    guarded, findings = simulate(run, 0)
    assert guarded == pytest.approx(simulate(functools.partial(run, max_update_ratio=None), 0)[0], rel=0.01)
    assert (findings, warned_of(caplog, "t3")) == ([], [])


@simulated
async def test_nor_is_it_dropped_when_everybodys_learning_rate_restarts(world, caplog):
    restarts = functools.partial(torch.optim.lr_scheduler.CosineAnnealingWarmRestarts, T_0=4 * STEPS)
    await train(await start(world, 4, "AdamW", scheduler=restarts), other_labels, 14)
    assert warned_of(caplog, "t3") == []


@simulated
async def test_an_opposed_trainer_keeps_its_inner_optimizer_and_counts_again_once_it_is_mended(world):
    *_, odd = learners = await start(world, inner="AdamW")
    await train(learners, climbs, 6)
    report = learners[0].opt.last_round
    assert (named(report), report.global_batch) == ([("t3", "opposed")], 3 * STEPS * BATCH)
    assert next(iter(odd.opt.state.values()))["step"] == 6 * STEPS
    diagnosis = await diagnose(world)
    assert summary(diagnosis) == [("error", "updates_dropped", ["t3"])]
    assert "works against the others" in text_of(diagnosis.findings[0])
    await train(learners, honest, 8)
    assert named(learners[0].opt.last_round) == []


@simulated
async def test_without_a_ratio_nothing_is_clipped(world, caplog):
    await train(learners := await start(world, max_update_ratio=None), too_large, 3)
    assert (learners[0].opt.last_round.total_weight, warned_of(caplog, "t3")) == (4 * STEPS * BATCH, [])


@pytest.mark.parametrize("local", [False, True], ids=["gradients", "local updates"])
@simulated
async def test_an_optimizer_clips_its_local_updates_and_never_its_gradients(world, local):
    options = {"target_batch_size": 16 * BATCH, "batch_size_per_step": BATCH, "optimizer": INNERS["SGD"]}
    learners = await start_learners(world, 4, make_model, kind=Optimizer, use_local_updates=local, **options)
    await train(learners, lambda *given: 5 * honest(*given), 2)
    report = learners[0].opt.last_round
    assert (report.total_weight < report.global_batch) == local


@simulated
async def test_a_resume_judges_as_the_unbroken_run_did(world):
    unbroken = await start(world, inner="AdamW")
    await train(unbroken, climbs, 5)
    checkpoints = [save(each) for each in unbroken]
    await train(unbroken, climbs, 7)
    resumed = await start(world, inner="AdamW", run_id="resumed")
    for index, (each, saved) in enumerate(zip(resumed, checkpoints, strict=True)):
        each.index = index
        each.model.load_state_dict(saved["model"])
        await each.do(each.opt.load_state_dict, saved["optimizer"])
    await train(resumed, climbs, 7)
    assert_identical(unbroken + resumed)


@simulated
async def test_one_of_two_that_diverges_slowly_cant_raise_its_own_limit(world):
    def loop(learner):
        for epoch in range(25):
            for each in learner.model.parameters():
                each.grad = torch.full_like(each, 1e-3 * (2**epoch if learner.index else 1))
            learner.opt.step()

    learners = await start(world, 2, num_inner_steps=1)
    await together(learners, loop)
    assert named(learners[0].opt.last_round) == [("t1", "non_finite")]
    assert (learners[0].parameters - flat(make_model().parameters())).abs().max() < 0.01


@pytest.mark.parametrize(("others", "is_named"), [(1, False), (2, True)])
@simulated
async def test_a_trainer_with_over_four_fifths_of_the_weight_is_named_among_three(world, caplog, others, is_named):
    learners = [await add_learner(world, batch_size=size) for size in (9, *itertools.repeat(1, others))]
    await trio.sleep(2)
    await together(learners, lambda each: each.train(2))
    assert len(warned_of(caplog, "of the weight, with 9 samples a step")) == is_named * 3
    assert summary(await diagnose(world)) == [("warning", "dominant_peer", ["t0"])] * is_named

"""Inner optimizers with weights of their own, and lists of them. scripts/campaign conformance tries many more."""

import copy
import functools
import math

import pytest
import pytorch_optimizer as outside
import schedulefree
import torch
from torch.optim import lr_scheduler

from p2pavg import DiLoCoOptimizer, Optimizer
from p2pavg.optim.engine.inner import Follower, reset_state
from p2pavg.optim.replica.torch_optimizers import given_optimizer
from tests.devices import DEVICE
from tests.optim import own_weights
from tests.optim.own_weights import EVERY, Halves, add_halves, take_step, train
from tests.optim.test_torch_habits import alone, dcp, dcp_resume, dcp_state, take_steps
from tests.optim.trainers import assert_identical, batch, decay, flat, loss_of, make_model
from tests.sim.learners import add_learner, resume, save, together
from tests.sim.world import simulated


def stepped(name, steps=3, **options):
    optimizer = EVERY[name](list((model := Halves(**options)).parameters()))
    follower = Follower(optimizer)
    getattr(optimizer, "train", lambda: None)()
    go_on(model, optimizer, follower, steps)
    return model, optimizer, follower


def go_on(model, optimizer, follower, steps):
    for _ in range(steps):
        take_step(model, optimizer, 0)
        follower.after_step()


def write(model, follower, change):
    for each in model.parameters():
        with follower.around_write(each):
            change(each.detach())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("ByName", "FlatWithViews", "Lookahead", "madgrad", "ASGD")),
        ("Masters", {"dtype": torch.bfloat16}),
        ("Masters", {"width": 50_000}),  # its twins are shrunk
        ("Flat", {"width": 50_000}),  # it has none
    ],
)
def test_an_optimizer_goes_on_from_what_is_written(name, options):
    """Where this peer has no data, its weights have to stay there."""
    model, optimizer, follower = stepped(name, **options)
    write(model, follower, lambda weights: weights[:, 1::2].fill_(0.75))
    go_on(model, optimizer, follower, 6)
    held = [*model.parameters(), *(each["ax"] for each in optimizer.state.values() if name == "ASGD")]
    assert all((each[:, 1::2] - 0.75).abs().max() < 1e-3 for each in held)


def test_momentum_that_equals_the_weights_is_left_alone_and_an_idle_write_changes_nothing():
    model, optimizer, follower = stepped("Masters", steps=1, dtype=torch.bfloat16)
    state = optimizer.state[model.weights[0]]
    before = copy.deepcopy(state)
    assert torch.equal(state["velocity"], state["copy"])
    write(model, follower, lambda weights: weights.mul_(1))
    torch.testing.assert_close(state, before, rtol=0, atol=0)
    write(model, follower, lambda weights: weights.add_(1))
    assert (torch.equal(state["velocity"], before["velocity"]), bool((state["copy"] >= 1).all())) == (True, True)


@pytest.mark.parametrize("name", own_weights.REFUSED)
def test_an_optimizer_that_would_undo_a_write_is_refused(name):
    def undo():
        model, optimizer, follower = stepped(name)
        write(model, follower, lambda weights: weights.add_(1))
        go_on(model, optimizer, follower, 1)

    with pytest.raises(ValueError, match=f"(?i)can't be {name}.*would undo every average"):
        undo()


def test_a_step_that_leads_right_back_is_no_undoing():
    optimizer = type("Own", (torch.optim.SGD,), {})((model := Halves()).parameters(), lr=1.0)
    go_on(model, optimizer, follower := Follower(optimizer), 1)
    write(model, follower, lambda weights: weights[:, ::2].fill_(3))
    go_on(model, optimizer, follower, 2)
    assert [each.tolist() for each in model.parameters()] == [[[1, 0] * 4] * 4, [[1, 0] * 4] * 3]


@pytest.mark.parametrize("name", ["Lookahead around masters", "AdamWScheduleFree", "Adagrad"])
def test_after_a_reset_an_optimizer_steps_as_a_new_one(name):
    model, optimizer, follower = stepped(name, spread=0.3)
    for each in model.parameters():
        each.grad.fill_(math.nan)
    optimizer.step()
    fresh = stepped(name, steps=7, spread=0.3)[0]
    follower.forget()
    for own, first in zip(model.parameters(), Halves(spread=0.3).parameters(), strict=True):
        with follower.around_write(own):
            own.detach().copy_(first)
    reset_state(optimizer)
    go_on(model, optimizer, follower, 7)
    assert torch.equal(flat(model.parameters()), flat(fresh.parameters()))


@simulated
async def test_schedule_free_peers_end_with_one_model_in_either_mode(world):
    pair = [await add_halves(world, EVERY["SGDScheduleFree"]) for _ in range(2)]
    await together(pair, lambda each: (train(each, 50), each.index and each.opt.eval(), each.opt.finish()))
    final = flat(pair[0].opt.state_averager.optimizer.param_groups[0]["params"])
    for mode in ("eval", "train"):
        for each in pair:
            getattr(each.opt, mode)()
            assert torch.equal(each.parameters, final)
    assert pair[0].model.error < 0.1


@pytest.mark.parametrize("steps", [3, 4])
@simulated
async def test_a_checkpoint_from_the_mode_for_evaluation_resumes_an_unbroken_run(world, caplog, steps):
    options = {"inner_optimizer": schedulefree.AdamWScheduleFree}
    saver = await add_learner(world, **options)
    await saver.do(lambda: (saver.opt.train(), take_steps(saver, steps), saver.opt.eval()))
    resumed = await resume(world, save(saver), 0, run_id="other", **options)
    await together([saver, resumed], lambda each: (each.opt.train(), take_steps(each, 4)))
    assert torch.equal(saver.parameters, resumed.parameters)
    assert "aren't those of" not in caplog.text


@simulated
async def test_copies_that_no_download_brings_are_set_at_the_start_and_refused_later(world):
    options = {"kind": Optimizer, "optimizer": own_weights.InAList, "target_batch_size": 8}
    pair = [await add_learner(world, seed=seed, **options) for seed in range(2)]
    await together(pair, lambda each: (each.opt.load_state_from_peers(), each.train(2)))
    assert torch.equal(pair[0].parameters, pair[1].parameters)
    late = await add_learner(world, **options)
    with pytest.raises(ValueError, match="can't join with InAList"):
        await late.do(late.opt.load_state_from_peers)


def muon_with_adamw(params):
    matrices, rest = ([each for each in params if (each.dim() == 2) == is_matrix] for is_matrix in (True, False))
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, lr=0.01)]


@simulated
async def test_a_lone_peer_steps_a_list_as_plain_torch_does_also_past_an_overflow(world):
    learner = await add_learner(world, inner_optimizer=muon_with_adamw, outer_optimizer=None, num_inner_steps=9)
    plain = muon_with_adamw(list((model := make_model()).parameters()))
    schedulers, scaler = list(map(decay, plain)), torch.amp.GradScaler(DEVICE.type, init_scale=4)
    for step in range(5):
        for each in (model, learner.opt):
            each.zero_grad()
        loss_of(model, *batch(0, step)).backward()
        scaler.scale(loss_of(learner.model, *batch(0, step))).backward()
        if step == 2:
            learner.model[0].bias.grad.fill_(math.inf)
        if step % 2:
            scaler.unscale_(learner.opt.inner_optimizer.optimizers[0])
        await learner.do(scaler.step if step < 3 else lambda opt: opt.step(scaler=scaler), learner.opt)
        scaler.update()
        for each in (*plain * (step != 2), *schedulers):
            each.step()
    assert torch.equal(learner.parameters, flat(model.parameters()))
    assert learner.opt.scheduler.get_last_lr() == [each.param_groups[0]["lr"] for each in plain]
    assert len(learner.opt.state) == 4


def odd_ones(params):
    """One has a state_dict of its own kind, one state beside the parameters', and one is no torch optimizer."""
    first, second, *rest = params
    wrapper = schedulefree.ScheduleFreeWrapper(torch.optim.SGD(rest, lr=0.05))
    wrapper.train()
    return [outside.Lookahead(torch.optim.Adam([first]), k=2), outside.MADGRAD([second]), wrapper]


@alone
@pytest.mark.parametrize(
    "options",
    [
        {"inner_optimizer": muon_with_adamw},
        {"inner_optimizer": odd_ones, "scheduler": None},
        {"kind": Optimizer, "optimizer": muon_with_adamw, "target_batch_size": 12},
    ],
)
@simulated
async def test_a_list_is_saved_and_loaded_as_one(world, tmp_path, options):
    saver, through_dcp = [await add_learner(world, index=0, run_id=name, **options) for name in "ab"]
    await saver.do(take_steps, saver, 4)
    resumed = await resume(world, save(saver), 0, run_id="c", **options)
    peers = [saver, resumed]
    if "scheduler" not in options:
        await saver.do(lambda: dcp.save(dcp_state(saver), checkpoint_id=tmp_path))
        await through_dcp.do(dcp_resume, through_dcp, tmp_path)
        through_dcp.steps, peers = 4, [*peers, through_dcp]
    await together(peers, take_steps, 5)
    assert all(torch.equal(each.parameters, saver.parameters) for each in peers)


@pytest.mark.parametrize(
    ("given", "error", "said"),
    [
        (lambda _: [], ValueError, "at least one optimizer"),
        (lambda _: [torch.optim.SGD, torch.optim.Adam], TypeError, "pass one that returns the list"),
        (lambda params: [torch.optim.SGD(params), torch.optim.Adam(params[1:])], ValueError, r"1 \(Adam\) both have"),
        (lambda _: lambda _: {"muon": None}, TypeError, "must return a torch.optim.Optimizer or a list"),
    ],
)
def test_a_wrong_list_is_named(given, error, said):
    with pytest.raises(error, match=said):
        given_optimizer("inner_optimizer", given(list((model := make_model()).parameters())), None, model)


@pytest.mark.parametrize("kind", [DiLoCoOptimizer, Optimizer])
@simulated
async def test_a_tensor_stays_the_rate_through_downloads_and_checkpoints(world, kind):
    rates, key = [torch.tensor(0.02) for _ in "ab"], "optimizer" if kind is Optimizer else "inner_optimizer"
    donor, joiner = [
        await add_learner(world, kind=kind, **{key: functools.partial(torch.optim.AdamW, lr=each)}) for each in rates
    ]
    await donor.do(donor.train, 1)
    await joiner.do(joiner.opt.load_state_from_peers)
    await donor.do(lambda: (donor.opt.load_state_dict(save(donor)["optimizer"]), donor.opt.load_state_from_peers()))
    for each, rate in zip((donor, joiner), rates, strict=True):
        assert each.opt.param_groups[0]["lr"] is rate
        assert float(rate) == pytest.approx(0.02 * 0.97**donor.opt.global_step)


@simulated
async def test_a_group_that_is_added_has_one_rate_whenever_that_was(world):
    def unfreeze(learner):
        take_steps(learner, 1 + learner.index)
        learner.opt.add_param_group({"params": learner.model[0].requires_grad_().parameters(), "lr": 0.1})
        learner.train(2)

    pair = []
    for model in (make_model(), make_model()):
        model[0].requires_grad_(False)
        options = {"params": model[2].parameters(), "scheduler": lambda opt: lr_scheduler.LinearLR(opt, 0.5, 1, 12)}
        pair.append(await add_learner(world, model=model, expected_peers=2, **options))
    await together(pair, unfreeze)
    assert_identical(pair)
    assert [[each["lr"] for each in one.opt.param_groups] for one in pair] == [pytest.approx([0.015, 0.075])] * 2


@pytest.mark.parametrize("steps", [6, 7])
@simulated
async def test_a_lone_schedule_free_peer_ends_at_its_average(world, steps):
    options = {"inner_optimizer": schedulefree.AdamWScheduleFree, "outer_optimizer": None, "scheduler": None}
    ended, going = [await add_learner(world, index=0, run_id=each, **options) for each in "ab"]
    await together([ended, going], lambda each: (each.opt.train(), take_steps(each, steps)))
    await ended.do(ended.opt.finish)
    await together([ended, going], lambda each: each.opt.eval())
    torch.testing.assert_close(ended.parameters, going.parameters, rtol=0, atol=1e-6)

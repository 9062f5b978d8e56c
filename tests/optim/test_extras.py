"""Whatever changes in the model is shared, and what stays constant never travels."""

import copy
import functools

import pytest
import torch
import trio
from torch import nn
from torch.nn.utils import prune

from p2pavg import Blockwise4BitQuantization, MatchmakingException, Optimizer
from p2pavg.errors import ProtocolError
from p2pavg.optim.replica import parcels
from p2pavg.run.messages import Form
from tests.devices import DEVICE
from tests.optim.replica.test_streaming import STREAMING
from tests.optim.test_reading import add_reader, fetch
from tests.optim.trainers import INNER, batch, decay, loss_of, make_model
from tests.sim.learners import Learner, add_learner, save, start_learners, together
from tests.sim.ranks import add_site
from tests.sim.world import simulated, until

KINDS = [{}, STREAMING, {"kind": Optimizer}, {"kind": Optimizer, "use_local_updates": True}]


class Net(nn.Module):
    """Batch norm, and a teacher that follows the student through `.data`, which torch doesn't notice."""

    def __init__(self, seed=0):
        super().__init__()
        self.student = make_model(seed).insert(1, nn.BatchNorm1d(8, device=DEVICE))
        self.teacher = copy.deepcopy(self.student[0]).requires_grad_(False)
        self.register_buffer("table", torch.arange(5000.0, device=DEVICE))

    def forward(self, inputs):
        return self.student(inputs)

    def follow(self, *_):
        for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=False):
            slow.data = 0.9 * slow.data + 0.1 * fast.data


async def add(world, seed=0, **options):
    learner = await add_learner(world, model=Net(seed), named=True, **options)
    learner.opt.register_step_post_hook(learner.model.follow)
    return learner


def assert_one_model(*models):
    first, *later = (each if isinstance(each, dict) else each.state_dict() for each in models)
    for each in later:
        torch.testing.assert_close(dict(each), dict(first), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("options", KINDS)
@simulated
async def test_peers_of_any_seed_a_joiner_and_a_reader_end_with_one_model(world, options):
    last = 8 if "kind" in options else 24
    team = [await add(world, seed, **options) for seed in range(2)]
    await together(team, lambda each: each.train_to(last // 2, finish=False))
    team.append(await add(world, 2, **options))
    await together(team, Learner.train_to, last)
    assert_one_model(*(each.model for each in team), (await fetch(await add_reader(world))).tensors)
    assert team[0].opt.last_round.num_peers == 3
    assert not torch.equal(team[0].model.teacher.weight, Net().teacher.weight)


@pytest.mark.parametrize("steps", [6, 7])
@simulated
async def test_a_lone_peer_ends_as_plain_torch_does(world, steps):
    lone, plain = await add(world, outer_optimizer=None), Net()
    await lone.do(lone.train_to, steps)
    scheduler = decay(optimizer := INNER(plain.parameters()))
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(plain, *batch(0, step)).backward()
        optimizer.step(), scheduler.step(), plain.follow()
    torch.testing.assert_close(lone.model.teacher.state_dict(), plain.teacher.state_dict())
    assert (lone.opt.global_step, lone.model.student[1].num_batches_tracked) == (steps, steps)


def with_buffers(**buffers):
    model = make_model()
    for name, value in buffers.items():
        model.register_buffer(name, None if value is None else value.to(DEVICE, copy=True))
    return model


@simulated
async def test_floats_take_the_weighted_mean_without_a_codec_and_all_else_comes_from_the_heaviest(world):
    first = {"mean": torch.zeros(2), "small": torch.zeros((), dtype=torch.bfloat16), "own": torch.zeros(3)}
    first |= {
        "count": torch.tensor(0),
        "flags": torch.zeros(3, dtype=torch.bool),
        "late": None,
        "grown": torch.zeros(0),
    }
    options = {"named": True, "grad_compression": Blockwise4BitQuantization(), "expected_peers": 2}
    light, heavy = [
        await add_learner(world, model=with_buffers(**first), batch_size=size, **options) for size in (1, 3)
    ]
    for model, value in (light.model, 4), (heavy.model, 8):
        model.mean += torch.tensor([value, value / 1024], device=DEVICE)
        model.small.fill_(value), model.count.fill_(2**62 + value), model.flags.fill_(value == 8)
        model.grown = torch.full((value,), float(value), device=DEVICE)
    light.model.own += 0.1
    light.model.late = torch.tensor([1j], device=DEVICE)
    await together([light, heavy], Learner.train, 1)
    assert_one_model(light.model, heavy.model)
    assert {name: each.tolist() for name, each in light.model.named_buffers()} == {
        "mean": [7, 7 / 1024],
        "small": 7,
        "own": torch.full((3,), 0.1).tolist(),
        "count": 2**62 + 8,
        "flags": [True] * 3,
        "late": [1j],
        "grown": [8] * 8,
    }


@simulated
async def test_a_buffer_travels_only_in_the_epoch_in_which_it_changes(world):
    pair = await start_learners(world, 2, functools.partial(with_buffers, table=torch.zeros(5000)), named=True)
    sent = []
    for epoch in 1, 2, 3:
        for each in pair:
            each.model.table.data[1234] += epoch == 2
        await together(pair, Learner.train, epoch)
        sent.append(sum(pair[0].opt.last_round.bytes_sent.values()))
    assert sent == [4 * 57, 4 * 5057, 4 * 57]


@simulated
async def test_a_constant_buffer_that_differs_is_the_first_peers(world):
    pair = [await add_learner(world, model=with_buffers(scale=torch.tensor(each))) for each in (2.0, 3.0)]
    await pair[0].do(pair[0].step)
    await together(pair, Learner.train_to, 6)
    assert [each.model.scale for each in pair] == [2, 2]


@pytest.mark.parametrize("count", [1, 2])
@simulated
async def test_a_nan_in_the_statistics_stays_at_home_and_is_mended(world, count):
    team = [await add(world) for _ in range(count)]
    await together(team, Learner.train, 1)
    team[0].model.student[1].running_mean[0] = torch.nan
    await together(team, Learner.train_to, 6)
    assert_one_model(*(each.model for each in team))
    assert team[0].model.student[1].running_mean.isfinite().all()


@pytest.mark.parametrize("second", ["finishes", "has nothing new", "dies", "trains on", "stalls"])
@simulated
async def test_what_changes_after_the_last_exchange_is_taken_by_all_or_none(world, second):
    a, b = await start_learners(world, 2, functools.partial(with_buffers, level=torch.tensor(0.0)), min_peers=2)
    a.model.level += 1
    idle = await add_learner(world, model=with_buffers(level=torch.tensor(0.0)))
    await idle.do(idle.opt.load_state_from_peers)
    await together([a, b], Learner.train, 1)
    a.model.level += 2
    a.begin(a.opt.finish)
    await trio.sleep(3)
    b.model.level += 4 * (second != "has nothing new")
    if second == "dies":
        b.process.kill()
    elif second != "stalls":
        await b.do(b.step if second == "trains on" else b.opt.finish)
    await until(lambda: not a.busy, 620 if second == "stalls" else 20)
    assert (a.error, a.model.level, a.opt.global_step, a.opt.local_epoch) == (
        None,
        1 + 3 * (second == "finishes"),
        3,
        1,
    )
    assert second in ("dies", "trains on", "stalls") or b.model.level == a.model.level


@pytest.mark.parametrize(("steps", "options"), [(2, {}), (7, {}), (11, STREAMING), (4, {"kind": Optimizer})])
@simulated
async def test_a_resume_repeats_an_unbroken_run(world, steps, options):
    unbroken = await add(world, **options)
    await unbroken.do(lambda: [unbroken.step() for _ in range(steps)])
    saved, resumed = save(unbroken), await add(world, 5, index=0, run_id="fork", **options)
    await resumed.do(resumed.opt.load_state_dict, saved["optimizer"])
    resumed.model.load_state_dict(saved["model"])
    resumed.steps = steps
    await together([unbroken, resumed], Learner.train_to, 3 if "kind" in options else 19)
    assert_one_model(unbroken.model, resumed.model)


@simulated
async def test_a_checkpoint_has_what_a_models_own_may_lack(world):
    one = await add(world)
    await one.do(one.train_to, 6)
    resumed = await add(world, run_id="fork")
    await resumed.do(resumed.opt.load_state_dict, save(one)["optimizer"])
    await resumed.do(resumed.opt.load_state_from_peers)
    assert_one_model(one.model, resumed.model)


@pytest.mark.parametrize("sharded", [False, True])
@simulated
async def test_every_rank_of_a_site_takes_a_frozen_parameter_that_moves(world, sharded):
    def make():
        model = with_buffers(count=torch.tensor(0))
        model[0].bias.requires_grad_(False)
        return model

    site, peer = await add_site(world, sharded=sharded, make=make), await add_learner(world, model=make())
    await together([*site, peer], Learner.train, 1)
    for rank in site:
        rank.model[0].bias.data += 1
    peer.model[0].bias.data += 3
    peer.model.count += 5
    await together([*site, peer], Learner.train_to, 6)
    assert torch.equal(site.parameters, peer.parameters)
    torch.testing.assert_close(peer.model[0].bias, make()[0].bias + 2)
    assert [each.model.count for each in site] == [5, 5]


def frozen_at_first():
    model = make_model()
    model[0].requires_grad_(False)
    return model


async def add_finetuner(world, **options):
    model = frozen_at_first()
    key = "optimizer" if "kind" in options else "inner_optimizer"
    options |= {key: INNER(model[2].parameters()), "scheduler": None}
    return await add_learner(world, model=model, named=True, **options)


def add_gain(learner):
    learner.model[1].gain = nn.Parameter(torch.ones(1))
    learner.opt.inner_optimizer.add_param_group({"params": [learner.model[1].gain]})


def unfreeze(learner):
    learner.opt.inner_optimizer.add_param_group({"params": learner.model[0].requires_grad_(True).parameters()})


@simulated
async def test_a_backbone_that_is_unfrozen_is_averaged_and_a_joiner_gets_it(world):
    team = [await add_finetuner(world) for _ in range(2)]
    await together(team, Learner.train, 1)
    await together(team, unfreeze)
    await together(team, Learner.train, 3)
    team.append(await add_finetuner(world))
    await together(team, Learner.train_to, 15)
    assert_one_model(*(each.model for each in team))
    assert not torch.equal(team[2].model[0].weight, frozen_at_first()[0].weight)


@pytest.mark.parametrize(
    ("options", "change", "said"),
    [
        ({"kind": Optimizer}, unfreeze, r"0\.weight was unfrozen"),
        ({}, add_gain, r"1\.gain wasn't in"),
        ({}, lambda each: each.opt.inner_optimizer.add_param_group({"params": [torch.ones(1)]}), "parameter 2 wasn't"),
    ],
)
@simulated
async def test_what_cannot_be_averaged_is_refused_by_name(world, options, change, said):
    one = await add_finetuner(world, **options)
    await one.do(one.train, 1)
    change(one)
    with pytest.raises(ValueError, match=said):
        await one.do(one.train, 2)


@simulated
async def test_a_buffer_that_is_made_later_is_refused_once_it_changes(world):
    one = await add_learner(world)
    one.model.register_buffer("cache", torch.zeros(1))
    await one.do(one.train, 2)
    one.model.cache += 1
    with pytest.raises(ValueError, match="cache wasn't in the model"):
        await one.do(one.train, 3)


@simulated
async def test_two_optimizers_of_one_model_leave_each_others_parameters_alone(world):
    model = make_model()
    first = await add_learner(world, model=model, named=True, params=model[0].parameters())
    second = await add_learner(world, model=model, named=True, params=model[2].parameters(), run_id="head")
    await first.do(first.step), await second.do(second.step)
    assert first.opt._stepper.replica.extras.origin.tensors == {}


@pytest.mark.parametrize(
    "form", [Form("float32", (2**40, 2**20), False), Form("int64", (1,), False), Form("x", (), True)]
)
def test_an_offer_that_this_peer_cannot_hold_is_refused(form):
    with pytest.raises(ProtocolError):
        parcels.check(((form, b"\x01"),))


@simulated
async def test_a_teacher_that_is_replaced_and_a_few_rows_of_a_large_bank_are_noticed(world, monkeypatch):
    monkeypatch.setattr("p2pavg.optim.site.watch.TURN_BYTES", 0)

    def make():
        (model := Net()).bank = nn.Parameter(torch.zeros(5000, device=DEVICE), requires_grad=False)
        return model

    def train(each):
        each.train_to(4, finish=False)
        each.model.teacher = copy.deepcopy(each.model.student[0]).requires_grad_(False)
        each.model.bank.data[1] = each.index + 1
        each.train_to(6)

    await together(pair := await start_learners(world, 2, make, named=True), train)
    assert_one_model(*(each.model for each in pair), (await fetch(await add_reader(world))).tensors)


@simulated
async def test_with_bare_parameters_the_model_around_them_is_shared_however_it_is_wrapped(world):
    models = [Net(), Net()]
    wrapper = nn.ModuleDict({"online": models[0].student, "average": copy.deepcopy(models[0].student)})
    whole = [await add_learner(world, model=each.student) for each in models]
    heads = [
        await add_learner(world, model=(each := Net()), params=each.student[3].parameters(), run_id="head")
        for _ in "ab"
    ]
    await together([*whole, *heads], Learner.train_to, 9)
    assert_one_model(wrapper.online, models[1].student)
    assert_one_model(*(each.model for each in heads))


@simulated
async def test_a_landing_does_not_spoil_another_optimizers_backward_pass(world):
    gan = nn.ModuleDict({"maker": Net().student, "judge": nn.Linear(1, 1, device=DEVICE)})
    judge = await add_learner(world, model=gan, named=True, params=gan.judge.parameters(), num_inner_steps=1)
    fake = gan.maker(batch(0, 0)[0].to(DEVICE))
    gan.judge(fake.detach()).sum().backward()
    await judge.do(judge.opt.step)
    fake.sum().backward()
    assert judge.opt.local_epoch == 1


@simulated
async def test_pruning_masks_that_differ_are_refused(world):
    pair = await start_learners(world, 2, named=True)
    await together(pair, Learner.train, 1)
    for each in pair:
        prune.l1_unstructured(each.model[0], "weight", 1 + each.index)
        each.begin(each.train, 3)
    await until(lambda: not any(each.busy for each in pair), 700)
    (error,) = [each.error for each in pair if each.error]
    assert isinstance(error, MatchmakingException)
    assert "0.weight_mask wasn't in the model" in str(error)

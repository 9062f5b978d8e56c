"""What never travels in a round is compared: frozen parameters, the config, and the order of parameters."""

import functools
import math

import pytest
import torch
import trio
from torch import nn

from p2pavg import DiLoCoOptimizer, MatchmakingException, Optimizer
from tests.devices import DEVICE
from tests.optim.test_extras import assert_one_model, with_buffers
from tests.optim.test_reading import add_reader, fetch
from tests.optim.trainers import INNER, make_model, make_wide_model
from tests.seed.seeds import Seed
from tests.sim.learners import Learner, add_learner, save, together
from tests.sim.world import simulated


def adapted(head):
    model = make_model()
    model.base = nn.Parameter(torch.ones(1000, device=DEVICE), requires_grad=False)
    model.head = nn.Parameter(torch.full((20,), float(head), device=DEVICE), requires_grad=False)
    return model


async def add(world, head=0, saved=None, **options):
    learner = await add_learner(world, model=adapted(head), named=True, **options)
    if saved:
        await learner.do(learner.opt.load_state_dict, saved["optimizer"])
        learner.model.load_state_dict({**saved["model"], "head": learner.model.head})  # as peft, which doesn't save it
    return learner


@pytest.mark.parametrize("epoch", [0, 2])
@simulated
async def test_a_small_frozen_parameter_is_the_runs_for_joiners_readers_and_resumed_peers(world, caplog, epoch):
    first, joiner = await add(world, 1), await add(world, 2)
    await first.do(lambda: first.train(epoch) if epoch else first.step())
    assert await joiner.do(joiner.opt.load_state_from_peers)
    assert joiner.model.head[0] == 1
    assert "it has taken the run's head" in caplog.text
    assert "initial parameters aren't the run's" not in caplog.text
    await together([first, joiner], Learner.train_to, 12)
    resumed = await add(world, 3, save(first), run_id="fork")
    await resumed.do(resumed.opt.load_state_from_peers)
    read = (await fetch(await add_reader(world))).tensors
    assert_one_model(first.model, joiner.model, resumed.model, {"base": first.model.base, **read})
    assert ("base" not in read, first.model.head[0]) == (True, 1)


@pytest.mark.parametrize("is_held", [True, False])
@simulated
async def test_a_resume_with_a_new_head_takes_the_runs_if_anybody_has_it(world, caplog, is_held):
    first = await add(world, 1)
    await first.do(first.train, 1)
    team = [await add(world, head, save(first)) for head in (2, 3)]
    if is_held:
        team.append(first)
    else:
        await first.do(first.opt.shutdown)
    await together(team, Learner.train_to, 12)
    assert_one_model(*(each.model for each in team))
    assert (team[0].model.head[0] == 1) == is_held
    assert "differs in head from that of the optimizer's checkpoint" in caplog.text


@simulated
async def test_a_seed_gives_back_what_has_moved_and_refuses_another_base(world, tmp_path, caplog):
    await Seed(world, tmp_path).start()
    first = await add(world, 1)
    first.model.register_forward_hook(lambda model, *_: model.base.data.add_(1).sum() and None)
    await first.do(first.train_to, 6)
    await first.do(first.opt.shutdown)
    late = await add(world, 2)
    await late.do(late.opt.load_state_from_peers)
    assert (late.model.base[0], late.model.head[0]) == (7, 2)
    assert "differ in head from the run's, which nobody has now" in caplog.text


CONFIG = {"tokenizer": "gpt2", "lora": {"alpha": 8, "targets": ("q", "v")}, "limit": math.nan}


@pytest.mark.parametrize("kind", [DiLoCoOptimizer, Optimizer])
@pytest.mark.parametrize(
    ("other", "said"),
    [
        (CONFIG | {"lora": {"targets": ["q", "v"], "alpha": 8.0}}, None),
        (CONFIG | {"lora": {"alpha": 64, "targets": ("q", "v")}}, r"config\['lora'\]\['alpha'\] is 64 here but 8 in"),
        (None, r"config\['limit'\] is missing here but nan in the run, and 2 more differ"),
    ],
)
@simulated
async def test_a_config_that_differs_is_refused_with_its_key_and_both_values(world, kind, other, said):
    first, second = [await add_learner(world, kind=kind, config=each) for each in (CONFIG, other)]
    await first.do(first.step)
    if said:
        with pytest.raises(MatchmakingException, match=said):
            await second.do(second.step)
    await together([first] if said else [first, second], Learner.train, 2)
    assert first.opt.last_round.num_peers == (1 if said else 2)
    assert (await fetch(await add_reader(world))).config["lora"] == {"alpha": 8, "targets": ["q", "v"]}


@simulated
async def test_a_checkpoint_takes_another_config_only_as_a_fork(world):
    first = await add(world, config={"alpha": 8})
    await first.do(first.train, 1)
    same, fork = [await add(world, 0, save(first), config={"alpha": 64}, run_id=each) for each in ("run", "fork")]
    with pytest.raises(ValueError, match=r"config\['alpha'\] is 64 here but 8 in the optimizer's checkpoint"):
        await same.do(same.step)
    await fork.do(fork.train, 2)
    assert (await fetch(await add_reader(world), "fork")).config == {"alpha": 64}


@pytest.mark.parametrize(
    ("config", "kind", "said"),
    [
        ("gpt2", TypeError, "config must be a dict, not str"),
        ({"dtype": torch.float32}, TypeError, "config may hold only .* but it has a dtype"),
        ({("a", "b"): 1}, TypeError, "config"),
        ({"text": "x" * 2**20}, ValueError, "config takes 1,048,588 characters"),
    ],
)
def test_a_config_that_is_no_plain_data_is_refused_at_once(config, kind, said):
    options = {"dht": None, "run_id": "run", "batch_size": 1, "num_inner_steps": 1, "inner_optimizer": INNER}
    with pytest.raises(kind, match=said):
        DiLoCoOptimizer(model=make_model(), config=config, **options)


@simulated
async def test_bare_parameters_in_another_order_are_refused(world):
    def make(order):
        model = nn.Sequential(nn.Linear(5, 5, bias=False), nn.Linear(5, 5, bias=False), nn.Linear(5, 1))
        return {"model": model, "params": [list(model.parameters())[each] for each in order]}

    first, odd = await add_learner(world, **make([0, 1, 2, 3])), await add_learner(world, **make([1, 0, 2, 3]))
    await first.do(first.step)
    with pytest.raises(MatchmakingException, match=r"parameter 0 is '1\.weight' here but '0\.weight' in the run"):
        await odd.do(odd.step)


@pytest.mark.parametrize("state", [torch.zeros(1, 5), torch.zeros(3), "text"])
@simulated
async def test_an_outer_state_of_another_shape_is_refused_when_it_is_loaded(world, state):
    one = await add_learner(world)
    await one.do(one.train, 1)
    saved, before = save(one)["optimizer"], one.bits
    saved["state_dict_outer"]["state"][0]["momentum_buffer"] = state
    for load in (
        functools.partial(one.opt.load_state_dict, saved),
        functools.partial(one.opt.state_averager.optimizer.load_state_dict, saved["state_dict_outer"]),
    ):
        with pytest.raises(ValueError, match=r"momentum_buffer is .* for parameter 0, which is \[8, 5\]"):
            await one.do(load)
    assert one.bits == before


@pytest.mark.parametrize("logs_first", [True, False])
@simulated
async def test_a_joiners_loss_from_before_its_download_is_not_published(world, logs_first):
    first, joiner = await add_learner(world), await add_learner(world, seed=1)
    await first.do(first.train, 1)

    def train(learner):
        while learner.opt.local_epoch < 2:
            loss = {"loss": 1 if learner.opt.local_epoch else 100}
            calls = [learner.step, functools.partial(learner.opt.log_metrics, loss)]
            for call in calls[:: -1 if logs_first else 1]:
                call()

    joiner.begin(train, joiner)
    await trio.sleep(4)
    await first.do(train, first)
    assert (first.opt.last_round.num_peers, first.opt.last_round.metrics) == (2, {"loss": 1})


@simulated
async def test_a_joiner_with_a_schedule_and_another_length_of_epoch_is_refused(world):
    first, odd = await add_learner(world), await add_learner(world, num_inner_steps=5)
    await first.do(first.train, 1)
    first.begin(first.train, 9)
    with pytest.raises(MatchmakingException, match="num_inner_steps is 5 here but 3 on t0"):
        await odd.do(odd.train, 9)
    await first.do(first.sleep, 30)
    assert (first.error, first.opt.local_epoch) == (None, 9)


@simulated
async def test_neither_a_resumed_peer_nor_its_joiner_imposes_what_it_has_not_loaded(world):
    def make(value):
        (model := adapted(value)).register_buffer("features", torch.tensor(float(value), device=DEVICE))
        return {"model": model, "named": True}

    first = await add_learner(world, **make(1))
    await first.do(first.train, 1)
    resumed = [await add_learner(world, **make(3)) for _ in range(3)]
    await together(resumed, lambda each: each.opt.load_state_dict(save(first)["optimizer"]))
    await trio.sleep(3)
    joiner = await add_learner(world, **make(2))
    await joiner.do(joiner.opt.load_state_from_peers)
    await together(team := [first, joiner, resumed[0]], Learner.train_to, 12)
    assert [(each.model.head[0], each.model.features) for each in team] == [(1, 1)] * 3


@simulated
async def test_a_constant_buffer_of_another_shape_is_refused(world):
    first, odd = [await add_learner(world, model=with_buffers(rope=torch.ones(size)), named=True) for size in (4, 8)]
    await first.do(first.step)
    with pytest.raises(MatchmakingException, match=r"rope is \[8\] here but \[4\] in the run"):
        await odd.do(odd.step)


@simulated
async def test_the_first_round_awaits_the_download_of_an_expected_peer(world):
    pair = [await add_learner(world, model=make_wide_model(), expected_peers=2, pace=0) for _ in range(2)]
    pair[1].model.unused.data += 1
    pair[0].host.rate = 5000
    pair[0].begin(pair[0].train, 1)
    await trio.sleep(5)
    await pair[1].do(lambda: (pair[1].opt.load_state_from_peers(), pair[1].train(1)))
    assert pair[1].opt.last_round.global_batch == 24

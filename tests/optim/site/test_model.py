"""What `model=` adds: names, buffers, a check of the frozen parameters, and a state that a reader can use."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from p2pavg import AllreduceException, DiLoCoOptimizer, MatchmakingException, Optimizer
from p2pavg.optim.replica import shared_state
from p2pavg.optim.site import tensors
from p2pavg.optim.site.model import Model
from p2pavg.run.header import Wanted
from tests.devices import DEVICE
from tests.optim.trainers import INNER, assert_identical, make_model
from tests.sim.learners import Learner, add_learner, start_learners, together
from tests.sim.world import simulated


def normalized(seed=0):
    first, _, last = make_model(seed)
    return nn.Sequential(first, nn.BatchNorm1d(8, device=DEVICE), last)


def adapted(last_frozen_value=0.0):
    model = make_model()
    model.base = nn.Parameter(torch.zeros(100_001, device=DEVICE), requires_grad=False)
    model.base[-2] = last_frozen_value
    return model


def test_names_lose_the_prefixes_of_wrappers_and_keep_the_users_own():
    inner = nn.ModuleDict({"module": checkpoint_wrapper(normalized()), "head": nn.Linear(8, 1, bias=False)})
    inner["head"].weight = inner["module"][2].weight
    inner.register_buffer("cache", torch.zeros(1), persistent=False)
    compiled = nn.Module()
    compiled._orig_mod = inner
    outside = nn.Parameter(torch.zeros(1))
    model = Model(nn.DataParallel(compiled), [*inner.parameters(), outside])
    assert model.names == (*(f"module.{layer}.{name}" for layer in "012" for name in ("weight", "bias")), "6")
    assert list(model.buffers()) == [
        f"module.1.{each}" for each in ("running_mean", "running_var", "num_batches_tracked")
    ]


def test_a_model_that_the_optimizer_does_not_train_is_refused():
    options = {"dht": None, "run_id": "run", "batch_size": 1, "num_inner_steps": 1}
    with pytest.raises(ValueError, match="none of the trainable parameters is model's"):
        DiLoCoOptimizer(model=make_model(), inner_optimizer=INNER(make_model().parameters()), **options)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        DiLoCoOptimizer(model=make_model().parameters(), inner_optimizer=INNER, **options)


@pytest.mark.parametrize("kind", [DiLoCoOptimizer, Optimizer])
@simulated
async def test_a_joiner_gets_the_runs_buffers_and_the_donors_still_share_one_snapshot(world, kind):
    donors = await start_learners(world, 2, normalized, named=True, kind=kind)
    await together(donors, Learner.train, 2)
    assert torch.equal(donors[0].model[1].running_mean, donors[1].model[1].running_mean)
    snapshots = [
        shared_state.take_snapshot(each.opt._stepper.replica, each.driver._config.describe_state, Wanted())
        for each in donors
    ]
    assert snapshots[0].manifest == snapshots[1].manifest

    donors[0].model[1].running_var[0] = donors[1].model[1].running_var[0] = torch.inf  # buffers may hold anything
    await together(donors, Learner.train, 3)
    assert donors[0].model[1].running_var[0] == torch.inf
    late = await add_learner(world, model=normalized(9), named=True, kind=kind)
    assert await late.do(late.opt.load_state_from_peers)
    got = late.model.state_dict()
    assert all(all(torch.equal(got[name], own) for name, own in each.model.state_dict().items()) for each in donors)
    assert (late.opt.run_id, late.opt.dht) == ("run", late.peer)


@simulated
async def test_parameters_in_another_order_are_refused_by_name(world):
    def make():
        return nn.Sequential(nn.Linear(5, 5, bias=False), nn.Linear(5, 5, bias=False), nn.Linear(5, 1))

    (first,) = await start_learners(world, 1, make, named=True)
    await first.do(first.train, 1)
    first.begin(first.train, 9)
    one, two, *rest = (model := make()).parameters()
    odd = await add_learner(world, model=model, named=True, params=[two, one, *rest])
    with pytest.raises(AllreduceException, match=r"tensor 0 is 1\.weight, .* but 0\.weight, "):
        await odd.do(odd.train, 9)


@pytest.mark.parametrize("epoch", [0, 2])
@simulated
async def test_another_frozen_base_is_refused_and_overwrites_nothing(world, epoch):
    team = await start_learners(world, 2, adapted, named=True)
    await together(team, lambda each: each.train(epoch) if epoch else each.step())
    odd = await add_learner(world, model=adapted(1.0), named=True)
    before = odd.parameters
    with pytest.raises(MatchmakingException, match="frozen parameters aren't the run's, in base"):
        await odd.do(odd.opt.load_state_from_peers)
    assert torch.equal(odd.parameters, before)
    await together(team, Learner.train, 4)
    assert_identical(team)


@simulated
async def test_a_base_that_is_loaded_after_the_optimizer_is_made_counts(world):
    team = [await add_learner(world, model=adapted(value), named=True) for value in (1.0, 2.0)]
    for each in team:
        each.model.load_state_dict(adapted().state_dict())
    await together(team, Learner.train, 2)
    assert team[0].opt.last_round.num_peers == 2


@simulated
async def test_a_resume_on_another_base_is_refused(world):
    (one,) = await start_learners(world, 1, adapted, named=True)
    await one.do(one.train, 1)
    await one.do(one.opt.load_state_dict, copy.deepcopy(one.opt.state_dict()))
    one.model.base[7] = 1
    with pytest.raises(ValueError, match="frozen parameters aren't those of the optimizer's checkpoint"):
        await one.do(one.step)
    one.model.base[7] = 0
    await one.do(one.train, 2)


class Packed(torch.Tensor):
    """A quantized weight that has no operators."""

    @staticmethod
    def __new__(cls, codes):
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.bfloat16)
        made.codes = codes
        return made

    def __tensor_flatten__(self):
        return ["codes"], None

    @classmethod
    def __torch_dispatch__(cls, *arguments, **options):
        raise NotImplementedError


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "convert",
    [Packed, torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, torch.Tensor.t, lambda x: x.to(torch.float8_e4m3fn)],
)
def test_every_value_of_a_frozen_tensor_of_any_kind_is_compared(convert):
    one, other = torch.ones(64, 64), torch.ones(64, 64)
    other[63, 61] = 2
    digests = [tensors.fast_digest([convert(each)]) for each in (one, one.clone(), other)]
    assert digests[0] == digests[1] != digests[2]

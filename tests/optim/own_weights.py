"""Inner optimizers that keep their own copy of the weights, and peers that can learn only from one another."""

import functools
import warnings
from dataclasses import dataclass

import numpy as np
import pytorch_optimizer as outside
import schedulefree
import torch
from torch import nn

from p2pavg.optim.engine.inner import Follower
from tests.devices import DEVICE
from tests.sim.learners import add_learner, together
from tests.sim.world import simulated

RATE, H, TOTAL = 0.05, 20, 120
LEARNT = 0.2  # an error


class Masters(torch.optim.Optimizer):
    """SGD with momentum, on fp32 copies that it writes over the model. Each subclass keeps those in another place."""

    def __init__(self, params, lr=RATE):
        super().__init__(params, {"lr": lr})
        self.make([each for group in self.param_groups for each in group["params"]])

    def make(self, parameters):
        pass

    def master(self, index, parameter):
        return self.state[parameter].setdefault("copy", parameter.to(torch.float32, copy=True))

    @torch.no_grad()
    def step(self, closure=None):
        pairs = ((group, each) for group in self.param_groups for each in group["params"])
        for index, (group, each) in enumerate(pairs):
            if each.grad is not None:
                master, state = self.master(index, each), self.state[each]
                state["velocity"] = 0.5 * state.get("velocity", 0) - group["lr"] * each.grad.float()
                each.copy_(master.add_(state["velocity"]))


def _copies(parameters):
    return [each.detach().to(torch.float32, copy=True) for each in parameters]


class InStateFromTheStart(Masters):
    def make(self, parameters):
        self.state.update({each: {"copy": own} for each, own in zip(parameters, _copies(parameters), strict=True)})

    def master(self, index, parameter):
        return self.state[parameter]["copy"]


class InGroups(Masters):
    def make(self, parameters):
        for group in self.param_groups:
            group["copies"] = _copies(group["params"])

    def master(self, index, parameter):
        return [each for group in self.param_groups for each in group["copies"]][index]


class InAList(Masters):
    def make(self, parameters):
        self.copies = _copies(parameters)

    def master(self, index, parameter):
        return self.copies[index]


class ByName(Masters):
    def make(self, parameters):
        self.copies = {f"layer{index}": each for index, each in enumerate(_copies(parameters))}

    def master(self, index, parameter):
        return self.copies[f"layer{index}"]


class ById(Masters):
    def make(self, parameters):
        self.copies = {}

    def master(self, index, parameter):
        return self.copies.setdefault(id(parameter), _copies([parameter])[0])


class OnParameters(Masters):
    def make(self, parameters):
        for each, own in zip(parameters, _copies(parameters), strict=True):
            each.main_param = own

    def master(self, index, parameter):
        return parameter.main_param


@dataclass
class _Pair:
    parameter: torch.Tensor
    copy: torch.Tensor


class InObjects(Masters):
    def make(self, parameters):
        self.pairs = list(map(_Pair, parameters, _copies(parameters)))[::-1]

    def master(self, index, parameter):
        return next(each.copy for each in self.pairs if each.parameter is parameter)


class Flat(Masters):
    def make(self, parameters):
        self.flat = torch.cat([*(each.flatten() for each in _copies(parameters)), torch.zeros(3, device=DEVICE)])
        self.starts = np.cumsum([0, *(each.numel() for each in parameters)]).tolist()

    def master(self, index, parameter):
        return self.flat[self.starts[index] : self.starts[index + 1]].view_as(parameter)


class FlatWithViews(Flat):
    def make(self, parameters):
        super().make(parameters)
        self.views = [Flat.master(self, index, each) for index, each in enumerate(parameters)]

    def master(self, index, parameter):
        return self.views[index]


class AroundAdam(torch.optim.Optimizer):
    """Another optimizer steps the copies."""

    def __init__(self, params, lr=RATE):
        super().__init__(params, {"lr": lr})
        self.base = torch.optim.Adam(_copies(self.param_groups[0]["params"]), lr)

    @torch.no_grad()
    def step(self, closure=None):
        pairs = list(zip(self.param_groups[0]["params"], self.base.param_groups[0]["params"], strict=True))
        for each, master in pairs:
            master.grad = None if each.grad is None else each.grad.float()
        self.base.step()
        for each, master in pairs:
            each.copy_(master)


class Kahan(Masters):
    """Its residual belongs to no weight in particular, and needs no moving."""

    @torch.no_grad()
    def step(self, closure=None):
        for each in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            lost = self.state[each].setdefault("lost", torch.zeros_like(each))
            old = each.clone()
            each.add_(lost.sub_(each.grad, alpha=2 * self.param_groups[0]["lr"]))
            lost.add_(old - each)


class InNumpy(Masters):
    def make(self, parameters):
        self.copies = [each.cpu().numpy() for each in _copies(parameters)]

    @torch.no_grad()
    def step(self, closure=None):
        for each, master in zip(self.param_groups[0]["params"], self.copies, strict=True):
            master[...] -= self.param_groups[0]["lr"] * each.grad.float().cpu().numpy()
            each.copy_(torch.tensor(master))


def in_a_closure(params):
    copies = _copies(params := list(params))
    return type("InAClosure", (Masters,), {"master": lambda self, index, _: copies[index]})(params)


def wrapped(wrapper, base=torch.optim.SGD, **options):
    return lambda params: wrapper(base(params, lr=2 * RATE), **options)


_PLACES = (Masters, InStateFromTheStart, InGroups, InAList, ByName, ById, OnParameters, InObjects, Flat, FlatWithViews)
MASTERS = {each.__name__: each for each in (*_PLACES, AroundAdam, Kahan)}
HIDDEN = {"InNumpy": InNumpy, "InAClosure": in_a_closure}
REFUSED = (*HIDDEN, "ftrl")
SCHEDULE_FREE = {
    **{
        name: functools.partial(kind, lr=4 * RATE)
        for name, kind in vars(schedulefree).items()
        if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)
    },
    "ScheduleFreeWrapper": wrapped(schedulefree.ScheduleFreeWrapper),
    "ScheduleFreeWrapperReference": wrapped(schedulefree.ScheduleFreeWrapperReference),
}
WRAPPERS = {
    "Lookahead": wrapped(outside.Lookahead),
    "slow Lookahead": wrapped(outside.Lookahead, k=20),
    "Lookahead around masters": wrapped(outside.Lookahead, InAList),
    "outside.ScheduleFreeWrapper": wrapped(outside.ScheduleFreeWrapper),
    "OrthoGrad": wrapped(outside.OrthoGrad),
    "TRAC": wrapped(outside.TRAC),
}


_OUTSIDE = {name: outside.load_optimizer(name) for name in outside.get_supported_optimizers()}
_TORCHS = {name: each for name, each in vars(torch.optim).items() if isinstance(each, type)}
EVERY = {
    **MASTERS,
    **HIDDEN,
    **SCHEDULE_FREE,
    **WRAPPERS,
    **{name: functools.partial(kind, lr=RATE) for name, kind in (_TORCHS | _OUTSIDE).items()},
    **{name: functools.partial(_OUTSIDE[name], lr=1.0) for name in _OUTSIDE if name.startswith(("dadapt", "prodigy"))},
    "ranger21": functools.partial(outside.Ranger21, lr=RATE, num_iterations=TOTAL),
}


class Halves(nn.Module):
    """Each of two peers has data for only half of each weight, whose right value is 1."""

    def __init__(self, dtype=torch.float32, spread=0.0, width=8):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        values = [spread * torch.randn(shape, generator=generator) for shape in ((4, width), (3, width))]
        self.weights = nn.ParameterList(each.to(DEVICE, dtype) for each in values)

    def forward(self, peer):
        """With None, on both peers' data."""
        parts = (each if peer is None else each[:, peer::2] for each in self.weights)
        return sum((each.float() - 1).square().sum() for each in parts) / 2

    @property
    def error(self):
        return float(self(None).detach()) * 2 / sum(each.numel() for each in self.weights)


def _alone(factory, model, peer):
    optimizer = factory(list(model.parameters()))
    getattr(optimizer, "train", lambda: None)()
    for _ in range(TOTAL // 3):
        take_step(model, optimizer, peer)
    return model.error


def take_step(model, optimizer, peer):
    def closure():
        model.zero_grad()
        (loss := model(peer)).backward()
        return loss

    closure()
    optimizer.step(closure)


def train(learner, until=TOTAL):
    learner.opt.train()
    while learner.opt.global_step < until:
        take_step(learner.model, learner.opt, learner.index)


async def add_halves(world, factory, dtype=torch.float32, spread=0.0, width=8, **options):
    usual = {"inner_optimizer": factory, "outer_optimizer": None, "num_inner_steps": H, "expected_peers": 2}
    usual = {"optimizer": factory, "use_local_updates": True} if "kind" in options else usual
    return await add_learner(world, model=Halves(dtype, spread, width), scheduler=None, **usual | options)


def measure(factory, dtype=torch.float32, spread=0.0, steps=TOTAL):
    """The errors of plain torch on all the data for a third of TOTAL, and of two peers, who must end as one.

    Peers that undo each average end at about 0.25. None if plain torch fails, or learns too little to tell.
    """
    errors = []

    @simulated
    async def scenario(world):
        pair = [await add_halves(world, factory, dtype, spread) for _ in range(2)]
        await together(pair, lambda each: (train(each, steps), each.opt.finish(), each.opt.eval()))
        assert torch.equal(pair[0].parameters, pair[1].parameters), "the peers hold two models"
        errors.append(pair[0].model.error)

    with warnings.catch_warnings(action="ignore"):
        try:
            plain, lone = (_alone(factory, Halves(dtype, spread), peer) for peer in (None, 0))
        except Exception:
            return None
        if not (plain < 0.05 and lone < 0.6):
            return None
        scenario()
    return plain, errors[0]


def _gap_left(factory, dtype, written_at):
    """How much of a change to the weights for which it has no data is left after 30 steps."""
    ends = []
    for change in (0, 0.5):
        model = Halves(dtype, spread=0.3)
        for each in model.parameters() if written_at is None else ():
            each.detach()[:, 1::2] += change
        torch.manual_seed(0)
        follower = Follower(optimizer := factory(list(model.parameters())))
        getattr(optimizer, "train", lambda: None)()
        for step in range(30):
            for each in model.parameters() if step == written_at else ():
                with follower.around_write(each):
                    each.detach()[:, 1::2] += change
            take_step(model, optimizer, 0)
            follower.after_step()
        ends.append(torch.cat([each.detach()[:, 1::2].float() for each in model.parameters()]))
    return float((ends[1] - ends[0]).mean()) / 0.5


def check_write(name, dtype):
    """A write has to last as well as if the weights had begun there. Lookahead, say, would undo only a part."""
    try:
        from_the_start = _gap_left(EVERY[name], dtype, None)
    except Exception as error:
        return _refused(name, error) or "fails in torch too"
    try:
        written = _gap_left(EVERY[name], dtype, 7)
    except ValueError as error:
        if _refused(name, error):
            return "refused"
        raise
    if name == "focus" and written > 0.7:  # it draws the weights to their slow average, by a tenth of a step
        return "drawn back"
    least = (
        min(from_the_start, 1) - 0.1 if from_the_start > 0.8 else from_the_start / 2 - 0.01
    )  # it projects the weights
    assert not written < least, f"{written:.2f} of a write is left, and not {from_the_start:.2f}"
    return "lasts"


def _refused(name, error):
    if "would undo every average" not in str(error):
        return None
    assert name in REFUSED, f"a false alarm: {error}"
    return "refused"


def check(name, dtype=torch.float32, spread=0.0):
    """Returns "learns", "refused" or "too little in torch too", or raises."""
    try:
        errors = measure(factory := EVERY[name], dtype, spread)
        if errors is None and isinstance(factory, functools.partial):
            errors = measure(factory := functools.partial(factory, lr=10 * RATE), dtype, spread)
        if errors and errors[1] >= LEARNT:  # it may only be slow
            errors = measure(factory, dtype, spread, 4 * TOTAL)
    except ValueError as error:
        if _refused(name, error):
            return "refused"
        raise
    if errors is None:
        return "too little in torch too"
    assert errors[1] < LEARNT, f"the peers' error is {errors[1]:.3f}, and plain torch's {errors[0]:.3f}"
    return "learns"

"""One torch optimizer in one role and setting: a lone peer, a joiner and a resumed peer, each against plain torch."""

import functools
import io
import itertools
import math
import random
import warnings
from typing import NamedTuple

import pytorch_optimizer as outside
import schedulefree
import torch
import trio
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler

from p2pavg import DiLoCoOptimizer, Optimizer
from p2pavg.optim.replica.fragments import cut
from p2pavg.optim.replica.outer_step import is_elementwise
from tests.devices import DEVICE
from tests.sim.learners import add_learner
from tests.sim.world import simulated

H, TOTAL, OVERFLOW, SAVE = 4, 13, 7, 6  # steps: of an epoch, in all, with an infinite loss, and before the checkpoint
_OWN = (each for each in vars(torch.optim).values() if isinstance(each, type) and each is not torch.optim.Optimizer)
_OUTSIDE = (outside.Lion, outside.Prodigy, outside.SOAP, outside.MADGRAD, outside.AdEMAMix, outside.AdaShift)
OPTIMIZERS = {
    **{each.__name__: functools.partial(each, lr=0.05) for each in (*_OWN, *_OUTSIDE, schedulefree.AdamWScheduleFree)},
    "SGD": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.1),
    "LBFGS": functools.partial(torch.optim.LBFGS, lr=0.05, max_iter=2),
    "fused AdamW": functools.partial(torch.optim.AdamW, lr=0.05, fused=True, amsgrad=True),
    "foreach AdamW": functools.partial(torch.optim.AdamW, lr=0.05, foreach=True),
}
ROLES = ("inner", "outer", "streaming outer", "gradients", "local updates")
DTYPES = ("float32", "bfloat16", "float16", "float64", "complex64")
FORMATS = ("contiguous", "channels_last")
SCHEDULERS = {
    "none": None,
    "cosine": lambda opt: lr_scheduler.CosineAnnealingLR(opt, 20),
    "warm-up": lambda opt: lr_scheduler.SequentialLR(
        opt, [lr_scheduler.LambdaLR(opt, lambda step: (step + 1) / 4), lr_scheduler.ExponentialLR(opt, 0.9)], [3]
    ),
    "one cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.05, 20, cycle_momentum="betas" in opt.defaults),
}
SCALERS = ("none", "scaler.step(optimizer)", "step(scaler=)")
WRAPPERS = {
    "params=": None,
    "model=": lambda model: model,
    "DataParallel": lambda model: nn.DataParallel(model, device_ids=[]) if not torch.cuda.is_available() else model,
    "checkpointed": checkpoint_wrapper,
    "compiled": lambda model: torch.compile(model, backend="eager"),
}
PLAIN = functools.partial(torch.optim.SGD, lr=0.05)
TAKE_THE_MEAN = functools.partial(torch.optim.SGD, lr=1.0)


class Cell(NamedTuple):
    optimizer: str
    role: str
    dtype: str = "float32"
    format: str = "contiguous"
    scheduler: str = "none"
    scaler: str = "none"
    wrapper: str = "params="

    def __str__(self):
        return ", ".join(self)

    @property
    def inner(self):
        return PLAIN if "outer" in self.role else OPTIMIZERS[self.optimizer]

    @property
    def outer(self):
        return OPTIMIZERS[self.optimizer] if "outer" in self.role else TAKE_THE_MEAN

    @property
    def join(self):
        """A step after which nothing is in flight."""
        return H + (self.role == "streaming outer")


def covering(depth, seed):
    """Every combination of the first `depth` axes once, with the other axes drawn at random."""
    axes, rng = (
        [list(each) for each in (OPTIMIZERS, ROLES, DTYPES, FORMATS, SCHEDULERS, SCALERS, WRAPPERS)],
        random.Random(seed),
    )
    cells = [Cell(*first, *map(rng.choice, axes[depth:])) for first in itertools.product(*axes[:depth])]
    # torch scales only these dtypes' gradients, so most cells with a scaler would show nothing.
    return [
        each if depth > 5 or each.dtype in ("float32", "float64") else each._replace(scaler="none") for each in cells
    ]


def _noise(shape, seed, dtype):
    wide = torch.promote_types(dtype, torch.float32)
    return torch.randn(shape, dtype=wide, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


class Toy(nn.Module):
    """Its last trainable parameter never has a gradient, and one is frozen."""

    def __init__(self, cell, seed):
        super().__init__()
        dtype, self.sparse = getattr(torch, cell.dtype), cell.inner is OPTIMIZERS["SparseAdam"]
        shapes = (
            [(6, 5), (4, 3), (2, 2)]
            if cell.optimizer in ("Muon", "SparseAdam")
            else [(4, 3, 2, 2), (3, 5), (5,), (2, 2)]
        )
        values = [_noise(shape, seed + index, dtype) for index, shape in enumerate(shapes)]
        if cell.format == "channels_last":
            values = [
                each.movedim(1, -1).contiguous().movedim(-1, 1) if each.dim() == 4 else each.t().contiguous().t()
                for each in values
            ]
        self.weights = nn.ParameterList(values)
        self.frozen = nn.Parameter(torch.ones(2, 2, dtype=dtype, device=DEVICE), requires_grad=False)

    def forward(self, targets):
        total = 0
        for weight, target in zip(self.weights[:-1], targets, strict=False):
            rows = weight
            if self.sparse:
                rows = nn.functional.embedding(torch.tensor([0, 2], device=DEVICE), weight, sparse=True)
            total = total + (rows - target[: len(rows)]).abs().square().sum()
        return total.float()


class Trainer:
    """The same loop for plain torch and for a peer."""

    def __init__(self, cell, seed=0):
        self.cell, self.model, self.steps, self.optimizer = cell, Toy(cell, seed), 0, None
        self.forward = (WRAPPERS[cell.wrapper] or (lambda model: model))(self.model)
        self.scaler = torch.amp.GradScaler(DEVICE.type, init_scale=8, enabled=cell.scaler != "none")

    def backward(self):
        self.model.zero_grad()
        targets = [_noise(each.shape, 100 + self.steps, each.dtype) for each in self.model.weights]
        loss = self.forward(targets) * (math.inf if self.scaler.is_enabled() and self.steps == OVERFLOW else 1)
        self.scaler.scale(loss).backward()
        return loss

    def train(self, until):
        getattr(self.optimizer, "train", lambda: None)()
        while self.steps < until:
            self.step()
            self.steps += 1
        return self

    def step(self):
        if not self.scaler.is_enabled():
            self.optimizer.step(self.backward)
            return
        self.backward()
        self.scaler.step(self.optimizer) if self.cell.scaler == SCALERS[1] else self.optimizer.step(scaler=self.scaler)
        self.scaler.update()

    @property
    def result(self):
        return [each.detach().clone() for each in self.model.weights], float(self.optimizer.param_groups[0]["lr"])


class Reference(Trainer):
    """What the role means for a lone peer, in plain torch."""

    def __init__(self, cell):
        super().__init__(cell)
        self.position = self.counted = 0
        self.sums, self.flight = {}, None
        self._make_inner()
        weights, count = list(self.model.weights), 2 if cell.role == "streaming outer" else 1
        through = count > 1 and is_elementwise(cell.outer([torch.zeros(2, 2)]))
        self.fragments = cut([each.numel() for each in weights], count, through_tensors=through)
        pieces = sorted(piece for fragment in self.fragments for piece in fragment)
        self.shared = {piece: self._own(piece).requires_grad_() for piece in pieces}
        self.outer = cell.outer(list(self.shared.values()))
        getattr(self.outer, "train", lambda: None)()

    def _make_inner(self):
        self.optimizer = self.cell.inner(list(self.model.parameters()))
        self.scheduler = (factory := SCHEDULERS[self.cell.scheduler]) and factory(self.optimizer)
        for _ in range(self.position if self.scheduler else 0):
            self.scheduler.step()

    def _own(self, piece):
        own = piece.of(self.model.weights[piece.parameter].detach())
        wide = torch.promote_types(own.dtype, torch.float32)
        return own.to("cpu", wide, copy=True, memory_format=torch.contiguous_format)

    def _take(self, pieces):
        for piece in pieces:
            whole = (weight := self.model.weights[piece.parameter].detach()).contiguous().clone()
            piece.of(whole).copy_(self.shared[piece].detach())
            weight.copy_(whole)

    def _displacement(self, pieces):
        return {each: self.shared[each].detach().to(self.model.frozen.dtype) - self._own(each) for each in pieces}

    def _land(self, mean):
        for piece, shared in self.shared.items():
            shared.grad = mean.get(piece)
        self.outer.step()
        self._take(mean)

    def _advance(self):
        self.position += 1
        if self.scheduler:
            self.scheduler.step()

    def be_replaced(self):
        """By a joiner, who has the shared state and none of a peer's own."""
        if self.cell.role != "gradients":
            self._take(self.shared)
            self._make_inner()
        return self

    def step(self):
        role, counts = self.cell.role, not (self.scaler.is_enabled() and self.steps == OVERFLOW)
        if role == "gradients" or self.scaler.is_enabled():
            self.backward()
            self.scaler.unscale_(self.optimizer)
            self.scaler.update()
        if counts and role == "gradients":
            self._accumulate()
        elif counts:
            self.optimizer.step(*([] if self.scaler.is_enabled() else [self.backward]))
        self.counted += counts
        if role in ("gradients", "local updates"):
            if counts and self.counted % 2 == 0:
                self._step_on_mean() if role == "gradients" else self._land(self._displacement(self.shared))
                self._advance()
            return
        self._advance()
        if self.flight:
            self.flight = self._land(self.flight)
        if self.position % (every := H // len(self.fragments)) == 0:
            mean = self._displacement(self.fragments[(self.position // every - 1) % len(self.fragments)])
            self.flight = mean if role == "streaming outer" else self._land(mean)

    def _accumulate(self):
        for each in self.model.weights[:-1]:
            self.sums[each] = self.sums.get(each, 0) + each.grad.to(torch.promote_types(each.dtype, torch.float32))

    def _step_on_mean(self):
        for each, total in self.sums.items():
            each.grad = torch.empty_like(each).copy_(total / 2)
        self.optimizer.step()
        self.sums = {}


class Peer(Trainer):
    async def start(self, world, run_id):
        cell = self.cell
        options = {"run_id": run_id, "scheduler": SCHEDULERS[cell.scheduler], "max_update_ratio": None}
        if cell.role in ("gradients", "local updates"):
            options |= {"kind": Optimizer, "optimizer": cell.inner, "use_local_updates": cell.role != "gradients"}
            options |= {"batch_size_per_step": 1, "target_batch_size": 2}
        else:
            options |= {"kind": DiLoCoOptimizer, "inner_optimizer": cell.inner, "outer_optimizer": cell.outer}
            options |= {"batch_size": 1, "num_inner_steps": H}
        if cell.role == "streaming outer":
            options |= {"num_fragments": 2, "overlap_steps": 1}
        learner = await add_learner(world, model=self.forward, named=cell.wrapper != "params=", **options)
        self.optimizer, self.do = learner.opt, learner.do
        return self

    def save(self):
        torch.save(
            (self.model.state_dict(), self.optimizer.state_dict(), self.scaler.state_dict()), saved := io.BytesIO()
        )
        return saved.getvalue(), self.steps

    def load(self, saved, steps):
        model, optimizer, scaler = torch.load(io.BytesIO(saved), weights_only=self.cell.optimizer != "AdaShift")
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)
        self.scaler.load_state_dict(scaler)
        self.steps = steps


def _compare(what, cell, got, expected):
    """Bit for bit, but for SGD on a mean, which p2pavg rounds in the same way on every processor."""
    rounds_otherwise = cell.optimizer == "SGD" and cell.role not in ("inner", "local updates")
    close = 1e-2 if "16" in cell.dtype else 1e-5
    tolerance = dict.fromkeys(("rtol", "atol"), close if rounds_otherwise and what != "resumed" else 0)
    torch.testing.assert_close(got, expected, **tolerance, msg=lambda text: f"{cell}: the {what} peer differs. {text}")


async def _run_peers(world, cell, lone):
    donor, joiner = await Peer(cell).start(world, "joined"), await Peer(cell, seed=9).start(world, "joined")
    await donor.do(donor.train, cell.join)
    await trio.sleep(5)
    assert await joiner.do(joiner.optimizer.load_state_from_peers)
    await donor.do(donor.optimizer.shutdown)
    joiner.steps = donor.steps
    await joiner.do(joiner.train, TOTAL)

    await lone.do(lone.train, SAVE + (cell.role in ("gradients", "local updates")))
    resumed = await Peer(cell, seed=5).start(world, "resumed")
    await resumed.do(resumed.load, *lone.save())
    for each in (lone, resumed):
        await each.do(each.train, TOTAL)
    return joiner, resumed


def _plain_results(cell):
    """None if plain torch fails, or gives numbers that no peer would share."""
    try:
        results = Reference(cell).train(TOTAL), Reference(cell).train(cell.join).be_replaced().train(TOTAL)
    except Exception:
        return None
    states = [value for each in results for value in (each.optimizer.state, each.outer.state)]
    tensors = [each for state in states for each in torch.utils._pytree.tree_leaves(list(state.values()))]
    tensors += [each for result in results for each in result.model.weights]
    finite = all(each.isfinite().all() for each in tensors if isinstance(each, torch.Tensor))
    return [each.result for each in results] if finite else None


def check(cell):
    """Returns "same", "refused" or "fails in torch too", or raises."""
    verdicts = []

    @simulated
    async def scenario(world):
        expected = _plain_results(cell)
        try:
            lone = await Peer(cell).start(world, "lone")
        except Exception as error:
            refused = isinstance(error, ValueError) and cell.optimizer in str(error)
            if expected and not refused:
                raise
            return verdicts.append("refused" if refused else "fails in torch too")
        if expected is None:
            return verdicts.append("fails in torch too")
        joiner, resumed = await _run_peers(world, cell, lone)
        _compare("lone", cell, lone.result, expected[0])
        _compare("joined", cell, joiner.result, expected[1])
        _compare("resumed", cell, resumed.result, lone.result)
        return verdicts.append("same")

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the reference replays schedulers, and not every optimizer likes every dtype
        scenario()
    return verdicts[0]

"""Trainers with a loop of their own, each alone in its run.

They set their gradients by hand and multiply only by powers of two. So every processor gives the same bits, whether or
not it fuses a multiplication with an addition.
"""

import contextlib
import functools
import itertools
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import p2pavg
from tests.stored import values_of, where

SGD = functools.partial(torch.optim.SGD, lr=0.25, momentum=0.5)
OUTER = functools.partial(torch.optim.SGD, lr=0.5, momentum=0.5, nesterov=True)
STREAMING = {"num_inner_steps": 8, "num_fragments": 4, "overlap_steps": 2, "fragment_update_alpha": 0.25}
BATCHES = (1, 1, 2, 4)  # each is all or half of the samples so far, in an epoch of 8
LAST_STEP = 20


def ramp(like, start):
    return ((torch.arange(like.numel()) * 3 + start) % 11 - 5.0).view(like.shape)


class Model(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.weight = torch.nn.Parameter(ramp(torch.empty(4, 3), seed))
        self.rare = torch.nn.Parameter(ramp(torch.empty(4), seed + 1))
        self.frozen = torch.nn.Parameter(torch.arange(4.0), requires_grad=False)
        self.register_buffer("count", torch.tensor(float(seed)))


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


def _like(parameter, whole):
    if not isinstance(parameter, DTensor):
        return whole
    return DTensor.from_local(whole, parameter.device_mesh).redistribute(placements=parameter.placements)


# The ways to store a trainer


class OneFile:
    """Under FSDP2, one for each rank."""

    def save(self, model, optimizer, folder):
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, self._file(model, folder))

    def load(self, model, optimizer, folder):
        saved = torch.load(self._file(model, folder), weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    def _file(self, model, folder):
        return folder / (f"rank-{dist.get_rank()}.pt" if isinstance(model.weight, DTensor) else "checkpoint.pt")


class Parts:
    """As OpenDiLoCo's trainer does it."""

    def save(self, model, optimizer, folder):
        torch.save({name: each.state_dict() for name, each in self._parts(model, optimizer)}, folder / "checkpoint.pt")

    def load(self, model, optimizer, folder):
        saved = torch.load(folder / "checkpoint.pt", weights_only=True)
        for name, each in self._parts(model, optimizer):
            each.load_state_dict(saved[name])

    def _parts(self, model, optimizer):
        inner, outer = optimizer.inner_optimizer, optimizer.state_averager.optimizer
        return {"model": model, "inner": inner, "outer": outer, "scheduler": optimizer.scheduler}.items()


class Distributed:
    def save(self, model, optimizer, folder):
        dcp.save(self._state(model, optimizer), checkpoint_id=folder)

    def load(self, model, optimizer, folder):
        dcp.load(state := self._state(model, optimizer), checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    def _state(self, model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


class DistributedWhole:
    """Of the optimizer's own `state_dict`, all of whose keys the checkpoint must then have."""

    def save(self, model, optimizer, folder):
        dcp.save(self._state(model, optimizer), checkpoint_id=folder)

    def load(self, model, optimizer, folder):
        get_state_dict(model, optimizer)  # which makes the inner optimizer's state, to load into
        dcp.load(state := self._state(model, optimizer), checkpoint_id=folder)
        optimizer.load_state_dict(state["optimizer"])

    def _state(self, model, optimizer):
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


@dataclass
class Loop:
    kind: type
    storage: object
    saved_at: int
    options: dict = field(default_factory=dict)
    sharded: bool = False  # over two ranks, which both make each call
    finishes: bool = False  # before it saves

    @contextlib.contextmanager
    def open(self, seed):
        model, options = Model(seed), {"run_id": "run", "scheduler": halving, "matchmaking_time": 0}
        if self.kind is p2pavg.Optimizer:
            options |= {"optimizer": SGD, "target_batch_size": sum(BATCHES)}
        else:
            options |= {"inner_optimizer": SGD, "outer_optimizer": OUTER, "batch_size": 2, "num_inner_steps": 4}
        if self.sharded:
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
            options |= {"process_group": dist.group.WORLD}
        with contextlib.ExitStack() as stack:
            dht = None if self.sharded and dist.get_rank() else stack.enter_context(p2pavg.DHT([], name="trainer"))
            yield model, stack.enter_context(self.kind(dht=dht, model=model, **options | self.options))

    def store(self, folder):
        """Return how the unbroken run ends."""
        with self.open(0) as (model, optimizer):
            self._train(model, optimizer, range(self.saved_at))
            if self.finishes:
                optimizer.finish()
            self.storage.save(model, optimizer, folder)
            return self._go_on(model, optimizer)

    def resume(self, folder):
        with self.open(7) as (model, optimizer):
            self.storage.load(model, optimizer, folder)
            if self.sharded:
                optimizer.load_state_from_peers()  # the later rank learns of the epoch's samples from the first
            return self._go_on(model, optimizer)

    def _go_on(self, model, optimizer):
        start, rates = where(optimizer), self._train(model, optimizer, range(self.saved_at, LAST_STEP))
        optimizer.finish()
        return {"start": start, "rates": rates, "end": where(optimizer), "model": values_of(model.state_dict())}

    def _train(self, model, optimizer, steps):
        """`rare` has a gradient only in the first few steps. Return the learning rate after each."""
        rates = []
        for step in steps:
            optimizer.zero_grad()
            for each in [model.weight, model.rare] if step < 8 else [model.weight]:
                each.grad = each.detach() * 0.5 - _like(each, ramp(each, step))
            optimizer.step(batch_size=BATCHES[step % len(BATCHES)])
            model.count += 1
            rates.append(optimizer.param_groups[0]["lr"])
        return rates


class Sampled(Loop):
    """With what came in 0.3.0: the ledger, and the order of the data that follows from it."""

    def _go_on(self, model, optimizer):
        indices = list(itertools.islice(p2pavg.SlotSampler(optimizer, 100), 8))
        return {"indices": indices} | super()._go_on(model, optimizer) | {"ledger": dict(optimizer.ledger)}


def one_for_each(parameters):
    return [SGD([each], lr=0.25 / 2**index) for index, each in enumerate(parameters)]


LOOPS = {
    "optimizer-gradients": Loop(p2pavg.Optimizer, OneFile(), 11),
    "optimizer-local-updates": Loop(p2pavg.Optimizer, OneFile(), 11, {"use_local_updates": True}),
    "optimizer-dcp": Loop(p2pavg.Optimizer, Distributed(), 12, {"batch_size_per_step": 2}),
    "diloco-finished": Loop(p2pavg.DiLoCoOptimizer, OneFile(), 11, STREAMING, finishes=True),
    "diloco-default": Loop(p2pavg.DiLoCoOptimizer, OneFile(), 11, STREAMING | {"outer_optimizer": None}),
    "diloco-default-dcp": Loop(p2pavg.DiLoCoOptimizer, DistributedWhole(), 10, {"outer_optimizer": None}),
    "diloco-list": Sampled(
        p2pavg.DiLoCoOptimizer, OneFile(), 11, {"inner_optimizer": one_for_each, "config": {"tokenizer": "bytes"}}
    ),
    "diloco-parts": Loop(p2pavg.DiLoCoOptimizer, Parts(), 10),
    # With no inner state, the outer state is stored among the parameter groups.
    "diloco-dcp": Loop(
        p2pavg.DiLoCoOptimizer, Distributed(), 10, {"inner_optimizer": functools.partial(SGD, momentum=0)}
    ),
}
SITES = {  # with a fragment in flight
    "fsdp2-ranks": Loop(p2pavg.DiLoCoOptimizer, OneFile(), 11, STREAMING, sharded=True),
    "fsdp2-dcp": Loop(p2pavg.DiLoCoOptimizer, Distributed(), 11, STREAMING, sharded=True),
}

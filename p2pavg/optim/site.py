"""The ranks of one peer. The first talks to the swarm, and the others do what it tells them until it is done.

While the first rank waits it keeps telling them so, and no collective comes near the process group's timeout.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from p2pavg.averaging.report import AllreduceException

T = TypeVar("T")

TICK_SECONDS = 0.25


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # a DTensor, whose module is slow to import


class Site:
    """A peer of one process."""

    leads = True

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.parameters = parameters

    def run(self, action: Callable[[], T | None]) -> T | None:
        """Every rank calls this. The first runs `action`, and all get its result."""
        return action()

    def tick(self) -> None:
        """`action` calls this several times a second while it waits."""

    def gather(self) -> Iterator[torch.Tensor]:
        """Each parameter, whole. It must be read to its end."""
        return (parameter.detach() for parameter in self.parameters)

    def scatter(self, values: Sequence[torch.Tensor]) -> None:
        with torch.no_grad():
            for parameter, value in zip(self.parameters, values, strict=True):
                parameter.copy_(value)


class _Order(IntEnum):
    WAIT = 0
    GATHER = 1
    SCATTER = 2
    NOTHING = 3
    RESULT = 4
    FAILURE = 5


class GroupSite(Site):
    """A peer of several ranks, whose parameters are replicated (DDP) or are DTensors (FSDP2)."""

    def __init__(self, parameters: Sequence[torch.Tensor], group: dist.ProcessGroup) -> None:
        super().__init__(parameters)
        self.leads = dist.get_rank(group) == 0
        self._group, self._leader = group, dist.get_global_rank(group, 0)
        self._device = torch.device("cpu")
        if "gloo" not in dist.get_backend(group) and (accelerator := torch.accelerator.current_accelerator()):
            self._device = torch.device(accelerator.type, torch.accelerator.current_device_index())
        self._sharded = any(map(is_sharded, parameters))
        self._ordered = time.monotonic()

    def run(self, action: Callable[[], T | None]) -> T | None:
        if not self.leads:
            followed: T | None = self._follow()
            return followed
        try:
            result = action()
        except Exception as error:
            with contextlib.suppress(RuntimeError):  # the process group may be what has failed
                self._order(_Order.FAILURE)
                self._share(f"{type(error).__name__}: {error}")
            raise
        self._order(_Order.NOTHING if result is None else _Order.RESULT)
        if result is not None:
            self._share(result)
        return result

    def _follow(self) -> Any:
        while (order := self._order(_Order.WAIT)) is not _Order.NOTHING:
            if order is _Order.GATHER:
                for _ in self._wholes():
                    pass
            elif order is _Order.SCATTER:
                for parameter in self.parameters:
                    self._spread(parameter, None)
            elif order is _Order.RESULT:
                return self._share(None)
            elif order is _Order.FAILURE:
                raise AllreduceException(f"rank {self._leader}, which talks to the swarm, failed: {self._share(None)}")
        return None

    def tick(self) -> None:
        if time.monotonic() - self._ordered >= TICK_SECONDS:
            self._order(_Order.WAIT)

    def gather(self) -> Iterator[torch.Tensor]:
        if self._sharded:
            self._order(_Order.GATHER)
        return self._wholes()

    def _wholes(self) -> Iterator[torch.Tensor]:
        for parameter in self.parameters:
            value: Any = parameter.detach()
            yield value.full_tensor() if is_sharded(value) else value

    def scatter(self, values: Sequence[torch.Tensor]) -> None:
        self._order(_Order.SCATTER)
        for parameter, value in zip(self.parameters, values, strict=True):
            self._spread(parameter, value)

    @torch.no_grad()
    def _spread(self, parameter: Any, value: torch.Tensor | None) -> None:
        device = self._device if parameter.device.type == "cpu" else parameter.device
        whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        if value is not None:
            whole.copy_(value)
        dist.broadcast(whole, self._leader, self._group)
        if is_sharded(parameter):
            from torch.distributed.tensor import DTensor

            mesh = parameter.device_mesh
            shard = DTensor.from_local(whole, mesh).redistribute(mesh, parameter.placements)  # only slices
            parameter.to_local().copy_(shard.to_local())
        else:
            parameter.copy_(whole)

    def _order(self, order: _Order) -> _Order:
        """The first rank's order, on every rank."""
        message = torch.tensor([int(order)], device=self._device)
        dist.broadcast(message, self._leader, self._group)
        self._ordered = time.monotonic()
        return order if self.leads else _Order(int(message))

    def _share(self, value: object) -> Any:
        """This pickles, but only between the ranks of one job, and never what a peer has sent unchecked."""
        box = [value]
        dist.broadcast_object_list(box, self._leader, self._group, self._device)
        return box[0]


def make_site(parameters: Sequence[torch.Tensor], group: dist.ProcessGroup | None) -> Site:
    if group is None:
        if any(map(is_sharded, parameters)):
            raise ValueError("sharded parameters need DiLoCoOptimizer's process_group, with every rank calling step()")
        return Site(parameters)
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"process_group must be one that this rank is in, such as dist.group.WORLD, not {group!r}")
    return GroupSite(parameters, group)

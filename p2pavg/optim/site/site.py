"""The ranks of one peer. The first talks to the swarm, and the others do what it tells them until it is done.

While the first rank waits it keeps telling them so, and no collective comes near the process group's timeout. Every
collective, wait and reading of the clock goes through `Group`, which the simulator replaces.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist

from p2pavg.matchmaking.report import AllreduceException
from p2pavg.optim.site.copier import Copier
from p2pavg.optim.site.model import Model
from p2pavg.optim.site.tensors import is_plain, is_sharded
from p2pavg.runtime import Future, wait_until_done

T = TypeVar("T")

TICK_SECONDS = 0.25
BATCH_BYTES = 16 << 20  # of extras, in one broadcast


class Piece(NamedTuple):
    """The values `start:stop` of one parameter, in row-major order."""

    parameter: int
    start: int
    stop: int
    size: int  # of the whole parameter

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.size

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view, unless a tensor that isn't contiguous is cut."""
        return tensor if self.is_whole else tensor.reshape(-1)[self.start : self.stop]


Fragment = Sequence[Piece]
AroundWrite = Callable[[torch.Tensor], contextlib.AbstractContextManager[object]]


class Site:
    """A peer of one process."""

    is_first_rank = True
    rank, size = 0, 1  # in its group

    def __init__(self, model: Model) -> None:
        self.model, self.parameters = model, model.trainable
        self.copier, self.is_sharded = Copier(), any(map(is_sharded, self.parameters))
        self.answer: Callable[[], Any] = lambda: None  # this rank's, to a `poll`
        self.around_write: AroundWrite = lambda _: contextlib.nullcontext()  # for each piece, on every rank

    def run(self, action: Callable[[], T | None]) -> T | None:
        """Every rank calls this. The first runs `action`, and all get its result."""
        return action()

    def tick(self) -> None:
        """`action` calls this now and then while it works."""

    def poll(self) -> list[Any]:
        """Every rank's `answer`."""
        return [self.answer()]

    def wait(self, future: Future[T]) -> T:
        """Ctrl-C cancels the future."""
        try:
            return future.result()
        finally:
            future.cancel()

    def gather(self, pieces: Fragment) -> Iterator[torch.Tensor]:
        """The model's values of each. It must be read to its end."""
        return (piece.of(self.parameters[piece.parameter].detach()) for piece in pieces)

    def gather_frozen(self) -> Iterator[torch.Tensor]:
        """Each whole, but for sharded ones where there is no group. It must be read to its end."""
        return (each for each in self.model.frozen if not is_sharded(each))

    def read(self, pieces: Fragment, into: Sequence[torch.Tensor]) -> None:
        for own, host in zip(self.gather(pieces), into, strict=True):
            self.copier.copy_out(own, host)

    def write(self, pieces: Fragment, values: Sequence[torch.Tensor], keep: float = 0.0) -> None:
        """The model takes these values, but for the share `keep` of its own."""
        if keep:
            pairs = zip(self.gather(pieces), values, strict=True)
            values = [self.copier.bring(new, own.device).lerp(own.to(new.dtype), keep) for own, new in pairs]
        self._scatter(pieces, values)

    def read_extras(self, names: Sequence[str]) -> dict[str, torch.Tensor]:
        """Whole copies in host memory. Raises ValueError for one that has no plain values."""
        found = {}
        for name in names:
            if (tensor := self._whole_extra(name)) is not None:
                if not is_plain(tensor):
                    raise ValueError(
                        f"the model's {name} has changed, and can't be averaged, since it is sparse, quantized or "
                        "sharded outside process_group. Keep it constant, or make it a buffer with persistent=False"
                    )
                found[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        return found

    def _whole_extra(self, name: str) -> torch.Tensor | None:
        return self.model.extras[name].get()

    def write_extras(self, values: Mapping[str, torch.Tensor]) -> None:
        self.write_own_extras(values)

    @torch.no_grad()
    def write_own_extras(self, values: Mapping[str, torch.Tensor]) -> None:
        """On this rank. A buffer may get another shape. Raises ValueError if a parameter would."""
        if values:
            self.model.refresh()
        for name, value in values.items():
            if (slot := self.model.extras.get(name)) is None:  # only the first rank has it
                continue
            if (own := slot.get()) is not None and own.shape == value.shape:
                with self.around_write(own) if own.requires_grad else contextlib.nullcontext():
                    _overwrite(own, value)
            elif slot.parameter is None:
                setattr(slot.owner, slot.key, value.to((self.parameters[0] if own is None else own).device, copy=True))
            elif own is not None:
                raise ValueError(f"the model's {name} is {list(own.shape)} here but {list(value.shape)} in the run")

    def _scatter(self, pieces: Fragment, values: Sequence[torch.Tensor]) -> None:
        for piece, value in zip(pieces, values, strict=True):
            parameter = self.parameters[piece.parameter]
            with self.around_write(parameter):
                _put(piece, self.copier.bring(value, parameter.device), parameter.detach())


def _overwrite(tensor: Any, whole: torch.Tensor) -> None:
    if is_sharded(tensor):
        from torch.distributed.tensor import DTensor

        mesh, own = tensor.device_mesh, tensor.to_local()
        own.copy_(DTensor.from_local(whole, mesh).redistribute(mesh, tensor.placements).to_local())  # only slices
    else:
        with torch.inference_mode():  # an evaluation may have made it
            tensor.data.copy_(whole)  # unnoticed, since another optimizer's backward pass may be still to come


def _put(piece: Piece, value: torch.Tensor, parameter: torch.Tensor) -> None:
    if piece.is_whole or parameter.is_contiguous():
        piece.of(parameter).copy_(value)
    else:
        piece.of(patched := parameter.contiguous()).copy_(value)
        parameter.copy_(patched)


def device_for_orders(backend: str, devices: Sequence[torch.device]) -> torch.device:
    """The model's device before the current one, which is GPU 0 on every rank of a trainer that never sets it."""
    if "gloo" not in backend:
        if own := [each for each in devices if each.type not in ("cpu", "meta")]:
            return own[0]
        if accelerator := torch.accelerator.current_accelerator():
            return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return torch.device("cpu")


class Group:
    """A process group, as one of its ranks uses it. A collective raises RuntimeError if a rank is dead or too late."""

    now = staticmethod(time.monotonic)
    wait = staticmethod(wait_until_done)

    def __init__(self, group: dist.ProcessGroup, devices: Sequence[torch.device]) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"process_group must be one that this rank is in, such as dist.group.WORLD, not {group!r}")
        self._group, self.ranks, self.rank = group, dist.get_process_group_ranks(group), dist.get_rank()  # in the job
        self.device = device_for_orders(dist.get_backend(group), devices)

    def broadcast(self, tensor: torch.Tensor) -> None:
        dist.broadcast(tensor, self.ranks[0], self._group)

    def share(self, value: object, source: int) -> Any:
        """This pickles, but only between the ranks of one job, and never what a peer has sent unchecked."""
        dist.broadcast_object_list(box := [value], source, self._group, self.device)
        return box[0]

    def unshard(self, tensor: Any) -> torch.Tensor:
        whole: torch.Tensor = tensor.full_tensor()
        return whole


class _Order(IntEnum):
    WAIT = 0
    GATHER = 1
    SCATTER = 2
    NOTHING = 3
    RESULT = 4
    FAILURE = 5
    GATHER_FROZEN = 6
    POLL = 7
    INTERRUPT = 8
    GATHER_EXTRA = 9
    SCATTER_EXTRAS = 10


class GroupSite(Site):
    """A peer of several ranks, whose parameters are replicated (DDP) or are DTensors (FSDP2)."""

    def __init__(self, model: Model, group: Group) -> None:
        super().__init__(model)
        self._group, self._first_rank, self.is_first_rank = group, group.ranks[0], group.rank == group.ranks[0]
        self.rank, self.size = group.ranks.index(group.rank), len(group.ranks)
        self._ordered, self._idle = group.now(), False

    def run(self, action: Callable[[], T | None]) -> T | None:
        if not self.is_first_rank:
            followed: T | None = self._follow()
            return followed
        try:
            result = action()
        except BaseException as error:
            idle, self._idle = self._idle, False
            with contextlib.suppress(RuntimeError):  # the process group may be what has failed
                if idle:  # a signal's handler has raised, and the others' can't run until their broadcast ends
                    self._order(_Order.INTERRUPT)
                elif isinstance(error, Exception):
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
                for _ in self._parts(self._share(None)):
                    pass
            elif order is _Order.GATHER_FROZEN:
                self._whole(self.model.frozen[self._share(None)])
            elif order is _Order.GATHER_EXTRA:
                self._whole(cast(torch.Tensor, self.model.extras[self._share(None)].get()))
            elif order is _Order.SCATTER_EXTRAS:
                self.write_own_extras(self._share(None))
            elif order is _Order.POLL:
                self._answers()
            elif order is _Order.SCATTER:
                for piece in self._share(None):
                    self._spread(piece, None)
            elif order is _Order.RESULT:
                return self._share(None)
            elif order is _Order.FAILURE:
                why = self._share(None)
                raise AllreduceException(f"rank {self._first_rank}, which talks to the swarm, failed: {why}")
            elif order is _Order.INTERRUPT:
                raise KeyboardInterrupt(f"rank {self._first_rank}, which talks to the swarm, was interrupted")
        return None

    def tick(self) -> None:
        if self._group.now() - self._ordered >= TICK_SECONDS:
            self._order(_Order.WAIT)

    def poll(self) -> list[Any]:
        self._order(_Order.POLL)
        return self._answers()

    def _answers(self) -> list[Any]:
        """By broadcasts, since torch's gathering of objects uses the current device and takes no other."""
        own = self.answer()
        return [self._group.share(own, rank) for rank in self._group.ranks]

    def wait(self, future: Future[T]) -> T:
        try:
            while True:
                self._idle = True
                done, self._idle = self._group.wait(future, TICK_SECONDS), False
                if done:
                    return future.result()
                self.tick()
        finally:
            future.cancel()

    def gather(self, pieces: Fragment) -> Iterator[torch.Tensor]:
        if self.is_sharded:
            self._order(_Order.GATHER)
            self._share(pieces)
        return self._parts(pieces)

    def _parts(self, pieces: Fragment) -> Iterator[torch.Tensor]:
        return (piece.of(self._whole(self.parameters[piece.parameter])) for piece in pieces)

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._group.unshard(tensor.detach()) if is_sharded(tensor) else tensor.detach()

    def gather_frozen(self) -> Iterator[torch.Tensor]:
        for index, each in enumerate(self.model.frozen):
            self.tick()
            if is_sharded(each):
                self._order(_Order.GATHER_FROZEN)
                self._share(index)
            yield self._whole(each) if is_sharded(each) else each

    def _whole_extra(self, name: str) -> torch.Tensor | None:
        self.tick()
        if (tensor := super()._whole_extra(name)) is None or not is_sharded(tensor):
            return tensor
        self._order(_Order.GATHER_EXTRA)
        self._share(name)
        return self._whole(tensor)

    def write_extras(self, values: Mapping[str, torch.Tensor]) -> None:
        batch: dict[str, torch.Tensor] = {}
        for number, (name, value) in enumerate(values.items(), 1):
            batch[name] = value
            if number == len(values) or sum(each.nbytes for each in batch.values()) >= BATCH_BYTES:
                self._order(_Order.SCATTER_EXTRAS)
                self._share(batch)
                self.write_own_extras(batch)
                batch = {}

    def _scatter(self, pieces: Fragment, values: Sequence[torch.Tensor]) -> None:
        self._order(_Order.SCATTER)
        self._share(pieces)
        for piece, value in zip(pieces, values, strict=True):
            self._spread(piece, value)

    @torch.no_grad()
    def _spread(self, piece: Piece, value: torch.Tensor | None) -> None:
        parameter: Any = self.parameters[piece.parameter]
        device = self._group.device if parameter.device.type == "cpu" else parameter.device
        shape = parameter.shape if piece.is_whole else (piece.stop - piece.start,)
        sent = torch.empty(shape, dtype=parameter.dtype, device=device)
        if value is not None:
            sent.copy_(self.copier.bring(value, device))
        self._group.broadcast(sent)
        with self.around_write(parameter):
            self._take(piece, sent, parameter)

    def _take(self, piece: Piece, sent: torch.Tensor, parameter: Any) -> None:
        if not is_sharded(parameter):
            _put(piece, sent, parameter.detach())
            return
        if not piece.is_whole:
            _put(piece, sent, whole := self._whole(parameter))
        _overwrite(parameter, sent if piece.is_whole else whole)

    def _order(self, order: _Order) -> _Order:
        """The first rank's order, on every rank."""
        self._group.broadcast(message := torch.tensor([int(order)], device=self._group.device))
        self._ordered = self._group.now()
        return order if self.is_first_rank else _Order(int(message))

    def _share(self, value: object) -> Any:
        return self._group.share(value, self._first_rank)


def make_site(model: Model, group: dist.ProcessGroup | None) -> Site:
    if group is None:
        if any(map(is_sharded, model.trainable)):
            raise ValueError("sharded parameters need DiLoCoOptimizer's process_group, with every rank calling step()")
        return Site(model)
    return GroupSite(model, Group(group, [each.device for each in model.trainable]))

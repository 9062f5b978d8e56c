"""The model as a peer's first rank reads and writes it, whether it is on one rank, on all, or cut among them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import torch
import torch.distributed as dist

from p2pavg.optim.site.copier import Copier
from p2pavg.optim.site.crew import Crew, GroupCrew
from p2pavg.optim.site.group import Group
from p2pavg.optim.site.model import Model
from p2pavg.optim.site.mover import Cut, Held, Mover, blend
from p2pavg.optim.site.shards import Fragment, Piece, Shard, count_values, overlaps, shard_of
from p2pavg.optim.site.tensors import is_plain, is_sharded, local_part

BATCH_BYTES = 16 << 20  # of extras, in one letter
AroundWrite = Callable[[torch.Tensor], contextlib.AbstractContextManager[object]]
_Key = int | str  # of a frozen parameter, or of an extra


class Site:
    """Of one process. On any site the methods are for the first rank, inside `run`, unless they say otherwise."""

    def __init__(self, model: Model, crew: Crew) -> None:
        self.model, self.parameters, self.crew = model, model.trainable, crew
        self.rank, self.size, self.is_first_rank = crew.rank, crew.size, not crew.rank
        self.run, self.tick, self.wait = crew.run, crew.tick, crew.wait
        self.copier, self.is_sharded = Copier(), any(map(is_sharded, self.parameters))
        self.around_write: AroundWrite = lambda _: contextlib.nullcontext()  # for each parameter, on every rank
        crew.offer(self._write, self.write_own_extras)

    def gather(self, pieces: Fragment) -> Iterator[torch.Tensor]:
        """The model's values of each."""
        return (piece.of(self.parameters[piece.parameter].detach()) for piece in pieces)

    def gather_frozen(self) -> Iterator[torch.Tensor]:
        """Each whole, but for sharded ones where there is no group."""
        whole = (self._whole(key, each) for key, each in enumerate(self.model.frozen))
        return (each for each in whole if not is_sharded(each))

    def _whole(self, key: _Key, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def read(self, pieces: Fragment, into: Sequence[torch.Tensor]) -> None:
        for own, host in zip(self.gather(pieces), into, strict=True):
            self.copier.copy_out(own, host)

    def write(self, pieces: Fragment, values: Sequence[torch.Tensor], keep: float = 0.0) -> None:
        """The model takes these values, but for the share `keep` of its own."""
        self.crew.each(self._write, pieces, keep, values=values)

    def _write(self, pieces: Fragment, keep: float, values: Sequence[torch.Tensor] = ()) -> None:
        for number, piece in enumerate(pieces):
            parameter, value = self.parameters[piece.parameter], None
            if self.is_first_rank:
                value = self.copier.bring(values[number], parameter.device)
                value = blend(value, piece.of(parameter.detach()), keep) if keep else value
            with self.around_write(parameter):
                _put(piece, self._share(piece, value), parameter.detach())

    def _share(self, piece: Piece, value: torch.Tensor | None) -> torch.Tensor:
        return cast(torch.Tensor, value)

    def read_extras(self, names: Sequence[str]) -> dict[str, torch.Tensor]:
        """Whole copies in host memory. Raises ValueError for one that has no plain values."""
        found = {}
        for name in names:
            self.tick()
            if (tensor := self.model.extras[name].get()) is not None:
                if not is_plain(tensor := self._whole(name, tensor)):
                    raise ValueError(
                        f"the model's {name} has changed, and can't be averaged, since it is sparse, quantized or "
                        "sharded outside process_group. Keep it constant, or make it a buffer with persistent=False"
                    )
                found[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        return found

    def write_extras(self, values: Mapping[str, torch.Tensor]) -> None:
        batch: dict[str, torch.Tensor] = {}
        for number, (name, value) in enumerate(values.items(), 1):
            batch[name] = value
            if number == len(values) or sum(each.nbytes for each in batch.values()) >= BATCH_BYTES:
                self.crew.each(self.write_own_extras, batch)
                batch = {}

    @torch.no_grad()
    def write_own_extras(self, values: Mapping[str, torch.Tensor]) -> None:
        """On this rank. A buffer may get another shape. Raises ValueError if a parameter would."""
        if values:
            self.model.refresh()
            self.model.reshard()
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


def _overwrite(tensor: torch.Tensor, whole: torch.Tensor) -> None:
    if is_sharded(tensor):
        for each in overlaps(whole.shape, 0, whole.numel(), shard_of(tensor)):
            local_part(tensor)[each.local].copy_(each.in_run(whole.reshape(-1)))
    else:
        with torch.inference_mode():  # an evaluation may have made it
            tensor.data.copy_(whole)  # unnoticed, since another optimizer's backward pass may be still to come


def _put(piece: Piece, value: torch.Tensor, parameter: torch.Tensor) -> None:
    if piece.is_whole or parameter.is_contiguous():
        piece.of(parameter).copy_(value)
    else:
        piece.of(patched := parameter.contiguous()).copy_(value)
        parameter.copy_(patched)


class GroupSite(Site):
    """Every rank has all the trainable parameters, as under DDP."""

    def __init__(self, model: Model, group: Group) -> None:
        super().__init__(model, GroupCrew(group))
        self.group, self._mover = group, Mover(group, self.copier)
        self.crew.offer(self._find_shard, self._pull_whole)

    def _share(self, piece: Piece, value: torch.Tensor | None) -> torch.Tensor:
        parameter = self.parameters[piece.parameter]
        device = self.group.device if parameter.device.type == "cpu" else parameter.device
        shape = parameter.shape if piece.is_whole else (piece.stop - piece.start,)
        sent = torch.empty(shape, dtype=parameter.dtype, device=device)
        self.group.broadcast(sent if value is None else sent.copy_(value))
        return sent

    def _whole(self, key: _Key, tensor: torch.Tensor) -> torch.Tensor:
        if not is_sharded(tensor):
            return tensor
        with self.crew.together():
            shards = _check_shards(f"the model's {key}", tensor, self.crew.each(self._find_shard, key))
            whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self.crew.each(self._pull_whole, key, shards, into=[whole])
        return whole

    def _find(self, key: _Key) -> torch.Tensor:
        return self.model.frozen[key] if isinstance(key, int) else cast(torch.Tensor, self.model.extras[key].get())

    def _find_shard(self, key: _Key) -> Shard | str:
        return _try_shard(self._find(key))

    def _pull_whole(self, key: _Key, shards: Sequence[Shard], into: Sequence[torch.Tensor] = ()) -> None:
        size = (tensor := self._find(key)).numel()
        self._mover.pull([Held(tensor, shards)], self._all_here([Piece(0, 0, size, size)]), into)

    def _all_here(self, pieces: Fragment) -> Cut:
        return [pieces, *[()] * (self.size - 1)]


class ShardedSite(GroupSite):
    """Trainable parameters are DTensors, as under FSDP2 and tensor parallelism."""

    def __init__(self, model: Model, group: Group) -> None:
        super().__init__(model, group)
        self._held: Sequence[Held] = ()
        self.crew.offer(self._find_shards, self._note_shards, self.pull, self.push)

    def survey(self) -> None:
        """Tell all ranks who has which shards. Raises ValueError."""
        if not self._held:
            names = self.model.names or [f"parameter {index}" for index in range(len(self.parameters))]
            found = zip(*self.crew.each(self._find_shards), strict=True)
            self.crew.each(self._note_shards, list(map(_check_shards, names, self.parameters, found)))

    def _find_shards(self) -> list[Shard | str]:
        return list(map(_try_shard, self.parameters))

    def _note_shards(self, shards: Sequence[Sequence[Shard]]) -> None:
        self._held = list(map(Held, self.parameters, shards))

    def gather(self, pieces: Fragment) -> Iterator[torch.Tensor]:
        for piece in pieces:
            like = self.parameters[piece.parameter]
            shape = like.shape if piece.is_whole else (piece.stop - piece.start,)
            self.read([piece], [values := torch.empty(shape, dtype=like.dtype, device="cpu")])
            yield values

    def read(self, pieces: Fragment, into: Sequence[torch.Tensor]) -> None:
        self.survey()
        self.crew.each(self.pull, self._all_here(pieces), into=into)

    def write(self, pieces: Fragment, values: Sequence[torch.Tensor], keep: float = 0.0) -> None:
        self.survey()
        self.crew.each(self.push, self._all_here(pieces), keep, values=values)

    # For all ranks at once, after a `survey`

    def pull(self, cut: Cut, into: Sequence[torch.Tensor] = ()) -> None:
        self._mover.pull(self._held, cut, into)

    def push(self, cut: Cut, keep: float, values: Sequence[torch.Tensor] = ()) -> None:
        self.model.reshard()
        with contextlib.ExitStack() as stack:
            for index in sorted({piece.parameter for pieces in cut for piece in pieces}):
                stack.enter_context(self.around_write(self.parameters[index]))
            self._mover.push(self._held, cut, values, keep)


def _try_shard(tensor: torch.Tensor) -> Shard | str:
    try:
        return shard_of(tensor)
    except ValueError as error:
        return str(error)


def _check_shards(name: str, tensor: torch.Tensor, found: Sequence[Shard | str]) -> list[Shard]:
    shards = [each for each in found if not isinstance(each, str)]
    why = next((each for each in found if isinstance(each, str)), None)
    if not why and sum(map(count_values, set(shards))) != tensor.numel():
        why = "some of its shards are on ranks outside process_group. Pass a group with all the ranks of its mesh"
    if why:
        raise ValueError(f"{name} can't be put together: {why}")
    return shards


def make_site(model: Model, group: dist.ProcessGroup | None) -> Site:
    sharded = any(map(is_sharded, model.trainable))
    if group is not None:
        return (ShardedSite if sharded else GroupSite)(model, Group(group, [each.device for each in model.trainable]))
    if sharded:
        raise ValueError("sharded parameters need DiLoCoOptimizer's process_group, with every rank calling step()")
    return Site(model, Crew())

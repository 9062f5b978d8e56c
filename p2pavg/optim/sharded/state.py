"""A sharded replica as a state download. It has the bytes of any other, and passes the first rank a frame at a time."""

from __future__ import annotations

import bisect
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from msgspec.structs import replace

from p2pavg.allreduce.tensors.tensor_list import dtype_name
from p2pavg.averaging import snapshots
from p2pavg.compression import NoCompression
from p2pavg.errors import ProtocolError, RemoteError
from p2pavg.net import values
from p2pavg.net.host.environment import Environment
from p2pavg.optim.replica import optimizer_state, shared_state
from p2pavg.optim.replica.outer_step import COUNT
from p2pavg.optim.replica.torch_optimizers import parameters_of
from p2pavg.optim.sharded.replica import Arrived, KeptMean, ShardedReplica
from p2pavg.optim.sharded.store import Place, Scattered
from p2pavg.optim.site.lines import RankError
from p2pavg.run.events import SharedState
from p2pavg.run.header import Header, Wanted, read_header
from p2pavg.state.snapshot import Content, Layout, Manifest, Snapshot

T = TypeVar("T")
SMALL_VALUES = 1024  # of an optimizer's tensor that every rank gets whole


class ShardedSnapshot(Content):
    """`placed` says which of `parts` a layout is. The others are in `rest`, on the first rank."""

    def __init__(
        self, env: Environment, manifest: Manifest, parts: Scattered, placed: Sequence[int], rest: Snapshot
    ) -> None:
        self.manifest, self.parts, self.rest, self._env = manifest, parts, rest, env
        self.placed = {index: number for number, index in enumerate(placed)}
        others = (index for index in range(len(manifest.layouts)) if index not in self.placed)
        self._buffers = dict(zip(others, rest.buffers, strict=True))

    def _find(self, span: range) -> tuple[int, range]:
        index = bisect.bisect_right(self._starts, span.start) - 1
        return index, range(span.start - self._starts[index], span.stop - self._starts[index])

    async def _on_worker(self, function: Callable[[], T]) -> T:
        try:
            return await self._env.compute(math.inf, function)
        except RankError as error:
            raise RemoteError(str(error)) from None

    async def read(self, span: range) -> memoryview:
        index, span = self._find(span)
        if index in self._buffers:
            return self._buffers[index][span.start : span.stop]
        portions = await self._on_worker(lambda: list(self.parts.read(self.placed[index], span)))
        return portions[0] if len(portions) == 1 else memoryview(b"".join(portions))

    async def write(self, span: range, fill: Callable[[memoryview], Awaitable[None]]) -> None:
        index, span = self._find(span)
        if index in self._buffers:
            return await fill(self._buffers[index][span.start : span.stop])
        await fill(frame := np.empty(len(span), np.uint8).data)
        return await self._env.compute(math.inf, self.parts.write, self.placed[index], span.start, frame)

    def chunks(self) -> Iterator[memoryview]:
        for index in range(len(self.manifest.layouts)):
            yield from [self._buffers[index]] if index in self._buffers else self.parts.read(self.placed[index])


def _layout(replica: ShardedReplica, place: Place) -> Layout:
    form = replica.store.form_of(place)
    return Layout(dtype_name(form.dtype), tuple(form.shape), NoCompression.wire_name, form.nbytes)


def take_snapshot(
    env: Environment, replica: ShardedReplica, describe: shared_state.Describe, wanted: Wanted
) -> ShardedSnapshot:
    """Raises RemoteError."""
    try:
        with replica.transit():
            _, (metadata, tensors) = shared_state.contents(replica, describe, wanted)
            known = {id(each): place for place, each in replica.tensors_by_place()}
            places = {index: known[id(each)] for index, each in enumerate(tensors) if id(each) in known}
            if (parts := replica.keep(list(places.values()), copy=True)) is None:
                raise RemoteError(shared_state.NOT_BEGUN)
            rest = snapshots.copy_state(
                (metadata, [each for each in tensors if id(each) not in known]), NoCompression()
            )
        if not parts.is_finite():
            raise RemoteError(shared_state.NOT_FINITE)
        others = iter(rest.manifest.layouts)
        layouts = (_layout(replica, places[at]) if at in places else next(others) for at in range(len(tensors)))
        snapshot = ShardedSnapshot(env, replace(rest.manifest, layouts=tuple(layouts)), parts, list(places), rest)
        snapshot.manifest = replace(snapshot.manifest, checksum=snapshot.compute_checksum())
    except RankError as error:
        raise RemoteError(str(error)) from None
    return snapshot


def _find_places(replica: ShardedReplica, manifest: Manifest) -> tuple[Any, dict[int, Place]]:
    """The metadata for flat tensors, and which of the layouts are cut. Raises ProtocolError."""
    header, numbers = read_header(manifest), {id(each): index for index, each in enumerate(replica.shared)}
    owners = dict(enumerate(parameters_of(replica.optimizer)))
    with shared_state.refusing_misfits():
        first, (state, *later), mean_starts = values.unpack(manifest.metadata)
        found = [(index, Place(index)) for index in range(len(replica.shared))]
        for key, items in state.items():
            if not all(name and isinstance(name, str) for name in items):
                raise ValueError("its optimizer's state has no names")
            if COUNT in items and math.prod(manifest.layouts[optimizer_state.as_flat(items[COUNT])[0]].shape) != 1:
                raise ValueError("its optimizer's count of steps isn't one number")
            for name in [name for name, each in items.items() if name != COUNT and each is not None]:
                index, items[name] = optimizer_state.as_flat(items[name])
                found.append((index, Place(numbers[id(owners[key])], name)))
        if header.held and header.held.norm is not None:
            found += enumerate(replica.store.places_in(header.held.fragment), mean_starts)
        places = dict(sorted(found))
        if len(places) < len(found) or min(places) < 0 or header.count != len(replica.shared):
            raise ValueError("it has other parameters")
        for index, each in enumerate(manifest.layouts):
            if index in places:
                _check_layout(index, each, _layout(replica, places[index]))
            elif index in _of_optimizer(header, mean_starts) and math.prod(each.shape) > SMALL_VALUES:
                raise ValueError("its optimizer has state that isn't one value for each of the model's")
        if max(places) >= len(manifest.layouts):
            raise ValueError("it lacks some tensors")
    return (first, (state, *later), mean_starts), places


def _check_layout(index: int, theirs: Layout, ours: Layout) -> None:
    if theirs != ours:
        raise ValueError(
            f"its tensor {index} is {theirs.dtype}{list(theirs.shape)}, not {ours.dtype}{list(ours.shape)}"
        )


def _of_optimizer(header: Header, mean_starts: int) -> range:
    return range(header.count + len(header.moved), mean_starts)


async def allocate(env: Environment, replica: ShardedReplica, manifest: Manifest) -> ShardedSnapshot:
    """Raises ProtocolError."""
    places: Mapping[int, Place] = (await env.compute(math.inf, _find_places, replica, manifest))[1]
    others = tuple(each for index, each in enumerate(manifest.layouts) if index not in places)
    rest = await snapshots.allocate(replace(manifest, layouts=others))
    parts = await env.compute(math.inf, replica.store.allocate, list(places.values()))
    return ShardedSnapshot(env, manifest, parts, list(places), rest)


def read(replica: ShardedReplica, snapshot: ShardedSnapshot) -> SharedState:
    """Raises ProtocolError if it is of no use to that replica."""
    header, (metadata, _) = read_header(snapshot.manifest), _find_places(replica, snapshot.manifest)
    parts, placed, others = snapshot.parts, snapshot.placed, iter(snapshots.restore(snapshot.rest)[1])
    own, count = replica.store.kept[parts.number], len(snapshot.manifest.layouts)
    tensors = [own[placed[index]] if index in placed else next(others) for index in range(count)]
    state, small = shared_state.assemble(replica, header, metadata, tensors), _of_optimizer(header, metadata[2])
    if not parts.is_finite():
        raise ProtocolError(shared_state.NOT_FINITE)
    found: list[int | torch.Tensor | None]
    found = [placed.get(index, each if index in small else None) for index, each in enumerate(tensors)]
    held = [
        each._replace(mean=[KeptMean(parts, placed[small.stop]), *each.extras])
        if each.advance.norm is not None
        else each
        for each in state.held
    ]
    return state._replace(parameters=[Arrived(parts, found)], held=held)

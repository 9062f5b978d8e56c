"""Serving a run's state, and downloading it, in the two parts that `p2pavg.run.header` describes."""

from __future__ import annotations

import functools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import torch
from msgspec.structs import replace

from p2pavg.averaging.snapshots import allocate, copy_state, restore
from p2pavg.compression import NoCompression
from p2pavg.errors import P2PAvgError, ProtocolError
from p2pavg.matchmaking.schema import Schema
from p2pavg.net import wire
from p2pavg.net.node import Node
from p2pavg.net.wire import Contact
from p2pavg.optim.engine.config import RunConfig
from p2pavg.optim.replica import shared_state
from p2pavg.optim.replica.replica import Replica
from p2pavg.optim.sharded import state as sharded_state
from p2pavg.optim.sharded.replica import ShardedReplica
from p2pavg.optim.site.model import Model
from p2pavg.optim.site.tensors import tensors_in
from p2pavg.run.events import OwnTensors, SharedState
from p2pavg.run.header import Header, OwnPart, Wanted, own_prefix, read_header
from p2pavg.run.lineage import Lineage
from p2pavg.run.orders import orders_of
from p2pavg.run.origin import Origin
from p2pavg.state.donor import Donor, copy_on_worker
from p2pavg.state.download import NoStateError, OnProgress, StateRequest, download
from p2pavg.state.messages import Offer
from p2pavg.state.snapshot import Content, Manifest, Snapshot

T = TypeVar("T")


class MisfitError(P2PAvgError):
    """The run's state is for another model, or other settings."""


def misfit(why: str) -> str:
    return (
        f"its state doesn't fit this peer: {why}. Nothing was overwritten. Use the run's model and settings, or "
        "another run_id"
    )


@asynccontextmanager
async def serve_state(
    node: Node, config: RunConfig, replica: Replica, offer: Callable[[], Offer]
) -> AsyncIterator[Callable[[], int]]:
    """It gives a count of the downloads that are being served."""

    def version() -> object:
        return replica.position and replica.position.lineage, replica.held is None

    def donor(prefix: str, copy: Callable[[Wanted], Content]) -> Donor:
        async def take_snapshot(which: bytes) -> Content:
            return await copy_on_worker(node, prefix, functools.partial(copy, wire.decode(which, Wanted)))

        return Donor(node, prefix, take_snapshot=take_snapshot, offer=offer, version=version)

    def copy_shared(wanted: Wanted) -> Content:
        if isinstance(replica, ShardedReplica):
            return sharded_state.take_snapshot(node.env, replica, config.describe_state, wanted)
        return shared_state.take_snapshot(replica, config.describe_state, wanted)

    run_id = config.rules.run_id
    shared = donor(run_id, copy_shared)
    own = donor(own_prefix(run_id), functools.partial(_copy_own, config.model, replica))
    async with shared.serving(), own.serving():
        yield lambda: shared.load + own.load


def _copy_own(model: Model, replica: Replica, wanted: Wanted) -> Snapshot:
    """The trainer goes on meanwhile, so those that change may be of two steps in a row."""
    extras = model.plain(wanted.extras) if wanted.extras else model.buffers()
    kept = {name: each for name, each in replica.extras.kept.items() if name in wanted.extras}
    unsent = set(wanted.extras) - extras.keys() - kept.keys()
    withheld = tuple(name for name in model.extras if name in unsent)
    metadata = wire.encode(OwnPart((*extras, *kept), model.pretrained, withheld))
    tensors = list(tensors_in([model.extras[name].get() for name in extras])) + list(kept.values())
    return replica.errands.run(lambda reach: copy_state((metadata, reach(tensors)), NoCompression())).seal()


def _read_own(snapshot: Snapshot) -> OwnTensors:
    metadata, tensors = restore(snapshot)
    if not isinstance(metadata, bytes) or len((part := wire.decode(metadata, OwnPart)).buffers) != len(tensors):
        raise ProtocolError("it is not a model's buffers")
    return OwnTensors(dict(zip(part.buffers, tensors, strict=True)), part.withheld, part.pretrained)


class Source:
    """Those who hold a run's state. Its methods raise NoStateError."""

    def __init__(
        self,
        node: Node,
        run_id: str,
        holders: Callable[[], Iterable[Contact]],
        timeout: float,
        on_progress: OnProgress | None,
    ) -> None:
        self._node, self._run_id, self._holders = node, run_id, holders
        self._timeout, self._on_progress = timeout, on_progress

    async def state(self, replica: Replica, schema: Schema) -> SharedState:
        """For a joiner. Also raises MisfitError."""

        def find_misfit(header: Header) -> str | None:
            if header.schema.digest != schema.digest:
                return wire.printable(schema.first_difference("this peer", header.schema, "its trainers"))
            return replica.extras.find_misfit(header)

        async def make_room(manifest: Manifest) -> Content:
            if why := find_misfit(read_header(manifest)):
                raise MisfitError(misfit(why))
            if isinstance(replica, ShardedReplica):
                return await sharded_state.allocate(self._node.env, replica, manifest)
            return await allocate(manifest)

        read: Callable[..., SharedState] = (
            sharded_state.read if isinstance(replica, ShardedReplica) else shared_state.read
        )
        state = await self._download(self._run_id, Wanted(), functools.partial(read, replica), make_room)
        held = [
            each._replace(advance=replace(each.advance, child=self._vet(each.advance.child))) for each in state.held
        ]
        state = state._replace(header=replace(state.header, lineage=self._vet(state.header.lineage)), held=held)
        wanted = (
            await self._node.env.compute(math.inf, replica.extras.wanted, state.header)
            if state.header.origin != Origin()
            else ()
        )
        return state._replace(own=await self.own(state.header, wanted)) if wanted else state

    async def weights(self, head: bytes) -> tuple[Header, list[torch.Tensor]]:
        """Of a seed's snapshot with that head, or a trainer's present ones."""
        header, weights = await self._download(self._run_id, Wanted(head, weights_only=True), shared_state.read_weights)
        return replace(header, lineage=self._vet(header.lineage)), weights

    def _vet(self, lineage: Lineage) -> Lineage:
        if (vetted := orders_of(self._node.gate, self._run_id).vet(lineage)) is None:
            why = "its state is of a run that an owner has had the swarm forget"
            raise NoStateError(self._run_id, dict.fromkeys(self._holders(), why), {})
        return vetted

    async def own(self, header: Header, names: Sequence[str] = ()) -> OwnTensors:
        """By default the buffers."""
        wanted = Wanted(header.lineage.head, extras=tuple(names))
        return await self._download(own_prefix(self._run_id), wanted, _read_own)

    async def _download(
        self,
        prefix: str,
        wanted: Wanted,
        decode: Callable[[Any], T],
        make_room: Callable[[Manifest], Awaitable[Content]] = allocate,
    ) -> T:
        async def holders() -> Iterable[Contact]:
            return self._holders()

        request = StateRequest(
            prefix=prefix,
            holders=holders,
            allocate=make_room,
            decode=decode,
            which=wire.encode(wanted),
            timeout=self._timeout,
            on_progress=self._on_progress if prefix == self._run_id else None,
        )
        return await download(self._node, request)

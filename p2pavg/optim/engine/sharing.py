"""Serving a run's state, and downloading it, in the two parts that `p2pavg.run.header` describes."""

from __future__ import annotations

import functools
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import NamedTuple, TypeVar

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
from p2pavg.optim.site.model import Model
from p2pavg.run.events import SharedState
from p2pavg.run.header import Header, OwnPart, Pretrained, Wanted, own_prefix, read_header
from p2pavg.run.lineage import Lineage
from p2pavg.run.orders import orders_of
from p2pavg.state.donor import Donor, copy_on_worker
from p2pavg.state.download import NoStateError, OnProgress, StateRequest, download
from p2pavg.state.messages import Offer
from p2pavg.state.snapshot import Manifest, Snapshot

T = TypeVar("T")
logger = logging.getLogger(__name__)


class MisfitError(P2PAvgError):
    """The run's state is for another model, or other settings."""


class Own(NamedTuple):
    buffers: dict[str, torch.Tensor]
    pretrained: Pretrained | None


@asynccontextmanager
async def serve_state(
    node: Node, config: RunConfig, replica: Replica, offer: Callable[[], Offer]
) -> AsyncIterator[Callable[[], int]]:
    """It gives a count of the downloads that are being served."""

    def version() -> object:
        return replica.position and replica.position.lineage, replica.held is None

    def donor(prefix: str, copy: Callable[[Wanted], Snapshot]) -> Donor:
        async def take_snapshot(which: bytes) -> Snapshot:
            return await copy_on_worker(node, prefix, functools.partial(copy, wire.decode(which, Wanted)))

        return Donor(node, prefix, take_snapshot=take_snapshot, offer=offer, version=version)

    run_id = config.rules.run_id
    shared = donor(run_id, functools.partial(shared_state.take_snapshot, replica, config.describe_state))
    own = donor(own_prefix(run_id), lambda _: _copy_own(config.model))
    async with shared.serving(), own.serving():
        yield lambda: shared.load + own.load


def _copy_own(model: Model) -> Snapshot:
    """The trainer goes on meanwhile, so the buffers may be of two steps in a row."""
    buffers = model.buffers()
    metadata = wire.encode(OwnPart(tuple(buffers), model.pretrained))
    return copy_state((metadata, list(buffers.values())), NoCompression()).seal()


def _read_own(snapshot: Snapshot) -> Own:
    metadata, tensors = restore(snapshot)
    if not isinstance(metadata, bytes) or len((part := wire.decode(metadata, OwnPart)).buffers) != len(tensors):
        raise ProtocolError("it is not a model's buffers")
    return Own(dict(zip(part.buffers, tensors, strict=True)), part.pretrained)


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
        """For a joiner, which can do without the buffers. Also raises MisfitError."""
        state = await self._download(self._run_id, Wanted(), functools.partial(shared_state.read, replica), schema)
        held = [
            each._replace(advance=replace(each.advance, child=self._vet(each.advance.child))) for each in state.held
        ]
        state = state._replace(header=replace(state.header, lineage=self._vet(state.header.lineage)), held=held)
        if not state.header.has_buffers:
            return state
        try:
            return state._replace(buffers=(await self.own(state.header)).buffers)
        except NoStateError as error:
            logger.warning("This peer keeps its own buffers. %s", error)
            return state

    async def weights(self, head: bytes) -> tuple[Header, list[torch.Tensor]]:
        """Of a seed's snapshot with that head, or a trainer's present ones."""
        header, weights = await self._download(self._run_id, Wanted(head, weights_only=True), shared_state.read_weights)
        return replace(header, lineage=self._vet(header.lineage)), weights

    def _vet(self, lineage: Lineage) -> Lineage:
        if (vetted := orders_of(self._node.gate, self._run_id).vet(lineage)) is None:
            why = "its state is of a run that an owner has had the swarm forget"
            raise NoStateError(self._run_id, dict.fromkeys(self._holders(), why), {})
        return vetted

    async def own(self, header: Header) -> Own:
        return await self._download(own_prefix(self._run_id), Wanted(header.lineage.head), _read_own)

    async def _download(
        self, prefix: str, wanted: Wanted, decode: Callable[[Snapshot], T], schema: Schema | None = None
    ) -> T:
        async def holders() -> Iterable[Contact]:
            return self._holders()

        async def check_and_allocate(manifest: Manifest) -> Snapshot:
            if schema and (theirs := read_header(manifest).schema).digest != schema.digest:
                difference = wire.printable(schema.first_difference("this peer", theirs, "its trainers"))
                raise MisfitError(
                    f"its state doesn't fit this peer: {difference}. Nothing was overwritten. Use the run's model and "
                    "settings, or another run_id"
                )
            return await allocate(manifest)

        request = StateRequest(
            prefix=prefix,
            holders=holders,
            allocate=check_and_allocate,
            decode=decode,
            which=wire.encode(wanted),
            timeout=self._timeout,
            on_progress=self._on_progress if prefix == self._run_id else None,
        )
        return await download(self._node, request)

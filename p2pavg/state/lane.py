"""A joiner's lane to one donor: opening it, whichever of the two can dial, and reading a manifest and bytes from it."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass

import msgspec
import trio

from p2pavg.errors import ConnectionLostError, NetworkError, ProtocolError, RemoteError
from p2pavg.net import wire
from p2pavg.net.features import ROUTES
from p2pavg.net.lanes import send_request
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.tasks import Signal
from p2pavg.net.transport.channel import MAX_FRAME, Channel
from p2pavg.net.transport.frames import DATA, read_answer, wait_aloud
from p2pavg.net.wire import Contact
from p2pavg.state.messages import (
    Ask,
    Fetch,
    FetchAnswer,
    Offer,
    PieceRequest,
    Push,
    offer_method,
    push_method,
)
from p2pavg.state.snapshot import Manifest

FRAME_BYTES = 1 << 20


class StallError(NetworkError):
    """A donor is connected, but doesn't get on."""


class DonorLane:
    """Its methods raise NetworkError."""

    def __init__(self, node: Node, link: Link, lane: Channel, silence: float) -> None:
        self._pulse, self._link, self._lane, self._silence = node.pulse, link, lane, silence

    async def read_manifest(self, timeout: float) -> Manifest | None:
        """None means that the donor is busier than an equal one."""
        give_up = self._pulse.now() + timeout

        def check_patience() -> None:
            if self._pulse.now() > give_up:
                raise StallError(f"it had no snapshot after {timeout:g} s")

        with self._pulse.patience(self._silence, lambda: self._lane.heard):
            answer = wire.decode(await read_answer(self._lane, MAX_FRAME, check_patience), FetchAnswer)
            if answer.refusal is not None:
                raise RemoteError(wire.printable(answer.refusal))
            return answer.manifest
        raise self._silent()

    async def ask_for(self, piece: range) -> None:
        with self._pulse.patience(self._silence):
            return await self._lane.send(wire.encode(PieceRequest(piece.start, piece.stop)))
        raise self._silent()

    async def fill(self, buffers: Iterable[memoryview], on_frame: Callable[[int], None]) -> None:
        lane = self._lane
        with self._pulse.patience(self._silence, lambda: lane.heard):
            for buffer in buffers:
                rest = buffer
                while rest:
                    kind, size = await lane.next_frame(min(len(rest), FRAME_BYTES))
                    if kind != DATA or not size:
                        raise ProtocolError(f"it sent a frame of kind {kind} and {size} bytes where state was due")
                    await lane.read_body_into(rest[:size])
                    rest = rest[size:]
                    on_frame(size)
                    self._link.hear(lane.heard)  # on a slow link heartbeats queue behind these bytes
                    await trio.lowlevel.checkpoint()
            return
        raise self._silent()

    async def stand_by(self, signal: Signal) -> None:
        """Wait for `signal` or for a moment, while the donor keeps its snapshot. Callers loop."""
        with self._pulse.patience(self._silence + 2 * self._pulse.interval):
            return await wait_aloud(self._lane, signal, self._pulse.interval)
        raise self._silent()

    async def dismiss(self) -> None:
        """Tell the donor that it may drop its snapshot."""
        with contextlib.suppress(ConnectionLostError), self._pulse.patience(self._silence):
            await self._lane.send(b"")

    def _silent(self) -> StallError:
        return StallError(f"it was silent for {self._silence:g} s: it is frozen, or its network is cut")


@dataclass(frozen=True)
class DonorCaller:
    """Reaches the donors of one prefix. Its methods raise NetworkError."""

    node: Node
    prefix: str
    silence: float  # how long a donor may say nothing
    connect_timeout: float  # how long a client that shares may take to connect

    def calls_in(self, donor: Contact) -> bool:
        """Whether only the donor can make a connection: it is of release 0.1.0, or so are all of its neighbours."""
        return not (donor.dialable or (donor.ways and donor.ways.vias)) and self.node.contact.dialable

    async def ask(self, donor: Contact) -> Offer:
        await self._await_client(donor)
        return await self.node.call(donor, offer_method(self.prefix), Ask(), self.silence)

    @contextlib.asynccontextmanager
    async def open_lane(self, donor: Contact, mailbox: int, fetch: Fetch) -> AsyncIterator[DonorLane]:
        if not (link := self.node.link(donor)).contact.dialable and ROUTES not in link.features:  # release 0.1.0
            async with self._await_lane(link.contact, fetch) as lane:
                yield DonorLane(self.node, link, lane, self.silence)
            return
        with contextlib.closing(await self.node.lanes.dial(link)) as lane:
            await send_request(lane, mailbox, fetch)
            yield DonorLane(self.node, link, lane, self.silence)

    async def _await_client(self, donor: Contact) -> None:
        if self.calls_in(donor):
            with trio.move_on_after(self.connect_timeout):
                while not self.node.connected(donor.peer_id):
                    await self.node.link(donor).changed.wait()

    @contextlib.asynccontextmanager
    async def _await_lane(self, donor: Contact, fetch: Fetch) -> AsyncIterator[Channel]:
        node, mailbox = self.node, self.node.env.rng.getrandbits(62)
        lanes: list[Channel] = []
        arrived, done = trio.Event(), trio.Event()

        async def on_lane(link: Link, lane: Channel, request: msgspec.Raw) -> bool:
            if link.contact.peer_id == donor.peer_id and not lanes:
                lanes.append(lane)
                arrived.set()
                await done.wait()
            return False

        node.lanes.handlers[mailbox] = on_lane
        try:
            await self._await_client(donor)
            await node.call(donor, push_method(self.prefix), Push(mailbox, fetch), self.silence)
            with node.pulse.patience(self.silence):
                await arrived.wait()
            if not lanes:
                raise StallError(f"it opened no lane in {self.silence:g} s")
            yield lanes[0]
        finally:
            del node.lanes.handlers[mailbox]
            done.set()

"""A joiner's lane to one donor: reading a manifest and bytes from it."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable

import trio

from p2pavg.errors import ConnectionLostError, NetworkError, ProtocolError, RemoteError
from p2pavg.net import wire
from p2pavg.net.lanes import send_request
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.tasks import Signal
from p2pavg.net.transport.channel import MAX_FRAME, Channel
from p2pavg.net.transport.frames import DATA, read_answer, wait_aloud
from p2pavg.net.wire import Contact
from p2pavg.state.messages import (
    Fetch,
    FetchAnswer,
    PieceRequest,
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


@contextlib.asynccontextmanager
async def open_lane(node: Node, donor: Contact, mailbox: int, fetch: Fetch, silence: float) -> AsyncIterator[DonorLane]:
    """`silence` is how long the donor may say nothing. Raises NetworkError."""
    with contextlib.closing(await node.lanes.dial(link := node.link(donor))) as lane:
        await send_request(lane, mailbox, fetch)
        yield DonorLane(node, link, lane, silence)

"""Lanes: connections of their own for bulk data, so that it never queues ahead of a heartbeat.

The side that dials opens each use of a lane with a request to a mailbox. When both sides finish that use cleanly,
the lane is kept for the next.
"""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable

import msgspec
import trio

from p2pavg.errors import DialError, DialFailure, NetworkError
from p2pavg.net import wire
from p2pavg.net.host.environment import Environment
from p2pavg.net.identity import PeerID
from p2pavg.net.link import Link
from p2pavg.net.pulse import Pulse
from p2pavg.net.transport.channel import Channel, Route
from p2pavg.net.transport.dialler import Dialled, Dialler
from p2pavg.net.transport.handshake import Purpose
from p2pavg.net.wire import Contact, Count, Message

logger = logging.getLogger(__name__)

IDLE_SECONDS = 300.0
MAX_IDLE_PER_PEER = 16
MAX_REQUEST = 64 << 10
# Serves one use of a lane. If it raises NetworkError or returns False, the lane is closed.
LaneHandler = Callable[[Link, Channel, msgspec.Raw], Awaitable[bool]]


class _Request(Message, frozen=True):
    to: Count
    body: msgspec.Raw


def same_host_name(contact: Contact) -> str:
    return f"p2pavg/{contact.peer_id}/{contact.incarnation}"


async def send_request(lane: Channel, to: int, body: Message) -> None:
    await lane.send(wire.encode(_Request(to, msgspec.Raw(wire.encode(body)))))


class Lanes:
    def __init__(
        self,
        env: Environment,
        pulse: Pulse,
        dialler: Dialler,
        open_route: Callable[[Link, Purpose], Awaitable[Dialled]],
        *,
        same_host: bool,
        max_kept: int,
    ) -> None:
        self.handlers: dict[int, LaneHandler] = {}
        self.served = 0  # at this moment
        self._env, self._pulse, self._dialler, self._same_host = env, pulse, dialler, same_host
        self._open_route, self._max_kept = open_route, max_kept
        self._idle: dict[tuple[PeerID, int], list[Channel]] = {}

    def reuse(self, link: Link) -> Channel | None:
        """A kept lane, if there is one. A NAT may have forgotten it, so its first answer should be awaited briefly."""
        kept = self._idle.get((link.contact.peer_id, link.contact.incarnation), [])
        while kept:
            lane = kept.pop()
            if _is_open(lane) and (lane.route is not Route.RELAYED or link.route is Route.RELAYED):
                return lane
            lane.close()
        return None

    async def dial(self, link: Link) -> Channel:
        """Raises DialError."""
        contact = link.contact
        if self._same_host and (stream := await self._env.connect_same_host(same_host_name(contact))):
            with self._pulse.patience(self._dialler.timeout):
                await self._dialler.greet(
                    lane := Channel(stream, self._env, self._pulse), Purpose.LANE, contact.peer_id
                )
                lane.protect(None, None)  # the handshake has shown who it is, and the bytes never leave the kernel
                return lane
            raise DialError(DialFailure.SILENT, f"it stayed silent for {self._dialler.timeout:g} s")
        lane, hello, _ = await self._open_route(link, Purpose.LANE)
        if hello.contact.incarnation != contact.incarnation:
            lane.close()
            raise DialError(DialFailure.WRONG_PEER, "it has restarted")
        return lane

    def keep(self, link: Link, lane: Channel) -> None:
        kept = self._idle.setdefault((link.contact.peer_id, link.contact.incarnation), [])
        lane.drop_buffers()
        kept.append(lane)
        if len(kept) > MAX_IDLE_PER_PEER:
            kept.pop(0).close()
        elif sum(map(len, self._idle.values())) > self._max_kept:
            min(filter(None, self._idle.values()), key=lambda lanes: lanes[0].heard).pop(0).close()

    async def serve(self, link: Link, lane: Channel) -> None:
        self.served += 1
        try:
            while True:
                with trio.move_on_after(2 * IDLE_SECONDS) as idle:
                    request = wire.decode(await lane.receive(MAX_REQUEST), _Request)
                if idle.cancelled_caught or request.to not in self.handlers:
                    return
                if not await self.handlers[request.to](link, lane, request.body):
                    return
                lane.drop_buffers()
        except NetworkError as error:
            logger.debug("A lane from %s ended: %s", link.contact, error)
        finally:
            self.served -= 1

    def sweep(self, now: float) -> None:
        """Close the kept lanes that are broken, or were last used `IDLE_SECONDS` before `now`."""
        for key, kept in list(self._idle.items()):
            for lane in [lane for lane in kept if now - lane.heard > IDLE_SECONDS or not _is_open(lane)]:
                kept.remove(lane)
                lane.close()
            if not kept:
                del self._idle[key]


def _is_open(lane: Channel) -> bool:
    try:
        return not lane.stream.try_receive(1)  # an idle lane carries nothing
    except NetworkError:
        return False

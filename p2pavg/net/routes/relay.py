"""Passes requests on and, in a peer that has opted in, joins two legs into a *circuit*.

- It never dials. A request goes over a connection that is there, and both legs are dialled to it.
- A leg is admitted only after the handshake, with the ticket of a circuit, from one of that circuit's two ends.
- Each direction holds one piece at most, so a reader that stops holds up only its own writer.
- A circuit has no limit on its bytes or life. It ends with either leg, or when a leg's host acknowledges nothing.
"""

from __future__ import annotations

import contextlib
import logging
import math
from dataclasses import dataclass, field

import trio
from msgspec.structs import replace

from p2pavg.errors import ConnectionLostError, DialFailure, NetworkError
from p2pavg.net.identity import PeerID
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.routes.messages import INTRODUCE, MAX_DELAY, REQUEST_ROUTE, Introduction, RouteAnswer
from p2pavg.net.tasks import Signal
from p2pavg.net.transport.channel import Channel, Route
from p2pavg.net.transport.handshake import Hello

logger = logging.getLogger(__name__)

PIECE = 64 << 10
SMALL_PIECE, SMALL_PAUSE = 1024, 0.05  # under a rate limit, a heartbeat waits no longer than this
BURST_SECONDS = 0.05
ANSWER_SHARE = 0.4  # of the caller's `peer_timeout`; its own wait for us is longer
LINGER_POLL = 0.05


@dataclass(eq=False)
class _Circuit:
    ends: tuple[PeerID, PeerID]  # the caller first
    patience: float
    well: float  # when it was made, or both legs were last there and acknowledged
    legs: dict[PeerID, Channel] = field(default_factory=dict)
    changed: Signal = field(default_factory=Signal)


class Relay:
    def __init__(self, node: Node) -> None:
        self.carried = 0  # bytes
        self.circuits: dict[bytes, _Circuit] = {}  # by ticket
        self._node = node
        self._rate = node.config.relay_rate or math.inf
        self._piece = int(min(PIECE, max(self._rate * BURST_SECONDS, 4 * SMALL_PIECE)))
        self._busy_until = -math.inf
        self._warned = False
        node.rpc.serve(INTRODUCE, self._introduce)
        node.pulse.add(self._tick)

    async def _introduce(self, caller: Link, introduction: Introduction) -> RouteAnswer:
        node, request = self._node, introduction.request
        callee = node.connected(introduction.to)
        if callee is None or callee is caller:
            return self._no("has no connection to it")
        if request.route is Route.RELAYED and (refusal := self._reserve(caller, introduction)):
            return refusal
        connection, answer = callee.connections[-1], None
        delay = min(request.delay + (callee.rtt or 0.0) / 2, MAX_DELAY)
        try:
            with node.pulse.patience(ANSWER_SHARE * introduction.peer_timeout):
                answer = await node.rpc.call(
                    connection, REQUEST_ROUTE, replace(request, caller=caller.contact, delay=delay)
                )
        except NetworkError as error:
            answer = self._no(f"couldn't pass the request on ({error})")
        if answer is None and connection.channel.stream.is_unanswered():
            answer = self._no("finds that its host acknowledges nothing")
        answer = answer or self._no("is connected to it, but it stays silent: a frozen peer", DialFailure.SILENT)
        if answer.refusal and request.route is Route.RELAYED:
            self._close(request.ticket)
        return answer

    def _no(self, detail: str, failure: DialFailure = DialFailure.UNREACHABLE) -> RouteAnswer:
        return RouteAnswer.no(f"{self._node.contact} {detail}", failure, from_callee=False)

    def _reserve(self, caller: Link, introduction: Introduction) -> RouteAnswer | None:
        ends, ticket, limit = (
            (caller.contact.peer_id, introduction.to),
            introduction.request.ticket,
            self._node.limits.circuits,
        )
        if not self._node.config.relay:
            return self._no("doesn't relay")
        if ticket in self.circuits:  # a call may come twice
            return None if self.circuits[ticket].ends == ends else self._no("has another circuit with that ticket")
        if len(self.circuits) >= limit:
            if not self._warned:
                self._warned = True
                logger.warning("The relay is full, at %d circuits. Raise `ulimit -n`, or add another relay", limit)
            return self._no(f"is at its limit of {limit} circuits", DialFailure.BUSY)
        if sum(each.ends[0] == ends[0] for each in self.circuits.values()) >= (share := max(limit // 2, 1)):
            return self._no(f"is at its limit of {share} circuits for one caller", DialFailure.BUSY)
        self.circuits[ticket] = _Circuit(ends, introduction.peer_timeout, self._node.pulse.now())
        return None

    def expects(self, hello: Hello) -> bool:
        circuit, peer_id = self.circuits.get(hello.ticket), hello.contact.peer_id
        return circuit is not None and peer_id in circuit.ends and peer_id not in circuit.legs

    async def serve(self, leg: Channel, hello: Hello) -> None:
        """Forward what comes on this leg. The other leg's task does the same for the other direction."""
        if not self.expects(hello):
            return
        ticket, circuit = hello.ticket, self.circuits[hello.ticket]
        circuit.legs[hello.contact.peer_id] = leg
        circuit.changed.notify()
        try:
            while len(circuit.legs) < 2 and self.circuits.get(ticket) is circuit:
                await circuit.changed.wait()
            other = next((each for each in circuit.legs.values() if each is not leg), None)
            if other and not await self._forward(leg, other):
                while self.circuits.get(ticket) is circuit:  # its last words may still be on their way to this leg
                    await circuit.changed.wait()
            elif other:
                with contextlib.suppress(ConnectionLostError), self._node.pulse.patience(circuit.patience):
                    while other.stream.unacknowledged():  # closing with bytes unread would throw these away
                        await trio.sleep(LINGER_POLL)
        finally:
            if self.circuits.get(ticket) is circuit:
                self._close(ticket)

    async def _forward(self, source: Channel, target: Channel) -> bool:
        """Return True when `source` has ended, and False when `target` has."""
        while True:
            try:
                piece = await source.read_some(self._piece)
            except ConnectionLostError:
                return True
            try:
                await target.write(piece)
            except ConnectionLostError:
                return False
            self.carried += (size := len(piece))
            del piece  # an idle circuit holds nothing
            if self._rate < math.inf:
                await self._pace(size)

    async def _pace(self, size: int) -> None:
        now = trio.current_time()
        self._busy_until = max(self._busy_until, now - BURST_SECONDS) + size / self._rate
        await trio.sleep_until(self._busy_until if size > SMALL_PIECE else min(self._busy_until, now + SMALL_PAUSE))

    def _tick(self, now: float) -> None:
        for ticket, circuit in list(self.circuits.items()):
            if len(circuit.legs) == 2 and not any(leg.stream.is_unanswered() for leg in circuit.legs.values()):
                circuit.well = now
            elif now - circuit.well >= circuit.patience:
                self._close(ticket)

    def _close(self, ticket: bytes) -> None:
        if circuit := self.circuits.pop(ticket, None):
            for leg in circuit.legs.values():
                leg.close()
            circuit.changed.notify()

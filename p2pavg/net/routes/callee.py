"""Answers requests: it dials the caller or the relay, or punches, and serves that stream like an inbound one."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field

import trio

from p2pavg.errors import DialError, DialFailure
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.routes.circuits import Circuits
from p2pavg.net.routes.holes import RETRY_SECONDS, Holes
from p2pavg.net.routes.messages import REQUEST_ROUTE, RouteAnswer, RouteRequest
from p2pavg.net.transport.channel import Channel, Route
from p2pavg.net.transport.handshake import Purpose

logger = logging.getLogger(__name__)


@dataclass
class _Accepted:
    answer: RouteAnswer = field(default_factory=lambda: RouteAnswer.no("it was too slow to answer"))
    answered: trio.Event = field(default_factory=trio.Event)

    def say(self, answer: RouteAnswer) -> None:
        if not self.answered.is_set():
            self.answer = answer
            self.answered.set()


class Callee:
    def __init__(self, node: Node, nursery: trio.Nursery, holes: Holes, circuits: Circuits) -> None:
        self._node, self._nursery, self._holes, self._circuits = node, nursery, holes, circuits
        self._accepted: dict[bytes, _Accepted] = {}  # by ticket, since one may come through several introducers
        node.rpc.serve(REQUEST_ROUTE, self._on_request)

    async def _on_request(self, sender: Link, request: RouteRequest) -> RouteAnswer:
        if (accepted := self._accepted.get(request.ticket)) is None:
            if refusal := self._refusal(sender, request):
                return refusal
            accepted = self._accepted[request.ticket] = _Accepted()
            self._nursery.start_soon(self._follow, sender, request, accepted)
        await accepted.answered.wait()
        return accepted.answer

    def _refusal(self, sender: Link, request: RouteRequest) -> RouteAnswer | None:
        node = self._node
        if node.config.relay and node.contact.dialable:
            return RouteAnswer.no(f"{node.contact} is a relay, and dials for nobody")
        if len(self._accepted) >= node.limits.handshakes:
            return RouteAnswer.no(f"{node.contact} is opening {len(self._accepted)} routes already", DialFailure.BUSY)
        if request.route is Route.RELAYED and not node.config.use_relay:
            return RouteAnswer.no(f"{node.contact} has use_relay=False")
        if request.route is Route.RELAYED and not (sender.relays and sender.addresses):
            return RouteAnswer.no(f"{node.contact} can't dial {sender.contact} as a relay")
        if request.route is Route.DIRECT:
            return RouteAnswer.no("a direct route needs no request")
        return None

    async def _follow(self, sender: Link, request: RouteRequest, accepted: _Accepted) -> None:
        channel = None
        try:
            with self._node.pulse.patience(self._node.dialler.timeout):
                channel = await self._open(sender, request, accepted)
        except DialError as error:
            logger.debug("No %s route for %s: %s", request.route, request.caller, error)
            accepted.say(RouteAnswer.no(str(error)))
        finally:
            accepted.answered.set()
            del self._accepted[request.ticket]
        if channel:
            await self._node.server.serve(channel)

    async def _open(self, sender: Link, request: RouteRequest, accepted: _Accepted) -> Channel:
        if request.route is Route.PUNCHED:
            async with self._holes.open() as hole:
                accepted.say(RouteAnswer(hole=hole.outside))
                await trio.sleep(request.delay)  # so that the two first packets cross
                return await self._holes.punch(hole, request.hole)
        accepted.say(RouteAnswer())
        while True:
            try:
                return await self._dial_leg(sender, request)
            except DialError as error:
                if error.failure is not DialFailure.CLOSED:  # the caller can't hear of a reset, and would wait in vain
                    raise
            await trio.sleep(RETRY_SECONDS)

    async def _dial_leg(self, sender: Link, request: RouteRequest) -> Channel:
        if request.route is Route.RELAYED:
            return await self._circuits.dial_leg(sender, request.ticket, request.caller)
        caller = request.caller
        known = self._node.links.get((caller.peer_id, caller.incarnation))
        addresses = list(dict.fromkeys([*(known.addresses[:1] if known else ()), *caller.addresses]))
        dialled = await self._node.dialler.race(addresses, caller.peer_id, Purpose.LEG, ticket=request.ticket)
        return dialled.channel.stripped(Route.REVERSE)

"""How two peers agree on a route.

The caller sends the callee a *request*: over their own connection if they have one, and otherwise through a common
neighbour, the *introducer*. A *leg* is a connection that is dialled in answer, to the caller or to a relay. It shows
the request's ticket in its handshake, and from then on is a bare stream, on which caller and callee shake hands.
"""

from __future__ import annotations

from typing import Annotated

import msgspec

from p2pavg.errors import DialFailure
from p2pavg.net.address import Address
from p2pavg.net.identity import PeerID
from p2pavg.net.transport.channel import Route
from p2pavg.net.transport.handshake import Refusal, Ticket
from p2pavg.net.wire import Contact, Message, Method, printable

MAX_DELAY = 1.0
MAX_PATIENCE = 100.0


class RouteRequest(Message, frozen=True):
    route: Route
    ticket: Ticket
    caller: Contact
    hole: Address | None = None  # for a punch: where the caller will dial from
    delay: Annotated[float, msgspec.Meta(ge=0, le=MAX_DELAY)] = 0.0  # how long the answer takes to reach the caller


class Introduction(Message, frozen=True):
    to: PeerID
    request: RouteRequest
    peer_timeout: Annotated[float, msgspec.Meta(gt=0, le=MAX_PATIENCE)]  # the caller's


class RouteAnswer(Message, frozen=True):
    refusal: Refusal | None = None
    hole: Address | None = None
    from_callee: bool = True  # otherwise the introducer refuses

    @classmethod
    def no(
        cls, detail: str, failure: DialFailure = DialFailure.UNREACHABLE, *, from_callee: bool = True
    ) -> RouteAnswer:
        return cls(Refusal(failure, printable(detail)), None, from_callee)


REQUEST_ROUTE = Method("route.request", RouteRequest, RouteAnswer)
INTRODUCE = Method("route.introduce", Introduction, RouteAnswer)

"""In which order the routes to a peer are tried, and what to say when all fail.

1. Cheap routes come first: its announced addresses, its private ones, a reverse dial, a punch, and then each relay.
2. Each has a head start on the next, which also starts as soon as it fails. The first to finish a handshake wins.
3. The route that worked last goes first.
4. Only an announced address, or one that has worked, can prove that the peer is gone, and not if the peer has
   answered a request. Two homes both have a 192.168.1.2.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from p2pavg.errors import DialError, DialFailure
from p2pavg.net.transport.channel import Route
from p2pavg.net.transport.dialler import PROVES_ABSENCE, STAGGER
from p2pavg.net.wire import printable

TRUSTED_START = 3.0  # the head start of an announced address, or of a route that has worked
USUAL_START = 1.5
_CALLEES_OWN = (DialFailure.DUPLICATE_IDENTITY, DialFailure.BUSY, DialFailure.SILENT)


class RouteOptions(NamedTuple):
    announced: bool = False  # it has addresses that it announces, or one that has worked
    nearby: bool = False  # it has others, of its own network
    reverse: bool = False  # it can be asked, and we can be dialled
    punch: bool = False  # it can be asked, and we know our outside address, which a router or a firewall guards
    relays: int = 0
    last: Route | None = None


class RouteTry(NamedTuple):
    route: Route
    head_start: float
    number: int = 0  # of the relay; of a direct route, 0 for the announced addresses and 1 for the nearby ones


def order(options: RouteOptions, timeout: float) -> list[RouteTry]:
    """`timeout` is that of one dial. Head starts shrink with it, so that every route gets its turn."""
    trusted, usual = min(TRUSTED_START, timeout / 3), min(USUAL_START, timeout / 4)
    steps = []
    if options.announced:
        steps.append(RouteTry(Route.DIRECT, STAGGER if options.nearby else trusted))
    if options.nearby:
        steps.append(RouteTry(Route.DIRECT, trusted if options.announced else STAGGER, 1))
    for route, possible in ((Route.REVERSE, options.reverse), (Route.PUNCHED, options.punch)):
        if possible:
            start = STAGGER if route is Route.REVERSE and options.punch else usual
            steps.append(RouteTry(route, trusted if route is options.last else start))
    steps += [RouteTry(Route.RELAYED, usual, number) for number in range(options.relays)]
    return sorted(steps, key=lambda step: step.route is not options.last or step.route is Route.DIRECT)


def explain(direct: DialError | None, others: Sequence[DialError], *, dialable: bool, alive: bool) -> DialError:
    """`direct` is from the announced addresses, and `others` from requests. `alive` says that it answered one."""
    if direct and direct.failure is not DialFailure.UNREACHABLE and not (alive and direct.failure in PROVES_ABSENCE):
        return direct
    if direct and dialable and not alive:
        return direct
    if own := next((error for failure in _CALLEES_OWN for error in others if error.failure is failure), None):
        return own
    reasons = "; ".join(dict.fromkeys(str(error) for error in [direct, *others] if error))
    if alive:
        return DialError(DialFailure.UNREACHABLE, printable(f"it is running, but no route to it works: {reasons}"))
    if reasons:
        return DialError(DialFailure.UNREACHABLE, printable(f"it can't be dialled, and {reasons}"))
    return DialError(DialFailure.UNREACHABLE, "it is a client, which can't be dialled")

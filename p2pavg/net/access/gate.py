"""The one gate. Every handshake passes it, in both directions, whatever its route and purpose.

1. It admits an owner, and a guest whose invitation has neither expired, by this peer's clock, nor been revoked.
2. It remembers the channels that it has opened to guests, and closes them when that stops being so.
3. It has the orders that this peer knows of, and takes only those that an owner has signed.
"""

from __future__ import annotations

import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol

from p2pavg.errors import DialError, DialFailure, ProtocolError
from p2pavg.net import wire
from p2pavg.net.access.key import Grant, Key, Signature, Use
from p2pavg.net.access.orders import MAX_ORDERS, Kind, Order, digest, guest_subject
from p2pavg.net.tasks import call_each

MAX_GUESTS_KEPT = 1024


class Closable(Protocol):
    def close(self) -> None: ...


def day_of(wall_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(wall_time))


class Gate:
    def __init__(self, key: Key, wall_time: Callable[[], float]) -> None:
        self.key = key
        self.orders: tuple[Order, ...] = ()  # in the order of their arrival
        self.digest = b""  # of those, in any order
        self.guests: dict[str, None] = {}  # the names that it has admitted, the latest last
        # Called for new orders and when an invitation expires, before any channel is closed.
        self.listeners: list[Callable[[], None]] = []
        self._wall_time = wall_time
        self._known: dict[tuple[Kind, bytes, bytes], Order] = {}
        self._expiries = {key.grant.expires} if key.grant else set()  # of the invitations that it has seen in use
        self._counts: Counter[Kind] = Counter()
        self._admitted: weakref.WeakKeyDictionary[Closable, list[Grant]] = weakref.WeakKeyDictionary()

    @property
    def lockout(self) -> str | None:
        """Why this peer itself is no longer let in."""
        why = self.why_void(self.key.grant)
        return why and f"{why}. Ask the swarm's owner for a new one"

    def revocation_of(self, name: str | None) -> Order | None:
        if name is None or not self._counts[Kind.REVOKE]:
            return None
        return self._known.get((Kind.REVOKE, guest_subject(name), b""))

    def why_void(self, grant: Grant | None) -> str | None:
        if grant and self.revocation_of(grant.name):
            return f"the invitation of {grant.name!r} has been revoked"
        if grant and self._wall_time() >= grant.expires:
            return f"the invitation of {grant.name!r} expired on {day_of(grant.expires)}"
        return None

    def admit(self, channel: Closable, credential: Signature, *signed: object) -> None:
        """Raises DialError. A leg is admitted twice: for its relay, and then for its far end."""
        if not self.key.verifies(credential, Use.HANDSHAKE, *signed):
            raise DialError(DialFailure.NOT_INVITED, "it showed neither the swarm key nor an invitation")
        if why := self.why_void(credential.grant):
            raise DialError(DialFailure.NOT_INVITED, why)
        if grant := credential.grant:
            self._admitted.setdefault(channel, []).append(grant)
            self._expiries.add(grant.expires)
            self.guests.pop(grant.name, None)
            self.guests[grant.name] = None
            if len(self.guests) > MAX_GUESTS_KEPT:
                del self.guests[next(iter(self.guests))]

    def has_room_for(self, orders: Iterable[Order]) -> bool:
        new = Counter(each.kind for each in orders if each.gist not in self._known)
        return all(self._counts[kind] + count <= MAX_ORDERS for kind, count in new.items())

    def add(self, orders: Iterable[Order]) -> None:
        """Raises ProtocolError at the first that no owner has signed, so that forgeries cost one check."""
        before = len(self._known)
        try:
            for order in orders:
                if order.gist not in self._known and self.has_room_for([order]):
                    if not order.is_owners(self.key):
                        raise ProtocolError("it sent an order that no owner has signed")
                    self._known[order.gist] = order
                    self._counts[order.kind] += 1
        finally:
            if len(self._known) > before:
                self.orders, self.digest = tuple(self._known.values()), digest(wire.encode(sorted(self._known)))
                self._enforce()

    def sweep(self) -> None:
        """Call it often."""
        if self._expiries and min(self._expiries) <= (now := self._wall_time()):
            self._expiries = {each for each in self._expiries if each > now}
            self._enforce()

    def _enforce(self) -> None:
        call_each(self.listeners)
        for channel, grants in list(self._admitted.items()):
            if any(map(self.why_void, grants)):
                del self._admitted[channel]
                channel.close()

"""Whom this node knows, and how they answer.

    it connects, calls or answers     it enters the routing table, if it is dialable and there is room
    a call to it is overdue           silent: it stays in the table, and lookups pass it over until it is heard
    a call fails, or its link does    lost: out of the table, and tried again for a day, ever more rarely
    its connection breaks             called at once, to see whether it lives
    it turns into a client            forgotten

Nobody enters the table on another peer's word.
"""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import trio

from p2pavg.dht.messages import CLOCK
from p2pavg.dht.routing import RoutingTable
from p2pavg.errors import DialError, DialFailure, NetworkError, Reason, RemoteError
from p2pavg.net.identity import PeerID
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.tasks import call_each
from p2pavg.net.wire import Contact, Method, Request, Response

logger = logging.getLogger(__name__)

MAX_LOST = 256
MAX_TRIES = 16  # of lost contacts, at once
LOST_SECONDS = 24 * 3600.0
FIRST_RETRY = 1.0
RETRY_AFTER_GOODBYE = 30.0
LONGEST_RETRY = 300.0
PATIENCE = 0.5  # for an answer, on top of a multiple of what answers have been taking


@dataclass
class Lost:
    contact: Contact
    reason: str
    since: float
    due: float  # for the next try
    tried: float


class Contacts:
    def __init__(self, node: Node, nursery: trio.Nursery, bucket_size: int) -> None:
        self.node, self._nursery = node, nursery
        self.table = RoutingTable(node.peer_id, bucket_size)
        self.lost: dict[PeerID, Lost] = {}
        self.silent: dict[PeerID, int] = {}  # with their incarnations
        self.duplicate: DialError | None = None  # a peer's word that somebody else has our identity
        self.arrival_listeners: list[Callable[[Contact, bool], None]] = []  # also told whether it had been lost
        self.loss_listeners: list[Callable[[], None]] = []
        self.recovery_listeners: list[Callable[[Contact], None]] = []  # a silent contact has spoken
        self._usual_delay = 0.0
        self._trying = 0
        self._resets: weakref.WeakKeyDictionary[Link, int] = weakref.WeakKeyDictionary()
        node.link_listeners.append(self._on_link)
        node.pulse.add(self._retry_lost)

    def in_background(self, function: Callable[..., Awaitable[object]], *args: object) -> None:
        """Start a task, unless the DHT has closed: its node still hears from peers while it says goodbye."""
        with contextlib.suppress(RuntimeError):
            self._nursery.start_soon(function, *args)

    def is_doubtful(self, contact: Contact) -> bool:
        """Whether this incarnation of the peer is silent or lost."""
        if (lost := self.lost.get(contact.peer_id)) and lost.contact.incarnation == contact.incarnation:
            return True
        return self.silent.get(contact.peer_id) == contact.incarnation

    def is_worth_asking(self, contact: Contact) -> bool:
        return contact.dialable and contact.peer_id != self.node.peer_id and not self.is_doubtful(contact)

    def patience(self, contact: Contact) -> float:
        """How long its answer is awaited while others have answered."""
        link = self.node.connected(contact.peer_id)
        wait = PATIENCE + 3 * max(self._usual_delay, (link.rtt or 0.0) if link else 0.0)
        return wait if link else 2 * wait

    async def call(self, contact: Contact, method: Method[Request, Response], request: Request) -> Response | None:
        """The answer, or None if there is none. Either way the table learns of it."""
        began, response = self.node.pulse.now(), None
        try:
            response = await self.node.call(contact, method, request, self.node.dialler.timeout)
        except RemoteError as error:
            logger.debug("%s refused %s: %s", contact, method.name, error)
        except NetworkError as error:
            self._on_failure(contact, error)
            return None
        finally:
            was_silent = self.silent.pop(contact.peer_id, None) is not None
        # One long freeze must not make every later wait long.
        delay = min(self.node.pulse.now() - began, PATIENCE + 2 * self._usual_delay)
        self._usual_delay += (delay - self._usual_delay) / 8
        if link := self.node.connected(contact.peer_id):
            self.hear(link, was_silent=was_silent)
        return response

    def hear(self, link: Link, *, was_silent: bool = False) -> None:
        contact = link.contact
        if link.ended:
            return
        if self.silent.pop(contact.peer_id, None) is not None or was_silent:
            call_each(self.recovery_listeners, contact)
        known, returned = self.table.get(contact.peer_id), self.lost.pop(contact.peer_id, None) is not None
        if known and (known.incarnation != contact.incarnation or not contact.dialable):
            self._remove(known)
            known, returned = None, True
        if known is not contact and self.table.put(contact) and not known:
            call_each(self.arrival_listeners, contact, returned)

    def _retry_lost(self, now: float) -> None:
        for peer_id, lost in list(self.lost.items()):
            link = self.node.connected(peer_id)
            speaking = link is not None and link.silence < now - lost.tried - self.node.pulse.interval
            if self._trying >= MAX_TRIES or (now < lost.due and not speaking):
                continue
            if now - lost.since > LOST_SECONDS or not self.table.has_room(peer_id):
                del self.lost[peer_id]
            else:
                lost.tried = lost.due = now + self.node.dialler.timeout  # not again until `call` has had its time
                self._try(lost.contact)

    def _try(self, contact: Contact) -> None:
        async def call() -> None:
            await self.call(contact, CLOCK, True)  # any call will do, and this is the cheapest
            self._trying -= 1

        self._trying += 1
        self.in_background(call)

    def _on_link(self, link: Link) -> None:
        if link.connections and not link.ended:
            self.hear(link)
        else:
            self.check(link)
        # A connection that breaks often means a death, and then its records need another holder.
        if not link.connections and link.resets > self._resets.get(link, 0):
            self._resets[link] = link.resets
            if contact := self.table.get(link.contact.peer_id):
                self._try(contact)

    def check(self, link: Link) -> None:
        """Count the peer as lost if its link has a fault."""
        known = self.table.get(link.contact.peer_id)
        if link.fault and known and known.incarnation == link.contact.incarnation:
            left = link.fault.reason is Reason.LEFT
            self._lose(known, link.fault.detail, RETRY_AFTER_GOODBYE if left else FIRST_RETRY)

    def on_dial_error(self, error: DialError) -> None:
        if error.failure is DialFailure.DUPLICATE_IDENTITY:
            self.duplicate = error

    def _on_failure(self, contact: Contact, error: NetworkError) -> None:
        if isinstance(error, DialError):
            self.on_dial_error(error)
        known = self.table.get(contact.peer_id)
        if contact.dialable and (known is None or known.incarnation == contact.incarnation):
            self._lose(known or contact, str(error), FIRST_RETRY)

    def _lose(self, contact: Contact, reason: str, pause: float) -> None:
        now, earlier = self.node.pulse.now(), self.lost.get(contact.peer_id)
        since = earlier.since if earlier and earlier.contact.incarnation == contact.incarnation else now
        pause = min(max(pause, (now - since) / 4), LONGEST_RETRY) * self.node.env.rng.uniform(0.75, 1.0)
        self.lost[contact.peer_id] = Lost(contact, reason, since, now + pause, now)
        if len(self.lost) > MAX_LOST:
            del self.lost[next(iter(self.lost))]
        if self.table.get(contact.peer_id):
            logger.debug("Lost the contact %s: %s", contact, reason)
            self._remove(contact)

    def _remove(self, contact: Contact) -> None:
        self.table.remove(contact.peer_id)
        call_each(self.loss_listeners)

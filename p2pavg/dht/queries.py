"""Asks several contacts at once without waiting for the silent ones, and runs lookups that way."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Container, Iterable
from typing import Generic, NamedTuple

import trio

from p2pavg.dht.clocks import Skew
from p2pavg.dht.contacts import Contacts
from p2pavg.dht.lookup import Lookup
from p2pavg.dht.messages import FIND, Find, Record, Space
from p2pavg.net.identity import PeerID
from p2pavg.net.tasks import Signal
from p2pavg.net.wire import Contact, Method, Request, Response

UNANSWERED = 6  # times the usual patience, while nobody has answered: the delay may be at our end
LOOKUP_SECONDS = 20.0


class Poll(Generic[Request, Response]):
    """A call that is passed over goes on in the background, so that the contact's late answer or failure is noted."""

    def __init__(self, contacts: Contacts, method: Method[Request, Response], *, answered: bool) -> None:
        self._contacts, self._method = contacts, method
        self._answered = answered
        self._pulse = contacts.node.pulse
        self._open: dict[Contact, tuple[float, float]] = {}  # when each was asked, and our patience with it
        self._results: deque[tuple[Contact, Response | None]] = deque()
        self._changed = Signal()

    @property
    def pending(self) -> bool:
        return bool(self._open or self._results)

    def ask(self, contact: Contact, request: Request) -> None:
        self._open[contact] = (self._pulse.now(), self._contacts.patience(contact))
        self._contacts.in_background(self._call, contact, request)

    async def next(self) -> tuple[Contact, Response | None]:
        """The next contact to answer, fail or be passed over."""
        while not self._results:
            contact = min(self._open, key=self._due)
            if (wait := self._due(contact) - self._pulse.now()) < 1e-3:
                del self._open[contact]
                self._contacts.silent[contact.peer_id] = contact.incarnation
                return contact, None
            with trio.move_on_after(wait):
                await self._changed.wait()
        return self._results.popleft()

    def moved(self) -> float:
        """When a long message to or from somebody who is awaited last moved."""
        return max(map(self._moved, self._open), default=-math.inf)

    def _moved(self, contact: Contact) -> float:
        link = self._contacts.node.connected(contact.peer_id)
        return link.connections[-1].channel.moved if link else -math.inf

    def _due(self, contact: Contact) -> float:
        asked, patience = self._open[contact]
        return max(asked, self._moved(contact)) + patience * (1 if self._answered else UNANSWERED)

    async def _call(self, contact: Contact, request: Request) -> None:
        response = await self._contacts.call(contact, self._method, request)
        if self._open.pop(contact, None):
            self._answered |= response is not None
            self._results.append((contact, response))
            self._changed.notify()


class LookupResult(NamedTuple):
    answered: list[Contact]  # nearest first
    records: list[Record]  # every copy, on our clock


async def look_up(
    contacts: Contacts,
    target: int,
    width: int,
    start: Iterable[Contact],
    *,
    space: Space | None = None,
    answered: bool = False,
    skip: Container[PeerID] = (),
) -> LookupResult:
    """Find the `width` peers nearest to `target`, and their records in `space`.

    `answered` says that this node's own answer counts as one. Contacts in `skip` count as found unasked.
    """
    node, request = contacts.node, Find(target.to_bytes(32), space)
    lookup, poll = Lookup(target, width), Poll(contacts, FIND, answered=answered)
    records: list[Record] = []
    asked: dict[Contact, float] = {}
    lookup.offer(start)
    with node.pulse.patience(LOOKUP_SECONDS, poll.moved):
        while not lookup.done:
            for contact in lookup.next_questions():
                asked[contact] = trio.current_time()
                poll.ask(contact, request)
            contact, found = await poll.next()
            if found is None:
                lookup.on_failure(contact)
                continue
            lookup.on_answer(contact)
            heard_of = [contacts.table.get(each.peer_id) or each for each in filter(lookup.lacks, found.contacts)]
            heard_of = [each for each in heard_of if contacts.is_worth_asking(each)]
            lookup.offer((each for each in heard_of if each.peer_id in skip), answered=True)
            lookup.offer(heard_of)
            skew = Skew.of_answer(found.wall_time - node.env.wall_time(), trio.current_time() - asked[contact])
            records += map(skew.localize, found.records)
    return LookupResult(lookup.found, records)

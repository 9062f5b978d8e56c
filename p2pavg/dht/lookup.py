"""One Kademlia lookup, without I/O: it is told what came of each question, and says whom to ask next.

- It is over when the `width` nearest contacts that haven't failed have all answered.
- `ALPHA` questions are out at a time while answers lead nearer. Once one doesn't, the rest of the `width` are asked.
- A contact that failed may be offered again in another incarnation.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable

from p2pavg.dht.routing import position
from p2pavg.net.identity import PeerID
from p2pavg.net.wire import Contact

ALPHA = 3
MAX_CANDIDATES = 4096  # ends a lookup among peers that keep inventing contacts


class Lookup:
    def __init__(self, target: int, width: int) -> None:
        self._target, self._width = target, width
        self._candidates: dict[int, Contact] = {}  # by distance, without those that failed
        self._order: list[int] = []
        self._offered: set[tuple[PeerID, int]] = set()
        self._asked: set[int] = set()
        self._answered: set[int] = set()
        self._closing = False

    @property
    def done(self) -> bool:
        return self._answered.issuperset(self._order[: self._width])

    @property
    def found(self) -> list[Contact]:
        """Those that answered, nearest first."""
        return [self._candidates[distance] for distance in self._order if distance in self._answered]

    def lacks(self, contact: Contact) -> bool:
        return self._distance(contact) not in self._candidates

    def offer(self, contacts: Iterable[Contact], *, answered: bool = False) -> None:
        """Add candidates. With `answered` they take their places without being asked."""
        for contact in contacts:
            distance, run = self._distance(contact), (contact.peer_id, contact.incarnation)
            if distance in self._candidates or run in self._offered or len(self._offered) >= MAX_CANDIDATES:
                continue
            self._offered.add(run)
            self._candidates[distance] = contact
            bisect.insort(self._order, distance)
            if answered:
                self._answered.add(distance)
            elif distance == self._order[0]:
                self._closing = False

    def next_questions(self) -> list[Contact]:
        front = [distance for distance in self._order[: self._width] if distance not in self._answered]
        fresh = [distance for distance in front if distance not in self._asked]
        if not self._closing:
            fresh = fresh[: max(0, ALPHA - (len(front) - len(fresh)))]
        self._asked.update(fresh)
        return [self._candidates[distance] for distance in fresh]

    def on_answer(self, contact: Contact) -> None:
        """Call this before offering the contacts in its answer."""
        self._answered.add(self._distance(contact))
        self._closing = True

    def on_failure(self, contact: Contact) -> None:
        distance = self._distance(contact)
        del self._candidates[distance]
        self._order.remove(distance)
        self._asked.discard(distance)
        self._closing = True  # where one is dead others may be, and their waits should overlap

    def _distance(self, contact: Contact) -> int:
        return position(contact.peer_id) ^ self._target

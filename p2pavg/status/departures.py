"""Who has left, when and why, and from which run.

A seed is in no run, and may be all that is left of one. So each trainer keeps a few of its neighbours, its initial
peers first, supplied with a *card*: its run and its epoch.

A peer is noted when it says goodbye, or when its connection breaks, and is struck out if it connects again. One witness
can't tell a lost link from a lost peer: the diagnosis does, since it asks everybody.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator

import msgspec
import trio
from msgspec.structs import replace

from p2pavg.errors import ProtocolError, Reason
from p2pavg.net import wire
from p2pavg.net.connection import Connection, Notice
from p2pavg.net.identity import PeerID
from p2pavg.net.link import Fault, Link
from p2pavg.net.node import Node
from p2pavg.status.messages import MAX_CARDS, MAX_DEPARTURES, Card, Cards, Departure

MAILBOX = 1  # the others are random
MEMORY_SECONDS = 86400.0
SWEEP_SECONDS = 2.0
WITNESSES = 4
SILENT_TIMEOUTS = 4  # `peer_timeout`s
_BROKE = Fault(Reason.DISCONNECTED, "no goodbye came: it crashed or was killed, or its network failed")
_QUIT = Fault(Reason.LEFT, "its optimizer shut down")
_SILENT = Fault(Reason.UNRESPONSIVE, "it went silent: it is frozen, or its host is off")

Key = tuple[PeerID, int]
Gone = tuple[float, Departure]  # with when it was last heard, on trio's clock


class Departures:
    def __init__(self, node: Node, initial_links: Callable[[], Iterable[Link]]) -> None:
        self._node, self._initial_links = node, initial_links
        self._gone: dict[Key, Gone] = {}  # the oldest first
        self._cards: dict[Key, tuple[Card, ...]] = {}  # of peers that are connected
        self._resets: dict[Key, int] = {}  # of the same, as last seen
        self._met: dict[Key, float] = {}  # when each of the same first came
        self._own: list[Callable[[], Card]] = []
        self._ended: dict[str, Gone] = {}  # this peer, from the runs that it has left
        self._told: dict[Connection, tuple[Card, ...]] = {}
        self._due = 0.0
        node.link_listeners.append(self._on_link)
        node.rpc.mailboxes[MAILBOX] = self._on_cards
        node.pulse.add(self._sweep)

    @contextlib.contextmanager
    def training(self, card: Callable[[], Card]) -> Iterator[None]:
        began, contact = trio.current_time(), self._node.contact
        self._own.append(card)
        self._ended.pop(card().run_id, None)
        self._tell()
        try:
            yield
        finally:
            self._own.remove(card)
            last, now = replace(card(), present=False), trio.current_time()
            left = Departure(contact.peer_id, contact.incarnation, contact.name, 0.0, now - began, *_QUIT, (last,))
            self._ended = dict([*self._ended.items(), (last.run_id, (now, left))][-MAX_CARDS:])
            self._tell()

    def recent(self) -> tuple[Departure, ...]:
        """With the peers that have long been silent on a connection that is still open."""
        now, limit = trio.current_time(), SILENT_TIMEOUTS * self._node.peer_timeout
        links = (link for key in self._resets if (link := self._node.links.get(key)))
        silent = [self._describe(link, _SILENT) for link in links if self._has_heartbeat(link) and link.silence > limit]
        gone = [*self._gone.values(), *silent, *self._ended.values()][-MAX_DEPARTURES:]
        return tuple(replace(each, ago=max(now - heard, 0.0)) for heard, each in gone if now - heard < MEMORY_SECONDS)

    def forget(self, run_ids: set[str]) -> None:
        """Those that were in no other run."""
        runs = {key: {card.run_id for card in each.cards} for key, (_, each) in self._gone.items()}
        self._gone = {key: each for key, each in self._gone.items() if not (runs[key] and runs[key] <= run_ids)}

    def runs_heard(self) -> set[str]:
        """Those whose trainers have left a card here, and are still heard."""
        links, limit = self._node.links, SILENT_TIMEOUTS * self._node.peer_timeout
        heard = (cards for key, cards in self._cards.items() if key in links and links[key].silence <= limit)
        return {card.run_id for cards in heard for card in cards if card.present}

    def cards_of(self, link: Link) -> tuple[Card, ...]:
        return self._cards.get(_key(link), ())

    def _tell(self) -> None:
        ended = (each.cards[0] for _, each in self._ended.values())
        if not (cards := (*(card() for card in self._own), *ended)[:MAX_CARDS]):
            return
        # One that has had a card goes on getting them, or it would report an old epoch.
        initial = [link.connection for link in self._initial_links()][:WITNESSES]
        witnesses = dict.fromkeys(each for each in [*self._told, *initial] if each and not each.closed)
        others = (link.connection for link in self._node.links.values() if link.watched)
        spare = (each for each in others if each and each not in witnesses)
        witnesses |= dict.fromkeys(itertools.islice(spare, max(WITNESSES - len(witnesses), 0)))
        for connection in witnesses:
            if self._told.get(connection) != cards:
                connection.send(Notice(MAILBOX, MAILBOX, msgspec.Raw(wire.encode(Cards(cards)))))
        self._told = dict.fromkeys(witnesses, cards)

    def _on_cards(self, link: Link, sender: int, body: msgspec.Raw | None) -> None:
        if body is not None and _key(link) in self._resets:
            with contextlib.suppress(ProtocolError):
                self._cards[_key(link)] = wire.decode(body, Cards).cards

    def _on_link(self, link: Link) -> None:
        key = _key(link)
        if link.connections and not link.ended:
            self._resets[key] = link.resets
            if key in self._gone:
                heard, departure = self._gone.pop(key)
                self._cards.setdefault(key, departure.cards)
                self._met[key] = heard - departure.stayed
            self._met.setdefault(key, trio.current_time())
        elif key in self._resets:
            broke = link.resets > self._resets.pop(key)
            is_silent = self._has_heartbeat(link) and link.silence > self._node.peer_timeout
            if (broke or link.fault or is_silent) and not self._was_visitor(link):
                self._gone[key] = self._describe(link, link.fault or (_BROKE if broke else _SILENT))
            self._cards.pop(key, None)
            del self._met[key]
            if len(self._gone) > MAX_DEPARTURES:  # visitors must not crowd the trainers out
                del self._gone[min(self._gone, key=lambda key: bool(self._gone[key][1].cards))]

    def _was_visitor(self, link: Link) -> bool:
        """As a command is: a client that was in no run, and has said goodbye."""
        has_left = link.fault is not None and link.fault.reason is Reason.LEFT
        return has_left and not (link.contact.listens or self.cards_of(link))

    def _has_heartbeat(self, link: Link) -> bool:
        """A trainer watches its witnesses. Any other connection may just be idle."""
        return link.watched or any(card.present for card in self.cards_of(link))

    def _describe(self, link: Link, fault: Fault) -> Gone:
        key, heard = _key(link), trio.current_time() - max(link.silence, 0.0)
        detail, stayed = wire.printable(fault.detail), max(heard - self._met[key], 0.0)
        return heard, Departure(*key, link.contact.name, 0.0, stayed, fault.reason, detail, self.cards_of(link))

    def _sweep(self, now: float) -> None:
        """A redial may have learnt more than the broken connection showed."""
        if now < self._due:
            return
        self._due = now + SWEEP_SECONDS
        self._tell()
        for key, (heard, each) in self._gone.items():
            if (link := self._node.links.get(key)) and link.fault and not link.ended:
                self._gone[key] = (
                    heard,
                    replace(each, reason=link.fault.reason, detail=wire.printable(link.fault.detail)),
                )


def _key(link: Link) -> Key:
    return link.contact.peer_id, link.contact.incarnation

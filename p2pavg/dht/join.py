"""How a node joins the network, and stays in it.

Initial peers are kept connected for life, and so are the *anchors*, the nearest neighbours. They refuse a copy of our
identity, and can reach us if we are a client. Now and then the node probes a contact and an initial peer, at random.

Start-up ends when one initial peer has been reached and a probe brings no news. A node may start alone if it has no
initial peers, is one of them itself, or was told not to insist; it first gives each of the others one try.
A node that must reach one gives up early when every one of them keeps answering in a way that no wait can mend.
One such answer is never enough: nothing authenticates it, and it may come from a process that is about to be replaced.
An order that revokes this peer's own invitation is enough, since an owner has signed it.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import trio

from p2pavg.dht.contacts import Contacts
from p2pavg.dht.merge import Merger
from p2pavg.errors import DialError, DialFailure, P2PAvgError
from p2pavg.net.address import Address
from p2pavg.net.link import Link, Watchlist
from p2pavg.net.transport.handshake import GARBLED

logger = logging.getLogger(__name__)

REPORT_SECONDS = 10.0
FIRST_REDIAL = 0.1
LONGEST_REDIAL = 5.0
ANCHORS, CLIENT_ANCHORS = 1, 3
PROBE_SECONDS = 120.0  # on average, between random probes
INTRODUCTIONS = 2  # other initial peers that are told of one that was reached
FINAL_SECONDS = 4.0  # for a port's last owner to make way, when a whole swarm is being restarted
_FINAL = (*GARBLED, DialFailure.NOT_INVITED)


class JoinError(P2PAvgError, RuntimeError):
    """No initial peer was reached, another live peer has this one's identity, or its invitation has ended."""

    failures: Collection[DialFailure] = ()  # of the initial peers


@dataclass
class InitialPeer:
    """An address that was given, and what came of the last try."""

    address: Address
    link: Link | None = None  # while it is connected
    error: DialError | None = None
    is_self: bool = False
    failing_since: float = math.inf  # in this way
    warned_of: set[DialFailure] = field(default_factory=set)  # since it was last connected

    @property
    def is_hopeless(self) -> bool:
        lasting = trio.current_time() - self.failing_since >= FINAL_SECONDS
        return self.error is not None and self.error.failure in _FINAL and lasting

    @property
    def outcome(self) -> str:
        if self.is_self:
            return "this peer itself"
        return f"connected to {self.link.contact}" if self.link else str(self.error or "no answer yet")

    def __str__(self) -> str:
        return f"{self.address}: {self.outcome}"


class Bootstrap:
    def __init__(self, contacts: Contacts, merger: Merger, addresses: Sequence[Address]) -> None:
        self._contacts, self._merger, self._node = contacts, merger, contacts.node
        self._changed = merger.changed  # start-up waits on both
        self._started = self._alone = False
        self.initial_peers = [InitialPeer(address, is_self=self._is_own(address)) for address in addresses]
        self._watchlist = Watchlist(contacts.check)
        self._stalled = self._node.pulse.lost
        self._schedule_probe(self._node.pulse.now())
        self._node.contact_listeners.append(self._on_new_addresses)
        self._node.pulse.add(self._tick)

    async def join(self, nursery: trio.Nursery, timeout: float, *, insist: bool) -> None:
        """Raises JoinError. The tasks that keep the initial peers connected go on in `nursery`."""
        # The first try ends well before start-up does, so that even a silent address has a reason by then.
        for peer in self.initial_peers:
            nursery.start_soon(self._keep, peer, min(self._node.dialler.timeout, timeout / 2))
        began = trio.current_time()
        with trio.move_on_after(timeout):
            while not self._is_over(insist):
                with trio.move_on_after(REPORT_SECONDS) as report:
                    while not self._is_over(insist):
                        await self._changed.wait()
                if report.cancelled_caught:
                    waited = trio.current_time() - began
                    logger.warning("Still joining after %.0f s. Initial peers: %s", waited, self._outcomes("; "))
        self._started = True
        if why := self._contacts.duplicate or self._node.gate.lockout:
            raise JoinError(f"can't join: {why}")
        if self._merger.settled or self._links or not self._others():
            return
        if self._must_reach_one(insist):
            is_final = all(peer.is_hopeless for peer in self._others())
            what = "can be used, and waiting won't help" if is_final else f"was reached in {timeout:g} s"
            error = JoinError(f"no initial peer {what}:\n  " + self._outcomes("\n  "))
            error.failures = [peer.error.failure for peer in self._others() if peer.error]
            raise error
        self._alone = True
        level = logging.INFO if insist else logging.WARNING  # the first of peers that list each other is always alone
        logger.log(level, "Starting alone, and joining once an initial peer answers. %s", self._outcomes("; "))

    @property
    def _links(self) -> list[Link]:
        return [peer.link for peer in self.initial_peers if peer.link]

    def _probe(self, link: Link) -> None:
        self._merger.probe(link.contact, urgent=True)
        # Nobody probes through a client, so it has to tell its initial peers of each other.
        others = [each.contact for each in self._links if each is not link]
        live = [each for each in others if not self._contacts.is_doubtful(each)]
        self._merger.send_meet(link.contact, live[:INTRODUCTIONS])

    def _tick(self, now: float) -> None:
        self._watch()
        for link in [] if self._started else self._links:
            if not self._contacts.is_doubtful(link.contact):  # it may have stalled under the probe that start-up awaits
                self._merger.probe(link.contact, urgent=True)
        # After a long stall the others count us as lost, and a probe tells them that we are back.
        if now >= self._probe_at or self._node.pulse.lost - self._stalled > self._node.dialler.timeout / 2:
            self._stalled = self._node.pulse.lost
            self._schedule_probe(now)
            if contacts := self._contacts.table.contacts:
                self._merger.probe(self._node.env.rng.choice(contacts), thorough=True)
            if self._links:
                self._probe(self._node.env.rng.choice(self._links))

    def _watch(self) -> None:
        anchors = self._contacts.table.contacts[: ANCHORS if self._node.contact.dialable else CLIENT_ANCHORS]
        self._watchlist.watch_only([*self._links, *map(self._node.link, anchors)])

    def _schedule_probe(self, now: float) -> None:
        self._probe_at = now + PROBE_SECONDS * self._node.env.rng.uniform(0.5, 1.5)

    def _on_new_addresses(self) -> None:
        self._probe_at = -math.inf  # which tells the neighbours that we aren't connected to

    def _others(self) -> list[InitialPeer]:
        return [peer for peer in self.initial_peers if not peer.is_self]

    def _must_reach_one(self, insist: bool) -> bool:
        return insist and 0 < len(self._others()) == len(self.initial_peers)

    def _is_over(self, insist: bool) -> bool:
        if self._contacts.duplicate or self._node.gate.lockout or self._merger.settled:
            return True
        if self._must_reach_one(insist):
            return all(peer.is_hopeless for peer in self._others())
        return all(peer.error for peer in self._others())

    def _outcomes(self, separator: str) -> str:
        return separator.join(map(str, self._others()))

    def _is_own(self, address: Address) -> bool:
        # An announced address often can't be dialled from inside, so the handshake alone wouldn't tell.
        return address.with_peer(None) in self._node.own_addresses

    async def _keep(self, peer: InitialPeer, first_timeout: float) -> None:
        pause = FIRST_REDIAL
        while not peer.is_self:
            began = trio.current_time()
            try:
                link = await self._node.dial(peer.address, None if peer.error else first_timeout)
            except DialError as error:
                self._on_error(peer, error)
            else:
                await self._hold(peer, link)
                if trio.current_time() - began > LONGEST_REDIAL:
                    pause = FIRST_REDIAL
            await trio.sleep(pause * self._node.env.rng.uniform(0.5, 1.0))
            pause = min(1.5 * pause, LONGEST_REDIAL if self._started else 1.0)

    async def _hold(self, peer: InitialPeer, link: Link) -> None:
        if self._alone:
            self._alone = False
            logger.info("Reached the initial peer %s, and joining its network", link.contact)
        peer.link, peer.error, peer.warned_of = link, None, set()
        self._watch()
        self._probe(link)
        while link.connections and not link.ended:
            await link.changed.wait()
        peer.link = None
        peer.error = DialError(DialFailure.CLOSED, link.fault.detail if link.fault else "the connection ended")
        self._changed.notify()

    def _on_error(self, peer: InitialPeer, error: DialError) -> None:
        failure = error.failure
        if peer.error is None or peer.error.failure is not failure:
            peer.failing_since = trio.current_time()
        peer.error = error
        self._contacts.on_dial_error(error)
        duplicate = failure is DialFailure.DUPLICATE_IDENTITY
        if not duplicate and (failure is DialFailure.SELF or peer.address.peer_id == self._node.peer_id):
            peer.is_self, peer.error = True, None
        elif self._node.gate.lockout:
            pass  # which is raised
        elif (failure in _FINAL or (duplicate and self._started)) and failure not in peer.warned_of:
            peer.warned_of.add(failure)
            logger.warning("Can't use the initial peer %s", peer)
        self._changed.notify()

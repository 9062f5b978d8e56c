"""Asks each initial peer for its status, then every peer that any status names.

A peer is dialled first. If that fails or takes long, peers that are connected to it are asked to pass the question
on. Both share one timeout, so a frozen peer costs no more than that, and costs it while the others are being asked.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import trio
from msgspec.structs import replace

from p2pavg.diagnose.observer import TICK, Observer, TimedAnswer
from p2pavg.errors import ConnectionLostError, DialError, DialFailure, NetworkError, ProtocolError
from p2pavg.net.address import Address
from p2pavg.net.identity import PeerID
from p2pavg.net.tasks import open_tasks
from p2pavg.net.wire import MAX_ADDRESSES, Contact
from p2pavg.status.messages import AskStatus, AskVia, PeerStatus, Seed

CONCURRENCY = 96
MAX_PEERS = 10_000
MAX_VIAS = 3
ATTEMPTS = 3  # for a peer that resets the connection
HEAD_START = 0.25  # of the timeout: a dial's, over a via
_OUT_OF_TIME = DialError(DialFailure.SILENT, "the crawl's time ran out")


@dataclass
class Visit:
    contact: Contact  # by hearsay, until it answers
    addresses: list[Address] = field(default_factory=list)
    vias: list[Address] = field(default_factory=list)
    status: PeerStatus | None = None
    reply: TimedAnswer | None = None
    error: NetworkError | None = None
    done: bool = False
    addresses_tried: int = 0
    vias_tried: int = 0

    @property
    def has_untried_route(self) -> bool:
        return (self.addresses_tried, self.vias_tried) != (len(self.addresses), len(self.vias))

    @property
    def failure(self) -> DialFailure | None:
        return self.error.failure if isinstance(self.error, DialError) else None

    @property
    def via(self) -> PeerID | None:
        answerer = self.reply.address.peer_id if self.reply else None
        return None if answerer == self.contact.peer_id else answerer


@dataclass
class Crawl:
    began: float  # on trio's clock
    wall_time: float  # the same moment
    seeds: list[Seed]
    visits: dict[PeerID, Visit] = field(default_factory=dict)
    seconds: float = 0.0

    def answerers(self) -> list[Contact]:
        """Those that were dialled, each with the address that worked."""
        dialled = [(each.contact, each.reply) for each in self.visits.values() if each.reply and not each.via]
        return [replace(contact, addresses=(reply.address,)) for contact, reply in dialled]


async def crawl(
    observer: Observer, initial_peers: Sequence[Address], time_limit: float, known: Sequence[Contact] = ()
) -> Crawl:
    unanswered = [Seed.of(each, None, _OUT_OF_TIME) for each in initial_peers]
    result = Crawl(trio.current_time(), observer.env.wall_time(), unanswered)
    with trio.move_on_after(time_limit):
        async with open_tasks(wait=True) as tasks:
            crawler = _Crawler(observer, result, tasks)
            for index, address in enumerate(initial_peers):
                tasks.start_soon(crawler.visit_initial, index, address)
            tasks.start_soon(crawler.visit_known, known)
    result.seconds = trio.current_time() - result.began
    return result


class _Crawler:
    def __init__(self, observer: Observer, result: Crawl, tasks: trio.Nursery) -> None:
        self._observer, self._result, self._visits, self._tasks = observer, result, result.visits, tasks
        self._turns = trio.Semaphore(CONCURRENCY)
        self._head_start_over = trio.Event()
        self._initial_failures = 0
        self._local_ips = observer.env.local_ips()
        self._patience = observer.timeout + 2 * TICK  # so that the dialler, which knows more, gives the reason
        self._silence = DialError(DialFailure.SILENT, f"no answer in {observer.timeout:g} s")

    async def visit_initial(self, index: int, address: Address) -> None:
        outcome: TimedAnswer | NetworkError = self._silence
        async with self._turns:
            with self._observer.pulse.patience(self._patience):
                outcome = await self._ask_directly([address], address.peer_id, None)
        if isinstance(outcome, NetworkError):
            self._result.seeds[index] = Seed.of(address, None, outcome)
            self._initial_failures += 1
            if self._initial_failures == len(self._result.seeds):
                self._head_start_over.set()
        elif status := outcome.answer.status:
            self._result.seeds[index] = Seed.of(address, status.contact.peer_id, None)
            self._take(self._visits.setdefault(status.contact.peer_id, Visit(status.contact)), outcome)
            self._head_start_over.set()

    async def visit_known(self, known: Sequence[Contact]) -> None:
        """The initial peers have a head start, so that none of them is asked twice."""
        with trio.move_on_after(HEAD_START * self._observer.timeout if known else 0):
            await self._head_start_over.wait()
        for contact in known:
            self._learn(contact, None, near=True)

    async def _ask_directly(
        self, addresses: Sequence[Address], peer_id: PeerID | None, visit: Visit | None
    ) -> TimedAnswer | NetworkError:
        def note(_: Address, error: DialError) -> None:
            if visit and visit.failure is not DialFailure.SILENT:
                visit.error = error

        problem: NetworkError = self._silence
        for _ in range(ATTEMPTS):
            try:
                reply = await self._observer.ask(addresses, peer_id, AskStatus(with_revocations=visit is None), note)
                return _checked(reply, reply.address.peer_id)
            except NetworkError as error:
                problem = error
            closed = isinstance(problem, DialError) and problem.failure is DialFailure.CLOSED
            if not (closed or isinstance(problem, ConnectionLostError)):
                break
        return problem

    async def _visit(self, visit: Visit) -> None:
        async with self._turns:
            if visit.status is None:
                with self._observer.pulse.patience(self._patience):
                    await self._race(visit)
        visit.done = True
        visit.error = None if visit.status else visit.error or self._silence

    async def _race(self, visit: Visit) -> None:
        dial_failed = trio.Event()

        async def dial() -> None:
            visit.addresses_tried = len(visit.addresses)
            outcome = await self._ask_directly(list(visit.addresses), visit.contact.peer_id, visit)
            if isinstance(outcome, NetworkError):
                visit.error = outcome
                dial_failed.set()
            else:
                self._take(visit, outcome)
                race.cancel_scope.cancel()

        async with open_tasks(wait=True) as race:
            race.start_soon(dial)
            with trio.move_on_after(HEAD_START * self._observer.timeout):
                await dial_failed.wait()
            if await self._ask_vias(visit):
                race.cancel_scope.cancel()

    async def _ask_vias(self, visit: Visit) -> bool:
        peer_id = visit.contact.peer_id
        while visit.vias_tried < len(visit.vias):
            via = visit.vias[visit.vias_tried]
            visit.vias_tried += 1
            try:
                reply = await self._observer.ask([via], via.peer_id, AskVia(peer_id, AskStatus()))
                self._take(visit, _checked(reply, peer_id))
            except NetworkError:
                continue
            return True
        return False

    def _take(self, visit: Visit, reply: TimedAnswer) -> None:
        status = reply.answer.status
        if visit.status is not None or status is None:
            return
        visit.contact, visit.status, visit.reply, visit.error, visit.done = status.contact, status, reply, None, True
        # Another host's loopback addresses would be this one's own ports.
        near = visit.via is None and (reply.ip in self._local_ips or Address.of(reply.ip, 0).is_loopback)
        for neighbour in status.neighbours:
            via = reply.address if neighbour.connected and visit.via is None else None
            if not neighbour.left:
                self._learn(neighbour.contact, via, near=near)

    def _learn(self, contact: Contact, via: Address | None, *, near: bool) -> None:
        visit = self._visits.get(contact.peer_id)
        if (visit and visit.status) or (visit is None and len(self._visits) >= MAX_PEERS):
            return
        is_new, visit = visit is None, visit or self._visits.setdefault(contact.peer_id, Visit(contact))
        usable = (each.with_peer(None) for each in contact.addresses if near or not each.is_loopback)
        visit.addresses = list(dict.fromkeys([*visit.addresses, *usable]))[:MAX_ADDRESSES]
        if via and len(visit.vias) < MAX_VIAS:
            visit.vias.append(via)
        # One that failed at once gets another try for a new address or via. One that took its time doesn't.
        if is_new or (visit.done and visit.failure is not DialFailure.SILENT and visit.has_untried_route):
            visit.done = False
            self._tasks.start_soon(self._visit, visit)


def _checked(reply: TimedAnswer, peer_id: PeerID | None) -> TimedAnswer:
    if reply.answer.status is None or reply.answer.status.contact.peer_id != peer_id:
        raise ProtocolError("its answer isn't its status")
    return reply

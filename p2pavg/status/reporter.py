"""Answers diagnoses: this peer's status, a probe of one of its links, or either from a peer that it is connected to.

An observer's connection carries one question and makes no link, so nothing here or in the DHT remembers it. A status
is built only when it is asked for. All that runs unasked is a rare sample of descriptors and memory, and the
record of departures.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol, cast

import trio
from msgspec.structs import replace

from p2pavg.errors import DialError, NetworkError, Reason, RemoteError
from p2pavg.net import wire
from p2pavg.net.access.orders import Kind
from p2pavg.net.address import Address
from p2pavg.net.identity import PeerID
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.routes.dialback import DialBack
from p2pavg.net.transport.channel import Channel, Route
from p2pavg.net.transport.handshake import Purpose
from p2pavg.net.wire import MAX_ADDRESSES, Contact, Method
from p2pavg.status import link_probe
from p2pavg.status.departures import Departures
from p2pavg.status.messages import (
    MAX_LISTED,
    MAX_NEIGHBOURS,
    AskHistory,
    AskProbe,
    AskStatus,
    AskVia,
    AveragerStatus,
    Echo,
    Flood,
    Kept,
    Neighbour,
    PeerStatus,
    Probed,
    ProcessStatus,
    Question,
    Refused,
    Reset,
    Seed,
    Stalled,
    StatusAnswer,
    Unkept,
    Usage,
)

logger = logging.getLogger(__name__)

MAX_OBSERVERS = 128  # at once
MAX_FLOODS = 2  # at once
MAX_QUESTION = 1024
ANSWER_SECONDS = 45.0
RESET_MEMORY = 3600.0  # an older reset no longer counts
REFUSAL_MEMORY = 60.0  # a peer that still runs dials its initial peers every few seconds
# Whenever the samples fill up, every other one goes and the pause doubles, so they span from minutes to a day.
MAX_SAMPLES, FIRST_SAMPLE_PAUSE, LONGEST_SAMPLE_PAUSE = 48, 15.0, 1920.0

PassedOn = AskStatus | AskProbe
ASK = Method("diagnose.ask", cast("type[PassedOn]", PassedOn), StatusAnswer)


class LostPeer(Protocol):
    contact: Contact
    reason: str
    since: float


class TriedAddress(Protocol):
    address: Address
    link: Link | None
    error: DialError | None
    is_self: bool


class History(Protocol):
    @property
    def times(self) -> Sequence[float]: ...


class Reporter:
    """It only reads `contacts`, `lost` and `initial_peers`, which their owner keeps up to date."""

    def __init__(
        self,
        node: Node,
        dial_back: DialBack,
        contacts: Iterable[Contact],
        lost: Mapping[PeerID, LostPeer],
        initial_peers: Sequence[TriedAddress],
    ) -> None:
        self._node, self._dial_back = node, dial_back
        self._contacts, self._lost, self._initial_peers = contacts, lost, initial_peers
        self._averagers: list[Callable[[], AveragerStatus]] = []
        self.unkept: Callable[[], Mapping[str, str]] = dict  # a seed's keeper sets these two
        self.kept: Callable[[], Awaitable[tuple[Kept, ...]]] | None = None
        self.histories: Callable[[], Mapping[str, History]] | None = None  # and its recorder this
        self.departures = Departures(node, lambda: [each.link for each in initial_peers if each.link])
        self._observers, self._floods = 0, 0
        self._started = trio.current_time()
        self._samples: list[tuple[float, Usage]] = []
        self._sample_pause = FIRST_SAMPLE_PAUSE
        self._sample_at = node.pulse.now() + FIRST_SAMPLE_PAUSE
        node.pulse.add(self._sample)
        node.rpc.serve(ASK, lambda _, question: self._answer(question))
        node.serve_observer = self._serve

    @contextlib.contextmanager
    def including(self, averager: Callable[[], AveragerStatus]) -> Iterator[None]:
        self._averagers.append(averager)
        try:
            yield
        finally:
            self._averagers.remove(averager)

    async def _serve(self, channel: Channel) -> None:
        if self._observers >= MAX_OBSERVERS:
            return
        self._observers += 1
        try:
            with trio.move_on_after(ANSWER_SECONDS):
                await self._serve_question(channel)
        except NetworkError as error:
            logger.debug("An observer's connection from %s ended: %s", channel.stream.remote_ip, error)
        finally:
            self._observers -= 1

    async def _serve_question(self, channel: Channel) -> None:
        question = wire.decode(await channel.receive(MAX_QUESTION), cast("type[Question]", Question))
        try:
            if isinstance(question, Echo):
                await link_probe.echo(channel)
                return
            if isinstance(question, Flood):
                with self._flooding():
                    await link_probe.serve(channel, question)
                return
            answer = await self._answer(question)
        except NetworkError as error:
            answer = StatusAnswer(refusal=wire.printable(str(error)))
        await channel.send(wire.encode(answer))

    async def _answer(self, question: PassedOn | AskVia | AskHistory) -> StatusAnswer:
        if isinstance(question, AskHistory):
            if not (self.histories and (history := self.histories().get(question.run_id))):
                raise RemoteError("it has no history of that run")
            return StatusAnswer(history=wire.encode(history))
        if isinstance(question, AskStatus):
            orders = self._node.gate.orders if question.with_revocations else ()
            kept = await self.kept() if self.kept else ()
            status = replace(self.status(), kept=kept)
            return StatusAnswer(status, revocations=tuple(each for each in orders if each.kind is Kind.REVOKE))
        if isinstance(question, AskProbe):
            return StatusAnswer(probed=await self._probe(question))
        # It dials nobody: a new connection would change what is being observed.
        if (link := self._node.connected(question.to)) is None:
            raise RemoteError("it has no connection to that peer")
        answer = await self._node.rpc.call(link.connections[-1], ASK, question.question)
        if answer.status and not link.is_own(answer.status.contact):
            raise RemoteError("that peer gave another's status")
        return answer

    async def _probe(self, request: AskProbe) -> Probed:
        """The question names a peer and never an address, so nobody can aim a probe at a stranger."""
        node, (contact, link) = self._node, self._known().get(request.target, (None, None))
        if contact and contact.dialable:  # another route would hide that its port is closed to this peer
            addresses = link.addresses if link else contact.addresses
            dial = functools.partial(node.dialler.race, addresses, request.target, Purpose.OBSERVE)
        elif link and link.contact.behind_nat:
            dial = functools.partial(node.routes.open, link, Purpose.OBSERVE)
        else:
            raise RemoteError("it knows no address of that peer")
        with self._flooding():
            return await link_probe.probe(node, dial, request)

    @contextlib.contextmanager
    def _flooding(self) -> Iterator[None]:
        if self._floods >= MAX_FLOODS:
            raise RemoteError("it is busy with other probes")
        self._floods += 1
        try:
            yield
        finally:
            self._floods -= 1

    def status(self) -> PeerStatus:
        neighbours = [self._describe(*each) for each in self._known().values()]
        neighbours.sort(key=lambda each: not (each.connected or each.resets))
        return PeerStatus(
            contact=self._node.contact,
            wall_time=self._node.env.wall_time(),
            peer_timeout=self._node.peer_timeout,
            process=self._process(),
            neighbours=tuple(neighbours[:MAX_NEIGHBOURS]),
            departures=self.departures.recent(),
            histories={key: each.times[-1] for key, each in self.histories().items()} if self.histories else None,
        )

    def _process(self) -> ProcessStatus:
        node, now, verdict = self._node, trio.current_time(), self._dial_back.verdict
        failure = None if verdict is None or verdict.dialable else f"{verdict.helper} tried {verdict.detail}"
        seeds = (each for each in self._initial_peers[:MAX_LISTED] if not each.is_self)
        refused = {ip: Refused(ip, now - when, detail) for when, ip, detail in node.server.other_releases}
        return ProcessStatus(
            listens=bool(node.own_addresses),
            dial_back_failure=failure and wire.printable(failure),
            has_key=node.config.key.psk is not None,
            uptime=now - self._started,
            max_descriptors=min(node.env.max_descriptors, 1 << 31),
            usage=(*(replace(usage, ago=now - when) for when, usage in self._samples), self._usage()),
            stalls=tuple(Stalled(ago=now - each.ended, seconds=each.seconds) for each in node.pulse.stalls),
            initial_peers=tuple(
                Seed.of(it.address, it.link.contact.peer_id if it.link else None, it.error) for it in seeds
            ),
            other_releases=tuple(each for each in refused.values() if each.ago < REFUSAL_MEMORY)[:MAX_LISTED],
            averagers=tuple(averager() for averager in self._averagers[:MAX_LISTED]),
            unkept=tuple(Unkept(*map(wire.printable, each)) for each in self.unkept().items())[:MAX_LISTED],
        )

    def _known(self) -> dict[PeerID, tuple[Contact, Link | None]]:
        """Each peer's likeliest incarnation. Links neither in use nor in the table count only if they broke."""
        links, listed = self._node.links, [lost.contact for lost in self._lost.values()]
        known: dict[PeerID, tuple[Contact, Link | None]] = {}
        for contact in [*listed, *self._contacts]:
            known[contact.peer_id] = contact, links.get((contact.peer_id, contact.incarnation))
        for (peer_id, _), link in links.items():
            notable = link.watched or link.broken_at or link.route is Route.RELAYED
            if link.connections or (notable and not link.ended and peer_id not in known):
                known[peer_id] = link.contact, link
        return known

    def _describe(self, contact: Contact, link: Link | None) -> Neighbour:
        now, lost = self._node.pulse.now(), self._lost.get(contact.peer_id)
        problem, age = (lost.reason, now - lost.since) if lost else (None, 0.0)
        if link is None:
            return Neighbour(contact, contact.dialable, problem, age)
        if link.watched and link.fault:
            problem, age = link.fault.detail, max(age, link.silence)
        elif link.watched and link.silence >= self._node.peer_timeout:
            problem, age = f"nothing has come from it for {link.silence:.0f} s", link.silence
        remote = self._dial_back.is_remote(link)  # its loopback addresses mean nothing here
        addresses = tuple(each for each in link.addresses if not (remote and each.is_loopback))
        ways = contact.ways and replace(contact.ways, vias=())  # which would be most of a large status
        resets = [Reset(self._ago(when), relay.peer_id if relay else None) for when, relay in link.broken_at]
        return Neighbour(
            contact=replace(contact, addresses=addresses[:MAX_ADDRESSES] if contact.dialable else (), ways=ways),
            dialable=contact.dialable,
            connected=bool(link.connections),
            silence=max(link.silence, 0.0),
            rtt=link.rtt,
            clock_offset=min(max(link.clock_offset, -1e12), 1e12),
            resets=tuple(each for each in resets if each.ago < RESET_MEMORY)[-MAX_LISTED:],
            problem=problem and wire.printable(problem),
            problem_age=max(age, 0.0),
            left=link.fault is not None and link.fault.reason is Reason.LEFT,
            route=link.route or Route.DIRECT,
            cards=self.departures.cards_of(link),
        )

    def _ago(self, when: float) -> float:
        """From the pulse's clock, which stood still during this peer's stalls."""
        ago = max(self._node.pulse.now() - when, 0.0)
        for stall in reversed(self._node.pulse.stalls):
            if ago > trio.current_time() - stall.ended:
                ago += stall.seconds
        return ago

    def _usage(self) -> Usage:
        descriptors, memory = self._node.env.usage()
        connections = sum(len(link.connections) for link in self._node.links.values())
        return Usage(ago=0.0, descriptors=descriptors, connections=connections, memory=memory)

    def _sample(self, now: float) -> None:
        if now < self._sample_at:
            return
        if len(self._samples) >= MAX_SAMPLES and self._sample_pause < LONGEST_SAMPLE_PAUSE:
            self._samples, self._sample_pause = self._samples[1::2], 2 * self._sample_pause
        self._sample_at = now + self._sample_pause
        self._samples = [*self._samples[1 - MAX_SAMPLES :], (trio.current_time(), self._usage())]

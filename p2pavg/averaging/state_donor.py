"""Serves this peer's state to joiners, from snapshots, so that rounds go on meanwhile."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import msgspec
import trio

from p2pavg.allreduce.frames import DATA, wait_aloud
from p2pavg.averaging.resources import Resources
from p2pavg.averaging.state_format import Snapshot
from p2pavg.averaging.state_messages import Answer, Ask, Fetch, Offer, Push, offer_method, push_method
from p2pavg.errors import NetworkError, RemoteError
from p2pavg.net import wire
from p2pavg.net.channel import Channel
from p2pavg.net.lanes import send_request
from p2pavg.net.link import Link
from p2pavg.net.tasks import Signal

logger = logging.getLogger(__name__)

MAX_SNAPSHOTS = 2  # each is a copy of the state; a download that needs another one waits
MAX_DOWNLOADS = 256
FRESH_SECONDS = 30.0  # a subclass's state may change without our knowing
STALL_TIMEOUTS = 4  # how many `peer_timeout`s a joiner may take no bytes for


@dataclass
class Sharing:
    """What the user's threads set, and the network thread reads."""

    take_snapshot: Callable[[], Snapshot] | None = None
    allowed: bool | None = None  # by default, unless the peer is a client or auxiliary
    priority: float = 0.0
    writes: int = 0  # rises whenever the user may have changed the state


@dataclass(eq=False)
class _Held:
    version: object
    taken: float
    snapshot: Snapshot | None = None
    failure: str | None = None
    readers: int = 0
    kept_until: float = -math.inf  # for a joiner whose lane broke, and that may resume


class Donor:
    def __init__(self, resources: Resources, sharing: Sharing, tasks: trio.Nursery) -> None:
        self.sharing = sharing
        self._resources, self._tasks = resources, tasks
        self._node, self._prefix = resources.matchmaker.node, resources.settings.prefix
        self._mailbox = self._node.env.rng.getrandbits(62)
        self._held: list[_Held] = []
        self._load = 0
        self._changed = Signal()
        self._watched: dict[Link, None] = {}

    @property
    def is_sharing(self) -> bool:
        usual = self._resources.matchmaker.member.serves and not self._resources.settings.auxiliary
        allowed = usual if self.sharing.allowed is None else self.sharing.allowed
        return allowed and self.sharing.take_snapshot is not None

    @contextmanager
    def serving(self) -> Iterator[None]:
        node, offer, push = self._node, offer_method(self._prefix), push_method(self._prefix)
        node.rpc.serve(offer, self._on_ask)
        node.rpc.serve(push, self._on_push)
        node.lanes.handlers[self._mailbox] = self._on_lane
        node.pulse.add(self._tick)
        try:
            yield
        finally:
            node.rpc.withdraw(offer)
            node.rpc.withdraw(push)
            del node.lanes.handlers[self._mailbox]
            node.pulse.remove(self._tick)
            self._watch({})

    def _tick(self, now: float) -> None:
        """Nobody can dial a client, so one that shares keeps a connection to each member that may ask."""
        self._forget(now)
        if self.is_sharing and not self._node.contact.dialable:
            contacts = [entry.member.contact for entry in self._resources.matchmaker.roster.entries.values()]
            self._watch({self._node.link(contact): None for contact in contacts if contact.dialable})
        elif self._watched:
            self._watch({})

    def _watch(self, links: dict[Link, None]) -> None:
        for link in self._watched:
            if link not in links:
                link.unwatch(self._changed.notify)
        for link in links:
            if link not in self._watched:
                link.watch(self._changed.notify)
        self._watched = links

    async def _on_ask(self, link: Link, request: Ask) -> Offer:
        return Offer(self._mailbox if self.is_sharing else None, self.sharing.priority, self._load)

    async def _on_push(self, link: Link, push: Push) -> Ask:
        if self._load >= MAX_DOWNLOADS:
            raise RemoteError(f"it is serving {MAX_DOWNLOADS} downloads")
        lane = await self._node.lanes.dial(link)
        self._tasks.start_soon(self._serve, link, lane, push.fetch, push.mailbox, trio.Event())
        return Ask()

    async def _on_lane(self, link: Link, lane: Channel, request: msgspec.Raw) -> bool:
        done = trio.Event()  # it is served by a task of the averager, so that it ends with the averager
        self._tasks.start_soon(self._serve, link, lane, wire.decode(request, Fetch), None, done)
        await done.wait()
        return False

    async def _serve(self, link: Link, lane: Channel, fetch: Fetch, push_to: int | None, done: trio.Event) -> None:
        others, self._load = self._load, self._load + 1
        try:
            with closing(lane):
                if push_to is not None:
                    await send_request(lane, push_to, Ask())
                if not self.is_sharing or others >= MAX_DOWNLOADS:
                    await lane.send(wire.encode(Answer(refusal="it shares no state now")))
                elif fetch.max_load is not None and others > fetch.max_load:
                    await lane.send(wire.encode(Answer()))
                else:
                    await self._serve_snapshot(link, lane, fetch)
        except NetworkError as error:
            logger.info("The state download of %s broke off: %s", link.contact, error)
        finally:
            self._load -= 1
            done.set()

    async def _serve_snapshot(self, link: Link, lane: Channel, fetch: Fetch) -> None:
        while (held := self._find(fetch) or self._begin_snapshot()) is None:
            await wait_aloud(lane, self._changed, self._node.pulse.interval)
        held.readers += 1
        finished = False
        try:
            while held.snapshot is None and held.failure is None:
                await wait_aloud(lane, self._changed, self._node.pulse.interval)
            if held.snapshot is None:
                await lane.send(wire.encode(Answer(refusal=held.failure)))
            elif not (finished := await self._send(lane, held.snapshot, fetch)):
                logger.warning("Giving up the state download of %s, which takes no more bytes", link.contact)
        finally:
            held.readers -= 1
            if held.snapshot and not finished:
                held.kept_until = self._node.pulse.now() + self._node.peer_timeout
            self._forget(self._node.pulse.now())

    async def _send(self, lane: Channel, snapshot: Snapshot, fetch: Fetch) -> bool:
        pulse = self._node.pulse
        with pulse.patience(STALL_TIMEOUTS * self._node.peer_timeout, lambda: lane.moved):
            await lane.send(wire.encode(Answer(snapshot.manifest)))
            for buffer in snapshot.after(fetch.position if fetch.checksum == snapshot.manifest.checksum else 0):
                for start in range(0, len(buffer), fetch.frame_bytes):
                    await lane.send_bulk(buffer[start : start + fetch.frame_bytes], DATA)
                    lane.moved = pulse.now()
            await lane.receive(0)  # the joiner's receipt
            return True
        return False

    def _version(self) -> object:
        report = self._resources.last_round
        return self.sharing.priority, self.sharing.writes, report and report.round_id

    def _find(self, fetch: Fetch) -> _Held | None:
        """The snapshot that the joiner has part of, or else one that another download is reading and is current."""
        for held in self._held:
            if held.snapshot and held.snapshot.manifest.checksum == fetch.checksum:
                return held
        since = self._node.pulse.now() - FRESH_SECONDS if len(self._held) < MAX_SNAPSHOTS else -math.inf
        current = (held for held in reversed(self._held) if held.version == self._version() and held.taken >= since)
        return next((held for held in current if held.readers and held.failure is None), None)

    def _begin_snapshot(self) -> _Held | None:
        if len(self._held) >= MAX_SNAPSHOTS or self.sharing.take_snapshot is None:
            return None
        self._held.append(held := _Held(self._version(), self._node.pulse.now()))
        self._tasks.start_soon(self._take, held, self.sharing.take_snapshot)
        return held

    async def _take(self, held: _Held, take_snapshot: Callable[[], Snapshot]) -> None:
        held.readers += 1
        try:
            held.snapshot = await self._node.env.compute(math.inf, take_snapshot)
        except Exception as error:  # the user's own code, which must not end the averager
            logger.exception("get_current_state of %r failed", self._prefix)
            held.failure = wire.printable(f"its get_current_state failed: {error!r}")
        held.readers -= 1
        self._changed.notify()

    def _forget(self, now: float) -> None:
        if len(kept := [held for held in self._held if held.readers or held.kept_until > now]) < len(self._held):
            self._held = kept
            self._changed.notify()

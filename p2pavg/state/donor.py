"""Serves this peer's state to joiners, from snapshots, so that rounds go on meanwhile."""

from __future__ import annotations

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass

import msgspec
import trio

from p2pavg.errors import NetworkError, ProtocolError, RemoteError
from p2pavg.net import wire
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.tasks import Signal, open_tasks
from p2pavg.net.transport.channel import Channel
from p2pavg.net.transport.frames import DATA, MIN_FRAME_BYTES, WAIT, read_answer, wait_aloud
from p2pavg.state.messages import Fetch, FetchAnswer, Offer, PieceRequest, mailbox, offer_method
from p2pavg.state.pace import STINT_SECONDS, exchanges_of, may_pause
from p2pavg.state.snapshot import Content

logger = logging.getLogger(__name__)

MAX_SNAPSHOTS = 2  # each is a copy of the state; a download that needs another one waits
MAX_DOWNLOADS = 256
FRESH_SECONDS = 30.0  # a subclass's state may change without our knowing
STALL_TIMEOUTS = 4  # how many `peer_timeout`s a joiner may take no bytes for
MAX_SENT_FRAME = 1 << 20


@dataclass(eq=False)
class _KeptSnapshot:
    which: bytes
    version: object
    taken: float
    snapshot: Content | None = None
    failure: str | None = None
    downloads: int = 0
    kept_until: float = -math.inf  # for a joiner whose lane broke, and that may resume


async def copy_on_worker(node: Node, prefix: str, copy: Callable[[], Content]) -> Content:
    """For a `take_snapshot` whose copying may run the user's code. Raises RemoteError."""

    def guarded() -> Content:
        try:
            return copy()
        except RemoteError:
            raise
        except BaseException as error:  # not even its sys.exit() may end the averager
            logger.exception("Taking a snapshot of %r failed", prefix)
            raise RemoteError(f"it failed to take a snapshot: {error!r}") from None

    return await node.env.compute(math.inf, guarded)


class Donor:
    """`take_snapshot` is given a fetch's `which`, and refuses by raising RemoteError with its reason.

    Downloads share a snapshot while `version` gives an equal value.
    """

    _tasks: trio.Nursery

    def __init__(
        self,
        node: Node,
        prefix: str,
        *,
        take_snapshot: Callable[[bytes], Awaitable[Content]],
        offer: Callable[[], Offer],
        version: Callable[[], object],
    ) -> None:
        self._node, self._prefix, self._exchanges = node, prefix, exchanges_of(node)
        self._take_snapshot, self._offer, self._version = take_snapshot, offer, version
        self._held: list[_KeptSnapshot] = []
        self._lanes = 0
        self._drawn_on: set[Channel] = set()  # all lanes but those of a helper that hasn't been asked for a piece
        self._changed = Signal()

    @staticmethod
    def on(node: Node, prefix: str) -> Donor | None:
        """The node's own donor, for a reader that shares the node, which can't dial itself."""
        handler = node.lanes.handlers.get(mailbox(prefix))
        return handler if isinstance(handler, Donor) else None

    @property
    def load(self) -> int:
        """The downloads that it is serving."""
        return len(self._drawn_on)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        node, method = self._node, offer_method(self._prefix)
        try:
            async with open_tasks() as self._tasks:
                node.rpc.serve(method, self.answer)
                node.lanes.handlers[mailbox(self._prefix)] = self
                node.pulse.add(self._forget)
                try:
                    yield
                finally:
                    node.rpc.withdraw(method)
                    node.lanes.handlers.pop(mailbox(self._prefix), None)
                    node.pulse.remove(self._forget)
        finally:
            self._keep_only([])

    async def answer(self, *_: object) -> Offer:
        return msgspec.structs.replace(self._offer(), load=self.load)

    async def __call__(self, link: Link, lane: Channel, request: msgspec.Raw) -> bool:
        done = trio.Event()  # it is served by a task of the averager, so that it ends with the averager
        self._tasks.start_soon(self._serve, link, lane, wire.decode(request, Fetch), done)
        await done.wait()
        return False

    async def _serve(self, link: Link, lane: Channel, fetch: Fetch, done: trio.Event) -> None:
        others, self._lanes, load = self._lanes, self._lanes + 1, self.load
        if not fetch.helper:
            self._drawn_on.add(lane)
        try:
            with closing(lane):
                if self._offer().priority is None or others >= MAX_DOWNLOADS:
                    await lane.send(wire.encode(FetchAnswer(refusal="it shares no state now")))
                elif fetch.max_load is not None and load > fetch.max_load:
                    await lane.send(wire.encode(FetchAnswer()))
                else:
                    await self._serve_snapshot(link, lane, fetch)
        except NetworkError as error:
            level = logging.INFO if lane in self._drawn_on else logging.DEBUG
            logger.log(level, "The state download of %s broke off: %s", link.contact, error)
        finally:
            self._lanes -= 1
            self._drawn_on.discard(lane)
            done.set()

    async def _serve_snapshot(self, link: Link, lane: Channel, fetch: Fetch) -> None:
        while (held := self._find(fetch) or self._begin_snapshot(fetch.which)) is None:
            await wait_aloud(lane, self._changed, self._node.pulse.interval)
        held.downloads += 1
        finished = False
        try:
            while held.snapshot is None and held.failure is None:
                await wait_aloud(lane, self._changed, self._node.pulse.interval)
            if held.snapshot is None:
                await lane.send(wire.encode(FetchAnswer(refusal=held.failure)))
            elif not (finished := await self._send(lane, held.snapshot, fetch)):
                logger.warning("Giving up the state download of %s, which takes no more bytes", link.contact)
        finally:
            held.downloads -= 1
            resumed = held.snapshot and held.snapshot.manifest.checksum == fetch.checksum
            if held.snapshot and not finished and (resumed or lane in self._drawn_on):
                held.kept_until = self._node.pulse.now() + self._node.peer_timeout
            self._forget(self._node.pulse.now())

    async def _send(self, lane: Channel, snapshot: Content, fetch: Fetch) -> bool:
        pulse, size, frame = self._node.pulse, snapshot.manifest.size, min(fetch.frame_bytes, MAX_SENT_FRAME)
        began, paused, stint_ends = pulse.now(), 0.0, -math.inf
        with pulse.patience(STALL_TIMEOUTS * self._node.peer_timeout, lambda: max(lane.moved, lane.heard)):
            await lane.send(wire.encode(FetchAnswer(snapshot.manifest)))
            while request := await read_answer(lane, MIN_FRAME_BYTES):
                if not (piece := wire.decode(request, PieceRequest)).start < piece.stop <= size:
                    raise ProtocolError(f"it asked for the bytes {piece.start} to {piece.stop} of {size}")
                self._drawn_on.add(lane)
                for span in snapshot.spans(range(piece.start, piece.stop)):
                    for offset in range(0, len(span), frame):
                        if pulse.now() >= stint_ends and (pause := await self._give_way(lane, began, paused)):
                            paused += pause
                            stint_ends = pulse.now() + (STINT_SECONDS if self._exchanges.count else 0)
                        await lane.send_bulk(await snapshot.read(span[offset : offset + frame]), DATA)
                        lane.moved = pulse.now()
            return True
        return False

    async def _give_way(self, lane: Channel, began: float, paused: float) -> float:
        """To this node's rounds. Return for how many seconds."""
        pulse, exchanges, since = self._node.pulse, self._exchanges, self._node.pulse.now()
        if not (exchanges.count and may_pause(paused, since - began)):
            return 0.0
        while exchanges.count and may_pause(paused + pulse.now() - since, pulse.now() - began):
            await wait_aloud(lane, exchanges.ended, pulse.interval)
            lane.moved = pulse.now()
        await lane.send(b"", WAIT)  # however short the pause was, the joiner mustn't take it for a queue
        return pulse.now() - since

    def _find(self, fetch: Fetch) -> _KeptSnapshot | None:
        """The snapshot that the joiner has part of, or else one that another download is reading and is current."""
        for held in self._held:
            if held.snapshot and held.snapshot.manifest.checksum == fetch.checksum:
                return held
        since = self._node.pulse.now() - FRESH_SECONDS if len(self._held) < MAX_SNAPSHOTS else -math.inf
        current = (held for held in reversed(self._held) if held.version == self._version() and held.taken >= since)
        return next(
            (held for held in current if held.which == fetch.which and held.downloads and not held.failure), None
        )

    def _begin_snapshot(self, which: bytes) -> _KeptSnapshot | None:
        if len(self._held) >= MAX_SNAPSHOTS:
            return None
        self._held.append(held := _KeptSnapshot(which, self._version(), self._node.pulse.now()))
        self._tasks.start_soon(self._take, held)
        return held

    async def _take(self, held: _KeptSnapshot) -> None:
        held.downloads += 1
        held.snapshot, held.failure = await self.try_snapshot(held.which)
        held.downloads -= 1
        self._changed.notify()

    async def try_snapshot(self, which: bytes) -> tuple[Content | None, str | None]:
        """A snapshot, or why there is none."""
        try:
            return await self._take_snapshot(which), None
        except (RemoteError, ProtocolError) as refusal:
            return None, wire.printable(str(refusal))

    def _forget(self, now: float) -> None:
        if len(kept := [held for held in self._held if held.downloads or held.kept_until > now]) < len(self._held):
            self._keep_only(kept)

    def _keep_only(self, kept: list[_KeptSnapshot]) -> None:
        for held in self._held:
            if held.snapshot and held not in kept:
                held.snapshot.close()
        self._held = kept
        self._changed.notify()

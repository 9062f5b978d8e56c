"""Downloads another peer's state, from several donors at once.

1. The donors that `choice` names take a snapshot at the same moment. These may differ, since streaming trainers don't
   land a round together. The one that most have is downloaded, or else the first donor's, and those with another are
   dismissed. While the others could outvote the first, they are awaited for as long again as it has taken.
2. Each is asked for the next missing piece, and keeps the snapshot until the end. So one that is lost costs only the
   frame that it was sending, however many rounds have passed.
3. When no donor of the snapshot is left, all are asked anew. What has arrived is kept if the checksum is the same.
4. A donor whose state is refused is named, and is not asked again. Where bytes from several don't match their checksum,
   they are tried one at a time to tell whose fault that is.

Bytes go into new buffers, so nothing that is cut short can change the caller's state.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import logging
import math
import operator
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

import trio

from p2pavg.errors import ConnectionLostError, NetworkError, P2PAvgError, ProtocolError, RemoteError
from p2pavg.net import wire
from p2pavg.net.identity import PeerID
from p2pavg.net.lanes import send_request
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.tasks import Signal, open_tasks
from p2pavg.net.transport.channel import MAX_FRAME, Channel, Route
from p2pavg.net.transport.frames import DATA, MIN_FRAME_BYTES, WAIT, read_answer, wait_aloud
from p2pavg.net.wire import Contact
from p2pavg.progress import size_of
from p2pavg.reminders import REMINDER_SECONDS, listed, remind
from p2pavg.state import choice
from p2pavg.state.choice import Candidate, Choice, Distance
from p2pavg.state.donor import Donor
from p2pavg.state.messages import Ask, Fetch, FetchAnswer, Offer, PieceRequest, mailbox, offer_method
from p2pavg.state.pace import PIECES_ASKED, Pieces, longest_pause
from p2pavg.state.snapshot import Content, Manifest

C = TypeVar("C", bound=Content)
T = TypeVar("T")
OnProgress = Callable[[int, int], None]  # the bytes that have arrived, and their total. Both may begin anew
logger = logging.getLogger(__name__)

FRAME_BYTES = 1 << 20
MAX_ATTEMPTS = 10_000
SNAPSHOT_SECONDS = 600.0
RETRY_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class StateRequest(Generic[C, T]):
    """`allocate` and `decode` refuse a state by raising ProtocolError. Only `decode` runs on a worker thread."""

    prefix: str
    holders: Callable[[], Awaitable[Iterable[Contact]]]  # who may have the state, asked anew for each try
    allocate: Callable[[Manifest], Awaitable[C]]  # the place for the bytes
    decode: Callable[[C], T]  # the result, from bytes that match their checksum
    which: bytes = b""  # for donors that have several states
    by_priority: bool = False  # whether some holders may have a better state than others
    # Bounds a stall of one donor, and not the download: its wait for a snapshot, and its silence if under peer_timeout.
    timeout: float | None = None
    on_progress: OnProgress | None = None
    is_awaited: bool = True  # by a caller who is blocked, and is told of its progress


class NoStateError(P2PAvgError):
    """No donor is left. `failed` says why for each that was tried, and `unasked` for each that didn't answer."""

    def __init__(self, prefix: str, failed: Mapping[Contact, str], unasked: Mapping[Contact, str]) -> None:
        super().__init__(prefix, failed, unasked)
        self.prefix, self.failed, self.unasked = prefix, failed, unasked

    def __str__(self) -> str:
        causes = listed((f"{donor}: {why}" for donor, why in (self.failed or self.unasked).items()), "; ")
        if self.failed:
            return f"The state of {self.prefix!r} was not downloaded: no donor is left. {causes}"
        return f"Nobody offers the state of {self.prefix!r}" + (causes and f"; these couldn't be asked: {causes}")


async def download(node: Node, request: StateRequest[C, T]) -> T:
    """Raises NoStateError, or what one of the request's callbacks raised."""
    return await _Download(node, request).run()


async def _gather_offers(
    node: Node, prefix: str, contacts: Iterable[Contact], timeout: float, wait_after: Callable[[Offer], float]
) -> tuple[dict[Contact, Offer], dict[Contact, str]]:
    """The answers, and why others couldn't be asked. `wait_after` says how long the rest have, once one has come."""
    offers: dict[Contact, Offer] = {}
    errors: dict[Contact, str] = {}

    async def ask(contact: Contact) -> None:
        try:
            if contact.peer_id != node.peer_id:
                offers[contact] = await node.call(contact, offer_method(prefix), Ask(), timeout)
            else:
                offers[contact] = await own.answer() if (own := Donor.on(node, prefix)) else Offer()
        except NetworkError as error:
            errors[contact] = str(error)
            return
        scope = asking.cancel_scope
        scope.deadline = min(scope.deadline, trio.current_time() + wait_after(offers[contact]))

    async with open_tasks(wait=True) as asking:
        for contact in contacts:
            asking.start_soon(ask, contact)
    return offers, errors


class _Lane:
    """The way to one donor. Its methods raise NetworkError."""

    def __init__(self, node: Node, link: Link, lane: Channel, silence: float) -> None:
        self._pulse, self._link, self._lane, self._silence = node.pulse, link, lane, silence
        self._opened = self._pulse.now()
        self.paused = -math.inf  # when the donor last said that it does

    async def read_manifest(self, timeout: float) -> Manifest | None:
        """None means that the donor is busier than an equal one."""
        give_up = self._pulse.now() + timeout

        def check_patience() -> None:
            if self._pulse.now() > give_up:
                raise NetworkError(f"it had no snapshot after {timeout:g} s")

        with self._patience():
            answer = wire.decode(await read_answer(self._lane, MAX_FRAME, check_patience), FetchAnswer)
        if answer.refusal is not None:
            raise RemoteError(wire.printable(answer.refusal))
        return answer.manifest

    async def ask_for(self, piece: range) -> None:
        with self._patience():
            await self._lane.send(wire.encode(PieceRequest(piece.start, piece.stop)))

    async def fill(self, content: Content, piece: range, on_frame: Callable[[int], None]) -> float:
        """Return when its first byte came."""
        lane, began, fed = self._lane, math.inf, self._pulse.now()
        with self._patience():
            for span in content.spans(piece):
                rest = span
                while rest:
                    kind, size = await lane.next_frame(min(len(rest), FRAME_BYTES))
                    if (kind, size) == (WAIT, 0):
                        await lane.read_body(0)
                        self.paused = self._pulse.now()
                        if (pause := self.paused - fed) > longest_pause(fed - self._opened) + self._silence:
                            raise NetworkError(f"it paused for {pause:.0f} s, which is longer than a donor may")
                        continue
                    began = min(began, self._pulse.now())
                    if kind != DATA or not size:
                        raise ProtocolError(f"it sent a frame of kind {kind} and {size} bytes where state was due")
                    await content.write(rest[:size], lane.read_body_into)
                    rest = rest[size:]
                    on_frame(size)
                    fed = self._pulse.now()
                    self._link.hear(lane.heard)  # on a slow link heartbeats queue behind these bytes
                    await trio.lowlevel.checkpoint()
        return began

    async def stand_by(self, signal: Signal) -> None:
        """Wait for `signal` or for a moment, while the donor keeps its snapshot. Callers loop."""
        with self._patience(extra=2 * self._pulse.interval):
            await wait_aloud(self._lane, signal, self._pulse.interval)

    async def dismiss(self) -> None:
        """Tell the donor that it may drop its snapshot."""
        with contextlib.suppress(ConnectionLostError), self._pulse.patience(self._silence):
            await self._lane.send(b"")

    @contextlib.contextmanager
    def _patience(self, extra: float = 0.0) -> Iterator[None]:
        with self._pulse.patience(self._silence + extra, lambda: self._lane.heard):
            yield
            return
        raise NetworkError(f"it was silent for {self._silence:g} s: it is frozen, or its network is cut")


class _Copy(Generic[C]):
    """A snapshot as it arrives. Each missing byte is asked of one donor at a time, and comes back if that fails."""

    def __init__(self, snapshot: C) -> None:
        self.snapshot, self.size, self.arrived = snapshot, snapshot.manifest.size, 0
        self.holders: dict[Contact, None] = {}  # who said that they have it
        self.senders: Counter[Contact] = Counter()  # bytes, by whom they came from
        self._unclaimed = [(0, self.size)] if self.size else []

    @property
    def complete(self) -> bool:
        return self.arrived == self.size

    def claim(self, limit: int) -> range | None:
        """The first unclaimed bytes, up to `limit` of them. The caller must `receive` or `release` each."""
        if not self._unclaimed:
            return None
        start, stop = self._unclaimed.pop(0)
        if start + limit < stop:
            self._unclaimed.insert(0, (start + limit, stop))
        return range(start, min(start + limit, stop))

    def receive(self, sender: Contact, count: int) -> None:
        self.arrived += count
        self.senders[sender] += count

    def release(self, piece: range) -> None:
        if piece:
            bisect.insort(self._unclaimed, (piece.start, piece.stop))


class _Download(Generic[C, T]):
    def __init__(self, node: Node, request: StateRequest[C, T]) -> None:
        self._node, self._prefix, self._request = node, request.prefix, request
        self._timeout = SNAPSHOT_SECONDS if request.timeout is None else request.timeout
        self._silence = min(self._timeout, node.peer_timeout)  # for which a donor may say nothing
        self._on_progress: OnProgress = request.on_progress or (lambda arrived, total: None)
        self._one_at_a_time = False
        self._copy: _Copy[C] | None = None
        self._manifests: dict[Contact, Manifest | None] = {}  # of this try's donors, once they have answered
        self._first: Contact | None = None  # whose snapshot this try is about, and who is blamed if it is refused
        self._chosen = False  # whether `_copy` is of that snapshot by now
        self._drawing: dict[Contact, None] = {}
        self._changed = Signal()
        self._failures: Counter[PeerID] = Counter()
        self._failed: dict[Contact, str] = {}
        self._unasked: dict[Contact, str] = {}  # at the last asking
        self._refused: dict[bytes, str] = {}  # why, by checksum
        self._doing = "looking for a donor"
        self._told = 0  # bytes that had arrived at the last reminder

    async def run(self) -> T:
        async with open_tasks() as tasks:
            if self._request.is_awaited:
                tasks.start_soon(remind, self._tell_progress)
            for _ in range(MAX_ATTEMPTS):
                if not (donors := await self._find_donors()):
                    break
                own = donors.first.distance is Distance.OWN
                if copy := await (self._copy_own(donors.first.contact) if own else self._draw_on(donors)):
                    try:
                        return await self._node.env.compute(math.inf, self._request.decode, copy.snapshot)
                    except ProtocolError as error:
                        self._refuse(copy, f"its state was refused: {error}")
                    del copy  # so that its memory is free for the next
                await trio.sleep(RETRY_SECONDS)
        raise NoStateError(self._prefix, self._failed, self._unasked)

    async def _find_donors(self) -> Choice | None:
        node, request, self._doing = self._node, self._request, "asking the others what state they have"
        holders = [each for each in await request.holders() if not choice.is_given_up(each, self._failures)]
        wait_after = functools.partial(choice.wait_after, moment=node.pulse.interval, by_priority=request.by_priority)
        offers, self._unasked = await _gather_offers(node, self._prefix, holders, self._silence, wait_after)
        candidates = [Candidate(contact, offer, self._distance(contact)) for contact, offer in offers.items()]
        return choice.choose(candidates, self._failures, node.env.rng)

    def _distance(self, contact: Contact) -> Distance:
        if contact.peer_id == self._node.peer_id:
            return Distance.OWN
        return Distance.RELAYED if self._node.link(contact).route is Route.RELAYED else Distance.DIRECT

    async def _copy_own(self, contact: Contact) -> _Copy[C] | None:
        donor = Donor.on(self._node, self._prefix)
        snapshot, why = await donor.try_snapshot(self._request.which) if donor else (None, None)
        if snapshot is None:
            self._blame(contact, why or "it has shut down")
            return None
        copy = _Copy(cast("C", snapshot))
        copy.holders[contact] = None
        return copy

    async def _draw_on(self, donors: Choice) -> _Copy[C] | None:
        """The copy, if it is whole and matches its checksum. One that is cut short is kept for the next try."""
        first, helpers = donors.first.contact, [] if self._one_at_a_time else donors.helpers
        self._doing, self._first, self._chosen = f"waiting for {first} to take a snapshot", first, False
        self._manifests = dict.fromkeys([first, *(each.contact for each in helpers)])

        async def draw(donor: Contact) -> None:
            await self._persist(donor, donors.max_load if donor is first else None)
            del self._manifests[donor]
            self._changed.notify()
            done = self._copy and self._copy.complete and not self._drawing
            if done or (donor is self._first and not self._chosen):
                tasks.cancel_scope.cancel()  # nobody waits for a helper that is still taking its snapshot

        async with open_tasks(wait=True) as tasks:
            for donor in self._manifests:
                tasks.start_soon(draw, donor)
        if not (copy := self._copy) or not copy.complete:
            return None
        self._doing, self._copy = "checking it", None
        return copy if await self._is_intact(copy) else None

    async def _persist(self, contact: Contact, max_load: int | None) -> None:
        """After a reset it turns to the same donor again, as the others may not have that snapshot."""
        while True:
            before = self._sent_by(contact)
            try:
                return await self._use(contact, None if self._chosen else max_load)
            except ConnectionLostError as error:
                self._blame(contact, str(error), int(self._sent_by(contact) == before))
            except NetworkError as error:
                return self._blame(contact, str(error))
            done = self._copy and self._copy.complete
            if done or not self._chosen or choice.is_given_up(contact, self._failures):
                return None
            await trio.sleep(RETRY_SECONDS)

    def _sent_by(self, contact: Contact) -> int:
        return self._copy.senders[contact] if self._copy else 0

    def _blame(self, contact: Contact, why: str, failures: int = choice.MAX_FAILURES) -> None:
        logger.warning("Downloading the state of %r from %s failed: %s", self._prefix, contact, why)
        self._failures[contact.peer_id] += failures
        self._failed[contact] = why

    async def _use(self, contact: Contact, max_load: int | None) -> None:
        is_helper, began = self._chosen or contact is not self._first, self._node.pulse.now()
        checksum = self._copy.snapshot.manifest.checksum if self._copy else b""
        # A frame counts only when whole, so it must fit between two resets.
        frame_bytes = max(FRAME_BYTES >> 2 * self._failures[contact.peer_id], MIN_FRAME_BYTES)
        with contextlib.closing(await self._node.lanes.dial(link := self._node.link(contact))) as channel:
            fetch = Fetch(checksum, frame_bytes, max_load, is_helper, self._request.which)
            await send_request(channel, mailbox(self._prefix), fetch)
            lane = _Lane(self._node, link, channel, self._silence)
            if (manifest := await lane.read_manifest(self._timeout)) is None:
                return None
            if why := self._refused.get(manifest.checksum):
                self._blame(contact, why)
                return await lane.dismiss()
            self._manifests[contact] = manifest
            if not is_helper:
                self._first = await self._vote(lane, manifest, min(self._node.pulse.now() - began, self._silence))
            self._changed.notify()
            while not self._chosen:
                await (self._choose(manifest) if contact is self._first else lane.stand_by(self._changed))
            if not (copy := self._copy) or copy.snapshot.manifest != manifest:
                return await lane.dismiss()
            copy.holders[contact] = self._drawing[contact] = None
            try:
                await self._read(contact, lane, copy)
                await lane.dismiss()
            finally:
                del self._drawing[contact]

    async def _vote(self, lane: _Lane, own: Manifest, seconds: float) -> Contact:
        """The first donor of the snapshot that has partly arrived, or else of the one that most have."""
        now, manifests = self._node.pulse.now, self._manifests.values()
        votes, deadline = functools.partial(operator.countOf, manifests), now() + seconds
        while votes(None) and votes(own) < len(manifests) / 2 and now() < deadline:
            await lane.stand_by(self._changed)
        begun = self._copy and self._copy.snapshot.manifest
        ranks = {donor: (each == begun, votes(each)) for donor, each in self._manifests.items() if each}
        return max(ranks, key=ranks.__getitem__)

    async def _choose(self, manifest: Manifest) -> None:
        if self._copy is None or self._copy.snapshot.manifest != manifest:
            self._copy = None  # so that its memory is free for the next
            self._copy = _Copy(await self._request.allocate(manifest))
        self._chosen = True
        self._changed.notify()
        self._on_progress(self._copy.arrived, manifest.size)

    async def _read(self, contact: Contact, lane: _Lane, copy: _Copy[C]) -> None:
        now, pieces = self._node.pulse.now, Pieces()
        asked: deque[tuple[range, float]] = deque()

        def on_frame(size: int) -> None:
            asked[0] = asked[0][0][size:], asked[0][1]
            copy.receive(contact, size)
            self._on_progress(copy.arrived, copy.size)

        try:
            while not copy.complete:
                if len(asked) < PIECES_ASKED and (piece := copy.claim(pieces.size)):
                    asked.append((piece, now()))
                    await lane.ask_for(piece)
                elif asked:
                    began = await lane.fill(copy.snapshot, asked[0][0], on_frame)
                    if (since := asked.popleft()[1]) > lane.paused:
                        pieces.on_piece(began - since, now() - since)
                else:
                    await lane.stand_by(self._changed)
        finally:
            for piece, _ in asked:
                copy.release(piece)
            self._changed.notify()

    async def _is_intact(self, copy: _Copy[C]) -> bool:
        senders = list(copy.senders or copy.holders)
        if await self._node.env.compute(math.inf, copy.snapshot.compute_checksum) == copy.snapshot.manifest.checksum:
            level, what = logging.INFO if self._request.is_awaited else logging.DEBUG, f"the state of {self._prefix!r}"
            logger.log(level, "Downloaded %s from %s: %s", what, listed(senders), size_of(copy.size))
            return True
        if len(senders) == 1:
            self._blame(senders[0], "its state doesn't match its checksum")
        else:
            self._one_at_a_time = True
            logger.warning("Trying %s one at a time: %r doesn't match its checksum", listed(senders), self._prefix)
        return False

    def _refuse(self, copy: _Copy[C], why: str) -> None:
        self._refused[copy.snapshot.manifest.checksum] = why
        for holder in copy.holders:
            self._blame(holder, why)

    def _tell_progress(self) -> None:
        level = logging.INFO if logger.isEnabledFor(logging.INFO) else logging.WARNING  # the caller is blocked
        doing = f"reading from {listed(self._drawing)}" if self._drawing else self._doing
        if copy := self._copy:
            rate, self._told = max(copy.arrived - self._told, 0) / REMINDER_SECONDS / 1e6, copy.arrived
            doing += f"; {copy.arrived / 1e6:.1f} of {copy.size / 1e6:.1f} MB at {rate:.2f} MB/s"
        logger.log(level, "Downloading the state of %r: %s", self._prefix, doing)

"""Downloads another peer's state, from several donors at once.

1. Of the donors with the highest priority, up to `MAX_DONORS` take a snapshot at the same moment. The least busy one's
   is downloaded. The others help if theirs has the same checksum, and are dismissed if not.
2. Each is asked for the next missing piece, and keeps the snapshot until the end. So one that is lost costs only the
   frame that it was sending, however many rounds have passed.
3. When no donor of the snapshot is left, all are asked anew. What has arrived is kept if the checksum is the same.
4. A donor whose state is refused is named, and is not asked again. Where bytes from several don't match their checksum,
   they are tried one at a time to tell whose fault that is.

Bytes go into buffers of the download's own, so nothing that is cut short can change the caller's state.
"""

from __future__ import annotations

import logging
import math
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import trio

from p2pavg.errors import ConnectionLostError, NetworkError, P2PAvgError, ProtocolError
from p2pavg.net.identity import PeerID
from p2pavg.net.node import Node
from p2pavg.net.tasks import Signal, open_tasks
from p2pavg.net.transport.channel import Route
from p2pavg.net.transport.frames import MIN_FRAME_BYTES
from p2pavg.net.wire import Contact
from p2pavg.reminders import MAX_NAMED, REMINDER_SECONDS, listed, remind
from p2pavg.state.lane import FRAME_BYTES, DonorLane, open_lane
from p2pavg.state.messages import Ask, Fetch, Offer, offer_method
from p2pavg.state.pieces import FIRST_PIECE, Missing, next_piece_bytes
from p2pavg.state.snapshot import Manifest, State, allocate, restore

logger = logging.getLogger(__name__)

MAX_DONORS = 3
PIECES_ASKED = 2  # of one donor at a time, so that its lane doesn't idle for a round trip between them
MAX_FAILURES = 8  # of one donor, with no whole frame between them
MAX_ATTEMPTS = 10_000
SNAPSHOT_SECONDS = 600.0
RETRY_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class StateRequest:
    # Bounds a stall of one donor, and not the download: its wait for a snapshot, and its silence if under peer_timeout.
    timeout: float | None = None
    # The donors that the caller knows to be equally good, at the time that it is called. By default, all.
    among: Callable[[], Container[PeerID]] | None = None
    # Why a state is of no use, or None if it is. It runs on a worker thread.
    check: Callable[[State], str | None] = lambda state: None
    # Called on the network thread with the bytes that have arrived, and their total. Both may begin anew.
    on_progress: Callable[[int, int], None] = lambda arrived, total: None


class NoStateError(P2PAvgError):
    """No donor is left. `failed` says why for each that was tried, and `unasked` for each that didn't answer."""

    def __init__(self, prefix: str, failed: Mapping[Contact, str], unasked: Mapping[Contact, str]) -> None:
        super().__init__(prefix, failed, unasked)
        self.prefix, self.failed, self.unasked = prefix, failed, unasked

    def __str__(self) -> str:
        causes = "; ".join(f"{donor}: {why}" for donor, why in list((self.failed or self.unasked).items())[:MAX_NAMED])
        if self.failed:
            return f"The state of {self.prefix!r} was not downloaded: no donor is left. {causes}"
        return f"Nobody offers the state of {self.prefix!r}" + (causes and f"; these couldn't be asked: {causes}")


@dataclass(frozen=True)
class Downloader:
    node: Node
    prefix: str
    members: Callable[[], Awaitable[Iterable[Contact]]]  # who may have a state, asked anew for each try
    request_timeout: float

    async def download(self, request: StateRequest) -> State:
        """Raises NoStateError, or what one of the request's callbacks raised."""
        return await _Download(self, request).run()


class _Candidate(NamedTuple):
    contact: Contact
    offer: Offer


class _Copy:
    """A snapshot as it arrives."""

    def __init__(self, manifest: Manifest) -> None:
        self.snapshot, self.missing = allocate(manifest), Missing(manifest.size)
        self.holders: dict[Contact, None] = {}  # who said that they have it
        self.senders: Counter[Contact] = Counter()  # bytes, by whom they came from


class _Download:
    def __init__(self, source: Downloader, request: StateRequest) -> None:
        self._node, self._prefix, self._members, self._request = source.node, source.prefix, source.members, request
        self._timeout = SNAPSHOT_SECONDS if request.timeout is None else request.timeout
        self._silence = min(self._timeout, source.node.peer_timeout)
        self._max_donors = MAX_DONORS
        self._copy: _Copy | None = None
        self._chosen = False  # whether this try's first donor has said which snapshot it is about
        self._drawing: dict[Contact, None] = {}
        self._changed = Signal()
        self._failures: Counter[PeerID] = Counter()
        self._failed: dict[Contact, str] = {}
        self._unasked: dict[Contact, str] = {}  # at the last asking
        self._refused: dict[bytes, str] = {}  # why, by checksum
        self._doing = "looking for a donor"
        self._told = 0  # bytes that had arrived at the last reminder

    async def run(self) -> State:
        async with open_tasks() as tasks:
            tasks.start_soon(remind, self._tell_progress)
            for _ in range(MAX_ATTEMPTS):
                if not (candidates := await self._find_donors()):
                    break
                await self._draw_on(candidates)
                if state := await self._restore():
                    return state
                await trio.sleep(RETRY_SECONDS)
        raise NoStateError(self._prefix, self._failed, self._unasked)

    async def _find_donors(self) -> list[_Candidate]:
        """Those with the highest priority, the least busy first. They are asked now, since a record could be stale."""
        self._doing, self._unasked = "asking the others what state they have", {}
        contacts = list(await self._members())
        wanted = self._request.among() if self._request.among else None
        found: list[_Candidate] = []
        async with open_tasks(wait=True) as asking:
            for contact in contacts:
                if contact.peer_id != self._node.peer_id and self._failures[contact.peer_id] < MAX_FAILURES:
                    if wanted is None or contact.peer_id in wanted:
                        asking.start_soon(self._ask, contact, found, asking.cancel_scope)
        best = max((each.offer.priority for each in found), default=0)
        equals = sorted((each for each in found if each.offer.priority == best), key=lambda each: each.contact.peer_id)
        self._node.env.rng.shuffle(equals)
        equals.sort(key=lambda each: (self._failures[each.contact.peer_id], self._is_relayed(each), each.offer.load))
        return [each for each in equals if self._is_relayed(equals[0]) or not self._is_relayed(each)]

    def _is_relayed(self, candidate: _Candidate) -> bool:
        return self._node.link(candidate.contact).route is Route.RELAYED

    async def _ask(self, contact: Contact, found: list[_Candidate], asking: trio.CancelScope) -> None:
        try:
            offer = await self._node.call(contact, offer_method(self._prefix), Ask(), self._silence)
        except NetworkError as error:
            logger.debug("%s offers no state: %s", contact, error)
            self._unasked[contact] = str(error)
            return
        if offer.mailbox is not None:
            found.append(_Candidate(contact, offer))
            if self._request.among:  # a silent one has nothing better
                asking.deadline = min(asking.deadline, trio.current_time() + self._node.pulse.interval)

    async def _draw_on(self, candidates: Sequence[_Candidate]) -> None:
        """Returns when the copy is complete, or no donor of it is left."""
        first, *others = candidates
        max_load = others[0].offer.load if others and not self._failures else None
        self._doing, self._chosen = f"waiting for {first.contact} to take a snapshot", False

        async def draw(donor: _Candidate) -> None:
            await self._persist(donor, donor is first, max_load if donor is first else None)
            done = self._copy and self._copy.missing.complete and not self._drawing
            if done or (donor is first and not self._chosen):
                tasks.cancel_scope.cancel()  # nobody waits for a helper that is still taking its snapshot

        async with open_tasks(wait=True) as tasks:
            for donor in (first, *others[: self._max_donors - 1]):
                tasks.start_soon(draw, donor)

    async def _persist(self, donor: _Candidate, is_first: bool, max_load: int | None) -> None:
        """After a reset it turns to the same donor again, as the others may not have that snapshot."""
        contact = donor.contact
        while True:
            before = self._sent_by(contact)
            try:
                return await self._use(donor, is_first and not self._chosen, None if self._chosen else max_load)
            except ConnectionLostError as error:
                self._blame(contact, str(error), int(self._sent_by(contact) == before))
            except NetworkError as error:
                return self._blame(contact, str(error))
            done = self._copy and self._copy.missing.complete
            if done or not self._chosen or self._failures[contact.peer_id] >= MAX_FAILURES:
                return None
            await trio.sleep(RETRY_SECONDS)

    def _sent_by(self, contact: Contact) -> int:
        return self._copy.senders[contact] if self._copy else 0

    def _blame(self, contact: Contact, why: str, failures: int = MAX_FAILURES) -> None:
        logger.warning("Downloading the state of %r from %s failed: %s", self._prefix, contact, why)
        self._failures[contact.peer_id] += failures
        self._failed[contact] = why

    async def _use(self, donor: _Candidate, chooses: bool, max_load: int | None) -> None:
        contact, offer = donor
        fetch = self._fetch(donor, chooses, max_load)
        async with open_lane(self._node, contact, offer.mailbox or 0, fetch, self._silence) as lane:
            if (manifest := await lane.read_manifest(self._timeout)) is None:
                return None
            if why := self._refused.get(manifest.checksum):
                self._blame(contact, why)
                return await lane.dismiss()
            if chooses:
                self._choose(manifest)
            while not self._chosen:
                await lane.stand_by(self._changed)
            if not (copy := self._copy) or copy.snapshot.manifest != manifest:
                return await lane.dismiss()
            copy.holders[contact] = self._drawing[contact] = None
            try:
                await self._read(contact, lane, copy)
                await lane.dismiss()
            finally:
                del self._drawing[contact]

    def _fetch(self, donor: _Candidate, chooses: bool, max_load: int | None) -> Fetch:
        checksum = self._copy.snapshot.manifest.checksum if self._copy else b""
        # A frame counts only when whole, so it must fit between two resets.
        frame_bytes = max(FRAME_BYTES >> 2 * self._failures[donor.contact.peer_id], MIN_FRAME_BYTES)
        return Fetch(checksum, frame_bytes, max_load, helper=not chooses)

    def _choose(self, manifest: Manifest) -> None:
        if self._copy is None or self._copy.snapshot.manifest != manifest:
            self._copy = None  # so that its memory is free for the next
            self._copy = _Copy(manifest)
        self._chosen = True
        self._changed.notify()
        self._request.on_progress(self._copy.missing.arrived, manifest.size)

    async def _read(self, contact: Contact, lane: DonorLane, copy: _Copy) -> None:
        missing, now, piece_bytes = copy.missing, self._node.pulse.now, FIRST_PIECE
        asked: deque[tuple[range, float]] = deque()

        def on_frame(size: int) -> None:
            asked[0] = asked[0][0][size:], asked[0][1]
            missing.receive(size)
            copy.senders[contact] += size
            self._request.on_progress(missing.arrived, missing.size)

        try:
            while not missing.complete:
                if len(asked) < PIECES_ASKED and (piece := missing.claim(piece_bytes)):
                    asked.append((piece, now()))
                    await lane.ask_for(piece)
                elif asked:
                    await lane.fill(copy.snapshot.between(asked[0][0].start, asked[0][0].stop), on_frame)
                    piece_bytes = next_piece_bytes(piece_bytes, now() - asked.popleft()[1])
                else:
                    await lane.stand_by(self._changed)
        finally:
            for piece, _ in asked:
                missing.release(piece)
            self._changed.notify()

    async def _restore(self) -> State | None:
        if not (copy := self._copy) or not copy.missing.complete:
            return None
        self._doing, self._copy, senders = "checking it", None, list(copy.senders or copy.holders)
        try:
            state = await self._node.env.compute(math.inf, restore, copy.snapshot)
        except ProtocolError as error:
            if len(senders) == 1:
                self._blame(senders[0], str(error))
            else:
                self._max_donors = 1
                logger.warning("Trying %s one at a time for %r: %s", listed(senders), self._prefix, error)
            return None
        if (why := await self._node.env.compute(math.inf, self._request.check, state)) is not None:
            self._refused[copy.snapshot.manifest.checksum] = why = f"its state was refused: {why}"
            for holder in copy.holders:
                self._blame(holder, why)
            return None
        logger.info(
            "Downloaded the state of %r from %s: %.1f MB", self._prefix, listed(senders), copy.missing.size / 1e6
        )
        return state

    def _tell_progress(self) -> None:
        level = logging.INFO if logger.isEnabledFor(logging.INFO) else logging.WARNING  # the caller is blocked
        doing = f"reading from {listed(self._drawing)}" if self._drawing else self._doing
        if missing := self._copy and self._copy.missing:
            rate, self._told = max(missing.arrived - self._told, 0) / REMINDER_SECONDS / 1e6, missing.arrived
            doing += f"; {missing.arrived / 1e6:.1f} of {missing.size / 1e6:.1f} MB at {rate:.2f} MB/s"
        logger.log(level, "Downloading the state of %r: %s", self._prefix, doing)

"""One download of another peer's state: choose a donor, read its snapshot, and turn to the next if it fails.

Bytes go into buffers of the download's own, so nothing that is cut short can change the caller's state.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Container
from typing import NamedTuple

import msgspec
import trio

from p2pavg.allreduce.frames import DATA, MIN_FRAME_BYTES, read_answer
from p2pavg.averaging.resources import Resources
from p2pavg.averaging.state_format import Manifest, Snapshot, State, allocate, restore
from p2pavg.averaging.state_messages import Answer, Ask, Fetch, Offer, Push, offer_method, push_method
from p2pavg.errors import ConnectionLostError, NetworkError, ProtocolError, RemoteError
from p2pavg.net import wire
from p2pavg.net.channel import MAX_FRAME, Channel
from p2pavg.net.identity import PeerID
from p2pavg.net.lanes import send_request
from p2pavg.net.link import Link
from p2pavg.net.tasks import open_tasks
from p2pavg.net.wire import Contact

logger = logging.getLogger(__name__)

FRAME_BYTES = 1 << 20
MAX_FAILURES = 8  # of one donor, with no whole frame between them
MAX_ATTEMPTS = 10_000
MAX_NAMED = 8
SNAPSHOT_SECONDS = 600.0  # for a donor that is alive to make its snapshot, where the caller gives no timeout
PROGRESS_SECONDS = 9.5
RETRY_SECONDS = 0.05


class _Candidate(NamedTuple):
    contact: Contact
    offer: Offer


class _StallError(NetworkError):
    pass


class Download:
    """`among` names donors that the caller knows to be equally good, at the time that it is called."""

    def __init__(
        self, resources: Resources, timeout: float | None, among: Callable[[], Container[PeerID]] | None = None
    ) -> None:
        self._matchmaker, self._settings = resources.matchmaker, resources.settings
        self._node, self._among = resources.matchmaker.node, among
        self._timeout = SNAPSHOT_SECONDS if timeout is None else timeout
        self._silence = min(self._timeout, self._node.peer_timeout)
        self._snapshot: Snapshot | None = None
        self._position = 0
        self._failures: Counter[PeerID] = Counter()
        self._unasked: list[str] = []  # the members that gave no answer to the last asking, and why
        self._doing = "looking for a donor"

    async def run(self) -> State | None:
        async with open_tasks() as tasks:
            tasks.start_soon(self._tell_progress)
            for _ in range(MAX_ATTEMPTS):
                if not (candidates := await self._find_donors()):
                    break
                rival = candidates[1].offer.load if len(candidates) > 1 else None
                if state := await self._try(candidates[0], rival):
                    return state
                await trio.sleep(RETRY_SECONDS)
        if self._failures:
            logger.warning("The state of %r was not downloaded: no donor is left", self._settings.prefix)
        elif self._unasked and not self._among:  # a caller that names donors tries again, and explains its own wait
            causes = "; ".join(self._unasked[:MAX_NAMED])
            logger.warning("Nobody offers the state of %r; these couldn't be asked: %s", self._settings.prefix, causes)
        return None

    async def _find_donors(self) -> list[_Candidate]:
        """Those with the highest priority, the least busy first. They are asked now, since a record could be stale."""
        self._doing, self._unasked = "asking the others what state they have", []
        await self._matchmaker.read_roster()
        contacts = [entry.member.contact for entry in self._matchmaker.roster.entries.values()]
        wanted = self._among() if self._among else None
        found: list[_Candidate] = []
        async with open_tasks(wait=True) as asking:
            for contact in contacts:
                if contact.peer_id != self._node.peer_id and self._failures[contact.peer_id] < MAX_FAILURES:
                    if wanted is None or contact.peer_id in wanted:
                        asking.start_soon(self._ask, contact, found, asking.cancel_scope)
        best = max((each.offer.priority for each in found), default=0)
        equals = sorted((each for each in found if each.offer.priority == best), key=lambda each: each.contact.peer_id)
        self._node.env.rng.shuffle(equals)
        return sorted(equals, key=lambda each: (self._failures[each.contact.peer_id], each.offer.load))

    async def _ask(self, contact: Contact, found: list[_Candidate], asking: trio.CancelScope) -> None:
        if calls_in := not contact.dialable and self._node.contact.dialable:
            with trio.move_on_after(self._settings.request_timeout):  # a client that shares is about to connect
                while not self._node.connected(contact.peer_id):
                    await self._node.link(contact).changed.wait()
        try:
            offer = await self._node.call(contact, offer_method(self._settings.prefix), Ask(), self._silence)
        except NetworkError as error:
            logger.debug("%s offers no state: %s", contact, error)
            if not calls_in:  # or else it is only a client that shares nothing
                self._unasked.append(f"{contact}: {error}")
            return
        if offer.mailbox is not None:
            found.append(_Candidate(contact, offer))
            if self._among:  # a silent one has nothing better
                asking.deadline = min(asking.deadline, trio.current_time() + self._node.pulse.interval)

    async def _try(self, donor: _Candidate, max_load: int | None) -> State | None:
        contact, before = donor.contact, (self._snapshot, self._position)
        failures = self._failures[contact.peer_id]
        checksum = self._snapshot.manifest.checksum if self._snapshot else b""
        # A frame counts only when whole, so it must fit between two resets.
        frame_bytes = max(FRAME_BYTES >> 2 * failures, MIN_FRAME_BYTES)
        fetch = Fetch(checksum, self._position, frame_bytes, None if self._failures else max_load)
        self._doing = f"waiting for {contact} to take a snapshot"
        try:
            async with self._open_lane(donor, fetch) as lane:
                snapshot = await self._read(contact, lane)
            state = await self._node.env.compute(math.inf, restore, snapshot) if snapshot else None
        except NetworkError as error:
            logger.warning("Downloading the state of %r from %s failed: %s", self._settings.prefix, contact, error)
            progressed = self._snapshot is before[0] and self._position > before[1]
            passing = isinstance(error, ConnectionLostError)
            self._failures[contact.peer_id] += int(not progressed) if passing else MAX_FAILURES
            if isinstance(error, ProtocolError):
                self._snapshot, self._position = None, 0
            return None
        if state:
            size = self._position / 1e6
            logger.info("Downloaded the state of %r from %s: %.1f MB", self._settings.prefix, contact, size)
        return state

    @contextlib.asynccontextmanager
    async def _open_lane(self, donor: _Candidate, fetch: Fetch) -> AsyncIterator[Channel]:
        if not (link := self._node.link(donor.contact)).contact.dialable:
            async with self._await_lane(link, fetch) as lane:
                yield lane
            return
        with contextlib.closing(await self._node.lanes.dial(link)) as lane:
            await send_request(lane, donor.offer.mailbox or 0, fetch)
            yield lane

    @contextlib.asynccontextmanager
    async def _await_lane(self, donor: Link, fetch: Fetch) -> AsyncIterator[Channel]:
        node, mailbox = self._node, self._node.env.rng.getrandbits(62)
        lanes: list[Channel] = []
        arrived, done = trio.Event(), trio.Event()

        async def on_lane(link: Link, lane: Channel, request: msgspec.Raw) -> bool:
            if link.contact.peer_id == donor.contact.peer_id and not lanes:
                lanes.append(lane)
                arrived.set()
                await done.wait()
            return False

        node.lanes.handlers[mailbox] = on_lane
        try:
            await node.call(donor.contact, push_method(self._settings.prefix), Push(mailbox, fetch), self._silence)
            with node.pulse.patience(self._silence):
                await arrived.wait()
            if not lanes:
                raise _StallError(f"it opened no lane in {self._silence:g} s")
            yield lanes[0]
        finally:
            del node.lanes.handlers[mailbox]
            done.set()

    async def _read(self, contact: Contact, lane: Channel) -> Snapshot | None:
        """None means that the donor is busier than an equal one."""
        link = self._node.link(contact)
        with self._node.pulse.patience(self._silence, lambda: lane.heard):
            if (manifest := await self._read_manifest(lane)) is None:
                return None
            if self._snapshot is None or self._snapshot.manifest != manifest:
                self._snapshot, self._position = None, 0  # so that its memory is free for the next
                self._snapshot = allocate(manifest)
            self._doing = f"reading from {contact}"
            for buffer in self._snapshot.after(self._position):
                await self._fill(buffer, lane, link)
            with contextlib.suppress(ConnectionLostError):
                await lane.send(b"")
            return self._snapshot
        raise _StallError(f"it was silent for {self._silence:g} s: it is frozen, or its network is cut")

    async def _read_manifest(self, lane: Channel) -> Manifest | None:
        give_up = self._node.pulse.now() + self._timeout

        def check_patience() -> None:
            if self._node.pulse.now() > give_up:
                raise _StallError(f"it had no snapshot after {self._timeout:g} s")

        answer = wire.decode(await read_answer(lane, MAX_FRAME, check_patience), Answer)
        if answer.refusal is not None:
            raise RemoteError(wire.printable(answer.refusal))
        return answer.manifest

    async def _fill(self, buffer: memoryview, lane: Channel, link: Link) -> None:
        while buffer:
            kind, size = await lane.next_frame(min(len(buffer), FRAME_BYTES))
            if kind != DATA or not size:
                raise ProtocolError(f"it sent a frame of kind {kind} and {size} bytes where state was due")
            await lane.read_body_into(buffer[:size])
            buffer, self._position = buffer[size:], self._position + size
            link.hear(lane.heard)  # on a slow link heartbeats queue behind these bytes
            await trio.lowlevel.checkpoint()

    async def _tell_progress(self) -> None:
        level = logging.INFO if logger.isEnabledFor(logging.INFO) else logging.WARNING  # the caller is blocked
        while True:
            before = self._position
            await trio.sleep(PROGRESS_SECONDS)
            figures = ""
            if self._snapshot:
                rate = max(self._position - before, 0) / PROGRESS_SECONDS / 1e6
                figures = (
                    f"; {self._position / 1e6:.1f} of {self._snapshot.manifest.size / 1e6:.1f} MB at {rate:.2f} MB/s"
                )
            logger.log(level, "Downloading the state of %r: %s%s", self._settings.prefix, self._doing, figures)

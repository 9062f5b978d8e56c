"""How a seed keeps one run: it downloads the state as a joiner does, straight to disk, and serves it as a donor does.

1. It looks for a better state whenever a trainer or another seed says that there is one.
2. After a download it pauses, so that downloads take at most a tenth of its time. They share the trainers' links with
   the rounds, so it pauses for longer if they could otherwise cost the trainers a point of their time computing.
3. It doesn't pause for a trainer that leaves, or for the final model.
4. Its offer has a lower priority than a trainer's, so it donates only what no trainer does.
"""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Iterable

import trio

from p2pavg.dht.kademlia import Kademlia
from p2pavg.net import wire
from p2pavg.net.identity import PeerID
from p2pavg.net.tasks import Signal
from p2pavg.net.wire import Contact
from p2pavg.progress import size_of
from p2pavg.reminders import listed
from p2pavg.run.header import Wanted, own_prefix, read_header
from p2pavg.run.keeping.inquiry import inquire
from p2pavg.run.keeping.messages import Inquiry, Served, Transfer, best_of, is_wanted
from p2pavg.run.orders import orders_of
from p2pavg.seed.snapshot_file import DamagedError, Label, Part
from p2pavg.seed.store import Draft, NoRoomError, Store
from p2pavg.state.donor import Donor
from p2pavg.state.download import NoStateError, StateRequest, download
from p2pavg.state.messages import Offer
from p2pavg.state.snapshot import Manifest

logger = logging.getLogger(__name__)

MAX_DUTY = 0.1
MAX_COST = 0.01
LEAST_PAUSE = 5.0
FAILURE_PAUSE = 30.0
PRIORITY = -1.0
ASKED = 8  # of the trainers, beside those that have made an offer
ASK_SECONDS = 1.0  # for the others to answer, once one has a state that is wanted
LEAVERS_KEPT = 2048
USUAL_COPIES, LAST_COPIES = 2.0, 1.2  # that must fit in a donor's free memory


class KeptRun:
    """`turns` bounds the downloads of all runs together."""

    def __init__(self, dht: Kademlia, store: Store, run_id: str, turns: trio.Semaphore) -> None:
        self.transfer = Transfer()
        self.failure = ""  # why the last try kept nothing
        self.lacks_room = False  # whether that is the seed's own fault
        self._exposure = 0.0  # as a trainer last gave it
        self._tried_at, self._download_seconds = -math.inf, 0.0  # the end of the last try, and its time on the link
        self._dht, self._node, self._store, self._run_id, self._turns = dht, dht.node, store, run_id, turns
        self._offerers: deque[Contact] = deque(maxlen=ASKED)
        self._hurried: deque[tuple[PeerID, bytes, bytes]] = deque(maxlen=LEAVERS_KEPT)  # each hurries it once
        self._has_news = self._is_urgent = self._is_hurrying = False
        self._changed = Signal()

    @property
    def refusal(self) -> str:
        """Nothing while a try for a trainer that leaves is to come."""
        return "" if self._is_urgent or self._is_hurrying else self.failure

    def _is_wanted(self, offered: Served) -> bool:
        vetted, store = offered.vetted(orders_of(self._node.gate, self._run_id)), self._store
        return vetted is not None and is_wanted(vetted, store.served(self._run_id), store.records.get(self._run_id))

    @property
    def _not_before(self) -> float:
        pause = self._download_seconds * (max(1 / MAX_DUTY, self._exposure / MAX_COST) - 1)
        return self._tried_at + max(pause, FAILURE_PAUSE if self.failure else LEAST_PAUSE)

    def on_exposure(self, exposure: float) -> None:
        self._exposure = exposure
        self._changed.notify()

    def on_offer(self, offered: Served, by: Contact | None = None, *, leaving: bool = False) -> None:
        if not self._is_wanted(offered):
            return
        self._has_news, record = True, self._store.records.get(self._run_id)
        if by and by not in self._offerers:
            self._offerers.append(by)
        is_final = record and record.finished and record.finished.head == offered.lineage.head
        if by and (leaving or is_final):
            if (key := (by.peer_id, offered.lineage.head, offered.latest.head + bytes([leaving]))) not in self._hurried:
                self._hurried.append(key)
                self._is_urgent = True
        self._changed.notify()

    async def run(self) -> None:
        async with self._donor(own=False).serving(), self._donor(own=True).serving():
            while True:
                while not (self._is_urgent or (self._has_news and trio.current_time() >= self._not_before)):
                    with trio.move_on_at(self._not_before if self._has_news else math.inf):
                        await self._changed.wait()
                self._is_hurrying, self._is_urgent, self._has_news = self._is_urgent, False, False
                async with self._turns:
                    self._download_seconds = 0.0
                    await self._try()
                self._is_hurrying, self.transfer, self._tried_at = False, Transfer(), trio.current_time()

    def _donor(self, *, own: bool) -> Donor:
        store, run_id = self._store, self._run_id

        async def take_snapshot(which: bytes) -> Part:
            return await store.open(run_id, wire.decode(which, Wanted), own=own)

        return Donor(
            self._node,
            own_prefix(run_id) if own else run_id,
            take_snapshot=take_snapshot,
            offer=lambda: Offer(PRIORITY if store.entries.get(run_id) else None),
            version=lambda: (store.entries.get(run_id), self._node.gate.digest),
        )

    async def _try(self) -> None:
        try:
            self.failure, self.lacks_room = await self._take(), False
        except (NoStateError, DamagedError) as error:
            self.failure, self.lacks_room = wire.printable(str(error)), False
        except (NoRoomError, OSError) as error:
            why = f"writing to its disk failed: {error.strerror}" if isinstance(error, OSError) else str(error)
            if not self.lacks_room:
                logger.warning("No snapshot of %r was kept, since %s", self._run_id, why)
            self.failure, self.lacks_room = why, True

    def _choose_trainers(self, members: list[Contact]) -> list[Contact]:
        return [*self._node.env.rng.sample(members, min(len(members), ASKED)), *self._offerers]

    async def _take(self) -> str:
        """Return why there was nothing to download, if so."""
        answers = await inquire(
            self._dht,
            Inquiry(self._run_id),
            self._node.peer_timeout,
            choose_trainers=self._choose_trainers,
            wait_after=lambda about: ASK_SECONDS if any(map(self._is_wanted, about.served)) else math.inf,
        )
        if record := answers.record:
            await self._store.note(record)
        sources = answers.seeds | answers.trainers
        if (best := best_of(each for it in sources.values() for each in it.served if self._is_wanted(each))) is None:
            lost = {each: why for each, why in answers.errors.items() if each in self._offerers}
            self._offerers = deque((each for each in self._offerers if each not in lost), ASKED)
            return wire.printable(listed((f"it can't ask {each}: {why}" for each, why in lost.items()), "; "))
        holders = [contact for contact, about in sources.items() if any(map(self._is_wanted, about.served))]
        holders = [each for each in holders if not best.improves_on(best_of(sources[each].served))] or holders
        async with self._store.drafting(Label(self._run_id, self._node.env.wall_time(), best.metrics)) as draft:
            await self._download(draft, self._run_id, holders, best.lineage.head)
            await self._download(draft, own_prefix(self._run_id), holders, draft.file.header.lineage.head)
            if self._is_wanted(draft.file.served):
                kept = (await self._store.keep(draft)).served
                logger.info("Kept epoch %d of %r: %s", kept.lineage.epoch, self._run_id, size_of(kept.size))
        return ""

    async def _download(self, draft: Draft, prefix: str, holders: list[Contact], head: bytes) -> None:
        is_first = not draft.file.manifests

        async def ask_holders() -> Iterable[Contact]:
            return holders

        async def allocate(manifest: Manifest) -> Part:
            if is_first:
                read_header(manifest)  # which refuses what is no run's state
            return await self._store.begin(draft, manifest)

        def on_progress(arrived: int, total: int) -> None:
            if is_first:
                self.transfer = Transfer(arrived, total)

        request: StateRequest[Part, Part] = StateRequest(
            prefix=prefix,
            holders=ask_holders,
            allocate=allocate,
            decode=lambda part: part,
            which=wire.encode(Wanted(head, copies=LAST_COPIES if self._is_hurrying else USUAL_COPIES)),
            on_progress=on_progress,
            is_awaited=False,
        )
        began = trio.current_time()
        try:
            part = await download(self._node, request)
        finally:
            self._download_seconds += trio.current_time() - began
        draft.file.accept(part.manifest, part.start)

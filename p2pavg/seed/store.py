"""The records, snapshots and orders that a seed has, for its network thread. It alone changes them, and their folder.

1. Its orders are in the gate before anybody is let in. After a change of the key it signs those about runs anew.
2. It serves the target of each rollback also as the start of that generation, from the same file.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import logging
import math
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import trio
from msgspec.structs import replace

from p2pavg.diagnose.history_format import Mark
from p2pavg.errors import P2PAvgError, ProtocolError, RemoteError
from p2pavg.net.access.gate import Gate
from p2pavg.net.access.key import Key
from p2pavg.net.access.orders import Kind, Order
from p2pavg.net.host.environment import Environment
from p2pavg.progress import size_of
from p2pavg.run.header import Wanted
from p2pavg.run.keeping.messages import MAX_RUNS, MAX_SERVED, Served, best_of
from p2pavg.run.ledger import Ledger
from p2pavg.run.orders import Rollback, RunOrders, orders_of
from p2pavg.run.record import Record, merged, updated
from p2pavg.seed import room as rules
from p2pavg.seed.folder import MARGIN_BYTES, Entry, Folder
from p2pavg.seed.snapshot_file import DamagedError, Label, Part, SnapshotFile, open_part
from p2pavg.state.snapshot import Manifest

T = TypeVar("T")
logger = logging.getLogger(__name__)

UNREADABLE_SECONDS = 60.0  # for which a snapshot that the disk has failed to read is passed over


class NoRoomError(P2PAvgError):
    """The seed can't keep a snapshot, or a record."""


class Draft:
    """A snapshot that is being downloaded."""

    def __init__(self, path: Path, file: SnapshotFile) -> None:
        self.path, self.file = path, file
        self.reserved = 0  # bytes of the room


def _renewed(orders: list[Order], key: Key) -> Iterator[Order]:
    """An earlier key's revocations are of no use, since its invitations have ended with it."""
    for order in orders:
        if order.is_owners(key):
            yield order
        elif order.kind is not Kind.REVOKE and not key.guest:
            yield Order.signed(key, *order.gist)


def _find_target(states: list[tuple[Served, Entry]], rollback: Rollback) -> tuple[Served, Entry] | None:
    named = rollback.target.head, rollback.saved
    return next((each for each in states if (each[0].lineage.head, each[0].saved) == named), None)


class Store:
    """Without a folder it has only records, in memory. `room` is in bytes, by default half of what is free."""

    def __init__(self, env: Environment, gate: Gate, folder: Folder | None, room: int | None) -> None:
        self._env, self._gate, self._folder = env, gate, folder
        self._saved_orders = set(folder.orders if folder else ())
        gate.add(_renewed(folder.orders if folder else [], gate.key))
        self.records = {each.run_id: each for each in folder.records} if folder else {}
        self.entries: dict[str, tuple[Entry, ...]] = {}  # by run, the oldest first
        self._saved = dict(self.records)
        self.apply_orders()
        for entry in folder.entries if folder else ():
            self._add(entry)
        if room is None and folder:
            self.room = rules.default_room(folder.entries, folder.free_bytes())
        else:
            self.room = room or 0
        self.takes_snapshots = folder is not None and room != 0
        self.marks: Callable[[str], Iterable[Mark]] = lambda _: ()  # of a run's history; the recorder sets it
        self._unreadable: dict[str, float] = {}  # by file, until when
        self._drafts: list[Draft] = []
        self._writing = trio.Lock()
        self.obstacle = "" if folder else "it keeps nothing on disk"  # why the last save failed

    def _orders(self, run_id: str) -> RunOrders:
        return orders_of(self._gate, run_id)

    def apply_orders(self) -> None:
        """To the records. `save` does the rest."""
        applied = (self._orders(run_id).applied_to(each) for run_id, each in self.records.items())
        self.records = {each.run_id: each for each in applied if each}

    def _merge(self, run_id: str, record: Record | None) -> None:
        orders = self._orders(run_id)
        if best := orders.applied_to(merged([self.records.get(run_id), orders.vet_record(record)])):
            self.records[run_id] = best

    def _add(self, entry: Entry) -> None:
        run_id, lineage = entry.run_id, entry.served.latest
        self.entries[run_id] = (*self.entries.get(run_id, ()), entry)
        self._merge(run_id, updated(None, run_id, lineage))

    def _drop(self, entry: Entry) -> None:
        self._unreadable.pop(entry.file, None)
        self.entries[entry.run_id] = tuple(each for each in self.entries[entry.run_id] if each is not entry)

    def served(self, run_id: str) -> tuple[Served, ...]:
        return tuple(served for served, _ in self._states(run_id)[-MAX_SERVED:])

    def _states(self, run_id: str) -> list[tuple[Served, Entry]]:
        now, orders = trio.current_time(), self._orders(run_id)
        readable = (each for each in self.entries.get(run_id, ()) if self._unreadable.get(each.file, now) <= now)
        states = [(served, each) for each in readable if (served := each.served.vetted(orders))]
        for rollback in (orders.rollbacks[era] for era in sorted(orders.rollbacks)):
            if found := _find_target(states, rollback):
                states.append((replace(found[0], lineage=rollback.start, held=None), found[1]))
        return states

    async def _block(self, function: Callable[..., T], *args: object) -> T:
        return await self._env.compute(math.inf, function, *args)

    async def note(self, record: Record) -> None:
        """One that the disk refuses is still known, and is written with the next. Raises NoRoomError."""
        if record.run_id not in self.records and len(self.records) >= MAX_RUNS:
            raise NoRoomError(f"it takes no more runs, at its limit of {MAX_RUNS}")
        self._merge(record.run_id, record)
        await self.save()

    async def save(self) -> None:
        """Bring the folder up to date. `obstacle` then says why not."""
        if not self._folder or (self.records == self._saved and self._saved_orders.issuperset(self._gate.orders)):
            return
        async with self._writing:
            try:
                await self._write_changes(self._folder)
            except OSError as error:
                if not self.obstacle:
                    path = self._folder.path
                    logger.warning("The runs' records and the orders can't be written to %s: %s", path, error.strerror)
                self.obstacle = f"writing to its disk failed: {error.strerror}"
            else:
                self.obstacle = ""

    async def _write_changes(self, folder: Folder) -> None:
        """A forgotten run's snapshots go first, which makes room on a full disk."""
        await self._remove_forgotten()
        for order in [each for each in self._gate.orders if each not in self._saved_orders]:
            await self._block(folder.save_order, order)
            self._saved_orders.add(order)
        for run_id in self._saved.keys() - self.records.keys():
            await self._block(folder.remove_record, run_id)
            del self._saved[run_id]
        for record in [each for each in self.records.values() if each != self._saved.get(each.run_id)]:
            await self._block(folder.save_record, record)
            self._saved[record.run_id] = record

    async def _remove_forgotten(self) -> None:
        for run_id, entries in list(self.entries.items()):
            await self._remove([each for each in entries if each.served.latest.birth in self._orders(run_id).forgotten])

    async def take_rollback(self, run_id: str, order: Order) -> None:
        """Only once its snapshot is known to be whole, and the order is on disk. Raises RemoteError."""
        if (rollback := RunOrders(run_id, self._gate.key, [order]).latest) is None:
            raise RemoteError("that order is no rollback of that run")
        (await self._open(_find_target(self._states(run_id), rollback), own=False)).close()
        async with self._writing:
            if not _find_target(self._states(run_id), rollback):
                raise RemoteError("it has just deleted that snapshot")
            try:
                await self._block(self._open_folder.save_order, order)
            except OSError as error:
                raise RemoteError(f"writing to its disk failed: {error.strerror}") from None
            self._saved_orders.add(order)
            self._gate.add([order])

    # Taking a snapshot in. These raise NoRoomError and OSError.

    @contextlib.asynccontextmanager
    async def drafting(self, label: Label) -> AsyncIterator[Draft]:
        path = self._open_folder.new_draft()
        try:
            with contextlib.closing(await self._block(SnapshotFile.create, path, label)) as file:
                self._drafts.append(draft := Draft(path, file))
                try:
                    yield draft
                finally:
                    self._drafts.remove(draft)
        finally:
            with trio.CancelScope(shield=True), contextlib.suppress(OSError):
                await self._block(path.unlink)

    @property
    def _open_folder(self) -> Folder:
        if self._folder is None:
            raise NoRoomError("it keeps nothing on disk")
        return self._folder

    async def begin(self, draft: Draft, manifest: Manifest) -> Part:
        """The draft's next part, once there is room for it."""
        folder, size = self._open_folder, draft.file.size + manifest.size + len(manifest.metadata)
        async with self._writing:
            if (free := await self._block(folder.free_bytes)) < manifest.size + MARGIN_BYTES:
                raise NoRoomError(f"a snapshot takes {size_of(size)}, and its disk has {size_of(free)} free")
            needed = size + sum(each.reserved for each in self._drafts if each is not draft)
            entries = [each for run in self.entries.values() for each in run]
            if (going := rules.make_room(entries, needed, self.room, self._named_heads())) is None:
                raise NoRoomError(
                    f"a snapshot takes {size_of(size)}, which doesn't fit in its room of {size_of(self.room)} beside "
                    "each run's newest, and those that were rolled back to"
                )
            draft.reserved = size
            await self._remove(going)
        return Part(self._env, draft.file, manifest, await self._block(draft.file.begin, manifest))

    async def keep(self, draft: Draft) -> Entry:
        run_id = draft.file.label.run_id
        await self._block(draft.file.sync)  # which may take long, and so comes before the lock
        async with self._writing:
            number = max((each.number for each in self.entries.get(run_id, ())), default=0) + 1
            self._add(entry := await self._block(self._open_folder.add, draft.path, draft.file, number))
            draft.reserved, spared = 0, rules.before_spikes(self.entries[run_id], self.marks(run_id))
            with contextlib.suppress(OSError):  # they go with the next
                await self._remove(rules.thinned(self.entries[run_id], self._named_heads() | spared))
                await self._remove_forgotten()  # an order may have come during the download
        await self.save()
        return entry

    def _named_heads(self) -> set[bytes]:
        return {head for run_id in self.entries for head in self._orders(run_id).named_heads}

    async def _remove(self, entries: list[Entry]) -> None:
        for entry in entries:
            await self._block(self._open_folder.remove, entry)
            self._drop(entry)

    # Serving one

    def _find(self, run_id: str, wanted: Wanted) -> tuple[Served, Entry] | None:
        """A reader gets the first weights that came under a head, which no later donor can replace."""
        states = [each for each in self._states(run_id) if wanted.head in (b"", each[0].lineage.head)]
        if wanted.head and wanted.weights_only:
            return next(iter(states), None)
        best = best_of(served for served, _ in states)
        return next((each for each in states if each[0] is best), None)

    async def open(self, run_id: str, wanted: Wanted, *, own: bool) -> Part:
        """It is checked each time, since a disk gives no notice. Raises RemoteError."""
        return await self._open(self._find(run_id, wanted), own=own, weights_only=wanted.weights_only)

    async def _open(self, found: tuple[Served, Entry] | None, *, own: bool, weights_only: bool = False) -> Part:
        if found is None:
            raise RemoteError("it has no such snapshot")
        (served, entry), folder = found, self._open_folder
        epoch, start = (
            served.lineage.epoch,
            served.lineage if served.lineage.head != entry.served.lineage.head else None,
        )
        opening = functools.partial(open_part, own=own, weights_only=weights_only, start=start)
        try:
            return await self._block(opening, self._env, folder.path_of(entry))
        except (DamagedError, FileNotFoundError) as error:
            async with self._writing:
                if entry in self.entries[entry.run_id]:
                    self._drop(entry)
                    await self._block(folder.set_aside, entry, error)
            raise RemoteError(f"its snapshot of epoch {epoch} is damaged or gone") from None
        except OSError as error:  # which may pass, so the file stays
            if error.errno == errno.EIO:
                self._unreadable[entry.file] = trio.current_time() + UNREADABLE_SECONDS
            logger.warning("%s can't be read: %s", folder.path_of(entry), error.strerror)
            raise RemoteError(f"its snapshot of epoch {epoch} can't be read: {error.strerror}") from None

    async def read_ledger(self, run_id: str) -> Ledger | None:
        """Of its best snapshot."""

        def read(served: Served, entry: Entry) -> Ledger:
            with contextlib.closing(SnapshotFile.open(self._open_folder.path_of(entry))) as file:
                return file.header.ledger + (file.header.held.credits if file.header.held and served.held else Ledger())

        with contextlib.suppress(ProtocolError, OSError):
            if found := self._find(run_id, Wanted()):
                return await self._block(read, *found)
        return None

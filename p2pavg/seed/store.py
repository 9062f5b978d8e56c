"""The records and snapshots that a seed has, for its network thread. It alone changes them, and their folder."""

from __future__ import annotations

import contextlib
import errno
import functools
import logging
import math
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TypeVar

import trio

from p2pavg.errors import P2PAvgError, ProtocolError, RemoteError
from p2pavg.net.host.environment import Environment
from p2pavg.progress import size_of
from p2pavg.run.header import Wanted
from p2pavg.run.keeping.messages import MAX_RUNS, MAX_SERVED, Served, best_of
from p2pavg.run.ledger import Ledger
from p2pavg.run.record import Record, merged, updated
from p2pavg.seed import room as rules
from p2pavg.seed.folder import Entry, Folder
from p2pavg.seed.snapshot_file import DamagedError, Label, Part, SnapshotFile, open_part
from p2pavg.state.snapshot import Manifest

T = TypeVar("T")
logger = logging.getLogger(__name__)

MARGIN_BYTES = 1 << 20  # of the disk, which snapshots leave to the database
UNREADABLE_SECONDS = 60.0  # for which a snapshot that the disk has failed to read is passed over


class NoRoomError(P2PAvgError):
    """The seed can't keep a snapshot, or a record."""


class Draft:
    """A snapshot that is being downloaded."""

    def __init__(self, path: Path, file: SnapshotFile) -> None:
        self.path, self.file = path, file
        self.reserved = 0  # bytes of the room


class Store:
    """Without a folder it has only records, in memory. `room` is in bytes, by default half of what is free."""

    def __init__(self, env: Environment, folder: Folder | None, room: int | None) -> None:
        self._env, self._folder = env, folder
        self.records = {each.run_id: each for each in folder.records} if folder else {}
        self.entries: dict[str, tuple[Entry, ...]] = {}  # by run, the oldest first
        self._saved = dict(self.records)
        for entry in folder.entries if folder else ():
            self._add(entry)
        if room is None and folder:
            self.room = rules.default_room(folder.entries, folder.free_bytes())
        else:
            self.room = room or 0
        self.takes_snapshots = folder is not None and room != 0
        self._unreadable: dict[str, float] = {}  # by file, until when
        self._drafts: list[Draft] = []
        self._writing = trio.Lock()
        self._failing = False

    def _add(self, entry: Entry) -> None:
        run_id, lineage = entry.run_id, entry.served.latest
        self.entries[run_id] = (*self.entries.get(run_id, ()), entry)
        if record := merged([self.records.get(run_id), updated(None, run_id, lineage)]):
            self.records[run_id] = record

    def _drop(self, entry: Entry) -> None:
        self._unreadable.pop(entry.file, None)
        self.entries[entry.run_id] = tuple(each for each in self.entries[entry.run_id] if each is not entry)

    def served(self, run_id: str) -> tuple[Served, ...]:
        return tuple(each.served for each in self._readable(run_id)[-MAX_SERVED:])

    def _readable(self, run_id: str) -> list[Entry]:
        now = trio.current_time()
        return [each for each in self.entries.get(run_id, ()) if self._unreadable.get(each.file, now) <= now]

    async def _block(self, function: Callable[..., T], *args: object) -> T:
        return await self._env.compute(math.inf, function, *args)

    async def note(self, record: Record) -> None:
        """One that the disk refuses is still known, and is written with the next. Raises NoRoomError."""
        if record.run_id not in self.records and len(self.records) >= MAX_RUNS:
            raise NoRoomError(f"it takes no more runs, at its limit of {MAX_RUNS}")
        if best := merged([self.records.get(record.run_id), record]):
            self.records[record.run_id] = best
        await self.save()

    async def save(self) -> None:
        if not self._folder or self.records == self._saved:
            return
        async with self._writing:
            try:
                for record in [each for each in self.records.values() if each != self._saved.get(each.run_id)]:
                    await self._block(self._folder.save_record, record)
                    self._saved[record.run_id], self._failing = record, False
            except OSError as error:
                if not self._failing:
                    logger.warning("The runs' records can't be written to %s: %s", self._folder.path, error.strerror)
                self._failing = True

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
            if (going := rules.make_room(entries, needed, self.room)) is None:
                raise NoRoomError(
                    f"a snapshot takes {size_of(size)}, which doesn't fit in its room of {size_of(self.room)} beside "
                    "each run's newest"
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
            draft.reserved = 0
            with contextlib.suppress(OSError):  # they go with the next
                await self._remove(rules.thinned(self.entries[run_id]))
        await self.save()
        return entry

    async def _remove(self, entries: list[Entry]) -> None:
        for entry in entries:
            await self._block(self._open_folder.remove, entry)
            self._drop(entry)

    # Serving one

    def _find(self, run_id: str, head: bytes) -> Entry | None:
        entries = [each for each in self._readable(run_id) if head in (b"", each.served.lineage.head)]
        best = best_of(each.served for each in entries)
        return next((each for each in entries if each.served is best), None)

    async def open(self, run_id: str, wanted: Wanted, *, own: bool) -> Part:
        """It is checked each time, since a disk gives no notice. Raises RemoteError."""
        if (entry := self._find(run_id, wanted.head)) is None:
            raise RemoteError("it has no such snapshot")
        folder, epoch = self._open_folder, entry.served.lineage.epoch
        opening = functools.partial(open_part, own=own, weights_only=wanted.weights_only)
        try:
            return await self._block(opening, self._env, folder.path_of(entry))
        except (DamagedError, FileNotFoundError) as error:
            async with self._writing:
                if entry in self.entries[run_id]:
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

        def read(path: Path) -> Ledger:
            with contextlib.closing(SnapshotFile.open(path)) as file:
                return file.header.ledger + (file.header.held.credits if file.header.held else Ledger())

        with contextlib.suppress(ProtocolError, OSError):
            if entry := self._find(run_id, b""):
                return await self._block(read, self._open_folder.path_of(entry))
        return None

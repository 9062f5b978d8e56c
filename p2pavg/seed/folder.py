"""A seed's folder, which one seed uses at a time, and only its user can read. All here blocks.

It has `runs.sqlite`, whose `user_version` is the folder's; `lock`; and in `snapshots/` a file for each, under a
random name. The database has the records and the list of snapshots, since version 2 the orders, and since version 3
the runs' histories, all as msgpack. A history is some parts, to be joined in the order of their rows.

1. A snapshot is written as a draft, synced, renamed, and only then listed. It is taken off the list before it is
   deleted. So whenever the seed is killed, all that is listed is whole.
2. At the start, drafts are deleted, and whole files that aren't listed are listed. So even a lost database loses no
   snapshot.
3. A file that is damaged is taken off the list and renamed, and never deleted.
4. A history is worth less than the rest. It leaves them `MARGIN_BYTES` of the disk, and its table may come later.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import logging
import os
import secrets
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from p2pavg.errors import P2PAvgError, ProtocolError
from p2pavg.net import wire
from p2pavg.net.access.orders import Order
from p2pavg.run.keeping.messages import Served
from p2pavg.run.record import Record
from p2pavg.seed.snapshot_file import DamagedError, SnapshotFile

logger = logging.getLogger(__name__)

DATABASE = "runs.sqlite"
MARGIN_BYTES = 1 << 20  # of the disk, which snapshots and histories leave to the records and the orders
_WHOLE, _DRAFT, _DAMAGED = ".snapshot", ".draft", ".damaged"
# From each version to the next
_MIGRATIONS = (
    """
CREATE TABLE records (run_id TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE snapshots (file TEXT PRIMARY KEY, run_id TEXT NOT NULL, number INTEGER NOT NULL, served BLOB NOT NULL);
""",
    "CREATE TABLE orders (signed BLOB PRIMARY KEY);",
    "CREATE TABLE history (run_id TEXT NOT NULL, forgotten INTEGER NOT NULL, part BLOB NOT NULL);",
)
VERSION = len(_MIGRATIONS)
_LEAST_VERSION = 2  # that a seed can run on


class FolderRefusedError(P2PAvgError):
    """The folder is another seed's, of a later version, or damaged. It is untouched."""


class Entry(NamedTuple):
    file: str
    run_id: str
    number: int  # counts the run's snapshots, from 1
    served: Served


class HistoryPart(NamedTuple):
    run_id: str
    forgotten: int  # how many runs of that id had been, when this history began
    data: bytes


class Folder:
    """`records`, `entries` and `orders` are what it had at the start. Its methods raise OSError."""

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self.path, self._snapshots, self._database = path, path / "snapshots", database
        self._turn = threading.Lock()  # the store and the recorder share the connection
        self.records = [wire.decode(each, Record) for (each,) in database.execute("SELECT record FROM records")]
        self.orders = [wire.decode(each, Order) for (each,) in database.execute("SELECT signed FROM orders")]
        rows = database.execute("SELECT file, run_id, number, served FROM snapshots ORDER BY number").fetchall()
        self.entries = [
            Entry(file, run_id, number, wire.decode(served, Served)) for file, run_id, number, served in rows
        ]

    def path_of(self, entry: Entry) -> Path:
        return self._snapshots / entry.file

    def new_draft(self) -> Path:
        return self._snapshots / f"{secrets.token_hex(8)}{_DRAFT}"

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    def save_record(self, record: Record) -> None:
        self._write("REPLACE INTO records VALUES (?, ?)", record.run_id, wire.encode(record))

    def remove_record(self, run_id: str) -> None:
        self._write("DELETE FROM records WHERE run_id = ?", run_id)

    def save_order(self, order: Order) -> None:
        self._write("REPLACE INTO orders VALUES (?)", wire.encode(order))

    def read_history(self) -> list[HistoryPart]:
        with self._transaction() as database:
            if _version(database) < VERSION:
                return []
            return [HistoryPart(*row) for row in database.execute("SELECT * FROM history ORDER BY rowid")]

    def save_history(self, part: HistoryPart, whole: bool) -> None:
        """A whole one replaces the run's other parts."""
        if self.free_bytes() < 2 * len(part.data) + MARGIN_BYTES:  # once more for the journal
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with self._transaction() as database:
            _migrate(database, VERSION)
            if whole:
                database.execute("DELETE FROM history WHERE run_id = ?", (part.run_id,))
            database.execute("INSERT INTO history VALUES (?, ?, ?)", part)

    def remove_history(self, run_id: str) -> None:
        self._write("DELETE FROM history WHERE run_id = ?", run_id)

    def add(self, draft: Path, file: SnapshotFile, number: int) -> Entry:
        """`file` is synced already."""
        entry = Entry(draft.with_suffix(_WHOLE).name, file.label.run_id, number, file.served)
        draft.rename(self.path_of(entry))
        try:
            _sync(self._snapshots)
            self._list(entry)
        except OSError:
            self.path_of(entry).unlink()
            raise
        return entry

    def remove(self, entry: Entry) -> None:
        self._unlist(entry)
        self.path_of(entry).unlink(missing_ok=True)

    def set_aside(self, entry: Entry, why: object) -> None:
        path = self.path_of(entry)
        what = f"The snapshot of epoch {entry.served.lineage.epoch} of {entry.run_id!r}"
        with contextlib.suppress(OSError):  # it is found again at the next start
            path = path.rename(path.with_suffix(_DAMAGED))
        logger.warning("%s is damaged, and won't be served: %s. Its file, %s, can be deleted", what, why, path)
        with contextlib.suppress(OSError):
            self._unlist(entry)

    def _list(self, entry: Entry) -> None:
        self._write("INSERT INTO snapshots VALUES (?, ?, ?, ?)", *entry[:3], wire.encode(entry.served))

    def _unlist(self, entry: Entry) -> None:
        self._write("DELETE FROM snapshots WHERE file = ?", entry.file)

    def _write(self, statement: str, *values: object) -> None:
        with self._transaction() as database:
            database.execute(statement, values)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._turn, self._database:
                yield self._database
        except sqlite3.Error as error:
            raise OSError(None, f"SQLite says {error}") from None

    def _tidy(self) -> None:
        self._snapshots.mkdir(mode=0o700, exist_ok=True)
        for draft in self._snapshots.glob(f"*{_DRAFT}"):
            with contextlib.suppress(OSError):
                draft.unlink()
        unlisted, listed, self.entries = {each.name for each in self._snapshots.glob(f"*{_WHOLE}")}, self.entries, []
        for entry in listed:
            if entry.file not in unlisted:
                logger.warning("The snapshot %s of %r is gone", wire.printable(entry.file), entry.run_id)
                with contextlib.suppress(OSError):
                    self._unlist(entry)
            elif self.path_of(entry).stat().st_size != entry.served.size:
                self.set_aside(entry, "its length has changed")
            else:
                self.entries.append(entry)
            unlisted.discard(entry.file)
        found = filter(None, map(self._read_unlisted, unlisted))
        for each in sorted(found, key=lambda each: each.served.saved):
            number = max((it.number for it in self.entries if it.run_id == each.run_id), default=0) + 1
            self.entries.append(entry := each._replace(number=number))
            with contextlib.suppress(OSError):  # a full disk must not keep the seed from starting
                self._list(entry)

    def _read_unlisted(self, name: str) -> Entry | None:
        try:
            with contextlib.closing(SnapshotFile.open(self._snapshots / name)) as file:
                return Entry(name, file.label.run_id, 0, file.served)
        except (DamagedError, OSError) as error:
            logger.warning("%s can't be read, and won't be served: %s", self._snapshots / name, error)
            return None


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _migrate(database: sqlite3.Connection, wanted: int) -> None:
    if (version := _version(database)) < wanted:
        with database:
            steps = "".join(_MIGRATIONS[version:wanted])
            database.executescript(f"BEGIN; {steps} PRAGMA user_version = {wanted}; COMMIT;")


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _open_private(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


@contextlib.contextmanager
def open_folder(path: Path) -> Iterator[Folder]:
    """It is made if it is missing. Raises FolderRefusedError and OSError."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not any(path.iterdir()):
        with contextlib.suppress(PermissionError):  # a mounted volume may be somebody else's. Its files are private
            path.chmod(0o700)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, lock := _open_private(path / "lock"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FolderRefusedError(f"another seed is using {path}. Stop it, or choose another --data-dir") from None
        os.close(_open_private(path / DATABASE))  # SQLite's own would be for all to read
        try:
            database = sqlite3.connect(path / DATABASE, check_same_thread=False)
            stack.callback(database.close)
            if (version := _version(database)) > VERSION:
                raise FolderRefusedError(
                    f"{path} is a seed's folder of version {version}, and this p2pavg reads {VERSION}. Use the later "
                    "release that wrote it, or another --data-dir"
                )
            _migrate(database, _LEAST_VERSION)
            folder = Folder(path, database)
            with contextlib.suppress(sqlite3.OperationalError):  # a full disk: it is tried again with each history
                _migrate(database, VERSION)
        except (sqlite3.Error, ProtocolError) as error:
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")):
                raise OSError(None, f"SQLite says {error}") from None
            raise FolderRefusedError(
                f"{path / DATABASE} can't be read: {error}. Move it away, and the seed lists its snapshots anew. "
                "Unless a peer that is running still has them, revoke your former guests again"
            ) from None
        folder._tidy()
        yield folder

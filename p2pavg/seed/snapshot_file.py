"""A snapshot on disk: both parts of a run's state as they travel, written and read a frame at a time.

Format 1 is the line `MAGIC`, a `Label`, the shared state's `Manifest` and its bytes, and then those of the own part.
The label and the manifests are msgpack, each behind its length in 8 bytes, big-endian. Each manifest has the checksum
of its part, so a file says all that is needed to list and check it.

No file is mapped, so the seed's memory doesn't grow with the state, and a full disk is an error and not a signal.

Whatever isn't async here blocks, and is for a worker thread.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from p2pavg.errors import ProtocolError, RemoteError
from p2pavg.net import values, wire
from p2pavg.net.host.environment import Environment
from p2pavg.run.header import Header, read_header, weights_metadata
from p2pavg.run.keeping.messages import Served
from p2pavg.run.lineage import Lineage
from p2pavg.run.messages import Metrics
from p2pavg.run.record import RunId
from p2pavg.state.snapshot import Content, Manifest

MAGIC = b"p2pavg snapshot 1\n"
LENGTH_BYTES = 8
CHUNK_BYTES = 1 << 20


class DamagedError(ProtocolError):
    """A snapshot's file isn't as it was written."""


class Label(wire.Message, frozen=True):
    run_id: RunId
    saved: wire.Finite  # the time of day
    metrics: Metrics


class SnapshotFile:
    """An open one. Its methods raise DamagedError and OSError."""

    label: Label
    header: Header

    def __init__(self, descriptor: int) -> None:
        self.manifests: list[Manifest] = []
        self.starts: list[int] = []  # of each part's bytes
        self.size = 0  # up to the end of its last whole part
        self._descriptor: int | None = descriptor

    @classmethod
    def open(cls, path: Path) -> SnapshotFile:
        """It checks all but the checksums."""
        with contextlib.ExitStack() as on_failure:
            on_failure.callback((file := cls(os.open(path, os.O_RDONLY))).close)
            try:
                file._read_outline()
            except ProtocolError as error:
                raise DamagedError(str(error)) from None
            on_failure.pop_all()
        return file

    @classmethod
    def create(cls, path: Path, label: Label) -> SnapshotFile:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback((file := cls(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))).close)
            file.label, file.size = label, file.write(0, MAGIC + _with_length(label))
            on_failure.pop_all()
        return file

    def _read_outline(self) -> None:
        if self.read(0, len(MAGIC)) != MAGIC:
            raise DamagedError("it doesn't begin as a snapshot does")
        self.size = len(MAGIC)
        self.label = wire.decode(self._read_next(), Label)
        for _ in range(2):
            self.accept(wire.decode(self._read_next(), Manifest), self.size)
        if self.size != os.fstat(self._open).st_size:
            raise DamagedError("it has another length than its manifests say")

    def _read_next(self) -> bytes:
        if (length := int.from_bytes(self.read(self.size, LENGTH_BYTES))) > wire.MAX_MESSAGE:
            raise DamagedError("it has an impossible length")
        self.size += LENGTH_BYTES + length
        return self.read(self.size - length, length)

    def begin(self, manifest: Manifest) -> int:
        """The next part, in place of any that wasn't accepted. Return where its bytes go."""
        os.ftruncate(self._open, self.size)
        return self.write(self.size, _with_length(manifest))

    def accept(self, manifest: Manifest, start: int) -> None:
        if not self.manifests:
            self.header = read_header(manifest)
        self.manifests.append(manifest)
        self.starts.append(start)
        self.size = start + manifest.size

    @property
    def served(self) -> Served:
        held = self.header.held.child if self.header.held else None
        return Served(self.header.lineage, held, self.label.metrics, self.size, self.label.saved)

    @property
    def _open(self) -> int:
        if self._descriptor is None:
            raise OSError(errno.EBADF, "the snapshot has been closed")
        return self._descriptor

    def read(self, offset: int, size: int) -> bytes:
        if len(data := os.pread(self._open, size, min(offset, sys.maxsize - size))) < size:
            raise DamagedError("it is cut short")
        return data

    def write(self, offset: int, data: bytes | memoryview) -> int:
        """Return where it ends."""
        rest = memoryview(data)
        while rest:  # a disk that fills up takes a part, and refuses only the next call
            written = os.pwrite(self._open, rest, offset)
            rest, offset = rest[written:], offset + written
        return offset

    def sync(self) -> None:
        os.fsync(self._open)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _with_length(message: wire.Message) -> bytes:
    data = wire.encode(message)
    return len(data).to_bytes(LENGTH_BYTES) + data


class Part(Content):
    """One part of a file, or the weights at the start of the first."""

    def __init__(self, env: Environment, file: SnapshotFile, manifest: Manifest, start: int) -> None:
        self.manifest, self.start = manifest, start
        self._env, self._file = env, file

    async def read(self, span: range) -> memoryview:
        try:
            return memoryview(await self._env.compute(math.inf, self._file.read, self.start + span.start, len(span)))
        except OSError as error:
            raise RemoteError(f"its snapshot can't be read: {error.strerror}") from None

    async def write(self, span: range, fill: Callable[[memoryview], Awaitable[None]]) -> None:
        await fill(buffer := memoryview(bytearray(len(span))))
        await self._env.compute(math.inf, self._file.write, self.start + span.start, buffer)

    def chunks(self) -> Iterator[memoryview]:
        size = self.manifest.size
        for offset in range(0, size, CHUNK_BYTES):
            yield memoryview(self._file.read(self.start + offset, min(CHUNK_BYTES, size - offset)))

    def close(self) -> None:
        self._file.close()


def open_part(
    env: Environment, path: Path, *, own: bool, weights_only: bool = False, start: Lineage | None = None
) -> Part:
    """Once it has been found to match its checksum. With the shared state, the own part must too.

    With `start` it is that of a later generation, which has these weights, and no round that was held beside them.
    """
    with contextlib.ExitStack() as on_failure:
        on_failure.callback((file := SnapshotFile.open(path)).close)
        parts = [Part(env, file, *each) for each in zip(file.manifests, file.starts, strict=True)][own:]
        if any(each.compute_checksum() != each.manifest.checksum for each in parts):
            raise DamagedError("it doesn't match its checksum")
        part, header = parts[0], replace(file.header, lineage=start, held=None) if start else file.header
        if (weights_only or start) and not own:
            if weights_only:
                manifest = Manifest(b"", weights_metadata(header), part.manifest.layouts[: header.weights])
            else:
                _, *rest = values.unpack(part.manifest.metadata)
                manifest = Manifest(b"", values.pack((wire.encode(header), *rest)), part.manifest.layouts)
            checksum = Part(env, file, manifest, part.start).compute_checksum()
            part = Part(env, file, replace(manifest, checksum=checksum), part.start)
        on_failure.pop_all()
    return part

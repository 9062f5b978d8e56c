"""A state as a manifest and bytes. What the bytes mean is for those who serve and download them to know."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec

from p2pavg.net import wire
from p2pavg.net.wire import Count, Message, Name

MAX_METADATA = 16 << 20
Checksum = Annotated[bytes, msgspec.Meta(max_length=32)]


class Layout(Message, frozen=True):
    dtype: Name
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]
    codec: Name
    size: Count  # of its buffer


class Manifest(Message, frozen=True):
    checksum: Checksum  # of all the rest, and of the buffers
    metadata: Annotated[bytes, msgspec.Meta(max_length=MAX_METADATA)]
    layouts: tuple[Layout, ...]

    @property
    def size(self) -> int:
        return sum(layout.size for layout in self.layouts)


@dataclass(frozen=True, eq=False)
class Snapshot:
    manifest: Manifest
    buffers: Sequence[memoryview]  # one for each layout, on both ends, since a frame has to fit in one

    def between(self, start: int, stop: int) -> Iterator[memoryview]:
        """The bytes `start:stop` of all the buffers in a row. Donors and downloads reach them in no other way."""
        for buffer in self.buffers:
            if stop <= 0:
                return
            if part := buffer[max(start, 0) : stop]:
                yield part
            start, stop = start - len(buffer), stop - len(buffer)

    def compute_checksum(self) -> bytes:
        """It reads every byte, so it is for a worker thread."""
        digest = hashlib.sha256(wire.encode((self.manifest.metadata, self.manifest.layouts)))
        for buffer in self.between(0, self.manifest.size):
            digest.update(buffer)
        return digest.digest()

    def seal(self) -> Snapshot:
        return Snapshot(msgspec.structs.replace(self.manifest, checksum=self.compute_checksum()), self.buffers)

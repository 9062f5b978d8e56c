"""A state as a manifest and bytes. What the bytes mean is for those who serve and download them to know."""

from __future__ import annotations

import bisect
import functools
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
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


class Content(ABC):
    """A manifest's bytes, in memory or in a file. They count from 0, through all its buffers in a row."""

    manifest: Manifest

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(layout.size for layout in self.manifest.layouts)]

    def spans(self, piece: range) -> Iterator[range]:
        """Cut where a buffer ends, on both ends of a download alike, since a frame has to fit in one."""
        while piece:
            size = self._starts[bisect.bisect_right(self._starts, piece.start)] - piece.start
            yield piece[:size]
            piece = piece[size:]

    @abstractmethod
    async def read(self, span: range) -> memoryview: ...

    @abstractmethod
    async def write(self, span: range, fill: Callable[[memoryview], Awaitable[None]]) -> None:
        """`fill` puts those bytes into the buffer that it is given."""

    @abstractmethod
    def chunks(self) -> Iterable[memoryview]:
        """All the bytes, for a worker thread."""

    def compute_checksum(self) -> bytes:
        """It reads every byte, so it is for a worker thread."""
        digest = hashlib.sha256(wire.encode((self.manifest.metadata, self.manifest.layouts)))
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.digest()

    def close(self) -> None:  # noqa: B027 - memory needs nothing
        """A donor calls this once no download needs it."""


@dataclass(frozen=True, eq=False)
class Snapshot(Content):
    """In memory."""

    manifest: Manifest
    buffers: Sequence[memoryview]  # one for each layout

    def _view(self, span: range) -> memoryview:
        index = bisect.bisect_right(self._starts, span.start) - 1
        return self.buffers[index][span.start - self._starts[index] : span.stop - self._starts[index]]

    async def read(self, span: range) -> memoryview:
        return self._view(span)

    async def write(self, span: range, fill: Callable[[memoryview], Awaitable[None]]) -> None:
        await fill(self._view(span))

    def chunks(self) -> Iterable[memoryview]:
        return self.buffers

    def seal(self) -> Snapshot:
        return Snapshot(msgspec.structs.replace(self.manifest, checksum=self.compute_checksum()), self.buffers)

"""Lists of tensors of which every rank keeps its part, and which the first reads and writes as if they were whole."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from p2pavg.averaging.snapshots import bytes_of
from p2pavg.optim.replica.spread import Spread
from p2pavg.optim.site.crew import Crew
from p2pavg.optim.site.tensors import are_finite

PORTION_BYTES = 1 << 20


class Place(NamedTuple):
    """A tensor that is cut like a parameter, or like its piece in one fragment."""

    parameter: int
    state: str = ""  # its name, if it is the optimizer's
    fragment: int | None = None


class _Segment(NamedTuple):
    rank: int
    start: int  # in the parameter
    stop: int
    local: int  # where it starts in the rank's own values of that parameter
    fragment: int


def form(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """It takes no memory."""
    return torch.zeros((), dtype=dtype, device="cpu").expand(tuple(shape))


class Store:
    def __init__(self, crew: Crew, spread: Spread, forms: Sequence[torch.Tensor]) -> None:
        self.kept: dict[int, list[torch.Tensor]] = {}  # this rank's flat parts, by the number of their list
        self._crew, self._spread, self._forms, self._numbers = crew, spread, forms, itertools.count()
        crew.offer(self._allocate_here, self._read_here, self._write_here, self._check_here, self._drop_here)

    @functools.cached_property
    def _segments(self) -> dict[int, list[_Segment]]:
        """Of each parameter, in its order."""
        spread, found = self._spread, defaultdict(list)
        own = [spread.local(rank, len(self._forms))[0] for rank in range(spread.ranks)]
        for fragment, cut in enumerate(spread.cuts):
            for rank, pieces in enumerate(cut):
                for piece, local in zip(pieces, own[rank][fragment], strict=True):
                    found[piece.parameter].append(_Segment(rank, piece.start, piece.stop, local.start, fragment))
        return found

    def _locate(self, place: Place) -> list[_Segment]:
        segments = self._segments[place.parameter]
        if place.fragment is None:
            return segments
        own = [each for each in segments if each.fragment == place.fragment]
        return [each._replace(start=each.start - own[0].start, stop=each.stop - own[0].start, local=0) for each in own]

    def form_of(self, place: Place) -> torch.Tensor:
        like, size = self._forms[place.parameter], self._locate(place)[-1].stop
        return like if size == like.numel() else form([size], like.dtype)

    def places_in(self, fragment: int) -> list[Place]:
        return [Place(piece.parameter, fragment=fragment) for piece in self._spread.fragments[fragment]]

    def reserve(self, places: Sequence[Place]) -> Scattered:
        """The caller has every rank put its parts into `kept`. They are dropped with the result."""
        scattered = Scattered(self, next(self._numbers), places)
        weakref.finalize(scattered, self._drop, scattered.number).atexit = False
        return scattered

    def allocate(self, places: Sequence[Place]) -> Scattered:
        scattered, sizes = self.reserve(places), [[0] * len(places) for _ in range(self._spread.ranks)]
        for index, place in enumerate(places):
            for each in self._locate(place):
                sizes[each.rank][index] += each.stop - each.start
        dtypes = [self._forms[place.parameter].dtype for place in places]
        self._crew.on_workers(self._allocate_here, {r: (scattered.number, own, dtypes) for r, own in enumerate(sizes)})
        return scattered

    def _allocate_here(self, number: int, sizes: Sequence[int], dtypes: Sequence[torch.dtype]) -> None:
        self.kept[number] = [torch.empty(n, dtype=dtype, device="cpu") for n, dtype in zip(sizes, dtypes, strict=True)]

    def _portions(self, place: Place, span: range) -> Iterator[tuple[int, int, range]]:
        """Each with its rank, and where it starts in that one's part. All count bytes."""
        width = self._forms[place.parameter].itemsize
        for each in self._locate(place):
            own = range(max(span.start, each.start * width), min(span.stop, each.stop * width))
            for start in own[::PORTION_BYTES]:
                yield each.rank, start + (each.local - each.start) * width, own[start - own.start :][:PORTION_BYTES]

    def _read_here(self, number: int, index: int, start: int, size: int) -> Any:
        return np.asarray(bytes_of(self.kept[number][index])[start : start + size])

    def _write_here(self, number: int, index: int, start: int, data: Any) -> None:
        bytes_of(self.kept[number][index])[start : start + len(data)] = data.data

    def _check_here(self, number: int) -> bool:
        return are_finite(self.kept[number])

    def _drop(self, number: int) -> None:
        self._drop_here(number)
        self._crew.tell_workers(self._drop_here, number)

    def _drop_here(self, number: int) -> None:
        self.kept.pop(number, None)


class Scattered:
    """On the first rank, but not on its network thread. Spans count a whole tensor's bytes. It raises RankError."""

    def __init__(self, store: Store, number: int, places: Sequence[Place]) -> None:
        self._store, self._crew, self.number, self.places = store, store._crew, number, places

    def read(self, index: int, span: range | None = None) -> Iterator[memoryview]:
        store, place = self._store, self.places[index]
        for rank, start, portion in store._portions(place, span or range(store.form_of(place).nbytes)):
            yield self._crew.on_workers(store._read_here, {rank: (self.number, index, start, len(portion))})[0].data

    def write(self, index: int, first: int, data: memoryview) -> None:
        for rank, start, portion in self._store._portions(self.places[index], range(first, first + len(data))):
            part = np.asarray(data[portion.start - first : portion.stop - first])
            self._crew.on_workers(self._store._write_here, {rank: (self.number, index, start, part)})

    def is_finite(self) -> bool:
        return all(self._crew.on_all_workers(self._store._check_here, self.number))

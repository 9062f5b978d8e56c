"""An order of the data for each slot, in which a peer goes on from where the run's ledger says that its slot is."""

from __future__ import annotations

import hashlib
import numbers
from collections.abc import Iterator

import xxhash
from torch.utils.data import Sampler

from p2pavg.arguments import check_count
from p2pavg.optim.base import SwarmOptimizer

ROUNDS = 8
MAX_LENGTH = 2**62


def shuffled(index: int, length: int, key: int) -> int:
    """Item `index` of a permutation of `range(length)`, with no table, and the same under any release of torch.

    It is a Feistel network over the next power of four, which is walked until it lands in range.
    """
    half = max(-(-(length - 1).bit_length() // 2), 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(ROUNDS):
            left, right = right, left ^ (xxhash.xxh3_64_intdigest((right << 8 | turn).to_bytes(8), key) & mask)
        if (index := left << half | right) < length:
            return index


class SlotSampler(Sampler[int]):
    """Endless indices below `length`, reshuffled for each pass. One index is one of the optimizer's samples.

    With `shards`, slot s reads only the indices that equal s modulo `shards`. A site's ranks take turns. It takes the
    run's state before its first index, so every rank has to start iterating at the same point.
    """

    def __init__(self, optimizer: SwarmOptimizer, length: int, seed: int = 0, shards: int = 1) -> None:
        if not isinstance(optimizer, SwarmOptimizer):
            raise TypeError(f"optimizer must be a p2pavg DiLoCoOptimizer or Optimizer, not {type(optimizer).__name__}")
        if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
            raise TypeError(f"seed must be an integer, not {type(seed).__name__}")
        self._optimizer: SwarmOptimizer = optimizer
        self._seed: int = int(seed)
        self._length: int = check_count("length", length, MAX_LENGTH)
        self._shards: int = check_count("shards", shards)
        if self._shards > self._length:
            raise ValueError(f"shards={self._shards} would leave a slot with none of the {self._length} samples")

    def __iter__(self) -> Iterator[int]:
        optimizer, stepper = self._optimizer, self._optimizer._stepper
        while True:
            optimizer.load_state_from_peers()
            slot, position, sought = optimizer.slot, stepper.position, (stepper.adoptions, stepper.loads)
            start = position.ledger.samples_of(slot) + position.uncounted.samples
            for index in self._order(slot, start + stepper.site.rank, stepper.site.size):
                yield index
                if (stepper.adoptions, stepper.loads) != sought or optimizer.slot != slot:
                    break

    def _order(self, slot: int, place: int, stride: int) -> Iterator[int]:
        part = range(slot % self._shards, self._length, self._shards)
        while True:
            passes, first = divmod(place, len(part))
            key = int.from_bytes(hashlib.sha256(f"{self._seed} {slot} {passes}".encode()).digest()[:8])
            for index in (places := range(first, len(part), stride)):
                yield part[shuffled(index, len(part), key)]
            place += len(places) * stride

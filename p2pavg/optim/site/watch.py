"""Finds which of a model's extras have changed on this rank.

torch's count of writes misses batch norm's kernels and all that goes through `.data`, so this goes by digests. To hash
a frozen base model in every round would be slow. A frozen parameter is hashed if a sample of it or its count has
changed, and otherwise in its turn.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch

from p2pavg.internals.torch import count_writes
from p2pavg.optim.site import tensors
from p2pavg.optim.site.model import Model

TURN_BYTES = 16 << 20  # for each look


def _mark(tensor: torch.Tensor) -> object:
    own = tensors.local_part(tensor) if tensors.is_sharded(tensor) else tensor
    return count_writes(tensor), tensors.fingerprint(tensors.contents(own))


class Watch:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._expected: dict[str, bytes] = {}  # while the model has the run's value
        self._seen: dict[str, tuple[object, bytes]] = {}  # a mark and a digest, the longest unhashed first

    def _hash(self, name: str) -> bytes:
        slot = self._model.extras[name]
        digest = tensors.digest_of(tensor := slot.get())
        if tensor is not None and slot.parameter is not None:
            self._seen.pop(name, None)
            self._seen[name] = _mark(tensor), digest
        return digest

    def accept(self, names: Iterable[str]) -> None:
        """The model now has the run's values of these."""
        self._expected |= {name: self._hash(name) for name in names}

    def distrust(self) -> None:
        """The next look hashes all."""
        self._seen = {}

    def expect(self, name: str, digest: bytes) -> None:
        self._expected[name] = digest

    def digest(self, name: str) -> bytes:
        """Without a hash, if it seems to be as it was."""
        tensor, (mark, digest) = self._model.extras[name].get(), self._seen.get(name, (None, b""))
        return digest if mark and tensor is not None and mark == _mark(tensor) else self._hash(name)

    def changed(self, names: Collection[str], moving: Collection[str]) -> dict[str, bytes]:
        """With their digests. Those that are known to move are always hashed."""
        self._model.refresh()
        due, room = set(moving), TURN_BYTES
        for name in list(self._seen):
            has_turn = room > 0 and name in names and name not in due
            if has_turn and (tensor := self._model.extras[name].get()) is not None:
                due.add(name)
                room -= tensor.numel() * tensor.itemsize
        digests = {name: self._hash(name) if name in due else self.digest(name) for name in names}
        return {name: digest for name, digest in digests.items() if digest and digest != self._expected.get(name)}

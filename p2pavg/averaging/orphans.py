"""Notices tensors that their owner has replaced, as `zero_grad()` does with gradients."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from p2pavg.internals.torch import check, count_holders, count_writes


class Orphans:
    """Neither sign is enough: a view may be dropped, and the same values may be averaged twice."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        check()
        self._tensors = tensors
        self._holders = [count_holders(each) for each in tensors]
        self._versions: list[int | None] = [None] * len(tensors)

    def find(self) -> int | None:
        """The index of one that has lost a holder, and wasn't written since the last call. It reports only once."""
        before, self._versions = self._versions, [count_writes(each) for each in self._tensors]
        for index, (tensor, old, new) in enumerate(zip(self._tensors, before, self._versions, strict=False)):
            if old is not None and old == new and count_holders(tensor) < self._holders[index]:
                self._tensors = ()
                return index
        return None

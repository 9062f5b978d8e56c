"""A replica's buffers for one fragment, and behind them the extras, as what a round averages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from p2pavg import _native
from p2pavg.allreduce.tensors.payload import Payload

Staged = Sequence[_native.Coded]  # each piece's mean, where its round has left it. It is valid until the next round


class UpdatePayload(Payload):
    """With `leaves_staged`, which is only for host memory, the buffers don't get the mean, and `take_staged` has it."""

    def __init__(self, *given: Any, buffers: int, leaves_staged: bool) -> None:
        super().__init__(*given)
        self._buffers, self._leaves_staged = buffers, leaves_staged
        self._first_checked = buffers  # an update with a NaN has no norm, and so no weight
        self._staged: Staged = ()

    def apply(self, staged: memoryview, alpha: float) -> None:
        if not self._leaves_staged:
            super().apply(staged, alpha)
            return
        self._staged = [_native.Coded(self._layout, index, staged) for index in range(self._buffers)]
        for holder in self._holders:
            holder.bound().apply(staged, alpha, self._buffers)

    def take_staged(self) -> Staged:
        staged, self._staged = self._staged, ()
        return staged

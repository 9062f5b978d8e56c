"""The memory of a round: where its mean is staged, and where its lanes' buffers come from."""

from __future__ import annotations

import numpy as np

from p2pavg.allreduce.tensors.payload import Payload


def _allocate(size: int) -> memoryview:
    """Pages that are never written cost no memory. numpy asks for huge ones, which make loans a quarter cheaper."""
    return memoryview(np.empty(size, np.uint8).data)


class Scratch:
    """Is kept from round to round, since fresh pages cost more than what is done in them.

    Rounds over different payloads share it, so it has the size of the largest.
    """

    def __init__(self) -> None:
        self._mean = self._buffers = _allocate(0)
        self._payload: Payload | None = None

    def lay_out(self, payload: Payload) -> memoryview:
        """The room for this payload's mean. All that was handed out before is void."""
        if self._payload is not None and self._payload is not payload:
            self._payload.release()
        self._payload, size = payload, payload.offsets[-1]
        if size > len(self._mean):
            self._mean = _allocate(size)
        return self._mean[:size]

    def buffers(self, size: int) -> memoryview:
        """The room for a round's windows and sealed frames."""
        if size > len(self._buffers):
            self._buffers = _allocate(size)
        return self._buffers[:size]

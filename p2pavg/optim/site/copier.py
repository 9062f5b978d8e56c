"""Copies between a model's devices and host memory.

With pinned host memory they run on a side stream of the model's own device, so its stream only waits for the values
that it needs. Nothing here synchronizes a whole device.
"""

from __future__ import annotations

import torch


class Copier:
    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def _side_stream(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        return self._streams[device]

    def copy_out(self, source: torch.Tensor, host: torch.Tensor) -> None:
        """`host` may be read after `wait`. `source` may change at once."""
        if not (source.is_cuda and host.is_pinned()):
            host.copy_(source)
            return
        staged = source.to(host.dtype, copy=True, memory_format=torch.contiguous_format)
        side = self._side_stream(source.device)
        side.wait_stream(torch.cuda.current_stream(source.device))
        with torch.cuda.stream(side):
            host.copy_(staged, non_blocking=True)
        staged.record_stream(side)

    def bring(self, host: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Its values on `device`, for that device's current stream. `host` may change after `wait`."""
        if not (device.type == "cuda" and host.is_cpu and host.is_pinned()):
            return host.to(device)
        side, current = self._side_stream(device), torch.cuda.current_stream(device)
        with torch.cuda.stream(side):
            staged = host.to(device, non_blocking=True)
        current.wait_stream(side)
        staged.record_stream(current)
        return staged

    def wait(self) -> None:
        """Any thread may call it."""
        for stream in list(self._streams.values()):
            stream.synchronize()

"""Copies between a model's devices and host memory.

With pinned host memory they are queued on the trainer's own stream, and the host goes on. So they are in order with
the model's steps, and the device holds nothing for them beyond the piece that is being copied.
"""

from __future__ import annotations

import mmap
import weakref
from typing import Any

import numpy as np
import torch

from p2pavg.allreduce.tensors.torch_bridge import past_captures

_MAPPED_BYTES = 128 << 10
_PORTABLE = 1  # cudaHostRegisterPortable: for all devices


def scratch(size: int) -> Any:
    """Bytes in a numpy array. malloc would keep blocks of a few megabytes that come and go, in every thread's heap."""
    if size < _MAPPED_BYTES:
        return np.empty(size, np.uint8)
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)


def pinned_empty(size: int, dtype: torch.dtype) -> torch.Tensor:
    """torch's own pinned memory is rounded up to a power of two, and never given back."""
    if not size:
        return torch.empty(0, dtype=dtype, device="cpu")
    pages = mmap.mmap(-1, size * dtype.itemsize)  # shared, so that no data loader's fork makes them copy-on-write
    memory = np.frombuffer(pages, np.uint8)  # which lives as long as any view of the tensor
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    torch.cuda.check_error(runtime.cudaHostRegister(memory.ctypes.data, memory.nbytes, _PORTABLE))
    weakref.finalize(memory, _unpin, runtime, memory.ctypes.data, pages).atexit = False
    return torch.from_numpy(memory).view(dtype)


def _unpin(runtime: Any, address: int, pages: mmap.mmap) -> None:
    """It is given the pages so that they outlive this."""
    with past_captures():
        runtime.cudaHostUnregister(address)


class Copier:
    def __init__(self) -> None:
        self._queued: dict[torch.cuda.Stream, torch.cuda.Event] = {}  # behind the last copy on each

    def copy_out(self, source: torch.Tensor, host: torch.Tensor) -> None:
        """`host` may be read after `wait`. `source` may change at once."""
        if source.is_cuda and host.is_pinned():
            host.copy_(source, non_blocking=True)
            self._note(source.device)
        else:
            host.copy_(source)

    def bring(self, host: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Its values on `device`, for that device's current stream. `host` may change after `wait`."""
        if not (device.type == "cuda" and host.is_cpu and host.is_pinned()):
            return host.to(device)
        brought = host.to(device, non_blocking=True)
        self._note(device)
        return brought

    def _note(self, device: torch.device) -> None:
        stream = torch.cuda.current_stream(device)
        self._queued = self._queued | {stream: stream.record_event()}

    def wait(self) -> None:
        """Any thread may call it, since it waits only for events, and in a way that no graph's capture notices."""
        for event in self._queued.values():
            with past_captures():
                event.synchronize()

"""How torch's dtypes, tensors and streams are handed to the native code, which doesn't know torch, and to workers.

Nothing waits for a whole CUDA device, which would break any graph that another thread is capturing. A worker works
*aside*: on a stream of ours, behind what the user's threads have marked.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.utils.dlpack

from p2pavg import _native
from p2pavg._native import Format

DTYPE_FORMATS = {
    torch.float32: Format.FLOAT32,
    torch.float64: Format.FLOAT64,
    torch.float16: Format.FLOAT16,
    torch.bfloat16: Format.BFLOAT16,
}
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_streams: dict[torch.device, torch.cuda.Stream] = {}


def export(tensor: torch.Tensor) -> object:
    """A DLPack capsule. It is of a detached alias, which keeps the storage alive if the user replaces `.data`."""
    return torch.utils.dlpack.to_dlpack(tensor.detach())  # type: ignore[attr-defined]  # public, but not in __all__


def mark_current_stream(engine: _native.Engine, device: torch.device) -> None:
    if device.type == "cuda":
        engine.mark(torch.cuda.current_stream(device).cuda_stream)


def can_work_aside(device: torch.device) -> bool:
    return device.type == "cuda"


def _own_stream(device: torch.device) -> torch.cuda.Stream:
    if device not in _streams:
        # torch deals its streams out in turn, from a pool for each priority, and captures on those of the usual one.
        _streams.setdefault(device, torch.cuda.Stream(device, priority=-1))  # type: ignore[no-untyped-call]
    return _streams[device]


def mark_aside(device: torch.device) -> None:
    """Orders later work aside after that which is now queued on the calling thread's stream."""
    if can_work_aside(device):
        _own_stream(device).wait_stream(torch.cuda.current_stream(device))


@contextlib.contextmanager
def aside(devices: Iterable[torch.device]) -> Iterator[None]:
    """For blocking copies on a worker. Other devices than CUDA's have one queue, which orders them anyway."""
    with contextlib.ExitStack() as stack:
        for device in filter(can_work_aside, set(devices)):
            stack.enter_context(past_captures())
            # Without the first, the second would open a context on a worker's own device, which is GPU 0.
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.cuda.stream(_own_stream(device)))
        yield


@functools.cache
def _capture_mode_exchange() -> Callable[[object], object]:
    """torch doesn't offer it. Without NVIDIA's driver it does nothing, which is enough for torch.compile's captures."""
    try:
        return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    except OSError:
        return lambda _: None


@contextlib.contextmanager
def past_captures() -> Iterator[None]:
    """By default one thread's capture forbids all other threads to wait for a stream, and is broken if they do."""
    exchange, mode = _capture_mode_exchange(), ctypes.c_int(_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))

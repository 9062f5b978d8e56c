"""How torch's dtypes, tensors and streams are handed to the native code, which doesn't know torch."""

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


def export(tensor: torch.Tensor) -> object:
    """A DLPack capsule. It is of a detached alias, which keeps the storage alive if the user replaces `.data`."""
    return torch.utils.dlpack.to_dlpack(tensor.detach())  # type: ignore[attr-defined]  # public, but not in __all__


def mark_current_stream(engine: _native.Engine, device: torch.device) -> None:
    if device.type == "cuda":
        engine.mark(torch.cuda.current_stream(device).cuda_stream)


def wait_for_device(device: torch.device) -> None:
    """Wait for all that is queued on `device`, from any thread, and touch no other device."""
    if device.type == "cuda":
        # torch.accelerator's then opens a context on this thread's own device, which on a worker is GPU 0.
        torch.cuda.synchronize(device)
    elif device.type != "cpu":
        torch.accelerator.synchronize(device)

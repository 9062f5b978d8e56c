"""Which native engine works on which device."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from p2pavg import _native
from p2pavg.allreduce.tensors.self_check import check_engine

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")
CUDA_LIBRARY = Path(_native.__file__).with_name("libp2pavg_cuda.so")


class Backend(NamedTuple):
    name: str
    engine: _native.Engine
    device: torch.device
    copies: bool = False  # the engine can't reach the device, and works on copies in host memory


@functools.cache
def backend_for(device: torch.device) -> Backend:
    """One for each device and process, so an accelerator is checked, and warned about, once."""
    if device.type == "cuda" and os.environ.get("P2PAVG_CUDA", "").strip().lower() in ("off", "0", "false", "no"):
        logger.info("P2PAVG_CUDA is off, so averaging on %s will use torch copies and the CPU", device)
        return _through_copies(device)
    if device.type != "cpu":
        return checked_backend(device, open_cuda_pipeline)
    variant = _native.CpuEngine.variants()[0]
    return Backend(variant, _native.CpuEngine(variant), device)


def checked_backend(device: torch.device, open_engine: Callable[[torch.device], _native.Engine]) -> Backend:
    """The device's own engine if it gives the CPU's bits, and otherwise torch copies."""
    try:
        engine = open_engine(device)
        check_engine(engine, device)
    except (RuntimeError, ValueError) as error:
        logger.warning(
            "Averaging on %s will use torch copies and the CPU, which is slower and keeps a copy of the tensors "
            "in host memory: %s",
            device,
            error,
        )
        return _through_copies(device)
    return Backend(device.type, engine, device)


def _through_copies(device: torch.device) -> Backend:
    host = backend_for(CPU)
    return Backend(f"{host.name} through copies", host.engine, device, copies=True)


def open_cuda_pipeline(device: torch.device) -> _native.Engine:
    if device.type != "cuda" or torch.version.hip:
        raise RuntimeError("p2pavg has device kernels for NVIDIA GPUs only")
    if not CUDA_LIBRARY.exists():
        raise RuntimeError("p2pavg was built without its CUDA library. Reinstall it with nvcc and P2PAVG_CUDA=ON")
    return _native.cuda_pipeline(str(CUDA_LIBRARY), device.index)


def choose_reduce_device(wanted: torch.device | str | int | None, tensors: Sequence[torch.Tensor]) -> torch.device:
    """By default, the device that has the most of the tensors' values."""
    if wanted is not None:
        return _resolve(wanted)
    sizes: dict[torch.device, int] = {}
    for tensor in tensors:
        sizes[tensor.device] = sizes.get(tensor.device, 0) + tensor.numel()
    return max(sizes, key=sizes.__getitem__, default=CPU)


def _resolve(wanted: torch.device | str | int) -> torch.device:
    try:
        device = torch.device("cuda", wanted) if isinstance(wanted, int) else torch.device(wanted)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"reduce_device={wanted!r} is not a device") from error
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        raise ValueError(f"reduce_device must be the CPU or a CUDA device, not {device}")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"reduce_device is {device}, but torch sees {count} CUDA devices")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)

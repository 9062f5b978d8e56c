"""Which native engine works on which device.

A device's engine is compared with the CPU's, bit for bit, before any user's tensor is trusted to it.
"""

import functools
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from p2pavg import _native
from p2pavg._native import Format
from p2pavg.allreduce.tensors.torch_bridge import DTYPE_FORMATS, export, mark_current_stream

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")
CUDA_LIBRARY = Path(_native.__file__).with_name("libp2pavg_cuda.so")
_LOSSY_FORMATS = [wire for wire in Format if wire not in (Format.FLOAT32, Format.FLOAT64)]
_VALUES_TO_FILL_THE_RING = 1 << 20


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
        _check_engine(engine, device)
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


def _check_engine(engine: _native.Engine, device: torch.device) -> None:
    """Raises RuntimeError, naming the first operation that differs."""
    expected = _exercise(_native.CpuEngine(_native.CpuEngine.variants()[0]), CPU)
    for (operation, result), (_, wanted) in zip(_exercise(engine, device), expected, strict=True):
        if result != wanted:
            raise RuntimeError(f"its self-check failed: {operation} differs from the CPU kernel's")


def _samples(seed: int) -> list[tuple[torch.Tensor, Format]]:
    """Every dtype in every format: ordinary, tiny, huge and constant blocks, and a short one at an odd offset."""
    generator = torch.Generator("cpu").manual_seed(seed)

    def noise(*shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu") * 2 - 1

    samples = [(noise(_VALUES_TO_FILL_THE_RING).float(), Format.FLOAT32)]
    for dtype, plain in DTYPE_FORMATS.items():
        info = torch.finfo(dtype)
        rows = [noise(1024), noise(1024) * info.tiny, noise(1024) * info.max, noise(1).expand(1024), noise(35)]
        samples += [(torch.cat(rows).to(dtype), wire) for wire in (plain, *_LOSSY_FORMATS)]
        samples.append((noise(37, 41).to(dtype).t(), Format.UNIFORM8))
    return samples


def _exercise(engine: _native.Engine, device: torch.device) -> Iterator[tuple[str, object]]:
    samples = _samples(seed=0)
    layout = _native.Layout([(x.numel(), DTYPE_FORMATS[x.dtype], wire) for x, wire in samples], 0)
    chunks, size = len(layout.offsets) - 1, layout.offsets[-1]

    def bind(tensors: list[torch.Tensor]) -> _native.Bound:
        mark_current_stream(engine, device)
        return _native.Bound(engine, layout, [export(tensor) for tensor in tensors])

    def encode(bound: _native.Bound) -> memoryview:
        scratch = memoryview(bytearray(size))
        bound.encode(0, chunks, scratch)
        return scratch

    other = encode(bind([x.to(device) for x, _ in _samples(seed=1)]))
    yield "encoding", bytes(other)

    tensors, mean = [x.to(device) for x, _ in samples], memoryview(bytearray(size))
    own = bind(tensors)
    for parts in ([other, None], [other, other, None, other, None]):
        own.reduce(0, chunks, parts, [0.3, 1, 7, 2, 0.01][: len(parts)], mean)
        yield f"the mean of {len(parts)} parts", bytes(mean)

    for alpha in (0.3, 1):
        own.apply(mean, alpha)
        yield (
            f"applying with alpha {alpha}",
            [x.cpu().contiguous().view(torch.uint8).numpy().tobytes() for x in tensors],
        )

    yield "checking finite values", own.find_non_finite()
    tensors[-2][-1] = math.nan
    yield "finding a NaN", bind(tensors).find_non_finite()

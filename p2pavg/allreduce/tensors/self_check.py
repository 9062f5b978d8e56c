"""Compares a device's engine with the CPU's, bit for bit, before any user's tensor is trusted to it."""

import math
from collections.abc import Iterator

import torch

from p2pavg import _native
from p2pavg._native import Format
from p2pavg.allreduce.tensors.torch_bridge import DTYPE_FORMATS, export, mark_current_stream

_LOSSY_FORMATS = [wire for wire in Format if wire not in (Format.FLOAT32, Format.FLOAT64)]
_VALUES_TO_FILL_THE_RING = 1 << 20


def check_engine(engine: _native.Engine, device: torch.device) -> None:
    """Raises RuntimeError, naming the first operation that differs."""
    expected = _exercise(_native.CpuEngine(_native.CpuEngine.variants()[0]), torch.device("cpu"))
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

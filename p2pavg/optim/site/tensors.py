"""What is measured of tensors: their norm, whether they are finite, and hashes of them."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash

from p2pavg.averaging.snapshots import bytes_of
from p2pavg.run.lineage import HASH_BYTES

SAMPLE_VALUES = 256
LARGEST_NORM = 1e300
ROW_VALUES = 4093  # odd, so that the signs of a whole row don't cancel
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple | deque):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is dense, and has its values in memory of its own."""
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or torch.nn.parameter.is_lazy(tensor)
    return tensor.layout == torch.strided and not wraps and not special


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # a DTensor, whose module is slow to import


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    value: Any = tensor.detach()
    local: torch.Tensor = value.to_local() if is_sharded(value) else value
    return local


def contents(tensor: Any) -> Iterator[torch.Tensor]:
    """The plain tensors that hold its values. There are none if it hides them, or is on the meta device."""
    if is_plain(tensor):
        yield torch.Tensor.as_subclass(tensor, torch.Tensor).detach()  # a subclass's overrides don't see this
    elif hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(part := getattr(tensor, name), torch.Tensor):
                yield from contents(part)
    elif tensor.is_quantized:
        yield tensor.dequantize()
    elif tensor.layout in _SPARSE:
        entries = tensor.detach().to_sparse_coo().coalesce()
        yield from (entries.indices(), entries.values())


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    parts = (as_real(part) for each in tensors for part in contents(each) if part.numel())
    floats = (each if each.itemsize > 1 else each.float() for each in parts if each.is_floating_point())
    return all(math.isfinite(end) for each in floats for end in torch.aminmax(each))


def norm(tensors: Iterable[torch.Tensor]) -> float | None:
    """None if there is a NaN or an infinity."""
    norms = []
    for tensor in tensors:
        if not math.isfinite(length := float(torch.linalg.vector_norm(tensor))):
            if not are_finite([tensor]):
                return None
            peak = tensor.abs().max()  # only the squares have overflowed
            length = float(peak) * float(torch.linalg.vector_norm(tensor / peak))
        norms.append(length)
    return min(math.hypot(*norms), LARGEST_NORM)


def _memory(tensors: Iterable[torch.Tensor]) -> Iterator[memoryview]:
    return (bytes_of(part.cpu().resolve_conj().contiguous()) for each in tensors for part in contents(each))


def root_digest(tensors: Iterable[torch.Tensor], prefix: bytes = b"") -> bytes:
    return digest_memory(_memory(tensors), prefix)


def digest_memory(chunks: Iterable[memoryview], prefix: bytes) -> bytes:
    hashed = hashlib.sha256(prefix)
    for memory in chunks:
        hashed.update(memory)
    return hashed.digest()[:HASH_BYTES]


def fast_digest(tensors: Iterable[torch.Tensor], prefix: bytes = b"") -> bytes:
    """It tells accidents apart, at the speed of memory."""
    hashed = xxhash.xxh3_128(prefix)
    for memory in _memory(tensors):
        hashed.update(memory)
    return hashed.digest()


def digest_in_place(tensors: Iterable[torch.Tensor]) -> bytes:
    """It is the same on every device, and only a few thousand values of each tensor leave theirs.

    Those are the sums of its bits as integers, in rows and in columns, which wrap and so don't depend on their order.
    Changes go unseen only if they cancel in each row and in each column.
    """
    sums = []
    for part in (part for each in tensors for part in contents(each)):
        values = as_real(part).contiguous().view(-1)
        bits = values.view(_INTEGERS[values.itemsize])
        rest = len(bits) % ROW_VALUES
        rows = bits[rest:].view(-1, ROW_VALUES)
        sums += [bits[:rest], *(rows.sum(dim, dtype=bits.dtype) for dim in (0, 1) if len(rows))]
    return fast_digest(_joined(each.long() for each in sums))


def _joined(vectors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Neighbours on one device become one tensor, so that the host waits once for them all."""
    return [torch.cat(list(run)) for _, run in itertools.groupby(vectors, lambda each: each.device)]


def fingerprint(tensors: Iterable[torch.Tensor]) -> bytes:
    """Of values from all over each tensor, which is cheap and nearly always tells two sets apart."""
    return fast_digest(each.detach().flatten()[:: each.numel() // SAMPLE_VALUES + 1] for each in tensors)


def digest_of(tensor: torch.Tensor | None) -> bytes:
    """Of its form and of this rank's values. It is empty for None."""
    if tensor is None:
        return b""
    form = f"{tensor.dtype}{list(tensor.shape)}".encode()
    return fast_digest([local_part(tensor) if is_sharded(tensor) else tensor], form)


def find_copies(among: Mapping[str, torch.Tensor | None], originals: Sequence[torch.Tensor]) -> set[str]:
    """Those that have an original's values, but for rounding. It goes by a few of them."""

    def sample(tensor: torch.Tensor) -> object:
        flat = local_part(tensor).flatten()
        return tensor.shape, fast_digest([as_real(flat[:: flat.numel() // 8 + 1]).to(torch.bfloat16)])

    forms = {(each.shape, each.dtype) for each in originals}
    like = {name: each for name, each in among.items() if each is not None and (each.shape, each.dtype) in forms}
    samples = {name: sample(each) for name, each in like.items() if is_sharded(each) or is_plain(each)}
    shapes = {each.shape for each in like.values()}
    known = {sample(each) for each in originals if each.shape in shapes}
    return {name for name, each in samples.items() if each in known}

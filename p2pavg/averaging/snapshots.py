"""Tensors as a snapshot, with a buffer for each, and back. Only `allocate` may run on the network thread."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np
import torch

from p2pavg.allreduce.tensors.payload import make_payload
from p2pavg.allreduce.tensors.tensor_list import dtype_name, name_in
from p2pavg.allreduce.tensors.torch_bridge import DTYPE_FORMATS, aside, mark_aside
from p2pavg.compression.codecs import Codec, CompressionBase, NoCompression
from p2pavg.errors import ProtocolError
from p2pavg.net import values, wire
from p2pavg.net.host.machine import total_memory
from p2pavg.state.snapshot import MAX_METADATA, Layout, Manifest, Snapshot

State = tuple[Any, list[torch.Tensor]]

CODECS = {codec.wire_name: codec for codec in Codec.__subclasses__()}
DTYPES = {
    dtype_name(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not dtype_name(dtype).startswith(("qint", "quint"))
}


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU."""
    return tensor.detach().reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())


def copy_state(state: object, compression: CompressionBase, *, is_aside: bool = False) -> Snapshot:
    """Copy what `get_current_state` returned. `Snapshot.seal` adds the checksum, which needs no lock.

    `is_aside` is for a worker that no trainer's thread helps.
    """
    if not isinstance(state, tuple | list) or len(state) not in (2, 3):
        raise TypeError("get_current_state must return (metadata, tensors) or (metadata, tensors, tensor_infos)")
    metadata, tensors = values.pack(state[0]), list(state[1])
    if len(metadata) > MAX_METADATA:
        raise ValueError(f"the state's metadata takes {len(metadata)} bytes, over the limit of {MAX_METADATA}")
    infos = state[2] if len(state) == 3 and state[2] is not None else [None] * len(tensors)
    layouts, buffers = [], []
    for index, (tensor, info) in enumerate(zip(tensors, infos, strict=True)):
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_quantized:
            raise TypeError(f"item {index} of the state's tensors is not a dense torch.Tensor")
        if is_aside:
            mark_aside(tensor.device)  # a worker's stream is the default one, on which most users write too
        with aside([tensor.device]) if is_aside else contextlib.nullcontext():
            codec, buffer = _encode(tensor, compression.choose(index, name_in(info), tensor.numel()))
        layouts.append(Layout(dtype_name(tensor.dtype), tuple(tensor.shape), codec.wire_name, len(buffer)))
        buffers.append(buffer)
    return Snapshot(Manifest(b"", metadata, tuple(layouts)), buffers)


def _encode(tensor: torch.Tensor, codec: Codec) -> tuple[Codec, memoryview]:
    """What no codec can carry, such as integers and infinities, goes as it is."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    if codec.wire_format is not None and copy.dtype in DTYPE_FORMATS and copy.numel():
        payload = make_payload([copy], codec, reduce_device="cpu")
        if payload.find_non_finite() is None:
            buffer = np.empty(payload.offsets[-1], np.uint8).data
            payload.encode(0, len(payload.offsets) - 1, buffer)
            return codec, buffer
    return NoCompression(), bytes_of(copy)


async def allocate(manifest: Manifest) -> Snapshot:
    """Empty buffers for a download. Raises ProtocolError."""
    for layout in manifest.layouts:
        if layout.dtype not in DTYPES or layout.codec not in CODECS:
            raise ProtocolError(wire.printable(f"its state has {layout.dtype} under {layout.codec}, unknown here"))
    decoded = sum(math.prod(each.shape) * DTYPES[each.dtype].itemsize for each in manifest.layouts)
    if (size := max(decoded, manifest.size)) > total_memory():
        raise ProtocolError(f"its state takes {size} bytes, which is more than the memory that this process may use")
    return Snapshot(manifest, [np.empty(each.size, np.uint8).data for each in manifest.layouts])


def restore(snapshot: Snapshot) -> State:
    """A tensor without a codec keeps its buffer as its memory. Raises ProtocolError."""
    try:
        tensors = [_decode(*pair) for pair in zip(snapshot.manifest.layouts, snapshot.buffers, strict=True)]
    except (RuntimeError, TypeError, ValueError) as error:
        raise ProtocolError(f"its state doesn't match its manifest: {error}") from None
    return values.unpack(snapshot.manifest.metadata), tensors


def _decode(layout: Layout, buffer: memoryview) -> torch.Tensor:
    dtype, codec = DTYPES[layout.dtype], CODECS[layout.codec]()
    if codec.wire_format is None:
        flat = torch.from_numpy(np.asarray(buffer)).view(dtype) if buffer else torch.empty(0, dtype=dtype)
        return flat.reshape(layout.shape)
    tensor = torch.empty(layout.shape, dtype=dtype, device="cpu")
    make_payload([tensor], codec, reduce_device="cpu").apply(buffer, 1.0)
    return tensor

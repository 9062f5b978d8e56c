"""Extras as they travel in a round, which can only average floats. `p2pavg.run.extras` says who gives which.

An exact one goes as its bits, 16 to a float32, which come back whole however the round has scaled them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import torch

from p2pavg.allreduce.tensors.tensor_list import dtype_name
from p2pavg.allreduce.tensors.torch_bridge import DTYPE_FORMATS
from p2pavg.averaging.snapshots import DTYPES
from p2pavg.errors import ProtocolError
from p2pavg.net.host.machine import total_memory
from p2pavg.optim.site import tensors
from p2pavg.run import masks
from p2pavg.run.extras import Part
from p2pavg.run.messages import Form, Offers

COPIES = 4  # of what a peer offers have to fit in memory


def _has_mean(dtype: torch.dtype) -> bool:
    return (dtype.to_real() if dtype.is_complex else dtype) in DTYPE_FORMATS


def describe(values: Mapping[int, torch.Tensor], exact: Collection[int]) -> Offers:
    """By their numbers."""
    numbers = defaultdict(list)
    for number, each in values.items():
        averaged = number not in exact and _has_mean(each.dtype) and tensors.are_finite([each])
        numbers[Form(dtype_name(each.dtype), tuple(each.shape), not averaged)].append(number)
    return tuple((form, masks.of(each)) for form, each in numbers.items())


def check(offers: Offers) -> None:
    """Raises ProtocolError."""
    size = 0
    for form, mask in offers:
        if form.dtype not in DTYPES or not (form.exact or _has_mean(DTYPES[form.dtype])):
            raise ProtocolError("it offers a buffer of an unknown dtype")
        size += masks.count(mask) * math.prod(each or 1 for each in form.shape) * DTYPES[form.dtype].itemsize
    if size > total_memory() // COPIES:
        raise ProtocolError(f"it offers {size:,} bytes of buffers, which is too much for this peer's memory")


def _size(form: Form) -> int:
    return math.prod(form.shape) * DTYPES[form.dtype].itemsize


def pack(part: Part, value: torch.Tensor | None) -> torch.Tensor:
    """Zeros, if this peer doesn't give it."""
    if not part.form.exact:
        parcel = torch.zeros(part.form.shape, dtype=DTYPES[part.form.dtype], device="cpu")
        return parcel if value is None else parcel.copy_(value)
    halves = torch.zeros(-(-_size(part.form) // 2), dtype=torch.int16, device="cpu")
    if value is not None and value.numel():
        halves.view(torch.uint8)[: _size(part.form)] = value.reshape(-1).view(torch.uint8)
    return halves.float()


def unpack(parts: Iterable[Part], parcels: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Once the round has left its mean in them."""
    return [_unpack(*pair) for pair in zip(parts, parcels, strict=True)]


def _unpack(part: Part, parcel: torch.Tensor) -> torch.Tensor:
    form = part.form
    if part.share != 1:
        tensors.as_real(parcel).div_(part.share)
    if not form.exact:
        return parcel
    value = torch.empty(form.shape, dtype=DTYPES[form.dtype], device="cpu")
    if value.numel():
        value.view(-1).view(torch.uint8).copy_(parcel.round_().to(torch.int16).view(torch.uint8)[: _size(form)])
    return value

"""Which native engine works on which device."""

import functools
from typing import NamedTuple

import torch

from p2pavg import _native

CPU = torch.device("cpu")


class Backend(NamedTuple):
    name: str
    engine: _native.Engine
    device: torch.device
    copies: bool = False  # the engine can't reach the device, and works on copies in host memory


@functools.cache
def backend_for(device: torch.device) -> Backend:
    variant = _native.CpuEngine.variants()[0]
    if device.type == "cpu":
        return Backend(variant, _native.CpuEngine(variant), device)
    return Backend(f"{variant} through copies", _native.CpuEngine(variant), device, copies=True)

"""Checks on the numbers that users pass. Each returns a plain number, or raises an error that names the argument."""

from __future__ import annotations

import contextlib
from typing import SupportsFloat


def to_float(name: str, value: SupportsFloat) -> float:
    """A tensor of one element counts as a number."""
    if isinstance(value, SupportsFloat):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return float(value.detach() if hasattr(value, "detach") else value)
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise TypeError(f"{name} must be a number, not {type(value).__name__}{shape}")


def check_number(name: str, value: SupportsFloat, *, zero: bool = True) -> float:
    number = to_float(name, value)
    if not (0 <= number < 1e300 and (zero or number)):
        raise ValueError(f"{name} must be finite and {'at least' if zero else 'above'} 0, not {value!r}")
    return number

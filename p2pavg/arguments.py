"""Checks on the numbers and names that users pass. Each returns a plain value, or raises an error that names it."""

from __future__ import annotations

import contextlib
import numbers
import reprlib
from collections.abc import Mapping
from typing import SupportsFloat


def to_float(name: str, value: object) -> float:
    """A tensor of one element counts as a number."""
    if isinstance(value, SupportsFloat):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return float(value.detach() if hasattr(value, "detach") else value)
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise TypeError(f"{name} must be a number, not {type(value).__name__}{shape}")


def to_metrics(metrics: object) -> dict[str, float]:
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError(f"metrics must map strings to numbers, not be {reprlib.repr(metrics)}")
    return {name: to_float(f"the metric {name!r}", value) for name, value in metrics.items()}


def check_number(name: str, value: object, *, zero: bool = True) -> float:
    number = to_float(name, value)
    if not (0 <= number < 1e300 and (zero or number)):
        raise ValueError(f"{name} must be finite and {'at least' if zero else 'above'} 0, not {value!r}")
    return number


def check_between(name: str, value: object, least: float, most: float) -> float:
    if isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not bool")
    if not least <= (number := to_float(name, value)) <= most:
        raise ValueError(f"{name} must be between {least:g} and {most:g}, not {value!r}")
    return number


def check_count(name: str, value: object, most: int = 10**15, *, least: int = 1) -> int:
    """A tensor of one element counts as a number."""
    if hasattr(value, "item"):
        with contextlib.suppress(ValueError, RuntimeError):
            value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be between {least} and {most:,}, not {value}")
    return int(value)


def check_text(name: str, value: object, most: int) -> str:
    """An error never shows the value, which may be of any size."""
    rule = f"{name} must be a string of 1 to {most} characters"
    if not isinstance(value, str):
        raise ValueError(f"{rule}, not {'None' if value is None else type(value).__name__}")
    if not 0 < len(value) <= most:
        raise ValueError(f"{rule}, and has {len(value):,}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{rule}, and its {value[error.start]!r} is none that UTF-8 has") from None
    return value

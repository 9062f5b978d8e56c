"""What the demo's processes report."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Listening:
    address: str


@dataclass(frozen=True)
class Started:
    parameters: int
    kernel: str
    held_out_loss: float


@dataclass(frozen=True)
class Stepped:
    steps: int
    loss: float


@dataclass(frozen=True)
class Averaged:
    round: int
    members: int
    computing: float  # the share of the round's time
    held_out_loss: float


@dataclass(frozen=True)
class CaughtUp:
    """It has downloaded the run's state."""

    round: int
    held_out_loss: float


@dataclass(frozen=True)
class Finished:
    steps: int
    held_out_loss: float
    digest: str  # of the model


@dataclass(frozen=True)
class Logged:
    line: str


@dataclass(frozen=True)
class Ended:
    how: str
    has_failed: bool = True


Event = Listening | Started | Stepped | Averaged | CaughtUp | Finished | Logged | Ended
Report = Callable[[Event], None]

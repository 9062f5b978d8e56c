"""What a trainer process is asked to do, and what it reports."""

from __future__ import annotations

from dataclasses import dataclass

from p2pavg.cli.demo.data import Corpus


def trainer_name(rank: int) -> str:
    return f"trainer-{rank}"


@dataclass(frozen=True)
class Job:
    rank: int
    trainers: int
    corpus: Corpus
    rounds: int
    inner_steps: int

    @property
    def is_late(self) -> bool:
        return self.rank >= self.trainers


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
    seconds: float  # of the exchange and the outer step, without the wait for slower trainers
    held_out_loss: float
    digest: str


@dataclass(frozen=True)
class CaughtUp:
    """It has downloaded the others' state."""

    round: int
    held_out_loss: float
    digest: str


@dataclass(frozen=True)
class Logged:
    line: str


@dataclass(frozen=True)
class Failed:
    reason: str


Event = Started | Stepped | Averaged | CaughtUp | Logged | Failed

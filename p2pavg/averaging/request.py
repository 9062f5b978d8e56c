"""What is asked of a round, and what may change while that is pending."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from types import MappingProxyType
from typing import NamedTuple

from p2pavg.allreduce.tensors.payload import Payload
from p2pavg.arguments import check_number
from p2pavg.averaging.tensor_lock import TensorLock
from p2pavg.locks import SafeLock
from p2pavg.matchmaking.report import Exclusion
from p2pavg.net.identity import PeerID


class Agenda(NamedTuple):
    """What a group averages. Every member must work out the same from what all of them gathered."""

    payload: Payload
    unweighted: Sequence[Exclusion] = ()  # members whose weight becomes 0
    factors: Mapping[PeerID, float] = MappingProxyType({})  # by which other members' weights shrink


@dataclass(frozen=True, kw_only=True)
class RoundRequest:
    payload: Payload  # the mean is written to it
    lock: TensorLock
    gather: bytes
    timeout: float = math.inf  # for finding a group, anew after each aborted round
    allow_retries: bool = True
    seat_key: bytes = b""  # sums are in the order of these keys


class AveragingStage(Enum):
    IDLE = 0
    LOOKING_FOR_GROUP = 1
    AWAITING_TRIGGER = 2
    RUNNING_ALLREDUCE = 3  # also while it waits for the others' triggers
    FINISHED = 4


class Signals:
    """What may change while a request is pending. Any thread may be the caller, and the network thread runs the step.

    The caller writes the trigger, the weight, the scheduled time and the cancel. The step writes how far it has got.
    A cancel races with the round's `ready`. Whichever of `withdraw` and `promise` comes first wins.
    """

    def __init__(self, *, weight: float, scheduled_time: float = 0.0, triggered: bool = False) -> None:
        self.weight = check_number("weight", weight)
        self.scheduled_time = check_number("scheduled_time", scheduled_time)
        self.triggered = triggered
        self.withdrawn = False
        self.bowing_out = False  # a cancel that spares a round which has begun, so that the others lose nothing

        self.stage = AveragingStage.IDLE
        self.began = False
        self.promised = False  # `ready` is sent, so the round may be applied
        self.explain: Callable[[], str] | None = None  # while its step runs; only for the network thread
        self._guard = SafeLock()

    def advance(self, stage: AveragingStage) -> None:
        self.stage = stage
        self.began |= stage is AveragingStage.RUNNING_ALLREDUCE

    def withdraw(self) -> bool:
        """Return False if a promise came first. The wish is kept, in case that round is aborted."""
        with self._guard:
            self.withdrawn = True
            return not self.promised

    def promise(self) -> bool:
        """Return False if a withdrawal came first."""
        with self._guard:
            self.promised = not self.withdrawn
            return self.promised

    def release(self) -> None:
        """The promised round will not be applied."""
        with self._guard:
            self.promised = False

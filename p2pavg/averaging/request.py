"""What is asked of a round, and what comes of it. What may change after the asking is in `signals.py`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from p2pavg.allreduce.tensors.payload import Payload
from p2pavg.averaging.tensor_lock import TensorLock
from p2pavg.matchmaking.exclusion import Exclusion
from p2pavg.matchmaking.report import RoundReport
from p2pavg.net.identity import PeerID


class Agenda(NamedTuple):
    """What a group averages. Every member must work out the same from what all of them gathered."""

    payload: Payload
    unweighted: Sequence[Exclusion] = ()  # members whose weight becomes 0


@dataclass(frozen=True, kw_only=True)
class RoundRequest:
    payload: Payload  # the mean is written to it
    lock: TensorLock
    gather: bytes
    timeout: float = math.inf  # for finding a group, anew after each aborted round
    allow_retries: bool = True
    seat_key: bytes = b""  # sums are in the order of these keys
    set_agenda: Callable[[Mapping[PeerID, Any]], Agenda] | None = None  # raises ExchangeError to blame a member


class RoundResult(NamedTuple):
    report: RoundReport
    gathered: dict[PeerID, Any]

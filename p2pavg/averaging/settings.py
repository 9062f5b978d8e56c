"""An averager's settings, checked once."""

from __future__ import annotations

from dataclasses import dataclass

from p2pavg.arguments import check_count, check_number, check_text
from p2pavg.matchmaking.participant import check_bits

MAX_PREFIX = 512
_WAITS = ("min_matchmaking_time", "straggler_timeout", "expected_timeout", "shutdown_timeout")
_AT_LEAST_ZERO = (*_WAITS, "bandwidth", "averaging_alpha")
_ABOVE_ZERO = ("request_timeout", "allreduce_timeout", "next_chunk_timeout", "sender_timeout", "reducer_timeout")
_COUNTS = ("min_group_size", "target_group_size", "expected_peers")


@dataclass(frozen=True, kw_only=True)
class Settings:
    prefix: str
    target_group_size: int | None = None
    min_group_size: int = 2
    expected_peers: int | None = None
    expected_timeout: float = 0.0  # for those, in place of `straggler_timeout`
    initial_group_bits: str = ""
    min_matchmaking_time: float = 5.0
    straggler_timeout: float = 60.0
    request_timeout: float = 3.0
    shutdown_timeout: float = 5.0
    allreduce_timeout: float | None = None
    next_chunk_timeout: float | None = None  # the default of the next two
    sender_timeout: float | None = None
    reducer_timeout: float | None = None
    averaging_alpha: float = 1.0
    bandwidth: float | None = None  # Mbit/s
    auxiliary: bool = False
    client_mode: bool = False

    def __post_init__(self) -> None:
        check_text("prefix", self.prefix, MAX_PREFIX)
        check_bits(self.initial_group_bits)
        for name in (*_AT_LEAST_ZERO, *_ABOVE_ZERO, *_COUNTS):
            value = getattr(self, name)
            if value is None and getattr(Settings, name) is None:
                continue
            if name in _COUNTS:
                object.__setattr__(self, name, check_count(name, value, 10**9))
            else:
                object.__setattr__(self, name, check_number(name, value, zero=name in _AT_LEAST_ZERO))
        for name in ("sender_timeout", "reducer_timeout"):
            object.__setattr__(self, name, getattr(self, name) or self.next_chunk_timeout)
        if self.target_group_size is not None and self.target_group_size < self.min_group_size:
            raise ValueError(
                f"target_group_size {self.target_group_size} is below min_group_size {self.min_group_size}"
            )
        if self.auxiliary and self.client_mode:
            raise ValueError("an auxiliary peer only reduces for others, which it can't do in client mode")

"""Whether the others should wait for this peer. Its network thread says so, since that outlives a hung trainer. Pure.

1. A peer that hasn't stepped is awaited briefly, until one round has gone by.
2. One that steps is awaited while it is on the leading lineage. So after a round has gone without it, it is *benched*
   until it steps again and catches up.
3. After two such rounds in a row it stays benched, until it comes in time unaided: it is in a round, or it has stepped
   through a whole one's time with no gap that the others wouldn't have waited out.
4. One that missed a round and is too slow for the next comes when it is called, with the steps that it has.
"""

from __future__ import annotations

import math

from p2pavg.matchmaking.messages import Awaited

STRIKES = 2


class Bench:
    def __init__(self, patience: float) -> None:
        self.has_stepped = False
        self.lagging = False  # it has missed a round, and hasn't reached a launch by its own count since
        self._patience = patience
        self._passed_by = False
        self._misses = 0
        self._in_step = False  # it has been up to date since it last fell behind
        self._resumed = -math.inf  # when the trainer last went back to computing
        self._longest_gap = 0.0
        self._step_seconds = 0.0

    @property
    def awaited(self) -> Awaited:
        if not self.has_stepped:
            return Awaited.NEVER if self._passed_by else Awaited.BRIEFLY
        return Awaited.NEVER if self._misses >= STRIKES else Awaited.AT_KEY

    def on_round_elsewhere(self) -> None:
        self._passed_by = True

    def on_steps(self, count: int, now: float) -> None:
        if self.has_stepped and count > 0:
            self._step_seconds = (now - self._resumed) / count
            self._longest_gap = max(self._longest_gap, self._step_seconds)
        self.has_stepped, self._resumed = True, now

    def on_proceed(self, now: float) -> None:
        self._in_step, self._resumed = self.has_stepped, now

    def on_fell_behind(self) -> None:
        if self._in_step:
            steady = self._misses >= STRIKES and self._longest_gap < self._patience
            self._misses, self.lagging = STRIKES - 1 if steady else self._misses + 1, True
        self._in_step, self._longest_gap = False, 0.0

    def on_launch(self, *, called: bool) -> None:
        self.lagging &= called

    def on_own_round(self) -> None:
        self._misses, self._longest_gap = 0, 0.0

    def would_be_late(self, steps_left: float) -> bool:
        return self.lagging and steps_left * self._step_seconds > self._patience / 2

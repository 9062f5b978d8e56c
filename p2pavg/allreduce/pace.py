"""Keeps a member's lanes in step on short paths.

Left to TCP, lanes share a link unevenly and overflow its queue, and the round ends with one owner working alone. So a
part may run only a little ahead of the strip whose mean is furthest behind. The lane that lags then has the most in
flight, and catches up.
"""

from __future__ import annotations

import math

import trio

from p2pavg.net.tasks import Signal

LEAD_SECONDS = 0.06  # of this member's link: how much of its parts may be on their way, with no mean back yet
LONGEST_HOLD = 0.25
STEPS_A_LEAD = 8  # waiters aren't woken for less progress


class Pace:
    """Positions and leads are fractions of a strip."""

    def __init__(self, lead: float, sender_timeout: float) -> None:
        self.lead = lead
        self._hold = min(LONGEST_HOLD, sender_timeout / 10)
        self._staged: dict[int, float] = {}
        self._slowest = 0.0
        self._advanced = Signal()

    def report(self, strip: int, staged: float) -> None:
        if self.lead < 1:
            self._staged[strip] = staged
            if (slowest := min(self._staged.values())) >= self._slowest + self.lead / STEPS_A_LEAD:
                self._slowest = slowest
                self._advanced.notify()

    async def admit(self, position: float, least_lead: float) -> None:
        """A hold is brief, so that an owner never takes it for silence."""
        due = position - max(self.lead, least_lead)
        if due > self._slowest:
            with trio.move_on_after(self._hold):
                while due > self._slowest:
                    await self._advanced.wait()


def lead_for(bandwidth: float | None, parts_bytes: float) -> float:
    return bandwidth * LEAD_SECONDS / parts_bytes if bandwidth and parts_bytes else math.inf

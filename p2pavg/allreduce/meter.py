"""Learns this member's bandwidth from its rounds.

A whole round runs at the slowest member's pace, and so says little of the others. But it opens with a burst, in which
everybody fills each owner's window as fast as the links allow. So a round's rate is the best of the averages from its
start to moments that double. No such average can exceed the link's rate, and the best of a few rounds is the estimate:
nothing that the planner does can push it too high, which is why shares don't oscillate.
"""

from __future__ import annotations

from collections import deque

import trio

from p2pavg.net.channel import Channel

SETTLE_SECONDS = 0.01  # left out: data that came before this member began, and what a token bucket had saved up
SHORTEST_SECONDS = 0.04
FEWEST_BYTES = 256 << 10
ROUNDS_KEPT = 3
NOTABLE_CHANGE = 0.05


class Meter:
    """The rates of one round, in bytes a second. They are 0 until enough has moved."""

    def __init__(self) -> None:
        self.up = self.down = 0.0
        self._lanes: dict[Channel, tuple[int, int]] = {}  # what each had carried before
        self._origin: tuple[float, int, int] | None = None

    def watch(self, lane: Channel) -> None:
        self._lanes.setdefault(lane, (lane.written, lane.arrived))

    async def run(self) -> None:
        await trio.sleep(SETTLE_SECONDS)
        self._origin = start, _, _ = trio.current_time(), *self._totals()
        while True:
            await trio.sleep(max(trio.current_time() - start, SHORTEST_SECONDS))
            self.sample()

    def sample(self) -> None:
        if self._origin is None or (seconds := trio.current_time() - self._origin[0]) < 0.99 * SHORTEST_SECONDS:
            return
        up, down = (now - then for now, then in zip(self._totals(), self._origin[1:], strict=True))
        self.up = max(self.up, up / seconds if up >= FEWEST_BYTES else 0)
        # Some of what was read since the origin may have arrived before it.
        self.down = max(self.down, down / (seconds + SETTLE_SECONDS) if down >= FEWEST_BYTES else 0)

    def _totals(self) -> tuple[int, int]:
        up = sum(lane.delivered() - written for lane, (written, _) in self._lanes.items())
        return up, sum(lane.arrived - arrived for lane, (_, arrived) in self._lanes.items())


class Bandwidth:
    def __init__(self) -> None:
        self.estimate: float | None = None  # bytes a second, in the slower direction
        self._directions: tuple[deque[float], ...] = (deque(maxlen=ROUNDS_KEPT), deque(maxlen=ROUNDS_KEPT))

    def record(self, up: float, down: float) -> None:
        """A rate of 0 means that the round didn't show one."""
        for rates, rate in zip(self._directions, (up, down), strict=True):
            if rate:
                rates.append(rate)
        latest = min((max(rates) for rates in self._directions if rates), default=None)
        if latest and (self.estimate is None or abs(latest / self.estimate - 1) > NOTABLE_CHANGE):
            self.estimate = latest

"""Learns this member's bandwidth from its rounds.

A whole round runs at the slowest member's pace, and so says little of the others. But it can open with a burst:
everybody fills each owner's window as fast as the links allow. So a round's rate is the best of the averages from its
start to moments that double. No such average can exceed the link's rate, and the best of a few rounds is the estimate:
nothing that the planner does can push it too high, which is why shares don't oscillate.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import trio

from p2pavg.net.transport.channel import Channel

FIRST_SAMPLE_SECONDS = 0.02
BURST_BYTES = 1 << 20
FEWEST_BYTES = 1 << 20
UNCOUNTED_BYTES = 512 << 10  # of a burst: a shaper's token bucket may let so much through at any speed
ROUNDS_KEPT = 3
NOTABLE_CHANGE = 0.05


def burst_bytes(round_number: int) -> int:
    """What each lane may send before it is paced.

    A burst overflows queues, so only one of the rounds that an estimate rests on has one. So has the second round,
    since the first spends its opening on handshakes.
    """
    return BURST_BYTES if round_number == 2 or round_number % ROUNDS_KEPT == 1 else 0


class Meter:
    """The rates of one round, in bytes a second. They are 0 until enough has moved."""

    def __init__(self, count: Callable[[], None]) -> None:
        """`count` brings the lanes' counters up to date."""
        self.up = self.down = 0.0
        self._count = count
        self._lanes: dict[Channel, tuple[int, int]] = {}  # what each had carried before
        self._start = trio.current_time()

    def watch(self, lane: Channel) -> None:
        self._lanes.setdefault(lane, (lane.written, lane.arrived))

    async def run(self) -> None:
        while True:
            await trio.sleep(max(trio.current_time() - self._start, FIRST_SAMPLE_SECONDS))
            self.sample(UNCOUNTED_BYTES)

    def sample(self, uncounted: int = 0) -> None:
        self._count()
        seconds = max(trio.current_time() - self._start, FIRST_SAMPLE_SECONDS)
        up = sum(lane.delivered() - written for lane, (written, _) in self._lanes.items())
        down = sum(lane.arrived - arrived for lane, (_, arrived) in self._lanes.items())
        if up >= FEWEST_BYTES:
            self.up = max(self.up, (up - uncounted) / seconds)
        if down >= FEWEST_BYTES:
            self.down = max(self.down, (down - uncounted) / seconds)


class Bandwidth:
    def __init__(self) -> None:
        self.estimate: float | None = None  # bytes a second, in the slower direction
        self._directions: tuple[deque[float], ...] = (deque(maxlen=ROUNDS_KEPT), deque(maxlen=ROUNDS_KEPT))

    def is_brief(self, size: int) -> bool:
        """Whether a round of this payload is too small or too quick for a sample before its last."""
        return size < max(FEWEST_BYTES // 2, (self.estimate or 0) * FIRST_SAMPLE_SECONDS)

    def record(self, up: float, down: float) -> None:
        """A rate of 0 means that the round didn't show one."""
        for rates, rate in zip(self._directions, (up, down), strict=True):
            if rate:
                rates.append(rate)
        latest = min((max(rates) for rates in self._directions if rates), default=None)
        if latest and (self.estimate is None or abs(latest / self.estimate - 1) > NOTABLE_CHANGE):
            self.estimate = latest

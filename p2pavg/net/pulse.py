"""A node's one ticker, and a clock that stands still while the node itself is stalled.

A peer that was frozen, or whose GIL was held, wakes to find everybody silent. Waits that blame a peer therefore run
on this clock and not on trio's.
"""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import trio

from p2pavg.net.tasks import call_each

logger = logging.getLogger(__name__)

MAX_STALLS_KEPT = 16


class Stall(NamedTuple):
    ended: float  # on trio's clock
    seconds: float


class Pulse:
    def __init__(self, peer_timeout: float) -> None:
        self.interval = min(0.5, peer_timeout / 10)
        self.lost = 0.0  # seconds that the clock has stood still
        self.stalls: deque[Stall] = deque(maxlen=MAX_STALLS_KEPT)
        self._notable = peer_timeout / 3
        self._awake = trio.current_time()
        self._listeners: dict[Callable[[float], None], None] = {}
        self._waits: dict[Patience, None] = {}

    def now(self) -> float:
        time = trio.current_time()
        if (gap := time - self._awake) > 3 * self.interval:
            self._awake = time
            self.lost += gap - 3 * self.interval
            if gap > self._notable:
                self.stalls.append(Stall(time, gap))
                logger.warning(
                    "This peer stalled for %.0f s and answered nobody: it was paused, or a thread held the GIL", gap
                )
        return time - self.lost

    def add(self, listener: Callable[[float], None]) -> None:
        """Call `listener(now)` at every tick."""
        self._listeners[listener] = None

    def remove(self, listener: Callable[[float], None]) -> None:
        self._listeners.pop(listener, None)

    def remove_all(self) -> None:
        self._listeners.clear()

    def patience(self, seconds: float, since: Callable[[], float] = lambda: -math.inf) -> Patience:
        return Patience(self, seconds, since)

    async def run(self) -> None:
        try:
            while True:
                await trio.sleep(self.interval)
                now = self.now()
                self._awake = trio.current_time()
                for wait in self._waits:
                    wait._check(now)
                call_each(self._listeners, now)
        finally:
            for wait in self._waits:  # nothing would end them any more
                wait._scope.cancel()


class Patience:
    """Like `trio.move_on_after`, to the nearest tick. It counts from its start, or from `since()` if that is later."""

    __slots__ = ("_pulse", "_scope", "_seconds", "_since", "_start")

    def __init__(self, pulse: Pulse, seconds: float, since: Callable[[], float]) -> None:
        self._pulse, self._seconds, self._since = pulse, seconds, since
        self._start = pulse.now()
        self._scope = trio.CancelScope()

    def _check(self, now: float) -> None:
        if now - self._start >= self._seconds and now - self._since() >= self._seconds:
            self._scope.cancel()

    def __enter__(self) -> trio.CancelScope:
        self._pulse._waits[self] = None
        return self._scope.__enter__()

    def __exit__(self, *exception: object) -> bool:
        del self._pulse._waits[self]
        return self._scope.__exit__(*exception)  # type: ignore[arg-type]

"""How fast a trainer steps, and when it pauses, so that an observer can tell a slow one and a hang. Pure.

1. Its *speed* is that of the last `SPEED_SECONDS`, with the waits. It falls as soon as a step is overdue.
2. Its *pace* is the time of a step without the waits: the median of the last few blocks of steps, which no single
   pause moves. It has *slowed* from when that doubles until it is nearly back, or has become its habit.
3. A pause is *due* where evaluations and checkpoints come: as many steps after the last one as that came after an
   earlier one, or after the start. A hang comes at any step, so it excuses no later one.
"""

from __future__ import annotations

import statistics
from collections import deque
from typing import NamedTuple

SPEED_SECONDS = 10.0
MARK_SECONDS = 0.1  # at least, between two marks that are kept
BLOCK_SECONDS, RECENT_BLOCKS, BLOCKS_KEPT = 2.0, 5, 64
SLOWED, RECOVERED = 2.0, 1.5  # times its earlier pace
HABIT_SECONDS = 900.0
PAUSE_SECONDS, PAUSE_STEPS = 5.0, 2  # a pause is longer than both
PAUSES_KEPT = 256


class _Mark(NamedTuple):
    time: float
    samples: int


class _Block(NamedTuple):
    began: float
    seconds: float = 0.0
    steps: int = 0

    @property
    def pace(self) -> float:
        return self.seconds / max(self.steps, 1)


class Slowed(NamedTuple):
    since: float
    earlier_pace: float


class Place(NamedTuple):
    """A step, in the two ways in which a loop may count it."""

    own: int
    global_step: int


class StepTimes:
    def __init__(self) -> None:
        self.slowed: Slowed | None = None
        self._marks: deque[_Mark] = deque()  # only the first is older than `SPEED_SECONDS`
        self._blocks: deque[_Block] = deque(maxlen=BLOCKS_KEPT)
        self._open: _Block | None = None
        self._pauses: deque[tuple[Place, float]] = deque(maxlen=PAUSES_KEPT)

    def on_first_step(self, now: float) -> None:
        """Or the first after a `finish`. What came before it was no step."""
        self._marks = deque([_Mark(now, 0)])

    def on_steps(self, after: Place, steps: int, samples: int, seconds: float, now: float) -> None:
        if seconds >= max(PAUSE_SECONDS, PAUSE_STEPS * self.pace):
            self._pauses.append((after, seconds))
            self._close_block(now)
        marks, mark = self._marks, _Mark(now, self._marks[-1].samples + samples)
        if len(marks) > 1 and marks[-1].time - marks[-2].time < MARK_SECONDS:
            marks.pop()
        marks.append(mark)
        while now - marks[1].time >= SPEED_SECONDS:
            marks.popleft()
        block = self._open or _Block(now - seconds)
        self._open = _Block(block.began, block.seconds + seconds, block.steps + steps)
        if self._open.seconds >= BLOCK_SECONDS:
            self._close_block(now)

    def _close_block(self, now: float) -> None:
        if self._open is None:
            return
        self._blocks.append(self._open)
        self._open = None
        if self.slowed is None:
            earlier = statistics.median_low(each.pace for each in self._blocks)
            if self.pace >= SLOWED * earlier:
                since = next(each.began for each in self._recent if each.pace >= SLOWED * earlier)
                self.slowed = Slowed(since, earlier)
        elif self.pace < (limit := RECOVERED * self.slowed.earlier_pace):
            usual = (each for each in self._blocks if each.pace < limit)  # or a long slow spell would hide the next
            self.slowed, self._blocks = None, deque(usual, BLOCKS_KEPT)
        elif now - self.slowed.since >= HABIT_SECONDS:
            self.slowed, self._blocks = None, deque(self._recent, BLOCKS_KEPT)

    @property
    def _recent(self) -> list[_Block]:
        return list(self._blocks)[-RECENT_BLOCKS:]

    @property
    def pace(self) -> float:
        """0 until it has taken two steps."""
        if self._blocks:
            return statistics.median_low(each.pace for each in self._recent)
        return self._open.pace if self._open else 0.0

    def speed(self, now: float) -> float:
        """Both ends are steps while they come in time, or it would swing with the moment of the question."""
        if not self._marks:
            return 0.0
        last = self._marks[-1]
        end = max(last.time, now - self.pace)
        start = next((each for each in reversed(self._marks) if end - each.time >= SPEED_SECONDS), self._marks[0])
        return (last.samples - start.samples) / max(min(end - start.time, SPEED_SECONDS + self.pace), 1e-3)

    def due_pause(self, place: Place) -> float:
        """Its length last time, or 0."""
        due = [0.0]
        for count, step in enumerate(place):
            lengths = {at[count]: seconds for at, seconds in self._pauses if at[count] < step}
            due += (seconds for at, seconds in lengths.items() if 2 * at == step or 2 * at - step in lengths)
        return max(due)

"""The demo's plot: a third of the way in it kills a trainer, and after half of the rounds it starts a new one."""

from __future__ import annotations

from enum import Enum, auto

from p2pavg.cli.demo.messages import Averaged, Event, Job, Stepped

VICTIM = 0
MIN_ROUNDS = 4  # with fewer, nothing happens


class Cue(Enum):
    KILL = auto()
    START = auto()


class Churn:
    def __init__(self, job: Job) -> None:
        self._kill_at = job.rounds // 3 * job.inner_steps + (job.inner_steps + 1) // 2  # in the middle of a round
        self._start_after = max(job.rounds // 2, job.rounds // 3 + 1)
        self.pending = [Cue.KILL, Cue.START] if job.rounds >= MIN_ROUNDS else []

    def cue(self, rank: int, event: Event) -> Cue | None:
        match self.pending, event:
            case [Cue.KILL, *_], Stepped() if rank == VICTIM and event.steps >= self._kill_at:
                return self.pending.pop(0)
            case _, Averaged() if self.pending and event.round >= self._start_after:
                return self.pending.pop(0)
        return None

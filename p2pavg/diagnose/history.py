"""Each run over time, as a process that watches has seen it, thinned to a bounded size. Pure.

When a run has `MAX_POINTS`, neighbours are merged until a third fewer are left. A point may then span a fixed fraction
of its age, so the last minutes keep every crawl while a week still fits.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from p2pavg.diagnose.model import Change, Diagnosis, ObservedRun, RunHistory, RunState
from p2pavg.status.messages import MAX_METRICS

MAX_RUNS = 16
MAX_POINTS = 1200
MAX_CHANGES = 500
FINEST = 1 / 400  # of a point's age, that it spans
DIGITS = 5


@dataclass
class _Mean:
    value: float
    count: int = 1

    def absorb(self, other: _Mean) -> None:
        self.count += other.count
        weight = other.count / self.count
        self.value = _rounded((1 - weight) * self.value + weight * other.value)


@dataclass
class _Point:
    start: float
    time: float  # of its last crawl
    epoch: int
    speed: _Mean
    peers: _Mean
    metrics: dict[str, _Mean]

    def absorb(self, later: _Point) -> None:
        self.time, self.epoch = later.time, later.epoch
        self.speed.absorb(later.speed)
        self.peers.absorb(later.peers)
        for name, mean in later.metrics.items():
            if self.metrics.setdefault(name, mean) is not mean:
                self.metrics[name].absorb(mean)


class _Timeline:
    def __init__(self, members: dict[str, str]) -> None:
        self.points: list[_Point] = []
        self.changes: deque[Change] = deque(maxlen=MAX_CHANGES)
        self.members = members  # names by peer id
        self.names: list[str] = []  # of its metrics

    def add(self, run: ObservedRun | None, time: float, reasons: dict[str, str], doubtful: set[str]) -> None:
        """A `doubtful` peer didn't answer, and isn't known to be lost. Time with no peers gets only two points."""
        members = {peer.peer_id: peer.name for peer in run.peers} if run else {}
        members |= {peer_id: name for peer_id, name in self.members.items() if peer_id in doubtful}
        lost = {peer_id: name for peer_id, name in self.members.items() if peer_id not in members}
        self.changes += (
            Change(time, name, False, reasons.get(id_, "it no longer trains")) for id_, name in lost.items()
        )
        self.changes += (Change(time, name, True) for id_, name in members.items() if id_ not in self.members)
        self.members = members
        if run:
            fresh = {} if run.state is RunState.STALLED else run.metrics
            finite = {name: value for name, value in fresh.items() if value is not None}
            self.names = list(dict.fromkeys([*self.names, *finite]))[:MAX_METRICS]
            metrics = {name: _Mean(_rounded(value)) for name, value in finite.items() if name in self.names}
            speed = _Mean(_rounded(run.samples_per_second))
            self.points.append(_Point(time, time, run.epoch, speed, _Mean(len(members)), metrics))
        elif len(self.points) > 1 and not (members or self.points[-1].peers.value or self.points[-2].peers.value):
            self.points[-1].time = time
        else:
            self.points.append(_Point(time, time, self.points[-1].epoch, _Mean(0.0), _Mean(len(members)), {}))
        if len(self.points) >= MAX_POINTS:
            self._thin(time)

    def _thin(self, now: float) -> None:
        span = FINEST
        while 3 * len(self.points) > 2 * MAX_POINTS:
            kept = self.points[:1]
            for point in self.points[1:]:
                if point.time - kept[-1].start < span * (now - point.time):
                    kept[-1].absorb(point)
                else:
                    kept.append(point)
            self.points, span = kept, 1.25 * span

    def history(self, run_id: str) -> RunHistory:
        points = self.points
        return RunHistory(
            run_id=run_id,
            times=tuple(point.time for point in points),
            epochs=tuple(point.epoch for point in points),
            samples_per_second=tuple(point.speed.value for point in points),
            peers=tuple(point.peers.value for point in points),
            metrics={
                name: tuple(point.metrics[name].value if name in point.metrics else None for point in points)
                for name in self.names
            },
            changes=tuple(self.changes),
        )


class History:
    def __init__(self) -> None:
        self._records: dict[str, _Timeline] = {}
        self._time: float | None = None

    def add(self, diagnosis: Diagnosis) -> None:
        """Those that the first diagnosis finds haven't just joined. A clock that is set back reorders nothing."""
        if not diagnosis.networks:  # nobody answered, which is no news of any run
            return
        first, time = self._time is None, max(round(diagnosis.time, 2), (self._time or 0.0) + 0.01)
        self._time, runs = time, {run.run_id: run for run in diagnosis.runs if run.peers}
        for run in (each for each in runs.values() if each.run_id not in self._records):
            ended = [run_id for run_id in self._records if run_id not in runs]
            if len(self._records) >= MAX_RUNS and ended:
                del self._records[ended[0]]
            if len(self._records) < MAX_RUNS:
                self._records[run.run_id] = _Timeline({peer.peer_id: peer.name for peer in run.peers if first})
        silent = {peer.peer_id for peer in diagnosis.peers if not peer.reachable}
        reasons = {each.peer_id: each.detail for each in reversed(diagnosis.departed)}
        for run_id, record in self._records.items():
            record.add(runs.get(run_id), time, reasons, silent - reasons.keys())

    def runs(self) -> tuple[RunHistory, ...]:
        return tuple(record.history(run_id) for run_id, record in self._records.items())


def _rounded(value: float) -> float:
    return min(max(float(f"{value:.{DIGITS}g}"), -1.7e308), 1.7e308)

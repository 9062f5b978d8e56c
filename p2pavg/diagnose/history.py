"""Each run over time, from the diagnoses of a process that watches. Pure.

1. A run gets a point from each diagnosis while it has trainers, and one more when it has lost them.
2. Time in which nobody watched it, or it had no trainers, is a gap.
3. A trainer that doesn't answer isn't lost until it is known to have left. Nor is one that isn't seen at all, within
   `SETTLING_SECONDS` of the watch's start: after a seed's restart its trainers have yet to come back to it.
4. One that a new history finds has joined, unless its process is older than the watch.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator

from msgspec.structs import replace

from p2pavg.diagnose import marks
from p2pavg.diagnose.history_format import MAX_RUNS, Change, Curve, Line, RunHistory
from p2pavg.diagnose.model import Departed, Diagnosis, ObservedActivity, ObservedRun, RunPeer, RunState
from p2pavg.diagnose.series import bounded, joined, rounded
from p2pavg.errors import Reason
from p2pavg.status.messages import Metrics

SETTLING_SECONDS = 60.0
GAP_SECONDS = 60.0  # at least
ASLEEP_SECONDS = 1800.0  # between two diagnoses
TICK = 0.01


def empty(run_id: str) -> RunHistory:
    return RunHistory(run_id, (), (), (), (), {}, ())


def trainers_of(history: RunHistory) -> dict[str, str]:
    """At its end, by their ids."""
    return {line.peer_id: line.name for line in history.lines if line.present}


class History:
    """`runs` is replaced and never changed, so any thread may read it. `parts` is what the last `add` joined on."""

    def __init__(self, runs: Iterable[RunHistory] = (), began: float | None = None) -> None:
        """By default the watch begins with the first diagnosis."""
        self.runs = {each.run_id: each for each in runs}
        self.parts: dict[str, list[RunHistory]] = {}
        self._began = began

    def add(self, diagnosis: Diagnosis) -> None:
        watched, self.parts = self.parts.keys(), {}
        if not diagnosis.networks:  # nobody answered, which is no news of any run
            return
        self._began = diagnosis.time if self._began is None else self._began
        live, runs = {run.run_id: run for run in diagnosis.runs if run.peers}, dict(self.runs)
        for run_id in [each for each in live if each not in runs]:
            if _make_room(runs, live):
                runs[run_id] = empty(run_id)
        for run_id, history in runs.items():
            parts = _parts(history, live.get(run_id), diagnosis, run_id in watched, diagnosis.time - self._began)
            for part in map(bounded, parts):
                self.parts.setdefault(run_id, []).append(part)
                runs[run_id] = joined(runs[run_id], part)
        self.runs = runs

    def adopt(self, told: RunHistory) -> None:
        """Unless its own goes further back, as when a seed with no folder has restarted."""
        runs, own = dict(self.runs), self.runs.get(told.run_id)
        if told.times[0] <= own.times[0] + GAP_SECONDS if own else _make_room(runs, {}):
            self.runs = runs | {told.run_id: told}

    def drop(self, run_ids: Container[str]) -> None:
        self.runs = {key: each for key, each in self.runs.items() if key not in run_ids}


def _make_room(runs: dict[str, RunHistory], live: dict[str, ObservedRun]) -> bool:
    """For one more, at the cost of the one that ended first."""
    ended = [each for each in runs.values() if each.run_id not in live and not trainers_of(each)]
    if len(runs) >= MAX_RUNS and ended:
        del runs[min(ended, key=lambda each: each.times[-1]).run_id]
    return len(runs) < MAX_RUNS


def _parts(
    history: RunHistory, run: ObservedRun | None, diagnosis: Diagnosis, was_watched: bool, uptime: float
) -> Iterator[RunHistory]:
    """`uptime` is the watch's. A clock that is set back reorders nothing."""
    is_settling = 0 <= uptime < SETTLING_SECONDS
    before, now = trainers_of(history), {peer.peer_id: peer for peer in run.peers} if run else {}
    answers = {peer.peer_id: peer.reachable for peer in diagnosis.peers}
    departed = {each.peer_id: each for each in reversed(diagnosis.departed)}
    missing = {peer_id: name for peer_id, name in before.items() if peer_id not in now}
    doubtful = {each for each in missing if each not in departed and not answers.get(each, not is_settling)}
    if not now and len(doubtful) == len(missing):
        return
    end = history.times[-1] if history.times else 0.0
    time = last_seen = round(max(diagnosis.time, end + TICK), 2)
    point = replace(
        empty(history.run_id),
        times=(time,),
        epochs=history.epochs[-1:] or (0,),
        generations=history.generations[-1:] or (0,),
        samples_per_second=(None,),
        peers=(None,),
    )
    if history.times and time - end > (ASLEEP_SECONDS if was_watched else GAP_SECONDS):
        unseen = tuple(_unseen(*each) for each in before.items())
        yield replace(point, times=(time - TICK,), lines=unseen)
        last_seen = end
    lost = [_loss(time, *each, departed.get(each[0])) for each in missing.items() if each[0] not in doubtful]
    known = before.keys() if history.times else {it.peer_id for it in diagnosis.peers if (it.uptime or 0.0) >= uptime}
    came = [Change(time, peer.name, True, peer_id=peer_id) for peer_id, peer in now.items() if peer_id not in known]
    point = replace(
        point,
        samples_per_second=(0.0,),
        peers=(float(len(now) + len(doubtful)),),
        lines=(*map(_line, now.values()), *(_unseen(*each) for each in missing.items() if each[0] in doubtful)),
        changes=(*lost, *came),
        marks=tuple(marks.of_trainers(history, run, time, last_seen, doubtful)),
    )
    if run:
        point = replace(
            point,
            epochs=(run.epoch,),
            generations=(max(run.generation, *point.generations),),  # which a newcomer has yet to learn
            samples_per_second=(rounded(run.samples_per_second),),
            metrics={} if run.state is RunState.STALLED else _curves(run.metrics),
            marks=(*point.marks, *marks.of_run(history, run, time)),
        )
    elif ended := next((each for each in diagnosis.runs if each.run_id == history.run_id), None):
        point = replace(point, epochs=(max(ended.epoch, *point.epochs),))
    yield point


def _curves(metrics: Metrics) -> dict[str, Curve]:
    return {name: (rounded(value),) for name, value in metrics.items() if value is not None}


def _line(peer: RunPeer) -> Line:
    """One that has stopped still says what it logged last."""
    is_fresh = peer.activity is not ObservedActivity.STOPPED
    metrics = _curves(peer.metrics) if is_fresh else {}
    step = rounded(peer.step_seconds) if is_fresh and peer.step_seconds else None
    return Line(peer.peer_id, peer.name, True, (rounded(peer.samples_per_second),), (step,), metrics)


def _unseen(peer_id: str, name: str) -> Line:
    return Line(peer_id, name, True, (None,), (None,), {})


def _loss(time: float, peer_id: str, name: str, departed: Departed | None) -> Change:
    if departed is None:
        return Change(time, name, False, "nobody saw why", peer_id)
    is_orderly = departed.reason is Reason.LEFT and not departed.failed
    return Change(time, name, False, departed.detail, peer_id, is_orderly, departed.failed)

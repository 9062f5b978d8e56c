"""What a run's charts mark, so that a dip or a spike still has its reason the next morning. Pure functions.

1. A trainer's trouble is marked for as long as it lasts. One that comes back within `SAME_SECONDS` is the same, but
   for a standstill, whose beginning is known. The first steps of a slow spell look like a hang, so its mark takes the
   place of that one. So does a thaw, so a hang counts only from the end of a freeze.
2. A *spike* is a loss that is well above the last few, by their size and by their scatter, or that isn't finite. It
   names the last epoch whose weights gave a good loss, since the rise may have begun a little earlier.
3. A rollback is marked when the trainers have taken it.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Container, Iterator, Sequence

from msgspec.structs import replace

from p2pavg.diagnose.history_format import Mark, MarkKind, RunHistory
from p2pavg.diagnose.model import Condition, ObservedRun, RunPeer
from p2pavg.diagnose.series import leading
from p2pavg.diagnose.trainers import QUIET_SECONDS
from p2pavg.diagnose.words import duration, figure

SAME_SECONDS = 60.0
FIRST_STEPS = 5
RECENT, LAST_FEW = 20, 5  # losses
SCATTERS, RISE = 4, 0.25
_AT_A_STANDSTILL = {
    Condition.HUNG: "its process answered, but it took no step",
    Condition.FROZEN: "its process didn't answer",
    Condition.FAILED: "its optimizer raised an error",
}


def _troubles(peer: RunPeer, peers: Sequence[RunPeer]) -> Iterator[tuple[MarkKind, str, float]]:
    """Each with its reason, and for how long it is known to have lasted."""
    seconds = peer.condition_seconds or 0.0
    if peer.condition in _AT_A_STANDSTILL:
        yield MarkKind(peer.condition), _AT_A_STANDSTILL[peer.condition], seconds
        return
    if peer.condition is Condition.SLOW:
        others = [each.step_seconds for each in peers if each.step_seconds and each is not peer]
        usual = f", and most others' {duration(statistics.median_low(others))}" if others else ""
        yield MarkKind.SLOW, f"its steps took {duration(peer.step_seconds or 0.0)}{usual}", seconds
    if peer.benched:
        yield MarkKind.DROPPED, "it had missed rounds, and they no longer waited for it", 0.0
    elif peer.weight == 0:
        yield MarkKind.DROPPED, "its update was wild, opposed or not finite, and had no weight", 0.0
    elif peer.weight is not None and peer.weight < 1:
        yield MarkKind.CLIPPED, f"its update was too large, and kept {peer.weight:.0%} of its weight", 0.0


def _was_slowness(hang: Mark | None, peer: RunPeer, began: float, time: float) -> bool:
    step = peer.step_seconds or 0.0
    if hang is None or step < QUIET_SECONDS:
        return False
    return abs(hang.time - began) < step and time - hang.time < FIRST_STEPS * step


def of_trainers(
    history: RunHistory, run: ObservedRun | None, time: float, last_seen: float, doubtful: Container[str]
) -> Iterator[Mark]:
    """Those that begin, end or go on again. One that is over ended at `last_seen`."""
    latest = {(each.kind, each.peer_id): each for each in history.marks if each.peer_id}
    peers, generation = (run.peers, run.generation) if run else ((), 0)
    for peer in peers:
        for kind, detail, seconds in _troubles(peer, peers):
            frozen = latest.get((MarkKind.FROZEN, peer.peer_id)) if kind is MarkKind.HUNG else None
            thawed = (frozen.until or time) if frozen else 0.0
            if frozen and time - thawed < QUIET_SECONDS:
                continue
            mark, began = latest.pop((kind, peer.peer_id), None), round(max(time - seconds, thawed), 2)
            leeway = 1.0 if peer.condition in _AT_A_STANDSTILL else SAME_SECONDS
            if kind is MarkKind.SLOW and _was_slowness(latest.get((MarkKind.HUNG, peer.peer_id)), peer, began, time):
                yield replace(latest.pop((MarkKind.HUNG, peer.peer_id)), kind=kind, until=None, detail=detail)
            elif mark is None or (mark.until is not None and began - mark.until > leeway):
                yield Mark(kind, began, None, peer.epoch, generation, detail, peer.name, peer.peer_id)
            elif (going_on := replace(mark, until=None, detail=detail)) != mark:
                yield going_on
    for mark in latest.values():
        if mark.until is None and mark.peer_id not in doubtful:
            yield replace(mark, until=max(last_seen, mark.time))


def of_run(history: RunHistory, run: ObservedRun, time: float) -> Iterator[Mark]:
    if not history.times:
        return
    if run.generation > history.generations[-1]:
        epoch = next((each.epoch for each in run.rollbacks if each.generation == run.generation), run.epoch)
        detail = f"from epoch {history.epochs[-1]} back to epoch {epoch}"
        yield Mark(MarkKind.ROLLBACK, time, time, epoch, run.generation, detail)
    elif (name := leading(history.metrics)) and "loss" in name and name in run.metrics:
        yield from _spike(history, name, run.metrics[name], time)


def _spike(history: RunHistory, name: str, loss: float | None, time: float) -> Iterator[Mark]:
    generation, curve = history.generations[-1], history.metrics[name]
    known = [(at, each) for at, each in enumerate(curve) if each is not None and history.generations[at] == generation]
    recent = [next(same) for _, same in itertools.groupby(known, key=lambda pair: pair[1])][-RECENT:]
    if len(recent) <= LAST_FEW:
        return
    if any(each.kind is MarkKind.SPIKE and each.time >= history.times[recent[0][0]] for each in history.marks):
        return
    losses = [each for _, each in recent]
    scatter = statistics.mean(min(abs(later - earlier), 1e300) for earlier, later in itertools.pairwise(losses))
    if loss is not None and loss <= max(losses[-LAST_FEW:]) + max(SCATTERS * scatter, RISE * abs(losses[-1])):
        return
    while len(recent) > 1 and recent[-1][1] > recent[-2][1] + scatter:
        recent.pop()
    at, good = recent[-1]
    epoch = min(history.epochs[max(at - 1, 0)], history.epochs[at])  # it was logged at some time between the two
    yield Mark(MarkKind.SPIKE, time, time, epoch, generation, f"{name} went from {figure(good)} to {figure(loss)}")

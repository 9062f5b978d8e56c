"""What a run's charts mark, so that a dip or a spike still has its reason the next morning. Pure functions.

1. A trainer's trouble is marked for as long as it lasts. One that comes back within `SAME_SECONDS` is the same.
2. A *spike* is a loss that is well above the last few, by their size and by their scatter, or that isn't finite. It
   names the last epoch whose weights gave a good loss, since the rise may have begun a little earlier.
3. A rollback is marked when the trainers have taken it.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Container, Iterator

from msgspec.structs import replace

from p2pavg.diagnose.history_format import Mark, MarkKind, RunHistory
from p2pavg.diagnose.model import ObservedActivity, ObservedRun, RunPeer
from p2pavg.diagnose.series import leading
from p2pavg.diagnose.words import figure

SAME_SECONDS = 60.0
RECENT, LAST_FEW = 20, 5  # losses
SCATTERS, RISE = 4, 0.25


def _troubles(peer: RunPeer) -> Iterator[tuple[MarkKind, str]]:
    if peer.activity is ObservedActivity.STOPPED:
        yield MarkKind.HUNG, "it answers, but takes no step"


def of_trainers(
    history: RunHistory, run: ObservedRun | None, time: float, last_seen: float, doubtful: Container[str]
) -> Iterator[Mark]:
    """Those that begin, end or go on again. One that is over ended at `last_seen`."""
    latest = {(each.kind, each.peer_id): each for each in history.marks if each.peer_id}
    for peer in run.peers if run else ():
        for kind, detail in _troubles(peer):
            mark = latest.pop((kind, peer.peer_id), None)
            if mark is None or (mark.until is not None and time - mark.until > SAME_SECONDS):
                yield Mark(kind, time, None, peer.epoch, 0, detail, peer.name, peer.peer_id)
            elif mark.until is not None:
                yield replace(mark, until=None)
    for mark in latest.values():
        if mark.until is None and mark.peer_id not in doubtful:
            yield replace(mark, until=max(last_seen, mark.time))


def of_run(history: RunHistory, run: ObservedRun, time: float) -> Iterator[Mark]:
    if not history.times:
        return
    generation = 0
    if generation > history.generations[-1]:
        yield Mark(MarkKind.ROLLBACK, time, time, run.epoch, generation, f"from epoch {history.epochs[-1]}")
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

"""A run's history as it grows: how a new part is joined on, and how the whole stays bounded. Pure functions.

1. At its limit of points, neighbours are merged until a third fewer are left. A point may then span a fixed fraction
   of its age, so the last minutes keep every crawl while a week still fits. The more columns, the lower that limit.
2. Each trainer that is present has a line. Of the others, the latest to leave have one, up to `USUAL_LINES` in all.
3. Marks and changes are never merged. At their limit the oldest goes of whoever has the most, so that one trainer that
   comes and goes all night leaves the others' in place.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec.structs import replace

from p2pavg.diagnose.history_format import (
    MAX_MARKS,
    MAX_POINTS,
    MAX_VALUES,
    Change,
    Curve,
    Line,
    Mark,
    MarkKind,
    RunHistory,
)
from p2pavg.net.wire import MAX_FINITE
from p2pavg.status.messages import MAX_MEMBERS, MAX_METRICS

Event = TypeVar("Event", Mark, Change)

USUAL_LINES = 64
FINEST = 1 / 400  # of a point's age, that it spans
DIGITS = 5


def leading(metrics: Iterable[str]) -> str | None:
    """The metric of which each trainer's own is kept too."""
    return min(metrics, key=lambda name: (name != "loss", "loss" not in name), default=None)


def rounded(value: float) -> float:
    return min(max(float(f"{value:.{DIGITS}g}"), -MAX_FINITE), MAX_FINITE)


def bounded(part: RunHistory) -> RunHistory:
    """So that it can be read back."""
    return replace(part, lines=part.lines[:MAX_MEMBERS], changes=_capped(part.changes), marks=_capped(part.marks))


def joined(old: RunHistory, new: RunHistory) -> RunHistory:
    """A mark of `new` replaces the one that it carries on."""

    def curve(before: Curve | None, after: Curve | None) -> Curve:
        return (before or (None,) * len(old.times)) + (after or (None,) * len(new.times))

    def line(before: Line, after: Line) -> Line:
        return replace(
            after,
            samples_per_second=curve(before.samples_per_second, after.samples_per_second),
            step_seconds=curve(before.step_seconds, after.step_seconds),
            metrics={} if lead is None else {lead: curve(before.metrics.get(lead), after.metrics.get(lead))},
        )

    def blank(model: Line) -> Line:
        return Line(model.peer_id, model.name, False, (), (), {})

    lead = leading(names := list(old.metrics | new.metrics)[:MAX_METRICS])
    earlier = {each.peer_id: each for each in old.lines}
    present = [line(earlier.pop(each.peer_id, blank(each)), each) for each in new.lines]
    absent = sorted(earlier.values(), key=lambda each: not each.present)[: max(USUAL_LINES - len(present), 0)]
    history = RunHistory(
        run_id=old.run_id,
        times=old.times + new.times,
        epochs=old.epochs + new.epochs,
        generations=old.generations + new.generations,
        samples_per_second=old.samples_per_second + new.samples_per_second,
        peers=old.peers + new.peers,
        metrics={name: curve(old.metrics.get(name), new.metrics.get(name)) for name in names},
        lines=(*present, *(line(each, blank(each)) for each in absent)),
        changes=_capped(old.changes + new.changes),
        marks=_capped({_identity(each): each for each in old.marks + new.marks}.values()),
    )
    limit = min(MAX_POINTS, MAX_VALUES // len(history.curves))
    return history if len(history.times) < limit else _merged(history, _groups(history.times, 2 * limit // 3))


def _identity(mark: Mark) -> tuple[object, ...]:
    """A hang may turn out to be a slow step."""
    return MarkKind.SLOW if mark.kind is MarkKind.HUNG else mark.kind, mark.peer_id, mark.time


def _capped(every: Iterable[Event]) -> tuple[Event, ...]:
    events = list(every)
    counts = Counter(each.name for each in events)
    while len(events) > MAX_MARKS:
        counts[events.pop(max(range(len(events)), key=lambda at: counts[events[at].name])).name] -= 1
    return tuple(events)


def _groups(times: tuple[float, ...], most: int) -> list[range]:
    """The points that become one. The first stays alone, and so says when the history began."""
    groups, span = [range(at, at + 1) for at in range(len(times))], FINEST
    while len(groups) > most:
        kept = groups[:2]
        for group in groups[2:]:
            start, end = times[kept[-1].start - 1], times[group[-1]]
            if end - start < span * (times[-1] - end):
                kept[-1] = range(kept[-1].start, group.stop)
            else:
                kept.append(group)
        groups, span = kept, 1.25 * span
    return groups


def _merged(history: RunHistory, groups: list[range]) -> RunHistory:
    seconds = [1.0, *(later - earlier for earlier, later in itertools.pairwise(history.times))]

    def mean(curve: Curve, group: range) -> float | None:
        known = [(seconds[at], value) for at in group if (value := curve[at]) is not None]
        total = sum(weight for weight, _ in known)
        return rounded(sum(weight / total * value for weight, value in known)) if known else None

    def means(curve: Curve) -> Curve:
        return tuple(curve[each[0]] if len(each) == 1 else mean(curve, each) for each in groups)

    return replace(
        history,
        times=tuple(history.times[each[-1]] for each in groups),
        epochs=tuple(history.epochs[each[-1]] for each in groups),
        generations=tuple(history.generations[each[-1]] for each in groups),
        samples_per_second=means(history.samples_per_second),
        peers=means(history.peers),
        metrics=_each(history.metrics, means),
        lines=tuple(
            replace(
                line,
                samples_per_second=means(line.samples_per_second),
                step_seconds=means(line.step_seconds),
                metrics=_each(line.metrics, means),
            )
            for line in history.lines
        ),
    )


def _each(curves: dict[str, Curve], function: Callable[[Curve], Curve]) -> dict[str, Curve]:
    return {name: function(curve) for name, curve in curves.items()}

"""Looks for a system's fastest settings on a link, in the same way for both.

From the best of its starts it moves to the best neighbour, until none is better. A candidate's steps come from short
runs with no network, and its seconds a round from a line through two sizes of round, at which real peers were timed.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from scripts.benchmarks.torchft import offline
from scripts.benchmarks.torchft.plans import RTT_MS, STEP_SECONDS, Link, Plan, Settings
from scripts.benchmarks.torchft.race import Entry, Result

SYSTEMS = ("p2pavg", "torchft")
SEEDS = (3, 4)  # not those that then judge the winner
SIZES, ROUNDS, INTERVAL = (4, 32), 4, 10  # of the rounds that are timed, as a number of fragments
AXES = {
    "epochs": (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 96),
    "fragments": (1, 2, 4, 8, 16),
    "overlap": (0, 0.25, 0.5, 0.75, 1),
    "rate": (0.7, 0.85, 1, 1.2, 1.4, 1.7, 2),
    "momentum": (0, 0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9),
    "alpha": (0, 0.25, 0.5, 0.75),
    "bits": (4, 8, 32),
}


class Cost(NamedTuple):
    """Of a round, in seconds."""

    fixed: float
    per_byte: float


def time_rounds(link: Link, run: Callable[[list[Entry]], list[Result]]) -> dict[str, Cost]:
    plans = [Plan(Settings(system, 1, size), INTERVAL, ROUNDS * INTERVAL) for system in SYSTEMS for size in SIZES]
    results = dict(zip(plans, run([Entry(plan, link) for plan in plans]), strict=True))

    def cost(system: str) -> Cost:
        own = [each for each in plans if each.settings.system == system]
        seconds = [statistics.median(results[each].stalls[1:]) for each in own]
        line = statistics.linear_regression([each.round_bytes for each in own], seconds)
        return Cost(line.intercept, line.slope)

    return {system: cost(system) for system in SYSTEMS}


def estimate(plan: Plan, loss: float, cost: Cost) -> float:
    """The seconds to the target. torchft's trainer waits for each quorum, whatever the overlap."""
    steps = offline.steps_needed(plan, loss)
    hidden = plan.overlap_steps * steps / plan.steps * STEP_SECONDS
    least = RTT_MS / 1e3 if plan.settings.system == "torchft" else 0
    stall = max(cost.fixed + cost.per_byte * plan.round_bytes - hidden, least)
    return steps * STEP_SECONDS + len(plan.landings) * stall


def neighbours(settings: Settings, axes: Sequence[str]) -> Iterator[Settings]:
    def moved(start: Settings, axis: str) -> list[Settings]:
        if (value := getattr(start, axis)) is None:
            return [replace(start, momentum=each) for each in (0.2, 0.5)]
        at = AXES[axis].index(value)
        near = [*AXES[axis][max(at - 1, 0) : at], *AXES[axis][at + 1 : at + 2], *[None] * (axis == "momentum")]
        return [replace(start, **{axis: each}) for each in near]

    for axis in axes:
        yield from moved(settings, axis)
    for one, other in (("epochs", "fragments"), ("rate", "momentum")):  # each of these makes up for its partner
        if one in axes and other in axes:
            yield from (each for half in moved(settings, one) for each in moved(half, other))


def search(
    starts: Sequence[Settings], axes: Sequence[str], cost: Cost, losses: offline.Losses
) -> dict[Settings, float]:
    """The estimated seconds of all that it tried."""
    tried: dict[Settings, float] = {}
    candidates, steps = list(starts), offline.USUAL_STEPS
    while plans := [it.plan(steps) for it in candidates if it not in tried and not steps % (it.epochs * it.fragments)]:
        for plan, loss in zip(plans, losses.of(plans, SEEDS), strict=True):
            tried[plan.settings] = estimate(plan, loss, cost)
        candidates = list(neighbours(min(tried, key=tried.__getitem__), axes))
    return tried

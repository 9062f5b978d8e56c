"""What a round shows that is allowed, but seldom meant. Pure functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from p2pavg.net.identity import PeerID
from p2pavg.reminders import listed
from p2pavg.run.habits import Habits
from p2pavg.run.weighing import Weighing

RATE_TOLERANCE = 1e-3


def find_doubts(weighing: Weighing, own: PeerID) -> dict[object, str]:
    """Warnings, each under a key for which it needs saying only once."""
    doubts: dict[object, str] = {}
    total = sum(each.unsent.samples for each in weighing.counted.values())
    for peer_id, each in weighing.counted.items():
        if others := weighing.outweighed_by(peer_id):
            doubts["weight", peer_id] = (
                f"{weighing.label(peer_id)} has {each.unsent.samples / total:.1%} of the weight, with "
                f"{each.unsent.batch:,.0f} samples a step against {others[0].unsent.batch:,.0f}, so the others' work "
                "counts for almost nothing. Check its batch size"
            )
    for peer_id, norm in weighing.wild_but_alone().items():
        doubts["norm", weighing.parent] = (
            f"the update of {weighing.label(peer_id)} has a norm of {norm:.3g}, and none lately was over "
            f"{weighing.largest_norm:.3g}. It counts, since there is no other to compare it to"
        )
    if twins := weighing.twins_with(own):
        doubts["twins", *twins] = (
            f"the updates of {listed(map(weighing.label, twins))} are identical, so they train on the same data and "
            "gain nothing from each other. Choose each one's shard or seed by optimizer.slot"
        )
    theirs = {peer_id: each.habits for peer_id, each in weighing.current.items()}
    return doubts | _compare_habits(weighing.contributions[own].habits, theirs, weighing.label)


def describe_weights(weighing: Weighing) -> str | None:
    """If those of DiLoCo peers differ, which a trainer that comes from OpenDiLoCo doesn't expect."""
    samples = {peer_id: each.unsent.samples for peer_id, each in weighing.counted.items()}
    if len(set(samples.values())) < 2 or not any(each.habits.inner_steps for each in weighing.counted.values()):
        return None
    most, least = max(samples, key=samples.__getitem__), min(samples, key=samples.__getitem__)
    return (
        f"peers are weighed by their samples, and not equally as in OpenDiLoCo: {weighing.label(most)} counts for "
        f"{samples[most]} in this round, and {weighing.label(least)} for {samples[least]}"
    )


def _other_rates(ours: Habits, theirs: Habits) -> tuple[float, float] | None:
    pairs = zip(ours.rates, theirs.rates, strict=False) if ours.step == theirs.step else ()
    return next((pair for pair in pairs if not math.isclose(*pair, rel_tol=RATE_TOLERANCE)), None)


def _compare_habits(ours: Habits, others: Mapping[PeerID, Habits], label: Callable[[PeerID], str]) -> dict[object, str]:
    """A warning for each kind of difference."""

    def differing(field: str) -> list[PeerID]:
        own = getattr(ours, field)
        return [id_ for id_, each in others.items() if own and getattr(each, field) and getattr(each, field) != own]

    doubts: dict[object, str] = {}
    if odd := differing("frozen"):
        doubts["frozen"] = (
            f"the frozen parameters here differ from those of {listed(map(label, odd))}. They are never sent: load the "
            "same on every peer"
        )
    if odd := differing("names"):
        doubts["names"] = (
            f"the parameters here have other names or another order than those of {listed(map(label, odd))}, and are "
            "averaged by position. Pass them in the same order everywhere; with model= a difference is refused"
        )
    if odd := differing("inner_steps"):
        doubts["inner_steps"] = (
            f"num_inner_steps is {ours.inner_steps} here but {others[odd[0]].inner_steps} on {label(odd[0])}, so their "
            "global_step and their schedulers run apart, and finish() can't end them together"
        )
    for peer_id, each in others.items():
        if rates := _other_rates(ours, each):
            doubts["rates"] = (
                f"the learning rate at step {ours.step} was {rates[0]:.4g} here but {rates[1]:.4g} on "
                f"{label(peer_id)}. Unless that is meant, give all peers the same learning rates and schedule"
            )
    return doubts

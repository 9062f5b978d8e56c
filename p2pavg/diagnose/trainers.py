"""How each trainer is, from what it says of itself, or its witnesses of it. Pure functions.

1. A trainer is *quiet* once it hasn't stepped for `QUIET_SECONDS` and for several of its usual steps.
2. A quiet one is *waiting* if its optimizer holds it. It is *paused* if it has said so, or if about as long a pause is
   due, as for an evaluation. Otherwise it is *stopped*.
3. A trainer is *slow* if it has slowed down, or if the others wait for its steps, which take it half as long again as
   most of them. It then stays so until it is within a quarter.
4. One that is silent, with no proof that it is gone, is *frozen* for as long as that is news.
"""

from __future__ import annotations

import statistics
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from p2pavg.diagnose.model import Condition, Departed, ObservedActivity, ObservedPeer, RunPeer
from p2pavg.errors import Reason
from p2pavg.net.transport.channel import Route
from p2pavg.net.transport.dialler import PROVES_ABSENCE
from p2pavg.status.messages import AveragerStatus, TrainerStatus

QUIET_SECONDS, QUIET_STEPS = 10.0, 3
PAUSE_MARGIN = 1.5
DECLARED_SECONDS = 1800.0  # that a first step, or a pause that the trainer has declared, may take
DEAD_SECONDS, DEAD_MARGIN = 300.0, 3
SLOW, STILL_SLOW, SLOW_SECONDS = 1.5, 1.25, 1.0  # times the usual epoch's computing, and at least so much more
AT_REST = {ObservedActivity.STOPPED, ObservedActivity.FINISHED}


class Member(NamedTuple):
    peer: ObservedPeer
    averager: AveragerStatus
    trainer: TrainerStatus


def _quiet_after(trainer: TrainerStatus) -> float:
    return max(QUIET_SECONDS, QUIET_STEPS * trainer.usual_step)


def _stopped_after(trainer: TrainerStatus) -> float:
    if trainer.error:
        return QUIET_SECONDS
    excused = trainer.paused or not trainer.usual_step
    return max(_quiet_after(trainer), PAUSE_MARGIN * trainer.longest_pause, DECLARED_SECONDS if excused else 0.0)


def seems_dead(trainer: TrainerStatus) -> bool:
    """A first evaluation looks like a hang, so an error takes much longer than a warning."""
    return (trainer.away or 0.0) >= max(DEAD_SECONDS, DEAD_MARGIN * _stopped_after(trainer))


def _activity(averager: AveragerStatus, trainer: TrainerStatus, silent: Container[str]) -> ObservedActivity:
    if trainer.away is None:
        moving = averager.current is not None and averager.current.allreduce > 0
        moving = moving and not any(each.peer_id in silent for each in averager.awaited)
        fresh = trainer.stepped_ago is not None and trainer.stepped_ago < QUIET_SECONDS
        return ObservedActivity.TRAINING if moving or fresh else ObservedActivity.WAITING
    if trainer.finished:
        return ObservedActivity.FINISHED
    if trainer.away >= _stopped_after(trainer):
        return ObservedActivity.STOPPED
    if trainer.stepped_ago is None:
        return ObservedActivity.STARTING
    return ObservedActivity.TRAINING if trainer.away < _quiet_after(trainer) else ObservedActivity.PAUSED


def usual_computing(trainers: Iterable[TrainerStatus]) -> float:
    """The seconds of an epoch's steps, among those that wait for each other."""
    times = [each.usual_step * each.awaited_steps for each in trainers if not each.finished]
    return statistics.median_low([each for each in times if each] or [0.0])


def holds_up(trainer: TrainerStatus, usual: float, factor: float = STILL_SLOW) -> bool:
    return trainer.usual_step * trainer.awaited_steps >= max(factor * usual, usual + SLOW_SECONDS)


def describe_members(
    members: Sequence[Member], earlier: Sequence[RunPeer], silent: Container[str]
) -> Iterator[RunPeer]:
    usual = usual_computing(each.trainer for each in members)
    were_slow = {each.peer_id for each in earlier if each.condition is Condition.SLOW}
    for peer, averager, trainer in members:
        activity = _activity(averager, trainer, silent)
        condition, seconds = Condition.of(activity), None
        if trainer.error and trainer.away is not None:
            condition, seconds = Condition.FAILED, trainer.away
        elif condition in (Condition.PAUSED, Condition.HUNG):
            seconds = trainer.away
        elif condition is Condition.TRAINING and (
            trainer.earlier_step or holds_up(trainer, usual, STILL_SLOW if peer.peer_id in were_slow else SLOW)
        ):
            condition, seconds = Condition.SLOW, trainer.slowed_ago
        yield RunPeer(
            peer_id=peer.peer_id,
            name=peer.name,
            activity=activity,
            benched=trainer.benched,
            epoch=trainer.epoch,
            samples_per_second=0.0 if activity in AT_REST else trainer.samples_per_second,
            share=0.0 if trainer.benched else trainer.share,
            computing=trainer.computing,
            seconds_since_step=trainer.stepped_ago,
            route=Route.DIRECT,
            metrics=trainer.metrics,
            condition=condition,
            condition_seconds=seconds,
            step_seconds=trainer.usual_step or None,
            agreement=trainer.agreement,
            weight=trainer.weight,
            samples=trainer.own_samples,
        )


def is_frozen(lost: Departed, silent: Mapping[str, ObservedPeer]) -> bool:
    may_be_there = lost.peer_id in silent and silent[lost.peer_id].failure not in PROVES_ABSENCE
    return may_be_there and lost.was_training and lost.reason is Reason.UNRESPONSIVE


def describe_frozen(lost: Departed) -> RunPeer:
    return RunPeer(
        peer_id=lost.peer_id,
        name=lost.name,
        activity=ObservedActivity.STOPPED,
        benched=False,
        epoch=lost.epoch or 0,
        samples_per_second=0.0,
        share=None,
        computing=None,
        seconds_since_step=lost.seconds_ago,
        route=Route.DIRECT,
        metrics={},
        condition=Condition.FROZEN,
        condition_seconds=lost.seconds_ago,
        samples=lost.samples,
    )

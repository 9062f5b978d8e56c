"""How each training run is doing, from what its trainers, their witnesses and its seeds say. Pure functions.

1. A trainer is *quiet* once it hasn't stepped for `QUIET_SECONDS` and for several of its usual steps.
2. A quiet one is *waiting* if its optimizer holds it. It is *paused* if it has said so, or if about as long a pause is
   due, as for an evaluation. Otherwise it is *stopped*.
3. A trainer is *slow* if it has slowed down, or if the others wait for its steps, which take it half as long again as
   most of them. It then stays so until it is within a quarter.
4. One that is silent, with no proof that it is gone, is *frozen*. It stays in its run for as long as it is news, if any
   trainer of that run answers, is still connected to some peer, or has a port that accepts.
5. A run is *training* only while some trainer isn't quiet, or its tensors are moving. It is *stalled* when all have
   stopped or are gone, or when none has stepped for `WAIT_SECONDS`. Otherwise it is *waiting*, or has *finished*.
6. A run that a seed keeps is gone if it has no trainer, whether or not any witness remembers one.
"""

from __future__ import annotations

import statistics
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from p2pavg.diagnose.departed import Missing
from p2pavg.diagnose.links import costliest
from p2pavg.diagnose.model import (
    Condition,
    Departed,
    LinkHealth,
    ObservedActivity,
    ObservedLink,
    ObservedPeer,
    ObservedRun,
    RunPeer,
    RunState,
    defused,
)
from p2pavg.errors import DialFailure, Reason
from p2pavg.net.transport.channel import Route
from p2pavg.status.departures import MEMORY_SECONDS
from p2pavg.status.messages import MAX_AMOUNT, MAX_METRICS, AveragerStatus, Kept, PeerStatus, TrainerStatus

QUIET_SECONDS, QUIET_STEPS = 10.0, 3
PAUSE_MARGIN = 1.5
DECLARED_SECONDS = 1800.0  # that a first step, or a pause that the trainer has declared, may take
WAIT_SECONDS = 900.0  # longer than a round waits by default
DEAD_SECONDS, DEAD_MARGIN = 300.0, 3
SLOW, STILL_SLOW, SLOW_SECONDS = 1.5, 1.25, 1.0  # times the usual epoch's computing, and at least so much more
_AT_REST = {ObservedActivity.STOPPED, ObservedActivity.FINISHED}


class _Member(NamedTuple):
    peer: ObservedPeer
    averager: AveragerStatus
    trainer: TrainerStatus


class _Keeping(NamedTuple):
    kept: Kept
    idle: float | None  # since its newest snapshot
    uptime: float  # of its seed


def quiet_after(trainer: TrainerStatus) -> float:
    return max(QUIET_SECONDS, QUIET_STEPS * trainer.usual_step)


def stopped_after(trainer: TrainerStatus) -> float:
    if trainer.error:
        return QUIET_SECONDS
    excused = trainer.paused or not trainer.usual_step
    return max(quiet_after(trainer), PAUSE_MARGIN * trainer.longest_pause, DECLARED_SECONDS if excused else 0.0)


def seems_dead(trainer: TrainerStatus) -> bool:
    """A first evaluation looks like a hang, so an error takes much longer than a warning."""
    return (trainer.away or 0.0) >= max(DEAD_SECONDS, DEAD_MARGIN * stopped_after(trainer))


def _activity(averager: AveragerStatus, trainer: TrainerStatus, silent: Container[str]) -> ObservedActivity:
    if trainer.away is None:
        moving = averager.current is not None and averager.current.allreduce > 0
        moving = moving and not any(each.peer_id in silent for each in averager.awaited)
        fresh = trainer.stepped_ago is not None and trainer.stepped_ago < QUIET_SECONDS
        return ObservedActivity.TRAINING if moving or fresh else ObservedActivity.WAITING
    if trainer.finished:
        return ObservedActivity.FINISHED
    if trainer.away >= stopped_after(trainer):
        return ObservedActivity.STOPPED
    if trainer.stepped_ago is None:
        return ObservedActivity.STARTING
    return ObservedActivity.TRAINING if trainer.away < quiet_after(trainer) else ObservedActivity.PAUSED


def build_runs(
    peers: Sequence[ObservedPeer],
    links: Sequence[ObservedLink],
    statuses: Iterable[PeerStatus],
    missing: Missing,
    earlier: Sequence[ObservedRun],
) -> list[ObservedRun]:
    """The largest first, and of those that are gone the latest."""
    members: dict[str, dict[str, _Member]] = {}
    for peer in peers:
        for averager in peer.averagers:
            if averager.trainer:
                members.setdefault(averager.prefix, {})[peer.peer_id] = _Member(peer, averager, averager.trainer)
    lost: dict[str, list[Departed]] = {}
    for each in missing.lost:
        if each.run_id is not None:
            lost.setdefault(each.run_id, []).append(each)
    silent = {peer.peer_id: peer for peer in peers if not peer.reachable}
    alive = missing.heard | {peer_id for peer_id, peer in silent.items() if peer.failure is DialFailure.SILENT}
    indirect = [link for link in links if link.route is not Route.DIRECT and link.health is not LinkHealth.IDLE]
    keeping, order, runs = _keeping(statuses), {peer.peer_id: at for at, peer in enumerate(peers)}, []
    for run_id in sorted({*members, *lost, *keeping}):
        own, gone, seeds = list(members.get(run_id, {}).values()), lost.get(run_id, []), keeping.get(run_id, [])
        frozen = [it for it in gone if it.peer_id in silent and it.was_training and it.reason is Reason.UNRESPONSIVE]
        if own or any(each.peer_id in alive for each in frozen):
            before = [peer for run in earlier if run.run_id == run_id for peer in run.peers]
            rows = sorted([*_rows(own, before, silent), *map(_frozen, frozen)], key=lambda each: order[each.peer_id])
            run = _live(run_id, _with_routes(rows, indirect), [each.trainer for each in own], frozen)
        else:
            run = _gone(run_id, gone, seeds)
        runs.append(_with_kept(run, [each.kept for each in seeds]))
    return sorted(runs, key=lambda run: (-len(run.peers), 0 if run.peers else run.seconds_since_step or MAX_AMOUNT))


def _keeping(statuses: Iterable[PeerStatus]) -> dict[str, list[_Keeping]]:
    """By run, the seed with the most first."""
    found: dict[str, list[_Keeping]] = {}
    for status in statuses:
        for each in status.kept:
            snapshots = tuple(replace(snapshot, seed=status.contact.name) for snapshot in each.snapshots)
            kept = defused(replace(each, snapshots=snapshots))
            idle = max(status.wall_time - kept.snapshots[-1].saved, 0.0) if kept.snapshots else None
            found.setdefault(kept.run_id, []).append(_Keeping(kept, idle, status.process.uptime or 0.0))
    for seeds in found.values():
        seeds.sort(key=lambda each: (each.kept.generation, each.kept.samples, each.kept.finished), reverse=True)
    return found


def _with_kept(run: ObservedRun, kept: Sequence[Kept]) -> ObservedRun:
    snapshots = sorted((it for each in kept for it in each.snapshots), key=lambda each: (each.generation, each.epoch))
    rollbacks = sorted({it for each in kept for it in each.rollbacks}, key=lambda each: each.generation)
    ledger = run.ledger or next((each.ledger for each in kept if each.ledger), ())
    return replace(run, ledger=ledger, snapshots=tuple(snapshots), rollbacks=tuple(rollbacks))


def _live(
    run_id: str, peers: Sequence[RunPeer], trainers: Sequence[TrainerStatus], frozen: Sequence[Departed]
) -> ObservedRun:
    quiet = min((each.seconds_since_step for each in peers if each.seconds_since_step is not None), default=None)
    ranked = sorted(trainers, key=lambda each: (each.generation, each.samples, each.epoch), reverse=True)
    places = [(each.generation, each.epoch, each.samples) for each in ranked]
    generation, epoch, samples = places[0] if places else max((0, it.epoch or 0, it.run_samples or 0) for it in frozen)
    return ObservedRun(
        run_id=run_id,
        state=_state({peer.activity for peer in peers}, quiet),
        epoch=epoch,
        samples=samples,
        samples_per_second=min(sum(peer.samples_per_second for peer in peers if peer.share != 0), MAX_AMOUNT),
        seconds_since_step=quiet,
        metrics=_means(peers),
        peers=tuple(peers),
        generation=generation,
        ledger=next((each.ledger for each in ranked if each.ledger), ()),
    )


def usual_computing(trainers: Iterable[TrainerStatus]) -> float:
    """The seconds of an epoch's steps, among those that wait for each other."""
    times = [each.usual_step * each.awaited_steps for each in trainers if not each.finished]
    return statistics.median_low([each for each in times if each] or [0.0])


def holds_up(trainer: TrainerStatus, usual: float, factor: float = STILL_SLOW) -> bool:
    return trainer.usual_step * trainer.awaited_steps >= max(factor * usual, usual + SLOW_SECONDS)


def _rows(members: Sequence[_Member], earlier: Sequence[RunPeer], silent: Container[str]) -> Iterable[RunPeer]:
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
            samples_per_second=0.0 if activity in _AT_REST else trainer.samples_per_second,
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


def _frozen(lost: Departed) -> RunPeer:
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


def _with_routes(peers: Sequence[RunPeer], links: Sequence[ObservedLink]) -> list[RunPeer]:
    routes = {peer.peer_id: Route.DIRECT for peer in peers}
    for link in (link for link in links if routes.keys() >= set(link.peers)):
        routes |= {end: costliest([routes[end], link.route]) for end in link.peers}
    return [replace(peer, route=routes[peer.peer_id]) for peer in peers]


def _state(activities: set[ObservedActivity], quiet: float | None) -> RunState:
    if ObservedActivity.TRAINING in activities:
        return RunState.TRAINING
    if activities == {ObservedActivity.FINISHED}:
        return RunState.FINISHED
    all_stopped = ObservedActivity.STOPPED in activities and activities <= _AT_REST
    held_up = ObservedActivity.WAITING in activities and ObservedActivity.PAUSED not in activities
    return RunState.STALLED if all_stopped or (held_up and (quiet or 0) >= WAIT_SECONDS) else RunState.WAITING


def _means(peers: Sequence[RunPeer]) -> dict[str, float | None]:
    """Weighted by share, over the peers whose work counts. One peer's NaN shows in its own row, and hides no mean."""
    working = [peer for peer in peers if peer.activity not in _AT_REST and peer.share != 0]
    means: dict[str, float | None] = {}
    for name in sorted({name for peer in peers for name in peer.metrics})[:MAX_METRICS]:
        sources = [peer for peer in working if name in peer.metrics] or peers
        pairs = [(it.share or 1 / len(peers), value) for it in sources if (value := it.metrics.get(name)) is not None]
        total = sum(weight for weight, _ in pairs)
        mean = sum(weight / total * value for weight, value in pairs)
        means[name] = min(max(mean, -1.7e308), 1.7e308) if pairs else None
    return means


def last_wave(lost: Sequence[Departed]) -> list[Departed]:
    """Those whose loss ended a run, of all that it has lost, the latest first."""
    return [each for each in lost if each.seconds_ago - lost[0].seconds_ago < DEAD_SECONDS]


def _gone(run_id: str, lost: Sequence[Departed], seeds: Sequence[_Keeping]) -> ObservedRun:
    """A seed's record knows better than a card whether the run has ended, and where a rollback has left it."""
    if seeds:
        (kept, idle, uptime), ago = seeds[0], lost[0].seconds_ago if lost else None
        ago, state = idle if ago is None else ago, RunState.FINISHED if kept.finished else RunState.STALLED
        if not kept.finished and (uptime if ago is None else ago) >= MEMORY_SECONDS:
            state = RunState.STOPPED
        return ObservedRun(run_id, state, kept.epoch, kept.samples, 0.0, ago, {}, (), kept.generation)
    last = max(last_wave(lost), key=lambda each: each.epoch or 0)
    state = RunState.FINISHED if lost[0].finished else RunState.STALLED
    return ObservedRun(run_id, state, last.epoch or 0, last.run_samples or 0, 0.0, lost[0].seconds_ago, {}, ())

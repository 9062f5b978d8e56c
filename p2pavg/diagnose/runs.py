"""How each training run is doing, from what its trainers say of themselves. Pure functions.

1. A trainer is *quiet* once it hasn't stepped for `QUIET_SECONDS` and for several of its usual steps.
2. A quiet one is *waiting* if its optimizer holds it. It is *paused* if it has said so, or has come back from about as
   long a pause before, as from an evaluation. Otherwise it is *stopped*.
3. A run is *training* only while some trainer isn't quiet, or its tensors are moving. It is *stalled* when all have
   stopped or are gone, or when none has stepped for `WAIT_SECONDS`. Otherwise it is *waiting*.
"""

from __future__ import annotations

from collections.abc import Sequence

from p2pavg.diagnose.links import costliest
from p2pavg.diagnose.model import (
    Departed,
    LinkHealth,
    ObservedActivity,
    ObservedLink,
    ObservedPeer,
    ObservedRun,
    RunPeer,
    RunState,
)
from p2pavg.net.transport.channel import Route
from p2pavg.status.messages import MAX_AMOUNT, MAX_METRICS, AveragerStatus, TrainerStatus

QUIET_SECONDS, QUIET_STEPS = 10.0, 3
PAUSE_MARGIN = 1.5
DECLARED_SECONDS = 1800.0  # that a first step, or a pause that the trainer has declared, may take
WAIT_SECONDS = 900.0  # longer than a round waits by default
DEAD_SECONDS, DEAD_MARGIN = 300.0, 3
_AT_REST = {ObservedActivity.STOPPED, ObservedActivity.FINISHED}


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


def activity_of(averager: AveragerStatus, trainer: TrainerStatus) -> ObservedActivity:
    if trainer.away is None:
        moving = averager.current is not None and averager.current.allreduce > 0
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
    peers: Sequence[ObservedPeer], links: Sequence[ObservedLink], departed: Sequence[Departed], heard: set[str]
) -> tuple[ObservedRun, ...]:
    """The largest first. A run that is `heard` by some peer isn't gone, though no trainer has answered."""
    members: dict[str, dict[str, tuple[ObservedPeer, AveragerStatus, TrainerStatus]]] = {}
    for peer in peers:
        for averager in peer.averagers:
            if averager.trainer:
                members.setdefault(averager.prefix, {})[peer.peer_id] = peer, averager, averager.trainer
    indirect = [link for link in links if link.route is not Route.DIRECT and link.health is not LinkHealth.IDLE]
    runs = [_run(run_id, list(each.values()), indirect) for run_id, each in members.items()]
    lost: dict[str, list[Departed]] = {}
    for each in departed:
        if each.run_id is not None and each.run_id not in members and each.run_id not in heard:
            lost.setdefault(each.run_id, []).append(each)
    return (*sorted(runs, key=lambda run: (-len(run.peers), run.run_id)), *(_gone(*each) for each in lost.items()))


def _run(
    run_id: str, members: Sequence[tuple[ObservedPeer, AveragerStatus, TrainerStatus]], links: Sequence[ObservedLink]
) -> ObservedRun:
    routes = {peer.peer_id: Route.DIRECT for peer, _, _ in members}
    for link in (link for link in links if routes.keys() >= set(link.peers)):
        routes |= {end: costliest([routes[end], link.route]) for end in link.peers}
    peers = [_peer(peer, averager, trainer, routes[peer.peer_id]) for peer, averager, trainer in members]
    quiet = min((each.seconds_since_step for each in peers if each.seconds_since_step is not None), default=None)
    return ObservedRun(
        run_id=run_id,
        state=_state({peer.activity for peer in peers}, quiet),
        epoch=max(peer.epoch for peer in peers),
        samples=max(trainer.samples for _, _, trainer in members),
        samples_per_second=min(sum(peer.samples_per_second for peer in peers if peer.share != 0), MAX_AMOUNT),
        seconds_since_step=quiet,
        metrics=_means(peers),
        peers=tuple(peers),
    )


def _peer(peer: ObservedPeer, averager: AveragerStatus, trainer: TrainerStatus, route: Route) -> RunPeer:
    activity = activity_of(averager, trainer)
    return RunPeer(
        peer_id=peer.peer_id,
        name=peer.name,
        activity=activity,
        benched=trainer.benched,
        epoch=trainer.epoch,
        samples_per_second=0.0 if activity in _AT_REST else trainer.samples_per_second,
        share=0.0 if trainer.benched else trainer.share,
        computing=trainer.computing,
        seconds_since_step=trainer.stepped_ago,
        route=route,
        metrics=trainer.metrics,
    )


def _state(activities: set[ObservedActivity], quiet: float | None) -> RunState:
    if ObservedActivity.TRAINING in activities:
        return RunState.TRAINING
    all_stopped = ObservedActivity.STOPPED in activities and activities <= _AT_REST
    held_up = ObservedActivity.WAITING in activities and ObservedActivity.PAUSED not in activities
    return RunState.STALLED if all_stopped or (held_up and (quiet or 0) >= WAIT_SECONDS) else RunState.WAITING


def _means(peers: Sequence[RunPeer]) -> dict[str, float | None]:
    """Weighted by speed, over the peers whose work counts. One peer's NaN shows in its own row, and hides no mean."""
    working = [peer for peer in peers if peer.samples_per_second and peer.share != 0]
    means: dict[str, float | None] = {}
    for name in sorted({name for peer in peers for name in peer.metrics})[:MAX_METRICS]:
        sources = [peer for peer in working if name in peer.metrics] or peers
        pairs = [(it.samples_per_second or 1.0, value) for it in sources if (value := it.metrics.get(name)) is not None]
        total = sum(weight for weight, _ in pairs)
        mean = sum(weight / total * value for weight, value in pairs)
        means[name] = min(max(mean, -1.7e308), 1.7e308) if pairs else None
    return means


def last_wave(lost: Sequence[Departed]) -> list[Departed]:
    """Those whose loss ended a run, of all that it has lost, the latest first."""
    return [each for each in lost if each.seconds_ago - lost[0].seconds_ago < DEAD_SECONDS]


def _gone(run_id: str, lost: Sequence[Departed]) -> ObservedRun:
    last = max(last_wave(lost), key=lambda each: each.epoch or 0)
    state = RunState.WAITING if lost[0].finished else RunState.STALLED
    return ObservedRun(run_id, state, last.epoch or 0, last.samples or 0, 0.0, lost[0].seconds_ago, {}, ())

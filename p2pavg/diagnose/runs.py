"""How each training run is doing, from what its trainers, their witnesses and its seeds say. Pure functions.

1. A run is *training* only while some trainer is. It is *stalled* when all have stopped or are gone, or when none has
   stepped for `WAIT_SECONDS`. Otherwise it is *waiting*, or has *finished*.
2. It is *gone* when no trainer answers, is still connected to some peer, or has a port that accepts. Until then the
   frozen ones stay in it.
3. One that an owner's seed keeps is listed, whether or not any witness remembers its trainers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from p2pavg.diagnose.departed import Missing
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
    defused,
)
from p2pavg.diagnose.trainers import AT_REST, DEAD_SECONDS, Member, describe_frozen, describe_members, is_frozen
from p2pavg.errors import DialFailure
from p2pavg.net.transport.channel import Route
from p2pavg.net.wire import MAX_FINITE
from p2pavg.status.departures import MEMORY_SECONDS
from p2pavg.status.messages import MAX_AMOUNT, MAX_METRICS, Kept, PeerStatus, TrainerStatus

WAIT_SECONDS = 900.0  # longer than a round waits by default


class _Keeping(NamedTuple):
    kept: Kept
    idle: float | None  # since its newest snapshot
    uptime: float  # of its seed


def build_runs(
    peers: Sequence[ObservedPeer],
    links: Sequence[ObservedLink],
    seeds: Iterable[PeerStatus],
    missing: Missing,
    earlier: Sequence[ObservedRun],
) -> list[ObservedRun]:
    """The largest first, and of those that are gone the latest."""
    members: dict[str, dict[str, Member]] = {}
    for peer in peers:
        for averager in peer.averagers:
            if averager.trainer:
                members.setdefault(averager.prefix, {})[peer.peer_id] = Member(peer, averager, averager.trainer)
    lost: dict[str, list[Departed]] = {}
    for each in missing.lost:
        if each.run_id is not None:
            lost.setdefault(each.run_id, []).append(each)
    silent = {peer.peer_id: peer for peer in peers if not peer.reachable}
    alive = missing.heard | {peer_id for peer_id, peer in silent.items() if peer.failure is DialFailure.SILENT}
    indirect = [link for link in links if link.route is not Route.DIRECT and link.health is not LinkHealth.IDLE]
    keeping, order, runs = _keeping(seeds), {peer.peer_id: at for at, peer in enumerate(peers)}, []
    for run_id in sorted({*members, *lost, *keeping}):
        own, gone, kept = list(members.get(run_id, {}).values()), lost.get(run_id, []), keeping.get(run_id, [])
        frozen = [each for each in gone if is_frozen(each, silent)]
        if own or any(each.peer_id in alive for each in frozen):
            before = [peer for run in earlier if run.run_id == run_id for peer in run.peers]
            rows = sorted(
                [*describe_members(own, before, silent), *map(describe_frozen, frozen)],
                key=lambda each: order[each.peer_id],
            )
            run = _live(run_id, _with_routes(rows, indirect), [each.trainer for each in own], frozen)
        else:
            run = _gone(run_id, gone, kept)
        runs.append(_with_kept(run, [each.kept for each in kept]))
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
    """A seed has checked the owners' orders, while a trainer may claim any generation."""
    snapshots = sorted((it for each in kept for it in each.snapshots), key=lambda each: (each.generation, each.epoch))
    rollbacks = sorted({it for each in kept for it in each.rollbacks}, key=lambda each: each.generation)
    ledger = run.ledger or next((each.ledger for each in kept if each.ledger), ())
    proven = max([it.generation for it in kept] + [it.generation for it in rollbacks], default=run.generation)
    run = replace(run, generation=min(run.generation, proven))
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
    all_stopped = ObservedActivity.STOPPED in activities and activities <= AT_REST
    held_up = ObservedActivity.WAITING in activities and ObservedActivity.PAUSED not in activities
    return RunState.STALLED if all_stopped or (held_up and (quiet or 0) >= WAIT_SECONDS) else RunState.WAITING


def _means(peers: Sequence[RunPeer]) -> dict[str, float | None]:
    """Weighted by share, over the peers whose work counts. One peer's NaN shows in its own row, and hides no mean.

    A newcomer may not have the run's weights yet, so it counts only in a first epoch.
    """
    working = [peer for peer in peers if peer.activity not in AT_REST and peer.share != 0]
    working = [peer for peer in working if peer.share] or working
    logged = Counter(name for peer in peers for name in peer.metrics)
    means: dict[str, float | None] = {}
    for name in sorted(sorted(logged, key=lambda name: (-logged[name], name))[:MAX_METRICS]):
        sources = [peer for peer in working if name in peer.metrics] or peers
        pairs = [(it.share or 1 / len(peers), value) for it in sources if (value := it.metrics.get(name)) is not None]
        total = sum(weight for weight, _ in pairs)
        mean = sum(weight / total * value for weight, value in pairs)
        means[name] = min(max(mean, -MAX_FINITE), MAX_FINITE) if pairs else None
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

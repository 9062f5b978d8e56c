"""Whether a run makes progress, and whether each trainer's work counts."""

from __future__ import annotations

from collections.abc import Iterator

from p2pavg.diagnose.departed import NEWS_SECONDS
from p2pavg.diagnose.findings.options import options_of
from p2pavg.diagnose.findings.swarm import Swarm, apart, camps
from p2pavg.diagnose.model import (
    Condition,
    Departed,
    Finding,
    Kind,
    ObservedActivity,
    RunPeer,
    RunState,
    Severity,
)
from p2pavg.diagnose.runs import last_wave
from p2pavg.diagnose.trainers import DEAD_SECONDS, seems_dead
from p2pavg.diagnose.words import capped, count, duration, listed
from p2pavg.errors import Reason
from p2pavg.status.messages import TrainerStatus

DROPPED_EPOCHS = 2  # in a row

_HUNG = (
    "`py-spy dump` on that process shows where it is: often in a data loader, a collective or a file system. If it "
    "pauses on purpose, do that inside `optimizer.tracker.pause_updates()`."
)
_RESTART = (
    "Read the end of the trainers' logs, and `dmesg` for an out-of-memory kill. Then start them again: they go on from "
    "a seed's snapshot, or from their checkpoints. A run that ends on purpose should call `optimizer.finish()`."
)


def gone_runs(swarm: Swarm) -> Iterator[Finding]:
    """Only `finish` tells a good end. Beside a live run, a dead one is old news."""
    replaced = any(run.peers for run in swarm.diagnosis.runs)
    for run in (each for each in swarm.diagnosis.runs if not each.peers):
        lost = last_wave([each for each in swarm.diagnosis.departed if each.run_id == run.run_id])
        ago = run.seconds_since_step
        if not lost and run.state is not RunState.STALLED:
            continue
        severity, advice = Severity.WARNING, _RESTART
        if run.state is RunState.FINISHED:
            severity, end, advice = Severity.INFO, "finished", "Nothing: its last trainer called `optimizer.finish()`."
        elif not lost:
            end = "was last saved" if run.snapshots else "stopped"
        elif lost[0].was_training and lost[0].reason is not Reason.LEFT:
            severity, end = Severity.ERROR, "failed" if lost[0].failed else "lost its last trainer"
        else:
            end = "shut down"
        if replaced:
            severity = Severity.WARNING if severity is Severity.ERROR and (ago or 0) < NEWS_SECONDS else Severity.INFO
        when = "" if ago is None else f" {duration(ago)} ago,"
        yield Finding(
            kind=Kind.RUN_GONE,
            severity=severity,
            peers=tuple(each.peer_id for each in lost),
            message=f"The run '{run.run_id}' is gone: it {end}{when} at epoch {run.epoch}",
            evidence=capped(map(_departure, lost))
            or ("a seed has its record, which isn't finished, but no peer remembers how its trainers left",),
            advice=advice,
        )


def _departure(lost: Departed) -> str:
    return f"{lost.name}, {duration(lost.seconds_ago)} ago: {lost.detail}"


def failed_trainers(swarm: Swarm) -> Iterator[Finding]:
    """Where the run is gone, its own finding names them, unless it has finished."""
    for run in (each for each in swarm.diagnosis.runs if each.peers or each.state is RunState.FINISHED):
        lost = [each for each in swarm.diagnosis.departed if each.run_id == run.run_id and each.failed]
        for some in apart([each for each in lost if each.seconds_ago < NEWS_SECONDS]):
            names = listed([each.name for each in some])
            yield Finding(
                kind=Kind.FAILED_TRAINER,
                severity=Severity.WARNING,
                peers=tuple(each.peer_id for each in some),
                message=f"{names} left '{run.run_id}'" + (f": {some[0].detail}" if len(some) == 1 else ", and failed"),
                evidence=capped(f"{_departure(each)}, at epoch {each.epoch}" for each in some),
                advice="The error is at the end of its own log. Once that is mended, start it again: it takes the "
                "run's state from the others.",
            )


def stalled_runs(swarm: Swarm) -> Iterator[Finding]:
    for run in (each for each in swarm.diagnosis.runs if each.peers and each.state is RunState.STALLED):
        members = [(peer, it) for peer, it in swarm.members(run) if peer.activity is not ObservedActivity.FINISHED]
        stopped = [(peer, trainer) for peer, trainer in members if peer.activity is ObservedActivity.STOPPED]
        waiting = [peer.peer_id for peer, _ in members if peer.activity is ObservedActivity.WAITING]
        quiet = "ever" if run.seconds_since_step is None else f"for {duration(run.seconds_since_step)}"
        waits = [f"the optimizer of {swarm.name.of(waiting)} waits for others"] if waiting else []
        frozen = [peer.peer_id for peer in run.peers if peer.condition is Condition.FROZEN]
        waits += [f"no answer comes from {swarm.name.of(frozen)}"] if frozen else []
        is_long = (run.seconds_since_step or DEAD_SECONDS) >= DEAD_SECONDS
        is_dead = is_long and (stopped or frozen) and all(seems_dead(it) for _, it in stopped)
        if not (members or is_dead):  # each has a finding, as a peer that doesn't answer
            continue
        yield Finding(
            kind=Kind.RUN_STALLED,
            severity=Severity.ERROR if is_dead else Severity.WARNING,
            peers=tuple(peer.peer_id for peer, _ in stopped),
            message=f"The run '{run.run_id}' is stalled at epoch {run.epoch}: no trainer has stepped {quiet}",
            evidence=(*capped(_absence(swarm, *each) for each in stopped), *waits),
            advice=_HUNG if stopped else "See what it is waiting for, in the other findings or a trainer's log.",
            affected=tuple(waiting),
        )


def stopped_trainers(swarm: Swarm) -> Iterator[Finding]:
    """A pause is named too, since a hang begins as one."""
    for run in (each for each in swarm.diagnosis.runs if each.state is not RunState.STALLED):
        for activity in (ObservedActivity.STOPPED, ObservedActivity.PAUSED):
            found = [(peer, trainer) for peer, trainer in swarm.members(run) if peer.activity is activity]
            for some in filter(None, apart(found) if activity is ObservedActivity.STOPPED else [found]):
                ids, dead = tuple(peer.peer_id for peer, _ in some), any(seems_dead(it) for _, it in some)
                severity = Severity.INFO if activity is ObservedActivity.PAUSED else Severity.WARNING
                verb = f"{'has' if len(ids) == 1 else 'have'} {activity}"
                benched = ["rounds go on without waiting for it"] if all(peer.benched for peer, _ in some) else []
                yield Finding(
                    kind=Kind.STOPPED_TRAINER,
                    severity=Severity.ERROR if dead else severity,
                    peers=ids,
                    message=f"{swarm.name.of(ids)} {verb} training in '{run.run_id}'",
                    evidence=(*capped(_absence(swarm, *each) for each in some), *benched),
                    advice=_HUNG
                    if activity is ObservedActivity.STOPPED
                    else "Nothing, if it evaluates or saves a checkpoint.",
                    affected=tuple(peer.peer_id for peer in run.peers if peer.activity is ObservedActivity.WAITING),
                )


def _absence(swarm: Swarm, peer: RunPeer, trainer: TrainerStatus) -> str:
    name, away = swarm.name(peer.peer_id), duration(trainer.away or 0.0)
    if trainer.error:
        return f"the optimizer of {name} raised {away} ago: {trainer.error}"
    if trainer.stepped_ago is None:
        return f"{name} answers, but hasn't taken its first step in {away}"
    habits = [
        f"a step usually takes {duration(trainer.usual_step)}" if trainer.usual_step else "",
        f"it pauses regularly, last time for {duration(trainer.longest_pause)}" if trainer.longest_pause else "",
        "it has said that it pauses" if trainer.paused else "",
    ]
    return "; ".join(filter(None, [f"{name} answers, but hasn't called step for {away}", *habits]))


def dropped_updates(swarm: Swarm) -> Iterator[Finding]:
    for run, peer, trainer in swarm.all_members():
        if trainer.dropped_epochs >= DROPPED_EPOCHS:
            yield Finding(
                kind=Kind.UPDATES_DROPPED,
                severity=Severity.ERROR,
                peers=(peer.peer_id,),
                message=f"'{run.run_id}' has dropped the updates of {swarm.name(peer.peer_id)} in each of its last "
                f"{count(trainer.dropped_epochs, 'epoch')}",
                evidence=(trainer.drop_reason,),
                advice="The others are unharmed, but this peer's work is wasted. Check its data, its learning "
                "rate, the sign of its loss and its precision, and its GPU's memory if nothing else is odd.",
            )
        elif trainer.clipped:
            yield Finding(
                kind=Kind.UPDATES_CLIPPED,
                severity=Severity.WARNING,
                peers=(peer.peer_id,),
                message=f"'{run.run_id}' keeps clipping the updates of {swarm.name(peer.peer_id)}",
                evidence=(trainer.clipped,),
                advice="Check its learning rate, the sign of its loss and its data. If it is meant to differ that "
                "much, give every peer `DiLoCoOptimizer(max_update_ratio=None)`, which leaves the run unguarded.",
            )


def benched(swarm: Swarm) -> Iterator[Finding]:
    """One that has stopped or paused has a finding of its own."""
    for run in swarm.diagnosis.runs:
        active = (ObservedActivity.TRAINING, ObservedActivity.WAITING)
        if found := [(peer, it) for peer, it in swarm.members(run) if peer.benched and peer.activity in active]:
            ids = tuple(peer.peer_id for peer, _ in found)
            yield Finding(
                kind=Kind.BENCHED,
                severity=Severity.WARNING,
                peers=ids,
                message=f"The rounds of '{run.run_id}' no longer wait for {swarm.name.of(ids)}",
                evidence=capped(
                    f"{swarm.name(peer.peer_id)} was awaited in vain, and is at epoch {peer.epoch} of {run.epoch}; a "
                    f"step takes it {duration(trainer.usual_step)}"
                    for peer, trainer in found
                ),
                advice="Its samples are lost until it comes to a round in time. Give it a smaller batch, shorten its "
                f"pauses, or raise {options_of(swarm.averagers_of(run.run_id)).patience} on every peer.",
            )


def weights(swarm: Swarm) -> Iterator[Finding]:
    for run, peer, trainer in swarm.all_members():
        if trainer.outweighs and peer.share and len(run.peers) > 1:
            others = [each for each in run.peers if each is not peer]
            best = max(each.share or 0.0 for each in others)
            yield Finding(
                kind=Kind.DOMINANT_PEER,
                severity=Severity.WARNING,
                peers=(peer.peer_id,),
                message=f"{swarm.name(peer.peer_id)} has {peer.share:.1%} of the weight in '{run.run_id}'",
                evidence=(f"the next trainer has {best:.1%}",),
                advice="The others' work counts for little. Unless it is that much faster, check that every peer gives "
                f"{options_of(swarm.averagers_of(run.run_id)).batch} in one unit, such as sequences and not tokens.",
                affected=tuple(each.peer_id for each in others),
            )


def same_data(swarm: Swarm) -> Iterator[Finding]:
    for run in swarm.diagnosis.runs:
        twins = [(peer.peer_id, it.twins) for peer, it in swarm.members(run) if it.twins and not peer.benched]
        alike = camps(twins, lambda each: min(each[0], *each[1]))
        if groups := [[peer_id for peer_id, _ in camp] for camp in alike if len(camp) > 1]:
            yield Finding(
                kind=Kind.SAME_DATA,
                severity=Severity.WARNING,
                peers=swarm.name.sorted(each for group in groups for each in group),
                message=f"{listed([swarm.name(it) for group in groups for it in group])} repeat one another's work in "
                f"'{run.run_id}': they train on the same data",
                evidence=capped(f"the last updates of {swarm.name.of(group)} were identical" for group in groups),
                advice="Choose each peer's shard or seed by `optimizer.slot`.",
            )


def separate_runs(swarm: Swarm) -> Iterator[Finding]:
    """Runs with one model, of which some have a lone trainer, as after a slip in an id."""
    working = [run for run in swarm.diagnosis.runs if run.state is not RunState.FINISHED and swarm.members(run)]
    for alike in camps(working, lambda run: min(each.schema for each in swarm.averagers_of(run.run_id))):
        if len(alike) > 1 and (lone := [run for run in alike if len(run.peers) == 1]):
            first, others = lone[-1], [f"'{run.run_id}'" for run in alike if run is not lone[-1]]
            yield Finding(
                kind=Kind.SEPARATE_RUNS,
                severity=Severity.WARNING,
                peers=swarm.name.sorted({run.peers[0].peer_id for run in lone}),
                message=f"{swarm.name(first.peers[0].peer_id)} is alone in '{first.run_id}', and the same model is "
                f"being trained in {listed(others)}",
                evidence=capped(f"'{run.run_id}' has {count(len(run.peers), 'trainer')}" for run in alike),
                advice="If they are meant to train together, give them the same run id. Otherwise nothing.",
            )


def unkept_runs(swarm: Swarm) -> Iterator[Finding]:
    for seed in (each for each in swarm.live if each.unkept):
        runs = listed([f"'{each.run_id}'" for each in seed.unkept])
        yield Finding(
            kind=Kind.NOT_KEPT,
            severity=Severity.WARNING,
            peers=(seed.peer_id,),
            message=f"The seed {swarm.name(seed.peer_id)} can't keep new snapshots of {runs}",
            evidence=capped(f"'{each.run_id}': {each.why}" for each in seed.unkept),
            advice="What it has kept is safe, but later work is lost if all trainers stop without checkpoints. Free "
            "its disk, and restart it with more room, such as `p2pavg dht --keep-gb 100`.",
        )

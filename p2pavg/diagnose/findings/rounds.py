"""Who keeps the rounds waiting, and where their time goes."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator

from p2pavg.diagnose.findings.options import options_of
from p2pavg.diagnose.findings.swarm import Charge, Group, Swarm, apart, occasions
from p2pavg.diagnose.links import was_away
from p2pavg.diagnose.model import Condition, Finding, Kind, ObservedActivity, Severity
from p2pavg.diagnose.trainers import holds_up, usual_computing
from p2pavg.diagnose.words import capped, count, duration, listed, size
from p2pavg.errors import Reason
from p2pavg.net.transport.channel import Route
from p2pavg.status.messages import AveragerStatus, Named, StepStatus, TrainerStatus

NOTABLE_WAIT, LONG_WAIT = 1.0, 10.0
MIN_ROUNDS = 3  # to speak of a habit
HABIT = 0.6  # of the rounds
MENDED_ROUNDS = 2  # in time, which end one
LATE_SECONDS, LATE_SHARE = 0.25, 0.1  # at least, and of the time from one round to the next
BOUND_SECONDS, BOUND_SHARE = 1.0, 0.5
_SLOW = "Check its GPU's clocks, its storage and what else runs there"
_DROPS = (Reason.DISCONNECTED, Reason.UNRESPONSIVE)


def waiting(swarm: Swarm) -> Iterator[Finding]:
    """A wait for peers that are on their way comes and goes with each round, so their own findings have to warn."""
    for prefix, group in swarm.groups:
        waiters = {peer_id: each for peer_id, each in group.items() if _is_held_up(each)}
        if not waiters:
            continue
        longest = max(waiters.values(), key=lambda each: each.waited)
        awaited = {named.peer_id: named for each in waiters.values() for named in each.awaited}
        # One that is itself waiting is only a link in the chain.
        roots = [named for peer_id, named in awaited.items() if peer_id not in group or not group[peer_id].waited]
        if not roots and any(each.current and each.current.allreduce for each in waiters.values()):
            continue  # data is moving among all of them
        options = options_of(group.values())
        moving = (ObservedActivity.TRAINING, ObservedActivity.PAUSED)
        coming = {it.peer_id for run, it, _ in swarm.all_members() if run.run_id == prefix and it.activity in moving}
        coming.update(_habitually_late(swarm, prefix, group))
        is_usual = roots and all(named.peer_id in coming for named in roots)
        whom = f" for {listed([swarm.name(named.peer_id, named.name) for named in roots])}" if roots else ""
        who = f"{swarm.name.of(waiters)} {'has' if len(waiters) == 1 else 'have'}"
        yield Finding(
            kind=Kind.WAITING,
            severity=Severity.WARNING if longest.waited >= LONG_WAIT and not is_usual else Severity.INFO,
            peers=tuple(named.peer_id for named in roots),
            message=f"A round of '{prefix}' has been waiting {duration(longest.waited)}{whom}",
            evidence=(f"{who} stepped", *capped([_doing(swarm, group, it) for it in roots] or [longest.explanation])),
            advice="See what that peer is busy with (`py-spy dump`): data loading, evaluation or a checkpoint. The "
            f"others wait for as long as {options.patience} says, and then go on without it."
            if roots
            else "Start the missing peers with the same prefix or run id and the same initial peers, or ask for fewer, "
            f"as with {options.fewer_peers}.",
            affected=swarm.name.sorted(waiters),
        )


def _is_held_up(averager: AveragerStatus) -> bool:
    """A streaming trainer computes while its round waits."""
    return averager.waited >= NOTABLE_WAIT and not (averager.trainer and averager.trainer.away is not None)


def _doing(swarm: Swarm, group: Group, named: Named) -> str:
    name, averager = swarm.name(named.peer_id, named.name), group.get(named.peer_id)
    if averager is None:
        return f"{name} is cut off from them" if swarm.is_live(named.peer_id) else f"{name} doesn't answer"
    if averager.current:
        return f"{name} answers, and has begun its step but not triggered it"
    if (trainer := averager.trainer) and trainer.stepped_ago is not None:
        return f"{name} answers, and last stepped {duration(trainer.stepped_ago)} ago, to step {trainer.global_step}"
    if not averager.steps:
        return f"{name} answers, but has never called step"
    ago = duration(averager.steps[-1].ended_ago)
    return f"{name} answers, but hasn't called step since its last one ended {ago} ago"


def _cycles(averager: AveragerStatus) -> list[tuple[StepStatus, float]]:
    """Each applied step that follows another, with the time from the end of that one to its own."""
    pairs = itertools.pairwise(averager.steps)
    return [(b, a.ended_ago - b.ended_ago) for a, b in pairs if a.applied and b.applied]


def _habitually_late(swarm: Swarm, prefix: str, group: Group) -> dict[str, list[str]]:
    """With the evidence. Members leave matchmaking together, so the one that waited least came last, on any clock."""
    waits: dict[str | None, dict[str, float]] = {}
    period = statistics.median([period for each in group.values() for _, period in _cycles(each)] or [0])
    steps = ((step, peer_id) for peer_id, each in group.items() if each.mode != "aux" for step in each.steps)
    for step, peer_id in sorted(steps, key=lambda each: -each[0].ended_ago):
        if step.applied and step.attempts == 1:
            waits.setdefault(step.round_id, {})[peer_id] = step.matchmaking
    lateness: dict[str, list[float]] = {peer_id: [] for peer_id in group}
    for members in (each for each in waits.values() if len(each) > 1):
        usual = statistics.median_high(members.values())
        for peer_id, waited in members.items():
            lateness[peer_id].append(usual - waited)
    margin, found = max(LATE_SECONDS, LATE_SHARE * period), dict[str, list[str]]()
    for peer_id, delays in lateness.items():
        late = [each for each in delays if each >= margin]
        if len(late) >= max(MIN_ROUNDS, HABIT * len(delays)) and max(delays[-MENDED_ROUNDS:]) >= margin:
            by = f"{duration(statistics.median(late))} of the {duration(period)} from one round to the next"
            found[peer_id] = [f"it came late to {len(late)} of its last {len(delays)} rounds, by {by}"]
        charges = [each for each in swarm.charges.get(peer_id, []) if each.prefix == prefix and each.step.applied]
        charges = [each for each in charges if each.named.reason is Reason.STRAGGLER and not _was_away(swarm, each)]
        if (missed := occasions(charges)) > 1:
            found.setdefault(peer_id, []).append(f"{missed} recent rounds gave up waiting, and went on without it")
    return found


def _was_away(swarm: Swarm, charge: Charge) -> bool:
    """Whether the accused was frozen or not there, and so wasn't just late."""
    peer, ago = swarm.peers[charge.named.peer_id], charge.step.ended_ago
    return (peer.uptime or 0.0) < ago or any(it.ago <= ago <= it.ago + it.seconds for it in peer.stalls)


def stragglers(swarm: Swarm) -> Iterator[Finding]:
    """A trainer's pace tells long before its rounds do. One that nobody waits for is only named."""
    for prefix, group in swarm.groups:
        late, slowed = _habitually_late(swarm, prefix, group), []
        members = [(it, trainer) for run, it, trainer in swarm.all_members() if run.run_id == prefix]
        usual = usual_computing(trainer for _, trainer in members)
        for peer, trainer in members:
            if peer.condition is Condition.SLOW and peer.peer_id in group and not peer.benched:
                if holds_up(trainer, usual) or peer.peer_id in late:
                    late.setdefault(peer.peer_id, []).insert(0, _pace(trainer, usual))
                else:
                    slowed.append((peer.peer_id, trainer))
        for peer_id, evidence in late.items():
            yield Finding(
                kind=Kind.STRAGGLER,
                severity=Severity.WARNING,
                peers=(peer_id,),
                message=f"{swarm.name(peer_id)} keeps the other peers of '{prefix}' waiting, round after round",
                evidence=tuple(evidence),
                advice=f"It computes or loads data more slowly than the others. {_SLOW}, or give it less work a round. "
                + options_of(group.values()).lateness,
                affected=swarm.name.sorted(each for each in group if each != peer_id),
            )
        for some in apart(slowed):
            ids = tuple(peer_id for peer_id, _ in some)
            yield Finding(
                kind=Kind.STRAGGLER,
                severity=Severity.INFO,
                peers=ids,
                message=f"{swarm.name.of(ids)} slowed down in '{prefix}'",
                evidence=capped(f"{swarm.name(peer_id)}: {_pace(trainer, 0.0)}" for peer_id, trainer in some),
                advice=f"{_SLOW}, unless its steps are meant to take longer now.",
            )


def _pace(trainer: TrainerStatus, usual: float) -> str:
    pace = f"a step takes it {duration(trainer.usual_step)}"
    if trainer.earlier_step:
        return f"{pace}, and took {duration(trainer.earlier_step)} until {duration(trainer.slowed_ago or 0.0)} ago"
    own = duration(trainer.usual_step * trainer.awaited_steps)
    return f"{pace}, so an epoch's take {own}, against the usual {duration(usual)}"


def dropped(swarm: Swarm) -> Iterator[Finding]:
    """Peers that rounds have lost, though they answer now. A relay that was away is no fault of those that need it."""
    relays = [
        swarm.peers[each] for each in {relay for peer in swarm.live for relay in peer.relays} & swarm.peers.keys()
    ]
    for peer in swarm.live:
        charges = [each for each in swarm.charges.get(peer.peer_id, []) if each.named.reason in _DROPS]
        charges = [each for each in charges if each.prefix in peer.prefixes]
        if any(link.route is Route.RELAYED for link in swarm.links_of[peer.peer_id]):
            charges = [each for each in charges if not any(was_away(it, each.step.ended_ago) for it in relays)]
        if charges := [each for each in charges if swarm.network_of[each.witness] == swarm.network_of[peer.peer_id]]:
            last, times = charges[0], occasions(charges)
            ago, uptime = last.step.ended_ago, peer.uptime or 0
            restarted = [f"it has restarted since, {duration(uptime)} ago"] if uptime < ago else []
            yield Finding(
                kind=Kind.DROPPED_PEER,
                severity=Severity.WARNING if times > 1 else Severity.INFO,
                peers=(peer.peer_id,),
                message=f"{swarm.name(peer.peer_id)} dropped out of {count(times, 'recent round')}, and is back",
                evidence=(f"{duration(ago)} ago, in '{last.prefix}': {last.named.detail}", *restarted),
                advice="The end of its earlier log says why it stopped."
                if restarted
                else "Read its log from that moment. If it pauses for long on purpose, raise "
                "`DHT(peer_timeout=15)` on the peers that it averages with.",
                affected=swarm.name.sorted(each.witness for each in charges if each.witness != peer.peer_id),
            )


def communication_bound(swarm: Swarm) -> Iterator[Finding]:
    for prefix, group in swarm.groups:
        cycles = [_cycles(each) for each in group.values() if each.mode != "aux"]
        if max(map(len, cycles), default=0) < MIN_ROUNDS - 1:
            continue
        exchange = statistics.median(step.allreduce + step.commit for each in cycles for step, _ in each)
        period = max(statistics.median(period for each in cycles for _, period in each), exchange)
        share, trainers = exchange / max(period, 1e-9), [each.trainer for each in group.values()]
        # Of a streamed exchange, only what computing doesn't hide counts.
        share = min([share, *(1 - (each.computing or 1) for each in trainers if each and each.streams)])
        if exchange >= BOUND_SECONDS and share >= BOUND_SHARE:
            moved = statistics.median(step.bytes_moved for each in cycles for step, _ in each)
            yield Finding(
                kind=Kind.COMMUNICATION_BOUND,
                severity=Severity.WARNING,
                peers=swarm.name.sorted(group),
                message=f"The run '{prefix}' spends {share:.0%} of its time exchanging tensors",
                evidence=(
                    f"an exchange takes {duration(exchange)} of the {duration(period)} from one round to the next",
                    f"each peer sends and receives {size(moved)} a round",
                ),
                advice=f"{options_of(group.values()).cheaper} `p2pavg diagnose --probe` shows whether one link holds "
                "the rest back.",
            )

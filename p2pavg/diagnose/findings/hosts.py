"""What is wrong with a peer's process or machine."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from p2pavg.diagnose.findings.swarm import RECENT, Swarm
from p2pavg.diagnose.model import Finding, Kind, Severity
from p2pavg.diagnose.words import capped, count, duration, size
from p2pavg.status.messages import Usage

SKEW = 2.0
MIN_SAMPLES = 15
PARTS = 5  # of the samples, of which the first is warm-up
LEAKED_DESCRIPTORS = 32
LEAKED_BYTES, LEAKED_SHARE = 128e6, 0.05
NEARLY_OUT = 0.9  # of the limit on descriptors


def clocks(swarm: Swarm) -> Iterator[Finding]:
    """Against the median peer, since this machine's own clock may be the wrong one. It only breaks a tie."""
    timed = sorted((peer.clock_offset or 0.0, peer.clock_error, peer.peer_id) for peer in swarm.live)
    middle = timed[(len(timed) - 1) // 2 : len(timed) // 2 + 1]
    usual, doubt, _ = min(middle, key=lambda each: abs(each[0]), default=(0.0, 0.0, ""))
    if off := {each: offset - usual for offset, error, each in timed if abs(offset - usual) > SKEW + error + doubt}:
        yield Finding(
            kind=Kind.CLOCK_SKEW,
            severity=Severity.WARNING,
            peers=swarm.name.sorted(off),
            message=f"The clock is wrong on {swarm.name.of(off)}",
            evidence=capped(
                f"{swarm.name(each)} is {duration(abs(skew))} {'ahead of' if skew > 0 else 'behind'} the others"
                for each, skew in off.items()
            ),
            advice="Turn on NTP there (`timedatectl set-ntp true`). Averaging allows for the offset, but logs and "
            "times that peers pass to each other don't.",
        )


def stalls(swarm: Swarm) -> Iterator[Finding]:
    recent = {peer.peer_id: [each for each in peer.stalls if each.ago < RECENT] for peer in swarm.live}
    if stalled := {peer_id: found for peer_id, found in recent.items() if found}:
        yield Finding(
            kind=Kind.LOOP_STALLS,
            severity=Severity.WARNING,
            peers=tuple(stalled),
            message=f"{swarm.name.of(stalled)} stalled, and answered nobody meanwhile",
            evidence=capped(
                f"{swarm.name(peer_id)}: {count(len(found), 'stall')} of up to "
                f"{duration(max(each.seconds for each in found))}, the last {duration(found[-1].ago)} ago"
                for peer_id, found in stalled.items()
            ),
            advice="The process was paused or swapping, or a thread held the GIL, as a big pickle or garbage "
            "collection does. Move that work to another process, or raise `DHT(peer_timeout=15)` on every peer "
            "that averages.",
        )


def growth(usage: Sequence[Usage], measure: Callable[[Usage], int]) -> int:
    """How far the floor rose, if it rose in every part after warm-up. A cache that fills, or one step up, gives 0."""
    if len(usage) < MIN_SAMPLES:
        return 0
    bounds = [len(usage) * part // PARTS for part in range(1, PARTS + 1)]
    floors = [min(map(measure, usage[start:stop])) for start, stop in itertools.pairwise(bounds)]
    total = floors[-1] - floors[0]
    steady = all(later - earlier > total / (3 * PARTS) for earlier, later in itertools.pairwise(floors))
    return total if steady and total > 0 else 0


def descriptors(swarm: Swarm) -> Iterator[Finding]:
    """A seed has a connection for each newcomer, which is no leak."""
    for peer in (each for each in swarm.live if each.usage and each.max_descriptors):
        first, now, name = peer.usage[0], peer.usage[-1], swarm.name(peer.peer_id)
        nearly_out = now.descriptors >= NEARLY_OUT * (peer.max_descriptors or 0)
        if nearly_out or growth(peer.usage, lambda each: each.descriptors - each.connections) >= LEAKED_DESCRIPTORS:
            yield Finding(
                kind=Kind.DESCRIPTOR_GROWTH,
                severity=Severity.ERROR if nearly_out else Severity.WARNING,
                peers=(peer.peer_id,),
                message=f"{name} {'is nearly out of' if nearly_out else 'keeps opening more'} file descriptors",
                evidence=(
                    f"from {first.descriptors} to {now.descriptors} in {duration(first.ago)}",
                    f"its limit is {peer.max_descriptors}, and its connections to peers take {now.connections}",
                ),
                advice="`ls -l /proc/PID/fd` shows what they are; DataLoader workers that share tensors are a common "
                "cause. Raise `ulimit -n` meanwhile.",
            )


def memory(swarm: Swarm) -> Iterator[Finding]:
    for peer in (each for each in swarm.live if each.usage):
        first, now = peer.usage[0], peer.usage[-1]
        if growth(peer.usage, lambda each: each.memory) >= max(LEAKED_BYTES, LEAKED_SHARE * now.memory):
            yield Finding(
                kind=Kind.MEMORY_GROWTH,
                severity=Severity.WARNING,
                peers=(peer.peer_id,),
                message=f"The memory of {swarm.name(peer.peer_id)} keeps growing",
                evidence=(f"from {size(first.memory)} to {size(now.memory)} in {duration(first.ago)}, with no pause",),
                advice="Look for tensors that each step keeps, such as losses kept without `.item()`. The figure is "
                "the whole process's, and `memray` or `tracemalloc` finds its owner.",
            )

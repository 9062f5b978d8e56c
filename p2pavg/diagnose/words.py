"""Figures and lists, as people read them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from p2pavg.diagnose.model import (
    Condition,
    Diagnosis,
    Kind,
    ObservedActivity,
    ObservedPeer,
    ObservedRun,
    RunPeer,
    RunState,
    Severity,
)

MAX_NAMED = 6  # in one sentence
MAX_EVIDENCE = 6  # lines
# These name a link or many peers, and no one of them is at fault.
_BLAMELESS = (
    Kind.SEPARATE_NETWORKS,
    Kind.BAD_LINK,
    Kind.ONE_WAY_LINK,
    Kind.SLOW_LINK,
    Kind.BAD_NETWORK,
    Kind.RELAYED,
    Kind.OPEN_SWARM,
    Kind.COMMUNICATION_BOUND,
)


class Names:
    """A name gets the end of its peer's id only where two peers share it."""

    def __init__(self, peers: Sequence[ObservedPeer]) -> None:
        counts = Counter(peer.name for peer in peers)
        self._labels = {
            peer.peer_id: peer.name if peer.name and counts[peer.name] == 1 else f"{peer.name} (..{peer.peer_id[-6:]})"
            for peer in peers
        }
        self._order = {peer.peer_id: index for index, peer in enumerate(peers)}

    def __call__(self, peer_id: str, name: str = "") -> str:
        """`name` serves for a peer that the crawl didn't meet."""
        return self._labels.get(peer_id) or f"{name} (..{peer_id[-6:]})".lstrip()

    def sorted(self, peer_ids: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(set(peer_ids), key=lambda each: (self._order.get(each, len(self._order)), each)))

    def of(self, peer_ids: Iterable[str]) -> str:
        return listed([self(each) for each in self.sorted(peer_ids)])


def culprits(diagnosis: Diagnosis) -> dict[str, Severity]:
    """Each peer that a finding blames, with the worst severity."""
    blaming = [each for each in diagnosis.findings if each.kind not in _BLAMELESS and each.severity != Severity.INFO]
    blaming.sort(key=lambda finding: finding.severity is Severity.ERROR)
    return {peer_id: finding.severity for finding in blaming for peer_id in finding.peers}


def tone(diagnosis: Diagnosis) -> Severity | None:
    """None is healthy, which takes fresh evidence that some run, if there are any, makes progress."""
    states = {run.state for run in diagnosis.runs if run.peers} or {run.state for run in diagnosis.runs}
    unproven = None if not states or RunState.TRAINING in states else Severity.INFO
    return next((each for each in (Severity.ERROR, Severity.WARNING) if diagnosis.count(each)), unproven)


def verdict(diagnosis: Diagnosis) -> str:
    counts = [count(n, each) for each in (Severity.ERROR, Severity.WARNING) if (n := diagnosis.count(each))]
    return ", ".join(counts) or ("Not training" if tone(diagnosis) else "Healthy")


def state_of(run: ObservedRun) -> str:
    """Finer than `Run.state`."""
    return "gone" if run.state is RunState.STALLED and not run.peers else run.state


def activity_of(peer: RunPeer) -> str:
    doing, seconds = str(peer.condition), peer.condition_seconds
    if peer.condition is Condition.TRAINING and peer.activity is ObservedActivity.WAITING:
        doing = peer.activity
    if seconds is None and doing in (ObservedActivity.WAITING, Condition.PAUSED, Condition.HUNG):
        seconds = peer.seconds_since_step
    return doing + ("" if seconds is None else f" {duration(seconds)}") + ", benched" * peer.benched


def figure(value: float | None) -> str:
    """A metric or a speed."""
    if value is None:
        return "not finite"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def scope(diagnosis: Diagnosis) -> str:
    silent = sum(not peer.reachable for peer in diagnosis.peers)
    peers = count(len(diagnosis.peers), "peer") + (f" ({silent} not answering)" if silent else "")
    verb = "crawled and probed" if diagnosis.probed else "crawled"
    return f"{peers} in {count(len(diagnosis.networks), 'network')}, {verb} in {duration(diagnosis.seconds)}"


def listed(items: Sequence[str]) -> str:
    if len(items) > MAX_NAMED:
        return f"{', '.join(items[: MAX_NAMED - 1])} and {len(items) - MAX_NAMED + 1} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def capped(lines: Iterable[str]) -> tuple[str, ...]:
    every = tuple(lines)
    more = len(every) - MAX_EVIDENCE + 1
    return every if len(every) <= MAX_EVIDENCE else (*every[: MAX_EVIDENCE - 1], f"and {more} more like these")


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def part(some: int, whole: int, noun: str) -> str:
    if some == whole:
        return f"the one {noun}" if whole == 1 else f"both {noun}s" if whole == 2 else f"all {whole} {noun}s"
    return f"{some} of the {count(whole, noun)}"


def duration(seconds: float) -> str:
    for unit, size, limit in (("ms", 1e-3, 0.9995), ("s", 1, 120), ("min", 60, 7200), ("h", 3600, 172800)):
        if seconds < limit:
            return f"{_short(seconds / size)} {unit}"
    return f"{_short(seconds / 86400)} days"


def size(in_bytes: float) -> str:
    return _scaled(in_bytes, ("B", "kB", "MB", "GB", "TB"))


def rate(bytes_a_second: float) -> str:
    return _scaled(8 * bytes_a_second, ("bit/s", "kbit/s", "Mbit/s", "Gbit/s"))


def _scaled(value: float, units: Sequence[str]) -> str:
    power = next((power for power in range(len(units)) if value < 999.5 * 1000**power), len(units) - 1)
    return f"{_short(value / 1000**power)} {units[power]}"


def _short(value: float) -> str:
    return f"{value:.0f}" if value >= 9.95 else f"{value:.1f}".removesuffix(".0")

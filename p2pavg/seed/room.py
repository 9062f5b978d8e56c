"""Which snapshots a seed keeps. Pure functions.

Any member can make them come faster, but only the seed says when. So both of the first rules go by its clock.

1. It keeps a run's first, its newest four, and the others ever more thinly: about two more each time that their age
   doubles. That holds for an age in snapshots, and for one in time: it opens no gap that is longer than it is old.
2. To make room it deletes those, of any run, that leave the shortest gap, but only if that makes enough.
3. It never deletes a run's newest or its best, or one whose head an order names. Each generation counts as a run of
   its own, and so does another run that had the same id.
4. It doesn't thin away the last one before a spike of the loss, which an owner may want in the morning. That holds for
   a generation's first spike and its latest few. They make room like any other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Iterable

from p2pavg.diagnose.history_format import Mark, MarkKind
from p2pavg.run.keeping.messages import best_of
from p2pavg.run.lineage import Era
from p2pavg.seed.folder import Entry

NEWEST = 4
LATEST_SPIKES = 3


def _histories(entries: Collection[Entry]) -> list[list[Entry]]:
    """Each in the order of its time."""
    runs: dict[tuple[str, bytes, Era], list[Entry]] = defaultdict(list)
    for each in sorted(entries, key=lambda each: each.served.saved):
        runs[each.run_id, each.served.latest.birth, each.served.latest.era].append(each)
    return list(runs.values())


def _spare(history: list[Entry], named: Container[bytes]) -> list[Entry]:
    newest, best = max(each.number for each in history), best_of(each.served for each in history)
    spare = (each for each in history if each.number != newest and each.served is not best)
    return [each for each in spare if each.served.lineage.head not in named]


def _gap(history: list[Entry], entry: Entry) -> tuple[float, float]:
    """That it would leave: its length, and when it ends."""
    index = history.index(entry)
    start, end = (history[at].served.saved for at in (max(index - 1, 0), min(index + 1, len(history) - 1)))
    return end - start, end


def thinned(entries: Collection[Entry], named: Container[bytes] = ()) -> list[Entry]:
    """Those of one run's that go. A snapshot stays for longer, the more often its number can be halved."""
    newest, now = max((each.number for each in entries), default=0), max((e.served.saved for e in entries), default=0)
    going = []
    for history in _histories(entries):
        for each in _spare(history, named):
            length, end = _gap(history, each)
            is_old = newest - each.number >= NEWEST * (each.number & -each.number)
            if is_old and length <= now - end and each is not history[0]:
                history.remove(each)
                going.append(each)
    return going


def before_spikes(entries: Collection[Entry], marks: Iterable[Mark]) -> set[bytes]:
    """Their heads. Of one epoch's snapshots a rollback takes the first."""
    spikes: dict[int, list[int]] = defaultdict(list)
    for mark in (each for each in marks if each.kind is MarkKind.SPIKE):
        spikes[mark.generation].append(mark.epoch)
    lineages = sorted((each.served.lineage for each in entries), key=lambda each: -each.epoch)
    return {
        next((each.head for each in lineages if each.generation == generation and each.epoch <= epoch), b"")
        for generation, epochs in spikes.items()
        for epoch in epochs[:1] + epochs[-LATEST_SPIKES:]
    }


def make_room(entries: Collection[Entry], needed: int, room: int, named: Container[bytes] = ()) -> list[Entry] | None:
    """Those that go, or None if that wouldn't be enough."""
    excess, going = sum(each.served.size for each in entries) + needed - room, []
    spare = [(_gap(history, each), each) for history in _histories(entries) for each in _spare(history, named)]
    for _, each in sorted(spare, key=lambda pair: pair[0]):
        if excess <= 0:
            break
        going.append(each)
        excess -= each.served.size
    return going if excess <= 0 else None


def default_room(entries: Collection[Entry], free: int) -> int:
    """Half of what would be free without them. A disk that others have filled takes none of them away."""
    used = sum(each.served.size for each in entries)
    return max(used, (used + free) // 2)

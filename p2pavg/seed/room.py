"""Which snapshots a seed keeps. Pure functions.

1. It keeps a run's newest four, and older ones ever more thinly: about two more each time that their age doubles.
2. To make room it deletes the oldest, of any run, but only if that makes enough.
3. It never deletes a run's newest or its best, or one whose head an order names. Each generation counts as a run of
   its own, and so does another run that had the same id.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container

from p2pavg.run.keeping.messages import best_of
from p2pavg.run.lineage import Era
from p2pavg.seed.folder import Entry

NEWEST = 4


def _spare(entries: Collection[Entry], named: Container[bytes]) -> list[Entry]:
    runs: dict[tuple[str, bytes, Era], list[Entry]] = defaultdict(list)
    for each in entries:
        runs[each.run_id, each.served.latest.birth, each.served.latest.era].append(each)
    spare = []
    for run in runs.values():
        newest, best = max(each.number for each in run), best_of(each.served for each in run)
        spare += [each for each in run if each.number != newest and each.served is not best]
    return [each for each in spare if each.served.lineage.head not in named]


def thinned(entries: Collection[Entry], named: Container[bytes] = ()) -> list[Entry]:
    """Those of one run's that go. A snapshot stays for longer, the more often its number can be halved."""
    newest = max((each.number for each in entries), default=0)
    return [each for each in _spare(entries, named) if newest - each.number >= NEWEST * (each.number & -each.number)]


def make_room(entries: Collection[Entry], needed: int, room: int, named: Container[bytes] = ()) -> list[Entry] | None:
    """Those that go, or None if that wouldn't be enough."""
    excess, going = sum(each.served.size for each in entries) + needed - room, []
    for each in sorted(_spare(entries, named), key=lambda each: each.served.saved):
        if excess <= 0:
            break
        going.append(each)
        excess -= each.served.size
    return going if excess <= 0 else None


def default_room(entries: Collection[Entry], free: int) -> int:
    """Half of what would be free without them. A disk that others have filled takes none of them away."""
    used = sum(each.served.size for each in entries)
    return max(used, (used + free) // 2)

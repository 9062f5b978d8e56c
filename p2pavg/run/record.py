"""A run's record: the little that the swarm remembers of it, with or without trainers. Pure functions.

1. There is one from the run's first round with work. It has the best lineage that anybody has had, which has the
   run's birth and generation.
2. It may say that the run has *finished*. That is usually at the same lineage, but at a lesser one if the best was lost
   and the trainers went on without it. Only that head is ever called final.
3. A lineage that outranks the finished one clears it. A lesser one neither clears nor replaces it.
4. Of two records, the one with the leading lineage holds, and then the later revision. So copies can be merged in any
   order, and no clock is involved.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec.structs import replace

from p2pavg.net.wire import Count, Message
from p2pavg.run.lineage import MAX_COUNT, Lineage, leading, outranks

MAX_RUN_ID = 512
RunId = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_RUN_ID)]


class Record(Message, frozen=True):
    run_id: RunId
    lineage: Lineage
    finished: Lineage | None = None
    revision: Count = 0  # rises whenever `finished` changes


def merged(records: Iterable[Record | None]) -> Record | None:
    known = [each for each in records if each and each.lineage.birth]
    if (best := leading(each.lineage for each in known)) is None:
        return None
    equals = (each for each in known if each.lineage.head == best.head)
    return max(equals, key=lambda each: (each.revision, each.finished.rank if each.finished else b""))


def updated(record: Record | None, run_id: str, lineage: Lineage, *, finished: bool = False) -> Record | None:
    """Once a trainer is known to be at `lineage`."""
    if not lineage.birth:
        return record
    lineage = replace(lineage, has_donor=True)
    record = record or Record(run_id, lineage)
    if outranks(lineage, record.lineage):
        record = replace(record, lineage=lineage)
    end = lineage if finished else None
    if end != record.finished and (record.finished is None or outranks(lineage, record.finished)):
        record = replace(record, finished=end, revision=min(record.revision + 1, MAX_COUNT))
    return record


def pull_command(run_id: str) -> str:
    """For a message, as it can be pasted into a shell."""
    return f"`p2pavg pull {run_option(run_id)} model/`"


def new_run_advice(run_id: str) -> str:
    return f"For a new run, choose another run_id, or have an owner free this one: `p2pavg forget {run_option(run_id)}`"


def run_option(run_id: str) -> str:
    return f"--run-id{'=' if run_id.startswith('-') else ' '}{shlex.quote(run_id)}"

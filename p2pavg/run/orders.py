"""What the owners' orders mean for one run. Pure.

1. A *rollback* names a snapshot, its *target*. The same state is the *start* of a later generation. A lineage is only
   its donor's word, so the target is named by the time at which its seed saved it, too. Another seed downloads the
   start. The order has a random salt, or a guest could leave a state behind that claims the era which is to come.
2. A lineage of a later generation carries its order's signature, and without a good one counts as generation 0. So
   anybody can check it alone, a checkpoint has it too, and all members of a round come to the same verdict.
3. An order that a seed has signed anew, after a change of the key, makes good the signature of its lineages.
4. A run that is *forgotten* is named by its birth. Its lineages, records and rollbacks count for nothing.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from p2pavg.errors import ProtocolError
from p2pavg.net import wire
from p2pavg.net.access.gate import Gate
from p2pavg.net.access.key import NO_KEY, Key
from p2pavg.net.access.orders import Digest, Kind, Order, digest, is_ordered
from p2pavg.net.wire import Count, Finite, Message
from p2pavg.run.lineage import FIRST_ERA, Era, Hash, Lineage
from p2pavg.run.record import Record, merged, updated

MAX_RUNS_CACHED = 8192


class _Subject(Message, frozen=True):
    run: Digest  # of its id
    birth: Hash
    generation: Count = 0


class _Target(Message, frozen=True):
    lineage: Lineage
    saved: Finite
    salt: Digest


class Rollback(NamedTuple):
    target: Lineage
    saved: float
    start: Lineage


def _subject(run_id: str, birth: bytes, generation: int = 0) -> bytes:
    return wire.encode(_Subject(digest(run_id.encode()), birth, generation))


def rollback_order(key: Key, run_id: str, target: Lineage, saved: float, generation: int, salt: bytes) -> Order:
    detail = wire.encode(_Target(replace(target, has_donor=True, signature=b""), saved, salt))
    return Order.signed(key, Kind.ROLL_BACK, _subject(run_id, target.birth, generation), detail)


def forget_order(key: Key, run_id: str, birth: bytes) -> Order:
    return Order.signed(key, Kind.FORGET, _subject(run_id, birth))


def proven(key: Key, run_id: str, lineage: Lineage) -> Lineage:
    """Rule 2 alone, which needs no knowledge that another peer might lack."""
    if lineage.era == FIRST_ERA:
        return lineage
    subject = _subject(run_id, lineage.birth, lineage.generation)
    is_proven = is_ordered(key, Kind.ROLL_BACK, subject, lineage.order, lineage.signature)
    return lineage if is_proven else replace(lineage, generation=0, order=b"", signature=b"")


class RunOrders:
    """It never changes. The signatures of `orders` have been checked."""

    def __init__(self, run_id: str, key: Key = NO_KEY, orders: Iterable[Order] = ()) -> None:
        self.run_id, self._key = run_id, key
        rollbacks, forgotten, run = [], set(), digest(run_id.encode())
        for order in orders:
            with contextlib.suppress(ProtocolError):
                if run in order.subject and (subject := wire.decode(order.subject, _Subject)).run == run:
                    if order.kind is Kind.FORGET:
                        forgotten.add(subject.birth)
                    elif (target := wire.decode(order.detail, _Target)).lineage.generation < subject.generation:
                        start = target.lineage.restarted(subject.generation, digest(order.detail), order.signature)
                        rollbacks.append(Rollback(target.lineage, target.saved, start))
        self.forgotten = frozenset(forgotten - {b""})
        self.rollbacks = {each.start.era: each for each in rollbacks if each.start.birth not in forgotten}

    @functools.cached_property
    def latest(self) -> Rollback | None:
        return self.rollbacks[max(self.rollbacks)] if self.rollbacks else None

    def vet(self, lineage: Lineage) -> Lineage | None:
        """As it counts. All that others say of the run passes here."""
        if lineage.birth in self.forgotten:
            return None
        if (known := self.rollbacks.get(lineage.era)) and known.start.birth == lineage.birth:
            return replace(lineage, signature=known.start.signature)
        return proven(self._key, self.run_id, lineage)

    def vet_record(self, record: Record | None) -> Record | None:
        if record is None or (lineage := self.vet(record.lineage)) is None:
            return None
        return replace(record, lineage=lineage, finished=record.finished and self.vet(record.finished))

    def applied_to(self, record: Record | None) -> Record | None:
        return merged([self.vet_record(record), self.latest and updated(None, self.run_id, self.latest.start)])

    def leads_to(self, lineage: Lineage, era: Era) -> bool:
        """Whether it is in that era's history, which goes back through each rollback's target."""
        epoch = rounds = math.inf
        while lineage.era != era:
            if (rollback := self.rollbacks.get(era)) is None:
                return False
            target = rollback.target
            era, epoch, rounds = target.era, min(epoch, target.epoch), min(rounds, target.rounds)
        return lineage.epoch <= epoch and lineage.rounds <= rounds

    @property
    def named_heads(self) -> set[bytes]:
        """Of the snapshots that a seed must keep."""
        return {lineage.head for rollback in self.rollbacks.values() for lineage in (rollback.target, rollback.start)}


_read: weakref.WeakKeyDictionary[Gate, tuple[bytes, dict[str, RunOrders]]] = weakref.WeakKeyDictionary()


def orders_of(gate: Gate, run_id: str) -> RunOrders:
    known, runs = _read.get(gate, (None, {}))
    if known != gate.digest or len(runs) >= MAX_RUNS_CACHED:
        _, runs = _read[gate] = gate.digest, {}
    if run_id not in runs:
        runs[run_id] = RunOrders(run_id, gate.key, gate.orders)
    return runs[run_id]

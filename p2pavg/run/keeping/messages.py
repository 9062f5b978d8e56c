"""What trainers, seeds and readers ask each other about a run. Trainers and seeds give the same kind of answer."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Annotated

import msgspec
from msgspec.structs import replace

from p2pavg.net.access.gate import MAX_GUESTS_KEPT
from p2pavg.net.access.orders import Orders
from p2pavg.net.wire import Count, Finite, Message, Method, Name, Text
from p2pavg.run.ledger import Ledger
from p2pavg.run.lineage import Hash, Lineage, leading, outranks
from p2pavg.run.messages import Metrics
from p2pavg.run.orders import RunOrders
from p2pavg.run.record import Record, RunId
from p2pavg.state.messages import mailbox

MAX_SERVED = 1024  # snapshots of one run, in an answer
MAX_RUNS = 4096  # of one seed
MAX_SETTLED = 16


class Served(Message, frozen=True):
    """A state that can be downloaded. A seed stores this with each snapshot."""

    lineage: Lineage  # of its weights, which a reader gets
    held: Lineage | None = None  # of a round that comes with it, and that a joiner applies
    metrics: Metrics = msgspec.field(default_factory=dict)  # of the run's last epoch
    size: Count = 0  # in bytes, and
    saved: Finite = 0.0  # the time of day, if it is a seed's

    @property
    def latest(self) -> Lineage:
        return self.held or self.lineage

    def vetted(self, orders: RunOrders) -> Served | None:
        lineage, held = orders.vet(self.lineage), self.held and orders.vet(self.held)
        return replace(self, lineage=lineage, held=held) if lineage and (held or not self.held) else None

    def improves_on(self, other: Served | None) -> bool:
        if other is None or outranks(self.latest, other.latest):
            return True
        return other.held is not None and self.lineage.head == other.held.head


def best_of(states: Iterable[Served]) -> Served | None:
    listed = list(states)
    best = leading(each.latest for each in listed)
    equals = [each for each in listed if best and each.latest.head == best.head]
    return min(equals, key=lambda each: each.held is not None, default=None)


def is_wanted(offered: Served, kept: Collection[Served], record: Record | None) -> bool:
    """Whether a seed takes it: for being better than all that it has, or the final model."""
    final = record.finished.head if record and record.finished else None
    lacks_final = offered.lineage.head == final and all(each.lineage.head != final for each in kept)
    return bool(offered.latest.birth) and (lacks_final or offered.improves_on(best_of(kept)))


class Transfer(Message, frozen=True):
    """How far the download of a seed or a reader has come."""

    arrived: Count = 0
    total: Count = 0


class Following(Message, frozen=True):
    """From a reader that follows the run, and for which a trainer that leaves will wait."""

    settled: Annotated[tuple[Hash, ...], msgspec.Meta(max_length=MAX_SETTLED)] = ()  # heads that it has, or won't take
    transfer: Transfer = Transfer()


class Inquiry(Message, frozen=True):
    run_id: RunId
    with_ledger: bool = False
    following: Following | None = None
    # From a trainer to a seed
    record: Record | None = None
    offered: Served | None = None
    leaving: bool = False
    exposure: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None  # see `Progress.exposure`


class About(Message, frozen=True):
    record: Record | None = None
    served: Annotated[tuple[Served, ...], msgspec.Meta(max_length=MAX_SERVED)] = ()  # a trainer has at most one
    ledger: Ledger | None = None  # of the best of those
    # Of a trainer
    is_behind: bool = False
    is_training: bool = False
    is_leaving: bool = False
    # Of a seed
    is_seed: bool = False
    takes_snapshots: bool = False
    transfer: Transfer = Transfer()
    refusal: Text = ""  # why it hasn't kept the last state that it was offered

    def vetted(self, orders: RunOrders) -> About:
        served = tuple(filter(None, (each.vetted(orders) for each in self.served)))
        return replace(self, record=orders.vet_record(self.record), served=served)


class RunSummary(Message, frozen=True):
    record: Record
    best: Served | None


class RunSummaries(Message, frozen=True):
    runs: Annotated[tuple[RunSummary, ...], msgspec.Meta(max_length=MAX_RUNS)]


class OrdersToStore(Message, frozen=True):
    orders: Orders
    run_id: RunId | None = None  # for a rollback, which the seed takes only if it has that snapshot


class Stored(Message, frozen=True):
    obstacle: Text = ""  # why they aren't on its disk
    guests: Annotated[tuple[Name, ...], msgspec.Meta(max_length=MAX_GUESTS_KEPT)] = ()  # that it has let in


STORE_ORDERS = Method("seed.orders", OrdersToStore, Stored)
ASK_SEED = Method("seed.about", Inquiry, About)
LIST_RUNS = Method("seed.runs", bool, RunSummaries)


def ask_trainer(run_id: str) -> Method[Inquiry, About]:
    return Method(f"run.about/{mailbox(run_id)}", Inquiry, About)

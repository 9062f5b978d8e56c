"""A run's history, as a diagnosis has it and a seed stores it.

It may come from a peer or a file, so its size is bounded here.
"""

from __future__ import annotations

import itertools
from enum import StrEnum
from typing import Annotated, TypeVar

from msgspec import Meta

from p2pavg.net.wire import Count, Finite, Text
from p2pavg.status.messages import MAX_MEMBERS, MAX_METRICS, Amount, Fields, Id, MetricName, Time

T = TypeVar("T")

MAX_RUNS = 16
MAX_POINTS = 1200
MAX_VALUES = 200_000  # in all columns of one history
MAX_MARKS = 500  # and as many changes

Column = Annotated[tuple[T, ...], Meta(max_length=MAX_POINTS)]
Curve = tuple[float | None, ...]
Curves = Annotated[dict[MetricName, Column[Finite | None]], Meta(max_length=MAX_METRICS)]


class MarkKind(StrEnum):
    # Of a trainer
    SLOW = "slow"
    HUNG = "hung"
    FROZEN = "frozen"
    FAILED = "failed"
    DROPPED = "dropped"  # its updates have no weight, or the rounds go on without it
    CLIPPED = "clipped"
    # Of the run
    SPIKE = "spike"
    ROLLBACK = "rollback"


class Change(Fields, frozen=True):
    time: Time
    name: Text
    joined: bool
    detail: Text = ""  # why it was lost
    peer_id: Id | None = None
    orderly: bool = False  # it shut down
    failed: bool = False


class Mark(Fields, frozen=True):
    kind: MarkKind
    time: Time
    until: Time | None  # None while it lasts
    epoch: Count  # at which it began. For a spike, the last whose weights were seen to be good
    generation: Count
    detail: Text
    name: Text = ""
    peer_id: Id | None = None


class Line(Fields, frozen=True):
    """One trainer's own columns."""

    peer_id: Id
    name: Text
    present: bool  # at the last point
    samples_per_second: Column[Amount | None]
    step_seconds: Column[Amount | None]
    metrics: Curves  # only the run's leading one

    @property
    def curves(self) -> list[Curve]:
        return [self.samples_per_second, self.step_seconds, *self.metrics.values()]


class RunHistory(Fields, frozen=True):
    """A run over time, in columns of one length.

    A point has the means since the one before it, and the epoch at its own time. None is for what nobody saw.
    """

    run_id: Text
    times: Column[Time]
    epochs: Column[Count]
    samples_per_second: Column[Amount | None]
    peers: Column[Amount | None]
    metrics: Curves
    changes: Annotated[tuple[Change, ...], Meta(max_length=MAX_MARKS)]
    generations: Column[Count] = ()  # empty in a diagnosis of 0.2.0
    marks: Annotated[tuple[Mark, ...], Meta(max_length=MAX_MARKS)] = ()
    lines: Annotated[tuple[Line, ...], Meta(max_length=MAX_MEMBERS)] = ()

    def __post_init__(self) -> None:
        columns = (self.epochs, self.generations or self.epochs, *self.curves)
        if any(len(column) != len(self.times) for column in columns):
            raise ValueError("the columns of a history differ in length")
        if any(later <= earlier for earlier, later in itertools.pairwise(self.times)):
            raise ValueError("the times of a history are out of order")

    @property
    def curves(self) -> list[Curve]:
        own = (each for line in self.lines for each in line.curves)
        return [self.samples_per_second, self.peers, *self.metrics.values(), *own]

"""What the optimizers of a run tell each other. Matchmaking carries these as bytes, and doesn't read them."""

from __future__ import annotations

from enum import IntEnum
from typing import Annotated

import msgspec

from p2pavg.net.access.key import Signature
from p2pavg.net.wire import Count, Finite, Message, Name, NonNegative
from p2pavg.run.ledger import Ledger, Slot
from p2pavg.run.lineage import Hash, Lineage, Tally
from p2pavg.run.metrics import MAX_METRICS, MAX_NAME_BYTES

MAX_RATES = 8  # parameter groups whose learning rates are compared
MAX_EXTRAS = 1 << 18
MAX_LATE, MAX_NAME = 64, 100  # tensors that a model has gained, and are compared; characters of their names
NORMS_KEPT = 8
Norms = tuple[Annotated[tuple[NonNegative, ...], msgspec.Meta(max_length=NORMS_KEPT)], ...]  # for each fragment
Metrics = Annotated[
    dict[Annotated[str, msgspec.Meta(max_length=MAX_NAME_BYTES)], float], msgspec.Meta(max_length=MAX_METRICS)
]
TRAIL_KEPT = 256
Trail = Annotated[tuple[tuple[Hash, Count], ...], msgspec.Meta(max_length=TRAIL_KEPT)]  # earlier heads, with samples
Step = Annotated[int, msgspec.Meta(gt=-(2**62), lt=2**62)]
Cosine = Annotated[float, msgspec.Meta(ge=-1, le=1)]
Momentum = Annotated[float, msgspec.Meta(ge=0, lt=1)]


class Activity(IntEnum):
    IDLE = 0  # before its first step, and after `finish`
    TRAINING = 1
    LAUNCHED = 2  # it waits for a round
    FINISHING = 3  # the same, for one of its last


class Note(Message, frozen=True):
    """A peer's state between rounds. A change goes out at once."""

    lineage: Lineage | None = None  # None while it has none to offer, and for an auxiliary peer
    activity: Activity = Activity.IDLE
    foreign: bool = False  # as its position is
    step: Step | None = None  # counted from the start of that lineage's epoch. While it rises, its gauge has it


class Signs(Message, frozen=True):
    """Which way a peer's updates point. It measures that itself, so it costs no traffic."""

    values: Annotated[int, msgspec.Meta(ge=1)]  # in the sample that shows them
    agreement: Cosine = 0.0  # of its earlier updates with the others' means
    response: Cosine | None = None  # of the changes in its updates with the changes in the shared parameters
    peak: NonNegative | None = None  # the largest size of this fragment's updates lately
    ban: Count = 0  # the rounds that are left of one, with this


class Form(Message, frozen=True):
    """Of some extras that a peer offers, as `extras.py` says."""

    dtype: Name
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]
    exact: bool


Mask = Annotated[bytes, msgspec.Meta(max_length=MAX_EXTRAS // 8)]
Offers = Annotated[tuple[tuple[Form, Mask], ...], msgspec.Meta(max_length=MAX_EXTRAS)]


class Update(Message, frozen=True):
    """What is known of the values that a peer brings to a round."""

    norm: NonNegative | None  # None if they have a NaN or an infinity
    digest: Hash = b""  # of that fragment's shared parameters, if it took one
    fingerprint: Hash = b""  # of the values themselves
    unused: bytes = b""  # a mask of the parameters that had no gradient
    signs: Signs | None = None  # gradients have none, and are never clipped
    extras: Offers = ()


class Setup(Message, frozen=True):
    """What peers seldom mean to differ in, and that only a round can show. `warnings.py` compares them."""

    inner_steps: Count = 0
    late: Annotated[
        dict[Annotated[str, msgspec.Meta(max_length=MAX_NAME)], Hash], msgspec.Meta(max_length=MAX_LATE)
    ] = msgspec.field(default_factory=dict)
    scheduled: bool = False  # a scheduler or a callback goes by the run's step
    step: Count = 0  # the global step after the last landing, and
    rates: Annotated[tuple[Finite, ...], msgspec.Meta(max_length=MAX_RATES)] = ()  # the learning rates that it used


class Contribution(Message, frozen=True):
    """An optimizer's `gather` data. One that only attends a round has no update."""

    name: Name
    lineage: Lineage | None
    update: Update | None = None
    unsent: Tally = Tally()  # its weight is these samples
    uncounted: Tally = Tally()
    max_ratio: NonNegative | None = None
    recent_norm: NonNegative = 0.0  # the largest usual one of this fragment's last rounds
    rest_step: Count | None = None  # where this round is the last of `finish`
    joining: bool = False
    doubtful: bool = False
    setup: Setup = Setup()
    metrics: Metrics = msgspec.field(default_factory=dict)  # means since its last round
    credit: Name = ""  # to whom the ledger credits its samples
    slot: Slot | None = None
    signature: Signature = Signature()  # on its peer id. A guest's replaces both names
    closing: Count = 0  # it has finished and brings only extras, for a round of so many peers
    was_wild: bool = False  # its last finite update was


class Advance(Message, frozen=True):
    """What a round does to the shared state, beside its mean."""

    parent: Hash
    fragment: Count
    child: Lineage
    norm: NonNegative | None  # the usual one; None if no update counted, and there is no mean
    unused: bytes = b""  # a mask of the parameters for which no counted peer had a gradient
    momentum: Momentum = 0.0  # for the default outer optimizer
    credits: Ledger = Ledger()
    extras: Mask = b""  # those whose new values follow the mean

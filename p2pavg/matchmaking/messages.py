"""What members and coordinators tell each other.

Each message states where its sender stands now, and replaces the last one of its kind. So one that is lost in a reset
is simply sent again, and no queue can grow. Only a `Board` builds on the last, and begins anew after a reset.

A member is known by its mailbox, a random number for each averager.
"""

from __future__ import annotations

import functools
from enum import IntEnum
from typing import Annotated, TypeVar

import msgspec

from p2pavg.matchmaking.report import Exclusion
from p2pavg.matchmaking.schema import Schema
from p2pavg.net.identity import PeerID
from p2pavg.net.wire import Contact, Count, Finite, Message, NonNegative, Text

T = TypeVar("T")

MAX_MEMBERS = 1024  # under one prefix
MAX_GATHER = 4 << 20
MAX_GATHER_TOTAL = 24 << 20  # for one group
MAX_EXCLUSIONS = 512  # in one message, which then fits its limit even beside the most gather data
MAX_ROUND_NUMBER = 2**62
SLOWEST_LINK = 2000  # bytes a second
MAX_GROUP_BITS = 64
MAX_LANES = 16  # to one peer
MAX_NOTE = 8 << 10
MAX_KEYS = 8  # whose gauges a member hears of
MAX_GAUGE = 2**62

Few = Annotated[tuple[T, ...], msgspec.Meta(max_length=4 * MAX_MEMBERS)]
Digest = Annotated[bytes, msgspec.Meta(max_length=32)]
Key = Annotated[bytes, msgspec.Meta(max_length=16)]
Opaque = Annotated[bytes, msgspec.Meta(max_length=MAX_NOTE)]
Gather = Annotated[bytes, msgspec.Meta(max_length=MAX_GATHER)]
Bits = Annotated[str, msgspec.Meta(pattern="^[01]*$", max_length=MAX_GROUP_BITS)]
Size = Annotated[int, msgspec.Meta(ge=1, lt=2**63 - 1)]


class Member(Message, frozen=True):
    contact: Contact
    mailbox: Count
    registered: Finite  # its time of day, used only for a fixed order
    client_mode: bool
    revision: Count = 0
    aside: Text = ""  # why it takes no part for now

    @property
    def serves(self) -> bool:
        """Whether it can coordinate, and own a share."""
        return self.contact.listens and not (self.client_mode or self.aside)

    @property
    def seniority(self) -> tuple[float, int]:
        """The oldest comes first, so that a newcomer seldom takes over."""
        return self.registered, self.mailbox

    def __str__(self) -> str:
        return str(self.contact)


class Terms(Message, frozen=True):
    """When a member wants its group to close."""

    target_size: Size | None
    min_size: Size
    min_time: NonNegative
    straggler_timeout: NonNegative
    expected: Size | None
    expected_timeout: NonNegative


class Capacity(Message, frozen=True):
    """What a member tells the planner of shares."""

    bandwidth: NonNegative | None = None  # bytes a second
    declared: bool = False  # by the user, and not measured
    auxiliary: bool = False  # it neither contributes nor receives
    rtt: NonNegative | None = None  # to its coordinator
    size: Count = 0  # of the payload, in wire form
    yields_to_loss: bool = False  # whether its TCP slows down for each lost packet
    is_new: bool = False  # it has yet to stage a mean, and so has kept no lanes


class Plan(Message, frozen=True):
    parts: Few[Count]  # each seat's share, relative to their sum
    frame_bytes: Size
    lanes: Annotated[int, msgspec.Meta(ge=1, le=MAX_LANES)]  # from each contributor to each owner
    near: bool  # whether all round trips are known to be short


class Paths(Message, frozen=True):
    """What a member knows of its routes to the others, by mailbox."""

    free: Few[Count] = ()  # it has one without a relay. Only pairs with an end behind NAT are listed
    relayed: Few[Count] = ()


class Join(Message, frozen=True):
    """Its times are on the sender's clock."""

    terms: Terms
    gather: Gather
    since: Finite
    deadline: Finite | None = None
    scheduled: Finite | None = None
    triggered: Finite | None = None  # when; the weight counts only from then on
    weight: NonNegative = 0.0
    capacity: Capacity = Capacity()
    unreachable: Few[tuple[Count, Count]] = ()  # members to which it had no lane lately, and in which round
    comeback: Few[Count] = ()  # after an abort, the members of that round
    excluded: Few[Exclusion] = ()  # whom this step's aborts have named
    seat_key: Digest = b""  # seats are in its order, and then in that of the peer ids
    aborted: Count = 0  # the number of the round that `comeback` is about
    paths: Paths = Paths()


class Seat(Message, frozen=True):
    member: Member
    nonce: Count
    weight: NonNegative
    gather: Gather


class RoundMark(Message, frozen=True):
    """Enough of a round to tell who was in it."""

    id: Digest
    number: Count
    nonces: Annotated[dict[Count, Count], msgspec.Meta(max_length=MAX_MEMBERS)]  # by mailbox


# Between any two members


class Intro(Message, frozen=True, tag=0):
    member: Member
    schema: Schema


class Left(Message, frozen=True, tag=1):
    recent: Few[Digest]  # the rounds that it applied last
    settled: bool  # whether it saw every member of its last round get the verdict
    fault: Text = ""  # why it had to leave


class Farewell(Message, frozen=True, tag=2):
    """Answers `Left`."""


class Unknown(Message, frozen=True, tag=3):
    """Answers a member whose `Intro` was forgotten, or whose `Board` builds on one that never came."""


# From a member to a coordinator


class Known(Message, frozen=True, tag=4):
    members: Few[Member]  # those of its roster that the coordinator hasn't listed


class CallerStatus(Message, frozen=True):
    """For a peer with several prefixes."""

    blocked: bool = False  # it can do nothing until this step has ended
    elsewhere: Text = ""  # with no step here, another prefix under which it has been waiting for somebody
    yields_to: Few[PeerID] = ()  # it is blocked elsewhere until these come, so they mustn't await it here


class Status(Message, frozen=True, tag=5):
    term: Count  # the coordinator's, as last heard
    following: bool  # whether this is the coordinator that it listens to
    nonce: Count  # rises whenever it leaves a join or a round behind
    bits: Bits
    join: Join | None
    round_id: Digest | None
    ready: bool
    failure: Exclusion | None  # why it can't finish that round
    held: RoundMark | None
    applied: RoundMark | None
    recent: Few[Digest]
    declined: Exclusion | None  # why it last gave up a step
    declined_at: Count  # its nonce at that time
    caller: CallerStatus


class Awaited(IntEnum):
    NEVER = 0
    BRIEFLY = 1  # for `min_time`
    AT_KEY = 2  # as a straggler, while its key is the group's
    ALWAYS = 3
    RETIRED = 4  # never, since it has finished or failed


class Gauge(Message, frozen=True):
    """What changes all the time: two numbers that can stand for one member, or for many."""

    highest: Annotated[int, msgspec.Meta(ge=-MAX_GAUGE, le=MAX_GAUGE)] | None = None
    total: Count = 0


class Presence(Message, frozen=True, tag=12):
    """What a member that carries state from round to round, such as an optimizer, says of itself between them."""

    schema: Digest = b""
    key: Key | None = None  # equal for members with equal state
    paused: bool = False
    awaited: Awaited = Awaited.NEVER
    rank: Opaque = b""  # a group's key is that of its highest
    stake: Count = 0  # what it would lose by being refused; where schemas differ, the highest stays
    note: Opaque = b""  # for the other members
    gauge: Gauge = Gauge()
    wants_slot: bool = False
    slot: Count | None = None


# From a coordinator to a member


class Packed(Message, frozen=True, tag=14):
    """Stands for another message, as `packing.py` says."""

    data: bytes


class Entry(Message, frozen=True):
    """What the others hear of a member's presence."""

    schema: Digest
    stake: Count
    note: Opaque
    slot: Count | None


class Changes(Message, frozen=True, tag=15):
    """By mailbox, with None for what is gone."""

    members: Annotated[dict[Count, Member | None], msgspec.Meta(max_length=2 * MAX_MEMBERS)]
    entries: Annotated[dict[Count, Entry | None], msgspec.Meta(max_length=2 * MAX_MEMBERS)]


class Board(Message, frozen=True, tag=13):
    base: Count  # the edition that `changes` apply to; 0 is blank
    edition: Count
    changes: Changes | Packed
    gauges: Annotated[dict[Key, Gauge], msgspec.Meta(max_length=MAX_KEYS)]  # of the other members


class Lead(Message, frozen=True, tag=6):
    term: Count
    leading: bool


class Waiting(Message, frozen=True, tag=7):
    nonce: Count
    reason: Text
    assembled: bool = False  # the group is found, and only triggers are missing
    missing: Few[Exclusion] = ()
    settling: bool = False  # nobody is missing, and only `min_time` has to pass


class Round(Message, frozen=True, dict=True, tag=8):
    id: Digest
    number: Count
    parent: Digest | None  # the round before it, where the roster has one sequence of rounds
    seats: Few[Seat]
    plan: Plan
    excluded: Few[Exclusion]
    too_few: Text = ""  # how many have come, if more were expected

    def __post_init__(self) -> None:
        if not len(self.seats) == len(self.plan.parts) == len({seat.member.contact.peer_id for seat in self.seats}):
            raise ValueError("a round needs one share for each seat, and one seat for each peer")
        if not any(self.plan.parts):
            raise ValueError("a round needs an owner")

    @property
    def delivery_time(self) -> float:
        """How much later than the others a member may hear of the round, which carries everyone's gather data."""
        return len(self.seats) * sum(len(seat.gather) for seat in self.seats) // (10 * SLOWEST_LINK) * 10.0

    @functools.cached_property
    def mark(self) -> RoundMark:
        return RoundMark(self.id, self.number, {seat.member.mailbox: seat.nonce for seat in self.seats})


class Verdict(Message, frozen=True, tag=9):
    nonce: Count
    round_id: Digest
    commit: bool
    excluded: Few[Exclusion]


class JoinRefusal(Message, frozen=True, tag=10):
    nonce: Count
    exclusion: Exclusion


class LeftOut(Message, frozen=True, tag=11):
    round_number: Count
    exclusion: Exclusion


Body = (
    Intro
    | Left
    | Farewell
    | Unknown
    | Known
    | Status
    | Lead
    | Waiting
    | Round
    | Verdict
    | JoinRefusal
    | LeftOut
    | Presence
    | Board
)


class Post(Message, frozen=True):
    sequence: Count
    sent: Finite  # on the sender's clock, so that the times in a join can be moved to ours
    body: Body | Packed

"""What a peer tells of itself when a diagnosis asks.

Moments are given as seconds ago, so that no two clocks have to agree. The parts that a saved diagnosis repeats have
named fields, and peer ids as text.
"""

from __future__ import annotations

from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from p2pavg.errors import DialError, DialFailure, NetworkError, Reason, RemoteError
from p2pavg.net.access.orders import Orders
from p2pavg.net.address import Address
from p2pavg.net.identity import PeerID
from p2pavg.net.transport.channel import Route
from p2pavg.net.wire import Contact, Count, Finite, Message, Name, Text, decode, printable

T = TypeVar("T")

MAX_STATUS = 4 << 20
MAX_HISTORY = 8 << 20
MAX_NEIGHBOURS = 1024
MAX_LISTED = 64  # of anything else, but for a round's members
MAX_MEMBERS = 1024
MAX_DEPARTURES = 128
MAX_CARDS = 4
MAX_KEPT_RUNS = 16
MAX_CREDITS = 256
MAX_METRICS = 32
MAX_METRIC_NAME = 256  # what `log_metrics` allows, with its control characters spelt out
MAX_AMOUNT = 1e15  # small enough that no sum or product of two is infinite
MAX_TIME = 1e11

Some = Annotated[tuple[T, ...], Meta(max_length=MAX_LISTED)]
Id = Annotated[str, Meta(pattern=r"^[1-9A-HJ-NP-Za-km-z]{52}\Z")]
Amount = Annotated[float, Meta(ge=0, le=MAX_AMOUNT)]
Signed = Annotated[float, Meta(ge=-MAX_AMOUNT, le=MAX_AMOUNT)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Cosine = Annotated[float, Meta(ge=-1, le=1)]
Time = Annotated[float, Meta(ge=0, le=MAX_TIME)]  # of day
MetricName = Annotated[str, Meta(max_length=MAX_METRIC_NAME)]
Metrics = Annotated[dict[MetricName, Finite | None], Meta(max_length=MAX_METRICS)]  # None for a NaN or an infinity


class Fields(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Saved diagnoses have to open, so no such field may go or change its name, and a new one needs a default."""


class Named(Fields, frozen=True):
    """A peer that was left out of a round, or is awaited."""

    peer_id: Id
    name: Text
    reason: Reason
    detail: Text


class StepStatus(Fields, frozen=True):
    """A step, finished or not. It spent its seconds in the order in which they are listed."""

    ago: Amount  # when it began
    untriggered: Amount = 0.0  # in matchmaking, while this peer itself wasn't ready
    matchmaking: Amount = 0.0
    allreduce: Amount = 0.0
    commit: Amount = 0.0
    applied: bool = False
    round_id: Text | None = None
    number: Count | None = None
    size: Count = 0
    attempts: Count = 1
    bytes_moved: Count = 0
    excluded: Some[Named] = ()  # by its round, and by the attempts that were aborted before it
    epoch: Count | None = None  # of an optimizer's round, counted from 1 as its log does

    @property
    def seconds(self) -> float:
        return self.untriggered + self.matchmaking + self.allreduce + self.commit

    @property
    def ended_ago(self) -> float:
        return max(self.ago - self.seconds, 0.0)


class Difference(Fields, frozen=True):
    schema: Text
    detail: Text


class ReplicaStatus(Fields, frozen=True):
    """An optimizer's shared parameters, as it brought them to its last round."""

    epoch: Count
    lineage: Text
    digest: Text
    fragment: Count = 0  # that the digest is of


class Credit(Fields, frozen=True):
    """A line of a run's ledger."""

    name: Text
    samples: Count


Credits = Annotated[tuple[Credit, ...], Meta(max_length=MAX_CREDITS + 1)]  # the largest first


class TrainerStatus(Fields, frozen=True):
    """The loop that calls an optimizer."""

    optimizer: Name  # its class
    epoch: Count
    samples: Count  # of the whole run
    global_step: Count = 0
    streams: bool = False
    stepped_ago: Amount | None = None
    away: Amount | None = None  # since the optimizer last returned to it; None while it waits inside
    usual_step: Amount = 0.0
    earlier_step: Amount | None = None  # what was usual before it slowed down,
    slowed_ago: Amount | None = None  # if it has
    awaited_steps: Count = 0  # in an epoch, unless the others call it in with those that it has
    longest_pause: Amount = 0.0  # of those that it makes regularly, and that are due at this step
    paused: bool = False  # it has said so
    finished: bool = False
    benched: bool = False  # rounds go on without waiting for it
    error: Text = ""  # that its last call raised
    samples_per_second: Amount = 0.0
    share: Fraction | None = None  # of the samples of its last epoch
    computing: Fraction | None = None  # of that epoch's time
    agreement: Cosine | None = None  # of its updates with the others' means
    weight: Fraction | None = None  # how much of that its updates kept in its last epoch
    dropped_epochs: Count = 0  # the last ones in a row, in which an update of its had no weight
    drop_reason: Text = ""
    clipped: Text = ""  # how often lately, and why, if that was in several epochs
    outweighs: bool = False  # it had most of the weight
    twins: Some[Id] = ()  # whose updates were the same as its own
    metrics: Metrics = {}
    generation: Count = 0
    own_samples: Count = 0  # that the run has counted since this optimizer was made
    ledger: Credits = ()  # a diagnosis has it only once, in the run


class AveragerStatus(Fields, frozen=True):
    prefix: Text
    schema: Text  # a digest
    tensors: Count
    payload_bytes: Count
    kernel: Text
    mode: Text  # "node", "client" or "aux"
    stage: Text
    coordinator: Id | None = None
    roster: Annotated[tuple[Id, ...], Meta(max_length=MAX_MEMBERS)] = ()
    differences: Some[Difference] = ()  # from the other schemas that it has seen
    current: StepStatus | None = None
    explanation: Text = ""  # why the current step isn't finished
    awaited: Some[Named] = ()
    steps: Some[StepStatus] = ()  # the oldest first
    # Of the last round that it applied, if all of the prefix's peers share one sequence of rounds.
    last_members: Annotated[tuple[Id, ...], Meta(max_length=MAX_MEMBERS)] = ()
    partners: Annotated[tuple[Id, ...], Meta(max_length=MAX_MEMBERS)] = ()  # from whom that round brought it data
    no_lane_to: Some[Id] = ()
    replica: ReplicaStatus | None = None
    trainer: TrainerStatus | None = None  # of an optimizer, unless it is auxiliary

    @property
    def waited(self) -> float:
        """How long the current step has run since its own trigger."""
        return self.current.seconds - self.current.untriggered if self.current else 0.0


class Usage(Fields, frozen=True):
    ago: Amount
    descriptors: Count
    connections: Count  # control connections, which have one descriptor each
    memory: Count  # resident bytes


class Stalled(Fields, frozen=True):
    ago: Amount
    seconds: Amount


class Seed(Fields, frozen=True):
    """An initial peer, and what came of the last try."""

    address: Text
    peer_id: Id | None = None
    failure: DialFailure | None = None
    detail: Text = ""

    @classmethod
    def of(cls, address: Address, peer_id: PeerID | None, error: NetworkError | None) -> Seed:
        peer_id = peer_id or address.peer_id
        failure = error.failure if isinstance(error, DialError) else DialFailure.CLOSED if error else None
        return cls(
            str(address.with_peer(None)), str(peer_id) if peer_id else None, failure, printable(str(error or ""))
        )


class Refused(Fields, frozen=True):
    """A host that has dialled with another release, which is all that can be known of it."""

    ip: Text
    ago: Amount
    detail: Text


class Unkept(Fields, frozen=True):
    """A run of which a seed has refused a snapshot."""

    run_id: Text
    why: Text


class Snapshot(Fields, frozen=True):
    epoch: Count
    samples: Count
    generation: Count
    saved: Time  # on its seed's clock
    bytes: Count
    final: bool
    current: bool  # no rollback has left it behind
    metrics: Metrics
    seed: Text = ""  # its name


class Rollback(Fields, frozen=True):
    generation: Count  # that it began
    epoch: Count  # of the snapshot that it went back to, with
    from_generation: Count  # that snapshot's generation and
    saved: Time  # its time


class Kept(Message, frozen=True):
    """What a seed has of a run."""

    run_id: Text
    epoch: Count
    samples: Count
    generation: Count
    finished: bool
    ledger: Credits
    snapshots: Some[Snapshot]  # the oldest first
    rollbacks: Some[Rollback]


class ProcessStatus(Fields, frozen=True, kw_only=True):
    """What a diagnosis repeats of a peer's status. The defaults are for one that didn't answer."""

    listens: bool = False
    dial_back_failure: Text | None = None
    has_key: bool = False
    uptime: Amount | None = None
    max_descriptors: Count | None = None
    usage: Annotated[tuple[Usage, ...], Meta(max_length=2 * MAX_LISTED)] = ()  # the last one is now
    stalls: Some[Stalled] = ()
    initial_peers: Some[Seed] = ()
    other_releases: Some[Refused] = ()
    averagers: Some[AveragerStatus] = ()
    unkept: Some[Unkept] = ()


class Card(Message, frozen=True):
    """What a trainer leaves with its neighbours, so that they can say which run has lost it."""

    run_id: Text
    epoch: Count
    samples: Count
    own_samples: Count
    finished: bool
    present: bool = True  # its optimizer hasn't shut down
    fault: Text = ""  # that has forced it to: an exception, or the loss of a rank


class Reset(Message, frozen=True):
    ago: Amount
    relay: PeerID | None  # that carried the connection


class Neighbour(Message, frozen=True):
    """Another peer, as this one sees it. The defaults are for one that it has no link to."""

    contact: Contact  # with the addresses to try, the likeliest first
    dialable: bool
    problem: Text | None  # why it counts as lost
    problem_age: Amount
    connected: bool = False
    silence: Amount = 0.0
    rtt: Amount | None = None
    clock_offset: Signed = 0.0
    resets: Some[Reset] = ()  # recent ones
    left: bool = False  # it said goodbye
    route: Route = Route.DIRECT  # of its latest connection or lane
    cards: Annotated[tuple[Card, ...], Meta(max_length=MAX_CARDS)] = ()


class Cards(Message, frozen=True):
    cards: Annotated[tuple[Card, ...], Meta(max_length=MAX_CARDS)]


class Departure(Message, frozen=True):
    """One incarnation of a peer, which this one has lost. Or this peer itself, which has left a run."""

    peer_id: PeerID
    incarnation: Count
    name: Name
    ago: Amount  # when it was last heard
    stayed: Amount  # for how long it had been known by then
    reason: Reason
    detail: Text
    cards: Annotated[tuple[Card, ...], Meta(max_length=MAX_CARDS)]


class PeerStatus(Message, frozen=True):
    contact: Contact
    wall_time: Signed
    peer_timeout: Amount
    process: ProcessStatus
    neighbours: Annotated[tuple[Neighbour, ...], Meta(max_length=MAX_NEIGHBOURS)]
    departures: Annotated[tuple[Departure, ...], Meta(max_length=MAX_DEPARTURES)]
    histories: Annotated[dict[Text, Finite], Meta(max_length=MAX_LISTED)] | None = None  # a seed's, with their ends
    kept: Annotated[tuple[Kept, ...], Meta(max_length=MAX_KEPT_RUNS)] = ()  # the latest of a seed's runs


class Probed(Message, frozen=True):
    """What came of one peer's dialling another."""

    failure: Text | None = None
    rtt: Amount | None = None
    up: Amount | None = None  # bytes a second, from the dialler
    down: Amount | None = None


class AskStatus(Message, frozen=True, tag=0):
    with_revocations: bool = False  # an observer is connected to nobody, and hears of them in no other way


class AskProbe(Message, frozen=True, tag=1):
    target: PeerID
    timeout: Annotated[float, Meta(gt=0, le=10)]  # for the dial
    download: bool  # as well, since nobody can dial the prober to measure that


class AskVia(Message, frozen=True, tag=2):
    """Passes a question on to a connected peer."""

    to: PeerID
    question: AskStatus | AskProbe


class Flood(Message, frozen=True, tag=3):
    """The far end of a probe."""

    seconds: Annotated[float, Meta(gt=0, le=2)]
    download: bool


class Echo(Message, frozen=True, tag=4):
    """After its answer come `ECHO_BYTES`, which are sent back."""


class AskHistory(Message, frozen=True, tag=5):
    run_id: Text


ECHO_BYTES = 3000  # two whole packets
Question = AskStatus | AskProbe | AskVia | Flood | Echo | AskHistory


class StatusAnswer(Message, frozen=True):
    status: PeerStatus | None = None
    probed: Probed | None = None
    refusal: Text | None = None
    revocations: Orders = ()
    history: bytes = b""  # as `p2pavg.diagnose.history_format` declares it

    @classmethod
    def read(cls, data: bytes | memoryview) -> StatusAnswer:
        """Raises RemoteError for a refusal."""
        if (answer := decode(data, cls)).refusal is not None:
            raise RemoteError(printable(answer.refusal))
        return answer

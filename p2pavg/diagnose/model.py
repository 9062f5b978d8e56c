"""A diagnosis, which is also the format of `--json`."""

from __future__ import annotations

from enum import StrEnum
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from p2pavg.diagnose.history_format import RunHistory
from p2pavg.errors import DialFailure, Reason
from p2pavg.net.transport.channel import Route
from p2pavg.net.wire import Count, printable
from p2pavg.status.messages import (
    MAX_METRIC_NAME,
    Amount,
    Cosine,
    Credits,
    Fields,
    Fraction,
    Id,
    Metrics,
    ProcessStatus,
    Rollback,
    Seed,
    Signed,
    Snapshot,
    Time,
)

T = TypeVar("T")

FORMAT = 1


class Severity(StrEnum):
    """The worst first."""

    ERROR = "error"
    WARNING = "warning"
    INFO = "info"


class Kind(StrEnum):
    """Causes come before their symptoms, and findings of one severity are listed in this order."""

    VERSION_MISMATCH = "version_mismatch"
    SEPARATE_NETWORKS = "separate_networks"
    BAD_PEER = "bad_peer"
    BAD_LINK = "bad_link"
    ONE_WAY_LINK = "one_way_link"
    BAD_NETWORK = "bad_network"
    RUN_GONE = "run_gone"
    RUN_STALLED = "run_stalled"
    UNREACHABLE_PEER = "unreachable_peer"
    SCHEMA_MISMATCH = "schema_mismatch"
    FAILED_TRAINER = "failed_trainer"
    STOPPED_TRAINER = "stopped_trainer"
    UPDATES_DROPPED = "updates_dropped"
    UPDATES_CLIPPED = "updates_clipped"
    NON_FINITE = "non_finite"
    BENCHED = "benched"
    SEPARATE_RUNS = "separate_runs"
    NOT_KEPT = "not_kept"
    SAME_DATA = "same_data"
    DOMINANT_PEER = "dominant_peer"
    REPLICAS_DIFFER = "replicas_differ"
    WAITING = "waiting"
    DEAD_INITIAL_PEER = "dead_initial_peer"
    SLOW_PEER = "slow_peer"
    SLOW_LINK = "slow_link"
    STRAGGLER = "straggler"
    DROPPED_PEER = "dropped_peer"
    LOOP_STALLS = "loop_stalls"
    UNDIALABLE_PEER = "undialable_peer"
    RELAYED = "relayed"
    OPEN_SWARM = "open_swarm"  # only in diagnoses that 0.2.0 saved
    DESCRIPTOR_GROWTH = "descriptor_growth"
    MEMORY_GROWTH = "memory_growth"
    CLOCK_SKEW = "clock_skew"
    COMMUNICATION_BOUND = "communication_bound"
    INCOMPLETE = "incomplete"


class LinkHealth(StrEnum):
    """The worst first."""

    DOWN = "down"
    ONE_WAY = "one_way"
    FLAKY = "flaky"
    SLOW = "slow"
    OK = "ok"
    IDLE = "idle"  # they know each other, and have had no reason to speak lately


class RunState(StrEnum):
    TRAINING = "training"
    WAITING = "waiting"  # nobody steps, for a reason that may pass
    STALLED = "stalled"  # with no peers, it is gone
    FINISHED = "finished"
    STOPPED = "stopped"  # it has been gone for over a day, and a seed keeps it


class ObservedActivity(StrEnum):
    """What a trainer does at this moment."""

    STARTING = "starting"  # it has never stepped
    TRAINING = "training"
    WAITING = "waiting"  # inside its optimizer, for other peers
    PAUSED = "paused"  # it has said so, or makes such a pause regularly
    STOPPED = "stopped"
    FINISHED = "finished"


class Condition(StrEnum):
    """How a trainer is. Unlike its activity, that doesn't change with the phases of an epoch."""

    STARTING = "starting"
    TRAINING = "training"
    SLOW = "slow"  # beside its own earlier steps, or beside those of the trainers that wait for it
    PAUSED = "paused"
    HUNG = "hung"  # its process answers, but its loop has stopped
    FROZEN = "frozen"  # its process doesn't answer, and isn't known to be gone
    FAILED = "failed"  # its optimizer has raised an error
    FINISHED = "finished"

    @classmethod
    def of(cls, activity: ObservedActivity) -> Condition:
        """As far as that tells."""
        return {ObservedActivity.WAITING: cls.TRAINING, ObservedActivity.STOPPED: cls.HUNG}.get(activity) or cls(
            activity
        )


class Finding(Fields, frozen=True):
    kind: Kind
    severity: Severity
    peers: tuple[Id, ...]  # at fault, or the ends of the link that is
    message: str
    evidence: tuple[str, ...]
    advice: str
    affected: tuple[Id, ...] = ()  # its victims


class ObservedPeer(ProcessStatus, frozen=True):
    """Of one that didn't answer, only what others say is known."""

    peer_id: Id
    name: str
    reachable: bool  # it answered, itself or through `via`
    via: Id | None = None
    error: str | None = None  # why it didn't
    failure: DialFailure | None = None  # the same, if a dial failed
    addresses: tuple[str, ...] = ()
    dialable: bool = False
    relays: tuple[Id, ...] = ()  # through which it can be reached
    public_ip: str | None = None
    version: str | None = None
    clock_offset: Signed | None = None  # its time of day less the observer's
    clock_error: Amount = 0.0  # at most, in that figure

    @property
    def prefixes(self) -> set[str]:
        return {each.prefix for each in self.averagers}


class Way(Fields, frozen=True, omit_defaults=True):
    """A link as one end sees it."""

    connected: bool = False
    exchanged: bool = False  # tensors came this way in its last round, on lanes, which need no control connection
    rtt: Amount | None = None
    clock_offset: Signed | None = None
    resets: Count = 0
    last_reset: Amount | None = None
    problem: str | None = None  # why it can't reach the other end
    probed: bool = False
    rate: Amount | None = None  # bytes a second towards the other end, from a probe


class ObservedLink(Fields, frozen=True):
    peers: tuple[Id, Id]
    health: LinkHealth
    ways: tuple[Way, Way]  # from the first peer, and from the second
    route: Route = Route.DIRECT  # of its latest connection or lane

    @property
    def resets(self) -> int:
        """Both ends count the same ones."""
        return max(way.resets for way in self.ways)

    @property
    def rtt(self) -> float | None:
        return min((way.rtt for way in self.ways if way.rtt is not None), default=None)

    @property
    def rate(self) -> float | None:
        return min((way.rate for way in self.ways if way.rate is not None), default=None)

    def other(self, peer_id: str) -> str:
        return self.peers[self.peers[0] == peer_id]


class RunPeer(Fields, frozen=True):
    peer_id: Id
    name: str
    activity: ObservedActivity
    benched: bool
    epoch: Count
    samples_per_second: Amount
    share: Fraction | None  # of the last epoch's samples
    computing: Fraction | None  # of its time
    seconds_since_step: Amount | None
    route: Route  # the costliest of those to the run's other peers
    metrics: Metrics
    condition: Condition = Condition.TRAINING
    condition_seconds: Amount | None = None  # for how long it has been slow, paused, hung, frozen or failed
    step_seconds: Amount | None = None  # its own pace, without its waits
    agreement: Cosine | None = None  # of its updates with the others' means
    weight: Fraction | None = None  # how much of that it kept in its last epoch: under 1 if clipped, and 0 if dropped
    samples: Count | None = None  # of its own, that the run has counted since it started


class ObservedRun(Fields, frozen=True):
    run_id: str
    state: RunState
    epoch: Count
    samples: Count
    samples_per_second: Amount
    seconds_since_step: Amount | None  # of any peer; for a run that is gone, since it lost its last
    metrics: Metrics  # means of its peers' latest
    peers: tuple[RunPeer, ...]
    generation: Count = 0
    ledger: Credits = ()
    snapshots: tuple[Snapshot, ...] = ()  # of the seeds that answered, the oldest first
    rollbacks: tuple[Rollback, ...] = ()


class Departed(Fields, frozen=True):
    peer_id: Id
    name: str
    reason: Reason
    detail: str
    seconds_ago: Amount
    run_id: str | None = None  # if it trained in one
    epoch: Count | None = None
    samples: Count | None = None  # of its own, that the run has counted
    finished: bool = False  # it had called `finish`
    was_training: bool = False  # it had neither done so nor shut its optimizer down
    failed: bool = False  # an exception or the loss of a rank has ended it, as `detail` says
    run_samples: Count | None = None


class Diagnosis(Fields, frozen=True):
    format: int
    version: str
    time: Time  # when the crawl began; steps count back from its end
    seconds: Amount
    probed: bool
    unvisited: Count  # peers that the time ran out for
    findings: tuple[Finding, ...]
    initial_peers: tuple[Seed, ...]
    networks: tuple[tuple[Id, ...], ...]  # of the peers that answered, the largest first
    peers: tuple[ObservedPeer, ...]
    links: tuple[ObservedLink, ...]
    runs: tuple[ObservedRun, ...] = ()
    departed: tuple[Departed, ...] = ()  # within a day, the latest first
    history: tuple[RunHistory, ...] = ()  # from a seed, or a process that has watched

    def count(self, severity: Severity) -> int:
        return sum(finding.severity is severity for finding in self.findings)


class _FormatHeader(msgspec.Struct, frozen=True):
    format: int


def to_json(diagnosis: Diagnosis) -> bytes:
    return msgspec.json.encode(diagnosis)


def from_json(data: bytes) -> Diagnosis:
    """Raises ValueError. A file may come from anybody, so it is trusted no more than a peer is."""
    try:
        if (found := msgspec.json.decode(data, type=_FormatHeader).format) != FORMAT:
            raise ValueError(f"it has format {found}, and this release reads format {FORMAT}; upgrade p2pavg")
        diagnosis = msgspec.json.decode(data, type=Diagnosis)
    except (msgspec.MsgspecError, RecursionError, UnicodeDecodeError) as error:
        raise ValueError(f"it isn't the output of `p2pavg diagnose --json`: {printable(str(error))}") from None
    named = {peer_id for link in diagnosis.links for peer_id in link.peers}.union(*diagnosis.networks)
    named |= {peer.peer_id for run in diagnosis.runs for peer in run.peers}
    if unlisted := named - {peer.peer_id for peer in diagnosis.peers}:
        raise ValueError(f"it refers to the peer {min(unlisted)}, but doesn't list it")
    return defused(replace(diagnosis, runs=tuple(map(_completed, diagnosis.runs))))


def _completed(run: ObservedRun) -> ObservedRun:
    """0.2.0 saved no conditions, and called a finished run waiting."""
    peers = [
        replace(peer, condition=Condition.of(peer.activity)) if peer.condition is Condition.TRAINING else peer
        for peer in run.peers
    ]
    is_finished = run.state is RunState.WAITING and all(peer.condition is Condition.FINISHED for peer in peers)
    return replace(run, peers=tuple(peers), state=RunState.FINISHED if is_finished else run.state)


def defused(value: T) -> T:
    """The same value, with no control character in any text."""
    cleaned: Any = value
    if type(value) is str:
        cleaned = printable(str(value))
    elif isinstance(value, tuple):
        cleaned = tuple(map(defused, value))
    elif isinstance(value, dict):  # of metrics
        cleaned = {printable(name)[:MAX_METRIC_NAME]: each for name, each in value.items()}
    elif isinstance(value, msgspec.Struct):
        texts = ((name, getattr(value, name)) for name in value.__struct_fields__)
        cleaned = replace(value, **{name: defused(each) for name, each in texts if isinstance(each, _HOLDS_TEXT)})
    result: T = cleaned
    return result


_HOLDS_TEXT = (str, tuple, dict, msgspec.Struct)

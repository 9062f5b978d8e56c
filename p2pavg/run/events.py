"""The words between a `Run` and the world: events go in, and actions come out. An order is an answer to the trainer."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

from msgspec import Struct, field

from p2pavg.matchmaking.report import RoundReport
from p2pavg.run import masks
from p2pavg.run.header import Header, Pretrained
from p2pavg.run.lineage import Lineage
from p2pavg.run.messages import Advance, Contribution, Setup
from p2pavg.run.orders import RunOrders
from p2pavg.run.peers import Kept, Peers
from p2pavg.run.position import Position
from p2pavg.run.record import Record
from p2pavg.run.report import EpochReport
from p2pavg.run.weighing import Weighing

Mean = Sequence[Any]  # tensors, which a run only passes on


class Intent(Enum):
    """Which call of the trainer is asking."""

    STEP = "step"
    FINISH = "finish"
    LOAD = "load_state_from_peers"
    RESET = "load_state_dict"  # it wants the buffers back, and nothing under way


class Unapplied(NamedTuple):
    """A committed round that the shared state doesn't have yet: it is held, or came during a download."""

    advance: Advance
    mean: Mean  # the update's, if it has one, and then the extras

    @property
    def update(self) -> Mean:
        return self.mean[: max(len(self.mean) - masks.count(self.advance.extras), 0)]

    @property
    def extras(self) -> Mean:
        return self.mean[len(self.update) :]


class OwnTensors(NamedTuple):
    """What one donor has sent of its model's extras."""

    extras: dict[str, Any]
    withheld: Sequence[str] = ()
    pretrained: Pretrained | None = None


class SharedState(NamedTuple):
    """A donor's, as it was downloaded. A run reads only the first two."""

    header: Header
    held: Sequence[Unapplied]  # at most one
    parameters: Sequence[Any]
    optimizer: Any  # its state and hyperparameters, packed
    moved: Sequence[Any] = ()  # the extras that the header names
    own: OwnTensors = OwnTensors({})


# Orders. The trainer carries one out, takes its position, and asks again, until it is told to proceed or to fail.


class Proceed(Struct, frozen=True):
    position: Position
    report: EpochReport | None  # of the last epoch
    finished: Lineage | None = None  # at which the run has, by its record


class Launch(Struct, frozen=True):
    """Copy the next fragment out."""

    position: Position


class Land(Struct, frozen=True):
    """Take the outer step that is held. A peer whose update was spoiled takes all the shared parameters."""

    position: Position
    advance: Advance
    spoiled: bool


class Adopt(Struct, frozen=True):
    position: Position
    state: SharedState
    missed: Sequence[Unapplied]


class Retreat(Struct, frozen=True):
    """Drop what is unsent, and take the shared parameters."""

    position: Position


class Fail(Struct, frozen=True):
    error: Exception


Order = Proceed | Launch | Land | Adopt | Retreat | Fail


# Events


class Asked(Struct, frozen=True):
    position: Position
    intent: Intent
    setup: Setup = Setup()
    ends_run: bool = True  # whether a `finish` is the run's, and not just an interruption
    has_changes: bool = False  # in a `finish`, whether the model has extras that the run lacks
    thread: int = field(default_factory=threading.get_ident)  # that waits for the answer


class Moved(Struct, frozen=True):
    """The trainer has stepped or loaded a checkpoint, and waits for no answer."""

    position: Position


class Interrupted(Struct, frozen=True):
    """The trainer no longer waits for its answer, as after Ctrl-C."""


class Leaving(Struct, frozen=True):
    """The optimizer shuts down, once it has handed its state over."""


class Heard(Struct, frozen=True):
    others: Peers


class Recalled(Struct, frozen=True):
    """What the DHT and the seeds have of the run."""

    record: Record | None
    kept: tuple[Kept, ...] = ()
    silence: str = ""  # why it may have missed a record


class Ordered(Struct, frozen=True):
    """All that the owners have ordered so far."""

    orders: RunOrders


class Committed(Struct, frozen=True):
    report: RoundReport
    weighing: Weighing
    advance: Advance
    seconds: float  # of work and transfer, without the wait for a group
    mean: Mean | None  # a copy, unless the round is this peer's own and its replica holds the result


class RoundFailed(Struct, frozen=True):
    why: str | None = None  # None if it was withdrawn
    fatal: Exception | None = None  # another try can't mend it
    is_void: bool = False  # a closing round that lacked somebody


class DownloadBegan(Struct, frozen=True):
    room: int  # how many means memory can hold meanwhile


class DownloadMoved(Struct, frozen=True):
    """Its first bytes have come."""


class DownloadEnded(Struct, frozen=True):
    state: SharedState | None
    why: str = ""
    fatal: bool = False  # the state doesn't fit this peer, so another try can't mend it


_OfTrainer = Asked | Moved | Interrupted | Leaving
_OfDownload = DownloadBegan | DownloadMoved | DownloadEnded
Event = _OfTrainer | Heard | Recalled | Ordered | Committed | RoundFailed | _OfDownload


# Actions


class StartRound(Struct, frozen=True):
    lineage: Lineage  # the one whose round is expected
    contribution: Contribution
    with_update: bool  # the driver adds what it measures of the launched fragment


class Withdraw(Struct, frozen=True):
    """Leave the round unless its group has formed. Either way an event tells of its end."""


class StartDownload(Struct, frozen=True):
    pass


class StopDownload(Struct, frozen=True):
    pass


class Recall(Struct, frozen=True):
    """`Recalled` answers it."""


class Say(Struct, frozen=True):
    text: str
    warning: bool = True


Action = StartRound | Withdraw | StartDownload | StopDownload | Recall | Say | Order

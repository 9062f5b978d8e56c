"""A member's own part in a step, with no I/O.

    idle --join--> joined --round--> exchanging --ready--> ready --commit--> idle, with the round applied

    exchanging or ready  --abort-->             idle
    exchanging           --coordinator lost-->  idle, as after an abort
    ready                --coordinator lost-->  holding --commit or abort--> idle
    joined               --coordinator lost-->  joined, under a new nonce

Every message from a coordinator names the nonce that it answers. The nonce rises whenever a join or a round is left
behind, so a join enters at most one round and a lost coordinator's late words change nothing.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable

from p2pavg.matchmaking.commit import Outcome
from p2pavg.matchmaking.messages import (
    MAX_GROUP_BITS,
    CallerStatus,
    Join,
    JoinRefusal,
    LeftOut,
    Round,
    RoundMark,
    Status,
    Verdict,
    Waiting,
)
from p2pavg.matchmaking.report import Exclusion
from p2pavg.net.identity import PeerID
from p2pavg.net.tasks import Signal

logger = logging.getLogger(__name__)

ROUNDS_REMEMBERED = 8
MAX_NOTICES = 8


class Participant:
    def __init__(self, mailbox: int, bits: str, on_news: Callable[[], None]) -> None:
        """`on_news` is called when its step has changed `status`, which the coordinator must then be told."""
        self.bits = bits
        self.changed = Signal()
        self.nonce = 0
        self.join: Join | None = None
        self.waiting: Waiting | None = None
        self.refusal: Exclusion | None = None
        self.entered: Round | None = None  # the round that the last join led to, even once it is over
        self.round: Round | None = None  # the same, until then
        self.ready = self.holding = False
        self.outcome: Outcome | None = None
        self.lost: tuple[Exclusion, ...] = ()  # coordinators that were lost since the last join
        self.accused: PeerID | None = None  # whom it blamed for failing in that round
        self.applied: RoundMark | None = None
        self.recent: deque[bytes] = deque(maxlen=ROUNDS_REMEMBERED)
        self._notices: deque[Exclusion] = deque(maxlen=MAX_NOTICES)  # of rounds that went without us
        self._mailbox, self._on_news = mailbox, on_news
        self._failure: Exclusion | None = None
        self._declined: Exclusion | None = None  # outlasts the next join, which may be all that a coordinator sees
        self._declined_at = 0

    @property
    def is_active(self) -> bool:
        return self.join is not None or self.round is not None

    @property
    def is_bound(self) -> bool:
        """Whether it has to stay with its coordinator, to hear a verdict."""
        return self.round is not None and not self.holding

    def status(self, term: int, following: bool, caller: CallerStatus) -> Status:
        return Status(
            term,
            following,
            self.nonce,
            self.bits,
            self.join if following else None,
            self.round.id if self.round and not self.holding else None,
            self.ready,
            self._failure,
            self.round.mark if self.round and self.holding else None,
            self.applied,
            tuple(self.recent),
            self._declined,
            self._declined_at,
            caller,
        )

    def begin(self, join: Join) -> None:
        self._leave()
        self.join, self.lost = join, ()
        self.entered = self.outcome = self.accused = self.refusal = None
        self._on_news()

    def amend(self, join: Join) -> None:
        if self.join is not None:
            self.join = join
            self._on_news()

    def withdraw(self, why: Exclusion) -> None:
        self._declined, self._declined_at = why, self.nonce
        self._leave()
        self._on_news()

    def move_to(self, bits: str) -> None:
        if bits != self.bits:
            self.bits = bits
            self._on_news()

    def mark_ready(self) -> None:
        self.ready = self.round is not None
        self._on_news()

    def mark_failed(self, failure: Exclusion) -> None:
        if self.round and not self.ready:
            self._failure, self.accused = failure, failure.peer_id
            self._on_news()

    def on_coordinator_change(self, lost: Exclusion | None) -> None:
        self.lost = (*self.lost, lost)[-MAX_NOTICES:] if lost and self.is_active else self.lost
        if self.round and not self.ready:
            self._finish(Outcome(commit=False))
        elif self.is_active:
            self.holding = self.round is not None
            self.nonce += 1
            self.waiting = None
            self.changed.notify()

    def give_up_holding(self) -> None:
        self._finish(Outcome(commit=False))

    def on_message(self, body: Round | Verdict | JoinRefusal | Waiting) -> None:
        """`body` comes from the coordinator that this member follows."""
        match body:
            case Round() if self.join and body.mark.nonces.get(self._mailbox) == self.nonce:
                self.entered = self.round = body
                self.join = self.waiting = None
            case Verdict() if self.round and (body.round_id, body.nonce) == (self.round.id, self.nonce):
                self._finish(Outcome(body.commit and self.ready, body.excluded))
            case JoinRefusal() if self.join and body.nonce == self.nonce:
                self.withdraw(body.exclusion)
                self.refusal = body.exclusion
            case Waiting() if body.nonce == self.nonce:
                self.waiting = body
        self.changed.notify()

    def on_left_out(self, notice: LeftOut) -> None:
        if notice.exclusion not in self._notices:
            self._notices.append(notice.exclusion)
            logger.warning("Round %d went on without this peer, %s", notice.round_number, notice.exclusion)

    def take_notices(self) -> list[Exclusion]:
        """Why rounds have gone without this member since the last call."""
        notices = list(self._notices)
        self._notices.clear()
        return notices

    def _finish(self, outcome: Outcome) -> None:
        if outcome.commit and self.round:
            self.applied = self.round.mark
            self.recent.append(self.round.id)
        self._leave()
        self.outcome = outcome

    def _leave(self) -> None:
        self.nonce += 1
        self.join = self.round = self.waiting = self._failure = None
        self.ready = self.holding = False
        self.changed.notify()


def check_bits(bits: str) -> str:
    if not isinstance(bits, str) or bits.strip("01") or len(bits) > MAX_GROUP_BITS:
        raise ValueError(f"group bits must be a string of at most {MAX_GROUP_BITS} zeros and ones, not {bits!r}")
    return bits


def next_bits(bits: str, index: int, group_size: int) -> str:
    """Shift a member's index into its key, so that a group parts and small ones reach the global mean (Moshpit SGD)."""
    width = max(1, (group_size - 1).bit_length())
    return (bits + format(index, f"0{width}b"))[-len(bits) :] if bits else ""

"""Takes the state of a lineage that is ahead, however long that takes.

1. The download runs in the background. Meanwhile this peer attends that lineage's rounds with weight 0, and keeps
   their means.
2. When the state has come, it is the lineage's as of some round. Those of the means that follow it bring it up to date.
3. If a round went by unattended, no snapshot from before it is of use, and the download starts again.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

import psutil
import torch

from p2pavg.averaging.control import StepControl, request_of
from p2pavg.averaging.report import MatchmakingException
from p2pavg.averaging.state_format import State
from p2pavg.errors import ProtocolError
from p2pavg.matchmaking.bulletin import View
from p2pavg.matchmaking.lineage import Lineage
from p2pavg.net.identity import PeerID
from p2pavg.net.wire import Contact
from p2pavg.optim.ledger import Ledger
from p2pavg.optim.outcome import Contribution, Outcome
from p2pavg.optim.replica import Replica
from p2pavg.optim.shared_state import SharedState, read_state
from p2pavg.optim.swarm import Swarm, outranks
from p2pavg.runtime import Future

logger = logging.getLogger(__name__)

MAX_MEANS = 4096
FIRST_PAUSE = 0.05
MAX_PAUSE = 5.0
REMINDER_SECONDS = 9.5


class Missed(NamedTuple):
    outcome: Outcome
    mean: list[torch.Tensor]


def _sharing(view: View) -> list[Contact]:
    return [member.contact for member, progress in view if progress.lineage and progress.lineage.has_donor]


class CatchUp:
    """With `among`, the state is taken from those peers even though this one is on their lineage."""

    def __init__(
        self,
        swarm: Swarm,
        replica: Replica,
        ledger: Ledger,
        target: Lineage,
        timeout: float,
        among: Collection[PeerID] | None = None,
    ) -> None:
        self.missed: list[Missed] = []
        self._swarm, self._replica, self._ledger, self._timeout, self._among = swarm, replica, ledger, timeout, among
        self._pending: StepControl | None = None
        self._download: Future[State | None] | None = None
        self._failing_since = self._reminded = self._next_try = time.monotonic()
        self._pause = FIRST_PAUSE
        self._aim_at(target)

    def run(self, pending: StepControl | None, wait: Callable[[], None]) -> SharedState | None:
        """`pending` is a step that the caller had begun. None means that there is nobody to take a state from."""
        self._pending = pending
        try:
            if self._among is not None and self._is_pointless():  # before it attends a round that it wouldn't apply
                return None
            while True:
                self._follow_rounds()
                state = self._follow_download()
                if state or self._is_pointless():
                    self._settle_pending(wait, withdraw=self._pending is pending)
                    return state
                wait()
        finally:
            for future in (self._pending, self._download):
                if future:
                    future.cancel()
            self._swarm.tracking = None

    def _aim_at(self, target: Lineage) -> None:
        self._check_related(target)
        if self._download:
            self._download.cancel()
            logger.warning("A round of %r went by without this peer; its download starts again", self._swarm.prefix)
        self._download, self.missed = None, []
        self._heads: tuple[bytes, ...] = ()
        self._track(target)

    def _track(self, target: Lineage) -> None:
        self._target = self._swarm.tracking = target
        self._heads += (target.head,)
        self._swarm.publish()

    def _check_related(self, other: Lineage) -> None:
        if other.is_unrelated_to(own := self._ledger.current):
            holders = ", ".join(str(member) for member, _ in self._swarm.on([other.head])) or "the others"
            raise MatchmakingException(
                f"two different runs use {self._swarm.prefix!r}: this peer is at {own} and {holders} at {other}, from "
                "other initial parameters. Nothing was overwritten. Give this run a run_id of its own, or start this "
                "peer without its checkpoint to join theirs"
            )

    def _follow_rounds(self) -> None:
        swarm, best = self._swarm, self._swarm.ahead()  # read first: it may come of the round that is pending
        if self._pending and self._pending.done():
            self._harvest(self._pending)
        if best and outranks(best, self._target) and not (self._pending and request_of(self._pending).promised):
            self._aim_at(best)
        if self._pending is None and swarm.is_called(self._target) and self._has_room():
            self._pending = swarm.attend(Contribution(swarm.name, swarm.lineage))

    def _has_room(self) -> bool:
        """Without room this peer stays away, and the others await it like any straggler."""
        size = sum(buffer.nbytes for buffer in self._replica.buffers)
        return not self.missed or (len(self.missed) < MAX_MEANS and 4 * size < psutil.virtual_memory().available)

    def _harvest(self, control: StepControl) -> None:
        self._pending = None
        if outcome := self._swarm.outcome(control):
            self._ledger.samples = 0  # the mean has replaced its contribution
            if outranks(outcome.child, self._target):
                if outcome.parent.head != self._target.head:
                    self._aim_at(outcome.parent)
                self.missed.append(Missed(outcome, [each.to("cpu", copy=True) for each in self._replica.buffers]))
                self._track(outcome.child)

    def _settle_pending(self, wait: Callable[[], None], *, withdraw: bool) -> None:
        """A round to which this peer was called is about to start. The caller's own may be a whole epoch away."""
        if control := self._pending:
            if withdraw and not control.began_allreduce:
                request_of(control).returning = True
                control.cancel()
            while not control.done():
                wait()
            self._harvest(control)

    def _donors(self) -> list[PeerID]:
        return self._able_to_give(self._swarm.on(self._heads))

    def _able_to_give(self, view: View) -> list[PeerID]:
        """Two clients can't connect, and nobody passes a state on."""
        dialable = not self._swarm.dht.client_mode
        able = [contact.peer_id for contact in _sharing(view) if dialable or contact.dialable]
        return [peer_id for peer_id in able if self._among is None or peer_id in self._among]

    def _is_pointless(self) -> bool:
        if self._download:
            return False
        if self._among is not None:
            return not self._able_to_give(self._swarm.others)
        if (best := self._swarm.ahead()) and not self._swarm.on(self._heads):
            self._aim_at(best)  # all who had the target are gone
        return best is None

    def _follow_download(self) -> SharedState | None:
        now = time.monotonic()
        if self._download is None:
            if now >= self._next_try and self._donors():
                self._download = self._swarm.download(self._donors, self._timeout)
            else:
                self._check_patience(now)
        elif self._download.done():
            state, self._download = self._accept(self._download.result()), None
            if state:
                return state
            if self._pause == FIRST_PAUSE:  # the first to fail, which may have been moving for long
                self._failing_since = self._reminded = now
            self._next_try, self._pause = now + self._pause, min(2 * self._pause, MAX_PAUSE)
        return None

    def _accept(self, download: State | None) -> SharedState | None:
        try:
            state = read_state(self._replica, download) if download else None
        except ProtocolError as error:
            logger.warning("Discarding a download of %r: %s", self._swarm.prefix, error)
            return None
        if state is None or not (state.lineage.head in self._heads or outranks(state.lineage, self._target)):
            return None
        self._check_related(state.lineage)
        return state

    def _check_patience(self, now: float) -> None:
        if now - self._reminded < min(REMINDER_SECONDS, self._timeout):
            return
        self._reminded = now
        why = self._explain_wait()
        if now - self._failing_since >= self._timeout:
            raise MatchmakingException(f"no state of {self._swarm.prefix!r} within {self._timeout:g} s: {why}")
        logger.warning("Waiting for the state of %r: %s", self._swarm.prefix, why)

    def _explain_wait(self) -> str:
        if not (holders := self._swarm.on(self._heads)):
            return f"all who held {self._target} have gone"
        held = f"{self._target} is held by {', '.join(str(member) for member, _ in holders)}"
        if not (sharing := _sharing(holders)):
            return f"{held}, and none of them shares its state (allow_state_sharing)"
        if self._swarm.dht.client_mode and not any(contact.dialable for contact in sharing):
            return (
                f"{held}, but a client can't download from another client, and auxiliary peers hold no state. "
                "Start a peer that trains and can be dialled, or resume this one from their checkpoint"
            )
        return f"{held}, and none of them could be reached"

"""Taking the state of a lineage that is ahead, however long that takes. Pure.

1. While the download runs, this peer attends that lineage's rounds with weight 0, and keeps their means.
   But one of the `expected_peers` lets the first round wait, so that all begin together.
2. When the state has come, it is the lineage's as of some round. Those of the means that follow it bring it up to date.
   A round that it has asked to attend gets a moment to form: to back out just then would abort it, and miss it.
3. If a round went by unattended, no snapshot from before it is of use, and the download starts again.
   Its donors are fixed when it starts, so it first gives the members of that round a moment to say that they hold it.
4. Nothing is taken from another run, or waited for longer than `timeout` unless bytes arrive.

This says which state is needed, and who holds it. `p2pavg.state.choice` says which of them donate.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from p2pavg.net.identity import PeerID
from p2pavg.net.wire import Contact
from p2pavg.reminders import listed
from p2pavg.run import events as e
from p2pavg.run.lineage import Lineage, outranks
from p2pavg.run.messages import Contribution
from p2pavg.run.peers import Peers
from p2pavg.run.pending_round import PendingRound
from p2pavg.run.position import Cadence, Position
from p2pavg.state.choice import MAX_DONORS

FIRST_PAUSE = 0.05
MAX_PAUSE = 5.0
MAX_FRESH_STARTS = 3  # of the timeout, for downloads that moved and then failed
MAX_MEANS = 4096
FORMING_SECONDS = 3.0
ANNOUNCE_SECONDS = 3.0  # for the members of a round that has just ended to say that they hold it too


class Arrived(NamedTuple):
    state: e.SharedState
    replay: list[e.Unapplied]

    def position(self, old: Position, cadence: Cadence, others: Peers, *, is_repair: bool) -> Position:
        """Of a trainer that has taken it."""
        header = self.state.header
        position = dataclasses.replace(
            old.cleaned(), lineage=header.lineage, norms=header.norms, trail=header.trail, ledger=header.ledger
        )
        for each in self.replay:
            position = position.following(each.advance)
        lineage, step = position.current, position.step
        if header.inner_steps and cadence.steps != header.inner_steps and not others.on([lineage.head]):  # from a seed
            lineage = lineage.at_rest(dataclasses.replace(cadence, steps=header.inner_steps).global_step(lineage, 0))
        if lineage.rounds:  # peers that only settle on initial parameters keep their count, to end the epoch together
            step = cadence.entry_step(lineage, others.highest_step(lineage))
        joining = not is_repair and lineage.rounds > 0
        return dataclasses.replace(position, lineage=lineage, step=step, joining=joining, doubtful=False, foreign=False)


class Pointless:
    """Nobody is left to take a state from."""


class Impossible(NamedTuple):
    why: str


class CatchUp:
    """With `among`, the state is taken from those peers even though this one is on their lineage."""

    def __init__(
        self,
        target: Lineage,
        among: Collection[PeerID] | None,
        pending: PendingRound,
        emit: Callable[[e.Action], None],
        timeout: float,
        now: float,
        *,
        is_expected: bool = False,
    ) -> None:
        self.among, self._is_expected = among, is_expected
        self.deadline = math.inf
        self._pending, self._emit, self._timeout = pending, emit, timeout
        self._target, self._heads = target, {target.head}
        self._missed: list[e.Unapplied] = []
        self._room = MAX_MEANS  # for so many of them
        self._state: e.SharedState | None = None
        self._downloading = self._moved = False
        self._failing_since = self._next_try = self._aimed = self._came = now
        self._pause, self._fresh_starts = FIRST_PAUSE, 0
        self._failure: str | None = None
        self._misfit: str | None = None

    def on_round(self, parent: Lineage, missed: e.Unapplied, now: float) -> None:
        if outranks(child := missed.advance.child, self._target):
            if parent.head != self._target.head:
                self._aim_at(parent, now)
            self._missed.append(missed)
            self._target = child
            self._heads.add(child.head)

    def on_room(self, room: int) -> None:
        self._room = min(max(room, 1), MAX_MEANS)

    def on_bytes(self) -> None:
        self._moved = True

    def on_download(self, event: e.DownloadEnded, now: float) -> None:
        self._downloading, self._state, self._came = False, event.state, now
        self._misfit = event.why if event.fatal else None
        if event.state is None:
            self._back_off(event.why, now)

    def advance(
        self, own: Lineage, empty: Contribution, others: Peers, now: float
    ) -> Arrived | Pointless | Impossible | None:
        """`empty` is what this peer brings to a round that it only attends."""
        self.deadline, ahead = math.inf, others.ahead_of(own)
        orphaned = not (self._downloading or self._state or self.holders(others))
        if ahead and ahead.head not in self._heads and (orphaned or outranks(ahead, self._target)):
            self._pending.withdraw()  # a round that has formed may be the very one that took the others ahead
            if self._pending.round:
                return None
            self._aim_at(ahead, now)
        if (theirs := self._state.header.lineage if self._state else self._target).is_unrelated_to(own):
            return Impossible(_unrelated(own, theirs, others))
        if self._misfit and self.among is None:
            return Impossible(self._misfit)
        if self._state:
            if self._pending.round and others.calling(self._target) and now < self._came + FORMING_SECONDS:
                self.deadline = self._came + FORMING_SECONDS
            else:
                self._pending.withdraw()
            if self._pending.round:
                return None
            if (replay := self._replay(self._state, now)) is not None:
                return Arrived(self._state, replay)
        if not self._downloading and (end := self._download(others, ahead, now)):
            return end
        # A repair that fails must leave the peer as it was, and a round that it only attended would put it behind.
        attends = (self.among is None or self._moved) and not (self._is_expected and not self._target.rounds)
        if attends and others.calling(self._target) and len(self._missed) < self._room:
            self.deadline = min(self.deadline, self._pending.start(e.StartRound(self._target, empty, False), now))
        return None

    def _download(self, others: Peers, ahead: Lineage | None, now: float) -> Pointless | Impossible | None:
        holders = self.holders(others)
        if self.among and not (self._failure or ahead or holders):
            expected = any(each.contact.peer_id in self.among for each in others.peers)
            if expected and now < self._failing_since + ANNOUNCE_SECONDS:
                self.deadline = self._failing_since + ANNOUNCE_SECONDS
                return None
        if self.among is not None and (self._failure or not holders):  # a repair is tried once
            return Pointless()
        if self.among is None and ahead is None and not (self._missed and holders):
            return Pointless()
        if self._failure and now >= self._failing_since + self._timeout:
            return Impossible(f"no state within {self._timeout:g} s: {self.explain(others)}")
        if now < self._next_try:
            self.deadline = min(self._next_try, self._failing_since + self._timeout)
        elif len(holders) < MAX_DONORS and now < self._aimed + ANNOUNCE_SECONDS and self._are_more_due(others):
            self.deadline = self._aimed + ANNOUNCE_SECONDS
        else:
            self._downloading, self._moved = True, False
            self._emit(e.StartDownload())
        return None

    def _are_more_due(self, others: Peers) -> bool:
        """Whether some still call for the round that led to the target."""
        before = (each for each in others.lineages if each.head not in self._heads and each.root == self._target.root)
        return any(each.rounds + 1 == self._target.rounds and others.calling(each) for each in before)

    def _aim_at(self, target: Lineage, now: float) -> None:
        if self._downloading:
            self._emit(e.Say("a round went by without this peer, so its download starts again"))
            if self._moved:
                self._failing_since = now
            else:
                self._failure = "no byte of it came between two rounds"
        self._stop_download()
        self._aimed = now
        self._target, self._heads, self._missed, self._state = target, {target.head}, [], None

    def _stop_download(self) -> None:
        if self._downloading:
            self._downloading = False
            self._emit(e.StopDownload())

    def stop(self) -> None:
        self._stop_download()
        self._pending.withdraw()

    def _back_off(self, why: str, now: float) -> None:
        if self._failure is None or (self._moved and self._fresh_starts < MAX_FRESH_STARTS):
            self._failing_since, self._fresh_starts = now, self._fresh_starts + self._moved
        self._failure, self._next_try, self._pause = why, now + self._pause, min(2 * self._pause, MAX_PAUSE)

    def _replay(self, state: e.SharedState, now: float) -> list[e.Unapplied] | None:
        """The rounds that bring a state up to date. If none do, it is dropped."""
        lineage, chain = state.header.lineage, []
        for each in (*state.held, *self._missed):
            if each.advance.parent == lineage.head:
                lineage = each.advance.child
                chain.append(each)
        if lineage.head == self._target.head or outranks(lineage, self._target):
            return chain
        self._state = None
        self._back_off(f"the state that came was of {lineage}", now)
        return None

    def holders(self, others: Peers) -> list[Contact]:
        """Those whose state the kept means would bring up to date. One with other frozen values is the last resort."""
        foreign = {each.contact for each in others.on(self._heads) if each.foreign}
        if len(foreign) == len(others.on(self._heads)):
            foreign = set()
        contacts = (each.contact for each in others.holding(self._heads) if each.contact not in foreign)
        return [each for each in contacts if self.among is None or each.peer_id in self.among]

    def explain(self, others: Peers) -> str:
        if not (holders := self.holders(others)):
            return f"all who held {self._target} have gone"
        held = f"{self._target} is held by {listed(holders)}"
        if not any(each.lineage.has_donor for each in others.holding(self._heads)):
            return f"{held}, and none of them shares its state (allow_state_sharing)"
        if self._failure and not any(each.dialable for each in holders):
            return (
                f"{held}. {self._failure}. None of them can be dialled, and auxiliary peers hold no state. Run the "
                "seed with --relay, open a port on one of them or on this peer, or resume it from their checkpoint"
            )
        return f"{held}. {self._failure}" if self._failure and not (self._downloading and self._moved) else held


def _unrelated(own: Lineage, theirs: Lineage, others: Peers) -> str:
    holders = listed(each.contact for each in others.holding([theirs.head])) or "the others"
    return (
        f"two different runs use this run_id: this peer is at {own} and {holders} at {theirs}, from other initial "
        "parameters. Nothing was overwritten. Give this run a run_id of its own, or start this peer without its "
        "checkpoint to join theirs"
    )

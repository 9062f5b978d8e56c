"""The part in a run of a peer that holds no state, and attends every round to reduce for the others. Pure."""

from __future__ import annotations

import dataclasses
import math

from p2pavg.matchmaking.messages import Awaited, Presence
from p2pavg.net import wire
from p2pavg.net.wire import Contact
from p2pavg.run import events as e
from p2pavg.run.messages import Contribution, Note
from p2pavg.run.peers import Peers
from p2pavg.run.pending_round import PendingRound
from p2pavg.run.position import Position
from p2pavg.run.report import Doing, Stopwatch
from p2pavg.run.run import Outlook, Rules

STEP_SECONDS = 0.1  # for which a call of `step` waits for a round to end


class AuxiliaryRun:
    """The driver uses it in place of a `Run`."""

    note = Note()

    def __init__(self, rules: Rules, own: Contact, now: float) -> None:
        self.deadline = math.inf
        self._name = own.name
        self._actions: list[e.Action] = []
        self._pending = PendingRound(self._actions.append)
        self.position, self._others = Position.first(1), Peers()
        self._served = b""  # the head whose round it attended last
        self._served_until, self._news_timeout = -math.inf, rules.news_timeout
        self._answer_at = math.inf
        self._failure: e.Fail | None = None
        self._watch = Stopwatch(now)
        self._watch.switch(Doing.WAITING, now)

    @property
    def awaited(self) -> Awaited:
        return Awaited.RETIRED if self._failure else Awaited.ALWAYS

    @property
    def presence(self) -> Presence:
        return Presence(awaited=self.awaited, note=wire.encode(self.note))

    @property
    def outlook(self) -> Outlook:
        return Outlook(True, self._others)

    def holders(self) -> list[Contact]:
        return []

    def explain(self) -> str | None:
        return None

    def handle(self, event: e.Event, now: float) -> None:
        match event:
            case e.Asked():
                self._answer_at = now + STEP_SECONDS
            case e.Heard(others):
                self._others = others
            case e.Committed(report, weighing, advance, seconds):
                self._pending.on_commit()
                self.position = dataclasses.replace(self.position, lineage=advance.child)
                self._served = advance.parent
                self._served_until = now + self._news_timeout  # who still calls by then has dropped that round
                self._watch.on_exchange(seconds, now)
                self._watch.add(report, weighing, advance)
                self._watch.close(now)
                self._answer_at = now if self._answer_at < math.inf else math.inf
            case e.RoundFailed(fatal=fatal):
                self._pending.on_failure(event, now)
                self._failure = self._failure or (e.Fail(fatal) if fatal else None)

    def advance(self, now: float) -> list[e.Action]:
        if now >= self._answer_at:
            self._actions.append(self._failure or e.Proceed(self.position, self._watch.report))
            self._answer_at, self._failure = math.inf, None
        self.deadline, leader = self._answer_at, self._others.leader()
        if leader and leader.head == self._served and now < self._served_until:
            self.deadline = min(self.deadline, self._served_until)
        elif leader and self._others.calling(leader) and not self._failure:
            round_ = e.StartRound(leader, Contribution(self._name, None), with_update=False)
            self.deadline = min(self.deadline, self._pending.start(round_, now))
        actions = self._actions.copy()
        self._actions.clear()
        return actions

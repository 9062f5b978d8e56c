"""One peer's part in a training run: events and the time go in, and actions come out. No thread, socket or tensor.

The trainer moves its `Position` on by itself, and asks only where the `Outlook` says so. It is then given the first of
these that applies, and asks again:

1. A result that is held lands, once its step has come or the peer has to move on.
2. If another lineage is ahead, the peer catches up, and says how many samples it drops.
3. A fragment whose landing is due is awaited.
4. The next fragment is launched, if its step has come or the others call.
5. The trainer proceeds.

At most one round is under way. One that fails is tried again from the same copy, whether or not the trainer waits.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from p2pavg.matchmaking.messages import Awaited
from p2pavg.matchmaking.report import AllreduceException, MatchmakingException
from p2pavg.net.identity import PeerID
from p2pavg.net.wire import Contact
from p2pavg.run import events as e
from p2pavg.run.attendance import Attendance
from p2pavg.run.bench import Bench
from p2pavg.run.catch_up import Arrived, CatchUp, Impossible, Pointless
from p2pavg.run.events import Intent
from p2pavg.run.lineage import Lineage
from p2pavg.run.messages import Activity, Contribution, Gauge, Note
from p2pavg.run.peers import Peers
from p2pavg.run.position import Cadence, Position
from p2pavg.run.report import Doing, EpochReport, Stopwatch
from p2pavg.run.warnings import Health, find_absurdity


@dataclass(frozen=True, kw_only=True)
class Rules:
    run_id: str
    cadence: Cadence
    patience: float  # for how long the others wait for a peer
    news_timeout: float  # for the first word of the others
    load_timeout: float
    max_update_ratio: float | None
    shares_state: bool


class Outlook(NamedTuple):
    """All that the trainer needs between two questions."""

    urgent: bool = True  # it should ask at its next step
    others: Peers = Peers()


class Run:
    def __init__(self, rules: Rules, own: Contact, now: float) -> None:
        self.deadline = math.inf  # when to call `advance` even if nothing happens
        self._rules, self._cadence, self._own = rules, rules.cadence, own
        self._actions: list[e.Action] = []
        self._position, self._others = Position.first(rules.cadence.fragments), Peers()
        self._asking: Intent | None = None
        self._activity = Activity.IDLE
        self._news_due: float | None = None  # until when the first question waits to hear of the others
        self._informed = False  # that wait is over
        self._attendance = Attendance(self._emit)
        self._held: e.Committed | None = None  # until the trainer has landed it
        self._overwritten = False  # another lineage's mean has replaced this peer's update
        self._catch_up: CatchUp | None = None
        self._adopting: Lineage | None = None  # that the trainer is loading
        self._repair: list[PeerID] | None = None  # whose state to take, though they are on this lineage
        self._failure: e.Fail | None = None  # for the next question
        self._disowned: str | None = None  # why the others must not hear of its lineage
        self._last_step: int | None = None  # the global step at which `finish` was called
        self._bench, self._health = Bench(rules.patience), Health(own.peer_id, rules.cadence.fragments, self._emit)
        self._watch = Stopwatch(now)
        self._report: EpochReport | None = None
        self._ended: tuple[int, int] | None = None  # an epoch that isn't reported yet, and its number of peers

    # What the driver reads

    @property
    def note(self) -> Note:
        waiting = Activity.LAUNCHED if self._cadence.is_regular(self._position) else Activity.FINISHING
        return Note(self._announced(), waiting if self._attendance.is_calling else self._activity)

    @property
    def gauge(self) -> Gauge:
        position, lineage = self._position, self._announced()
        if lineage is None:
            return Gauge()
        counted = position.launched if self._held and position.launched else position.counted
        return Gauge(self._cadence.rebase(position.step, position.current, lineage), (position.done - counted).samples)

    @property
    def awaited(self) -> Awaited:
        if self._catch_up or (self._adopting and not self._others.ahead_of(self._adopting)):
            return Awaited.ALWAYS  # it attends by itself at once, or has yet to miss a round while it loads
        if self._failure or self._disowned or (self._bench.has_stepped and self._activity is Activity.IDLE):
            return Awaited.NEVER
        return self._bench.awaited

    @property
    def outlook(self) -> Outlook:
        own = self._announced()
        trouble = self._failure or self._repair or self._overwritten or self._activity is Activity.IDLE
        urgent = bool(trouble) or own is None or self._others.ahead_of(own) is not None or self._is_called()
        return Outlook(urgent or self._jump() is not None, self._others)

    def donors(self) -> list[PeerID]:
        return self._catch_up.donors(self._others) if self._catch_up else []

    def explain(self) -> str | None:
        """Why the trainer waits, if it is catching up."""
        return self._catch_up.explain(self._others) if self._catch_up else None

    # Events

    def handle(self, event: e.Event, now: float) -> None:
        match event:
            case e.Asked(position, intent):
                self._on_question(position, intent, now)
            case e.Moved(position):
                self._on_position(position, now)
            case e.Interrupted():
                self._asking, self._adopting = None, None
                self._end_catch_up()
            case e.Heard(others):
                self._on_news(others)
            case e.Committed():
                self._on_commit(event, now)
            case e.RoundFailed(fatal=fatal):
                self._attendance.on_failure(event, now)
                self._failure = self._failure or (e.Fail(fatal) if fatal else None)
            case e.DownloadBegan(room) if self._catch_up:
                self._catch_up.on_room(room)
            case e.DownloadMoved() if self._catch_up:
                self._catch_up.on_bytes()
            case e.DownloadEnded() if self._catch_up:
                self._catch_up.on_download(event, now)

    def _on_question(self, position: Position, intent: Intent, now: float) -> None:
        if self._news_due is None and intent is not Intent.RESET:
            self._news_due, self._watch = now + self._rules.news_timeout, Stopwatch(now)
        if intent is Intent.STEP and not self._bench.has_stepped:
            self._bench.on_steps(0, now)
        self._on_position(position, now)
        self._asking, self._adopting = intent, None
        if intent in (Intent.STEP, Intent.FINISH):
            self._activity = Activity.TRAINING
        if intent is not Intent.FINISH:
            self._last_step = None
        elif self._last_step is None:
            self._last_step = self._cadence.global_step(position.lineage, position.step)

    def _on_position(self, position: Position, now: float) -> None:
        old, self._position = self._position, position
        if old.lineage and position.lineage and old.lineage.head == position.lineage.head and position.step > old.step:
            if self._bench.has_stepped and old.launched == position.launched:
                self._bench.on_steps(position.step - old.step, now)
        self._overwritten &= not position.is_clean
        if (held := self._held) and position.lineage and position.lineage.head == held.advance.child.head:
            self._held = None
            self._on_landed(held)

    def _on_landed(self, held: e.Committed) -> None:
        weighing, child = held.weighing, held.advance.child
        self._watch.add(held.report, weighing)
        if child.fragment == 0:
            self._ended = child.epoch, weighing.num_peers
        self._health.on_round(weighing)
        self._repair = self._health.find_drift(weighing, child.epoch)
        if why := self._health.find_dead_end(weighing):
            self._failure = e.Fail(AllreduceException(f"run {self._rules.run_id!r} can't go on: {why}", held.report))

    def _on_news(self, others: Peers) -> None:
        before, after = self._others.leader(), others.leader()
        if before and after and after.rounds > before.rounds:
            self._bench.on_round_elsewhere()
        self._others = others
        self._health.on_news(others)

    def _on_commit(self, event: e.Committed, now: float) -> None:
        self._attendance.on_commit()
        if event.mean is None:
            self._held = event
            self._watch.on_exchange(event.seconds, now)
            self._bench.on_own_round()
            return
        self._overwritten |= bool(event.mean) and not self._position.is_clean
        if self._catch_up and event.weighing.parent:
            self._catch_up.on_round(event.weighing.parent, e.Unapplied(event.advance, event.mean), now)

    # Decisions

    def advance(self, now: float) -> list[e.Action]:
        self.deadline = math.inf
        self._disowned = self._disowned or find_absurdity(self._announced(), self._others)
        if self._asking:
            if order := self._next_order(now):
                self._asking = None
                self._emit(order)
            copying = isinstance(order, e.Launch | e.Land)
            free = isinstance(order, e.Proceed | e.Fail)
            self._watch.switch(Doing.COMPUTING if free else Doing.EXCHANGING if copying else Doing.WAITING, now)
        self._tend_flight(now)
        actions, self._actions = self._actions, []
        return actions

    def _next_order(self, now: float) -> e.Order | None:
        if self._asking is Intent.RESET:
            return self._reset()
        if self._failure or self._disowned:
            return self._fail(self._failure or self._refusal(self._disowned))
        if not self._has_news(now):
            return None
        position, ahead = self._position, self._ahead()
        if held := self._held:
            if ahead or self._is_landing_due():
                spoiled = self._own.peer_id in held.weighing.spoiled
                landed = self._cadence.land(position, held.advance)
                return e.Land(landed.cleaned() if spoiled else landed, held.advance, spoiled)
        elif self._attendance.has_update:
            if self._is_landing_due() or (ahead and self._asking is Intent.LOAD):
                return None
        elif self._catch_up or ahead or self._repair:
            if (order := self._catch_up_with(ahead, now)) or self._catch_up:
                return order
        return None if self._attendance.round and not self._attendance.has_update else self._next_in_step(now)

    def _has_news(self, now: float) -> bool:
        """Whether it has heard of the others. Without a coordinator it gives up, and its first round says why."""
        if self._informed or self._news_due is None:
            return self._informed
        if not self._others.complete and now < self._news_due:
            self.deadline = self._news_due
            return False
        self._informed = True
        if self._position.doubtful:
            self._repair = [each.contact.peer_id for each in self._others.on([self._position.current.head])]
        return True

    def _next_in_step(self, now: float) -> e.Order | None:
        position = self._position
        if self._overwritten:
            self._emit(e.Say(f"the peers that were ahead have gone, and {position.uncounted.samples} samples are lost"))
            return e.Retreat(position.cleaned())
        if self._is_overtaken():
            if dropped := max((position.done - each).samples for each in position.landed):
                self._emit(e.Say(f"the others train on past step {self._last_step}, so it drops {dropped} samples"))
        elif position.launched:
            return None if self._is_landing_due() else self._proceed(position, now)
        elif self._asking is not Intent.LOAD and (launch := self._launch()):
            return launch
        if self._asking is Intent.FINISH:
            self._activity = Activity.IDLE
            return self._proceed(position.cleaned(), now)
        return self._proceed(dataclasses.replace(position, step=self._jump() or position.step), now)

    def _proceed(self, position: Position, now: float) -> e.Proceed:
        self._position = position
        self._bench.on_proceed(now)
        if self._ended:
            self._report, self._ended = self._watch.close(*self._ended, now), None
            self._emit(e.Say(str(self._report), warning=False))
        return e.Proceed(position, self._report)

    def _refusal(self, why: str | None) -> e.Fail:
        return e.Fail(MatchmakingException(f"run {self._rules.run_id!r}: {why}"))

    def _fail(self, failure: e.Fail) -> e.Fail:
        self._failure, self._activity = None, Activity.IDLE
        self._end_catch_up()
        return failure

    def _reset(self) -> e.Order | None:
        self._end_catch_up()
        self._attendance.withdraw()
        if self._attendance.round:
            return None
        self._held = self._repair = self._ended = self._disowned = self._news_due = None
        self._activity, self._informed, self._bench = Activity.IDLE, False, Bench(self._rules.patience)
        return e.Proceed(self._position, self._report)

    # Launching and landing

    def _launch(self) -> e.Launch | None:
        position, cadence, lineage = self._position, self._cadence, self._position.current
        elsewhere = self._others.samples_on(lineage)
        if (due := cadence.is_due(position, elsewhere)) or self._is_called():
            usual = cadence.launch_step(lineage.fragment) or position.step
            step = min(max(position.step, usual), usual + cadence.overlap)
            if self._last_step is None or cadence.global_step(lineage, step) <= self._last_step:
                self._bench.on_launch(called=not due)
                return e.Launch(dataclasses.replace(position, step=step, launched=position.done))
        if self._last_step is None:
            return None
        if cadence.steps is None:
            unsent = lineage.epoch == self._last_step and position.unsent.samples + elsewhere > 0
        else:
            unsent = cadence.has_unsent(lineage, position.step)
        return e.Launch(dataclasses.replace(position, launched=position.done)) if unsent else None

    def _is_called(self) -> bool:
        """Whether this peer should launch now because another has."""
        position, own = self._position, self._announced()
        if own is None or (position.launched and not self._held) or not self._others.calling(own, Activity.LAUNCHED):
            return False
        steps_left = (self._cadence.launch_step(own.fragment) or 0) - self.gauge.step
        return self._cadence.calls_in or position.joining or self._bench.would_be_late(steps_left)

    def _jump(self) -> int | None:
        """The step to skip to, where a peer that is further on has called `finish` and won't wait for this one."""
        own = self._announced()
        if own is None or not self._cadence.calls_in or self._position.launched:
            return None
        steps = [each.gauge.step for each in self._others.calling(own, Activity.FINISHING)]
        return min((step for step in steps if self._position.step < step), default=None)

    def _is_landing_due(self) -> bool:
        if self._asking is not Intent.STEP:
            return self._asking is Intent.FINISH
        return self._position.step >= self._cadence.next_stop(self._position) or self._is_called()

    def _is_overtaken(self) -> bool:
        """Whether this peer finishes at a step that the others train on past, and has no earlier flight to land."""
        position, cadence = self._position, self._cadence
        if self._last_step is None or cadence.steps is None or (position.launched and cadence.is_regular(position)):
            return False
        step = max(position.step, self._others.highest_step(position.current, idle=False) or position.step)
        return cadence.global_step(position.current, step) > self._last_step

    def _tend_flight(self, now: float) -> None:
        if not self._position.launched or self._held or self._catch_up or self._adopting:
            return
        if self._ahead() or self._disowned or self._is_overtaken():
            self._attendance.withdraw()
        elif self._activity is Activity.TRAINING and self._informed:
            if not (self._failure or self._overwritten):
                round_ = e.StartRound(self._position.current, self._contribution(), with_update=True)
                self.deadline = min(self.deadline, self._attendance.start(round_, now))

    def _contribution(self) -> Contribution:
        position = self._position
        return Contribution(
            self._own.name,
            self._announced(),
            unsent=position.unsent,
            uncounted=(position.launched or position.done) - position.counted,
            max_ratio=self._rules.max_update_ratio,
            largest_norm=max(position.norms[position.current.fragment], default=0.0),
            rest_step=self._cadence.rest_step(position),
            joining=position.joining,
            doubtful=position.doubtful,
        )

    # Catching up

    def _announced(self) -> Lineage | None:
        lineage = self._held.advance.child if self._held else self._position.lineage
        if lineage is None or self._disowned:
            return None
        return replace(lineage, has_donor=self._rules.shares_state and not self._position.doubtful)

    def _ahead(self) -> Lineage | None:
        own = self._announced()
        return self._others.ahead_of(own) if own else None

    def _catch_up_with(self, ahead: Lineage | None, now: float) -> e.Order | None:
        own = self._announced() or self._position.current
        if self._catch_up is None:
            among, self._repair = None if ahead else self._repair, None
            self._catch_up = CatchUp(ahead or own, among, self._attendance, self._emit, self._rules.load_timeout, now)
            if ahead and ahead.samples:
                self._bench.on_fell_behind()
        catch_up = self._catch_up
        end = catch_up.advance(own, Contribution(self._own.name, own), self._others, now)
        self.deadline = catch_up.deadline
        match end:
            case Arrived(state, replay):
                position = self._adopted(end, late=catch_up.among is None)
                self._catch_up, self._adopting = None, position.current
                if catch_up.among is None:
                    self._health.on_adoption(self._position, position)
                return e.Adopt(position, state, replay)
            case Impossible(why):
                return self._fail(self._refusal(why))
            case Pointless():
                self._end_catch_up()
                if catch_up.among is not None and not ahead:
                    self._health.on_no_repair()
                return self._catch_up_with(ahead, now) if ahead and catch_up.among is not None else None
        return None

    def _adopted(self, arrived: Arrived, *, late: bool) -> Position:
        state = arrived.state
        position = dataclasses.replace(
            self._position, lineage=state.lineage, norms=state.norms, trail=state.trail
        ).cleaned()
        for each in arrived.replay:
            position = position.following(each.advance)
        lineage = position.current
        # Peers that only settle on their initial parameters keep their count, and so end the epoch together.
        step = (
            self._cadence.entry_step(lineage, self._others.highest_step(lineage)) if lineage.rounds else position.step
        )
        return dataclasses.replace(position, step=step, joining=late and lineage.rounds > 0, doubtful=False)

    def _end_catch_up(self) -> None:
        if self._catch_up:
            self._catch_up.stop()
            self._catch_up = None

    def _emit(self, action: e.Action) -> None:
        self._actions.append(action)

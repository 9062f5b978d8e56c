"""One peer's part in a training run: events and the time go in, and actions come out. No thread, socket or tensor.

The trainer moves its `Position` on by itself, and asks only where the `Outlook` says so. It is then given the first of
these that applies, and asks again:

1. A result that is held lands, once its step has come or the peer has to move on.
2. If another lineage is ahead, the peer catches up, and says how many samples it drops. So does one that needs a
   repair, as `drift.py` says.
3. A peer that would start a run again, or undo a rollback, waits for somebody to serve the run, as `memory.py` says.
4. A fragment whose landing is due is awaited.
5. The next fragment is launched, if its step has come or the others call. At the end of `finish`, a closing round is.
6. The trainer proceeds.

At most one round is under way. One that fails is tried again from the same copy, whether or not the trainer waits.

A run is in one `Mode` at a time, and only `InStep` sends an update:

    from       to         when
    Fresh      Listening  the trainer first asks
    Listening  InStep     it has heard of all the others, or `news_timeout` has passed, and it has the record
    InStep     Holding    the round with its update is committed
    Holding    InStep     the trainer has landed that round
    InStep     CatchUp    rule 2 applies
    CatchUp    Adopting   the state has come, and the trainer is ordered to take it
    CatchUp    InStep     nobody is left to take it from, it fails, or the trainer stops waiting or loads a checkpoint
    Adopting   InStep     the trainer asks again, or stops waiting
    InStep     Stranded   rule 3 applies
    Stranded   InStep     it no longer does, the wait fails, or the trainer stops waiting or loads a checkpoint
    any        Fresh      the trainer is about to load a checkpoint, and no round is under way
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from p2pavg.matchmaking.awaiting import Bench
from p2pavg.matchmaking.messages import Awaited, Gauge, Presence
from p2pavg.matchmaking.report import AllreduceException, MatchmakingException
from p2pavg.net import wire
from p2pavg.net.wire import Contact
from p2pavg.run import events as e
from p2pavg.run.catch_up import Arrived, CatchUp, Impossible, Pointless
from p2pavg.run.drift import Drift
from p2pavg.run.events import Intent
from p2pavg.run.lineage import Lineage
from p2pavg.run.memory import Memory, Stranded
from p2pavg.run.messages import Activity, Contribution, Note
from p2pavg.run.orders import RunOrders
from p2pavg.run.peers import Peers
from p2pavg.run.pending_round import PendingRound
from p2pavg.run.position import Cadence, Position
from p2pavg.run.report import Doing, Stopwatch
from p2pavg.run.warnings import Warnings, find_absurdity, find_forgotten, find_other_latecomer, find_other_pace


@dataclass(frozen=True, kw_only=True)
class Rules:
    run_id: str
    cadence: Cadence
    patience: float  # for how long the others wait for a peer
    news_timeout: float  # for the first word of the others
    load_timeout: float
    max_update_ratio: float | None
    shares_state: bool
    min_peers: int = 1
    expects_peers: bool = False


class Outlook(NamedTuple):
    """All that the trainer needs between two questions."""

    urgent: bool = True  # it should ask at its next step
    others: Peers = Peers()


class Fresh:
    pass


class Listening(NamedTuple):
    until: float


class InStep:
    pass


class Holding(NamedTuple):
    round: e.Committed


class Adopting(NamedTuple):
    lineage: Lineage


Mode = Fresh | Listening | InStep | Holding | CatchUp | Adopting | Stranded


class Run:
    def __init__(self, rules: Rules, own: Contact, now: float) -> None:
        self.mode: Mode = Fresh()
        self.deadline = math.inf  # when to call `advance` even if nothing happens
        self.position = Position.first(rules.cadence.fragments)  # the trainer's, when it last told or was told
        self.others = Peers()
        self._rules, self._cadence, self._own = rules, rules.cadence, own
        self._actions: list[e.Action] = []
        self._question = e.Asked(self.position, Intent.RESET)  # the last one,
        self._asking: Intent | None = None  # while the trainer waits for its answer
        self._closing_until: float | None = None  # once the closing round of a `finish` has been launched
        self._is_void = False  # that round
        self._last_peers = 0  # of the last round, who all have to be in it
        self._is_sent_back = False  # by a rollback, in a `finish` that is under way
        self._orders = RunOrders(rules.run_id)
        self._activity = Activity.IDLE
        self._last_step: int | None = None  # the global step at which `finish` was called
        self._pending, self._bench = PendingRound(self._emit), Bench(rules.patience)
        self._warnings, self._watch = Warnings(own.peer_id, rules.cadence.fragments, self._emit), Stopwatch(now)
        self.memory, self._leaving = Memory(rules.run_id, self._emit), False
        # What has gone wrong, in any mode
        self._overwritten = False  # another lineage's mean has replaced this peer's update
        self._was_wild = False  # its last finite update
        self._drift = Drift(own.peer_id, self._emit)
        self._failure: e.Fail | None = None  # for the next question
        self._disowned: str | None = None  # why the others must not hear of its lineage

    # What the driver reads

    @property
    def note(self) -> Note:
        activity, lineage = self._activity, self._announced()
        if self._pending.is_calling:
            activity = Activity.LAUNCHED if self._cadence.is_regular(self.position) else Activity.FINISHING
        step = self._step_in(lineage) if lineage and activity in (Activity.IDLE, Activity.FINISHING) else None
        return Note(lineage, activity, self.position.foreign, step)

    @property
    def presence(self) -> Presence:
        """The driver adds its schema, its slot and whether it is paused."""
        note, position = self.note, self.position
        is_active = note.activity is not Activity.IDLE  # one that only reads the run takes no slot
        if (own := note.lineage) is None:
            return Presence(awaited=self.awaited, note=wire.encode(note), wants_slot=is_active)
        ahead = self.others.ahead_of(own)  # which may have the lower rank, if this one is inflated
        counted = position.launched if isinstance(self.mode, Holding) and position.launched else position.counted
        step = self._step_in(own) if note.step is None else None
        return Presence(
            key=own.head,
            awaited=self.awaited,
            rank=b"" if ahead and ahead.rank < own.rank else own.rank,
            # Where settings differ, the highest stays. A fork, or a peer with a seed's state, must not oust the run.
            stake=min(own.samples, 1 if own.forked else 2 if position.joining else own.samples),
            note=wire.encode(note),
            gauge=Gauge(step, (position.done - counted).samples) if is_active else Gauge(),
            wants_slot=is_active,
        )

    def _announced(self) -> Lineage | None:
        lineage = self.mode.round.advance.child if isinstance(self.mode, Holding) else self.position.lineage
        if self._disowned or (lineage := lineage and self._orders.vet(lineage)) is None:
            return None
        return replace(lineage, has_donor=self._rules.shares_state and not self.position.doubtful)

    def _ahead(self) -> Lineage | None:
        own = self._announced()
        return self.others.ahead_of(own) if own else None

    def _step_in(self, lineage: Lineage) -> int:
        return self._cadence.rebase(self.position.step, self.position.current, lineage)

    @property
    def awaited(self) -> Awaited:
        """One that is catching up attends by itself at once, or has yet to miss a round while it loads."""
        loading = isinstance(self.mode, Adopting) and not self.others.ahead_of(self.mode.lineage)
        return self._bench.declare(
            catching_up=isinstance(self.mode, CatchUp | Stranded) or loading,
            failed=bool(self._failure or self._disowned or self._leaving),
            idle=self._activity is Activity.IDLE,
        )

    @property
    def outlook(self) -> Outlook:
        own = self._announced()
        trouble = self._failure or self._drift.donors or self._overwritten or self._activity is Activity.IDLE
        urgent = bool(trouble) or own is None or self.others.ahead_of(own) is not None or self._is_called()
        return Outlook(urgent or self._is_stranded() or self._jump() is not None, self.others)

    def holders(self) -> list[Contact]:
        return self.mode.holders(self.others) if isinstance(self.mode, CatchUp) else []

    def explain(self) -> str | None:
        """Why the trainer waits, if it is for a state."""
        if isinstance(self.mode, Stranded):
            return self.memory.explain(self.position.current)
        return self.mode.explain(self.others) if isinstance(self.mode, CatchUp) else None

    # Events

    def handle(self, event: e.Event, now: float) -> None:
        match event:
            case e.Asked(position, intent) if not self._leaving:
                self._question = event
                self._on_question(position, intent, now)
            case e.Moved(position):
                self._on_position(position, now)
            case e.Interrupted():
                self._asking = None
                self._end_catch_up()
            case e.Leaving():
                self._leaving, self._asking, self._activity = True, None, Activity.IDLE
                self._end_catch_up()
                self._pending.withdraw()
            case e.Heard(others):
                self._on_news(dataclasses.replace(others, kept=self.others.kept))
            case e.Recalled(kept=kept):
                self.memory.on_recall(replace(event, record=self._orders.vet_record(event.record)), now)
                kept = tuple(each for each in kept if each.lineage.birth and self._orders.vet(each.lineage))
                self.others = dataclasses.replace(self.others, kept=kept)
            case e.Ordered(orders):
                self._orders = orders
                self.memory.on_orders(orders)
                kept = tuple(each for each in self.others.kept if orders.vet(each.lineage))
                self.others = dataclasses.replace(self.others, kept=kept)
            case e.Committed():
                self._on_commit(event, now)
            case e.RoundFailed(fatal=fatal):
                self._is_void |= event.is_void
                self._pending.on_failure(event, now)
                self._failure = self._failure or (e.Fail(fatal) if fatal else None)
            case e.DownloadBegan(room) if isinstance(self.mode, CatchUp):
                self.mode.on_room(room)
            case e.DownloadMoved() if isinstance(self.mode, CatchUp):
                self.mode.on_bytes()
            case e.DownloadEnded() if isinstance(self.mode, CatchUp):
                self.mode.on_download(event, now)
                if event.state is None:  # a seed may have gone, or have another state by now
                    self.memory.recall()

    def _on_question(self, position: Position, intent: Intent, now: float) -> None:
        if isinstance(self.mode, Fresh) and intent is not Intent.RESET:
            self.mode = Listening(now + self._rules.news_timeout)
            self._watch.restart(now)
            self.memory.recall()
        elif isinstance(self.mode, Adopting):
            self.mode = InStep()
        if intent is Intent.STEP and not self._bench.has_stepped:
            self._bench.on_steps(0, now)
        self._on_position(position, now)
        self._asking = intent
        if intent in (Intent.STEP, Intent.FINISH):
            self._activity = Activity.TRAINING
        if intent is not Intent.FINISH:
            self._last_step, self._is_sent_back = None, False
        elif self._last_step is None:
            self._last_step = self._cadence.global_step(position.lineage, position.step)

    def _on_position(self, position: Position, now: float) -> None:
        old, self.position = self.position, position
        if old.lineage and position.lineage and old.lineage.head == position.lineage.head and position.step > old.step:
            if self._bench.has_stepped and old.launched == position.launched:
                self._bench.on_steps(position.step - old.step, now)
        self._overwritten &= not position.is_clean
        mode, lineage = self.mode, position.lineage
        if isinstance(mode, Holding) and lineage and lineage.head == mode.round.advance.child.head:
            self.mode = InStep()
            self._on_landed(mode.round)

    def _on_landed(self, held: e.Committed) -> None:
        weighing, child, own = held.weighing, held.advance.child, self._own.peer_id
        if weighing.is_closing:
            return
        self._watch.add(held.report, weighing, held.advance)
        self._last_peers = weighing.num_peers
        self._warnings.on_round(weighing)
        self._drift.on_round(weighing, child.epoch)
        if why := self._warnings.find_dead_end(weighing):
            self._failure = e.Fail(AllreduceException(f"run {self._rules.run_id!r} can't go on: {why}", held.report))
        elif why := find_other_pace(weighing, own) or find_other_latecomer(weighing, own):
            self._failure = self._refusal(why)

    def _on_news(self, others: Peers) -> None:
        before, after = self.others.leader(), others.leader()
        if before and after and after.rounds > before.rounds:
            self._bench.on_round_elsewhere()
        self.others = others

    def _on_commit(self, event: e.Committed, now: float) -> None:
        self._pending.on_commit()
        if event.mean is None:
            self.mode = Holding(event)
            self._watch.on_exchange(event.seconds, now)
            self._bench.on_own_round()
            return
        self._overwritten |= bool(event.mean) and not self.position.is_clean
        if isinstance(self.mode, CatchUp) and event.weighing.parent:
            self.mode.on_round(event.weighing.parent, e.Unapplied(event.advance, event.mean), now)

    # Decisions

    def advance(self, now: float) -> list[e.Action]:
        self.deadline = math.inf
        self._disowned = self._disowned or find_forgotten(self.position.lineage, self._orders)
        self._disowned = self._disowned or find_absurdity(self._announced(), self.others)
        self.memory.observe(self._announced(), self.others)
        if self.position.closing and self._closing_until is not None:
            self._is_void |= now >= self._closing_until
        if self._asking:
            if order := self._next_order(now):
                self._asking = None
                self._emit(order)
            copying = isinstance(order, e.Launch | e.Land)
            free = isinstance(order, e.Proceed | e.Fail)
            self._watch.switch(Doing.COMPUTING if free else Doing.EXCHANGING if copying else Doing.WAITING, now)
            self.memory.observe(self._announced(), self.others)  # the order may have ended the run
        self._tend_flight(now)
        if self.position.closing and self._closing_until is not None and not self._is_void:
            self.deadline = min(self.deadline, self._closing_until)
        actions, self._actions = self._actions, []
        return actions

    def _next_order(self, now: float) -> e.Order | None:
        if self._asking is Intent.RESET:
            return self._reset()
        if self._failure or self._disowned:
            return self._fail(self._failure or self._refusal(self._disowned))
        if isinstance(self.mode, Listening) and not self._stop_listening(self.mode.until, now):
            return None
        ahead = self._ahead()
        if isinstance(self.mode, Holding):
            if ahead or self._is_landing_due():
                return self._land(self.mode.round)
        elif self._pending.has_update:
            if self._is_landing_due() or (ahead and self._asking is Intent.LOAD):
                return None
        elif isinstance(self.mode, CatchUp) or ((ahead or self._drift.donors) and not self._is_stranded()):
            if (order := self._catch_up_with(ahead, now)) or isinstance(self.mode, CatchUp):
                return order
        if self._is_stranded():
            return self._await_run(now)
        if isinstance(self.mode, Stranded):
            self._end_catch_up()
        return None if self._pending.round and not self._pending.has_update else self._next_in_step(now)

    def _is_stranded(self) -> bool:
        own = self._announced()
        if own is None or isinstance(self.mode, Holding):
            return False
        if own.birth:
            return self.memory.supersedes(own) and self.memory.supersedes(self.others.leader(own) or own)
        return self.memory.bars(self._ahead() or own)

    def _await_run(self, now: float) -> e.Fail | None:
        if not isinstance(self.mode, Stranded):
            self.mode = Stranded(now, self._rules.load_timeout)
        why, self.deadline = self.memory.wait(self.mode, self.position.current, now)
        if self.others.outstaked and not (why or self._pending.has_update):  # a round's refusal says what differs
            empty = e.StartRound(self.position.current, Contribution(self._own.name, None), with_update=False)
            self.deadline = min(self.deadline, self._pending.start(empty, now))
        else:
            self._pending.withdraw()
        return self._fail(self._refusal(why)) if why else None

    def _stop_listening(self, until: float, now: float) -> bool:
        """Without a coordinator it gives up, and its first round says why."""
        if not self.others.complete and now < until:
            self.deadline = until
            return False
        if self.memory.is_recalling and not any(each.birth for each in self.others.lineages):
            return False  # those who have the run's work say as much as its record would
        self.mode = InStep()
        self.memory.on_entry()
        self._drift.on_entry(self.position, self.others)
        return True

    def _next_in_step(self, now: float) -> e.Order | None:
        position = self.position
        if self._overwritten:
            self._emit(e.Say(f"the peers that were ahead have gone, and {position.uncounted.samples} samples are lost"))
            return e.Retreat(position.cleaned())
        if self._is_sent_back:
            self._emit(e.Say("it was rolled back as this peer finished, so it hasn't finished. Train on to end it"))
            self._activity, self._is_sent_back, self._last_step = Activity.IDLE, False, None
            return self._proceed(position, now)
        if self._is_overtaken():
            position = position.cleaned() if position.closing else position
            if dropped := max((position.done - each).samples for each in position.landed):
                self._emit(e.Say(f"the others train on past step {self._last_step}, so it drops {dropped} samples"))
        elif position.launched:
            return None if self._is_landing_due() else self._proceed(position, now)
        elif self._asking is not Intent.LOAD and (launch := self._launch(now)):
            return launch
        if self._asking is Intent.FINISH:
            self._activity = Activity.IDLE
            self.memory.on_finish(position.current, ends_run=self._question.ends_run)
            return self._proceed(position.cleaned(), now)
        return self._proceed(dataclasses.replace(position, step=self._jump() or position.step), now)

    def _proceed(self, position: Position, now: float) -> e.Proceed:
        self.position, self._closing_until = position, None
        self._bench.on_proceed(now)
        if self._watch.close(now):
            self._emit(e.Say(str(self._watch.report), warning=False))
        self.memory.on_proceed(position, steps=self._asking is Intent.STEP)
        record = self.memory.record
        return e.Proceed(position, self._watch.report, record.finished if record else None)

    def _refusal(self, why: str | None) -> e.Fail:
        return e.Fail(MatchmakingException(f"run {self._rules.run_id!r}: {why}"))

    def _fail(self, failure: e.Fail) -> e.Fail:
        self._failure, self._activity = None, Activity.IDLE
        self._end_catch_up()
        return failure

    def _reset(self) -> e.Order | None:
        self._end_catch_up()
        self._pending.withdraw()
        if self._pending.round:
            return None
        self._drift, self._disowned = Drift(self._own.peer_id, self._emit), None
        self.memory.on_reset()
        self.mode, self._activity, self._bench = Fresh(), Activity.IDLE, Bench(self._rules.patience)
        return e.Proceed(self.position, self._watch.report)

    # Launching and landing

    def _launch(self, now: float) -> e.Launch | None:
        position, cadence, lineage = self.position, self._cadence, self.position.current
        elsewhere = self.others.samples_on(lineage)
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
        if unsent:
            return e.Launch(dataclasses.replace(position, launched=position.done))
        peers = max(self._last_peers, 1 + self.others.active, self._rules.min_peers)
        if not (self._question.has_changes and lineage.birth) or self._closing_until is not None:
            return None
        self._closing_until, self._is_void = now + self._rules.patience + self._rules.news_timeout, False
        return e.Launch(dataclasses.replace(position, launched=position.done, closing=peers))

    def _land(self, held: e.Committed) -> e.Land:
        spoiled = self._own.peer_id in held.weighing.spoiled
        if (is_wild := held.weighing.is_wild(self._own.peer_id)) is not None:
            self._was_wild = is_wild
        landed = self._cadence.land(self.position, held.advance)
        return e.Land(landed.cleaned() if spoiled else landed, held.advance, spoiled)

    def _is_called(self) -> bool:
        """Whether this peer should launch now because another has."""
        position, own = self.position, self._announced()
        in_flight = position.launched and not isinstance(self.mode, Holding)
        if own is None or in_flight or not self.others.calling(own, Activity.LAUNCHED):
            return False
        steps_left = (self._cadence.launch_step(own.fragment) or 0) - self._step_in(own)
        return self._cadence.calls_in or position.joining or self._bench.would_be_late(steps_left)

    def _jump(self) -> int | None:
        """The step to skip to, where a peer that is further on has called `finish` and won't wait for this one."""
        own = self._announced()
        if own is None or not self._cadence.calls_in or self.position.launched:
            return None
        steps = map(self.others.step_of, self.others.calling(own, Activity.FINISHING))
        return min((step for step in steps if self.position.step < step), default=None)

    def _is_landing_due(self) -> bool:
        if self._asking is not Intent.STEP or self.position.closing:
            return self._asking is Intent.FINISH or bool(self.position.closing)
        return self.position.step >= self._cadence.next_stop(self.position) or self._is_called()

    def _is_overtaken(self) -> bool:
        """Whether this peer finishes at a step that the others train on past, and has no earlier flight to land.

        A closing round is also off once it can't have all peers.
        """
        position, cadence = self.position, self._cadence
        if position.closing:
            is_off = self._is_void or self._asking is not Intent.FINISH or 1 + self.others.active < position.closing
            return is_off or self.others.samples_on(position.current) > 0
        if self._last_step is None or cadence.steps is None or (position.launched and cadence.is_regular(position)):
            return False
        step = max(position.step, self.others.highest_step(position.current, idle=False) or position.step)
        return cadence.global_step(position.current, step) > self._last_step

    def _tend_flight(self, now: float) -> None:
        if not (self.position.launched and isinstance(self.mode, InStep)):
            return
        if self._ahead() or self._disowned or self._is_overtaken() or self._is_stranded():
            self._pending.withdraw()
        elif self._activity is Activity.TRAINING and not (self._failure or self._overwritten):
            round_ = e.StartRound(self.position.current, self._contribution(), with_update=True)
            self.deadline = min(self.deadline, self._pending.start(round_, now))

    def _contribution(self) -> Contribution:
        position = self.position
        return Contribution(
            self._own.name,
            self._announced(),
            unsent=position.unsent,
            uncounted=(position.launched or position.done) - position.counted,
            max_ratio=self._rules.max_update_ratio,
            recent_norm=max(position.norms[position.current.fragment], default=0.0),
            rest_step=self._cadence.rest_step(position),
            joining=position.joining,
            doubtful=position.doubtful,
            setup=self._question.setup,
            closing=position.closing,
            was_wild=self._was_wild,
        )

    # Catching up

    def _catch_up_with(self, ahead: Lineage | None, now: float) -> e.Order | None:
        own = self._announced() or self.position.current
        if not isinstance(self.mode, CatchUp):
            donors, rules = self._drift.take_donors(), self._rules
            target, among = (ahead, None) if ahead else (own, donors)
            self.mode = CatchUp(
                target, among, self._pending, self._emit, rules.load_timeout, now, is_expected=rules.expects_peers
            )
            self.memory.on_catch_up()
            if ahead and ahead.samples and ahead.era == own.era:  # a rollback is no round that it has missed
                self._bench.on_fell_behind()
        catch_up = self.mode
        end = catch_up.advance(own, Contribution(self._own.name, own), self.others, now)
        self.deadline, is_repair = catch_up.deadline, catch_up.among is not None
        match end:
            case Arrived(state, replay):
                position = end.position(self.position, self._cadence, self.others, is_repair=is_repair)
                self.mode = Adopting(position.current)
                self._is_sent_back = self._asking is Intent.FINISH and position.current.era > own.era
                if not is_repair:
                    self._warnings.on_adoption(self.position, position)
                return e.Adopt(position, state, replay)
            case Impossible(why):
                return self._fail(self._refusal(why))
            case Pointless():
                self._end_catch_up()
                if is_repair and ahead:
                    return self._catch_up_with(ahead, now)
                if is_repair:
                    text = "this peer keeps its drifted parameters, since nobody who has the right ones could give them"
                    self._emit(e.Say(text))
        return None

    def _end_catch_up(self) -> None:
        if isinstance(self.mode, CatchUp):
            self.mode.stop()
        if isinstance(self.mode, Stranded):
            self._pending.withdraw()
        if isinstance(self.mode, CatchUp | Adopting | Stranded):
            self.mode = InStep()

    def _emit(self, action: e.Action) -> None:
        self._actions.append(action)

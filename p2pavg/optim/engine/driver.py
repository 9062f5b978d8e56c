"""An optimizer's side on the network thread: one task that feeds events to its `Run`, and carries out the actions."""

from __future__ import annotations

import dataclasses
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

import trio
from msgspec.structs import replace

from p2pavg.averaging.request import Signals
from p2pavg.averaging.rounds import Rounds, open_rounds
from p2pavg.dht.kademlia import Kademlia
from p2pavg.matchmaking.bulletin import View
from p2pavg.matchmaking.matchmaker import Caller
from p2pavg.matchmaking.messages import Awaited
from p2pavg.matchmaking.report import MatchmakingException
from p2pavg.net import wire
from p2pavg.net.access.key import Use
from p2pavg.net.host.machine import available_memory
from p2pavg.net.tasks import Signal, open_tasks
from p2pavg.optim.engine.config import RunConfig
from p2pavg.optim.engine.round import RoundRunner
from p2pavg.optim.engine.sharing import MisfitError, Source, serve_state
from p2pavg.optim.replica.replica import Replica
from p2pavg.optim.site.lines import RankError
from p2pavg.reminders import Silence, remind
from p2pavg.run import events as e
from p2pavg.run.auxiliary import AuxiliaryRun
from p2pavg.run.keeping.handover import Recipients
from p2pavg.run.keeping.messages import Served
from p2pavg.run.keeping.scribe import OwnState, Scribe
from p2pavg.run.ledger import MAX_SLOTS, Ledger
from p2pavg.run.metrics import MetricLog
from p2pavg.run.orders import RunOrders, orders_of
from p2pavg.run.peers import Peers
from p2pavg.run.run import Outlook, Run
from p2pavg.run.status import Progress
from p2pavg.state.download import NoStateError
from p2pavg.state.messages import Offer
from p2pavg.status import messages as status

logger = logging.getLogger(__name__)

SLOT_TIMEOUTS = 4  # `peer_timeout`s, in which a coordinator may be lost and replaced
MEMORY_MARGIN = 4  # a mean is kept only while so many would fit


class Driver:
    """The trainer's thread may read `outlook` and `recipients`. All else belongs to the network thread."""

    count_downloads: Callable[[], int]  # that it serves

    def __init__(self, dht: Kademlia, rounds: Rounds, config: RunConfig, replica: Replica, tasks: trio.Nursery) -> None:
        self.outlook = Outlook()
        self._rounds, self._config, self._replica, self._tasks = rounds, config, replica, tasks
        self._node, self._fragments = rounds.matchmaker.node, config.rules.cadence.fragments
        kind = AuxiliaryRun if config.settings.auxiliary else Run
        self._run = kind(config.rules, self._node.contact, trio.current_time())
        self.scribe: Scribe | None = None
        if isinstance(self._run, Run):
            self.scribe = Scribe(
                dht, self._run, config.rules, config.state_schema.digest, self._own_state, self.send, self._perform
            )
        self._heard, self._view = Peers(), View()
        self._signature = self._node.gate.key.sign(Use.CREDIT, self._node.peer_id)
        self._events: deque[e.Event] = deque()
        self._wake, self._answered = Signal(), Signal()
        self._question: list[e.Order] | None = None  # the list receives the answer
        self._signals: Signals | None = None  # of the round that is under way
        self._download, self._handover = trio.CancelScope(), trio.CancelScope()
        self._silence = Silence()
        self._paused = self._wants_slot = False
        self._has_state = True
        self._slot: int | None = None
        self._metric_log = MetricLog()
        self._runner = RoundRunner(rounds, config, replica, self._metric_log)
        self._progress = Progress(config.rules, self._node.peer_id, trio.current_time())
        rounds.matchmaker.bulletin.listener, rounds.history.complete = self._on_view, self._describe

    def send(self, event: e.Event) -> None:
        if self._events and type(event) in (e.Moved, e.Heard, e.Ordered) and type(self._events[-1]) is type(event):
            self._events.pop()  # only the latest counts, so the queue stays short
        self._events.append(event)
        self._wake.notify()

    async def ask(self, question: e.Asked) -> e.Order:
        answers: list[e.Order] = []
        self._question = answers
        self.send(question)
        self._rounds.matchmaker.caller = Caller(question.thread, blocked=True)
        if not self._replica.is_settled:
            self._tasks.start_soon(self._runner.settle)
        try:
            async with open_tasks() as tasks:
                tasks.start_soon(self._silence.fill, self._remind)
                while not answers:
                    await self._answered.wait()
            return answers[0]
        finally:
            self._rounds.matchmaker.caller = Caller(question.thread, blocked=False)
            if self._question is answers:
                self._question = None
                self.send(e.Interrupted())

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._wake.notify()

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        self._metric_log.add(metrics)

    async def take_slot(self) -> int:
        self._wants_slot = True
        self._wake.notify()
        seconds, matchmaker = SLOT_TIMEOUTS * self._node.peer_timeout, self._rounds.matchmaker
        with trio.move_on_after(seconds):
            async with open_tasks() as tasks:
                tasks.start_soon(remind, lambda: logger.warning("Waiting for a slot: %s", matchmaker.explain()))
                while self._slot is None:
                    await self._answered.wait()
        if self._slot is None:
            run_id = self._config.rules.run_id
            raise MatchmakingException(f"no slot in {run_id!r} within {seconds:g} s: {matchmaker.explain()}")
        return self._slot

    def offer(self) -> Offer:
        return Offer(0.0 if self._own_state() else None)

    def _own_state(self) -> OwnState | None:
        position, held, announced = self._replica.position, self._replica.held, self._run.note.lineage
        if not (self._has_state and position and position.lineage and announced and announced.has_donor):
            return None
        advance = held.advance if held and held.advance.parent == position.lineage.head else None
        served = Served(position.lineage, advance.child if advance else None, self._progress.metrics)
        unlanded = advance.credits if advance else Ledger()
        return OwnState(served, lambda: position.ledger + unlanded, self._progress.exposure)

    @property
    def recipients(self) -> Recipients | None:
        return self.scribe.recipients if self.scribe else None

    def give_up(self, why: str, has_state: bool) -> None:
        """Before a shutdown that a fault has forced. The others are told why."""
        self._rounds.matchmaker.fault, self._has_state = wire.printable(why), has_state
        if not has_state:
            self._handover.cancel()

    def on_failure(self, error: Exception) -> None:
        """Before the shutdown that it causes. The others get only its type, since its text may hold anything."""
        matchmaker = self._rounds.matchmaker
        matchmaker.fault = matchmaker.fault or wire.printable(f"it failed with {type(error).__name__}")

    async def hand_over(self) -> None:
        """Before a shutdown."""
        if self.scribe:
            with self._handover:
                await self.scribe.hand_over(self.count_downloads)

    async def drive(self) -> None:
        run = self._run
        self._silence.listen()  # to rounds and downloads
        while True:
            now = trio.current_time()
            while self._events:
                event = self._events.popleft()
                self._progress.on_event(event, run.position, now)
                run.handle(event, now)
            actions = run.advance(now)
            self.outlook = run.outlook
            self._publish()
            for action in actions:
                self._perform(action)
            if self.scribe:
                self.scribe.poke()
            with trio.move_on_at(run.deadline):
                await self._wake.wait()

    def _publish(self) -> None:
        presence, matchmaker = self._run.presence, self._rounds.matchmaker
        self._wants_slot |= presence.wants_slot
        schema = matchmaker.config.schema.digest
        matchmaker.bulletin.publish(
            replace(presence, schema=schema, paused=self._paused, wants_slot=self._wants_slot, slot=self._slot)
        )

    @property
    def _orders(self) -> RunOrders:
        return orders_of(self._node.gate, self._config.rules.run_id)

    def on_orders(self) -> None:
        self.send(e.Ordered(self._orders))
        view, self._view = self._view, View()
        self._on_view(view)

    def _on_view(self, view: View) -> None:
        others = self._heard
        if view.entries is not self._view.entries:
            others = Peers.read(view.entries, self._node.peer_id, self._fragments, self._orders)
        self._view = view
        others = dataclasses.replace(others, gauges=view.gauges, complete=view.complete, outstaked=view.outstaked)
        if others != self._heard:  # not just its own echo
            self._heard = others
            self.send(e.Heard(others))
        if others.slot is not None and (self._slot is None or others.slot > self._slot):
            if self._slot is not None:
                text = f"another peer got slot {self._slot} too while they were apart, so this one's is now"
                self._perform(e.Say(f"{text} {others.slot}. Data that you chose by it yourself has to be chosen anew"))
            self._slot = others.slot
            self._answered.notify()

    def _perform(self, action: e.Action) -> None:
        match action:
            case e.StartRound(contribution=own):
                self._signals = Signals(weight=1 if own.closing else own.unsent.samples, triggered=True)
                self._tasks.start_soon(self._attend, action, self._signals)
            case e.Withdraw():
                if self._signals:
                    self._signals.bowing_out = True
                    self._rounds.wake()
            case e.StartDownload():
                self._download = trio.CancelScope()
                self._tasks.start_soon(self._fetch, self._download)
            case e.StopDownload():
                self._download.cancel()
            case e.Recall():
                if self.scribe:
                    self._tasks.start_soon(self.scribe.recall)
            case e.Say(text, warning):
                unseen = self._config.options.verbose and not logger.isEnabledFor(logging.INFO)
                level = logging.WARNING if warning or unseen else logging.INFO
                logger.log(level, "Run %r, %s", self._config.rules.run_id, text)
            case _ if self._question is not None:
                if isinstance(action, e.Adopt):
                    self._runner.on_adoption()
                self._progress.on_order(action, trio.current_time())
                self._question.append(action)
                self._question = None
                self._answered.notify()

    def _remind(self) -> None:
        if why := self._run.explain():
            logger.warning("Waiting for the state of %r: %s", self._config.rules.run_id, why)
        elif self._rounds.steps:
            self._rounds.steps[0].remind()

    async def _attend(self, start: e.StartRound, signals: Signals) -> None:
        config, slot = self._node.config, self._slot if (self._slot or 0) < MAX_SLOTS else None
        own = replace(start.contribution, credit=config.credit or config.name, slot=slot, signature=self._signature)
        start = replace(start, contribution=own)
        self.send(await self._runner.attend(start, signals, has_company=self.outlook.others.count > 0))

    def _describe(self, averager: status.AveragerStatus) -> status.AveragerStatus:
        own, others = self._run.note.lineage, self.outlook.others
        passed_by = bool(own and others.ahead_of(own) and not averager.current and self._question is None)
        benched, now = passed_by or self._run.awaited is Awaited.NEVER, trio.current_time()
        metrics = {} if self._run.explain() else self._metric_log.latest  # not of weights that it waits to replace
        trainer = self._progress.describe(self._run.position, now, metrics, paused=self._paused, benched=benched)
        if len(averager.roster) > status.MAX_LISTED and averager.coordinator != str(self._node.peer_id):
            averager = replace(averager, roster=(), last_members=())  # or a crawl would fetch n * n ids
            trainer = replace(trainer, ledger=())
        return replace(
            averager,
            replica=self._runner.brought,
            steps=self._progress.renumber(averager.steps),
            trainer=None if self._config.settings.auxiliary else trainer,
        )

    def card(self) -> status.Card:
        return replace(self._progress.card(self._run.position), fault=self._rounds.matchmaker.fault)

    async def _fetch(self, scope: trio.CancelScope) -> None:
        replica, rules, holders, moved = self._replica, self._config.rules, self._run.holders, False

        def on_progress(arrived: int, total: int) -> None:
            nonlocal moved
            if arrived and not moved:
                moved = True
                self.send(e.DownloadMoved())

        size = max(sum(buffer.nbytes for buffer in buffers) for buffers in replica.buffers)
        self.send(e.DownloadBegan(room=available_memory() // (MEMORY_MARGIN * max(size, 1))))
        with scope:
            source = Source(self._node, rules.run_id, holders, rules.load_timeout, on_progress)
            try:
                ended = e.DownloadEnded(await source.state(replica, self._config.state_schema))
            except (NoStateError, MisfitError, RankError) as error:
                ended = e.DownloadEnded(None, str(error), fatal=isinstance(error, MisfitError))
            if not scope.cancel_called:
                self.send(ended)


@asynccontextmanager
async def open_driver(dht: Kademlia, config: RunConfig, replica: Replica) -> AsyncIterator[Driver]:
    opening = open_rounds(dht, config.settings, config.schema, config.payloads)
    async with opening as rounds, open_tasks() as tasks, AsyncExitStack() as stack:
        driver = Driver(dht, rounds, config, replica, tasks)
        driver.on_orders()
        dht.node.gate.listeners.append(driver.on_orders)
        stack.callback(dht.node.gate.listeners.remove, driver.on_orders)
        async with serve_state(dht.node, config, replica, driver.offer) as driver.count_downloads:
            async with open_tasks() as driving, driver.scribe.running() if driver.scribe else nullcontext():
                driving.start_soon(driver.drive)
                with dht.reporter.departures.training(driver.card):
                    yield driver
            await rounds.close()

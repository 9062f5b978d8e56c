"""The trainer's side of a run, on every rank: it alone changes the `Position`, and carries out the `Run`'s orders."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, SupportsFloat

import torch
from msgspec.structs import replace

from p2pavg.allreduce.tensors.payload import Payload
from p2pavg.errors import ShutdownError
from p2pavg.matchmaking.report import MatchmakingException
from p2pavg.optim.engine.bridge import Bridge
from p2pavg.optim.engine.inner import reset_state
from p2pavg.optim.engine.schedule import Schedule
from p2pavg.optim.engine.sharing import misfit
from p2pavg.optim.replica import shared_state
from p2pavg.optim.replica.extras import Saved
from p2pavg.optim.replica.replica import Replica
from p2pavg.optim.replica.signs import SignMeter
from p2pavg.optim.replica.torch_optimizers import has_modes, parameters_of
from p2pavg.optim.sharded.replica import ShardedReplica
from p2pavg.optim.site import tensors
from p2pavg.optim.site.crew import BEGIN, REPAIR
from p2pavg.optim.site.ranks import Rank, check_replicas, describe_rank, find_other_step, have_wrong_shards
from p2pavg.optim.site.site import Site
from p2pavg.run import events as e
from p2pavg.run.events import Intent
from p2pavg.run.lineage import IMPORTED, OF_PARAMETERS, Lineage, Tally
from p2pavg.run.messages import MAX_RATES, Setup
from p2pavg.run.metrics import check_metrics
from p2pavg.run.origin import COMPANION, Origin, came_late
from p2pavg.run.peers import Peers
from p2pavg.run.position import Cadence, Position
from p2pavg.run.report import EpochReport

logger = logging.getLogger(__name__)


class _News(NamedTuple):
    """From a site's first rank to the others."""

    position: Position
    report: EpochReport | None
    model_changed: bool = False
    adopted: bool = False
    rolled_back: bool = False
    reset_inner: bool = False  # the inner optimizer's state has become useless
    slot: int | None = None
    finished: Lineage | None = None  # at which the run has
    refusal: str | None = None  # only from `_begin`: why the ranks' checkpoints don't fit, or else empty


class Resumed(NamedTuple):
    """What a checkpoint says of the model."""

    is_model_loaded: Callable[[], bool | None]  # to be asked once the trainer has had time to load both
    extras: Saved
    from_first_rank: bool


class Stepper:
    def __init__(
        self, site: Site, replica: Replica, cadence: Cadence, inner: torch.optim.Optimizer, schedule: Schedule
    ) -> None:
        self.position = Position.first(cadence.fragments)
        self.report: EpochReport | None = None
        self.adoptions = self.loads = 0  # of others' states, and of checkpoints
        self.rollbacks = 0  # the adoptions that were of another era
        self.finished: Lineage | None = None  # at which the run had, when the trainer last asked for a state
        self._slot: int | None = None  # once every rank knows it
        self._metrics: set[str] = set()
        self._has_stale_loss = False  # the last step replaced the model, and the trainer may yet log the old one's
        self.begun = False  # the model has been read since the optimizer was made, or a checkpoint loaded
        self.site, self.replica, self.cadence = site, replica, cadence
        self.inner, self._schedule = inner, schedule
        self._resumed: Resumed | None = None  # until the model has been read
        self._setup = Setup(inner_steps=cadence.steps or 0)
        self._bridge: Bridge | None = None
        self._payloads: Sequence[Payload] = ()
        self._closed = self._interrupted = False
        self._may_change_settings = False  # from a checkpoint's load until the first step, before which no round starts
        site.crew.offer(self._describe_rank, self._stand_at)
        site.crew.on_wait.append(replica.errands.serve)
        site.crew.leave = self._leave
        site.crew.start(self.shutdown)

    def connect(self, bridge: Bridge, payloads: Sequence[Payload]) -> None:
        """Only on the first rank."""
        self._bridge, self._payloads = bridge, payloads

    @property
    def global_step(self) -> int:
        return self.cadence.global_step(self.position.lineage, self.position.step)

    @property
    def others(self) -> Peers:
        return self._bridge.outlook.others if self._bridge else Peers()

    def is_alive(self) -> bool:
        return self._bridge.is_alive() if self._bridge else not (self._closed or self.site.crew.end)

    def shutdown(self) -> None:
        try:
            self._stop()
        finally:
            self.site.crew.close(is_needed=isinstance(self.replica, ShardedReplica))

    def _stop(self) -> None:
        self._closed = True
        self.site.model.set_training(False)
        if self._bridge:
            self._bridge.shutdown()

    def _leave(self, fault: str | None, has_all_ranks: bool) -> None:
        """For a worker, when the site has lost a rank."""
        if self._bridge:
            if fault:
                has_state = has_all_ranks or not isinstance(self.replica, ShardedReplica)
                self._bridge.tell(lambda driver: driver.give_up(fault, has_state))
            self._bridge.leave()

    def set_paused(self, paused: bool) -> None:
        if self._bridge:
            self._bridge.tell(lambda driver: driver.set_paused(paused))

    def log_metrics(self, metrics: Mapping[str, SupportsFloat]) -> None:
        checked = check_metrics(metrics, self._metrics)
        self._metrics.update(checked)
        if self._bridge and not self._has_stale_loss:
            self._bridge.tell(lambda driver: driver.log_metrics(checked))

    # The trainer's calls. Every rank makes them.

    def slot(self) -> int:
        if self._slot is None:
            self._slot = self.site.run(lambda: self.site.wait(self._connected().take_slot()))
        return self._slot or 0

    def prepare(self) -> bool:
        """Read the model if that is due, and end a call that Ctrl-C broke off. Return whether the model was changed."""
        if self._closed:
            raise ShutdownError("the optimizer was shut down")
        if not self.begun:
            self._schedule.rewind()  # the trainer may have loaded the learning rates, and not the scheduler's position
            if (news := self._lead(self._begin, BEGIN)).refusal is None:
                raise ValueError("this rank has loaded a checkpoint, and the first of process_group hasn't")
            if news.refusal:
                raise ValueError(f"{news.refusal}. Every rank has to load its own part of one checkpoint")
            self.begun, self._resumed = True, None
            return news.model_changed
        self._schedule.seek(self.global_step)
        return self._interrupted and self._lead(self._see_through, REPAIR).model_changed

    def step(self, samples: int) -> None:
        # All peers have a step after a landing, also those that are called in.
        if self.position.done in self.position.landed:
            self._setup = replace(self._setup, step=self.global_step, rates=self._schedule.rates()[:MAX_RATES])
        self.position = self.position.after_step(samples)
        self.site.model.set_training(True)
        self._has_stale_loss = self._lead(self._on_step, "step").adopted

    def ask(self, intent: Intent, *, ends_run: bool = True) -> bool:
        """Return whether another peer's state was taken."""
        news = self._lead(lambda: self._converse(intent, ends_run=ends_run), intent.value)
        self.finished, self._has_stale_loss = news.finished, False
        self.site.model.set_training(not self.position.finished)
        return news.adopted

    def before_load(self) -> None:
        """Nothing is under way when it returns, and others are offered no state until `after_load`."""
        self.begun = False
        if self._bridge and self._bridge.is_alive():
            self._bridge.ask(e.Asked(Position.first(self.cadence.fragments), Intent.RESET)).result()
        self.replica.show(None)

    def after_load(self, position: Position, resumed: Resumed, *, has_shared: bool) -> None:
        self.position, self._resumed = dataclasses.replace(position, foreign=True), resumed  # until it is read
        self.replica.extras.load(resumed.extras)
        self._may_change_settings, self.loads = True, self.loads + 1
        if has_shared:
            self._show()

    def begin_at(self, step: int, batch: int) -> None:
        """The model has had that many steps outside any run. They count as this peer's, of `batch` samples each."""
        lineage = Lineage(IMPORTED, b"", work=Tally(step, step * batch), rest_step=step, born=time.time())
        self.before_load()
        position = dataclasses.replace(Position.first(self.cadence.fragments), lineage=lineage)
        self.after_load(
            position, Resumed(lambda: None, Saved(None, b"", {}, {}, {}), from_first_rank=True), has_shared=False
        )

    def _lead(self, action: Callable[[], _News | None], name: str) -> _News:
        """Run `action` on the first rank, and bring every rank up to date with it."""
        self._interrupted = True
        news = self.site.run(action, name) or _News(self.position, self.report)
        self.position, self.report, self._interrupted = news.position, news.report, False
        self.adoptions, self.rollbacks = self.adoptions + news.adopted, self.rollbacks + news.rolled_back
        self._slot = max((each for each in (self._slot, news.slot) if each is not None), default=None)
        self._schedule.seek(self.global_step)
        if news.reset_inner and self.replica.has_copies:
            reset_state(self.inner)
        if self._bridge:
            self.replica.before_return(finished=self.position.finished)
        return news

    def _is_model_loaded(self) -> bool | None:
        return self._resumed.is_model_loaded() if self._resumed else None

    def _describe_rank(self) -> Rank:
        resumed = self._resumed if self.position.lineage else None
        lacks = bool(resumed and not resumed.from_first_rank and resumed.is_model_loaded() is False)
        inner = self.inner if self.replica.has_copies else None
        step = self.global_step if resumed else None
        return describe_rank(self.site.parameters, inner, loaded_step=step, lacks_own_model=lacks)

    def _stand_at(self, position: Position) -> None:
        self.position = position
        self._schedule.seek(self.global_step)

    # Only on the first rank

    def _show(self) -> None:
        self.replica.show(position := self.position)
        if self._bridge:
            self._bridge.tell(lambda driver: driver.send(e.Moved(position)))

    def _begin(self) -> _News:
        """Read the model only now, since a trainer may load it after it makes the optimizer, or may forget to."""
        if not isinstance(self.replica, ShardedReplica):
            return self._read_model()
        with self.site.crew.together():  # each rank has a part of what a handler would save
            if not (news := self._read_model()).refusal:
                self.site.crew.each(self._stand_at, self.position)
        return news

    def _read_model(self) -> _News:
        replica, changed = self.replica, False
        check_replicas(ranks := self.site.crew.each(self._describe_rank))
        cut = replica if isinstance(replica, ShardedReplica) else None
        if why := find_other_step(ranks, all_load=self.site.is_sharded) or (cut and cut.find_load_fault()):
            return _News(self.position, self.report, refusal=why)
        if cut and cut.take_loaded() and self.position.lineage:
            replica.show(self.position)
        self._read_extras()
        loaded = False if have_wrong_shards(ranks) else self._is_model_loaded()
        is_exact = self.cadence.is_at_rest(self.position) and not (loaded and has_modes(self.inner))
        if replica.position is None:
            replica.read_model()
            self._take_model(loaded)
        elif changed := not replica.matches_model() if is_exact else loaded is False:
            logger.warning("The model's parameters aren't those of the optimizer's checkpoint; taking the shared ones")
            replica.write_model()
            self.position = self.position.cleaned()
        self._show()
        if fault := next((each.inner_fault for each in ranks if each.inner_fault), None):
            logger.warning("The inner optimizer's state %s, and is reset", fault)
        return _News(self.position, self.report, changed, reset_inner=bool(fault), refusal="")

    def _read_extras(self) -> None:
        """Their origin is part of the lineage, so peers that differ in it never average."""
        extras, own = self.replica.extras, self.position.lineage
        with self.replica.lock:
            digest = extras.begin(own)
        self._check_parameters()
        has_companions = any(name.startswith(COMPANION) for name in self.site.model.extras)
        self._setup = replace(self._setup, scheduled=self._schedule.scheduler is not None or has_companions)
        if digest and own and own.head:
            own = replace(own, head=tensors.root_digest((), own.head + digest))
        self.position = dataclasses.replace(self.position, lineage=own, foreign=extras.has_foreign)

    def _check_parameters(self) -> None:
        model, trainable = self.site.model, set(map(id, self.site.parameters))
        known = trainable | set(map(id, model.untrained))
        for number, each in enumerate(parameters_of(self.inner)):
            if id(each) not in known:
                raise ValueError(came_late(model.name_of(each) or f"the optimizer's parameter {number}"))
            if each.requires_grad and id(each) not in trainable and not self.replica.has_copies:
                raise ValueError(
                    f"{model.name_of(each)} was unfrozen, and its gradients aren't averaged. Make a new optimizer, "
                    "with a new run_id, or pass use_local_updates=True, which shares it"
                )
        self._setup = replace(self._setup, late=self.replica.extras.check_newcomers())

    def _take_model(self, loaded: bool | None) -> None:
        lineage, finite = self.position.lineage, self.replica.is_finite()
        if lineage is None:
            lineage = self._first_lineage(Lineage(b"", b"", born=time.time(), stepped=False))
            lineage = replace(lineage, root=lineage.head)
        elif not finite:
            raise ValueError("the model's parameters have a NaN or an infinity; resume from an earlier checkpoint")
        elif not lineage.head:  # from another library's checkpoint
            lineage = self._first_lineage(lineage)
        if loaded is False:
            logger.warning(
                "The model's parameters aren't those that the optimizer's checkpoint was saved with. Load the model "
                "too. This peer takes another's parameters if one has them, and otherwise goes on from its own"
            )
        self.position = dataclasses.replace(self.position, lineage=lineage, doubtful=loaded is False or not finite)

    def _first_lineage(self, lineage: Lineage) -> Lineage:
        """It has no record of its step, so a scheduler that the trainer has loaded says where the run stands."""
        prefix, origin = b"", (self.replica.extras.origin or Origin()).digest
        if (step := self._schedule.loaded) and step != self.cadence.global_step(lineage, 0):
            prefix += step.to_bytes(8)
            lineage = replace(lineage, epoch=step) if self.cadence.steps is None else lineage.at_rest(step)
            if lineage.samples and self.cadence.steps:  # so that the later of two such checkpoints leads
                lineage = replace(lineage, work=Tally(max(lineage.work.steps, step), max(lineage.samples, step)))
        head = self.replica.root_digest(prefix)
        return replace(lineage, head=head[:OF_PARAMETERS] + (origin or head)[OF_PARAMETERS:])

    def _see_through(self) -> _News | None:
        """Without overlap the round reads the very buffers that the next step would write."""
        if self.position.closing or (self.position.launched and not self.cadence.overlap):
            return self._converse(Intent.STEP)
        return _News(self.position, self.report)  # the later ranks have missed whatever the broken-off call did

    def _on_step(self) -> _News | None:
        bridge, position = self._connected(), self.position
        if not position.current.stepped:
            self.position = position = dataclasses.replace(
                position, lineage=replace(position.current, stepped=True, born=time.time())
            )
        outlook = bridge.outlook
        if outlook.urgent or self.cadence.is_due(position, outlook.others.samples_on(position.current)):
            return self._converse(Intent.STEP)
        bridge.tell(lambda driver: driver.send(e.Moved(position)))
        return None

    def _connected(self) -> Bridge:
        if self._bridge is None:
            raise RuntimeError("only a site's first rank talks to the swarm")
        self._bridge.wait_until_ready()  # raises after a shutdown
        return self._bridge

    def _converse(self, intent: Intent, *, ends_run: bool = True) -> _News:
        """Ask the `Run`, and obey its orders until it says to proceed or to fail."""
        bridge, news = self._connected(), _News(self.position, self.report)
        if self._may_change_settings and intent is not Intent.LOAD:
            self._may_change_settings = False
            self.replica.read_settings()
        if intent is Intent.FINISH and not self.position.finished:
            self.replica.extras.distrust()
        try:
            while True:
                changes = (
                    intent is Intent.FINISH and not self.position.launched and bool(self.replica.extras.find_changes())
                )
                match order := self.site.wait(
                    bridge.ask(e.Asked(self.position, intent, self._setup, ends_run, changes))
                ):
                    case e.Proceed(position, report, finished):
                        self.position = self._finish(position) if intent is Intent.FINISH else position
                        news = news._replace(position=self.position, report=report, finished=finished)
                        return news._replace(slot=self.others.slot)
                    case e.Fail(error):
                        raise error
                    case _:
                        with self.site.crew.together():
                            news = self._obey(order, news)
        except BaseException:
            bridge.tell(lambda driver: driver.send(e.Interrupted()))
            raise

    def _finish(self, position: Position) -> Position:
        with self.site.crew.together():
            self.replica.write_parameters()
            if position.current.birth:
                self.replica.extras.drop_changes()
            self.replica.errands.on_change()
            self.site.crew.each(self._stand_at, dataclasses.replace(position, finished=True))
        return self.position

    def _obey(self, order: e.Launch | e.Land | e.Adopt | e.Retreat, news: _News) -> _News:
        replica, old = self.replica, self.position.current
        match order:
            case e.Launch(position):
                self._check_parameters()
                replica.extras.launch(None if position.closing else old.fragment)
                replica.launch(old.fragment)
            case e.Land(position, advance, spoiled):
                replica.land(position, advance)
                self.position = position  # at once: a failed write must not repeat the landing
                replica.write_fragment(advance.fragment)
                replica.extras.write_landed(overlapped=bool(self.cadence.overlap))
                if spoiled:
                    replica.write_model()
                news = news._replace(reset_inner=news.reset_inner or spoiled)
            case e.Adopt(position, state, missed):
                self._adopt(position, state, missed)
                if back := position.current.era != old.era:
                    replica.signs = SignMeter(self.cadence.fragments)  # whose sizes and bans are of what was undone
                reset = news.reset_inner or position.current.root != old.root or old.forked or back
                news = news._replace(adopted=True, reset_inner=reset)
                news = news._replace(rolled_back=news.rolled_back or back)
            case e.Retreat():
                replica.write_model()
        self.site.crew.each(self._stand_at, order.position)  # so that the ranks' handlers save one checkpoint
        for payload in self._payloads:
            payload.mark()
        return news._replace(model_changed=True)

    def _adopt(self, position: Position, state: e.SharedState, missed: Sequence[e.Unapplied]) -> None:
        def seek(lineage: Lineage) -> None:
            if not self.replica.has_copies:  # the scheduler is then that of the optimizer which the mean steps
                self._schedule.seek(lineage.epoch)

        if why := self.replica.extras.find_lack(state.header, state.own):
            self._stop()
            raise MatchmakingException(f"at {position.current}, {misfit(why)}")
        with self.replica.lock:
            self.replica.show(None)
            seek(state.header.lineage)  # first, so that the donor's rates count, which may have been set by hand
            shared_state.load(self.replica, state)
            for each in missed:
                self.replica.replay(each)
                seek(each.advance.child)
                self.site.tick()
            self.replica.show(position)
        self.replica.write_model()

"""One step: find a group, attempt its round, and try again from untouched inputs until one is applied.

The caller drives it, so that what a round averages can depend on who is in it:

    async with rounds.step(request, signals) as step:
        report = None
        while report is None:
            gathered = await step.find_group()
            report = await step.attempt(agenda_for(gathered))

The others have begun by the time that `find_group` returns, so the caller awaits nothing before `attempt` or `reject`.
"""

from __future__ import annotations

import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import trio
from msgspec.structs import replace

from p2pavg.allreduce.butterfly import Butterfly, Exchange
from p2pavg.allreduce.planner import LONG_RTT
from p2pavg.allreduce.tensors.payload import Payload
from p2pavg.allreduce.transfer import Traffic
from p2pavg.averaging.request import Agenda, AveragingStage, RoundRequest, Signals
from p2pavg.averaging.settings import Settings
from p2pavg.errors import P2PAvgError, ProtocolError, Reason
from p2pavg.matchmaking import blame, paths
from p2pavg.matchmaking.commit import Outcome
from p2pavg.matchmaking.matchmaker import Matchmaker
from p2pavg.matchmaking.messages import MAX_EXCLUSIONS, Capacity, Join, Member, Round, RoundMark, Terms
from p2pavg.matchmaking.participant import next_bits
from p2pavg.matchmaking.peer import RemotePeer
from p2pavg.matchmaking.report import (
    AllreduceException,
    ExchangeError,
    Exclusion,
    MatchmakingException,
    Phase,
    RoundReport,
    exclude,
)
from p2pavg.net import values
from p2pavg.net.identity import PeerID
from p2pavg.net.tasks import open_tasks
from p2pavg.net.wire import printable
from p2pavg.reminders import listed, remind
from p2pavg.state.pace import exchanges_of

T = TypeVar("T")

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 32
_ORDINARY = (Reason.LEFT, Reason.CANCELLED, Reason.STALE)  # a stale optimizer is catching up, and says so itself


class _EndedError(P2PAvgError):
    """The step is over, and the others are told `exclusion`."""

    def __init__(self, exclusion: Exclusion, message: str) -> None:
        super().__init__(message)
        self.exclusion = exclusion


class Step:
    _unstaged: trio.CancelScope  # of the exchange, which has a deadline until the mean is staged

    def __init__(
        self, settings: Settings, matchmaker: Matchmaker, butterfly: Butterfly, request: RoundRequest, signals: Signals
    ) -> None:
        self.signals = signals
        self.phase = Phase.MATCHMAKING
        self.started = self._phase_started = trio.current_time()
        self.triggered: float | None = None
        self.round: Round | None = None  # the last that it entered
        self.aborted_by: list[Exclusion] = []
        self.report: RoundReport | None = None  # once it has ended
        self.applied = self.stopping = False
        self._settings, self._matchmaker, self._butterfly, self._request = settings, matchmaker, butterfly, request
        self._participant, self._node, self._prefix = matchmaker.participant, matchmaker.node, settings.prefix
        self._exchange: Exchange | None = None
        self._joined = self._locked_out = False
        self._moved = 0  # bytes, as of the last reminder
        self._attempts = 1
        self._logged: set[tuple[PeerID, Reason]] = set()
        self._traffic = Traffic()
        self._seconds = dict.fromkeys(map(str, Phase), 0.0)

    @property
    def seconds(self) -> dict[str, float]:
        """In each phase, so far."""
        return {
            **self._seconds,
            self.phase.value: self._seconds[self.phase] + trio.current_time() - self._phase_started,
        }

    def progress(self) -> tuple[int, list[Member]]:
        """How many bytes of the mean are missing, and whose data is due."""
        return self._exchange.progress() if self._exchange else (0, [])

    def explain(self) -> str:
        missing, awaited = self.progress()
        if not self._joined:
            return "an earlier step of this averager isn't finished; it may need its trigger"
        if outcome := self._participant.outcome:
            if outcome.commit:
                return "the round is committed, and is applied once no state download reads the tensors"
            return "its round was aborted, and it is about to try again"
        if self._locked_out:
            return "a thread of this process holds get_tensors()"
        if awaited:
            return f"{missing / 1e6:.1f} MB of the mean are missing; data is due from {listed(awaited)}"
        return self._matchmaker.explain()

    @asynccontextmanager
    async def running(self, is_first: Callable[[], bool]) -> AsyncIterator[None]:
        """Whatever ends the block before a round is applied is told to the others, and becomes AllreduceException."""
        self.signals.explain = self.explain
        try:
            async with open_tasks() as tasks:
                tasks.start_soon(remind, self.remind)
                await self._await_turn(is_first)
                yield
        except _EndedError as ended:
            raise self._fail(ended.exclusion, str(ended)) from None
        except Exception as error:  # such as a device that fails; the averager itself may still work
            if self.applied:
                raise
            logger.exception("Averaging %r failed", self._prefix)
            raise self._fail(self._own(Reason.CANCELLED, f"it failed: {error!r}"), repr(error)) from error
        finally:
            self.signals.explain = None
            if self.report is None:
                self._fail(self._own(Reason.LEFT, "it shut down"), "the averager was shut down")

    async def find_group(self) -> dict[PeerID, Any]:
        """Enter a round, and return what each of its members gathered."""
        while True:
            self.round = await self._join()
            self._enter(Phase.ALLREDUCE)
            self.signals.advance(AveragingStage.RUNNING_ALLREDUCE)
            try:
                return _read_gathered(self.round)
            except ExchangeError as error:
                await self.reject(error.exclusion)

    async def attempt(self, agenda: Agenda) -> RoundReport | None:
        """Average with the group that was found. None if the round is aborted, which leaves the tensors untouched."""
        self.round = round_ = _with_agenda(self._entered(), agenda)
        participant, previous, settings = self._participant, self._participant.applied, self._settings
        seat = list(round_.mark.nonces).index(self._matchmaker.mailbox)
        self._log(round_.excluded, f"round {round_.number} goes on without")
        if round_.too_few:
            logger.warning("Averaging %r goes on, though %s", self._prefix, printable(round_.too_few))
        with self._request.lock.exchanging(), exchanges_of(self._node).one_more():
            async with open_tasks() as tasks:
                tasks.start_soon(self._stage, round_, seat, agenda.payload)
                while participant.is_bound:
                    self._check_wanted()
                    await participant.changed.wait()
            if (outcome := await self._await_verdict()).commit:
                size = max(settings.target_group_size or 0, len(round_.seats))
                participant.move_to(next_bits(participant.bits, seat, size))
                if self._exchange and not settings.auxiliary:
                    await self._request.lock.readers_gone()
                    await self._compute(
                        agenda.payload, agenda.payload.apply, self._exchange.mean, settings.averaging_alpha
                    )
                return self._record(round_, previous)
        self._after_abort(round_, outcome)
        return None

    async def reject(self, culprit: Exclusion) -> None:
        """In place of `attempt`: have the round aborted, since that member's gather data makes no sense here."""
        round_ = self._entered()
        self._accuse(culprit)
        self._after_abort(round_, await self._await_verdict())

    def _entered(self) -> Round:
        if self.round is None or self.phase is not Phase.ALLREDUCE:
            raise RuntimeError("each attempt needs a find_group() before it")
        return self.round

    # Finding a group

    async def _await_turn(self, is_first: Callable[[], bool]) -> None:
        with trio.move_on_after(self._request.timeout):
            while not is_first():
                self._check_wanted()
                await self._participant.changed.wait()
        if not is_first():
            raise self._timed_out()

    async def _join(self) -> Round:
        participant, timeout = self._participant, self._request.timeout
        give_up = (trio.current_time() if self.round else self.started) + timeout
        participant.begin(self._first_join(give_up))  # even if it is cancelled already, so that the others hear that
        self._joined = True
        while participant.entered is None:
            self._check_wanted()
            if participant.refusal:
                raise _EndedError(participant.refusal, f"this peer was refused, {participant.refusal}")
            self._update_join()
            # The timeout bounds finding a group, so it rests while one is found, and begins again if that falls apart.
            if participant.waiting and participant.waiting.assembled:
                give_up = math.inf
            elif give_up == math.inf:
                give_up = trio.current_time() + timeout
            if trio.current_time() >= give_up:
                raise self._timed_out()
            with trio.move_on_at(give_up):
                await participant.changed.wait()
        return participant.entered

    def _first_join(self, give_up: float) -> Join:
        settings, now = self._settings, trio.current_time()
        terms = Terms(
            settings.target_group_size,
            settings.min_group_size,
            settings.min_matchmaking_time,
            settings.straggler_timeout,
            settings.expected_peers,
            settings.expected_timeout or settings.straggler_timeout,
        )
        return Join(
            terms,
            self._request.gather,
            since=self.started,
            # Early enough for the coordinator's answer to come before the timeout does.
            deadline=None if give_up == math.inf else give_up - min(1.0, (give_up - now) / 4),
            capacity=self._capacity(),
            seat_key=self._request.seat_key,
            unreachable=tuple(self._butterfly.failed_lanes.avoided(self._node.pulse.now()).items()),
            comeback=tuple(self.round.mark.nonces) if self.round else (),
            aborted=self.round.number if self.round else 0,
            paths=paths.describe(self._matchmaker.node, self._matchmaker.roster),
        )

    def _capacity(self) -> Capacity:
        declared, followed = self._settings.bandwidth, self._matchmaker.followed
        bandwidth = self._butterfly.bandwidth.estimate if declared is None else declared * 1e6 / 8
        rtt = 0.0 if followed else None
        if isinstance(followed, RemotePeer):
            if followed.link.least_rtt >= LONG_RTT:
                followed.link.ping()  # earlier pings may have queued behind tensors, and between rounds there are none
            rtt = followed.link.least_rtt if followed.link.rtt is not None else None
        size, yields = self._request.payload.offsets[-1], self._node.env.yields_to_loss
        is_new = self._butterfly.is_new
        return Capacity(bandwidth, declared is not None, self._settings.auxiliary, rtt, size, yields, is_new)

    def _update_join(self) -> None:
        signals, participant, join = self.signals, self._participant, self._participant.join
        if join is None:
            return
        if signals.triggered and self.triggered is None:
            self.triggered = trio.current_time()
        # To the second, or the jitter between two clocks would make every join look new.
        scheduled = trio.current_time() + signals.scheduled_time - self._node.env.wall_time()
        if join.scheduled is not None and abs(scheduled - join.scheduled) < 1:
            scheduled = join.scheduled
        weight = 0.0 if self.triggered is None or self._settings.auxiliary else signals.weight
        excluded = (*self.aborted_by, *participant.lost)[-MAX_EXCLUSIONS:]
        if (
            amended := replace(join, triggered=self.triggered, weight=weight, scheduled=scheduled, excluded=excluded)
        ) != join:
            participant.amend(amended)
        if not (participant.waiting and participant.waiting.assembled):
            signals.advance(AveragingStage.LOOKING_FOR_GROUP)
        else:
            signals.advance(AveragingStage.RUNNING_ALLREDUCE if signals.triggered else AveragingStage.AWAITING_TRIGGER)

    # In a round

    async def _stage(self, round_: Round, seat: int, payload: Payload) -> None:
        contributes, timeout = bool(round_.seats[seat].weight), self._settings.allreduce_timeout
        has_mean = len(round_.seats) > 1 and any(each.weight for each in round_.seats)
        if has_mean or contributes:
            await self._prepare(payload, contributes)
        if not has_mean:
            self._say_ready()
            return
        self._exchange = self._butterfly.exchange(round_, seat, payload, self._traffic)
        try:
            with trio.move_on_after(timeout or math.inf) as self._unstaged:
                await self._exchange.run(self._on_staged)
            raise _left_out(self._own(Reason.CANCELLED, f"its allreduce_timeout of {timeout:g} s ran out"))
        except ExchangeError as error:
            self._accuse(error.exclusion)

    async def _prepare(self, payload: Payload, contributes: bool) -> None:
        def open_and_check() -> int | None:
            payload.open()
            return payload.find_non_finite() if contributes else None

        seconds = blame.LOCK_PATIENCE * min(self._butterfly.timeouts.sender, self._node.peer_timeout)
        self._locked_out = True
        with self._node.pulse.patience(seconds) as patience:
            await self._request.lock.writer_gone()
        if patience.cancelled_caught:
            raise _left_out(
                self._own(Reason.UNRESPONSIVE, f"its tensors stayed locked by get_tensors() for {seconds:g} s")
            )
        self._locked_out = False
        try:
            index = await self._compute(payload, open_and_check)
        except ValueError as error:
            raise _left_out(self._own(Reason.SCHEMA_MISMATCH, str(error))) from None
        if index is not None:
            raise _left_out(self._own(Reason.NON_FINITE, f"{payload.label(index)} has a NaN or an infinity"))

    async def _compute(self, payload: Payload, function: Callable[..., T], *args: object) -> T:
        """Work on a device may wait for whatever the user has queued there, so it never runs on the network thread."""
        return await self._node.env.compute(math.inf if payload.uses_device else payload.offsets[-1], function, *args)

    def _on_staged(self) -> None:
        if not self._unstaged.cancel_called:
            self._unstaged.deadline = math.inf
            self._say_ready()

    def _say_ready(self) -> None:
        if self._participant.is_bound and self.signals.promise():
            self._enter(Phase.COMMIT)
            self._participant.mark_ready()

    def _accuse(self, culprit: Exclusion) -> None:
        if culprit.peer_id == self._node.peer_id:
            raise _left_out(culprit)
        self._participant.mark_failed(culprit)

    async def _await_verdict(self) -> Outcome:
        while self._participant.outcome is None:
            self._check_wanted()
            await self._participant.changed.wait()
        return self._participant.outcome

    def _after_abort(self, round_: Round, outcome: Outcome) -> None:
        participant, silences = self._participant, self._exchange.silences if self._exchange else {}
        named = (*participant.lost, *outcome.excluded)
        self.aborted_by += named
        self._log(named, f"round {round_.number} was aborted because of")
        now = self._node.pulse.now()
        self._butterfly.failed_lanes.on_abort(round_, outcome.excluded, participant.accused, silences, now)
        if self._node.peer_id in blame.cut_ends(outcome.excluded):
            self._matchmaker.path.suspect()
        self.signals.release()
        if not self._request.allow_retries or self._attempts == MAX_ATTEMPTS:
            causes = "; ".join(map(str, named)) or "the coordinator changed"
            limit = f"{MAX_ATTEMPTS} attempts" if self._request.allow_retries else "allow_retries=False"
            why = self._own(Reason.CANCELLED, f"it gave up after an aborted round ({limit})")
            raise _EndedError(why, f"the round was aborted ({limit}): {causes}")
        self._attempts += 1
        self._exchange, self._locked_out = None, False
        self._enter(Phase.MATCHMAKING)

    # Ending, and telling

    def _check_wanted(self) -> None:
        if self.signals.promised:
            return
        if self.signals.withdrawn or (self.signals.bowing_out and self.phase is Phase.MATCHMAKING):
            raise _EndedError(self._own(Reason.CANCELLED, "it cancelled its step"), "the step was cancelled")
        if self.stopping:
            raise _EndedError(self._own(Reason.LEFT, "it shut down"), "the averager was shut down")

    def _timed_out(self) -> _EndedError:
        why = self._own(Reason.STRAGGLER, "its step timed out before a group was found")
        return _EndedError(why, f"no group within {self._request.timeout:g} s: {self.explain()}")

    def _own(self, reason: Reason, detail: str) -> Exclusion:
        return exclude(self._node.contact, self.phase, reason, detail)

    def _fail(self, why: Exclusion, message: str) -> AllreduceException:
        named = [*self.aborted_by]
        if self._joined:
            waiting = self._participant.waiting
            named = [*(waiting.missing if waiting else ()), *named, *self._participant.lost]
            self._participant.withdraw(why)
        if why.reason is not Reason.STRAGGLER:
            named.append(why)
        if self.phase is Phase.MATCHMAKING and self.aborted_by:
            message += "; before that, its round lost " + "; ".join(map(str, self.aborted_by))
        kind = MatchmakingException if self.phase is Phase.MATCHMAKING else AllreduceException
        self.signals.release()
        return kind(f"averaging {self._prefix!r} failed: {message}", self._report(named, 0))

    def _record(self, round_: Round, previous: RoundMark | None) -> RoundReport:
        missed = 0
        if round_.parent is not None and round_.parent != (previous and previous.id):
            missed = max(1, round_.number - 1 - (previous.number if previous else 0))
        notices = self._participant.take_notices()
        own = notices if missed else []
        if missed and previous and not own:
            detail = f"it has missed {missed} of the others' rounds, as when it is cut off or has paused"
            own = [exclude(self._node.contact, Phase.MATCHMAKING, Reason.STALE, detail)]
            logger.warning("Averaging %r: this peer is %s", self._prefix, own[0])
        gone = blame.unexplained(round_, previous, self._matchmaker.roster.account_for)
        self.applied = True
        return self._report([*gone, *round_.excluded, *own], missed)

    def _report(self, named: list[Exclusion], missed: int) -> RoundReport:
        seats = self.round.seats if self.round else ()
        self.report = RoundReport(
            round_id=self.round.id.hex() if self.round else None,
            members=tuple(seat.member.contact.peer_id for seat in seats),
            total_weight=sum(seat.weight for seat in seats),
            attempts=self._attempts,
            missed_rounds=missed,
            seconds=self.seconds,
            bytes_sent=dict(self._traffic.sent),
            bytes_received=dict(self._traffic.received),
            resets=dict(self._traffic.resets),
            excluded=tuple({each.peer_id: each for each in named}.values()),
        )
        return self.report

    def _enter(self, phase: Phase) -> None:
        self._seconds, self.phase, self._phase_started = self.seconds, phase, trio.current_time()

    def _log(self, exclusions: tuple[Exclusion, ...], event: str) -> None:
        for each in exclusions:
            if (each.peer_id, each.reason) not in self._logged:
                self._logged.add((each.peer_id, each.reason))
                level = logging.INFO if each.reason in _ORDINARY else logging.WARNING
                who = "this peer, " if each.peer_id == self._node.peer_id else ""
                logger.log(level, "Averaging %r: %s %s%s", self._prefix, event, who, each)

    def remind(self) -> None:
        """A healthy run is quiet, so three waits are no warning.

        They are the wait for this step's own trigger, a transfer that moves, and the pause that the user set with
        `min_matchmaking_time`, unless newcomers keep prolonging it.
        """
        moved, self._moved = self._moved, self._traffic.total()
        waited, waiting = trio.current_time() - (self.triggered or self.started), self._participant.waiting
        moving = self._exchange and moved < self._moved
        settling = waiting and waiting.settling and waited < 2 * self._settings.min_matchmaking_time
        level = logging.WARNING if self.signals.triggered and not (moving or settling) else logging.INFO
        logger.log(level, "Averaging %r has waited %.0f s: %s", self._prefix, waited, self.explain())


def _left_out(why: Exclusion) -> _EndedError:
    return _EndedError(why, f"this peer was left out, {why}")


def _read_gathered(round_: Round) -> dict[PeerID, Any]:
    gathered = {}
    for seat in round_.seats:
        contact = seat.member.contact
        try:
            gathered[contact.peer_id] = values.unpack(seat.gather)
        except ProtocolError as error:
            detail = f"its gather data is unreadable: {error}"
            raise ExchangeError(exclude(contact, Phase.ALLREDUCE, Reason.SCHEMA_MISMATCH, detail)) from None
    return gathered


def _with_agenda(round_: Round, agenda: Agenda) -> Round:
    factors = {**agenda.factors, **{each.peer_id: 0.0 for each in agenda.unweighted}}
    seats = [replace(each, weight=each.weight * factors.get(each.member.contact.peer_id, 1)) for each in round_.seats]
    return replace(round_, seats=tuple(seats), excluded=(*round_.excluded, *agenda.unweighted))

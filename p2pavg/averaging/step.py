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

import dataclasses
import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import trio
from msgspec.structs import replace

from p2pavg.allreduce.butterfly import Butterfly
from p2pavg.allreduce.planner import LONG_RTT
from p2pavg.allreduce.transfer import Traffic
from p2pavg.averaging.attempt import Attempt
from p2pavg.averaging.request import Agenda, AveragingStage, RoundRequest, Signals
from p2pavg.averaging.settings import Settings
from p2pavg.errors import ProtocolError, Reason
from p2pavg.matchmaking import blame, paths
from p2pavg.matchmaking.commit import Outcome
from p2pavg.matchmaking.matchmaker import Matchmaker
from p2pavg.matchmaking.messages import MAX_EXCLUSIONS, Capacity, Join, Member, Round, RoundMark, Terms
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
from p2pavg.reminders import remind

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 32
_ORDINARY = (Reason.LEFT, Reason.CANCELLED, Reason.STALE)  # a stale optimizer is catching up, and says so itself


class _EndedError(Exception):
    """The step is over, and the others are told `exclusion`."""

    def __init__(self, exclusion: Exclusion, message: str) -> None:
        super().__init__(message)
        self.exclusion = exclusion


class Trace(NamedTuple):
    """A step so far, for a diagnosis."""

    started: float
    triggered: float | None
    seconds: dict[str, float]
    number: int | None  # its round's
    sequenced: bool  # that round follows another, in the one sequence that its roster has
    aborted_by: tuple[Exclusion, ...]
    report: RoundReport | None
    applied: bool


class Step:
    def __init__(
        self,
        settings: Settings,
        matchmaker: Matchmaker,
        butterfly: Butterfly,
        failed_lanes: blame.FailedLanes,
        request: RoundRequest,
        signals: Signals,
    ) -> None:
        self.phase = Phase.MATCHMAKING
        self.applied: RoundReport | None = None
        self.started = self._phase_started = trio.current_time()
        self._settings, self._matchmaker, self._butterfly = settings, matchmaker, butterfly
        self._failed_lanes, self._request, self._signals = failed_lanes, request, signals
        self._participant, self._node, self._prefix = matchmaker.participant, matchmaker.node, settings.prefix
        self._stopping = self._joined = False
        self._moved = 0  # bytes, as of the last reminder
        self._triggered: float | None = None
        self._round: Round | None = None
        self._attempt: Attempt | None = None
        self._attempts = 1
        self._excluded: list[Exclusion] = []  # by this step's aborts
        self._logged: set[tuple[PeerID, Reason]] = set()
        self._traffic = Traffic()
        self._seconds = dict.fromkeys(map(str, Phase), 0.0)
        self._reported: RoundReport | None = None

    @property
    def stage(self) -> AveragingStage:
        return self._signals.stage

    @property
    def owing(self) -> list[Member]:
        """The members whose data is due."""
        return self._attempt.progress()[1] if self._attempt else []

    def stop(self) -> None:
        self._stopping = True

    def explain(self) -> str:
        if not self._joined:
            return "an earlier step of this averager isn't finished; it may need its trigger"
        return self._attempt.explain() if self._attempt else self._matchmaker.explain()

    def trace(self) -> Trace:
        round_, report, seconds = self._round, self._reported, dict(self._seconds)
        if report is None:
            seconds[self.phase] += trio.current_time() - self._phase_started
        number, sequenced = (round_.number, round_.parent is not None) if round_ else (None, False)
        aborted_by = tuple(self._excluded)
        return Trace(self.started, self._triggered, seconds, number, sequenced, aborted_by, report, bool(self.applied))

    @asynccontextmanager
    async def running(self, is_first: Callable[[], bool]) -> AsyncIterator[None]:
        """Whatever ends the block before a round is applied is told to the others, and becomes AllreduceException."""
        self._signals.explain, self._signals.remind = self.explain, self._remind
        try:
            async with open_tasks() as tasks:
                tasks.start_soon(remind, self._remind)
                await self._await_turn(is_first)
                yield
        except _EndedError as ended:
            raise self._fail(ended.exclusion, str(ended)) from None
        except ExchangeError as error:
            raise self._fail(error.exclusion, f"this peer was left out, {error.exclusion}") from None
        except Exception as error:  # such as a device that fails; the averager itself may still work
            if self.applied:
                raise
            logger.exception("Averaging %r failed", self._prefix)
            raise self._fail(self._own(Reason.CANCELLED, f"it failed: {error!r}"), repr(error)) from error
        finally:
            self._signals.explain = self._signals.remind = None
            if self._reported is None:
                self._fail(self._own(Reason.LEFT, "it shut down"), "the averager was shut down")

    async def find_group(self) -> dict[PeerID, Any]:
        """Enter a round, and return what each of its members gathered."""
        while True:
            self._round = await self._join()
            self._enter(Phase.ALLREDUCE)
            self._signals.advance(AveragingStage.RUNNING_ALLREDUCE)
            try:
                return _read_gathered(self._round)
            except ExchangeError as error:
                await self.reject(error.exclusion)

    async def attempt(self, agenda: Agenda) -> RoundReport | None:
        """Average with the group that was found. None if the round is aborted, which leaves the tensors untouched."""
        self._round = round_ = _with_agenda(self._entered(), agenda)
        request, previous = dataclasses.replace(self._request, payload=agenda.payload), self._participant.applied
        self._attempt = attempt = Attempt(self._settings, self._matchmaker, round_, request, self._signals)
        self._log(round_.excluded, f"round {round_.number} goes on without")
        outcome = await attempt.run(self._butterfly, self._traffic, self._check_wanted)
        if attempt.staged_at is not None:
            self._enter(Phase.COMMIT, attempt.staged_at)
        if outcome.commit:
            return self._record(round_, previous)
        self._after_abort(round_, outcome)
        return None

    async def reject(self, culprit: Exclusion) -> None:
        """In place of `attempt`: have the round aborted, since that member's gather data makes no sense here."""
        round_, participant = self._entered(), self._participant
        if culprit.peer_id == self._node.peer_id:
            raise ExchangeError(culprit)
        participant.mark_failed(culprit)
        while participant.outcome is None:
            self._check_wanted()
            await participant.changed.wait()
        self._after_abort(round_, participant.outcome)

    def _entered(self) -> Round:
        if self._round is None or self.phase is Phase.MATCHMAKING or self._attempt:
            raise RuntimeError("each attempt needs a find_group() before it")
        return self._round

    async def _await_turn(self, is_first: Callable[[], bool]) -> None:
        with trio.move_on_after(self._request.timeout):
            while not is_first():
                self._check_wanted()
                await self._participant.changed.wait()
        if not is_first():
            raise self._timed_out()

    async def _join(self) -> Round:
        participant, timeout = self._participant, self._request.timeout
        give_up = (trio.current_time() if self._round else self.started) + timeout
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
        )
        return Join(
            terms,
            self._request.gather,
            since=self.started,
            # Early enough for the coordinator's answer to come before the timeout does.
            deadline=None if give_up == math.inf else give_up - min(1.0, (give_up - now) / 4),
            capacity=self._capacity(),
            seat_key=self._request.seat_key,
            unreachable=tuple(self._failed_lanes.avoided(self._node.pulse.now()).items()),
            comeback=tuple(self._round.mark.nonces) if self._round else (),
            aborted=self._round.number if self._round else 0,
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
        return Capacity(bandwidth, declared is not None, self._settings.auxiliary, rtt, size, yields)

    def _update_join(self) -> None:
        signals, participant, join = self._signals, self._participant, self._participant.join
        if join is None:
            return
        if signals.triggered and self._triggered is None:
            self._triggered = trio.current_time()
        # To the second, or the jitter between two clocks would make every join look new.
        scheduled = trio.current_time() + signals.scheduled_time - self._node.env.wall_time()
        if join.scheduled is not None and abs(scheduled - join.scheduled) < 1:
            scheduled = join.scheduled
        weight = 0.0 if self._triggered is None or self._settings.auxiliary else signals.weight
        excluded = (*self._excluded, *participant.lost)[-MAX_EXCLUSIONS:]
        participant.amend(
            replace(join, triggered=self._triggered, weight=weight, scheduled=scheduled, excluded=excluded)
        )
        if not (participant.waiting and participant.waiting.assembled):
            signals.advance(AveragingStage.LOOKING_FOR_GROUP)
        else:
            signals.advance(AveragingStage.RUNNING_ALLREDUCE if signals.triggered else AveragingStage.AWAITING_TRIGGER)

    def _after_abort(self, round_: Round, outcome: Outcome) -> None:
        participant, silences = self._participant, self._attempt.silences if self._attempt else {}
        named = (*participant.lost, *outcome.excluded)
        self._excluded += named
        self._log(named, f"round {round_.number} was aborted because of")
        self._failed_lanes.on_abort(round_, outcome.excluded, participant.accused, silences, self._node.pulse.now())
        if self._node.peer_id in blame.cut_ends(outcome.excluded):
            self._matchmaker.path.suspect()
        self._signals.release()
        if not self._request.allow_retries or self._attempts == MAX_ATTEMPTS:
            causes = "; ".join(map(str, named)) or "the coordinator changed"
            limit = f"{MAX_ATTEMPTS} attempts" if self._request.allow_retries else "allow_retries=False"
            why = self._own(Reason.CANCELLED, f"it gave up after an aborted round ({limit})")
            raise _EndedError(why, f"the round was aborted ({limit}): {causes}")
        self._attempts += 1
        self._attempt = None
        self._enter(Phase.MATCHMAKING)

    def _check_wanted(self) -> None:
        if self._signals.promised:
            return
        if self._signals.withdrawn or (self._signals.bowing_out and self.phase is Phase.MATCHMAKING):
            raise _EndedError(self._own(Reason.CANCELLED, "it cancelled its step"), "the step was cancelled")
        if self._stopping:
            raise _EndedError(self._own(Reason.LEFT, "it shut down"), "the averager was shut down")

    def _timed_out(self) -> _EndedError:
        why = self._own(Reason.STRAGGLER, "its step timed out before a group was found")
        return _EndedError(why, f"no group within {self._request.timeout:g} s: {self.explain()}")

    def _own(self, reason: Reason, detail: str) -> Exclusion:
        return exclude(self._node.contact, self.phase, reason, detail)

    def _fail(self, why: Exclusion, message: str) -> AllreduceException:
        named = [*self._excluded]
        if self._joined:
            waiting = self._participant.waiting
            named = [*(waiting.missing if waiting else ()), *named, *self._participant.lost]
            self._participant.withdraw(why)
        if why.reason is not Reason.STRAGGLER:
            named.append(why)
        if self.phase is Phase.MATCHMAKING and self._excluded:
            message += "; before that, its round lost " + "; ".join(map(str, self._excluded))
        kind = MatchmakingException if self.phase is Phase.MATCHMAKING else AllreduceException
        self._signals.release()
        return kind(f"averaging {self._prefix!r} failed: {message}", self._report(named, 0))

    def _record(self, round_: Round, previous: RoundMark | None) -> RoundReport:
        missed = 0
        if round_.parent is not None and round_.parent != (previous and previous.id):
            missed = max(1, round_.number - 1 - (previous.number if previous else 0))
        notices = self._participant.take_notices()
        own = notices if missed else []
        if missed and previous and not own:
            own = [self._own(Reason.STALE, f"it was cut off, and missed {missed} of the others' rounds")]
            logger.warning("Averaging %r: this peer is %s", self._prefix, own[0])
        gone = blame.unexplained(round_, previous, self._matchmaker.roster.account_for)
        self.applied = self._report([*gone, *round_.excluded, *own], missed)
        return self.applied

    def _report(self, named: list[Exclusion], missed: int) -> RoundReport:
        self._enter(self.phase)
        seats = self._round.seats if self._round else ()
        report = RoundReport(
            round_id=self._round.id.hex() if self._round else None,
            members=tuple(seat.member.contact.peer_id for seat in seats),
            total_weight=sum(seat.weight for seat in seats),
            attempts=self._attempts,
            missed_rounds=missed,
            seconds=dict(self._seconds),
            bytes_sent=dict(self._traffic.sent),
            bytes_received=dict(self._traffic.received),
            resets=dict(self._traffic.resets),
            excluded=tuple({each.peer_id: each for each in named}.values()),
        )
        self._reported = report
        return report

    def _enter(self, phase: Phase, when: float | None = None) -> None:
        when = trio.current_time() if when is None else when
        self._seconds[self.phase] += when - self._phase_started
        self.phase, self._phase_started = phase, when

    def _log(self, exclusions: tuple[Exclusion, ...], event: str) -> None:
        for each in exclusions:
            if (each.peer_id, each.reason) not in self._logged:
                self._logged.add((each.peer_id, each.reason))
                level = logging.INFO if each.reason in _ORDINARY else logging.WARNING
                who = "this peer, " if each.peer_id == self._node.peer_id else ""
                logger.log(level, "Averaging %r: %s %s%s", self._prefix, event, who, each)

    def _remind(self) -> None:
        """A healthy run is quiet, so three waits are no warning.

        They are the wait for this step's own trigger, a transfer that moves, and the pause that the user set with
        `min_matchmaking_time`, unless newcomers keep prolonging it.
        """
        moved, self._moved = self._moved, self._traffic.total()
        waited, waiting = trio.current_time() - (self._triggered or self.started), self._participant.waiting
        moving = self._attempt and moved < self._moved
        settling = waiting and waiting.settling and waited < 2 * self._settings.min_matchmaking_time
        level = logging.WARNING if self._signals.triggered and not (moving or settling) else logging.INFO
        logger.log(level, "Averaging %r has waited %.0f s: %s", self._prefix, waited, self.explain())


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
    unweighted = {each.peer_id for each in agenda.unweighted}
    seats = [replace(s, weight=0.0) if s.member.contact.peer_id in unweighted else s for s in round_.seats]
    return replace(round_, seats=tuple(seats), excluded=(*round_.excluded, *agenda.unweighted))

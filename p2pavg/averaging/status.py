"""An averager's part of its peer's status. A step leaves one small record; the rest is read when somebody asks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence

import trio
from msgspec.structs import replace

from p2pavg.allreduce.tensors.payload import Payload
from p2pavg.averaging.settings import Settings
from p2pavg.averaging.step import Step
from p2pavg.errors import Reason
from p2pavg.matchmaking.blame import FailedLanes
from p2pavg.matchmaking.matchmaker import Matchmaker
from p2pavg.matchmaking.messages import Member
from p2pavg.matchmaking.report import Exclusion, Phase, RoundReport, exclude
from p2pavg.net.wire import printable
from p2pavg.reminders import MAX_NAMED
from p2pavg.status.messages import MAX_LISTED, AveragerStatus, Difference, Named, StepStatus

STEPS_KEPT = 16
MAX_DIFFERENCES = 4


class StepHistory:
    def __init__(self, settings: Settings, matchmaker: Matchmaker, lanes: FailedLanes, steps: Sequence[Step]) -> None:
        self._settings, self._matchmaker, self._lanes, self._steps = settings, matchmaker, lanes, steps
        self._last_round: RoundReport | None = None  # that was applied
        self._sequenced = False  # it follows another, in the one sequence that its roster has
        self._ended: deque[tuple[float, StepStatus]] = deque(maxlen=STEPS_KEPT)  # each with its start
        self.complete: Callable[[AveragerStatus], AveragerStatus] = lambda status: status  # an optimizer adds its part

    def record(self, step: Step) -> None:
        self._ended.append((step.started, _describe(step)))
        if step.applied and step.round:
            self._last_round, self._sequenced = step.report, step.round.parent is not None

    def status(self, payloads: Sequence[Payload]) -> AveragerStatus:
        settings, matchmaker, step = self._settings, self._matchmaker, self._steps[0] if self._steps else None
        members = {mailbox: entry.member for mailbox, entry in matchmaker.roster.entries.items()}
        avoided = [members[each] for each in self._lanes.avoided(matchmaker.node.pulse.now()) if each in members]
        report = self._last_round or RoundReport()
        status = AveragerStatus(
            prefix=printable(settings.prefix),
            schema=matchmaker.config.schema.digest.hex()[:16],
            tensors=sum(len(each.specs) for each in payloads),
            payload_bytes=sum(each.offsets[-1] for each in payloads),
            kernel=payloads[0].kernel,
            mode="aux" if settings.auxiliary else "node" if matchmaker.member.serves else "client",
            stage=step.signals.stage.name.lower() if step else "idle",
            coordinator=_id(matchmaker.followed.member) if matchmaker.followed else None,
            roster=tuple(map(_id, members.values())),
            differences=self._differences(),
            current=_describe(step) if step else None,
            explanation=printable(step.explain()) if step else "",
            awaited=_name(self._awaited(step), MAX_LISTED) if step else (),
            steps=tuple(replace(each, ago=trio.current_time() - started) for started, each in self._ended),
            last_members=tuple(map(str, report.members)) if self._sequenced else (),
            partners=tuple(map(str, report.bytes_received)),
            no_lane_to=tuple(map(_id, avoided[:MAX_LISTED])),
        )
        return self.complete(status)

    def _awaited(self, step: Step) -> Iterable[Exclusion]:
        followed, waiting = self._matchmaker.followed, self._matchmaker.participant.waiting
        if followed and followed.silence > self._matchmaker.node.peer_timeout / 2:
            detail = f"it coordinates, and has been silent for {followed.silence:.0f} s"
            return [exclude(followed.member.contact, Phase.MATCHMAKING, Reason.UNRESPONSIVE, detail)]
        if waiting:
            return waiting.missing
        _, owing = step.progress()
        return [exclude(each.contact, Phase.ALLREDUCE, Reason.STRAGGLER, "its data is due") for each in owing]

    def _differences(self) -> tuple[Difference, ...]:
        ours, name = self._matchmaker.config.schema, str(self._matchmaker.member)
        peers = self._matchmaker.roster.peers
        others = {p.schema.digest: (p.schema, str(p.member)) for p in peers if p.schema}
        others.pop(ours.digest, None)
        return tuple(
            Difference(schema=digest.hex()[:16], detail=printable(ours.first_difference(name, *other)))
            for digest, other in list(others.items())[:MAX_DIFFERENCES]
        )


def _id(member: Member) -> str:
    return str(member.contact.peer_id)


def _name(exclusions: Iterable[Exclusion], limit: int) -> tuple[Named, ...]:
    distinct = list({each.peer_id: each for each in exclusions}.values())[:limit]
    return tuple(Named(peer_id=str(e.peer_id), name=e.name, reason=e.reason, detail=e.detail) for e in distinct)


def _describe(step: Step) -> StepStatus:
    report, seconds = step.report or RoundReport(), step.seconds
    matchmaking = seconds[Phase.MATCHMAKING]
    untriggered = matchmaking if step.triggered is None else min(step.triggered - step.started, matchmaking)
    return StepStatus(
        ago=trio.current_time() - step.started,
        untriggered=untriggered,
        matchmaking=matchmaking - untriggered,
        allreduce=seconds[Phase.ALLREDUCE],
        commit=seconds[Phase.COMMIT],
        applied=step.applied,
        round_id=report.round_id and report.round_id[:16],
        number=step.round.number if step.round else None,
        size=len(report.members),
        attempts=report.attempts,
        bytes_moved=sum(report.bytes_sent.values()) + sum(report.bytes_received.values()),
        excluded=_name([*step.aborted_by, *report.excluded], MAX_NAMED),
    )

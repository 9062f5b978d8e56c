"""What an epoch tells of itself, and where its time went."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeVar

from p2pavg.matchmaking.report import RoundReport
from p2pavg.run.messages import Advance
from p2pavg.run.metrics import Means
from p2pavg.run.weighing import Weighing

K = TypeVar("K")
N = TypeVar("N", int, float)


@dataclass(frozen=True, kw_only=True)
class EpochReport(RoundReport):
    """The last round of an epoch. Its bytes, seconds and exclusions are those of all the epoch's rounds.

    The first three times are this peer's, and add up to the epoch.
    """

    epoch: int  # that this round completed, counted from 1
    num_peers: int  # the members, without auxiliary ones
    global_batch: int  # the epoch's samples
    compute_seconds: float
    wait_seconds: float  # that the trainer lost waiting for a group, or for a download
    exchange_seconds: float  # that it lost to copies, transfers and outer steps
    hidden_seconds: float = 0.0  # of exchanging, while it computed
    metrics: Mapping[str, float] = field(default_factory=dict)  # means of what peers logged, weighted by samples

    def __str__(self) -> str:
        hidden = f", and {self.hidden_seconds:.2f} s more while computing" if self.hidden_seconds >= 0.005 else ""
        return (
            f"epoch {self.epoch}: {self.num_peers} peer{'' if self.num_peers == 1 else 's'}, "
            f"global batch {self.global_batch}; {self.compute_seconds:.2f} s computing, "
            f"{self.wait_seconds:.2f} s waiting, {self.exchange_seconds:.2f} s exchanging{hidden}"
        )


class Doing(Enum):
    COMPUTING = 0
    WAITING = 1
    EXCHANGING = 2


class Stopwatch:
    """Adds an epoch up, as its rounds land."""

    def __init__(self, now: float) -> None:
        self.report: EpochReport | None = None  # of the last epoch that was closed
        self._doing = Doing.COMPUTING
        self.restart(now)

    def restart(self, now: float) -> None:
        """Drop what has been added."""
        self._since, self._seconds, self._hidden = now, dict.fromkeys(Doing, 0.0), 0.0
        self._drop_rounds()

    def _drop_rounds(self) -> None:
        self._rounds: list[RoundReport] = []
        self._head = b""  # that they have led to
        self._samples, self._metrics = 0, Means()
        self._ended: tuple[int, int] | None = None  # an epoch that isn't closed yet, and its number of peers

    def switch(self, doing: Doing, now: float) -> None:
        if doing is not self._doing:
            self._seconds[self._doing] += now - self._since
            self._doing, self._since = doing, now

    def on_exchange(self, seconds: float, now: float) -> None:
        """An exchange has ended. As much of it as the trainer has spent waiting was lost, and the rest hidden."""
        lost = min(seconds, now - self._since) if self._doing is Doing.WAITING else 0.0
        self._seconds[Doing.WAITING] -= lost
        self._seconds[Doing.EXCHANGING] += lost
        self._hidden += seconds - lost

    def add(self, report: RoundReport, weighing: Weighing, advance: Advance) -> None:
        if advance.parent != self._head:  # the peer has taken another lineage since, as after a rollback
            self._drop_rounds()
        self._head = advance.child.head
        if advance.child.fragment == 0:
            self._ended = advance.child.epoch, weighing.num_peers
        self._rounds.append(report)
        self._samples += weighing.work.samples
        for each in weighing.counted.values():
            self._metrics.add(each.uncounted.samples, each.metrics)

    def close(self, now: float) -> bool:
        """If the rounds that were added have ended an epoch, report on it and begin the next."""
        if self._ended is None:
            return False
        epoch, num_peers = self._ended
        self._seconds[self._doing] += now - self._since
        rounds, seconds = self._rounds, self._seconds
        self.report = EpochReport(
            round_id=rounds[-1].round_id,
            members=rounds[-1].members,
            total_weight=rounds[-1].total_weight,
            attempts=1 + sum(each.attempts - 1 for each in rounds),
            missed_rounds=sum(each.missed_rounds for each in rounds),
            seconds=_total([each.seconds for each in rounds]),
            bytes_sent=_total([each.bytes_sent for each in rounds]),
            bytes_received=_total([each.bytes_received for each in rounds]),
            resets=_total([each.resets for each in rounds]),
            excluded=tuple({(e.peer_id, e.reason): e for each in rounds for e in each.excluded}.values()),
            epoch=epoch,
            num_peers=num_peers,
            global_batch=self._samples,
            compute_seconds=seconds[Doing.COMPUTING],
            wait_seconds=max(seconds[Doing.WAITING], 0.0),
            exchange_seconds=seconds[Doing.EXCHANGING],
            hidden_seconds=self._hidden,
            metrics=self._metrics.result(),
        )
        self.restart(now)
        return True


def _total(parts: Sequence[Mapping[K, N]]) -> dict[K, N]:
    return {key: sum(each.get(key, 0) for each in parts) for key in dict.fromkeys(k for each in parts for k in each)}

"""The last word of each trainer, and whether the run was a success."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from p2pavg.cli.demo.messages import Averaged, CaughtUp, Event, Failed, Stepped, trainer_name


@dataclass
class TrainerRow:
    name: str
    pid: int
    stepped: Stepped | None = None
    averaged: Averaged | CaughtUp | None = None
    failure: str | None = None
    waiting: bool = False  # to be started later
    sacrificed: bool = False  # the demo killed it


class Standings:
    def __init__(self, pids: Sequence[int]) -> None:
        self.replicas = [TrainerRow(trainer_name(rank), pid) for rank, pid in enumerate(pids)]

    def record(self, rank: int, event: Event) -> None:
        replica = self.replicas[rank]
        match event:
            case Stepped():
                replica.stepped = event
            case Averaged() | CaughtUp():
                replica.averaged = event
            case Failed():
                replica.failure = replica.failure or event.reason

    @property
    def stillborn(self) -> bool:
        """The first round waits for every trainer, so it can't begin once one has gone."""
        return any(each.failure for each in self.replicas) and not any(each.averaged for each in self.replicas)

    @property
    def present(self) -> list[TrainerRow]:
        return [each for each in self.replicas if not (each.failure or each.waiting or each.sacrificed)]

    def have_reached(self, round_: int) -> bool:
        return all(each.averaged and each.averaged.round >= round_ for each in self.present)

    @property
    def survivors(self) -> list[Averaged | CaughtUp]:
        return [each.averaged for each in self.present if each.averaged]

    @property
    def identical(self) -> bool:
        return len({each.digest for each in self.survivors}) == 1

    def problem(self) -> str | None:
        problems = [f"{each.name} {each.failure}" for each in self.replicas if each.failure and not each.sacrificed]
        if self.survivors and not self.identical:
            problems.append("the replicas differ")
        return "; ".join(problems) or None

"""What both systems are given, and what may differ. torchft's environment imports this too."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from scripts.benchmarks.quality.tasks import TASKS
from scripts.rig import netns

TASK = TASKS["images"]
TARGET = 0.7  # the held-out loss
PEERS = 4
STEP_SECONDS = 0.1
VALUES = 6_250_496  # 25 MB, of which the task's model is a few, and the rest ballast
RTT_MS = 80


class Link(NamedTuple):
    down_mbit: float
    up_mbit: float
    at_once: int  # how many races on such links two cores can keep up with


LINKS = {"even": Link(100, 100, at_once=3), "asymmetric": Link(100, 10, at_once=7)}


@dataclass(frozen=True)
class Settings:
    """For a run of any length."""

    system: str  # "p2pavg" or "torchft"
    epochs: int
    fragments: int = 1
    overlap: float = 0  # as a share of the steps between two fragments
    rate: float = 1  # of the outer Nesterov SGD
    momentum: float | None = None  # None is p2pavg's default rule, which torchft's user can set by hand
    alpha: float = 0
    bits: int = 32  # torchft's 8 need a GPU, so it gets a quarter of the values, and no rounding

    def plan(self, steps: float) -> "Plan":
        """Of about that many steps."""
        interval = max(round(steps / (self.epochs * self.fragments)), 1)
        return Plan(self, interval, max(round(steps / interval), 1) * interval)


@dataclass(frozen=True)
class Plan:
    settings: Settings
    interval: int  # the steps between two fragments
    steps: int

    @property
    def inner_steps(self) -> int:
        return self.interval * self.settings.fragments

    @property
    def overlap_steps(self) -> int:
        is_ours = self.settings.system == "p2pavg"
        most = self.inner_steps // max(self.settings.fragments, 2) if is_ours else self.interval - 1
        return min(round(self.settings.overlap * self.interval), most)

    @property
    def landings(self) -> range:
        """At the end of an interval p2pavg launches a fragment, and torchft lands one."""
        delay = self.overlap_steps if self.settings.system == "p2pavg" else 0
        return range(self.interval + delay, self.steps + 1, self.interval)

    @property
    def round_bytes(self) -> float:
        return VALUES * self.settings.bits / 8 / self.settings.fragments

    def momentum(self, number: int) -> float:
        """In that round, from 0. The rule is that of docs/tuning.md, and a race checks p2pavg against it."""
        if self.settings.momentum is not None:
            return self.settings.momentum
        epoch = number // self.settings.fragments + 1
        return 0.9 * (1 - 1 / PEERS) * epoch / (epoch + 5) * min(self.inner_steps / 16, 1) ** 0.5


class Job(NamedTuple):
    """For the peers of one race."""

    plan: Plan
    hosts: list[netns.Host]
    start: torch.Tensor
    examples: Path
    delay: float  # seconds after the first race's start


class Landing(NamedTuple):
    """What a peer tells after each, and after its last step."""

    step: int
    seconds: float
    computing: float  # of those
    values: list[float]  # the fragment's shared ones, or at the end the whole model
    is_end: bool = False

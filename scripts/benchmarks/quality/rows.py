"""What is compared, and what each comparison must show."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from scripts.benchmarks.quality.batched import Recipe

METHODS = ("alone", "every step", "paper", "default")
BEHIND_PAPER, OF_THE_GAP, BROKEN_COST, GUARD_COST = 0.01, 0.5, 0.05, 0.01
STEPS = 600
_SAMPLE = (  # peers, steps, epochs, and whether it streams
    (2, STEPS, 6, False),
    (2, STEPS, 25, True),
    (2, STEPS, 100, False),
    (4, STEPS, 6, True),
    (4, STEPS, 25, False),
    (4, STEPS, 100, True),
    (8, STEPS, 12, True),
    (8, 3 * STEPS, 100, False),
)
_GUARDED_EPOCHS = 25
_BROKEN = {
    "sends 10 times its update": {"last": "large"},
    "sends noise of that size": {"last": "noise"},
    "climbs its loss under AdamW": {"last": "climbs"},
    "does so after a third of the run": {"last": "climbs", "climbs_from": STEPS // 3},
    "climbs its loss under SGD": {"last": "climbs", "inner": "SGD"},
}
_HONEST = {"has another kind of data": {"last": "other data"}, "has a quarter of the batch": {"last": "small batch"}}


class Score(NamedTuple):
    """Of all seeds of a recipe."""

    loss: float  # the mean
    other_loss: float  # on the other kind of data
    named: list[set[int]]


Scores = Callable[[Recipe], Score]


@dataclass(frozen=True)
class Comparison:
    task: str
    peers: int
    steps: int
    epochs: int
    streams: bool
    losses: dict[str, float]  # for each method

    @property
    def gap_closed(self) -> float:
        return (self.losses["alone"] - self.losses["default"]) / (self.losses["alone"] - self.losses["every step"])

    @property
    def misses(self) -> list[str]:
        default = self.losses["default"]
        targets = {
            "no better than one machine": default < self.losses["alone"],
            "behind the paper's": default <= (1 + BEHIND_PAPER) * self.losses["paper"],
        }
        return [miss for miss, holds in targets.items() if not holds]


@dataclass(frozen=True)
class Trial:
    """One of four peers differs."""

    task: str
    streams: bool
    last_peer: str
    is_broken: bool
    reference: float  # the other three alone if it is broken, and otherwise all four with no guards
    loss: float
    other_change: float | None  # in the loss on its own kind of data
    named: list[list[int]]  # for each seed

    @property
    def change(self) -> float:
        return self.loss / self.reference - 1

    @property
    def misses(self) -> list[str]:
        changes = max(abs(self.change), abs(self.other_change or 0))
        targets = {
            "the loss": self.change <= BROKEN_COST if self.is_broken else changes < GUARD_COST,
            "the names": all(each == ([3] if self.is_broken else []) for each in self.named),
        }
        return [miss for miss, holds in targets.items() if not holds]


def comparisons(task: str, score: Scores) -> Iterator[Comparison]:
    for peers, steps, epochs, streams in _SAMPLE:
        default = Recipe(task, peers, steps, inner_steps=steps // epochs, streams=streams)
        baselines = (Recipe(task, count, steps, "every step") for count in (1, peers))
        losses = [score(each).loss for each in (*baselines, replace(default, method="paper"), default)]
        yield Comparison(task, peers, steps, epochs, streams, dict(zip(METHODS, losses, strict=True)))


def trials(task: str, score: Scores) -> Iterator[Trial]:
    for streams in (False, True):
        usual = Recipe(task, 4, STEPS, inner_steps=STEPS // _GUARDED_EPOCHS, streams=streams)
        for title, changes in (_BROKEN | _HONEST).items():
            recipe, is_broken = replace(usual, **changes), title in _BROKEN
            reference = score(
                replace(recipe, peers=3, last="", climbs_from=0) if is_broken else replace(recipe, guarded=False)
            )
            found = score(recipe)
            other = found.other_loss / reference.other_loss - 1 if recipe.last == "other data" else None
            yield Trial(task, streams, title, is_broken, reference.loss, found.loss, other, [*map(sorted, found.named)])

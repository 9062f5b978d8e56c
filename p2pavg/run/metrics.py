"""The numbers that a trainer logs, such as its loss: the latest for observers, and their means for the next round."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Mapping
from typing import SupportsFloat

from p2pavg.arguments import to_metrics

MAX_METRICS = 32
MAX_NAME_BYTES = 64


def check_metrics(metrics: Mapping[str, SupportsFloat], known: Collection[str]) -> dict[str, float]:
    """`known` are the names that were logged before."""
    checked = to_metrics(metrics)
    if long := [name for name in checked if len(name.encode()) > MAX_NAME_BYTES]:
        raise ValueError(f"a metric's name may have {MAX_NAME_BYTES} bytes, and {reprlib.repr(long[0])} has more")
    if len({*known, *checked}) > MAX_METRICS:
        raise ValueError(f"an optimizer publishes at most {MAX_METRICS} different metrics")
    return checked


class Means:
    """Weighted means by name. A NaN or an infinity shows in them: a loss that diverged is worth seeing."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, float]] = {}  # of weights, and of weighted values

    def add(self, weight: float, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items() if weight else ():
            self._merge(name, weight, weight * value)

    def _merge(self, name: str, weight: float, total: float) -> None:
        if name in self._sums or len(self._sums) < MAX_METRICS:
            before = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = before[0] + weight, before[1] + total

    def absorb(self, other: Means) -> None:
        for name, sums in other._sums.items():
            self._merge(name, *sums)

    def result(self) -> dict[str, float]:
        return {name: total / weight for name, (weight, total) in sorted(self._sums.items())}


class MetricLog:
    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._open, self._sent = Means(), Means()

    def add(self, metrics: Mapping[str, float]) -> None:
        self.latest = {**self.latest, **metrics}
        self._open.add(1, metrics)

    def send(self) -> dict[str, float]:
        """The means of all that no round has counted."""
        self._sent.absorb(self._open)
        self._open = Means()
        return self._sent.result()

    def clear(self) -> None:
        """They were of a model that has been replaced."""
        self.latest, self._open, self._sent = {}, Means(), Means()

    def on_commit(self) -> None:
        self._sent = Means()

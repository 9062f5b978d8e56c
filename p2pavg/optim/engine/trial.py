"""Finds out, on twins, which of an optimizer's tensors are copies of the weights, whatever their names and values.

Two twins take the same steps, from weights that are some way apart. A *copy* is a kind of tensor that ends as far apart
as the weights began: a master, a slow or averaged weight, an anchor. Momentum ends the same in both.

What an optimizer makes in its first step parts by itself. What it has made before is parted by hand, if that keeps the
weights apart. An optimizer *undoes* a write if its weights still go back, though its copies were moved with them.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch

from p2pavg.optim.engine.holdings import Holdings, Kind, kinds_in, nested, of_kinds, survey
from p2pavg.optim.engine.twin import Build, Twin
from p2pavg.optim.replica.torch_optimizers import restart_counts, set_mode
from p2pavg.optim.site.tensors import as_real

STEPS = 24  # more than Lookahead's usual periods
RATE = 1e-3  # small beside the gap, which is about 2 for each weight. A schedule may begin at 0
CLOSE, FAR = 0.05, 0.25  # as shares of the gap
_WEIGHTS: Kind = ()


class Findings(NamedTuple):
    copies: frozenset[Kind]
    statistics: frozenset[Kind]  # the other kinds that its steps change
    remakes_state: bool  # if `state` is cleared
    undoes: bool = False


def _square(tensors: Iterable[torch.Tensor]) -> float:
    return sum(float(as_real(each).double().square().sum()) for each in tensors)


def _with_weights(holdings: Holdings, parameter: torch.Tensor) -> list[tuple[Kind, torch.Tensor]]:
    return [(_WEIGHTS, parameter.detach()), *holdings[parameter]]


class _Pair:
    """Two twins, after their steps. `parted` are the kinds that were moved with the weights."""

    def __init__(self, optimizer: Any, parted: frozenset[Kind], build: Build, *, cleared: bool) -> None:
        self._twins = [Twin(optimizer, build) for _ in range(2)]
        for twin, sign in zip(self._twins, (1, -1), strict=True):
            with twin.fenced():
                _start_anew(twin.optimizer, cleared=cleared)
                holdings = survey(twin.optimizer)
                self.given, self._half_gap = kinds_in(holdings), twin.noise()
                _move(twin, parted, [sign * each for each in self._half_gap])
                before = [(each, each.values.clone()) for held in holdings.values() for each in held]
                for _ in range(STEPS):
                    twin.step()
                after = {each.values.data_ptr() for held in survey(twin.optimizer).values() for each in held}
                changed = (
                    each
                    for each, old in before
                    if not torch.equal(each.values, old) or each.values.data_ptr() not in after
                )
                self.changed = frozenset(each.kind for each in changed)
        self.misses = self._measure(2)

    def _measure(self, times: float | None) -> dict[Kind, float]:
        """How far each kind is from being that many half gaps apart, or as the weights are, as a share of the gap."""
        errors: dict[Kind, float] = defaultdict(float)
        sizes: dict[Kind, float] = defaultdict(float)
        first, second = self._twins
        ours, theirs = survey(first.optimizer), survey(second.optimizer)
        for one, other, half in zip(first.parameters, second.parameters, self._half_gap, strict=True):
            gap = (one - other).detach() if times is None else times * half
            for (kind, a), (_, b) in zip(_with_weights(ours, one), _with_weights(theirs, other), strict=True):
                errors[kind] += _square([a - b - gap])
                sizes[kind] += _square([gap if times is None else 2 * half])
        return {kind: (errors[kind] / size) ** 0.5 for kind, size in sizes.items() if size}

    @property
    def miss(self) -> float:
        return self.misses[_WEIGHTS]

    def parted(self) -> set[Kind]:
        """The kinds that are as far apart as the weights began, or have ended."""
        misses = (*self.misses.items(), *self._measure(None).items())
        return {kind for kind, miss in misses if miss < FAR} - {_WEIGHTS}

    def undoes(self, copies: frozenset[Kind]) -> bool:
        """Whether the weights have come together, or part again once they are brought together.

        One that only projects its weights, say onto a sphere, does neither.
        """
        if self._measure(0)[_WEIGHTS] < FAR:
            return True
        first, second = self._twins
        moves = [(a - b).detach() for a, b in zip(first.parameters, second.parameters, strict=True)]
        _move(second, copies, moves)
        for twin in self._twins:
            with twin.fenced():
                for _ in range(STEPS):
                    twin.step()
        return self._measure(2)[_WEIGHTS] < 2 * FAR


def _start_anew(optimizer: Any, *, cleared: bool) -> None:
    set_mode(optimizer, "train")
    for each in nested(optimizer):
        if cleared:
            each.state.clear()
        for group in each.param_groups:
            group.update(
                {key: value for key, value in (("lr", RATE), ("weight_decay", 0.0)) if group.get(key) is not None}
            )
    restart_counts(nested(optimizer))


def _move(twin: Twin, kinds: frozenset[Kind], moves: list[torch.Tensor]) -> None:
    holdings = survey(twin.optimizer)
    for parameter, move in zip(twin.parameters, moves, strict=True):
        for each in (parameter.detach(), *of_kinds(holdings, parameter, kinds)):
            each.add_(move)


def _find(
    optimizer: Any, doubtful: Collection[Kind], lookalikes: frozenset[Kind], build: Build, *, cleared: bool
) -> Findings:
    def attempt(parted: frozenset[Kind]) -> _Pair:
        return _Pair(optimizer, parted, build, cleared=cleared)

    parted, pair = frozenset[Kind](), attempt(frozenset())
    statistics = frozenset(pair.misses) - (frozenset(pair.given) - pair.changed) - {_WEIGHTS}
    if unmoved := lookalikes - statistics:  # such as slow weights whose turn is still to come
        parted, pair = unmoved, attempt(unmoved)
    while pair.miss > CLOSE:
        better = {}
        for kind in (each for each in pair.given if each in doubtful and each not in parted):
            with contextlib.suppress(Exception):  # a second moment mayn't be negative
                other = attempt(parted | {kind})
                if other.miss < pair.miss - CLOSE / 2 and other.misses[kind] < other.miss + FAR:
                    better[kind] = other
        if not better:
            break
        kind = min(better, key=lambda each: better[each].miss)
        parted, pair = parted | {kind}, better[kind]
    copies = parted | pair.parted()
    return Findings(copies, statistics - copies, cleared, pair.undoes(copies))


def try_out(optimizer: Any, doubtful: Collection[Kind], lookalikes: frozenset[Kind]) -> Findings | None:
    """None if no twin of it will step. Of the `doubtful` kinds, `lookalikes` were like the weights at the start."""
    for shrunk, steps_all, cleared in itertools.product((False, True), (False, True), (True, False)):
        with (
            contextlib.suppress(Exception),
            warnings.catch_warnings(action="ignore"),
            torch.inference_mode(False),
            torch.compiler.set_stance("force_eager"),
        ):
            return _find(optimizer, doubtful, lookalikes, Build(shrunk, steps_all), cleared=cleared)
    return None

"""The step that a round's mean gives the shared parameters, for one fragment.

`prepare` runs on a worker thread and changes nothing. `land` gives the new values, and `settle` makes sure that the
parameters and the optimizer's state have them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from p2pavg._native import Coded
from p2pavg.internals.torch import note_step
from p2pavg.optim.replica import exact_sgd, outer_rule
from p2pavg.optim.replica.exact_sgd import BUFFER, as_dense
from p2pavg.optim.replica.fragments import lay_out
from p2pavg.optim.site.shards import Fragment, Piece
from p2pavg.run import masks
from p2pavg.run.events import Mean
from p2pavg.run.messages import Advance

# Each value's step depends on that value's own state and the count of steps alone, and no state is the same as zeros.
# Each has at most so many kinds of such state, and one more with `amsgrad`.
_ELEMENTWISE = {"SGD": 1, "Adam": 2, "AdamW": 2, "Adamax": 2, "RAdam": 2, "RMSprop": 3, "Adagrad": 1, "Adadelta": 2}
COUNT = "step"
SLICE_VALUES = 1 << 17
_Settings = dict[int, dict[str, Any]]  # each parameter's group, by the parameter's id


def is_elementwise(optimizer: torch.optim.Optimizer) -> bool:
    known = any(type(optimizer) is getattr(torch.optim, name) for name in _ELEMENTWISE)
    return known and not any(group.get("dampening") for group in optimizer.param_groups)


def count_kinds(optimizer: torch.optim.Optimizer) -> int:
    return _ELEMENTWISE[type(optimizer).__name__] + any(group.get("amsgrad") for group in optimizer.param_groups)


def _like(parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """With its strides too, which fused kernels take for granted."""
    if gradient.stride() == parameter.stride():
        return gradient.to(parameter.device, parameter.dtype)
    return torch.empty_like(parameter, requires_grad=False).copy_(gradient)


class DirectStep:
    """The optimizer itself steps, when the fragment lands. The fragments are whole tensors."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, shared: Sequence[torch.Tensor], fragments: Sequence[Fragment]
    ) -> None:
        self._optimizer, self._shared, self._fragments = optimizer, shared, fragments

    @property
    def is_settled(self) -> bool:
        return True

    def read_settings(self) -> None:
        """The optimizer reads them as it steps."""

    def prepare(self, advance: Advance, mean: Mean) -> None:
        """Any optimizer's step may change its attributes, so it can't be taken ahead of time."""

    def land(self, advance: Advance, mean: Mean) -> Sequence[torch.Tensor]:
        """The unused parameters get no gradient, as in torch, so weight decay leaves them alone."""
        outer_rule.set_momentum(self._optimizer.param_groups, advance.momentum)
        parameters = [self._shared[piece.parameter] for piece in self._fragments[advance.fragment]]
        own = [parameter.grad for parameter in parameters]
        try:
            for index, (parameter, gradient) in enumerate(zip(parameters, mean, strict=True)):
                parameter.grad = None if masks.has(advance.unused, index) else _like(parameter, gradient)
            exact_sgd.step(self._optimizer)
        finally:
            for parameter, kept in zip(parameters, own, strict=True):
                parameter.grad = kept
        return [parameter.detach() for parameter in parameters]

    def settle(self) -> None:
        """`land` has done it."""


class AheadStep(DirectStep, ABC):
    """An elementwise optimizer's step is taken twice, which saves a copy of its state.

    Ahead of the landing it gives the model's new values, and behind it the parameters' and the state's. Without room
    for those `values` it is taken once, at the landing.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        shared: Sequence[torch.Tensor],
        fragments: Sequence[Fragment],
        values: Sequence[Sequence[torch.Tensor]] | None,
    ) -> None:
        super().__init__(optimizer, shared, fragments)
        self._values, self._settings = values, _Settings()
        self._landed: tuple[int, Mean, _Settings] | None = None  # a step that is still to be kept

    @property
    def is_settled(self) -> bool:
        return self._landed is None

    def read_settings(self) -> None:
        """At the launch, so that a scheduler's change has the same effect whenever the round ends."""
        copies = [dict(group) for group in self._optimizer.param_groups]
        self._settings = {id(parameter): group for group in copies for parameter in group["params"]}
        note_step(self._optimizer)

    def prepare(self, advance: Advance, mean: Mean) -> None:
        outer_rule.set_momentum(self._settings.values(), advance.momentum)
        if self._values:
            self._foresee(advance.fragment, mean, self._values[advance.fragment])

    def land(self, advance: Advance, mean: Mean) -> Sequence[torch.Tensor]:
        """`mean` must stay as it is until `settle`."""
        outer_rule.set_momentum(self._optimizer.param_groups, advance.momentum)
        if self._values:
            self._landed = advance.fragment, mean, self._settings
            return self._values[advance.fragment]
        self._take(advance.fragment, mean, self._settings)
        return [piece.of(self._shared[piece.parameter].detach()) for piece in self._fragments[advance.fragment]]

    def settle(self) -> None:
        if self._landed:
            self._take(*self._landed)
            self._landed = None

    @abstractmethod
    def _foresee(self, fragment: int, mean: Mean, into: Sequence[torch.Tensor]) -> None: ...

    @abstractmethod
    def _take(self, fragment: int, mean: Mean, settings: _Settings) -> None: ...


class SgdStep(AheadStep):
    """Each is one native pass, which also decodes a mean that is still staged.

    An empty piece makes the buffer too, so that all ranks of a site have the same state.
    """

    def _foresee(self, fragment: int, mean: Mean, into: Sequence[torch.Tensor]) -> None:
        triples = zip(self._fragments[fragment], mean, into, strict=True)
        exact_sgd.take(
            [self._describe(piece, each, self._settings)._replace(new_values=new) for piece, each, new in triples]
        )

    def _take(self, fragment: int, mean: Mean, settings: _Settings) -> None:
        steps = []
        for piece, gradient in zip(self._fragments[fragment], mean, strict=True):
            step, parameter = self._describe(piece, gradient, settings), self._shared[piece.parameter]
            if exact_sgd.keeps_buffer(step.group):
                state = self._optimizer.state[parameter]
                buffer = state.get(BUFFER)
                state[BUFFER] = torch.zeros_like(parameter) if buffer is None else as_dense(buffer, parameter)
                step = step._replace(new_buffer=piece.of(state[BUFFER]))
            steps.append(step)
        exact_sgd.take(steps)

    def _describe(self, piece: Piece, gradient: torch.Tensor | Coded, settings: _Settings) -> exact_sgd.Step:
        parameter = self._shared[piece.parameter]
        values, buffer = piece.of(parameter.detach()), self._optimizer.state.get(parameter, {}).get(BUFFER)
        buffer = None if buffer is None else as_dense(piece.of(buffer), parameter)
        gradient = gradient if isinstance(gradient, Coded) else as_dense(gradient, parameter)
        return exact_sgd.Step(settings[id(parameter)], values, gradient, buffer, values, None)


class SlicedStep(AheadStep):
    """A stand-in for the optimizer steps copies, a slice at a time."""

    def _foresee(self, fragment: int, mean: Mean, into: Sequence[torch.Tensor]) -> None:
        for piece, gradient, new in zip(self._fragments[fragment], mean, into, strict=True):
            for part, values, _ in self._step(piece, gradient, self._settings):
                new.view(-1)[part.start - piece.start : part.stop - piece.start] = values

    def _take(self, fragment: int, mean: Mean, settings: _Settings) -> None:
        later = {piece.parameter for each in self._fragments[fragment + 1 :] for piece in each}
        for piece, gradient in zip(self._fragments[fragment], mean, strict=True):
            for part, values, state in self._step(piece, gradient, settings):
                self._keep(part, values, state, is_last=piece.parameter not in later and part.stop == piece.stop)

    def _step(
        self, piece: Piece, gradient: torch.Tensor, settings: _Settings
    ) -> Iterator[tuple[Piece, torch.Tensor, dict[str, torch.Tensor]]]:
        """Each slice of the piece, with flat copies of its values and its state after the step.

        An empty piece has one too, so that all ranks of a site have the same kinds of state, and the same counts.
        """
        parameter, stand_in = self._shared[piece.parameter], object.__new__(type(self._optimizer))
        group = {**settings[id(parameter)], "params": []}
        stand_in.__setstate__({"defaults": dict(self._optimizer.defaults), "state": {}, "param_groups": [group]})
        old = {key: each for key, each in self._optimizer.state.get(parameter, {}).items() if each is not None}
        old = {key: each if key == COUNT else each.reshape(-1) for key, each in old.items()}
        for start in range(piece.start, piece.stop, SLICE_VALUES) or [piece.start]:
            stop = min(start + SLICE_VALUES, piece.stop)
            values = parameter.detach().view(-1)[start:stop].clone()
            values.grad = gradient.reshape(-1)[start - piece.start : stop - piece.start]
            state = {key: (each if key == COUNT else each[start:stop]).clone() for key, each in old.items()}
            group["params"], stand_in.state = [values], defaultdict(dict, {values: state})
            exact_sgd.step(stand_in)
            yield piece._replace(start=start, stop=stop), values.detach(), state

    def _keep(self, part: Piece, values: torch.Tensor, new_state: dict[str, torch.Tensor], *, is_last: bool) -> None:
        parameter = self._shared[part.parameter]
        parameter.detach().view(-1)[part.start : part.stop] = values
        for key, new in new_state.items():
            state = self._optimizer.state[parameter]
            if state.get(key) is None:
                state[key] = torch.zeros_like(new if key == COUNT else parameter)
            if key != COUNT:
                state[key] = state[key].contiguous()
                state[key].view(-1)[part.start : part.stop] = new
            elif is_last:  # until then the parameter's other values still need the old count
                state[key] = new


def make_ahead_step(
    optimizer: torch.optim.Optimizer,
    shared: Sequence[torch.Tensor],
    fragments: Sequence[Fragment],
    model: Sequence[torch.Tensor],
) -> AheadStep:
    """A model in host memory is written by the trainer's thread, which takes about as long as SGD's whole step."""
    kind = SgdStep if exact_sgd.is_sgd(optimizer) and all(map(exact_sgd.is_native, shared)) else SlicedStep
    if kind is SgdStep and all(each.is_cpu for each in model):
        return SgdStep(optimizer, shared, fragments, None)
    return kind(optimizer, shared, fragments, lay_out(fragments, shared, pinned=any(each.is_cuda for each in model)))

"""What the inner optimizer's state needs when the model is given other values.

1. Its copies of the weights move as far as the weights do, so that it takes the steps that it would have, from there.
   Nothing else changes, and nothing at all where a weight stays as it was.
2. `trial.py` says which tensors are copies. Where it can't, they are those that look like the weights.
3. An optimizer that undoes a write all the same is refused.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from p2pavg.optim.engine.holdings import Holdings, Kind, kinds_in, nested, of_kinds, survey
from p2pavg.optim.engine.trial import Findings, try_out
from p2pavg.optim.replica.combined import members_of
from p2pavg.optim.replica.torch_optimizers import parameters_of, restart_counts
from p2pavg.optim.site.tensors import (
    SAMPLE_VALUES,
    are_finite,
    as_real,
    fingerprint,
    is_plain,
    is_sharded,
    local_part,
    tensors_in,
)

ALIKE = 0.1  # the most distance from the weights, as a share of their spread
_FOLLOWER = "_p2pavg_follower"
_TORCHS = tuple(
    each for each in vars(torch.optim).values() if isinstance(each, type) and each is not torch.optim.Optimizer
)
# What needs no trial: the first in any optimizer, and the second in torch's own and their subclasses.
_MOMENTS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step"}
_TORCHS_STATISTICS = {
    *("momentum_buffer", "square_avg", "grad_avg", "acc_delta", "sum", "exp_inf", "mu_product", "prev", "step_size"),
    *("variance", "row_var", "col_var", "eta", "mu"),
}


class _Write(NamedTuple):
    """With a sample of the values."""

    parameter: torch.Tensor
    old: torch.Tensor
    new: torch.Tensor


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return as_real(tensor.detach().flatten()[:: tensor.numel() // SAMPLE_VALUES + 1]).to(torch.float32, copy=True)


def _are_same(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """But for the rounding of an outer step, which even a lone peer's weights get."""
    unit = torch.finfo(torch.promote_types(before.dtype, torch.float32)).eps
    return (after - before).abs() <= torch.nan_to_num(2 * unit * before.abs().max(), posinf=0)


def _lookalikes(holdings: Holdings, known: frozenset[Kind] = frozenset()) -> frozenset[Kind]:
    """With those that are `known` and have a NaN by now."""
    distances: dict[Kind, float] = defaultdict(float)
    spreads: dict[Kind, float] = defaultdict(float)
    for parameter, held in holdings.items():
        for kind, values in held:
            if values.numel() and values.is_complex() == parameter.is_complex():
                weights = _sample(local_part(parameter)).cpu()
                distances[kind] += float((_sample(values).cpu() - weights).square().sum())
                spreads[kind] += float((weights - weights.mean()).square().sum())
    alike = (kind for kind, spread in spreads.items() if distances[kind] < ALIKE**2 * spread)
    return frozenset(alike) | {kind for kind in known if not math.isfinite(distances[kind])}


class Follower:
    """Keeps one optimizer at the model's weights."""

    def __init__(self, optimizer: Any, *, is_written: bool = True) -> None:
        """Not `is_written` is one that steps on the peers' mean, and whose state is downloaded with the weights."""
        self._is_written = is_written
        self._optimizer, self._is_torchs, wrapped = optimizer, type(optimizer) in _TORCHS, nested(optimizer)
        self._known = _MOMENTS | (_TORCHS_STATISTICS if any(isinstance(each, _TORCHS) for each in wrapped) else set())
        has_state = any(state for each in wrapped for state in each.state.values() if isinstance(state, dict))
        self._findings = Findings(frozenset(), frozenset(), remakes_state=not has_state)
        self._first_lookalikes = frozenset() if self._is_torchs else _lookalikes(survey(optimizer))
        self._holdings: Holdings | None = None
        self._seen: set[Kind] = set()
        self._was_tried = False
        self._is_proven, self._has_stepped = self._is_torchs, False  # the former, to keep what is written or not
        self._write: _Write | None = None  # since the last step, unless it is proven
        vars(optimizer)[_FOLLOWER] = self

    def forget(self) -> None:
        """The trainer may have replaced its tensors."""
        self._holdings = None

    def _look(self) -> Holdings:
        """Raises ValueError."""
        if self._is_torchs and not isinstance(self._optimizer, torch.optim.ASGD):
            return {}
        if self._holdings is None:
            holdings = survey(self._optimizer)
            unknown = {kind for kind in kinds_in(holdings) if kind[-1] not in self._known}
            if unknown - self._seen and (
                findings := try_out(self._optimizer, unknown, self._first_lookalikes & unknown)
            ):
                self._findings, self._is_proven, self._was_tried = findings, True, True
            elif unknown and not self._was_tried:
                copies = (self._first_lookalikes | _lookalikes(holdings, self._findings.copies)) & unknown
                self._findings = self._findings._replace(copies=copies)
            self._holdings, self._seen = holdings, self._seen | unknown
        if self._findings.undoes and self._is_written:
            raise ValueError(
                f"the inner optimizer can't be {type(self._optimizer).__name__}: it works out the weights from state "
                "that p2pavg can't move, so its next step would undo every average. Choose another, or keep its copy "
                "of each parameter as a tensor in optimizer.state[parameter]"
            )
        return self._holdings

    def after_step(self) -> None:
        """Raises ValueError."""
        write, self._write, self._holdings = self._write, None, None
        if write and (_sample(write.parameter) - write.old).norm() < (write.new - write.old).norm() / 2:
            self._findings, self._is_proven = (
                self._findings._replace(undoes=self._moves_by_itself(write.parameter)),
                True,
            )
        if not self._has_stepped or self._findings.undoes:
            self._has_stepped = True
            self._look()

    @torch.no_grad()
    def _moves_by_itself(self, parameter: torch.Tensor) -> bool:
        """A large step may lead back too. One with no rate and no gradient doesn't."""
        groups, parameters = self._optimizer.param_groups, parameters_of(self._optimizer)
        rates, gradients, kept = (
            [each.get("lr") for each in groups],
            [each.grad for each in parameters],
            parameter.clone(),
        )
        try:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate and 0 * rate
            for each in parameters:
                each.grad = torch.zeros_like(each) if each.requires_grad else None
            with self.around_write(parameter):
                parameter.add_(1 + kept.abs())
            moved = _sample(parameter)
            with contextlib.suppress(Exception):  # it may need a closure, or a rate
                self._optimizer.step()
            return bool((_sample(parameter) - _sample(kept)).norm() < (moved - _sample(kept)).norm() / 4)
        finally:
            with self.around_write(parameter):
                parameter.copy_(kept)
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
            for each, gradient in zip(parameters, gradients, strict=True):
                each.grad = gradient
            self._write = None

    @contextlib.contextmanager
    def around_write(self, parameter: torch.Tensor, *, after_load: bool = False) -> Iterator[None]:
        """`after_load`, a copy may be from the checkpoint that the model is only now given."""
        copies, own = of_kinds(holdings := self._look(), parameter, self._findings.copies), local_part(parameter)
        watches = parameter in holdings and not (self._is_proven or self._write or is_sharded(parameter))
        old = own.clone() if copies or watches else own
        yield
        for each in copies if own.numel() else ():
            before, after = old.to(each.device), own.to(each.device)
            if not after_load or (each - before).norm() <= (each - after).norm():
                offset = torch.nan_to_num(each - before.to(each.dtype), nan=0, posinf=0, neginf=0)
                each.copy_(torch.where(_are_same(before, after), each, after + offset))
        if watches and not torch.equal(_sample(old), _sample(own)):
            self._write = _Write(parameter, _sample(old), _sample(own))

    def after_download(self, *, has_stepped: bool) -> None:
        """For one that isn't written: copies that its `state_dict` lacks haven't come. Raises ValueError."""
        self.forget()
        copies = [one for each in self._look() for one in of_kinds(self._look(), each, self._findings.copies)]
        saved = [each for each in tensors_in(self._optimizer.state_dict() if copies else ()) if is_plain(each)]
        places, values = {each.untyped_storage().data_ptr() for each in saved}, {fingerprint([each]) for each in saved}
        if any(
            each.untyped_storage().data_ptr() not in places and fingerprint([each]) not in values for each in copies
        ):
            if has_stepped:
                raise ValueError(
                    f"this peer can't join with {type(self._optimizer).__name__}, whose state_dict lacks its copy of "
                    "the weights. Keep that in optimizer.state[parameter], or pass use_local_updates=True"
                )
            self._level()

    def level_modes(self) -> None:
        """A schedule-free optimizer's `eval` and `train` move the weights by their distance from its copies."""
        if hasattr(self._optimizer, "eval"):
            self._level()

    def _level(self) -> None:
        """Make its copies the weights."""
        for parameter in (holdings := self._look()):
            for each in of_kinds(holdings, parameter, self._findings.copies):
                each.copy_(local_part(parameter))

    def reset(self) -> None:
        """As if it had just been made, at the model's weights and with the present rates."""
        self.forget()
        self._look()
        optimizers, (copies, statistics, remakes_state, _) = nested(self._optimizer), self._findings
        for each in optimizers:
            if isinstance(each, torch.optim.Adagrad):  # whose state only the constructor makes, in some releases
                for state in each.state.values():
                    state["sum"].fill_(each.defaults["initial_accumulator_value"])
            elif remakes_state or type(each) in _TORCHS:
                each.state.clear()
            for state in (state for state in each.state.values() if isinstance(state, dict) and "step" in state):
                state["step"] *= 0
            for tensor in tensors_in(each.state):
                if not are_finite([local_part(tensor)]):
                    local_part(tensor).zero_()
        restart_counts(optimizers)
        self.forget()
        for kind, values in (each for held in self._look().values() for each in held):
            if kind not in copies and (kind in statistics or kind[-1] in _MOMENTS or not are_finite([values])):
                values.zero_()
        self._level()


def reset_state(inner: torch.optim.Optimizer) -> None:
    for each in members_of(inner):
        vars(each)[_FOLLOWER].reset()

"""Several optimizers that share the parameters out, as Muon and AdamW do, in the form of one."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch

from p2pavg.internals import torch as internals

# In a group, what a `state_dict` has no other place for. A tuple is one item to torch.distributed.checkpoint.
_WHOLE, _REST = "p2pavg_whole", "p2pavg_rest"


def group_sizes(groups: Sequence[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def standard_state_dict(optimizer: Any) -> dict[str, Any]:
    """With "state" and "param_groups", which a wrapper's own may lack."""
    saved: dict[str, Any] = optimizer.state_dict()
    if "state" in saved and "param_groups" in saved:
        return saved
    numbers = itertools.count()
    groups: list[dict[str, Any]] = [
        {"params": [next(numbers) for _ in each["params"]]} for each in optimizer.param_groups
    ]
    groups[0][_WHOLE] = (saved,)
    return {"state": {}, "param_groups": groups}


def load_standard_state_dict(optimizer: Any, saved: dict[str, Any]) -> None:
    is_packed = _WHOLE in saved["param_groups"][0] and not isinstance(optimizer, Combined)  # or it is a member's
    optimizer.load_state_dict(saved["param_groups"][0][_WHOLE][0] if is_packed else saved)


def _renumber(groups: Sequence[dict[str, Any]], state: dict[Any, Any], numbers: Iterator[int]) -> dict[int, Any]:
    """Give the groups' parameters the next numbers. Take theirs out of `state`, and return that by those."""
    taken: dict[int, Any] = {}
    for group in groups:
        renamed = {next(numbers): key for key in group["params"]}
        taken |= {number: state.pop(key) for number, key in renamed.items() if key in state}
        group["params"] = list(renamed)
    return taken


class _State(MutableMapping[Any, Any]):
    def __init__(self, optimizers: Sequence[Any]) -> None:
        self._optimizers = optimizers

    def _of(self, key: object) -> Any:
        holders = (each for each in self._optimizers if key in each.state)
        owners = (
            each for each in self._optimizers for group in each.param_groups for one in group["params"] if one is key
        )
        if (optimizer := next(itertools.chain(holders, owners), None)) is None:
            raise KeyError(key)
        return optimizer.state

    def __contains__(self, key: object) -> bool:
        return any(key in each.state for each in self._optimizers)

    def __getitem__(self, key: object) -> Any:
        return self._of(key)[key]

    def __setitem__(self, key: object, value: object) -> None:
        self._of(key)[key] = value

    def __delitem__(self, key: object) -> None:
        del self._of(key)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter({key: None for each in self._optimizers for key in each.state})

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Combined(torch.optim.Optimizer):
    """Its groups are its members' own, in their order. A member need only look like a torch optimizer."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self.optimizers = tuple(optimizers)
        self.defaults = {
            key: value for each in reversed(optimizers) for key, value in getattr(each, "defaults", {}).items()
        }
        self.__setstate__({})  # sets up torch's hooks

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "defaults": self.defaults}

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for each in self.optimizers for group in each.param_groups]

    @property
    def state(self) -> MutableMapping[Any, Any]:  # type: ignore[override]
        return _State(self.optimizers)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.optimizers) > 1:
            raise ValueError("there are several inner optimizers; add the group to the one that is to train it")
        self.optimizers[0].add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self.optimizers:
            each.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """The closure is called once for all that take one gradient, and then by each that can't do without it."""
        if closure and len(self.optimizers) == 1:
            return self.optimizers[0].step(closure)
        with torch.enable_grad():
            loss = closure() if closure else None
        for each in sorted(self.optimizers, key=needs_closure):
            if needs_closure(each):
                each.step(closure)
            else:
                each.step()
        return loss

    def train(self) -> None:
        for each in self.optimizers:
            getattr(each, "train", lambda: None)()

    def eval(self) -> None:
        for each in self.optimizers:
            getattr(each, "eval", lambda: None)()

    def state_dict(self) -> dict[str, Any]:
        return internals.save_between_hooks(self, self._merge)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        internals.load_between_hooks(self, self._share_out, state_dict)

    def _merge(self) -> dict[str, Any]:
        """As one optimizer's with all the groups."""
        state, groups, numbers = dict[int, Any](), [], itertools.count()
        for each in self.optimizers:
            rest = dict(standard_state_dict(each))
            own, rest["state"] = [dict(group) for group in rest.pop("param_groups")], dict(rest["state"])
            state |= _renumber(own, rest["state"], numbers)
            if rest != {"state": {}}:
                own[0][_REST] = (rest,)
            groups += own
        return {"state": state, "param_groups": groups}

    def _share_out(self, saved: dict[str, Any]) -> None:
        if group_sizes(saved["param_groups"]) != group_sizes(self.param_groups):
            raise ValueError(
                "this checkpoint has other parameter groups than the optimizers, or has them in another order"
            )
        groups = (dict(group) for group in saved["param_groups"])
        for each in self.optimizers:
            own = list(itertools.islice(groups, len(each.param_groups)))
            (rest,) = own[0].pop(_REST, ({"state": {}},))
            state = rest["state"] | _renumber(own, dict(saved["state"]), itertools.count())
            load_standard_state_dict(each, {**rest, "state": state, "param_groups": own})


def members_of(optimizer: torch.optim.Optimizer) -> tuple[Any, ...]:
    return optimizer.optimizers if isinstance(optimizer, Combined) else (optimizer,)

"""The torch optimizers that a user hands over: making them, checking them, and describing them to the other peers."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch

from p2pavg.matchmaking.schema import SchemaEntry
from p2pavg.optim.replica import optimizer_state
from p2pavg.optim.replica.combined import Combined, members_of, needs_closure

Factory = Callable[[Any], torch.optim.Optimizer]
Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]
Given = Optimizers | Callable[[Any], Optimizers]
SCHEDULED = ("lr", "momentum", "betas")  # what a scheduler may change in each group
_MEMBERS = ("param_groups", "state", "step", "zero_grad", "state_dict", "load_state_dict")
_COUNTS = ("step", "k", "counter", "weight_sum", "lr_max")  # that optimizers add to their groups as they step


def build_optimizer(name: str, factory: Factory, parameters: Any) -> torch.optim.Optimizer:
    if isinstance(factory, torch.optim.Optimizer) or not callable(factory):
        raise TypeError(f"{name} must be a factory, such as partial(torch.optim.SGD, lr=0.7), not {factory!r}")
    if not isinstance(optimizer := factory(parameters), torch.optim.Optimizer):
        raise TypeError(f"{name} must return a torch.optim.Optimizer, not {type(optimizer).__name__}")
    return optimizer


def _looks_like_optimizer(value: object) -> bool:
    """Some wrappers are no subclass of torch's."""
    return all(hasattr(value, name) for name in _MEMBERS)


def _as_one(name: str, given: object, verb: str) -> torch.optim.Optimizer:
    if isinstance(given, torch.optim.Optimizer):
        return given
    members: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not members:
        raise ValueError(f"{name} must {verb} at least one optimizer, not an empty list")
    for each in members:
        if not _looks_like_optimizer(each):
            hint = ". For factories, pass one that returns the list" if callable(each) and members is given else ""
            what = f"{'a list with a ' if members is given else ''}{type(each).__name__}"
            raise TypeError(f"{name} must {verb} a torch.optim.Optimizer or a list of them, not {what}{hint}")
    members, owners = [one for each in members for one in members_of(each)], dict[int, int]()
    for number, each in enumerate(members):
        for parameter in parameters_of(each):
            if (first := owners.setdefault(id(parameter), number)) != number:
                raise ValueError(
                    f"{name}'s optimizers {first} ({type(members[first]).__name__}) and {number} "
                    f"({type(each).__name__}) both have a parameter of shape {list(parameter.shape)}, which would be "
                    "stepped twice; give each parameter to one"
                )
    return Combined(members)


def given_optimizer(
    name: str, given: Given, params: Iterable[Any] | None, model: torch.nn.Module | None
) -> torch.optim.Optimizer:
    """A list of them becomes one."""
    if not isinstance(model, torch.nn.Module | None):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(params, torch.Tensor | torch.nn.Module):
        raise TypeError("params must be an iterable of parameters or of groups, such as model.parameters()")
    if callable(given) and not isinstance(given, torch.optim.Optimizer):
        if params is not None:
            return _as_one(name, given(list(params)), "return")
        if model is None:
            raise ValueError(f"model or params is needed, since {name} is a factory")
        return _as_one(name, given(list(model.parameters())), "return")
    optimizer = _as_one(name, given, "be a factory, or")
    held = {id(each) for each in parameters_of(optimizer)}
    if any(isinstance(each, torch.Tensor) and each.requires_grad and id(each) not in held for each in params or ()):
        raise ValueError(f"params has a trainable parameter that {name} doesn't; give both the same ones")
    return optimizer


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Tied ones come once."""
    return list({id(each): each for group in optimizer.param_groups for each in group["params"]}.values())


def check_steps_on_mean(name: str, optimizer: torch.optim.Optimizer, instead: str) -> None:
    """Raises ValueError unless one dense gradient is all that its step needs."""
    for each in members_of(optimizer):
        if needs_closure(each) or isinstance(each, torch.optim.SparseAdam):
            need = "a closure, to compute the loss again" if needs_closure(each) else "sparse gradients"
            raise ValueError(
                f"{name} can't be {type(each).__name__}, which needs {need}: it would get only the peers' mean, which "
                f"is dense. It works {instead}"
            )


def set_mode(optimizer: torch.optim.Optimizer, mode: Literal["train", "eval"]) -> None:
    """Schedule-free optimizers have to be told, and keep other values in the parameters for each."""
    if callable(switch := getattr(optimizer, mode, None)):
        switch()


def has_modes(optimizer: torch.optim.Optimizer) -> bool:
    return any(hasattr(each, "eval") for each in members_of(optimizer))


def is_evaluating(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it has modes, and isn't in that for training."""
    places = (place for each in members_of(optimizer) for place in (vars(each), each.param_groups[0]))
    return any(place.get("train_mode") is False for place in places)


def restart_counts(optimizers: Sequence[Any]) -> None:
    """Set back what steps have counted in the groups of an optimizer, and of those that it wraps."""
    kinds: set[Any] = {kind for each in optimizers for kind in type(each).__mro__}
    settings = {
        *SCHEDULED,
        "weight_decay",
        *(name for kind in kinds for name in inspect.signature(kind.__init__).parameters),
    }
    defaults = {key: value for each in optimizers for key, value in getattr(each, "defaults", {}).items()}
    for group in (group for each in optimizers for group in each.param_groups):
        for key, value in group.items():
            is_number = type(value) in (int, float) or (torch.is_tensor(value) and value.numel() == 1)
            if is_number and key not in settings:
                if type(defaults.get(key)) in (int, float):
                    group[key] = torch.full_like(value, defaults[key]) if torch.is_tensor(value) else defaults[key]
                elif key in _COUNTS or math.isnan(value):
                    group[key] = torch.zeros_like(value) if torch.is_tensor(value) else type(value)(0)


def given_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """With the learning rate that it had before a scheduler moved it."""
    given = optimizer_state.hyperparameters(group)
    given["lr"] = given.pop("initial_lr", given.get("lr"))
    return given


def describe_optimizer(title: str, optimizer: torch.optim.Optimizer) -> list[SchemaEntry]:
    names = " with ".join(type(each).__name__ for each in members_of(optimizer))
    return [SchemaEntry(title, names), *describe_groups(title, optimizer.param_groups)]


def describe_groups(title: str, groups: Iterable[Mapping[str, Any]]) -> list[SchemaEntry]:
    """Releases of torch differ in the options that they have, so those that are off are left out."""
    entries = []
    for index, group in enumerate(groups):
        where = f" in group {index}" if index else ""
        for key, value in sorted(given_settings(group).items()):
            if text := _describe(value):
                entries.append(SchemaEntry(f"{title}'s {key}{where}", text))
    return entries


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        value = value.tolist()
    if isinstance(value, tuple | list):
        return f"({', '.join(_describe(each) or '0' for each in value)})"
    return "" if not value else str(value) if isinstance(value, bool | str) else repr(float(value))

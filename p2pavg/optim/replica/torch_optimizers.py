"""The torch optimizers that a user hands over: making them, checking them, and describing them to the other peers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch

from p2pavg.matchmaking.schema import SchemaEntry
from p2pavg.optim.replica import optimizer_state

Factory = Callable[[Any], torch.optim.Optimizer]


def build_optimizer(name: str, factory: Factory, parameters: Any) -> torch.optim.Optimizer:
    if isinstance(factory, torch.optim.Optimizer) or not callable(factory):
        raise TypeError(f"{name} must be a factory, such as partial(torch.optim.SGD, lr=0.7), not {factory!r}")
    if not isinstance(optimizer := factory(parameters), torch.optim.Optimizer):
        raise TypeError(f"{name} must return a torch.optim.Optimizer, not {type(optimizer).__name__}")
    return optimizer


def given_optimizer(
    name: str, given: torch.optim.Optimizer | Factory, params: Iterable[Any] | None, model: torch.nn.Module | None
) -> torch.optim.Optimizer:
    if not isinstance(model, torch.nn.Module | None):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(params, torch.Tensor | torch.nn.Module):
        raise TypeError("params must be an iterable of parameters or of groups, such as model.parameters()")
    if not isinstance(given, torch.optim.Optimizer):
        if params is not None:
            return build_optimizer(name, given, list(params))
        if model is None:
            raise ValueError(f"model or params is needed, since {name} is a factory")
        return build_optimizer(name, given, list(model.parameters()))
    held = {id(each) for each in parameters_of(given)}
    if any(isinstance(each, torch.Tensor) and each.requires_grad and id(each) not in held for each in params or ()):
        raise ValueError(f"params has a trainable parameter that {name} doesn't; give both the same ones")
    return given


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Tied ones come once."""
    return list({id(each): each for group in optimizer.param_groups for each in group["params"]}.values())


def check_steps_on_mean(name: str, optimizer: torch.optim.Optimizer, instead: str) -> None:
    """Raises ValueError unless one dense gradient is all that its step needs."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        need = "a closure, to compute the loss again"
    elif isinstance(optimizer, torch.optim.SparseAdam):
        need = "sparse gradients"
    else:
        return
    raise ValueError(
        f"{name} can't be {type(optimizer).__name__}, which needs {need}: it would get only the peers' mean, which is "
        f"dense. It works {instead}"
    )


def set_mode(optimizer: torch.optim.Optimizer, mode: Literal["train", "eval"]) -> None:
    """Schedule-free optimizers have to be told, and keep other values in the parameters for each."""
    if callable(switch := getattr(optimizer, mode, None)):
        switch()


def given_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """With the learning rate that it had before a scheduler moved it."""
    given = optimizer_state.hyperparameters(group)
    given["lr"] = given.pop("initial_lr", given.get("lr"))
    return given


def describe_optimizer(title: str, optimizer: torch.optim.Optimizer) -> list[SchemaEntry]:
    return [SchemaEntry(title, type(optimizer).__name__), *describe_groups(title, optimizer.param_groups)]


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

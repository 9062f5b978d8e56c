"""A replica as a state download: its lineage, its parameters, and its optimizer's state and hyperparameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from p2pavg.averaging.state_format import State
from p2pavg.errors import ProtocolError
from p2pavg.matchmaking.lineage import Lineage
from p2pavg.matchmaking.schema import Entry
from p2pavg.net import wire
from p2pavg.optim.checkpoint import DOWNLOADED, RECORD, check_shapes
from p2pavg.optim.replica import Replica

_TENSOR = "p2pavg.tensor"  # a dict with this one key stands for the tensor at that index
_LOCAL = ("params", "param_names", "foreach", "fused", "capturable", "differentiable", RECORD)


class SharedState(NamedTuple):
    lineage: Lineage
    parameters: list[torch.Tensor]
    state: dict[Any, Any]
    groups: list[dict[str, Any]]


def _hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    """Without what only says how this machine computes, and without objects, which can't travel."""
    plain = (type(None), int, float, str, tuple, list, torch.Tensor)
    return {key: value for key, value in group.items() if key not in _LOCAL and isinstance(value, plain)}


def describe_optimizer(title: str, optimizer: torch.optim.Optimizer) -> list[Entry]:
    """Releases of torch differ in the options that they have, so those that are off are left out."""
    entries = [Entry(title, type(optimizer).__name__)]
    for index, group in enumerate(optimizer.param_groups):
        given = _hyperparameters(group)
        given["lr"] = given.pop("initial_lr", given.get("lr"))
        where = f" in group {index}" if index else ""
        for key, value in sorted(given.items()):
            if text := _describe(value):
                entries.append(Entry(f"{title}'s {key}{where}", text))
    return entries


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        value = value.tolist()
    if isinstance(value, tuple | list):
        return f"({', '.join(_describe(each) or '0' for each in value)})"
    return "" if not value else str(value) if isinstance(value, bool | str) else repr(float(value))


def export_state(replica: Replica, lineage: Lineage) -> State:
    tensors = list(replica.shared)

    def flatten(value: object) -> object:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return {_TENSOR: len(tensors) - 1}
        if isinstance(value, Mapping):
            return {key: flatten(item) for key, item in value.items()}
        return type(value)(map(flatten, value)) if isinstance(value, list | tuple) else value

    saved = replica.optimizer.state_dict()
    groups = [_hyperparameters(group) for group in saved["param_groups"]]
    return (wire.encode(lineage), flatten(saved["state"]), flatten(groups)), tensors


def read_state(replica: Replica, download: State) -> SharedState:
    """Raises ProtocolError."""
    metadata, tensors = download

    def unflatten(value: Any) -> Any:
        if isinstance(value, dict):
            return tensors[value[_TENSOR]] if _TENSOR in value else {k: unflatten(v) for k, v in value.items()}
        return type(value)(map(unflatten, value)) if isinstance(value, list | tuple) else value

    try:
        lineage, state, groups = unflatten(metadata)
        check_shapes("the donor's state", parameters := tensors[: len(replica.shared)], replica.shared)
        if len(groups) != len(replica.optimizer.param_groups):
            raise ValueError("it has other parameter groups")
        state, groups = {key: dict(each) for key, each in dict(state).items()}, [dict(each) for each in groups]
        return SharedState(wire.decode(lineage, Lineage), parameters, state, groups)
    except (LookupError, TypeError, ValueError) as error:
        raise ProtocolError(f"the state is not this run's: {wire.printable(str(error))}") from None


def load_state(replica: Replica, shared: SharedState) -> None:
    own = replica.optimizer.state_dict()["param_groups"]
    groups = [{**ours, **_hyperparameters(theirs)} for ours, theirs in zip(own, shared.groups, strict=True)]
    groups[0][RECORD] = DOWNLOADED
    replica.optimizer.load_state_dict({"state": shared.state, "param_groups": groups})
    for parameter, value in zip(replica.shared, shared.parameters, strict=True):
        parameter.detach().copy_(value)

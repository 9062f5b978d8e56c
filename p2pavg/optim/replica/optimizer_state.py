"""A torch optimizer's state, sent and loaded as it is: whatever its keys, containers, dtypes and strides.

torch's own `load_state_dict` casts each tensor to its parameter's dtype, and garbles strings. A peer that went on from
that would take other steps than the peers that never loaded anything.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from p2pavg.net import values
from p2pavg.optim.site.tensors import is_plain

KEY = "p2pavg"  # in the first group, under which a checkpoint has the peer's position
# What only says how this machine computes.
_LOCAL = ("params", "param_names", "foreach", "fused", "capturable", "differentiable", KEY)
_LIKE_THE_PARAMETER = {
    *("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "square_avg", "grad_avg", "acc_delta"),
    *("sum", "ax", "prev", "step_size", "variance"),
}
# A dict with one of these keys stands for something that has no plain form.
_TENSOR, _DEQUE, _SIZE, _DTYPE = (f"p2pavg.{name}" for name in ("tensor", "deque", "size", "dtype"))
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


class Packed(NamedTuple):
    plain: Any  # its `state_dict`, with each tensor as an index into these
    tensors: Sequence[torch.Tensor]


def hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    """Without objects, which can't travel."""
    plain = (type(None), int, float, str, tuple, list, torch.Tensor)
    return {key: value for key, value in group.items() if key not in _LOCAL and isinstance(value, plain)}


def owners_of(optimizer: torch.optim.Optimizer, groups: Sequence[Mapping[str, Any]]) -> dict[Any, torch.Tensor]:
    """The parameters, by their keys in a `state_dict` with those groups."""
    pairs = zip(groups, optimizer.param_groups, strict=True)
    return {key: each for saved, own in pairs for key, each in zip(saved["params"], own["params"], strict=True)}


def _order(tensor: torch.Tensor) -> list[int]:
    """Its dimensions, from the outermost in memory."""
    dims = range(tensor.dim())
    return list(dims) if tensor.is_contiguous() else sorted(dims, key=tensor.stride().__getitem__, reverse=True)


def _usual_order(tensor: torch.Tensor, owner: torch.Tensor | None) -> list[int]:
    return _order(owner) if owner is not None and owner.shape == tensor.shape else list(range(tensor.dim()))


def pack(optimizer: torch.optim.Optimizer, tensors: list[torch.Tensor]) -> Any:
    """Adds to `tensors`. Raises TypeError for what can't travel.

    State that is laid out like its parameter says nothing of strides, so peers may differ in their memory formats.
    """

    def flatten(value: object, owner: torch.Tensor | None = None) -> object:
        match value:
            case torch.Tensor() if not is_plain(value):
                raise TypeError(f"a {type(value).__name__} with the layout {value.layout} can't be sent to other peers")
            case torch.Tensor():
                tensors.append(value)
                return {
                    _TENSOR: (len(tensors) - 1, None if _order(value) == _usual_order(value, owner) else _order(value))
                }
            case Mapping():
                return {key: flatten(item, owner) for key, item in value.items()}
            case deque():
                return {_DEQUE: (flatten(list(value), owner), value.maxlen)}
            case torch.Size():
                return {_SIZE: list(value)}
            case torch.dtype():
                return {_DTYPE: str(value)}
            case list() | tuple():
                return (list if isinstance(value, list) else tuple)(flatten(item, owner) for item in value)
        return value

    saved = dict(optimizer.state_dict())
    state, groups = saved.pop("state"), saved.pop("param_groups")
    owners = owners_of(optimizer, groups)
    # In one order on all peers, whichever parameter each saw first.
    flat = {key: flatten(state[key], owners.get(key)) for key in sorted(state, key=repr)}
    plain = flat, flatten([hyperparameters(group) for group in groups]), flatten(saved)
    values.pack(plain)
    return plain


def as_flat(packed: Any) -> tuple[int, object]:
    """A packed tensor's index, and what stands for it without its strides. Raises LookupError or TypeError."""
    return operator.index(index := packed[_TENSOR][0]), {_TENSOR: (index, None)}


def _unpack(value: Any, tensor: Callable[[int, list[int] | None], torch.Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_unpack(item, tensor) for item in value)
    if not isinstance(value, dict):
        return value
    if _TENSOR in value:
        return tensor(*value[_TENSOR])
    if _DEQUE in value:
        return deque(*_unpack(value[_DEQUE], tensor))
    if _SIZE in value:
        return torch.Size(value[_SIZE])
    return _DTYPES[value[_DTYPE]] if _DTYPE in value else {key: _unpack(item, tensor) for key, item in value.items()}


def check(optimizer: torch.optim.Optimizer, packed: Packed) -> None:
    """Raises LookupError, TypeError or ValueError unless it can be unpacked. It copies no tensor."""

    def find(index: int, order: list[int] | None) -> torch.Tensor:
        if order is not None and sorted(order) != list(range(packed.tensors[index].dim())):
            raise ValueError("a tensor's strides make no sense")
        return packed.tensors[index]

    state, groups, rest = _unpack(packed.plain, find)
    if not all(isinstance(each, dict) for each in (state, rest, *groups)):
        raise TypeError("it is not a state_dict")
    if len(groups) != len(optimizer.param_groups):
        raise ValueError("it has other parameter groups")
    check_state(optimizer, state, dict(enumerate(each for group in optimizer.param_groups for each in group["params"])))


def check_state(optimizer: torch.optim.Optimizer, state: Mapping[Any, Any], owners: Mapping[Any, torch.Tensor]) -> None:
    """Raises ValueError if it would fail a step, or be broadcast. Only torch's own optimizers' layouts are known."""
    if not any(each.__module__.startswith("torch.optim.") for each in type(optimizer).__mro__[:-2]):
        return
    for key, items in state.items():
        if key not in owners or not isinstance(items, Mapping):
            if isinstance(key, int):
                raise ValueError(f"the optimizer's state for parameter {key} fits none of this model's")
            continue
        for name in _LIKE_THE_PARAMETER & items.keys():
            if (value := items[name]) is not None and getattr(value, "shape", None) != owners[key].shape:
                form = list(value.shape) if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
                raise ValueError(
                    f"the optimizer's {name} is {form} for parameter {key}, which is {list(owners[key].shape)}"
                )


def unpack(optimizer: torch.optim.Optimizer, packed: Packed) -> dict[str, Any]:
    """A `state_dict` for this optimizer, with its own objects and local options."""

    def for_owner(value: Any, owner: torch.Tensor | None) -> Any:
        def lay_out(index: int, order: list[int] | None) -> torch.Tensor:
            tensor = packed.tensors[index]
            order = _usual_order(tensor, owner) if order is None else order
            return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.dim())])

        return _unpack(value, lay_out)

    own, (state, groups, rest) = optimizer.state_dict()["param_groups"], packed.plain
    owners = owners_of(optimizer, own)
    pairs = zip(own, for_owner(groups, None), strict=True)
    return {
        **for_owner(rest, None),
        "state": {key: for_owner(value, owners.get(key)) for key, value in state.items()},
        "param_groups": [{**ours, **hyperparameters(theirs)} for ours, theirs in pairs],
    }


def undo_casts(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    """After `load_state_dict(saved)`. What the optimizer has put into another form stays."""
    owners = owners_of(optimizer, saved["param_groups"])
    for key, value in saved["state"].items():
        if key in owners and owners[key] in optimizer.state:
            optimizer.state[owners[key]] = _as_saved(optimizer.state[owners[key]], value)


def _as_saved(loaded: Any, saved: Any) -> Any:
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor):
        was_cast = loaded.dtype != saved.dtype and loaded.shape == saved.shape
        return saved.to(loaded.device, copy=True) if was_cast else loaded
    if isinstance(loaded, dict) and isinstance(saved, dict):
        loaded.update({key: _as_saved(loaded[key], saved[key]) for key in loaded if key in saved})
    elif type(loaded) is type(saved) and type(saved) in (list, tuple, deque) and len(loaded) == len(saved):
        items = map(_as_saved, loaded, saved)
        return deque(items, saved.maxlen) if isinstance(saved, deque) else type(saved)(items)
    return saved if isinstance(loaded, str) else loaded

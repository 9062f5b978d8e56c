"""`DiLoCoOptimizer`'s two state_dicts as one, which `torch.distributed.checkpoint` can save and load too.

`get_state_dict` keeps only "state" and "param_groups", so those are the inner optimizer's, and the rest is tucked into
them. Each part is stored as one item, as a tuple is: the checkpoint of a trained optimizer then loads into a new one,
whose own state_dict has no outer state yet. Of items with one key only one rank's is stored, so the outer state has a
key that only the first rank uses.

A load demands every key that the new optimizer has, but takes an item in the place of a tensor. So a sharded site's
DTensor has the other key, and a checkpoint from a site that wasn't sharded loads into it too.

`set_state_dict` flattens a full state, tuples included. That loses the keys' types and all that is empty, and it fails
for any value that the new optimizer lacks, but for a tensor with dimensions. So all other values are *sealed* in one.
"""

from __future__ import annotations

import io
from collections import OrderedDict
from typing import Any

import torch

from p2pavg.optim.checkpoint.shards import SHARDS
from p2pavg.optim.replica.optimizer_state import KEY
from p2pavg.optim.site.tensors import tensors_in

OUTER, INNER = "state_dict_outer", "state_dict_inner"
_FIRST_RANK, _ANY_RANK = "p2pavg_first_rank", "p2pavg_any_rank"
_APART = "p2pavg_apart"  # the key of a dict that stands for what isn't in a sealed file


class _OnTwoDevices(dict[str, Any]):
    """`set_state_dict` refuses a full state if it sees tensors on two devices, and doesn't look into a subclass."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())


def _seal(outer: dict[str, Any]) -> tuple[bytes, list[object]]:
    """Its plain values as one file, and the tensors and objects that it refers to, which aren't copied."""
    apart: list[object] = []

    def hollow(value: Any) -> object:
        if type(value) is dict:
            return {key: hollow(each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(hollow, value))
        if isinstance(value, float):  # numpy's too, as a scheduler may leave one
            return float(value)
        if value is None or type(value) in (bool, int, str) or (type(value) is torch.Tensor and not value.dim()):
            return value
        apart.append(value)
        return {_APART: len(apart) - 1}

    torch.save(hollow(outer), file := io.BytesIO())
    return file.getvalue(), apart


def _unseal(sealed: Any, *apart: object) -> dict[str, Any]:
    def fill(value: Any) -> Any:
        if type(value) is dict:
            return given.get(value[_APART]) if _APART in value else {key: fill(each) for key, each in value.items()}
        return type(value)(map(fill, value)) if type(value) in (list, tuple) else value

    if isinstance(sealed, dict):  # as release 0.2.0 has it
        return dict(sealed)
    file = io.BytesIO(sealed.cpu().numpy().data if isinstance(sealed, torch.Tensor) else sealed)
    given = dict(enumerate(apart))
    return dict(fill(torch.load(file, map_location="cpu", weights_only=True)))


def for_later_ranks(outer: dict[str, Any]) -> dict[str, Any]:
    """They need only the position."""
    first, *later = outer["param_groups"]
    record = {**first[KEY], "first_rank": False, "model_layout": "", "model_values": ""}
    return {"state": {}, "param_groups": [{**first, KEY: record}, *later]}


def split(outer: dict[str, Any], *, is_first_rank: bool) -> dict[str, Any]:
    """The outer optimizer's state_dict, as items that a distributed checkpoint loads into a new optimizer's."""
    parts = {_ANY_RANK: outer[SHARDS] if SHARDS in outer else _seal(for_later_ranks(outer))[0]}
    if is_first_rank:
        file, apart = _seal({key: value for key, value in outer.items() if key != SHARDS})
        parts[_FIRST_RANK] = torch.frombuffer(bytearray(file), dtype=torch.uint8), *apart
    return parts


def join(parts: dict[str, Any]) -> dict[str, Any]:
    if isinstance(common := parts[_ANY_RANK], torch.Tensor):
        return _unseal(*parts.get(_FIRST_RANK, [{}])) | {SHARDS: common}
    return _unseal(*parts.get(_FIRST_RANK, [common] if isinstance(common, bytes) else common))


def pack(outer: dict[str, Any], inner: dict[str, Any], *, is_first_rank: bool) -> dict[str, Any]:
    state, groups = dict(inner["state"]), [dict(group) for group in inner["param_groups"]]
    parts = split(outer, is_first_rank=is_first_rank)
    # torch's flattened form repeats a group's items for each parameter. In the state it refuses them instead.
    if keys := [key for key, each in state.items() if isinstance(key, int) and isinstance(each, dict) and each]:
        holder = {**state[min(keys)], **parts}
        devices = {each.device for each in tensors_in(holder) if each.dim()}
        state[min(keys)] = _OnTwoDevices(holder) if len(devices) > 1 else holder
    else:
        groups[0] |= parts
    if not outer["param_groups"][0][KEY]["has_tensors"]:  # a load would demand it of earlier checkpoints
        outer = {key: value for key, value in outer.items() if key != SHARDS}
    return {"state": state, "param_groups": groups, OUTER: outer, INNER: inner}


def unpack(saved: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The outer and the inner one. Raises ValueError."""
    parts: dict[str, Any] = {}

    def without_parts(holder: Any) -> Any:
        if not isinstance(holder, dict):
            return holder
        parts.update({key: holder[key] for key in (_ANY_RANK, _FIRST_RANK) if key in holder})
        return {key: value for key, value in holder.items() if key not in (_ANY_RANK, _FIRST_RANK)}

    state = {key: without_parts(each) for key, each in saved.get("state", {}).items()}
    groups = [without_parts(group) for group in saved.get("param_groups", ())]
    if not parts and (missing := [key for key in (OUTER, INNER) if key not in saved]):
        raise ValueError(
            f"this is not a DiLoCoOptimizer's state_dict: it has no {missing[0]!r}. Note that torch's "
            "flatten_optimizer_state_dict drops the outer state"
        )
    outer: Any = saved.get(OUTER)
    if outer is None or _may_be_partial(outer, parts):
        outer = join(parts)
    elif isinstance(parts.get(_ANY_RANK), torch.Tensor) and SHARDS not in outer:
        is_new = (_position(outer) or [None])[0] is None
        outer = outer | {SHARDS: parts[_ANY_RANK]} if is_new else join(parts)
    return outer, saved.get(INNER, {"state": state, "param_groups": groups})


def _may_be_partial(outer: dict[str, Any], parts: dict[str, Any]) -> bool:
    """A distributed checkpoint fills it with only what fits. One that has the parts' own tensors came from none."""
    own = set(map(id, tensors_in(outer)))
    if _FIRST_RANK not in parts or any(id(each) in own for each in parts[_FIRST_RANK][1:]):
        return False
    return _position(outer) == _position(join(parts))


def _position(outer: dict[str, Any]) -> list[Any] | None:
    record = outer["param_groups"][0].get(KEY) if outer.get("param_groups") else None
    return [record.get(key) for key in ("root", "head", "global_step")] if isinstance(record, dict) else None

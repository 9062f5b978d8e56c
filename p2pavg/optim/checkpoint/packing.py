"""`DiLoCoOptimizer`'s two state_dicts as one, which `torch.distributed.checkpoint` can save and load too.

`get_state_dict` keeps only "state" and "param_groups", so those are the inner optimizer's, and the rest is tucked into
them. Each part is in a tuple, which is stored as one item: the checkpoint of a trained optimizer then loads into a new
one, whose own state_dict has no outer state yet. Of items with one key only one rank's is stored, so the outer state
has a key that only the first rank uses.

A load demands every key that the new optimizer has, but takes an item in the place of a tensor. So a sharded site's
DTensor has the other key, and a checkpoint from a site that wasn't sharded loads into it too.
"""

from __future__ import annotations

import io
from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from p2pavg.optim.checkpoint.shards import SHARDS
from p2pavg.optim.replica.optimizer_state import KEY
from p2pavg.optim.site.tensors import tensors_in

OUTER, INNER = "state_dict_outer", "state_dict_inner"
_FIRST_RANK, _ANY_RANK = "p2pavg_first_rank", "p2pavg_any_rank"


class _OnTwoDevices(dict[str, Any]):
    """`set_state_dict` refuses a full state if it sees tensors on two devices, and doesn't look into a subclass."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())


def _seal(value: dict[str, Any]) -> torch.Tensor:
    """As one value, since `set_state_dict` flattens a full state, which loses the keys' types and all that is empty."""
    torch.save(value, stream := io.BytesIO())
    return torch.from_numpy(np.asarray(stream.getbuffer()))


def _unseal(value: Any) -> dict[str, Any]:
    if isinstance(value, torch.Tensor):
        value = torch.load(io.BytesIO(value.cpu().numpy().data), map_location="cpu", weights_only=True)
    return dict(value)


def split(outer: dict[str, Any], *, is_first_rank: bool) -> dict[str, Any]:
    """The outer optimizer's state_dict, as items that a distributed checkpoint loads into a new optimizer's."""
    if SHARDS in outer:
        rest = {key: value for key, value in outer.items() if key != SHARDS}
        return {_ANY_RANK: outer[SHARDS], **({_FIRST_RANK: (_seal(rest),)} if is_first_rank else {})}
    first, *later = outer["param_groups"]
    record = {**first[KEY], "first_rank": False, "model_layout": "", "model_values": ""}
    parts: dict[str, Any] = {_ANY_RANK: ({"state": {}, "param_groups": [{**first, KEY: record}, *later]},)}
    if is_first_rank:
        parts[_FIRST_RANK] = (outer,)
    return parts


def join(parts: dict[str, Any]) -> dict[str, Any]:
    if isinstance(shards := parts[_ANY_RANK], torch.Tensor):
        return _unseal(parts.get(_FIRST_RANK, [{}])[0]) | {SHARDS: shards}
    return _unseal(parts.get(_FIRST_RANK, shards)[0])


def pack(outer: dict[str, Any], inner: dict[str, Any], *, is_first_rank: bool) -> dict[str, Any]:
    state, groups = dict(inner["state"]), [dict(group) for group in inner["param_groups"]]
    parts = split(outer, is_first_rank=is_first_rank)
    # torch's flattened form repeats a group's items for each parameter. In the state it refuses them instead.
    if keys := [key for key, each in state.items() if isinstance(key, int) and isinstance(each, dict) and each]:
        holder = {**state[min(keys)], **parts}
        devices = {each.device for each in tensors_in(holder) if each.dim()}
        state[min(keys)] = _OnTwoDevices(holder) if SHARDS in outer and len(devices) > 1 else holder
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
    if outer is None or (_FIRST_RANK in parts and _position(outer) == _position(join(parts))):
        outer = join(parts)  # the other may be only what fitted into a new optimizer's
    elif isinstance(parts.get(_ANY_RANK), torch.Tensor) and SHARDS not in outer:
        is_new = (_position(outer) or [None])[0] is None
        outer = outer | {SHARDS: parts[_ANY_RANK]} if is_new else join(parts)
    return outer, saved.get(INNER, {"state": state, "param_groups": groups})


def _position(outer: dict[str, Any]) -> list[Any] | None:
    record = outer["param_groups"][0].get(KEY) if outer.get("param_groups") else None
    return [record.get(key) for key in ("root", "head", "global_step")] if isinstance(record, dict) else None

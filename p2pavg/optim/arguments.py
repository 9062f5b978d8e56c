"""The optimizers' arguments, checked once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from p2pavg.optim.replica import Factory, build_optimizer, parameters_of

_ONE_GROUP = "all peers of a run average in one group, or their models would part"
_FIXED = {
    "target_group_size": _ONE_GROUP,
    "initial_group_bits": _ONE_GROUP,
    "averaging_alpha": "every peer takes the whole mean",
    "state_compression": "downloads are lossless, so that a joiner gets the others' bits",
    "compression": "pass grad_compression",
    "auxiliary": "pass it to Optimizer itself",
    "prefix": "pass run_id",
    "start": "an optimizer starts at once",
}


def check_averager_opts(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise TypeError(f"averager_opts must be a dict, not {type(options).__name__}")
    for name, advice in _FIXED.items():
        if options and options.get(name) not in (None, ""):
            raise ValueError(f"averager_opts can't set {name}: {advice}")
    return {name: value for name, value in (options or {}).items() if name not in _FIXED}


def given_optimizer(
    name: str, given: torch.optim.Optimizer | Factory, params: Iterable[Any] | None
) -> torch.optim.Optimizer:
    if isinstance(params, torch.Tensor | torch.nn.Module):
        raise TypeError("params must be an iterable of parameters or of groups, such as model.parameters()")
    if not isinstance(given, torch.optim.Optimizer):
        if params is None:
            raise ValueError(f"params is needed, since {name} is a factory")
        return build_optimizer(name, given, list(params))
    held = {id(each) for each in parameters_of(given)}
    if any(isinstance(each, torch.Tensor) and each.requires_grad and id(each) not in held for each in params or ()):
        raise ValueError(f"params has a trainable parameter that {name} doesn't; give both the same ones")
    return given

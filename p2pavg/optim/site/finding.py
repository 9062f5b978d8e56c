"""The model that bare parameters belong to, so that its buffers are shared under `params=` too."""

from __future__ import annotations

import gc
from collections.abc import Collection, Sequence

import torch
from torch import nn


def _live_modules() -> list[nn.Module]:
    """By their types alone, since `isinstance` wakes lazy objects."""
    kinds, unseen = set(), [nn.Module]
    while unseen:
        if (kind := unseen.pop()) not in kinds:
            kinds.add(kind)
            unseen += kind.__subclasses__()
    return [each for each in gc.get_objects() if type(each) in kinds]


def _trains_only(module: nn.Module, ours: Collection[int]) -> list[int]:
    """Its trainable parameters, or none if it has others than ours."""
    held = []
    try:
        for each in nn.Module.parameters(module):
            if id(each) in ours:
                held.append(id(each))
            elif each.requires_grad:
                return []
    except (AttributeError, RuntimeError):  # another thread is making it
        return []
    return held


def find_module(trainable: Sequence[torch.Tensor]) -> nn.Module | None:
    """The outermost one that trains nothing else. If it takes several to hold all the parameters, a list of those."""
    if not any(isinstance(each, nn.Parameter) for each in trainable):
        return None
    places = {id(each): number for number, each in enumerate(trainable)}
    fitting = [(each, held) for each in _live_modules() if (held := _trains_only(each, places))]
    fitting.sort(key=lambda pair: (len(pair[1]), len(list(pair[0].modules()))), reverse=True)
    chosen: dict[int, nn.Module] = {}
    for module, held in fitting:
        if all(each in places for each in held):
            chosen[min(map(places.pop, held))] = module
    modules = [module for _, module in sorted(chosen.items())]
    return nn.ModuleList(modules) if len(modules) > 1 else next(iter(modules), None)

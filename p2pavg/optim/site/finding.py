"""The model that bare parameters belong to, so that its buffers are shared under `params=` too.

Nothing points from a parameter to its module, so this asks the garbage collector, in one pass over all objects.
"""

from __future__ import annotations

import gc
import itertools
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

T = TypeVar("T")
AROUND = "../"


def live_instances(base: type[T], *older: object) -> list[T]:
    """By their types alone, since `isinstance` wakes lazy objects.

    `gc.freeze()` hides objects from the search. Those that are sought can be hidden only if one of `older` is.
    """
    kinds, unseen = set(), [base]
    while unseen:
        if (kind := unseen.pop()) not in kinds:
            kinds.add(kind)
            unseen += kind.__subclasses__()
    found = _search({*kinds, *map(type, older)})
    if set(map(id, older)).difference(map(id, found)) and gc.get_freeze_count():
        gc.unfreeze()
        found = _search(kinds)
        gc.freeze()
    return [each for each in found if type(each) in kinds]


def _search(kinds: set[type]) -> list[Any]:
    # A thread that is filling a tuple gets a SystemError if the list of all objects holds that tuple too. So that is
    # filled, searched and emptied in one call, which runs no bytecode and so lets no other thread run.
    objects: list[Any] = []
    fill = map(objects.extend, itertools.starmap(gc.get_objects, [()]))
    search = itertools.compress(objects, map(kinds.__contains__, map(type, objects)))
    found: list[Any] = list(itertools.chain(fill, search, map(list.clear, [objects])))
    return found[1:-1]


def _held(module: nn.Module, ours: Collection[int]) -> list[int]:
    try:
        return [id(each) for each in nn.Module.parameters(module) if id(each) in ours]
    except (AttributeError, RuntimeError):  # another thread is making it
        return []


def find_modules(trainable: Sequence[torch.Tensor]) -> dict[str, nn.Module]:
    """By the prefixes of their names: the innermost that holds all the parameters, and then the outermost.

    Names begin at the first, since peers may wrap it differently. If no module holds all, it is a list of several.
    """
    if not any(isinstance(each, nn.Parameter) for each in trainable):
        return {}
    places = {id(each): number for number, each in enumerate(trainable)}
    holders = [(each, held) for each in live_instances(nn.Module, trainable[0]) if (held := _held(each, places))]
    holders.sort(key=lambda pair: (len(pair[1]), len(list(pair[0].modules()))), reverse=True)
    if whole := [module for module, held in holders if len(held) == len(places)]:
        inside = set(whole[0].modules())
        return {"": [each for each in whole if each in inside][-1], AROUND: whole[0]}
    chosen: dict[int, nn.Module] = {}
    for module, held in holders:
        if all(each in places for each in held):
            chosen[min(map(places.pop, held))] = module
    return {"": nn.ModuleList(module for _, module in sorted(chosen.items()))} if chosen else {}

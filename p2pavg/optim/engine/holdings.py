"""The tensors that an optimizer holds with a value for each weight, wherever and however it keeps them.

Those that are reached by one way, such as `state[parameter]["z"]` for every parameter, are of one *kind*. A tensor is a
parameter's if it is kept under that parameter, on it or beside it. Otherwise its kind must lie as the parameters do,
one after another: in a list, by name, or in flat buffers.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from p2pavg.internals.torch import is_hook
from p2pavg.optim.replica.torch_optimizers import parameters_of
from p2pavg.optim.site.tensors import is_plain, local_part

Kind = tuple[str, ...]
ANY = "*"  # in a kind, for whatever tells one parameter from the next
MAX_PADDING = 256  # values, at the end of a flat buffer


class Held(NamedTuple):
    kind: Kind
    values: torch.Tensor  # a view, in the shape of this rank's part of the parameter


Holdings = dict[torch.Tensor, list[Held]]


def _attributes(value: object) -> dict[str, Any]:
    own = {} if isinstance(value, type) else getattr(value, "__dict__", {})
    return {name: each for name, each in own.items() if not is_hook(name)}


def _is_optimizer(value: object) -> bool:
    return hasattr(type(value), "step") and hasattr(value, "param_groups") and hasattr(value, "state")


def nested(optimizer: Any) -> list[Any]:
    """It, and the optimizers that it wraps."""
    found = [optimizer]
    for each in found:
        for value in _attributes(each).values():
            inside = value if isinstance(value, list | tuple) else [value]
            found += [one for one in inside if _is_optimizer(one) and not any(one is known for known in found)]
    return found


class _Walk:
    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters, self._seen = {id(each): each for each in parameters}, set[int]()

    def _parameter(self, value: object) -> torch.Tensor | None:
        return self._parameters.get(value if isinstance(value, int) else id(value))

    def _inside(self, value: object) -> Mapping[Any, Any]:
        """Of other objects only those that hold a tensor themselves, lest it wander through a whole trainer."""
        if isinstance(value, Mapping):
            return value
        if isinstance(value, list | tuple | deque):
            return dict(enumerate(value))
        if isinstance(value, torch.nn.Module):
            return (
                {}
                if any(id(each) in self._parameters for each in value.parameters())
                else dict(enumerate(value.parameters()))
            )
        own = _attributes(value)
        holds = _is_optimizer(value) or any(isinstance(each, torch.Tensor) for each in own.values())
        return own if holds else {}

    def tensors(
        self, value: object, kind: Kind, owner: torch.Tensor | None
    ) -> Iterator[tuple[Kind, torch.Tensor | None, torch.Tensor]]:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._parameters:
                yield kind, owner, value
        elif id(value) not in self._seen and (inside := self._inside(value)):
            self._seen.add(id(value))
            beside = [each for each in inside.values() if id(each) in self._parameters]
            owner = beside[0] if len(beside) == 1 else owner
            for key, each in inside.items():
                if (parameter := self._parameter(key)) is not None:
                    yield from self.tensors(each, (*kind, ANY), parameter)
                else:
                    named = isinstance(key, str) or (owner is not None and isinstance(key, int))
                    yield from self.tensors(each, (*kind, str(key) if named else ANY), owner)


def _lay_over(tensors: Sequence[torch.Tensor], parameters: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    """A view for each parameter, if the tensors are just those, in that order."""
    views, shapes = [], deque(local_part(each).shape for each in parameters)
    for tensor in tensors:
        if shapes and tensor.shape == shapes[0]:
            views.append(tensor)
            shapes.popleft()
            continue
        rest = tensor
        while shapes and rest.dim() == 1 and rest.is_contiguous() and len(rest) >= (size := shapes[0].numel()):
            views.append(rest[:size].view(shapes.popleft()))
            rest = rest[size:]
        if rest is tensor or len(rest) >= MAX_PADDING:
            return None
    return None if shapes else views


def _find_owners(optimizer: Any, tensors: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    for given in (parameters_of(optimizer), *(group["params"] for group in optimizer.param_groups)):
        trainable = [each for each in given if each.requires_grad]
        for parameters in (given, trainable, [each for each in trainable if each.dtype != tensors[0].dtype]):
            if views := _lay_over(tensors, parameters):
                return list(zip(parameters, views, strict=True))
    return []


def survey(optimizer: Any) -> Holdings:
    parameters = parameters_of(optimizer)
    walk, holdings = _Walk(parameters), Holdings({each: [] for each in parameters})
    found = [*walk.tensors(optimizer, (), None)]
    for each in parameters:
        for name, value in _attributes(each).items():
            if isinstance(value, torch.Tensor) and "grad" not in name:
                found.append(((ANY, name), each, value))
    loose: dict[Kind, list[tuple[Kind, torch.Tensor]]] = defaultdict(list)  # a dict's keys may be parameters' names
    for kind, owner, tensor in found:
        if not (tensor.is_floating_point() or tensor.is_complex()) or not is_plain(values := local_part(tensor)):
            continue
        if owner is None:
            loose[kind[:-1]].append((kind, values))
        elif values.shape == (shape := local_part(owner).shape):
            holdings[owner].append(Held(kind, values))
        elif values.numel() == shape.numel() and values.is_contiguous():
            holdings[owner].append(Held(kind, values.view(shape)))
    for place, there in loose.items():
        kinds = {kind: [each for its, each in there if its == kind] for kind in dict(there)}
        together = _find_owners(optimizer, [each for _, each in there]) if len(kinds) > 1 and place else []
        laid = {(*place, ANY): together} if together else {kind: _find_owners(optimizer, kinds[kind]) for kind in kinds}
        for kind, pairs in laid.items():
            for owner, values in pairs:
                holdings[owner].append(Held(kind, values))
    return holdings


def kinds_in(holdings: Holdings) -> list[Kind]:
    return list({held.kind: None for each in holdings.values() for held in each})


def of_kinds(holdings: Holdings, parameter: torch.Tensor, kinds: frozenset[Kind]) -> list[torch.Tensor]:
    """Each memory once, and never the parameter's own: either may be a view of a flat buffer."""
    chosen = {each.values.data_ptr(): each.values for each in holdings.get(parameter, ()) if each.kind in kinds}
    return [each for address, each in chosen.items() if address != local_part(parameter).data_ptr()]

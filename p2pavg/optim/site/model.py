"""What an optimizer knows of the model besides the values that it trains: names, settings and *extras*.

The extras are the buffers that the model saves, the parameters that weren't trainable at the start, and the tensors of
*companions*: modules that are no part of the model, and that all peers have to agree on too.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from p2pavg.internals.torch import WRAPPED, saved_buffers
from p2pavg.optim.site.configs import describe_configs
from p2pavg.optim.site.finding import find_modules, live_instances
from p2pavg.optim.site.tensors import digest_of, is_plain, is_sharded
from p2pavg.run.header import Pretrained
from p2pavg.run.messages import MAX_EXTRAS
from p2pavg.run.origin import COMPANION, Origin, to_json

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_in_training: weakref.WeakSet[Model] = weakref.WeakSet()


def _walk(module: nn.Module, prefix: str, seen: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, with the prefix that it would have if nothing were wrapped."""
    seen.add(module)
    yield prefix, module
    for name, child in module.named_children():
        if child not in seen:
            wrapped = name in WRAPPED or (name == "module" and isinstance(module, _PARALLEL))
            yield from _walk(child, prefix if wrapped else f"{prefix}{name}.", seen)


class Slot(NamedTuple):
    """Where a tensor is. A module may replace it, so it is looked up at each use."""

    owner: nn.Module | None
    key: str
    parameter: torch.Tensor | None  # as it was at first; None for a buffer

    def get(self) -> torch.Tensor | None:
        if self.owner is None or (self.parameter is not None and is_sharded(self.parameter)):
            return self.parameter  # FSDP2 puts a whole copy in its place at times
        found = getattr(self.owner, self.key, None)
        return found if isinstance(found, torch.Tensor) and not nn.parameter.is_lazy(found) else None


def _slots(roots: Mapping[str, nn.Module]) -> dict[str, Slot]:
    """Tied parameters go by their first name."""
    slots, seen, modules = {}, set(), set[nn.Module]()
    for prefix, root in roots.items():
        for path, owner in _walk(root, prefix, modules) if root not in modules else ():
            for key, each in owner.named_parameters(recurse=False):
                if id(each) not in seen:
                    seen.add(id(each))
                    slots[path + key] = Slot(owner, key, each)
            slots |= {path + key: Slot(owner, key, None) for key in saved_buffers(owner)}
    return slots


def _reshard(modules: Iterable[nn.Module]) -> None:
    """After a forward pass with no backward one, FSDP2 goes on computing with whole copies of some parameters."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in [each for each in modules if isinstance(each, fsdp.FSDPModule)]:
            module.reshard()


def _memory_of(tensor: torch.Tensor | None) -> int:
    return tensor.data_ptr() if tensor is not None and is_plain(tensor) else 0


class Model:
    """`parameters` are the optimizer's. Without a module they have no names, and the model is looked for."""

    def __init__(
        self, module: nn.Module | None, parameters: Sequence[torch.Tensor], config: Mapping[str, object] | None = None
    ) -> None:
        self._config = to_json({} if config is None else config)
        self.trainable = [each for each in parameters if each.requires_grad]
        if not self.trainable:
            raise ValueError("no parameter has requires_grad set, so there is nothing to train")
        if any(map(is_sharded, self.trainable)):
            _reshard(live_instances(nn.Module, self.trainable[0]) if module is None else module.modules())
        self._roots = find_modules(self.trainable) if module is None else {"": module}
        self._known = _slots(self._roots)
        named = {id(each.parameter): name for name, each in self._known.items() if each.parameter is not None}
        if module is not None and not any(id(each) in named for each in self.trainable):
            raise ValueError("none of the trainable parameters is model's; make the optimizer after wrapping the model")
        for number, each in enumerate(parameters):
            if id(each) not in named:
                self._known[f"parameter {number}"] = Slot(None, "", each)
        names = tuple(named.get(id(each), str(number)) for number, each in enumerate(self.trainable))
        self.names = None if module is None else names
        self._order = names if module is None and named else ()
        held = [each.parameter for each in self._known.values()]
        self.frozen = [each for each in held if each is not None and not each.requires_grad]
        self.pretrained: Pretrained | None = None  # a callback sets it, before the first step
        self.extras: dict[str, Slot] = {}
        # Of the plain buffers, which a forward pass may have changed by the first step.
        self.first_digests: dict[str, bytes] = {}
        # Of a model that was only found, other trainable ones are none of our business.
        given = set(map(id, parameters))
        foreign = {id(each) for each in held if each is not None and each.requires_grad and module is None} - given
        self._add({name: slot for name, slot in self._known.items() if id(slot.parameter) not in foreign})
        self.set_training(True)

    def _add(self, slots: Mapping[str, Slot]) -> None:
        ours, memory = set(map(id, self.trainable)), set(map(_memory_of, self.trainable)) - {0}
        for name, slot in slots.items():
            if id(slot.parameter) not in ours and _memory_of(tensor := slot.get()) not in memory:
                self.extras[name] = slot
                if slot.parameter is None and (tensor is None or is_plain(tensor)):
                    self.first_digests[name] = digest_of(tensor)
        if len(self.extras) > MAX_EXTRAS:
            raise ValueError(f"the model has over {MAX_EXTRAS:,} buffers and frozen parameters")

    def attach(self, key: str, companion: nn.Module) -> None:
        """Before the first step. Readers don't get it, and a peer that lacks it can still join."""
        self._add(_slots({f"{COMPANION}{key}.": companion}))

    def begin(self) -> None:
        """What another of this process's optimizers trains is that one's to share."""
        others = {id(each) for model in list(_in_training) if model is not self for each in model.trainable}
        self.extras = {name: slot for name, slot in self.extras.items() if id(slot.parameter) not in others}

    def set_training(self, training: bool) -> None:
        (_in_training.add if training else _in_training.discard)(self)

    def refresh(self) -> None:
        """The model may have replaced a submodule, as one does that copies its student into its teacher."""
        now = _slots(self._roots) if self.extras else {}
        if moved := {
            name: now[name] for name, slot in self.extras.items() if now.get(name, slot).owner is not slot.owner
        }:
            self.extras = self.extras | moved

    def reshard(self) -> None:
        _reshard(each for root in self._roots.values() for each in root.modules())

    def origin(self, digests: Mapping[str, bytes]) -> Origin:
        found = describe_configs(list(self._roots.values())[-1]) if self._roots else {}
        return Origin(dict(sorted(digests.items())), self._config, to_json(found), self._order)

    @property
    def untrained(self) -> list[torch.Tensor | None]:
        """The extras that are or were parameters."""
        return [
            each
            for name, slot in self.extras.items()
            for each in (slot.parameter, self._known.get(name, slot).parameter)
        ]

    def buffers(self) -> dict[str, torch.Tensor]:
        return self.plain([name for name, slot in self.extras.items() if slot.parameter is None])

    def plain(self, names: Sequence[str]) -> dict[str, torch.Tensor]:
        """Those of these extras that any thread can read."""
        found = {name: self.extras[name].get() for name in names if name in self.extras}
        return {name: each.detach() for name, each in found.items() if each is not None and is_plain(each)}

    def newcomers(self) -> dict[str, Slot]:
        """What the model has gained since the start."""
        if not (new := {name: slot for name, slot in _slots(self._roots).items() if name not in self._known}):
            return {}
        known = {id(each) for slot in self._known.values() for each in (slot.parameter, slot.get()) if each is not None}
        return {name: slot for name, slot in new.items() if id(slot.get()) not in known}

    def name_of(self, parameter: torch.Tensor) -> str | None:
        slots = (*self.extras.items(), *self.newcomers().items())
        return next((name for name, slot in slots if slot.get() is parameter), None)

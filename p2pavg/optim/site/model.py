"""What an optimizer knows of the model besides the values that it trains: names, frozen parameters and buffers."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence

import torch
import xxhash
from torch import nn

from p2pavg.internals.torch import WRAPPED, saved_buffers
from p2pavg.optim.site.tensors import is_plain
from p2pavg.reminders import listed
from p2pavg.run.header import Pretrained

logger = logging.getLogger(__name__)

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def _walk(module: nn.Module, prefix: str, seen: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, with the prefix that it would have if nothing were wrapped."""
    seen.add(module)
    yield prefix, module
    for name, child in module.named_children():
        if child not in seen:
            wrapped = name in WRAPPED or (name == "module" and isinstance(module, _PARALLEL))
            yield from _walk(child, prefix if wrapped else f"{prefix}{name}.", seen)


def _buffers_of(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_buffers(recurse=False, remove_duplicate=False))


def digest_names(optimizer: torch.optim.Optimizer) -> bytes:
    """Of the names that torch keeps for `named_parameters()`. Only the text tells a wrapper's prefix here."""
    named = (
        pair
        for each in optimizer.param_groups
        for pair in zip(each.get("param_names", ()), each["params"], strict=False)
    )
    names = [
        [part for part in name.split(".") if part not in (*WRAPPED, "module")]
        for name, each in named
        if each.requires_grad
    ]
    return xxhash.xxh3_64_digest(repr(names).encode()) if names else b""


class Model:
    """`parameters` are the optimizer's. Without a module nothing has a name, and there are no buffers."""

    def __init__(
        self, module: nn.Module | None, parameters: Sequence[torch.Tensor], config: Mapping[str, object] | None = None
    ) -> None:
        self.config = config
        modules = [] if module is None else list(_walk(module, "", set()))
        named: dict[int, tuple[str, torch.Tensor]] = {}  # tied parameters go by their first name
        for prefix, owner in modules:
            for name, each in owner.named_parameters(recurse=False):
                named.setdefault(id(each), (prefix + name, each))
        self.trainable = [each for each in parameters if each.requires_grad]
        if not self.trainable:
            raise ValueError("no parameter has requires_grad set, so there is nothing to train")
        if module is not None and not any(id(each) in named for each in self.trainable):
            raise ValueError("none of the trainable parameters is model's; make the optimizer after wrapping the model")
        known = [*(each for _, each in named.values()), *(each for each in parameters if id(each) not in named)]
        self.frozen = [each for each in known if not each.requires_grad]
        self.frozen_digest = b""  # the stepper sets it, once the trainer has had time to load the model
        self.pretrained: Pretrained | None = None  # a callback sets it, before the first step
        names = (named[id(each)][0] if id(each) in named else str(index) for index, each in enumerate(self.trainable))
        self.names = None if module is None else tuple(names)
        # A module may replace its buffers, so they are looked up at each use.
        self._saved = {prefix + name: (owner, name) for prefix, owner in modules for name in saved_buffers(owner)}

    @property
    def required_digest(self) -> bytes:
        """Of the frozen parameters, where a difference in them is refused and not only warned of."""
        return b"" if self.names is None else self.frozen_digest

    @property
    def has_buffers(self) -> bool:
        return bool(self._saved)

    def buffers(self) -> dict[str, torch.Tensor]:
        found = {name: _buffers_of(owner).get(key) for name, (owner, key) in self._saved.items()}
        return {name: each.detach() for name, each in found.items() if each is not None and is_plain(each)}

    def load_buffers(self, given: Mapping[str, torch.Tensor]) -> None:
        own = self.buffers()
        fitting = {name for name, each in given.items() if name in own and own[name].shape == each.shape}
        with torch.inference_mode():  # an evaluation may have made them
            for name in fitting:
                own[name].copy_(given[name])
        if left := [name for name in own if name not in fitting]:
            logger.warning("This peer keeps its own %s, since the donor has no buffer of that shape", listed(left))

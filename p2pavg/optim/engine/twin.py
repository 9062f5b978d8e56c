"""A small copy of an optimizer and its parameters, on the CPU, whose steps can't reach the original."""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import inspect
import random
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from p2pavg.internals.torch import is_hook
from p2pavg.optim.replica.torch_optimizers import parameters_of
from p2pavg.optim.site.tensors import is_plain, local_part, tensors_in

MAX_BYTES = 1 << 20  # of tensors, in a twin of full size
MAX_OBJECTS = 200_000
MAX_GROUPS = 4  # that count as different sorts
SIDE = 8  # of each dimension, in a shrunk twin


class NoTwin(Exception):
    """This optimizer can't be tried out apart from the original."""


class _Copier:
    """Unlike `deepcopy` it keeps the attributes that an optimizer's `__getstate__` drops, and leaves hooks out."""

    def __init__(self, *, shrunk: bool) -> None:
        self._shrunk, self._bytes = shrunk, 0
        self.made: dict[int, Any] = {}
        self._storages: dict[int, torch.Tensor] = {}

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_plain(part := local_part(tensor)):
            raise NoTwin
        if self._shrunk:
            return part[(slice(SIDE),) * part.dim()].to("cpu", copy=True).contiguous()
        if (storage := part.untyped_storage()).data_ptr() not in self._storages:  # so that views stay views
            self._bytes += storage.nbytes()
            if self._bytes > MAX_BYTES:
                raise NoTwin
            self._storages[storage.data_ptr()] = part.new_empty(0, dtype=torch.uint8).set_(storage).to("cpu", copy=True)
        own = self._storages[storage.data_ptr()].untyped_storage()
        return part.new_empty(0, device="cpu").set_(own, part.storage_offset(), part.shape, part.stride())

    def _key(self, key: object) -> object:
        return id(self.made[key]) if isinstance(key, int) and key in self.made else self.copy(key)

    def copy(self, value: Any) -> Any:
        if id(value) in self.made:
            return self.made[id(value)]
        if len(self.made) > MAX_OBJECTS:
            raise NoTwin
        match value:
            case torch.Tensor():
                made: Any = self._tensor(value).requires_grad_(value.requires_grad)
                self.made[id(value)] = made
                vars(made).update({key: self.copy(each) for key, each in vars(value).items() if torch.is_tensor(each)})
            case dict():
                made = self.made[id(value)] = copy.copy(value)
                made.clear()
                made.update({self._key(key): self.copy(each) for key, each in value.items()})
            case list() | deque() | set():
                made = self.made[id(value)] = copy.copy(value)
                made.clear()
                (made.update if isinstance(made, set) else made.extend)([self.copy(each) for each in value])
            case tuple():
                made = getattr(value, "_make", type(value))([self.copy(each) for each in value])
            case types.MethodType():
                made = types.MethodType(value.__func__, self.copy(value.__self__))
            case type() | types.FunctionType() | types.ModuleType():
                made = value
            case _ if hasattr(value, "__del__"):  # it would free what the original uses
                raise NoTwin
            case _ if hasattr(value, "__dict__") and not isinstance(value, enum.Enum | functools.partial):
                made = self.made[id(value)] = object.__new__(type(value))
                for name, each in vars(value).items():
                    if is_hook(name):
                        vars(made)[name] = {}
                    elif not (callable(each) and callable(getattr(type(value), name, None))):  # as a scheduler's `step`
                        vars(made)[name] = self.copy(each)
            case _:
                made = copy.deepcopy(value)
        return made


class _Fence(TorchFunctionMode):
    """A step may reach the original's tensors through a closure or a global, and other ranks through a collective."""

    def __init__(self, own: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._own = weakref.WeakValueDictionary({id(each): each for each in own})

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
        if collective or any(id(each) not in self._own for each in tensors_in((args, kwargs))):
            raise NoTwin
        result = func(*args, **kwargs or {})
        self._own.update({id(each): each for each in tensors_in(result)})
        return result


@contextlib.contextmanager
def _same_chance() -> Iterator[None]:
    """Every twin draws the same numbers, and the trainer's own go on as if none had."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class Build(NamedTuple):
    shrunk: bool  # it has only a corner of each tensor, which an optimizer with flat buffers won't step
    steps_all: bool  # or else only a parameter of each sort gets gradients, which some optimizers won't have


def _one_of_each_sort(optimizer: Any) -> list[torch.Tensor]:
    sorts: dict[object, torch.Tensor] = {}
    for number, group in enumerate(optimizer.param_groups):
        for each in (each for each in group["params"] if each.requires_grad):
            sort = min(number, MAX_GROUPS), each.dtype, each.dim()
            sorts[sort] = max(sorts.get(sort, each), each, key=lambda one: min(local_part(one).numel(), SIDE**2))
    return list(sorts.values())


class Twin:
    """`parameters` are those that it steps."""

    def __init__(self, optimizer: Any, build: Build) -> None:
        copier, everyone = _Copier(shrunk=build.shrunk), parameters_of(optimizer)
        copier.copy(everyone)  # first, for whatever is kept under their ids
        chosen = everyone if build.steps_all else _one_of_each_sort(optimizer)
        self.parameters = [copier.copy(each) for each in chosen if each.requires_grad]
        self.optimizer = copier.copy(optimizer)
        self._fence = _Fence([each for each in copier.made.values() if isinstance(each, torch.Tensor)])
        self._generator = torch.Generator().manual_seed(0)

    @contextlib.contextmanager
    def fenced(self) -> Iterator[None]:
        """For all that touches its tensors."""
        with _same_chance(), self._fence, torch.no_grad():
            yield

    def noise(self) -> list[torch.Tensor]:
        """For each parameter. All twins of one optimizer give the same."""
        shapes = [(each.shape, each.dtype) for each in self.parameters]
        return [torch.randn(shape, generator=self._generator, device="cpu").to(dtype) for shape, dtype in shapes]

    def step(self) -> None:
        """On gradients that owe nothing to the weights."""
        gradients = self.noise()

        def closure() -> torch.Tensor:
            for each, gradient in zip(self.parameters, gradients, strict=True):
                each.grad = gradient / 100
            return torch.ones((), device="cpu")

        closure()
        self.optimizer.step(*[closure] * ("closure" in inspect.signature(self.optimizer.step).parameters))

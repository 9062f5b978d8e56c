"""The random generators behind a loader's order and a model's dropout: salting them, and putting them back."""

from __future__ import annotations

import contextlib
import hashlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler


def _mix(seed: int, salt: int) -> int:
    """Not a sum, since samplers add the epoch to their seed. 31 bits suit every generator."""
    return int.from_bytes(hashlib.sha256(f"{seed} {salt}".encode()).digest()[:4]) >> 1


def reseed_process(salt: int) -> None:
    """Ranks that had the same seed still do, which a sampler that they split among them relies on."""
    torch.manual_seed(_mix(torch.initial_seed(), salt))
    random.seed(_mix(random.getrandbits(32), salt))
    np.random.seed(_mix(int(np.random.randint(2**31)), salt))


def parts(loader: object) -> Iterator[Any]:
    """The loader and the samplers in it, each once."""
    found = [loader]
    for each in found:
        yield each
        for name in ("sampler", "batch_sampler"):
            if (inner := getattr(each, name, None)) is not None and not any(inner is seen for seen in found):
                found.append(inner)


def generators_of(loader: object) -> list[torch.Generator]:
    found = (getattr(each, "generator", None) for each in parts(loader))
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


def reseed_loader(loader: object, salt: int) -> None:
    for each in parts(loader):
        if isinstance(each, DistributedSampler):
            each.seed = _mix(each.seed, salt)
        elif isinstance(getattr(each, "initial_seed", None), int):  # Accelerate's
            each.initial_seed = _mix(each.initial_seed, salt)
    for generator in generators_of(loader):
        generator.manual_seed(_mix(generator.initial_seed(), salt))


def get_states(generators: Sequence[torch.Generator]) -> list[Any]:
    """Of the process's generators and of those given, as plain data and tensors."""
    name, keys, *rest = np.random.get_state()
    of_numpy = name, np.asarray(keys).tolist(), *rest
    return [random.getstate(), of_numpy, *(each.get_state() for each in (torch.default_generator, *generators))]


def _set_states(generators: Sequence[torch.Generator], states: Sequence[Any]) -> None:
    version, keys, gauss = states[0]
    random.setstate((version, tuple(keys), gauss))
    np.random.set_state(tuple(states[1]))
    for generator, state in zip((torch.default_generator, *generators), states[2:], strict=False):
        generator.set_state(state.cpu())


@contextlib.contextmanager
def drawing_from(generators: Sequence[torch.Generator], states: Sequence[Any]) -> Iterator[None]:
    """Afterwards the process's generators are as they were, and those given go on from `states`."""
    before = get_states([])
    _set_states(generators, states)
    try:
        yield
    finally:
        _set_states([], before)

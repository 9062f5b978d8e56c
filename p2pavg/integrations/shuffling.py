"""Gives peers that run one script with one seed different batches, and different dropout."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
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


def _parts(loader: object) -> Iterator[Any]:
    """The loader and the samplers in it, each once."""
    found = [loader]
    for each in found:
        yield each
        for name in ("sampler", "batch_sampler"):
            if (inner := getattr(each, name, None)) is not None and not any(inner is seen for seen in found):
                found.append(inner)


def reseed_loader(loader: object, salt: int) -> bool:
    """Return whether it is known to shuffle."""
    shuffles, generators = False, {}
    for each in _parts(loader):
        if isinstance(each, DistributedSampler):
            each.seed, shuffles = _mix(each.seed, salt), shuffles or each.shuffle
        elif isinstance(getattr(each, "initial_seed", None), int):  # Accelerate's
            each.initial_seed, shuffles = _mix(each.initial_seed, salt), True
        elif hasattr(each, "generator"):  # without one it draws on the process's
            shuffles |= each is not loader
            if isinstance(each.generator, torch.Generator):
                generators[id(each.generator)] = each.generator
    for generator in generators.values():
        generator.manual_seed(_mix(generator.initial_seed(), salt))
    return shuffles

"""Loaders of every kind. Each example is its own number."""

import collections
import random

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, get_worker_info

COUNT, BATCH = 96, 4


class Stream(IterableDataset):
    def __init__(self, count=COUNT, *, shuffles=False):
        self.count, self.shuffles = count, shuffles

    def __iter__(self):
        worker = get_worker_info()
        numbers = list(range(worker.id, self.count, worker.num_workers) if worker else range(self.count))
        yield from random.sample(numbers, len(numbers)) if self.shuffles else numbers


class OwnSeed(torch.utils.data.Sampler):
    """No generator of it can be found."""

    def __len__(self):
        return COUNT

    def __iter__(self):
        return iter(random.Random(7).sample(range(COUNT), COUNT))


class Resumable:
    """It keeps its place, and shuffles anew for each pass."""

    def __init__(self):
        self.passes = self.done = 0

    def __len__(self):
        return COUNT // BATCH

    def __iter__(self):
        if self.done == len(self):
            self.passes, self.done = self.passes + 1, 0
        order = torch.randperm(COUNT, generator=torch.Generator().manual_seed(self.passes))
        for batch in order.split(BATCH)[self.done :]:
            self.done += 1
            yield batch

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


LOADERS = {
    "in order": lambda: DataLoader(range(COUNT), BATCH),
    "shuffled": lambda: DataLoader(range(COUNT), BATCH, shuffle=True),
    "own generator": lambda: DataLoader(range(COUNT), BATCH, shuffle=True, generator=torch.Generator().manual_seed(0)),
    "own seed": lambda: DataLoader(range(COUNT), BATCH, sampler=OwnSeed()),
    "distributed": lambda: DataLoader(range(COUNT), BATCH, sampler=DistributedSampler(range(COUNT), 1, 0)),
    "batched": lambda: DataLoader(torch.arange(COUNT), None, sampler=BatchSampler(range(COUNT), BATCH, False)),
    "stream": lambda: DataLoader(Stream(), BATCH),
    "shuffled stream": lambda: DataLoader(Stream(shuffles=True), BATCH),
    "list": lambda: collections.UserList(torch.arange(COUNT).split(BATCH)),
    "resumable": Resumable,
}

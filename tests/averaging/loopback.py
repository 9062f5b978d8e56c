"""Averagers on real loopback sockets, all in this process."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch

from p2pavg import DHT, DecentralizedAverager

PATIENCE = 30  # only a failing test waits this long


class Swarm:
    """Peers a, b, c..., in order of seniority, around a seed of their own."""

    def __init__(self, stack):
        self._stack, self._count = stack, 0
        self.address = str(stack.enter_context(DHT(name="seed")).get_visible_maddrs()[0])

    def dht(self, **options):
        self._count += 1
        dht = DHT(self.address, name=chr(ord("a") + self._count - 1), **options)
        self._stack.callback(dht.shutdown)
        return dht

    def averager(self, tensors, dht=None, kind=DecentralizedAverager, **options):
        """A number stands for one tensor that is full of it."""
        tensors = [torch.full((8,), float(tensors))] if isinstance(tensors, int | float) else tensors
        averager = kind(tensors, dht or self.dht(), **{"prefix": "test", "min_matchmaking_time": 0.02, **options})
        self._stack.callback(averager.shutdown)
        return averager

    def averagers(self, *values, **options):
        return [self.averager(value, expected_peers=len(values), **options) for value in values]


def value(averager):
    """The one value that all its elements have."""
    with averager.get_tensors() as tensors:
        (only,) = torch.cat([tensor.detach().flatten().double() for tensor in tensors]).unique().tolist()
    return only


def results(controls):
    return [control.result(PATIENCE) for control in controls]


def average(averagers, **options):
    return results([averager.step(wait=False, **options) for averager in averagers])


def on_threads(function, *columns):
    pool = ThreadPoolExecutor(len(columns[0]))
    try:
        return list(pool.map(function, *columns, timeout=PATIENCE))
    finally:
        pool.shutdown(wait=False)  # a thread that is stuck ends when its averager is shut down


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def named(report):
    return {each.name: str(each.reason) for each in report.excluded}

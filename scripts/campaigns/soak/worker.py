"""One peer's process. It steps when it is told to, injures itself as it is told, and checks its own tensors."""

import concurrent.futures
import ctypes
import gc
import hashlib
import logging
import math
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil
import torch
import trio

from p2pavg import DHT, AllreduceException, DecentralizedAverager, RoundReport
from p2pavg.net.link import BREAKS_KEPT, Link
from scripts.campaigns.soak.fuse import Fuse, Moment, reset_connections

TOLERANCE = 1e-6


@dataclass(frozen=True)
class Setup:
    dht: dict
    averager: dict | None  # none for a seed
    size: int


@dataclass(frozen=True)
class Order:
    number: int  # decides the tensors and the weight, and is unique in a run
    delay: float = 0  # spent in a pure-Python loop
    busy: bool = False  # that loop goes on during the step
    hold_gil: int = 0  # seconds, before the step
    poison: bool = False
    trigger_after: float = 0
    timeout: float | None = None
    injury: str | None = None  # "kill", "stop", "reset" or "cancel"
    moment: Moment | None = None
    measure: bool = False


class Usage(NamedTuple):
    rss: int
    descriptors: int
    threads: int
    objects: int  # of the library's own classes, and trio's tasks


class Fired(NamedTuple):
    at: float


@dataclass
class Result:
    name: str
    report: RoundReport
    members: dict[str, int] = field(default_factory=dict)  # their orders' numbers; empty if the step failed
    error: str | None = None
    correct: bool = False  # the tensors are those members' weighted mean, or after a failure untouched
    digest: str = ""
    coordinator: str | None = None
    triggered: float = 0
    finished: float = 0
    warnings: list[tuple[float, str]] = field(default_factory=list)
    usage: Usage | None = None


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append((time.monotonic(), f"{record.levelname} {record.getMessage()}"))


def weight_of(number: int) -> int:
    return 1 + number % 3


class Worker:
    def __init__(self, name: str, setup: Setup, dht: DHT, pipe) -> None:
        self._name, self._pipe, self._sending = name, pipe, threading.Lock()
        self._pattern = torch.arange(setup.size, dtype=torch.float32) % 1009
        self._flat = torch.zeros(setup.size)
        self._averager = DecentralizedAverager(self._flat.tensor_split(3), dht, prefix="soak", **setup.averager)
        self._fuse, self._control, self._warnings = Fuse(), None, _Warnings()
        logging.getLogger().addHandler(self._warnings)

    def obey(self, order: Order) -> None:
        arrival = time.monotonic() + order.delay
        _spin_until(lambda: time.monotonic() >= arrival)
        if order.hold_gil:
            ctypes.PyDLL(None).sleep(order.hold_gil)
        with self._averager.get_tensors():
            torch.add(self._pattern, _level(order.number), out=self._flat)
            if order.poison:
                self._flat[order.number * 7919 % len(self._flat)] = (math.nan, math.inf)[order.number % 2]
            before = self._digest()
        result = self._step(order)
        self._fuse.fire()
        result.digest = self._digest()
        result.correct = self._is_mean(result.members) if result.members else result.digest == before
        coordinator = self._averager._service.wait().rounds.matchmaker.followed
        result.coordinator = coordinator and coordinator.member.contact.name
        result.warnings, self._warnings.lines = self._warnings.lines, []
        result.usage = _measure() if order.measure else None
        self._send(result)

    def _step(self, order: Order) -> Result:
        self._control = None
        if order.moment:
            self._fuse.arm(order.moment, lambda: self._injure(order))
        self._control = control = self._averager.step(
            (self._name, order.number),
            weight=weight_of(order.number),
            timeout=order.timeout,
            require_trigger=True,
            wait=False,
        )
        self._fuse.reach("stepped")
        if order.trigger_after:
            time.sleep(order.trigger_after)
        result = Result(self._name, RoundReport(), triggered=time.monotonic())
        control.allow_allreduce()
        if order.busy:
            _spin_until(control.done)
        try:
            result.members = dict(control.result().values())
            result.report = self._averager.last_round
        except AllreduceException as error:
            result.error, result.report = str(error), error.report
        except concurrent.futures.CancelledError:
            result.error = "cancelled"
        result.finished = time.monotonic()
        return result

    def _injure(self, order: Order) -> None:
        logging.getLogger("p2pavg.soak").info("Fault: %s at %s", order.injury, order.moment)
        self._send(Fired(time.monotonic()))
        match order.injury:
            case "kill" | "stop":
                signal.raise_signal(signal.SIGKILL if order.injury == "kill" else signal.SIGSTOP)
            case "reset":
                reset_connections()
            case "cancel":
                self._control.cancel()

    def _send(self, message: Fired | Result) -> None:
        with self._sending:
            self._pipe.send(message)

    def _digest(self) -> str:
        return hashlib.sha256(self._flat.numpy()).hexdigest()

    def _is_mean(self, members: dict[str, int]) -> bool:
        numbers = members.values()
        level = sum(weight_of(number) * _level(number) for number in numbers) / sum(map(weight_of, numbers))
        return torch.allclose(self._flat, self._pattern + level, rtol=TOLERANCE, atol=0)


def _level(number: int) -> int:
    """Scattered, so that the wrong members, or a stale piece of an earlier round, give another mean."""
    return 1 + pow(number + 2, 5, 997)


def _spin_until(done: Callable[[], bool]) -> None:
    while not done():
        sum(number * number for number in range(1000))


def _measure() -> Usage:
    gc.collect()
    process, kinds = psutil.Process(), map(type, gc.get_objects())
    objects = sum(kind is trio.lowlevel.Task or str(kind.__module__).startswith("p2pavg") for kind in kinds)
    # A link's record of its breaks takes longer to fill than the other caches, so it counts only beyond its bound.
    objects -= sum(min(len(each.broken_at), BREAKS_KEPT) for each in gc.get_objects() if type(each) is Link)
    return Usage(process.memory_info().rss, process.num_fds(), process.num_threads(), objects)


def run(pipe, name: str, setup: Setup) -> None:
    dht = DHT(name=name, same_host_lanes=False, **setup.dht)
    worker = None if setup.averager is None else Worker(name, setup, dht, pipe)
    pipe.send([str(address) for address in dht.get_visible_maddrs()])
    while True:
        order = pipe.recv()  # a seed gets none
        worker.obey(order)

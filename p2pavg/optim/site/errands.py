"""How a worker gets at tensors on a device, which it leaves to the trainer's thread.

A worker's call could break the capture of a CUDA graph, which torch.compile may begin at any step, and MPS aborts when
two threads use it. So work that reads such tensors, as a snapshot for a joiner does, is an *errand*:

1. The trainer runs it inside its present or next `step`, `finish` or `shutdown`.
2. A trainer that has finished may never call again, so it leaves copies in host memory, which serve in their place.
3. One may also just stay away. CUDA's memory is then read aside, which no capture notices. Other devices have no such
   way, so there the trainer leaves copies after every round.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from p2pavg.allreduce.tensors import torch_bridge
from p2pavg.errors import RemoteError
from p2pavg.locks import MonitorLock, signals_deferred
from p2pavg.net.host.machine import available_memory
from p2pavg.optim.site.model import Model
from p2pavg.optim.site.tensors import is_plain
from p2pavg.runtime import Future, reject, resolve

T = TypeVar("T")
Reach = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]  # gives an errand those tensors, or copies of them

AWAY_SECONDS = 5.0  # after which rule 3 applies
GIVE_UP_SECONDS = 60.0  # where it can't
MEMORY_MARGIN = 3  # copies are left only if so many would fit, since a snapshot is another


class _OutOfReachError(Exception):
    def __init__(self, devices: set[torch.device]) -> None:
        self.devices = devices


class Errands:
    def __init__(self, model: Model) -> None:
        self._model, self._trainer = model, threading.current_thread()
        self._news = MonitorLock()  # of an errand that is done, or of `close`
        self._waiting: deque[tuple[Callable[[Reach], Any], Future[Any]]] = deque()
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by the id of the first, the original
        self._devices: set[torch.device] = set()
        self._has_left_copies = self._closed = False

    def run(self, errand: Callable[[Reach], T]) -> T:
        """On a worker. `errand` may be begun twice, and takes the replica's lock itself. Raises RemoteError."""
        if threading.current_thread() is self._trainer:
            return errand(list)
        try:
            return errand(self._from_copies)
        except _OutOfReachError as error:
            devices = error.devices
        done, can_read = Future[T](), all(map(torch_bridge.can_work_aside, devices))
        self._waiting.append(entry := (errand, done))
        self._news.wait_for(lambda: done.done() or self._closed, AWAY_SECONDS if can_read else GIVE_UP_SECONDS)
        try:
            self._waiting.remove(entry)
        except ValueError:  # the trainer has taken it
            return done.result()
        if not can_read:
            raise RemoteError(f"only its trainer can read {min(map(str, devices))}, and that takes no steps now")
        with torch_bridge.aside(devices):
            return errand(list)

    def _from_copies(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        copies = self._copies
        found = [copies[id(each)][1] if id(each) in copies else each for each in tensors]
        if devices := {each.device for each in found if not each.is_cpu}:
            raise _OutOfReachError(devices)
        return found

    # On the trainer's thread

    def serve(self) -> None:
        self._trainer = threading.current_thread()
        while self._waiting:
            with signals_deferred(), contextlib.suppress(IndexError):  # the worker may have taken it back
                errand, done = self._waiting.popleft()
                try:
                    resolve(done, errand(list))
                except BaseException as error:  # as on a worker, not even a hook's sys.exit() ends the trainer
                    reject(done, error)
                self._news.notify_all()

    def on_change(self) -> None:
        """Once a change of the shared state is queued on the device, and before a worker can take the lock."""
        self._copies, self._has_left_copies = {}, False
        tensors = (*self._model.trainable, *(slot.get() for slot in self._model.extras.values()))
        self._devices = {each.device for each in tensors if each is not None and not each.is_cpu and is_plain(each)}
        for device in self._devices:
            torch_bridge.mark_aside(device)

    def before_return(self, offered: Callable[[], Iterable[torch.Tensor]], *, finished: bool) -> None:
        """At the end of each of the trainer's calls."""
        needs_copies = finished or not all(map(torch_bridge.can_work_aside, self._devices))
        if needs_copies and self._devices and not self._has_left_copies:
            tensors = {id(each): each for each in offered() if not each.is_cpu and is_plain(each)}
            if MEMORY_MARGIN * sum(each.nbytes for each in tensors.values()) <= available_memory():
                self._copies = {key: (each, each.detach().cpu()) for key, each in tensors.items()}
            self._has_left_copies = True
        self.serve()

    def close(self) -> None:
        """No worker waits for the trainer from here on."""
        self._closed = True
        self._news.notify_all()

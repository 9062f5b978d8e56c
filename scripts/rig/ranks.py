"""The ranks of a torch.distributed job, as forks on gloo over loopback, whose methods the parent calls."""

import contextlib
import faulthandler
import logging
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from scripts.rig.checks import CheckError
from scripts.rig.processes import HANG_SECONDS, Process


class Raised(NamedTuple):
    kinds: tuple[str, ...]  # its class, and that one's bases
    message: str


def _serve(pipe: Connection, factory: Callable[[], object], rendezvous: Path, rank: int, size: int, log: Path) -> None:
    with log.open("ab") as file:
        os.dup2(file.fileno(), 2)
    faulthandler.register(signal.SIGQUIT, 2)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(rendezvous), size), rank=rank, world_size=size)
    worker = factory()
    while True:
        method, arguments = pipe.recv()
        try:
            answer = getattr(worker, method)(*arguments)
        except BaseException as error:  # a distributed checkpoint's errors are no `Exception`s
            traceback.print_exc()
            answer = Raised(tuple(each.__name__ for each in type(error).__mro__), str(error))
        pipe.send(answer)


class Job:
    """Each rank makes a worker with `factory`, and adds its messages to `folder/NAME.log`."""

    def __init__(self, name: str, size: int, factory: Callable[[], object], folder: Path) -> None:
        self.name, self.log = name, folder / f"{name}.log"
        rendezvous = Path(tempfile.mkdtemp(prefix="ranks-", dir=folder), "store")
        self.ranks: list[Process] = []
        for rank in range(size):
            arguments = factory, rendezvous, rank, size, self.log
            self.ranks.append(Process(f"{name}:{rank}", _serve, *arguments, log=self.log, level=logging.INFO))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def kill(self) -> None:
        for each in self.ranks:
            each.kill()

    def kill_rank(self, rank: int) -> None:
        """Later calls go to those that are left."""
        self.ranks.pop(rank).kill()

    def send(self, method: str, *arguments: object) -> None:
        for each in self.ranks:
            each.pipe.send((method, arguments))

    def call(self, method: str, *arguments: object) -> list[Any]:
        return together([self], method, *arguments)[0]


def _next_to_answer(ranks: Sequence[Process]) -> Process:
    by_pipe = {each.pipe: each for each in ranks}
    if ready := wait(by_pipe, HANG_SECONDS):
        return by_pipe[ready[0]]
    for each in ranks:
        with contextlib.suppress(ProcessLookupError):
            each.send_signal(signal.SIGQUIT)
        time.sleep(0.2)
    names = ", ".join(each.name for each in ranks)
    raise CheckError(f"{names} said nothing for {HANG_SECONDS:g} s; their logs have their stacks")


def _hear(rank: Process, *, may_raise: bool = False) -> Any:
    if isinstance(answer := rank.hear(), Raised) and not may_raise:
        raise CheckError(f"{rank.name} raised {answer.kinds[0]}: {answer.message}")
    return answer


def hear(jobs: Sequence[Job], *, may_raise: bool = False) -> list[list[Any]]:
    """For each job, what each rank answers. With `may_raise` that can be a `Raised`."""
    answers: dict[Process, Any] = {}
    while silent := [each for job in jobs for each in job.ranks if each not in answers]:
        rank = _next_to_answer(silent)
        answers[rank] = _hear(rank, may_raise=may_raise)
    return [[answers[each] for each in job.ranks] for job in jobs]


def together(jobs: Sequence[Job], method: str, *arguments: object) -> list[list[Any]]:
    for job in jobs:
        job.send(method, *arguments)
    return hear(jobs)


def repeat(jobs: Sequence[Job], method: str, goes_on: Callable[[Job, Mapping[Job, Any]], bool]) -> None:
    """Each job repeats the call at its own pace. `goes_on` gets the latest answer of each that has given one."""
    latest: dict[Job, Any] = {}
    running = {job.ranks[0]: job for job in jobs}
    for job in jobs:
        job.send(method)
    while running:
        job = running[_next_to_answer(list(running))]
        latest[job] = hear([job])[0][0]
        if goes_on(job, latest):
            job.send(method)
        else:
            del running[job.ranks[0]]


def train_through_join(old: Sequence[Job], joiner: Job, steps: int, pause: float = 0.0) -> int:
    """All call `step`, which answers with the global step, until they have had `steps` or more together.

    Return the last, which is a multiple of those. The old ones `pause` between steps until the joiner has the state.
    """
    end = None

    def goes_on(job: Job, latest: Mapping[Job, int]) -> bool:
        nonlocal end
        if end is None and latest.get(joiner, 0) > steps:
            end = (max(latest.values()) // steps + 2) * steps
        if end is None and job is not joiner:
            time.sleep(pause)
        return end is None or latest[job] < end

    repeat([*old, joiner], "step", goes_on)
    return end or 0

"""Connections between a site's first rank and each later one, over a gloo group that nothing else uses.

A *letter* is for the other rank's trainer, who takes it when it likes. A *request* is for its worker, which answers one
at a time. Only this file's threads ever wait inside gloo, so a trainer's signal handlers can run whenever it waits.

Both are pickled, but only between the ranks of one job, and never what a peer has sent unchecked. A numpy array travels
without a copy, and must stay as it is until the answer has come.
"""

from __future__ import annotations

import atexit
import contextlib
import datetime
import itertools
import os
import pickle
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from enum import Enum
from typing import Any

import torch

from p2pavg.locks import MonitorLock
from p2pavg.matchmaking.report import AllreduceException
from p2pavg.optim.site.copier import scratch
from p2pavg.runtime import Future, reject, resolve

CLOSE_SECONDS = 5.0
_FOR_EVER = datetime.timedelta(days=3650)  # a line may be idle. Whoever needs an answer has a bound of its own
_NEVER_SENT = 1  # a tag
_Parcel = tuple[bytes, list[memoryview]]


class RankError(AllreduceException):
    """The site has lost one of its ranks."""


class _Kind(Enum):
    LETTER = 0
    REQUEST = 1
    ANSWER = 2
    REFUSAL = 3
    GOODBYE = 4


def _pack(kind: _Kind, number: int | None, value: object) -> _Parcel:
    arrays: list[pickle.PickleBuffer] = []
    body = pickle.dumps((kind, number, value), protocol=5, buffer_callback=arrays.append)
    return body, [each.raw() for each in arrays]


class Lines:
    """Ranks count from 0 here. `names` are their numbers in the whole job."""

    def __init__(self, gloo: Any, rank: int, names: list[int]) -> None:
        self._gloo, self._names, self._pid = gloo, names, os.getpid()
        self._outboxes = {each: queue.SimpleQueue[_Parcel | None]() for each in ([0] if rank else range(1, len(names)))}
        self._requests = queue.SimpleQueue[tuple[int, int | None, Any] | None]()
        self._letters: deque[tuple[int, Any] | None] = deque()
        self._news = MonitorLock()  # of a letter. It guards the next two
        self._asked: dict[int, tuple[int, Future[Any]]] = {}
        self._ended: dict[int, str] = {}
        self._numbers = itertools.count()
        self._threads: list[threading.Thread] = []

    def start(
        self, serve: Callable[[Any], Any], on_end: Callable[[int, bool], None], close: Callable[[], None]
    ) -> None:
        """`on_end` is told a rank, and whether it has died. It must not wait. `close` is for the interpreter's exit."""
        self._serve, self._on_end, self._at_exit = serve, on_end, close
        jobs: list[tuple[Any, tuple[int, ...]]]
        jobs = [(job, (rank,)) for rank in self._outboxes for job in (self._send_all, self._receive_all)]
        for job, args in [*jobs, (self._work, ())] if jobs else ():
            self._threads.append(threading.Thread(target=job, args=args, name="p2pavg site", daemon=True))
            self._threads[-1].start()
        atexit.register(close)  # a thread that gloo wakes during the exit would abort the process

    def post(self, rank: int, letter: object) -> None:
        if rank not in self._ended:
            self._outboxes[rank].put(_pack(_Kind.LETTER, None, letter))

    def take(self, seconds: float) -> tuple[int, Any] | None:
        """The next letter and its sender. It gives None early when a line ends."""
        self._news.wait_for(lambda: self._letters, seconds)
        return self._letters.popleft() if self._letters else None

    def ask(self, rank: int, request: object) -> Future[Any]:
        """It fails with RankError."""
        if os.getpid() != self._pid:
            raise RankError("this site belongs to the parent process")
        answer, number = Future[Any](), next(self._numbers)
        parcel = _pack(_Kind.REQUEST, number, request)
        with self._news:
            if rank in self._ended:
                reject(answer, RankError(self._ended[rank]))
            else:
                self._asked[number] = rank, answer
                self._outboxes[rank].put(parcel)
        return answer

    def tell(self, rank: int, request: object) -> None:
        """With no answer. It may be for this rank's own worker, and a finalizer may call it."""
        if rank not in self._outboxes:
            self._requests.put((rank, None, request))
        elif rank not in self._ended:
            self._outboxes[rank].put(_pack(_Kind.REQUEST, None, request))

    def close(self) -> None:
        """What was posted before still arrives. Bounded, and harmless twice."""
        threads, self._threads = [each for each in self._threads if each is not threading.current_thread()], []
        atexit.unregister(self._at_exit)
        if os.getpid() != self._pid or not threads:
            return
        for rank in self._outboxes:
            self._end(rank, "the site was shut down")
        self._requests.put(None)
        if not _join(threads):
            for rank in self._outboxes:  # gloo closes all its connections at any timeout, which frees those threads
                with contextlib.suppress(RuntimeError):
                    never = self._gloo.recv([torch.from_numpy(scratch(1))], rank, _NEVER_SENT)
                    never.wait(datetime.timedelta(milliseconds=1))
            _join(threads)
        self._gloo = None

    def _end(self, rank: int, why: str) -> None:
        with self._news:
            if rank in self._ended:
                return
            self._ended[rank] = why
            unanswered = [self._asked.pop(number)[1] for number, (of, _) in list(self._asked.items()) if of == rank]
        self._outboxes[rank].put(_pack(_Kind.GOODBYE, None, None))
        self._outboxes[rank].put(None)
        for answer in unanswered:
            reject(answer, RankError(why))
        self._deliver(None)

    def _deliver(self, letter: tuple[int, Any] | None) -> None:
        self._letters.append(letter)
        self._news.notify_all()

    # The threads

    def _send_all(self, rank: int) -> None:
        with contextlib.suppress(RuntimeError):  # the receiver notices too
            while self._send(rank, self._outboxes[rank].get()):
                pass

    def _send(self, rank: int, parcel: _Parcel | None) -> bool:
        if parcel is not None:
            head = bytearray(pickle.dumps((parcel[0], [len(each) for each in parcel[1]])))
            for each in filter(len, (bytearray(len(head).to_bytes(8)), head, *parcel[1])):
                self._gloo.send([torch.frombuffer(each, dtype=torch.uint8)], rank, 0).wait(_FOR_EVER)
        return parcel is not None

    def _receive_all(self, rank: int) -> None:
        died = False
        try:
            while self._receive(rank):
                pass
        except Exception:  # gloo's, as a rule
            died = True
        if rank not in self._ended:
            self._on_end(rank, died)
            self._end(rank, f"rank {self._names[rank]} has {'died' if died else 'shut down'}")

    def _receive(self, rank: int) -> bool:
        def read(size: int) -> Any:
            into = scratch(size)
            if size:
                self._gloo.recv([torch.from_numpy(into)], rank, 0).wait(_FOR_EVER)
            return into.data

        body, sizes = pickle.loads(read(int.from_bytes(read(8))))  # noqa: S301 - from this job
        kind, number, value = pickle.loads(body, buffers=[read(size) for size in sizes])  # noqa: S301
        if kind is _Kind.LETTER:
            self._deliver((rank, value))
        elif kind is _Kind.REQUEST:
            self._requests.put((rank, number, value))
        elif kind is not _Kind.GOODBYE:
            with self._news:
                _, answer = self._asked.pop(number, (rank, Future()))
            resolve(answer, value) if kind is _Kind.ANSWER else reject(answer, RankError(value))
        return kind is not _Kind.GOODBYE

    def _work(self) -> None:
        while self._answer(self._requests.get()):
            pass

    def _answer(self, asked: tuple[int, int | None, Any] | None) -> bool:
        if asked is not None:
            rank, number, request = asked
            try:
                parcel = _pack(_Kind.ANSWER, number, self._serve(request))
            except Exception as error:
                parcel = _pack(_Kind.REFUSAL, number, str(error))
            if number is not None:
                self._outboxes[rank].put(parcel)
        return asked is not None


def _join(threads: list[threading.Thread]) -> bool:
    deadline = time.monotonic() + CLOSE_SECONDS
    for each in threads:
        each.join(max(deadline - time.monotonic(), 0))
    return not any(each.is_alive() for each in threads)

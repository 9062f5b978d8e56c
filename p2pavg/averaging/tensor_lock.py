"""The lock on an averager's tensors. The network thread waits for it as a task, never by blocking.

A user's `get_tensors` excludes everything else. An exchange and state downloads only read, so they can overlap.
Applying a round excludes downloads too. A round that is waiting goes before new writers and downloads.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator

import trio

logger = logging.getLogger(__name__)

REMINDER_SECONDS = 10.0


class TensorLock:
    def __init__(self) -> None:
        self._state = threading.Condition()
        self._writer: int | None = None
        self._readers: set[int] = set()
        self._exchanging = self._applying = False  # or about to
        self._wake_round: Callable[[], None] | None = None

    def held_by_this_thread(self) -> bool:
        return threading.get_ident() == self._writer or threading.get_ident() in self._readers

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Inside `reading` or `writing` it does nothing, so `get_current_state` may call `get_tensors`."""
        if self.held_by_this_thread():
            yield
            return
        try:
            with self._state:
                self._wait(lambda: self._writer is None and not self._readers and not self._exchanging)
                self._writer = threading.get_ident()
            yield
        finally:
            self._release()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        if self.held_by_this_thread():
            yield
            return
        try:
            with self._state:
                self._wait(lambda: self._writer is None and not self._applying)
                self._readers.add(threading.get_ident())
            yield
        finally:
            self._release()

    def _wait(self, is_free: Callable[[], bool]) -> None:
        while not self._state.wait_for(is_free, REMINDER_SECONDS):
            holder = "another thread" if self._writer else "a round" if self._exchanging else "a state download"
            logger.warning("Waiting for the averager's tensors, which %s holds", holder)

    def _release(self) -> None:
        with self._state:
            self._readers.discard(threading.get_ident())
            if self._writer == threading.get_ident():
                self._writer = None
            self._state.notify_all()
            if self._wake_round:
                self._wake_round()

    @contextlib.contextmanager
    def exchanging(self) -> Iterator[None]:
        """Keeps new writers out at once. `writer_gone` says when the tensors are the round's."""
        with self._state:
            self._exchanging = True
        try:
            yield
        finally:
            with self._state:
                self._exchanging = self._applying = False
                self._state.notify_all()

    async def writer_gone(self) -> None:
        await self._until(lambda: self._writer is None)

    async def readers_gone(self) -> None:
        """Keeps new readers out until `exchanging` ends."""
        with self._state:
            self._applying = True
        await self._until(lambda: not self._readers)

    async def _until(self, is_free: Callable[[], bool]) -> None:
        token = trio.lowlevel.current_trio_token()
        try:
            while True:
                with self._state:
                    if is_free():
                        return
                    released = trio.Event()
                    self._wake_round = functools.partial(token.run_sync_soon, released.set)
                await released.wait()
        finally:
            with self._state:
                self._wake_round = None

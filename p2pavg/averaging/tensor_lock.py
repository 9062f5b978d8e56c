"""The lock on an averager's tensors. The network thread waits for it as a task, never by blocking.

A user's `get_tensors` excludes everything else. An exchange and state downloads only read, so they can overlap.
Applying a round excludes downloads too. A round that is waiting goes before new writers and downloads.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

import trio

from p2pavg.locks import RECHECK_SECONDS, MonitorLock
from p2pavg.reminders import REMINDER_SECONDS
from p2pavg.runtime import waker

logger = logging.getLogger(__name__)


class TensorLock:
    def __init__(self) -> None:
        self._state = MonitorLock()
        self._writers: set[int] = set()  # by thread; one at most
        self._readers: set[int] = set()
        self._exchanging = self._applying = False  # or about to
        self._wake_round: Callable[[], None] | None = None

    def held_by_this_thread(self) -> bool:
        return threading.get_ident() in self._writers or threading.get_ident() in self._readers

    def writing(self) -> contextlib.AbstractContextManager[None]:
        """Inside `reading` or `writing` it does nothing, so `get_current_state` may call `get_tensors`."""
        return self._holding(self._writers, lambda: not (self._writers or self._readers or self._exchanging))

    def reading(self) -> contextlib.AbstractContextManager[None]:
        return self._holding(self._readers, lambda: not (self._writers or self._applying))

    @contextlib.contextmanager
    def _holding(self, holders: set[int], is_free: Callable[[], bool]) -> Iterator[None]:
        if self.held_by_this_thread():
            yield
            return
        thread = threading.get_ident()  # after Ctrl-C, this generator may be closed by another

        def take() -> bool:
            if is_free():
                holders.add(thread)
            return thread in holders

        try:
            while not self._state.wait_for(take, REMINDER_SECONDS):
                holder = "another thread" if self._writers else "a round" if self._exchanging else "a state download"
                logger.warning("Waiting for the averager's tensors, which %s holds", holder)
            yield
        finally:
            holders.discard(thread)  # first, and in C, so that Ctrl-C can't come before it
            with self._state:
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
        await self._until(lambda: not self._writers)

    async def readers_gone(self) -> None:
        """Keeps new readers out until `exchanging` ends."""
        with self._state:
            self._applying = True
        await self._until(lambda: not self._readers)

    async def _until(self, is_free: Callable[[], bool]) -> None:
        try:
            while True:
                with self._state:
                    if is_free():
                        return
                    released = trio.Event()
                    self._wake_round = waker(released)
                with trio.move_on_after(RECHECK_SECONDS):
                    await released.wait()
        finally:
            with self._state:
                self._wake_round = None

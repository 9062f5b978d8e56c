"""Locks that Ctrl-C can't leave held, for whatever a user's thread takes.

KeyboardInterrupt can be raised at the start of any Python function, and behind any call. `threading.Condition` takes
and frees its lock in such functions, so now and then it stays taken, and the next thread that needs it hangs. The same
goes for `threading.Event` and `concurrent.futures.Future`, which are built on it.
"""

from __future__ import annotations

import _thread
import math
import threading
import time
from collections.abc import Callable

RECHECK_SECONDS = 0.5  # Ctrl-C may fall between a change and its notice, so no waiter relies on the notice alone


class SafeLock(_thread.RLock):  # type: ignore[misc]  # typeshed calls it final, but it is a base type
    """`with` frees it in C, where nothing interrupts. It is reentrant, for signal handlers and finalizers."""

    def __enter__(self) -> bool:  # type: ignore[override]  # typeshed makes it an alias of `acquire`
        # Python 3.14 can interrupt between a C `__enter__` and its block, and then skips `__exit__` (CPython's
        # gh-148874). No version interrupts behind the return of a Python function.
        taken: list[bool] = []
        try:
            taken.extend(map(self.acquire, [True]))  # takes it and notes so in one call into C
        except BaseException:
            if taken:
                self.release()
            raise
        return True


class MonitorLock(SafeLock):  # type: ignore[misc]
    """One that can be waited on, like a `threading.Condition`."""

    def __init__(self) -> None:
        self._sleepers: set[_thread.LockType] = set()

    def notify_all(self) -> None:
        with self:
            while self._sleepers:
                self._sleepers.pop().release()

    def wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Call it without the lock. `condition` runs with it, and so may claim what it finds free."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            sleeper = threading.Lock()
            sleeper.acquire()
            try:
                with self:
                    if condition():
                        return True
                    if not (left := deadline - time.monotonic()) > 0:
                        return False
                    self._sleepers.add(sleeper)
                sleeper.acquire(timeout=min(left, RECHECK_SECONDS))
            finally:
                with self:
                    self._sleepers.discard(sleeper)

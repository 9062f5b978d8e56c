"""Locks that Ctrl-C can't leave held, for whatever a user's thread takes, and a block that no signal can break off.

KeyboardInterrupt can be raised at the start of any Python function, and behind any call. `threading.Condition` takes
and frees its lock in such functions, so now and then it stays taken, and the next thread that needs it hangs. The same
goes for `threading.Event` and `concurrent.futures.Future`, which are built on it.
"""

from __future__ import annotations

import _thread
import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

RECHECK_SECONDS = 0.5  # Ctrl-C may fall between a change and its notice, so no waiter relies on the notice alone
_DEFERRED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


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


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Keeps Python's signal handlers out of a change. They run when the block ends, so it must not wait for a peer.

    A handler runs between any two bytecodes. One that raises, as Ctrl-C's does, would leave half an outer step, and one
    that saves a checkpoint, as on a job's pre-emption, would store it.
    """
    numbers = [getattr(signal, name) for name in _DEFERRED if threading.current_thread() is threading.main_thread()]
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    with contextlib.ExitStack() as afterwards:
        deferring = True

        def defer(number: int, frame: FrameType | None) -> None:
            if deferring:
                afterwards.callback(handlers[number], number, frame)
            else:  # another handler has raised before this one was put back
                handlers[number](number, frame)

        try:
            for number in handlers:
                signal.signal(number, defer)
            yield
        finally:
            deferring = False
            for number, handler in handlers.items():
                signal.signal(number, handler)

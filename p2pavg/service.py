"""The life of a long-lived object: an async context manager, held open on the network thread for blocking callers."""

from __future__ import annotations

import concurrent.futures
import logging
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

import trio

from p2pavg.errors import ShutdownError
from p2pavg.runtime import Future, Runtime

T = TypeVar("T")
R = TypeVar("R")
logger = logging.getLogger(__name__)

CANCEL_SECONDS = 2.0  # how long `stop` waits for the cancel that follows `stop_timeout`


class Service(Generic[T]):
    """A service with a parent starts when the parent is ready, and stops before the parent does."""

    def __init__(
        self,
        what: str,
        opener: Callable[[], AbstractAsyncContextManager[T]],
        *,
        stop_timeout: float,
        parent: Service[Any] | None = None,
    ) -> None:
        self.ready: Future[T] = Future()
        self._what, self._opener, self._stop_timeout, self._parent = what, opener, stop_timeout, parent
        self._runtime = Runtime.get()
        self._lock = threading.Lock()
        self._children: dict[Service[Any], None] = {}
        self._life: Future[None] | None = None
        self._stopping = False
        self._stop = trio.Event()
        self._settled = trio.Event()  # ready, or never will be
        self._scope = trio.CancelScope()
        self._calls: dict[trio.CancelScope, None] = {}
        self._failure: Exception | None = None

    @property
    def alive(self) -> bool:
        return self._life is not None and not (self._life.done() or self._stopping or self._runtime.inherited)

    def start(self) -> None:
        """Harmless twice."""
        with self._lock:
            if self._stopping:
                raise self._ended()
            if self._life is not None:
                return
            if self._parent:
                self._life = self._parent.submit(lambda _: self._live())
                self._parent._children[self] = None
            else:
                self._life = self._runtime.submit(self._live)
            self._runtime.on_exit(self.stop)

    def wait(self, timeout: float | None = None) -> T:
        """Wait for start-up, and raise what it raised."""
        self._check()
        life: Future[Any] = self._life or self.ready
        concurrent.futures.wait([self.ready, life], timeout, concurrent.futures.FIRST_COMPLETED)
        if self.ready.done():
            return self.ready.result()
        if life.done():
            raise life.exception() or self._ended()
        raise TimeoutError(f"the {self._what} is still starting after {timeout:g} s")

    def submit(self, function: Callable[[T], Awaitable[R]]) -> Future[R]:
        """Run `function` on the network thread once the service is ready. Stopping ends it with ShutdownError."""
        self._check()
        return self._runtime.submit(self._call, function)

    def run(self, function: Callable[[T], Awaitable[R]]) -> R:
        """Like `submit`, but waits. Ctrl-C cancels the call."""
        self._check()
        return self._runtime.run(self._call, function)

    def stop(self) -> None:
        """Bounded, and harmless twice. In a forked child it does nothing."""
        if self._runtime.inherited:
            return
        for child in reversed(list(self._children)):
            child.stop()
        with self._lock:
            self._stopping = True
        if self._life is not None and not self._life.done():
            self._runtime.call_soon(self._begin_stop)
            if not concurrent.futures.wait([self._life], self._stop_timeout + CANCEL_SECONDS).done:
                logger.warning("The %s is still stopping after %g s; going on", self._what, self._stop_timeout)
        self._runtime.forget(self.stop)
        if self._parent:
            self._parent._children.pop(self, None)

    def _check(self) -> None:
        if self._runtime.inherited:
            raise ShutdownError(f"this {self._what} belongs to the parent process; make a new one after a fork")
        if self._stopping:
            raise self._ended()
        if self._life is None:
            raise ShutdownError(f"the {self._what} isn't started; pass start=True or call run_in_background()")

    def _ended(self) -> ShutdownError:
        return ShutdownError(f"the {self._what} " + (f"failed: {self._failure}" if self._failure else "was shut down"))

    def _begin_stop(self) -> None:
        self._stop.set()
        if not self._settled.is_set():
            self._scope.cancel()
        self._scope.deadline = min(self._scope.deadline, trio.current_time() + self._stop_timeout)

    async def _call(self, function: Callable[[T], Awaitable[R]]) -> R:
        if not self._settled.is_set():
            await self._settled.wait()
        if not self._stop.is_set():
            with trio.CancelScope() as scope:
                self._calls[scope] = None
                try:
                    return await function(self.ready.result())
                finally:
                    del self._calls[scope]
        raise self._ended()

    async def _live(self) -> None:
        try:
            with self._scope:
                async with self._opener() as value:
                    self.ready.resolve(value)
                    self._settled.set()
                    try:
                        await self._stop.wait()
                    finally:
                        for call in self._calls:
                            call.cancel()
        except Exception as error:
            self._failure = error
            if self.ready.done():
                logger.exception("The %s failed", self._what)
        finally:
            self.ready.reject(self._failure or self._ended())
            self._stop.set()
            self._settled.set()

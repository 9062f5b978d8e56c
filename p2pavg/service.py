"""The life of a long-lived object: an async context manager, held open on the network thread for blocking callers."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Self, TypeVar

import trio

from p2pavg.errors import P2PAvgError, ShutdownError
from p2pavg.locks import SafeLock
from p2pavg.runtime import Future, Runtime, resolve, wait_until_done

T = TypeVar("T")
R = TypeVar("R")
logger = logging.getLogger(__name__)

CANCEL_SECONDS = 2.0  # how long anyone waits for a cancelled service to close
_OVERLOOKED = "_p2pavg_overlooked"


def unwinding_error() -> Exception | None:
    """The exception that this thread is handling, or that has ended the program. Ctrl-C and `sys.exit` are none."""
    is_interactive = hasattr(sys, "ps1")  # where the last one may be long past
    error = sys.exception() or (None if is_interactive else getattr(sys, "last_value", None))
    return error if isinstance(error, Exception) and _OVERLOOKED not in vars(error) else None


def overlook_handled_error() -> None:
    """What begins in an `except` block, as a second try does, may end there without having failed."""
    if error := sys.exception():
        vars(error)[_OVERLOOKED] = True  # a reference would keep its frames, and the tensors in them


class Service(Generic[T]):
    """A service with a parent starts when the parent is ready, and stops before the parent does.

    An error in one of its tasks or callbacks ends it and its children, and nothing else. Every later use raises a
    ShutdownError with that cause.

    `before_stop` is called once, on the thread that stops it while it is running. It must be bounded.
    """

    _value: T  # once it has started

    def __init__(
        self,
        what: str,
        opener: Callable[[], AbstractAsyncContextManager[T]],
        *,
        stop_timeout: float,
        parent: Service[Any] | None = None,
        before_stop: Callable[[], None] | None = None,
    ) -> None:
        self._before_stop = before_stop
        self._what, self._opener, self._stop_timeout, self._parent = what, opener, stop_timeout, parent
        self._runtime = Runtime.get()
        self._lock = SafeLock()  # a signal handler may call `stop` while it is held
        self._children: dict[Service[Any], None] = {}
        self._life: Future[None] | None = None
        self._stopping = False
        self._stop = trio.Event()
        self._settled = trio.Event()  # ready, or never will be
        self._started: Future[None] = Future()  # the same, for blocking callers
        self._closed = trio.Event()
        self._scope = trio.CancelScope()
        self._calls: dict[trio.CancelScope, None] = {}
        self._failure: BaseException | None = None

    @property
    def begun(self) -> bool:
        return self._life is not None

    @property
    def value(self) -> T | None:
        """None until it has started. It stays after a stop, and never waits."""
        return getattr(self, "_value", None)

    @property
    def alive(self) -> bool:
        return self._life is not None and not (
            self._life.done() or self._stopping or self._failure or self._runtime.inherited
        )

    def start(self) -> None:
        """Harmless twice."""
        with self._lock:
            if self._stopping:
                raise self._ended()
            if self._life is not None:
                return
            if self._parent:
                self._parent._check()
                self._parent._children[self] = None
            self._life = self._runtime.submit(self._live)
            self._runtime.on_exit(self.stop)

    def wait(self, timeout: float | None = None) -> T:
        """Wait for start-up, and raise what it raised."""
        self._check()
        if not wait_until_done(self._started, timeout):
            raise TimeoutError(f"the {self._what} is still starting after {timeout:g} s")
        if not hasattr(self, "_value"):  # a SystemExit isn't passed on, since it would end the caller without a word
            raise self._failure if isinstance(self._failure, Exception) else self._ended()
        if self._failure:
            raise self._ended()
        return self._value

    def call_soon(self, function: Callable[..., object], *args: object) -> None:
        """Run a quick function on the network thread. Calls keep their order. If it raises, the service fails."""

        def call() -> None:
            try:
                function(*args)
            except BaseException as error:
                self.fail(error)

        self._runtime.call_soon(call)

    def submit(self, function: Callable[[T], Awaitable[R]]) -> Future[R]:
        """Run `function` on the network thread once the service is ready. Stopping ends it with ShutdownError."""
        self._check()
        return self._runtime.submit(self._call, function)

    def run(self, function: Callable[[T], Awaitable[R]]) -> R:
        """Like `submit`, but waits. Ctrl-C cancels the call."""
        self._check()
        return self._runtime.run(lambda: self._call(function))

    def stop(self) -> None:
        """Bounded, and harmless twice. In a forked child it does nothing, and on the network thread it doesn't wait."""
        if self._runtime.inherited:
            return
        before, self._before_stop = self._before_stop, None
        try:
            if before and self.alive and self.value is not None and not Runtime.is_own_thread():
                before()
        finally:
            self._stop_now()

    def _stop_now(self) -> None:
        for child in reversed(list(self._children)):
            child.stop()
        with self._lock:
            self._stopping = True
        with contextlib.suppress(ShutdownError):  # also with no `_life`: Ctrl-C may have cut `start` short
            self._runtime.call_soon(self._begin_stop)
        if self._life is not None and not self._life.done():
            if Runtime.is_own_thread():  # a finalizer may run there
                return
            if not wait_until_done(self._life, self._stop_timeout + CANCEL_SECONDS):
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
        failure, parent = self._failure, self._parent
        if failure is None and parent and parent._failure and not self._stopping:  # it is closing for that reason
            failure = parent._ended()
        if failure is None:
            return ShutdownError(f"the {self._what} was shut down")
        error = ShutdownError(f"the {self._what} failed: {str(failure) or repr(failure)}")
        error.__cause__ = failure
        return error

    def fail(self, error: BaseException) -> None:
        """On the network thread."""
        self._failure = self._failure or error
        self._stop.set()
        self._scope.cancel()
        if self._settled.is_set() and not isinstance(error, ShutdownError):  # a parent reports its own failure
            if isinstance(error, P2PAvgError):
                logger.error("The %s failed: %s", self._what, error)
            else:
                logger.error("The %s failed", self._what, exc_info=error)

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
                    return await function(self._value)
                finally:
                    del self._calls[scope]
        if not (self._stopping or self._failure):  # a task's error comes out only once its siblings have ended
            with trio.move_on_after(CANCEL_SECONDS):
                await self._closed.wait()
        raise self._ended()

    async def _live(self) -> None:
        try:
            with self._scope:
                await (self._parent._call(lambda _: self._hold()) if self._parent else self._hold())
        except trio.Cancelled:
            raise
        except BaseException as error:
            self.fail(error)
        finally:
            self._stop.set()
            self._closed.set()
            self._settle()

    async def _hold(self) -> None:
        async with self._opener() as self._value:
            self._settle()
            try:
                await self._stop.wait()
            finally:
                self._stop.set()  # after a failure too, so that no call starts on what is being closed
                for call in self._calls:
                    call.cancel()

    def _settle(self) -> None:
        self._settled.set()
        resolve(self._started, None)


class Background(Generic[T]):
    """What users see of a service: the same six methods on a DHT and on an averager."""

    _service: Service[T]

    def run_in_background(self, await_ready: bool = True, timeout: float | None = None) -> None:
        """Start an object that was made with `start=False`. Harmless twice."""
        self._service.start()
        if await_ready:
            try:
                self.wait_until_ready(timeout)
            except TimeoutError:
                raise
            except BaseException:  # after Ctrl-C in the constructor, nobody has the object to shut it down
                self.shutdown()
                raise

    def wait_until_ready(self, timeout: float | None = None) -> None:
        """Wait for start-up, and raise what it raised. A TimeoutError leaves it running."""
        self._service.wait(timeout)

    def is_alive(self) -> bool:
        return self._service.alive

    def shutdown(self) -> None:
        """Bounded, and harmless twice. A DHT stops its averagers first; an averager leaves its DHT running."""
        self._service.stop()

    def __enter__(self) -> Self:
        if not self._service.begun:
            self.run_in_background()
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

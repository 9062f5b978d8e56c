"""The one background trio thread, and the bridge that blocking callers use.

The thread starts on first use and serves every DHT and averager in the process. A forked child forgets it, and
starts its own if it needs one. No error in a task or a callback ends it, not even SystemExit.
"""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import functools
import logging
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

import trio

from p2pavg.errors import ShutdownError
from p2pavg.internals import python
from p2pavg.locks import SafeLock

T = TypeVar("T")
logger = logging.getLogger(__name__)

EXIT_TIMEOUT = 3.0  # how long the interpreter's exit waits for the thread, once the exit hooks have run


class Future(python.SafeFuture[T]):
    """A future that asyncio and trio can await, and whose callbacks stay off the network thread."""

    def __init__(self) -> None:
        super().__init__()
        self._callbacks: list[Callable[[Any], object]] = []
        super().add_done_callback(Future._call_back)

    def result(self, timeout: float | None = None) -> T:
        if not wait_until_done(self, timeout):
            raise TimeoutError
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not wait_until_done(self, timeout):
            raise TimeoutError
        return super().exception()

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        with self._lock:
            if not self.done():
                self._callbacks.append(fn)
                return
        super().add_done_callback(fn)

    def _call_back(self: Any) -> None:
        def invoke() -> None:
            for callback in self._callbacks:
                _call_safely(callback, self)

        if not Runtime.is_own_thread():
            for callback in self._callbacks:
                self.add_done_callback(callback)  # which calls it now, and lets Ctrl-C through
        elif self._callbacks:
            try:
                trio.lowlevel.start_thread_soon(invoke, lambda _: None, name="p2pavg callbacks")
            except RuntimeError:  # an exiting interpreter starts no more threads
                invoke()

    def set_running_or_notify_cancel(self) -> bool:
        with self._lock:
            return not self.cancelled() and super().set_running_or_notify_cancel()

    def __await__(self) -> Generator[Any, None, T]:
        if trio.lowlevel.in_trio_task():
            return self._wait_in_trio().__await__()
        import asyncio

        return asyncio.wrap_future(self).__await__()

    async def _wait_in_trio(self) -> T:
        wake = waker(done := trio.Event())
        self.add_done_callback(lambda _: wake())
        try:
            await done.wait()
        except trio.Cancelled:
            self.cancel()
            raise
        return self.result()


def waker(event: trio.Event) -> Callable[[], None]:
    """Call it in a trio task. Any thread may call what it returns, to set the event."""
    call_soon = Runtime.get().call_soon if Runtime.is_own_thread() else trio.lowlevel.current_trio_token().run_sync_soon

    def wake() -> None:
        with contextlib.suppress(ShutdownError, trio.RunFinishedError):
            call_soon(event.set)

    return wake


def _call_safely(function: Callable[..., object], *args: object) -> None:
    try:
        function(*args)
    except BaseException:
        with contextlib.suppress(BaseException):  # a logging filter is the user's code too
            logger.exception("%r failed", function)


def wait_until_done(future: Future[Any], timeout: float | None = None) -> bool:
    """Return whether it is. Use this and not `concurrent.futures.wait`, which Ctrl-C can leave holding its lock."""
    return future._lock.wait_for(future.done, timeout)


def resolve(future: Future[T], result: T) -> None:
    """Set the result, unless a cancel came first."""
    with contextlib.suppress(concurrent.futures.InvalidStateError):
        future.set_result(result)


def reject(future: Future[T], error: BaseException) -> None:
    """Set the exception, unless a cancel came first."""
    with contextlib.suppress(concurrent.futures.InvalidStateError):
        future.set_exception(error)


class _Task(Future[T]):
    """The future of a coroutine on the network thread. Cancelling one cancels the other."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self._runtime = runtime
        self._scope = trio.CancelScope()

    def cancel(self) -> bool:
        cancelled = super().cancel()
        if cancelled:
            with contextlib.suppress(ShutdownError):
                self._runtime.call_soon(self._scope.cancel)
        return cancelled

    async def run(self, function: Callable[..., Awaitable[T]], args: tuple[object, ...]) -> None:
        try:
            if not self.cancelled():
                with self._scope:
                    resolve(self, await function(*args))
        except trio.Cancelled:  # the task ends here, so it needn't go on to the nursery, where a stray one is a crash
            reject(self, ShutdownError("the interpreter is exiting"))
        except BaseException as error:  # not even SystemExit may end the thread that all others share
            reject(self, error)


class Runtime:
    _instance: Runtime | None = None
    _creating = SafeLock()  # a signal handler may run while it is held

    def __init__(self) -> None:
        python.check()
        self._pid, self._ended = os.getpid(), False
        # Not trio's `run_sync_soon`: that takes a plain lock, which Ctrl-C can leave held on Python 3.14.
        self._calls: deque[Callable[[], object]] = deque()
        self._woken, self._wakeup = os.pipe()  # open for life, since any thread may write at any time
        os.set_blocking(self._wakeup, False)
        self._exit_hooks: dict[Callable[[], object], None] = {}
        self._started: Future[trio.Nursery] = Future()
        self._thread = threading.Thread(target=self._run_thread, name="p2pavg", daemon=True)
        self._thread.start()
        self._nursery = self._started.result()  # a runtime that fails to start is not kept

    @classmethod
    def get(cls) -> Runtime:
        if cls._instance is None:  # asked first without the lock, for which the network thread must never wait
            with cls._creating:
                cls._instance = cls._instance or cls()
        return cls._instance

    @classmethod
    def is_own_thread(cls) -> bool:
        return cls._instance is not None and threading.current_thread() is cls._instance._thread

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, whose thread didn't come along."""
        return self._pid != os.getpid()

    def call_soon(self, function: Callable[..., object], *args: object) -> None:
        """Run a quick function on the network thread. Calls keep their order.

        An error is only logged. `Service.call_soon` has it end the object that it concerns.
        """
        if self.inherited:
            raise ShutdownError("this object belongs to the parent process; make a new one after a fork")
        self._calls.append(functools.partial(function, *args))
        if self._ended:  # asked second, so that the thread's last look finds every call that doesn't raise
            raise ShutdownError("the interpreter is exiting")
        with contextlib.suppress(BlockingIOError):  # a full pipe wakes it too
            os.write(self._wakeup, b".")

    def submit(self, function: Callable[..., Awaitable[T]], *args: object) -> Future[T]:
        """Start `function(*args)` on the network thread."""
        task: _Task[T] = _Task(self)
        self._start(task, function, args)
        return task

    def _start(self, task: _Task[T], function: Callable[..., Awaitable[T]], args: tuple[object, ...]) -> None:
        def start() -> None:
            try:
                self._nursery.start_soon(task.run, function, args)
            except RuntimeError:
                reject(task, ShutdownError("the interpreter is exiting"))

        self.call_soon(start)

    def run(self, function: Callable[..., Awaitable[T]], *args: object) -> T:
        """Run `function(*args)` on the network thread and wait for it. Ctrl-C cancels it."""
        if self.is_own_thread():
            raise RuntimeError("a blocking p2pavg call was made on p2pavg's network thread")
        task: _Task[T] = _Task(self)
        try:
            self._start(task, function, args)
            return task.result()
        finally:
            task.cancel()

    def on_exit(self, hook: Callable[[], object]) -> None:
        """Have the interpreter's exit call `hook`, which must be bounded. The newest hook runs first."""
        self._exit_hooks[hook] = None

    def forget(self, hook: Callable[[], object]) -> None:
        self._exit_hooks.pop(hook, None)

    def _run_thread(self) -> None:
        try:
            trio.run(self._serve)
        except Exception as error:
            if self._started.done():
                raise
            self._started.set_exception(error)

    async def _serve(self) -> None:
        try:
            async with trio.open_nursery() as outer:
                outer.start_soon(self._take_calls)  # it outlives the tasks, which may need calls to end
                async with trio.open_nursery() as nursery:
                    self._started.set_result(nursery)
                    await trio.sleep_forever()
                outer.cancel_scope.cancel()
        finally:
            self._ended = True
            self._make_calls()

    async def _take_calls(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._woken)
            os.read(self._woken, select.PIPE_BUF)
            self._make_calls()

    def _make_calls(self) -> None:
        for _ in range(len(self._calls)):
            _call_safely(self._calls.popleft())

    def _exit(self) -> None:
        # A daemon thread that is killed inside native code can abort the process, so ours is ended first.
        with contextlib.suppress(KeyboardInterrupt):
            while self._exit_hooks:
                try:
                    self._exit_hooks.popitem()[0]()
                except Exception:
                    logger.exception("Stopping at exit failed")
        with contextlib.suppress(KeyboardInterrupt, ShutdownError):
            self.call_soon(self._nursery.cancel_scope.cancel)
            self._thread.join(EXIT_TIMEOUT)

    @classmethod
    def _at_exit(cls) -> None:
        if cls._instance is not None:
            cls._instance._exit()

    @classmethod
    def _after_fork(cls) -> None:
        cls._instance, cls._creating = None, SafeLock()


atexit.register(Runtime._at_exit)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=Runtime._after_fork)

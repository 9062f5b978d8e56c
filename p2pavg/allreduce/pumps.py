"""The two ways to drive a flow: a native thread on real sockets, and trio's tasks on the simulator's streams."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import trio

from p2pavg import _native
from p2pavg.errors import ConnectionLostError
from p2pavg.net.host.environment import Stream
from p2pavg.net.tasks import open_tasks


class ThreadPump:
    def __init__(self, flow: _native.Flow) -> None:
        self._flow = flow

    async def run(self, tasks: trio.Nursery, on_news: Callable[[], None]) -> None:
        """`tasks` must end only after the flow has been stopped."""
        pump = self._flow.start_pump(trio.current_time())
        if self._flow.has_long_orders:
            tasks.start_soon(self._fill_orders, pump)
        while True:
            on_news()
            await trio.lowlevel.wait_readable(pump.bell)
            self._flow.take_news()

    async def _fill_orders(self, pump: _native.Pump) -> None:
        """The round can't end before this thread has, since it writes to the round's memory."""
        await trio.to_thread.run_sync(pump.fill_orders, limiter=trio.CapacityLimiter(1))

    def watching(self, wire: _native.Wire, stream: Stream) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()


class TaskPump:
    def __init__(self, flow: _native.Flow) -> None:
        self._flow = flow
        self._sleep = trio.CancelScope()
        self._idle: dict[tuple[_native.Wire, str], trio.Event] = {}  # watchers, until the flow sets their flag

    async def run(self, tasks: trio.Nursery, on_news: Callable[[], None]) -> None:
        while True:
            with trio.CancelScope() as self._sleep:
                self._sleep.deadline = self._flow.advance(trio.current_time())
                for (wire, flag), wanted in self._idle.items():
                    if getattr(wire, flag):
                        wanted.set()
                on_news()
                await trio.sleep_forever()

    @contextlib.asynccontextmanager
    async def watching(self, wire: _native.Wire, stream: Stream) -> AsyncIterator[None]:
        async with open_tasks() as tasks:
            tasks.start_soon(self._watch, wire, "awaits_input", stream.wait_readable)
            tasks.start_soon(self._watch, wire, "awaits_output", stream.wait_writable)
            self._sleep.cancel()
            yield

    async def _watch(self, wire: _native.Wire, flag: str, wait: Callable[[], Awaitable[None]]) -> None:
        while True:
            await self._until_set(wire, flag)
            with contextlib.suppress(ConnectionLostError):  # the flow's next call gets the same error
                await wait()
            setattr(wire, flag, False)
            self._sleep.cancel()

    async def _until_set(self, wire: _native.Wire, flag: str) -> None:
        if not getattr(wire, flag):
            self._idle[wire, flag] = wanted = trio.Event()
            try:
                await wanted.wait()
            finally:
                del self._idle[wire, flag]

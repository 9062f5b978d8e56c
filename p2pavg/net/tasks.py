"""Small tools for trio tasks."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio


@asynccontextmanager
async def open_tasks(*, wait: bool = False) -> AsyncIterator[trio.Nursery]:
    """A nursery that raises its first error bare. Unless `wait` is set, its tasks end with the block."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            if not wait:
                nursery.cancel_scope.cancel()
    except ExceptionGroup as group:
        first: Exception = group
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        raise first from first.__cause__


class Signal:
    """Wakes whoever waits for some state to change. Waiters check that state in a loop."""

    __slots__ = ("_lot",)

    def __init__(self) -> None:
        self._lot = trio.lowlevel.ParkingLot()

    def notify(self) -> None:
        if self._lot:
            self._lot.unpark_all()

    async def wait(self) -> None:
        await self._lot.park()

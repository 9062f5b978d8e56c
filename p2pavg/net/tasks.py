"""Small tools for trio tasks."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager

import trio

logger = logging.getLogger(__name__)


@asynccontextmanager
async def open_tasks(*, wait: bool = False) -> AsyncIterator[trio.Nursery]:
    """A nursery that raises its first error bare. Unless `wait` is set, its tasks end with the block."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            if not wait:
                nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        # An error may come together with a cancel. The cancel can be dropped: the next checkpoint raises it again.
        first: BaseException | None = group.split(trio.Cancelled)[1]
        if first is None:
            raise
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from first.__cause__


def call_each(listeners: Collection[Callable[..., None]], *args: object) -> None:
    """Call each listener that is still listed when its turn comes. One that fails doesn't end the caller's task."""
    for listener in list(listeners):
        if listener in listeners:
            try:
                listener(*args)
            except Exception:
                logger.exception("%r failed", listener)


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

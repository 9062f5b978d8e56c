"""Small tools for trio tasks."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

from p2pavg.errors import DialError, P2PAvgError, ProtocolError

T = TypeVar("T")
logger = logging.getLogger(__name__)

MAX_NOTES = 8


@asynccontextmanager
async def open_tasks(*, wait: bool = False) -> AsyncIterator[trio.Nursery]:
    """A nursery that raises one error bare. Unless `wait` is set, its tasks end with the block.

    Of several, that is the first of the gravest kind, so that a bug never hides behind a reset that the caller handles.
    The others become its notes, and those that are bugs are logged too.
    """
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            if not wait:
                nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        # An error may come together with a cancel. The cancel can be dropped: the next checkpoint raises it again.
        errors = sorted((each for each in _leaves(group) if not isinstance(each, trio.Cancelled)), key=_mildness)
        if not errors:
            raise
        first, *others = errors
        for other in others:
            if not isinstance(other, P2PAvgError):
                logger.error("A task failed while another was raising %r", first, exc_info=other)
        for other in others[:MAX_NOTES]:
            first.add_note(f"At the same time another task raised {other!r}")
        raise first from first.__cause__


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            yield from _leaves(each)
    else:
        yield error


def _mildness(error: BaseException) -> tuple[bool, bool, bool]:
    return isinstance(error, Exception), isinstance(error, P2PAvgError), not isinstance(error, ProtocolError)


async def first_of(
    attempts: Sequence[tuple[Callable[[], Awaitable[T | None]], float]],
    errors: list[DialError],
    discard: Callable[[T], None] = lambda _: None,
) -> T | None:
    """Each attempt has a head start on the next, in seconds, which ends if it fails.

    It fails by returning None, or by raising DialError, which is added to `errors`.
    """
    winners: list[T] = []

    async def outcome(attempt: Callable[[], Awaitable[T | None]]) -> T | None:
        try:
            return await attempt()
        except DialError as error:
            errors.append(error)
            return None

    async def run(attempt: Callable[[], Awaitable[T | None]], failed: trio.Event) -> None:
        if (result := await outcome(attempt)) is None:
            failed.set()
        else:
            winners.append(result)
            nursery.cancel_scope.cancel()

    if len(attempts) == 1:
        return await outcome(attempts[0][0])
    try:
        async with open_tasks(wait=True) as nursery:
            for attempt, head_start in attempts:
                nursery.start_soon(run, attempt, failed := trio.Event())
                with trio.move_on_after(head_start):
                    await failed.wait()
        return winners.pop(0) if winners else None
    finally:
        for loser in winners:
            discard(loser)


def call_each(listeners: Collection[Callable[..., None]], *args: object) -> None:
    """Call each listener that is still listed when its turn comes. One that fails doesn't end the caller's task."""
    for listener in list(listeners):
        if listener in listeners:
            try:
                listener(*args)
            except (Exception, SystemExit):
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

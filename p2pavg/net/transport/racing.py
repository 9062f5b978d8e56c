"""Staggered attempts, of which the first to succeed wins."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import trio

from p2pavg.net.tasks import open_tasks

T = TypeVar("T")


async def first_of(
    attempts: Sequence[tuple[Callable[[], Awaitable[T | None]], float]], discard: Callable[[T], None] = lambda _: None
) -> T | None:
    """Each attempt has a head start on the next, in seconds, and returns None if it fails, which ends that start."""
    if len(attempts) == 1:
        return await attempts[0][0]()
    winners: list[T] = []

    async def run(attempt: Callable[[], Awaitable[T | None]], failed: trio.Event) -> None:
        if (result := await attempt()) is None:
            failed.set()
        else:
            winners.append(result)
            nursery.cancel_scope.cancel()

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

"""No wait is silent: whatever keeps a caller blocked says why, about every 10 s."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar

import trio

REMINDER_SECONDS = 9.5
GRACE_SECONDS = 0.25  # in which a part of a longer wait may speak first
MAX_NAMED = 8  # in one sentence


class Silence:
    """For a wait whose parts have their own reminders, but may each end before the first is due."""

    def __init__(self) -> None:
        self._since = 0.0

    def listen(self) -> None:
        """From now on, the reminders of any task that this one starts count."""
        _silence.set(self)

    def restart(self) -> None:
        self._since = trio.current_time()

    async def fill(self, say: Callable[[], object]) -> None:
        """Run this beside the whole wait. It speaks only when no part has."""
        self.restart()
        while True:
            since = self._since
            await trio.sleep_until(since + REMINDER_SECONDS + GRACE_SECONDS)
            if since == self._since:
                say()
                self.restart()


_silence: ContextVar[Silence | None] = ContextVar("silence", default=None)


async def remind(say: Callable[[], object]) -> None:
    """Run this beside a wait, and cancel it with the wait."""
    while True:
        await trio.sleep(REMINDER_SECONDS)
        say()
        if silence := _silence.get():
            silence.restart()


def listed(things: Iterable[object], separator: str = ", ") -> str:
    texts = [str(each) for each in things]
    more = f" and {len(texts) - MAX_NAMED} more" if len(texts) > MAX_NAMED else ""
    return separator.join(texts[:MAX_NAMED]) + more

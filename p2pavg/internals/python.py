"""The lock and the state of a `concurrent.futures.Future`, which `wait` and `as_completed` use behind its back."""

from __future__ import annotations

import concurrent.futures
import platform
from typing import TypeVar

from p2pavg.internals import check_parts
from p2pavg.locks import MonitorLock

T = TypeVar("T")
RELEASES = ">=3.11,<3.15"


class SafeFuture(concurrent.futures.Future[T]):
    """One that Ctrl-C can't leave locked. Its subclass must wait on `_lock` itself, since the base class can't."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = MonitorLock()
        self._condition = self._lock  # type: ignore[assignment]

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        # `wait` and `as_completed` see a cancel only after this call, which is otherwise an executor's to make.
        with self._lock:
            if self._state == "CANCELLED":
                super().set_running_or_notify_cancel()
        return True


def check() -> None:
    plain: concurrent.futures.Future[None] = concurrent.futures.Future()
    parts = {
        "Future._condition": lambda: plain._condition,
        "Future._state": lambda: plain.cancel() and plain._state == "CANCELLED",
    }
    check_parts("python", platform.python_version(), RELEASES, parts)

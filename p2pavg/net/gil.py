"""Gets the network thread its turns beside a thread that runs pure Python.

Each socket call and cipher call gives up the GIL, and such a thread then keeps it for the interpreter's switch
interval, 5 ms. A round makes hundreds of those calls, so the interval is shortened while any round runs.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

SHORT_INTERVAL = 0.0001


class _Haste:
    """Only the network thread uses it."""

    def __init__(self) -> None:
        self._users = 0
        self._usual = self._ours = 0.0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        if not self._users:
            self._usual = sys.getswitchinterval()
            if self._usual > SHORT_INTERVAL:
                _set_interval(SHORT_INTERVAL)
            self._ours = sys.getswitchinterval()
        self._users += 1
        try:
            yield
        finally:
            if self._users == 1:
                self.end()
            else:
                self._users -= 1

    def end(self) -> None:
        if self._users and sys.getswitchinterval() == self._ours:  # otherwise the program has chosen another
            _set_interval(self._usual)
        self._users = 0


def _set_interval(seconds: float) -> None:
    sys.setswitchinterval(seconds + 1e-7)  # it cuts off to whole microseconds, and would drift down


haste = _Haste()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=haste.end)

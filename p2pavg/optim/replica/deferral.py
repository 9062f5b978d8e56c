"""Keeps Python's signal handlers out of a change to the shared state.

A handler runs between any two bytecodes. One that raises, as Ctrl-C's does, would leave half an outer step, and one
that saves a checkpoint, as on a job's pre-emption, would store it.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_DEFERRED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """The handlers run when the block ends, so it must not wait for a peer."""
    numbers = [getattr(signal, name) for name in _DEFERRED if threading.current_thread() is threading.main_thread()]
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    with contextlib.ExitStack() as afterwards:
        deferring = True

        def defer(number: int, frame: FrameType | None) -> None:
            if deferring:
                afterwards.callback(handlers[number], number, frame)
            else:  # another handler has raised before this one was put back
                handlers[number](number, frame)

        try:
            for number in handlers:
                signal.signal(number, defer)
            yield
        finally:
            deferring = False
            for number, handler in handlers.items():
                signal.signal(number, handler)

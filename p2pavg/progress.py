"""How a transfer is shown to somebody who waits for it."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

REFRESH_SECONDS = 0.1


def size_of(size: float) -> str:
    """A number of bytes, in words."""
    unit, name = next(each for each in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if size >= each[0] or each[0] == 1e3)
    return f"{size / unit:.1f} {name}"


@contextlib.contextmanager
def transfer_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Tell it the bytes that have arrived, and their total. It shows once told, on a terminal, and then vanishes."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda arrived, total: None
        return
    from rich import console, progress

    columns = title, progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    # With no thread of its own, since Python may be exiting.
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task, shown = bar.add_task(title, total=None, visible=False), 0.0

        def show(arrived: int, total: int) -> None:
            nonlocal shown
            if time.monotonic() >= shown + REFRESH_SECONDS:
                shown = time.monotonic()
                bar.update(task, completed=arrived, total=total or None, visible=True, refresh=True)

        yield show

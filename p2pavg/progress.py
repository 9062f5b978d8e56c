"""A bar for a transfer that somebody waits for."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def transfer_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Tell it the bytes that have arrived, and their total. It shows once told, on a terminal, and then vanishes."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda arrived, total: None
        return
    from rich import console, progress

    columns = title, progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=None, visible=False)
        yield lambda arrived, total: bar.update(task, completed=arrived, total=total or None, visible=True)

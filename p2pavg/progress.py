"""How a transfer is shown to somebody who waits for it, and how log lines stay out of that bar and of others'."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

REFRESH_SECONDS = 0.1
LOCK_SECONDS = 0.2  # Ctrl-C can leave tqdm's lock held, and the network thread logs too


def size_of(size: float) -> str:
    """A number of bytes, in words."""
    unit, name = next(each for each in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if size >= each[0] or each[0] == 1e3)
    return f"{size / unit:.1f} {name}"


def _behind_rich(stream: Any) -> Any:
    """While rich shows a bar, the standard streams are proxies that print above it."""
    return getattr(stream, "rich_proxied_file", stream)


@contextlib.contextmanager
def _without_tqdm(stream: Any, *, locked: bool = True) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if tqdm := getattr(sys.modules.get("tqdm"), "tqdm", None):
            for lock in getattr(tqdm.get_lock(), "locks", [tqdm.get_lock()]) if locked else ():
                if lock.acquire(True, LOCK_SECONDS):
                    stack.callback(lock.release)
            stack.enter_context(tqdm.external_write_mode(stream, nolock=True))
        yield


class _AboveBars:
    """Stands in for a handler's standard stream."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> None:
        present = (each for each in (sys.stderr, sys.stdout) if _behind_rich(each) is self.stream)
        target = next(present, self.stream)
        if target is not self.stream and not self.stream.isatty():  # rich would move the line to its terminal
            target = self.stream
        with _without_tqdm(target):
            target.write(text)
            target.flush()


class _Diverter(logging.Handler):
    """It sees each of the package's records before the root's handlers do, so it also finds those that come later."""

    def __init__(self) -> None:
        super().__init__()
        self._users, self._diverted = 0, set[logging.StreamHandler[Any]]()
        self._changing = threading.RLock()

    def _divert(self, logger: logging.Logger | None) -> bool:
        """Return whether the logger has any other handler."""
        handlers: list[logging.Handler] = []
        while logger:
            handlers += (each for each in logger.handlers if each is not self)
            logger = logger.parent if logger.propagate else None
        standard = [_behind_rich(each) for each in (sys.stderr, sys.stdout) if each]
        for each in handlers:
            if self._users and isinstance(each, logging.StreamHandler) and vars(each).get("stream") in standard:
                self._diverted.add(each)
                each.stream = _AboveBars(each.stream)
        return bool(handlers)

    def handle(self, record: logging.LogRecord) -> bool:
        with self._changing:
            is_handled = self._divert(logging.getLogger(record.name))
        if not is_handled and logging.lastResort and record.levelno >= logging.lastResort.level:
            with contextlib.suppress(OSError, ValueError), _without_tqdm(sys.stderr):  # the stream may be closed
                logging.lastResort.handle(record)
        return True

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        logger = logging.getLogger("p2pavg")
        with self._changing:
            self._users += 1
            logger.addHandler(self)
            self._divert(logger)
        try:
            yield
        finally:
            with self._changing:
                self._users -= 1
                if not self._users:
                    logger.handlers = [each for each in logger.handlers if each is not self]  # a thread may be in it
                    while self._diverted:
                        if isinstance((each := self._diverted.pop()).stream, _AboveBars):
                            each.stream = each.stream.stream


logs_above_bars = _Diverter().in_use


@contextlib.contextmanager
def transfer_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Tell it the bytes that have arrived, and their total. It shows once told, on a terminal, and then vanishes."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda arrived, total: None
        return
    from rich import console, get_console, progress

    columns = title, progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    is_nested = _behind_rich(sys.stderr) is not sys.stderr  # in a trainer's bar, which is on the global console
    bar = progress.Progress(
        *columns,
        console=get_console() if is_nested else console.Console(stderr=True),
        transient=True,
        auto_refresh=False,  # no thread of its own, since Python may be exiting
        redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
    )
    with logs_above_bars(), _without_tqdm(sys.stderr, locked=False), bar:
        task, shown = bar.add_task(title, total=None, visible=False), 0.0

        def show(arrived: int, total: int) -> None:
            nonlocal shown
            if time.monotonic() >= shown + REFRESH_SECONDS:
                shown = time.monotonic()
                bar.update(task, completed=arrived, total=total or None, visible=True, refresh=True)

        yield show

"""Log lines beside progress bars, as a terminal shows them."""

import contextlib
import io
import logging
import re
import sys
import threading
from unittest import mock

import pytest
import rich
import rich.progress

from p2pavg.progress import logs_above_bars, transfer_bar

tqdm = pytest.importorskip("tqdm").tqdm
logger = logging.getLogger("p2pavg.some.module")


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        lines, row, column = [""], 0, 0
        for part in re.findall(r"\x1b\[[0-9;?]*\w|.|\n", self.getvalue()):
            if part == "\n":
                row, column = row + 1, 0
                lines += [""] * (row + 1 - len(lines))
            elif part == "\r":
                column = 0
            elif part == "\x1b[2K":
                lines[row] = ""
            elif part in ("\x1b[A", "\x1b[1A"):
                row -= 1
            elif len(part) == 1:
                lines[row] = lines[row][:column].ljust(column) + part + lines[row][column + 1 :]
                column += 1
        return [each.rstrip() for each in lines if each.strip()]


@contextlib.contextmanager
def terminal():
    """Not a fixture, since pytest sets the streams and the root's handlers after those."""
    with (
        mock.patch.multiple(sys, stdout=(screen := Terminal()), stderr=screen),
        mock.patch.object(logging.root, "handlers", []),
        mock.patch.dict("os.environ", TERM="xterm"),
        mock.patch.object(rich, "_console", None),
        mock.patch.object(tqdm, "monitor_interval", 0),
    ):
        yield screen


@contextlib.contextmanager
def rich_bar():
    with rich.progress.Progress(auto_refresh=False) as bar:
        bar.add_task("training")
        yield


@pytest.mark.parametrize("bar", [lambda: tqdm(desc="training", total=9), rich_bar], ids=["tqdm", "rich"])
@pytest.mark.parametrize("configured", ["never", "before", "meanwhile"])
def test_each_line_is_shown_once_on_a_line_of_its_own_and_logging_is_left_as_it_was(bar, configured):
    with terminal() as screen:
        handler = logging.StreamHandler()
        logging.root.handlers += [handler] if configured == "before" else []
        with logs_above_bars(), bar():
            logging.root.handlers += [handler] if configured == "meanwhile" else []
            logger.warning("first")
            with transfer_bar("Handing over") as show:
                show(1, 2)
                assert any("Handing over" in each for each in screen.lines())
                logger.warning("second")
            logger.warning("third")
    *said, last = screen.lines()
    assert (said, last.split()[0].rstrip(":")) == (["first", "second", "third"], "training")
    assert (handler.stream, logging.getLogger("p2pavg").handlers) == (screen, [])


def test_a_log_that_goes_to_a_file_stays_there():
    with terminal() as screen, mock.patch.object(sys, "stderr", file := io.StringIO()):
        logging.root.addHandler(logging.StreamHandler())
        with logs_above_bars(), rich_bar():
            logger.warning("said")
    assert (file.getvalue(), "said" in screen.getvalue()) == ("said\n", False)


def test_a_lock_that_tqdm_never_gives_back_holds_no_line_up():
    with terminal() as screen, logs_above_bars(), tqdm.get_lock(), mock.patch("p2pavg.progress.LOCK_SECONDS", 0):
        (thread := threading.Thread(target=logger.warning, args=["said"])).start()
        thread.join(60)
        assert screen.lines() == ["said"]

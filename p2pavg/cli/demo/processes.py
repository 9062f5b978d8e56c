"""Starts the demo's processes, passes on what they report, and leaves nothing behind when the demo ends."""

from __future__ import annotations

import logging
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from p2pavg import cli
from p2pavg.cli.demo.messages import Ended, Event, Listening, Logged, Report
from p2pavg.cli.options import UsageError
from p2pavg.errors import P2PAvgError
from p2pavg.locks import signals_deferred

Work = Callable[[str, Report], None]  # is given what `release` sends


class Processes:
    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="p2pavg-demo-")  # for the seed
        self._processes: dict[str, BaseProcess] = {}
        self._pipes: dict[str, Connection] = {}  # of those that run

    @property
    def pids(self) -> dict[str, int]:
        return {name: process.pid or 0 for name, process in self._processes.items()}

    def release(self, name: str, argument: str) -> None:
        with suppress(KeyError, OSError):  # `next_event` tells why it has gone
            self._pipes[name].send(argument)

    def kill(self, name: str) -> None:
        self._processes[name].kill()

    def next_event(self) -> tuple[str, Event]:
        readable = wait(list(self._pipes.values()))
        name = next(name for name, pipe in self._pipes.items() if pipe in readable)
        try:
            return name, self._pipes[name].recv()
        except (EOFError, ConnectionError):
            self._pipes.pop(name).close()
            self._processes[name].join()
            status = self._processes[name].exitcode or 0
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            return name, Ended(how, has_failed=status != 0)

    def start(self, name: str, work: Work) -> None:
        # A fork shares the imports. Only Linux makes that safe.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        ours, theirs = context.Pipe()
        with theirs:
            process = context.Process(target=_run_child, args=(work, theirs), name=name)
            process.start()
        self._processes[name], self._pipes[name] = process, ours

    def close(self) -> None:
        """They have nothing to save. All stop first, so that none reports the loss of another."""
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in self._processes.values():
                if process.pid and process.is_alive():
                    os.kill(process.pid, number)
        for process in self._processes.values():
            process.join()
        for pipe in self._pipes.values():
            pipe.close()
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def start_processes(work: Mapping[str, Work]) -> Iterator[Processes]:
    """Call it before any thread is started. Each process waits for `release`."""
    processes = Processes()
    try:
        with signals_deferred():  # in a forked child too, until it has set its own handlers
            for name, each in work.items():
                processes.start(name, each)
        yield processes
    finally:
        with signals_deferred():
            processes.close()


def run_command(*argv: str) -> None:
    arguments = cli.parse(argv)
    arguments.run(arguments)


def run_seed(folder: str, report: Report) -> None:
    run_command("dht", "--name=seed", "--host-maddrs=127.0.0.1:0", f"--data-dir={folder}")


class _PipeHandler(logging.Handler):
    """Log lines go through the parent too, or they would tear its live table."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe, self._sending = pipe, threading.Lock()

    def send(self, event: Event) -> None:
        with self._sending, suppress(OSError):  # without a parent, this process is about to exit
            self._pipe.send(event)

    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record)
        if line.startswith("Running a DHT instance"):  # the seed's, which launch scripts read too
            self.send(Listening(line.split()[-1]))
        elif record.levelno >= logging.WARNING or logging.getLogger("p2pavg").isEnabledFor(logging.DEBUG):
            self.send(Logged(line))


def _run_child(work: Work, pipe: Connection) -> None:
    for number in (signal.SIGINT, signal.SIGHUP):  # a terminal sends them to all, and the parent answers for them
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    reporter = _PipeHandler(pipe)
    logging.basicConfig(handlers=[reporter], format="%(message)s", force=True)
    try:
        work(pipe.recv(), reporter.send)
    except (P2PAvgError, UsageError) as error:
        reporter.send(Ended(f"failed: {error}"))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)

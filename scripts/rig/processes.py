"""Starts and ends the processes of peers and seeds, on this machine's loopback or on the hosts of `netns`. Linux only.

A peer is a fork, so that torch is imported once. Start it from the main thread, before that has started any other.
"""

import contextlib
import ctypes
import logging
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil

from scripts.rig import netns
from scripts.rig.checks import CheckError, require

HANG_SECONDS = 120.0
LONGEST_RUN_SECONDS = 24 * 3600.0
PR_SET_PDEATHSIG = 1


def unwind_on_sigterm() -> None:
    """As on Ctrl-C, so that the namespaces are deleted."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def listen_address(host: netns.Host | None) -> str:
    return f"{host.ip if host else '127.0.0.1'}:0"


def reserve_port(stack: contextlib.ExitStack) -> str:
    """A loopback address. The socket stays bound, or an outgoing connection could take the port while none listens."""
    sock = stack.enter_context(socket.socket())
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{sock.getsockname()[1]}"


def resident(field: str, pid: int | str = "self") -> int:
    """VmRSS, or its peak VmHWM, in bytes."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


class Process:
    """Runs `function(pipe, *arguments)` until it is killed, its `with` block ends, or its parent dies.

    With `log`, p2pavg's messages from `level` up are added to that file.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., object],
        *arguments: object,
        host: netns.Host | None = None,
        log: Path | None = None,
        level: int = logging.DEBUG,
        start_method: str = "fork",
    ) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self.name = name
        self.pipe, theirs = context.Pipe()
        with theirs:
            self._process = context.Process(
                target=_run, args=(name, host, log, level, function, theirs, *arguments), daemon=True
            )
            self._process.start()
        self.pid: int = self._process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def hear(self, seconds: float = HANG_SECONDS) -> Any:
        require(self.pipe.poll(seconds), f"{self.name} said nothing for {seconds:g} s")
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            raise CheckError(f"{self.name} crashed") from None

    def send_signal(self, number: int) -> None:
        os.kill(self.pid, number)

    def exit_status(self) -> int:
        """Waits for it to end by itself."""
        self._process.join(HANG_SECONDS)
        require(self._process.exitcode is not None, f"{self.name} didn't exit in {HANG_SECONDS:g} s")
        return self._process.exitcode

    def kill(self) -> None:
        """It may have ended, or been killed, already."""
        if not self.pipe.closed:
            self._process.kill()
            self._process.join()
            self._process.close()
            self.pipe.close()


def _run(
    name: str, host: netns.Host | None, log: Path | None, level: int, function: Callable[..., object], *arguments: Any
) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # which ends a stopped process too
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to all, and the parent answers for them
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if host:
        netns.enter(host.namespace)
    if log:
        logging.basicConfig(filename=log, format=f"%(asctime)s {name}[%(process)d] %(levelname)s %(message)s")
        logging.getLogger("p2pavg").setLevel(level)
    function(*arguments)


def run_on_each(hosts: Sequence[netns.Host | None], function: Callable[[int], Any]) -> list[Any]:
    """What `function(rank)` returns on each host. The first to fail ends them all."""

    def answer(pipe: Connection, rank: int) -> None:
        pipe.send(function(rank))

    with contextlib.ExitStack() as stack:
        peers = [stack.enter_context(Process(f"peer-{at}", answer, at, host=host)) for at, host in enumerate(hosts)]
        results = {}
        while running := {peer.pipe: peer for peer in peers if peer not in results}:
            require(ready := wait(running, LONGEST_RUN_SECONDS), f"no peer ended in {LONGEST_RUN_SECONDS:g} s")
            results |= {running[pipe]: running[pipe].hear() for pipe in ready}
        return [results[peer] for peer in peers]


@contextlib.contextmanager
def open_command(
    command: Sequence[object], log: Path, *, host: netns.Host | None = None, environment: dict[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """A program with pipes as its input and output. Its errors are added to `log`, and it is killed after the block."""
    words = [str(word) for word in command]
    with log.open("ab") as errors:
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        process = subprocess.Popen(host.command(*words) if host else words, env=environment, **streams)
    with process:
        try:
            yield process
        finally:
            process.kill()


class Seed(NamedTuple):
    process: subprocess.Popen[bytes]
    address: str


@contextlib.contextmanager
def open_seed(
    log: Path,
    *options: object,
    data_dir: Path | None = None,
    host: netns.Host | None = None,
    python: Sequence[str] = (sys.executable,),
    environment: dict[str, str] | None = None,
) -> Iterator[Seed]:
    """A plain `p2pavg dht`, once it has logged its address. It is killed after the block.

    Without a `data_dir` it keeps no snapshots, and its identity and records are in a folder that goes with it.
    """
    log.touch()
    start, deadline = log.stat().st_size, time.monotonic() + HANG_SECONDS
    with contextlib.ExitStack() as stack:
        folder = data_dir or stack.enter_context(tempfile.TemporaryDirectory(prefix="seed-", dir=log.parent))
        command = [*python, "-m", "p2pavg", "dht", "--data-dir", folder, *([] if data_dir else ["--keep-gb", 0])]
        process = stack.enter_context(open_command([*command, *options], log, host=host, environment=environment))
        while not (found := re.search(rb"Running a DHT instance.* (\S+)\n", log.read_bytes()[start:])):
            require(process.poll() is None and time.monotonic() < deadline, f"the seed didn't start: see {log}")
            time.sleep(0.01)
        yield Seed(process, found[1].decode())

"""Starts each system's peers, and has the systems take turns, round by round."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from scripts.benchmarks.rounds.cases import Case
from scripts.rig import netns

TIMEOUT = 300.0
HEAD_START = 0.03  # for every peer to have heard when the round begins
_MODULES = {"p2pavg": ["p2pavg.averaging.averager"], "hivemind": ["hivemind"]}


class BenchmarkError(Exception):
    pass


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)
    warmups: list[float] = field(default_factory=list)
    cpu_seconds: float = 0.0  # of all peers, in all timed rounds
    extra_bytes: int = 0  # the largest rise in a peer's resident memory; helper processes don't count
    failure: str | None = None


@contextlib.contextmanager
def open_launcher(library: str, python: str, folder: Path) -> Iterator[subprocess.Popen[str]]:
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[3]), "HIVEMIND_LOGLEVEL": "ERROR"}
    command = [python, "-m", "scripts.benchmarks.rounds.worker", *_MODULES[library]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, cwd=folder, env=environment) as process:
        yield process


class Peer:
    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(TIMEOUT)
        self._socket, self._lines = sock, sock.makefile()
        pid, self.address = self.hear()
        self._process = psutil.Process(pid)

    def tell(self, value: object) -> None:
        self._socket.sendall(f"{json.dumps(value)}\n".encode())

    def hear(self) -> Any:
        if not (line := self._lines.readline()):
            raise BenchmarkError("a peer failed; its traceback is above")
        return json.loads(line)

    def cpu_seconds(self) -> float:
        return sum(sum(each.cpu_times()[:2]) for each in (self._process, *self._process.children(recursive=True)))

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.settimeout(1)
            self._socket.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._lines.close()
        self._socket.close()


class Group:
    """One system's peers."""

    def __init__(self, system: str, case: Case) -> None:
        self.system, self.result = system, Result()
        self._case = case
        self._peers: list[Peer] = []

    def start(self, launcher: subprocess.Popen[str], hosts: Sequence[netns.Host], folder: Path) -> None:
        path = folder / "driver"
        path.unlink(missing_ok=True)
        with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
            listener.settimeout(60)
            for rank in range(self._case.peers):
                spec = {"system": self.system, "shapes": self._case.shapes, "rank": rank, "peers": self._case.peers}
                spec |= {"socket": str(path), "first": self._peers[0].address if rank else None}
                spec |= {"ip": hosts[rank].ip if hosts else "127.0.0.1", "namespace": hosts and hosts[rank].namespace}
                print(json.dumps(spec), file=launcher.stdin, flush=True)
                self._peers.append(Peer(listener.accept()[0]))
        self._ask([peer.address for peer in self._peers])

    def run_round(self, number: int) -> None:
        """A round lasts from the moment when all peers call `step` until the last one returns."""
        self._ask(number)
        cpu_before = self._cpu_seconds()
        start = time.monotonic() + HEAD_START + self._case.pause
        seconds = max(self._ask(start)) - start
        cpu_seconds = self._cpu_seconds() - cpu_before
        checksums, extras = zip(*self._ask(None), strict=True)
        if self.system.startswith("p2pavg") and len(set(checksums)) > 1:
            raise BenchmarkError("its peers' bits differ")
        self.result.extra_bytes = max(extras)
        if number < self._case.warmups:
            self.result.warmups.append(seconds)
        else:
            self.result.seconds.append(seconds)
            self.result.cpu_seconds += cpu_seconds

    def stop(self) -> None:
        while self._peers:
            self._peers.pop().stop()

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (BenchmarkError, OSError, psutil.Error) as error:
            self.result = Result(failure=str(error))
            print(f"{self._case.title}: {self.system} failed: {error}", file=sys.stderr)
            self.stop()

    def _ask(self, value: object) -> list[Any]:
        for peer in self._peers:
            peer.tell(value)
        return [peer.hear() for peer in self._peers]

    def _cpu_seconds(self) -> float:
        return sum(peer.cpu_seconds() for peer in self._peers)


def run_case(case: Case, launchers: dict[str, subprocess.Popen[str]], rounds: int, folder: Path) -> dict[str, Result]:
    """`launchers` has one entry for each system that is to run."""
    groups = [Group(system, case) for system in launchers]
    with contextlib.ExitStack() as stack:
        hosts = []
        if case.rtt_ms:
            [mbit] = set(case.mbit)
            links = netns.long_links(case.peers, mbit=mbit, rtt_ms=case.rtt_ms, loss=case.loss, up_mbit=case.up_mbit)
            hosts = stack.enter_context(links)
        elif case.mbit:
            network = stack.enter_context(netns.Network())
            hosts = [network.add_host(mbit=mbit) for mbit in case.mbit]
        for host in hosts if case.cubic else ():
            host.use_cubic()
        for group in groups:
            stack.callback(group.stop)
            with group.noting_failure():
                group.start(launchers[group.system], hosts, folder)
        for number in range(case.warmups + max(round(rounds * case.repeats), 1)):
            for group in groups:
                if not group.result.failure:
                    with group.noting_failure():
                        group.run_round(number)
    return {group.system: group.result for group in groups}

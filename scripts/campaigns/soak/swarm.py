"""The parent's side: it forks peers, hands out orders, and checks every result against the others'."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path

from p2pavg.net.access.text import generate_swarm_key
from scripts.campaigns.soak import worker
from scripts.campaigns.soak.worker import Fired, Order, Result, Setup
from scripts.rig import netns
from scripts.rig.checks import require
from scripts.rig.processes import HANG_SECONDS, Process, listen_address

CONVERGE_SECONDS = 30.0  # not a count of steps: those take milliseconds, and TCP takes its time to notice a heal


@dataclass(eq=False)
class Peer:
    name: str
    host: netns.Host | None
    process: Process | None = None
    addresses: list[str] | None = None
    order: Order | None = None  # that it hasn't answered yet
    fired: float | None = None
    last: Result | None = None


@dataclass
class Swarm:
    folder: Path
    size: int
    dht_options: dict
    averager_options: dict
    peers: list[Peer] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)  # in the order of arrival; callers clear it

    def __post_init__(self) -> None:
        self._seed = Peer("seed", None)
        self._key = generate_swarm_key()
        self._numbers = itertools.count()
        self._rounds: dict[str, Result] = {}

    @property
    def coordinator(self) -> Peer:
        return next(peer for peer in self.peers if peer.name == self.peers[0].last.coordinator)

    def start(self, *peers: Peer) -> None:
        """All at once. A peer that is started again keeps its identity."""
        for peer in peers:
            self._fork(peer)
        self.wait_until(lambda: all(peer.addresses is not None for peer in peers), "peers to start")

    def _fork(self, peer: Peer) -> None:
        options = {**self.dht_options, "swarm_key": self._key, "identity_path": self.folder / f"{peer.name}.pem"}
        options |= {"initial_peers": self._seed.addresses, "host_maddrs": listen_address(peer.host)}
        averager = None if peer is self._seed else self.averager_options
        setup = Setup(options, averager, self.size)
        peer.process = Process(peer.name, worker.run, peer.name, setup, host=peer.host, log=self.folder / "log")
        peer.addresses = peer.order = None

    def kill(self, peer: Peer) -> None:
        if peer.process:
            peer.process.kill()
            peer.process = peer.order = None

    def step(self, peer: Peer, **options) -> None:
        peer.order, peer.fired = Order(next(self._numbers), **options), None
        peer.process.pipe.send(peer.order)

    def finish(self, peers: Iterable[Peer]) -> list[Result]:
        peers = list(peers)
        self.wait_until(lambda: not any(peer.order for peer in peers), "steps to end")
        return [peer.last for peer in peers]

    def average(self, **options) -> list[Result]:
        for peer in self.peers:
            self.step(peer, **options)
        return self.finish(self.peers)

    def converge(self, **options) -> int:
        """Step whoever is idle until all have applied one new round of everybody. Return the most steps taken."""
        mark, steps = next(self._numbers), dict.fromkeys(self.peers, 0)
        deadline = time.monotonic() + CONVERGE_SECONDS

        def is_behind(peer: Peer) -> bool:
            members = peer.last.members if peer.last else {}
            return len(members) < len(self.peers) or max(members.values()) < mark

        while behind := [peer for peer in self.peers if is_behind(peer)]:
            for peer in behind:
                if not peer.order:
                    steps[peer] += 1
                    require(time.monotonic() < deadline, f"no round of everybody within {CONVERGE_SECONDS:g} s")
                    self.step(peer, **options)
            self.wait_until(lambda: not all(peer.order for peer in behind), "a round of everybody")
        return max(steps.values())

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            pipes = {peer.process.pipe: peer for peer in (self._seed, *self.peers) if peer.process}
            stuck = ", ".join(peer.name for peer in self.peers if peer.order)
            readable = wait(pipes, deadline - time.monotonic())
            require(readable, f"a hang: waited {HANG_SECONDS:g} s for {what}; still in a step: {stuck}")
            self._receive(pipes[readable[0]])

    def _receive(self, peer: Peer) -> None:
        try:
            message = peer.process.pipe.recv()
        except (EOFError, ConnectionError):
            require(peer.order and peer.order.injury == "kill" and peer.fired, f"{peer.name} crashed")
            self.kill(peer)
            return
        match message:
            case Fired():
                peer.fired = message.at
            case Result():
                peer.order, peer.last = None, message
                self.results.append(message)
                self._check(message)
            case _:
                peer.addresses = message

    def _check(self, result: Result) -> None:
        expected = f"the mean of {result.members}" if result.members else "untouched after a failed step"
        require(result.correct, f"{result.name}'s tensors aren't {expected}")
        errors = [line for _, line in result.warnings if not line.startswith("WARNING")]
        require(not errors, f"{result.name} logged {errors}")
        if result.members:
            first = self._rounds.setdefault(result.report.round_id, result)
            same = (first.digest, first.members) == (result.digest, result.members)
            require(same, f"{first.name} and {result.name} got different results from one round")


@contextmanager
def open_swarm(
    folder: Path, hosts: list[netns.Host | None], *, size: int, peer_timeout: float = 15.0, **averager_options
) -> Iterator[Swarm]:
    """A seed on the first host, and peers a, b, c... on the others. None is this machine's loopback."""
    swarm = Swarm(folder, size, {"peer_timeout": peer_timeout}, {"expected_peers": len(hosts) - 1, **averager_options})
    swarm._seed.host = hosts[0]
    swarm.peers += [Peer(chr(ord("a") + index), host) for index, host in enumerate(hosts[1:])]
    try:
        swarm.start(swarm._seed)
        swarm.start(*swarm.peers)
        yield swarm
    finally:
        for peer in (swarm._seed, *swarm.peers):
            swarm.kill(peer)

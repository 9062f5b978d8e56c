"""Train the demo's model alone, with averaging at every step, and with blocking and streaming DiLoCo,
on links of a given speed.

    sudo scripts/benchmark training --peers 4 --mbit 200 --inner-steps 100

Every peer takes the same number of steps on batches of the same size, in a network namespace of its own. The share
spent computing is that of the peer with the lowest, over the whole run; waiting for slower peers counts against it.
"""

import argparse
import sys
import time
from typing import NamedTuple

import torch
import torch._dynamo  # torch's optimizers import it on first use, which would be timed

from p2pavg import DHT, DecentralizedAverager, DiLoCoOptimizer
from p2pavg.cli.demo.data import load_corpus
from p2pavg.cli.demo.model import Transformer, Windows
from p2pavg.cli.demo.trainer import BATCH_SIZE, INNER, streaming
from scripts.rig import netns
from scripts.rig.arguments import make_parser
from scripts.rig.processes import run_on_each, unwind_on_sigterm

CASES = ("alone", "every-step", "diloco", "streaming")
PORT = 7000


class Result(NamedTuple):
    loss: float
    seconds: float
    waiting: float
    exchanging: float
    sent: int


class EveryStep:
    """Data parallelism: the mean of all peers' gradients before each step."""

    def __init__(self, model: Transformer, dht: DHT, peers: int) -> None:
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        self._inner, gradients = INNER(model.parameters()), [each.grad for each in model.parameters()]
        self._averager = DecentralizedAverager(
            gradients, dht, prefix="run", target_group_size=peers, min_group_size=peers
        )

    def step(self) -> tuple[float, float, int]:
        started = time.monotonic()
        self._averager.step()
        report, seconds = self._averager.last_round, time.monotonic() - started
        self._inner.step()
        self._inner.zero_grad(set_to_none=False)
        return (waited := report.seconds["matchmaking"]), seconds - waited, sum(report.bytes_sent.values())


class DiLoCo:
    def __init__(
        self, model: Transformer, dht: DHT, peers: int, steps: int, inner_steps: int, *, streams: bool
    ) -> None:
        self._optimizer = DiLoCoOptimizer(
            dht=dht,
            run_id="run",
            params=model.parameters(),
            batch_size=BATCH_SIZE,
            num_inner_steps=inner_steps,
            inner_optimizer=INNER,
            matchmaking_time=0.5,
            min_peers=peers,
            **streaming(inner_steps) if streams else {},
        )
        self._steps_left = steps

    def step(self) -> tuple[float, float, int]:
        before = self._optimizer.last_round
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._steps_left -= 1
        if not self._steps_left:
            self._optimizer.finish()
        if (report := self._optimizer.last_round) is before:
            return 0.0, 0.0, 0
        return report.wait_seconds, report.exchange_seconds, sum(report.bytes_sent.values())


class Alone:
    def __init__(self, model: Transformer) -> None:
        self._inner = INNER(model.parameters())

    def step(self) -> tuple[float, float, int]:
        self._inner.step()
        self._inner.zero_grad()
        return 0.0, 0.0, 0


def train(case: str, seed: int, rank: int, hosts: list[netns.Host], arguments: argparse.Namespace) -> Result:
    torch.set_num_threads(1)
    torch.manual_seed(100 * seed)
    model, corpus = Transformer(), load_corpus(None)
    torch.manual_seed(100 * seed + 1 + rank)
    text = Windows(corpus.shard(rank, len(hosts)))
    own, first = (f"/ip4/{host.ip}/tcp/{PORT}" for host in (hosts[rank], hosts[0]))
    with DHT(first, host_maddrs=own, same_host_lanes=False, swarm_key="a benchmark in namespaces of its own") as dht:
        if case == "alone":
            method = Alone(model)
        else:
            method = (
                EveryStep(model, dht, len(hosts))
                if case == "every-step"
                else DiLoCo(model, dht, len(hosts), arguments.steps, arguments.inner_steps, streams=case == "streaming")
            )
            size = len(hosts)
            DecentralizedAverager([], dht, prefix="start", target_group_size=size, min_group_size=size).step(
                timeout=120
            )
        started, costs = time.monotonic(), []
        for _ in range(arguments.steps):
            model(text.sample(BATCH_SIZE)).backward()
            costs.append(method.step())
        seconds = time.monotonic() - started
    with torch.no_grad():
        return Result(float(model(Windows(corpus.held_out).spread())), seconds, *map(sum, zip(*costs, strict=True)))


def measure(case: str, seed: int, arguments: argparse.Namespace) -> str:
    peers = 1 if case == "alone" else arguments.peers
    with netns.Network() as network:
        hosts = [network.add_host(mbit=arguments.mbit) for _ in range(peers)]
        results = run_on_each(hosts, lambda rank: train(case, seed, rank, hosts, arguments))
    worst = max(results, key=lambda each: (each.waiting + each.exchanging) / each.seconds)
    waiting, exchanging = worst.waiting / worst.seconds, worst.exchanging / worst.seconds
    shares = " | ".join(f"{share:.1%}" for share in (1 - waiting - exchanging, waiting, exchanging))
    return f"| {case} | {seed} | {peers} | {worst.loss:.3f} | {worst.seconds:.1f} | {shares} | {worst.sent / 1e6:.1f} |"


def main() -> None:
    parser = make_parser("benchmark training", __doc__)
    parser.add_argument("--peers", type=int, default=4)
    parser.add_argument("--mbit", type=float, default=200)
    parser.add_argument("--steps", type=int, default=600, help="on each peer")
    parser.add_argument("--inner-steps", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=1, help="how many times to run each case")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    if (
        arguments.peers < 2
        or arguments.inner_steps < 1
        or arguments.steps < 1
        or arguments.steps % arguments.inner_steps
    ):
        parser.error("give at least 2 peers, and a multiple of --inner-steps as --steps")
    if reason := netns.missing():
        sys.exit(f"Shaping links {reason}")
    unwind_on_sigterm()
    print(f"{arguments.steps} steps, {arguments.inner_steps} inner steps, {arguments.mbit:g} Mbit/s\n")
    print(
        "| case | seed | peers | held-out loss | seconds | computing | waiting | exchanging | MB sent |\n"
        + "|---" * 9
        + "|"
    )
    for case in arguments.cases:
        for seed in range(arguments.seeds):
            print(measure(case, seed, arguments), flush=True)


if __name__ == "__main__":
    main()

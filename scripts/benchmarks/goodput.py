"""The share of time that trainers spend computing on a home link, with blocking and with streaming DiLoCo.

    sudo scripts/benchmark goodput

Each peer has a network namespace, on links from longlink.cpp. A sleep stands in for a GPU's step, and the model is in
host memory. The share is the time slept over the time that passed, on the peer with the lowest, from the end of the
first epoch. Memory is the peak resident set beyond the model, on the peer with the highest.

    sudo scripts/benchmark goodput --keeper --models 12m --cases blocking streaming

There the trainers have some epochs with no seed. Then one joins, on a link like theirs, and keeps snapshots. The epochs
from its first download to a later one are whole cycles of a download and a pause. It fails if they have lost a point or
more. Both parts are of one run, since two runs differ by as much. Run it on an idle machine.
"""

import argparse
import bisect
import contextlib
import itertools
import math
import multiprocessing
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
import torch._dynamo  # torch's optimizers import it on first use, which would be timed

from p2pavg import DHT, Blockwise4BitQuantization, DiLoCoOptimizer
from scripts.rig import netns
from scripts.rig.arguments import make_parser
from scripts.rig.checks import digest, require
from scripts.rig.processes import HANG_SECONDS, open_seed, resident, run_on_each, unwind_on_sigterm

T = TypeVar("T")

PORT = 7000
KEY = "a benchmark in namespaces of its own"
MAX_COST = 1.0  # of a seed's snapshots, in points
ALONE = range(2, 22)  # the epochs that are timed before the seed starts
MAX_EPOCHS_A_CYCLE = 400
STEPS, FRAGMENTS = 80, 8  # in an epoch
_GPT2_LAYER = [(768,), (768,), (768, 2304), (2304,), (768, 768), (768,), (768,), (768,), (768, 3072), (3072,)]


class Model(NamedTuple):
    shapes: list[tuple[int, ...]]
    epoch_seconds: float


MODELS = {
    "12m": Model([(4000, 1000), *[(1000, 1000)] * 8], 5),
    "24m": Model([(8000, 1000), *[(1000, 1000)] * 16], 10),
    "gpt2": Model([(50257, 768), (1024, 768), *[*_GPT2_LAYER, (3072, 768), (768,)] * 12, (768,), (768,)], 60),
}
_FOUR_BITS = {"grad_compression": Blockwise4BitQuantization()}
CASES = {
    "blocking": {},
    "blocking-4bit": _FOUR_BITS,
    "streaming": {**_FOUR_BITS, "num_fragments": FRAGMENTS, "overlap_steps": STEPS // FRAGMENTS},
}


class Step(NamedTuple):
    began: float
    slept: float
    ended: float


class Download(NamedTuple):
    began: float
    ended: float
    size: int  # of its snapshot


class Course:
    """How far the trainers are, and the last epoch that they train. Forks share it."""

    def __init__(self, last: int) -> None:
        self.reached, self.last = multiprocessing.RawValue("i", 0), multiprocessing.RawValue("i", last)

    def end(self) -> None:
        self.last.value = self.reached.value + 1  # far enough ahead for all to see it in time


class Result(NamedTuple):
    computing: float
    hidden_seconds: float  # in an epoch
    bytes_a_parameter: float
    digest: str
    steps: list[Step]


def train(name: str, case: str, rank: int, hosts: list[netns.Host], course: Course) -> Result:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in MODELS[name].shapes]
    own, first = (f"{host.ip}:{PORT}" for host in (hosts[rank], hosts[0]))
    with DHT(first, host_maddrs=own, same_host_lanes=False, swarm_key=KEY) as dht:
        before = resident("VmRSS")
        with DiLoCoOptimizer(
            dht=dht,
            run_id="run",
            batch_size=1,
            num_inner_steps=STEPS,
            inner_optimizer=torch.optim.SGD(parameters),  # there are no gradients, so its step takes no time
            matchmaking_time=1,
            min_peers=len(hosts),
            **CASES[case],
        ) as optimizer:
            slept, hidden, began, steps = 0.0, 0.0, 0.0, []
            while optimizer.local_epoch <= course.last.value:
                epoch, started = optimizer.local_epoch, time.monotonic()
                for parameter in parameters if optimizer.global_step else ():  # an update of this peer's own
                    parameter.data.view(-1)[optimizer.global_step % 768] += 1e-3 * (1 + rank)
                time.sleep(MODELS[name].epoch_seconds / STEPS)
                seconds = time.monotonic() - started
                if epoch:
                    slept, began = slept + seconds, began or started
                optimizer.step()
                steps.append(Step(started, seconds, time.monotonic()))
                course.reached.value = optimizer.local_epoch
                if 0 < epoch < optimizer.local_epoch:
                    hidden += optimizer.last_round.hidden_seconds
            computing = slept / (time.monotonic() - began)
            optimizer.finish()
            memory = (resident("VmHWM") - before) / sum(each.numel() for each in parameters)
    return Result(computing, hidden / course.last.value, memory, digest(parameters), steps)


def train_all(name: str, case: str, hosts: list[netns.Host], course: Course) -> list[Result]:
    results = run_on_each(hosts, lambda rank: train(name, case, rank, hosts, course))
    if len({each.digest for each in results}) > 1:
        sys.exit(f"The peers of {name}, {case} ended with different parameters")
    return results


def measure(name: str, case: str, arguments: argparse.Namespace) -> str:
    with netns.long_links(arguments.peers, mbit=arguments.mbit, rtt_ms=arguments.rtt_ms) as hosts:
        results = train_all(name, case, hosts, Course(arguments.epochs))
    computing, hidden, memory, *_ = zip(*results, strict=True)
    return f"| {name} | {case} | {min(computing):.1%} | {max(hidden):.1f} | {max(memory):.1f} |"


def keep(host: netns.Host, first: netns.Host, course: Course, cycles: int, ended: threading.Event) -> list[Download]:
    """Starts a seed once the trainers have had their time alone, and stops them after that many of its cycles."""

    def wait_for(condition: Callable[[], T]) -> T:
        while not (found := condition()):
            require(not ended.wait(0.05), "the trainers ended before the seed had made its downloads")
        return found

    with contextlib.ExitStack() as stack:
        stack.callback(course.end)
        wait_for(lambda: course.reached.value >= ALONE.stop)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="p2pavg-goodput-")))
        (key := folder / "swarm.key").write_text(KEY)
        options = ["--host-maddrs", f"{host.ip}:{PORT}", "--initial-peers", f"{first.ip}:{PORT}"]
        stack.enter_context(
            open_seed(folder / "log", *options, "--swarm-key-file", key, data_dir=folder / "seed", host=host)
        )
        downloads = []
        for _ in range(cycles + 1):
            (draft,) = wait_for(lambda: list(folder.glob("seed/snapshots/*.draft")))
            began, whole = time.monotonic(), draft.with_suffix(".snapshot")
            wait_for(lambda draft=draft: not draft.exists())
            require(whole.exists(), f"a download wasn't kept:\n{(folder / 'log').read_text()}")
            downloads.append(Download(began, time.monotonic(), whole.stat().st_size))
        require(host.traffic() > sum(each.size for each in downloads), "the snapshots didn't cross the seed's link")
        course.end()
        ended.wait(HANG_SECONDS)  # for the handover
        return downloads


def points(results: list[Result], epochs: range) -> float:
    """The percentage of those epochs' time that was spent computing, on the peer with the lowest."""
    peers = (each.steps[epochs.start * STEPS : epochs.stop * STEPS] for each in results)
    return min(100 * sum(it.slept for it in steps) / sum(it.ended - it.began for it in steps) for steps in peers)


def measure_keeper(name: str, case: str, arguments: argparse.Namespace) -> tuple[str, float]:
    """A row of the table, and the cost."""
    course, ended = Course(ALONE.stop + MAX_EPOCHS_A_CYCLE * arguments.cycles), threading.Event()
    links = netns.long_links(arguments.peers + 1, mbit=arguments.mbit, rtt_ms=arguments.rtt_ms)
    with links as (*hosts, host), ThreadPoolExecutor() as pool:
        keeping = pool.submit(keep, host, hosts[0], course, arguments.cycles, ended)
        try:
            results = train_all(name, case, hosts, course)
        finally:
            ended.set()
        *downloads, last = keeping.result()
    require(last.size > 4 * sum(map(math.prod, MODELS[name].shapes)), f"a snapshot has only {last.size} bytes")
    ends, seconds = [each.ended for each in results[0].steps], last.began - downloads[0].began
    cycles = range(*(bisect.bisect(ends, each.began) // STEPS for each in (downloads[0], last)))
    alone, kept = points(results, ALONE), points(results, cycles)
    cells = [name, case, f"{alone:.2f}%", f"{kept:.2f}%", f"{alone - kept:+.2f}", f"{last.size / 1e6:.0f} MB"]
    cells += [f"{sum(each.ended - each.began for each in downloads) / seconds:.1%}", f"{seconds / len(downloads):.0f}"]
    return f"| {' | '.join(cells)} |", alone - kept


def compare_keeper(arguments: argparse.Namespace) -> None:
    titles = ["model", "case", "computing, no seed", "with one", "cost in points", "a snapshot", "downloading"]
    print(f"| {' | '.join(titles)} | seconds in a cycle |\n" + "|---" * (len(titles) + 1) + "|")
    worst = -math.inf
    for name, case in itertools.product(arguments.models, arguments.cases):
        row, cost = measure_keeper(name, case, arguments)
        worst = max(worst, cost)
        print(row, flush=True)
    if worst >= MAX_COST:
        sys.exit(f"FAILED: the seed cost {worst:.2f} points, and the target is under {MAX_COST:g}")


def main() -> None:
    parser = make_parser("benchmark goodput", __doc__)
    parser.add_argument("--peers", type=int, default=3)
    parser.add_argument("--mbit", type=float, default=100)
    parser.add_argument("--rtt-ms", type=float, default=80)
    parser.add_argument("--epochs", type=int, default=2, help="that are timed, after the first")
    parser.add_argument("--models", nargs="+", choices=MODELS, help="default: 24m and gpt2, or with --keeper 12m")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--keeper", action="store_true", help="measure what a seed's snapshots cost")
    parser.add_argument("--cycles", type=int, default=1, help="of the seed, that --keeper times in place of --epochs")
    arguments = parser.parse_args()
    arguments.models = arguments.models or (["12m"] if arguments.keeper else ["24m", "gpt2"])
    if arguments.peers < 2 or arguments.epochs < 1 or arguments.cycles < 1:
        parser.error("give at least 2 peers, 1 epoch and 1 cycle")
    if reason := netns.missing(long=True):
        sys.exit(f"Long links {reason}")
    unwind_on_sigterm()
    print(f"{arguments.peers} peers, {arguments.mbit:g} Mbit/s, {arguments.rtt_ms:g} ms\n")
    if arguments.keeper:
        compare_keeper(arguments)
        return
    print("| model | case | computing | seconds hidden in an epoch | bytes a parameter |\n" + "|---" * 5 + "|")
    for name in arguments.models:
        for case in arguments.cases:
            print(measure(name, case, arguments), flush=True)


if __name__ == "__main__":
    main()

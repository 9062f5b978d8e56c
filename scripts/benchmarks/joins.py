"""What newcomers cost the trainers of a run on home links, whose state takes several epochs to download.

    sudo scripts/benchmark joins

Each peer has a network namespace, on links from longlink.cpp, and a TCP that fills their queues as most users' does.
A sleep stands in for a GPU's step. Updates have 4 bits, and the waits are the default ones. Each cell has the slowest
trainer's steps a second, and in brackets the longest `step()` of any, over whole epochs: before the newcomers start,
from then until all have the state and a round has had their samples, and after that.

Three trainers have epochs of 40 steps, and their sleeps allow 10 steps a second. At 100 Mbit/s the state has 96 MB, and
queues hold 0.2 s. With 10 Mbit/s up it has 24 MB, and they hold 1 s. A slow newcomer has 30% of those rates. The time
to get in varies about threefold between runs, since a donor helps only if its snapshot is the one that most have.
"""

import argparse
import itertools
import multiprocessing
import sys
import time
from typing import NamedTuple

import torch
import torch._dynamo  # torch's optimizers import it on first use, which would be timed

from p2pavg import DHT, Blockwise4BitQuantization, DiLoCoOptimizer
from scripts.rig import netns
from scripts.rig.arguments import make_parser
from scripts.rig.checks import digest, require
from scripts.rig.processes import run_on_each, unwind_on_sigterm

PORT = 7000
KEY = "a benchmark in namespaces of its own"
TRAINERS = 3
STEPS, EPOCH_SECONDS = 40, 4.0
WARM_UP, TIMED = 2, 3  # epochs; the second before the newcomers, and after them
MOST_EPOCHS = 100


class Links(NamedTuple):
    mbit: float
    up_mbit: float
    queue_ms: float
    parameters: int  # in millions


LINKS = {"100": Links(100, 100, 200, 12), "100/10": Links(100, 10, 1000, 3)}
CASES = {"blocking": {}, "streaming": {"num_fragments": 4, "overlap_steps": STEPS // 4}}
NEWCOMERS = {"one": [1.0], "three": [1.0] * 3, "slow": [0.3]}  # their rates, as parts of the trainers'


class Result(NamedTuple):
    steps: list[tuple[int, float, float]]  # of each: its epoch, its seconds, and those in `step()`
    entry_seconds: float  # until its first step had returned
    digest: str


class Course:
    """How far the first trainer is, and in which epoch each peer took its first step. Forks share it."""

    def __init__(self, peers: int) -> None:
        self.reached, self.entered = (
            multiprocessing.RawValue("i", 0),
            multiprocessing.RawArray("i", [MOST_EPOCHS] * peers),
        )

    @property
    def phases(self) -> list[range]:
        start, stop = WARM_UP + TIMED, max(self.entered) + 2  # its first round may be in the next epoch
        return [range(WARM_UP, start), range(start, stop), range(stop, stop + TIMED)]


def train(links: Links, case: str, rank: int, hosts: list[netns.Host], course: Course) -> Result:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    parameters = [torch.nn.Parameter(torch.randn(1000, 1000)) for _ in range(links.parameters)]
    while rank >= TRAINERS and course.reached.value < course.phases[1].start:
        time.sleep(0.05)
    own, first = (f"{host.ip}:{PORT}" for host in (hosts[rank], hosts[0]))
    began, steps = time.monotonic(), []
    with (
        DHT(first, host_maddrs=own, same_host_lanes=False, swarm_key=KEY) as dht,
        DiLoCoOptimizer(
            dht=dht,
            run_id="run",
            batch_size=1,
            num_inner_steps=STEPS,
            inner_optimizer=torch.optim.SGD(parameters),  # there are no gradients, so its step takes no time
            grad_compression=Blockwise4BitQuantization(),
            min_peers=TRAINERS,
            **CASES[case],
        ) as optimizer,
    ):
        while (step := optimizer.global_step) < course.phases[-1].stop * STEPS:
            for parameter in parameters if step else ():  # an update of this peer's own
                parameter.data.view(-1)[step % 1000] += 1e-3 * (1 + rank / 100)
            time.sleep(EPOCH_SECONDS / STEPS)
            called = time.monotonic()
            optimizer.step()
            if not steps:
                course.entered[rank] = optimizer.global_step // STEPS
            if not rank:
                course.reached.value = optimizer.global_step // STEPS
            ended = time.monotonic()
            steps.append((step // STEPS, ended - began, ended - called))
            began = ended
        optimizer.finish()
    return Result(steps, steps[0][1], digest(parameters))


def describe(trainers: list[Result], epochs: range) -> str:
    timed = [[step for step in each.steps if step[0] in epochs] for each in trainers]
    require(all(len(steps) == len(epochs) * STEPS for steps in timed), "a trainer was left out of a round")
    rate = min(len(steps) / sum(step[1] for step in steps) for steps in timed)
    return f"{rate:.1f} ({max(step[2] for steps in timed for step in steps):.1f} s)"


def measure(name: str, case: str, newcomers: str, arguments: argparse.Namespace) -> str:
    links, parts = LINKS[name], [1.0] * TRAINERS + NEWCOMERS[newcomers]
    down, up = ([rate * part for part in parts] for rate in (links.mbit, links.up_mbit))
    course = Course(len(parts))
    with netns.long_links(len(parts), mbit=down, up_mbit=up, rtt_ms=arguments.rtt_ms, queue_ms=links.queue_ms) as hosts:
        for host in hosts if arguments.tcp == "reno" else ():
            host.use_reno()
        results = run_on_each(hosts, lambda rank: train(links, case, rank, hosts, course))
    require(len({each.digest for each in results}) == 1, "the peers ended with different parameters")
    cells = [name, case, newcomers, *(describe(results[:TRAINERS], each) for each in course.phases)]
    return f"| {' | '.join(cells)} | {max(each.entry_seconds for each in results[TRAINERS:]):.0f} |"


def main() -> None:
    parser = make_parser("benchmark joins", __doc__)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS), help="Mbit/s, down/up")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--newcomers", nargs="+", choices=NEWCOMERS, default=list(NEWCOMERS))
    parser.add_argument("--rtt-ms", type=float, default=40)
    parser.add_argument("--tcp", choices=["reno", "system"], default="reno")
    arguments = parser.parse_args()
    if reason := netns.missing(long=True):
        sys.exit(f"Long links {reason}")
    unwind_on_sigterm()
    print(f"{TRAINERS} trainers, {arguments.rtt_ms:g} ms, at most {STEPS / EPOCH_SECONDS:g} steps a second\n")
    print("| Mbit/s | case | newcomers | before | during | after | seconds to get in |\n" + "|---" * 7 + "|")
    for each in itertools.product(arguments.links, arguments.cases, arguments.newcomers):
        print(measure(*each, arguments), flush=True)


if __name__ == "__main__":
    main()

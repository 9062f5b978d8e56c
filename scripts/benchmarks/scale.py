"""What a run of many trainers costs its coordinator and its other hosts. The model is tiny, so all of it is overhead.

    scripts/benchmark scale                  # every scene
    scripts/benchmark scale epoch logging    # some

    sockets   24 real trainers, of which the coordinator has a network namespace to itself (root)
    logging   16 simulated trainers on 10 Mbit/s, who log nothing, and then all that they may
    epoch     an epoch of 64 simulated trainers
    crowd     256 simulated trainers, of whom some die and others join, and then the coordinator dies

Trainers have a swarm key, and log after each step, under random names of 64 characters. Uploads include the headers
of packets, and acknowledgements. It fails if a figure is over its limit.
"""

import contextlib
import gc
import logging
import math
import random
import secrets
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
import trio

from p2pavg import DHT, DiLoCoOptimizer
from p2pavg.net.access.text import generate_swarm_key
from p2pavg.run.metrics import MAX_METRICS, MAX_NAME_BYTES
from scripts.rig import netns
from scripts.rig.arguments import make_parser
from scripts.rig.checks import require
from scripts.rig.processes import Process, listen_address, unwind_on_sigterm
from tests.dht.swarm import KEY
from tests.diagnose.scenes import diagnose
from tests.sim.crowd import EPOCH_SECONDS, Crowd
from tests.sim.world import simulate

HOME_LINK = 10e6 / 8
STEP_SECONDS = 0.1
SECONDS = 5.0  # of a sample between rounds
USUAL_METRICS = 4
REPLACED = 8


class Report:
    def __init__(self) -> None:
        self.has_missed = False

    def add(self, what: str, value: float, unit: str, limit: float = math.inf) -> None:
        self.has_missed |= value >= limit
        verdict = f" (under {limit:g}: {'MISSED' if value >= limit else 'ok'})" if limit < math.inf else ""
        print(f"{what:76} {value:6.2f} {unit}{verdict}", flush=True)


def mbit(count: float, seconds: float) -> float:
    return 8 * count / seconds / 1e6


def train(pipe: Connection, host: netns.Host, key: str, count: int, initial_peers: list[str]) -> None:
    """It sends its address once all have stepped, and later how many trainers the first knows of."""
    names, stepped = [secrets.token_hex(MAX_NAME_BYTES // 2) for _ in range(MAX_METRICS)], threading.Semaphore(0)

    def run(optimizer: DiLoCoOptimizer) -> None:
        optimizer.step()
        stepped.release()
        while True:
            optimizer.log_metrics({name: random.random() for name in names})
            time.sleep(STEP_SECONDS)
            optimizer.step()

    optimizers = []
    for _ in range(count):
        dht = DHT(initial_peers, start=True, host_maddrs=[listen_address(host)], swarm_key=key, peer_timeout=60)
        inner = torch.optim.SGD([torch.nn.Parameter(torch.zeros(9))], lr=0.1)
        optimizers.append(
            DiLoCoOptimizer(dht=dht, run_id="run", batch_size=1, num_inner_steps=100_000, inner_optimizer=inner)
        )
        threading.Thread(target=run, args=(optimizers[-1],), daemon=True).start()
        stepped.acquire()
    pipe.send(str(optimizers[0].dht.get_visible_maddrs()[0]))
    pipe.recv()
    pipe.send(optimizers[0].tracker.global_progress.num_peers)


def sockets(report: Report) -> None:
    require(not (lack := netns.missing()), f"the scene `sockets` {lack}")
    key, count = generate_swarm_key(), 24
    with netns.Network() as network, contextlib.ExitStack() as stack:
        one, other = network.add_host(), network.add_host()
        first = stack.enter_context(Process("the coordinator", train, one, key, 1, [], host=one))
        stack.enter_context(Process("the others", train, other, key, count - 1, [first.hear()], host=other)).hear()
        time.sleep(2)
        began, before = time.monotonic(), other.traffic()
        time.sleep(SECONDS)
        rate = mbit(other.traffic() - before, time.monotonic() - began)
        first.pipe.send(None)
        require(first.hear() == count, "the coordinator doesn't know of all trainers")
    report.add(f"the coordinator's upload between rounds, {count} trainers", rate, "Mbit/s", 0.5)


async def gather(world: Any, count: int, **options: float) -> Crowd:
    """Once it has had its first round."""
    crowd = Crowd(world, **options)
    crowd.start(await crowd.add(count))
    await crowd.reach(1)
    return crowd


def require_all_in(crowd: Crowd) -> None:
    reports = [each.opt.last_round for each in crowd.learners]
    require(len({each.round_id for each in reports}) == 1, "the trainers' last rounds differ")
    require(reports[0].num_peers == len(reports), f"only {reports[0].num_peers} of {len(reports)} were in a round")


def logging_(report: Report) -> None:
    async def seconds_of_two_epochs(world: Any, metrics: int) -> float:
        crowd = await gather(world, 16, metrics=metrics, pace=STEP_SECONDS, rate=HOME_LINK)
        began = trio.current_time()
        await crowd.reach(3)
        require_all_in(crowd)
        return trio.current_time() - began

    without = simulate(lambda world: seconds_of_two_epochs(world, 0))
    ratio = simulate(lambda world: seconds_of_two_epochs(world, MAX_METRICS)) / without
    report.add(f"an epoch of 16 trainers with {MAX_METRICS} metrics", ratio, "of one with none", 1.03)


def epoch(report: Report) -> None:
    async def megabytes(world: Any, metrics: int) -> float:
        crowd = await gather(world, 64, metrics=metrics, pace=2.5 * STEP_SECONDS)
        sent = await crowd.uploads.during(crowd.reach, 3)
        require_all_in(crowd)
        return sent[crowd.coordinator.host] / 2 / 1e6

    what = f"all that the coordinator of 64 sends in {EPOCH_SECONDS} s with a round"
    report.add(f"{what}, {USUAL_METRICS} metrics", simulate(lambda world: megabytes(world, USUAL_METRICS)), "MB", 2)
    report.add(f"{what}, {MAX_METRICS} metrics", simulate(lambda world: megabytes(world, MAX_METRICS)), "MB")


async def churn(world: Any, report: Report, count: int) -> None:
    def note(what: str, sent: Counter[Any], since: float, limit: float = math.inf) -> None:
        own, seconds = sent.pop(crowd.coordinator.host), trio.current_time() - since
        report.add(f"the coordinator's upload {what}", mbit(own, seconds), "Mbit/s", limit)
        report.add("  that of the busiest other host", mbit(max(sent.values()), seconds), "Mbit/s", limit)

    async def replace_some() -> None:
        for each in world.rng.sample([each for each in crowd.learners if each is not crowd.coordinator], REPLACED):
            crowd.kill(each)
        crowd.start(await crowd.add(REPLACED))
        await crowd.reach(2)

    crowd = await gather(world, count, metrics=MAX_METRICS, pace=1)
    await trio.sleep(1)
    began, sent = trio.current_time(), await crowd.uploads.during(trio.sleep, SECONDS)
    note(f"between rounds, {count} trainers", sent, began, 2)

    began, sent = trio.current_time(), await crowd.uploads.during(replace_some)
    note(f"while {REPLACED} are replaced, up to the next round's end", sent, began)
    report.add("a trainer's sockets, on average", sum(len(each.host.streams) for each in crowd.learners) / count, "")

    before, diagnosis = crowd.uploads.totals(), await diagnose(world, key=KEY)
    require(sum(each.reachable for each in diagnosis.peers) == count + 1, "the crawl missed some peers")
    report.add("what the swarm sends during a crawl", (crowd.uploads.totals() - before).total() / 1e6, "MB")

    crowd.kill(crowd.coordinator)
    began, sent = trio.current_time(), await crowd.uploads.during(crowd.reach, 3)
    note("as it takes over, up to the next round's end", sent, began)
    require_all_in(crowd)


def crowd_(report: Report) -> None:
    simulate(lambda world: churn(world, report, 256))


SCENES: dict[str, Callable[[Report], None]] = {
    "sockets": sockets,
    "logging": logging_,
    "epoch": epoch,
    "crowd": crowd_,
}


def main() -> int:
    parser = make_parser("benchmark scale", __doc__)
    parser.add_argument("scenes", nargs="*", metavar="SCENE", help="all by default")
    chosen = parser.parse_args().scenes or SCENES
    if unknown := [each for each in chosen if each not in SCENES]:
        parser.error(f"there is no scene {unknown[0]!r}")
    unwind_on_sigterm()
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()  # its first use imports for seconds, which no fork should repeat
    gc.freeze()
    gc.set_threshold(100_000)
    logging.getLogger("p2pavg").addHandler(logging.NullHandler())
    report = Report()
    for name in (each for each in SCENES if each in chosen):
        SCENES[name](report)
    return report.has_missed


if __name__ == "__main__":
    sys.exit(main())

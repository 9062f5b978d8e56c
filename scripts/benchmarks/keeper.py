"""A real seed's peak memory while it keeps a large state, is restarted, and serves that to a trainer and a reader.

    scripts/benchmark keeper

All is encrypted TCP on loopback. The state is the parameters and their outer momentum, and its bits are checked. Memory
is the seed's peak resident set (VmHWM) in each phase. It fails above 150 MB. The trainer needs about four times
the state's size in memory, and the snapshot goes to a temporary folder, so $TMPDIR should be on a disk.
"""

import contextlib
import logging
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch._dynamo  # torch's optimizers import it on first use, which would be timed

from p2pavg import DHT, DiLoCoOptimizer, fetch_model
from p2pavg.net.access.text import generate_swarm_key
from scripts.rig.arguments import make_parser
from scripts.rig.checks import digest, require
from scripts.rig.processes import Seed, open_seed, reserve_port, resident, run_on_each, unwind_on_sigterm

RUN_ID = "run"
SHAPE = (4096, 4096)
TENSOR_BYTES = 4 * math.prod(SHAPE)
MAX_MEMORY = 150e6


class Result(NamedTuple):
    seconds: float
    epoch: int
    weights: str
    momentum: str | None = None


def join(dht: DHT, parameters: list[torch.nn.Parameter]) -> DiLoCoOptimizer:
    return DiLoCoOptimizer(
        dht=dht,
        run_id=RUN_ID,
        batch_size=1,
        num_inner_steps=1,
        inner_optimizer=torch.optim.SGD(parameters, lr=0.01),
        outer_optimizer=partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True),
        matchmaking_time=0,
    )


def describe(optimizer: DiLoCoOptimizer, parameters: list[torch.nn.Parameter], seconds: float) -> Result:
    state = optimizer.state_dict()["state_dict_outer"]["state"]
    momentum = digest(state[index]["momentum_buffer"] for index in range(len(parameters)))
    return Result(seconds, optimizer.local_epoch, digest(parameters), momentum)


def train(dht: DHT, count: int) -> Result:
    """One epoch. The time is from its end until the seed has the state."""
    parameters = [torch.nn.Parameter(torch.rand(SHAPE)) for _ in range(count)]
    with join(dht, parameters) as optimizer:
        for each in parameters:
            each.grad = torch.rand(SHAPE)
        optimizer.step()
        began = time.monotonic()
        optimizer.zero_grad()
        result = describe(optimizer, parameters, 0)
    return result._replace(seconds=time.monotonic() - began)


def take_state(dht: DHT, count: int) -> Result:
    parameters = [torch.nn.Parameter(torch.zeros(SHAPE)) for _ in range(count)]
    began = time.monotonic()
    with join(dht, parameters) as optimizer:
        optimizer.load_state_from_peers()
        return describe(optimizer, parameters, time.monotonic() - began)


def read(dht: DHT) -> Result:
    began = time.monotonic()
    model = fetch_model(dht, RUN_ID)
    return Result(time.monotonic() - began, model.epoch, digest(model.tensors.values()))


def measure(folder: Path, address: str, count: int) -> int:
    """Return the highest peak."""
    (key := folder / "swarm.key").write_text(generate_swarm_key())
    options, peaks = ["--host-maddrs", address, "--swarm-key-file", key], []
    start_seed = partial(open_seed, folder / "log", *options, data_dir=folder / "seed")

    def in_own_process(function: Callable[[DHT], Result]) -> Result:
        def work(_: int) -> Result:
            with DHT(address, host_maddrs="127.0.0.1:0", swarm_key=key.read_text()) as dht:
                return function(dht)

        return run_on_each([None], work)[0]

    def report(seed: Seed, phase: str, size: int, seconds: float) -> None:
        peaks.append(resident("VmHWM", seed.process.pid))
        Path(f"/proc/{seed.process.pid}/clear_refs").write_text("5")  # which resets the peak
        print(f"| {phase} | {size / 1e6:,.0f} | {seconds:.1f} | {peaks[-1] / 1e6:.1f} |", flush=True)

    print("| the seed | MB moved | seconds | peak MB |\n" + "|---" * 4 + "|")
    began = time.monotonic()
    with start_seed() as seed:
        report(seed, "starts", 0, time.monotonic() - began)
        trained = in_own_process(partial(train, count=count))
        size = max((each.stat().st_size for each in folder.glob("seed/snapshots/*.snapshot")), default=0)
        require(size > 2 * count * TENSOR_BYTES, f"the seed kept {size} bytes:\n{(folder / 'log').read_text()}")
        report(seed, "keeps a trainer's state", size, trained.seconds)
    began = time.monotonic()
    with start_seed() as seed:
        report(seed, "is killed, and starts again", 0, time.monotonic() - began)
        taken = in_own_process(partial(take_state, count=count))
        require(taken[1:] == trained[1:], f"a fresh trainer got {taken}, and not {trained}")
        report(seed, "serves the state to a fresh trainer", size, taken.seconds)
        fetched = in_own_process(read)
        require(fetched[1:3] == trained[1:3], f"a reader got {fetched}, and not {trained}")
        report(seed, "serves the weights to a reader", count * TENSOR_BYTES, fetched.seconds)
    return max(peaks)


def main() -> None:
    parser = make_parser("benchmark keeper", __doc__)
    parser.add_argument("--gb", type=float, default=2.1, help="the state's least size (default: %(default)s)")
    arguments = parser.parse_args()
    if not 0 < arguments.gb < math.inf:
        parser.error("--gb must be above 0")
    unwind_on_sigterm()
    torch.set_num_threads(1)
    logging.getLogger("p2pavg").setLevel(logging.ERROR)  # the fresh trainer's parameters are meant to be replaced
    os.environ["P2PAVG_SAME_HOST_LANES"] = "0"
    count = math.ceil(arguments.gb * 1e9 / (2 * TENSOR_BYTES))
    print(f"{count * math.prod(SHAPE) / 1e6:.0f}M parameters, and as many of outer momentum\n")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="p2pavg-keeper-")))
        peak = measure(folder, reserve_port(stack), count)
    print(f"\nThe bits were the trainer's. The peak was {peak / 1e6:.1f} MB, and the target is {MAX_MEMORY / 1e6:g}")
    if peak > MAX_MEMORY:
        sys.exit("FAILED: that is over the target")


if __name__ == "__main__":
    main()

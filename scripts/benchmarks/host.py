"""The CPU time that an epoch of DiLoCo costs a peer's host, in copies of the parameters.

    scripts/benchmark host

Two peers train a model with a transformer's shapes, over encrypted TCP on loopback, with the default outer optimizer.
There is no forward pass, the gradients are made once, the inner optimizer is SGD in place, and a sleep stands in for
the GPU. Each peer has one torch thread.

An epoch's cost is the CPU time of all of a peer's threads, the kernel's share included, less that of the inner
optimizer's steps. The unit is one `copy_` of all parameters into memory that is in use already, which each peer times
after each epoch, while the other rests. Figures are medians over both peers' epochs, without the first two. The peers
must end with the same bits. `--width 16` shows the part that doesn't grow with the model.

At the default size it fails if streaming at 4 bits costs over 10 copies.
"""

import argparse
import contextlib
import functools
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo  # torch's optimizers import it on first use, which each peer would repeat
import torch.distributed as dist

import p2pavg
from scripts.benchmarks.sites import make_model
from scripts.rig.arguments import make_parser
from scripts.rig.checks import digest, require
from scripts.rig.processes import open_seed, resident, unwind_on_sigterm
from scripts.rig.ranks import Job, together

WIDTH = 544  # 48M parameters
INNER_STEPS, WARM_UP_EPOCHS, COPIES_TIMED = 16, 2, 3
REST_SECONDS = 0.2  # before the copies, for a round that is in flight
STREAMING = {"num_fragments": 8, "overlap_steps": 1}
FOUR_BITS = {"grad_compression": p2pavg.Blockwise4BitQuantization()}
CASES: dict[str, dict[str, Any]] = {
    "streaming-4bit": STREAMING | FOUR_BITS,
    "streaming": STREAMING,
    "blocking-4bit": FOUR_BITS,
    "blocking": {},
}
LIMITS = {"streaming-4bit": 10.0}


class Cost(NamedTuple):
    """Of an epoch."""

    seconds: float
    on_trainer: float  # of those, on the trainer's own thread
    page_faults: float


class Trainer:
    def __init__(self, settings: argparse.Namespace, seed: int) -> None:
        self._settings, self._model = settings, make_model(settings.width).to_empty(device="cpu")
        values, gradients = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1 + seed)
        for each in self._model.parameters():
            each.detach().normal_(generator=values)
            each.grad = torch.empty_like(each).normal_(generator=gradients)
        self._copies = [(each.detach().clone(), each.detach()) for each in self._model.parameters()]
        self._inner = torch.optim.SGD(self._model.parameters(), lr=1e-3)
        self._inner.register_step_pre_hook(lambda *_: self._count_own(-1))
        self._inner.register_step_post_hook(lambda *_: self._count_own(1))
        self._own_seconds, self._resident, self._spent = 0.0, 0, Cost(0, 0, 0)
        dist.destroy_process_group()  # the rig's, whose thread would count

    def _count_own(self, sign: int) -> None:
        self._own_seconds += sign * time.thread_time()

    def time_copy(self) -> float:
        seconds = []
        for _ in range(COPIES_TIMED):
            began = time.thread_time()
            for copy, each in self._copies:
                copy.copy_(each)
            seconds.append(time.thread_time() - began)
        self._own_seconds += sum(seconds)
        return statistics.median(seconds)

    def join(self, address: str, case: str) -> None:
        self._resident = resident("VmRSS")
        self._optimizer = p2pavg.DiLoCoOptimizer(
            dht=p2pavg.DHT(address, host_maddrs="127.0.0.1:0", same_host_lanes=False),
            run_id=case,
            model=self._model,
            inner_optimizer=self._inner,
            batch_size=1,
            num_inner_steps=INNER_STEPS,
            matchmaking_time=1,
            expected_peers=2,
            **CASES[case],
        )

    def train_epoch(self) -> Cost:
        """Return the cost since the last one's end."""
        for _ in range(INNER_STEPS):
            time.sleep(self._settings.step_seconds)
            self._optimizer.step()
        before, faults = self._spent, resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        self._spent = Cost(time.process_time() - self._own_seconds, time.thread_time() - self._own_seconds, faults)
        return Cost(*(now - then for now, then in zip(self._spent, before, strict=True)))

    def finish(self) -> tuple[int, str, int]:
        """The last epoch's number of peers, the model's digest, and the most memory that was added."""
        self._optimizer.finish()
        added = resident("VmHWM") - self._resident
        return self._optimizer.last_round.num_peers, digest(self._model.parameters()), added


def measure(settings: argparse.Namespace, folder: Path, address: str, case: str, parameters: int) -> float:
    """Print the case's row, and return its cost in copies."""
    with contextlib.ExitStack() as stack:
        trainers = [functools.partial(Trainer, settings, seed) for seed in range(2)]
        peers = [stack.enter_context(Job(f"{case}-{at}", 1, each, folder)) for at, each in enumerate(trainers)]
        together(peers, "join", address, case)
        for _ in range(WARM_UP_EPOCHS):
            together(peers, "train_epoch")
        costs, copies = list[Cost](), list[float]()
        for _ in range(settings.epochs):
            costs += [own for (own,) in together(peers, "train_epoch")]
            time.sleep(REST_SECONDS)
            copies += [peer.call("time_copy")[0] for peer in peers]
        sizes, digests, added = zip(*(own for (own,) in together(peers, "finish")), strict=True)
        require(set(sizes) == {2}, "the last epoch wasn't one of both peers")
        require(len(set(digests)) == 1, "the peers' bits differ")
    usual, copy = Cost(*map(statistics.median, zip(*costs, strict=True))), statistics.median(copies)
    cells = [
        f"{usual.seconds / copy:.1f}",
        f"{min(costs).seconds / copy:.1f} to {max(costs).seconds / copy:.1f}",
        f"{usual.on_trainer / copy:.1f}",
        f"{copy * 1e3:.1f}",
        f"{usual.seconds * 1e3:.0f}",
        f"{usual.page_faults:,.0f}",
        f"{max(added) / parameters:.1f}",
    ]
    print(f"| {case} | {' | '.join(cells)} |", flush=True)
    return usual.seconds / copy


def main() -> None:
    parser = make_parser("benchmark host", __doc__)
    default = " (default: %(default)s)"
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="(default: all)")
    parser.add_argument("--width", type=int, default=WIDTH, help="the size grows with its square" + default)
    parser.add_argument("--epochs", type=int, default=7, help="that are measured" + default)
    parser.add_argument("--step-seconds", type=float, default=0.05, help="the sleep before each step" + default)
    parser.add_argument("--logs", type=Path, help="a folder in which to leave the peers' logs")
    settings = parser.parse_args()
    if min(settings.width, settings.epochs) < 1 or settings.step_seconds < 0:
        parser.error("--width and --epochs must be at least 1, and --step-seconds at least 0")
    unwind_on_sigterm()
    torch.set_num_threads(1)
    parameters = sum(each.numel() for each in make_model(settings.width).parameters())
    print(f"{parameters / 1e6:.3g}M parameters\n")
    columns = "case", "copies", "their range", "on the trainer's thread", "ms a copy", "ms an epoch"
    print(f"| {' | '.join(columns)} | page faults | bytes a parameter |\n" + "|---" * 8 + "|")
    with tempfile.TemporaryDirectory(prefix="p2pavg-host-") as temporary:
        (folder := (settings.logs or Path(temporary)).resolve()).mkdir(parents=True, exist_ok=True)
        with open_seed(folder / "seed.log", "--host-maddrs", "127.0.0.1:0") as seed:
            copies = {case: measure(settings, folder, seed.address, case, parameters) for case in settings.cases}
    over = [case for case, limit in LIMITS.items() if copies.get(case, 0) > limit]
    if over and settings.width >= WIDTH:  # in a smaller model the fixed costs outweigh those of the parameters
        sys.exit(
            "FAILED: " + "; ".join(f"{case} costs {copies[case]:.1f} copies, over {LIMITS[case]:g}" for case in over)
        )


if __name__ == "__main__":
    main()

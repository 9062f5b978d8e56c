"""The memory that p2pavg adds to each rank of a site under FSDP2, and how long its trainer stalls.

    scripts/benchmark sites

The model has a transformer's shapes, with an embedding that is a quarter of it. The site streams at 4 bits with a plain
peer, over encrypted TCP on loopback, and each phase but the save ends with `finish` and a comparison of bits:

    trains      from the start, through two epochs
    saves       with get_state_dict and torch.distributed.checkpoint, while a fragment is in flight
    serves      it trains on while a new peer downloads its state, and then with that
    downloads   a new site joins that peer, which trains on meanwhile, and then trains with it

A figure is a rank's peak resident set (VmHWM) in that phase, less the peak of the same rank in a job that takes the
same steps, or saves, and never imports p2pavg. So that no peak of that job hides p2pavg's, there is no forward pass,
the gradients are made once, and the inner optimizer is SGD in place. A sleep stands in for the GPU. The allocator has
its defaults, and is trimmed only before the optimizer is made, so memory that was freed and not returned counts.

At the default size, with 4 ranks, it fails above 4.5 bytes a parameter in training, or 7 in a download on either side.
It needs about 12 GB.
"""

import argparse
import contextlib
import ctypes
import functools
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo  # torch's optimizers import it on first use, which each rank would repeat
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from scripts.rig.arguments import make_parser
from scripts.rig.checks import digest, require
from scripts.rig.processes import open_seed, resident, unwind_on_sigterm
from scripts.rig.ranks import Job, together, train_through_join

WIDTH, LAYERS = 768, 10
JOIN_PAUSE_SECONDS = 0.8  # rounds go on during a download, but leave it most of the processor
LIMITED_RANKS, LIMITS = 4, {"trains": 4.5, "serves": 7.0, "downloads": 7.0}


class Usage(NamedTuple):
    """Of one rank, in one phase."""

    peak: int
    seconds: list[float]  # of each step, or of the save


def make_model(width: int) -> nn.Sequential:
    """On the meta device."""

    def make_layer() -> nn.Module:
        shapes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
        return nn.Sequential(nn.LayerNorm(width), *(nn.Linear(*shape) for shape in shapes))

    with torch.device("meta"):
        return nn.Sequential(nn.Embedding(width * 128 // 3, width), *(make_layer() for _ in range(LAYERS)))


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()


def fill(tensor: torch.Tensor, generator: torch.Generator) -> None:
    """With values that don't depend on the number of ranks, and with no copy of the tensor."""
    rows, columns = (torch.randn(size, generator=generator) for size in (len(tensor), tensor.numel() // len(tensor)))
    own = rows.chunk(dist.get_world_size())[dist.get_rank()]
    torch.outer(own, columns, out=local(tensor).view(len(own), -1))


class Trainer:
    def __init__(self, settings: argparse.Namespace, *, is_sharded: bool) -> None:
        self._settings, self._model, self._seconds = settings, make_model(settings.width), list[float]()
        self._group = dist.group.WORLD if is_sharded else None
        if is_sharded:
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            for each in (*self._model, self._model):
                fully_shard(each, mesh=mesh)
        self._model.to_empty(device="cpu")
        values, gradients = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1 + is_sharded)
        for each in self._model.parameters():
            each.grad = torch.empty_like(each)
            fill(each, values)
            fill(each.grad, gradients)
        self._optimizer: Any = torch.optim.SGD(self._model.parameters(), lr=1e-3)
        ctypes.CDLL(None).malloc_trim(0)
        self.take_usage()

    def join(self, address: str, expected_peers: int | None) -> None:
        import p2pavg

        self._optimizer = p2pavg.DiLoCoOptimizer(
            dht=None if dist.get_rank() else p2pavg.DHT(address, host_maddrs="127.0.0.1:0", same_host_lanes=False),
            run_id="run",
            model=self._model,
            inner_optimizer=self._optimizer,
            process_group=self._group,
            batch_size=1,
            num_inner_steps=self._settings.inner_steps,
            num_fragments=self._settings.fragments,
            overlap_steps=self._settings.overlap,
            grad_compression=p2pavg.Blockwise4BitQuantization(),
            matchmaking_time=1,
            expected_peers=expected_peers,
        )

    def _timed(self, action: Callable[[], object]) -> None:
        began = time.monotonic()
        action()
        self._seconds.append(time.monotonic() - began)

    def step(self) -> int:
        time.sleep(self._settings.step_seconds)
        self._timed(self._optimizer.step)
        return getattr(self._optimizer, "global_step", 0)

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self.step()

    def finish(self) -> int:
        """Return the number of peers in the last epoch."""
        self._optimizer.finish()
        return self._optimizer.last_round.num_peers

    def save(self, folder: Path) -> None:
        def save() -> None:
            model, optimizer = get_state_dict(self._model, self._optimizer)
            dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder)

        self._timed(save)

    def digests(self, parts: int) -> list[str]:
        return [digest(local(each).chunk(parts)[at] for each in self._model.parameters()) for at in range(parts)]

    def take_usage(self) -> Usage:
        """Since the last call."""
        usage, self._seconds = Usage(resident("VmHWM"), self._seconds), []
        Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        return usage


def open_job(name: str, settings: argparse.Namespace, folder: Path, ranks: int | None = None) -> Job:
    return Job(name, ranks or 1, functools.partial(Trainer, settings, is_sharded=bool(ranks)), folder)


def measure_save(site: Job, folder: Path) -> list[Usage]:
    with tempfile.TemporaryDirectory(dir=folder) as checkpoint:
        site.call("save", Path(checkpoint))
    return site.call("take_usage")


def finish(site: Job, peer: Job) -> list[Usage]:
    peers = together([site, peer], "finish")
    usage = site.call("take_usage")
    require(peers[0][0] == 2, "the last epoch wasn't one of both peers")
    shards = [each for (each,) in site.call("digests", 1)]
    require([shards] == peer.call("digests", len(shards)), "the site's bits aren't the other peer's")
    return usage


def measure_without(settings: argparse.Namespace, folder: Path, ranks: int) -> dict[str, list[Usage]]:
    with open_job("without", settings, folder, ranks) as site:
        site.call("train", settings.inner_steps)
        return dict.fromkeys(LIMITS, site.call("take_usage")) | {"saves": measure_save(site, folder)}


def measure_with(settings: argparse.Namespace, folder: Path, ranks: int) -> dict[str, list[Usage]]:
    steps = settings.inner_steps
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(open_seed(folder / "seed.log", "--host-maddrs", "127.0.0.1:0")).address

        def start(name: str, size: int | None = None, expected_peers: int | None = None) -> Job:
            job = stack.enter_context(open_job(name, settings, folder, size))
            job.call("join", address, expected_peers)
            return job

        site, peer = start("site", ranks, expected_peers=2), start("peer", expected_peers=2)
        together([site, peer], "train", 2 * steps + steps // settings.fragments)
        trained, saved = site.call("take_usage"), measure_save(site, folder)
        pairs = zip(trained, finish(site, peer), strict=True)
        usage = {"trains": [each._replace(peak=max(each.peak, end.peak)) for each, end in pairs], "saves": saved}
        peer.kill()
        train_through_join([site], peer := start("new-peer"), steps // 2, JOIN_PAUSE_SECONDS)
        usage["serves"] = finish(site, peer)
        site.kill()
        train_through_join([peer], site := start("new-site", ranks), steps // 2, JOIN_PAUSE_SECONDS)
        usage["downloads"] = finish(site, peer)
    return usage


def report(settings: argparse.Namespace, folder: Path, ranks: int, parameters: int) -> list[str]:
    """Print the rows of this number of ranks, and return the phases that are over their limit."""
    without, over = measure_without(settings, folder, ranks), []
    for phase, usage in measure_with(settings, folder, ranks).items():
        added = [(own.peak - base.peak) / parameters for own, base in zip(usage, without[phase], strict=True)]
        usual = sum(without[phase][0].seconds) / len(without[phase][0].seconds)
        stalls = [each - usual for each in usage[0].seconds]
        for_epoch = f"{sum(stalls) / len(stalls) * settings.inner_steps:.1f}" if phase in ("trains", "serves") else ""
        figures = ", ".join(f"{each:.1f}" for each in added)
        print(f"| {ranks} | {phase} | {figures} | {for_epoch} | {max(stalls):.1f} |", flush=True)
        if ranks == LIMITED_RANKS and phase in LIMITS and max(added) > LIMITS[phase]:
            over.append(f"a rank adds {max(added):.2f} bytes while it {phase}, and the limit is {LIMITS[phase]:g}")
    return over


def main() -> None:
    parser = make_parser("benchmark sites", __doc__)
    default = " (default: %(default)s)"
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4], help="the sites' sizes" + default)
    parser.add_argument("--width", type=int, default=WIDTH, help="the size grows with its square" + default)
    parser.add_argument("--fragments", type=int, default=8, help="num_fragments" + default)
    parser.add_argument("--overlap", type=int, default=2, help="overlap_steps" + default)
    parser.add_argument("--inner-steps", type=int, default=16, help="num_inner_steps" + default)
    parser.add_argument("--step-seconds", type=float, default=0.2, help="the sleep before each step" + default)
    parser.add_argument("--logs", type=Path, help="a folder in which to leave the ranks' logs")
    settings = parser.parse_args()
    if any(ranks < 1 or settings.width < ranks**2 for ranks in settings.ranks):
        parser.error("--ranks must be at least 1, and --width at least their square, so that no shard is empty")
    unwind_on_sigterm()
    torch.set_num_threads(1)
    parameters = sum(each.numel() for each in make_model(settings.width).parameters())
    print(f"{parameters / 1e6:.3g}M parameters in {settings.fragments} fragments\n")
    print("| ranks | the site | bytes a parameter, on each rank | s stalled an epoch | longest stall |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory(prefix="p2pavg-sites-") as temporary:
        (folder := (settings.logs or Path(temporary)).resolve()).mkdir(parents=True, exist_ok=True)
        over = [each for ranks in settings.ranks for each in report(settings, folder, ranks, parameters)]
    if over and settings.width >= WIDTH:  # in a smaller model the fixed costs outweigh those of the parameters
        sys.exit(f"FAILED: with {LIMITED_RANKS} ranks, " + "; ".join(over))


if __name__ == "__main__":
    main()

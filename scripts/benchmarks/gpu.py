"""How much each optimizer slows a real GPU's training down, beside the same loop with plain AdamW.

    scripts/benchmark gpu

A transformer of GPT-2's size trains in bf16 autocast on random tokens. Its partner is a process on loopback that has
the same parameters in host memory, computes nothing and never opens the GPU. What is left is p2pavg's own work: copies,
codecs, outer steps, and the GIL. The site has one rank, on NCCL. Each case is timed after its first epoch, and fails
unless both peers end with the same bits.

Its epochs are far shorter than a real run's, so it tells apart what every step pays, the median, and what an epoch pays
once. The three times behind those are the optimizer's own report. The speed with longer epochs is worked out from the
first two, and is a lower bound for streaming, which would then have the time to hide its rounds.
"""

import argparse
import itertools
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch._dynamo  # torch's optimizers import it on first use, and each fork would
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from p2pavg import DHT, Blockwise4BitQuantization, DiLoCoOptimizer, Optimizer
from p2pavg.optim.site.tensors import fast_digest
from scripts.rig.arguments import make_parser
from scripts.rig.checks import require
from scripts.rig.processes import Process

SYMBOLS, HEAD_WIDTH, FRAGMENTS = 50304, 64, 8
USUAL_STEPS = 500  # in an epoch
CASES = ("plain", "blocking", "streaming", "streaming-site", "gradients")
INNER = partial(torch.optim.AdamW, lr=1e-4, fused=True)


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.symbols, self.positions = (nn.Parameter(0.02 * torch.randn(rows, width)) for rows in (SYMBOLS, context))
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // HEAD_WIDTH, 4 * width, **options) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(context), persistent=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        stream = functional.embedding(tokens[:, :-1], self.symbols) + self.positions
        for layer in self.layers:
            stream = layer(stream, self.mask, is_causal=True)
        logits = functional.linear(self.norm(stream), self.symbols)
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class Result(NamedTuple):
    step_seconds: float
    extra_seconds: float
    reported: tuple[float, float, float]
    device_bytes: int
    digest: bytes

    @property
    def usual_epoch(self) -> float:
        return USUAL_STEPS * self.step_seconds + self.extra_seconds


def join(case: str, dht: DHT, inner: torch.optim.Optimizer, steps: int, *, trains: bool) -> DiLoCoOptimizer | Optimizer:
    options: dict[str, Any] = {"dht": dht, "run_id": case, "matchmaking_time": 1, "max_update_ratio": None}
    options["averager_opts"] = {"min_group_size": 2} if case == "gradients" else None
    if case == "gradients":
        return Optimizer(
            optimizer=inner, target_batch_size=steps, batch_size_per_step=1, auxiliary=not trains, **options
        )
    if case != "blocking":
        options |= {"num_fragments": FRAGMENTS, "overlap_steps": steps // FRAGMENTS}
        options["grad_compression"] = Blockwise4BitQuantization()
    if case == "streaming-site" and trains:
        options["process_group"] = dist.group.WORLD
    return DiLoCoOptimizer(inner_optimizer=inner, batch_size=1, num_inner_steps=steps, min_peers=2, **options)


def time_steps(step: Callable[[], None], arguments: argparse.Namespace) -> list[float]:
    ends = []
    for _ in range((1 + arguments.epochs) * arguments.inner_steps):
        step()
        ends.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(ends[arguments.inner_steps - 1 :])]


def train(pipe: Connection, case: str, model: Transformer, arguments: argparse.Namespace) -> None:
    device = torch.device(arguments.device)
    require(device.type == "cpu" or torch.cuda.is_available(), f"torch {torch.__version__} sees no CUDA device")
    optimizer: Any = INNER(model.to(device).parameters())

    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(torch.randint(SYMBOLS, (arguments.batch, arguments.context + 1), device=device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # as a trainer that logs it, and so that each step has a time of its own

    with DHT(same_host_lanes=False) as dht, tempfile.TemporaryDirectory() as folder:
        pipe.send(str(dht.get_visible_maddrs()[0]))
        if case == "streaming-site":
            os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, init_method=f"file://{folder}/ranks", rank=0, world_size=1)
        if case != "plain":
            optimizer = join(case, dht, optimizer, arguments.inner_steps, trains=True)
        usual = statistics.median(seconds := time_steps(step, arguments))
        extra, reported = (sum(seconds) - usual * len(seconds)) / arguments.epochs, (0.0, 0.0, 0.0)
        if case != "plain":
            optimizer.finish()
            report = optimizer.last_round
            reported = report.wait_seconds, report.exchange_seconds, report.hidden_seconds
        peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else 0
        pipe.send(Result(usual, extra, reported, peak, fast_digest(model.parameters())))
        pipe.recv()


def accompany(pipe: Connection, case: str, model: Transformer, address: str, arguments: argparse.Namespace) -> None:
    with DHT(address, same_host_lanes=False) as dht:
        optimizer = join(case, dht, INNER(model.parameters()), arguments.inner_steps, trains=False)
        while optimizer.auxiliary or optimizer.global_step < (1 + arguments.epochs) * arguments.inner_steps:
            optimizer.step()
        optimizer.finish()
        pipe.send(fast_digest(model.parameters()))


def measure(case: str, model: Transformer, arguments: argparse.Namespace) -> Result:
    with Process("the trainer", train, case, model, arguments) as trainer:
        address = trainer.hear()
        if case == "plain":
            return trainer.hear(arguments.timeout)
        with Process("its partner", accompany, case, model, address, arguments) as partner:
            result = trainer.hear(arguments.timeout)
            require(case == "gradients" or partner.hear() == result.digest, f"{case}: the peers' parameters differ")
            return result


def main() -> None:
    parser = make_parser("benchmark gpu", __doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--cases", nargs="+", choices=CASES[1:], default=CASES[1:])
    sizes = {"width": 768, "layers": 12, "context": 1024, "batch": 16, "inner-steps": 32, "epochs": 1, "timeout": 3600}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="(default: %(default)s)")
    arguments = parser.parse_args()
    logging.getLogger("p2pavg.optim.engine.warnings").setLevel(
        logging.ERROR
    )  # the partner's time does all go to exchanging
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a fork can't use the threads of its parent's OpenMP
    model = Transformer(arguments.width, arguments.layers, arguments.context)
    torch.set_num_threads(max(threads // 2, 1))  # for each of the two peers
    size = sum(each.numel() for each in model.parameters())
    print(f"{size / 1e6:.0f}M parameters, {arguments.batch} x {arguments.context} tokens a step\n")
    titles = "case", "ms a usual step", "ms more an epoch", "ms waiting", "ms exchanging", "ms hidden"
    titles += f"of plain's speed at {USUAL_STEPS} steps", "device bytes a parameter"
    print(f"| {' | '.join(titles)} |\n" + "|---" * len(titles) + "|")
    plain = measure("plain", model, arguments)
    for case in ("plain", *arguments.cases):
        own = plain if case == "plain" else measure(case, model, arguments)
        times = " | ".join(f"{1e3 * each:.0f}" for each in (own.extra_seconds, *own.reported))
        cells = f"{1e3 * own.step_seconds:.1f} | {times} | {plain.usual_epoch / own.usual_epoch:.1%}"
        print(f"| {case} | {cells} | {(own.device_bytes - plain.device_bytes) / size:.1f} |", flush=True)


if __name__ == "__main__":
    main()

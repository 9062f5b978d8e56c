"""One peer of the demo: an ordinary training loop, whose optimizer is a streaming DiLoCoOptimizer."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from p2pavg.allreduce.tensors.backends import CPU, backend_for
from p2pavg.cli.demo.messages import Averaged, CaughtUp, Event, Job, Started, Stepped, trainer_name
from p2pavg.cli.demo.model import Transformer, Windows
from p2pavg.compression import Blockwise4BitQuantization
from p2pavg.dht import DHT
from p2pavg.optim import DiLoCoOptimizer

BATCH_SIZE = 16
FRAGMENTS = 8
INNER = partial(torch.optim.AdamW, lr=5e-3)


def streaming(inner_steps: int) -> dict[str, Any]:
    """Each fragment travels for all the steps until the next one leaves."""
    fragments = min(FRAGMENTS, inner_steps)
    overlap = inner_steps // max(fragments, 2)
    return {"num_fragments": fragments, "overlap_steps": overlap, "grad_compression": Blockwise4BitQuantization()}


def train(job: Job, seed_address: str, report: Callable[[Event], None]) -> None:
    torch.set_num_threads(1)  # the trainers share one machine
    torch.manual_seed(job.rank if job.is_late else 0)  # the latecomer has the others' weights only by download
    model = Transformer()
    torch.manual_seed(1 + job.rank)
    # The latecomer takes over the text of the first trainer, which is the one that was killed.
    text = Windows(job.corpus.shard(job.rank % job.trainers, job.trainers))
    held_out = Windows(job.corpus.held_out).spread()
    with DHT(seed_address, name=trainer_name(job.rank)) as dht:
        optimizer = DiLoCoOptimizer(
            dht=dht,
            run_id="demo",
            params=model.parameters(),
            batch_size=BATCH_SIZE,
            num_inner_steps=job.inner_steps,
            inner_optimizer=INNER,
            matchmaking_time=0.5,
            expected_peers=job.trainers,
            **streaming(job.inner_steps),
        )
        size = sum(each.numel() for each in model.parameters())
        report(Started(size, backend_for(CPU).name, _evaluate(model, held_out)))

        def report_epoch() -> None:
            result = _evaluate(model, held_out), model.digest()
            if (last := optimizer.last_round) and last.epoch == optimizer.local_epoch:
                seconds = last.compute_seconds + last.wait_seconds + last.exchange_seconds
                report(Averaged(last.epoch, last.num_peers, last.compute_seconds / seconds, *result))
            else:
                report(CaughtUp(optimizer.local_epoch, *result))

        if optimizer.load_state_from_peers() and optimizer.local_epoch < job.rounds:
            report_epoch()
        while optimizer.global_step < job.rounds * job.inner_steps:
            epoch, loss = optimizer.local_epoch, model(text.sample(BATCH_SIZE))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            optimizer.log_metrics({"loss": loss})
            report(Stepped(optimizer.global_step, loss.item()))
            if epoch < optimizer.local_epoch < job.rounds:
                report_epoch()
        optimizer.finish()
        report_epoch()
        threading.Event().wait()  # as a donor for a latecomer, until the parent ends the demo


@torch.no_grad()
def _evaluate(model: Transformer, windows: torch.Tensor) -> float:
    return float(model(windows))

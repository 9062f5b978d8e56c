"""The demo's training loops: a peer's, whose optimizer is a streaming DiLoCoOptimizer, and one machine's."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

import torch

from p2pavg.allreduce.tensors.backends import CPU, backend_for
from p2pavg.cli.demo.messages import Averaged, CaughtUp, Finished, Report, Started, Stepped
from p2pavg.cli.demo.model import Transformer, Windows
from p2pavg.cli.demo.plan import FIRST, PEERS, TRAINERS, VICTIM, Plan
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


def warm_up() -> None:
    """A process's first optimizer imports torch's compiler."""
    INNER([torch.zeros(1)])


def train(plan: Plan, name: str, seed_address: str, report: Report) -> None:
    number = TRAINERS.index(name)
    model = _make_model(0 if name in FIRST else number)  # the later ones have the run's weights only by download
    torch.manual_seed(1 + number)
    text = Windows(plan.corpus.shard(number % PEERS, PEERS))  # so the latecomer takes over the victim's
    held_out = Windows(plan.corpus.held_out).spread()
    with (
        DHT(seed_address, name=name) as dht,
        DiLoCoOptimizer(
            dht=dht,
            run_id="demo",
            model=model,
            batch_size=BATCH_SIZE,
            num_inner_steps=plan.inner_steps,
            inner_optimizer=INNER,
            matchmaking_time=0.5,
            expected_peers=PEERS,
            **streaming(plan.inner_steps),
        ) as optimizer,
    ):

        def report_epoch() -> None:
            loss = _evaluate(model, held_out)
            if (last := optimizer.last_round) and last.epoch == optimizer.local_epoch:
                seconds = last.compute_seconds + last.wait_seconds + last.exchange_seconds
                report(Averaged(last.epoch, last.num_peers, last.compute_seconds / seconds, loss))
            else:
                report(CaughtUp(optimizer.local_epoch, loss))

        if optimizer.load_state_from_peers() and optimizer.global_step:
            report_epoch()
        while optimizer.global_step < plan.last_step(name):
            epoch = optimizer.local_epoch
            loss = _step(model, optimizer, text)
            optimizer.log_metrics({"loss": loss})
            report(Stepped(optimizer.global_step, loss))
            if epoch < optimizer.local_epoch < plan.rounds:
                report_epoch()
        if plan.last_step(name) == plan.steps:
            optimizer.finish()
            report_epoch()
            report(Finished(optimizer.global_step, _evaluate(model, held_out), model.digest()))
        if plan.last_step(name) == plan.steps or name == VICTIM:
            threading.Event().wait()  # to be killed. The others leave, and so hand the run over to the seed


def train_alone(plan: Plan, _: str, report: Report) -> None:
    """With the trainers' first weights, batch size and inner optimizer, and the text of them all."""
    model, text, held_out = _make_model(0), Windows(plan.corpus.train), Windows(plan.corpus.held_out).spread()
    size = sum(each.numel() for each in model.parameters())
    report(Started(size, backend_for(CPU).name, _evaluate(model, held_out)))
    optimizer = INNER(model.parameters())
    for step in range(1, plan.steps + 1):
        report(Stepped(step, _step(model, optimizer, text)))
    report(Finished(step, _evaluate(model, held_out), model.digest()))


def _make_model(seed: int) -> Transformer:
    torch.set_num_threads(1)  # the processes share one machine
    torch.manual_seed(seed)
    return Transformer()


def _step(model: Transformer, optimizer: torch.optim.Optimizer, text: Windows) -> float:
    optimizer.zero_grad()
    (loss := model(text.sample(BATCH_SIZE))).backward()
    optimizer.step()
    return float(loss.detach())


@torch.no_grad()
def _evaluate(model: Transformer, windows: torch.Tensor) -> float:
    return float(model(windows))

"""One trainer's process. It trains until it is told otherwise, and reports each epoch."""

import hashlib
import io
import math
import time
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from p2pavg import DHT, DiLoCoOptimizer, P2PAvgError

STEPS, STEP_SECONDS, WIDTH = 8, 0.05, 8


@dataclass(frozen=True)
class Setup:
    name: str
    dht: dict
    optimizer: dict
    role: str = "trainer"  # or "seed", "idle", "loader" or "misfit"
    checkpoint: dict | None = None


class Epoch(NamedTuple):
    number: int
    global_step: int
    peers: int
    largest: float  # of the parameters; the right ones are 1
    at: float


class Ended(NamedTuple):
    digest: str | None
    error: str | None = None


def run(pipe: Connection, setup: Setup) -> None:
    with DHT(name=setup.name, **setup.dht) as dht:
        pipe.send([str(each) for each in dht.get_visible_maddrs()])
        if setup.role != "seed":
            try:
                _train(setup, dht, pipe)
            except (P2PAvgError, ValueError) as error:
                pipe.send(Ended(None, f"{type(error).__name__}: {error}"))
        time.sleep(24 * 3600)  # until the parent kills it


def _train(setup: Setup, dht: DHT, pipe: Connection) -> None:
    torch.seed()
    model = torch.nn.Linear(WIDTH + (setup.role == "misfit"), 1)
    with DiLoCoOptimizer(
        dht=dht,
        run_id="soak",
        params=model.parameters(),
        batch_size=32,
        num_inner_steps=STEPS,
        inner_optimizer=partial(torch.optim.SGD, lr=0.01),
        **setup.optimizer,
    ) as optimizer:
        if setup.checkpoint:
            model.load_state_dict(setup.checkpoint["model"])
            optimizer.load_state_dict(setup.checkpoint["optimizer"])
        while setup.role in ("idle", "loader") and not pipe.poll(1):
            if setup.role == "loader":
                optimizer.load_state_from_peers()
        last_step = math.inf
        while optimizer.global_step < last_step:
            if pipe.poll(STEP_SECONDS):
                last_step = _obey(pipe, model, optimizer) or last_step
            before, inputs = optimizer.last_round, torch.randn(32, model.in_features)
            optimizer.zero_grad()
            (model(inputs).squeeze(1) - inputs.sum(1) - torch.randn(32)).square().mean().backward()
            optimizer.step()
            if (report := optimizer.last_round) is not before:
                largest = float(model.weight.detach().abs().max())
                pipe.send(Epoch(report.epoch, optimizer.global_step, report.num_peers, largest, time.monotonic()))
        optimizer.finish()
        pipe.send(Ended(hashlib.sha256(model.weight.detach().numpy()).hexdigest()))
        pipe.poll(60)


def _obey(pipe: Connection, model: torch.nn.Linear, optimizer: DiLoCoOptimizer) -> int | None:
    """Return the step to finish at, if that is the order."""
    match pipe.recv():
        case "hang":
            pipe.recv()
        case "save":
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, stream := io.BytesIO())
            pipe.send(stream.getvalue())
        case float(value):
            model.weight.data[0, 0] = value
        case int(last_step):
            return last_step
    return None

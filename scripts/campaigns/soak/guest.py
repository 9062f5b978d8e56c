"""A guest's process, which is given nothing but one line in P2PAVG_INITIAL_PEERS. It trains, relays, or only joins."""

import io
import os
import queue
import time
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from p2pavg import DHT, DiLoCoOptimizer, P2PAvgError
from p2pavg.run.lineage import Era
from scripts.rig.checks import digest

RUN_ID = "orders"
STEPS, STEP_SECONDS, WIDTH, BATCH = 8, 0.125, 256, 32


class Setup(NamedTuple):
    line: str
    peer_timeout: float
    role: str = "trainer"  # or "relay" or "visitor"
    ignores: bool = False  # that it has been revoked
    checkpoint: bytes | None = None


class Joined(NamedTuple):
    pass


class Heard(NamedTuple):
    """Of an order."""

    at: float


class Failed(NamedTuple):
    error: str


class State(NamedTuple):
    """After a round, or the adoption of another era."""

    era: Era
    epoch: int
    weights: str
    ledger: dict[str, int]
    at: float
    samples_before: int | None  # if it has just been rolled back
    peers: int
    round_seconds: float  # in the all-reduce and the commit
    coordinator: str | None
    relays: set[str]  # that carry its connections


def run(pipe: Connection, setup: Setup) -> None:
    os.environ["P2PAVG_INITIAL_PEERS"] = setup.line
    if setup.ignores:
        DHT._fail_if_shut_out = lambda *_: None
    try:
        with DHT(peer_timeout=setup.peer_timeout, relay=setup.role == "relay") as dht:
            pipe.send(Joined())
            if setup.role == "trainer":
                _train(pipe, setup, dht)
            while setup.role == "relay":
                dht.get("whether it is alive")
                time.sleep(1)
    except (P2PAvgError, ValueError) as error:
        pipe.send(Failed(f"{type(error).__name__}: {error}"))
    time.sleep(24 * 3600)  # until the parent kills it


def _train(pipe: Connection, setup: Setup, dht: DHT) -> None:
    torch.seed()
    model, node, heard = torch.nn.Linear(WIDTH, WIDTH), dht._service.wait().node, queue.SimpleQueue()
    node.gate.listeners.append(lambda: heard.put(Heard(time.monotonic())))
    optimizer = DiLoCoOptimizer(
        dht=dht,
        run_id=RUN_ID,
        params=model.parameters(),
        batch_size=BATCH,
        num_inner_steps=STEPS,
        inner_optimizer=partial(torch.optim.AdamW, lr=0.001),
        matchmaking_time=0.25,
    )
    if setup.checkpoint:
        saved = torch.load(io.BytesIO(setup.checkpoint), weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    stepper = optimizer._stepper
    while True:
        if pipe.poll(STEP_SECONDS) and pipe.recv() == "save":
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, stream := io.BytesIO())
            pipe.send(stream.getvalue())
        before, rollbacks, samples = optimizer.last_round, stepper.rollbacks, sum(optimizer.ledger.values())
        inputs = torch.randn(BATCH, WIDTH)
        optimizer.zero_grad()
        (model(inputs) - inputs).square().mean().backward()
        optimizer.step()
        while not heard.empty():
            pipe.send(heard.get())
        if (is_back := stepper.rollbacks > rollbacks) or optimizer.last_round is not before:
            pipe.send(_describe(optimizer, digest(model.parameters()), samples if is_back else None))


def _describe(optimizer: DiLoCoOptimizer, weights: str, samples_before: int | None) -> State:
    report, matchmaker = optimizer.last_round, optimizer._stepper._bridge._driver._rounds.matchmaker
    followed, connections = matchmaker.followed, [each.connection for each in list(matchmaker.node.links.values())]
    is_round = samples_before is None
    return State(
        optimizer._stepper.position.current.era,
        optimizer.local_epoch,
        weights,
        dict(optimizer.ledger),
        time.monotonic(),
        samples_before,
        report.num_peers if is_round else 0,
        report.seconds["allreduce"] + report.seconds["commit"] if is_round else 0.0,
        followed and followed.member.contact.name,
        {each.channel.relay.name for each in connections if each and each.channel.relay},
    )

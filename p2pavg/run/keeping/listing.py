"""A swarm's runs, live or not, as `p2pavg runs` shows them."""

from __future__ import annotations

import contextlib
import math
from enum import StrEnum

import msgspec
import trio

from p2pavg.dht.kademlia import Kademlia
from p2pavg.errors import NetworkError
from p2pavg.net.tasks import open_tasks
from p2pavg.net.wire import Contact
from p2pavg.run.keeping import directory
from p2pavg.run.keeping.inquiry import Answers, inquire
from p2pavg.run.keeping.messages import LIST_RUNS, Inquiry, RunSummary, best_of

AT_ONCE = 16


class State(StrEnum):
    TRAINING = "training"  # it has a trainer, which may be waiting
    STOPPED = "stopped"
    FINISHED = "finished"


class ListedSnapshot(msgspec.Struct):
    epoch: int
    samples: int
    generation: int
    final: bool
    bytes: int
    saved: float  # the time of day on its seed
    seed: str
    metrics: dict[str, float | None]


class ListedRun(msgspec.Struct):
    run_id: str
    state: State
    epoch: int
    samples: int
    trainers: int
    snapshots: list[ListedSnapshot]  # the oldest first
    ledger: dict[str, int]


def describe(run_id: str, answers: Answers) -> ListedRun | None:
    record, final = answers.record, answers.final
    if record is None and not answers.trainers:
        return None
    sources = (answers.seeds | answers.trainers).values()
    best = best_of(each for about in sources for each in about.served)
    ledger = next((about.ledger for about in sources if about.ledger and best in about.served), None)
    snapshots = [
        ListedSnapshot(
            each.lineage.epoch,
            each.lineage.samples,
            each.lineage.generation,
            final is not None and final.head == each.lineage.head,
            each.size,
            each.saved,
            seed.name,
            {name: value if math.isfinite(value) else None for name, value in each.metrics.items()},
        )
        for seed, about in answers.seeds.items()
        for each in about.served
    ]
    snapshots.sort(key=lambda each: (each.generation, each.epoch, each.samples, each.seed))
    state = State.FINISHED if final else State.TRAINING if answers.trainers else State.STOPPED
    at = final or (best.latest if best and answers.trainers and best.latest.birth else record and record.lineage)
    names = sorted(ledger.names if ledger else (), key=lambda each: -each[1])
    epoch, samples = (at.epoch, at.samples) if at else (0, 0)
    return ListedRun(run_id, state, epoch, samples, len(answers.trainers), snapshots, dict(names))


async def read_seeds_runs(dht: Kademlia, timeout: float) -> list[RunSummary]:
    """Of all the seeds that answer."""
    summaries: list[RunSummary] = []

    async def ask(seed: Contact) -> None:
        with contextlib.suppress(NetworkError):
            summaries.extend((await dht.node.call(seed, LIST_RUNS, True, timeout)).runs)

    seeds = {each.peer_id: each for each in (*await directory.read_seeds(dht), *directory.initial_peers(dht))}
    async with open_tasks(wait=True) as tasks:
        for seed in seeds.values():
            tasks.start_soon(ask, seed)
    return summaries


async def list_runs(dht: Kademlia, run_id: str | None, timeout: float) -> list[ListedRun]:
    """All, or that one. `timeout` is for one peer to answer."""
    run_ids, runs, turns = {run_id} if run_id else set(), [], trio.Semaphore(AT_ONCE)
    if not run_id:
        run_ids = {each.run_id for each in await directory.read_listings(dht)}
        run_ids |= {each.record.run_id for each in await read_seeds_runs(dht, timeout)}

    async def look_at(run_id: str) -> None:
        async with turns:
            if run := describe(run_id, await inquire(dht, Inquiry(run_id, with_ledger=True), timeout)):
                runs.append(run)

    async with open_tasks(wait=True) as tasks:
        for each in sorted(run_ids):
            tasks.start_soon(look_at, each)
    return sorted(runs, key=lambda run: (list(State).index(run.state), run.run_id))

"""Kills of a real seed while it writes a snapshot, beside a trainer that never stops.

A seed pauses after a download, and not before its first. So each kill takes two lives of it: the first is killed in its
first download, and the second is examined. A kill counts only if it left a draft or an unlisted file.
"""

import logging
import random
import shutil
import sqlite3
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch

from p2pavg import DHT, DiLoCoOptimizer, P2PAvgError, fetch_model
from p2pavg.net import wire
from p2pavg.net.access.text import generate_swarm_key
from p2pavg.run.keeping.listing import list_runs
from p2pavg.run.keeping.messages import Served
from p2pavg.seed.folder import DATABASE
from p2pavg.seed.room import NEWEST
from scripts.rig.checks import CheckError, digest, require
from scripts.rig.processes import HANG_SECONDS, Process, open_seed, reserve_port

RUN_ID = "keeper"
WIDTH = 2304
STATE_BYTES = 8 * (WIDTH + 1) * WIDTH  # the parameters and their momentum
STEP_SECONDS = 0.5
POLL_SECONDS = 0.0002
ANSWER_SECONDS = 10.0
AIMS = ("growing", "growing", "full", "renamed")
DRAFT, UNLISTED, NEITHER = "a draft", "an unlisted file", "neither"


class Snapshot(NamedTuple):
    epoch: int
    saved: float


class Row(NamedTuple):
    file: str
    number: int


def train(pipe: Connection, dht_options: dict) -> None:
    """Says the number and the weights of each epoch."""
    model = torch.nn.Linear(WIDTH, WIDTH)
    optimizer = DiLoCoOptimizer(
        dht=DHT(name="trainer", host_maddrs="127.0.0.1:0", **dht_options),
        run_id=RUN_ID,
        params=model.parameters(),
        batch_size=2,
        num_inner_steps=1,
        inner_optimizer=partial(torch.optim.SGD, lr=0.1),
        outer_optimizer=partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True),
        matchmaking_time=0,
    )
    while True:
        inputs = torch.randn(2, WIDTH)
        (model(inputs) - inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        pipe.send((optimizer.local_epoch, digest(model.parameters())))
        time.sleep(STEP_SECONDS)


def read_rows(folder: Path) -> dict[Snapshot, Row]:
    with closing(sqlite3.connect(folder / DATABASE)) as database:
        rows = database.execute("SELECT served, file, number FROM snapshots").fetchall()
    decoded = ((wire.decode(served, Served), Row(*rest)) for served, *rest in rows)
    return {Snapshot(served.lineage.epoch, served.saved): row for served, row in decoded}


def read_dead_rows(folder: Path) -> dict[Snapshot, Row]:
    """From a copy, so that a journal is left for the seed to roll back."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as copy:
        for each in folder.glob(f"{DATABASE}*"):
            shutil.copy(each, copy)
        return read_rows(Path(copy))


def may_be_thinned(number: int, newest: int) -> bool:
    return newest - number >= NEWEST * (number & -number)


class Hunter:
    """Waits for a moment in the writing of a snapshot."""

    def __init__(self, snapshots: Path, rng: random.Random) -> None:
        self._snapshots, self._rng = snapshots, rng
        self._sealing = 0.02  # seconds from a draft's last bytes to its renaming, when last seen

    def wait(self, aim: str) -> None:
        deadline = time.monotonic() + HANG_SECONDS

        def pause(seconds: float) -> None:
            require(time.monotonic() < deadline, f"the seed wrote no snapshot in {HANG_SECONDS:g} s")
            time.sleep(seconds)

        while not (draft := next(self._snapshots.glob("*.draft"), None)):
            pause(10 * POLL_SECONDS)
        size = STATE_BYTES * (self._rng.random() if aim == "growing" else 1)
        with suppress(FileNotFoundError):
            while draft.stat().st_size < size:
                pause(POLL_SECONDS)
        filled = time.monotonic()
        if aim != "growing":
            until = filled + self._rng.uniform(0, self._sealing) if aim == "full" else deadline
            while draft.exists() and time.monotonic() < until:
                pause(POLL_SECONDS)
        if aim == "renamed":
            self._sealing = time.monotonic() - filled


class Examiner:
    """Holds the seed to all that it has ever listed."""

    def __init__(self, folder: Path, trainer: Process, dht_options: dict) -> None:
        self.opened = self.thinned = 0
        self._folder, self._trainer, self._dht_options = folder, trainer, dht_options
        self._digests: dict[int, str] = {}
        self._promised: dict[Snapshot, Row] = {}
        self._drafts: list[Path] = []

    def after_death(self) -> tuple[str, int]:
        """What the kill left, and its size."""
        self._promised |= (rows := read_dead_rows(self._folder))
        self._drafts = list(self._folder.glob("snapshots/*.draft"))
        listed = {row.file for row in rows.values()}
        unlisted = [each for each in self._folder.glob("snapshots/*.snapshot") if each.name not in listed]
        left = DRAFT if self._drafts else UNLISTED if unlisted else NEITHER
        return left, sum(each.stat().st_size for each in self._drafts or unlisted)

    def after_restart(self) -> int:
        """Return how many snapshots it lists."""
        require(not (left := [each for each in self._drafts if each.exists()]), f"drafts were left over: {left}")
        require(not (damaged := list(self._folder.glob("snapshots/*.damaged"))), f"files were damaged: {damaged}")
        with DHT(name="reader", client_mode=True, **self._dht_options) as dht:
            listed = self._list(dht)
            newest = max((each.number for each in listed.values()), default=0)
            # The seed goes on, so those that its next snapshot thins out come first.
            for each in sorted(listed, key=lambda each: not may_be_thinned(listed[each].number, newest + 1)):
                self._open(dht, each)
            self._list(dht)
        return len(listed)

    def _list(self, dht: DHT) -> dict[Snapshot, Row]:
        runs = dht._service.run(lambda kademlia: list_runs(kademlia, RUN_ID, ANSWER_SECONDS))
        listed = {Snapshot(each.epoch, each.saved) for run in runs for each in run.snapshots}
        rows = read_rows(self._folder)
        newest = max((row.number for row in rows.values()), default=0)
        known = self._promised | rows
        require(listed <= known.keys(), f"it lists {listed - known.keys()}, which its database never had")
        for each in self._promised.keys() - listed:
            number = self._promised[each].number
            require(may_be_thinned(number, newest), f"it lost epoch {each.epoch}, its snapshot {number} of {newest}")
            self.thinned += 1
        self._promised = {each: known[each] for each in listed}
        return dict(self._promised)

    def _open(self, dht: DHT, snapshot: Snapshot) -> None:
        try:
            model = fetch_model(dht, RUN_ID, ANSWER_SECONDS, epoch=snapshot.epoch)
        except P2PAvgError as error:
            if snapshot in self._list(dht):
                raise CheckError(f"epoch {snapshot.epoch} is listed, and doesn't open: {error}") from None
            return
        while max(self._digests, default=0) < snapshot.epoch or self._trainer.pipe.poll():
            self._digests.update([self._trainer.hear()])
        is_same = (model.epoch, digest(model.tensors.values())) == (snapshot.epoch, self._digests.get(snapshot.epoch))
        require(is_same, f"the snapshot of epoch {snapshot.epoch} hasn't the bits that the trainer had")
        self.opened += 1


def run(options, folder: Path) -> None:
    rng, count, log, data = random.Random(options.seed), options.count or 100, folder / "log", folder / "seed"
    (key := folder / "swarm.key").write_text(generate_swarm_key())
    with ExitStack() as stack:
        address = reserve_port(stack)
        start_seed = partial(open_seed, log, "--host-maddrs", address, "--swarm-key-file", key, data_dir=data)
        dht_options = {"initial_peers": address, "swarm_key": key.read_text()}
        with start_seed():
            trainer = stack.enter_context(Process("trainer", train, dht_options, log=log, level=logging.INFO))
            require(trainer.pipe.poll(HANG_SECONDS), "the trainer didn't start")
        hunter, examiner = Hunter(data / "snapshots", rng), Examiner(data, trainer, dht_options)
        kills: Counter[str] = Counter()
        while kills[DRAFT] + kills[UNLISTED] < count:
            require(kills[NEITHER] < count + 10, "too many kills missed the writing")
            with start_seed() as seed:
                hunter.wait(aim := rng.choice(AIMS))
                require(seed.process.poll() is None, "the seed ended by itself")
            left, size = examiner.after_death()
            kills[left] += 1
            what = f"{left}, of {size / 1e6:.1f} MB" if left != NEITHER else "no draft or unlisted file"
            print(f"{time.strftime('%X')} {kills.total():3} {aim}: it left {what}. ", end="", flush=True)
            with start_seed():
                print(f"It then listed {examiner.after_restart()}", flush=True)
            examiner.after_death()  # it may have kept another meanwhile
    require(examiner.opened or count < 10, "the seed never kept a snapshot")
    text = log.read_text()
    require(not any(word in text for word in ("ERROR", "Traceback", "damaged", "is gone")), "a peer logged an error")
    print(
        f"Of {kills.total()} kills, {kills[DRAFT]} left a draft, {kills[UNLISTED]} an unlisted file, and "
        f"{kills[NEITHER]} neither. Snapshots of {STATE_BYTES / 1e6:.0f} MB opened {examiner.opened} times with the "
        f"trainer's bits, {examiner.thinned} were thinned out by the rule, and none was lost"
    )

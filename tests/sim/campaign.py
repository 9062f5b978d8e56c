"""What a seed of the campaign runs."""

import functools
import os
import tempfile
from collections import Counter
from pathlib import Path

from tests.seed.life import life
from tests.sim.chaos import chaos
from tests.sim.islands import islands
from tests.sim.training import training
from tests.sim.world import simulate

ISLANDS_EVERY = 200
MEMORY = "/dev/shm"


def run_seed(seed):
    """Return counts of what happened. A failure says how to replay it."""
    try:
        if seed % ISLANDS_EVERY == ISLANDS_EVERY - 1:
            simulate(islands, seed, limit=3600)
            return Counter({"island runs": 1})
        run = simulate(chaos, seed, limit=3600)
    except Exception as error:
        error.add_note(f"Replay it with: scripts/campaign simulate {seed} -v")
        raise
    return run.struck + Counter({"rounds": len(run.ledger.rounds), f"swarms of {run.size:2}": 1})


def run_training_seed(seed):
    try:
        run = simulate(training, seed, limit=3600)
    except Exception as error:
        error.add_note(f"Replay it with: scripts/campaign simulate --training {seed} -v")
        raise
    sites = Counter("sharded sites" if sharded else "replicated sites" for _, sharded in run.layouts.values())
    return run.struck + sites + Counter({"rounds": len(run.ledger.advances), f"runs with {run.label}": 1})


def simulate_life(seed):
    """The seeds' folders are in memory where that can be, since they sync every write."""
    with tempfile.TemporaryDirectory(prefix="life-", dir=MEMORY if os.access(MEMORY, os.W_OK) else None) as folder:
        return simulate(functools.partial(life, folder=Path(folder)), seed, limit=3600)


def run_keeping_seed(seed):
    try:
        return simulate_life(seed).counts
    except Exception as error:
        error.add_note(f"Replay it with: scripts/campaign simulate --keeping {seed} -v")
        raise

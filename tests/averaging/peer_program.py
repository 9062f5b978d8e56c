"""The other process in test_averager_processes.py: `python peer_program.py SCENARIO SEED_ADDRESS`."""

import os
import signal
import sys

import torch
import trio

from p2pavg import DHT, DecentralizedAverager
from p2pavg.allreduce.owner import Owner

SIZE = 1 << 21  # several frames to each owner


def start(prefix="test", expected_peers=3):
    options = {"prefix": prefix, "expected_peers": expected_peers, "min_matchmaking_time": 0.02}
    return DecentralizedAverager([torch.full((SIZE,), 8.0)], dht, **options)


def die_mid_round():
    """The first piece of its share of the mean is on its way to the others by then."""

    async def die(owner):
        size = owner.remaining
        while owner.remaining == size:
            await trio.sleep(0.001)
        os.kill(os.getpid(), signal.SIGKILL)

    Owner.run = die


def killed():
    averager = start()
    print("registered", flush=True)
    die_mid_round()
    averager.step()


def killed_with_workers():
    """Its workers stay behind for a while, and must not keep its sockets open."""
    averager = start()
    print("registered", flush=True)
    averager.step()
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=2, multiprocessing_context="fork"))
    next(batches)
    averager.step()
    for worker in batches._workers:
        os.kill(worker.pid, signal.SIGSTOP)
    die_mid_round()
    averager.step()


def interrupted():
    """Nothing is ever shut down."""
    averager = start(expected_peers=2)
    try:
        averager.step()
    except KeyboardInterrupt:
        print("interrupted", flush=True)
    averager.step()
    start("another").step(wait=False, require_trigger=True)
    averager.step(wait=False)


if __name__ == "__main__":
    dht = DHT(sys.argv[2], name="other")
    globals()[sys.argv[1]]()

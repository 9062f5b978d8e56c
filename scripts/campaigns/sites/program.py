"""A site's whole program, for torchrun. It writes its model's bits to a file, and then ends in one of several ways."""

import os
import signal
import sys
import time
from pathlib import Path

import torch.distributed as dist

from scripts.campaigns.sites.layouts import fsdp
from scripts.campaigns.sites.trainer import STEPS, Peer, Recipe, Trainer

ENDINGS = "shutdown", "destroy-first", "destroy-only", "no-shutdown", "in-flight", "sigterm"


def main(ending: str, folder: str) -> None:
    dist.init_process_group("gloo")
    trainer, streams = Trainer(), ending == "in-flight"
    recipe = Recipe(streams=streams, real=True)
    trainer.start(Peer(os.environ["P2PAVG_INITIAL_PEERS"], "run", recipe, fsdp(dist.get_world_size())))
    trainer.train_to(2 * STEPS)
    Path(folder, f"bits-{dist.get_rank()}").write_text(trainer.bits())
    if streams:
        trainer.train_to(2 * STEPS + 2)
    if ending.startswith("destroy"):
        dist.destroy_process_group()
    if ending in ("shutdown", "destroy-first"):
        trainer.stop()
    if ending == "shutdown":
        dist.destroy_process_group()
    if ending == "sigterm":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        signal.raise_signal(signal.SIGTERM)
    if ending == "no-shutdown" and dist.get_rank() == 0:
        time.sleep(2)  # as when it writes the results, and the others have nothing left to do


if __name__ == "__main__":
    main(*sys.argv[1:])

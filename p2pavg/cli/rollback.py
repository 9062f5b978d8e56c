"""`p2pavg rollback`: take a run back to a snapshot, while it goes on."""

from __future__ import annotations

import argparse
import functools

from p2pavg.cli import options, owners
from p2pavg.net.access.gate import day_of
from p2pavg.net.access.key import LATEST_EXPIRY
from p2pavg.run.keeping.ordering import roll_back


def add_arguments(parser: argparse.ArgumentParser) -> None:
    owners.add_run_id(parser)
    count = functools.partial(options.count, least=0)
    parser.add_argument("--epoch", type=count, required=True, metavar="N", help="the newest snapshot at or before this")
    parser.add_argument("--generation", type=count, metavar="G", help="of that history, and not the present one")
    owners.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    run_id = arguments.run_id
    with owners.client(arguments) as dht:
        done = dht._service.run(
            lambda kademlia: roll_back(kademlia, run_id, arguments.epoch, arguments.generation, arguments.timeout)
        )
    saved = day_of(min(max(done.saved, 0), LATEST_EXPIRY))
    when = "at their next step" if done.trainers else "when they start"
    print(
        f"Rolled {run_id!r} back to the snapshot of epoch {done.target.epoch}, which {done.seed} saved on {saved}. "
        f"That begins generation {done.generation}. Its trainers take it {when}."
    )
    return 0

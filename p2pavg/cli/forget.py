"""`p2pavg forget`: delete a run from the swarm and its seeds."""

from __future__ import annotations

import argparse
import contextlib
import sys

from p2pavg.cli import owners
from p2pavg.cli.options import UsageError
from p2pavg.run.keeping.inquiry import Answers
from p2pavg.run.keeping.ordering import check_forgettable, forget


def add_arguments(parser: argparse.ArgumentParser) -> None:
    owners.add_run_id(parser)
    parser.add_argument("--yes", action="store_true", help="don't ask first")
    owners.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    run_id, timeout = arguments.run_id, arguments.timeout
    with owners.client(arguments) as dht:
        if not arguments.yes:
            if not _is_confirmed(run_id, dht._service.run(lambda each: check_forgettable(each, run_id, timeout))):
                print("Nothing was deleted.")
                return 1
        delivery = dht._service.run(lambda kademlia: forget(kademlia, run_id, timeout))
    print(f"Forgot {run_id!r}. Its id is free.")
    owners.report(delivery)
    return 0


def _is_confirmed(run_id: str, answers: Answers) -> bool:
    count = sum(len(each.served) for each in answers.seeds.values())
    at = f", at epoch {answers.record.lineage.epoch}," if answers.record else ""
    print(
        f"Delete the run {run_id!r}{at} and its {count} snapshots for good? [y/N] ", end="", file=sys.stderr, flush=True
    )
    with contextlib.suppress(EOFError, RuntimeError):  # the second is for a closed standard input
        return input().strip().lower() in ("y", "yes")
    print(file=sys.stderr)
    raise UsageError("nobody answered, and nothing was deleted. In a script, pass --yes")

"""`p2pavg runs`: a swarm's runs, live or not, and for one of them its snapshots and its ledger."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Iterable, Sequence

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from p2pavg.cli import options
from p2pavg.errors import P2PAvgError
from p2pavg.net.wire import printable
from p2pavg.progress import size_of
from p2pavg.reminders import listed
from p2pavg.run.keeping.listing import ListedRun, ListedSnapshot, list_runs

TIMEOUT = 5.0
PIPED_WIDTH = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_swarm_options(parser)
    parser.add_argument("--run-id", type=options.run_id, metavar="RUN", help="show that run's snapshots and ledger")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the tables")
    options.add_seconds(parser, "--timeout", TIMEOUT, "for one peer to answer")


def run(arguments: argparse.Namespace) -> int:
    with options.client(arguments) as dht:
        runs = dht._service.run(lambda kademlia: list_runs(kademlia, arguments.run_id, arguments.timeout))
        if arguments.run_id and not runs:
            others = dht._service.run(lambda kademlia: list_runs(kademlia, None, arguments.timeout))
            known = listed(repr(each.run_id) for each in others) or "no run"
            raise P2PAvgError(f"the swarm doesn't know the run {arguments.run_id!r}. It knows {known}")
    if arguments.json:
        print(json.dumps({"runs": msgspec.to_builtins(runs)}))
    elif not runs:
        print("The swarm knows of no run.")
    else:
        _print(["run", "state", "epoch", "samples", "trainers", "snapshots"], map(_run_row, runs))
        if arguments.run_id:
            _print_details(runs[0])
    return 0


def _run_row(run: ListedRun) -> list[object]:
    return [run.run_id, run.state.value, run.epoch, run.samples, run.trainers, len(run.snapshots)]


def _snapshot_row(each: ListedSnapshot) -> list[object]:
    saved = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(min(max(each.saved, 0), 2**35)))
    metrics = ", ".join(f"{name} {'NaN' if value is None else f'{value:.4g}'}" for name, value in each.metrics.items())
    return [
        each.generation,
        each.epoch,
        each.samples,
        size_of(each.bytes),
        saved,
        each.seed,
        metrics,
        "final" * each.final,
    ]


def _print_details(run: ListedRun) -> None:
    print()
    if run.snapshots:
        titles = ["generation", "snapshot's epoch", "samples", "size", "saved", "seed", "metrics", ""]
        first = 0 if any(each.generation for each in run.snapshots) else 1
        _print(titles[first:], (_snapshot_row(each)[first:] for each in run.snapshots))
    else:
        print("No seed that answers has a snapshot of it.")
    if total := sum(run.ledger.values()):
        print()
        _print(
            ["trained by", "samples", "share"], ([name, own, f"{own / total:.1%}"] for name, own in run.ledger.items())
        )


def _print(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers go to the right. Any text may be another peer's."""
    table, listed_rows = Table(box=None, pad_edge=False), list(rows)
    for title, value in zip(titles, listed_rows[0], strict=True):
        table.add_column(title, justify="right" if isinstance(value, int) else "left", overflow="fold")
    for row in listed_rows:
        table.add_row(*(Text(f"{each:,}" if isinstance(each, int) else printable(str(each))) for each in row))
    console = Console()
    console = console if console.is_terminal else Console(width=PIPED_WIDTH)
    with console.capture() as captured:
        console.print(table)
    text = "\n".join(line.rstrip() for line in captured.get().splitlines())
    print(text.encode(console.encoding, "backslashreplace").decode(console.encoding))

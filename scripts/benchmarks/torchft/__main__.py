"""The time to a given held-out loss on home links: torchft's DiLoCo beside p2pavg's, and one machine.

    python3 -m venv ~/torchft
    ~/torchft/bin/pip install torch==2.13.0 torchft==0.2.0 'opentelemetry-sdk==1.39.*' numpy psutil
    sudo scripts/benchmark torchft --torchft ~/torchft/bin/python

Four peers train the classifier of `benchmark quality`. Ballast makes it 25 MB, and each step is paced, to stand for a
GPU's. The part `steps` finds the steps that reach the loss, with no network. The part `race` then takes them
on real peers, and checks that they end with the loss that it foretold. The part `search` comes before those, if it is
asked for, and finds anew the best settings that rows.py records.

Both systems have the same data, seeds and inner AdamW, whose rate falls to zero. One search chose each one's epochs,
fragments, overlap, alpha and outer optimizer, and p2pavg's codec. At the other's settings, a run keeps the number of
epochs. Steps are estimated from six seeds, to about 5%, so a smaller difference is a tie. A race has one seed, and one
that is stopped at --limit gets its time from its pace.

torchft runs on gloo, unencrypted, with its lighthouse on the first peer. Its 8-bit exchange needs a GPU, so the row
`torchft-8bit` sends a quarter of the bytes, and rounds nothing. All rows take about 13 minutes on 2 cores.
"""

import argparse
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

from scripts.benchmarks.torchft import offline, rows, search
from scripts.benchmarks.torchft.plans import LINKS, PEERS, RTT_MS, STEP_SECONDS, TARGET, VALUES, Plan, Settings
from scripts.benchmarks.torchft.race import Entry, Result, race
from scripts.rig import netns
from scripts.rig.arguments import make_parser
from scripts.rig.checks import CheckError, require
from scripts.rig.processes import unwind_on_sigterm

PARTS = ("search", "steps", "race")
SAME_LOSS = 0.04  # rounding grows in training: at 4 bits, two runs of one plan have ended 0.017 apart
MOST_OVERRUN = 0.03
TITLES = ["inner steps", "fragments", "overlap", "outer rate, momentum", "alpha", "bits", "steps"]


def print_row(cells: Iterable[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def describe(plan: Plan) -> list[object]:
    settings = plan.settings
    outer = f"{settings.rate:g}, {'the rule' if settings.momentum is None else settings.momentum}"
    return [plan.inner_steps, settings.fragments, plan.overlap_steps, outer, settings.alpha, settings.bits, plan.steps]


def run(entries: list[Entry], arguments: argparse.Namespace) -> list[Result]:
    size = arguments.at_once or entries[0].link.at_once
    waves = (entries[at : at + size] for at in range(0, len(entries), size))
    return [result for wave in waves for result in race(wave, arguments.torchft, arguments.limit)]


def find_best(link: str, arguments: argparse.Namespace, losses: offline.Losses) -> dict[str, Settings]:
    costs, best = search.time_rounds(LINKS[link], lambda entries: run(entries, arguments)), {}
    for name, (starts, axes) in rows.SEARCHES.items():
        tried = search.search(starts, axes, costs[starts[0].system], losses)
        best[name] = winner = min(tried, key=tried.__getitem__)
        print(f"{link}, {name}: {winner}, about {tried[winner]:.0f} s, the best of {len(tried)}", flush=True)
    return best


def compare(link: str, best: dict[str, Settings], arguments: argparse.Namespace, losses: offline.Losses) -> None:
    plans = {name: offline.plan_to_target(rows.rows(best)[name], losses) for name in arguments.rows}
    races = "race" in arguments.parts
    titles = ["row", *TITLES, *(["seconds", "computing", "loss", "with no network"] if races else [])]
    print(f"\n{LINKS[link].down_mbit} Mbit/s down and {LINKS[link].up_mbit} up\n")
    print_row(titles)
    print("|---" * len(titles) + "|")
    if not races:
        for name, plan in plans.items():
            print_row([name, *describe(plan)])
        return
    results = run([Entry(plan, LINKS[link]) for plan in plans.values()], arguments)
    foretold = [losses.of([plan], [offline.RACE_SEED])[0] for plan in plans.values()]
    for (name, plan), result, loss in zip(plans.items(), results, foretold, strict=True):
        seconds = f"{'about ' * (result.loss is None)}{result.seconds:.0f}"
        ending = ["" if result.loss is None else f"{result.loss:.3f}", f"{loss:.3f}"]
        print_row([name, *describe(plan), seconds, f"{plan.steps * STEP_SECONDS / result.seconds:.0%}", *ending])
    for name, result, loss in zip(plans, results, foretold, strict=True):
        require(result.loss is None or abs(result.loss - loss) <= SAME_LOSS, f"{name} didn't end with its loss")
        require(result.overrun <= MOST_OVERRUN, f"{name}'s steps took {result.overrun:.0%} too long: lower --at-once")


def parse_arguments() -> argparse.Namespace:
    parser, names = make_parser("benchmark torchft", __doc__), list(rows.rows(rows.BEST["even"]))
    parser.add_argument("--torchft", metavar="PYTHON", help="the interpreter of an environment that has torchft")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[1:])
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--at-once", type=int, help="races, which take up to half a core each")
    parser.add_argument("--limit", type=float, default=150, help="seconds, after which a race's pace gives its time")
    parser.add_argument("--memo", type=Path, help="a file that keeps the losses without a network, for the next run")
    arguments = parser.parse_args()
    if (arguments.at_once is not None and arguments.at_once < 1) or not arguments.limit > 0:
        parser.error("--at-once and --limit must be positive")
    if arguments.memo and not arguments.memo.parent.is_dir():
        parser.error("give a --memo in a folder that exists")
    needs_peers = set(arguments.parts) != {"steps"}
    if "search" in arguments.parts or (needs_peers and any(each.startswith("torchft") for each in arguments.rows)):
        if not (arguments.torchft and shutil.which(arguments.torchft)):
            parser.error("give --torchft, the python of an environment that has it")
    if needs_peers and (reason := netns.missing(long=True)):
        sys.exit(f"Long links {reason}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    unwind_on_sigterm()
    torch.set_num_threads(1)
    losses = offline.Losses(arguments.memo)
    print(f"To a loss of {TARGET}: {PEERS} peers, {4 * VALUES / 1e6:.0f} MB, {STEP_SECONDS} s a step, {RTT_MS} ms")
    steps = offline.plan_to_target(offline.ALONE, losses).steps
    print(f"One machine takes {steps} steps, or {steps * STEP_SECONDS:.0f} s", flush=True)
    for link in arguments.links:
        best = find_best(link, arguments, losses) if "search" in arguments.parts else rows.BEST[link]
        if set(arguments.parts) != {"search"}:
            compare(link, best, arguments, losses)


if __name__ == "__main__":
    try:
        main()
    except CheckError as error:
        sys.exit(f"FAILED: {error}")

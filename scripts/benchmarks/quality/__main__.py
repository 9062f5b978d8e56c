"""Held-out loss after equal steps: of one machine, of gradients averaged at every step, of DiLoCo with the paper's
outer optimizer, and of the default. Then the same with one peer of four that is broken, or only different.

    scripts/benchmark quality --chart docs/images/quality.svg
    scripts/benchmark quality --tasks images

Each machine takes the same steps, on batches of the same size and with one inner learning rate. Tiny models run batched
in one process, blocking or streaming at 4 bits, and their losses are means over the seeds. The tasks `lora` and `whole`
download distilgpt2, and train it on Python's documentation, on two real peers with one seed.

In the part `guards`, a run with a broken peer is compared with the other three alone, and one with an honest peer that
differs with all four under max_update_ratio=None. All of it takes about 54 minutes on 2 cores. It exits with 1 if a
row misses one of the checks in rows.py.
"""

import functools
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from scripts.benchmarks.quality import chart, distilgpt2
from scripts.benchmarks.quality.batched import Recipe, train
from scripts.benchmarks.quality.rows import METHODS, OF_THE_GAP, Comparison, Score, Trial, comparisons, trials
from scripts.benchmarks.quality.tasks import TASKS
from scripts.rig.arguments import make_parser

PARTS = {"methods": comparisons, "guards": trials}


def score(seeds: int, recipe: Recipe) -> Score:
    task, outcomes = TASKS[recipe.task], train(recipe, range(seeds))
    with torch.no_grad():
        losses = [
            statistics.fmean(float(task.losses(each.model[None], held_out[None])) for each in outcomes)
            for _, held_out in (task.data(), task.other_data())
        ]
    return Score(*losses, [each.named for each in outcomes])


def measure(task: str, parts: Sequence[str], seeds: int) -> list[Comparison | Trial]:
    recipes: list[Recipe] = []
    for part in parts:  # a dry run, to learn what it asks for
        list(PARTS[part](task, lambda recipe: recipes.append(recipe) or Score(1, 1, [])))
    recipes = sorted(dict.fromkeys(recipes), key=lambda each: -each.peers * each.steps)
    TASKS[task].start(0), TASKS[task].data(), TASKS[task].other_data()  # once, for all forks
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")) as pool:
        scores = dict(zip(recipes, pool.map(functools.partial(score, seeds), recipes), strict=True))
    return [row for part in parts for row in PARTS[part](task, scores.__getitem__)]


def print_table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if lines := [f"| {' | '.join(map(str, row))} |" for row in rows]:
        print(f"\n| {' | '.join(titles)} |", "|---" * len(titles) + "|", *lines, sep="\n", flush=True)


def report(rows: Sequence[Comparison | Trial]) -> None:
    def exchange(row: Comparison | Trial) -> str:
        return "streaming" if row.streams else "blocking"

    def compared(row: Comparison) -> list[object]:
        losses = [f"{row.losses[method]:.3f}" for method in METHODS]
        return [row.task, row.peers, row.steps, row.epochs, exchange(row), *losses, f"{row.gap_closed:.0%}"]

    def tried(row: Trial) -> list[object]:
        change = f"{row.change:+.1%}" + (
            "" if row.other_change is None else f", and {row.other_change:+.1%} on its own"
        )
        return [row.task, exchange(row), row.last_peer, f"{row.reference:.3f}", f"{row.loss:.3f}", change, row.named]

    print_table(
        ["task", "peers", "steps", "epochs", "exchange", *METHODS, "gap closed", "missed"],
        ([*compared(each), ", ".join(each.misses)] for each in rows if isinstance(each, Comparison)),
    )
    print_table(
        ["task", "exchange", "peer 3", "without it, or unguarded", "loss", "change", "named, by seed", "missed"],
        ([*tried(each), ", ".join(each.misses)] for each in rows if isinstance(each, Trial)),
    )


def main() -> None:
    parser, names = make_parser("benchmark quality", __doc__), [*TASKS, *distilgpt2.RATES]
    parser.add_argument("--tasks", nargs="+", choices=names, default=names)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--seeds", type=int, default=3, help="for the tiny models")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    arguments, began, rows = parser.parse_args(), time.monotonic(), []
    if arguments.seeds < 1 or (arguments.chart and not arguments.chart.parent.is_dir()):
        parser.error("give at least one seed, and a chart in a folder that exists")
    torch.set_num_threads(1)
    for task in arguments.tasks:
        if task in TASKS:
            found = measure(task, arguments.parts, arguments.seeds)
        elif "methods" in arguments.parts:
            peers, steps = distilgpt2.PEERS, distilgpt2.STEPS
            found = [Comparison(task, peers, steps, steps // distilgpt2.INNER_STEPS, False, distilgpt2.measure(task))]
        else:
            continue
        report(found)
        rows += found
    compared = [each for each in rows if isinstance(each, Comparison)]
    closing, missed = sum(each.gap_closed >= OF_THE_GAP for each in compared), sum(bool(each.misses) for each in rows)
    print(f"\nThe default closes {OF_THE_GAP:.0%} of the gap or more in {closing} of {len(compared)} rows.")
    print(f"{missed} of {len(rows)} rows miss a target. It took {(time.monotonic() - began) / 60:.0f} minutes.")
    if arguments.chart:
        arguments.chart.write_text(chart.render(compared), "utf-8")
    sys.exit(bool(missed or 2 * closing < len(compared)))


if __name__ == "__main__":
    main()

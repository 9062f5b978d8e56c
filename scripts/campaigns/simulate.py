"""Run the seeded fault simulation: `0:10000` for a campaign, `42 -v` to replay one seed."""

import functools
import gc
import logging
import multiprocessing
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable

import torch
import trio

from scripts.rig.arguments import make_parser
from tests.seed import mutations as of_orders
from tests.seed.ordered import run_orders_seed
from tests.sim import mutations
from tests.sim.campaign import run_keeping_seed, run_seed, run_training_seed
from tests.sim.learners import CtrlC
from tests.sim.world import current_process

MUTATIONS = mutations.MUTATIONS | of_orders.MUTATIONS


class Trace(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        process = current_process.get()
        return f"{trio.current_time():9.3f} {process.host.ip if process else '':10} {super().format(record)}"


def attempt(run: Callable[[int], Counter[str]], seed: int) -> tuple[int, Counter[str], str | None]:
    try:
        return seed, run(seed), None
    except (Exception, CtrlC) as error:
        promise = isinstance(error, AssertionError)
        return seed, Counter(), "".join(traceback.format_exception(error, limit=0 if promise else -4)).strip()
    finally:  # each new optimizer searches all objects that aren't frozen
        gc.collect()
        gc.freeze()


def main() -> int:
    parser = make_parser("campaign simulate", __doc__)
    parser.add_argument("seeds", help="one seed, or START:STOP")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--training", action="store_true", help="whole training runs, in place of averagers' rounds")
    kinds.add_argument("--keeping", action="store_true", help="runs that outlive their trainers, and their seeds")
    kinds.add_argument("--orders", action="store_true", help="runs with revocations and rollbacks")
    parser.add_argument("-j", "--jobs", type=int, default=1)
    parser.add_argument("-v", "--verbose", action="store_true", help="print every peer's log, and the traceback")
    parser.add_argument("--without", choices=MUTATIONS, help="remove one rule, to see the runs fail")
    arguments = parser.parse_args()
    if arguments.without:
        setattr(*MUTATIONS[arguments.without])
    run = run_keeping_seed if arguments.keeping else run_training_seed if arguments.training else run_seed
    run = run_orders_seed if arguments.orders else run
    first, _, stop = arguments.seeds.partition(":")
    seeds = range(int(first), int(stop or int(first) + 1))
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)]).step()  # its first use imports for seconds, which no worker should repeat
    gc.freeze()
    gc.set_threshold(100_000)
    if arguments.verbose:
        handler = logging.StreamHandler(sys.stdout)
        handler.setFormatter(Trace())
        logging.getLogger("p2pavg").addHandler(handler)
        logging.getLogger("p2pavg").setLevel(logging.DEBUG)
        for seed in seeds:
            print(dict(run(seed)))
        return 0
    logging.getLogger("p2pavg").addHandler(logging.NullHandler())
    started, totals, failed = time.monotonic(), Counter(), 0
    with multiprocessing.get_context("fork").Pool(arguments.jobs, maxtasksperchild=50) as pool:
        results = pool.imap_unordered(functools.partial(attempt, run), seeds, chunksize=5)
        for done, (seed, counts, failure) in enumerate(results, 1):
            totals += counts
            if failure:
                failed += 1
                print(f"seed {seed}: {failure}", flush=True)
            if done % 100 == 0:
                print(f"{done} runs, {failed} failed, {time.monotonic() - started:.0f} s", flush=True)
    print(", ".join(f"{name}: {count}" for name, count in sorted(totals.items())))
    print(f"{len(seeds) - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

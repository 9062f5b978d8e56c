"""`p2pavg demo`: processes on loopback train a small transformer with streaming DiLoCo, beside one machine alone.

A trainer is killed, and a latecomer takes its place. Then all leave, and new ones go on from what the seed has kept.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from p2pavg.cli.demo.data import load_corpus
from p2pavg.cli.demo.display import Display
from p2pavg.cli.demo.plan import ALONE, FIRST, LATECOMER, SEED, SUCCESSORS, TRAINERS, VICTIM, Plan
from p2pavg.cli.demo.processes import Processes, Work, run_command, run_seed, start_processes
from p2pavg.cli.demo.standings import Standings
from p2pavg.cli.options import STOP_SIGNALS, UsageError, check_writable, count
from p2pavg.errors import P2PAvgError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="FILE", help="a text to train on (default: Python's own documentation)")
    parser.add_argument("--rounds", type=count, default=20, metavar="N", help="rounds of averaging (default: 20)")
    parser.add_argument(
        "--inner-steps", type=count, default=40, metavar="N", help="local steps in each round (default: 40)"
    )
    parser.add_argument("--html", metavar="FILE", help="save the page that `p2pavg diagnose` would make of this run")


def run(arguments: argparse.Namespace) -> int:
    started = time.monotonic()
    plan = Plan(load_corpus(arguments.data), arguments.rounds, arguments.inner_steps)
    if arguments.html:
        check_writable(arguments.html)
    display = Display(plan)
    display.introduce()
    for name in ("P2PAVG_INITIAL_PEERS", "P2PAVG_SWARM_KEY", "P2PAVG_PROXY"):  # they are for the user's own swarm
        os.environ.pop(name, None)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # torch's import can turn a KeyboardInterrupt into an ImportError
    work = _work(plan)
    for stop in STOP_SIGNALS:  # a script's background job inherits SIGINT as ignored
        signal.signal(stop, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # a closed terminal would leave the folder behind
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    with start_processes(work) as processes:
        standings = Standings(processes.pids)
        with display.live(standings):
            _direct(plan, processes, standings, display)
        display.conclude(standings, time.monotonic() - started)
        if arguments.html:
            with Path(os.devnull).open("w") as report, contextlib.redirect_stdout(report):
                run_command("diagnose", f"--initial-peers={standings.address}", f"--html={arguments.html}")
            display.say(f"Open {arguments.html} to see the run as `p2pavg diagnose` shows it.")
    if problem := standings.problem():
        raise P2PAvgError(problem)
    return 0


def _work(plan: Plan) -> dict[str, Work]:
    """It imports torch before the processes are forked, since that takes longer than a round."""
    try:
        from p2pavg.cli.demo.trainer import train, train_alone, warm_up
    except ImportError as error:
        raise UsageError(f"this needs all of p2pavg, and not a seed's install: {error}") from None
    warm_up()
    names = TRAINERS if plan.has_mishaps else FIRST
    return {SEED: run_seed, **{name: partial(train, plan, name) for name in names}, ALONE: partial(train_alone, plan)}


def _direct(plan: Plan, processes: Processes, standings: Standings, display: Display) -> None:
    def start(names: Sequence[str]) -> None:
        standings.start(names)
        for name in names:
            processes.release(name, standings.address)

    def wait_until(is_due: Callable[[], object]) -> None:
        while not is_due():
            name, event = processes.next_event()
            standings.record(name, event)
            display.update(name, event)
            if standings.is_stuck:
                raise P2PAvgError(standings.problem())

    processes.release(SEED, processes.folder)
    wait_until(lambda: standings.address)
    display.say(f"Seed: {standings.address.partition('/p2p/')[0]}, which keeps the run in {processes.folder}")
    start([*FIRST, ALONE])
    if plan.has_mishaps:
        victim = standings.rows[VICTIM]
        wait_until(lambda: victim.end or victim.steps >= plan.last_step(VICTIM))
        if not victim.end:
            display.say(f"Killing {VICTIM} (pid {victim.pid}) with SIGKILL", "cyan")
            victim.sacrificed = True
            processes.kill(VICTIM)
        wait_until(lambda: standings.have_reached(plan.latecomer_round))
        display.say(f"Starting {LATECOMER}, with random weights", "cyan")
        start([LATECOMER])
        wait_until(lambda: not standings.present)
        display.say("Every trainer has exited, with no checkpoint. Only the seed has the run", "cyan")
        display.say(f"Starting {SUCCESSORS[0]} to {SUCCESSORS[-1]}, with random weights", "cyan")
        start(SUCCESSORS)
    wait_until(lambda: standings.are_finished)

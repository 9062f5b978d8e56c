"""`p2pavg demo`: a seed and four trainer processes on loopback, which train a small transformer with streaming DiLoCo.

A third of the way in it kills a trainer, and after half of the rounds it starts a new one.
"""

from __future__ import annotations

import argparse
import logging
import signal
import time

from p2pavg.cli.demo.data import load_corpus
from p2pavg.cli.demo.display import Display, Standings
from p2pavg.cli.demo.messages import Averaged, Job, Stepped
from p2pavg.cli.demo.processes import Trainers, start_trainers
from p2pavg.cli.options import STOP_SIGNALS, check_writable, count, usage_errors, write_file
from p2pavg.dht import DHT
from p2pavg.errors import P2PAvgError

TRAINERS = 4
VICTIM = 0
MIN_ROUNDS = 4  # with fewer, none is killed or started


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="FILE", help="a text to train on (default: Python's own documentation)")
    parser.add_argument("--rounds", type=count, default=20, metavar="N", help="rounds of averaging (default: 20)")
    parser.add_argument(
        "--inner-steps", type=count, default=40, metavar="N", help="local steps in each round (default: 40)"
    )
    parser.add_argument("--html", metavar="FILE", help="save the page that `p2pavg diagnose` would make of this run")


def run(arguments: argparse.Namespace) -> int:
    started = time.monotonic()
    corpus = load_corpus(arguments.data)
    if arguments.html:
        check_writable(arguments.html)
    jobs = [Job(rank, TRAINERS, corpus, arguments.rounds, arguments.inner_steps) for rank in range(TRAINERS + 1)]
    if not arguments.verbose:
        logging.getLogger("p2pavg").setLevel(logging.WARNING)  # the seed's hints are for those who run one
    display = Display(jobs[0])
    display.introduce()
    for stop in STOP_SIGNALS:  # a script's background job inherits SIGINT as ignored
        signal.signal(stop, signal.default_int_handler)
    with start_trainers(jobs) as trainers, _start_seed() as seed:
        address = str(seed.get_visible_maddrs()[0])
        standings = Standings(trainers.pids)
        display.say(f"Seed: {address}")
        with display.live(standings):
            _direct(jobs[0], trainers, address, standings, display)
        page = _diagnose(seed) if arguments.html else None
    display.conclude(standings, time.monotonic() - started)
    if page:
        write_file(arguments.html, page)
        print(f"Open {arguments.html} to see the run's peers, links and rounds, as `p2pavg diagnose` shows them.")
    if problem := standings.problem():
        raise P2PAvgError(problem)
    return 0


def _start_seed() -> DHT:
    with usage_errors():  # in the environment variables
        return DHT([], name="seed", host_maddrs="/ip4/127.0.0.1/tcp/0")


def _direct(job: Job, trainers: Trainers, address: str, standings: Standings, display: Display) -> None:
    """Returns when every live trainer has finished."""
    victim, latecomer = standings.replicas[VICTIM], standings.replicas[TRAINERS]
    kill_at = job.rounds // 3 * job.inner_steps + (job.inner_steps + 1) // 2  # in the middle of a round
    start_after = max(job.rounds // 2, job.rounds // 3 + 1)
    latecomer.waiting = True
    for rank in range(TRAINERS):
        trainers.release(rank, address)
    for rank, event in trainers.events():
        standings.record(rank, event)
        display.update(rank, event)
        if job.rounds >= MIN_ROUNDS and latecomer.waiting:
            kill_due = isinstance(event, Stepped) and rank == VICTIM and event.steps >= kill_at
            start_due = isinstance(event, Averaged) and event.round >= start_after
            if (kill_due or start_due) and not (victim.sacrificed or victim.failure):
                display.say(f"Killing {victim.name} (pid {victim.pid}) with SIGKILL", "cyan")
                victim.sacrificed = True
                trainers.kill(VICTIM)
            elif start_due:
                display.say(f"Starting {latecomer.name}, with random weights", "cyan")
                latecomer.waiting = False
                trainers.release(TRAINERS, address)
        if standings.stillborn or standings.have_reached(job.rounds):
            return


def _diagnose(seed: DHT) -> str:
    from p2pavg.diagnose.diagnosis import Survey
    from p2pavg.diagnose.views.page import to_html

    return to_html(Survey(seed.get_visible_maddrs(), seed._config.key).diagnose())

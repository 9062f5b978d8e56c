"""`p2pavg demo`: a seed and four trainer processes on loopback, which train a small transformer with streaming DiLoCo.

On the way one trainer is killed and a new one joins.
"""

from __future__ import annotations

import argparse
import logging
import signal
import time

from p2pavg.cli.demo.churn import VICTIM, Churn, Cue
from p2pavg.cli.demo.data import load_corpus
from p2pavg.cli.demo.display import Display
from p2pavg.cli.demo.messages import Job
from p2pavg.cli.demo.processes import Trainers, start_trainers
from p2pavg.cli.demo.standings import Standings
from p2pavg.cli.options import STOP_SIGNALS, check_writable, count, usage_errors, write_file
from p2pavg.dht import DHT
from p2pavg.dht.settings import read_psk
from p2pavg.errors import P2PAvgError

TRAINERS = 4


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
        with display.live(address, standings):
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
    churn, victim, latecomer = Churn(job), standings.replicas[VICTIM], standings.replicas[TRAINERS]
    latecomer.waiting = True
    for rank in range(TRAINERS):
        trainers.release(rank, address)
    for rank, event in trainers.events():
        standings.record(rank, event)
        display.update(rank, event)
        if (cue := churn.cue(rank, event)) is Cue.KILL and not victim.failure:
            display.announce_kill(victim)
            victim.sacrificed = True
            trainers.kill(VICTIM)
        elif cue is Cue.START:
            display.announce_start(latecomer)
            latecomer.waiting = False
            trainers.release(TRAINERS, address)
        if standings.stillborn or standings.have_reached(job.rounds):
            return


def _diagnose(seed: DHT) -> str:
    from p2pavg.diagnose.diagnosis import Survey
    from p2pavg.diagnose.views.page import to_html

    return to_html(Survey(seed.get_visible_maddrs(), read_psk()).diagnose())

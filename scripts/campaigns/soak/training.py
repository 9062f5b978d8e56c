"""Faults against real trainers. While each lasts, the others must be back at their old pace within one timeout."""

import io
import itertools
import logging
import math
import random
import signal
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch._dynamo  # torch's optimizers import it on first use, which every forked trainer would repeat

from p2pavg.net.access.text import generate_swarm_key
from scripts.campaigns.soak import trainer
from scripts.campaigns.soak.trainer import Ended, Epoch, Setup
from scripts.rig import netns
from scripts.rig.checks import require
from scripts.rig.processes import HANG_SECONDS, Process, listen_address

KINDS = ("kill", "old-checkpoint", "damaged-checkpoint", "freeze", "hang", "nan", "wild")
KINDS += ("idle", "loader", "misfits", "crash-loop", "vanish")
STYLES = {"blocking": {}, "streaming": {"num_fragments": 4, "overlap_steps": 2}}
EPOCHS = 6  # that are timed after each fault
MATCHMAKING_SECONDS = 0.25
SLACK_SECONDS = 2.0  # for a loaded machine, and for the processes that a fault starts
SANE = 5.0


class Participant(Process):
    """A process of the run, and what it has said so far."""

    def __init__(self, setup: Setup, host: netns.Host | None, log: Path) -> None:
        super().__init__(setup.name, trainer.run, setup, host=host, log=log, level=logging.INFO)
        self.host = host
        self.epochs: list[Epoch] = []
        self.addresses = self.checkpoint = self.ended = None

    def receive(self) -> None:
        match message := self.hear():
            case Epoch():
                self.epochs.append(message)
            case Ended():
                self.ended = message
            case bytes():
                self.checkpoint = message
            case _:
                self.addresses = message


class Run:
    """A seed, three trainers, and whatever a fault adds on a fifth host."""

    def __init__(self, folder: Path, network: netns.Network | None, timeout: float, style: dict) -> None:
        self.network, self.processes = network, []
        self._log, self._names = folder / "log", itertools.count()
        self._dht = {"peer_timeout": timeout, "swarm_key": generate_swarm_key()}
        self._options = {"timeout_waiting_for_peers": timeout, "matchmaking_time": MATCHMAKING_SECONDS, **style}
        self._hosts = [network and network.add_host() for _ in range(5)]

    def begin(self) -> None:
        seed = self.start(self._hosts[0], "seed")
        self.until(lambda: seed.addresses, "the seed")
        self._dht["initial_peers"] = seed.addresses
        self.trainers = [self.start(host) for host in self._hosts[1:4]]
        self.reunite()
        self.trainers[0].pipe.send("save")
        self.until(lambda: self.trainers[0].checkpoint, "a checkpoint")
        self.old_checkpoint = self.trainers[0].checkpoint

    def start(self, host: netns.Host | None, role: str = "trainer", checkpoint: dict | None = None) -> Participant:
        dht = {**self._dht, "host_maddrs": listen_address(host)}
        setup = Setup(f"{role}-{next(self._names)}", dht, self._options, role, checkpoint)
        self.processes.append(Participant(setup, host, self._log))
        return self.processes[-1]

    def visit(self, role: str, checkpoint: dict | None = None) -> Participant:
        return self.start(self._hosts[4], role, checkpoint)

    def kill(self, each: Participant) -> None:
        self.processes.remove(each)
        each.kill()

    def until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            require(time.monotonic() < deadline, f"a hang: waited {HANG_SECONDS:g} s for {what}")
            pipes = {each.pipe: each for each in self.processes}
            for pipe in wait(pipes, 0.05):
                pipes[pipe].receive()

    def reunite(self) -> None:
        """Until two epochs in a row have had all three trainers, so that none is still benched or joining."""
        since = time.monotonic()

        def is_back(each: Participant) -> bool:
            require(not each.ended, f"{each.name} raised {each.ended and each.ended.error}")
            return [(epoch.peers, epoch.at > since) for epoch in each.epochs[-2:]] == [(3, True)] * 2

        self.until(lambda: all(map(is_back, self.trainers)), "a round of all three trainers")

    def load_old_checkpoint(self) -> dict:
        return torch.load(io.BytesIO(self.old_checkpoint), weights_only=True)


@contextmanager
def inflict(run: Run, kind: str, victim: Participant) -> Iterator[Callable[[], None]]:
    """The fault lasts for the block, in which the function that it gives is called often."""
    visitors = []

    def crash_loop() -> None:
        if not visitors or visitors[-1].addresses:
            visitors.append(run.visit("idle"))
            if len(visitors) > 3:
                run.kill(visitors.pop(0))
            time.sleep(0.3)

    if kind in ("kill", "old-checkpoint"):
        run.kill(victim)
        checkpoint = run.load_old_checkpoint() if kind == "old-checkpoint" else None
        run.trainers[run.trainers.index(victim)] = run.start(victim.host, checkpoint=checkpoint)
    elif kind == "damaged-checkpoint":
        outer = (checkpoint := run.load_old_checkpoint())["optimizer"]["state_dict_outer"]
        outer["param_groups"][0]["p2pavg"]["samples"] = 10**12
        outer["state"][0]["momentum_buffer"][0, 0] = math.nan
        visitors.append(run.visit("trainer", checkpoint))
    elif kind in ("idle", "loader", "misfits"):
        visitors += [run.visit("misfit") for _ in range(4)] if kind == "misfits" else [run.visit(kind)]
    elif kind == "freeze":
        victim.send_signal(signal.SIGSTOP)
    elif kind == "vanish":
        run.network.set_isolated(victim.host, True)
    elif kind != "crash-loop":
        victim.pipe.send({"hang": "hang", "nan": math.nan, "wild": 1e30}[kind])
    yield crash_loop if kind == "crash-loop" else lambda: None
    if kind in ("damaged-checkpoint", "misfits"):
        run.until(lambda: all(each.ended for each in visitors), "the newcomers to be refused")
    elif kind == "freeze":
        victim.send_signal(signal.SIGCONT)
    elif kind == "vanish":
        run.network.set_isolated(victim.host, False)
    elif kind == "hang":
        victim.pipe.send("go on")
    for each in visitors:
        run.kill(each)


def strike(run: Run, kind: str, victim: Participant, pace: float) -> float:
    """Return how many seconds the others lost."""
    witnesses = {each: len(each.epochs) for each in run.trainers if each is not victim}
    with inflict(run, kind, victim) as sustain:
        run.until(
            lambda: sustain() or all(each.ended or len(each.epochs) >= n + EPOCHS for each, n in witnesses.items()),
            f"{EPOCHS} epochs",
        )
    run.reunite()
    for each, before in witnesses.items():
        largest = [epoch.largest for epoch in each.epochs[before:]]
        require(all(value < SANE for value in largest), f"the parameters of {each.name} went up to {largest}")
    return max(each.epochs[n + EPOCHS - 1].at - each.epochs[n - 1].at for each, n in witnesses.items()) - EPOCHS * pace


def finish(run: Run) -> None:
    last_step = max(each.epochs[-1].global_step for each in run.trainers) + 3 * trainer.STEPS + 3
    for each in run.trainers:
        each.pipe.send(last_step)
    run.until(lambda: all(each.ended for each in run.trainers), "the trainers to finish")
    ends = {each.ended for each in run.trainers}
    require(len(ends) == 1 and not ends.pop().error, f"the trainers ended with {[e.ended for e in run.trainers]}")


def run_campaign(options, folder: Path) -> None:
    rng, lacking, timeout = random.Random(options.seed), netns.missing(), options.peer_timeout or 5.0
    kinds = [kind for kind in options.kinds or KINDS if kind in KINDS and not (lacking and kind == "vanish")]
    require(kinds, "none of those faults can be injected here")
    count, costs = -(-(options.count or 200) // len(STYLES)), defaultdict(list)
    for style, settings in STYLES.items():
        with nullcontext() if lacking else netns.Network() as network, ExitStack() as stack:
            run = Run(folder, network, timeout, settings)
            stack.callback(lambda run=run: [run.kill(each) for each in run.processes.copy()])
            run.begin()
            schedule = [kind for _ in range(0, count, len(kinds)) for kind in rng.sample(kinds, len(kinds))][:count]
            for number, kind in enumerate(schedule, 1):
                victim, moment = rng.choice(run.trainers), time.monotonic() + rng.uniform(0, 0.5)
                run.until(lambda moment=moment: time.monotonic() > moment, "the fault's moment")
                times = [epoch.at for epoch in max(run.trainers, key=lambda each: len(each.epochs)).epochs[-50:]]
                pace = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
                print(f"{time.strftime('%X')} {style} {number:3} {kind}, {victim.name}: ", end="", flush=True)
                costs[kind].append(lost := strike(run, kind, victim, pace))
                print(f"the others lost {lost:.1f} s", flush=True)
                require(lost < timeout + SLACK_SECONDS, f"{kind} cost {lost:.1f} s, with a timeout of {timeout:g} s")
            finish(run)
    log = (folder / "log").read_text()
    require(" ERROR " not in log and "have drifted" not in log, "a peer logged an error, or parameters drifted")
    for kind, lost in sorted(costs.items()):
        print(
            f"{len(lost):5}  {kind:19} lost {statistics.median(lost):.1f} s in the median, and at most {max(lost):.1f}"
        )

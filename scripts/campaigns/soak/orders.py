"""The owners' real commands, against guests in network namespaces: first on public hosts, and then behind NATs.

A guest is *out* once all the others have the order, and have had their last round with it. That is timed from the start
of the command's process. The time that the others lose is that of `EPOCHS` epochs around the order, less their usual.
Both are judged at the end, so that a failed run has its figures too.
"""

import itertools
import json
import logging
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch._dynamo  # noqa: F401 - torch's optimizers import it on first use, which every forked trainer would repeat
from safetensors.torch import load_file

from p2pavg.net.access.text import generate_swarm_key
from scripts.campaigns.soak import guest
from scripts.campaigns.soak.guest import RUN_ID, Failed, Heard, Setup, State
from scripts.rig import netns
from scripts.rig.checks import digest, require
from scripts.rig.processes import HANG_SECONDS, Process, open_command, open_seed

PORT, HTTP_PORT = 7000, 8080
TRAINERS, EPOCHS = 3, 4
ROLLBACKS = ("nobody absent", "one stopped", "one restarted", "two at once")
ROLES = {"public": ["member", "coordinator"], "homes": ["relay", "member", "relay", "coordinator"]}
P2PAVG = (sys.executable, "-m", "p2pavg")


def _environment(**variables: object) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("P2PAVG_")}
    return inherited | {name: str(value) for name, value in variables.items()}


class Guest(Process):
    """A process, and what it has said so far."""

    def __init__(self, name: str, setup: Setup, host: netns.Host, log: Path) -> None:
        super().__init__(name, guest.run, setup, host=host, log=log, level=logging.INFO)
        self.setup, self.host = setup, host
        self.states: list[State] = []
        self.heard: list[float] = []
        self.has_joined, self.error, self.checkpoint = False, None, None

    def receive(self) -> object:
        match message := self.hear():
            case State():
                self.states.append(message)
            case Heard(at):
                self.heard.append(at)
            case Failed(error):
                self.error = error
            case bytes():
                self.checkpoint = message
            case _:
                self.has_joined = True
        return message


def _visit(line: str, host: netns.Host, log: Path) -> str | None:
    """Why a program with that line can't join, if so."""
    with Guest("visitor", Setup(line, 5.0, "visitor"), host, log) as visitor:
        visitor.receive()
        return visitor.error


class Swarm(ExitStack):
    """A seed, an owner's machine, and guests. Behind NATs, only guests relay."""

    def __init__(self, folder: Path, network: netns.Network, timeout: float, *, at_home: bool) -> None:
        super().__init__()
        self.folder, self.log, self.timeout, self.at_home = folder, folder.parent / "log", timeout, at_home
        self.trainers: list[Guest] = []
        self.relays: list[Guest] = []
        self.revoked: dict[str, str] = {}  # each name's line
        self.weights: dict[tuple, str] = {}  # by era and epoch
        self._network, self._names, self._guests = network, itertools.count(), []
        self._seed_host, self.owner, self._seed = network.add_host(), network.add_host(), ExitStack()
        folder.mkdir()
        (folder / "swarm.key").write_text(generate_swarm_key())
        self.callback(self._seed.close)

    def restart_seed(self) -> None:
        self._seed.close()
        options = ["--host-maddrs", f"0.0.0.0:{PORT}", "--swarm-key-file", self.folder / "swarm.key"]
        options += ["--no-relay"] * self.at_home
        where = {"data_dir": self.folder / "seed", "host": self._seed_host, "environment": _environment()}
        self._seed.enter_context(open_seed(self.log, *options, **where))

    def commands(self, *commands: list[object]) -> list[str]:
        """An owner gives them all at once. Return what they print."""
        access = ["--swarm-key-file", self.folder / "swarm.key"]
        where = {"host": self.owner, "environment": _environment(P2PAVG_INITIAL_PEERS=f"{self._seed_host.ip}:{PORT}")}
        with ExitStack() as stack:
            running: list[subprocess.Popen[bytes]] = [
                stack.enter_context(open_command([*P2PAVG, *each, *access], self.log, **where)) for each in commands
            ]
            self.until(lambda: all(each.poll() is not None for each in running), f"the commands {commands}")
            require(not any(each.returncode for each in running), f"one of the commands {commands} failed")
            return [each.stdout.read().decode().strip() for each in running]

    def invite(self, role: str, *, ignores: bool, host: netns.Host | None = None) -> Guest:
        (line,) = self.commands(["invite", name := f"{role}-{next(self._names)}"])
        if host is None and self.at_home and role == "trainer":
            (host,) = self._network.add_hosts_behind_nat(1, random_ports=True)
        return self.start(name, Setup(line, self.timeout, role, ignores), host or self._network.add_host())

    def start(self, name: str, setup: Setup, host: netns.Host) -> Guest:
        self._guests.append(new := self.enter_context(Guest(name, setup, host, self.log)))
        (self.trainers if setup.role == "trainer" else self.relays).append(new)
        self.until(lambda: new.has_joined, f"{name} to join")
        return new

    def dismiss(self, each: Guest) -> None:
        """It is no longer expected to work."""
        (self.trainers if each in self.trainers else self.relays).remove(each)

    def until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            require(time.monotonic() < deadline, f"a hang: waited {HANG_SECONDS:g} s for {what}")
            pipes = {each.pipe: each for each in self._guests if not each.pipe.closed}
            for each in map(pipes.get, wait(pipes, 0.05)):
                message, is_in = each.receive(), each in self.trainers + self.relays
                require(not (is_in and each.error), f"{each.name} raised {each.error}")
                if is_in and isinstance(message, State) and message.peers != 1:
                    same = self.weights.setdefault((message.era, message.epoch), message.weights) == message.weights
                    require(same, f"{each.name} has other bits at epoch {message.epoch} of generation {message.era[0]}")

    def pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.until(lambda: time.monotonic() > end, "a pause")

    def reunite(self, epochs: int = 2) -> None:
        """Until so many epochs in a row have had all the trainers."""
        since = time.monotonic()

        def is_back(each: Guest) -> bool:
            return [(it.peers, it.at > since) for it in each.states[-epochs:]] == [(len(self.trainers), True)] * epochs

        self.until(lambda: all(map(is_back, self.trainers)), "rounds of all the trainers")

    def check_refused(self, name: str) -> None:
        error = _visit(self.revoked[name], self.owner, self.log)
        require(error and f"the invitation of {name!r} has been revoked" in error, f"{name} came back, and got {error}")


# Revoking


def _choose(swarm: Swarm, rng: random.Random, role: str) -> Guest:
    last = [each.states[-1] for each in swarm.trainers]
    if role == "relay":
        used = [each for each in swarm.relays if any(each.name in it.relays for it in last)]
        require(used, "no guest relays a connection")
        return rng.choice(used)
    return rng.choice([each for each in swarm.trainers if (each.name == last[0].coordinator) == (role != "member")])


def revoke(swarm: Swarm, rng: random.Random, role: str, figures: dict[str, list[float]]) -> str:
    swarm.reunite(EPOCHS)
    victim, usual = _choose(swarm, rng, role), swarm.trainers[0].states[-EPOCHS:]
    pace = statistics.median(later.at - earlier.at for earlier, later in itertools.pairwise(usual))
    swarm.pause(rng.uniform(0, pace))
    swarm.dismiss(victim)
    swarm.revoked[victim.name], began, others = victim.setup.line, time.monotonic(), swarm.trainers
    swarm.commands(["revoke", victim.name])
    swarm.until(lambda: all(each.heard and each.heard[-1] > began for each in others), "the others to have the order")
    swarm.reunite(EPOCHS)
    swarm.restart_seed()
    swarm.check_refused(victim.name)
    swarm.reunite()
    out = lost = -pace
    for each in others:
        pairs = list(itertools.pairwise(each.states))
        credited = [new.at for old, new in pairs if new.ledger.get(victim.name, 0) > old.ledger.get(victim.name, 0)]
        out = max(out, max([each.heard[-1], *credited]) - began)
        at = max(index for index, state in enumerate(each.states) if state.at < each.heard[-1]) - 1
        lost = max(lost, each.states[at + EPOCHS].at - each.states[at].at - EPOCHS * pace)
    if victim.setup.ignores:
        late = [each for each in victim.states if each.at > began + swarm.timeout]
        require(all(each.peers == 1 for each in late), f"{victim.name} has had company: {late}")
        require(not victim.error, f"{victim.name} didn't go on: {victim.error}")
    else:
        require("has been revoked" in (victim.error or ""), f"{victim.name} wasn't told why: {victim.error}")
    victim.kill()
    swarm.invite(victim.setup.role, ignores=rng.random() < 0.5, host=victim.host)
    round_seconds = statistics.median(each.round_seconds for each in usual)
    for name, value in {"out": out, "lost": lost, "epoch": pace, "round": round_seconds}.items():
        figures[name].append(value)
    manner = "ignores it" if victim.setup.ignores else "stops"
    return f"{victim.name}, which {manner}, was out after {out:.2f} s. The others lost {lost:.2f} s"


# Rolling back


def _list_epochs(swarm: Swarm, generation: int) -> list[int]:
    (listing,) = swarm.commands(["runs", "--run-id", RUN_ID, "--json"])
    snapshots = json.loads(listing)["runs"][0]["snapshots"]
    return sorted({each["epoch"] for each in snapshots if each["generation"] == generation and each["epoch"]})


def _pull(swarm: Swarm, epoch: int, generation: int) -> str:
    path = swarm.folder / "model.safetensors"
    swarm.commands(["pull", path, "--run-id", RUN_ID, "--epoch", epoch, "--generation", generation])
    return digest(sorted(load_file(path).values(), key=lambda each: -each.ndim))


def roll_back(swarm: Swarm, rng: random.Random, kind: str, tally: Counter[str]) -> str:
    swarm.reunite()
    old, absent, deadline = swarm.trainers[0].states[-1], rng.choice(swarm.trainers), time.monotonic() + HANG_SECONDS
    while len(kept := _list_epochs(swarm, old.era[0])) < 2:  # a seed that has failed to reach a trainer pauses
        require(time.monotonic() < deadline, f"the seed has only the epochs {kept}")
        swarm.pause(2)
    old = swarm.trainers[0].states[-1]
    epochs = rng.sample(kept[-3:], 2) if kind == "two at once" else [rng.choice(kept[-3:-1])]
    swarm.pause(rng.random())
    if kind == "one stopped":
        absent.send_signal(signal.SIGSTOP)
    elif kind == "one restarted":
        absent.checkpoint = None
        absent.pipe.send("save")
        swarm.until(lambda: absent.checkpoint, "a checkpoint")
        swarm.dismiss(absent)
        absent.kill()
    began = time.monotonic()
    said = swarm.commands(*(["rollback", "--run-id", RUN_ID, "--epoch", each] for each in epochs))
    if kind == "one stopped":
        absent.send_signal(signal.SIGCONT)
    elif kind == "one restarted":
        absent = swarm.start(absent.name, absent.setup._replace(checkpoint=absent.checkpoint), absent.host)
    swarm.reunite(EPOCHS)
    require(len(eras := {each.states[-1].era for each in swarm.trainers}) == 1, f"they are in the eras {eras}")
    era, orders = eras.pop(), [re.search(r"epoch (\d+),.* generation (\d+)", each).groups() for each in said]
    require(era[0] == max(int(generation) for _, generation in orders), f"they are in generation {era[0]}: {said}")
    taken = {each: next(it for it in each.states if it.era == era) for each in swarm.trainers}
    start = min(taken.values(), key=lambda each: each.epoch)
    require((str(start.epoch), str(era[0])) in orders, f"they took epoch {start.epoch}: {said}")
    is_same = start.weights == _pull(swarm, start.epoch, old.era[0]) == swarm.weights[old.era, start.epoch]
    require(is_same, f"the bits of epoch {start.epoch} aren't those of the snapshot, and of the trainers then")
    for each, state in taken.items():
        require(state.samples_before is not None, f"{each.name} came into generation {era[0]} without an adoption")
        tally["adoptions of the snapshot" if state.epoch == start.epoch else "adoptions of what followed it"] += 1
    if kind in ("one stopped", "one restarted") and taken[absent].samples_before > sum(taken[absent].ledger.values()):
        tally["returns with more samples"] += 1
    tally["pairs of one generation"] += len(orders) == 2 and orders[0][1] == orders[1][1]
    seconds = max(each.at for each in taken.values()) - began
    return f"from epoch {old.epoch} to {start.epoch}, as generation {era[0]}. All had it after {seconds:.1f} s"


# The first time


def _status(pipe: Connection, url: str) -> None:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as response:
            pipe.send(response.status)
    except urllib.error.HTTPError as error:
        pipe.send(error.code)


@contextmanager
def _open_plain_seed(folder: Path, host: netns.Host) -> Iterator[tuple[str, str]]:
    """It gives the address and the token that the seed logs."""
    (log := folder / "first.log").write_text("")
    command = [*P2PAVG, "dht", "--host-maddrs", f"0.0.0.0:{PORT}", "--http", f"0.0.0.0:{HTTP_PORT}"]
    environment = _environment(XDG_STATE_HOME=folder / "state", STATE_DIRECTORY="")
    with open_command(command, log, host=host, environment=environment) as seed:
        deadline = time.monotonic() + HANG_SECONDS
        while not (found := re.search(r"Running a DHT instance.* (\S+)\n", text := log.read_text())):
            require(seed.poll() is None and time.monotonic() < deadline, f"the seed didn't start: {text}")
            time.sleep(0.05)
        require(token := re.search(r"http://\S+/\?token=(\S+)", text), f"the seed logged no token: {text}")
        yield found[1], token[1]


def first_time(folder: Path) -> None:
    with netns.Network() as network:
        host, other, log, logged = network.add_host(), network.add_host(), folder / "log", set()
        for _ in range(2):
            with _open_plain_seed(folder, host) as (address, token):
                logged.add((address, token))
                bare, _, key = address.partition("/key/")
                require(key and host.ip in bare, f"the seed printed {address}")
                require(not (error := _visit(address, other, log)), f"its address doesn't work: {error}")
                require("has no key" in (error := _visit(bare, other, log) or ""), f"one without the key got {error!r}")
                error = _visit(f"{bare}/key/{generate_swarm_key()}", other, log) or ""
                require("JoinError" in error and "key" in error, f"one with another key got {error!r}")
                paths = {"": 401, "metrics": 401, "?token=wrong": 401, f"?token={token}": 200, "healthz": 200}
                for path, expected in paths.items():
                    with Process("browser", _status, f"http://{host.ip}:{HTTP_PORT}/{path}", host=other) as browser:
                        require((status := browser.hear()) == expected, f"/{path} gave {status}")
    require(len(logged) == 1, "the address or the token changed with a restart")
    print("A seed made its key. Only its whole address and its token got in, also after a restart", flush=True)


def run(options, folder: Path) -> None:
    require(not (lack := netns.missing(nat=True)), f"a NAT {lack}")
    for name in [each for each in os.environ if each.startswith("P2PAVG_")]:
        del os.environ[name]  # the guests are forks
    rng, timeout, count = random.Random(options.seed), options.peer_timeout or 5.0, options.count or 16
    figures, tally = defaultdict(list), Counter()
    first_time(folder)
    for place, roles in ROLES.items():
        kinds = [*rng.sample(roles, len(roles)), *rng.sample(ROLLBACKS, len(ROLLBACKS))]
        schedule = list(itertools.islice(itertools.cycle(kinds), -(-count // 2)))
        with netns.Network() as network, Swarm(folder / place, network, timeout, at_home=place == "homes") as swarm:
            swarm.restart_seed()
            for number, role in enumerate(["relay"] * 2 * swarm.at_home + ["trainer"] * TRAINERS):
                swarm.invite(role, ignores=number % 2 == 0)
            for number, kind in enumerate(schedule, 1):
                what = f"rollback, {kind}" if kind in ROLLBACKS else f"revocation of a {kind}"
                print(f"{time.strftime('%X')} {place} {number:2} {what}: ", end="", flush=True)
                print(roll_back(swarm, rng, kind, tally) if kind in ROLLBACKS else revoke(swarm, rng, kind, figures))
                tally[what] += 1
            for each in swarm.trainers + swarm.relays:
                swarm.dismiss(each)
                each.kill()
            swarm.restart_seed()  # with nobody left to remind it
            for name in swarm.revoked:
                swarm.check_refused(name)
    errors = [each for each in (folder / "log").read_text().splitlines() if re.search("ERROR|Traceback|drifted", each)]
    require(not (errors := [each for each in errors if "has been revoked" not in each]), f"a peer logged {errors[:3]}")
    for what, times in sorted(tally.items()):
        print(f"{times:5}  {what}")
    if figures:
        _judge(figures, timeout)


def _judge(figures: dict[str, list[float]], timeout: float) -> None:
    print(
        f"With peer_timeout={timeout:g}, a guest was out at most {max(figures['out']):.2f} s after the command began. "
        f"The others lost at most {max(figures['lost']):.2f} s, and {statistics.median(figures['lost']):.2f} s in the "
        f"median, beside a round of {statistics.median(figures['round']):.3f} s and an epoch of "
        f"{statistics.median(figures['epoch']):.2f} s"
    )
    require(max(figures["out"]) < timeout, "a guest was out too late")
    costly = [lost for lost, epoch in zip(figures["lost"], figures["epoch"], strict=True) if lost > epoch]
    require(not costly, f"{len(costly)} revocations cost the others more than an epoch")

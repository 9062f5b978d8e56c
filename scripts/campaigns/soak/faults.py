"""The campaign: one fault at a time against four peers. Break, check who is named and why, heal, converge."""

import itertools
import math
import os
import random
import signal
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass

from p2pavg import Exclusion
from p2pavg.net.link import HEARTBEATS_PER_TIMEOUT
from scripts.campaigns.soak.fuse import Moment
from scripts.campaigns.soak.swarm import Peer, Swarm, open_swarm
from scripts.campaigns.soak.worker import Result
from scripts.rig import netns
from scripts.rig.checks import require

SIZE = 60_000
MOST_WRITES = {"idle": 0, "stepped": 4, "entered": 10, "ready": 4}
CUT_OFF = {"unresponsive", "straggler"}  # silent in a round, or before one
# The reasons that may be given for each fault's victim. With none, nobody may be left out.
REASONS = {
    "kill": {"disconnected"},
    "restart": {"disconnected"},
    "freeze": CUT_OFF,
    "pause": set(),
    "reset": set(),
    "nan": {"non_finite"},
    "cancel": {"cancelled"},
    "slow trigger": set(),
    "late trigger": {"straggler"},
    "isolate": CUT_OFF | {"unreachable"},  # by a new coordinator, which never had a connection to it
    "split": CUT_OFF | {"unreachable"},
    "cut link": set(),
}
NEED_ROOT = ("isolate", "split", "cut link")
LASTING = ("kill", "freeze", "isolate", "split")  # healed only once the others have gone on without the victim
ON_RETURN = {"straggler", "stale"}


@dataclass
class Outage:
    """Cuts that follow each other within a timeout are one, since TCP may send nothing in between."""

    timeout: float
    began: float = math.inf
    healed: float = -math.inf

    def note(self, cut: bool) -> None:
        now = time.monotonic()
        if not cut:
            self.healed = now
        elif now - self.healed > self.timeout:
            self.began = now

    def timeouts(self) -> float:
        return (time.monotonic() - self.began) / self.timeout


@dataclass
class Episode:
    swarm: Swarm
    network: netns.Network | None
    kind: str
    victim: Peer
    partner: Peer  # shares the victim's side of a split, or is the other end of a cut link
    moment: Moment
    delays: list[float]
    outage: Outage

    def run(self) -> tuple[list[Result], float]:
        """Return the survivors' last results under the fault, and the seconds from the heal to a full round."""
        swarm = self.swarm
        swarm.results.clear()
        for peer, delay in zip(swarm.peers, self.delays, strict=True):
            swarm.step(peer, delay=delay, **(self._order() if peer is self.victim else {}))
        self._follow_up()
        results = self._finish()
        if self.kind in LASTING and (unharmed := self._unharmed()):
            for peer in unharmed:
                swarm.step(peer)
            results = self._finish()
            require(self.victim.name not in results[0].members, "the fault had no effect")
        self._heal()
        healed = time.monotonic()
        swarm.converge()
        self._check_aftermath(results)
        return results, time.monotonic() - healed

    @property
    def _suspects(self) -> list[Peer]:
        return [self.victim, self.partner] if self.kind == "split" else [self.victim]

    @property
    def _survivors(self) -> list[Peer]:
        return [peer for peer in self.swarm.peers if peer not in self._suspects]

    def _order(self) -> dict:
        straggler_timeout = self.swarm.averager_options["straggler_timeout"]
        match self.kind:
            case "nan":
                return {"poison": True}
            case "slow trigger" | "late trigger":
                return {"trigger_after": straggler_timeout * (0.4 if self.kind == "slow trigger" else 1.5)}
            case "reset" | "cancel":
                return {"moment": self.moment, "injury": self.kind}
        return {"moment": self.moment, "injury": "kill" if self.kind in ("kill", "restart") else "stop"}

    def _set_cut(self, cut: bool) -> None:
        self.outage.note(cut)
        if self.kind == "isolate":
            self.network.set_isolated(self.victim.host, cut)
            return
        for pair in itertools.product(self._suspects, self._survivors if self.kind == "split" else [self.partner]):
            for source, target in itertools.permutations(pair):
                self.network.set_blocked(source.host, target.host, cut)

    def _follow_up(self) -> None:
        swarm, victim = self.swarm, self.victim
        if victim.order.moment:
            swarm.wait_until(lambda: victim.fired, "the fault")
        if self.kind in NEED_ROOT:  # the victim has stopped itself, to hold the moment
            self._set_cut(True)
            resume(victim)
        if self.kind in ("kill", "restart"):
            swarm.wait_until(lambda: victim.process is None, "the victim to die")
        if self.kind == "restart":
            swarm.start(victim)
        if self.kind == "pause":
            time.sleep(swarm.dht_options["peer_timeout"] / 4)
            resume(victim)

    def _finish(self) -> list[Result]:
        """Whoever is on one side must have applied one and the same round."""
        sides = [self._survivors, self._suspects] if self.kind == "split" else [self._survivors]
        if self.kind not in (*LASTING, "restart", "late trigger"):
            (own,) = self.swarm.finish([self.victim])
            self._check_own(own, self.swarm.finish(self._survivors)[0])
        for side in sides:
            results = self.swarm.finish(side)
            require(all(each.members for each in results), f"a survivor failed: {[each.error for each in results]}")
            require(len({each.report.round_id for each in results}) == 1, "the survivors applied different rounds")
            for each in results:
                self._check_names(each, {peer.name for peer in side})
        return self.swarm.finish(self._survivors)

    def _unharmed(self) -> list[Peer]:
        """Those whose last round was committed before the fault could touch it."""
        idle = [peer for peer in self.swarm.peers if peer.process and not peer.order]
        return [peer for peer in idle if len(peer.last.members) == len(self.swarm.peers)]

    def _check_own(self, own: Result, survivor: Result) -> None:
        if self.victim.name in survivor.members:
            require(own.members == survivor.members, f"the others applied a round that the victim didn't: {own.error}")
        else:
            require(not own.members, "the victim applied a round that the others didn't")

    def _check_names(self, result: Result, side: set[str]) -> None:
        absent = {peer.name for peer in self.swarm.peers} - set(result.members)
        named = {each.name: each for each in result.report.excluded}
        require(not absent & side, f"{result.name} went on without {absent & side}: {list(map(str, named.values()))}")
        require(set(named) == absent, f"{result.name} went on without {absent}, and named {set(named) or 'nobody'}")
        for each in named.values():
            require(self._explains(each), f"{result.name} gave the wrong reason: {each}")
        require(absent or self.kind not in ("nan", "late trigger"), "the victim wasn't left out")

    def _explains(self, exclusion: Exclusion) -> bool:
        """Across a cut a peer may be `disconnected`, but is never called dead.

        Either its idle connection had been closed and can't be redialled, or its host has been silent for two
        timeouts, which may count from a heartbeat before the cut.
        """
        if exclusion.reason != "disconnected" or self.kind not in ("isolate", "split"):
            return exclusion.reason in REASONS[self.kind]
        if exclusion.detail.startswith("its host has acknowledged nothing"):
            return self.outage.timeouts() >= 2 - 1 / HEARTBEATS_PER_TIMEOUT
        return exclusion.detail.startswith("no connection to it")

    def _heal(self) -> None:
        if self.kind == "kill":
            self.swarm.start(self.victim)
        elif self.kind == "freeze":
            resume(self.victim)
        elif self.kind in NEED_ROOT:
            self._set_cut(False)

    def _check_aftermath(self, results: list[Result]) -> None:
        suspects = {peer.name for peer in (self.swarm.peers if self.kind == "split" else self._suspects)}
        for result in self.swarm.results:
            for each in result.report.excluded if result.members else ():
                innocent = each.name not in suspects or not (self._explains(each) or each.reason in ON_RETURN)
                require(not innocent, f"{result.name} named {each}")
        name = self.victim.name
        if name not in results[0].members and self.kind not in ("kill", "restart", "split"):
            own = [each for result in self.swarm.results if result.name == name for each in result.report.excluded]
            require(any(each.name == name for each in own), "the victim was never told that it was left out")


def resume(peer: Peer) -> None:
    """A SIGCONT that overtook the SIGSTOP would be lost."""
    os.waitid(os.P_PID, peer.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    peer.process.send_signal(signal.SIGCONT)


def draw(rng: random.Random, swarm: Swarm, network: netns.Network | None, kind: str, outage: Outage) -> Episode:
    """Four in ten faults strike the coordinator."""
    others = [peer for peer in swarm.peers if peer is not swarm.coordinator]
    victim, partner = rng.sample(others, 2)
    if rng.random() < 0.4 and kind != "cut link":
        victim = swarm.coordinator
    anchor = rng.choice([*["idle"] * (kind != "cancel"), "stepped", "entered", "entered", "ready", "ready"])
    moment = Moment(anchor, rng.randint(0, MOST_WRITES[anchor]))
    delays = [rng.uniform(0, 0.01) for _ in swarm.peers]
    return Episode(swarm, network, kind, victim, partner, moment, delays, outage)


def run_campaign(options, folder) -> None:
    rng, lacking = random.Random(options.seed), netns.missing()
    kinds = [kind for kind in options.kinds or REASONS if kind in REASONS and not (lacking and kind in NEED_ROOT)]
    if lacking:
        print(f"On loopback, without partitions: that {lacking}")
    require(kinds, "none of those faults can be injected here")
    timeout, count = options.peer_timeout or 5.0, options.count or 216
    timing = {"peer_timeout": timeout, "straggler_timeout": 1.5 * timeout, "min_matchmaking_time": timeout / 4}
    schedule = [kind for _ in range(0, count, len(kinds)) for kind in rng.sample(kinds, len(kinds))][:count]
    tally, against_coordinator, slowest, outage = Counter(), 0, 0, Outage(timeout)
    with nullcontext() if lacking else netns.Network() as network:
        hosts = [network and network.add_host() for _ in range(5)]
        with open_swarm(folder, hosts, size=SIZE, **timing) as swarm:
            swarm.converge()
            for number, kind in enumerate(schedule, 1):
                episode = draw(rng, swarm, network, kind, outage)
                role = "coordinator" if episode.victim is swarm.coordinator else "member"
                print(
                    f"{time.strftime('%X')} {number:3} {kind}, {role} {episode.victim.name} at {episode.moment}: ",
                    end="",
                    flush=True,
                )
                results, seconds = episode.run()
                outcome = {f"{each.reason} during {each.phase}" for each in results[0].report.excluded}
                print(summary := ", ".join(sorted(outcome)) or "nobody left out")
                tally[kind, summary] += 1
                against_coordinator, slowest = against_coordinator + (role == "coordinator"), max(slowest, seconds)
    for (kind, summary), times in sorted(tally.items()):
        print(f"{times:5}  {kind:13} {summary}")
    print(
        f"{count} faults, {against_coordinator} against the coordinator, with peer_timeout={timeout:g}: no survivors "
        f"disagreed, none hung, every exclusion was right, and all were together again within {slowest:.1f} s"
    )

"""What the checks share: a diagnosis, indexed, and two ways to count its peers' word."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from p2pavg.diagnose.model import Diagnosis, ObservedLink, ObservedRun, RunPeer
from p2pavg.diagnose.words import Names
from p2pavg.status.messages import AveragerStatus, Named, StepStatus, TrainerStatus

T = TypeVar("T")

MAX_APART = 3  # peers that get a finding each, for one fault
RECENT = 3600.0  # a step that ended longer ago is history, unless it is its averager's last

Group = Mapping[str, AveragerStatus]  # one prefix in one network, by peer id


class Charge(NamedTuple):
    """One peer's report that a step went on, or was aborted, without another."""

    witness: str
    prefix: str
    step: StepStatus
    named: Named


class Swarm:
    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis = diagnosis
        self.name = Names(diagnosis.peers)
        self.peers = {peer.peer_id: peer for peer in diagnosis.peers}
        self.live = [peer for peer in diagnosis.peers if peer.reachable]
        self.network_of = {peer_id: index for index, each in enumerate(diagnosis.networks) for peer_id in each}
        self.links_of: dict[str, list[ObservedLink]] = {peer_id: [] for peer_id in self.peers}
        for link in diagnosis.links:
            for peer_id in link.peers:
                self.links_of[peer_id].append(link)
        groups: dict[tuple[str, int], dict[str, AveragerStatus]] = {}
        for peer in self.live:
            for averager in peer.averagers:
                groups.setdefault((averager.prefix, self.network_of[peer.peer_id]), {})[peer.peer_id] = averager
        self.groups: list[tuple[str, Group]] = [(prefix, group) for (prefix, _), group in groups.items()]
        self.trainers = {  # by peer id and run id
            (peer.peer_id, each.prefix): each.trainer for peer in self.live for each in peer.averagers if each.trainer
        }
        self.charges: dict[str, list[Charge]] = {}  # by the peer that they name, the latest first
        for charge in sorted(self._charges(), key=lambda each: each.step.ended_ago):
            self.charges.setdefault(charge.named.peer_id, []).append(charge)

    def is_live(self, peer_id: str) -> bool:
        return peer_id in self.network_of

    def averagers_of(self, prefix: str) -> list[AveragerStatus]:
        return [averager for each, group in self.groups if each == prefix for averager in group.values()]

    def members(self, run: ObservedRun) -> list[tuple[RunPeer, TrainerStatus]]:
        """Those of its trainers that answered."""
        return [(peer, it) for peer in run.peers if (it := self.trainers.get((peer.peer_id, run.run_id)))]

    def all_members(self) -> list[tuple[ObservedRun, RunPeer, TrainerStatus]]:
        return [(run, *member) for run in self.diagnosis.runs for member in self.members(run)]

    def is_inside(self, link: ObservedLink) -> bool:
        """Whether both ends answered, from one network."""
        one, other = link.peers
        return self.is_live(one) and self.network_of[one] == self.network_of.get(other)

    def _charges(self) -> Iterator[Charge]:
        for prefix, group in self.groups:
            for witness, averager in group.items():
                for step in averager.steps:
                    if step.ended_ago < RECENT or step is averager.steps[-1]:
                        yield from (Charge(witness, prefix, step, named) for named in step.excluded)


def occasions(charges: list[Charge]) -> int:
    """Every member reports a round's exclusions, so they are counted by the one that saw the most."""
    return max(Counter(charge.witness for charge in charges).values(), default=0)


def apart(found: list[T]) -> list[list[T]]:
    """For a finding each, or for one if they are many."""
    return [[each] for each in found] if len(found) <= MAX_APART else [found]


def camps(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items that agree on `key`, the majority first."""
    found: dict[Hashable, list[T]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return sorted(found.values(), key=lambda camp: -len(camp))

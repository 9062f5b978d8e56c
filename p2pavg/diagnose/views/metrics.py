"""A diagnosis for Prometheus. There is no series for each link, since a big swarm has too many."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from p2pavg.diagnose.model import Diagnosis, LinkHealth, ObservedPeer, RunState, Severity
from p2pavg.diagnose.words import culprits

Samples = Mapping[tuple[str, ...], float | None]  # by label values, so that no series comes twice


def to_metrics(diagnosis: Diagnosis) -> bytes:
    return generate_latest(_Gauges(diagnosis))


class _Gauges(Collector):
    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis = diagnosis

    def collect(self) -> Iterator[Metric]:
        for gauges in (_swarm, _runs, _trainers, _peers, _averagers):
            yield from gauges(self._diagnosis)


def _gauge(name: str, meaning: str, labels: Sequence[str], samples: Samples) -> Metric:
    family = GaugeMetricFamily(f"p2pavg_{name}", meaning, labels=labels)
    for values, value in samples.items():
        if value is not None:
            family.add_metric([str(each) for each in values], float(value))
    return family


def _swarm(diagnosis: Diagnosis) -> Iterator[Metric]:
    answers: Samples = {
        (str(it).lower(),): sum(peer.reachable is it for peer in diagnosis.peers) for it in (True, False)
    }
    links = Counter(link.health for link in diagnosis.links)
    kinds: Samples = Counter((finding.kind, finding.severity) for finding in diagnosis.findings)
    departed: Samples = Counter((each.reason,) for each in diagnosis.departed)
    yield _gauge("peers", "Peers that were found.", ["reachable"], answers)
    yield _gauge("networks", "Separate networks. More than one is an error.", [], {(): len(diagnosis.networks)})
    yield _gauge("links", "Links, by health.", ["health"], {(each,): links[each] for each in LinkHealth})
    yield _gauge("findings", "Findings, by severity.", ["severity"], {(it,): diagnosis.count(it) for it in Severity})
    yield _gauge("finding", "Findings of one kind.", ["kind", "severity"], kinds)
    yield _gauge("departed", "Peers that left within a day.", ["reason"], departed)
    yield _gauge("crawl_seconds", "How long the crawl took.", [], {(): diagnosis.seconds})
    yield _gauge("crawl_timestamp_seconds", "When it began.", [], {(): diagnosis.time})


def _runs(diagnosis: Diagnosis) -> Iterator[Metric]:
    runs = {run.run_id: run for run in diagnosis.runs}
    states: Samples = {(key, state): run.state is state for key, run in runs.items() for state in RunState}
    metrics: Samples = {(key, name): _logged(it) for key, run in runs.items() for name, it in run.metrics.items()}
    yield _gauge("run_state", "1 for the state that the run is in.", ["run_id", "state"], states)
    yield _gauge(
        "run_peers",
        "Its trainers, with those that are frozen.",
        ["run_id"],
        {(k,): len(r.peers) for k, r in runs.items()},
    )
    yield _gauge("run_metric", "The mean of what its trainers logged last.", ["run_id", "metric"], metrics)
    for name, meaning in {
        "epoch": "The epochs that it has completed.",
        "samples": "The samples that it has counted.",
        "samples_per_second": "The speed of its trainers whose work counts.",
        "seconds_since_step": "Since any of its trainers stepped.",
    }.items():
        yield _gauge(f"run_{name}", meaning, ["run_id"], {(key,): getattr(run, name) for key, run in runs.items()})


def _trainers(diagnosis: Diagnosis) -> Iterator[Metric]:
    labels = ["run_id", "peer_id", "name"]
    every = {(run.run_id, peer.peer_id, peer.name): peer for run in diagnosis.runs for peer in run.peers}
    infos: Samples = {(*key, peer.activity, peer.route): 1 for key, peer in every.items()}
    metrics: Samples = {(*key, name): _logged(it) for key, peer in every.items() for name, it in peer.metrics.items()}
    yield _gauge("trainer_info", "What it does, and its costliest route.", [*labels, "activity", "route"], infos)
    conditions: Samples = {(*key, peer.condition): 1 for key, peer in every.items()}
    yield _gauge("trainer_condition", "1 for the condition that it is in.", [*labels, "condition"], conditions)
    yield _gauge("trainer_metric", "What it logged last.", [*labels, "metric"], metrics)
    for name, meaning in {
        "epoch": "The epochs behind its parameters.",
        "samples_per_second": "Its speed in the last 10 s, with its waits.",
        "step_seconds": "The time that a step takes it, without its waits.",
        "agreement": "The cosine between its updates and the others' means.",
        "weight": "The fraction of its weight that it kept in its last epoch: under 1 if clipped, and 0 if dropped.",
        "share": "Its fraction of the last epoch's samples.",
        "computing": "The fraction of its last epoch that it computed for.",
        "seconds_since_step": "Since it stepped.",
        "benched": "Whether rounds go on without waiting for it.",
    }.items():
        yield _gauge(f"trainer_{name}", meaning, labels, {key: getattr(peer, name) for key, peer in every.items()})


def _logged(value: float | None) -> float:
    return math.nan if value is None else value


def _peers(diagnosis: Diagnosis) -> Iterator[Metric]:
    blamed, resets = culprits(diagnosis), Counter[str]()
    for link in diagnosis.links:
        resets.update(dict.fromkeys(link.peers, link.resets))

    def gauge(name: str, meaning: str, read: Callable[[ObservedPeer], float | None]) -> Metric:
        samples: Samples = {(peer.peer_id, peer.name): read(peer) for peer in diagnosis.peers}
        return _gauge(f"peer_{name}", meaning, ["peer_id", "name"], samples)

    yield gauge("reachable", "Whether it answered.", lambda it: it.reachable)
    yield gauge("dialable", "Whether other peers can dial it.", lambda it: it.dialable)
    yield gauge("blamed", "Whether a warning or an error names it as the culprit.", lambda it: it.peer_id in blamed)
    yield gauge("recent_resets", "Connections of its that broke within the hour.", lambda it: resets[it.peer_id])
    yield gauge("clock_offset_seconds", "Its time of day less the observer's.", lambda it: it.clock_offset)
    yield gauge(
        "descriptors", "Its process's open descriptors.", lambda it: it.usage[-1].descriptors if it.usage else None
    )
    yield gauge("memory_bytes", "Its process's resident memory.", lambda it: it.usage[-1].memory if it.usage else None)


def _averagers(diagnosis: Diagnosis) -> Iterator[Metric]:
    labels = ["peer_id", "name", "prefix"]
    every = {(peer.peer_id, peer.name, each.prefix): each for peer in diagnosis.peers for each in peer.averagers}
    last = {key: step for key, each in every.items() for step in each.steps if step.applied}
    waits: Samples = {key: each.waited for key, each in every.items()}
    phases: Samples = {
        (*key, phase): getattr(step, phase)
        for key, step in last.items()
        for phase in ("matchmaking", "allreduce", "commit")
    }
    yield _gauge("step_running_seconds", "How long its current step has run since its trigger.", labels, waits)
    yield _gauge("round_number", "The last round that it applied.", labels, {k: it.number for k, it in last.items()})
    yield _gauge("round_members", "That round's members.", labels, {k: it.size for k, it in last.items()})
    yield _gauge("round_seconds", "That round's phases.", [*labels, "phase"], phases)

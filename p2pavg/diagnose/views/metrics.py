"""A diagnosis for Prometheus. There is no series for each link, since a big swarm has too many."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry

from p2pavg.diagnose.model import Diagnosis, Health, Severity
from p2pavg.diagnose.words import culprits

Samples = Mapping[tuple[str, ...], float | None]  # by label values, so that no series comes twice


def to_metrics(diagnosis: Diagnosis) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot([*_swarm(diagnosis), *_peers(diagnosis), *_averagers(diagnosis)]))
    return generate_latest(registry)


class _Snapshot(Collector):
    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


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
    yield _gauge("peers", "Peers that were found.", ["reachable"], answers)
    yield _gauge("networks", "Separate networks. More than one is an error.", [], {(): len(diagnosis.networks)})
    yield _gauge("links", "Links, by health.", ["health"], {(each,): links[each] for each in Health})
    yield _gauge("findings", "Findings, by severity.", ["severity"], {(it,): diagnosis.count(it) for it in Severity})
    yield _gauge("finding", "Findings of one kind.", ["kind", "severity"], kinds)
    yield _gauge("crawl_seconds", "How long the crawl took.", [], {(): diagnosis.seconds})
    yield _gauge("crawl_timestamp_seconds", "When it began.", [], {(): diagnosis.time})


def _peers(diagnosis: Diagnosis) -> Iterator[Metric]:
    blamed, resets = culprits(diagnosis), Counter[str]()
    for link in diagnosis.links:
        resets.update(dict.fromkeys(link.peers, link.resets))
    meanings = {
        "reachable": "Whether it answered.",
        "dialable": "Whether other peers can dial it.",
        "blamed": "Whether a warning or an error names it as the culprit.",
        "recent_resets": "Connections of its that broke within the hour.",
        "clock_offset_seconds": "Its time of day less the observer's.",
        "descriptors": "Its process's open descriptors.",
        "memory_bytes": "Its process's resident memory.",
    }
    rows = {
        (peer.peer_id, peer.name): (
            peer.reachable,
            peer.dialable,
            peer.peer_id in blamed,
            resets[peer.peer_id],
            peer.clock_offset,
            peer.usage[-1].descriptors if peer.usage else None,
            peer.usage[-1].memory if peer.usage else None,
        )
        for peer in diagnosis.peers
    }
    for column, (name, meaning) in enumerate(meanings.items()):
        yield _gauge(f"peer_{name}", meaning, ["peer_id", "name"], {key: row[column] for key, row in rows.items()})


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

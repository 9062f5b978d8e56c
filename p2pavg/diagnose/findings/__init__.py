"""What is wrong with a swarm: pure functions of a diagnosis, which give their evidence."""

from __future__ import annotations

from p2pavg.diagnose.findings import blame, hosts, membership, rounds, state, training
from p2pavg.diagnose.findings.swarm import Swarm
from p2pavg.diagnose.model import Diagnosis, Finding, Kind, Severity, defused

_CHECKS = (
    membership.other_releases,
    membership.separate_networks,
    membership.unreachable_peers,
    membership.dead_initial_peers,
    membership.undialable_peers,
    membership.relayed,
    membership.incomplete,
    blame.broken_links,
    blame.slow_links,
    state.schemas,
    state.non_finite,
    state.replicas,
    training.gone_runs,
    training.stalled_runs,
    training.failed_trainers,
    training.stopped_trainers,
    training.dropped_updates,
    training.benched,
    training.weights,
    training.same_data,
    training.separate_runs,
    training.unkept_runs,
    rounds.waiting,
    rounds.stragglers,
    rounds.dropped,
    rounds.communication_bound,
    hosts.clocks,
    hosts.stalls,
    hosts.descriptors,
    hosts.memory,
)


def find_all(diagnosis: Diagnosis) -> tuple[Finding, ...]:
    """The worst first."""
    swarm = Swarm(diagnosis)
    findings = [defused(finding) for check in _CHECKS for finding in check(swarm)]
    return tuple(sorted(findings, key=lambda each: (list(Severity).index(each.severity), list(Kind).index(each.kind))))

"""Joins the two ends' views of each link, judges its health, and tells which peers form one network.

A peer that was frozen, or a relay that was or has gone, takes its connections with it. That is no fault of the links.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from p2pavg.diagnose.model import LinkHealth, ObservedLink, Way
from p2pavg.diagnose.probes import Probes
from p2pavg.net.identity import PeerID
from p2pavg.net.transport.channel import Route
from p2pavg.net.wire import printable
from p2pavg.status.messages import Neighbour, PeerStatus, ProcessStatus, Reset

SLOW_FACTOR = 5  # against a typical link
FAST_ENOUGH = 250e6 / 8  # bytes a second; above it a short probe measures the CPU as much as the link
NEAR_ENOUGH = 0.3  # seconds a round trip
FRESH = 0.5  # of `peer_timeout`: a connection that has been silent for longer proves nothing
MENDING_SECONDS = 60.0  # after a peer is back, in which the others may still run into its absence
_UNKNOWN = Way()
_BY_COST = list(Route)

Ends = tuple[str, str]  # from, and to
Ways = dict[Ends, Way]


class Typical(NamedTuple):
    rtt: float | None
    rate: float | None

    @classmethod
    def of(cls, links: Sequence[ObservedLink]) -> Typical:
        """Of three links, one slow peer has two, so the best one stands for them."""
        rtts = [link.rtt for link in links if link.rtt is not None]
        rates = [link.rate for link in links if link.rate is not None]
        return cls(
            (statistics.median_low(rtts) if len(rtts) > 3 else min(rtts)) if rtts else None,
            (statistics.median_high(rates) if len(rates) > 3 else max(rates)) if rates else None,
        )

    def has_low_rate(self, link: ObservedLink) -> bool:
        return link.rate is not None and link.rate < min(FAST_ENOUGH, (self.rate or 0) / SLOW_FACTOR)

    def has_high_rtt(self, link: ObservedLink) -> bool:
        """One heartbeat may have met a busy moment, so it takes both ends' figures or a probe's."""
        sure = all(way.rtt is not None for way in link.ways) or any(way.probed for way in link.ways)
        return sure and (link.rtt or 0) > max(NEAR_ENOUGH, SLOW_FACTOR * (self.rtt or 0))


def build_links(
    statuses: Mapping[PeerID, PeerStatus], ids: Mapping[PeerID, str], probes: Probes, order: Mapping[str, int]
) -> tuple[list[ObservedLink], list[list[str]]]:
    """The links between the peers in `ids`, and the networks of those that have a status."""
    ways, fresh, routes = _views(statuses, ids)
    _add_lanes(ways, statuses, ids)
    _add_probes(ways, probes, ids)
    answered = {ids[peer_id] for peer_id in statuses}
    pairs = {(a, b) if order[a] < order[b] else (b, a) for a, b in ways}
    links = []
    for a, b in sorted(pairs, key=lambda pair: (order[pair[0]], order[pair[1]])):
        both = ways.get((a, b), _UNKNOWN), ways.get((b, a), _UNKNOWN)
        health = _health(both, ((a, b) in fresh, (b, a) in fresh), {a, b} <= answered)
        route = costliest(routes.get(key, Route.DIRECT) for key in ((a, b), (b, a)))
        links.append(ObservedLink((a, b), health, both, route))
    typical = Typical.of(links)
    for index, link in enumerate(links):
        if link.health is LinkHealth.OK and (typical.has_low_rate(link) or typical.has_high_rtt(link)):
            links[index] = replace(link, health=LinkHealth.SLOW)
    proven = [link for link in links if link.peers in fresh or link.peers[::-1] in fresh or _passed_probe(link)]
    return links, _networks(sorted(answered, key=order.__getitem__), links, proven)


def costliest(routes: Iterable[Route]) -> Route:
    return max(routes, key=_BY_COST.index)


def _views(
    statuses: Mapping[PeerID, PeerStatus], ids: Mapping[PeerID, str]
) -> tuple[Ways, set[Ends], dict[Ends, Route]]:
    ways, fresh, routes = Ways(), set(), {}
    for peer_id, status in statuses.items():
        for each in _current_neighbours(status, statuses, ids):
            key = ids[peer_id], ids[each.contact.peer_id]
            routes[key], other = each.route, statuses.get(each.contact.peer_id)
            ends = [status.process, *([other.process] if other else [])]
            resets = [it.ago for it in each.resets if not _is_explained(it, ends, statuses)]
            is_stale = other is not None and any(_was_stalled(end, 0.0) for end in ends)
            ways[key] = Way(
                connected=each.connected,
                rtt=each.rtt,
                clock_offset=round(each.clock_offset, 3) if each.connected else None,
                resets=len(resets),
                last_reset=min(resets, default=None),
                problem=printable(each.problem) if each.problem and not is_stale else None,
            )
            if each.connected and not each.problem and each.silence < FRESH * status.peer_timeout:
                fresh.add(key)
    return ways, fresh, routes


def _was_stalled(process: ProcessStatus, ago: float) -> bool:
    return any(each.ago - MENDING_SECONDS <= ago <= each.ago + each.seconds for each in process.stalls)


def was_away(process: ProcessStatus, ago: float) -> bool:
    """Whether it hadn't started by then, or was stalled, or had only just come back."""
    return (process.uptime or 0.0) < ago + MENDING_SECONDS or _was_stalled(process, ago)


def _is_explained(reset: Reset, ends: Iterable[ProcessStatus], statuses: Mapping[PeerID, PeerStatus]) -> bool:
    if reset.relay and ((relay := statuses.get(reset.relay)) is None or was_away(relay.process, reset.ago)):
        return True
    return any(_was_stalled(each, reset.ago) for each in ends)


def _current_neighbours(
    status: PeerStatus, statuses: Mapping[PeerID, PeerStatus], ids: Mapping[PeerID, str]
) -> Iterator[Neighbour]:
    """What broke with an earlier incarnation of a peer says nothing of this one. Two clients never have a link."""
    for each in status.neighbours:
        contact, other = each.contact, statuses.get(each.contact.peer_id)
        current = other is None or other.contact.incarnation == contact.incarnation
        possible = each.connected or each.dialable or status.contact.dialable or contact.behind_nat
        if current and possible and contact.peer_id in ids and contact.peer_id != status.contact.peer_id:
            yield each


def _add_lanes(ways: Ways, statuses: Mapping[PeerID, PeerStatus], ids: Mapping[PeerID, str]) -> None:
    listed = set(ids.values())
    for peer_id, status in statuses.items():
        own = ids[peer_id]
        for other in {each for averager in status.process.averagers for each in averager.partners} & listed - {own}:
            ways[own, other] = replace(ways.get((own, other), _UNKNOWN), exchanged=True)
        for other in {each for averager in status.process.averagers for each in averager.no_lane_to} & listed - {own}:
            if not (way := ways.get((own, other), _UNKNOWN)).problem:
                ways[own, other] = replace(way, problem="a round was aborted, as it had no working lane there")


def _add_probes(ways: Ways, probes: Probes, ids: Mapping[PeerID, str]) -> None:
    """A probe is the latest word, so it overrules what was remembered."""
    for (source, target), probed in probes.items():
        key, problem = (ids[source], ids[target]), probed.failure and printable(probed.failure)
        way = ways.get(key, _UNKNOWN)
        rtt = min((each for each in (probed.rtt, way.rtt) if each is not None), default=None)
        ways[key] = replace(way, probed=True, problem=problem, rtt=rtt, rate=probed.up)
        if probed.down is not None:
            ways[key[::-1]] = replace(ways.get(key[::-1], _UNKNOWN), rate=probed.down, problem=None)


def _passed_probe(link: ObservedLink) -> bool:
    return any(way.probed and not way.problem for way in link.ways)


def _health(ways: tuple[Way, Way], heard: tuple[bool, bool], both_answered: bool) -> LinkHealth:
    if not both_answered:
        return LinkHealth.DOWN if any(way.connected or way.problem for way in ways) else LinkHealth.IDLE
    if any(way.problem for way in ways):
        working = [not way.problem and (way.probed or fresh) for way, fresh in zip(ways, heard, strict=True)]
        return LinkHealth.ONE_WAY if any(working) else LinkHealth.DOWN
    if any(way.resets for way in ways):
        return LinkHealth.FLAKY
    return LinkHealth.OK if any(way.connected or way.probed or way.exchanged for way in ways) else LinkHealth.IDLE


def _networks(peers: Sequence[str], links: Sequence[ObservedLink], proven: Iterable[ObservedLink]) -> list[list[str]]:
    """Routing tables remember a peer for minutes after a cut, so they don't join parts that have a broken link."""
    parents = {peer: peer for peer in peers}

    def root(peer: str) -> str:
        while parents[peer] != peer:
            parents[peer] = parents[parents[peer]]
            peer = parents[peer]
        return peer

    for one, other in (link.peers for link in proven if parents.keys() >= set(link.peers)):
        parents[root(one)] = root(other)
    inside = [link for link in links if parents.keys() >= set(link.peers)]
    cuts = {frozenset(map(root, link.peers)) for link in inside if link.health is LinkHealth.DOWN}
    for link in inside:
        one, other = map(root, link.peers)
        if one != other and {one, other} not in cuts:
            parents[one] = other
            cuts = {frozenset(map(root, cut)) for cut in cuts}
    networks: dict[str, list[str]] = {}
    for peer in peers:
        networks.setdefault(root(peer), []).append(peer)
    return sorted(networks.values(), key=lambda network: -len(network))

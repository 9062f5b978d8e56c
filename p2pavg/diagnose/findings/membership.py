"""Who is there, and whether they are one network."""

from __future__ import annotations

from collections.abc import Iterator

from p2pavg.diagnose.findings.options import how_to_listen
from p2pavg.diagnose.findings.swarm import MAX_APART, Swarm
from p2pavg.diagnose.links import was_away
from p2pavg.diagnose.model import Finding, Kind, LinkHealth, ObservedPeer, Severity
from p2pavg.diagnose.words import capped, count, duration, listed
from p2pavg.errors import DialFailure, Reason
from p2pavg.net.transport.channel import Route
from p2pavg.net.transport.dialler import PROVES_ABSENCE
from p2pavg.status.messages import Seed

_GONE = "Its process is gone. Read the end of its log, and `dmesg` for an out-of-memory kill."
_BROKE = "It has crashed, or its network has failed. Read the end of its log, and `dmesg` for an out-of-memory kill."
_SILENT = "It is stopped, swapping or cut off. Check that its host is up, and try `py-spy dump` on it."
_ONE_RELEASE = (
    "Peers of different releases never average together. Install one release on every peer and seed, and wherever "
    "`p2pavg diagnose` runs."
)
_NOBODY_THERE = (DialFailure.REFUSED, DialFailure.UNREACHABLE, DialFailure.SILENT)
_SEED_ADVICE = {
    DialFailure.REFUSED: "Start that peer again, or correct its port.",
    DialFailure.UNREACHABLE: "Check that its host is up and that a firewall lets that port through.",
    DialFailure.UNRESOLVED: "Correct the host name.",
    DialFailure.SILENT: "Check whether its process is stopped, and that the port is p2pavg's.",
    DialFailure.NOT_P2PAVG: "Correct the port: another program listens on this one.",
    DialFailure.WRONG_VERSION: _ONE_RELEASE,
    DialFailure.WRONG_PEER: "It has restarted with a new id. Leave out /p2p/ID, or keep its id with "
    "`p2pavg dht --identity-path FILE` or `DHT(identity_path=...)`.",
    DialFailure.WRONG_KEY: "Use the same swarm's key on both sides: at the end of the address, in P2PAVG_SWARM_KEY, "
    "or with `p2pavg diagnose --swarm-key-file FILE`.",
    DialFailure.NOT_INVITED: "Ask the swarm's owner for a new invitation.",
    DialFailure.DUPLICATE_IDENTITY: "Give each peer an identity file of its own.",
}


def other_releases(swarm: Swarm) -> Iterator[Finding]:
    """They can't be asked, so they show only where they dial, and by their address."""
    if refused := [(peer.peer_id, each) for peer in swarm.live for each in peer.other_releases]:
        hosts = sorted({each.ip for _, each in refused})
        yield Finding(
            kind=Kind.VERSION_MISMATCH,
            severity=Severity.WARNING,
            peers=(),
            message=f"Peers of another release have tried to join, from {listed(hosts)}",
            evidence=capped(
                f"{swarm.name(peer_id)} refused {each.ip} {duration(each.ago)} ago: {each.detail}"
                for peer_id, each in refused
            ),
            advice=_ONE_RELEASE,
            affected=swarm.name.sorted(peer_id for peer_id, _ in refused),
        )


def separate_networks(swarm: Swarm) -> Iterator[Finding]:
    networks = swarm.diagnosis.networks
    if len(networks) < 2:
        return
    evidence = [f"network {at}: {swarm.name.of(each)}" for at, each in enumerate(networks, 1)]
    prefixes = [prefix for prefix, _ in swarm.groups]
    apart = [each for each in dict.fromkeys(prefixes) if prefixes.count(each) > 1]
    across = [
        link for link in swarm.diagnosis.links if all(map(swarm.is_live, link.peers)) and not swarm.is_inside(link)
    ]
    cut = [link for link in across if link.health is LinkHealth.DOWN]
    if cut:
        problem = next(way.problem for way in cut[0].ways if way.problem)
        cause = f"{count(len(cut), 'link')} between them broke, such as {swarm.name.of(cut[0].peers)}: {problem}"
        advice = "They know each other but can't connect. Check routes and firewalls between them; then they merge."
    else:
        cause = "no peer of one network knows a peer of another"
        advice = "Give every peer the same initial peers. One peer that lists a member of each network merges them."
    yield Finding(
        kind=Kind.SEPARATE_NETWORKS,
        severity=Severity.ERROR,
        peers=tuple(peer_id for each in networks[1:] for peer_id in each),
        message=f"The peers form {len(networks)} separate networks, which never average with each other",
        evidence=(*capped(evidence), cause, *capped(f"the prefix '{each}' runs in more than one" for each in apart)),
        advice=advice,
    )


def unreachable_peers(swarm: Swarm) -> Iterator[Finding]:
    """It is an error while a step is waiting for one."""
    gone = {run.run_id for run in swarm.diagnosis.runs if not run.peers}
    told = {each.peer_id for each in swarm.diagnosis.departed if each.run_id in gone}  # their run's finding names them
    silent = [peer for peer in swarm.diagnosis.peers if not peer.reachable and peer.peer_id not in told]
    waiters: dict[str, list[str]] = {}
    for _, group in swarm.groups:
        for peer_id, averager in group.items():
            for named in averager.awaited:
                waiters.setdefault(named.peer_id, []).append(peer_id)
    apart = [peer for peer in silent if len(silent) <= MAX_APART or peer.peer_id in waiters]
    for peer in apart:
        waiting = waiters.get(peer.peer_id, [])
        yield Finding(
            kind=Kind.UNREACHABLE_PEER,
            severity=Severity.ERROR if waiting else Severity.WARNING,
            peers=(peer.peer_id,),
            message=f"{swarm.name(peer.peer_id)} doesn't answer"
            + (", and a round is waiting for it" if waiting else ""),
            evidence=tuple(_absence(swarm, peer)),
            advice=_absence_advice(swarm, peer),
            affected=swarm.name.sorted(waiting),
        )
    if rest := [peer for peer in silent if peer not in apart]:
        yield Finding(
            kind=Kind.UNREACHABLE_PEER,
            severity=Severity.WARNING,
            peers=tuple(peer.peer_id for peer in rest),
            message=f"{count(len(rest), 'peer')} that others still list didn't answer",
            evidence=capped(f"{swarm.name(peer.peer_id)}: {peer.error}" for peer in rest),
            advice=_ONE_RELEASE
            if any(peer.failure is DialFailure.WRONG_VERSION for peer in rest)
            else "One that refuses connections is gone, so read its log. Any other is stopped or cut off.",
        )


def _absence_advice(swarm: Swarm, peer: ObservedPeer) -> str:
    if peer.failure is DialFailure.WRONG_VERSION:
        return _ONE_RELEASE
    if peer.failure in PROVES_ABSENCE:
        return _GONE
    broke = any(it.peer_id == peer.peer_id and it.reason is Reason.DISCONNECTED for it in swarm.diagnosis.departed)
    return _BROKE if broke and peer.failure is not DialFailure.SILENT else _SILENT


def _absence(swarm: Swarm, peer: ObservedPeer) -> Iterator[str]:
    yield f"from here: {peer.error}"
    for each in [each for each in swarm.diagnosis.departed if each.peer_id == peer.peer_id][:1]:
        where = f", at epoch {each.epoch} of '{each.run_id}'" if each.run_id is not None else ""
        yield f"it was last heard {duration(each.seconds_ago)} ago{where}"
    views = [
        (end, way) for link in swarm.links_of[peer.peer_id] for end, way in zip(link.peers, link.ways, strict=True)
    ]
    if lost := [(end, way.problem) for end, way in views if way.problem]:
        yield f"from {swarm.name.of(end for end, _ in lost)}: {lost[0][1]}"
    for charge in swarm.charges.get(peer.peer_id, [])[:1]:
        ago = duration(charge.step.ended_ago)
        yield f"a round of '{charge.prefix}' lost it {ago} ago: {charge.named.reason}, {charge.named.detail}"


def _is_back(swarm: Swarm, seed: Seed) -> bool:
    """Since that try, as far as can be told."""
    reached = [each.peer_id for each in swarm.diagnosis.initial_peers if each.address == seed.address]
    there = (it for it in swarm.live if it.peer_id in (seed.peer_id, *reached) or seed.address in it.addresses)
    return seed.failure in _NOBODY_THERE and any(was_away(peer, 0.0) for peer in there)


def dead_initial_peers(swarm: Swarm) -> Iterator[Finding]:
    given = {seed.address: seed for seed in swarm.diagnosis.initial_peers if seed.failure}
    users: dict[str, list[tuple[str, Seed]]] = {address: [] for address in given}
    for peer in swarm.live:
        for seed in peer.initial_peers:
            if seed.failure not in (None, DialFailure.CLOSED) and not _is_back(swarm, seed):  # the next dial tells
                users.setdefault(seed.address, []).append((peer.peer_id, seed))
    for address, failures in users.items():
        seed = given.get(address) or failures[0][1]
        evidence = [f"from here: {seed.detail}"] if address in given else []
        evidence += [f"from {swarm.name.of(user for user, _ in failures)}: {failures[0][1].detail}"] if failures else []
        advice = _SEED_ADVICE.get(seed.failure or DialFailure.CLOSED, "Read that peer's log.")
        is_other_release = seed.failure is DialFailure.WRONG_VERSION
        if swarm.live and not is_other_release:  # which may have a network of its own
            advice += " Those who have joined go on without it, but a newcomer needs one initial peer that works."
        yield Finding(
            kind=Kind.DEAD_INITIAL_PEER,
            severity=Severity.WARNING if swarm.live else Severity.ERROR,
            peers=(seed.peer_id,) if seed.peer_id and not swarm.is_live(seed.peer_id) else (),
            message=f"The initial peer {address} "
            + ("runs another release" if is_other_release else "can't be reached"),
            evidence=tuple(evidence),
            advice=advice,
            affected=swarm.name.sorted(user for user, _ in failures),
        )


def relayed(swarm: Swarm) -> Iterator[Finding]:
    """A relay that no tensors cross costs next to nothing."""
    links = [each for each in swarm.diagnosis.links if each.route is Route.RELAYED]
    if links := [link for link in links if any(way.exchanged for way in link.ways)]:
        ends = swarm.name.sorted({end for link in links for end in link.peers})
        yield Finding(
            kind=Kind.RELAYED,
            severity=Severity.WARNING,
            peers=ends,
            message=f"The tensors of {swarm.name.of(ends)} cross a relay, whose link may be slow or metered",
            evidence=capped(f"{swarm.name.of(link.peers)} have no other route to each other" for link in links),
            advice="On one end of each link, listen on a fixed port with `DHT(host_maddrs=...)`, and open or "
            "forward it.",
        )


def undialable_peers(swarm: Swarm) -> Iterator[Finding]:
    """One that chose to be a client is fine, and so is one with a relay."""
    if peers := [peer for peer in swarm.live if peer.listens and not peer.dialable and not peer.relays]:
        ids = tuple(peer.peer_id for peer in peers)
        yield Finding(
            kind=Kind.UNDIALABLE_PEER,
            severity=Severity.WARNING,
            peers=ids,
            message=f"{swarm.name.of(ids)} can't be dialled, and no relay leads there",
            evidence=capped(f"{swarm.name(peer.peer_id)}: {peer.dial_back_failure}" for peer in peers),
            advice=f"Listen on a fixed port, open or forward it, and announce the outside address: "
            f"{how_to_listen(peers)}. If that can't be done, give the swarm a relay with `p2pavg dht --relay`.",
        )


def incomplete(swarm: Swarm) -> Iterator[Finding]:
    if unvisited := swarm.diagnosis.unvisited:
        yield Finding(
            kind=Kind.INCOMPLETE,
            severity=Severity.WARNING,
            peers=(),
            message=f"The crawl ran out of time, so {count(unvisited, 'peer')} went unasked",
            evidence=(f"{len(swarm.live)} answered in {duration(swarm.diagnosis.seconds)}",),
            advice="Raise `p2pavg diagnose --time-limit 25`, or lower `p2pavg diagnose --timeout 3` if many peers are "
            "silent.",
        )

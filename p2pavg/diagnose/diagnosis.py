"""From initial peers to a diagnosis: crawl, probe if asked to, put the picture together, and judge it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

import trio
from msgspec.structs import asdict, replace

from p2pavg.diagnose.crawl import Crawl, Visit, crawl
from p2pavg.diagnose.departed import NEWS_SECONDS, find_missing
from p2pavg.diagnose.findings import find_all
from p2pavg.diagnose.links import build_links
from p2pavg.diagnose.model import FORMAT, Diagnosis, ObservedPeer, defused
from p2pavg.diagnose.observer import TimedAnswer, open_observer
from p2pavg.diagnose.probes import Probes, run_probes
from p2pavg.diagnose.runs import build_runs
from p2pavg.errors import Reason
from p2pavg.net.access.key import NO_KEY, Key
from p2pavg.net.address import Address
from p2pavg.net.host.environment import Environment
from p2pavg.net.host.system import System
from p2pavg.net.identity import PeerID
from p2pavg.net.transport.proxy import Proxy
from p2pavg.net.wire import Contact
from p2pavg.runtime import Runtime
from p2pavg.status.messages import AveragerStatus, PeerStatus, StepStatus
from p2pavg.version import __version__

TIMEOUT = 3.0
TIME_LIMIT = 25.0


@dataclasses.dataclass(frozen=True)
class Survey:
    """What to look at."""

    initial_peers: Sequence[Address]
    key: Key = NO_KEY
    probe: bool = False
    timeout: float = TIMEOUT  # for one peer
    time_limit: float = TIME_LIMIT  # for the crawl, and again for the probes
    proxy: Proxy | None = None
    known: Sequence[Contact] = ()  # from an earlier crawl, in case the initial peers are gone

    async def gather(self, env: Environment) -> tuple[Crawl, Probes | None]:
        async with open_observer(env, self.key, self.timeout, self.proxy) as observer:
            result = await crawl(observer, self.initial_peers, self.time_limit, self.known)
            probes = await run_probes(observer, result, self.time_limit) if self.probe else None
        result.seconds = trio.current_time() - result.began
        return result, probes

    def run(self) -> tuple[Crawl, Probes | None]:
        return Runtime.get().run(self.gather, System())

    def diagnose(self) -> Diagnosis:
        return analyse(*self.run())


def analyse(result: Crawl, probes: Probes | None, earlier: Diagnosis | None = None) -> Diagnosis:
    """An `earlier` diagnosis stands in for witnesses that have restarted since."""
    statuses = {peer_id: visit.status for peer_id, visit in result.visits.items() if visit.status}
    missing = find_missing(result, earlier)
    missed = {each for each in _missed(list(statuses.values())) if str(each) not in missing.back}
    visits = [each for peer_id, each in result.visits.items() if each.status or (each.done and peer_id in missed)]
    ids = {visit.contact.peer_id: str(visit.contact.peer_id) for visit in visits}
    described = {ids[visit.contact.peer_id]: defused(_describe(visit, result)) for visit in visits}
    for each in missing.lost:  # nobody goes on listing a peer that can't be dialled, once it is lost
        if each.was_training and not each.failed and each.reason is not Reason.LEFT and each.seconds_ago < NEWS_SECONDS:
            unlisted = ObservedPeer(each.peer_id, each.name, reachable=False, error="no peer knows a way to it")
            described.setdefault(each.peer_id, unlisted)
    peers = sorted(described.values(), key=_natural_order)
    links, networks = build_links(statuses, ids, probes or {}, {peer.peer_id: at for at, peer in enumerate(peers)})
    owners = [it.status for it in visits if it.status and it.reply and not (it.via or it.reply.is_guests)]
    runs = build_runs(peers, links, owners, missing, earlier.runs if earlier else ())
    frozen = {(run.run_id, peer.peer_id) for run in runs for peer in run.peers}
    diagnosis = Diagnosis(
        format=FORMAT,
        version=__version__,
        time=result.wall_time,
        seconds=result.seconds,
        probed=probes is not None,
        unvisited=sum(not visit.done for visit in result.visits.values()),
        findings=(),
        initial_peers=tuple(result.seeds),
        networks=tuple(map(tuple, networks)),
        peers=tuple(map(_without_ledger, peers)),
        links=tuple(links),
        runs=tuple(runs),
        departed=tuple(each for each in missing.lost if (each.run_id, each.peer_id) not in frozen),
    )
    return replace(diagnosis, findings=find_all(diagnosis))


def _without_ledger(peer: ObservedPeer) -> ObservedPeer:
    averagers = (replace(it, trainer=it.trainer and replace(it.trainer, ledger=())) for it in peer.averagers)
    return replace(peer, averagers=tuple(averagers))


def _missed(statuses: Sequence[PeerStatus]) -> set[PeerID]:
    """The peers whose absence would be news: nobody heard them say goodbye, or lost them long ago."""
    mentions = [each for status in statuses for each in status.neighbours]
    settled = {(e.contact.peer_id, e.contact.incarnation) for e in mentions if e.left or e.problem_age > NEWS_SECONDS}
    return {
        each.contact.peer_id
        for each in mentions
        if each.connected
        or (each.dialable and (each.contact.peer_id, each.contact.incarnation) not in settled)
        or (each.problem and each.problem_age <= NEWS_SECONDS and not each.left and not each.dialable)
    }


def _natural_order(peer: ObservedPeer) -> tuple[list[tuple[str, int]], str]:
    """So that node-2 comes before node-10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", peer.name)], peer.peer_id


def _describe(visit: Visit, result: Crawl) -> ObservedPeer:
    contact, status, reply = visit.contact, visit.status, visit.reply
    peer = ObservedPeer(
        peer_id=str(contact.peer_id),
        name=contact.name,
        reachable=status is not None,
        via=str(visit.via) if visit.via else None,
        error=_explain(visit),
        failure=visit.failure,
        addresses=tuple(map(str, contact.addresses)),
        dialable=contact.dialable,
    )
    if status is None or reply is None:
        return peer
    vias = status.contact.ways.vias if status.contact.ways else ()
    since_start = (reply.asked + reply.answered) / 2 - result.began
    averagers = tuple(_aged(each, result.seconds - since_start) for each in status.process.averagers)
    return replace(
        peer,
        **asdict(replace(status.process, averagers=averagers)),
        relays=tuple(str(via.peer_id) for via in vias if via.relays),
        public_ip=_public_ip(status, None if visit.via else reply),
        version=__version__,  # no other release would have answered
        clock_offset=min(max(status.wall_time - result.wall_time - since_start, -1e15), 1e15),
        clock_error=(reply.answered - reply.asked) / 2,
    )


def _explain(visit: Visit) -> str | None:
    if visit.error is None:
        return None
    if not visit.addresses:
        return "it can't be dialled from here, and " + (
            "the peers that are connected to it got no answer" if visit.vias else "no peer is connected to it"
        )
    return str(visit.error)


def _aged(averager: AveragerStatus, seconds: float) -> AveragerStatus:
    """Peers are asked at different moments, and a timeline needs one."""

    def older(step: StepStatus) -> StepStatus:
        return replace(step, ago=min(step.ago + max(seconds, 0.0), 1e15))

    current = older(averager.current) if averager.current else None
    return replace(averager, current=current, steps=tuple(map(older, averager.steps)))


def _public_ip(status: PeerStatus, reply: TimedAnswer | None) -> str | None:
    hosts = [each.host for each in status.contact.addresses if each.kind.startswith("ip")]
    return next((ip for ip in [*hosts, *([reply.ip] if reply else [])] if Address.of(ip, 0).is_global), None)

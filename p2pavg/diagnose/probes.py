"""Has members test their links. A peer is in one test at a time, so that no test slows another."""

from __future__ import annotations

import itertools
from collections import Counter

import trio

from p2pavg.diagnose.crawl import CONCURRENCY, Crawl, Visit
from p2pavg.diagnose.observer import Observer
from p2pavg.errors import NetworkError
from p2pavg.net.identity import PeerID
from p2pavg.net.tasks import Signal, open_tasks
from p2pavg.status import link_probe
from p2pavg.status.messages import AskProbe, AskVia, Probed

LINKS_PER_PEER = 15  # so all of them, up to 16 peers
LONGEST_DIAL = 10.0

Pair = tuple[PeerID, PeerID]
Probes = dict[Pair, Probed]  # by dialler and dialled


def choose_pairs(crawl: Crawl) -> list[Pair]:
    """Links under suspicion come first, then those between peers that average together."""
    statuses = {peer_id: visit.status for peer_id, visit in crawl.visits.items() if visit.status}
    prefixes = {peer_id: {each.prefix for each in status.process.averagers} for peer_id, status in statuses.items()}
    ranks: dict[Pair, tuple[bool, ...]] = {}
    for peer_id, status in statuses.items():
        for each in status.neighbours:
            if each.contact.listens and (other := each.contact.peer_id) in statuses and other != peer_id:
                pair = (min(peer_id, other), max(peer_id, other))
                rank = (not (each.problem or each.resets), not prefixes[peer_id] & prefixes[other], not each.connected)
                ranks[pair] = min(rank, ranks.get(pair, rank))
    chosen, load = [], Counter[PeerID]()
    for pair in sorted(ranks, key=ranks.__getitem__):
        if max(load[pair[0]], load[pair[1]]) < LINKS_PER_PEER:
            load.update(pair)
            chosen.append(pair)
    return chosen


async def run_probes(observer: Observer, crawl: Crawl, time_limit: float) -> Probes:
    """Whatever isn't tested within the limit is left out."""
    results: Probes = {}
    pending, busy, freed = choose_pairs(crawl), set[PeerID](), Signal()

    async def test(pair: Pair) -> None:
        for source, target in itertools.permutations(crawl.visits[peer_id] for peer_id in pair):
            if target.contact.listens and (probed := await _probe(observer, source, target)):
                results[source.contact.peer_id, target.contact.peer_id] = probed
        busy.difference_update(pair)
        freed.notify()

    with trio.move_on_after(time_limit):
        async with open_tasks(wait=True) as tasks:
            while pending:
                waiting = []
                for pair in pending:
                    if len(busy) < 2 * CONCURRENCY and busy.isdisjoint(pair):
                        busy.update(pair)
                        tasks.start_soon(test, pair)
                    else:
                        waiting.append(pair)
                if pending := waiting:
                    await freed.wait()
    return results


async def _probe(observer: Observer, source: Visit, target: Visit) -> Probed | None:
    """None if the source couldn't be asked or declined, which says nothing of the link."""
    if source.reply is None:
        return None
    ask = AskProbe(target.contact.peer_id, min(observer.timeout, LONGEST_DIAL), download=not source.contact.dialable)
    address, question = source.reply.address, AskVia(source.contact.peer_id, ask) if source.via else ask
    with observer.pulse.patience(observer.timeout + link_probe.time_limit(ask.timeout)):
        try:
            return (await observer.ask([address], address.peer_id, question)).answer.probed
        except NetworkError:
            return None
    return None

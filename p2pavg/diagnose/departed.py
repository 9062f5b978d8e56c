"""Who is missing. Pure functions.

1. A peer is *lost* if it didn't answer the crawl, and some witness has lost it or holds a trainer's card of it. So is
   one that answers, but has left a run.
2. A lost peer is *back* if it has a successor: one that began after it was last heard, in the same runs, and has its
   id, its name, or its host's name with another process id. A successor stands for only one, but may be lost in turn.
3. One that is in no run is also back if a peer that answers has its address, or its name if no witness remembers it.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from p2pavg.diagnose.crawl import Crawl
from p2pavg.diagnose.model import Condition, Departed, Diagnosis, defused
from p2pavg.errors import DialFailure, Reason
from p2pavg.net.identity import PeerID
from p2pavg.net.wire import printable
from p2pavg.status.departures import MEMORY_SECONDS, SILENT_TIMEOUTS
from p2pavg.status.messages import Card, Departure, PeerStatus

MAX_DEPARTED = 512
NEWS_SECONDS = 900.0  # a peer that was lost longer ago than this, and still doesn't answer, is no news


class Missing(NamedTuple):
    lost: tuple[Departed, ...]  # the latest first, and once for each of its runs
    heard: set[str]  # those of them that some peer is connected to, and hasn't given up
    back: set[str]  # the ids that successors have replaced


class _Life(NamedTuple):
    peer_id: str
    name: str
    runs: frozenset[str]
    began: float  # seconds ago


def find_missing(crawl: Crawl, earlier: Diagnosis | None) -> Missing:
    """An `earlier` diagnosis stands in for witnesses that have restarted since."""
    statuses = [visit.status for visit in crawl.visits.values() if visit.status]
    there = {(it.contact.peer_id, it.contact.incarnation) for it in crawl.visits.values() if it.status or not it.done}
    accounts: dict[tuple[PeerID, int], list[Departure]] = {}
    heard = set()
    for status in statuses:
        for each in status.departures:
            if (each.peer_id, each.incarnation) not in there or each.peer_id == status.contact.peer_id:
                accounts.setdefault((each.peer_id, each.incarnation), []).append(each)
    for status in statuses:
        for each in _still_connected(status):
            if (each.peer_id, each.incarnation) not in there:
                heard.add(str(each.peer_id))
                accounts.setdefault((each.peer_id, each.incarnation), []).append(each)
    lives = [_life_of(status) for status in statuses]
    lives += [_past_life(told) for key, told in accounts.items() if key not in there]
    lost = [each for told in accounts.values() for each in _merge(told)]
    lost = [each for each in lost if each.run_id is not None or each.peer_id not in heard]
    if earlier and statuses:
        lost = _with_memory(lost, earlier, {str(peer_id) for peer_id, _ in there}, crawl.wall_time)
    lost.sort(key=lambda each: each.seconds_ago)
    lost = list(defused(tuple(lost[:MAX_DEPARTED])))
    replaced = set(_find_successors(lost, lives))
    back = _displaced(crawl, {each.peer_id for each in lost}) - {it.peer_id for it in lost if it.run_id is not None}
    lost = [each for each in lost if each not in replaced and each.peer_id not in back]
    return Missing(tuple(lost), heard, (back | {it.peer_id for it in replaced}) - {it.peer_id for it in lost})


def _still_connected(status: PeerStatus) -> Iterator[Departure]:
    for each in status.neighbours:
        if each.connected and each.silence <= SILENT_TIMEOUTS * status.peer_timeout:
            who = each.contact.peer_id, each.contact.incarnation, each.contact.name
            yield Departure(*who, each.silence, 0.0, Reason.UNRESPONSIVE, "it doesn't answer", each.cards)


def _merge(accounts: Sequence[Departure]) -> Iterator[Departed]:
    """A goodbye settles it. Otherwise a witness that has dialled it since knows most, and quotes the error."""
    best = max(accounts, key=lambda each: (each.reason is Reason.LEFT, "(" in each.detail, -each.ago))
    alike = (each.detail for each in accounts if each.reason is best.reason)
    detail = min(alike, key=lambda each: ("is gone" not in each, len(each)))  # a search behind NAT lists every way
    departed = Departed(str(best.peer_id), best.name, best.reason, detail, min(each.ago for each in accounts))
    every = sorted((card for each in accounts for card in each.cards), key=_recency)
    if not every:
        yield departed
    for card in {card.run_id: card for card in every}.values():
        yield replace(
            replace(departed, reason=Reason.DISCONNECTED, detail=card.fault, failed=True) if card.fault else departed,
            run_id=card.run_id,
            epoch=card.epoch,
            samples=card.own_samples,
            run_samples=card.samples,
            finished=card.finished,
            was_training=(card.present or bool(card.fault)) and not card.finished,
        )


def _recency(card: Card) -> tuple[bool, int, bool]:
    return not card.present, card.own_samples, card.finished


def _with_memory(told: list[Departed], earlier: Diagnosis, present: set[str], now: float) -> list[Departed]:
    """A trainer that was there at the last crawl is known to have been one, whatever the witnesses have of it."""
    age, in_runs = max(now - earlier.time, 0.0), {each.peer_id for each in told if each.run_id is not None}
    remembered = [replace(each, seconds_ago=each.seconds_ago + age) for each in earlier.departed]
    for run in earlier.runs:
        for peer in run.peers:
            done, silence = peer.condition is Condition.FINISHED, 0.0
            if peer.condition is Condition.FROZEN:
                silence = peer.condition_seconds or 0.0
            who = peer.peer_id, peer.name, Reason.UNRESPONSIVE, "it no longer answers", age + silence, run.run_id
            remembered.append(Departed(*who, peer.epoch, peer.samples, done, not done, run_samples=run.samples))
    plain = {each.peer_id: each for each in told if each.run_id is None}
    kept = [
        replace(each, reason=seen.reason, detail=seen.detail) if (seen := plain.get(each.peer_id)) else each
        for each in remembered
        if each.peer_id not in present and each.peer_id not in in_runs and each.seconds_ago < MEMORY_SECONDS
    ]
    covered = {each.peer_id for each in kept}
    return [*kept, *(each for each in told if each.peer_id not in covered)]


def _life_of(status: PeerStatus) -> _Life:
    contact, uptime = status.contact, status.process.uptime
    runs = frozenset(printable(each.prefix) for each in status.process.averagers if each.trainer)
    return _Life(str(contact.peer_id), printable(contact.name), runs, math.inf if uptime is None else uptime)


def _past_life(accounts: Sequence[Departure]) -> _Life:
    runs = frozenset(printable(card.run_id) for each in accounts for card in each.cards)
    began = max(each.ago + each.stayed for each in accounts)
    return _Life(str(accounts[0].peer_id), printable(accounts[0].name), runs, began)


def _find_successors(lost: Iterable[Departed], lives: Sequence[_Life]) -> list[Departed]:
    """Those that have one. They come the latest first, and each takes the first that began after it."""
    waiting: dict[tuple[str | None, str], list[_Life]] = {}
    for life in sorted(lives, key=lambda each: -each.began):
        for run_id, key in itertools.product(life.runs or [None], [life.peer_id, _without_pid(life.name)]):
            waiting.setdefault((run_id, key), []).append(life)
    back, taken = [], set()
    for each in lost:
        for life in (
            it for key in (each.peer_id, _without_pid(each.name)) for it in waiting.get((each.run_id, key), ())
        ):
            if life.began < each.seconds_ago and (each.run_id, life) not in taken:
                back.append(each)
                taken.add((each.run_id, life))
                break
    return back


def _without_pid(name: str) -> str:
    """The default name is HOSTNAME:PID."""
    return re.sub(r":\d+\Z", ":", name)


def _displaced(crawl: Crawl, remembered: set[str]) -> set[str]:
    """Rule 3."""
    answered = [visit.contact for visit in crawl.visits.values() if visit.status]
    names, addresses = {each.name for each in answered}, {it for each in answered for it in each.addresses}
    return {
        str(peer_id)
        for peer_id, visit in crawl.visits.items()
        if (visit.failure is DialFailure.WRONG_PEER and addresses.intersection(visit.addresses))
        or (visit.error and visit.contact.name in names and str(peer_id) not in remembered)
    }

"""Who has left: a peer that some witness has lost, that nobody hears, and that didn't answer the crawl."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from p2pavg.diagnose.crawl import Crawl
from p2pavg.diagnose.model import Departed, Diagnosis, ObservedActivity, defused
from p2pavg.errors import Reason
from p2pavg.net.identity import PeerID
from p2pavg.status.departures import MEMORY_SECONDS, SILENT_TIMEOUTS
from p2pavg.status.messages import Card, Departure

MAX_DEPARTED = 512


def list_departed(crawl: Crawl, earlier: Diagnosis | None) -> tuple[Departed, ...]:
    """The latest first. One that trained in several runs is listed for each."""
    statuses = [visit.status for visit in crawl.visits.values() if visit.status]
    there = [status.contact for status in statuses]
    for status in statuses:
        limit = SILENT_TIMEOUTS * status.peer_timeout
        there += [each.contact for each in status.neighbours if each.connected and each.silence <= limit]
    there += [visit.contact for visit in crawl.visits.values() if not visit.done]
    present = {(contact.peer_id, contact.incarnation) for contact in there}
    accounts: dict[tuple[PeerID, int], list[Departure]] = {}
    for each in (each for status in statuses for each in status.departures):
        if (each.peer_id, each.incarnation) not in present:
            accounts.setdefault((each.peer_id, each.incarnation), []).append(each)
    departed = [each for told in accounts.values() for each in _merge(told)]
    if earlier and statuses:
        departed = _with_memory(departed, earlier, {str(peer_id) for peer_id, _ in present}, crawl.wall_time)
    return defused(tuple(sorted(departed, key=lambda each: each.seconds_ago)[:MAX_DEPARTED]))


def _with_memory(told: list[Departed], earlier: Diagnosis, present: set[str], now: float) -> list[Departed]:
    """A trainer that was there at the last crawl is known to have been one, whatever the witnesses have of it."""
    age, in_runs = max(now - earlier.time, 0.0), {each.peer_id for each in told if each.run_id is not None}
    remembered = [replace(each, seconds_ago=each.seconds_ago + age) for each in earlier.departed]
    for run in earlier.runs:
        for peer in run.peers:
            done = peer.activity is ObservedActivity.FINISHED
            lost = Departed(peer.peer_id, peer.name, Reason.UNREACHABLE, "it no longer answers", age, run.run_id)
            remembered.append(
                replace(lost, epoch=peer.epoch, samples=run.samples, finished=done, was_training=not done)
            )
    plain = {each.peer_id: each for each in told if each.run_id is None}
    kept = [
        replace(each, reason=seen.reason, detail=seen.detail) if (seen := plain.get(each.peer_id)) else each
        for each in remembered
        if each.peer_id not in present and each.peer_id not in in_runs and each.seconds_ago < MEMORY_SECONDS
    ]
    covered = {each.peer_id for each in kept}
    return [*kept, *(each for each in told if each.peer_id not in covered)]


def _merge(accounts: Sequence[Departure]) -> Iterator[Departed]:
    """A goodbye settles it. Otherwise a witness that has dialled it since knows most, and quotes the error."""
    best = max(accounts, key=lambda each: (each.reason is Reason.LEFT, "(" in each.detail, -each.ago))
    departed = Departed(str(best.peer_id), best.name, best.reason, best.detail, min(each.ago for each in accounts))
    every = sorted((card for each in accounts for card in each.cards), key=_recency)
    if not every:
        yield departed
    for card in {card.run_id: card for card in every}.values():
        yield replace(
            replace(departed, reason=Reason.DISCONNECTED, detail=card.fault) if card.fault else departed,
            run_id=card.run_id,
            epoch=card.epoch,
            samples=card.samples,
            finished=card.finished,
            was_training=(card.present or bool(card.fault)) and not card.finished,
        )


def _recency(card: Card) -> tuple[int, bool, bool]:
    return card.epoch, not card.present, card.finished

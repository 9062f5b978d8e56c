"""Which members can't enter a group with the others, whenever it closes. Pure functions."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from p2pavg.errors import Reason
from p2pavg.matchmaking.candidates import repeat_offenders
from p2pavg.matchmaking.messages import MAX_GATHER_TOTAL
from p2pavg.matchmaking.report import Exclusion, Phase, exclude
from p2pavg.matchmaking.standing import Standing
from p2pavg.net.identity import PeerID


def without_old_blame(standing: Standing, live: Sequence[Standing]) -> Standing:
    """One that was cut off blames those who went on without it. They aren't regrouping, and must be awaited."""
    if (join := standing.join) is None or not join.comeback:
        return standing
    later = {mark.id: mark for each in live if (mark := each.applied) and mark.number >= join.aborted}
    seated = {mailbox for mark in later.values() for mailbox in mark.nonces}.intersection(join.comeback)
    if not seated:
        return standing
    moved_on = {each.member.contact.peer_id for each in live if each.member.mailbox in seated}
    # Each only once: as a repeat offender, it or another latecomer would sit out for as long as this step lasts.
    excluded = {each.peer_id: each for each in join.excluded if each.peer_id not in moved_on}
    return dataclasses.replace(standing, join=replace(join, comeback=(), excluded=tuple(excluded.values())))


def mismatches(live: Sequence[Standing]) -> dict[int, Exclusion]:
    """By mailbox, the members whose schema gives way: to the highest stake, the majority, more rounds, seniority."""
    camps: dict[bytes, list[Standing]] = {}
    refused = {}
    for each in live:
        if each.schema:
            camps.setdefault(each.schema.digest, []).append(each)
    if len(camps) > 1:
        model = max(camps.values(), key=_strength)[0]
        for odd in (each for camp in camps.values() if camp[0] is not model for each in camp):
            if odd.schema and model.schema:
                difference = odd.schema.first_difference(str(odd.member), model.schema, str(model.member))
                refused[odd.member.mailbox] = _mismatch(odd, difference)
    return refused


def _strength(camp: Sequence[Standing]) -> tuple[int, int, int]:
    stake = max(each.presence.stake if each.presence else 0 for each in camp)
    votes = sum(not each.refused for each in camp)  # one that has raised may stay alive for good, as in a notebook
    return stake, votes, max(each.applied.number if each.applied else 0 for each in camp)


def _mismatch(odd: Standing, detail: str) -> Exclusion:
    return exclude(odd.member.contact, Phase.MATCHMAKING, Reason.SCHEMA_MISMATCH, detail)


def unfit(live: Sequence[Standing]) -> dict[int, Exclusion]:
    """By mailbox, the joins to refuse at once."""
    joins = [each.join for each in live if each.join]
    offenders, refused = repeat_offenders(joins), {}
    last_named = {exclusion.peer_id: exclusion for join in joins for exclusion in join.excluded}
    holders: dict[PeerID, Standing] = {}
    for each in live:
        contact = each.member.contact
        if each.join is None:
            continue
        if each.join.comeback and contact.peer_id in offenders:  # a new step, or a restart, begins afresh
            refused[each.member.mailbox] = last_named[contact.peer_id]
        elif (holder := holders.setdefault(contact.peer_id, each)) is not each:
            detail = f"its identity is in use by {holder.member}"
            refused[each.member.mailbox] = exclude(contact, Phase.MATCHMAKING, Reason.UNREACHABLE, detail)
    return refused


def overweight(members: Sequence[Standing]) -> dict[int, Exclusion]:
    """By mailbox, the member with the most `gather` data, if the group's is more than one message can carry."""
    sizes = [len(each.join.gather) if each.join else 0 for each in members]
    if sum(sizes) <= MAX_GATHER_TOTAL:
        return {}
    member = members[sizes.index(max(sizes))].member
    detail = f"the group's gather data is over its limit of {MAX_GATHER_TOTAL} bytes, and its {max(sizes)} are the most"
    return {member.mailbox: exclude(member.contact, Phase.MATCHMAKING, Reason.SCHEMA_MISMATCH, detail)}

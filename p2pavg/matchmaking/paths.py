"""What routes mean to a group.

1. A member that can be dialled is the first choice for coordinator, then one whose router keeps ports.
2. A member behind NAT connects to the others ahead of a round, so that its join can tell which need a relay.
3. Shares go to those who need a relay for nobody, or else to those who need one least.
"""

from __future__ import annotations

from collections.abc import Sequence

from p2pavg.matchmaking.messages import Join, Member, Paths
from p2pavg.matchmaking.roster import Roster
from p2pavg.net.node import Node
from p2pavg.net.transport.channel import Route

MAX_MESH = 32  # members; in a larger roster the connections would cost more than the shares save
MAX_EXPLAINED = 3
TOLERANCE = 1.5  # where all need a relay, a small saving isn't worth leaving the whole work to a few


def remoteness(member: Member) -> int:
    ways = member.contact.ways
    return 0 if member.contact.dialable else 1 if ways and ways.keeps_ports else 2


def cheapest(joins: Sequence[tuple[Member, Join]], owners: Sequence[int]) -> list[int]:
    """A pair with an owner behind NAT counts as relayed until one of its ends says otherwise."""
    present = {member.mailbox for member, _ in joins}
    free, relayed = ({mailbox: set[int]() for mailbox in present} for _ in range(2))
    for member, join in joins:
        for partners, listed in ((free, join.paths.free), (relayed, join.paths.relayed)):
            for other in present.intersection(listed) - {member.mailbox}:
                partners[member.mailbox].add(other)
                partners[other].add(member.mailbox)

    def cost(owner: Member) -> int:
        mailbox = owner.mailbox
        return (
            len(relayed[mailbox])
            if owner.contact.dialable
            else len(present) - 1 - len(free[mailbox] - relayed[mailbox])
        )

    costs = {index: cost(joins[index][0]) for index in owners}
    least = min(costs.values(), default=0)
    return [index for index in owners if costs[index] <= TOLERANCE * least]


def describe(node: Node, roster: Roster) -> Paths:
    free, relayed = [], []
    for mailbox, entry in roster.entries.items():
        contact = entry.member.contact
        if (link := node.links.get((contact.peer_id, contact.incarnation))) is None or link.fault:
            continue
        if link.route is Route.RELAYED:
            relayed.append(mailbox)
        elif link.route and (contact.behind_nat or node.contact.behind_nat):
            free.append(mailbox)
    return Paths(tuple(free), tuple(relayed))


def keep_in_touch(node: Node, roster: Roster) -> None:
    own, entries = roster.own.member, roster.entries.values()
    if own.serves and own.contact.behind_nat and len(entries) <= MAX_MESH:
        # Where holes can't be punched it would only tie up circuits, unless there is nobody better to own the shares.
        if remoteness(own) < 2 or not any(each.member.serves and each.member.contact.dialable for each in entries):
            for entry in entries:
                roster.contact(entry)
    for entry in entries:
        if entry.peer and entry.peer is not roster.own and entry.member.contact.ways:
            node.link(entry.member.contact)  # a link that is down learns of new vias in no other way


def unreached(roster: Roster) -> list[str]:
    """Why members behind NAT that are in the roster can't be reached."""
    hidden = [peer for peer in roster.peers if peer.member.contact.behind_nat and peer.schema is None]
    whys = (peer.fault.detail if peer.fault else "there is no route to it yet" for peer in hidden)
    return [f"{peer.member} is behind NAT: {why}" for peer, why in zip(hidden, whys, strict=True)][:MAX_EXPLAINED]

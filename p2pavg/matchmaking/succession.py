"""Which coordinator this member follows.

1. It is the most senior member that serves and answers, whether or not it is stepping, among those who
   are easiest to reach (see `paths`).
2. A member in a round stays with that round's coordinator until it is lost, however senior a newcomer may be.
3. A coordinator that begins a new term counts as another one.
4. A member takes itself for the coordinator only once every senior one has had `request_timeout` to answer.
5. When its coordinator shuts down, a member that nobody needs rests for a moment before it turns to the next. A whole
   swarm that shuts down, the oldest first, would otherwise send n rosters of n members at each of n handovers.
6. A member that stands aside follows nobody.
"""

from __future__ import annotations

import logging
import math

from p2pavg.errors import Reason
from p2pavg.matchmaking import blame
from p2pavg.matchmaking.coordinator import Coordinator
from p2pavg.matchmaking.participant import Participant
from p2pavg.matchmaking.paths import remoteness
from p2pavg.matchmaking.peer import Peer
from p2pavg.matchmaking.report import Phase
from p2pavg.matchmaking.roster import SHUT_DOWN, Roster, RosterEntry
from p2pavg.net.node import Node

logger = logging.getLogger(__name__)

REST_SECONDS = 2.0


class Succession:
    def __init__(
        self, node: Node, roster: Roster, participant: Participant, coordinator: Coordinator, request_timeout: float
    ) -> None:
        self.followed: Peer | None = None
        self.undecided = True  # a senior member hasn't answered yet
        self._node, self._roster, self._participant, self._coordinator = node, roster, participant, coordinator
        self._request_timeout = request_timeout
        self._term = 0
        self._rest_until = -math.inf
        self._ranked: tuple[int, list[RosterEntry]] = -1, []  # as of that version of the roster

    @property
    def is_resting(self) -> bool:
        return self._node.pulse.now() < self._rest_until

    def term_of(self, peer: Peer) -> int:
        return self._coordinator.term if peer is self._roster.own else peer.lead.term if peer.lead else 0

    def follows(self, peer: Peer) -> bool:
        return peer is self.followed and self.term_of(peer) == self._term

    def choose(self, now: float, *, registered: bool) -> None:
        """`registered` is whether the roster has been read from the DHT."""
        old, roster, participant = self.followed, self._roster, self._participant
        loss = None if old is None else old.loss(self._node.peer_timeout)
        if old and roster.peer(old.member.mailbox) is not old:
            loss = roster.departed.get(old.member.mailbox, (None, SHUT_DOWN))[1]
        if old and not loss and self.follows(old) and not roster.own.fault:
            is_best = not self.undecided and any(entry.peer is old for entry in self._candidates()[:1])
            if participant.is_bound or is_best:
                return
        if self._is_needed():
            self._rest_until = -math.inf
        elif loss and loss.reason is Reason.LEFT:
            self._rest_until = now + REST_SECONDS
        self.undecided = not registered or self.is_resting
        new = None if self.is_resting or roster.own.fault else self._most_senior(now, None if loss else old)
        if new is old and (old is None or self.follows(old)):
            return
        self.followed, self._term = new, self.term_of(new) if new else 0
        logger.debug("%s now follows %s", roster.own.member, new and new.member)
        lost = None
        if old and (loss or (participant.is_bound and not roster.own.fault)):
            phase = Phase.ALLREDUCE if participant.round else Phase.MATCHMAKING
            lost = blame.lost_coordinator(old.member, loss, Phase.COMMIT if participant.ready else phase)
        participant.on_coordinator_change(lost)

    def _is_needed(self) -> bool:
        """Whether it steps or trains, or another member has turned to it."""
        own = self._roster.own
        others = (peer for peer in self._roster.peers if peer is not own and not peer.fault)
        called = ((peer.lead and peer.lead.leading) or (peer.status and peer.status.following) for peer in others)
        return self._participant.is_active or own.presence is not None or any(called)

    def _candidates(self) -> list[RosterEntry]:
        """The best first."""
        if self._ranked[0] != self._roster.version:
            serving = (entry for entry in self._roster.entries.values() if entry.member.serves)
            self._ranked = self._roster.version, sorted(serving, key=lambda entry: remoteness(entry.member))
        return self._ranked[1]

    def _most_senior(self, now: float, current: Peer | None) -> Peer | None:
        own, entries = self._roster.own, self._roster.entries.values()
        for entry in self._candidates():
            peer = self._roster.contact(entry)
            if peer.loss(self._node.peer_timeout):
                continue
            if peer.schema:
                return current if peer is own and self.undecided else peer
            self.undecided |= now - peer.contacted < self._request_timeout
            if now - peer.contacted < self._node.pulse.interval:  # most answer at once, which saves dialling the rest
                return current
        # A group of one needs no lanes, so a member that can't serve may still decide for itself.
        join = self._participant.join
        content = current is own or (join is not None and join.terms.min_size == 1)
        alone = all(entry.member.serves or entry.peer is own for entry in entries)
        return own if content and alone and self._participant.is_active and not self.undecided else None

"""The coordinator's part: it carries the decisions of `awaiting`, `blame` and `commit` to the members."""

from __future__ import annotations

import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence

import trio
from msgspec.structs import replace

from p2pavg.errors import Reason
from p2pavg.matchmaking import awaiting, blame, commit
from p2pavg.matchmaking.awaiting import Close, Wait
from p2pavg.matchmaking.commit import Outcome
from p2pavg.matchmaking.messages import (
    MAX_EXCLUSIONS,
    MAX_MEMBERS,
    MAX_ROUND_NUMBER,
    Join,
    JoinRefusal,
    LeftOut,
    Member,
    Packed,
    Plan,
    Round,
    RoundMark,
    Seat,
    Status,
    Verdict,
    Waiting,
)
from p2pavg.matchmaking.packing import pack
from p2pavg.matchmaking.peer import Peer
from p2pavg.matchmaking.report import Exclusion
from p2pavg.matchmaking.roster import Roster, RosterEntry
from p2pavg.matchmaking.standing import Standing, Witness
from p2pavg.net import wire
from p2pavg.net.link import Fault
from p2pavg.net.pulse import Pulse
from p2pavg.reminders import MAX_NAMED, listed

Planner = Callable[[Sequence[tuple[Member, Join]]], Plan]
UNEXPLAINED_SECONDS = 0.05
# Between two accounts of one wait, so that n arrivals don't cost n * n messages of n names.
UPDATE_SECONDS, SECONDS_PER_NAME = 0.25, 0.002
MAX_AWAITED = 32  # that an account names
_STRANGER = Fault(Reason.UNREACHABLE, "the coordinator doesn't know it")


class Coordinator:
    def __init__(self, roster: Roster, pulse: Pulse, peer_timeout: float, planner: Planner) -> None:
        self.term = 0
        self.applied_by_leavers: deque[bytes] = deque(maxlen=MAX_MEMBERS)
        self._roster, self._pulse, self._peer_timeout, self._planner = roster, pulse, peer_timeout, planner
        self._running: dict[bytes, tuple[Round, float]] = {}  # each with its start
        self._decided: deque[RoundMark] = deque(maxlen=MAX_MEMBERS)  # until every member has had its verdict
        self._led = -math.inf  # when this member was last the coordinator

    def new_term(self) -> None:
        """After a stall the members may have turned to another coordinator, so all that they said is void."""
        self.term += 1
        self._running.clear()

    def status_of(self, peer: Peer | None) -> Status | None:
        return peer.status if peer and peer.status and peer.status.term == self.term else None

    def has_work(self) -> bool:
        asking = (status.join or status.held for peer in self._roster.peers if (status := peer.status))
        return bool(self._running) or any(asking)

    def is_settled(self, last: RoundMark | None) -> bool:
        """Whether no live member still needs a verdict from here, on our own `last` round or on one that we ran."""
        return not self._running and not any(map(self._owes_verdict, filter(None, [last, *self._decided])))

    def _owes_verdict(self, mark: RoundMark) -> bool:
        witnesses = self._witnesses(mark.nonces)
        holding = (w.status and w.status.held and w.status.held.id == mark.id for w in witnesses.values() if not w.loss)
        return bool(commit.undecided(mark, witnesses)) or any(holding)

    def advance(self, followed: Peer | None) -> float:
        """Act on the latest statuses. Return when to be called again, at the latest."""
        while self._decided and not self._owes_verdict(self._decided[0]):
            self._decided.popleft()
        for round_, started in list(self._running.values()):
            self._judge(round_, self._pulse.now() - started)
        followers = [(p, s) for p in self._roster.peers if (s := self.status_of(p)) and s.following]
        if leading := followed is self._roster.own:
            self._led = trio.current_time()
        answers: dict[bytes, Outcome | str] = {}  # by round, for all who hold it
        for peer, status in followers:
            if held := status.held:
                if (answer := answers.get(held.id)) is None:
                    answer = answers[held.id] = self._recover(held, leading)
                nonce = status.nonce
                peer.post(Waiting(nonce, answer) if isinstance(answer, str) else Verdict(nonce, held.id, *answer))
            elif status.join and followed and not leading:
                self._redirect(peer, status, followed.member)
        keys = dict.fromkeys(s.bits for peer, s in followers if s.join and leading and s.nonce > peer.spent)
        return min((self._match(bits) for bits in keys), default=math.inf)

    def _witnesses(self, mailboxes: Iterable[int]) -> dict[int, Witness]:
        return {mailbox: self._witness(mailbox) for mailbox in mailboxes}

    def _witness(self, mailbox: int) -> Witness:
        if peer := self._roster.peer(mailbox):
            fading = peer.loss(blame.FADING * self._peer_timeout)
            return Witness(self.status_of(peer), fading and peer.loss(self._peer_timeout), fading)
        if mailbox in self._roster.entries:
            return Witness(None, None)
        return Witness(None, self._roster.departed[mailbox][1] if mailbox in self._roster.departed else _STRANGER)

    def _judge(self, round_: Round, age: float) -> None:
        mark = round_.mark
        if outcome := commit.judge(round_, self._witnesses(mark.nonces), age, self._peer_timeout):
            del self._running[round_.id]
            self._decided.append(mark)
            for mailbox, nonce in mark.nonces.items():
                if peer := self._roster.peer(mailbox):
                    peer.post(Verdict(nonce, round_.id, *outcome))

    def _recover(self, held: RoundMark, leading: bool) -> Outcome | str:
        """The verdict, or why there is none yet."""
        statuses = [each.status for each in self._roster.peers if each.status]
        applied = {*self.applied_by_leavers, *(round_id for each in statuses for round_id in each.recent)}
        witnesses = self._witnesses(held.nonces)
        outcome = commit.recover(held, witnesses, applied)
        if outcome and (leading or outcome.commit):
            return outcome
        awaited = listed(self._roster.entries[mailbox].member for mailbox in commit.undecided(held, witnesses))
        return wire.printable(f"the coordinator was lost, and {awaited or 'others'} may have heard its verdict")

    def _redirect(self, peer: Peer, status: Status, coordinator: Member) -> None:
        seconds = trio.current_time() - max(self._led, peer.status_since)
        if missing := blame.stranded(peer.member, coordinator, seconds, self._peer_timeout):
            peer.post(Waiting(status.nonce, missing.detail, missing=(missing,)))
        else:
            peer.post(Waiting(status.nonce, f"it is turning to a new coordinator, {coordinator}"))

    def _match(self, bits: str) -> float:
        """Close every group that one key can, and tell those who remain why they wait."""
        while True:
            now = trio.current_time()
            everyone = [entry for entry in self._roster.entries.values() if entry.peer and not entry.peer.fault]
            seated = {mailbox for round_, _ in self._running.values() for mailbox in round_.mark.nonces}
            live = [each for entry in everyone if (each := self._standing(entry, bits, entry.member.mailbox in seated))]
            live = [awaiting.review(each, now, self._roster.lease) for each in live]
            live = [blame.without_old_blame(each, live) for each in live]
            odd, unfit = blame.mismatches(live), blame.unfit(live)
            fit = [each for each in live if each.member.mailbox not in odd and each.member.mailbox not in unfit]
            self._refuse(live, unfit)
            decision: Close | Wait = Wait("the others' tensors differ")
            if any(each.join for each in fit):
                decision = awaiting.decide(fit, now, has_bits=bool(bits), registered=len(everyone))
            if isinstance(decision, Wait):
                until = min(decision.until, self._explain(fit, decision, odd.values(), now))
                if (final := blame.mismatches_stand_at(live, odd)) > now:
                    return min(until, final)
                self._refuse(live, odd)
                return until
            self._refuse(live, odd)
            if heavy := blame.overweight(decision.members):
                self._refuse(live, heavy)
            else:
                self._start(decision, [*unfit.values(), *blame.new_mismatches(live, odd)])
                if len(decision.members) == sum(each.join is not None for each in live):
                    return math.inf

    def _standing(self, entry: RosterEntry, bits: str, seated: bool) -> Standing | None:
        peer, status, mailbox = entry.peer, self.status_of(entry.peer), entry.member.mailbox
        if peer is None or (status and status.bits != bits):
            return None
        standing = Standing(entry.member, entry.added + self._pulse.lost, peer.schema, peer.presence)
        standing.applied = peer.status.applied if peer.status else None
        standing.fading = bool(peer.loss(blame.FADING * self._peer_timeout))
        standing.silent = standing.fading and bool(peer.loss(self._peer_timeout))
        if status:
            standing.nonce, standing.caller = status.nonce, status.caller
            standing.arrived, standing.passed_over = peer.status_since, status.nonce == peer.named
            standing.busy = seated or status.round_id is not None or status.held is not None
            if status.declined_at > (status.applied.nonces.get(mailbox, 0) if status.applied else 0):
                standing.gave_up, standing.resting = status.declined, status.nonce == status.declined_at + 1
            if status.join and status.following and status.nonce > peer.spent and not seated:
                standing.join = _on_our_clock(status.join, peer.to_our_clock)
        return standing

    def _answer(self, standing: Standing, answer: Round | JoinRefusal, packed: Round | Packed | None = None) -> None:
        """A join gets one."""
        peer = self._roster.contact(self._roster.entries[standing.member.mailbox])
        peer.spent = standing.nonce
        peer.post(answer, packed)

    def _refuse(self, live: Sequence[Standing], refusals: dict[int, Exclusion]) -> None:
        for each in live:
            if each.join and each.member.mailbox in refusals:
                self._answer(each, JoinRefusal(each.nonce, refusals[each.member.mailbox]))
                each.join = None

    def _explain(self, live: Sequence[Standing], wait: Wait, refused: Iterable[Exclusion], now: float) -> float:
        """Return when another member is to be told for the first time."""
        waiting = [(each, peer) for each in live if each.join and (peer := self._roster.peer(each.member.mailbox))]
        names = min(len(wait.absent), MAX_AWAITED) + min(len(live), MAX_NAMED)
        pause, until, due = UPDATE_SECONDS + SECONDS_PER_NAME * names * len(waiting), math.inf, []
        for each, peer in waiting:
            last = peer.posted(Waiting)
            if last and last.nonce == each.nonce:
                is_due = last.assembled != wait.assembled or now - peer.told >= pause
            elif not (is_due := wait.assembled or now >= _first_account_at(each)):
                until = min(until, _first_account_at(each))
            if is_due:
                due.append((each.nonce, peer))
        if due:
            others = [*refused, *self._losses(live, None)]
            reason = wire.printable("; ".join([wait.reason, *map(str, others[:MAX_NAMED])]))
            awaited = sorted(wait.absent, key=lambda each: not each.silent)[:MAX_AWAITED]
            missing = (*others, *map(blame.absence, awaited))[:MAX_EXCLUSIONS]
            for nonce, peer in due:
                account = Waiting(nonce, reason, wait.assembled, missing, wait.settling and not missing)
                if account != peer.posted(Waiting):
                    peer.told = now
                    peer.post(account, pack(account))
        return until

    def _losses(self, members: Sequence[Standing], previous: RoundMark | None) -> list[Exclusion]:
        """The dead among the members of the last round, and among those who had asked for this one."""
        marks = [previous] if previous else {m.id: m for each in members if (m := each.applied)}.values()
        wanted = [mailbox for mark in marks for mailbox in mark.nonces]
        wanted += [peer.member.mailbox for peer in self._roster.peers if peer.fault and self._has_open_join(peer)]
        return [loss for mailbox in dict.fromkeys(wanted) if (loss := self._roster.loss_of(mailbox))]

    def _has_open_join(self, peer: Peer) -> bool:
        return bool(peer.status and peer.status.join and peer.status.nonce > max(peer.spent, peer.named))

    def _start(self, group: Close, refused: Sequence[Exclusion]) -> None:
        joins = [(each.member, each.join) for each in group.members if each.join]
        causes = [*group.absent, *self._losses(group.members, group.previous), *refused]
        excluded = blame.left_out(group.members, causes)
        seats = tuple(Seat(e.member, e.nonce, e.join.weight, e.join.gather) for e in group.members if e.join)
        plan = self._planner(joins)
        earlier = [group.previous, *(each.applied for each in group.members)]
        number = min(1 + max((mark.number for mark in earlier if mark), default=0), MAX_ROUND_NUMBER)
        identity = [(s.member.contact.peer_id, s.member.contact.incarnation, s.member.mailbox, s.nonce) for s in seats]
        round_id = hashlib.sha256(wire.encode((identity, plan))).digest()[:16]
        parent = group.previous.id if group.previous else None
        round_ = Round(round_id, number, parent, seats, plan, excluded, group.too_few)
        self._running[round_id] = round_, self._pulse.now()
        packed = pack(round_)
        for each in group.members:
            self._answer(each, round_, packed)
        by_peer = {each.peer_id: each for each in excluded}
        for peer in self._roster.peers:
            if exclusion := by_peer.get(peer.member.contact.peer_id):
                if exclusion.reason is not Reason.LEFT:  # which it knows, and needs no warning of
                    peer.post(LeftOut(number, exclusion))
                if peer.status:
                    peer.named = peer.status.nonce


def _first_account_at(standing: Standing) -> float:
    """Most joins are answered before they need one. But a step that times out has to know why."""
    deadline = standing.join.deadline if standing.join and standing.join.deadline is not None else math.inf
    return min(standing.arrived + UNEXPLAINED_SECONDS, deadline - UNEXPLAINED_SECONDS)


def _on_our_clock(join: Join, offset: float) -> Join:
    times = {name: getattr(join, name) for name in ("since", "deadline", "scheduled", "triggered")}
    return replace(join, **{name: time + offset for name, time in times.items() if time is not None})

"""The butterfly all-reduce: every member sends each owner its part, and stages the means that come back.

It never writes to the tensors. Applying the staged mean is the commit's business.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from p2pavg import _native
from p2pavg.allreduce.carrier import Carrier
from p2pavg.allreduce.contributor import Contributor
from p2pavg.allreduce.meter import Bandwidth, burst_bytes
from p2pavg.allreduce.owner import Owner, Reception
from p2pavg.allreduce.sealing import Sealer
from p2pavg.allreduce.tensors.payload import Payload
from p2pavg.allreduce.transfer import Opening, Seating, Strip, Traffic, choose_sizes, cut_strips
from p2pavg.matchmaking.blame import FailedLanes, Timeouts
from p2pavg.matchmaking.messages import Member, Round
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.tasks import open_tasks
from p2pavg.net.transport.channel import Channel

LEAD_SECONDS = 0.06  # of this member's link: how much of its parts may be on their way, with no mean back yet
LEAD_ROUND_TRIPS = 1.5  # on long links, where this is more
LONGEST_HOLD = 0.25  # of one batch, for the sake of that


def _allocate(size: int) -> memoryview:
    """Pages that are never written cost no memory. numpy asks for huge ones, which make loans a quarter cheaper."""
    return memoryview(np.empty(size, np.uint8).data)


class Scratch:
    """Where a round's mean is staged, and where its lanes' buffers come from.

    It is kept, since fresh pages cost more than what is done in them. Rounds over different payloads share it, so it
    has the size of the largest.
    """

    def __init__(self) -> None:
        self._mean = self._buffers = _allocate(0)
        self._payload: Payload | None = None

    def lay_out(self, payload: Payload) -> memoryview:
        """The room for this payload's mean. All that was handed out before is void."""
        if self._payload is not None and self._payload is not payload:
            self._payload.release()
        self._payload, size = payload, payload.offsets[-1]
        if size > len(self._mean):
            self._mean = _allocate(size)
        return self._mean[:size]

    def buffers(self, size: int) -> memoryview:
        """The room for a round's windows and sealed frames."""
        if size > len(self._buffers):
            self._buffers = _allocate(size)
        return self._buffers[:size]


class Exchange:
    """One member's part in one round: a plan and tensors in; the staged mean, or an accusation, out.

    Its mean stays staged until the next is made.
    """

    def __init__(self, butterfly: Butterfly, seating: Seating, payload: Payload, traffic: Traffic) -> None:
        self._butterfly, self._node = butterfly, butterfly.node
        self._seating, self._payload, self._traffic = seating, payload, traffic
        self.mean = butterfly.scratch.lay_out(payload)
        self._owners: dict[int, Owner] = {}  # by strip, while it runs
        self._contributors: list[Contributor] = []
        self.silences: dict[int, float] = {}  # of the owners, by mailbox, when it ended

    async def run(self, on_staged: Callable[[], None]) -> None:
        """Stage the mean, call `on_staged`, and serve the others until cancelled. Raises ExchangeError."""
        seating, carrier = self._seating, self._assign_strips()
        contacts = [seat.member.contact for seat in seating.round.seats]
        seats = {(contact.peer_id, contact.incarnation): index for index, contact in enumerate(contacts)}

        async def admit(link: Link, lane: Channel, opening: Opening, sealer: Sealer) -> bool:
            seat, owner = seats.get((link.contact.peer_id, link.contact.incarnation)), self._owners.get(opening.strip)
            return seat is not None and owner is not None and await owner.serve(seat, lane, opening, sealer)

        def report() -> None:
            on_staged()
            up, down = carrier.rates()
            butterfly.bandwidth.record(up if seating.auxiliary or seating.contributes else 0, down)
            butterfly.uplink, butterfly.is_new = carrier.flow.shown_rate or butterfly.uplink, False

        butterfly = self._butterfly
        async with open_tasks() as tasks:
            try:
                with butterfly.reception.admitting(seating.round.id, admit, tasks):
                    for owner in self._owners.values():
                        tasks.start_soon(owner.run)
                    for contributor in self._contributors:
                        tasks.start_soon(contributor.run)
                    await carrier.run(tasks, report, is_brief=butterfly.bandwidth.is_brief(len(self.mean)))
            finally:
                by_silence = sorted(self._contributors, key=lambda each: each.silence)
                self.silences = {seating.member(each.owner).mailbox: each.silence for each in by_silence}
                self._owners, self._contributors = {}, []

    def progress(self) -> tuple[int, list[Member]]:
        """How many bytes of the mean are missing, and whose data is awaited."""
        owners = self._owners.values()
        awaited = [seat for owner in owners for seat in owner.awaited]
        awaited = awaited or [each.owner for each in self._contributors if each.remaining]
        missing = sum(owner.remaining for owner in owners) + sum(each.remaining for each in self._contributors)
        return missing, [self._seating.member(seat) for seat in dict.fromkeys(awaited)]

    def _assign_strips(self) -> Carrier:
        node, seating = self._node, self._seating
        strips = cut_strips(seating.round.plan, self._payload.offsets, seating.sizes.frame)
        strips = [strip for strip in strips if strip.owner == seating.seat or not seating.auxiliary]
        carrier = Carrier(node, seating.round, self._make_flow(strips), self._traffic)
        for strip in strips:
            if strip.owner == seating.seat:
                self._owners[strip.number] = Owner(node, seating, carrier, strip)
            else:
                self._contributors.append(Contributor(node, seating, carrier, strip))
        return carrier

    def _lead_seconds(self, strips: list[Strip]) -> float:
        """On a long link CUBIC needs a lead too: a lane that meets a queue in its slow start stays slow."""
        seating = self._seating
        if seating.round.plan.near:
            return LEAD_SECONDS
        if not self._node.env.yields_to_loss:
            return math.inf
        owners = {strip.owner for strip in strips} - {seating.seat}
        rtt = max((self._node.link(seating.member(each).contact).least_rtt for each in owners), default=0.0)
        return max(LEAD_SECONDS, LEAD_ROUND_TRIPS * rtt)

    def _make_flow(self, strips: list[Strip]) -> _native.Flow:
        seating, round_, plan = self._seating, self._seating.round, self._seating.round.plan
        rate = self._butterfly.bandwidth.estimate
        parts_bytes = len(self.mean) * (1 - plan.parts[seating.seat] / sum(plan.parts))
        return _native.Flow(
            self._payload.kernels(with_tensors=seating.contributes),
            self.mean,
            self._butterfly.scratch.buffers,
            round_id=round_.id,
            seat=seating.seat,
            weights=[seat.weight for seat in round_.seats],
            strips=[(strip.number, strip.owner, strip.cuts) for strip in strips],
            frame_bytes=seating.sizes.frame,
            window_bytes=seating.sizes.window,
            keepalive=seating.timeouts.keepalive,
            lead=rate * self._lead_seconds(strips) / parts_bytes if rate and parts_bytes else math.inf,
            hold=min(LONGEST_HOLD, seating.timeouts.sender / 10, seating.timeouts.reducer / 20),
            # A member with no share is likely the one whose link sets the pace, and a burst would cost everybody time.
            burst=burst_bytes(round_.number) if plan.parts[seating.seat] else 0,
            uplink=None if plan.near else self._butterfly.uplink,
        )


class Butterfly:
    """What a member keeps from one round to the next. Its exchanges run one at a time."""

    def __init__(self, node: Node, timeouts: Timeouts, *, auxiliary: bool) -> None:
        self.node, self.timeouts, self._auxiliary = node, timeouts, auxiliary
        self.bandwidth, self.failed_lanes = Bandwidth(), FailedLanes(node.peer_id, timeouts)
        self.uplink = 0.0  # bytes a second, as the last round on long links showed it
        self.is_new = True  # until it has staged a mean
        self.scratch, self.reception = Scratch(), Reception(node, timeouts.keepalive)

    @contextmanager
    def listening(self, mailbox: int) -> Iterator[None]:
        self.node.lanes.handlers[mailbox] = self.reception.on_lane
        try:
            yield
        finally:
            del self.node.lanes.handlers[mailbox]

    def exchange(self, round_: Round, seat: int, payload: Payload, traffic: Traffic) -> Exchange:
        """Each round may have another payload. They share one staging buffer, so the last round's mean is void."""
        seating = Seating(round_, seat, self._auxiliary, self.timeouts, choose_sizes(round_.plan))
        return Exchange(self, seating, payload, traffic)

"""One member's part in one round: a plan and tensors in; the staged mean, or the peer at fault, out.

It never writes to the tensors. Applying the staged mean is the commit's business.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import trio

from p2pavg import _native
from p2pavg.allreduce.carrier import Carrier
from p2pavg.allreduce.contributor import Contributor
from p2pavg.allreduce.meter import Bandwidth, burst_bytes
from p2pavg.allreduce.owner import Owner
from p2pavg.allreduce.reception import Reception
from p2pavg.allreduce.shares import Strip, cut_strips
from p2pavg.allreduce.staging import Scratch
from p2pavg.allreduce.tensors.payload import Payload
from p2pavg.allreduce.transfer import Opening, Seating, Traffic
from p2pavg.matchmaking.messages import Member
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.tasks import open_tasks
from p2pavg.net.transport.channel import Channel

LEAD_SECONDS = 0.06  # of this member's link: how much of its parts may be on their way, with no mean back yet
LEAD_ROUND_TRIPS = 1.5  # on long links, where this is more
LONGEST_HOLD = 0.25  # of one batch, for the sake of that


class Exchange:
    """`Butterfly.exchange` makes one. Its mean stays staged until the next is made."""

    def __init__(
        self,
        node: Node,
        seating: Seating,
        payload: Payload,
        traffic: Traffic,
        scratch: Scratch,
        reception: Reception,
        bandwidth: Bandwidth,
    ) -> None:
        self._node, self._seating, self._payload, self._traffic = node, seating, payload, traffic
        self._scratch, self._reception, self._bandwidth = scratch, reception, bandwidth
        self.mean = scratch.lay_out(payload)
        self._owners: dict[int, Owner] = {}  # by strip, while it runs
        self._contributors: list[Contributor] = []
        self._silences: dict[int, float] = {}  # of the owners, by mailbox, when it ended

    async def run(self, on_staged: Callable[[], None]) -> None:
        """Stage the mean, call `on_staged`, and serve the others until cancelled. Raises ExchangeError."""
        seating, carrier = self._seating, self._assign_strips()
        contacts = [seat.member.contact for seat in seating.round.seats]
        seats = {(contact.peer_id, contact.incarnation): index for index, contact in enumerate(contacts)}

        async def admit(link: Link, lane: Channel, opening: Opening) -> bool:
            seat, owner = seats.get((link.contact.peer_id, link.contact.incarnation)), self._owners.get(opening.strip)
            return seat is not None and owner is not None and await owner.serve(seat, lane, opening)

        async with carrier.running() as serving:
            try:
                with self._reception.admitting(seating.round.id, admit, serving):
                    async with open_tasks(wait=True) as working:
                        for owner in self._owners.values():
                            working.start_soon(owner.run)
                        for contributor in self._contributors:
                            working.start_soon(contributor.run)
                    on_staged()
                    up, down = carrier.rates()
                    self._bandwidth.record(up if seating.auxiliary or seating.contributes else 0, down)
                    await trio.sleep_forever()
            finally:
                by_silence = sorted(self._contributors, key=lambda each: each.silence)
                self._silences = {seating.member(each.owner).mailbox: each.silence for each in by_silence}
                self._owners, self._contributors = {}, []

    def progress(self) -> tuple[int, list[Member]]:
        """How many bytes of the mean are missing, and whose data is awaited."""
        owners = self._owners.values()
        awaited = [seat for owner in owners for seat in owner.awaited]
        awaited = awaited or [each.owner for each in self._contributors if each.remaining]
        missing = sum(owner.remaining for owner in owners) + sum(each.remaining for each in self._contributors)
        return missing, [self._seating.member(seat) for seat in dict.fromkeys(awaited)]

    def out_of_reach(self, accused: int | None) -> list[int]:
        """The mailboxes that should own no share after a lane failed. One that this member accused may be fine."""
        timeouts = self._seating.timeouts
        silent = [mailbox for mailbox, seconds in self._silences.items() if seconds > timeouts.reducer / 2]
        lively = min(3 * timeouts.keepalive, timeouts.sender / 2)
        if accused is None or self._silences.get(accused, lively) < lively:
            return silent
        return [*silent, accused]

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
        seating = self._seating
        if seating.round.plan.near:
            return LEAD_SECONDS
        if not self._node.env.yields_to_loss:
            return math.inf  # BBR paces itself, and on a long path it needs all the window that it can get
        owners = {strip.owner for strip in strips} - {seating.seat}
        rtt = max((self._node.link(seating.member(each).contact).least_rtt for each in owners), default=0.0)
        return max(LEAD_SECONDS, LEAD_ROUND_TRIPS * rtt)

    def _make_flow(self, strips: list[Strip]) -> _native.Flow:
        seating, round_, plan = self._seating, self._seating.round, self._seating.round.plan
        rate = self._bandwidth.estimate
        parts_bytes = len(self.mean) * (1 - plan.parts[seating.seat] / sum(plan.parts))
        return _native.Flow(
            self._payload.kernels(with_tensors=seating.contributes),
            self.mean,
            self._scratch.buffers,
            round_id=round_.id,
            seat=seating.seat,
            weights=[seat.weight for seat in round_.seats],
            strips=[(strip.number, strip.owner, strip.cuts) for strip in strips],
            frame_bytes=seating.sizes.frame,
            window_bytes=seating.sizes.window,
            keepalive=seating.timeouts.keepalive,
            lead=rate * self._lead_seconds(strips) / parts_bytes if rate and parts_bytes else math.inf,
            hold=min(LONGEST_HOLD, seating.timeouts.sender / 10),
            # A member with no share is likely the one whose link sets the pace, and a burst would cost everybody time.
            burst=burst_bytes(round_.number) if plan.parts[seating.seat] else 0,
        )

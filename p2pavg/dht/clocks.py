"""Moves expiration times from a peer's clock to ours.

Records cross the wire on their sender's clock, beside its reading of that clock. The reading less ours is the *lead*:
the offset between the clocks, less the time that the message took. A message that lay 40 s in a frozen process's
socket must not pass for one from a slow clock, so only a round trip is trusted to tell the two apart.
"""

from __future__ import annotations

from typing import NamedTuple

import trio
from msgspec.structs import replace

from p2pavg.dht.messages import CLOCK, Record
from p2pavg.net.link import Link
from p2pavg.net.node import Node

SAME_CLOCK = 1.0  # clocks this close are taken to agree, so that expiration times come back exactly


class Skew(NamedTuple):
    lead: float
    offset: float

    @classmethod
    def of_answer(cls, lead: float, round_trip: float) -> Skew:
        agree = lead <= SAME_CLOCK and lead + round_trip >= -SAME_CLOCK
        return cls(lead, 0.0 if agree else lead + round_trip / 2)

    def localize(self, record: Record) -> Record:
        # A lease keeps its remaining lifetime however small the offset is, unless the message was slow.
        shift = self.lead if record.seal and abs(self.lead - self.offset) <= SAME_CLOCK else self.offset
        return replace(record, expiration=record.expiration - shift) if shift else record


async def skew_of_request(node: Node, link: Link, wall_time: float) -> Skew:
    """Raises NetworkError if the sender's clock has to be read and can't be."""
    lead = wall_time - node.env.wall_time()
    if abs(lead) <= SAME_CLOCK:
        return Skew(lead, 0.0)
    if abs(lead - link.clock_offset) <= SAME_CLOCK < abs(link.clock_offset):
        return Skew(lead, lead)
    began = trio.current_time()
    reading = await node.call(link.contact, CLOCK, True, node.dialler.timeout)
    link.on_clock_read(Skew.of_answer(reading.wall_time - node.env.wall_time(), trio.current_time() - began).offset)
    return Skew(lead, link.clock_offset)

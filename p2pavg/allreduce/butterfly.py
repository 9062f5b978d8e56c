"""The butterfly all-reduce: every member sends each owner its part, and stages the means that come back.

This is what a member keeps from one round to the next. Each round is an `Exchange`, and they run one at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from p2pavg.allreduce.exchange import Exchange
from p2pavg.allreduce.meter import Bandwidth
from p2pavg.allreduce.reception import Reception
from p2pavg.allreduce.shares import choose_sizes
from p2pavg.allreduce.staging import Scratch
from p2pavg.allreduce.tensors.payload import Payload
from p2pavg.allreduce.transfer import Seating, Timeouts, Traffic
from p2pavg.matchmaking.messages import Round
from p2pavg.net.node import Node


class Butterfly:
    def __init__(self, node: Node, timeouts: Timeouts, *, auxiliary: bool) -> None:
        self.bandwidth = Bandwidth()
        self._node, self._timeouts, self._auxiliary = node, timeouts, auxiliary
        self._scratch, self._reception = Scratch(), Reception(node, timeouts.keepalive)

    @contextmanager
    def listening(self, mailbox: int) -> Iterator[None]:
        self._node.lanes.handlers[mailbox] = self._reception.on_lane
        try:
            yield
        finally:
            del self._node.lanes.handlers[mailbox]

    def exchange(self, round_: Round, seat: int, payload: Payload, traffic: Traffic) -> Exchange:
        """Each round may have another payload. They share one staging buffer, so the last round's mean is void."""
        seating = Seating(round_, seat, self._auxiliary, self._timeouts, choose_sizes(round_.plan))
        return Exchange(self._node, seating, payload, traffic, self._scratch, self._reception, self.bandwidth)

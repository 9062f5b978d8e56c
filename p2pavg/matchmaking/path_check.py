"""Tries whether this member's own path drops large packets, as one with a wrong MTU does (`blame`, rule 4).

Such a member passes every handshake and heartbeat, and stalls every round that it is in or coordinates. It sends a few
kilobytes each way to other peers, one after another. While it stands aside it keeps trying.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable

import trio

from p2pavg.matchmaking import blame
from p2pavg.net import wire
from p2pavg.net.node import Node
from p2pavg.net.tasks import Signal
from p2pavg.net.wire import Contact
from p2pavg.reminders import listed
from p2pavg.status.link_probe import passes_large_packets

logger = logging.getLogger(__name__)

MOST_ASKED = 8


class PathCheck:
    def __init__(self, node: Node, known: Callable[[], Iterable[Contact]], on_change: Callable[[str], None]) -> None:
        """`on_change` is given the reason to stand aside, or nothing once there is none."""
        self._node, self._known, self._on_change = node, known, on_change
        self._suspected = self._broken = False
        self._wake = Signal()

    def suspect(self) -> None:
        self._suspected = True
        self._wake.notify()

    async def run(self) -> None:
        while True:
            while not (self._suspected or self._broken):
                await self._wake.wait()
            self._suspected = False
            passed, failed = await self._try_witnesses()
            broken = blame.stands_aside(passed, len(failed), aside=self._broken)
            if broken != self._broken:
                self._broken = broken
                self._announce(failed)
            await trio.sleep(self._node.peer_timeout / (1 if broken else 2))

    async def _try_witnesses(self) -> tuple[int, list[Contact]]:
        node = self._node
        known = {each.peer_id: each for each in self._known() if each.listens and each.peer_id != node.peer_id}
        passed, failed = 0, []
        for contact in sorted(node.env.rng.sample(list(known.values()), len(known)), key=self._effort)[:MOST_ASKED]:
            if (passes := await passes_large_packets(node, contact)) is False:
                failed.append(contact)
            passed += bool(passes)
            if blame.has_tried_enough(passed, len(failed), aside=self._broken):
                break
        return passed, failed

    def _effort(self, contact: Contact) -> tuple[bool, bool]:
        """Dials to the dead would hold the answer up."""
        return self._node.connected(contact.peer_id) is None, not contact.dialable

    def _announce(self, failed: list[Contact]) -> None:
        why = wire.printable(
            f"its path drops large packets: small ones reach {listed(failed)}, and a few kilobytes don't. It stands "
            "aside until they do. Lower the MTU of its interface or tunnel, or set net.ipv4.tcp_mtu_probing=1"
        )
        if self._broken:
            logger.warning("This peer is left out, since %s", why)
        else:
            logger.warning("This peer's path no longer drops large packets, and it takes part again")
        self._on_change(why if self._broken else "")

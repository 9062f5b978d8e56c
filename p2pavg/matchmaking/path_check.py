"""Tries whether this member's own path drops large packets, as one with a wrong MTU does (`blame`, rule 4).

Such a member passes every handshake and heartbeat, and stalls every round that it is in or coordinates. It has a few
other peers echo some kilobytes. While it stands aside it keeps trying.

A saturated link also delays and loses large packets, but not all, and not for good. So:

1. A path has failed only once none of `TRIES` echoes has come, each asked for on a connection of its own.
2. After each, which needs one round trip, it waits at least as long as the four small ones just before it took. Some
   routers let small packets skip the queue, so all the waits together are also about half of `peer_timeout` or more.
3. Where small packets fail too, nothing is known.

Such a path also costs a member its contacts and its routes. So it remembers the witnesses that it has failed with, and
takes a check in which none answers for no news, as long as one of those is still connected.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable

import trio

from p2pavg.errors import NetworkError
from p2pavg.matchmaking import blame
from p2pavg.net import wire
from p2pavg.net.identity import PeerID
from p2pavg.net.node import Node
from p2pavg.net.tasks import Signal, open_tasks
from p2pavg.net.transport.channel import Channel
from p2pavg.net.transport.handshake import Purpose
from p2pavg.net.wire import Contact
from p2pavg.reminders import listed
from p2pavg.status.link_probe import read_answer
from p2pavg.status.messages import ECHO_BYTES, Echo

logger = logging.getLogger(__name__)

MOST_ASKED = 8
TRIES = 3
WAIT_TIMEOUTS, LONGEST_WAIT = 1 / 6, 5.0  # after each try, in `peer_timeout`s and in seconds


async def passes_large_packets(node: Node, contact: Contact) -> bool | None:
    """Both ways. None if it can't be told: the peer doesn't answer at all, or is on this very host."""
    pulse, ended, passed = node.pulse, trio.Event(), None

    async def await_echo(channel: Channel) -> None:
        nonlocal passed
        with contextlib.suppress(NetworkError):
            await channel.write(bytes(ECHO_BYTES))
            await channel.read(ECHO_BYTES)
            passed = True
        ended.set()

    with contextlib.ExitStack() as channels, contextlib.suppress(NetworkError):
        async with open_tasks() as tasks:
            for _ in range(TRIES):
                began = pulse.now()
                if (channel := await _ask_for_echo(node, contact, channels)) is None:
                    break
                tasks.start_soon(await_echo, channel)
                with pulse.patience(max(pulse.now() - began, min(WAIT_TIMEOUTS * node.peer_timeout, LONGEST_WAIT))):
                    await ended.wait()
                    break
            else:
                return False
    return passed


async def _ask_for_echo(node: Node, contact: Contact, channels: contextlib.ExitStack) -> Channel | None:
    """With small packets only. Raises NetworkError."""
    link = node.link(contact)
    dial = functools.partial(node.routes.open, link)
    if contact.dialable:
        dial = functools.partial(node.dialler.race, link.addresses, contact.peer_id)
    with node.pulse.patience(node.peer_timeout):
        channel = channels.enter_context(contextlib.closing((await dial(Purpose.OBSERVE)).channel))
        if channel.stream.remote_ip not in node.env.local_ips():
            await channel.send(wire.encode(Echo()))
            await read_answer(channel)
            return channel
    return None


class PathCheck:
    def __init__(self, node: Node, known: Callable[[], Iterable[Contact]], on_change: Callable[[str], None]) -> None:
        """`on_change` is given the reason to stand aside, or nothing once there is none."""
        self._node, self._known, self._on_change = node, known, on_change
        self._suspected = self._broken = False
        self._witnesses: dict[PeerID, Contact] = {}  # the latest last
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
            self._remember(failed)
            is_news = passed or failed or not any(map(self._node.connected, self._witnesses))
            if is_news and (broken := blame.stands_aside(passed, len(failed), aside=self._broken)) != self._broken:
                self._broken = broken
                self._announce(failed)
            await trio.sleep(self._node.peer_timeout / (1 if self._broken else 2))

    def _remember(self, failed: list[Contact]) -> None:
        older = (each for each in self._witnesses.values() if each not in failed)
        self._witnesses = {each.peer_id: each for each in [*older, *failed][-MOST_ASKED:]}

    async def _try_witnesses(self) -> tuple[int, list[Contact]]:
        node = self._node
        others = (each for each in self._known() if each.listens and each.peer_id != node.peer_id)
        known = self._witnesses | {each.peer_id: each for each in others}
        unasked = iter(sorted(node.env.rng.sample(list(known.values()), len(known)), key=self._effort)[:MOST_ASKED])
        passed, failed = 0, []

        async def ask() -> None:
            nonlocal passed
            for contact in unasked:
                if (passes := await passes_large_packets(node, contact)) is False:
                    failed.append(contact)
                passed += bool(passes)
                if blame.has_tried_enough(passed, len(failed), aside=self._broken):
                    tasks.cancel_scope.cancel()
                if passes is not None:
                    return

        async with open_tasks(wait=True) as tasks:
            for _ in range(blame.MOST_WITNESSES):
                tasks.start_soon(ask)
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

"""Which of a run's lineages is read from outside it, and who holds that. A reader is in no roster, so nobody awaits it.

1. Each member's offer says which lineage it would serve, and whether it knows of one that is ahead.
2. The one to read leads among the members that aren't behind. So a hung or benched peer's state is never read, even if
   that peer is the only one to answer.
3. While there is no such member, all are asked again, until the time is up.

`p2pavg.state.choice` says which of its holders donate.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

import trio

from p2pavg.dht.kademlia import Kademlia
from p2pavg.errors import P2PAvgError, ProtocolError
from p2pavg.matchmaking.roster import read_members
from p2pavg.net import wire
from p2pavg.net.tasks import open_tasks
from p2pavg.net.wire import Contact
from p2pavg.reminders import listed, remind
from p2pavg.run.lineage import Lineage, leading
from p2pavg.run.peers import Peers
from p2pavg.state.download import NoStateError, gather_offers
from p2pavg.state.messages import Offer

T = TypeVar("T")
logger = logging.getLogger(__name__)

ASK_SECONDS = 0.5  # between two askings
STRAGGLER_SECONDS = 1.0  # how long the others have to answer, once a member that could be the donor has


class Served(wire.Message, frozen=True):
    """The note in a trainer's offer."""

    lineage: Lineage
    is_behind: bool


class NotServedError(P2PAvgError):
    """Nobody serves a run's state."""


def make_offer(landed: Lineage | None, announced: Lineage | None, others: Peers) -> Offer:
    """A trainer's. A snapshot would be of `landed`, and `announced` also has the round that it holds."""
    if not (landed and announced and announced.has_donor):
        return Offer()
    is_behind = not others.complete or others.ahead_of(announced) is not None
    return Offer(0.0, wire.encode(Served(landed, is_behind)))


def read_offer(offer: Offer) -> Lineage | str:
    """The lineage that a reader may take from that member, or why there is none."""
    if offer.priority is None:
        return "it has yet to take a step, or shares no state"
    try:
        served = wire.decode(offer.note, Served)
    except ProtocolError:
        return "it is not an optimizer"
    return "it is behind the others" if served.is_behind else served.lineage


def find_leaders(offers: Mapping[Contact, Offer]) -> dict[Contact, Lineage]:
    """The holders of the lineage to read."""
    served = {contact: each for contact, offer in offers.items() if isinstance(each := read_offer(offer), Lineage)}
    best = leading(served.values())
    return {contact: lineage for contact, lineage in served.items() if best and lineage.head == best.head}


class RunReader:
    """Its methods run on the network thread. `timeout` bounds each wait for a donor, and not a download that moves."""

    def __init__(self, dht: Kademlia, run_id: str, timeout: float) -> None:
        self._dht, self._node, self._run_id, self._timeout = dht, dht.node, run_id, timeout
        self._excuses: dict[Contact, str] = {}

    async def find(self) -> Lineage:
        """The lineage that a download would have now. Raises NotServedError."""
        return next(iter((await self._find(trio.current_time() + self._timeout)).values()))

    async def read(self, download: Callable[[list[Contact]], Awaitable[T]]) -> T:
        """`download` is given the holders. Raises NotServedError, or its NoStateError."""
        deadline = trio.current_time() + self._timeout
        leaders = await self._find(deadline)
        while True:
            try:
                return await download(list(leaders))
            except NoStateError:  # they may have died, and then others lead
                await trio.sleep(ASK_SECONDS)
                failed = leaders
                leaders = await self._find(max(deadline, trio.current_time() + self._node.peer_timeout))
                if trio.current_time() >= deadline and leaders.keys() & failed.keys():
                    raise

    async def _find(self, deadline: float) -> dict[Contact, Lineage]:
        async with open_tasks() as tasks:
            tasks.start_soon(remind, lambda: logger.warning("Waiting for run %r: %s", self._run_id, self._explain()))
            while not (leaders := find_leaders(await self._ask_all(deadline))) and trio.current_time() < deadline:
                await trio.sleep_until(min(trio.current_time() + ASK_SECONDS, deadline))
            if leaders:
                return leaders
        raise NotServedError(f"nobody has served the run {self._run_id!r} for {self._timeout:g} s: {self._explain()}")

    def _explain(self) -> str:
        causes = listed((f"{contact}: {why}" for contact, why in self._excuses.items()), "; ")
        return causes or "no peer of this network has that run_id. `p2pavg diagnose` lists the runs"

    async def _ask_all(self, deadline: float) -> dict[Contact, Offer]:
        def wait_after(offer: Offer) -> float:
            return STRAGGLER_SECONDS if isinstance(read_offer(offer), Lineage) else math.inf

        members = {each.contact.peer_id: each.contact for each, _ in await read_members(self._dht, self._run_id)}
        self._excuses = {each: self._excuses.get(each, "it doesn't answer") for each in members.values()}
        timeout = min(max(deadline - trio.current_time(), STRAGGLER_SECONDS), self._node.peer_timeout)
        offers, errors = await gather_offers(self._node, self._run_id, members.values(), timeout, wait_after)
        self._excuses |= errors | {contact: str(read_offer(offer)) for contact, offer in offers.items()}
        return offers

"""Reads a run's shared weights from outside it. A reader is in no roster, so nobody waits for it.

1. It asks every member which lineage it would serve, and whether it knows of one that is ahead.
2. It downloads from those with the leading lineage among the members that aren't behind. So a hung or benched peer is
   never the donor, even if it is the only one to answer.
3. While there is no such member, it asks again, until its time is up.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
import trio

from p2pavg.arguments import check_between
from p2pavg.dht import DHT
from p2pavg.dht.dht import check_dht
from p2pavg.dht.kademlia import Kademlia
from p2pavg.errors import NetworkError, P2PAvgError
from p2pavg.matchmaking.registration import read_members
from p2pavg.net.tasks import open_tasks
from p2pavg.net.wire import Contact
from p2pavg.optim.arguments import check_run_id
from p2pavg.optim.engine.sharing import download_state
from p2pavg.optim.engine.shelf import Shelf, Stock, own_stock, shelf_method
from p2pavg.optim.replica import shared_state
from p2pavg.reminders import listed, remind
from p2pavg.run.lineage import Lineage, leading
from p2pavg.state.download import Downloader, NoStateError, StateRequest
from p2pavg.state.messages import Ask
from p2pavg.state.snapshot import State, restore

logger = logging.getLogger(__name__)

ASK_SECONDS = 0.5  # between two askings
STRAGGLER_SECONDS = 1.0  # how long the others have to answer, once a member that could be the donor has


@dataclass(frozen=True)
class ModelSnapshot:
    """A run's shared weights, after `epoch` epochs and `samples` samples of all its peers."""

    tensors: dict[str, torch.Tensor] = field(repr=False)  # by name, or by position where the run has no `model`
    epoch: int
    samples: int


class NotServedError(P2PAvgError):
    """Nobody serves a run's state."""


def read_model(state: State, buffers: Mapping[str, torch.Tensor] | None) -> ModelSnapshot:
    """The shared parameters as of the donor's last landing. Raises ProtocolError."""
    header = shared_state.read_header(state)
    names = header.names or map(str, range(header.count))
    parameters = dict(zip(names, state[1][: header.count], strict=True))
    return ModelSnapshot({**(buffers or {}), **parameters}, header.lineage.epoch, header.lineage.samples)


def _copy_own(stock: Stock) -> ModelSnapshot:
    state = restore(shared_state.take_snapshot(stock.replica, stock.model))
    return read_model(state, {name: each.to("cpu", copy=True) for name, each in stock.model.buffers().items()})


def _why_not(shelf: Shelf) -> str | None:
    if shelf.is_behind:
        return "it is behind the others"
    return None if shelf.lineage else "it has yet to take a step, or shares no state"


class Reader:
    """Its methods run on the network thread. `timeout` bounds each wait for a donor, and not a download that moves."""

    def __init__(self, dht: Kademlia, run_id: str, timeout: float) -> None:
        self._dht, self._node, self._run_id, self._timeout = dht, dht.node, run_id, timeout
        self._excuses: dict[Contact, str] = {}
        self._donors: list[Contact] = []

    async def find(self) -> Lineage:
        """The lineage that a download would have now. Raises NotServedError."""
        return await self._find(trio.current_time() + self._timeout)

    async def fetch(self, on_progress: Callable[[int, int], None] = lambda arrived, total: None) -> ModelSnapshot:
        """Raises NotServedError, or NoStateError."""
        request = StateRequest(
            timeout=max(self._timeout, self._node.peer_timeout),
            among=lambda: [each.peer_id for each in self._donors],
            check=lambda state: shared_state.find_fault(None, state),
            on_progress=on_progress,
        )

        async def donors() -> list[Contact]:
            return self._donors

        downloader = Downloader(self._node, self._run_id, donors, STRAGGLER_SECONDS)
        deadline = trio.current_time() + self._timeout
        await self._find(deadline)
        while True:
            own = own_stock(self._node, self._run_id)
            if own and any(each.peer_id == self._node.peer_id for each in self._donors):
                return await self._node.env.compute(math.inf, _copy_own, own)
            try:
                return read_model(*await download_state(downloader, request))
            except NoStateError:  # they may have died, and then others lead
                failed = self._donors
                await trio.sleep(ASK_SECONDS)
                await self._find(max(deadline, trio.current_time() + self._node.peer_timeout))
                if trio.current_time() >= deadline and set(self._donors) & set(failed):
                    raise

    async def _find(self, deadline: float) -> Lineage:
        async with open_tasks() as tasks:
            tasks.start_soon(remind, lambda: logger.warning("Waiting for run %r: %s", self._run_id, self._explain()))
            while not (lineage := await self._ask_all(deadline)) and trio.current_time() < deadline:
                await trio.sleep_until(min(trio.current_time() + ASK_SECONDS, deadline))
            if lineage:
                return lineage
        raise NotServedError(f"nobody has served the run {self._run_id!r} for {self._timeout:g} s: {self._explain()}")

    def _explain(self) -> str:
        causes = listed((f"{contact}: {why}" for contact, why in self._excuses.items()), "; ")
        return causes or "no peer of this network has that run_id. `p2pavg diagnose` lists the runs"

    async def _ask_all(self, deadline: float) -> Lineage | None:
        contacts = {each.contact.peer_id: each.contact for each, _ in await read_members(self._dht, self._run_id)}
        self._excuses = {each: self._excuses.get(each, "it doesn't answer") for each in contacts.values()}
        served: dict[Contact, Lineage] = {}
        async with open_tasks(wait=True) as asking:
            asking.cancel_scope.deadline = max(deadline, trio.current_time() + STRAGGLER_SECONDS)
            for contact in contacts.values():
                asking.start_soon(self._ask, contact, served, asking.cancel_scope)
        if best := leading(served.values()):
            self._donors = [contact for contact, lineage in served.items() if lineage.head == best.head]
        return best

    async def _ask(self, contact: Contact, served: dict[Contact, Lineage], asking: trio.CancelScope) -> None:
        try:
            if contact.peer_id != self._node.peer_id:
                shelf = await self._node.call(contact, shelf_method(self._run_id), Ask(), self._node.peer_timeout)
            else:
                shelf = own.shelf() if (own := own_stock(self._node, self._run_id)) else Shelf(None, False)
        except NetworkError as error:
            self._excuses[contact] = str(error)
            return
        self._excuses[contact] = _why_not(shelf) or "it answered too late"
        if shelf.lineage and not shelf.is_behind:
            served[contact] = shelf.lineage
            asking.deadline = min(asking.deadline, trio.current_time() + STRAGGLER_SECONDS)


def fetch_model(dht: DHT, run_id: str, timeout: float = 60) -> ModelSnapshot:
    """Download a run's shared weights from the peers that lead it, with no model and no part in its rounds.

    Raises P2PAvgError if nobody serves the run for `timeout` seconds. A download that moves may take longer.
    """
    check_dht(dht)
    check_run_id(run_id)
    timeout = check_between("timeout", timeout, 0.0, math.inf)
    return dht._service.run(lambda kademlia: Reader(kademlia, run_id, timeout).fetch())

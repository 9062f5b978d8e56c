"""Serving a run's state, and downloading it, in the two parts that `p2pavg.run.header` describes."""

from __future__ import annotations

import functools
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager

import torch

from p2pavg.averaging.snapshots import allocate, copy_state, restore
from p2pavg.compression import NoCompression
from p2pavg.errors import ProtocolError
from p2pavg.net.node import Node
from p2pavg.net.wire import Contact
from p2pavg.optim.replica import shared_state
from p2pavg.optim.replica.replica import Replica
from p2pavg.optim.site.model import Model
from p2pavg.run.events import SharedState
from p2pavg.run.header import buffers_prefix
from p2pavg.state.donor import Donor
from p2pavg.state.download import NoStateError, OnProgress, StateRequest, download
from p2pavg.state.messages import Offer
from p2pavg.state.snapshot import Snapshot

logger = logging.getLogger(__name__)


@asynccontextmanager
async def serve_state(
    node: Node, run_id: str, replica: Replica, model: Model, offer: Callable[[], Offer]
) -> AsyncIterator[None]:
    def version() -> object:
        return replica.position and replica.position.lineage, replica.held is None

    snapshots = {run_id: lambda: shared_state.take_snapshot(replica, model)}
    if model.has_buffers:
        snapshots[buffers_prefix(run_id)] = lambda: _copy_buffers(model)
    async with AsyncExitStack() as stack:
        for prefix, take_snapshot in snapshots.items():
            donor = Donor(node, prefix, take_snapshot=take_snapshot, offer=offer, version=version)
            await stack.enter_async_context(donor.serving())
        yield


def _copy_buffers(model: Model) -> Snapshot:
    """The trainer goes on meanwhile, so they may be of two steps in a row."""
    buffers = model.buffers()
    return copy_state((list(buffers), list(buffers.values())), NoCompression()).seal()


def _read_buffers(snapshot: Snapshot) -> dict[str, torch.Tensor]:
    names, tensors = restore(snapshot)
    if not (isinstance(names, list) and len(names) == len(tensors) and all(isinstance(each, str) for each in names)):
        raise ProtocolError("it is not a model's buffers")
    return dict(zip(names, tensors, strict=True))


async def download_state(
    node: Node,
    run_id: str,
    holders: Callable[[], Iterable[Contact]],
    replica: Replica | None,
    timeout: float,
    on_progress: OnProgress | None,
) -> SharedState:
    """For that replica, which can do without the buffers, or with None for a reader. Raises NoStateError."""

    async def ask_holders() -> Iterable[Contact]:
        return holders()

    request = functools.partial(StateRequest, holders=ask_holders, allocate=allocate, timeout=timeout)
    read = functools.partial(shared_state.read, replica)
    state: SharedState = await download(node, request(prefix=run_id, decode=read, on_progress=on_progress))
    if not state.header.has_buffers:
        return state
    try:
        buffers = await download(node, request(prefix=buffers_prefix(run_id), decode=_read_buffers))
    except NoStateError as error:
        if replica is None:
            raise
        logger.warning("This peer keeps its own buffers. %s", error)
        return state
    return state._replace(buffers=buffers)

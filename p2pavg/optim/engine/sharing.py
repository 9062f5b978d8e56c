"""Serving a run's state, and downloading it.

It travels in two parts. The shared state is the same on all peers of a lineage, so several donors can send one copy of
it. The model's buffers are each peer's own, and come afterwards from one donor.
"""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import torch

from p2pavg.compression import NoCompression
from p2pavg.net.node import Node
from p2pavg.net.wire import Contact
from p2pavg.optim.model import Model
from p2pavg.optim.replica import shared_state
from p2pavg.optim.replica.replica import Replica
from p2pavg.state.donor import Donor
from p2pavg.state.download import Downloader, NoStateError, StateRequest
from p2pavg.state.snapshot import Snapshot, State, copy_state, seal

logger = logging.getLogger(__name__)


def _buffers_prefix(run_id: str) -> str:
    return f"{run_id} (buffers)"


@asynccontextmanager
async def serve_state(
    node: Node, run_id: str, members: Callable[[], Iterable[Contact]], replica: Replica, model: Model, *, shares: bool
) -> AsyncIterator[None]:
    snapshots = {run_id: lambda: shared_state.take_snapshot(replica, model)}
    if model.has_buffers:
        snapshots[_buffers_prefix(run_id)] = lambda: _copy_buffers(model)
    async with AsyncExitStack() as stack:
        for prefix, take_snapshot in snapshots.items():
            donor = Donor(
                node,
                prefix,
                take_snapshot=take_snapshot,
                priority=lambda: 0.0 if shares else None,
                version=lambda: (replica.position and replica.position.lineage, replica.held is None),
            )
            await stack.enter_async_context(donor.serving())
        yield


def _copy_buffers(model: Model) -> Snapshot:
    """The trainer goes on meanwhile, so they may be of two steps in a row."""
    buffers = model.buffers()
    return seal(copy_state((list(buffers), list(buffers.values())), NoCompression()))


def _find_fault(state: State) -> str | None:
    names, tensors = state
    fits = isinstance(names, list) and len(names) == len(tensors) and all(isinstance(each, str) for each in names)
    return None if fits else "it is not a model's buffers"


async def download_state(
    downloader: Downloader, request: StateRequest, *, needs_buffers: bool = True
) -> tuple[State, dict[str, torch.Tensor] | None]:
    """The shared state and the buffers, if the run has any. Raises NoStateError.

    `request.check` has to refuse what `shared_state.find_fault` does.
    """
    state = await downloader.download(request)
    if not shared_state.read_header(state).has_buffers:
        return state, None
    again = StateRequest(timeout=request.timeout, among=request.among, check=_find_fault)
    try:
        names, tensors = await replace(downloader, prefix=_buffers_prefix(downloader.prefix)).download(again)
    except NoStateError as error:
        if needs_buffers:
            raise
        logger.warning("This peer keeps its own buffers. %s", error)
        return state, None
    return state, dict(zip(names, tensors, strict=True))

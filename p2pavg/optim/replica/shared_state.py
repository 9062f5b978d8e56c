"""A replica as a state download: its lineage, its parameters, the extras that have moved, and its optimizer.

A donor that holds a round which hasn't landed sends that round's mean too. No parameter or optimizer with a NaN or an
infinity is sent or taken.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from p2pavg.averaging.snapshots import State, copy_state, restore
from p2pavg.compression import NoCompression
from p2pavg.errors import ProtocolError, RemoteError
from p2pavg.net import wire
from p2pavg.net.host.machine import available_memory
from p2pavg.optim.replica import optimizer_state
from p2pavg.optim.replica.replica import Replica
from p2pavg.optim.replica.torch_optimizers import is_evaluating, set_mode
from p2pavg.optim.site.errands import Reach
from p2pavg.optim.site.tensors import are_finite
from p2pavg.progress import size_of
from p2pavg.run import masks
from p2pavg.run.events import SharedState, Unapplied
from p2pavg.run.header import Header, Wanted, read_header
from p2pavg.run.messages import Advance
from p2pavg.run.origin import COMPANION, Origin
from p2pavg.run.position import Position
from p2pavg.state.snapshot import Snapshot

NOT_FINITE = "its parameters or its optimizer's state have a NaN or an infinity"
NOT_BEGUN = "it hasn't taken its first step, or is loading a checkpoint"
Describe = Callable[[Position, Advance | None], Header]  # it is given the held round


def take_snapshot(replica: Replica, describe: Describe, wanted: Wanted) -> Snapshot:
    """Raises RemoteError."""

    def copy(reach: Reach) -> tuple[Header, Snapshot]:
        with replica.transit():
            header, (metadata, tensors) = contents(replica, describe, wanted)
            return header, copy_state((metadata, reach(tensors)), NoCompression())

    header, snapshot = replica.errands.run(copy)
    if not _is_finite(header, restore(snapshot)[1], is_whole=not wanted.weights_only):
        raise RemoteError(NOT_FINITE)
    return snapshot.seal()


def contents(replica: Replica, describe: Describe, wanted: Wanted) -> tuple[Header, State]:
    """In `transit`, with the replica's own tensors. Raises RemoteError."""
    if (position := replica.position) is None:
        raise RemoteError(NOT_BEGUN)
    (held, mean), values = replica.held or (None, ()), replica.extras.values
    header = replace(describe(position, held), origin=replica.extras.origin)
    header = replace(header, moved=tuple(sorted(values, key=lambda name: (name.startswith(COMPANION), name))))
    tensors = [*replica.shared, *(values[name] for name in header.moved)]
    if wanted.weights_only:
        state: State = (wire.encode(replace(header, held=None)),), tensors[: header.weights]
    else:
        optimizer = _pack_optimizer(replica, tensors)
        state = (wire.encode(header), optimizer, len(tensors)), [*tensors, *mean]
    if wanted.copies and wanted.copies * (size := sum(each.nbytes for each in state[1])) > available_memory():
        raise RemoteError(f"it has too little free memory to copy its state, of {size_of(size)}")
    return header, state


def _is_finite(header: Header, tensors: Sequence[torch.Tensor], *, is_whole: bool) -> bool:
    """But for the extras, which may hold anything."""
    end = len(tensors) - (masks.count(header.held.extras) if header.held else 0)
    return are_finite(
        [*tensors[: header.count], *(tensors[header.count + len(header.moved) : end] if is_whole else ())]
    )


def _pack_optimizer(replica: Replica, tensors: list[torch.Tensor]) -> Any:
    try:
        return optimizer_state.pack(replica.optimizer, tensors)
    except (TypeError, ValueError) as error:
        raise RemoteError(f"the state of its {type(replica.optimizer).__name__} can't be sent: {error}") from None


def find_obstacle(replica: Replica) -> str | None:
    """Why nobody could download this replica's state."""
    try:
        with replica.transit():
            _pack_optimizer(replica, [])
    except RemoteError as error:
        return str(error)
    return None


def read_weights(snapshot: Snapshot) -> tuple[Header, list[torch.Tensor]]:
    """For a reader. Raises ProtocolError."""
    header, (_, tensors) = read_header(snapshot.manifest), restore(snapshot)
    if not _is_finite(header, tensors, is_whole=False):
        raise ProtocolError(NOT_FINITE)
    return header, tensors[: header.weights]


def read(replica: Replica, snapshot: Snapshot) -> SharedState:
    """Raises ProtocolError if it is of no use to that replica."""
    return assemble(replica, read_header(snapshot.manifest), *restore(snapshot))


@contextlib.contextmanager
def refusing_misfits() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ProtocolError(f"the state is not this run's: {wire.printable(str(error))}") from None


def assemble(replica: Replica, header: Header, metadata: Any, tensors: list[torch.Tensor]) -> SharedState:
    with refusing_misfits():
        _, plain, mean_starts = metadata
        held = [Unapplied(header.held, tensors[mean_starts:])] if header.held else []
        moved = tensors[header.count :][: len(header.moved)]
        state = SharedState(header, held, tensors[: header.count], optimizer_state.Packed(plain, tensors), moved)
        _check_fit(replica, state)
    if not _is_finite(header, tensors, is_whole=True):
        raise ProtocolError(NOT_FINITE)
    return state


def _check_fit(replica: Replica, state: SharedState) -> None:
    check_shapes("the donor's state", state.parameters, replica.shared)
    optimizer_state.check(replica.optimizer, state.optimizer)
    lineages = [state.header.lineage, *(each.advance.child for each in state.held)]
    if not max(each.fragment for each in lineages) < len(state.header.norms) == len(replica.fragments):
        raise ValueError("it has other fragments")
    for each in state.held:
        if each.advance.norm is not None:
            check_shapes("the donor's last mean", each.update, replica.buffers[each.advance.fragment])
        if len(each.extras) != masks.count(each.advance.extras):
            raise ValueError("its last round lacks some buffers")
    origin = state.header.origin or Origin()
    if len(state.moved) != len(state.header.moved) or not origin.tensors.keys() >= set(state.header.moved):
        raise ValueError("it has other buffers than it lists")


def load(replica: Replica, shared: SharedState) -> None:
    evaluating = is_evaluating(replica.optimizer)  # a schedule-free one's mode, which the donor's replaces
    replica.adopt(shared.parameters, shared.optimizer)
    replica.extras.adopt(shared.header, dict(zip(shared.header.moved, shared.moved, strict=True)), shared.own.extras)
    set_mode(replica.optimizer, "eval" if evaluating else "train")


def check_shapes(what: str, given: Sequence[torch.Tensor], own: Sequence[torch.Tensor]) -> None:
    if len(given) != len(own):
        raise ValueError(f"{what} has {len(given)} trainable parameters, and the model has {len(own)}")
    for index, (theirs, ours) in enumerate(zip(given, own, strict=True)):
        if theirs.shape != ours.shape:
            raise ValueError(f"parameter {index} is {list(theirs.shape)} in {what} but {list(ours.shape)} in the model")

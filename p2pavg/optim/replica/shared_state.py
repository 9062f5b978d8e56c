"""A replica as a state download: its lineage, its parameters, and its optimizer's state and hyperparameters.

A donor that holds a round which hasn't landed sends that round's mean too. Nothing with a NaN or an infinity is sent
or taken.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from p2pavg.compression import NoCompression
from p2pavg.errors import ProtocolError, RemoteError
from p2pavg.net import wire
from p2pavg.optim import optimizer_state
from p2pavg.optim.model import Model
from p2pavg.optim.replica.replica import Replica
from p2pavg.optim.tensors import are_finite
from p2pavg.optim.torch_optimizers import set_mode
from p2pavg.run.events import Unapplied
from p2pavg.run.lineage import Hash, Lineage
from p2pavg.run.messages import Advance, Norms, Trail
from p2pavg.state.snapshot import Snapshot, State, copy_state, seal

_NOT_FINITE = "its parameters or its optimizer's state have a NaN or an infinity"


class Header(wire.Message, frozen=True):
    lineage: Lineage
    norms: Norms
    held: Advance | None
    trail: Trail
    count: wire.Count  # of the parameters, which are the first tensors
    names: tuple[str, ...] | None
    frozen_digest: Hash
    has_buffers: bool


class SharedState(NamedTuple):
    lineage: Lineage
    norms: Norms
    trail: Trail
    parameters: list[torch.Tensor]
    optimizer: optimizer_state.Packed
    held: Sequence[Unapplied]  # at most one
    frozen_digest: bytes  # which a joiner's must equal, if there is one
    buffers: dict[str, torch.Tensor] | None = None


def take_snapshot(replica: Replica, model: Model) -> Snapshot:
    with replica.transit():
        replica.settle()
        state = _export(replica, model)
        if not are_finite(state[1]):
            raise RemoteError(_NOT_FINITE)
        snapshot = copy_state(state, NoCompression())
    return seal(snapshot)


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


def _export(replica: Replica, model: Model) -> State:
    if (position := replica.position) is None:
        raise RemoteError("it hasn't taken its first step, or is loading a checkpoint")
    tensors = list(replica.shared)
    optimizer = _pack_optimizer(replica, tensors)
    held, mean = replica.held or (None, ())
    about_model = len(replica.shared), model.names, model.required_digest, model.has_buffers
    header = wire.encode(Header(position.current, position.norms, held, position.trail, *about_model))
    return (header, optimizer, len(tensors)), [*tensors, *mean]


def read_header(download: State) -> Header:
    """Raises ProtocolError."""
    metadata, tensors = download
    if not (isinstance(metadata, tuple) and metadata and isinstance(metadata[0], bytes)):
        raise ProtocolError("the state is not an optimizer's")
    try:
        header = wire.decode(metadata[0], Header)
    except ProtocolError:
        raise ProtocolError("the state is not that of an optimizer of this release of p2pavg") from None
    if header.count > len(tensors) or (header.names is not None and len(set(header.names)) != header.count):
        raise ProtocolError("the state lacks some of its parameters")
    return header


def find_fault(replica: Replica | None, download: State) -> str | None:
    """Why it is of no use to that replica, or with None to a reader."""
    try:
        _ = read(replica, download) if replica else read_header(download)
    except ProtocolError as error:
        return str(error)
    return None if are_finite(download[1]) else _NOT_FINITE


def read(replica: Replica, download: State) -> SharedState:
    """Raises ProtocolError."""
    metadata, tensors = download
    try:
        header, (_, plain, mean_starts) = read_header(download), metadata
        check_shapes("the donor's state", parameters := tensors[: header.count], replica.shared)
        optimizer_state.check(replica.optimizer, optimizer := optimizer_state.Packed(plain, tensors))
        mean = tensors[mean_starts:]
        lineages = [header.lineage, *([header.held.child] if header.held else [])]
        if not max(each.fragment for each in lineages) < len(header.norms) == len(replica.fragments):
            raise ValueError("it has other fragments")
        if header.held and header.held.norm is not None:
            check_shapes("the donor's last mean", mean, replica.buffers[header.held.fragment])
        held = [Unapplied(header.held, mean)] if header.held else []
        return SharedState(
            header.lineage, header.norms, header.trail, parameters, optimizer, held, header.frozen_digest
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ProtocolError(f"the state is not this run's: {wire.printable(str(error))}") from None


def load(replica: Replica, shared: SharedState) -> None:
    training = replica.optimizer.param_groups[0].get("train_mode")  # a schedule-free one's, which the donor's replaces
    with replica.transit():
        replica.optimizer.load_state_dict(saved := optimizer_state.unpack(replica.optimizer, shared.optimizer))
    optimizer_state.undo_casts(replica.optimizer, saved)
    for parameter, value in zip(replica.shared, shared.parameters, strict=True):
        parameter.detach().copy_(value)
    if training is not None:
        set_mode(replica.optimizer, "train" if training else "eval")


def check_shapes(what: str, given: Sequence[torch.Tensor], own: Sequence[torch.Tensor]) -> None:
    if len(given) != len(own):
        raise ValueError(f"{what} has {len(given)} trainable parameters, and the model has {len(own)}")
    for index, (theirs, ours) in enumerate(zip(given, own, strict=True)):
        if theirs.shape != ours.shape:
            raise ValueError(f"parameter {index} is {list(theirs.shape)} in {what} but {list(ours.shape)} in the model")

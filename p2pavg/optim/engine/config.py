"""How an optimizer takes part in its run: its arguments, checked, and what follows from them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from p2pavg.allreduce.tensors.payload import Payload, make_payload
from p2pavg.allreduce.tensors.tensor_list import TensorList, dtype_name
from p2pavg.averaging.settings import Settings
from p2pavg.compression import CompressionBase, NoCompression, PerTensorCompression
from p2pavg.compression.codecs import Codec
from p2pavg.dht.hivemind_options import check_options
from p2pavg.matchmaking.schema import Schema, SchemaEntry
from p2pavg.optim.replica.replica import Replica
from p2pavg.optim.replica.update_payload import UpdatePayload
from p2pavg.optim.sharded.encoding import ShardedPayload
from p2pavg.optim.sharded.replica import ShardedReplica
from p2pavg.optim.site.model import Model
from p2pavg.optim.site.tensors import as_real
from p2pavg.run.header import Header
from p2pavg.run.messages import Advance
from p2pavg.run.position import Cadence, Position
from p2pavg.run.run import Rules

_SETTINGS = {field.name for field in dataclasses.fields(Settings)}
_OF_PAYLOADS = ("tensor_infos", "part_size_bytes", "reduce_device")
_SWITCHES = ("client_mode", "auxiliary")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """What both optimizers make of their arguments."""

    run_id: str
    cadence: Cadence
    batch: int  # the usual number of samples in a step
    compression: CompressionBase
    compression_name: str  # the argument that sets it
    schema: Sequence[SchemaEntry]  # what all peers must agree on, besides the tensors' shapes
    round_timeout: float  # for finding a group, after which the peer warns and asks again
    load_timeout: float
    max_update_ratio: float | None
    verbose: bool
    averager_options: Mapping[str, Any]  # as a DecentralizedAverager takes them


class RunConfig:
    """What follows from the options for the driver. Only a site's first rank has one."""

    def __init__(self, options: RunOptions, replica: Replica, model: Model) -> None:
        self.options, self.model = options, model
        given = dict(options.averager_options)
        shares_state = given.pop("allow_state_sharing", None)
        infos, chunk_bytes, device = (given.pop(name, None) for name in _OF_PAYLOADS)
        check_options("DecentralizedAverager", {name: given.pop(name) for name in list(given) if name not in _SETTINGS})
        given |= {name: bool(given.get(name)) for name in _SWITCHES}
        self.settings = Settings(prefix=options.run_id, **given)
        self.rules = Rules(
            run_id=options.run_id,
            cadence=options.cadence,
            patience=self.settings.straggler_timeout,
            news_timeout=2 * self.settings.request_timeout,
            load_timeout=options.load_timeout,
            max_update_ratio=options.max_update_ratio,
            shares_state=not self.settings.auxiliary if shares_state is None else bool(shares_state),
            expects_peers=bool(self.settings.expected_peers),
            min_peers=self.settings.min_group_size,
        )

        whole = TensorList(map(as_real, replica.forms), model.names if infos is None else infos)
        codecs = [options.compression.choose(i, whole.names[i], each.numel()) for i, each in enumerate(whole.tensors)]
        self._replica, self._names, self._codecs = replica, whole.names, codecs
        self._of_payloads = {"chunk_bytes": chunk_bytes, "reduce_device": device}
        self.payloads = [self.payload(fragment, ()) for fragment in range(len(replica.fragments))]
        settings = [*_describe_streaming(options.cadence), *options.schema]
        self.schema = [*_describe_tensors(whole, codecs, model), *settings]
        self.schema.append(SchemaEntry("part_size_bytes", str(self.payloads[0].chunk_bytes)))
        self.state_schema = Schema.of([*_describe_tensors(whole, None, model), *settings])  # a state has no codec

    def payload(self, fragment: int | None, extras: Sequence[torch.Tensor]) -> Payload:
        """Over the replica's buffers for that fragment, and then the extras, which have no codec."""
        replica = self._replica
        pieces, buffers = ((), ()) if fragment is None else (replica.fragments[fragment], replica.buffers[fragment])
        codecs = [self._codecs[piece.parameter] for piece in pieces]
        names = [self._names[piece.parameter] for piece in pieces]
        if isinstance(replica, ShardedReplica) and fragment is not None:
            forms = replica.forms_in(fragment)
            return ShardedPayload(replica.encoding, fragment, forms, codecs, names, extras, **self._of_payloads)
        return make_payload(
            map(as_real, (*buffers, *extras)),
            PerTensorCompression([*codecs, *[NoCompression()] * len(extras)]),
            tensor_infos=[*names, *[None] * len(extras)],
            kind=functools.partial(UpdatePayload, buffers=len(buffers), leaves_staged=replica.reads_staged),
            **self._of_payloads,
        )

    def describe_state(self, position: Position, held: Advance | None) -> Header:
        model = self.model
        about_model = len(model.trainable), model.names, b"", bool(model.first_digests)
        later = position.ledger, self.state_schema, self.options.cadence.steps or 0
        return Header(position.current, position.norms, held, position.trail, *about_model, *later)


def _describe_tensors(whole: TensorList, codecs: Sequence[Codec] | None, model: Model) -> Iterator[SchemaEntry]:
    """With `model=` the names have to agree too."""
    for index, tensor in enumerate(whole.tensors):
        key, value = f"tensor {index}", f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
        value += f" with {codecs[index].wire_name}" if codecs else ""
        if model.names is None:
            yield SchemaEntry(key, value, whole.label(index) if codecs else "")
        else:
            yield SchemaEntry(key, f"{model.names[index]}, {value}")


def _describe_streaming(cadence: Cadence) -> list[SchemaEntry]:
    settings = {
        "num_fragments": cadence.fragments,
        "overlap_steps": cadence.overlap,
        "fragment_update_alpha": cadence.keep,
    }
    if cadence.streams:
        settings["num_inner_steps"] = cadence.steps or 0
    return [SchemaEntry(name, str(value)) for name, value in settings.items()]

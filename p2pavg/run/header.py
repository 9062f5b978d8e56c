"""What a run's state says of itself, which can be read without torch.

The state travels in two parts. The shared state is the same on all peers of a lineage, so several donors can send one
copy of it. Its metadata is a tuple that begins with the encoded `Header`. The other part is each peer's own, and comes
afterwards from one donor, under a prefix of its own: the model's buffers, or the extras that a joiner names, with an
`OwnPart` as their metadata.

Seeds store both parts as they travel, so whatever they hold is a stored format too. Its fields go by position: add new
ones at the end, with a default.
"""

from __future__ import annotations

from typing import Literal

import msgspec

from p2pavg.errors import ProtocolError
from p2pavg.matchmaking.schema import Schema
from p2pavg.net import values, wire
from p2pavg.run.ledger import Ledger
from p2pavg.run.lineage import Hash, Lineage
from p2pavg.run.messages import Advance, Norms, Trail
from p2pavg.run.origin import COMPANION, Origin
from p2pavg.state.snapshot import Manifest

FileName = Literal["config.json", "generation_config.json", "adapter_config.json"]


class Header(wire.Message, frozen=True):
    lineage: Lineage
    norms: Norms
    held: Advance | None
    trail: Trail
    count: wire.Count  # of the parameters, which are the first tensors
    names: tuple[str, ...] | None
    frozen_digest: Hash  # only where there is no `origin`: of all frozen parameters
    has_buffers: bool
    ledger: Ledger = Ledger()
    schema: Schema = Schema(b"", b"")  # what a joiner must have too. A seed's state is checked by nothing else
    inner_steps: wire.Count = 0  # by which its donor counts the run's steps
    origin: Origin | None = None
    moved: tuple[str, ...] = ()  # the extras that follow the parameters, with the companions' last

    @property
    def weights(self) -> int:
        """How many of the first tensors are for a reader."""
        return self.count + sum(not name.startswith(COMPANION) for name in self.moved)


class Pretrained(wire.Message, frozen=True):
    """What makes the weights a folder that `from_pretrained` loads. No peer can name another file."""

    files: dict[FileName, bytes]
    weights: Literal["model.safetensors", "adapter_model.safetensors"]
    names: dict[str, str]  # the run's name of each tensor in that file
    obstacle: wire.Text = ""  # why there can be no such folder


class OwnPart(wire.Message, frozen=True):
    buffers: tuple[str, ...]  # their names
    pretrained: Pretrained | None = None
    withheld: tuple[str, ...] = ()  # those that were named, and that it can't send, as when they are sharded


class Wanted(wire.Message, frozen=True):
    """The `which` of a download."""

    head: Hash = b""  # of one of a seed's snapshots; by default its best. A trainer has only one
    weights_only: bool = False  # the header and the parameters, without the rest of the shared state
    copies: wire.NonNegative = 0.0  # a trainer declines unless so many would fit in its free memory
    extras: tuple[str, ...] = ()  # for the own part, in place of the buffers. A seed has only those


def own_prefix(run_id: str) -> str:
    return f"{run_id} (buffers)"


def weights_metadata(header: Header) -> bytes:
    return values.pack((wire.encode(msgspec.structs.replace(header, held=None)),))


def read_header(manifest: Manifest) -> Header:
    """Raises ProtocolError."""
    metadata = values.unpack(manifest.metadata)
    if not (isinstance(metadata, tuple) and metadata and isinstance(metadata[0], bytes)):
        raise ProtocolError("the state is not an optimizer's")
    header = wire.decode(metadata[0], Header)
    if header.weights > len(manifest.layouts) or (header.names is not None and len(set(header.names)) != header.count):
        raise ProtocolError("the state lacks some of its parameters")
    return header

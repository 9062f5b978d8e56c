"""What a run's state says of itself, which can be read without torch.

The state travels in two parts. The shared state is the same on all peers of a lineage, so several donors can send one
copy of it. Its metadata is a tuple that begins with the encoded `Header`. The model's buffers are each peer's own, and
come afterwards from one donor, under a prefix of their own.
"""

from __future__ import annotations

from p2pavg.errors import ProtocolError
from p2pavg.net import values, wire
from p2pavg.run.lineage import Hash, Lineage
from p2pavg.run.messages import Advance, Norms, Trail
from p2pavg.state.snapshot import Manifest


class Header(wire.Message, frozen=True):
    lineage: Lineage
    norms: Norms
    held: Advance | None
    trail: Trail
    count: wire.Count  # of the parameters, which are the first tensors
    names: tuple[str, ...] | None
    frozen_digest: Hash  # which a joiner's must equal, if there is one
    has_buffers: bool


def buffers_prefix(run_id: str) -> str:
    return f"{run_id} (buffers)"


def read_header(manifest: Manifest) -> Header:
    """Raises ProtocolError."""
    metadata = values.unpack(manifest.metadata)
    if not (isinstance(metadata, tuple) and metadata and isinstance(metadata[0], bytes)):
        raise ProtocolError("the state is not an optimizer's")
    header = wire.decode(metadata[0], Header)
    if header.count > len(manifest.layouts) or (header.names is not None and len(set(header.names)) != header.count):
        raise ProtocolError("the state lacks some of its parameters")
    return header

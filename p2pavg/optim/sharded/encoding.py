"""A fragment's way through a round. Each rank encodes and decodes its part, and only those bytes cross the first."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from p2pavg import _native
from p2pavg.allreduce.tensors.backends import CPU, backend_for, choose_reduce_device
from p2pavg.allreduce.tensors.payload import Payload, make_payload
from p2pavg.allreduce.tensors.tensor_list import TensorList
from p2pavg.averaging.snapshots import CODECS
from p2pavg.compression import NoCompression, PerTensorCompression
from p2pavg.compression.codecs import Codec
from p2pavg.optim.replica.spread import Spread
from p2pavg.optim.sharded.store import form
from p2pavg.optim.site.copier import scratch
from p2pavg.optim.site.crew import Crew
from p2pavg.optim.site.tensors import as_real

_ONE_CHUNK = 1 << 60


class Encoding:
    """Every rank has one. `settle` frees the buffers of the last mean."""

    def __init__(
        self, crew: Crew, spread: Spread, buffers: Sequence[Sequence[torch.Tensor]], settle: Callable[[], None]
    ) -> None:
        self._crew, self._spread, self._buffers, self._settle = crew, spread, buffers, settle
        self._payloads: dict[int, Payload] = {}  # over this rank's buffers, by fragment
        self._part = scratch(0)  # of the update on its way to the first rank, or of the last mean
        # On the first rank
        self._codecs: dict[int, list[str]] = {}
        self._bounds: dict[int, list[int]] = {}  # of the ranks' parts
        self._update, self._fetched = scratch(0), -1  # and the fragment that it is of
        crew.offer(self._encode_here, self._hand_in_here, self._decode_here)

    def register(self, fragment: int, codecs: Sequence[Codec]) -> int:
        """Return the size of its wire form."""
        if fragment not in self._bounds:
            sizes = []
            for pieces in self._spread.cuts[fragment]:
                pairs = zip(pieces, self._buffers[fragment], strict=True)
                forms = TensorList(as_real(form([piece.stop - piece.start], own.dtype)) for piece, own in pairs)
                sizes.append(Payload(forms, PerTensorCompression(codecs), _ONE_CHUNK, [], backend_for(CPU)).offsets[-1])
            self._codecs[fragment] = [each.wire_name for each in codecs]
            self._bounds[fragment] = [0, *itertools.accumulate(sizes)]
        return self._bounds[fragment][-1]

    def forget(self) -> None:
        """The buffers get other values."""
        self._fetched = -1

    def fetch(self, fragment: int, extra: int) -> memoryview:
        """The update, and behind it room for so many bytes."""
        bounds = self._bounds[fragment]
        if len(self._update) < bounds[-1] + extra:
            old, self._update = self._update, scratch(max(each[-1] for each in self._bounds.values()) + extra)
            if self._fetched == fragment:
                self._update[: bounds[-1]] = old[: bounds[-1]]
        if self._fetched != fragment:
            self._crew.on_all_workers(self._encode_here, fragment, self._codecs[fragment])
            for rank, (start, stop) in enumerate(itertools.pairwise(bounds)):
                self._update[start:stop] = self._crew.on_workers(self._hand_in_here, {rank: ()})[0]
            self._fetched = fragment
        return memoryview(self._update[: bounds[-1] + extra])

    def deliver(self, fragment: int, mean: memoryview) -> None:
        self.forget()
        parts = (np.asarray(mean[start:stop]) for start, stop in itertools.pairwise(self._bounds[fragment]))
        self._crew.on_workers(
            self._decode_here, {rank: (fragment, self._codecs[fragment], part) for rank, part in enumerate(parts)}
        )

    # Each rank's own

    def _payload(self, fragment: int, codecs: Sequence[str]) -> Payload:
        if fragment not in self._payloads:
            compression = PerTensorCompression([CODECS[name]() for name in codecs])
            self._payloads[fragment] = make_payload(map(as_real, self._buffers[fragment]), compression)
        return self._payloads[fragment]

    def _encode_here(self, fragment: int, codecs: Sequence[str]) -> None:
        payload = self._payload(fragment, codecs)
        self._part = scratch(payload.offsets[-1])
        payload.encode(0, len(payload.offsets) - 1, self._part.data)

    def _hand_in_here(self) -> Any:
        part, self._part = self._part, scratch(0)
        return part

    def _decode_here(self, fragment: int, codecs: Sequence[str], mean: Any) -> None:
        self._settle()
        self._payload(fragment, codecs).apply(mean.data, 1.0)
        self._part = mean

    def take_mean_here(self) -> torch.Tensor:
        """This rank's part of the last, in wire form. It is valid until the next round."""
        return torch.from_numpy(self._hand_in_here())

    def decode_again_here(self, fragment: int, mean: torch.Tensor) -> None:
        self._payloads[fragment].apply(mean.numpy().data, 1.0)


class ShardedPayload(Payload):
    """It has the wire form of one over the fragment's whole pieces, which `forms` stand for, and then the extras."""

    def __init__(
        self,
        encoding: Encoding,
        fragment: int,
        forms: Sequence[torch.Tensor],
        codecs: Sequence[Codec],
        names: Sequence[str | None],
        extras: Sequence[torch.Tensor],
        *,
        chunk_bytes: int | None,
        reduce_device: Any,
    ) -> None:
        listed = TensorList(map(as_real, (*forms, *extras)), [*names, *[None] * len(extras)])
        compression = PerTensorCompression([*codecs, *[NoCompression()] * len(extras)])
        super().__init__(listed, compression, chunk_bytes, [], backend_for(choose_reduce_device(reduce_device, ())))
        self.uses_device = True  # as far as waiting goes
        self._encoding, self._fragment, self._size = encoding, fragment, encoding.register(fragment, codecs)
        self._extras, self._count = make_payload(map(as_real, extras), NoCompression()), len(forms)
        self._own: memoryview | None = None

    def fetch(self) -> None:
        """On a worker, before a round in which it has others to send its update to."""
        self._own = self._encoding.fetch(self._fragment, self._extras.offsets[-1])
        self._extras.encode(0, len(self._extras.offsets) - 1, self._own[self._size :])

    def find_non_finite(self) -> int | None:
        """An update that has one has no norm, and so no weight."""
        return None if (index := self._extras.find_non_finite()) is None else self._count + index

    def kernels(self, *, with_tensors: bool) -> _native.Kernels:
        if with_tensors and self._own is None:
            raise RuntimeError("the update hasn't been fetched from the ranks")
        return _native.Kernels(self._own if with_tensors and self._own is not None else [], self._reducer)

    def apply(self, staged: memoryview, alpha: float) -> None:
        self._own = None
        self._encoding.deliver(self._fragment, staged[: self._size])
        self._extras.apply(staged[self._size :], alpha)

    def release(self) -> None:
        self._own = None

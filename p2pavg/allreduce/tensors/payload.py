"""A list of tensors as one range of wire bytes, cut into chunks. This is all that the butterfly knows of tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from p2pavg import _native
from p2pavg.allreduce.tensors.backends import Backend, backend_for, choose_reduce_device
from p2pavg.allreduce.tensors.tensor_list import TensorList, dtype_name
from p2pavg.allreduce.tensors.torch_bridge import DTYPE_FORMATS, aside, export, mark_aside, mark_current_stream
from p2pavg.compression.codecs import CompressionBase, check_compression
from p2pavg.locks import SafeLock

_LARGEST_CHUNK = 1 << 60
_CPU_KERNELS = frozenset(_native.CpuEngine.variants())


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    codec: str


class Payload:
    """Equal `specs` and `chunk_bytes` give equal layouts and equal bits, on every device.

    Chunk i is the wire bytes `offsets[i]:offsets[i + 1]`. Any threads may call the methods at once, as long as
    their outputs are disjoint and nothing reads the tensors during `apply`.
    """

    def __init__(
        self,
        tensors: TensorList,
        compression: CompressionBase,
        chunk_bytes: int | None,
        backends: Sequence[Backend],
        reducer: Backend,
    ) -> None:
        specs, segments = [], []
        for index, (tensor, name) in enumerate(zip(tensors.tensors, tensors.names, strict=True)):
            codec = compression.choose(index, name, tensor.numel())
            dtype = DTYPE_FORMATS[tensor.dtype]
            specs.append(TensorSpec(tuple(tensor.shape), dtype_name(tensor.dtype), codec.wire_name))
            segments.append((tensor.numel(), dtype, codec.wire_format or dtype))
        layout = _native.Layout(segments, chunk_bytes or 0)

        self.tensors = tensors.tensors
        self.specs = tuple(specs)
        self.chunk_bytes = layout.chunk_bytes
        self.offsets: Sequence[int] = layout.offsets
        self.kernel = reducer.name
        # Whether any call may wait for a device: with the reduction on the CPU, the tensors may still be on one.
        self.uses_device = any(backend.name not in _CPU_KERNELS for backend in (*backends, reducer))
        self._list, self._layout, self._first_checked = tensors, layout, 0
        self._holders = _make_holders(layout, tensors, backends)
        self._reduces_in_place = [holder.backend for holder in self._holders] == [reducer]
        self._reducer = _native.Bound(reducer.engine, layout, [None] * len(specs))
        self.open()
        self.mark()

    def label(self, index: int) -> str:
        """What errors call a tensor: its index, and its name if it has one."""
        return self._list.label(index)

    def mark(self) -> None:
        """Orders later reads and writes after the work now queued on the calling thread's CUDA streams."""
        for holder in self._holders:
            holder.mark()

    def open(self) -> None:
        """Binds the tensors' present storage. Raises ValueError if one has changed its shape, dtype or device."""
        self._list.check_unchanged()
        for holder in self._holders:
            holder.open()

    def release(self) -> None:
        """Frees any copies of the tensors in host memory, which the next use makes again. No call may be under way."""
        for holder in self._holders:
            holder.release()

    def find_non_finite(self) -> int | None:
        """The lowest index, from `_first_checked` on, of a tensor with a NaN or an infinity."""
        found = (holder.bound().find_non_finite(self._first_checked) for holder in self._holders)
        return min((index for index in found if index is not None), default=None)

    def kernels(self, *, with_tensors: bool) -> _native.Kernels:
        """For a flow. Tensors that need copies in host memory are copied now, unless they were read since `open`."""
        holders = [holder.bound() for holder in self._holders if with_tensors]
        return _native.Kernels(holders, holders[0] if holders and self._reduces_in_place else self._reducer)

    def encode(self, lo: int, hi: int, scratch: memoryview) -> memoryview:
        """Writes the wire bytes of chunks `lo:hi` to the start of `scratch`, and returns that part of it."""
        for holder in self._holders:
            holder.bound().encode(lo, hi, scratch)
        return scratch[: self.offsets[hi] - self.offsets[lo]]

    def reduce(
        self, lo: int, hi: int, parts: Sequence[memoryview | None], weights: Sequence[float], out: memoryview
    ) -> None:
        """Writes the encoded weighted mean of chunks `lo:hi` to `out`. A part that is None is this peer's tensors.

        The bits depend on the parts, their order and their weights, but not on who reduces, or on `lo` and `hi`.
        Tests and benchmarks call this. A round's native thread calls the same kernel, through `kernels`.
        """
        self.kernels(with_tensors=any(part is None for part in parts)).reduce(lo, hi, parts, weights, out)

    def apply(self, staged: memoryview, alpha: float) -> None:
        """`x += alpha * (mean - x)` in place, where `staged` is the whole wire form of the mean. At 1 it copies."""
        for holder in self._holders:
            holder.apply(staged, alpha)


def make_payload(
    tensors: Iterable[torch.Tensor],
    compression: CompressionBase,
    *,
    tensor_infos: Iterable[object] | None = None,
    chunk_bytes: int | None = None,
    reduce_device: torch.device | str | int | None = None,
    kind: Callable[..., Payload] = Payload,
) -> Payload:
    """Raises TypeError or ValueError, with the tensor's name, for one that can't be averaged."""
    check_compression(compression, "compression")
    if chunk_bytes is not None and not (isinstance(chunk_bytes, int) and 0 < chunk_bytes <= _LARGEST_CHUNK):
        raise ValueError(f"the size of a chunk must be a positive number of bytes, not {chunk_bytes!r}")
    listed = TensorList(tensors, tensor_infos)
    backends = [backend_for(tensor.device) for tensor in listed.tensors]
    reducer = backend_for(choose_reduce_device(reduce_device, listed.tensors))
    return kind(listed, compression, chunk_bytes, backends, reducer)


class Holder:
    """Gives an engine those of a payload's tensors that are on its device. It reads and writes them where they are."""

    def __init__(self, backend: Backend, layout: _native.Layout, tensors: TensorList, indices: Sequence[int]) -> None:
        self.backend = backend
        self._layout = layout
        self._all = tensors
        self._tensors = {index: tensors.tensors[index] for index in indices}
        self._bound: _native.Bound

    def mark(self) -> None:
        mark_current_stream(self.backend.engine, self.backend.device)
        mark_aside(self.backend.device)  # for a snapshot

    def open(self) -> None:
        self._bound = self._bind(self._tensors)

    def release(self) -> None:
        """It has no memory of its own."""

    def bound(self) -> _native.Bound:
        return self._bound

    def apply(self, staged: memoryview, alpha: float) -> None:
        self._bound.apply(staged, alpha)

    def _bind(self, tensors: Mapping[int, torch.Tensor]) -> _native.Bound:
        capsules: list[object | None] = [None] * len(self._all.tensors)
        for index, tensor in tensors.items():
            capsules[index] = export(tensor)
        try:
            return _native.Bound(self.backend.engine, self._layout, capsules)
        except _native.TensorError as error:
            raise ValueError(f"{self._all.label(error.args[0])} {error.args[1]}") from None


class CopyingHolder(Holder):
    """The engine works on copies in host memory, which torch fills at the first read after each `open`."""

    def __init__(self, backend: Backend, layout: _native.Layout, tensors: TensorList, indices: Sequence[int]) -> None:
        super().__init__(backend, layout, tensors, indices)
        self._copies: dict[int, torch.Tensor] = {}
        self._lock = SafeLock()
        self._is_current = False

    def mark(self) -> None:
        mark_aside(self.backend.device)

    def open(self) -> None:
        for index, tensor in self._tensors.items():
            if tensor.numel() and any(
                n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            ):
                raise ValueError(
                    f"{self._all.label(index)} is expanded, so it can't be updated in place: pass a clone()"
                )
        self._is_current = False

    def release(self) -> None:
        with self._lock:
            if self._copies:
                self._copies, self._is_current = {}, False
                del self._bound

    def bound(self) -> _native.Bound:
        with self._lock:
            self._allocate()
            if not self._is_current:
                self._copy_in()
                self._is_current = True
        return self._bound

    def apply(self, staged: memoryview, alpha: float) -> None:
        with self._lock:
            self._allocate()
            self._is_current = False
            if alpha != 1:
                self._copy_in()
            self._bound.apply(staged, alpha)
            self._copy_out()

    def _allocate(self) -> None:
        if not self._copies:
            copies = {i: torch.empty(t.shape, dtype=t.dtype, device="cpu") for i, t in self._tensors.items()}
            self._bound, self._copies = self._bind(copies), copies

    def _copy_in(self) -> None:
        with aside([self.backend.device]), torch.inference_mode():
            for index, tensor in self._tensors.items():
                self._copies[index].copy_(tensor.data)

    def _copy_out(self) -> None:
        with aside([self.backend.device]), torch.inference_mode():
            # As in the native kernels, shared memory ends up as the largest and then the first of its tensors has it.
            for index in sorted(self._tensors, key=lambda i: (self._copies[i].numel(), -i)):
                self._tensors[index].data.copy_(self._copies[index])


def _make_holders(layout: _native.Layout, tensors: TensorList, backends: Sequence[Backend]) -> list[Holder]:
    groups: dict[Backend, list[int]] = {}
    for index, backend in enumerate(backends):
        groups.setdefault(backend, []).append(index)
    return [
        (CopyingHolder if backend.copies else Holder)(backend, layout, tensors, indices)
        for backend, indices in groups.items()
    ]

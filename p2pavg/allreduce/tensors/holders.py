"""A holder gives a native engine access to those of a payload's tensors that are on one device."""

from collections.abc import Mapping, Sequence

import torch

from p2pavg import _native
from p2pavg.allreduce.tensors.backends import Backend
from p2pavg.allreduce.tensors.tensor_list import TensorList
from p2pavg.allreduce.tensors.torch_bridge import export, mark_current_stream, wait_for_device
from p2pavg.locks import SafeLock


class Holder:
    """The engine reads and writes the tensors where they are."""

    def __init__(self, backend: Backend, layout: _native.Layout, tensors: TensorList, indices: Sequence[int]) -> None:
        self.backend = backend
        self._layout = layout
        self._all = tensors
        self._tensors = {index: tensors.tensors[index] for index in indices}
        self._bound: _native.Bound

    def mark(self) -> None:
        mark_current_stream(self.backend.engine, self.backend.device)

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
        """Copies wait for the whole device, so they need no event."""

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
        wait_for_device(self.backend.device)
        with torch.inference_mode():
            for index, tensor in self._tensors.items():
                self._copies[index].copy_(tensor.data)

    def _copy_out(self) -> None:
        wait_for_device(self.backend.device)
        with torch.inference_mode():
            # As in the native kernels, shared memory ends up as the largest and then the first of its tensors has it.
            for index in sorted(self._tensors, key=lambda i: (self._copies[i].numel(), -i)):
                self._tensors[index].data.copy_(self._copies[index])
        wait_for_device(self.backend.device)

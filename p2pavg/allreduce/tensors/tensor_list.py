"""The user's tensors: which ones can be averaged, and what to call them in errors."""

from collections.abc import Iterable, Mapping

import torch

from p2pavg.allreduce.tensors.torch_bridge import DTYPE_FORMATS


class TensorList:
    """Tensors that can be averaged, with the shapes, dtypes and devices that they must keep."""

    def __init__(self, tensors: Iterable[torch.Tensor], infos: Iterable[object] | None = None) -> None:
        if isinstance(tensors, torch.Tensor):
            raise TypeError("expected a list of tensors, not one tensor: wrap a single one in a list")
        if isinstance(tensors, Mapping):
            raise TypeError("expected a list of tensors, not a mapping: pass its values()")
        self.tensors = tuple(tensors)
        self.names = [None] * len(self.tensors) if infos is None else [name_in(info) for info in infos]
        if len(self.names) != len(self.tensors):
            raise ValueError(f"tensor_infos has {len(self.names)} entries for {len(self.tensors)} tensors")
        for index, tensor in enumerate(self.tensors):
            if problem := _find_problem(tensor):
                raise TypeError(f"{self.label(index)} {problem}")
        self._traits = [(tensor.shape, tensor.dtype, tensor.device) for tensor in self.tensors]

    def label(self, index: int) -> str:
        name = self.names[index]
        return f"tensor {index}" if name is None else f"tensor {index} ({name})"

    def check_unchanged(self) -> None:
        for index, (tensor, before) in enumerate(zip(self.tensors, self._traits, strict=True)):
            if (now := (tensor.shape, tensor.dtype, tensor.device)) != before:
                raise ValueError(
                    f"{self.label(index)} was {_describe(*before)} and is now {_describe(*now)}. "
                    "Averaged tensors must keep their shape, dtype and device: make a new averager for this one"
                )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _describe(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> str:
    return f"{dtype_name(dtype)} {tuple(shape)} on {device}"


def name_in(info: object) -> str | None:
    """A tensor's info is its name, or an object that has the name as `key` (like Hivemind's) or as `name`."""
    candidates = (info, getattr(info, "key", None), getattr(info, "name", None))
    return next((name for name in candidates if isinstance(name, str)), None)


def _find_problem(tensor: object) -> str | None:
    if not isinstance(tensor, torch.Tensor):
        return f"is of type {type(tensor).__name__}, not a torch.Tensor"
    if tensor.dtype not in DTYPE_FORMATS:
        return (
            f"has dtype {dtype_name(tensor.dtype)}, and only float32, float64, float16 and bfloat16 can be averaged: "
            "leave it out or convert it"
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is sparse or nested, and only dense tensors can be averaged"
    if tensor.is_meta:
        return "is on the meta device, so it has no values"
    if torch.nn.parameter.is_lazy(tensor):
        return "is not initialised yet: run its module once first"
    if tensor.is_neg():
        return "is a lazily negated view: pass its resolve_neg()"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, which only wraps its values: pass the plain tensor, such as to_local()"
    return None

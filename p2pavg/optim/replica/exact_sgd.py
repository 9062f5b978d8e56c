"""SGD's step, with the same bits on every processor. `native/outer/passes.h` takes it.

torch computes `a + alpha * b` with one rounding where the processor has a fused multiply-add, and with two where it
hasn't. So peers that apply the same mean drift apart. Here each product and each sum is an operation of its own, and
IEEE 754 gives such an operation one result.

At momentum 0 SGD leaves its buffer alone, and a later round would go on from a stale one. So under the default rule the
buffer then takes the gradient.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from p2pavg._native import Coded
from p2pavg.allreduce.tensors.torch_bridge import export
from p2pavg.internals.torch import has_scheduler, note_step, step_between_hooks
from p2pavg.optim.replica import passes
from p2pavg.optim.replica.outer_rule import RULE

BUFFER = "momentum_buffer"


class Step(NamedTuple):
    """Of contiguous tensors in host memory, with one size and dtype. The new ones may be the old ones."""

    group: Mapping[str, Any]
    values: torch.Tensor
    gradient: torch.Tensor | Coded
    buffer: torch.Tensor | None  # None in the first step
    new_values: torch.Tensor
    new_buffer: torch.Tensor | None


def take(steps: Sequence[Step]) -> None:
    described = [
        (*(export(each) if isinstance(each, torch.Tensor) else each for each in tensors), _settings(group))
        for group, *tensors in steps
    ]
    passes.engine.step(described, passes.count_threads(sum(each.values.numel() for each in steps)))


def _settings(group: Mapping[str, Any]) -> tuple[float, ...]:
    numbers = (float(group[key]) for key in ("lr", "momentum", "dampening", "weight_decay"))
    return *numbers, bool(group["nesterov"]), bool(group["maximize"])


def as_dense(tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """Itself, unless it has other strides than the usual ones, or another dtype than the parameter."""
    return tensor if tensor.is_contiguous() and tensor.dtype == parameter.dtype else tensor.to(parameter).contiguous()


def keeps_buffer(group: Mapping[str, Any]) -> bool:
    return bool(group["momentum"] or group.get(RULE))


def is_sgd(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer) is torch.optim.SGD and not any(group["differentiable"] for group in optimizer.param_groups)


def is_native(tensor: torch.Tensor) -> bool:
    """Whether the native pass can step it."""
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64)


def step(optimizer: torch.optim.Optimizer) -> None:
    """Like `optimizer.step()`, which is what runs unless this is a plain SGD over fp32 or fp64 in host memory."""
    if _is_plain_sgd(optimizer):
        note_step(optimizer)
        step_between_hooks(optimizer, _step)
        return
    optimizer.step()
    for group in (each for each in optimizer.param_groups if each.get(RULE) and not each["momentum"]):
        for parameter in group["params"]:
            if parameter.grad is not None:
                optimizer.state[parameter][BUFFER] = parameter.grad.clone()


def _is_plain_sgd(optimizer: torch.optim.Optimizer) -> bool:
    if not is_sgd(optimizer) or ("step" in vars(optimizer) and not has_scheduler(optimizer)):
        return False
    if any(getattr(optimizer, name, None) is not None for name in ("grad_scale", "found_inf")):
        return False  # a GradScaler has left the unscaling to the fused kernel
    return all(
        is_native(parameter) and is_native(parameter.grad) and parameter.grad.dtype == parameter.dtype
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.grad is not None
    )


@torch.no_grad()
def _step(optimizer: torch.optim.Optimizer) -> None:
    steps = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            tensors, is_first = [parameter, parameter.grad], False
            if keeps_buffer(group):
                state = optimizer.state[parameter]
                if is_first := state.get(BUFFER) is None:
                    state[BUFFER] = torch.empty_like(parameter.grad)
                tensors.append(state[BUFFER])
            if not parameter.is_contiguous():  # their memory may still be dense, and in one order
                order = sorted(range(parameter.dim()), key=parameter.stride, reverse=True)
                tensors = [each.permute(order) for each in tensors]
            dense = [as_dense(each, parameter) for each in tensors]
            values, gradient, buffer = dense[0], dense[1], dense[2] if keeps_buffer(group) else None
            steps.append(Step(group, values, gradient, None if is_first else buffer, values, buffer))
            if any(copy is not each for copy, each in zip(dense, tensors, strict=True)):
                take([steps.pop()])  # at once, so that only one parameter has copies
                for copy, each in zip(dense[::2], tensors[::2], strict=True):
                    each.copy_(copy)
    take(steps)
    torch.autograd.graph.increment_version([each.values for each in steps])

"""SGD's step, with the same bits on every processor.

torch computes `a + alpha * b` with one rounding where the processor has a fused multiply-add, and with two where it
hasn't. So peers that apply the same mean drift apart. Here each product and each sum is an operation of its own, and
IEEE 754 gives such an operation one result.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from p2pavg.internals.torch import has_scheduler, note_step, step_between_hooks

SLICE_VALUES = 1 << 19  # the scratch is at most three tensors of this size


def step(optimizer: torch.optim.Optimizer) -> None:
    """Like `optimizer.step()`, which is what runs unless this is a plain SGD over fp32 or fp64 in host memory."""
    if _is_plain_sgd(optimizer):
        note_step(optimizer)
        step_between_hooks(optimizer, _step)
    else:
        optimizer.step()


def _is_plain_sgd(optimizer: torch.optim.Optimizer) -> bool:
    if type(optimizer) is not torch.optim.SGD or ("step" in vars(optimizer) and not has_scheduler(optimizer)):
        return False
    if any(getattr(optimizer, name, None) is not None for name in ("grad_scale", "found_inf")):
        return False  # a GradScaler has left the unscaling to the fused kernel
    return all(
        not group["differentiable"] and _is_plain(parameter, parameter.grad)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.grad is not None
    )


def _is_plain(parameter: torch.Tensor, gradient: torch.Tensor) -> bool:
    return parameter.dtype in (torch.float32, torch.float64) and all(
        type(each) in (torch.Tensor, torch.nn.Parameter)
        and each.is_cpu
        and each.layout == torch.strided
        and each.dtype == parameter.dtype
        for each in (parameter, gradient)
    )


@torch.no_grad()
def _step(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            tensors, is_first = [parameter, parameter.grad], False
            if group["momentum"] != 0:
                state = optimizer.state[parameter]
                if is_first := state.get("momentum_buffer") is None:
                    state["momentum_buffer"] = torch.empty_like(parameter.grad)
                tensors.append(state["momentum_buffer"])
            for each in _slices(tensors):
                _step_slice(group, *each, is_first=is_first)


def _slices(tensors: Sequence[torch.Tensor]) -> Iterator[Sequence[torch.Tensor]]:
    """Views of the same values of each tensor, whatever their strides."""
    first = tensors[0]
    if first.numel() <= SLICE_VALUES:
        yield tensors
        return
    outermost = max((dim for dim in range(first.dim()) if first.size(dim) > 1), key=first.stride)
    rows = max(1, SLICE_VALUES * first.size(outermost) // first.numel())
    for views in zip(*(torch.split(each, rows, outermost) for each in tensors), strict=True):
        yield from _slices(views)


def _step_slice(
    group: dict[str, Any],
    parameter: torch.Tensor,
    gradient: torch.Tensor,
    buffer: torch.Tensor | None = None,
    *,
    is_first: bool,
) -> None:
    lr, momentum, dampening, decay = (float(group[key]) for key in ("lr", "momentum", "dampening", "weight_decay"))
    scratch = torch.empty_like(parameter)
    if group["maximize"]:
        gradient = gradient.neg()
    if decay:
        gradient = parameter.mul(decay).add_(gradient)
    if buffer is not None:
        if is_first:
            buffer.copy_(gradient)
        else:
            buffer.mul_(momentum).add_(torch.mul(gradient, 1 - dampening, out=scratch) if dampening else gradient)
        gradient = torch.mul(buffer, momentum, out=scratch).add_(gradient) if group["nesterov"] else buffer
    parameter.sub_(torch.mul(gradient, lr, out=scratch))

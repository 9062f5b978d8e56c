"""Loss scaling, in each of the ways that a trainer may use a GradScaler."""

from __future__ import annotations

from typing import Any

import torch


def unscale(wrapper: torch.optim.Optimizer, inner: torch.optim.Optimizer, scaler: Any) -> bool:
    """Unscale the gradients unless the trainer has, through either optimizer. Return False if they overflowed."""
    if hasattr(wrapper, "found_inf"):  # the call came from `scaler.step(wrapper)`
        if (scale := vars(wrapper)["grad_scale"]) is not None:
            for group in inner.param_groups:
                for gradient in (each.grad for each in group["params"] if each.grad is not None):
                    gradient.mul_(scale.double().reciprocal().float().to(gradient.device))
        return not wrapper.found_inf
    if scaler is None or not scaler.is_enabled():
        return True
    states = scaler._per_optimizer_states  # a scaler has no public way to tell what it has unscaled
    done = [each for each in (wrapper, inner) if id(each) in states and states[id(each)]["found_inf_per_device"]]
    if not done:
        scaler.unscale_(inner)
    return not any(states[id(done[0] if done else inner)]["found_inf_per_device"].values())

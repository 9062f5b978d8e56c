"""The default outer optimizer: Nesterov SGD whose momentum each round sets, as `p2pavg.run.weighing` says.

Each parameter group says whether it follows that rule. So the rule travels with the other settings, in checkpoints and
downloads, and a checkpoint that doesn't mention it goes on with its fixed momentum.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from p2pavg.optim.replica import exact_sgd

RULE = "default_rule"


def default_optimizer(parameters: Sequence[torch.Tensor]) -> torch.optim.Optimizer:
    group = {"params": parameters, "momentum": 0.0, RULE: True}
    return torch.optim.SGD([group], lr=1.0, momentum=0.9, nesterov=True)  # which refuses a default momentum of 0


def set_momentum(groups: Iterable[dict[str, Any]], momentum: float) -> None:
    for group in groups:
        if group.get(RULE):
            group["momentum"] = momentum


def step(optimizer: torch.optim.Optimizer) -> None:
    """At momentum 0 SGD leaves its buffer alone, and a later round would go on from a stale one."""
    exact_sgd.step(optimizer)
    for group in (each for each in optimizer.param_groups if each.get(RULE) and not each["momentum"]):
        for parameter in group["params"]:
            if parameter.grad is not None:
                state = optimizer.state[parameter]
                if state.get("momentum_buffer") is None:
                    state["momentum_buffer"] = torch.empty_like(parameter.grad)
                state["momentum_buffer"].copy_(parameter.grad)

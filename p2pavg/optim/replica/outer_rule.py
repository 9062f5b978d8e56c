"""The default outer optimizer: Nesterov SGD whose momentum each round sets, as `p2pavg.run.weighing` says.

Each parameter group says whether it follows that rule. So the rule travels with the other settings, in checkpoints and
downloads, and a checkpoint that doesn't mention it goes on with its fixed momentum.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

RULE = "default_rule"


def default_optimizer(parameters: Sequence[torch.Tensor]) -> torch.optim.Optimizer:
    group = {"params": parameters, "momentum": 0.0, RULE: True}
    return torch.optim.SGD([group], lr=1.0, momentum=0.9, nesterov=True)  # which refuses a default momentum of 0


def set_momentum(groups: Iterable[dict[str, Any]], momentum: float) -> None:
    for group in groups:
        if group.get(RULE):
            group["momentum"] = momentum

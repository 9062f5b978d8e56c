"""What the inner optimizer's state needs when the model is given other values."""

from __future__ import annotations

import torch


def reset_state(inner: torch.optim.Optimizer) -> None:
    inner.state.clear()

"""A few integers in a companion, on which all peers of a run agree."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from p2pavg.optim.site.model import Model


class Variable(torch.nn.Module):
    """A round takes integers whole from one peer, where it would average floats."""

    numbers: torch.Tensor

    def __init__(self, model: Model, key: str, numbers: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("numbers", torch.tensor(numbers, dtype=torch.int64, device="cpu"))
        model.attach(key, self)

    def read(self) -> list[int]:
        return self.numbers.tolist()

    def write(self, numbers: Sequence[int]) -> None:
        self.numbers.copy_(self.numbers.new_tensor(numbers))

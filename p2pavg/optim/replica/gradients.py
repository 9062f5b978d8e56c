"""The replica of an `Optimizer` that averages gradients."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from p2pavg.optim.replica.fragments import whole
from p2pavg.optim.replica.outer_step import DirectStep
from p2pavg.optim.replica.replica import Replica, wide
from p2pavg.optim.replica.torch_optimizers import check_steps_on_mean
from p2pavg.optim.site.site import Site


class GradientReplica(Replica):
    """The model itself is shared, and only the mean of all peers' gradients moves it."""

    has_copies = False

    def __init__(self, site: Site, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(site, fragments=1)
        parameters = site.parameters
        check_steps_on_mean("optimizer", optimizer, "with use_local_updates=True")
        self.optimizer, self.shared = optimizer, parameters
        self.fragments = [whole([each.numel() for each in parameters])]
        self.buffers = [[torch.zeros_like(each, dtype=wide(each.dtype)) for each in parameters]]
        self._step = DirectStep(optimizer, parameters, self.fragments)

    @torch.no_grad()
    def accumulate(self, before: int, added: int) -> None:
        """The buffers hold a running mean, so they are ready for a round at any time."""
        share = added / (before + added)
        without = {index for index, each in enumerate(self.shared) if each.grad is None}
        self.unused = self.unused & without if before else without
        for buffer, parameter in zip(self.buffers[0], self.shared, strict=True):
            if before:
                buffer.mul_(1 - share)
            else:
                buffer.zero_()
            if parameter.grad is not None:
                buffer.add_(parameter.grad, alpha=share)

    def read_model(self) -> None:
        """They are the same tensors."""

    def write_parameters(self) -> None:
        """They are the same tensors."""

    def matches_model(self) -> bool:
        return True

    def launch(self, fragment: int) -> None:
        self._measured = None
        self.measure(fragment, steps=0)  # here, since this thread's stream wrote the buffers if they are on a device

    def _fill_buffers(self, fragment: int) -> None:
        """`accumulate` has done it."""

    def write_fragment(self, fragment: int, values: Sequence[torch.Tensor]) -> None:
        """They are the same tensors."""

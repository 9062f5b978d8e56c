"""The replica of an `Optimizer` that averages gradients."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from p2pavg.allreduce.tensors.backends import backend_for
from p2pavg.optim.replica.fragments import lay_out, whole
from p2pavg.optim.replica.outer_step import DirectStep
from p2pavg.optim.replica.replica import Replica
from p2pavg.optim.replica.torch_optimizers import check_steps_on_mean
from p2pavg.optim.site import tensors
from p2pavg.optim.site.site import Site
from p2pavg.run.messages import Update


class GradientReplica(Replica):
    """The model itself is shared, and only the mean of all peers' gradients moves it.

    Gradients accumulate on the model's device. A round works on them there if the native code can, while the trainer
    waits, and otherwise on a copy in host memory that the trainer makes.
    """

    has_copies = False

    def __init__(self, site: Site, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(site, fragments=1)
        parameters = site.parameters
        check_steps_on_mean("optimizer", optimizer, "with use_local_updates=True")
        self.optimizer, self.shared = optimizer, parameters
        self.fragments = [whole([each.numel() for each in parameters])]
        self._gradients = own = [torch.zeros_like(each, dtype=tensors.wide(each.dtype)) for each in parameters]
        self._is_copied = any(backend_for(each.device).copies for each in own)
        self.buffers = lay_out(self.fragments, own) if self._is_copied else [own]
        self._step = DirectStep(optimizer, parameters, self.fragments)
        self._update = Update(0.0)

    @property
    def own_tensors(self) -> Sequence[torch.Tensor]:
        return self._gradients

    def _offered(self) -> Iterable[torch.Tensor]:
        state = [*self.optimizer.param_groups, *self.optimizer.state.values()]
        return [*super()._offered(), *tensors.tensors_in(state)]

    @torch.no_grad()
    def accumulate(self, before: int, added: int) -> None:
        """It keeps a running mean, which is ready for a round at any time."""
        share = added / (before + added)
        without = {index for index, each in enumerate(self.shared) if each.grad is None}
        self.unused = self.unused & without if before else without
        for buffer, parameter in zip(self._gradients, self.shared, strict=True):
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
        """It measures now, since the tensors may be on a device, which a worker leaves alone."""
        for host, own in zip(self.buffers[0], self._gradients, strict=True) if self._is_copied else ():
            host.copy_(own)
        digest, mean = tensors.digest_in_place(self.shared), self.buffers[0]
        self._update = Update(tensors.norm(mean), digest, tensors.fingerprint(mean), extras=self.extras.offers())

    def measure(self, fragment: int, steps: int) -> Update:
        return self._update

    def write_fragment(self, fragment: int) -> None:
        """They are the same tensors."""

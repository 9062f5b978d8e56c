"""The replica of DiLoCo, and of an `Optimizer` that takes local steps.

A method whose name ends in `_here` is one rank's part. Only a site's first rank has one, unless the state is sharded.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch

from p2pavg.net.identity import PeerID
from p2pavg.optim.replica.fragments import cut, lay_out, whole
from p2pavg.optim.replica.measures import Meter, Reading, Sample
from p2pavg.optim.replica.outer_rule import RULE
from p2pavg.optim.replica.outer_step import DirectStep, SgdStep, is_elementwise, make_ahead_step
from p2pavg.optim.replica.replica import Replica
from p2pavg.optim.replica.spread import Spread
from p2pavg.optim.replica.torch_optimizers import Factory, build_optimizer, check_steps_on_mean, parameters_of, set_mode
from p2pavg.optim.replica.update_payload import Staged
from p2pavg.optim.site.shards import Fragment
from p2pavg.optim.site.site import Site
from p2pavg.optim.site.tensors import wide
from p2pavg.run.events import Mean
from p2pavg.run.messages import Advance, Update
from p2pavg.run.position import Cadence
from p2pavg.run.weighing import Weighing

T = TypeVar("T")


def build_outer_optimizer(factory: Factory, shared: Sequence[torch.Tensor]) -> torch.optim.Optimizer:
    optimizer = build_optimizer("outer_optimizer", factory, shared)
    if set(map(id, parameters_of(optimizer))) != set(map(id, shared)):
        raise ValueError("outer_optimizer must optimize all the parameters that it is given, and no others")
    check_steps_on_mean("outer_optimizer", optimizer, "as inner_optimizer")
    for group in optimizer.param_groups:
        group.setdefault(RULE, False)  # a download replaces only the settings that its donor has
    set_mode(optimizer, "train")  # the shared parameters are always those that training goes on from
    return optimizer


class OuterReplica(Replica):
    """The model moves away from the shared parameters, and the mean distance is the outer optimizer's gradient.

    The copies are in host memory, in at least fp32.
    """

    has_copies = True

    def __init__(self, site: Site, factory: Factory, cadence: Cadence) -> None:
        shapes = [(each.shape if site.is_first_rank else (0,), wide(each.dtype)) for each in site.parameters]
        self.shared = [torch.zeros(shape, dtype=dtype, device="cpu", requires_grad=True) for shape, dtype in shapes]
        self.optimizer = build_outer_optimizer(factory, self.shared)
        ahead = cadence.streams and is_elementwise(self.optimizer)
        fragments = cut([each.numel() for each in site.parameters], cadence.fragments, through_tensors=ahead)
        own = fragments if site.is_first_rank else [() for _ in fragments]
        self._set_up(site, cadence, own, Meter(Spread(fragments, 1), 0))

    def _set_up(self, site: Site, cadence: Cadence, fragments: Sequence[Fragment], meter: Meter) -> None:
        super().__init__(site, cadence.fragments)
        self._site, self._keep, self.fragments, self._meter = site, cadence.keep, fragments, meter
        self._everything = whole([each.numel() for each in site.parameters])
        ahead = cadence.streams and is_elementwise(self.optimizer)
        pinned = any(each.is_cuda for each in site.parameters)
        self._is_staged = pinned and not ahead  # new values then reach the device through `launched`, which is free
        self.launched = lay_out(fragments, self.shared, pinned=pinned)  # the model's values, as they left
        # While the trainer goes on it may save a checkpoint, which needs those values whatever the round has done.
        self.buffers = lay_out(fragments, self.shared) if cadence.overlap else self.launched
        given = self.optimizer, self.shared, fragments
        self._step = make_ahead_step(*given, site.parameters) if ahead else DirectStep(*given)
        self.reads_staged = isinstance(self._step, SgdStep)
        self._measured: Update | None = None
        self._landed: Sequence[torch.Tensor] = ()  # the last fragment's new values

    def _on_trainers(self, method: Callable[..., T], *args: object) -> list[T]:
        return [method(*args)]

    def _on_workers(self, method: Callable[..., T], *args: object) -> list[T]:
        return [method(*args)]

    def _shared_values(self, fragment: int) -> list[torch.Tensor]:
        return [piece.of(self.shared[piece.parameter].detach()) for piece in self.fragments[fragment]]

    # To and from the model

    def read_model(self) -> None:
        self._site.read(self._everything, [each.detach() for each in self.shared])

    def write_parameters(self) -> None:
        self.settle()
        self._site.write(self._everything, [each.detach() for each in self.shared])

    def matches_model(self) -> bool:
        pairs = zip(self.shared, self._site.gather(self._everything), strict=True)
        return all(torch.equal(shared.detach().to(own.dtype), own.cpu()) for shared, own in pairs)

    def _read_here(self, fragment: int, into: Sequence[torch.Tensor]) -> None:
        self._site.read(self.fragments[fragment], into)

    def _write_here(self, fragment: int, values: Sequence[torch.Tensor], keep: float) -> None:
        self._site.write(self.fragments[fragment], values, keep)

    def launch(self, fragment: int) -> None:
        self._measured = None
        self._on_trainers(self._launch_here, fragment)

    def _launch_here(self, fragment: int) -> None:
        if self.launched is self.buffers:
            self.settle()  # which still needs the last mean
        self._read_here(fragment, self.launched[fragment])
        self._step.read_settings()

    def restore_launched(self, fragment: int, values: Sequence[torch.Tensor]) -> None:
        self._site.copier.wait()
        for own, saved in zip(self.launched[fragment], values, strict=True):
            own.copy_(saved)
        self._measured = None

    def copy_launched(self, fragment: int) -> list[torch.Tensor]:
        self._site.copier.wait()
        return [each.clone() for each in self.launched[fragment]]

    def write_fragment(self, fragment: int) -> None:
        self._on_trainers(self._write_landed_here, fragment)

    def _write_landed_here(self, fragment: int) -> None:
        values = self._landed
        if self._is_staged:
            values = [pinned.copy_(each) for pinned, each in zip(self.launched[fragment], values, strict=True)]
        self._write_here(fragment, values, self._keep)
        if self._is_staged:
            self._site.copier.wait()  # before any round can write there

    # Rounds

    def measure(self, fragment: int, steps: int) -> Update:
        if self._measured is None:
            reading = Reading.of_all(self._on_workers(self._measure_here, fragment))
            signs, extras = self.signs.measure(fragment, reading.update, reading.shared, steps), self.extras.offers()
            self._measured = Update(reading.norm, reading.digest, reading.fingerprint, signs=signs, extras=extras)
        return self._measured

    def _measure_here(self, fragment: int) -> Reading:
        self.settle()
        self._site.copier.wait()
        dtypes = [self._site.parameters[piece.parameter].dtype for piece in self.fragments[fragment]]
        shared, launched = self._shared_values(fragment), self.launched[fragment]
        return self._meter.subtract(fragment, shared, launched, self.buffers[fragment], dtypes)

    def hold(
        self, advance: Advance, weighing: Weighing, own: PeerID, extras: Sequence[torch.Tensor], staged: Staged
    ) -> None:
        if advance.norm is not None:
            mean = np.concatenate(self._on_workers(self._prepare_here, advance, staged))
            self.signs.on_mean(advance.fragment, mean, weighing, own)
        super().hold(advance, weighing, own, extras, staged)

    def _prepare_here(self, advance: Advance, staged: Staged) -> Sample:
        buffers = self.buffers[advance.fragment]
        self._step.prepare(advance, staged or buffers)
        return self._meter.sample(advance.fragment, buffers, staged)

    def _take_step(self, advance: Advance) -> None:
        self._on_trainers(self._step_here, advance)

    def _step_here(self, advance: Advance) -> None:
        with self.lock:
            if advance.norm is None:
                self._landed = self._shared_values(advance.fragment)
            else:
                self._landed = self._step.land(advance, self.staged or self.buffers[advance.fragment])

    def _repeat_step(self, advance: Advance, mean: Mean) -> None:
        self._site.copier.wait()
        super()._repeat_step(advance, mean)

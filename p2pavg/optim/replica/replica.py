"""The state that all peers of a run have bit for bit, what each contributes to a round, and what the mean does.

The trainer's thread launches and lands, and a worker measures and holds. `Run` never lets two of those overlap. Only
a snapshot and `settle` come at any time, and `lock` is for them.

`settle` writes only what a landing has already decided, so it is the same whoever runs it, and whoever first needs the
result does. Left to the trainer's thread it would cost every landing a step's time, and a hung trainer couldn't donate.
Left to a worker, a checkpoint would wait for a thread that is gone after a shutdown, or that needs the lock which a
signal handler's own thread holds.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from p2pavg.allreduce.tensors.torch_bridge import export
from p2pavg.locks import SafeLock, signals_deferred
from p2pavg.net.identity import PeerID
from p2pavg.optim.replica import optimizer_state, passes
from p2pavg.optim.replica.extras import Extras
from p2pavg.optim.replica.outer_step import DirectStep
from p2pavg.optim.replica.signs import SignMeter
from p2pavg.optim.replica.update_payload import Staged
from p2pavg.optim.site import tensors
from p2pavg.optim.site.errands import Errands
from p2pavg.optim.site.shards import Fragment
from p2pavg.optim.site.site import Site
from p2pavg.run.events import Mean, Unapplied
from p2pavg.run.messages import Advance, Update
from p2pavg.run.position import Position
from p2pavg.run.weighing import Weighing


class Replica(ABC):
    optimizer: torch.optim.Optimizer  # steps `shared` with the mean
    shared: Sequence[torch.Tensor]
    fragments: Sequence[Fragment]
    buffers: Sequence[Sequence[torch.Tensor]]  # what is averaged, for each fragment
    has_copies: bool  # whether `shared` is other than the model's own parameters
    reads_staged = False  # its step decodes the mean as it goes, so a round needn't write that to the buffers
    _step: DirectStep

    def __init__(self, site: Site, fragments: int) -> None:
        self.extras, self.errands, self._model = Extras(site, fragments), Errands(site.model), site.model
        self.signs = SignMeter(fragments)  # of moves; gradients have none
        self.lock = SafeLock()
        self.position: Position | None = None  # whose lineage and norms `shared` has; None while others mustn't take it
        self.held: Unapplied | None = None  # a committed round that hasn't landed
        self.staged: Staged = ()  # its mean, while the buffers lack that
        self.in_transit = False
        self.unused: set[int] = set()  # the parameters that have had no gradient in this peer's update

    @property
    def own_tensors(self) -> Sequence[torch.Tensor]:
        """One for each parameter, which the model lacks: the shared copies, or else the accumulated gradients."""
        return self.shared

    @property
    def forms(self) -> Sequence[torch.Tensor]:
        """With the shapes and dtypes that those have on a site of one process."""
        return self.own_tensors

    def forms_in(self, fragment: int) -> Sequence[torch.Tensor]:
        """Likewise, of that fragment's pieces."""
        return self.buffers[fragment]

    def before_return(self, *, finished: bool) -> None:
        """At the end of each of the trainer's calls."""
        self.errands.before_return(self._offered, finished=finished)

    def _offered(self) -> Iterable[torch.Tensor]:
        """What downloads usually read, of all that may be on a device."""
        return tensors.tensors_in([self._model.extras[name].get() for name in self._model.buffers()])

    @contextlib.contextmanager
    def transit(self) -> Iterator[None]:
        """Meanwhile the optimizer's `state_dict` and `load_state_dict` serve a download, and not a checkpoint."""
        with self.lock:
            self.settle()
            self.unstage()
            self.in_transit = True
            try:
                yield
            finally:
                self.in_transit = False

    @abstractmethod
    def read_model(self) -> None:
        """Make the model's parameters the shared ones."""

    @abstractmethod
    def write_parameters(self) -> None: ...

    def write_model(self) -> None:
        self.write_parameters()
        self.extras.write_model()

    @abstractmethod
    def matches_model(self) -> bool: ...

    @abstractmethod
    def launch(self, fragment: int) -> None:
        """Take this peer's part from the model."""

    @abstractmethod
    def write_fragment(self, fragment: int) -> None:
        """Give the model what has just landed."""

    @abstractmethod
    def measure(self, fragment: int, steps: int) -> Update:
        """Make the launched update ready for rounds, and describe it."""

    def root_digest(self, prefix: bytes) -> bytes:
        return tensors.root_digest(self.shared, prefix)

    def is_finite(self) -> bool:
        return tensors.are_finite(self.shared)

    def copy_mean(self, fragment: int, staged: Staged) -> Mean:
        """That a round has left, for a `replay`."""
        _decode(staged, self.buffers[fragment])
        return self.errands.run(lambda reach: [each.to("cpu", copy=True) for each in reach(self.buffers[fragment])])

    def read_settings(self) -> None:
        """For a fragment that was in flight in a checkpoint. A launch reads them by itself."""
        self._step.read_settings()

    def restore_unused(self, indices: Iterable[int]) -> None:
        self.unused = {index for index in indices if index < len(self.shared)}

    def hold(
        self, advance: Advance, weighing: Weighing, own: PeerID, extras: Sequence[torch.Tensor], staged: Staged
    ) -> None:
        """Keep the mean, which a round has left staged or else in the buffers, and the extras, until they land."""
        mean = () if advance.norm is None else self.buffers[advance.fragment]
        with self.lock:
            self.held, self.staged = Unapplied(advance, [*mean, *extras]), staged

    def unstage(self) -> None:
        """Give the buffers the held mean, before a download reads them or another round takes its room."""
        with self.lock:
            if self.held:
                _decode(self.staged, self.buffers[self.held.advance.fragment])
            self.staged = ()

    def land(self, position: Position, advance: Advance) -> None:
        with self.lock:
            self._take_step(advance)
            self.signs.land()
            self.extras.land(advance.extras, self.held.extras if self.held else ())
            self.position, self.held, self.staged = position, None, ()
            self.errands.on_change()

    def _take_step(self, advance: Advance) -> None:
        if advance.norm is not None:
            self._step.land(advance, self.buffers[advance.fragment])

    def adopt(self, parameters: Sequence[Any], packed: optimizer_state.Packed) -> None:
        """Take a donor's."""
        with self.transit():
            self.optimizer.load_state_dict(saved := optimizer_state.unpack(self.optimizer, packed))
        optimizer_state.undo_casts(self.optimizer, saved)
        for parameter, value in zip(self.shared, parameters, strict=True):
            parameter.detach().copy_(value)

    def replay(self, missed: Unapplied) -> None:
        """Apply a round that the others applied while this peer downloaded their state."""
        self.extras.land(missed.advance.extras, missed.extras)
        if missed.advance.norm is not None:
            self._repeat_step(missed.advance, missed.update)

    def _repeat_step(self, advance: Advance, mean: Mean) -> None:
        self._step.read_settings()
        self._step.prepare(advance, mean)
        self._step.land(advance, mean)
        self.settle()

    @property
    def is_settled(self) -> bool:
        return self._step.is_settled

    def settle(self) -> None:
        """Bring `shared` and the optimizer's state up to the last landing."""
        with self.lock:
            if not self.is_settled:
                with signals_deferred():
                    self._step.settle()

    def settle_everywhere(self) -> None:
        """On all ranks that have a part of the state. It is for a worker."""
        self.settle()

    def show(self, position: Position | None) -> None:
        """Offer downloads the shared state, as that of `position`. With None, offer nothing."""
        with self.lock:
            self.settle()
            self.position, self.held, self.staged = position, None, ()
            self.errands.on_change()


def _decode(staged: Staged, buffers: Sequence[torch.Tensor]) -> None:
    for mean, buffer in zip(staged, buffers, strict=False):
        passes.engine.decode(mean, 0, 1, export(buffer))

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

import torch

from p2pavg.locks import SafeLock, signals_deferred
from p2pavg.net.identity import PeerID
from p2pavg.optim.replica.extras import Extras
from p2pavg.optim.replica.fragments import cut, lay_out, whole
from p2pavg.optim.replica.outer_rule import RULE
from p2pavg.optim.replica.outer_step import AheadStep, DirectStep, is_elementwise
from p2pavg.optim.replica.signs import SignMeter
from p2pavg.optim.replica.torch_optimizers import Factory, build_optimizer, check_steps_on_mean, parameters_of, set_mode
from p2pavg.optim.site import tensors
from p2pavg.optim.site.errands import Errands
from p2pavg.optim.site.site import Fragment, Site
from p2pavg.run.events import Unapplied
from p2pavg.run.messages import Advance, Update
from p2pavg.run.position import Cadence, Position
from p2pavg.run.weighing import Weighing


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Replica(ABC):
    optimizer: torch.optim.Optimizer  # steps `shared` with the mean
    shared: Sequence[torch.Tensor]
    fragments: Sequence[Fragment]
    buffers: Sequence[Sequence[torch.Tensor]]  # what is averaged, for each fragment
    has_copies: bool  # whether `shared` is other than the model's own parameters
    _step: DirectStep

    def __init__(self, site: Site, fragments: int) -> None:
        self.extras, self.errands, self._model = Extras(site, fragments), Errands(site.model), site.model
        self.signs = SignMeter(fragments)  # of moves; gradients have none
        self.lock = SafeLock()
        self.position: Position | None = None  # whose lineage and norms `shared` has; None while others mustn't take it
        self.held: Unapplied | None = None  # a committed round that hasn't landed
        self.in_transit = False
        self.unused: set[int] = set()  # the parameters that have had no gradient in this peer's update
        self._measured: Update | None = None

    @property
    def own_tensors(self) -> Sequence[torch.Tensor]:
        """One for each parameter, which the model lacks: the shared copies, or else the accumulated gradients."""
        return self.shared if self.has_copies else self.buffers[0]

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
    def _fill_buffers(self, fragment: int) -> None: ...

    @abstractmethod
    def write_fragment(self, fragment: int, values: Sequence[torch.Tensor]) -> None: ...

    def measure(self, fragment: int, steps: int) -> Update:
        """Make the launched update ready for rounds, and describe it."""
        if self._measured is None:
            self._fill_buffers(fragment)
            update, shared = self.buffers[fragment], self._shared_values(fragment)
            signs = self.signs.measure(fragment, update, shared, steps) if self.has_copies else None
            norm, fingerprint = tensors.norm(update), tensors.fingerprint(update)
            self._measured = Update(norm, fingerprint=fingerprint, signs=signs, extras=self.extras.offers())
        return self._measured

    def read_settings(self) -> None:
        """For a fragment that was in flight in a checkpoint. A launch reads them by itself."""
        self._step.read_settings()

    def restore_unused(self, indices: Iterable[int]) -> None:
        self.unused = {index for index in indices if index < len(self.shared)}

    def digest(self, fragment: int) -> bytes:
        return tensors.fast_digest(self._shared_values(fragment))

    def _shared_values(self, fragment: int) -> list[torch.Tensor]:
        return [piece.of(self.shared[piece.parameter].detach()) for piece in self.fragments[fragment]]

    def hold(self, advance: Advance, weighing: Weighing, own: PeerID, extras: Sequence[torch.Tensor]) -> None:
        """Keep the mean, which a round has left in the buffers, and the extras, until its fragment lands."""
        mean = () if advance.norm is None else self.buffers[advance.fragment]
        if mean:
            self.signs.on_mean(advance.fragment, mean, weighing, own)
            self._step.prepare(advance, mean)
        with self.lock:
            self.held = Unapplied(advance, [*mean, *extras])

    def land(self, position: Position, advance: Advance) -> Sequence[torch.Tensor]:
        """Take the outer step. Return the fragment's new values, for `write_fragment`."""
        fragment = advance.fragment
        with self.lock:
            if advance.norm is None:
                values: Sequence[torch.Tensor] = self._shared_values(fragment)
            else:
                values = self._step.land(advance, self.buffers[fragment])
            self.signs.land()
            self.extras.land(advance.extras, self.held.extras if self.held else ())
            self.position, self.held = position, None
            self.errands.on_change()
        return values

    def replay(self, missed: Unapplied) -> None:
        """Apply a round that the others applied while this peer downloaded their state."""
        self.extras.land(missed.advance.extras, missed.extras)
        if missed.advance.norm is not None:
            self._step.read_settings()
            self._step.prepare(missed.advance, missed.update)
            self._step.land(missed.advance, missed.update)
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

    def show(self, position: Position | None) -> None:
        """Offer downloads the shared state, as that of `position`. With None, offer nothing."""
        with self.lock:
            self.settle()
            self.position, self.held = position, None
            self.errands.on_change()


class OuterReplica(Replica):
    """The model moves away from the shared parameters, and the mean distance is the outer optimizer's gradient.

    The copies are in host memory, in at least fp32, and only on a site's first rank.
    """

    has_copies = True

    def __init__(self, site: Site, factory: Factory, cadence: Cadence) -> None:
        super().__init__(site, cadence.fragments)
        self._site, self._keep = site, cadence.keep
        shapes = [(each.shape if site.is_first_rank else (0,), wide(each.dtype)) for each in site.parameters]
        self.shared = [torch.zeros(shape, dtype=dtype, device="cpu", requires_grad=True) for shape, dtype in shapes]
        self.optimizer = build_optimizer("outer_optimizer", factory, self.shared)
        if set(map(id, parameters_of(self.optimizer))) != set(map(id, self.shared)):
            raise ValueError("outer_optimizer must optimize all the parameters that it is given, and no others")
        check_steps_on_mean("outer_optimizer", self.optimizer, "as inner_optimizer")
        for group in self.optimizer.param_groups:
            group.setdefault(RULE, False)  # a download replaces only the settings that its donor has
        set_mode(self.optimizer, "train")  # the shared parameters are always those that training goes on from
        sizes, ahead = [each.numel() for each in site.parameters], cadence.streams and is_elementwise(self.optimizer)
        self._everything, fragments = whole(sizes), cut(sizes, cadence.fragments, through_tensors=ahead)
        self.fragments = fragments if site.is_first_rank else [() for _ in fragments]
        pinned = site.is_first_rank and any(each.is_cuda for each in site.parameters)
        self._is_staged = pinned and not ahead  # new values then reach the device through `launched`, which is free
        self.launched = lay_out(self.fragments, self.shared, pinned=pinned)  # the model's values, as they left
        # While the trainer goes on it may save a checkpoint, which needs those values whatever the round has done.
        self.buffers = lay_out(self.fragments, self.shared) if cadence.overlap else self.launched
        given = self.optimizer, self.shared, self.fragments
        self._step = AheadStep(*given, pinned=pinned) if ahead else DirectStep(*given)

    def read_model(self) -> None:
        self._site.read(self._everything, [each.detach() for each in self.shared])

    def write_parameters(self) -> None:
        self.settle()
        self._site.write(self._everything, [each.detach() for each in self.shared])

    def matches_model(self) -> bool:
        pairs = zip(self.shared, self._site.gather(self._everything), strict=True)
        equal = [torch.equal(shared.detach().to(own.dtype), own.cpu()) for shared, own in pairs]  # read to its end
        return all(equal)

    def launch(self, fragment: int) -> None:
        if self.launched is self.buffers:
            self.settle()  # which still needs the last mean
        self._site.read(self.fragments[fragment], self.launched[fragment])
        self._measured = None
        self._step.read_settings()

    def restore_launched(self, fragment: int, values: Sequence[torch.Tensor]) -> None:
        self._site.copier.wait()
        for own, saved in zip(self.launched[fragment], values, strict=True):
            own.copy_(saved)
        self._measured = None

    def copy_launched(self, fragment: int) -> list[torch.Tensor]:
        self._site.copier.wait()
        return [each.clone() for each in self.launched[fragment]]

    def _fill_buffers(self, fragment: int) -> None:
        self._site.copier.wait()
        for number, shared in enumerate(self._shared_values(fragment)):
            # A bf16 model set out from the rounded values. Counting the rounding as progress would undo the fp32 state.
            start = shared.to(self._site.parameters[self.fragments[fragment][number].parameter].dtype)
            torch.sub(start, self.launched[fragment][number], out=self.buffers[fragment][number])

    def replay(self, missed: Unapplied) -> None:
        self._site.copier.wait()
        super().replay(missed)

    def write_fragment(self, fragment: int, values: Sequence[torch.Tensor]) -> None:
        if self._is_staged:
            values = [pinned.copy_(each) for pinned, each in zip(self.launched[fragment], values, strict=True)]
        self._site.write(self.fragments[fragment], values, self._keep)
        if self._is_staged:
            self._site.copier.wait()  # before any round can write there

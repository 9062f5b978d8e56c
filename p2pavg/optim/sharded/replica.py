"""A replica whose values are cut among the site's ranks, as `spread.py` says.

Each rank's `shared` are flat, with only its own values of each parameter, and its optimizer steps those. The first rank
decides, and has every rank do its part: the trainers move values to and from the model and land, and the workers do
all that a round or a download needs. The first one's settings of the optimizer count.

A checkpoint is loaded by each rank alone, so it is only put aside until the next call, when all can compare theirs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch

from p2pavg.averaging.snapshots import bytes_of
from p2pavg.internals.torch import has_step_hooks
from p2pavg.optim.replica import optimizer_state
from p2pavg.optim.replica.measures import Meter, Sample
from p2pavg.optim.replica.outer import OuterReplica, build_outer_optimizer
from p2pavg.optim.replica.outer_step import COUNT, is_elementwise
from p2pavg.optim.replica.torch_optimizers import Factory
from p2pavg.optim.replica.update_payload import Staged
from p2pavg.optim.sharded.encoding import Encoding
from p2pavg.optim.sharded.rows import Contents, Rows, State, kinds_in, without_values
from p2pavg.optim.sharded.store import Place, Scattered, Store, form
from p2pavg.optim.site import tensors
from p2pavg.optim.site.site import ShardedSite, Site
from p2pavg.run.events import Mean
from p2pavg.run.messages import Advance
from p2pavg.run.position import Cadence

T = TypeVar("T")
_Settings = Sequence[Mapping[str, Any]]


class Recut(NamedTuple):
    """A rank's rows from a checkpoint with another number of fragments, which has none in flight."""

    rows: torch.Tensor
    fragments: int


class Loaded(NamedTuple):
    """What a rank has of a checkpoint: its own parts, or else whole tensors, which only the first rank keeps."""

    contents: Contents
    mark: str | None = None  # with own parts: of the moment at which they were saved
    fault: str | None = None
    recut: Recut | None = None


class Arrived(NamedTuple):
    """A downloaded state's tensors: indices into `parts`, small ones that all ranks need, and None for the others."""

    parts: Scattered
    tensors: Sequence[int | torch.Tensor | None]


class KeptMean(NamedTuple):
    parts: Scattered
    first: int | None  # of its pieces among those. With None they are one, in wire form


class ShardedReplica(OuterReplica):
    def __init__(
        self, site: ShardedSite, optimizer: torch.optim.Optimizer, shared: Sequence[torch.Tensor], cadence: Cadence
    ) -> None:
        """`shared` are the optimizer's parameters, which so far have their whole shapes and no memory."""
        self._forms, self.site, self._crew = [each.detach() for each in shared], site, site.crew
        self.rows = Rows(self._forms, cadence.fragments, site.rank, site.size)
        self.spread = spread = self.rows.spread
        own, sizes = spread.local(site.rank, len(shared))
        for parameter, size in zip(shared, sizes, strict=True):
            parameter.data = torch.zeros(size, dtype=parameter.dtype, device="cpu")
            if state := optimizer.state.get(parameter):  # Adagrad's, which is one value all over
                state |= {name: each.reshape(-1)[:size].clone() for name, each in state.items() if name != COUNT}
        self.optimizer, self.shared = optimizer, shared
        self._set_up(site, cadence, own, Meter(spread, site.rank))
        self.store = Store(site.crew, spread, self._forms)
        self.encoding = Encoding(site.crew, spread, self.buffers, self.settle)
        self.loaded: Loaded | None = None
        self.has_values = False  # they are the model's, or a checkpoint's
        site.crew.offer(self._with_settings, self._describe_loaded_here, self.settle, self._keep_here, self._row_here)
        site.crew.offer(self._measure_here, self._prepare_here, self._keep_mean_here)

    @property
    def forms(self) -> Sequence[torch.Tensor]:
        return self._forms

    def forms_in(self, fragment: int) -> Sequence[torch.Tensor]:
        return list(map(self.store.form_of, self.store.places_in(fragment)))

    def _on_trainers(self, method: Callable[..., T], *args: object) -> list[T]:
        self.site.survey()
        settings = list(map(optimizer_state.hyperparameters, self.optimizer.param_groups))
        return self._crew.each(self._with_settings, settings, method.__name__, args)

    def _with_settings(self, settings: _Settings, method: str, args: Sequence[object]) -> Any:
        for group, first in zip(self.optimizer.param_groups, settings, strict=True):
            group.update(first)
        return getattr(self, method)(*args)

    def _on_workers(self, method: Callable[..., T], *args: object) -> list[T]:
        return self._crew.on_all_workers(method, *args)

    # To and from the model

    def _read_here(self, fragment: int, into: Sequence[torch.Tensor]) -> None:
        self.site.pull(self.spread.cuts[fragment], into)

    def _write_here(self, fragment: int, values: Sequence[torch.Tensor], keep: float) -> None:
        self.site.push(self.spread.cuts[fragment], keep, values)

    def read_model(self) -> None:
        self._on_trainers(self._read_model_here)

    def _read_model_here(self) -> None:
        for fragment in range(len(self.fragments)):
            self._read_here(fragment, self._shared_values(fragment))
        self.has_values = True

    def write_parameters(self) -> None:
        self._on_trainers(self._write_model_here)

    def _write_model_here(self) -> None:
        self.settle()
        for fragment in range(len(self.fragments)):
            self._write_here(fragment, self._shared_values(fragment), 0.0)

    def matches_model(self) -> bool:
        return all(self._on_trainers(self._matches_here))

    def _matches_here(self) -> bool:
        equal: list[bool] = []
        for fragment, pieces in enumerate(self.fragments):
            dtypes = [self._site.parameters[piece.parameter].dtype for piece in pieces]
            shared = list(map(torch.Tensor.to, self._shared_values(fragment), dtypes))
            self._read_here(fragment, own := list(map(torch.empty_like, shared)))
            equal += map(torch.equal, shared, own)
        return all(equal)

    # Rounds

    def launch(self, fragment: int) -> None:
        self.encoding.forget()
        super().launch(fragment)

    def read_settings(self) -> None:
        self._on_trainers(self._read_settings_here)

    def _read_settings_here(self) -> None:
        self._step.read_settings()

    def _prepare_here(self, advance: Advance, staged: Staged) -> Sample:
        self.encoding.take_mean_here()  # which no replay will need
        return super()._prepare_here(advance, staged)

    def _step_here(self, advance: Advance) -> None:
        if self.loaded:
            raise ValueError("it has loaded a checkpoint, and the first rank hasn't. Load one on every rank")
        super()._step_here(advance)

    def settle_everywhere(self) -> None:
        self._on_workers(self.settle)

    def copy_mean(self, fragment: int, staged: Staged) -> Mean:
        parts = self.store.reserve(())
        self._on_workers(self._keep_mean_here, parts.number)
        return [KeptMean(parts, None)]

    def _keep_mean_here(self, number: int) -> None:
        self.store.kept[number] = [self.encoding.take_mean_here().clone()]

    def _repeat_step(self, advance: Advance, mean: Mean) -> None:
        self.encoding.forget()
        self._on_trainers(self._repeat_here, advance, mean[0].parts.number, mean[0].first)

    def _repeat_here(self, advance: Advance, number: int, first: int | None) -> None:
        self._site.copier.wait()
        kept, mean = self.store.kept[number], self.buffers[advance.fragment]
        if first is None:
            self.encoding.decode_again_here(advance.fragment, kept[0])
        with self.lock:
            super()._repeat_step(advance, mean if first is None else kept[first:][: len(mean)])

    # As whole tensors

    def tensors_by_place(self) -> Iterator[tuple[Place, torch.Tensor]]:
        for index, parameter in enumerate(self.shared):
            yield Place(index), parameter
            state = self.optimizer.state.get(parameter, {})
            yield from (
                (Place(index, name), each) for name, each in state.items() if name != COUNT and each is not None
            )
        for fragment, buffers in enumerate(self.buffers):
            yield from zip(self.store.places_in(fragment), buffers, strict=True)

    def keep(self, places: Sequence[Place], *, copy: bool) -> Scattered | None:
        """With the lock. None if a rank is loading a checkpoint."""
        parts = self.store.reserve(places)
        return parts if all(self._on_workers(self._keep_here, parts.number, places, copy)) else None

    def _keep_here(self, number: int, places: Sequence[Place], copy: bool) -> bool:
        with self.lock:
            self.settle()
            own = dict(self.tensors_by_place())
            if has_all := not self.loaded and own.keys() >= set(places):
                self.store.kept[number] = [own[place].detach().to("cpu", copy=copy) for place in places]
            return has_all

    def _shared_parts(self) -> Scattered:
        if (parts := self.keep([Place(index) for index in range(len(self.shared))], copy=False)) is None:
            raise ValueError("only some ranks of process_group have loaded a checkpoint")
        return parts

    def root_digest(self, prefix: bytes) -> bytes:
        def chunks(parts: Scattered) -> Iterator[memoryview]:
            for index in range(len(self.shared)):
                self._crew.tick()
                yield from parts.read(index)

        return tensors.digest_memory(chunks(self._shared_parts()), prefix)

    def is_finite(self) -> bool:
        return self._shared_parts().is_finite()

    def adopt(self, parameters: Sequence[Any], packed: optimizer_state.Packed) -> None:
        (arrived,) = parameters
        self._on_trainers(self._adopt_here, arrived.parts.number, arrived.tensors, packed.plain)

    def _adopt_here(self, number: int, found: Sequence[int | torch.Tensor | None], plain: Any) -> None:
        own: list[Any] = [self.store.kept[number][each] if isinstance(each, int) else each for each in found]
        with self.lock:
            super().adopt(own[: len(self.shared)], optimizer_state.Packed(plain, own))

    # Checkpoints

    def contents(self, state: State, fragment: int, *, is_flying: bool) -> Contents:
        self._site.copier.wait()
        return Contents(self.shared, state, fragment, self.launched[fragment] if is_flying else ())

    def find_load_fault(self) -> str | None:
        """Why what the ranks have loaded is not one checkpoint."""
        ranks = self._crew.each(self._describe_loaded_here)
        for rank, (mark, fault) in enumerate(ranks):
            if fault or mark != ranks[0][0]:
                why = fault or ("lacks its part of the outer state" if mark is None else "wasn't saved with rank 0's")
                return f"the checkpoint that rank {rank} of process_group has loaded {why}"
        return None

    def _describe_loaded_here(self) -> tuple[str | None, str | None]:
        return (self.loaded.mark, self.loaded.fault) if self.loaded else (None, None)

    def take_loaded(self) -> bool:
        """Return whether there was a checkpoint with the shared parameters."""
        if self.loaded is None:
            self._on_trainers(self._forget_loaded_here)
            return False
        self._measured = None
        self.encoding.forget()
        (_, state, fragment, _), mark, _, recut = self.loaded
        if mark is not None and recut is None:
            self._on_trainers(self._take_parts_here)
        else:
            parts = self._deal_rows(state, recut.fragments) if recut else self._deal_whole(self.loaded.contents)
            self._on_trainers(self._take_dealt_here, parts.number, parts.places, without_values(state), fragment)
        return self.has_values

    def _deal_whole(self, whole: Contents) -> Scattered:
        found = dict(zip(self.store.places_in(whole.fragment), whole.launched, strict=False))
        found |= {Place(index): each for index, each in enumerate(whole.shared)}
        for index, items in whole.state.items():
            found |= {Place(index, name): each for name, each in items.items() if name != COUNT and each is not None}
        parts = self.store.allocate(list(found))
        for index, (place, each) in enumerate(found.items()):
            self._crew.tick()
            parts.write(index, 0, bytes_of(each.to("cpu", self._forms[place.parameter].dtype).contiguous()))
        return parts

    def _deal_rows(self, state: State, fragments: int) -> Scattered:
        """They pass this rank one at a time. Raises ValueError."""
        places = [Place(index) for index in range(len(self.shared))]
        places += [Place(index, name) for index, items in state.items() for name in items if name != COUNT]
        parts, numbers = self.store.allocate(places), {place: number for number, place in enumerate(places)}
        saved, kinds = Rows(self._forms, fragments), ["", *kinds_in(state)]
        for rank in range(self.site.size):
            for own, tile in enumerate(self.spread.tiles_of(rank)):
                self._crew.tick()
                row = self._crew.on_workers(self._row_here, {rank: (own,)})[0].data
                for (kind, name), run in itertools.product(enumerate(kinds), saved.runs(tile)):
                    if (number := numbers.get(Place(run.parameter, name))) is not None:
                        parts.write(number, run.first, row[saved.offset(kind) + run.at :][: run.size])
        if not parts.is_finite():
            raise ValueError("the checkpoint has a NaN or an infinity in its outer state")
        return parts

    def _row_here(self, number: int) -> Any:
        return cast(Recut, cast(Loaded, self.loaded).recut).rows[number].numpy()

    def _forget_loaded_here(self) -> None:
        self.loaded = None

    def _take_dealt_here(self, number: int, places: Sequence[Place], kinds: State, fragment: int) -> None:
        parts = dict(zip(places, self.store.kept[number], strict=True))
        state = {i: {name: parts.get(Place(i, name), each) for name, each in own.items()} for i, own in kinds.items()}
        shared = [each for place, each in parts.items() if not place.state and place.fragment is None]
        launched = [each for place, each in parts.items() if place.fragment is not None]
        self.loaded = Loaded(Contents(shared, state, fragment, launched))
        self._take_parts_here()

    def _take_parts_here(self) -> None:
        shared, state, fragment, launched = cast(Loaded, self.loaded).contents
        with self.lock:
            self.settle()
            self.optimizer.state.clear()
            self.optimizer.state.update({self.shared[index]: dict(items) for index, items in state.items()})
            for parameter, values in zip(self.shared, shared, strict=False):
                parameter.detach().copy_(values)
            if launched:
                self.restore_launched(fragment, launched)
            self.loaded, self.has_values = None, bool(shared)


def make_replica(site: Site, factory: Factory, cadence: Cadence) -> OuterReplica:
    """An outer optimizer that needs whole tensors, or whose hooks may, leaves all the state on the first rank."""
    if isinstance(site, ShardedSite):
        shared = [form(each.shape, tensors.wide(each.dtype)).requires_grad_() for each in site.parameters]
        optimizer = build_outer_optimizer(factory, shared)
        if is_elementwise(optimizer) and (cadence.streams or not has_step_hooks(optimizer)):
            return ShardedReplica(site, optimizer, shared, cadence)
    return OuterReplica(site, factory, cadence)

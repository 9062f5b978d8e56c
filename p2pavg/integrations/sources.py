"""Where a loader's order can be changed, and what takes that part's place.

That is a `DataLoader`'s indices if it has any, so that nothing is loaded in vain, or else its stream of examples. Any
other iterable is turned by its batches, and so is a loader that keeps its own place.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from p2pavg.integrations import shuffling
from p2pavg.integrations.turning import Reader, Turn, Window, turned

EXAMPLES = Window(4096, 2**27)  # of a stream, in each worker
BATCHES = Window(128, 2**28)  # from workers, each of their tensors holds a file descriptor
INDICES, ENDLESS_INDICES = Window(2**24), Window(2**14)  # in batches
MAX_REREADING_TURNS = 2  # each multiplies the reading


def _is_stateful(part: object) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


def length_of(items: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(items)
    return None


@dataclasses.dataclass
class Source:
    """A loader's indices, its examples, or the loader itself. Turns are given in batches. A worker has a copy."""

    items: Any
    loader: Any
    window: Window
    per_step: int  # batches
    per_batch: int = 1  # items
    dealt: int = 1  # of the loader's own batches in each, as when the first rank reads for all
    is_stream: bool = False
    is_split: bool = False  # all ranks draw one order, and each takes its part
    samplers: Sequence[Any] = ()
    generators: Sequence[Any] = ()
    keepers: Sequence[Any] = ()  # the parts that know their own place
    usual: Sequence[Turn] = ()
    drawn: dict[str, Any] | None = None  # what this pass's order has followed from
    resumed: Resumed | None = None  # for the next reading only
    loaded: Any = None  # the state that the framework has given a stateful loader

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loader": None, "generators": (), "samplers": ()}  # a worker needs none of them

    def _count(self, batches: int) -> int:
        """The items that this process has given for that many batches of a pass."""
        if self.is_stream and (worker := get_worker_info()):
            busy = min(worker.num_workers, getattr(self.items, "num_shards", worker.num_workers))
            return len(range(worker.id, batches * self.dealt, busy)) * self.per_batch // self.dealt
        if not self.is_stream and (length := length_of(self.items)):
            batches %= length  # beside a longer loader, it has started again
        return batches * self.per_batch

    def _open(self, drawn: Mapping[str, Any]) -> Iterator[Any]:
        with shuffling.drawing_from(self.generators, drawn["random"]) if drawn["random"] else contextlib.nullcontext():
            return itertools.chain(list(itertools.islice(items := iter(self.items), 1)), items)

    def _draw(self, had: int, turns: Sequence[Turn]) -> Iterator[Any]:
        states = shuffling.get_states(self.generators)
        items: Iterator[Any] = iter(self.items)
        kept = [each.state_dict() for each in self.keepers] if turns else []
        self.drawn = {"had": had, "random": states, "kept": copy.deepcopy(kept)}
        return items

    def _resume(self, resumed: Resumed) -> Iterator[Any]:
        for each in self.samplers:
            each.set_epoch(resumed.passes)
        if not (drawn := resumed.drawn):
            return self._draw(resumed.origin, resumed.turns)
        for each, state in zip(self.keepers, copy.deepcopy(drawn["kept"]), strict=False):
            each.load_state_dict(state)
        self.drawn = drawn
        return self._open(drawn)

    def __iter__(self) -> Iterator[Any]:
        resumed, self.resumed = self.resumed, None
        turns, origin = (resumed.turns, resumed.origin) if resumed else (self.usual, 0)
        first = [self._resume(resumed) if resumed else self._draw(0, turns)]
        drawn = self.drawn or {}

        def start() -> Iterator[Any]:
            return first.pop() if first else self._open(drawn)

        read: Reader = start
        for index, turn in enumerate(each for each in turns if each.after >= origin):
            rereads = self.is_stream and index < MAX_REREADING_TURNS and not isinstance(self.items, Iterator)
            own, per_step = turn._replace(after=self._count(turn.after - origin)), self.per_step * self.per_batch
            read = functools.partial(turned, read, own, per_step, self.window, may_reread=rereads)
        yield from itertools.islice(read(), self._count(resumed.skipped) if resumed else 0, None)


@dataclasses.dataclass(frozen=True)
class Resumed:
    passes: int
    turns: Sequence[Turn]
    drawn: dict[str, Any] | None
    origin: int  # the batches of the pass that the source leaves out by itself
    skipped: int  # those that are left out for it


class _StandIn:
    """It is the source's sampler, dataset or loader in all but the order."""

    _source: Source

    def __init__(self, source: Source) -> None:
        vars(self)["_source"] = source

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._source.items)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source.items, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._source.items, name, value)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _stand_in, (self._source,)

    def __len__(self) -> int:
        return len(self._source.items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._source)


class _StatefulStandIn(_StandIn):
    """A protocol's check doesn't call `__getattr__`."""

    def state_dict(self) -> Any:
        return self._source.items.state_dict()

    def load_state_dict(self, state: object) -> None:
        self._source.loaded = copy.deepcopy(state)
        self._source.items.load_state_dict(state)


def _own(part: Any) -> Any:
    """A trainer that was interrupted may have left a stand-in."""
    return part._source.items if isinstance(part, _StandIn) else part


def _stand_in(source: Source) -> _StandIn:
    return (_StatefulStandIn if _is_stateful(source.items) else _StandIn)(source)


def take_over(loader: Any, per_step: int, ranks: int, *, with_states: bool) -> tuple[Source, Any, Callable[[], object]]:
    """Also return what to read in the loader's place, and how to give the loader its own part back."""
    base = getattr(loader, "base_dataloader", loader)  # Accelerate's
    name = None
    if not isinstance(base, DataLoader) or (with_states and _is_stateful(base)):
        base = _own(base)
        source = Source(base, base, Window() if isinstance(base, Sequence) else BATCHES, per_step)
    elif isinstance(base.dataset, IterableDataset):
        is_dealt = type(loader).__name__ == "DataLoaderDispatcher" and not loader.split_batches
        name, dealt = "dataset", ranks if is_dealt else 1
        source = Source(
            _own(base.dataset), base, EXAMPLES, per_step, (base.batch_size or 1) * dealt, dealt, is_stream=True
        )
    else:
        indices = _own(getattr(base, name := "sampler" if base.batch_sampler is None else "batch_sampler"))
        is_finite = (length_of(indices) or math.inf) <= INDICES.items
        source = Source(indices, base, INDICES if is_finite else ENDLESS_INDICES, per_step)
    source.generators = shuffling.generators_of(base)
    splitters = (
        isinstance(each, DistributedSampler) or hasattr(each, "process_index") for each in shuffling.parts(base)
    )
    source.is_split = any(splitters)
    if with_states:
        parts = list(shuffling.parts(base))[1:]
        source.samplers = [each for each in parts if hasattr(each, "set_epoch")]
        # Every stream of `datasets` has a state, which only a stateful loader uses.
        parts = [base] if _is_stateful(base) else [*parts, getattr(base, "dataset", None)]
        source.keepers = [each for each in parts if _is_stateful(each) and not hasattr(each, "num_shards")]
    if name is None:
        return source, _stand_in(source), lambda: vars(source).update(usual=(), resumed=None)
    vars(base)[name] = _stand_in(source)  # past `__setattr__`, which refuses any change
    return source, loader, functools.partial(vars(base).update, {name: source.items})

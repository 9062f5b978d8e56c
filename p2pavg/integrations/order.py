"""The order in which a peer takes its data under a callback, and how far it has come.

1. A peer's *salt* is mixed into its seeds. It is 0 for a run's first peer, and stays with the peer's checkpoints.
2. Each pass is turned by the peer's slot, since the order may not depend on any seed. A joiner's is also turned by the
   steps that it has missed. So peers with the same data are always apart, and each pass has all of a peer's data.
3. A resumed pass is drawn and turned as it was. In another slot, what is left of it is turned once more, so peers that
   resume copies of one checkpoint part at once.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from p2pavg.integrations import shuffling
from p2pavg.integrations.sources import Resumed, Source, length_of, take_over
from p2pavg.integrations.turning import Turn, share_of

SLOT_BITS = 16  # of a salt. The others are the step at which the peer joined


class Place(NamedTuple):
    """Where a framework resumes. It counts the steps that this peer has jumped over too."""

    passes: int
    batches: int
    begins_pass: bool = False  # wherever the peer had stopped
    is_restored: bool = False  # the user's own code has taken the data there


class _Taken(NamedTuple):
    source: Source
    loader: Any  # as the framework reads it
    undo: Callable[[], object]


class Order:
    """Of one call of a training loop, on one rank. With `framework_skips`, that leaves out what a resumed pass had."""

    def __init__(self, accumulation: int, ranks: int, *, framework_skips: bool) -> None:
        self._accumulation, self._framework_skips = accumulation, framework_skips
        self.ranks = ranks  # that take different batches
        self._taken: list[_Taken] = []
        self._salt = self._slot = 0
        self._turns: list[Turn] = []
        self._is_resuming = self._owes_seeds = False
        self.passes = self.batches = 0  # before this pass, and in it

    @property
    def _usual(self) -> list[Turn]:
        turn = Turn(0, share_of(self._slot), self._salt >> SLOT_BITS)
        return [turn] if any(turn) else []

    @property
    def is_changed(self) -> bool:
        """Whether batches that were drawn before `start` are the wrong ones."""
        return bool(self._salt or self._slot or self._is_resuming)

    def wrap(self, loader: Any) -> Any:
        """Return what to read in its place. A `DataLoader` without a state is changed until `close`, and returned."""
        if known := [each for each in self._taken if loader is each.loader or loader is each.source.loader]:
            return known[0].loader
        taken = _Taken(*take_over(loader, self._accumulation, self.ranks, with_states=not self._framework_skips))
        self._taken.append(taken)
        self._salt_source(taken.source)
        return taken.loader

    def keep(self, loaders: Sequence[object]) -> None:
        """Let go of all others that were wrapped."""
        taken, self._taken = self._taken, []
        for each in taken:
            if any(each.loader is loader for loader in loaders):
                self._taken.append(each)
            else:
                each.undo()

    def close(self) -> None:
        """It can still be saved."""
        for each in self._taken:
            each.undo()

    def _salt_source(self, source: Source) -> None:
        source.usual = self._usual
        if self._salt:
            shuffling.reseed_loader(source.loader, self._salt)

    def start(self, salt: int, saved: Mapping[str, Any] | None, place: Place | None) -> None:
        """Call it once the loaders are wrapped and the run is joined. `saved` is the callback's state."""
        own = (saved or {}).get("order")
        self._slot, was = salt % (1 << SLOT_BITS), own["slot"] if own else 0
        self._salt = own["salt"] if own else 0 if place and not saved else salt
        self._owes_seeds = self._slot != self._salt % (1 << SLOT_BITS)
        self.passes, self.batches = (own["passes"], own["batches"]) if own else place[:2] if place else (0, 0)
        if place and place.begins_pass:
            self.batches = 0
        self._turns, self._is_resuming = self._usual, self.batches > 0
        if self._is_resuming:
            self._turns = [Turn(*each) for each in own["turns"]] if own else []
            if was != self._slot:
                self._turns.append(Turn(self.batches, (share_of(self._slot) - share_of(was)) % 1))
        if self._salt:
            shuffling.reseed_process(self._salt)
        drawn = own["drawn"] if own and len(own["drawn"]) == len(self._taken) else [None] * len(self._taken)
        for (source, *_), each in zip(self._taken, drawn, strict=True):
            self._salt_source(source)
            if self.is_changed and source.loaded is not None:  # the framework has begun to read from there
                source.items.load_state_dict(source.loaded)
            if self._is_resuming:
                source.resumed = self._resume(source, each, is_restored=bool(place and place.is_restored))

    def _resume(self, source: Source, drawn: dict[str, Any] | None, *, is_restored: bool) -> Resumed:
        """A source that knows its place stays there, unless it had read ahead for a turn, and must read that again."""
        has_read_ahead = any(each.after < self.batches for each in self._turns)
        is_far = length_of(source.items) is None and self.batches > source.window.items  # too far to read again
        if not (drawn and has_read_ahead and not is_far) if source.keepers else is_restored:
            return Resumed(self.passes, self._turns, None, self.batches, 0)
        if drawn and self.ranks > 1 and not source.is_split:  # those are the first rank's generators
            drawn = {**drawn, "random": None}
        origin = drawn["had"] if drawn else 0
        return Resumed(self.passes, self._turns, drawn, origin, 0 if self._framework_skips else self.batches - origin)

    def begin_pass(self, passes: int | None = None) -> None:
        """Call it before a pass is read. It changes nothing for one that is resumed."""
        if not self._is_resuming:
            self.passes = self.passes + bool(self.batches) if passes is None else passes
            self.batches, self._turns = 0, self._usual
            for each in self._taken:
                each.source.usual, each.source.resumed = self._usual, None

    def end_pass(self) -> None:
        self._is_resuming = False  # even if it had no batch left

    def before_batch(self, slot: int) -> None:
        """Call it after the framework has put a checkpoint's random state back. A new slot turns the next pass."""
        if self._owes_seeds or slot != self._slot:
            shuffling.reseed_process(self._salt + slot + 1)
        self._slot, self._is_resuming, self._owes_seeds = slot, False, False

    def after_batches(self, count: int, *, ends_pass: bool = False) -> None:
        self.passes, self.batches = (self.passes + 1, 0) if ends_pass else (self.passes, self.batches + count)

    def save(self) -> dict[str, Any]:
        return {
            "salt": self._salt,
            "slot": self._slot,
            "passes": self.passes,
            "batches": self.batches,
            "turns": [list(each) for each in self._turns],
            "drawn": [each.source.drawn if self.batches else None for each in self._taken],
        }

"""The run's values of the model's extras, on a site's first rank. Only the trainer's thread changes them.

1. An extra that has never changed is known only by its digest, in the lineage's `Origin`, and costs no memory.
2. One that this peer has changed leaves with its fragment, as `p2pavg.run.extras` says. From its landing on it has
   *moved*, and its value is part of the shared state.
3. One that has got a NaN doesn't leave, and takes its last good value again.
4. A joiner takes what has moved, and asks a donor for each other one in which it differs. It then offers that as it is,
   so that the shared state has it from there on, for seeds, readers and checkpoints.
5. But frozen parameters that differ in over a tenth of the model are another base model, which is refused.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from msgspec.structs import replace

from p2pavg.allreduce.tensors.torch_bridge import DTYPE_FORMATS
from p2pavg.net.identity import PeerID
from p2pavg.net.wire import printable
from p2pavg.optim.replica import parcels
from p2pavg.optim.site import tensors
from p2pavg.optim.site.site import Site
from p2pavg.optim.site.watch import Watch
from p2pavg.reminders import listed
from p2pavg.run import masks
from p2pavg.run.events import OwnTensors
from p2pavg.run.extras import Part
from p2pavg.run.header import Header
from p2pavg.run.lineage import Lineage
from p2pavg.run.messages import Offers
from p2pavg.run.origin import COMPANION, Origin, find_difference

logger = logging.getLogger(__name__)

SMALL_SHARE = 0.1
SPARE_VALUES = 1 << 16  # a buffer up to this size is copied at the start, for rule 3
Values = dict[str, torch.Tensor]
_SAME_BASE = "Load the same base model, in the same dtype, or seed torch before you make it"


class Saved(NamedTuple):
    """A checkpoint's."""

    origin: Origin | None  # earlier formats have only `frozen`, one digest of all frozen parameters
    frozen: bytes
    changed: dict[str, str]  # the digests of those that the model had changed
    values: Values
    launched: Values


def _has_nan(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and not tensors.are_finite([tensor]) and bool((tensor != tensor).any())


def _carry_over(launched: torch.Tensor, now: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Integers may be places in a ring, and stay this peer's. A variance must not become negative."""
    if not (now.dtype in DTYPE_FORMATS and launched.shape == now.shape == result.shape):
        return now
    merged = now + (result - launched)
    return torch.where(merged.isfinite() & ((merged >= 0) | (now < 0) | (result < 0)), merged, result)


class Extras:
    def __init__(self, site: Site, fragments: int) -> None:
        self.values: Values = {}  # of those that have moved. The dict is replaced, and it and they never change
        self._site, self._model, self._fragments, self._watch = site, site.model, fragments, Watch(site.model)
        self._origin = self._own = Origin()  # the lineage's; and this peer's model, as it was read
        self._loaded: Saved | None = None  # until the model has been read
        self._copies: set[str] = set()  # frozen parameters that began as copies of trainable ones, as a teacher does
        self._spare: Values = {}
        self._launched: Values = {}
        self._changed: dict[str, bytes] = {}  # with their digests, at the last look
        self._unwritten: set[str] = set()  # of `values`
        self._owed: set[str] = set()  # to be offered as they are
        self._late: dict[str, bytes] = {}  # buffers that aren't the run's, and are let be while they are constant

    @property
    def origin(self) -> Origin | None:
        return self._loaded.origin if self._loaded else self._origin

    @property
    def _names(self) -> list[str]:
        return [name for name in self._origin.tensors if name in self._model.extras]

    def _is_parameter(self, name: str) -> bool:
        slot = self._model.extras.get(name)
        return slot is not None and slot.parameter is not None and not name.startswith(COMPANION)

    # The start

    def save(self) -> Saved:
        if self._loaded:
            return self._loaded
        changed = {name: each.hex() for name, each in self._watch.changed(self._names, self.values).items()}
        return Saved(self._origin, b"", changed, self.values, self._launched)

    def load(self, saved: Saved) -> None:
        self._loaded, self.values = saved, saved.values

    def begin(self, lineage: Lineage | None) -> bytes:
        """Read the model. Return a digest for the lineage's head, if that lacks this origin. Raises ValueError."""
        model, saved = self._model, self._loaded if lineage else None
        model.begin()
        parameters = {name: slot.get() for name, slot in model.extras.items() if slot.parameter is not None}
        self._watch.accept(parameters)
        digests = {name: self._watch.digest(name) for name in parameters}
        for name in (name for name, each in parameters.items() if each is not None and tensors.is_sharded(each)):
            digests[name] = tensors.digest_of(self._site.read_extras([name])[name])
        self._own, self._copies = (
            model.origin(model.first_digests | digests),
            tensors.find_copies(parameters, model.trainable),
        )
        small = (name for name, each in model.buffers().items() if each.numel() <= SPARE_VALUES)
        self._spare = self._site.read_extras(list(small))
        if lineage and saved:
            self._resume(saved, is_fork=lineage.forked)
        else:
            self._take(self._own, {})
        self._loaded, self._changed = None, self._watch.changed(self._names, self.values)
        return b"" if saved and saved.origin == self._origin else self._origin.digest

    def _take(self, origin: Origin, values: Values) -> None:
        """Once the model has been read."""
        self._origin, self.values, self._unwritten, self._launched, self._owed = origin, values, set(values), {}, set()
        for name in self._names:
            if name in self._model.first_digests or self._own.tensors[name] != origin.tensors[name]:
                self._watch.expect(name, origin.tensors[name])

    def _unknown(self) -> dict[str, bytes]:
        """For a state that doesn't say what its buffers were. Their first round makes all peers agree on them."""
        return {name: b"" if name in self._model.first_digests else each for name, each in self._own.tensors.items()}

    def _has_other_frozen(self, digest: bytes) -> bool:
        """By the one digest that earlier formats have."""
        return bool(digest and self._model.names) and digest != tensors.fast_digest(self._site.gather_frozen())

    def _resume(self, saved: Saved, *, is_fork: bool) -> None:
        own, theirs, whose = self._own, saved.origin or self._own, "the optimizer's checkpoint"
        if is_fork or theirs.config == "{}":
            theirs = replace(theirs, config=own.config, found=own.found if is_fork else theirs.found)
        if why := find_difference(own, theirs, whose):
            raise ValueError(f"{why}. To go on with that change, resume it under another run_id")
        foreign = self._find_foreign(theirs.tensors, {*saved.values, *saved.changed})
        why = self._find_other_base(foreign, f"those that {whose} was saved with")
        if not why and self._has_other_frozen(saved.frozen):
            why = f"the model's frozen parameters aren't those that {whose} was saved with. {_SAME_BASE}"
        if why:
            raise ValueError(f"{why}. To train on other ones, start a new run without that checkpoint")

        known = saved.origin.tensors if saved.origin else {}
        kept = {name: each for name, each in known.items() if name in own.tensors or name.startswith(COMPANION)}
        origin = replace(theirs, tensors=dict(sorted((self._unknown() | kept).items())))
        self._take(origin, {name: each for name, each in saved.values.items() if name in kept})
        self._launched = {name: each for name, each in saved.launched.items() if name in kept}
        for name in self._names:
            if name in self.values and saved.changed.get(name) == self._watch.digest(name).hex():
                self._watch.expect(name, tensors.digest_of(self.values[name]))
                self._unwritten.remove(name)  # the model's checkpoint has brought this peer's own, later value
        self._write({name: self.values[name] for name in sorted(self._unwritten)})
        self._owe(foreign)
        if foreign:
            logger.warning(
                "The model's frozen %s differ from those that %s was saved with, as a new random head does. This peer "
                "takes the run's if another has them, and otherwise its own become the run's",
                listed(foreign),
                whose,
            )

    def _owe(self, names: Collection[str]) -> None:
        self._owed = set(names)
        self._watch.accept(names)

    @property
    def has_foreign(self) -> bool:
        return bool(self._owed)

    def _find_foreign(self, theirs: Mapping[str, bytes], moved: Collection[str]) -> list[str]:
        """The parameters that this peer has loaded with other values."""
        ours = self._own.tensors
        differing = (name for name, digest in theirs.items() if digest and ours.get(name, digest) != digest)
        return [name for name in differing if self._is_parameter(name) and name not in moved]

    def _is_small(self, names: Collection[str]) -> bool:
        slots = self._model.extras
        sizes = {name: each.parameter.numel() for name, each in slots.items() if each.parameter is not None}
        whole = sum(each.numel() for each in self._model.trainable)
        whole += sum(size for name, size in sizes.items() if self._is_parameter(name))
        return sum(sizes[name] for name in names) <= SMALL_SHARE * whole

    def _find_other_base(self, foreign: Sequence[str], whose: str) -> str | None:
        frozen = set(map(id, self._model.frozen))
        base = [name for name in foreign if id(self._model.extras[name].parameter) in frozen]
        if self._is_small(base := [name for name in base if name not in self._copies]):
            return None
        return f"the model's frozen parameters aren't {whose}: {listed(base)} differ. {_SAME_BASE}"

    # Joining. The trainer waits meanwhile, so the network thread may read all this.

    def find_misfit(self, header: Header) -> str | None:
        """Raises ProtocolError."""
        if (theirs := header.origin) is None:
            return None
        odd = sorted(name for name in theirs.tensors.keys() ^ self._own.tensors if not name.startswith(COMPANION))
        if odd and self._model.names is not None:
            return printable(f"{odd[0]} is only in {'the run' if odd[0] in theirs.tensors else 'this peer'}'s model")
        foreign = self._find_foreign(theirs.tensors, header.moved)
        foreign = [name for name in foreign if self._origin.tensors.get(name) != theirs.tensors[name]]
        return find_difference(self._own, theirs, "the run") or self._find_other_base(foreign, "the run's")

    def wanted(self, header: Header) -> list[str]:
        """Those that haven't moved in that lineage, and in which this peer may differ from it."""
        if header.origin is None:
            return [name for name in self._model.first_digests if header.has_buffers]
        theirs, moved, values = header.origin.tensors, set(header.moved), self.values

        def digest(name: str) -> bytes | None:
            if name in self._changed or name in self._owed:
                return self._changed.get(name)
            return tensors.digest_of(values[name]) if name in values else self._origin.tensors.get(name)

        names = (name for name in theirs if name in self._model.extras and name not in moved)
        return [name for name in names if digest(name) != theirs[name]]

    def find_lack(self, header: Header, own: OwnTensors) -> str | None:
        """Why this peer can't do without those that it wanted and didn't get. Seeds have no frozen parameter."""
        if header.origin is None:
            return (
                f"its frozen parameters differ. {_SAME_BASE}" if self._has_other_frozen(header.frozen_digest) else None
            )
        lacking = [name for name in self.wanted(header) if name not in own.extras and self._is_parameter(name)]
        if moved := [name for name in lacking if name in self.values]:
            return f"it has {listed(moved)} as at the start, and nobody can send those values. Start this peer again"
        foreign = [name for name in lacking if self._own.tensors[name] != header.origin.tensors[name]]
        if not self._is_small(foreign) or set(foreign) & set(own.withheld):
            return f"its frozen {listed(foreign)} differ from this peer's, and nobody can send them. {_SAME_BASE}"
        return None

    def adopt(self, header: Header, values: Values, given: Values) -> None:
        """The model takes what has moved in `write_model`."""
        wanted = self.wanted(header)
        self._origin = origin = header.origin or replace(self._own, tensors=self._unknown())
        self.values, self._unwritten, self._launched = values, set(values), {}
        self._write({name: given[name] for name in wanted if name in given})
        for name in wanted:
            self._watch.expect(name, origin.tensors[name])
        self._owe(foreign := [name for name in self._find_foreign(origin.tensors, values) if name in wanted])
        if names := [name for name in foreign if name in given]:
            logger.warning("The model's frozen %s differed from the run's, which replace them", listed(names))
        if names := [name for name in foreign if name not in given]:
            logger.warning(
                "The model's frozen %s differ from the run's, which nobody has now, and take their place. That is "
                "harmless if the model doesn't use them. Otherwise seed torch before you make it",
                listed(names),
            )

    # Rounds

    def check_for_newcomers(self, optimized: Sequence[torch.Tensor]) -> None:
        """Raises ValueError for what can't be shared, since the run doesn't have it."""
        model = self._model
        outside = {name: slot for name, slot in model.extras.items() if name not in self._origin.tensors}
        new = model.newcomers(optimized)
        for name, slot in (new | outside).items():
            if name.startswith(COMPANION):
                continue
            digest = tensors.digest_of(slot.get())
            if (name in new and slot.parameter is not None) or self._late.setdefault(name, digest) != digest:
                raise ValueError(
                    f"{name} wasn't in the model when the run began, so it can't be averaged. Have it there, frozen if "
                    "need be, before you make the optimizer with model=. Or make a new one, with a new run_id"
                )

    def has_changes(self) -> bool:
        return bool(self._watch.changed(self._names, self.values))

    def launch(self, fragment: int | None) -> None:
        """With None, those of all fragments."""
        names = self._names if fragment is None else list(self._origin.tensors)[fragment :: self._fragments]
        names = [name for name in names if name in self._model.extras]
        changed = self._watch.changed(names, self.values)
        self._changed = {name: each for name, each in self._changed.items() if name not in names} | changed
        self._launched = self._site.read_extras([name for name in names if name in changed or name in self._owed])
        for name in [name for name, each in self._launched.items() if _has_nan(each)]:
            if not _has_nan(good := self.values.get(name, self._spare.get(name))):
                logger.warning("The model's %s has got a NaN, which isn't shared", name)
                del self._launched[name]
                if good is not None:
                    self._site.write_extras({name: good})

    def offers(self) -> Offers:
        numbered = [(number, name) for number, name in enumerate(self._origin.tensors) if name in self._launched]
        exact = {number for number, name in numbered if name in self._owed and name not in self._changed}
        return parcels.describe({number: self._launched[name] for number, name in numbered}, exact)

    def pack(self, parts: Sequence[Part], own: PeerID) -> list[torch.Tensor]:
        names = list(self._origin.tensors)
        return [
            parcels.pack(each, self._launched[names[each.number]] if own in each.givers else None) for each in parts
        ]

    def land(self, mask: bytes, results: Sequence[torch.Tensor]) -> None:
        names, pairs = list(self._origin.tensors), zip(masks.indices(mask), results, strict=True)
        landed = {names[number]: each for number, each in pairs if number < len(names)}
        self.values, self._owed = self.values | landed, self._owed - landed.keys()
        self._unwritten |= landed.keys()

    def write_landed(self, *, overlapped: bool) -> None:
        """What the model has changed during the flight is kept, and leaves next time.

        A companion's buffers are variables on which peers act together, so they take the result as it is.
        """
        results, slots = {name: self.values[name] for name in sorted(self._unwritten)}, self._model.extras
        flown = [name for name in results if overlapped and name in self._launched and name in slots]
        flown = [name for name in flown if not name.startswith(COMPANION) or slots[name].parameter is not None]
        merged = {
            name: _carry_over(self._launched[name], now, results[name])
            for name, now in self._site.read_extras(flown).items()
            if tensors.digest_of(now) != tensors.digest_of(self._launched[name])
        }
        self._write(results | merged)
        for name in merged:
            self._watch.expect(name, tensors.digest_of(results[name]))
        self._launched = {}

    def write_model(self) -> None:
        moved = [name for name in self._names if name in self.values and name not in self._unwritten]
        self._write(
            {name: self.values[name] for name in sorted({*self._unwritten, *self._watch.changed(moved, moved)})}
        )

    def _write(self, values: Values) -> None:
        own = {name: each for name, each in values.items() if name in self._model.extras}
        self._site.write_extras(own)
        self._watch.accept(own)
        self._changed = {name: each for name, each in self._changed.items() if name not in own}
        self._unwritten -= values.keys()

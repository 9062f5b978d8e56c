"""The run's values of the model's extras, on a site's first rank. Only the trainer's thread changes them.

1. An extra that has never changed is known only by its digest, in the lineage's `Origin`, and costs no memory.
2. One that this peer has changed leaves with its fragment, as `p2pavg.run.extras` says. From its landing on it has
   *moved*, and its value is part of the shared state.
3. One that has got a NaN doesn't leave, and takes its last good value again.
4. A joiner takes what has moved, and asks a donor for each other one in which it differs. It then offers that as it is,
   so that the shared state has it from there on, for seeds, readers and checkpoints. `base_model.py` says when it
   is refused instead.
5. So does any peer with the frozen parameters that it knows to be random.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from msgspec.structs import replace

from p2pavg.allreduce.tensors.torch_bridge import DTYPE_FORMATS
from p2pavg.net.identity import PeerID
from p2pavg.optim.replica import parcels
from p2pavg.optim.replica.base_model import ADVICE, BaseModel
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

SPARE_VALUES = 1 << 16  # a buffer up to this size is copied at the start, for rule 3
Values = dict[str, torch.Tensor]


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
        self.has_foreign = False  # it has resumed with some frozen parameters that aren't the checkpoint's
        self._site, self._model, self._fragments, self._watch = site, site.model, fragments, Watch(site.model)
        self._origin, self._base = Origin(), BaseModel(site)
        self._loaded: Saved | None = None  # until the model has been read
        self._spare: Values = {}
        self._launched: Values = {}
        self._changed: dict[str, bytes] = {}  # with their digests, at the last look
        self._unwritten: set[str] = set()  # of `values`
        self._owed: set[str] = set()  # to be offered as they are

    @property
    def origin(self) -> Origin | None:
        return self._loaded.origin if self._loaded else self._origin

    @property
    def kept(self) -> Values:
        """Whole copies of the smaller sharded parameters, which any thread may read."""
        return self._base.kept

    @property
    def _names(self) -> list[str]:
        return [name for name in self._origin.tensors if name in self._model.extras]

    # The start

    def save(self) -> Saved:
        if self._loaded:
            return self._loaded
        changed = {name: each.hex() for name, each in self._watch.changed(self._names, self.values).items()}
        return Saved(self._origin, b"", changed, self.values, self._launched)

    def load(self, saved: Saved) -> None:
        """The model's own checkpoint may lack what has moved, as peft's does.

        That is put in now, since a forward pass may change it before the first step. Later ranks get it then.
        """
        self._loaded, self.values = saved, saved.values
        own = self._model.plain(list(saved.values))
        lacking = [name for name, each in own.items() if saved.changed.get(name) != tensors.digest_of(each).hex()]
        self._site.write_own_extras({name: saved.values[name] for name in lacking})

    def begin(self, lineage: Lineage | None) -> bytes:
        """Read the model. Return a digest for the lineage's head, if that lacks this origin. Raises ValueError."""
        model, saved = self._model, self._loaded if lineage else None
        self._base.read(self._watch)
        small = (name for name, each in model.buffers().items() if each.numel() <= SPARE_VALUES)
        self._spare = self._site.read_extras(list(small))
        if lineage and saved:
            self._resume(saved, is_fork=lineage.forked)
        else:
            self._take(self._base.origin, {})
        self.has_foreign = bool(self._owed)
        self._owed |= set(self._base.find_random()) - self.values.keys()
        self._loaded, self._changed = None, self._watch.changed(self._names, self.values)
        return b"" if saved and saved.origin == self._origin else self._origin.digest

    def _take(self, origin: Origin, values: Values) -> None:
        """Once the model has been read."""
        self._origin, self.values, self._unwritten, self._launched, self._owed = origin, values, set(), {}, set()
        for name in self._names:
            if name in self._model.first_digests or self._base.origin.tensors[name] != origin.tensors[name]:
                self._watch.expect(name, origin.tensors[name])

    def _resume(self, saved: Saved, *, is_fork: bool) -> None:
        own, theirs, whose = self._base.origin, saved.origin or self._base.origin, "the optimizer's checkpoint"
        if is_fork or theirs.config == "{}":
            theirs = replace(theirs, config=own.config, found=own.found if is_fork else theirs.found)
        if why := find_difference(own, theirs, whose):
            raise ValueError(f"{why}. To go on with that change, resume it under another run_id")
        foreign, those = self._base.find_foreign(theirs.tensors, {*saved.values, *saved.changed}), f"those of {whose}"
        if why := self._base.find_other_base(foreign, those) or self._base.find_other_digest(saved.frozen, those):
            raise ValueError(f"{why}. To train on other ones, start a new run without that checkpoint")

        known = saved.origin.tensors if saved.origin else {}
        kept = {name: each for name, each in known.items() if name in own.tensors or name.startswith(COMPANION)}
        origin = replace(theirs, tensors=dict(sorted((self._base.without_buffers() | kept).items())))
        self._take(origin, {name: each for name, each in saved.values.items() if name in kept})
        self._launched = {name: each for name, each in saved.launched.items() if name in kept}
        moved = [name for name in self._names if name in self.values]
        plain = list(self._model.plain(moved))
        if self._site.size > 1:
            self._site.write_extras(self._site.read_extras(plain))
        for name in moved:
            self._watch.expect(name, tensors.digest_of(self.values[name]))
        lacking = [name for name in moved if name not in plain and name not in saved.changed]
        first = self._model.first_digests  # a companion may have been attached after the load
        lacking += [
            name for name in plain if name.startswith(COMPANION) and first.get(name) == self._watch.digest(name)
        ]
        self._write({name: self.values[name] for name in lacking})
        self._owe(foreign := foreign + self._base.find_unloaded(known, {*saved.values, *saved.changed}, self._watch))
        if foreign:
            logger.warning(
                "The model differs in %s from that of %s, as one with a new random head does. This peer "
                "takes the run's if another has them, and otherwise its own become the run's",
                listed(foreign),
                whose,
            )

    def _owe(self, names: Collection[str]) -> None:
        self._owed = set(names)
        self._watch.accept(names)

    # Joining. The trainer waits meanwhile, so the network thread may read all this.

    def find_misfit(self, header: Header) -> str | None:
        """Raises ProtocolError."""
        if (theirs := header.origin) is None:
            return None
        if why := self._base.find_stranger(theirs):
            return why
        foreign = self._base.find_foreign(theirs.tensors, header.moved)
        foreign = [name for name in foreign if self._origin.tensors.get(name) != theirs.tensors[name]]
        return find_difference(self._base.origin, theirs, "the run") or self._base.find_other_base(foreign, "the run's")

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
            return self._base.find_other_digest(header.frozen_digest, "the run's")
        for name, ours in self._model.plain(list(own.extras)).items():
            theirs = own.extras[name]
            if ours.shape != theirs.shape and tensors.digest_of(theirs) == header.origin.tensors.get(name):
                if name not in self.values and name not in self._changed:
                    return f"{name} is {list(ours.shape)} here but {list(theirs.shape)} in the run"
        lacking = [name for name in self.wanted(header) if name not in own.extras and self._base.is_parameter(name)]
        if moved := [name for name in lacking if name in self.values]:
            return f"it has {listed(moved)} as at the start, and nobody can send those values. Start this peer again"
        foreign = [name for name in lacking if self._base.origin.tensors[name] != header.origin.tensors[name]]
        if not self._base.is_small(foreign) or set(foreign) & set(own.withheld):
            return f"the frozen parameters differ in {listed(foreign)}, and nobody can send the run's. {ADVICE}"
        return None

    def adopt(self, header: Header, values: Values, given: Values) -> None:
        """The model takes what has moved in `write_model`."""
        wanted = self.wanted(header)
        self._origin = origin = header.origin or replace(self._base.origin, tensors=self._base.without_buffers())
        self.values, self._unwritten, self._launched = values, set(values), {}
        self._write({name: given[name] for name in wanted if name in given})
        for name in wanted:
            self._watch.expect(name, origin.tensors[name])
        self._owe(foreign := [name for name in self._base.find_foreign(origin.tensors, values) if name in wanted])
        if names := [name for name in foreign if name in given]:
            logger.warning(
                "The model's frozen parameters differed from the run's, and it has taken the run's %s", listed(names)
            )
        if names := [name for name in foreign if name not in given]:
            logger.warning(
                "The model's frozen parameters differ in %s from the run's, which nobody has now, so this peer's take "
                "their place. That is harmless if the model doesn't use them. Otherwise seed torch before you make it",
                listed(names),
            )

    # Rounds

    def check_newcomers(self) -> dict[str, bytes]:
        return self._base.check_newcomers(self._origin.tensors)

    def distrust(self) -> None:
        self._watch.distrust()

    def find_changes(self) -> list[str]:
        return list(self._watch.changed(self._names, self.values))

    def drop_changes(self) -> None:
        """At the end of `finish`, those that no round has taken."""
        changes = self.find_changes()
        spare = {name: self._spare[name] for name in changes if name in self._spare and name not in self.values}
        self._write(
            {name: each for name, each in spare.items() if tensors.digest_of(each) == self._origin.tensors[name]}
        )
        self.write_model()
        kept = self.find_changes()
        for names, fate in ([name for name in changes if name not in kept], "dropped"), (kept, "only this peer's"):
            if names := [name for name in names if not name.startswith(COMPANION)]:
                logger.warning(
                    "Not all peers finished with changes since the last exchange, so those to %s are %s",
                    listed(names),
                    fate,
                )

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
        self._base.note_write(own)
        self._changed = {name: each for name, each in self._changed.items() if name not in own}
        self._unwritten -= values.keys()

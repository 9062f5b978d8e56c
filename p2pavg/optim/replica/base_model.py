"""This peer's model as it was read at the start, and whether a run or a checkpoint can be of the same model.

Frozen parameters may differ in up to a tenth of the model's values, as an unused random head does. More is another base
model. Those that began as copies of trainable ones, as a momentum teacher does, don't count towards that.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch

from p2pavg.internals.torch import is_pretrained
from p2pavg.net.wire import printable
from p2pavg.optim.site import tensors
from p2pavg.optim.site.finding import AROUND
from p2pavg.optim.site.site import Site
from p2pavg.optim.site.watch import Watch
from p2pavg.reminders import listed
from p2pavg.run.messages import MAX_LATE, MAX_NAME
from p2pavg.run.origin import COMPANION, Origin, came_late

SMALL_SHARE = 0.1
KEPT_VALUES = 1 << 25  # of sharded parameters, in whole copies
HASHED_VALUES = 1 << 20  # of a newcomer, which is sampled if it has more
ADVICE = "Load the same base model, in the same dtype, or seed torch before you make it"


class BaseModel:
    def __init__(self, site: Site) -> None:
        self.origin = Origin()
        self.kept: dict[str, torch.Tensor] = {}  # for joiners, since only the trainer's thread can gather shards
        self._site, self._model = site, site.model
        self._copies: set[str] = set()
        self._late: dict[str, bytes] = {}

    def read(self, watch: Watch) -> None:
        model = self._model
        model.begin()
        model.refresh()
        parameters = {name: slot.get() for name, slot in model.extras.items() if name not in model.first_digests}
        watch.accept(parameters)
        digests = {name: watch.digest(name) for name in parameters}
        sharded = {name: each for name, each in parameters.items() if each is not None and tensors.is_sharded(each)}
        kept, room = {}, KEPT_VALUES
        for name in sorted(sharded, key=lambda name: sharded[name].numel()):  # a new head is among the smallest
            digests[name] = tensors.digest_of(whole := self._site.read_extras([name])[name])
            if (room := room - whole.numel()) >= 0 and self.is_small([name]):
                kept[name] = whole
        self.kept = kept
        self.origin = model.origin(model.first_digests | digests)
        self._copies = tensors.find_copies(parameters, model.trainable)

    def note_write(self, values: Mapping[str, torch.Tensor]) -> None:
        self.kept = {name: values.get(name, each) for name, each in self.kept.items()}

    def is_parameter(self, name: str) -> bool:
        slot = self._model.extras.get(name)
        return slot is not None and slot.parameter is not None and not name.startswith(COMPANION)

    def find_random(self) -> list[str]:
        """The frozen parameters that a pretrained model's files lacked, so that nobody else can load them."""
        slots = self._model.extras.items()
        loaded = {name: is_pretrained(slot.parameter) for name, slot in slots if slot.parameter is not None}
        new = [name for name, each in loaded.items() if not each and self.is_parameter(name)]
        are_dense = {*self._model.plain(new), *self.kept} >= set(new)
        return new if any(loaded.values()) and self.is_small(new) and are_dense else []

    def without_buffers(self) -> dict[str, bytes]:
        """For a state that doesn't say what its buffers were. Their first round makes all peers agree on them."""
        return {name: b"" if name in self._model.first_digests else each for name, each in self.origin.tensors.items()}

    def find_stranger(self, theirs: Origin) -> str | None:
        odd = sorted(name for name in theirs.tensors.keys() ^ self.origin.tensors if not name.startswith(COMPANION))
        if not odd or self._model.names is None:
            return None
        return printable(f"{odd[0]} is only in {'the run' if odd[0] in theirs.tensors else 'this peer'}'s model")

    def find_foreign(self, theirs: Mapping[str, bytes], moved: Collection[str]) -> list[str]:
        """The parameters that this peer has loaded with other values."""
        ours = self.origin.tensors
        differing = (name for name, digest in theirs.items() if digest and ours.get(name, digest) != digest)
        return [name for name in differing if self.is_parameter(name) and name not in moved]

    def find_unloaded(self, theirs: Mapping[str, bytes], moved: Collection[str], watch: Watch) -> list[str]:
        """The buffers that are still as this peer made them, and not as a checkpoint's model had them."""
        first = {name: each for name, each in self._model.first_digests.items() if not name.startswith(COMPANION)}
        differing = (
            name for name, each in first.items() if theirs.get(name, b"") not in (b"", each) and name not in moved
        )
        return [name for name in differing if watch.digest(name) == first[name]]

    def check_newcomers(self, known: Collection[str]) -> dict[str, bytes]:
        """What the run lacks may stay while it is constant. Return its digests. Raises ValueError."""
        model = self._model
        outside = {name: slot for name, slot in model.extras.items() if name not in known and model.names}
        digests: dict[str, bytes] = {}
        for name, slot in (model.newcomers() | outside).items():
            if (tensor := slot.get()) is not None and not name.startswith((COMPANION, AROUND)):
                is_large = tensor.numel() > HASHED_VALUES and tensors.is_plain(tensor)
                digest = tensors.fingerprint([tensor]) if is_large else tensors.digest_of(tensor)
                if self._late.setdefault(name, digest) != digest:
                    raise ValueError(came_late(name))
                if len(digests) < MAX_LATE and not tensors.is_sharded(tensor):
                    digests[printable(name)[-MAX_NAME:]] = digest
        return digests

    def is_small(self, names: Collection[str]) -> bool:
        slots = self._model.extras.items()
        sizes = {name: slot.parameter.numel() for name, slot in slots if slot.parameter is not None}
        whole = sum(each.numel() for each in self._model.trainable)
        whole += sum(size for name, size in sizes.items() if self.is_parameter(name))
        return sum(sizes[name] for name in names) <= SMALL_SHARE * whole

    def find_other_base(self, foreign: Sequence[str], whose: str) -> str | None:
        frozen, slots = set(map(id, self._model.frozen)), self._model.extras
        if self.is_small(
            base := [name for name in foreign if id(slots[name].parameter) in frozen and name not in self._copies]
        ):
            return None
        return f"the model's frozen parameters aren't {whose}, in {listed(base)}. {ADVICE}"

    def find_other_digest(self, digest: bytes, whose: str) -> str | None:
        """Earlier formats have one digest of all frozen parameters."""
        if digest and self._model.names and digest != tensors.fast_digest(self._site.gather_frozen()):
            return f"the model's frozen parameters aren't {whose}. {ADVICE}"
        return None

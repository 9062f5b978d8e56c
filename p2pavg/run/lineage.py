"""Which history a peer's shared state has, and which of two histories gives way. Pure functions.

1. A lineage is a hash chain over the initial parameters and the rounds applied since. Equal heads mean equal state.
2. The later *era* leads: the generation, and between two rollbacks at once, their orders' hashes. Within one, a *fork*,
   which is work from under another run_id, gives way to any work that was done under this one, whatever its root.
3. Then the one with more samples leads, and then the one with more epochs.
4. Before any work, one whose peer has stepped leads, and then the oldest.
5. One that nobody can download gives way to one that has a donor, but work never gives way to none.
6. One that has more samples, but under a tenth of another's steps, has them through its batch size, and doesn't lead.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec.structs import replace

from p2pavg.net.access.key import SignatureBytes
from p2pavg.net.wire import Count, Finite, Message

HASH_BYTES = 16
OF_PARAMETERS = 8  # of a root's bytes. The others are of its `Origin`
Hash = Annotated[bytes, msgspec.Meta(max_length=HASH_BYTES)]
MAX_COUNT = 2**63 - 2
IMPORTED = b"imported"  # the root of all runs that come from another library's checkpoint
FEW_STEPS = 0.1  # of the other's
Era = tuple[int, bytes]
FIRST_ERA: Era = 0, b""


class Tally(Message, frozen=True):
    """An amount of work. A step that a GradScaler skipped is none."""

    steps: Count = 0
    samples: Count = 0

    def __add__(self, other: Tally) -> Tally:
        return Tally(min(self.steps + other.steps, MAX_COUNT), min(self.samples + other.samples, MAX_COUNT))

    def __sub__(self, other: Tally) -> Tally:
        return Tally(self.steps - other.steps, self.samples - other.samples)

    @property
    def batch(self) -> float:
        return self.samples / max(self.steps, 1)


class Lineage(Message, frozen=True):
    root: Hash
    head: Hash
    epoch: Count = 0
    fragment: Count = 0  # the one that its next round exchanges
    rounds: Count = 0
    work: Tally = Tally()  # of all peers, with each sample counted once
    rest_epoch: Count = 0  # epochs are counted off from this one, which began at `rest_step`
    rest_step: Count = 0
    born: Finite = 0.0  # the time of day, before the first round
    stepped: bool = True
    has_donor: bool = True  # whether the peer that says this shares its state
    birth: Hash = b""  # the head of its first round with work under this run_id, which is as random as that round's id
    forked: bool = False  # until that round
    generation: Count = 0
    order: Hash = b""  # of the rollback that began the generation,
    signature: SignatureBytes = b""  # and the owners' on that

    @property
    def era(self) -> Era:
        return self.generation, self.order

    @property
    def samples(self) -> int:
        return self.work.samples

    @property
    def rank(self) -> bytes:
        """Ranks compare as bytes, so that a coordinator can order lineages without knowing what they are."""
        youth = int(min(max(self.born, 0), 2**40) * 1e6)
        order = (self.has_donor, self.samples, self.epoch, self.rounds, self.stepped, 2**63 - youth)
        return struct.pack(">Q16sB?QQQ?Q", *self._standing, *order) + self.head

    @property
    def _standing(self) -> tuple[int, bytes, int]:
        """Only among equals in this does the amount of work decide."""
        return *self.era, self._origin

    @property
    def _origin(self) -> int:
        return 0 if not self.samples else 1 if self.forked else 2

    def after(self, round_id: bytes, work: Tally, fragments: int) -> Lineage:
        ended, fragment = divmod(self.fragment + 1, fragments)
        head = hashlib.sha256(self.head + round_id).digest()[:HASH_BYTES]
        epoch, rounds = min(self.epoch + ended, MAX_COUNT), min(self.rounds + 1, MAX_COUNT)
        work += self.work
        birth, rest = self.birth or (head if work.samples else b""), (self.rest_epoch, self.rest_step)
        child = Lineage(self.root, head, epoch, fragment, rounds, work, *rest, birth=birth)
        return replace(child, generation=self.generation, order=self.order, signature=self.signature)

    def restarted(self, generation: int, order: bytes, signature: bytes) -> Lineage:
        """The same state, as the start of another generation."""
        head = hashlib.sha256(self.head + generation.to_bytes(8) + order).digest()[:HASH_BYTES]
        return replace(self, head=head, generation=generation, order=order, signature=signature)

    def as_fork(self) -> Lineage:
        return replace(self, birth=b"", forked=self.samples > 0, generation=0, order=b"", signature=b"")

    def at_rest(self, global_step: int) -> Lineage:
        """Nothing is unsent, so a whole epoch begins at this step."""
        return replace(self, fragment=0, rest_epoch=self.epoch, rest_step=global_step)

    def is_unrelated_to(self, other: Lineage) -> bool:
        """Whether the two are separate runs, of which neither may overwrite the other."""
        return self.root != other.root and self.samples > 0 and self._origin == other._origin

    def is_inflated_beside(self, other: Lineage) -> bool:
        return (
            self.samples > other.samples > 0
            and self.work.steps < FEW_STEPS * other.work.steps
            and (self.epoch, self.rounds) < (other.epoch, other.rounds)  # old checkpoints only estimate their steps
            and self._standing == other._standing
        )

    def __str__(self) -> str:
        generation = f"generation {self.generation}, " if self.generation else ""
        return f"epoch {self.epoch} after {self.samples} samples ({generation}lineage {self.head.hex()[:6]})"


def leading(lineages: Iterable[Lineage | None]) -> Lineage | None:
    ranked = sorted(set(filter(None, lineages)), key=lambda each: each.rank, reverse=True)
    return next((each for each in ranked if not any(map(each.is_inflated_beside, ranked))), None)


def outranks(one: Lineage, other: Lineage) -> bool:
    return one.head != other.head and leading([other, one]) is one

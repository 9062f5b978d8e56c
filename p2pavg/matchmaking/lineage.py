"""Which history an optimizer's state has, and which of two histories gives way. Pure functions.

1. A lineage is a hash chain over the initial parameters and the rounds applied since. Equal heads mean equal state.
2. Different lineages never average. A member that isn't on the leading one is seated with weight 0, and named stale.
3. Samples from rounds of two or more contributors rank first, so that a fast loner can't outrank a swarm.
4. A lineage that nobody can download gives way to one that has a donor, but work never gives way to none.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec

from p2pavg.errors import Reason
from p2pavg.matchmaking.exclusion import Exclusion, Phase, exclude
from p2pavg.net.identity import PeerID
from p2pavg.net.wire import Contact, Count, Finite, Message

HASH_BYTES = 16
Hash = Annotated[bytes, msgspec.Meta(max_length=HASH_BYTES)]
_MAX_COUNT = 2**63 - 2


class Lineage(Message, frozen=True):
    root: Hash
    head: Hash
    epoch: Count = 0
    samples: Count = 0
    shared_samples: Count = 0
    born: Finite = 0.0  # before any work the oldest leads, so that a newcomer is the one to download
    has_donor: bool = True  # whether the peer that says this shares its state

    @property
    def rank(self) -> tuple[int, int, int, float, bytes]:
        return self.shared_samples, self.samples, self.epoch, -self.born, self.head

    def after(self, round_id: bytes, contributions: Sequence[int]) -> Lineage:
        """The lineage once a round with these numbers of samples is applied."""
        head, samples = hashlib.sha256(self.head + round_id).digest()[:HASH_BYTES], sum(contributions)
        shared = samples if sum(map(bool, contributions)) > 1 else 0
        counts = (self.epoch + 1, self.samples + samples, self.shared_samples + shared)
        epoch, samples, shared = (min(count, _MAX_COUNT) for count in counts)
        return Lineage(self.root, head, epoch, samples, shared)

    def is_unrelated_to(self, other: Lineage) -> bool:
        """Whether the two are separate runs, of which neither may overwrite the other."""
        return self.root != other.root and self.samples > 0 and other.samples > 0

    def __str__(self) -> str:
        return f"epoch {self.epoch} after {self.samples} samples (lineage {self.head.hex()[:6]})"


def leading(lineages: Iterable[Lineage | None]) -> Lineage | None:
    return max(filter(None, lineages), key=lambda each: (each.samples > 0, each.has_donor, each.rank), default=None)


def find_stale(members: Sequence[tuple[Contact, Lineage | None]]) -> dict[PeerID, Exclusion]:
    best = leading(lineage for _, lineage in members)
    return {
        contact.peer_id: exclude(
            contact, Phase.MATCHMAKING, Reason.STALE, f"it is at {own} and the others at {best}, so its weight is 0"
        )
        for contact, own in members
        if own and best and own.head != best.head
    }

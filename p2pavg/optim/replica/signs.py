"""Measures the `Signs` of this peer's updates, on a fixed sample of each fragment's values.

One fragment says little, so the agreement is a mean over about an epoch's rounds, and the response over about three
epochs'. After a surge, a good response has to be earned again at that pace.

A worker looks at the update and then at the round's mean. Only a landing keeps what they showed, so a round that is
tried again, or resumed from a checkpoint, declares the same.
"""

from __future__ import annotations

import math

import msgspec
import numpy as np
import numpy.typing as npt
from msgspec.structs import replace

from p2pavg.net.identity import PeerID
from p2pavg.net.wire import Count, NonNegative
from p2pavg.optim.site.tensors import LARGEST_NORM
from p2pavg.run.clipping import has_surged, next_ban
from p2pavg.run.messages import Cosine, Signs
from p2pavg.run.weighing import Weighing

FADING = 0.7  # of what came before, in an epoch
SIMILAR_STEPS = 1.5  # times as many
_STORED = np.dtype("<f4")
_Values = npt.NDArray[np.float64]


class Mean(msgspec.Struct, frozen=True):
    cosine: Cosine = 0.0
    weight: NonNegative = 0.0

    def after(self, cosine: float, weight: float, fading: float) -> Mean:
        earlier = fading * self.weight
        mean = (earlier * self.cosine + weight * cosine) / (earlier + weight)
        return Mean(min(max(mean, -1.0), 1.0), earlier + weight)


class Sample(msgspec.Struct, frozen=True):
    steps: Count = 0
    values: bytes = b""  # of a fragment's update, for one step, and then of the shared values that it set out from
    peak: NonNegative | None = None  # the largest size of such an update lately

    def read(self) -> _Values:
        return np.frombuffer(self.values, _STORED).astype(np.float64).reshape(2, -1)

    def compares_with(self, other: Sample) -> bool:
        fewer, more = sorted([self.steps, other.steps])
        return len(self.values) == len(other.values) and more <= SIMILAR_STEPS * fewer


class Memory(msgspec.Struct, frozen=True):
    """It is part of a checkpoint's format."""

    agreement: Mean = Mean()
    response: Mean = Mean()
    ban: Count = 0
    samples: tuple[Sample, ...] = ()  # each fragment's last


class SignMeter:
    def __init__(self, fragments: int) -> None:
        self.memory = self._next = Memory()
        self._fragments = fragments
        self._update: _Values | None = None

    def measure(self, fragment: int, update: _Values, shared: _Values, steps: int) -> Signs:
        memory, values, peak = self.memory, np.stack([update, shared]), None
        self._update = values[0] if steps and values[0].any() and np.isfinite(values).all() else None
        if self._update is not None:
            now = Sample(steps, (values / [[steps], [1]]).astype(_STORED).tobytes())
            before = memory.samples[fragment] if len(memory.samples) == self._fragments else Sample()
            if now.compares_with(before):
                memory, peak = replace(memory, response=self._respond(before, now)), before.peak
            memory = self._with_sample(memory, fragment, replace(now, peak=peak))
        self._next, response = memory, memory.response.cosine if memory.response.weight else None
        return Signs(max(values.shape[1], 1), memory.agreement.cosine, response, peak, memory.ban)

    def _respond(self, before: Sample, now: Sample) -> Mean:
        """An update points away from where its peer wants to be, so one that yields changes as the parameters do."""
        cosine, fading = _cosine(*(now.read() - before.read())), FADING ** (1 / self._fragments)
        return self.memory.response if cosine is None else self.memory.response.after(cosine, 1 - fading, fading)

    def _with_sample(self, memory: Memory, fragment: int, sample: Sample) -> Memory:
        samples = memory.samples if len(memory.samples) == self._fragments else (Sample(),) * self._fragments
        return replace(memory, samples=(*samples[:fragment], sample, *samples[fragment + 1 :]))

    def on_mean(self, fragment: int, mean: _Values, weighing: Weighing, own: PeerID) -> None:
        """A wild update is forgotten, or it would outweigh all later ones."""
        if (update := self._update) is None or own in weighing.spoiled:
            self._next = self.memory
            return
        memory, share, size = self._next, weighing.share(own), weighing.size(own)
        cosine = _cosine(update, mean - share * update) if share < 1 else None
        agreement = memory.agreement.after(cosine or 0.0, _dot(update, update), 1 - 1 / self._fragments)
        memory = replace(memory, agreement=agreement, ban=next_ban(weighing.cuts.get(own), memory.ban, self._fragments))
        sample = memory.samples[fragment]
        if size is not None and has_surged(size, sample.peak):
            memory = replace(memory, response=Mean(min(memory.response.cosine, 0.0), 1.0))
        peak = None if size is None else min(max(size, FADING * (sample.peak or 0.0)), LARGEST_NORM)
        self._next = self._with_sample(memory, fragment, replace(sample, peak=peak))

    def land(self) -> None:
        self.memory = self._next


def _dot(one: _Values, other: _Values) -> float:
    return float((one * other).sum())  # `@` would start threads, and its bits depend on their number


def _cosine(one: _Values, other: _Values) -> float | None:
    lengths = math.sqrt(_dot(one, one) * _dot(other, other))
    return _dot(one, other) / lengths if 0 < lengths < math.inf else None

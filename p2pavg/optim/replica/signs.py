"""Measures the `Signs` of this peer's updates, on a fixed sample of each fragment's values.

One fragment says little, so the agreement is a mean over about an epoch's rounds, and the response over about three
epochs'. An update that has doubled wipes a good response out, which then recovers slowly. That is how a trainer begins
to climb its loss, and one that still counted would settle where it can't be told from an honest peer with other data.

A worker looks at the update and then at the round's mean. Only a landing keeps what they showed, so a round that is
tried again, or resumed from a checkpoint, declares the same.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import msgspec
import numpy as np
import numpy.typing as npt
import torch
from msgspec.structs import replace

from p2pavg.net.identity import PeerID
from p2pavg.net.wire import Count, NonNegative
from p2pavg.optim.site.tensors import as_real
from p2pavg.run.clipping import next_ban
from p2pavg.run.messages import Cosine, Signs
from p2pavg.run.weighing import Weighing

SAMPLE_VALUES, FEWEST_VALUES = 8192, 1024  # of the model, and of a fragment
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
    peak: NonNegative = 0.0  # the largest norm of such an update lately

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

    def measure(
        self, fragment: int, update: Sequence[torch.Tensor], shared: Sequence[torch.Tensor], steps: int
    ) -> Signs:
        memory, values = self.memory, self._sample(update)
        self._update = values if steps and values.any() and np.isfinite(values).all() else None
        if self._update is not None:
            samples = list(memory.samples if len(memory.samples) == self._fragments else [Sample()] * self._fragments)
            before, norm = samples[fragment], math.sqrt(_dot(values, values)) / steps
            now = Sample(steps, np.stack([values / steps, self._sample(shared)]).astype(_STORED).tobytes(), norm)
            if now.compares_with(before):
                memory = replace(memory, response=self._respond(before, now))
                now = replace(now, peak=max(norm, FADING * before.peak))
            samples[fragment] = now
            memory = replace(memory, samples=tuple(samples))
        self._next = memory
        response = memory.response.cosine if memory.response.weight else None
        return Signs(max(len(values), 1), memory.agreement.cosine, response, memory.ban)

    def _respond(self, before: Sample, now: Sample) -> Mean:
        """An update points away from where its peer wants to be, so one that yields changes as the parameters do."""
        mean, fading = self.memory.response, FADING ** (1 / self._fragments)
        if now.peak > 2 * before.peak:
            return Mean(min(mean.cosine, 0.0), 1.0)
        cosine = _cosine(*(now.read() - before.read()))
        return mean if cosine is None else mean.after(cosine, 1 - fading, fading)

    def on_mean(self, mean: Sequence[torch.Tensor], weighing: Weighing, own: PeerID) -> None:
        """A wild update is forgotten, or it would outweigh all later ones."""
        if own in weighing.spoiled:
            self._next = self.memory
        elif (update := self._update) is not None:
            share, ban = weighing.share(own), next_ban(weighing.cuts.get(own), self.memory.ban, self._fragments)
            cosine = _cosine(update, self._sample(mean) - share * update) if share < 1 else None
            agreement = self.memory.agreement.after(cosine or 0.0, _dot(update, update), 1 - 1 / self._fragments)
            self._next = replace(self._next, agreement=agreement, ban=ban)

    def land(self) -> None:
        self.memory = self._next

    def _sample(self, values: Sequence[torch.Tensor]) -> _Values:
        """The stride has no small factor, or it might meet only one column of a matrix."""
        flat = [as_real(each).reshape(-1) for each in values]
        stride = -(-sum(map(len, flat)) // max(SAMPLE_VALUES // self._fragments, FEWEST_VALUES))
        while math.gcd(stride, 2 * 3 * 5 * 7) > 1:
            stride += 1
        sample: _Values = torch.cat([each[::stride].float() for each in flat]).double().numpy()
        return sample


def _dot(one: _Values, other: _Values) -> float:
    return float((one * other).sum())  # `@` would start threads, and its bits depend on their number


def _cosine(one: _Values, other: _Values) -> float | None:
    lengths = math.sqrt(_dot(one, one) * _dot(other, other))
    return _dot(one, other) / lengths if 0 < lengths < math.inf else None

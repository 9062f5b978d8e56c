"""Whole runs of a tiny model in one process. All peers of all seeds take their inner steps in one call.

The weighing, the signs, the codecs and the outer step are the library's own. Only the network and the bookkeeping are
left out, and tests/optim/test_quality.py checks that real optimizers end with the same model.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from p2pavg import Blockwise4BitQuantization, NoCompression
from p2pavg.allreduce.tensors.payload import make_payload
from p2pavg.net.identity import Identity
from p2pavg.optim.replica import exact_sgd, outer_rule
from p2pavg.optim.replica.fragments import cut
from p2pavg.optim.replica.measures import Meter
from p2pavg.optim.replica.signs import SignMeter
from p2pavg.optim.replica.spread import Spread
from p2pavg.optim.site import tensors
from p2pavg.run.lineage import Lineage, Tally
from p2pavg.run.messages import Advance, Contribution, Update
from p2pavg.run.position import Cadence, Position
from p2pavg.run.warnings import Conduct
from p2pavg.run.weighing import Weighing
from scripts.benchmarks.quality.tasks import TASKS, rate_factor

PAPER = functools.partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)
FRAGMENTS, FLAW_SIZE, SMALLER_BATCH = 8, 10, 4
MAX_UPDATE_RATIO = 20.0


@dataclass(frozen=True)
class Recipe:
    task: str
    peers: int
    steps: int
    method: str = "default"  # "paper", or "every step", which with one peer is one machine
    inner_steps: int = 1
    streams: bool = False
    inner: str = "AdamW"
    last: str = ""  # what sets the last peer apart: "large", "noise", "climbs", "other data" or "small batch"
    climbs_from: int = 0  # that step
    guarded: bool = True

    @property
    def cadence(self) -> Cadence:
        fragments = min(FRAGMENTS, self.inner_steps) if self.streams else 1
        overlap = self.inner_steps // fragments if self.streams else 0
        return Cadence(steps=self.inner_steps, fragments=fragments, overlap=overlap)

    def batch_size(self, peer: int) -> int:
        is_small = self.last == "small batch" and peer == self.peers - 1
        return TASKS[self.task].batch // (SMALLER_BATCH if is_small else 1)

    def options(self) -> dict[str, Any]:
        """What its peers would give `DiLoCoOptimizer`."""
        return {
            "num_inner_steps": self.inner_steps,
            "num_fragments": self.cadence.fragments,
            "overlap_steps": self.cadence.overlap,
            "grad_compression": Blockwise4BitQuantization() if self.streams else NoCompression(),
            "outer_optimizer": PAPER if self.method == "paper" else None,
            "max_update_ratio": MAX_UPDATE_RATIO if self.guarded else None,
        }


class Outcome(NamedTuple):
    model: torch.Tensor
    named: set[int]  # the peers that a log would name


def batches(recipe: Recipe, seed: int) -> Iterator[torch.Tensor]:
    """For each step, every peer's. They share the data out, and a smaller batch is repeated to the others' size."""
    task, generator = TASKS[recipe.task], torch.Generator().manual_seed(seed)
    shards = list(task.data()[0].chunk(recipe.peers))
    if recipe.last == "other data":
        shards[-1] = task.other_data()[0]
    for _ in range(recipe.steps):
        examples = []
        for peer, shard in enumerate(shards):
            picks = torch.randint(len(shard), [recipe.batch_size(peer)], generator=generator)
            examples.append(shard[picks.repeat(task.batch // len(picks))])
        yield torch.stack(examples)


class _Swarm:
    """One seed's peers, whose models are some `rows` of the inner optimizer's one parameter."""

    def __init__(self, recipe: Recipe, inner: torch.optim.Optimizer, rows: slice, seed: int) -> None:
        self.named: set[int] = set()
        self._recipe, self._cadence, self._options = recipe, recipe.cadence, recipe.options()
        self._inner, self._rows, self._noise = inner, rows, torch.Generator().manual_seed(seed)
        self._models = models = inner.param_groups[0]["params"][0].detach()[rows]
        pieces = cut([models.shape[1]], self._cadence.fragments, through_tensors=True)
        self._parts = [models[:, piece.start : piece.stop] for (piece,) in pieces]
        self.shared = [each[0].clone() for each in self._parts]
        self._outer = (self._options["outer_optimizer"] or outer_rule.default_optimizer)(self.shared)
        self._means = [torch.empty_like(each) for each in self.shared]
        self._payloads = [make_payload([each], self._options["grad_compression"]) for each in self._means]
        self._ids = [Identity(bytes([peer]) * 32).peer_id for peer in range(recipe.peers)]
        self._sampler = Meter(Spread(pieces, 1), 0)
        self._meters, self._conduct = [SignMeter(len(pieces)) for _ in self._ids], Conduct(len(pieces))
        self._position = replace(Position.first(len(pieces)), lineage=Lineage(b"", b""))
        self._flight: tuple[Weighing, Advance] | None = None

    def after_step(self) -> None:
        self._position = self._position.after_step(1)
        while self._cadence.is_due(self._position, 0):
            self._land(*self._flight) if self._flight else self._launch()

    def finish(self) -> None:
        while self._flight or self._cadence.has_unsent(self._position.current, self._position.step):
            self._land(*self._flight) if self._flight else self._launch()

    def _launch(self) -> None:
        self._position = position = replace(self._position, launched=self._position.done)
        fragment, contributions = position.current.fragment, {}
        shared, mean = self.shared[fragment], self._means[fragment]
        sample = functools.partial(self._sampler.sample, fragment)
        updates = shared - self._parts[fragment]
        if self._recipe.last == "noise":
            noise = torch.randn(len(shared), generator=self._noise)
            updates[-1] = noise * updates[-1].norm() / noise.norm()
        updates[-1] *= FLAW_SIZE if self._recipe.last in ("large", "noise") else 1
        for peer, update in enumerate(updates):
            steps, ratio = position.unsent.steps, self._options["max_update_ratio"]
            signs = self._meters[peer].measure(fragment, sample([update]), sample([shared]), steps)
            work, recent = Tally(steps, steps * self._recipe.batch_size(peer)), max(position.norms[fragment], default=0)
            measured = Update(tensors.norm([update]), signs=signs)
            contributions[self._ids[peer]] = Contribution("", position.current, measured, work, work, ratio, recent)
        weighing = Weighing(contributions)
        self._average(fragment, updates, [weighing.share(each) for each in self._ids])
        for peer_id, meter in zip(self._ids, self._meters, strict=True):
            meter.on_mean(fragment, sample([mean]), weighing, peer_id)
        self._flight = weighing, weighing.advance("", self._cadence.fragments)

    def _average(self, fragment: int, updates: torch.Tensor, shares: Sequence[float]) -> None:
        payload, parts = self._payloads[fragment], []
        chunks, size = len(payload.offsets) - 1, payload.offsets[-1]
        for update in (each for each, share in zip(updates, shares, strict=True) if share):
            self._means[fragment].copy_(update)
            parts.append(payload.encode(0, chunks, memoryview(bytearray(size))))
        if parts:
            payload.reduce(0, chunks, parts, [each for each in shares if each], staged := memoryview(bytearray(size)))
            payload.apply(staged, 1.0)

    def _land(self, weighing: Weighing, advance: Advance) -> None:
        shared = self.shared[advance.fragment]
        if advance.norm is not None:
            outer_rule.set_momentum(self._outer.param_groups, advance.momentum)
            shared.grad = self._means[advance.fragment]
            exact_sgd.step(self._outer)
            shared.grad = None
        self._parts[advance.fragment].copy_(shared)
        self._position, self._flight = self._cadence.land(self._position, advance), None
        self._conduct.add(weighing)
        left_out = {each.peer_id for each in weighing.unweighted}
        for peer, peer_id in enumerate(self._ids):
            self._meters[peer].land()
            if peer_id in left_out or self._conduct.describe(peer_id) or weighing.outweighed_by(peer_id):
                self.named.add(peer)
            if peer_id in weighing.spoiled:
                self._models[peer] = torch.cat(self.shared)
                for each in tensors.tensors_in(self._inner.state):
                    if each.dim():  # the count of steps is all peers', so this reset is not quite the real one
                        each[self._rows][peer] = 0


def train(recipe: Recipe, seeds: Sequence[int]) -> list[Outcome]:
    task, is_one_model = TASKS[recipe.task], recipe.method == "every step"
    rows = 1 if is_one_model else recipe.peers  # the mean of the gradients is that of one large batch
    models = torch.stack([task.start(seed) for seed in seeds]).repeat_interleave(rows, dim=0).requires_grad_()
    inner = getattr(torch.optim, recipe.inner)([models], lr=0.0, fused=True)
    places = {seed: slice(at * rows, (at + 1) * rows) for at, seed in enumerate(seeds)}
    swarms = [] if is_one_model else [_Swarm(recipe, inner, place, seed) for seed, place in places.items()]
    signs = torch.ones(len(models))
    for step, examples in enumerate(zip(*(batches(recipe, seed) for seed in seeds), strict=True)):
        inner.param_groups[0]["lr"] = task.rates[recipe.inner] * rate_factor(step, recipe.steps)
        signs[rows - 1 :: rows] = -1 if recipe.last == "climbs" and step >= recipe.climbs_from else 1
        inner.zero_grad()
        task.losses(models, torch.cat(examples).view(len(models), -1, examples[0].shape[-1])).backward(signs)
        inner.step()
        for swarm in swarms:
            swarm.after_step()
    for swarm in swarms:
        swarm.finish()
    if is_one_model:
        return [Outcome(each, set()) for each in models.detach()]
    return [Outcome(torch.cat(swarm.shared), swarm.named) for swarm in swarms]

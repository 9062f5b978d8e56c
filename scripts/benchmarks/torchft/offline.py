"""The loss that a plan ends with. Neither system's depends on the network, so this has none, and batches all peers."""

import functools
import itertools
import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from p2pavg import Blockwise4BitQuantization, BlockwiseQuantization, NoCompression
from p2pavg.allreduce.tensors.payload import make_payload
from scripts.benchmarks.quality.batched import Recipe, batches
from scripts.benchmarks.quality.tasks import rate_factor
from scripts.benchmarks.torchft.plans import PEERS, TARGET, TASK, Plan, Settings
from scripts.rig.checks import require

CODECS = {32: NoCompression, 8: BlockwiseQuantization, 4: Blockwise4BitQuantization}
EXPONENT = 0.27  # near the target, the loss falls as about this power of the steps
USUAL_STEPS, MAX_STEPS = 768, 4096
RACE_SEED, SEEDS = 0, ((0, 1, 2), (5, 6, 7))
PLANS_AT_ONCE = 4
ALONE = Settings("one machine", epochs=1)


@functools.cache
def _drawn(peers: int, seed: int) -> tuple[list[torch.Tensor], Iterator[torch.Tensor]]:
    return [], batches(Recipe("images", peers, MAX_STEPS), seed)


def examples(peers: int, seed: int, steps: int) -> list[torch.Tensor]:
    """For each step, every peer's batch."""
    drawn, rest = _drawn(peers, seed)
    drawn += itertools.islice(rest, max(steps - len(drawn), 0))
    return drawn[:steps]


def held_out_loss(models: torch.Tensor) -> float:
    """The mean of the peers' own, since torchft has no last round that makes their models one."""
    with torch.no_grad():
        return statistics.fmean(float(TASK.losses(each[None], TASK.data()[1][None])) for each in models)


class _Rounds:
    def __init__(self, plan: Plan, models: torch.Tensor) -> None:
        self._plan, self._landings, self._overlap = plan, plan.landings, plan.overlap_steps
        self._parts = models.chunk(plan.settings.fragments, dim=1)
        self._shared = [each[0].clone() for each in self._parts]
        self._velocities = [torch.zeros_like(each) for each in self._shared]
        self._mean, self._number, self._in_flight = torch.empty_like(self._shared[0]), 0, False
        self._payload = make_payload([self._mean], CODECS[plan.settings.bits]())

    def after(self, step: int) -> None:
        while self._number < len(self._landings):
            if step < self._landings[self._number] - (0 if self._in_flight else self._overlap):
                return
            (self._land if self._in_flight else self._launch)(self._number % len(self._parts))
            self._in_flight = not self._in_flight

    def _launch(self, fragment: int) -> None:
        payload, parts = self._payload, []
        chunks, size = len(payload.offsets) - 1, payload.offsets[-1]
        for update in self._shared[fragment] - self._parts[fragment]:
            self._mean.copy_(update)
            parts.append(bytes(payload.encode(0, chunks, memoryview(bytearray(size)))))
        payload.reduce(0, chunks, parts, [1 / PEERS] * PEERS, staged := memoryview(bytearray(size)))
        payload.apply(staged, 1.0)

    def _land(self, fragment: int) -> None:
        settings, momentum, shared = self._plan.settings, self._plan.momentum(self._number), self._shared[fragment]
        velocity = self._velocities[fragment].mul_(momentum).add_(self._mean)
        shared -= settings.rate * (self._mean + momentum * velocity)
        self._parts[fragment].lerp_(shared, 1 - settings.alpha)
        self._number += 1


def train(plans: Sequence[Plan], seed: int) -> torch.Tensor:
    """For each plan and peer, the model that it ends with. The plans have equal steps."""
    steps, peers = plans[0].steps, 1 if plans[0].settings == ALONE else PEERS
    models = TASK.start(seed).repeat(len(plans) * peers, 1).requires_grad_()
    inner, swarms = torch.optim.AdamW([models], fused=True), models.detach().unflatten(0, (len(plans), peers))
    rounds = [_Rounds(plan, swarm) for plan, swarm in zip(plans, swarms, strict=True) if peers > 1]
    for step, batch in enumerate(examples(peers, seed, steps)):
        inner.param_groups[0]["lr"] = TASK.rates["AdamW"] * rate_factor(step, steps)
        inner.zero_grad()
        TASK.losses(models, batch.repeat(len(plans), 1, 1)).sum().backward()
        inner.step()
        for each in rounds:
            each.after(step + 1)
    return swarms


def _as_trained(plan: Plan) -> Plan:
    """The systems differ only in their codecs, and in when an overlap begins."""
    settings = plan.settings
    if settings.system == "torchft":
        settings = replace(settings, bits=32, system="torchft" if settings.overlap else "p2pavg")
    return replace(plan, settings=settings)


class Losses:
    """Remembers them, also in a file if it is given one."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._known: dict[str, float] = json.loads(file.read_text()) if file and file.exists() else {}

    def of(self, plans: Sequence[Plan], seeds: Sequence[int]) -> list[float]:
        """Each plan's mean. The plans have equal steps."""
        plans = [_as_trained(each) for each in plans]
        for seed in seeds:
            new = [each for each in dict.fromkeys(plans) if f"{seed} {each}" not in self._known]
            for some in (new[at : at + PLANS_AT_ONCE] for at in range(0, len(new), PLANS_AT_ONCE)):
                for plan, models in zip(some, train(some, seed), strict=True):
                    self._known[f"{seed} {plan}"] = held_out_loss(models)
                if self._file:
                    self._file.write_text(json.dumps(self._known, indent=0))
        return [statistics.fmean(self._known[f"{seed} {plan}"] for seed in seeds) for plan in plans]


def steps_needed(plan: Plan, loss: float) -> float:
    """An estimate, from the loss that the plan gave."""
    return plan.steps * (loss / TARGET) ** (1 / EXPONENT)


def plan_to_target(settings: Settings, losses: Losses) -> Plan:
    """The inner rate falls to zero, so each length is another run. The first estimate only leads to the others."""
    estimates = [float(USUAL_STEPS)]
    for seeds in ((RACE_SEED,), *SEEDS):
        plan = settings.plan(estimates[-1])
        estimates.append(steps_needed(plan, *losses.of([plan], seeds)))
        require(estimates[-1] <= MAX_STEPS, f"{settings} doesn't reach a loss of {TARGET} in {MAX_STEPS} steps")
    return settings.plan(statistics.geometric_mean(estimates[2:]))

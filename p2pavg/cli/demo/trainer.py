"""One peer of the demo. DiLoCo: many local steps, then an outer step along the mean of what they changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from p2pavg.averaging import DecentralizedAverager, RoundReport, StepControl
from p2pavg.cli.demo.messages import Averaged, Event, Job, Started, Stepped, trainer_name
from p2pavg.cli.demo.model import Transformer, Windows
from p2pavg.dht import DHT

BATCH_SIZE = 16
INNER_RATE = 5e-3
OUTER_RATE, OUTER_MOMENTUM = 0.7, 0.6


class DiLoCoAverager(DecentralizedAverager):
    """Its tensors are the `.grad` buffers of the outer optimizer, whose parameters all peers have in common."""

    def __init__(self, parameters: Iterable[torch.Tensor], dht: DHT, **options: Any) -> None:
        self.local = list(parameters)
        self.shared = [each.detach().clone() for each in self.local]
        self.outer = torch.optim.SGD(self.shared, lr=OUTER_RATE, momentum=OUTER_MOMENTUM, nesterov=True)
        gradients = [torch.zeros_like(each) for each in self.shared]
        for shared, gradient in zip(self.shared, gradients, strict=True):
            shared.grad = gradient
        super().__init__(gradients, dht, **options)

    def schedule_step(self) -> StepControl:
        """The group forms in the background, while the inner steps run."""
        control: StepControl = self.step(wait=False, require_trigger=True)
        return control

    @torch.no_grad()
    def finish_step(self, control: StepControl) -> RoundReport:
        with self.get_tensors() as gradients:
            for gradient, shared, local in zip(gradients, self.shared, self.local, strict=True):
                torch.sub(shared, local, out=gradient)
        control.allow_allreduce()
        control.result()
        self.outer.step()
        for shared, local in zip(self.shared, self.local, strict=True):
            local.copy_(shared)
        return self.last_round or RoundReport()


def train(job: Job, seed_address: str, report: Callable[[Event], None]) -> None:
    torch.set_num_threads(1)  # the trainers share one machine
    torch.manual_seed(0)  # the same initial weights everywhere
    model = Transformer()
    torch.manual_seed(1 + job.rank)
    text, held_out = Windows(job.corpus.shard(job.rank, job.trainers)), Windows(job.corpus.held_out).spread()
    inner = torch.optim.AdamW(model.parameters(), lr=INNER_RATE)
    # With min_group_size=1, whoever is left goes on when the others are killed.
    options = {"prefix": "demo", "expected_peers": job.trainers, "min_group_size": 1, "min_matchmaking_time": 0.5}
    with (
        DHT(seed_address, name=trainer_name(job.rank)) as dht,
        DiLoCoAverager(model.parameters(), dht, **options) as averager,
    ):
        report(Started(averager.total_size, averager._payload.kernel, _evaluate(model, held_out)))
        for done in range(job.rounds):
            control = averager.schedule_step()
            for step in range(job.inner_steps):
                loss = model(text.sample(BATCH_SIZE))
                inner.zero_grad()
                loss.backward()
                inner.step()
                report(Stepped(done * job.inner_steps + step + 1, loss.item()))
            last = averager.finish_step(control)
            seconds = last.seconds["allreduce"] + last.seconds["commit"]
            report(Averaged(done + 1, len(last.members), seconds, _evaluate(model, held_out), model.digest()))


@torch.no_grad()
def _evaluate(model: Transformer, windows: torch.Tensor) -> float:
    return float(model(windows))

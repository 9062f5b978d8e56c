"""A simulated run of six trainers, two of them behind NAT, whose seed records it while nobody looks."""

import contextlib
import functools
import math

import torch
import trio

from p2pavg.diagnose.diagnosis import Survey
from p2pavg.diagnose.monitor import Monitor
from p2pavg.run.keeping import ordering
from tests.dht import swarm
from tests.diagnose.scenes import look
from tests.optim.trainers import batch, loss_of
from tests.seed.seeds import Seed
from tests.seed.test_orders import as_owner
from tests.sim.learners import add_learner

BATCHES = {"paris": 512, "tokyo": 512, "oslo": 256, "lima": 384, "ana": 128, "ben": 64}
ROUTERS = {"ana": "keeps", "ben": "random"}
CALM = {"key": swarm.KEY, "peer_timeout": 60}  # fewer heartbeats to simulate


class Night:
    """A trainer's trouble is "slow", "hung", "nan", "wild" (too high a rate) or "poisoned" (false targets)."""

    def __init__(self, world, path, run_id, *, pace=2.0, steps=5, rate=4e-3):
        self.world, self.run_id, self.learners, self._troubles = world, run_id, {}, {}
        self.seed = Seed(world, path, records=True, relay=True, **CALM)
        self._pace, self._steps, self._rate = pace, steps, rate

    async def join(self, *names):
        world = self.world
        for name in names:
            host = world.add_host(behind=world.add_router(ports=ROUTERS[name]) if name in ROUTERS else None)
            peer = await swarm.start(world, world.seed_peer, name=name, host=host, **CALM)
            options = {"batch_size": BATCHES[name], "num_inner_steps": self._steps, "scheduler": None}
            options["inner_optimizer"] = functools.partial(torch.optim.AdamW, lr=self._rate)
            learner = self.learners[name] = await add_learner(world, peer=peer, run_id=self.run_id, **options)
            learner.begin(self._train, name, learner, self._pace * world.rng.uniform(0.93, 1.0))

    def _train(self, name, learner, pace):
        while True:
            learner.sleep(pace * (5 if self._troubles.get(name) == "slow" else 1))
            if (trouble := self._troubles.get(name)) == "hung":
                continue
            inputs, targets = batch(learner.index, learner.steps, 128)
            learner.opt.zero_grad()
            loss = loss_of(learner.model, inputs, targets + 20 * (trouble == "poisoned"))
            (loss * (math.nan if trouble == "nan" else 1)).backward()
            learner.opt.param_groups[0]["lr"] = self._rate * {"wild": 5, "poisoned": 8}.get(trouble, 1)
            learner.opt.step()
            learner.steps += 1
            learner.opt.log_metrics({"loss": loss_of(learner.model, *batch(100, learner.steps, 2048)).item()})

    @contextlib.contextmanager
    def troubled(self, trouble, *names):
        self._troubles |= dict.fromkeys(names, trouble)
        yield
        for name in names:
            del self._troubles[name]

    async def suffer(self, trouble, seconds, *names):
        """Returns when that began, as a time of day."""
        began = self.seed.host.wall_time()
        with self.troubled(trouble, *names):
            await trio.sleep(seconds)
        return began

    @property
    def epoch(self):
        return max(each.opt.local_epoch for each in self.learners.values())

    async def roll_back(self, epoch):
        return await as_owner(self.world, ordering.roll_back, self.run_id, epoch, None, 5)

    async def diagnose(self):
        """As `p2pavg diagnose --html` does, on a machine that has never looked before."""
        return await look(self.world, Monitor(Survey([swarm.address_of(self.seed.host)], swarm.KEY)))

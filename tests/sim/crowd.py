"""Many trainers of a tiny model, and what each host uploads."""

import functools
import math
from collections import Counter

import trio

from tests.dht import swarm
from tests.sim.learners import add_learner

HEADERS, PACKET = 66, 1448  # bytes of Ethernet, IP and TCP, and what one packet carries beside them
EPOCH_SECONDS = 10
WAVE = 32  # trainers that start at once


class Uploads:
    """By host, as on a real link: with each packet's headers, and the acknowledgements of what it receives."""

    def __init__(self, world):
        self._world, self._headers = world, Counter()
        world.on_send = self._on_send

    def _on_send(self, stream, count):
        self._headers[stream.host] += HEADERS * math.ceil(count / PACKET)
        self._headers[stream.peer.host] += HEADERS * math.ceil(count / (2 * PACKET))

    def totals(self):
        return Counter({host: host.bytes_sent + self._headers[host] for host in self._world.hosts.values()})

    async def during(self, function, *args):
        before = self.totals()
        await function(*args)
        return self.totals() - before


class Crowd:
    """Its trainers have the swarm key, and log after every step. Their speeds differ by up to a tenth."""

    def __init__(self, world, *, metrics, pace, rate=math.inf):
        self.world, self.uploads, self.learners = world, Uploads(world), []
        self._names = [f"{world.rng.getrandbits(256):064x}" for _ in range(metrics)]
        self._pace, self._rate = pace, rate

    async def add(self, count, **options):
        world, options = self.world, {"num_inner_steps": round(EPOCH_SECONDS / self._pace), **options}
        if not hasattr(world, "seed_peer"):
            world.seed_peer = await swarm.start(world, name="seed", key=swarm.KEY)
        added = []
        while len(added) < count:
            wave = min(count - len(added), len(self.learners) + len(added) or 1, WAVE)
            added += await swarm.together(*(self._add_one(options) for _ in range(wave)))
        self.learners += added
        await trio.sleep(2)
        return added

    async def _add_one(self, options):
        host = self.world.add_host()
        host.rate, pace = self._rate, self._pace * self.world.rng.uniform(0.9, 1)
        return await add_learner(self.world, host=host, key=swarm.KEY, pace=pace, named=True, **options)

    @property
    def coordinator(self):
        followed = Counter(each.matchmaker.followed.member.mailbox for each in self.learners)
        return next(each for each in self.learners if each.matchmaker.mailbox == followed.most_common(1)[0][0])

    def start(self, learners):
        for each in learners:
            each.begin(functools.partial(self._train_on, each))

    def kill(self, learner):
        learner.process.kill()
        self.learners.remove(learner)

    def _train_on(self, learner):
        while True:
            learner.opt.log_metrics({name: learner.host.rng.random() for name in self._names})
            learner.step()

    async def reach(self, epoch):
        """Until all have completed that epoch."""
        with trio.fail_after(20 * EPOCH_SECONDS):
            while any(each.opt.local_epoch < epoch for each in self.learners):
                for each in self.learners:
                    if each.error:
                        raise each.error
                await trio.sleep(0.1)

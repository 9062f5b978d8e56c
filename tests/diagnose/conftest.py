import math
import os
import shutil
from types import SimpleNamespace

import pytest
import trio

from p2pavg.diagnose.diagnosis import Survey
from p2pavg.diagnose.monitor import Monitor
from tests.dht import swarm
from tests.diagnose.night import BATCHES, Night
from tests.diagnose.scenes import MARKUP, SHELL, diagnose, look, train
from tests.sim.learners import Learner, start_learners, together
from tests.sim.trainers import start_trainer
from tests.sim.world import simulate


@pytest.fixture(scope="session")
def program():
    """Finds a program on PATH. Without it a test skips, except in CI."""

    def find(name):
        if not (path := shutil.which(name)):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} isn't on PATH")
        return path

    return find


@pytest.fixture(scope="session")
def hostile():
    """A diagnosis whose culprit and prefix are called MARKUP, and where a name is full of control codes."""

    async def scenario(world):
        seed = await swarm.start(world, name="seed")
        trainers = [await start_trainer(world, name, seed, prefix=MARKUP) for name in ("a", "b", MARKUP)]
        for _ in range(3):
            await train(world, trainers, 1)
            world.reset(trainers[2].host)
        contact = seed.dht.node.contact
        seed.dht.node.contact = type(contact)(
            contact.peer_id, contact.incarnation, "\x1b[2J\n\u202e", contact.addresses
        )
        trainers[0].step()
        await trio.sleep(2)
        return await diagnose(world, seed)

    return simulate(scenario)


@pytest.fixture(scope="session")
def hostile_run():
    """The same of a training run, with a history: its id, its metrics' names and a departed peer's."""

    async def scenario(world):
        learners = await start_learners(world, 2, run_id=MARKUP)
        monitor = Monitor(Survey([swarm.address_of(world.seed_peer)]))
        await (await swarm.start(world, world.seed_peer, name=MARKUP)).process.exit()
        for epoch in (1, 2):
            await together(learners, lambda it: it.opt.log_metrics({MARKUP: 2.5, "\x1b[2J\n\u202e": math.nan}))
            await together(learners, Learner.train, epoch)
            diagnosis = await look(world, monitor)
        return diagnosis

    return simulate(scenario)


@pytest.fixture(scope="session")
def night(tmp_path_factory):
    """A run's troubles, a spike and a rollback, and its seed's restart in between. It has when each began."""

    async def scenario(world):
        night, told = Night(world, tmp_path_factory.mktemp("night"), SHELL, pace=4, steps=3), SimpleNamespace()
        await night.seed.start()
        await night.join(*BATCHES)
        await trio.sleep(36)
        told.slow = await night.suffer("slow", 100, "lima")
        await trio.sleep(20)
        told.hung = await night.suffer("hung", 40, "ana")
        told.before_restart = night.seed.recorder.histories()[SHELL]
        await night.seed.restart()
        told.nan = await night.suffer("nan", 25, "tokyo")
        await trio.sleep(30)
        told.good_epoch = night.epoch
        told.spike = await night.suffer("poisoned", 20, *BATCHES)
        await trio.sleep(10)
        told.spiked = await night.diagnose()
        (mark,) = (each for each in told.spiked.history[0].marks if each.kind == "spike")
        told.rolled_back = await night.roll_back(mark.epoch)
        with night.troubled("wild", "oslo"):
            await trio.sleep(36)
            night.learners["ben"].process.kill()
            await trio.sleep(1)
            told.morning = await night.diagnose()
        return told

    return simulate(scenario)

"""Saves the diagnoses of simulated swarms as JSON, as pages, and as screenshots: light, dark and on a phone.

Run it as `scripts/campaign pages DIRECTORY [SCENE...]`. A scene whose JSON
is there already isn't simulated again. docs/images/diagnose.png is `training-light.png`.
"""

import functools
import logging
from pathlib import Path

import torch
import trio

from p2pavg.diagnose.diagnosis import Survey
from p2pavg.diagnose.model import from_json, to_json
from p2pavg.diagnose.monitor import Monitor
from p2pavg.diagnose.views.page import to_html
from scripts.rig.arguments import make_parser
from tests.dht import swarm
from tests.diagnose.browser import open_browser
from tests.diagnose.scenes import diagnose, look, start_converged, train
from tests.optim.trainers import batch, loss_of
from tests.sim.learners import add_learner
from tests.sim.trainers import start_trainer
from tests.sim.world import simulate


async def start_run(world, names, *initial, client=(), **options):
    trainers = []
    for name in names:
        host = world.add_host()
        host.rate = 2e6
        for other in world.hosts.values():
            world.delays[host.ip, other.ip] = world.delays[other.ip, host.ip] = world.rng.uniform(0.001, 0.012)
        own = {"prefix": "gpt2", "size": 1 << 17, "host": host, "client": name in client, **options}
        trainers.append(await start_trainer(world, name, *(initial or [each.host for each in trainers[:1]]), **own))
    await trio.sleep(2)
    return trainers


def pace(world, slow=None):
    return lambda trainer: world.rng.uniform(4.0, 4.2) + 0.9 * (trainer.name == slow)


async def training(world):
    """Real optimizers fit a toy model. Peers join, one is killed, and at the end one hangs."""
    world.seed_peer, hung = await swarm.start(world, name="seed"), set()

    def loop(learner):
        loss = None
        while learner not in hung:
            learner.step()
            now = loss_of(learner.model, *batch(100 + learner.index, learner.steps, 256)).item()
            loss = now if loss is None else 0.8 * loss + 0.2 * now
            learner.opt.log_metrics({"loss": loss})

    async def join(name, batch_size):
        peer = await swarm.start(world, world.seed_peer, name=name, peer_timeout=60)
        options = {"run_id": "toy-run", "batch_size": batch_size, "num_inner_steps": 20, "scheduler": None}
        options["inner_optimizer"] = functools.partial(torch.optim.AdamW, lr=2e-3)
        learner = await add_learner(world, peer=peer, pace=world.rng.uniform(1.86, 2.0), **options)
        learner.begin(loop, learner)
        return learner

    monitor = Monitor(Survey([swarm.address_of(world.seed_peer)]))
    learners = [await join(*each) for each in [("paris", 512), ("tokyo", 512), ("oslo", 256)]]
    for tick in range(80):
        if tick in (18, 33):
            learners.append(await join(*{18: ("lima", 384), 33: ("laptop", 64)}[tick]))
        if tick == 52:
            learners[1].process.kill()
        await trio.sleep(15)
        await look(world, monitor)
    hung.add(learners[2])
    await trio.sleep(16)
    return await look(world, monitor)


async def healthy(world):
    seed = await swarm.start(world, name="seed")
    trainers = await start_run(world, ["paris", "tokyo", "laptop"], seed, client=["laptop"])
    await train(world, trainers, 5, pace(world))
    return await diagnose(world, seed)


async def culprit(world):
    trainers = await start_run(world, [f"node-{at}" for at in range(8)])

    async def reset():
        for pause in (7.0, 4.6, 9.1):
            await trio.sleep(pause)
            world.reset(trainers[5].host)

    await swarm.together(train(world, trainers, 6, pace(world, "node-2")), reset())
    return await diagnose(world, trainers[0].host)


async def split(world):
    east = await start_run(world, [f"us-east-{at}" for at in range(5)])
    west = await start_run(world, [f"eu-west-{at}" for at in range(3)])
    await swarm.together(train(world, east, 3, pace(world)), train(world, west, 3, pace(world)))
    east[4].process.freeze()
    for trainer in east[:4]:
        trainer.step()
    await trio.sleep(20)
    return await diagnose(world, east[0].host, west[0].host)


async def probed(world):
    trainers = await start_run(world, [f"trainer-{at}.cluster.example.org:{31000 + at}" for at in range(16)], size=64)
    await train(world, trainers, 2, pace(world))
    trainers[3].host.rate = 2e5
    reaches = trainers[9].host._reaches
    trainers[9].host._reaches = lambda other: other is not trainers[12].host and reaches(other)
    return await diagnose(world, trainers[0].host, probe=True)


async def large(world):
    peers = await start_converged(world, ["seed", *(f"volunteer-{at}" for at in range(1, 188))])
    trainers = await start_run(world, [f"gpu-{at}" for at in range(12)], peers[0], size=1 << 12)
    for _ in range(3):
        await train(world, trainers, 1, pace(world))
        world.reset(trainers[7].host)
    peers[90].host.clock_skew = 95
    peers[40].process.kill()
    await trio.sleep(2)
    return await diagnose(world, peers[0])


def main():
    scenes = {each.__name__: each for each in (training, healthy, culprit, split, probed, large)}
    parser = make_parser("campaign pages", __doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("scenes", nargs="*", metavar="scene", help=", ".join(scenes))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    directory, names = arguments.directory.resolve(), arguments.scenes or list(scenes)
    directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        if not (saved := directory / f"{name}.json").exists():
            saved.write_bytes(to_json(simulate(scenes[name])))
        saved.with_suffix(".html").write_text(to_html(from_json(saved.read_bytes())), encoding="utf-8")
    with open_browser() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(120_000)
        page.on("pageerror", print)
        for name in names:
            page.goto((directory / f"{name}.html").as_uri())
            end = ".pair" if name == "training" else "#peers"
            page.set_viewport_size({"width": 1280, "height": 800})
            top = {"x": 0, "y": 0, "width": 1280, "height": page.locator(end).bounding_box()["y"]}
            for scheme in ("light", "dark"):
                page.emulate_media(color_scheme=scheme)
                page.screenshot(path=directory / f"{name}-{scheme}.png", full_page=True, clip=top)
            page.set_viewport_size({"width": 390, "height": 800})
            page.screenshot(path=directory / f"{name}-phone.png", full_page=True)


if __name__ == "__main__":
    main()

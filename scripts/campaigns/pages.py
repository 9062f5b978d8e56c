"""Saves the diagnoses of simulated swarms as JSON, as pages, and as screenshots: light, dark and on a phone.

Run it as `scripts/campaign pages DIRECTORY [SCENE...]`. A scene whose JSON
is there already isn't simulated again. docs/images/diagnose.png is `training-light.png`.
"""

import logging
import tempfile
from pathlib import Path

import trio

from p2pavg.diagnose.model import from_json, to_json
from p2pavg.diagnose.views.page import to_html
from scripts.rig.arguments import make_parser
from tests.dht import swarm
from tests.diagnose.browser import open_browser
from tests.diagnose.night import BATCHES, Night
from tests.diagnose.scenes import diagnose, start_converged, train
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
    """Twenty minutes of a toy model, with a slow trainer, a hung one, a spike and a rollback."""
    with tempfile.TemporaryDirectory() as folder:
        night = Night(world, Path(folder), "toy-run", steps=10, rate=1e-3)
        await night.seed.start()
        await night.join("paris", "tokyo", "oslo", "lima", "ana")
        await trio.sleep(200)
        await night.suffer("slow", 100, "lima")
        await trio.sleep(100)
        await night.join("ben")
        await trio.sleep(120)
        await night.suffer("hung", 70, "ana")
        await trio.sleep(200)
        await night.suffer("poisoned", 40, *BATCHES)
        await trio.sleep(80)
        await night.roll_back(night.seed.recorder.marks("toy-run")[-1].epoch)
        await trio.sleep(240)
        with night.troubled("wild", "oslo"):
            await trio.sleep(70)
            return await night.diagnose()


async def overnight(world):
    """Four hours of 60 s epochs. The seed is down for ten minutes, and at the end restarts after all have died."""
    with tempfile.TemporaryDirectory() as folder:
        night = Night(world, Path(folder), "overnight", pace=6, steps=10, rate=2e-4)
        await night.seed.start()
        await night.join(*BATCHES)
        troubles = {}
        for trouble, name, kind in (("slow", "lima", "slow"), ("hung", "ana", "hung"), ("nan", "tokyo", "dropped")):
            await trio.sleep(1800)
            troubles[kind, name] = await night.suffer(trouble, 100, name)
        night.seed.kill()
        await trio.sleep(600)
        await night.seed.start()
        await trio.sleep(8400)
        for each in night.learners.values():
            each.process.kill()
        await night.seed.restart()
        await trio.sleep(600)
        diagnosis = await night.diagnose()
    (history,) = diagnosis.history
    for (kind, name), began in troubles.items():
        if not any((it.kind, it.name) == (kind, name) and -10 < it.time - began < 120 for it in history.marks):
            raise SystemExit(f"nothing says that {name} was {kind}: {history.marks}")
    unseen = [history.times[at] - history.times[at - 1] for at, peers in enumerate(history.peers) if peers is None]
    if [round(each / 60) for each in unseen] != [10, 1] or history.peers[-1] != 0:  # it waits a minute for its trainers
        raise SystemExit(f"the history has gaps of {unseen} s, and ends with {history.peers[-1]} trainers")
    return diagnosis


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
    scenes = {each.__name__: each for each in (training, overnight, healthy, culprit, split, probed, large)}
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
            end = "#findings" if name == "training" else "#peers"
            page.set_viewport_size({"width": 1280, "height": 800})
            if name == "training":
                page.get_by_role("button", name="Go back to before it").dispatch_event("click")
                page.evaluate("document.activeElement.blur(), scrollTo(0, 0)")
            top = {"x": 0, "y": 0, "width": 1280, "height": page.locator(end).bounding_box()["y"]}
            for scheme in ("light", "dark"):
                page.emulate_media(color_scheme=scheme)
                page.screenshot(path=directory / f"{name}-{scheme}.png", full_page=True, clip=top)
            page.set_viewport_size({"width": 390, "height": 800})
            page.screenshot(path=directory / f"{name}-phone.png", full_page=True)


if __name__ == "__main__":
    main()

"""Simulated swarms to diagnose."""

import itertools
import math

import trio
from msgspec.structs import replace

from p2pavg.diagnose.diagnosis import Survey, analyse
from p2pavg.diagnose.history_format import Change, Line, RunHistory
from p2pavg.diagnose.model import LinkHealth, ObservedLink, Way
from tests.dht import swarm
from tests.sim.trainers import finish

MARKUP = '</script><img src=x onerror=alert(1)>"]; [red]&amp;$data\\N<!--\\'
SHELL = "-it's  $(echo a) `echo b`; <b>!"


async def diagnose(world, *initial, host=None, **options):
    """From a host of its own. It starts at the trainers' seed unless it is given peers."""
    process = await world.spawn(host)
    survey = Survey([swarm.address_of(each) for each in initial or [world.seed_peer]], **options)
    return analyse(*await process.run(survey.gather, process.host))


async def look(world, monitor):
    """One crawl of a process that watches."""
    if not hasattr(world, "watcher"):
        world.watcher = await world.spawn()
    return await world.watcher.run(monitor.look, world.watcher.host)


async def train(world, trainers, rounds, compute=lambda trainer: 1.0, within=30):
    """Each round, every trainer computes for its time and then steps."""

    async def loop(trainer):
        for _ in range(rounds):
            await trio.sleep(compute(trainer))
            await finish([trainer.step()], within)

    await swarm.together(*map(loop, trainers))


async def start_named(world, count, *initial, prefix="node", **options):
    first = await swarm.start(world, *initial, name=f"{prefix}-0", **options)
    return [first] + [await swarm.start(world, first, name=f"{prefix}-{at}", **options) for at in range(1, count)]


async def start_converged(world, names):
    """Hundreds of joins take minutes to simulate, so the routing tables are filled as they would end up."""
    peers = [await swarm.start(world, name=name, peer_timeout=60) for name in names]
    for peer in peers:
        others = swarm.by_distance(peers, peer.dht.table.position)[1:]
        near, far = others[:160], others[160:]
        for other in [*near, *world.rng.sample(far, min(len(far), 160))]:
            peer.dht.table.put(other.dht.node.contact)
    await trio.sleep(2)
    return peers


def with_a_week(diagnosis, size, partners=1):
    """The same run with `size` copies of a trainer, each linked to so many others, and a made-up week of history."""
    (run,), digits = diagnosis.runs, itertools.product("abcdefghijk", repeat=3)
    names = {"".join(next(digits)).rjust(52, "z"): f"n{at}" for at in range(size)}
    ids, ways = tuple(names), (Way(connected=True), Way(connected=True, rtt=0.01))
    times = tuple(diagnosis.time - 600.0 * at for at in reversed(range(1008)))
    curve = tuple(2 + 8 / math.sqrt(at + 1) + 0.05 * math.sin(at) for at in range(len(times)))
    wild = (1.7e308, -1.7e308, None) * 333 + (5e-324,) * 9
    changes = tuple(Change(times[at * at % 1008], "n1", at % 2 == 0, "it shut down") for at in range(500))
    columns = tuple(range(1008)), tuple(1e4 * (12 - each) for each in curve), (float(size),) * 1008
    trainers = tuple(replace(run.peers[0], peer_id=id_, name=name) for id_, name in names.items())
    own = [tuple(each + at / size for each in curve) for at in range(min(size, 60))]  # as many as fit
    lines = tuple(Line(id_, names[id_], True, each, each, {"loss": each}) for id_, each in zip(ids, own, strict=False))
    return replace(
        diagnosis,
        networks=(ids,),
        peers=tuple(replace(peer_named(diagnosis, "t0"), peer_id=id_, name=name) for id_, name in names.items()),
        links=tuple(
            ObservedLink((a, b), LinkHealth.OK, ways) for at, a in enumerate(ids) for b in ids[at + 1 :][:partners]
        ),
        runs=(replace(run, peers=trainers),),
        history=(RunHistory(run.run_id, times, *columns, {"loss": curve, MARKUP: wild}, changes, lines=lines),),
    )


def summary(diagnosis):
    """Each finding as (severity, kind, its peers' names)."""
    names = {peer.peer_id: peer.name for peer in diagnosis.peers}
    return [(each.severity, each.kind, [names.get(peer) for peer in each.peers]) for each in diagnosis.findings]


def text_of(finding):
    return "\n".join([finding.message, *finding.evidence, finding.advice])


def peer_named(diagnosis, name):
    (peer,) = [peer for peer in diagnosis.peers if peer.name == name]
    return peer

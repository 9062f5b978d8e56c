"""Simulated swarms to diagnose."""

import trio

from p2pavg.diagnose.diagnosis import Survey, analyse
from tests.dht import swarm
from tests.sim.trainers import finish

MARKUP = '</script><img src=x onerror=alert(1)>"]; [red]&amp;$data\\N<!--\\'


async def diagnose(world, *initial, host=None, **options):
    """From a host of its own. It starts at the trainers' seed unless it is given peers."""
    process = await world.spawn(host)
    survey = Survey([swarm.address_of(each) for each in initial or [world.seed_peer]], **options)
    return analyse(*await process.run(survey.gather, process.host))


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


def summary(diagnosis):
    """Each finding as (severity, kind, its peers' names)."""
    names = {peer.peer_id: peer.name for peer in diagnosis.peers}
    return [(each.severity, each.kind, [names.get(peer) for peer in each.peers]) for each in diagnosis.findings]


def text_of(finding):
    return "\n".join([finding.message, *finding.evidence, finding.advice])


def peer_named(diagnosis, name):
    (peer,) = [peer for peer in diagnosis.peers if peer.name == name]
    return peer

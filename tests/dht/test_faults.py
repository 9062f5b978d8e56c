"""Random faults, then calm: the nodes must be one network again, with every lease readable everywhere."""

import pytest
import trio

from tests.dht.swarm import all_know_each_other, start, together
from tests.sim.world import simulated, until

BOUND = 15  # virtual seconds, for any call


async def keep_busy(peer):
    """Runs inside the peer's process. Its own freezes don't count against the bound."""
    dht = peer.dht
    while True:
        for call, arguments in ((dht.publish, (b"busy", 10)), (dht.fetch, ()), (dht.withdraw, ())):
            began = dht.node.pulse.now()
            await call("busy", *arguments)
            assert dht.node.pulse.now() - began < BOUND
            await trio.sleep(peer.host.rng.uniform(0, 5))


@pytest.mark.parametrize("seed", range(3))
@simulated
async def test_the_network_recovers_from_random_faults(world, seed):
    rng = world.rng
    hosts = [world.add_host() for _ in range(rng.randint(3, 7))]

    async def boot(host, **options):
        peer = await start(world, *hosts[:2], host=host, ensure_bootstrap_success=False, **options)
        peer.process.start_soon(keep_busy, peer)
        return peer

    peers = await together(*map(boot, hosts))
    for _ in range(12):
        index = rng.randrange(len(peers))
        peer, others = peers[index], rng.sample(hosts, rng.randint(1, len(hosts)))
        match rng.choice(["restart", "freeze", "thaw", "reset", "cut", "heal", "jump", "nat"]):
            case "restart":
                peer.process.kill()
                peers[index] = await boot(peer.host, identity=peer.dht.node.config.identity)
            case "freeze" | "thaw" as action:
                getattr(peer.process, action)()
            case "reset":
                world.reset(peer.host)
            case "cut":
                world.block([peer.host], others, both_ways=rng.random() < 0.5)
            case "heal":
                world.heal()
            case "jump":
                peer.host.clock_skew = rng.uniform(-600, 600)
            case "nat":
                peer.host.dialable = False
        await trio.sleep(rng.choice([0, 0.02, 1, 15]))
    for peer in peers:
        peer.host.dialable = True
        peer.process.thaw()
    world.heal()
    await until(lambda: all_know_each_other(peers), 45, step=0.5)
    await trio.sleep(1)
    assert all(await together(*(peer.publish("roster", b"calm") for peer in peers)))
    for peer in peers:
        assert await peer.fetch("roster") == {each.id: b"calm" for each in peers}

"""One seeded run of DHT nodes alone: islands meet through one contact, under faults, and must become one network."""

import trio

from tests.dht.swarm import introduce, start_island, strangers, together
from tests.sim.ledger import require

SMALL_BUCKETS = {"bucket_size": 6, "num_replicas": 4}  # so that a small network has far corners
SETTLING = 30.0


async def islands(world, size=None):
    rng = world.rng
    groups = [await start_island(world, size or rng.choice([2, 5, 12, 20]), **SMALL_BUCKETS) for _ in range(2)]
    peers = [peer for group in groups for peer in group]
    await together(*(peer.store(index, index) for index, peer in enumerate(peers)))
    await introduce(groups[0][-1], groups[1][-1])
    for _ in range(0 if size else rng.randrange(4)):
        await trio.sleep(rng.uniform(0, 0.1))
        victim = rng.choice(peers)
        victim.host.clock_skew += rng.uniform(-600, 600)
        if rng.random() < 0.5:
            world.reset(victim.host)
        else:
            victim.process.freeze()
    await trio.sleep(rng.uniform(0, 5))
    for peer in peers:
        peer.process.thaw()
    await trio.sleep(10 if size else SETTLING)
    require(not strangers(peers), "one network", f"{strangers(peers)} nodes don't know their nearest neighbour")
    for index in range(len(peers)):
        found = await together(*(peer.value(index) for peer in rng.sample(peers, 2)))
        require(found == [index] * 2, "one network", f"record {index} can't be read everywhere")

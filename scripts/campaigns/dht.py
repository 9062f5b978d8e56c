"""Long runs of the DHT. Each prints its figures, and exits with 1 if it misses its target.

Run it as `scripts/campaign dht CAMPAIGN`:

    ready    how long `p2pavg dht` takes to log its address
    starts   real nodes on loopback start at the same moment, and must end in one network
    merge    two simulated networks meet through one contact, and every node must then read every record
    large    simulated islands merge, a third of the nodes die at once, and the records must still be found
"""

import gc
import logging
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import trio

from p2pavg import DHT, get_dht_time
from p2pavg.dht.merge import Merger
from scripts.rig.arguments import make_parser
from scripts.rig.processes import listen_address, open_seed, reserve_port
from tests.dht.swarm import introduce, start_island, strangers, together
from tests.sim.world import simulate

MERGE_SECONDS = 30
MERGE_RECORDS = 50
SETTLE_SECONDS = 10
# Each maps a node's index and all addresses to its initial peers.
LAYOUTS = {
    "all list each other": lambda index, addresses: addresses,
    "one seed": lambda index, addresses: addresses[:1],
    "two seeds": lambda index, addresses: addresses[:2] if index > 1 else [],
    "a chain": lambda index, addresses: addresses[max(0, index - 1) : index],
}


def time_to_ready():
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        with open_seed(Path(folder, "log"), "--host-maddrs", listen_address(None)):
            return time.monotonic() - began


def ready(arguments):
    times = [time_to_ready() for _ in range(arguments.runs or 10)]
    print(f"seconds until ready, in {len(times)} runs: median {statistics.median(times):.2f}, most {max(times):.2f}")
    return max(times) < 1


def start_at_once(size, layout, rng):
    """Return the seconds until every table was complete, or None if the nodes didn't end in one network."""
    with ExitStack() as stack:
        addresses = [reserve_port(stack) for _ in range(size)]
        nodes = [DHT(layout(i, addresses), host_maddrs=addresses[i], start=False) for i in range(size)]
        began = time.monotonic()
        for node in rng.sample(nodes, size):
            stack.push(node).run_in_background(await_ready=False)

        async def count_contacts(kademlia):
            return len(kademlia.table)

        while any(node._service.run(count_contacts) < size - 1 for node in nodes):
            if time.monotonic() - began > SETTLE_SECONDS:
                return None
            time.sleep(0.02)
        seconds = time.monotonic() - began
        stored = all(node.store("all", True, get_dht_time() + 60, subkey=node.peer_id) for node in nodes)
        whole = stored and all(len(node.get("all").value) == size and not node.client_mode for node in nodes)
        return seconds if whole else None


def starts(arguments):
    rng, times = random.Random(arguments.seed), []
    for run in range(arguments.runs or 200):
        size, name = 4 + run % 13, list(LAYOUTS)[run % len(LAYOUTS)]
        times.append(start_at_once(size, LAYOUTS[name], rng))
        if times[-1] is None:
            print(f"run {run}: {size} nodes, {name}: not one network")
    good = [seconds for seconds in times if seconds is not None]
    print(f"{len(good)} of {len(times)} starts of 4 to 16 nodes ended in one network")
    if good:
        print(f"seconds until every node knew every other: median {statistics.median(good):.2f}, most {max(good):.2f}")
    return len(good) == len(times)


async def merge_islands(world, count, size, records, **options):
    """Return the nodes, and the virtual seconds until each knew its nearest neighbour (None if too late)."""
    islands = [await start_island(world, size, **options) for _ in range(count)]
    peers = [peer for island in islands for peer in island]
    await together(*(world.rng.choice(islands[key % count]).store(key, key) for key in range(records)))
    await trio.sleep(1)
    began = trio.current_time()
    await together(*(introduce(world.rng.choice(one), world.rng.choice(other)) for one, other in pairwise(islands)))
    while strangers(peers):
        if trio.current_time() - began > MERGE_SECONDS - 1:
            return peers, None
        await trio.sleep(0.25)
    seconds = trio.current_time() - began
    await trio.sleep(1)
    return peers, seconds


async def count_found(reads):
    """`reads` holds pairs of a node and a key. They run in waves, so that memory stays modest."""
    found = 0
    for first in range(0, len(reads), 2000):
        wave = reads[first : first + 2000]
        values = await together(*(peer.value(key) for peer, key in wave))
        found += sum(value == key for value, (_, key) in zip(values, wave, strict=True))
    return found


def describe(seconds):
    return f"not merged in {MERGE_SECONDS} virtual s" if seconds is None else f"merged in {seconds:.2f} virtual s"


def merge(arguments):
    async def scenario(world, size):
        peers, seconds = await merge_islands(world, 2, size, MERGE_RECORDS)
        reads = [(peer, key) for key in range(MERGE_RECORDS) for peer in peers]
        found = await count_found(reads)
        print(f"seed {world.seed}: {size}+{size} nodes {describe(seconds)}; {found} of {len(reads)} reads found")
        return seconds is not None and found == len(reads)

    seeds = range(arguments.seed, arguments.seed + (arguments.runs or 1))
    sizes = [2, (arguments.nodes or 200) // 2]
    results = [simulate(lambda world, size=size: scenario(world, size), seed) for seed in seeds for size in sizes]
    return all(results)


def large(arguments):
    size = (arguments.nodes or 1000) // 4
    records = 12 * size

    async def scenario(world):
        peers, seconds = await merge_islands(world, 4, size, records, num_replicas=8)
        print(f"seed {world.seed}: 4 islands of {size} nodes {describe(seconds)}")
        world.rng.shuffle(peers)
        dead, alive = peers[: len(peers) // 3], peers[len(peers) // 3 :]
        for peer in dead:
            peer.process.kill()
        found = await count_found([(world.rng.choice(alive), key) for key in range(records)])
        print(f"right after {len(dead)} nodes died, {found} of {records} records were found ({found / records:.2%})")
        return seconds is not None and found >= 0.999 * records

    results = [simulate(scenario, seed) for seed in range(arguments.seed, arguments.seed + (arguments.runs or 1))]
    return all(results)


def main():
    campaigns = {campaign.__name__: campaign for campaign in (ready, starts, merge, large)}
    parser = make_parser("campaign dht", __doc__)
    parser.add_argument("campaign", choices=campaigns)
    parser.add_argument("--runs", type=int, help="default: 10 for ready, 200 for starts, and one simulation")
    parser.add_argument("--nodes", type=int, help="in a simulation (default: 200 for merge, 1000 for large)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--without-meet", action="store_true", help="show that the merge rule needs `meet`")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(levelname)s %(message)s")
    gc.set_threshold(1_000_000)  # a simulation has millions of live objects, and collections would double its time
    if arguments.without_meet:
        Merger.send_meet = lambda *_: None
    return 0 if campaigns[arguments.campaign](arguments) else 1


if __name__ == "__main__":
    sys.exit(main())

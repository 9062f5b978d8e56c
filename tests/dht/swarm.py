"""DHT nodes as simulated processes."""

from dataclasses import dataclass

import trio

from p2pavg.dht import messages
from p2pavg.dht.dht import from_records, to_record
from p2pavg.dht.kademlia import Kademlia, open_kademlia
from p2pavg.dht.routing import position
from p2pavg.net.access.key import Key
from p2pavg.net.address import Address
from p2pavg.net.values import pack
from tests.sim.network import EPOCH
from tests.sim.world import Process

PORT = 7000
KEY, OTHER_KEY = Key.of_owner(bytes(32)), Key.of_owner(b"\1" * 32)
_NODE_OPTIONS = (
    "client",
    "identity",
    "announce",
    "port",
    "peer_timeout",
    "key",
    "relay",
    "relay_rate",
    "use_relay",
    "proxy",
)


@dataclass(eq=False)
class Peer:
    process: Process
    dht: Kademlia

    @property
    def host(self):
        return self.process.host

    @property
    def id(self):
        return self.dht.node.peer_id

    @property
    def known(self):
        return sorted(contact.peer_id for contact in self.dht.table.contacts)

    def holds(self, key):
        holder = self.dht.holder
        return bool(holder.stores[messages.Space.USER].held(user_key(key), holder.now()))

    async def store(self, key, value, ttl=3600, subkey=None):
        return await self.process.run(self.dht.store, pack(key), to_record(value, self.host.wall_time() + ttl, subkey))

    async def get(self, key):
        return from_records(await self.process.run(self.dht.get, pack(key)))

    async def value(self, key):
        found = await self.get(key)
        return found and found.value

    async def publish(self, key, payload, ttl=60):
        return await self.process.run(self.dht.publish, key, payload, ttl)

    async def withdraw(self, key):
        await self.process.run(self.dht.withdraw, key)

    async def fetch(self, key):
        return {lease.peer_id: lease.payload for lease in await self.process.run(self.dht.fetch, key)}


def guest(world, name, seconds=86400, key=KEY):
    """An invitation."""
    return key.invite(name, int(EPOCH + trio.current_time() + seconds), world.rng.randbytes(32))


def user_key(key):
    return messages.Key.of(messages.Space.USER, pack(key))


def address_of(where):
    """Of a peer or a host."""
    return where if isinstance(where, Address) else Address.of(getattr(where, "host", where).ip, PORT)


async def start(world, *initial, host=None, name=None, **options):
    process = await world.spawn(host)
    node_options = {key: options.pop(key) for key in _NODE_OPTIONS if key in options}
    config = world.config(name or process.host.ip, **node_options)
    opener = open_kademlia(config, process.host, [address_of(each) for each in initial], **options)
    return Peer(process, await process.enter(opener))


async def together(*calls):
    """Await coroutines at once, and return their results in order."""
    results = [None] * len(calls)

    async def run(index):
        results[index] = await calls[index]

    async with trio.open_nursery() as nursery:
        for index in range(len(calls)):
            nursery.start_soon(run, index)
    return results


async def start_island(world, size, **options):
    """A network of its own. It doubles with each wave of nodes, which each know one earlier node."""
    peers = [await start(world, **options)]
    while len(peers) < size:
        wave = min(len(peers), size - len(peers))
        peers += await together(*(start(world, world.rng.choice(peers), **options) for _ in range(wave)))
    return peers


async def introduce(one, other):
    """Give `one` a single contact in another network."""
    await one.process.run(one.dht.node.dial, address_of(other))
    one.dht._merger.probe(other.dht.node.contact)


def all_know_each_other(peers):
    return all(peer.known == sorted(other.id for other in peers if other is not peer) for peer in peers)


def by_distance(peers, target):
    return sorted(peers, key=lambda peer: position(peer.id) ^ target)


def strangers(peers):
    """How many nodes don't know their true nearest neighbour."""
    return sum(peer.dht.table.get(by_distance(peers, position(peer.id))[1].id) is None for peer in peers)

"""The library's own records, on the simulated network."""

import math

import pytest
import trio

from p2pavg.dht.kademlia import RETURNS_A_MINUTE
from p2pavg.dht.leases import Publisher
from p2pavg.dht.messages import MAX_SUBKEY, MAX_VALUE, STORE, Key, Record, Space, Store, StoreEntry, StoreOutcome
from p2pavg.errors import RemoteError
from p2pavg.net.identity import Identity
from tests.dht.swarm import by_distance, start, start_island, together
from tests.sim.world import simulated, until

ROSTER = Key.of(Space.LEASE, b"roster")


async def timed(call):
    began = trio.current_time()
    return await call, trio.current_time() - began


@simulated
async def test_a_lone_node_reads_its_own_lease_until_it_ends(world):
    peer = await start(world)
    assert await peer.publish("roster", b"me", ttl=10)
    await trio.sleep(4)
    assert await peer.process.run(peer.dht.fetch, "roster") == [(peer.id, b"me", pytest.approx(6), None)]
    await trio.sleep(6.1)
    assert await peer.fetch("roster") == {}


@simulated
async def test_every_peer_reads_every_lease_and_a_withdrawn_one_is_gone(world):
    peers = await start_island(world, 9)
    peers.append(await start(world, peers[0], client=True))
    assert all(await together(*(peer.publish("roster", b"%d" % i) for i, peer in enumerate(peers))))
    expected = {peer.id: b"%d" % i for i, peer in enumerate(peers)}
    assert await together(*(peer.fetch("roster") for peer in peers)) == [expected] * 10
    await peers[-1].withdraw("roster")
    del expected[peers[-1].id]
    assert await peers[3].fetch("roster") == expected
    assert await peers[3].get("roster") is None
    assert await peers[-1].publish("roster", b"back")
    assert (await peers[3].fetch("roster"))[peers[-1].id] == b"back"


@pytest.mark.parametrize("skew", [-600, 0, 600])
@simulated
async def test_a_restarted_peer_wins_at_once_whatever_its_clock_says(world, skew):
    reader, *_, first = await start_island(world, 8)
    for _ in range(3):
        await first.publish("roster", b"old", ttl=1000)
    first.process.kill()
    first.host.clock_skew = skew
    second = await start(world, reader, host=first.host, identity=first.dht.node.config.identity)
    assert await second.publish("roster", b"new", ttl=10)
    assert await reader.fetch("roster") == {first.id: b"new"}


@pytest.mark.parametrize("seed", range(4))
@simulated
async def test_a_publish_that_a_withdrawal_overtakes_stays_withdrawn(world, seed):
    peers = await start_island(world, 4)

    async def both():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(peers[0].dht.publish, "roster", b"late", 60)
            await trio.sleep(1e-6)
            await peers[0].dht.withdraw("roster")

    await peers[0].process.run(both)
    assert await peers[1].fetch("roster") == {}


@simulated
async def test_a_holder_that_missed_the_withdrawal_doesnt_revive_the_lease(world):
    a, b, c = await start_island(world, 3)
    await a.publish("roster", b"a", ttl=300)
    c.process.freeze()
    await a.withdraw("roster")
    await trio.sleep(100)
    c.process.thaw()
    await trio.sleep(5)
    a.process.kill()
    b.process.kill()
    assert await c.fetch("roster") == {}


@pytest.mark.parametrize("client", [False, True])
@pytest.mark.parametrize("fault", ["freeze", "kill", "unplug"])
@simulated
async def test_calls_stay_quick_when_holders_are_dead_or_frozen(world, fault, client):
    peers = by_distance(await start_island(world, 8), ROSTER.position)
    caller = await start(world, peers[-1], client=client)
    await peers[-1].publish("roster", b"other")
    for peer in peers[:2]:
        world.block([peer.host], world.hosts.values()) if fault == "unplug" else getattr(peer.process, fault)()
    stored, first = await timed(caller.publish("roster", b"me"))
    assert stored
    assert first < 0.8
    for _ in range(5):
        leases, seconds = await timed(caller.fetch("roster"))
        assert (len(leases), seconds < 0.1) == (2, True)
        await trio.sleep(4)
    assert (await timed(caller.withdraw("roster")))[1] < 0.1


@simulated
async def test_a_client_whose_only_contact_is_frozen_gives_up_and_later_recovers(world):
    seed = await start(world)
    client = await start(world, seed, client=True)
    seed.process.freeze()
    assert (await timed(client.withdraw("roster")))[1] <= 1.6
    stored, seconds = await timed(client.publish("roster", b"me"))
    assert (stored, seconds < 5) == (False, True)
    await trio.sleep(60)
    news = []
    client.dht.merge_listeners.append(lambda: news.append(True))
    seed.process.thaw()
    await until(lambda: news, 2)
    assert await client.publish("roster", b"me")


@simulated
async def test_a_far_holder_is_heard_although_a_near_one_answers_first(world):
    near, far = await start_island(world, 2, num_replicas=1)
    reader = await start(world, near, client=True, num_replicas=1)
    key = next(k for k in "abcdefghij" if by_distance([near, far], Key.of(Space.LEASE, k.encode()).position)[0] is far)
    await far.publish(key, b"far", ttl=600)
    world.delays[reader.host.ip, far.host.ip] = world.delays[far.host.ip, reader.host.ip] = 0.4
    await trio.sleep(40)
    assert await reader.fetch(key) == {far.id: b"far"}


@simulated
async def test_a_lease_needs_the_signature_of_the_peer_that_it_names(world):
    holder, other = await start_island(world, 2)
    now = other.host.wall_time()
    own = Publisher(other.dht.node.config.identity, now).sign(ROSTER, b"x", now + 60)
    entries = [
        StoreEntry(ROSTER, Record(holder.id.to_bytes(), own.value, own.expiration, own.seal), ()),
        StoreEntry(ROSTER, Record(own.subkey, b"changed", own.expiration, own.seal), ()),
        StoreEntry(ROSTER, Record(own.subkey, own.value, own.expiration), ()),
        StoreEntry(ROSTER, Record(b"no id", own.value, own.expiration, own.seal), ()),
        StoreEntry(Key.of(Space.LEASE, b"another key"), own, ()),
        StoreEntry(Key(Space.USER, ROSTER.digest), own, ()),
    ]
    receipts = await other.process.run(other.dht.node.call, holder.dht.node.contact, STORE, Store(entries, now), 5)
    assert [receipt.outcome for receipt in receipts] == [StoreOutcome.REFUSED] * len(entries)
    assert await holder.fetch("roster") == {}


@simulated
async def test_a_key_holds_and_hands_over_more_than_a_thousand_leases(world):
    first = await start(world)
    now = first.host.wall_time()
    for number in range(1100):
        lease = Publisher(Identity(number.to_bytes(32)), now).sign(ROSTER, bytes(1000), now + 60)
        first.dht.holder.put(StoreEntry(ROSTER, lease, ()))
    second = await start(world, first)
    await trio.sleep(1)
    first.process.kill()
    assert len(await second.fetch("roster")) == 1100


@simulated
async def test_a_malformed_or_oversized_record_is_refused_and_its_sender_is_still_served(world):
    holder, other = await start_island(world, 2)
    key, now = Key.of(Space.USER, b""), other.host.wall_time()
    for entry in (
        StoreEntry(key, Record(b"", b"", math.nan), ()),
        StoreEntry(key, Record(b"", bytes(MAX_VALUE + 1), now + 60), ()),
        StoreEntry(key, Record(bytes(MAX_SUBKEY + 1), b"", now + 60), ()),
        StoreEntry(Key(Space.USER, b"short"), Record(b"", b"", now + 60), ()),
    ):
        with pytest.raises(RemoteError, match="malformed"):
            await other.process.run(other.dht.node.call, holder.dht.node.contact, STORE, Store([entry], now), 5)
    assert holder.dht.holder.stores[Space.USER].count == 0
    assert await other.store("key", 1)
    assert holder.holds("key")


@simulated
async def test_calls_that_outlive_their_node_fail_without_a_crash(world):
    seed = await start(world)
    client = await start(world, seed, client=True)
    await client.process.exit()
    assert not await client.publish("roster", b"")
    assert await client.fetch("roster") == {}


@simulated
async def test_a_contact_that_keeps_falling_silent_is_news_only_a_few_times_a_minute(world):
    reader, flapping, _ = await start_island(world, 3)
    await trio.sleep(10)
    news = []
    reader.dht.merge_listeners.append(lambda: news.append(True))

    async def flap():
        flapping.process.freeze()
        await reader.value("key")
        flapping.process.thaw()
        await trio.sleep(1)

    for _ in range(8):
        await flap()
    assert len(news) == RETURNS_A_MINUTE
    await trio.sleep(60)
    await flap()
    assert len(news) == RETURNS_A_MINUTE + 1

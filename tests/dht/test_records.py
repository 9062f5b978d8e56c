"""Users' records on the simulated network: which wins, when it ends, and who holds it."""

import math

import pytest
import trio

from p2pavg.dht.dht import to_record
from p2pavg.net.values import pack
from tests.dht.swarm import by_distance, start, start_island, together, user_key
from tests.sim.world import simulated


def is_held_by_the_nearest(peers, key, count=5):
    return all(peer.holds(key) for peer in by_distance(peers, user_key(key).position)[:count])


@simulated
async def test_the_later_expiration_wins_and_a_record_ends_on_time(world):
    a, b, c = await start_island(world, 3)
    assert await a.store("key", "first", ttl=20)
    assert not await b.store("key", "earlier", ttl=10)
    assert not await b.store("other", "expired", ttl=-1)
    assert await c.value("key") == "first"
    assert await b.store("key", "later", ttl=30)
    await trio.sleep(29)
    assert await a.value("key") == "later"
    await trio.sleep(1)
    assert await a.get("key") is None
    await trio.sleep(11)
    assert [store.count for peer in (a, b, c) for store in peer.dht.holder.stores.values()] == [0] * 6


@simulated
async def test_writers_with_one_expiration_agree_on_a_winner(world):
    peers = await start_island(world, 4)
    end = peers[0].host.wall_time() + 60
    await together(*(p.process.run(p.dht.store, pack("key"), to_record(i, end)) for i, p in enumerate(peers)))
    (winner,) = {await peer.get("key") for peer in peers}
    assert winner.expiration_time == end
    assert await peers[0].process.run(peers[0].dht.store, pack("key"), to_record(winner.value, end))


@simulated
async def test_subkeys_end_one_by_one_and_give_way_to_a_later_plain_value(world):
    a, b = await start_island(world, 2)
    assert await a.store("key", 1, ttl=10, subkey="short")
    assert await b.store("key", 2, ttl=50, subkey=("long", 0))
    found = await a.get("key")
    assert found.expiration_time == found.value["long", 0].expiration_time
    assert {subkey: each.value for subkey, each in found.value.items()} == {"short": 1, ("long", 0): 2}
    await trio.sleep(10)
    assert list(await b.value("key")) == [("long", 0)]
    assert not await a.store("key", "plain", ttl=30)
    assert await a.store("key", "plain", ttl=60)
    assert await b.value("key") == "plain"
    assert not await b.store("key", 3, ttl=55, subkey="early")
    assert await b.store("key", 4, ttl=math.inf, subkey="late")
    assert await a.value("key") == {"late": (4, math.inf)}


@simulated
async def test_records_outlive_every_node_that_first_held_them(world):
    peers = await start_island(world, 6)
    keys = range(10)
    await together(*(peers[0].store(key, key) for key in keys))
    assert all(sum(peer.holds(key) for peer in peers) == 5 for key in keys)
    for _ in range(6):
        peers.append(await start(world, peers[-1]))
        assert all(is_held_by_the_nearest(peers, key) for key in keys)
        await trio.sleep(1)
        peers.pop(0).process.kill()
    assert [await peers[0].value(key) for key in keys] == list(keys)


@simulated
async def test_a_lost_holder_is_replaced_and_is_brought_up_to_date_when_it_returns(world):
    peers = by_distance(await start_island(world, 8), user_key("key").position)
    await peers[-1].store("key", "old")
    peers[0].process.freeze()
    await peers[-1].store("key", "new")
    await trio.sleep(40)
    assert is_held_by_the_nearest(peers[1:], "key")
    peers[0].process.thaw()
    await trio.sleep(2)
    for peer in peers[1:]:
        peer.process.kill()
    assert await peers[0].value("key") == "new"


@simulated
async def test_a_node_that_leaves_passes_its_records_on(world):
    peers = await start_island(world, 4, num_replicas=1)
    await together(*(peers[0].store(key, key) for key in range(20)))
    for peer in peers[:3]:
        await peer.process.exit()
    assert [await peers[3].value(key) for key in range(20)] == list(range(20))


@pytest.mark.parametrize("client", [False, True])
@simulated
async def test_clocks_ten_minutes_apart_agree_on_lifetimes(world, client):
    hosts = [world.add_host() for _ in range(3)]
    hosts[1].clock_skew, hosts[2].clock_skew = 600, -600
    peers = [await start(world, host=hosts[0])]
    peers += [await start(world, peers[0], host=host, client=client) for host in hosts[1:]]
    for ttl, writer in enumerate([*peers, peers[0]], 30):
        assert await writer.store("key", ttl, ttl=ttl)
        assert await writer.publish("roster", b"", ttl=ttl)
        for reader in peers:
            assert await reader.get("key") == (ttl, pytest.approx(reader.host.wall_time() + ttl, abs=0.3))
    assert len(await peers[2].fetch("roster")) == 3
    await trio.sleep(34)
    assert [(await peer.get("key"), await peer.fetch("roster")) for peer in peers] == [(None, {})] * 3


@pytest.mark.parametrize("jump", [-3600, -5, 5, 3600])
@pytest.mark.parametrize("who", [0, 1])
@simulated
async def test_a_clock_that_jumps_neither_ends_nor_prolongs_a_record(world, jump, who):
    holder = await start(world)
    peers = [holder, await start(world, holder, client=True)]
    assert await peers[1].store("key", "before", ttl=30)
    assert await peers[1].publish("roster", b"before", ttl=30)
    peers[who].host.clock_skew = jump
    await trio.sleep(1)
    for peer in peers:
        assert await peer.get("key") == ("before", pytest.approx(peer.host.wall_time() + 29, abs=0.3))
    assert await peers[1].store("key", "after", ttl=30)
    await trio.sleep(28)
    assert (await holder.value("key"), len(await holder.fetch("roster"))) == ("after", 1)
    await trio.sleep(2.5)
    assert (await holder.get("key"), await holder.fetch("roster")) == (None, {})


@pytest.mark.parametrize("seconds", [5, 40])
@simulated
async def test_a_record_that_waited_in_a_frozen_holders_socket_gains_no_time(world, seconds):
    writer, frozen = await start_island(world, 2)
    frozen.process.freeze()
    await writer.store("key", "old", ttl=60)
    await writer.publish("roster", b"", ttl=3)
    await trio.sleep(seconds)
    assert await writer.store("key", "new", ttl=61 - seconds)
    frozen.process.thaw()
    for _ in range(3):
        await trio.sleep(0.5)
        assert (await frozen.value("key"), await frozen.fetch("roster")) == ("new", {})


@simulated
async def test_a_big_record_crosses_a_slow_link(world):
    holder = await start(world)
    client = await start(world, holder, client=True)
    client.host.rate = 50_000
    value, end = bytes(1 << 20), client.host.wall_time() + 600
    assert await client.process.run(client.dht.store, pack("key"), to_record(value, end))
    assert await client.get("key") == (value, end)

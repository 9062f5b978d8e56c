"""Dial-back, as a DHT node runs it, on the simulated network."""

from dataclasses import replace

import pytest
import trio

from p2pavg.dht.kademlia import open_kademlia
from p2pavg.net.address import Address
from p2pavg.net.routes.dialback import CLIENT_RECHECK, DIALABLE_RECHECK, Distance
from tests.dht.swarm import PORT, Peer, address_of, all_know_each_other, start, start_island
from tests.sim.world import simulated, until


def is_client(peer):
    return not peer.dht.node.contact.dialable


@simulated
async def test_a_joiner_has_its_verdict_at_start_up_and_the_seed_soon_after(world):
    seed = await start(world)
    assert seed.dht.dial_back.verdict is None
    joiner = await start(world, seed)
    assert joiner.dht.dial_back.verdict[:3] == (address_of(joiner), seed.dht.node.contact, Distance.OTHER_HOST)
    await until(lambda: seed.dht.dial_back.verdict, 0.1)
    assert seed.dht.dial_back.verdict.dialable


@simulated
async def test_a_peer_behind_nat_becomes_a_client_and_a_holder_again_when_its_port_opens(world, caplog):
    peers = await start_island(world, 4)
    await peers[0].store("before", 1)
    hidden = await start(world, peers[0], host=world.add_host(dialable=False))
    assert trio.current_time() < 6
    assert is_client(hidden)
    assert await hidden.store("during", 2)
    await trio.sleep(100)
    assert all_know_each_other(peers)
    assert not hidden.holds("before")
    assert await hidden.value("before") == 1
    (warning,) = caplog.messages
    assert all(part in warning for part in ("as a client", str(address_of(hidden)), "announce_maddrs"))
    hidden.host.dialable = True
    await until(lambda: all_know_each_other([*peers, hidden]), CLIENT_RECHECK + 6)
    await until(lambda: hidden.holds("before") and hidden.holds("during"), 1)


@simulated
async def test_a_peer_whose_port_closes_later_hands_its_records_over(world):
    peers = await start_island(world, 2, num_replicas=1)
    for key in range(10):
        await peers[0].store(key, key)
    peers[1].host.dialable = False
    await until(lambda: is_client(peers[1]), DIALABLE_RECHECK + 15, step=1)
    await until(lambda: all(peers[0].holds(key) and not peers[1].holds(key) for key in range(10)), 1)


@simulated
async def test_one_failure_doesnt_demote_a_peer_that_has_passed(world):
    _, peer = await start_island(world, 2)
    peer.host.dialable = False
    assert await peer.process.run(peer.dht.dial_back.check)
    assert not is_client(peer)
    assert await peer.process.run(peer.dht.dial_back.check)
    assert is_client(peer)


@pytest.mark.parametrize("seed", range(3))
@simulated
async def test_one_helper_that_gets_through_is_enough(world, seed):
    helpers = await start_island(world, 3)
    peer = await start(world, helpers[0])
    helpers[0].process.freeze()
    world.block([helpers[1].host], [peer.host], both_ways=False)
    for _ in range(2):
        assert await peer.process.run(peer.dht.dial_back.check)
    assert peer.dht.dial_back.verdict.helper == helpers[2].dht.node.contact


@simulated
async def test_a_peer_that_stalls_during_its_check_stays_dialable(world, caplog):
    seed = await start(world)
    await start(world, seed, client=True)
    await trio.sleep(1)
    for _ in range(2):
        seed.process.start_soon(seed.dht.dial_back.check)
        await trio.sleep(0.001)
        seed.process.freeze()
        await trio.sleep(5)
        seed.process.thaw()
        await trio.sleep(1)
    assert not is_client(seed)
    assert "as a client" not in caplog.text


@simulated
async def test_listening_on_one_port_and_announced_on_another(world):
    seed, host = await start(world), world.add_host()
    host.forwarded = {443: PORT, PORT: 1}
    outside = Address.of(host.ip, 443)
    peer = await start(world, seed, host=host, announce=(outside,))
    assert peer.dht.node.contact.addresses == (outside,)
    assert all_know_each_other([seed, peer, await start(world, seed)])


@simulated
async def test_a_peer_that_announces_a_private_address_learns_the_one_that_works(world):
    seed, private = await start(world), Address.of("172.17.0.2", PORT)
    peer = await start(world, seed, announce=(private,))
    assert peer.dht.node.contact.addresses == (address_of(peer), private)
    assert all_know_each_other([seed, peer, await start(world, seed)])


@simulated
async def test_a_seed_behind_a_forwarded_port_learns_where_it_was_reached(world):
    seed = await start(world)
    seed.host.forwarded = {443: PORT, PORT: 1}
    await start(world, outside := Address.of(seed.host.ip, 443))
    await until(lambda: seed.dht.node.contact.addresses[0] == outside, 1)


@simulated
async def test_a_peer_on_loopback_is_dialable_until_one_from_another_host_joins(world, caplog):
    seed = await start(world)
    process = await world.spawn(seed.host)
    config = replace(world.config("local"), listen=(Address.of("127.0.0.1", 7001),))
    local = Peer(process, await process.enter(open_kademlia(config, seed.host, [Address.of("127.0.0.1", PORT)])))
    assert local.dht.dial_back.verdict.dialable
    remote = await start(world, seed)
    await until(lambda: is_client(local) and all_know_each_other([seed, remote]), 1)
    assert "host_maddrs" in caplog.text
    assert not remote.dht.contacts.lost


@simulated
async def test_a_slow_check_within_one_host_makes_nobody_a_client(world):
    seed = await start(world)
    local = await start(world, Address.of("127.0.0.1", PORT), host=seed.host, port=7001)

    async def never_connect(address):
        await trio.sleep_forever()

    seed.host.connect = never_connect
    for _ in range(2):
        assert not await local.process.run(local.dht.dial_back.check)
    assert not is_client(local)

"""One network, whatever the start order: the ways in which four peers have become two pairs."""

import logging
import re

import pytest
import trio

from p2pavg import __version__
from p2pavg.dht.join import JoinError
from p2pavg.net.access.key import NO_KEY
from p2pavg.net.address import Address
from p2pavg.net.identity import Identity
from tests.dht.swarm import KEY, PORT, address_of, all_know_each_other, start, start_island, together
from tests.sim.world import simulate, simulated, until

SEEDS = pytest.mark.parametrize("seed", range(3))


async def after(seconds, call):
    await trio.sleep(seconds)
    return await call


async def check_one_network(peers, within):
    await until(lambda: all_know_each_other(peers), within)
    for index, peer in enumerate(peers):
        assert await peer.store("all", index, subkey=index)
    for peer in peers:
        assert sorted(await peer.value("all")) == list(range(len(peers)))


@SEEDS
@simulated
async def test_all_start_at_once(world, seed):
    host = world.add_host()
    peers = await together(start(world, host=host), *(start(world, host) for _ in range(4)))
    await check_one_network(peers, within=0.5)


@SEEDS
@pytest.mark.parametrize("spread", [0, 3])
@simulated
async def test_all_list_each_other(world, seed, spread):
    hosts = [world.add_host() for _ in range(4)]
    starts = [after(world.rng.uniform(0, spread), start(world, *hosts, host=host)) for host in hosts]
    await check_one_network(await together(*starts), within=0.5)


@SEEDS
@simulated
async def test_the_seed_starts_late(world, seed):
    host = world.add_host()
    peers = await together(after(25, start(world, host=host)), *(start(world, host) for _ in range(4)))
    assert trio.current_time() < 26.5
    await check_one_network(peers, within=0.5)


@SEEDS
@pytest.mark.parametrize("away", ["down", "cut off"])
@simulated
async def test_two_seeds_that_dont_know_each_other_are_each_away_for_a_while(world, seed, away):
    seeds, hosts = [world.add_host() for _ in range(2)], [world.add_host() for _ in range(4)]
    first = await start(world, host=seeds[0])
    if away == "cut off":
        second = await start(world, host=seeds[1])
        world.block([seeds[1]], hosts[:2])
    peers = [await start(world, *seeds, host=host) for host in hosts[:2]]
    await peers[0].store("early", 1)
    if away == "down":
        first.process.kill()
        world.block([seeds[1]], hosts[:2])
        second = await start(world, host=seeds[1])
    else:
        world.block([seeds[0]], hosts[2:])
    peers += [await start(world, *seeds, host=host) for host in hosts[2:]]
    await peers[3].store("late", 2)
    await trio.sleep(30)
    assert (await peers[3].get("early"), await peers[0].get("late")) == (None, None)
    world.heal()
    await check_one_network([*peers, second] + [first] * (away == "cut off"), within=7)
    assert (await peers[3].value("early"), await peers[0].value("late")) == (1, 2)


@SEEDS
@pytest.mark.parametrize("same_identity", [False, True])
@simulated
async def test_the_seed_restarts_between_joins(world, seed, same_identity):
    old = await start(world)
    peers = [await start(world, old) for _ in range(2)]
    await peers[0].store("early", 1)
    old.process.kill()
    await trio.sleep(60)
    options = {"identity": old.dht.node.config.identity} if same_identity else {}
    new = await start(world, host=old.host, **options)
    peers += [await start(world, new) for _ in range(2)]
    await check_one_network([*peers, new], within=6)
    assert await peers[3].value("early") == 1


@SEEDS
@pytest.mark.parametrize("kind", ["client", "behind NAT"])
@simulated
async def test_a_peer_that_nobody_can_dial_joins_its_two_seeds(world, seed, kind):
    seeds = [await start(world), await start(world)]
    await start(world, *seeds, client=kind == "client", host=world.add_host(dialable=False))
    await check_one_network(seeds, within=1)


@pytest.mark.parametrize("reset", [False, True])
@simulated
async def test_a_partition_heals_through_lost_contacts_when_the_seed_is_dead(world, reset):
    seed = await start(world)
    peers = [await start(world, seed) for _ in range(4)]
    seed.process.kill()
    world.block([peer.host for peer in peers[:2]], [peer.host for peer in peers[2:]])
    for peer in peers if reset else ():
        world.reset(peer.host)
    await together(*(peer.store(index, index) for index, peer in enumerate(peers)))
    await trio.sleep(60)
    assert [len(peer.known) for peer in peers] == [1] * 4
    news = []
    for peer in peers:
        peer.dht.merge_listeners.append(lambda peer=peer: news.append(peer))
    world.heal()
    await until(lambda: all_know_each_other(peers), 20)
    await until(lambda: all(peer.holds(index) and peer in news for peer in peers for index in range(4)), 1)


@simulated
async def test_a_wait_says_every_ten_seconds_whom_it_awaits_and_ends_with_each_reason(world, caplog):
    refusing, dark = world.add_host(), world.add_host(dialable=False)
    with pytest.raises(JoinError, match="no initial peer was reached in 35 s") as caught:
        await start(world, refusing, dark, Address.of("nowhere", PORT), startup_timeout=35)
    assert trio.current_time() == pytest.approx(35)
    reasons = str(caught.value).splitlines()[1:]
    assert [refusing.ip in reasons[0], "refused" in reasons[0], "firewall" in reasons[1]] == [True] * 3
    assert "doesn't resolve" in reasons[2]
    assert [message.split(".")[0] for message in caplog.messages] == [f"Still joining after {n}0 s" for n in (1, 2, 3)]
    assert all(refusing.ip in message and dark.ip in message for message in caplog.messages)


@pytest.mark.parametrize("wrong", ["peer id", "swarm key"])
@simulated
async def test_a_start_ends_soon_when_every_initial_peer_gives_a_final_answer(world, wrong):
    seed = await start(world, key=KEY if wrong == "swarm key" else NO_KEY)
    address = address_of(seed).with_peer(Identity().peer_id if wrong == "peer id" else None)
    with pytest.raises(JoinError, match=f"(?s)waiting won't help.*{wrong}"):
        await start(world, address)
    assert trio.current_time() < 6
    late = world.add_host()  # one that only refuses may yet come up
    peer, other = await together(start(world, address, late), after(20, start(world, host=late)))
    assert peer.known == [other.id]


async def start_other_release(world, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setattr("p2pavg.net.transport.handshake.__version__", "7.1")
        return await start(world, **options)


@simulated
async def test_another_release_is_named_at_once_and_soon_ends_a_start(world, monkeypatch, caplog):
    seed, both = await start_other_release(world, monkeypatch), f"runs p2pavg 7.1 .* runs p2pavg {__version__} "

    async def join():
        with pytest.raises(JoinError, match=f"(?s)waiting won't help.*{both}"):
            await start(world, seed)

    await together(join(), until(lambda: re.search(f"Can't use the initial peer .*{both}", caplog.text), 0.5))
    assert trio.current_time() < 6


@simulated
async def test_a_seed_that_is_upgraded_just_after_its_peers_ends_no_start(world, monkeypatch):
    old = await start_other_release(world, monkeypatch)

    async def upgrade():
        await trio.sleep(2)
        old.process.kill()
        return await after(10, start(world, host=old.host))

    peer, new = await together(start(world, old), upgrade())
    assert peer.known == [new.id]


@simulated
async def test_a_leftover_that_keeps_restarting_holds_up_no_start_and_is_named_once(world, monkeypatch, caplog):
    seed, old = await start(world), await start_other_release(world, monkeypatch)
    peer = await start(world, old, seed)
    assert trio.current_time() < 0.5
    for _ in range(3):
        old.process.kill()
        await trio.sleep(10)
        old = await start_other_release(world, monkeypatch, host=old.host)
        await trio.sleep(10)
    assert caplog.text.count("Can't use the initial peer") == 1
    old.process.kill()
    upgraded = await start(world, host=old.host)
    await check_one_network([seed, peer, upgraded], within=6)


@simulated
async def test_a_wrong_peer_that_soon_makes_way_ends_no_start(world):
    old, identity = await start(world), Identity(bytes(32))

    async def restart():
        await trio.sleep(2)
        old.process.kill()
        return await after(10, start(world, host=old.host, identity=identity))

    peer, new = await together(start(world, address_of(old).with_peer(identity.peer_id)), restart())
    assert peer.known == [new.id]


@simulated
async def test_a_node_that_needs_nobody_starts_alone_says_so_and_merges_later(world, caplog):
    host = world.add_host()
    alone = await start(world, host, ensure_bootstrap_success=False)
    assert trio.current_time() < 0.1
    assert "Starting alone" in caplog.text
    assert "refused" in alone.dht.initial_peers[0].outcome
    await alone.store("key", 1)
    await trio.sleep(600)
    late = await start(world, host=host, name="late")
    await until(lambda: late.holds("key"), 5.5)
    assert alone.dht.initial_peers[0].outcome.startswith("connected to late")


@pytest.mark.parametrize("by", ["announced address", "handshake", "peer id"])
@simulated
async def test_a_node_knows_itself_among_its_initial_peers(world, by):
    host, identity, outside = world.add_host(), Identity(bytes(32)), Address.of("192.0.2.1", 80)
    host.forwarded[80] = PORT
    own = {
        "announced address": outside,
        "handshake": Address.of("localhost", 80),
        "peer id": Address.of("own-name", PORT, identity.peer_id),
    }[by]
    peer = await start(world, own, world.add_host(), host=host, identity=identity, announce=(outside,))
    assert trio.current_time() < 0.1
    assert [each.is_self for each in peer.dht.initial_peers] == [True, False]


@simulated
async def test_dead_and_frozen_members_hold_up_a_start_only_briefly(world):
    peers = await start_island(world, 8)
    for peer in peers[1:4]:
        peer.process.freeze()
    peers[4].process.kill()
    began = trio.current_time()
    new = await start(world, peers[1], peers[4], peers[0])
    assert trio.current_time() - began < 2
    assert new.known == sorted(peer.id for peer in [peers[0], *peers[5:]])


@pytest.mark.parametrize("seconds", [5, 20])
@simulated
async def test_a_seed_that_stalls_under_the_first_probe_is_probed_again(world, seconds):
    seed, other = await start_island(world, 2)
    seed.dht.node.link_listeners.append(lambda link: trio.current_time() < 2 and seed.process.freeze())

    async def thaw():
        await trio.sleep(seconds)
        seed.process.thaw()

    new, _ = await together(start(world, seed), thaw())
    assert trio.current_time() < seconds + 2
    assert other.id in new.known


@pytest.mark.parametrize("through", ["the same seed", "the first holder", "a peer that isn't connected to it"])
@pytest.mark.parametrize("client", [False, True])
@simulated
async def test_a_copied_identity_is_refused_by_name_and_a_restart_is_not(world, through, client):
    peers = await start_island(world, 8)
    first = await start(world, peers[0], name="first", client=client and through != "the first holder")
    identity = first.dht.node.config.identity
    await trio.sleep(100)
    apart = (peer for peer in peers if not peer.dht.node.connected(first.id))
    target = {"the same seed": peers[0], "the first holder": first}.get(through)
    for _ in range(0 if target else 600):
        if target := next(apart, None):
            break
        await trio.sleep(1)
        apart = (peer for peer in peers if not peer.dht.node.connected(first.id))
    began = trio.current_time()
    with pytest.raises(JoinError, match=r"identity of second .* is in use by first"):
        await start(world, target, name="second", identity=identity)
    assert await first.publish("roster", b"first")
    first.process.kill()
    again = await start(world, peers[0], host=first.host, identity=identity)
    assert trio.current_time() - began < 1
    assert await again.publish("roster", b"again")
    assert await peers[5].fetch("roster") == {first.id: b"again"}


@simulated
async def test_a_client_stays_connected_to_its_seed_and_neighbours_but_enters_no_table(world):
    peers = await start_island(world, 8)
    client = await start(world, peers[0], client=True)
    for _ in range(30):
        await trio.sleep(10)
        connected = [peer for peer in peers if peer.dht.node.connected(client.id)]
        assert peers[0] in connected
        assert len(connected) >= 3
    assert all_know_each_other(peers)


@pytest.mark.parametrize("away", ["frozen", "behind NAT"])
@simulated
async def test_a_peer_that_is_back_tells_those_who_arent_connected_to_it(world, monkeypatch, away):
    monkeypatch.setattr("p2pavg.dht.join.PROBE_SECONDS", 1e6)
    peers = await start_island(world, 6)
    back = await start(world, peers[0], host=world.add_host(dialable=away == "frozen"))
    await trio.sleep(80)  # idle connections close
    if away == "frozen":
        back.process.freeze()
        await together(*(peer.value("key") for peer in peers))
        await trio.sleep(300)
        back.process.thaw()
    else:
        back.host.dialable = True
        await until(lambda: back.dht.node.contact.dialable, 40)
    await until(lambda: all_know_each_other([*peers, back]), 2)


@simulated
async def test_a_healthy_network_is_quiet(world, caplog):
    caplog.set_level(logging.INFO)
    peers = await start_island(world, 8)
    await trio.sleep(10)
    before = sum(peer.host.bytes_sent for peer in peers)
    await trio.sleep(300)
    assert (sum(peer.host.bytes_sent for peer in peers) - before) / 300 / len(peers) < 200
    assert caplog.messages == []


def test_a_run_replays_from_its_seed():
    async def scenario(world):
        peers = await start_island(world, 6)
        peers.append(await start(world, address_of(peers[0]), host=world.add_host(dialable=False)))
        peers[1].process.freeze()
        await together(*(peer.publish("roster", b"x") for peer in peers[2:]))
        await trio.sleep(20)
        peers[1].process.thaw()
        await trio.sleep(5)
        return [peer.host.bytes_sent for peer in peers], trio.current_time()

    assert simulate(scenario, 1) == simulate(scenario, 1) != simulate(scenario, 2)

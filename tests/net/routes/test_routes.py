"""Routes between peers that can't dial each other, on the simulated network."""

import logging

import pytest
import trio

from p2pavg.errors import DialError, DialFailure, Reason
from p2pavg.net.address import Address
from p2pavg.net.routes import choice
from p2pavg.net.transport.channel import Route
from tests.dht.swarm import PORT, start, together
from tests.net.harness import ECHO, on
from tests.net.homes import at_home, bounce, call, link_of, node_of, open_lane, start_echoing, two_homes, watch
from tests.sim.world import simulated, until

PAIRS = {
    ("keeps", "keeps"): Route.PUNCHED,
    ("keeps", "shifts"): Route.PUNCHED,
    ("shifts", "shifts"): Route.PUNCHED,
    ("keeps", "random"): Route.RELAYED,
    ("random", "random"): Route.RELAYED,
}


def test_cheap_routes_come_first_unless_another_has_worked():
    options = choice.RouteOptions(announced=True, nearby=True, punch=True, relays=2)
    routes = lambda options: [step.route for step in choice.order(options, 10)]  # noqa: E731
    assert routes(options) == ["direct", "direct", "punched", "relayed", "relayed"]
    assert routes(options._replace(reverse=True, last=Route.DIRECT))[1:4] == ["direct", "reverse", "punched"]
    assert routes(options._replace(last=Route.PUNCHED))[:2] == ["punched", "direct"]
    assert routes(options._replace(last=Route.RELAYED))[:3] == ["relayed", "relayed", "direct"]
    assert routes(choice.RouteOptions()) == []


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("kinds", PAIRS)
@simulated
async def test_two_homes_with_one_address_meet_within_3_s_at_100_ms(world, kinds, at_once, caplog):
    world.latency = 0.05
    if at_once:
        seed, a, b = await two_homes(world, *kinds)
    else:
        seed = await start(world, name="seed", relay=True)
        a, b = [await at_home(world, seed, ports=ports) for ports in kinds]
        await until(lambda: not link_of(a, b).connections, 100, step=1)
        link_of(a, b).route = link_of(b, a).route = None
    assert a.host.local_ip == b.host.local_ip == "192.168.1.2"
    link = await watch(a, b)
    await until(lambda: link.connection, 3, step=0.01)
    assert await call(a, b) is await call(b, a) is PAIRS[kinds]
    assert not caplog.messages
    began = trio.current_time()
    lanes = await together(*(open_lane(*pair) for pair in [(a, b), (b, a)] * 4))
    assert trio.current_time() - began < 1.5
    for lane in lanes:
        await bounce(lane)
    assert {lane.route for lane in lanes} == {PAIRS[kinds]}
    assert (node_of(seed).routes.relay.carried > 1_600_000) == (PAIRS[kinds] is Route.RELAYED)
    notices = [each for each in caplog.messages if "cross the relay seed" in each and f"port {PORT}" in each]
    assert len(notices) == len(caplog.messages) == (2 if PAIRS[kinds] is Route.RELAYED else 0)  # one at each end


@pytest.mark.parametrize("client", [False, True])
@simulated
async def test_a_peer_that_can_be_dialled_has_the_other_dial_it(world, client):
    seed = await start(world)
    hidden, public = await at_home(world, seed, ports="random", client=client), await start_echoing(world)
    assert await call(public, hidden) is Route.REVERSE
    seed.process.kill()
    await bounce(lane := await open_lane(public, hidden))
    assert lane.route is Route.REVERSE


@simulated
async def test_a_seed_stays_the_relay_and_helper_of_a_home_that_has_dialled_it_a_lane(world):
    """As for each snapshot that it downloads."""
    seed = await start(world, relay=True)
    home = await at_home(world, seed, ports="random")
    assert (await open_lane(seed, home)).route is Route.REVERSE
    newcomer = await at_home(world, seed, ports="random")
    assert await call(newcomer, home) is Route.RELAYED
    await trio.sleep(100)
    assert [(via.peer_id, via.relays) for via in node_of(home).contact.ways.vias] == [(node_of(seed).peer_id, True)]
    assert await home.process.run(home.dht.dial_back.check)


@simulated
async def test_a_leg_that_is_reset_in_its_handshake_is_dialled_again(world):
    seed = await start(world)
    hidden, public = await at_home(world, seed), await start_echoing(world)

    def reset_once(stream, count):
        if (stream.host, stream.peer.host) == (hidden.host, public.host):
            world.on_send = None
            stream.reset()

    world.on_send = reset_once
    with trio.fail_after(1):
        assert await call(public, hidden) is Route.REVERSE
    assert world.on_send is None


@simulated
async def test_punched_lanes_need_no_seed_and_a_reset_is_mended_through_a_third_peer(world):
    seed, a, b = await two_homes(world)
    c = await at_home(world, seed)
    links = [await watch(*pair) for pair in [(a, b), (b, a), (a, c), (c, a), (b, c), (c, b)]]
    await trio.sleep(10)
    seed.process.kill()
    await trio.sleep(100)
    assert not any(node_of(each).contact.ways.vias or node_of(each).contact.dialable for each in (a, b, c))
    await bounce(await open_lane(a, b))
    world.reset(a.host, b.host)
    await trio.sleep(2)
    assert all(link.connection and link.route is Route.PUNCHED and not link.fault for link in links)


@simulated
async def test_a_peer_keeps_two_relays_and_replaces_a_lost_one(world):
    relays = [await start(world, relay=True)]
    relays += [await start(world, relays[0], relay=True) for _ in range(2)]
    plain = await start(world, relays[0])
    hidden = await at_home(world, plain)

    def kept():
        return [via.peer_id for via in node_of(hidden).contact.ways.vias if via.relays]

    await trio.sleep(1)
    assert len(kept()) >= 2
    lost = next(each for each in relays if each.id == kept()[0])
    lost.process.kill()
    await until(lambda: set(kept()) == {each.id for each in relays if each is not lost}, 1)


@pytest.mark.parametrize("fate", ["kill", "vanish", "freeze"])
@simulated
async def test_the_loss_of_one_of_two_relays_is_a_reset(world, fate):
    relays = [await start(world, relay=True) for _ in range(2)]
    a, b = [await at_home(world, *relays, ports="random") for _ in range(2)]
    links = [await watch(a, b), await watch(b, a)]
    await trio.sleep(20)
    used = next(each for each in relays if each.id == links[0].connection.channel.relay.peer_id)
    getattr(used.process, fate)()
    for _ in range(300):
        await trio.sleep(0.1)
        assert all(not link.fault and link.silence < 9 for link in links)
    await bounce(await open_lane(a, b))


@pytest.mark.parametrize("ports", ["keeps", "random"])
@simulated
async def test_a_route_outlives_a_routers_idle_timeout(world, ports):
    seed = await start(world, relay=True)
    a, b = [await at_home(world, seed, router=world.add_router(ports=ports, idle_timeout=30)) for _ in range(2)]
    await trio.sleep(200)
    link = await watch(a, b)
    await until(lambda: link.connection, 3)
    connection = link.connection
    await trio.sleep(200)
    await call(b, a)
    assert link.connections == [connection]


@pytest.mark.parametrize("ports", ["keeps", "random"])
@pytest.mark.parametrize("fate", ["freeze", "vanish", "kill"])
@simulated
async def test_a_frozen_peer_is_awaited_and_a_vanished_one_is_lost_on_any_route(world, ports, fate):
    _, a, b = await two_homes(world, ports, ports)
    link = await watch(a, b)
    await trio.sleep(10)
    getattr(b.process, fate)()
    if fate == "freeze":
        await trio.sleep(100)
        assert link.fault is None
        b.process.thaw()
        await call(a, b)
    else:
        await until(lambda: link.fault, 32 if fate == "vanish" else 16)
        assert link.fault.reason is Reason.DISCONNECTED


@simulated
async def test_a_relayed_pair_does_better_once_it_can(world):
    seed, a, b = await two_homes(world, "random", "keeps")
    link = await watch(a, b)
    node_of(a).lanes.keep(link, await open_lane(a, b))
    await trio.sleep(30)
    assert link.route is Route.RELAYED
    a.host.router.ports = "shifts"
    await until(lambda: link.route is Route.PUNCHED and len(link.connections) == 1, 100, step=1)
    assert node_of(a).lanes.reuse(link) is None
    assert (await open_lane(a, b)).route is Route.PUNCHED
    await until(lambda: not node_of(seed).routes.relay.circuits, 10)
    await until(lambda: not any(node_of(each).routes._retrying for each in (a, b)), 100, step=1)


@pytest.mark.parametrize("why", ["no relay", "use_relay"])
@simulated
async def test_peers_with_no_route_between_them_say_so_once(world, why, caplog):
    seed = await start(world, relay=why != "no relay")
    a, b = await at_home(world, seed, ports="random"), await at_home(world, seed, use_relay=why == "no relay")
    caplog.clear()
    link = await watch(a, b)
    await trio.sleep(100)
    assert link.fault.reason is Reason.UNREACHABLE
    (warning,) = caplog.messages
    assert all(part in warning for part in ("no route to it works", "--relay", f"port {PORT}"))
    assert ("use_relay=False" in warning) == (why == "use_relay")
    assert not node_of(seed).routes.relay.carried


@simulated
async def test_a_dead_peer_behind_nat_is_not_said_to_be_running(world):
    seed, a, _ = await two_homes(world)
    b = await start(world, seed, host=world.add_host(dialable=False))
    b.process.kill()
    await trio.sleep(1)
    began = trio.current_time()
    with pytest.raises(DialError, match=r"can't be dialled, and seed \S+ has no connection to it") as caught:
        await call(a, b)
    assert trio.current_time() - began < 3.5  # two searches, though its address drops every packet
    assert caught.value.failure is DialFailure.UNREACHABLE


@simulated
async def test_peers_behind_one_nat_dont_pass_dial_back_through_each_other_but_talk_directly(world, caplog):
    caplog.set_level(logging.INFO)
    seed, router = await start(world, relay=True), world.add_router()
    a = await at_home(world, router=router)
    b = await at_home(world, Address.of(a.host.local_ip, PORT), seed, router=router)
    await until(lambda: node_of(a).contact.behind_nat and node_of(b).contact.behind_nat, 15)
    await trio.sleep(600)
    assert caplog.text.count("the others reach it with the help of") == 2
    assert "no longer a client" not in caplog.text
    assert (await open_lane(a, b)).route is (await open_lane(b, a)).route is Route.DIRECT


@simulated
async def test_two_sites_with_one_subnet_are_one_network(world):
    first, second = world.add_router(), world.add_router()
    seed = await at_home(world, router=first, relay=True, announce=(outside := Address.of(first.ip, PORT),))
    first.forwarded[PORT] = (seed.host, PORT)
    world.add_host(behind=second)
    here = await at_home(world, Address.of(seed.host.local_ip, PORT), router=first)
    there = await at_home(world, outside, router=second)
    assert here.host.local_ip == there.host.local_ip
    assert await call(there, here) is Route.RELAYED  # `here` has met nobody who could tell it its outside address
    await bounce(await open_lane(here, there))


@simulated
async def test_two_forwarded_ports_behind_a_router_without_hairpin(world):
    seed, router, peers = await start(world), world.add_router(), []
    for port in (7001, 7002):
        router.forwarded[port] = (host := world.add_host(behind=router), PORT)
        peers.append(await start_echoing(world, seed, host=host, announce=(Address.of(router.ip, port),)))
    assert all(node_of(each).contact.dialable for each in peers)
    began = trio.current_time()
    assert (await open_lane(*peers)).route is (await open_lane(*peers[::-1])).route is Route.DIRECT
    assert trio.current_time() - began < 1


@simulated
async def test_an_older_account_of_a_peer_doesnt_replace_a_newer_one(world):
    seed = await start(world, relay=True)
    hidden, other = await at_home(world, seed), await start(world)
    older = node_of(hidden).contact
    node_of(hidden).set_addresses(node_of(hidden).own_addresses)
    link = link_of(other, hidden)
    assert node_of(other).link(older) is link
    assert link.contact == node_of(hidden).contact != older


@on("memory")
async def test_a_via_that_announces_no_address_is_dialled_where_its_client_has_found_it(bench):
    seed, caller = await bench.node("behind a tunnel", relay=True), await bench.node("caller")
    hidden = await bench.node("hidden", client=True)
    seed.interfaces = ()  # or it would name them as those of its own network
    seed.set_addresses(())
    await hidden.dial(seed.listening[0])
    await until(lambda: hidden.contact.ways.vias, 5)
    assert not caller.link(seed.contact).addresses
    assert await caller.call(hidden.contact, ECHO, b"hi", 10) == b"hi"

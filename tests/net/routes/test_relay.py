"""What a relay does, and what it refuses."""

import contextlib

import msgspec
import pytest
import trio
from msgspec.structs import replace

from p2pavg.errors import ConnectionLostError, DialError, DialFailure, NetworkError, ProtocolError
from p2pavg.net import wire
from p2pavg.net.address import Address
from p2pavg.net.connection import Ping
from p2pavg.net.identity import Identity
from p2pavg.net.lanes import send_request
from p2pavg.net.routes.dialback import DIAL_BACK
from p2pavg.net.routes.messages import INTRODUCE, REQUEST_ROUTE, Introduction, RouteRequest
from p2pavg.net.routes.relay import PIECE
from p2pavg.net.transport.channel import Route
from p2pavg.net.transport.handshake import Purpose
from p2pavg.net.wire import Contact, Method
from tests.dht.swarm import KEY, OTHER_KEY, PORT, address_of, start, together
from tests.net.fuzz import mutate_message
from tests.net.harness import PREAMBLE, eventually, on
from tests.net.homes import (
    MAILBOX,
    at_home,
    bounce,
    call,
    link_of,
    node_of,
    open_lane,
    serve_echoes,
    two_homes,
    two_strangers,
    watch,
)
from tests.sim.network import WINDOW
from tests.sim.world import simulated, until


@on("memory", "tcp")
async def test_two_clients_talk_through_a_relay_that_sees_only_ciphertext(bench):
    relay = await bench.node("relay", relay=True, key=KEY)
    a, b = [await bench.node(name, client=True, key=KEY) for name in "ab"]
    serve_echoes(b)
    for node in (a, b):
        node.routes.holes.observe = lambda _: False
        await node.dial(relay.listening[0])
        node.set_addresses(())
    seen, forward = bytearray(), relay.routes.relay._forward

    async def eavesdrop(source, target):
        write = target.write
        target.write = lambda piece: seen.extend(piece) or write(piece)
        return await forward(source, target)

    relay.routes.relay._forward = eavesdrop
    link = await a.connect(b.contact)
    lane = await a.lanes.dial(link)
    assert (lane.route, lane.relay.peer_id) == (Route.RELAYED, relay.peer_id)
    await send_request(lane, MAILBOX, Ping(0.0))
    await bounce(lane, 1 << 20)
    assert len(seen) > 2 << 20
    assert bytes(32) not in seen
    lane.close()
    await b.leave()
    await eventually(lambda: link.ended and not relay.routes.relay.circuits)  # its goodbye came through


@simulated
async def test_a_reader_that_stops_holds_up_only_its_own_writer(world):
    seed, a, b = await two_strangers(world)
    stuck, lively = await open_lane(a, b), await open_lane(a, b)
    with trio.move_on_after(60):
        while True:
            await stuck.send(bytes(1 << 18))  # and never reads the echo
    relay = node_of(seed).routes.relay
    legs = [leg for circuit in relay.circuits.values() for leg in circuit.legs.values()]
    assert 0 < sum(leg.stream.received for leg in legs) - relay.carried < 2 * PIECE + 4096
    assert stuck.written < 5 * WINDOW
    await bounce(lively, times=20)
    assert len(relay.circuits) == 2


@simulated
async def test_a_full_relay_says_so_and_has_room_again(world, caplog):
    host = world.add_host()
    host.max_descriptors = 48
    seed, a, b = await two_strangers(world, host=host)
    c = await at_home(world, seed, ports="random")
    lanes = [await open_lane(a, b) for _ in range(3)]
    with pytest.raises(DialError, match=r"seed \S+ is at its limit of 3 circuits for one caller") as caught:
        await open_lane(a, b)
    assert caught.value.failure is DialFailure.BUSY
    lanes += [await open_lane(b, a) for _ in range(3)]
    with pytest.raises(DialError, match="at its limit of 6 circuits"):
        await open_lane(c, b)
    assert "The relay is full" in caplog.text
    lanes[0].close()
    await trio.sleep(1)
    await bounce(await open_lane(c, b))


@simulated
async def test_a_rate_is_shared_by_all_circuits_and_calls_still_pass(world):
    _, a, b = await two_homes(world, "random", "random", relay_rate=100_000)
    await call(a, b)
    lanes = [await open_lane(a, b) for _ in range(10)]
    began = trio.current_time()

    async def calls():
        for _ in range(10):
            await trio.sleep(1)
            with trio.fail_after(0.2):
                await call(a, b)

    await together(calls(), *(bounce(lane) for lane in lanes))
    assert trio.current_time() - began == pytest.approx(20, rel=0.05)


@simulated
async def test_an_outsider_or_a_third_member_gets_no_leg(world):
    seed = await start(world, relay=True, key=KEY)
    a, b, third = [await at_home(world, seed, ports="random", key=KEY) for _ in range(3)]
    outsider, ticket = await start(world, key=OTHER_KEY), b"t" * 16
    introduction = Introduction(b.id, RouteRequest(Route.RELAYED, ticket, node_of(a).contact), 15)
    assert not (await node_of(a).call(node_of(seed).contact, INTRODUCE, introduction, 5)).refusal
    for peer, shown, reason in [(outsider, ticket, "swarm key"), (third, ticket, "no leg"), (a, b"u" * 16, "no leg")]:
        with pytest.raises(DialError, match=reason):
            await node_of(peer).dialler.dial(address_of(seed), Purpose.LEG, ticket=shown)
    assert await until(lambda: ticket not in node_of(seed).routes.relay.circuits, 16) > 14  # its caller never came


@pytest.mark.parametrize("route", list(Route))
@simulated
async def test_no_request_makes_a_relay_dial(world, route):
    seed, a, b = await two_homes(world)
    gone = await start(world, seed, client=True)
    gone.process.kill()
    await trio.sleep(1)
    node_of(seed).rpc.withdraw(DIAL_BACK)  # which any peer serves, and which only shakes hands
    seed.host.connect = seed.host.reserve_port = None  # a dial would crash it
    target = Address.of(world.add_host().ip, PORT)
    caller = Contact(a.id, 1, "a", (target,))
    request, relay = RouteRequest(route, bytes(16), caller, target), node_of(seed).contact
    assert "dials for nobody" in (await node_of(a).call(relay, REQUEST_ROUTE, request, 5)).refusal.detail
    for to in (gone, seed, a):
        answer = await node_of(a).call(relay, INTRODUCE, Introduction(to.id, request, 15), 5)
        assert "has no connection to it" in answer.refusal.detail
    await node_of(a).call(relay, INTRODUCE, Introduction(b.id, request, 15), 5)
    await trio.sleep(20)


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0", "224.0.0.1", "fe80::1", "::ffff:127.0.0.1", "some.name"])
@simulated
async def test_no_hole_is_punched_to_an_address_that_no_other_machine_has(world, host):
    _, a, _ = await two_homes(world)
    holes = node_of(a).routes.holes
    async with holes.open() as hole:
        with pytest.raises(DialError, match="no hole can be punched"):
            await holes.punch(hole, Address.of(host, 80))


@simulated
async def test_a_peer_that_doesnt_relay_says_so(world):
    seed, a, b = await two_homes(world, relay=False)
    introduction = Introduction(b.id, RouteRequest(Route.RELAYED, bytes(16), node_of(a).contact), 15)
    assert "doesn't relay" in (await node_of(a).call(node_of(seed).contact, INTRODUCE, introduction, 5)).refusal.detail


def spoil(relay, at):
    """Make it flip a bit of byte number `at`, in each direction of each circuit."""
    forward = relay._forward

    async def spoiling(source, target):
        write, start = target.write, target.written

        def spoilt(piece):
            piece, index = bytearray(piece), at - (target.written - start)
            if 0 <= index < len(piece):
                piece[index] ^= 1
            return write(bytes(piece))

        target.write = spoilt
        return await forward(source, target)

    relay._forward = spoiling


@pytest.mark.parametrize("at", [3, 17, len(PREAMBLE) + 15, 100, 300, 50_000])
@simulated
async def test_a_relay_that_alters_bytes_is_named_and_passed_over(world, at, caplog):
    bad, good = await start(world, relay=True, name="bad"), await start(world, relay=True, name="good")
    world.delays |= {(good.host.ip, f"10.0.0.{number}"): 0.05 for number in range(9)}  # so that it is the second choice
    a, b = [await at_home(world, bad, good, ports="random") for _ in range(2)]
    spoil(node_of(bad).routes.relay, at)
    lane = await open_lane(a, b)
    if at > 1000:
        with pytest.raises(ConnectionLostError):
            await bounce(lane)
        lane = await open_lane(b, a)
    await bounce(lane)
    assert lane.relay.name == "good"
    assert "altered on their way through the relay bad" in caplog.text
    assert "relay good" not in "".join(each for each in caplog.messages if "altered" in each)
    assert not link_of(a, b).fault


@pytest.mark.parametrize("seed", range(2))
@simulated
async def test_damaged_requests_and_contacts_harm_nobody(world, seed):
    relay, a, b = await two_homes(world, "keeps", "shifts")
    await call(a, b)
    rng, node = world.rng, node_of(a)
    for _ in range(150):
        request = RouteRequest(rng.choice(list(Route)), rng.randbytes(16), node.contact, Address.of("10.9.9.9", 9))
        to, method, request = rng.choice(
            [(b, REQUEST_ROUTE, request), (relay, INTRODUCE, Introduction(b.id, request, 2))]
        )
        with contextlib.suppress(ProtocolError):
            wire.decode(body := mutate_message(rng, wire.encode(request)), object)
            with contextlib.suppress(NetworkError):
                await node.call(node_of(to).contact, Method(method.name, object, object), msgspec.Raw(body), 10)
        with contextlib.suppress(NetworkError):
            contact = wire.decode(mutate_message(rng, wire.encode(node.contact)), Contact)
            await node_of(b).connect(replace(contact, peer_id=Identity(rng.randbytes(32)).peer_id))
    await trio.sleep(20)
    await bounce(await open_lane(a, b))
    assert len(node_of(relay).routes.relay.circuits) <= 1


@simulated
async def test_a_search_that_had_no_relay_takes_one_that_it_meets_meanwhile(world):
    seed = await start(world)
    first = await start(world, seed, relay=True)
    a, b = [await at_home(world, seed, first, ports="random") for _ in range(2)]
    link = await watch(a, b)
    await until(lambda: link.connections, 10)
    for holes in (node_of(each).routes.holes for each in (a, b)):  # so that the search goes on with a futile punch
        holes.outside = holes.outside._replace(neighbour=address_of(seed))
    await first.process.exit()
    await until(lambda: not link.connections, 1)
    await trio.sleep(0.3)
    second = await start(world, relay=True)
    await together(*(each.process.run(node_of(each).dial, address_of(second)) for each in (a, b)))
    await until(lambda: link.connections, 1)

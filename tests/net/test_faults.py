"""Races and failures inside one node, each as the story that shows it."""

import msgspec
import pytest
import trio

from p2pavg.errors import ConnectionLostError, DialError, NetworkError, Reason, RemoteError
from p2pavg.net import wire
from p2pavg.net.address import Address
from p2pavg.net.connection import Notice, Ping
from p2pavg.net.lanes import send_request
from p2pavg.net.node import FORGET_SECONDS, IDLE_SECONDS
from p2pavg.net.wire import Method
from tests.net.harness import ECHO, never, on, read_to_end
from tests.net.test_node import start, watch
from tests.sim.world import simulate, simulated, until


def crash(*_):
    raise KeyError("a bug")


@on("memory")
async def test_a_bug_in_a_handler_or_listener_is_logged_and_the_node_goes_on(bench):
    a, b = await bench.node("a"), await bench.node("b")
    b.rpc.serve(Method("crash", bytes, bytes), crash)
    b.rpc.mailboxes[1] = b.lanes.handlers[1] = crash
    with pytest.raises(RemoteError, match="a bug"):
        await a.call(b.contact, Method("crash", bytes, bytes), b"", 5)
    connection = a.link(b.contact).connection
    connection.send(Notice(1, 1, msgspec.Raw(b"\0")))
    await until(lambda: connection.closed, 1)
    assert "a bug" in connection.closed
    lane = await a.lanes.dial(a.link(b.contact))
    await send_request(lane, 1, Ping(0.0))
    await read_to_end(lane.stream)
    assert len(bench.world.crashes) == 3
    b.link_listeners.append(crash)
    b.link(a.contact).watch(crash)
    b.pulse.add(crash)
    await trio.sleep(1)
    assert await a.call(b.contact, ECHO, b"hi", 5) == b"hi"
    assert len(bench.world.crashes) >= 6
    bench.world.crashes.clear()


@on("memory")
async def test_a_call_in_the_instant_after_a_close_dials_again(bench):
    a, b = await bench.node("a"), await bench.node("b")
    (await a.connect(b.contact)).connection.retire()
    assert await a.call(b.contact, ECHO, b"hi", 5) == b"hi"


@on("memory")
async def test_a_long_request_outlasts_the_timeout_while_it_waits_in_the_kernels_buffer(bench):
    a, b = await bench.node("a"), await bench.node("b")
    a.env.rate = 10_000
    link = await a.connect(b.contact)
    link.watch(lambda: None)

    async def count(link, data):
        return len(data)

    b.rpc.serve(method := Method("count", bytes, int), count)
    assert await a.call(b.contact, method, bytes(500_000), 3) == 500_000
    assert (link.resets, len(link.connections)) == (0, 1)


@on("memory")
async def test_a_node_whose_pings_wait_behind_its_own_messages_still_hears_the_other(bench):
    """As a coordinator's do, when it has more to tell than its uplink carries."""
    a, b = await bench.node("a"), await bench.node("b")
    link = await a.connect(b.contact)
    b.rpc.mailboxes[1] = lambda *_: None
    for each in (link, await b.connect(a.contact)):
        each.watch(lambda: None)
    await trio.sleep(a.peer_timeout)
    a.env.go_home(100_000, 10_000, 1)
    for _ in range(400):
        link.send(Notice(1, 1, msgspec.Raw(wire.encode(bytes(1000)))))
    for _ in range(40):
        await trio.sleep(1)
        assert link.silence < a.peer_timeout / 3


@on("memory")
async def test_calls_and_dials_end_when_their_node_does(bench):
    a, b = await bench.node("a"), await bench.node("b")
    b.rpc.serve(ECHO, never)
    _, silent = await bench.listener()

    async def fails(function, *args):
        with pytest.raises(NetworkError):
            await function(*args)

    with trio.fail_after(3):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fails, a.call, b.contact, ECHO, b"", 100)
            nursery.start_soon(fails, a.dial, silent)
            await trio.sleep(1)
            await a.leave()
    with pytest.raises(DialError, match="has shut down"):
        await a.dial(b.listening[0])
    assert not a.env.streams


@simulated
async def test_a_goodbye_reaches_a_peer_whose_handshake_was_under_way(world):
    (p, stays), (q, leaves), (r, slow) = [await start(world, name) for name in ("stays", "leaves", "slow")]
    await watch(q, leaves, slow)
    r.freeze()  # so that the goodbye lingers
    p.start_soon(stays.connect, leaves.contact)
    await trio.sleep(3.5 * world.latency)
    await q.exit()
    assert stays.link(leaves.contact).fault.reason is Reason.LEFT


@pytest.mark.parametrize("we_dialled", [True, False])
@simulated
async def test_a_kill_is_known_at_once_though_another_of_its_addresses_never_worked(world, we_dialled):
    p, a = await start(world, "a")
    host = world.add_host()
    q, b = await start(world, "b", host, announce=(Address.of(host.ip, 7000), Address.of("10.9.9.9", 7000)))
    if not we_dialled:
        await q.run(b.connect, a.contact)
    link = await watch(p, a, b)
    q.kill()
    await until(lambda: link.fault, 0.2)
    assert link.fault.reason is Reason.DISCONNECTED


@simulated
async def test_a_copied_identity_is_refused_after_its_holders_connection_has_idled_out(world):
    (_, seed), (p, first) = await start(world, "seed"), await start(world, "first")
    q, second = await start(world, "second", identity=first.config.identity)
    await p.run(first.connect, seed.contact)
    await until(lambda: not p.host.streams, IDLE_SECONDS + 10, step=1)
    with pytest.raises(DialError, match="in use by first"):
        await q.run(second.connect, seed.contact)
    p.kill()
    p, restarted = await start(world, "restarted", p.host, identity=first.config.identity)
    with trio.fail_after(0.2):
        await p.run(restarted.connect, seed.contact)
    assert seed.connected(first.peer_id).contact == restarted.contact


def test_a_link_is_forgotten_unless_somebody_holds_it():
    async def scenario(world):
        (p, a), (_, b), (_, c) = [await start(world, name) for name in "abc"]
        held = await p.run(a.connect, b.contact)
        await p.run(a.connect, c.contact)
        await trio.sleep(IDLE_SECONDS + FORGET_SECONDS + 20)
        assert not a.links
        assert await watch(p, a, b) is held
        assert held.fault is None

    simulate(scenario)


@on("memory")
async def test_a_dead_connection_beside_a_live_one_is_closed_by_the_higher_id_too(bench):
    low, high = sorted([await bench.node("a"), await bench.node("b")], key=lambda node: node.peer_id)
    await bench.raw(low, high)
    (await low.connect(high.contact)).watch(lambda: None)
    (link := high.link(low.contact)).watch(lambda: None)
    assert len(link.connections) == 2
    await until(lambda: len(link.connections) == 1, IDLE_SECONDS + 10, step=1)
    assert link.silence < 5


@on("memory")
async def test_a_contact_that_changes_during_a_handshake_is_passed_on(bench):
    a, b = await bench.node("a"), await bench.node("b")
    a.set_addresses([])
    bench.nursery.start_soon(a.connect, b.contact)
    await trio.sleep(3 * bench.world.latency)
    a.set_addresses(a.own_addresses)
    await trio.sleep(1)
    assert b.connected(a.peer_id).contact == a.contact


@on("memory")
async def test_a_call_that_is_always_reset_gives_up(bench):
    a, b = await bench.node("a"), await bench.node("b")

    async def reset(link, data):
        bench.world.reset(a.env)

    b.rpc.serve(ECHO, reset)
    with pytest.raises(ConnectionLostError, match="reset"):
        await a.call(b.contact, ECHO, b"", 5)


async def three_that_watch_each_other(world, **options_of_last):
    nodes = [await start(world, "a"), await start(world, "b"), await start(world, "c", **options_of_last)]
    links = {}
    for process, node in nodes[::-1]:
        for _, other in nodes:
            if other is not node:
                links[node.contact.name + other.contact.name] = await watch(process, node, other)
    return nodes[-1][0], links


@pytest.mark.parametrize("client", [False, True])
@simulated
async def test_a_vanished_host_is_lost_after_two_timeouts_and_itself_blames_nobody(world, client):
    process, links = await three_that_watch_each_other(world, client=client)
    process.host.vanish()
    assert await until(lambda: links["ac"].fault and links["bc"].fault, 32) > 25
    assert links["ac"].fault.reason is Reason.DISCONNECTED
    assert "acknowledged nothing" in links["ac"].fault.detail
    await trio.sleep(100)
    assert {name for name, link in links.items() if link.fault} == {"ac", "bc"}
    process.host.reappear()
    await until(lambda: all(link.connections and not link.fault for link in links.values()), 5)


@pytest.mark.parametrize("client", [False, True])
@simulated
async def test_a_frozen_process_is_not_taken_for_a_vanished_host(world, client):
    process, links = await three_that_watch_each_other(world, client=client)
    process.freeze()
    links["ac"].send(Notice(1, 1, msgspec.Raw(msgspec.msgpack.encode(bytes(4 << 20)))))  # which fills its window
    await trio.sleep(200)
    assert not any(link.fault for link in links.values())


@on("memory", "tcp")
async def test_a_full_window_is_no_missing_acknowledgement(bench):
    ours, _ = await bench.streams()
    while ours.try_send(bytes(1 << 16)):
        await trio.sleep(0.001)
    await trio.sleep(0.3)
    assert not ours.is_unanswered()


@on("memory")
async def test_a_path_that_drops_large_packets_passes_small_calls_and_stalls_for_good_at_a_large_one(bench):
    a, b = await bench.node("a"), await bench.node("b")
    bench.world.drop_large([a.env], [b.env])
    assert await a.call(b.contact, ECHO, b"hi", 5) == b"hi"
    a.link(b.contact).watch(lambda: None)
    for data in (bytes(2000), b"hi"):
        with pytest.raises(ConnectionLostError, match="no answer"):
            await a.call(b.contact, ECHO, data, 3)
    bench.world.heal()
    assert await a.call(b.contact, ECHO, bytes(2000), 3) == bytes(2000)

"""Links, calls and liveness, on the simulated network."""

import pytest
import trio

from p2pavg.errors import ConnectionLostError, DialError, DialFailure, Reason, RemoteError
from p2pavg.net.node import IDLE_SECONDS, open_node
from p2pavg.net.routes.routes import Routes
from p2pavg.net.wire import Method
from tests.sim.world import simulated, until

ECHO = Method("echo", bytes, bytes)


async def start(world, name, host=None, **options):
    process = await world.spawn(host)
    node = await process.enter(open_node(world.config(name, **options), process.host, Routes))

    async def echo(link, data):
        if data == b"refuse":
            raise RemoteError("not that")
        return data

    node.rpc.serve(ECHO, echo)
    return process, node


async def watch(process, node, other):
    async def begin():
        link = node.link(other.contact)
        link.watch(lambda: None)
        return link

    link = await process.run(begin)
    await until(lambda: link.connection, 1)
    return link


@simulated
async def test_a_call_dials_answers_and_passes_on_a_refusal(world):
    (p, a), (_, b) = await start(world, "a"), await start(world, "b")
    assert await p.run(a.call, b.contact, ECHO, b"x" * 3_000_000, 5) == b"x" * 3_000_000
    with pytest.raises(RemoteError, match="not that"):
        await p.run(a.call, b.contact, ECHO, b"refuse", 5)
    with pytest.raises(RemoteError, match="doesn't serve"):
        await p.run(a.call, b.contact, Method("other", bytes, bytes), b"", 5)


@simulated
async def test_a_client_is_called_over_the_connection_that_it_opened(world):
    (p, a), (q, client) = await start(world, "a"), await start(world, "client", client=True)
    with pytest.raises(DialError, match="client"):
        await p.run(a.call, client.contact, ECHO, b"", 5)
    await watch(q, client, a)
    assert await p.run(a.call, client.contact, ECHO, b"hi", 5) == b"hi"


@simulated
async def test_a_long_reply_on_a_slow_link_outlasts_the_timeout(world):
    (p, a), (q, b) = await start(world, "a"), await start(world, "b")

    async def long_reply(link, request):
        return bytes(500_000)

    b.rpc.serve(ECHO, long_reply)
    q.host.rate = 20_000
    assert await p.run(a.call, b.contact, ECHO, b"", 3) == bytes(500_000)


@simulated
async def test_a_call_to_a_frozen_peer_ends(world):
    (p, a), (q, b) = await start(world, "a"), await start(world, "b")
    await p.run(a.call, b.contact, ECHO, b"", 5)
    q.freeze()
    with pytest.raises(ConnectionLostError, match="no answer in 5 s"):
        await p.run(a.call, b.contact, ECHO, b"", 5)


@simulated
async def test_goodbye_kill_and_restart_are_known_at_once(world):
    p, a = await start(world, "a")
    others = [await start(world, name) for name in "bcd"]
    links = [await watch(p, a, node) for _, node in others]
    await others[0][0].exit()
    others[1][0].kill()
    others[2][0].kill()
    await start(world, "d", others[2][0].host, identity=others[2][1].config.identity)
    await until(lambda: all(link.fault for link in links), 0.2)
    assert [link.fault.reason for link in links] == [Reason.LEFT, Reason.DISCONNECTED, Reason.DISCONNECTED]
    assert "restarted" in links[2].fault.detail


@simulated
async def test_a_reset_is_counted_and_mended(world):
    (p, a), (q, b) = await start(world, "a"), await start(world, "b")
    link = await watch(p, a, b)
    for _ in range(3):
        world.reset(p.host, q.host)
        await trio.sleep(0.5)
        assert link.connection
    assert (link.resets, link.fault) == (3, None)


@simulated
async def test_a_cut_link_fails_after_peer_timeout_and_returns(world):
    (p, a), (q, b) = await start(world, "a"), await start(world, "b")
    link = await watch(p, a, b)
    world.block([p.host], [q.host])
    world.reset(p.host, q.host)
    assert await until(lambda: link.fault, 16) >= 15
    world.heal()
    await until(lambda: link.connection and not link.fault, 5)


@simulated
async def test_a_frozen_peer_is_silent_but_not_lost_and_blames_nobody(world, caplog):
    (p, a), (q, b) = await start(world, "a"), await start(world, "b")
    there, back = await watch(p, a, b), await watch(q, b, a)
    await until(lambda: there.rtt and back.rtt, 0.1)  # at once, for a first round's plan
    q.freeze()
    await trio.sleep(40)
    assert there.silence >= 40
    assert there.fault is None
    q.thaw()
    assert back.silence < 5
    await until(lambda: there.silence < 1, 1)
    assert "stalled for 40 s" in caplog.text


@simulated
async def test_dialling_each_other_at_once_leaves_one_connection_which_idles_out(world):
    (p, a), (q, b) = await start(world, "a"), await start(world, "b")
    p.start_soon(a.call, b.contact, ECHO, b"", 5)
    q.start_soon(b.call, a.contact, ECHO, b"", 5)
    await trio.sleep(10)
    assert len(p.host.streams) == len(q.host.streams) == 1
    await trio.sleep(IDLE_SECONDS + 10)
    assert not p.host.streams
    assert a.link(b.contact).resets == b.link(a.contact).resets == 0


@simulated
async def test_a_second_holder_of_an_identity_is_refused_by_name(world):
    (_, seed), (p, first) = await start(world, "seed"), await start(world, "first")
    q, second = await start(world, "second", identity=first.config.identity)
    await watch(p, first, seed)
    for target in (seed, first):
        with pytest.raises(DialError, match="in use by first") as caught:
            await q.run(second.dial, target.contact.addresses[0])
        assert caught.value.failure is DialFailure.DUPLICATE_IDENTITY
    p.kill()
    assert (await q.run(second.dial, seed.contact.addresses[0])).contact == seed.contact


@simulated
async def test_heartbeats_measure_the_round_trip_and_the_clock_offset(world):
    (p, a), (q, b) = await start(world, "a"), await start(world, "b")
    q.host.clock_skew = 600
    link = await watch(p, a, b)
    await trio.sleep(5)
    assert link.rtt == pytest.approx(2 * world.latency)
    assert link.clock_offset == pytest.approx(600, abs=0.001)


@simulated
async def test_late_bytes_on_a_replaced_connection_are_no_sign_of_life(world):
    """After a cut, TCP retries the old connection ever more rarely, and a frozen peer's kernel still does."""
    (p, a), (q, b) = await start(world, "a"), await start(world, "b")
    a_to_b, _ = await watch(p, a, b), await watch(q, b, a)
    old = a_to_b.connection
    world.block([p.host], [q.host])
    await trio.sleep(a.peer_timeout + 1)
    world.blocked.clear()
    await until(lambda: a_to_b.connection is not old, 30)
    q.freeze()
    await trio.sleep(0.1)
    before = old.channel.arrived
    await trio.sleep(10)
    world.retransmit()
    await trio.sleep(1)
    assert old.channel.arrived > before
    assert a_to_b.silence >= 11

"""Past each limit the refusal is quick and clear, memory stays bounded, and other peers are served."""

import resource
import subprocess
import sys
import tracemalloc
from pathlib import Path

import msgspec
import pytest
import trio

from p2pavg.errors import ConnectionLostError, DialError, DialFailure, RemoteError
from p2pavg.net import connection, limits, rpc, wire
from p2pavg.net.address import Address
from p2pavg.net.connection import Bye, Call, Control, Notice, Ping
from p2pavg.net.host.system import System
from p2pavg.net.lanes import MAX_REQUEST
from p2pavg.net.limits import SocketLimits
from p2pavg.net.transport.channel import HEADER
from p2pavg.net.transport.handshake import Purpose
from p2pavg.net.wire import MAX_MESSAGE, Method
from tests.net.harness import ECHO, PREAMBLE, eventually, never, on, read_to_end

MIB = 1 << 20
HOLD, FILL = Method("hold", bytes, bytes), Method("fill", int, bytes)


async def serves_another(bench, node):
    other = await bench.node("other")
    return await other.call(node.contact, ECHO, bytes(1000), 10) == bytes(1000)


async def complaint(channel):
    while not isinstance(message := wire.decode(await channel.receive(), Control), Bye):
        pass
    return message.complaint


async def fill(link, size):
    return bytes(size)


@on("memory", "tcp")
async def test_a_frame_over_the_limit_is_refused_at_its_header(bench):
    a, b = await bench.node("a"), await bench.node("b")
    channel, lane = await bench.raw(a, b), await bench.raw(a, b, Purpose.LANE)
    await channel.write(HEADER.pack(0, MAX_MESSAGE + 1))
    assert f"over the limit of {MAX_MESSAGE}" in await complaint(channel)
    await lane.write(HEADER.pack(0, MAX_REQUEST + 1))
    assert await read_to_end(lane.stream) == b""
    stranger = await bench.connect(b.listening[0])
    stranger.try_send(PREAMBLE + HEADER.pack(0, MIB))
    assert await read_to_end(stranger) == PREAMBLE
    assert await serves_another(bench, b)


@on("memory")
async def test_a_request_or_reply_over_the_limit_fails_that_call_alone(bench):
    a, b = await bench.node("a"), await bench.node("b")
    b.rpc.serve(FILL, fill)
    with pytest.raises(ValueError, match=f"over the limit of {MAX_MESSAGE}"):
        await a.call(b.contact, ECHO, bytes(MAX_MESSAGE), 10)
    with pytest.raises(RemoteError, match=f"over the limit of {MAX_MESSAGE}"):
        await a.call(b.contact, FILL, MAX_MESSAGE, 10)
    assert len(await a.call(b.contact, FILL, MAX_MESSAGE - 100, 10)) == MAX_MESSAGE - 100
    assert a.link(b.contact).resets == 0


@on("memory", "tcp")
async def test_a_message_nested_without_end_is_refused(bench):
    a, b = await bench.node("a"), await bench.node("b")
    channel = await bench.raw(a, b)
    await channel.send(wire.encode(Call(0, "echo", msgspec.Raw(b"\x91" * 100_000 + b"\0"))))
    assert "malformed message" in await complaint(channel)
    assert await serves_another(bench, b)


def test_socket_limits_follow_the_descriptor_limit():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        assert SocketLimits.within(System().max_descriptors) == (64, 64, 32, 32, 32)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert SocketLimits.within(1 << 20) == (2048, 2048, 2048, 256, 1024)


CRAMPED_NODE = """
import resource, sys, trio
from tests.net.harness import run_on

async def serve(bench):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    print((await bench.node("cramped")).listening[0], flush=True)
    await trio.lowlevel.wait_readable(sys.stdin)

run_on("tcp", serve)
"""


@on("tcp")
async def test_a_process_with_few_descriptors_outlasts_more_peers_than_that(bench):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", CRAMPED_NODE]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes) as process:  # noqa: ASYNC220
        address = Address.parse(process.stdout.readline())
        for index in range(80):
            await bench.connect(address)  # one that never speaks
            peer = await bench.node(str(index), client=True)
            assert await peer.call((await peer.dial(address)).contact, ECHO, b"hi", 10) == b"hi"
        assert process.communicate() == ("", ""), "running out of descriptors would have been logged"


@on("memory")
async def test_the_idlest_connection_makes_way_but_never_a_watched_one(bench):
    seed = await bench.node("seed", descriptors=16)
    peers = [await bench.node(str(index)) for index in range(10)]
    (await seed.connect(peers[0].contact)).watch(lambda: None)
    for peer in peers:
        await peer.call(seed.contact, ECHO, b"", 5)
    assert [peer.config.name for peer in peers if seed.connected(peer.peer_id)] == ["0", "7", "8", "9"]
    for peer in peers[7:]:
        seed.link(peer.contact).watch(lambda: None)
    with pytest.raises(DialError, match="limit of 4 connections"):
        await peers[1].connect(seed.contact)


@on("memory")
async def test_one_watched_peer_can_not_take_every_connection(bench):
    seed, a = await bench.node("seed", descriptors=16), await bench.node("a")
    (await seed.connect(a.contact)).watch(lambda: None)
    for _ in range(10):
        await bench.raw(a, seed)
    assert len(seed.env.streams) <= 4
    assert await serves_another(bench, seed)


@on("memory")
async def test_lanes_served_and_lanes_kept_are_limited(bench):
    a, b = await bench.node("a", descriptors=16), await bench.node("b", descriptors=16)
    link = a.link(b.contact)
    lanes = [await a.lanes.dial(link) for _ in range(4)]
    with pytest.raises(DialError, match="limit of 4 lanes") as caught:
        await a.lanes.dial(link)
    assert caught.value.failure is DialFailure.BUSY
    assert await serves_another(bench, b)
    for lane in lanes:
        a.lanes.keep(link, lane)
    assert [a.lanes.reuse(link) for _ in range(3)] == [lanes[3], lanes[2], None]
    assert await a.lanes.dial(link)


@on("memory")
async def test_unfinished_handshakes_make_way_and_time_out(bench):
    seed = await bench.node("seed", descriptors=64)
    for _ in range(50):
        await bench.connect(seed.listening[0])
    await trio.sleep(0.1)
    assert len(seed.env.streams) == 8
    assert await serves_another(bench, seed)
    await trio.sleep(seed.peer_timeout + 1)
    assert len(seed.env.streams) == 1


async def start_holding(bench, caller, server, sizes):
    """Start calls that `server` never answers. The list that is returned collects the refusals."""
    refusals = []
    server.rpc.serve(HOLD, never)

    async def call(size):
        try:
            await caller.call(server.contact, HOLD, bytes(size), 1000)
        except RemoteError as error:
            refusals.append(str(error))

    for size in sizes:
        bench.nursery.start_soon(call, size)
    await trio.sleep(1)
    return refusals


@on("memory")
async def test_calls_at_once_are_limited_and_none_is_served_for_ever(bench):
    a, b = await bench.node("a"), await bench.node("b")
    refusals = await start_holding(bench, a, b, [0] * 260)
    assert refusals == ["over 256 calls at once"] * 4
    assert await serves_another(bench, b)
    await trio.sleep(rpc.MAX_CALL_SECONDS)
    assert refusals[4:] == ["serving 'hold' took over 120 s"] * 256
    assert await a.call(b.contact, ECHO, b"hi", 5) == b"hi"


@on("memory")
async def test_the_memory_of_calls_being_served_is_limited_across_peers(bench, monkeypatch):
    monkeypatch.setattr(rpc, "MAX_SERVED_BYTES", 6 * MIB)
    a, b, server = await bench.node("a"), await bench.node("b"), await bench.node("server")
    assert await start_holding(bench, a, server, [MIB] * 3) == []
    refusals = await start_holding(bench, b, server, [MIB] * 3)
    assert ["bytes for calls being served" in refusal for refusal in refusals] == [True, True]
    assert await serves_another(bench, server)
    await trio.sleep(rpc.MAX_CALL_SECONDS)
    assert await b.call(server.contact, ECHO, bytes(4 * MIB), 5) == bytes(4 * MIB)


@on("memory")
async def test_the_memory_of_half_received_messages_is_limited_across_peers(bench, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ARRIVING_BYTES", 4 * MIB)
    a, b, seed = await bench.node("a"), await bench.node("b"), await bench.node("seed")
    channels = [await bench.raw(a, seed) for _ in range(20)]
    tracemalloc.start()
    try:
        for channel in channels:
            await channel.write(HEADER.pack(0, MAX_MESSAGE) + bytes(MIB))
            await trio.sleep(0.05)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 10 * MIB
    assert f"limit of {4 * MIB} bytes for all half-received messages" in await complaint(channels[0])
    assert await b.call(seed.contact, ECHO, bytes(3 * MIB), 5) == bytes(3 * MIB)
    for channel in channels:
        channel.close()
    await eventually(lambda: seed.budgets.arriving.total == 0)


@on("memory", "tcp")
async def test_a_peer_that_reads_nothing_is_cut_off(bench, monkeypatch):
    monkeypatch.setattr(connection, "MAX_QUEUED", 4 * MIB)
    a, b = await bench.node("a"), await bench.node("b")
    await bench.raw(a, b)
    await eventually(lambda: b.connected(a.peer_id))
    stuck, body = b.connected(a.peer_id).connection, msgspec.Raw(wire.encode(bytes(MIB)))
    for _ in range(32):
        stuck.send(Notice(0, 0, body))
    assert stuck.closed == f"it left over {4 * MIB} bytes unread"
    assert b.budgets.queued.total == 0
    assert await serves_another(bench, b)


@on("memory")
async def test_small_frames_count_for_the_memory_that_they_take(bench, monkeypatch):
    monkeypatch.setattr(connection, "MAX_QUEUED", MIB)
    a, b = await bench.node("a"), await bench.node("b")
    await bench.raw(a, b)
    stuck = b.connected(a.peer_id).connection
    stuck.send(Notice(0, 0, msgspec.Raw(wire.encode(bytes(MIB)))))
    for _ in range(MIB // connection.FRAME_OVERHEAD):
        stuck.send(Ping(0.0))
    assert "unread" in stuck.closed


@on("memory")
async def test_send_queues_are_limited_across_peers(bench, monkeypatch):
    monkeypatch.setattr(limits, "MAX_QUEUED_BYTES", 5 * MIB)
    a, b, seed = await bench.node("a"), await bench.node("b"), await bench.node("seed")
    seed.rpc.serve(FILL, fill)
    channels = [await bench.raw(a, seed) for _ in range(6)]
    for channel in channels:
        await channel.send(wire.encode(Call(0, "fill", msgspec.Raw(wire.encode(3 * MIB)))))
        await trio.sleep(0.1)
        assert MIB < seed.budgets.queued.total <= 5 * MIB
    assert await b.call(seed.contact, FILL, 3 * MIB, 5) == bytes(3 * MIB)
    with pytest.raises(ConnectionLostError):
        await channels[0].receive()


@on("memory")
async def test_calls_wait_for_room_in_the_queue_and_replies_without_room_are_refused(bench, monkeypatch):
    monkeypatch.setattr(connection, "MAX_QUEUED", 4 * MIB)
    a, b = await bench.node("a"), await bench.node("b")
    assert await start_holding(bench, a, b, [MIB] * 12) == []
    b.rpc.serve(FILL, fill)
    outcomes = set()

    async def call():
        try:
            outcomes.add(len(await a.call(b.contact, FILL, MIB, 5)))
        except RemoteError as error:
            outcomes.add(str(error))

    async with trio.open_nursery() as nursery:
        for _ in range(12):
            nursery.start_soon(call)
    assert outcomes == {MIB, "too many bytes of earlier replies are still unread"}
    assert a.link(b.contact).resets == 0

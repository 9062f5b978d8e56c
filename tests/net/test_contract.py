"""What the simulated network, TCP and same-host streams must all do, from bytes up to calls and lanes."""

import random

import msgspec
import pytest
import trio

from p2pavg.errors import ConnectionLostError, DialError, DialFailure, ListenError, ProtocolError, Reason, RemoteError
from p2pavg.net import wire
from p2pavg.net.access.key import NO_KEY
from p2pavg.net.connection import Notice
from p2pavg.net.lanes import send_request
from p2pavg.net.transport import channel
from p2pavg.net.transport.channel import Cipher
from p2pavg.net.wire import Message, Method
from tests.dht.swarm import KEY
from tests.net.harness import ECHO, eventually, on, read_to_end

everywhere = on("memory", "tcp", "unix")
with_ports = on("memory", "tcp")
DATA = random.Random(0).randbytes(3_000_000)


class Sized(Message, frozen=True):
    size: int


@everywhere
async def test_a_stream_carries_bytes_in_order_and_then_its_end(bench):
    one, other = await bench.streams()
    assert other.try_receive(10) == b""
    assert other.try_receive_into(memoryview(bytearray(10))) == 0

    async def write():
        await bench.channel(one).write(DATA)
        one.close()

    bench.nursery.start_soon(write)
    assert await read_to_end(other) == DATA
    with pytest.raises(ConnectionLostError, match="closed by the other end"):
        other.try_receive_into(memoryview(bytearray(1)))


@everywhere
async def test_a_full_stream_takes_no_more_until_it_is_read(bench):
    one, other = await bench.streams()
    assert 0 in (one.try_send(DATA) for _ in range(100))
    bench.nursery.start_soon(read_to_end, other)
    await one.wait_writable()
    assert one.try_send(b"x") == 1


@everywhere
async def test_closing_a_stream_wakes_its_reader_and_fails_every_use(bench):
    one, _ = await bench.streams()

    async def close():
        await trio.sleep(0.01)
        one.close()
        one.close()

    bench.nursery.start_soon(close)
    for wait in (one.wait_readable, one.wait_readable, one.wait_writable):
        with pytest.raises(ConnectionLostError):
            await wait()
    for use, argument in ((one.try_send, b"x"), (one.try_receive, 1)):
        with pytest.raises(ConnectionLostError):
            use(argument)


@everywhere
async def test_writing_to_a_stream_that_the_other_end_closed_soon_fails(bench):
    one, other = await bench.streams()
    other.close()
    with pytest.raises(ConnectionLostError):
        await eventually(lambda: one.try_send(b"x") < 0)


@with_ports
async def test_a_port_has_one_listener_and_refuses_once_it_is_closed(bench):
    env, address = bench.host()
    listener = bench.closing(await env.listen(address))
    address = address.of(address.host, listener.port)
    with pytest.raises(ListenError, match="port is in use"):
        await env.listen(address)
    listener.close()
    with pytest.raises(DialError) as caught:
        await bench.connect(address)
    assert caught.value.failure is DialFailure.REFUSED


@everywhere
@pytest.mark.parametrize("sealed", [False, True])
async def test_frames_of_any_size_arrive_whole_across_rekeying(bench, sealed, monkeypatch):
    monkeypatch.setattr(channel, "REKEY_BYTES", 3000)
    sender, receiver = map(bench.channel, await bench.streams())
    if sealed:
        sender.protect(Cipher(b"secret", 16), None)
        receiver.protect(None, Cipher(b"secret", 16))
    sizes = [0, 1, 4079, 4080, 4096, 4097, 5, 70_000, len(DATA), 0, 3]

    async def send():
        for size in sizes:
            await sender.send(DATA[:size])
            await sender.send_bulk(memoryview(DATA)[:size], 7)

    bench.nursery.start_soon(send)
    for size in sizes:
        assert await receiver.receive() == DATA[:size]
        assert await receiver.next_frame() == (7, size)
        await receiver.read_body_into(memoryview(body := bytearray(size)))
        assert body == DATA[:size]


@with_ports
@pytest.mark.parametrize("key", [NO_KEY, KEY])
async def test_concurrent_calls_share_a_connection_and_get_their_own_answers(bench, key):
    a, b = await bench.node("a", key=key), await bench.node("b", key=key)
    answers = {}

    async def call(size):
        answers[size] = await a.call(b.contact, ECHO, DATA[:size], 10)

    async with trio.open_nursery() as nursery:
        for size in (sizes := [*range(50), 100_000, len(DATA)]):
            nursery.start_soon(call, size)
    assert answers == {size: DATA[:size] for size in sizes}
    assert len(a.link(b.contact).connections) == 1


@with_ports
async def test_a_refusal_or_a_wrong_type_fails_one_call_alone(bench):
    a, b = await bench.node("a"), await bench.node("b")
    with pytest.raises(RemoteError, match="doesn't serve 'other'"):
        await a.call(b.contact, Method("other", bytes, bytes), b"", 10)
    with pytest.raises(RemoteError, match="Expected `bytes`, got `int`"):
        await a.call(b.contact, Method("echo", int, int), 1, 10)
    with pytest.raises(ProtocolError, match="Expected `int`, got `bytes`"):
        await a.call(b.contact, Method("echo", bytes, int), b"", 10)
    assert await a.call(b.contact, ECHO, b"hi", 10) == b"hi"
    assert a.link(b.contact).resets == 0


@with_ports
async def test_a_client_is_called_back_and_a_notice_arrives_or_bounces(bench):
    server, client = await bench.node("server"), await bench.node("client", client=True)
    link, got = await client.connect(server.contact), []
    server.rpc.mailboxes[1] = client.rpc.mailboxes[2] = lambda _, sender, body: got.append(
        (sender, body and bytes(body))
    )
    link.send(Notice(1, 2, msgspec.Raw(b"\x07")))
    link.send(Notice(9, 2, msgspec.Raw(b"\x07")))
    await eventually(lambda: len(got) == 2)
    assert got == [(2, b"\x07"), (9, None)]
    assert await server.call(client.contact, ECHO, b"hi", 10) == b"hi"


@with_ports
async def test_a_broken_connection_is_mended_and_a_goodbye_is_final(bench):
    a, b = await bench.node("a"), await bench.node("b")
    link = await a.connect(b.contact)
    link.watch(lambda: None)
    link.connection.channel.stream.close()
    await eventually(lambda: link.resets and link.connection)
    assert (link.resets, link.fault) == (1, None)
    await b.leave()
    await eventually(lambda: link.fault)
    assert link.fault.reason is Reason.LEFT


@everywhere
async def test_a_lane_carries_bulk_data_and_is_kept_until_its_peer_leaves(bench):
    a, b = await bench.node("a"), await bench.node("b")

    async def serve(link, lane, body):
        assert link.contact == a.contact
        await lane.send_bulk(memoryview(DATA)[: wire.decode(body, Sized).size], 1)
        return True

    b.lanes.handlers[5] = serve
    link = a.link(b.contact)
    lane = await a.lanes.dial(link)
    assert (lane.seal(b"") == bytes(5)) == (bench.kind == "unix"), "only same-host lanes go without a cipher"
    lane.close()
    lane = await a.lanes.dial(link)
    for size in (len(DATA), 10):
        await send_request(lane, 5, Sized(size))
        assert await lane.next_frame() == (1, size)
        await lane.read_body_into(memoryview(body := bytearray(size)))
        assert body == DATA[:size]
        a.lanes.keep(link, lane)
        assert a.lanes.reuse(link) is lane
    a.lanes.keep(link, lane)
    await b.leave()
    await lane.stream.wait_readable()
    assert a.lanes.reuse(link) is None


@everywhere
async def test_a_lane_to_a_mailbox_that_nobody_has_is_closed(bench):
    a, b = await bench.node("a"), await bench.node("b")
    lane = bench.closing(await a.lanes.dial(a.link(b.contact)))
    await send_request(lane, 5, Sized(1))
    assert await read_to_end(lane.stream) == b""

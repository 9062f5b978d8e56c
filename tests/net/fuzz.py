"""Seeded fuzzing of our own parsers: on their own, and inside a node on loopback."""

import contextlib
import random

import msgspec
import trio
import trio.lowlevel

from p2pavg.errors import ConnectionLostError, DialError, ProtocolError
from p2pavg.net import values, wire
from p2pavg.net.access.key import NO_KEY, Key
from p2pavg.net.address import Address, parse_addresses
from p2pavg.net.connection import Bounce, Bye, Call, Control, NewContact, Notice, Ping, Pong, Reply, StillArriving
from p2pavg.net.identity import Identity
from p2pavg.net.transport.channel import Channel
from p2pavg.net.transport.handshake import Hello, Purpose
from p2pavg.net.wire import Contact
from tests.net.harness import ECHO

PEER_ID = Identity(bytes(32)).peer_id
CONTACT = Contact(PEER_ID, 1, "name", (Address.of("127.0.0.1", 1), Address.of("localhost", 2, PEER_ID)))
ADDRESSES = [f"/ip4/10.0.0.1/tcp/1/p2p/{PEER_ID}", "['[::1]:80', 'a.b:1']", "/dns6/a/tcp/1 /ip4/1.1.1.1/udp/1/quic"]
VALUE = values.pack({"a": [1, 2.5, None, (True, b"x")], (1, 2): {PEER_ID: 2**70}})
ODD_ITEMS = [None, True, -1, 2**63, 2**64 - 1, 1.7e308, -1.7e308, float("nan"), "", "\x1b" * 128, b"", [], [[]], {}]
# msgpack's markers of extensions, timestamps, long strings and long containers, and the one that it never uses.
ODD_BYTES = [b"\xc1", b"\xc7", b"\xd6\xff", b"\xdb", b"\xdd", b"\xdf", b"\xff" * 4, b"\0", b"\x91" * 2000, b"/", b":"]


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        start, other = rng.randint(0, len(data)), rng.randint(0, len(data))
        piece = rng.choice([b"", rng.randbytes(1), rng.randbytes(4), rng.choice(ODD_BYTES), data[other : other + 8]])
        data[start : start + rng.choice([0, 1, len(piece), len(piece)])] = piece
    return bytes(data)


def mutate_message(rng, data):
    """Half the time the result is still msgpack, so that it gets past the decoder."""
    if rng.random() < 0.5:
        return mutate(rng, data)
    items = tree = msgspec.msgpack.decode(data)
    while isinstance(items[index := rng.randrange(len(items))], list) and items[index] and rng.random() < 0.7:
        items = items[index]
    items[index] = rng.choice(ODD_ITEMS)
    return wire.encode(tree)


def control_message(rng, contact):
    body = msgspec.Raw(wire.encode(b"body"))
    messages = [Call(1, "echo", body), Reply(1, body, "no"), Notice(1, 2, body), Bounce(1, 2), Ping(1.0)]
    messages += [Pong(1.0, 2.0), NewContact(contact), Bye(leaving=False, complaint="why"), StillArriving()]
    return wire.encode(rng.choice(messages))


def fuzz_parsers(seed, cases):
    """Each parser returns, or raises its own error. Returns how many inputs were accepted."""
    rng, accepted = random.Random(seed), 0
    hello = wire.encode(Hello(CONTACT, Purpose.LANE, 1.0))
    for _ in range(cases):
        with contextlib.suppress(ValueError):
            addresses = parse_addresses(mutate(rng, rng.choice(ADDRESSES).encode()))
            accepted += 1
            assert [Address.parse(str(address)) for address in addresses] == list(addresses)
        with contextlib.suppress(ProtocolError):
            value = values.unpack(mutate_message(rng, VALUE))
            accepted += 1
            assert values.pack(values.unpack(values.pack(value))) == values.pack(value)
        for kind, data in ((Control, control_message(rng, CONTACT)), (Hello, hello)):
            with contextlib.suppress(ProtocolError):
                wire.decode(mutate_message(rng, data), kind)
                accepted += 1
    return accepted


class _Spoiler:
    """A stream that damages one of its writes, and closes after it."""

    def __init__(self, stream, rng, turn):
        self._stream, self._rng, self._turn = stream, rng, turn

    def __getattr__(self, name):
        return getattr(self._stream, name)

    def try_send(self, data):
        self._turn -= 1
        self._stream.try_send(mutate(self._rng, data) if self._turn < 0 else data)
        if self._turn < 0:
            self._stream.close()
        return len(data)


async def _spoil_handshake(rng, node, target):
    stream = _Spoiler(await node.env.connect(target.listening[0]), rng, rng.randrange(2))
    with contextlib.suppress(DialError), contextlib.closing(stream):
        await node.dialler.greet(Channel(stream, node.env, node.pulse), Purpose.CONTROL, None)


async def _spoil_hello(rng, node, target):
    """What only a peer that has the swarm key can send: a bad hello inside a good handshake."""
    good = Hello(node.contact, rng.choice(list(Purpose)), 1.0)
    bad = msgspec.Raw(mutate_message(rng, wire.encode(good)))
    stream, encode = await node.env.connect(target.listening[0]), wire.encode
    wire.encode = lambda message: encode(message).replace(encode(good), bytes(bad))
    node.dialler._hello, hello = lambda _: good, node.dialler._hello
    try:
        with contextlib.suppress(DialError), contextlib.closing(stream):
            await node.dialler.greet(Channel(stream, node.env, node.pulse), Purpose.CONTROL, None)
    finally:
        wire.encode, node.dialler._hello = encode, hello


async def _spoil_frames(rng, node, target):
    channel, _, _ = await node.dialler.dial(target.listening[0], rng.choice([Purpose.CONTROL] * 3 + [Purpose.LANE]))
    with contextlib.suppress(ConnectionLostError), contextlib.closing(channel):
        for _ in range(rng.randint(1, 4)):
            message = control_message(rng, node.contact)
            if rng.random() < 0.2:
                await channel.write(mutate(rng, channel.seal(message)))
            else:
                await channel.send(mutate_message(rng, message))
            await trio.lowlevel.checkpoint()


async def fuzz_node(bench, seed, cases):
    """The node must go on serving a bystander, over the same connection, and keep nothing for those that left."""
    rng = random.Random(seed)
    key = Key.of_owner(rng.randbytes(32)) if seed % 2 else NO_KEY
    target, bystander = await bench.node("target", key=key), await bench.node("bystander", key=key)
    for case in range(cases):
        node = await bench.node("fuzzer", client=True, key=key)
        await rng.choice([_spoil_handshake, _spoil_hello, _spoil_frames, _spoil_frames])(rng, node, target)
        await node.leave()
        assert await bystander.call(target.contact, ECHO, b"%d" % case, 10) == b"%d" % case
    while sum(len(link.connections) for link in target.links.values()) > 1:
        await trio.sleep(0.01)
    assert bystander.link(target.contact).resets == 0
    assert target.budgets.arriving.total == target.budgets.queued.total == 0

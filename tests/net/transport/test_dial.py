"""Each way in which an address gives no connection has its own message, on real loopback sockets."""

import socket

import pytest
import trio

from p2pavg import __version__
from p2pavg.errors import DialError, DialFailure, ListenError
from p2pavg.net.access.key import NO_KEY
from p2pavg.net.address import Address
from p2pavg.net.host.system import System
from p2pavg.net.identity import Identity
from p2pavg.net.transport import handshake
from p2pavg.net.transport.handshake import Purpose
from tests.dht.swarm import KEY, OTHER_KEY
from tests.net.harness import ECHO, LOOPBACK, PREAMBLE, eventually, on, read_to_end


async def fails(node, address, failure, words, timeout=None):
    with pytest.raises(DialError, match=words) as caught:
        await node.dial(address, timeout)
    assert caught.value.failure is failure


@on("tcp")
async def test_a_port_where_nothing_listens(bench):
    unused = bench.closing(socket.socket())
    unused.bind(("127.0.0.1", 0))
    await fails(await bench.node("a"), Address.of(*unused.getsockname()), DialFailure.REFUSED, "nothing listens")


@on("tcp")
async def test_a_port_that_drops_connections(bench):
    full = bench.closing(socket.create_server(("127.0.0.1", 0), backlog=0))
    address = Address.of(*full.getsockname())
    await bench.connect(address)  # Linux drops what comes to a full backlog, as a firewall would
    a = await bench.node("a", peer_timeout=1)
    await fails(a, address, DialFailure.UNREACHABLE, "no answer in 0.1 s.*firewall", timeout=0.1)


class Resolver(trio.abc.HostnameResolver):
    async def getaddrinfo(self, host, port, family=0, type=0, proto=0, flags=0):  # noqa: A002
        if host != b"known.test":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, type, 0, "", (ip, port)) for ip in ("127.0.0.2", "127.0.0.1")]

    async def getnameinfo(self, sockaddr, flags):
        raise NotImplementedError


@on("tcp")
async def test_a_name_is_tried_at_each_of_its_addresses_or_does_not_resolve(bench):
    trio.socket.set_custom_hostname_resolver(Resolver())
    a, b = await bench.node("a"), await bench.node("b")
    port = b.listening[0].port
    await fails(a, Address.of("unknown.test", port), DialFailure.UNRESOLVED, "doesn't resolve")
    assert (await a.dial(Address.of("known.test", port))).contact == b.contact


@on("tcp")
async def test_a_silent_listener(bench):
    _, address = await bench.listener()
    await fails(await bench.node("a", peer_timeout=1), address, DialFailure.SILENT, "stayed silent", timeout=0.2)


@on("tcp")
@pytest.mark.parametrize(
    ("answer", "failure", "words"),
    [
        (b"", DialFailure.CLOSED, "ended during the handshake"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", DialFailure.NOT_P2PAVG, "another kind of server"),
        (b"\x13/multistream/1.0.0\n", DialFailure.NOT_P2PAVG, "another kind of server"),
        (b"p2pavg 0002 ?\r\n", DialFailure.NOT_P2PAVG, "preamble is damaged"),
        (PREAMBLE + b"\0\0\0\0\1x", DialFailure.NOT_P2PAVG, "doesn't speak p2pavg's handshake"),
        (b"p2pavg 0001 k\r\n", DialFailure.WRONG_VERSION, rf"0.2.0 or 0.1.0 \(protocol 1\) and .* {__version__} "),
        (b"p2pavg 0007 k\r\n1.0rc1+cpu\r\n", DialFailure.WRONG_VERSION, r"runs p2pavg 1.0rc1\+cpu \(protocol 7\)"),
        (b"p2pavg 0002 o\r\n\x1b[2J\r\n", DialFailure.NOT_P2PAVG, r"\(its preamble names no release\)$"),
        (b"p2pavg 0002 o\r\n" + b"9" * 1000, DialFailure.NOT_P2PAVG, r"\(its preamble names no release\)$"),
    ],
)
async def test_another_kind_of_server_or_protocol(bench, answer, failure, words):
    listener, address = await bench.listener()

    async def serve():
        stream = bench.closing(await listener.accept())
        if stream.try_send(answer):
            await read_to_end(stream)
        stream.close()

    bench.nursery.start_soon(serve)
    await fails(await bench.node("a"), address, failure, words)


@on("tcp")
@pytest.mark.parametrize("key", [NO_KEY, KEY], ids=["open", "a key on one side"])
async def test_another_release_of_the_same_protocol_is_named_on_both_sides(bench, key, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(handshake, "__version__", "7.1")
        other = await bench.node("other", key=key)
    with pytest.raises(DialError) as caught:
        await (await bench.node("a")).dial(other.listening[0])
    await eventually(lambda: caplog.messages)
    ours, theirs = f"p2pavg {__version__} (protocol 2)", "p2pavg 7.1 (protocol 2)"
    assert caught.value.failure is DialFailure.WRONG_VERSION
    assert f"it runs {theirs} and this peer runs {ours};" in str(caught.value)
    assert f"it runs {ours} and this peer runs {theirs};" in caplog.messages[0]
    assert not other.links


@on("memory")
async def test_preambles_that_were_altered_to_agree_fail_the_handshake(bench, monkeypatch):
    async def believe(self, channel):
        await handshake._read_preamble(channel)

    with monkeypatch.context() as patch:
        patch.setattr(handshake, "__version__", "7.1")
        other = await bench.node("other")
    monkeypatch.setattr(handshake.Handshaker, "_check_preamble", believe)
    await fails(await bench.node("a"), other.listening[0], DialFailure.NOT_P2PAVG, "doesn't decrypt")


@on("tcp")
async def test_a_wrong_peer_id_and_ones_own_address(bench):
    a, b, other = await bench.node("a"), await bench.node("b"), Identity().peer_id
    await fails(a, b.listening[0].with_peer(other), DialFailure.WRONG_PEER, f"{b.peer_id} listens there, not {other}")
    await fails(a, a.listening[0], DialFailure.SELF, "own address")


@on("tcp")
@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [(KEY, OTHER_KEY, "wrong swarm key"), (KEY, NO_KEY, "that one has none"), (NO_KEY, KEY, "set P2PAVG_SWARM_KEY")],
    ids=["different", "only ours", "only theirs"],
)
async def test_a_wrong_swarm_key_is_reported_on_both_sides(bench, ours, theirs, words, caplog):
    a, b = (await bench.node("a", key=ours), await bench.node("b", key=theirs))
    for _ in range(3):
        await fails(a, b.listening[0], DialFailure.WRONG_KEY, words)
    assert not b.links
    assert [message.count("swarm key") for message in caplog.messages] == [1]


@on("tcp")
async def test_a_copied_identity(bench):
    seed, first = await bench.node("seed"), await bench.node("first")
    second = await bench.node("second", identity=first.config.identity)
    await first.call(seed.contact, ECHO, b"", 10)
    await fails(second, seed.listening[0], DialFailure.DUPLICATE_IDENTITY, "in use by first")


@on("tcp")
async def test_a_peer_at_its_limit(bench, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(System, "max_descriptors", 4)
        full = await bench.node("full")
    (await full.connect((await bench.node("watched")).contact)).watch(lambda: None)
    await fails(await bench.node("a"), full.listening[0], DialFailure.BUSY, "limit of 1 connections")


@on("tcp")
async def test_ipv6_loopback(bench):
    try:
        b = await bench.node("b", listen=(Address.of("::1", 0),))
    except ListenError:
        pytest.skip("no IPv6 here")
    assert await (await bench.node("a")).call(b.contact, ECHO, b"hi", 10) == b"hi"


@on("tcp")
async def test_a_node_that_can_not_listen_frees_the_ports_that_it_had_taken(bench):
    (first, free), (_, taken) = await bench.listener(), await bench.listener()
    first.close()
    with pytest.raises(ListenError, match=f"{taken}: the port is in use"):
        await bench.node("a", listen=(free, taken))
    assert (await bench.node("b", listen=(free, LOOPBACK))).listening[0] == free


@on("tcp")
async def test_a_name_that_means_loopback_here_is_warned_of(bench, monkeypatch, caplog):
    async def resolve(address):
        return [(socket.AF_INET, "127.0.1.1")]

    monkeypatch.setattr("p2pavg.net.host.system._resolve", resolve)
    await bench.node("plain", listen=(Address.of("localhost", 0),))
    assert not caplog.messages
    await bench.node("named", listen=(Address.of("my-host", 0),))
    assert "Listening on 127.0.1.1 alone" in caplog.text


@on("memory", "tcp")
async def test_a_reserved_port_dials_several_peers_which_each_tell_what_they_saw(bench):
    node, others = await bench.node("node"), [await bench.node(name) for name in "ab"]
    port = bench.closing(node.env.reserve_port(ipv6=False))
    for other in others:
        channel, hello, _ = await node.dialler.dial(other.listening[0], Purpose.CONTROL, port=port)
        assert hello.seen.port == bench.closing(channel).stream.local_port == port.number

"""Dials through an HTTP CONNECT proxy of the tests' own."""

import base64

import pytest

from p2pavg.dht import DHT
from p2pavg.dht.kademlia import open_kademlia
from p2pavg.dht.settings import read_proxy
from p2pavg.diagnose.diagnosis import Survey, analyse
from p2pavg.errors import DialError, DialFailure
from p2pavg.net.address import Address
from p2pavg.net.host.system import System
from p2pavg.net.transport.channel import Route
from p2pavg.net.transport.proxy import Proxy
from tests.dht.swarm import start
from tests.net.harness import ECHO, on
from tests.net.homes import at_home, bounce, call, node_of, open_lane, start_echoing
from tests.net.test_node import start as start_node
from tests.sim.proxy import serve_proxy
from tests.sim.world import simulated


async def open_proxy(bench, **options):
    listener, address = await bench.listener()
    requests = []
    bench.nursery.start_soon(lambda: serve_proxy(bench.host()[0], listener, requests, **options))
    return address, requests


@on("memory", "tcp")
async def test_a_dial_goes_through_the_proxy_with_its_password(bench):
    address, requests = await open_proxy(bench)
    target = await bench.node("target")
    node = await bench.node("inside", client=True, proxy=Proxy.parse(f"me:p%40ss@{address.host}:{address.port}"))
    if bench.world:
        bench.world.block([node.env], [target.env])
    assert await node.call(target.contact, ECHO, b"hi", 10) == b"hi"
    where = f"{target.listening[0].host}:{target.listening[0].port}"
    secret = base64.b64encode(b"me:p@ss").decode()
    assert requests == [f"CONNECT {where} HTTP/1.1\r\nHost: {where}\r\nProxy-Authorization: Basic {secret}\r\n\r\n"]


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (b"HTTP/1.1 403 Forbidden\r\nA: b\r\n\r\n", "answers 403 Forbidden; many proxies allow only port 443"),
        (b"HTTP/1.0 407 \x1b[2J\n\n", r"answers 407 \\x1b\[2J; give the proxy as"),
        (b"HTTP/1.1 503 Connection refused\r\n\r\n", "answers 503"),
        (b"SSH-2.0\r\n", "doesn't answer as an HTTP proxy"),
        (b"HTTP/1.1 200 OK\r\n" + b"x" * 20_000, "doesn't answer as an HTTP proxy"),
        (b"HTTP/1.1 100 Continue\r\n\r\n" * 1000, "doesn't answer as an HTTP proxy"),
        (b"HTTP/1.1 101 Switching Protocols\r\n\r\n", "doesn't answer as an HTTP proxy"),
        (b"HTTP/1.1 OK\r\n\r\n", "doesn't answer as an HTTP proxy"),
        (b"HTTP/1.1 502 " + b"x" * 9000 + b"\r\n\r\n", "answers 502 x{100}$"),
        (b"HTTP/1.1 2", "hung up"),
    ],
    ids=range(10),
)
@on("memory")
async def test_a_proxys_refusal_is_passed_on_and_proves_nothing_of_the_peer(bench, answer, reason):
    address, _ = await open_proxy(bench, refusal=answer)
    node = await bench.node("inside", proxy=Proxy(address, b"me:secret"))
    with pytest.raises(DialError, match=f"the proxy {address.host}:{address.port} {reason}") as caught:
        await node.dial(Address.of("seed.example", 443))
    assert caught.value.failure is DialFailure.UNREACHABLE
    assert "secret" not in str(caught.value) + repr(node.config)


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.0 200 Connection established\n\n",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204\r\nContent-Length: 3\r\n\r\n",
    ],
    ids=["plain", "after an interim answer"],
)
@on("memory")
async def test_bytes_that_come_with_the_proxys_answer_are_the_peers(bench, answer):
    address, _ = await open_proxy(bench, refusal=answer + b"the peer's")
    node = await bench.node("inside")
    channel = await Proxy(address).connect(Address.of("seed.example", 443), node.env, node.pulse)
    assert await bench.closing(channel).read(10) == b"the peer's"


@simulated
async def test_a_cluster_whose_only_way_out_is_a_proxy_meets_a_home_through_a_seed_on_port_443(world):
    seed, gate = await start(world, relay=True, port=443), await world.spawn()
    listener, requests = await gate.host.listen(Address.of("0.0.0.0", 3128)), []
    gate.start_soon(lambda: serve_proxy(gate.host, listener, requests, ports={443}))
    address, router = Address.of(seed.host.ip, 443), world.add_router()
    home, hosts = await at_home(world, address), [world.add_host(behind=router) for _ in range(2)]
    world.block(hosts, [seed.host, home.host])
    proxy = Proxy(Address.of(gate.host.ip, 3128))
    one, other = [await start_echoing(world, address, host=host, proxy=proxy) for host in hosts]
    assert node_of(one).contact.behind_nat
    assert (await open_lane(one, other)).route is Route.DIRECT
    assert await call(home, one) is Route.RELAYED
    await bounce(await open_lane(other, home))
    assert {each.split()[1] for each in requests if ":443" in each} == {f"{seed.host.ip}:443"}


@simulated
async def test_a_proxy_on_another_machine_is_never_asked_for_a_loopback_address(world):
    process, node = await start_node(world, "inside", proxy=Proxy(Address.of(world.add_host().ip, 3128)))
    await start_node(world, "local", process.host, port=7001)
    assert (await node.dial(Address.of("127.0.0.1", 7001))).contact.name == "local"


@on("tcp")
async def test_a_diagnosis_goes_through_the_proxy_to_a_name(bench):
    address, requests = await open_proxy(bench)
    async with open_kademlia(DHT([], start=False, name="seed")._config, System()) as seed:
        named = Address.of("localhost", seed.node.listening[0].port)
        diagnosis = analyse(*await Survey([named], proxy=Proxy(address)).gather(System()))
    assert [(peer.name, peer.reachable) for peer in diagnosis.peers] == [("seed", True)]
    assert requests[0].startswith(f"CONNECT localhost:{named.port} ")


def test_only_its_own_variable_names_a_proxy(monkeypatch):
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "https_proxy"):
        monkeypatch.setenv(name, "http://localhost:1")
    assert read_proxy() is None
    monkeypatch.setenv("P2PAVG_PROXY", "http://[::1]:3128/")
    assert read_proxy() == Proxy(Address.of("::1", 3128))
    assert read_proxy("") is None


@pytest.mark.parametrize(
    "text", ["socks5://a:1", "https://a:1", "me:secret@a:0", "a:secret", "http://a:1/secret", "a b"]
)
def test_a_bad_proxy_is_refused_without_being_quoted(text):
    with pytest.raises(ValueError, match=r"^proxy: expected http://HOST:PORT, or \S+$"):
        read_proxy(text)

"""The blocking DHT class, on real loopback sockets."""

import asyncio
import logging
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from p2pavg import DHT, PeerID, ValueWithExpiration, get_dht_time, log_visible_maddrs
from p2pavg.dht import records
from p2pavg.dht.hivemind_options import check_options
from p2pavg.dht.messages import MAX_SUBKEY, MAX_VALUE
from p2pavg.errors import ShutdownError


def config_of(initial_peers, **options):
    return DHT(initial_peers, start=False, **options)._config


@pytest.fixture
def pair(make_dht):
    seed = make_dht()
    return seed, make_dht(seed.get_visible_maddrs())


def test_values_and_expirations_come_back_as_they_were_stored(pair):
    (a, b), end = pair, get_dht_time() + 60
    values = [None, 0, 2**70, -1.5, "é", b"\0", (1, [2, (3,)]), {"k": {(1, 2): a.peer_id}}, bytes(MAX_VALUE - 5)]
    for index, value in enumerate(values):
        assert a.store(("key", index), value, end) is True
        assert b.get(("key", index), latest=True) == ValueWithExpiration(value, end)
    assert b.get("absent") is None
    assert a.store("dict", 1, end, subkey=b"a")
    assert b.store("dict", 2, math.inf, subkey=b.peer_id)
    assert a.get("dict") == ({b"a": (1, end), b.peer_id: (2, math.inf)}, math.inf)
    assert not a.store("past", 1, -math.inf)


def test_futures_can_be_waited_for_and_awaited(pair):
    a, b = pair
    assert a.store("key", 1, get_dht_time() + 60, return_future=True).result(10) is True

    async def read():
        return (await b.get("key", return_future=True)).value

    assert asyncio.run(read()) == trio.run(read) == 1


def test_many_threads_and_many_futures_share_one_dht(pair):
    (a, b), end = pair, get_dht_time() + 60

    def work(thread):
        return all(a.store("all", n, end, subkey=(thread, n)) and a.get((thread, n)) is None for n in range(5))

    with ThreadPoolExecutor(32) as pool:
        assert all(pool.map(work, range(32)))
    assert len(b.get("all").value) == 32 * 5
    assert all(future.result(60) for future in [b.store(n, n, end, return_future=True) for n in range(400)])


def test_each_form_of_a_visible_address_works_as_an_initial_peer(make_dht):
    seed = make_dht()
    seed.store("key", 1, get_dht_time() + 60)
    (address,) = visible = seed.get_visible_maddrs()
    assert str(address) == f"/ip4/127.0.0.1/tcp/{address.port}/p2p/{seed.peer_id}"
    for given in (address, str(address), str(visible), f"localhost:{address.port}", f"0.0.0.0:{address.port}"):
        client = make_dht(given, client_mode=True)
        assert (client.client_mode, client.get_visible_maddrs(), client.get("key").value) == (True, [], 1)
    assert not seed.client_mode


def test_life_cycle(make_dht):
    dht = make_dht(start=False)
    assert not dht.is_alive()
    assert PeerID.from_base58(dht.peer_id.to_base58()) == dht.peer_id
    with pytest.raises(ShutdownError, match="run_in_background"):
        dht.get("key")
    dht.run_in_background(await_ready=False)
    assert dht.get("key") is None
    dht.run_in_background()
    assert dht.is_alive()
    dht.shutdown()
    dht.shutdown()
    assert not dht.is_alive()
    with pytest.raises(ShutdownError, match="shut down"):
        dht.store("key", 1, get_dht_time() + 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"initial_peers": "nonsense"}, ValueError, "initial_peers: bad address 'nonsense'"),
        ({"initial_peers": "127.0.0.1:0"}, ValueError, "initial_peers: .* has port 0"),
        ({"host_maddrs": ["/ip4/127.0.0.1/udp/0/quic"]}, ValueError, "host_maddrs: .* only TCP"),
        ({"announce_maddrs": ["/ip4/127.0.0.1/tcp/0"]}, ValueError, "announce_maddrs: .* has port 0"),
        ({"announce_maddrs": "0.0.0.0:80"}, ValueError, "names no machine"),
        ({"bucket_size": 0}, ValueError, "bucket_size must be between 1 and 256"),
        ({"num_replicas": 2.5}, TypeError, "num_replicas must be an integer"),
        ({"startup_timeout": -1}, ValueError, "startup_timeout"),
        ({"peer_timeout": math.nan}, ValueError, "peer_timeout"),
        ({"peer_timeout": True}, TypeError, "peer_timeout must be a number"),
        ({"peer_timeout": "15"}, TypeError, "peer_timeout must be a number"),
        ({"name": "two\nlines"}, ValueError, "printable"),
        ({"name": 3}, TypeError, "name must be a str"),
        ({"swarm_key": " \n"}, ValueError, "swarm key is empty"),
        ({"use_ipfs": True}, ValueError, "use_ipfs isn't supported: .*p2pavg dht"),
        ({"p2p": object()}, ValueError, "share the DHT object"),
        ({"record_validators": [object()]}, ValueError, "swarm_key"),
        ({"inital_peers": []}, TypeError, "unexpected keyword argument 'inital_peers'"),
    ],
)
def test_a_bad_argument_is_named_and_creates_no_file(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        DHT(identity_path=tmp_path / "id", start=False, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((object(), 1, 0), TypeError, "object can't be sent"),
        (("key", {1}, 0), TypeError, "set can't be sent"),
        (("key", 1, None), TypeError, "expiration_time must be a number"),
        (("key", 1, math.nan), ValueError, "expiration_time"),
        (("key", 1, 0, [1]), TypeError, "subkey must be hashable"),
        (("key", 1, 0, bytes(MAX_SUBKEY)), ValueError, f"the limit is {MAX_SUBKEY}"),
        (("key", bytes(MAX_VALUE), 0), ValueError, f"the limit is {MAX_VALUE}"),
    ],
    ids=range(7),
)
def test_a_bad_record_is_refused_in_the_caller(make_dht, arguments, error, message):
    with pytest.raises(error, match=message):
        make_dht().store(*arguments, return_future=True)


def test_full_holders_refuse_with_their_reason_and_still_take_leases(pair, monkeypatch, caplog):
    monkeypatch.setattr(records, "MAX_RECORDS", 3)
    a, b = pair
    assert [a.store(key, key, get_dht_time() + 60) for key in range(6)] == [True] * 3 + [False] * 3
    (warning,) = caplog.messages
    assert "limit of 3 records" in warning
    assert b.get(0).value == 0
    assert b._service.run(lambda kademlia: kademlia.publish("roster", b"", 10))


def test_hivemind_options_that_mean_nothing_are_ignored(make_dht):
    assert make_dht(daemon=True, use_relay=False, nat_port_map=False, use_ipfs=False, p2p=None, tls=True).is_alive()
    check_options("DecentralizedAverager", {"daemon": True, "declare_state_period": 30})
    check_options("Optimizer", {"delay_optimizer_step": False, "offload_optimizer": True, "extra_tensors": ()})
    with pytest.raises(ValueError, match="delay_optimizer_step isn't supported"):
        check_options("Optimizer", {"delay_optimizer_step": True})
    with pytest.raises(TypeError, match="use_relay"):
        check_options("DecentralizedAverager", {"use_relay": True})


@pytest.mark.parametrize(
    ("initial", "options", "listen"),
    [
        (None, {}, ["127.0.0.1"]),
        ("localhost:1 [::1]:2", {}, ["127.0.0.1"]),
        ("localhost:1 192.0.2.1:2", {}, ["0.0.0.0"]),
        ("[2001:db8::1]:2", {}, ["::"]),
        (None, {"announce_maddrs": "192.0.2.1:2"}, ["0.0.0.0"]),
        ("192.0.2.1:2", {"host_maddrs": "127.0.0.1:3"}, ["127.0.0.1"]),
        ("192.0.2.1:2", {"client_mode": True}, []),
    ],
)
def test_the_default_is_loopback_unless_a_peer_is_remote(initial, options, listen):
    assert [address.host for address in config_of(initial, swarm_key="secret", **options).listen] == listen


def test_environment_variables_set_the_swarm_key_and_turn_same_host_lanes_off(make_dht, monkeypatch):
    seed = make_dht(swarm_key="secret")
    assert config_of(()).same_host_lanes
    monkeypatch.setenv("P2PAVG_SWARM_KEY", "secret\n")
    monkeypatch.setenv("P2PAVG_SAME_HOST_LANES", "0")
    assert make_dht(seed.get_visible_maddrs(), startup_timeout=10).is_alive()
    assert config_of((), swarm_key="other").key.psk != config_of(()).key.psk
    assert not config_of(()).same_host_lanes
    monkeypatch.setenv("P2PAVG_SAME_HOST_LANES", "maybe")
    with pytest.raises(ValueError, match="P2PAVG_SAME_HOST_LANES"):
        config_of(())


@pytest.mark.parametrize("level", [logging.INFO, logging.WARNING])
def test_log_visible_maddrs_shows_one_line_that_ends_with_the_address(make_dht, caplog, level):
    visible = make_dht().get_visible_maddrs()
    caplog.set_level(level, "p2pavg")
    log_visible_maddrs(visible, only_p2p=False)
    (line,) = caplog.messages
    assert "Running a DHT instance" in line
    assert line.split()[-1] == str(visible[0])

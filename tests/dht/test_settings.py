"""A DHT's arguments and environment variables, as people give them."""

import pytest

from p2pavg import DHT, get_dht_time
from p2pavg.net.access.text import generate_swarm_key


def test_a_pasted_list_and_a_key_from_an_env_file_join_a_peer_that_was_given_quic_too(monkeypatch, caplog):
    key, quic = generate_swarm_key(), "/ip4/127.0.0.1/udp/0/quic"
    with DHT(host_maddrs=[quic, "/ip4/127.0.0.1/tcp/0/", "127.0.0.1:0"], swarm_key=key) as first:
        assert f"Skipping the address {quic}: only TCP is spoken" in caplog.messages
        (address,) = first.get_visible_maddrs()
        first.store("key", 1, get_dht_time() + 600)
        monkeypatch.setenv("P2PAVG_SWARM_KEY", f'"{key}"\r')
        with DHT(f"[<Multiaddr {address}>, '{address}/']") as second:
            assert second.get("key").value == 1


@pytest.mark.parametrize(
    ("variable", "given", "expected"),
    [("seed:1, seed:2\r", None, [1, 2]), ("seed:1", "seed:3", [3]), ("seed:1", [], []), (" ", None, [])],
)
def test_the_environment_gives_the_default_initial_peers(monkeypatch, variable, given, expected):
    monkeypatch.setenv("P2PAVG_INITIAL_PEERS", variable)
    assert [address.port for address in DHT(given, start=False, swarm_key="secret").initial_peers] == expected


def test_a_bad_address_in_the_environment_names_the_variable(monkeypatch):
    monkeypatch.setenv("P2PAVG_INITIAL_PEERS", "seed")
    with pytest.raises(ValueError, match=r"^P2PAVG_INITIAL_PEERS: "):
        DHT()


def test_a_peer_timeout_of_0_is_refused():
    with pytest.raises(ValueError, match="peer_timeout must be"):
        DHT(peer_timeout=0, start=False)

"""A DHT's arguments and environment variables, as people give them."""

import hashlib

import pytest

from p2pavg import DHT, get_dht_time
from p2pavg.dht.settings import read_psk
from p2pavg.net.swarm_key import find_slip, generate_swarm_key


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
    assert [address.port for address in DHT(given, start=False).initial_peers] == expected


def test_a_bad_address_in_the_environment_names_the_variable(monkeypatch):
    monkeypatch.setenv("P2PAVG_INITIAL_PEERS", "seed")
    with pytest.raises(ValueError, match=r"^P2PAVG_INITIAL_PEERS: "):
        DHT()


def test_a_key_files_name_in_place_of_the_key_is_pointed_out(tmp_path, monkeypatch, caplog):
    assert read_psk("long" * 2000) != read_psk("with\0a null")
    assert not caplog.messages
    (tmp_path / "key").write_text("secret")
    monkeypatch.setenv("P2PAVG_SWARM_KEY", str(tmp_path / "key"))
    assert read_psk() != read_psk("secret")
    assert "The swarm key is the name of a file" in caplog.text


KEY = "p2pavg-swarm-1-" + "5e" * 32


@pytest.mark.parametrize(
    ("text", "slip"),
    [
        (f"P2PAVG_SWARM_KEY={KEY}", "the variable's name"),
        (f'# our swarm\nexport P2PAVG_SWARM_KEY="{KEY}"', "the variable's name"),
        ("P2PAVG_SWARM_KEY=5e5e", "the variable's name"),
        (f"#our swarm\n{KEY}", "a comment line"),
        ("5e5e\n  # our swarm", "a comment line"),
        ("# paste the key here", "a comment line"),
        (f"{KEY}  # our swarm", "other text beside"),
        (f"{KEY}\n{KEY}", "other text beside"),
        (KEY[:-1], "cut short"),
    ],
)
def test_other_text_stays_part_of_a_swarm_key_and_is_pointed_out(text, slip, caplog):
    as_released = hashlib.scrypt(text.encode(), salt=b"p2pavg swarm key 1", n=2**15, r=8, p=1, maxmem=1 << 26, dklen=32)
    assert read_psk(f"{text}\n".replace("\n", "\r\n").encode("utf-16")) == as_released
    (warning,) = caplog.messages
    assert slip in warning
    assert "5e5e" not in warning


def test_a_plain_secret_draws_no_warning():
    for secret in (f"{KEY}\r\n", f'"{KEY}"', "#5e5e", "a # b", "c2VjcmV0==", "one\ntwo", bytes(range(11, 256))):
        assert find_slip(secret) is None


def test_a_peer_timeout_of_0_is_refused():
    with pytest.raises(ValueError, match="peer_timeout must be"):
        DHT(peer_timeout=0, start=False)

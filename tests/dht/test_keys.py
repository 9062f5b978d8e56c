"""No key, no network; and addresses that carry one. Peers that would reach beyond loopback aren't started."""

import logging
import stat
import time

import pytest
from rich.pretty import pretty_repr

from p2pavg import DHT, JoinError, ShutdownError, log_visible_maddrs
from p2pavg.net.access.orders import revocation
from p2pavg.net.access.text import generate_swarm_key, read_key, write_invitation
from tests.net.access.test_text import INVITATION, SWARM_KEY
from tests.optim.trainers import until

OWNER = read_key(SWARM_KEY)


def invitation(name="ana", seconds=1000):
    return write_invitation(OWNER.invite(name, int(time.time()) + seconds, bytes(32)))


def key_of(*args, **options):
    return DHT(*args, start=False, **options)._config.key


@pytest.mark.parametrize("options", [{"host_maddrs": "0.0.0.0:0"}, {"announce_maddrs": "192.0.2.1:7000"}])
def test_a_first_peer_beyond_loopback_makes_a_key_and_any_other_is_refused(options, tmp_path):
    assert None is not key_of(**options).psk != key_of(**options).psk
    for initial, given in (("127.0.0.1:1", options), ("192.0.2.1:1", {}), ("seed:1", {"client_mode": True})):
        with pytest.raises(ValueError, match=r"has no key, so it stays on loopback.*ends in /key/"):
            key_of(initial, identity_path=tmp_path / "identity", **given)
    assert (key_of().psk, key_of("localhost:1").psk, list(tmp_path.iterdir())) == (None, None, [])


def test_a_made_key_is_kept_and_only_its_maker_prints_it(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "p2pavg")
    identity, file = tmp_path / "identity", tmp_path / "identity.swarm-key"
    made = key_of(host_maddrs="0.0.0.0:0", identity_path=identity)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    secret = file.read_text().strip()
    with DHT(identity_path=identity, host_maddrs="127.0.0.1:0 127.0.0.2:0") as first:
        assert first._config.key.psk == made.psk
        log_visible_maddrs(first.get_visible_maddrs())
        (line,) = [each for each in caplog.messages if secret in each]
        assert line.endswith(f"/p2p/{first.peer_id}/key/{secret}")
        with DHT(line.split()[-1]) as second, DHT(str(first.get_visible_maddrs())), DHT(second.get_visible_maddrs()):
            log_visible_maddrs(second.get_visible_maddrs())
            shown = [second.get_visible_maddrs(), second.initial_peers, second, first, first._config, first._access]
            assert (caplog.text.count(secret), secret in repr(shown) + pretty_repr(shown)) == (1, False)
        with pytest.raises(JoinError, match="it needs a swarm key"):
            DHT(line.split()[-1].split("/key/")[0], startup_timeout=0.3)
    with pytest.raises(ValueError, match="once made another swarm key"):
        key_of(identity_path=identity, swarm_key=SWARM_KEY)
    file.write_text(secret[:-1])
    with pytest.raises(ValueError, match=r"can't use .*identity\.swarm-key: it holds no generated swarm key"):
        key_of(identity_path=identity)


@pytest.mark.parametrize(
    "form",
    ["seed:1/key/{}", " '/dns/key/tcp/1/key/{}/'\r\n", "[::1]:1,seed:2/key/{}", "['a:1/key/{0}', 'b:1/key/{0}']"],
)
def test_an_address_carries_a_key_or_an_invitation(form, monkeypatch):
    assert key_of(form.format(SWARM_KEY)).seed == OWNER.seed
    monkeypatch.setenv("P2PAVG_INITIAL_PEERS", form.format(INVITATION))
    assert (key_of().guest, key_of([]).psk) == ("Zoë", None)


def test_of_one_swarms_keys_the_best_is_used():
    assert key_of(f"seed:1/key/{INVITATION}", swarm_key=SWARM_KEY).guest is None
    assert key_of(f"seed:1/key/{invitation('new')}", swarm_key=invitation("old", -1)).guest == "new"


@pytest.mark.parametrize(
    ("address", "swarm_key", "reason"),
    [
        (f"seed:1/key/{INVITATION[:99]}\n{INVITATION[99:]}", None, "the invitation is cut short"),
        (f"seed:1/key/{INVITATION[:99]}x{INVITATION[100:]}", None, "the invitation has been altered"),
        (f"seed:1/key/{invitation(seconds=-1)}", None, "the invitation of 'ana' expired on"),
        (f"seed:1/key/{SWARM_KEY[:50]} {SWARM_KEY[50:]}", None, "cut short or altered"),
        ("seed:1/key/", None, "cut short"),
        ("seed:1/key/p2p", None, "cut short"),
        (f"seed/key/{SWARM_KEY}", None, "bad address 'seed'"),
        (f"seed:1/{SWARM_KEY}", None, "goes at the end"),
        (f"seed:1/Key/{INVITATION}", None, "goes at the end"),
        (f"seed:1 {SWARM_KEY[15:]}", None, "goes at the end"),
        (INVITATION, None, "goes at the end"),
        (f"seed:1/key/{INVITATION}", generate_swarm_key(), "of another swarm"),
        (f"a:1/key/{SWARM_KEY},b:1/key/other", None, "keys of different swarms"),
    ],
    ids=range(13),
)
def test_a_bad_key_gets_its_own_reason_at_once_which_shows_none_of_it(address, swarm_key, reason):
    with pytest.raises(ValueError, match=reason) as caught:
        key_of(address, swarm_key=swarm_key)
    assert not any(each[at : at + 12] in str(caught.value) for each in (SWARM_KEY, INVITATION) for at in (20, 60))
    assert caught.value.__cause__ is None


def test_a_key_files_name_is_refused_and_a_comment_beside_another_secret_is_pointed_out(tmp_path, monkeypatch, caplog):
    assert key_of(swarm_key="long" * 2000).psk != key_of(swarm_key="with\0a null").psk
    assert not caplog.messages
    (tmp_path / "key").write_text("secret")
    monkeypatch.setenv("P2PAVG_SWARM_KEY", str(tmp_path / "key"))
    with pytest.raises(ValueError, match="P2PAVG_SWARM_KEY is the name of a file"):
        key_of()
    assert key_of(swarm_key="secret").psk != key_of(swarm_key="# ours\nsecret").psk
    assert ["comment line" in each for each in caplog.messages] == [True]


def test_a_revoked_guests_dht_fails_with_the_reason():
    with DHT(swarm_key=SWARM_KEY) as seed, DHT(seed.get_visible_maddrs(), swarm_key=invitation()) as guest:
        seed._service.call_soon(seed._service.value.node.gate.add, [revocation(OWNER, "ana")])
        until(lambda: not guest.is_alive())
        with pytest.raises(ShutdownError, match="the invitation of 'ana' has been revoked"):
            guest.get("key")

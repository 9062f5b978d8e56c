"""Identity files and peer ids."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from p2pavg.net.identity import Identity, PeerID, load_identity

FIXTURES = Path(__file__).parents[1] / "fixtures"
PEM = (FIXTURES / "identity-v1.pem").read_bytes()
HIVEMIND = (FIXTURES / "identity-hivemind.bin").read_bytes()
PEM_ID = "12D3KooWA4Xop1JaT3MHxwYMkCepYsv4iPVopMXwCz5iHYdBfeSB"
HIVEMIND_ID = "12D3KooWRY6xx2RzFeDG8T4BNZLE6RgEpVxUkf4RS57nH5UWvN6F"


def test_a_peer_id_is_what_libp2p_makes_of_the_same_key():
    """The Ed25519 test vector of libp2p's peer-id specification. A key this short is its own identity multihash."""
    seed = bytes.fromhex("7e0830617c4a7de83925dfb2694556b12936c477a0e1feb2e148ec9da60fee7d")
    public = bytes.fromhex("080112201ed1e8fae2c4a144b8be8fd4b47bf3d3b34b871c3cacf6010f0e42d474fce27e")
    peer_id = Identity(seed).peer_id
    assert peer_id.to_bytes() == bytes([0, len(public)]) + public
    assert str(peer_id) == "12D3KooWBtg3aaRMjxwedh83aGiUkwSxDwUZkzuJcfaqUmo7R3pq"


@pytest.mark.parametrize("key", [bytes(32), b"\xff" * 32, bytes(range(32))])
def test_every_key_has_a_text_form_that_reads_back(key):
    peer_id = PeerID(bytes.fromhex("002408011220") + key)
    assert PeerID.from_base58(peer_id.to_base58()) == peer_id == PeerID(peer_id.to_bytes())


@pytest.mark.parametrize("text", ["", PEM_ID[:-1], PEM_ID + "1", PEM_ID[:-1] + "0", "12D3KooW" + "z" * 44])
def test_other_text_is_no_peer_id(text):
    with pytest.raises(ValueError, match="peer id"):
        PeerID.from_base58(text)


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_new_identity_is_private_and_lasts(tmp_path, monkeypatch, hard_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links here")

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    path = tmp_path / "new" / "identity"
    assert load_identity(path).peer_id == load_identity(str(path)).peer_id
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(path.parent.iterdir()) == [path]


def test_a_tilde_is_the_home_unless_there_is_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for typed, meant in (("~/id", "home/id"), ("~no-such-user/id", "~no-such-user/id")):
        assert load_identity(typed).peer_id == load_identity(tmp_path / meant).peer_id


def test_those_who_create_one_file_at_once_get_one_identity(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        for attempt in range(5):
            assert len({each.peer_id for each in pool.map(load_identity, [tmp_path / str(attempt)] * 8)}) == 1


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        pytest.param(PEM, PEM_ID, id="pem"),
        pytest.param(b"\xef\xbb\xbf" + PEM.replace(b"\n", b"\r\n") + b"\r\n", PEM_ID, id="pem from Notepad"),
        pytest.param(PEM.decode().replace("\n", "\r\n").encode("utf-16"), PEM_ID, id="pem from PowerShell"),
        pytest.param(HIVEMIND, HIVEMIND_ID, id="hivemind"),
    ],
)
def test_a_stored_identity_keeps_its_peer_id(tmp_path, data, expected):
    (path := tmp_path / "identity").write_bytes(data)
    assert str(load_identity(path).peer_id) == expected
    assert path.read_bytes() == data


def test_a_fresh_hivemind_file_gives_its_own_stable_id_with_a_note(tmp_path, caplog):
    der = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.DER, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    (path := tmp_path / "identity").write_bytes(bytes([8, 0, 18, len(der) & 127 | 128, len(der) >> 7]) + der)
    assert load_identity(path).peer_id == load_identity(path).peer_id != PeerID.from_base58(HIVEMIND_ID)
    assert "differs from Hivemind's" in caplog.text


def other_pem(encryption):
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"", id="empty"),
        pytest.param(PEM[:60], id="cut"),
        pytest.param(HIVEMIND[:600], id="cut hivemind"),
        pytest.param(other_pem(serialization.NoEncryption()), id="another curve"),
        pytest.param(other_pem(serialization.BestAvailableEncryption(b"word")), id="encrypted"),
    ],
)
def test_a_corrupt_file_is_named_and_left_alone(tmp_path, data):
    (path := tmp_path / "identity").write_bytes(data)
    with pytest.raises(ValueError, match=f"{path} holds no .* move it away"):
        load_identity(path)
    assert path.read_bytes() == data


def test_an_unreadable_file_is_named_and_left_alone(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    (link := tmp_path / "link").symlink_to(tmp_path / "missing")
    (file := tmp_path / "file").write_bytes(PEM)
    for path in (tmp_path, link, file / "below"):
        with pytest.raises(ValueError, match=f"can't use the identity file {path}"):
            load_identity(path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", refuse)  # root could read it whatever its mode
        with pytest.raises(ValueError, match="Permission denied"):
            load_identity(file)
    assert sorted(tmp_path.iterdir()) == [file, link]
    assert file.read_bytes() == PEM

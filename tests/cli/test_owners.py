"""`p2pavg invite`, `revoke`, `rollback` and `forget` against a real seed, and a search of all output for keys."""

import base64
import io
import json
import logging
import re
import urllib.request
from unittest import mock

import pytest
import torch
from safetensors import safe_open

import p2pavg
from p2pavg.net.access.text import generate_swarm_key, read_key
from tests.cli.test_commands import daemon
from tests.cli.test_runs import train
from tests.net.access.test_text import INVITATION, STRETCHED, SWARM_KEY
from tests.optim.trainers import until

NOBODY = "127.0.0.1:1"


def forms_of(*texts):
    """Any long piece of a key's text, and its secrets in the usual encodings."""
    raw = [STRETCHED, *(part for each in map(read_key, texts) for part in (each.psk, each.seed))]
    pieces = [text[at : at + 16].encode() for text in texts for at in range(16, len(text) - 16, 8)]
    return [*pieces, *raw, *(form for each in raw for form in (each.hex().encode(), base64.b64encode(each)[:40]))]


def test_a_guest_is_invited_trains_and_is_undone_and_no_key_shows_anywhere(run, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "p2pavg")
    monkeypatch.setattr("p2pavg.cli.pull.signal", mock.Mock())
    (folder := tmp_path / "seed").mkdir()
    (folder / "identity.pem.swarm-key").write_text(SWARM_KEY)  # as if it had made that
    shown = []

    def owner(*argv, status=0):
        result = run(*argv)
        assert result[0] == status, result
        shown.extend(result[1:])
        return result[1] + result[2]

    with daemon("--data-dir", folder, "--http", "0", "-v") as (seed, address, before):
        assert address.endswith(f"/key/{SWARM_KEY}")
        monkeypatch.setenv("P2PAVG_INITIAL_PEERS", address)
        status, line, _ = run("invite", "Ana Lee", "--expires", "2h")
        assert (status, line.count("\n")) == (0, 1)
        with p2pavg.DHT(line, name="another") as dht:
            optimizer, model = train(dht, 1)
            first = {name: each.clone() for name, each in model.state_dict().items()}
            until(lambda: json.loads(run("runs", "--json")[1])["runs"][0]["snapshots"])
            optimizer.step()
            assert "'Ana Lee'" in owner("rollback", "--run-id", "run", "--epoch", 1, "--initial-peers", line, status=2)
            assert "has trainers: Ana Lee" in owner("forget", "--run-id", "run", "--yes", status=1)
            assert "snapshot of epoch 1" in owner("rollback", "--run-id", "run", "--epoch", 1)
            until(optimizer.load_state_from_peers)
            torch.testing.assert_close(dict(model.state_dict()), first, rtol=0, atol=0)
            assert re.search(r"generation(.*\n)+Ana Lee +4 +100", owner("runs", "--run-id", "run"))
            owner("pull", "--run-id", "run", "--initial-peers", line.strip() + "/", tmp_path / "model.safetensors")
            with safe_open(tmp_path / "model.safetensors", "pt") as file:
                assert file.metadata()["generation"] == "1"
            for view in ([], ["--json"], ["--dot"], ["--initial-peers", line, "--html", tmp_path / "page.html"]):
                assert "Ana Lee" in owner("diagnose", *view)
            url = re.search(r"http://\S+", "".join(before))[0]
            for path in ("", "page.json", "diagnosis.json", "metrics"):
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url + path) as page:
                    shown.append(page.read().decode())
            torch.save(optimizer.state_dict(), tmp_path / "checkpoint.pt")
            assert "Stored by" in owner("revoke", "ana lee")
            until(lambda: not optimizer.is_alive())
            with pytest.raises(p2pavg.ShutdownError, match="'Ana Lee' has been revoked"):
                optimizer.step()
        assert "Check the name" not in caplog.text
        owner("revoke", "Anna Lee")
        assert (
            "no guest 'Anna Lee' has come to a seed since that started. The guests that have: 'Ana Lee'" in caplog.text
        )
        assert "revoked for good" in owner("invite", "Ana Lee", status=2)
        seed.kill()
        shown += [*before, seed.stderr.read(), caplog.text]
    files = [each for each in tmp_path.rglob("*") if each.is_file() and each.suffix != ".swarm-key"]
    everything = b"".join([*(each.read_bytes() for each in files), *map(str.encode, shown)])
    assert [each for each in forms_of(SWARM_KEY, line.strip().split("/key/")[1]) if each in everything] == []

    with daemon("--data-dir", folder, "--initial-peers") as (_, address, _):
        monkeypatch.setenv("P2PAVG_INITIAL_PEERS", address)
        again = f"{address.split('/key/')[0]}/key/{line.split('/key/')[1]}"
        assert "has been revoked" in owner("runs", "--initial-peers", again, status=1)
        for answer, status, words in (("", 2, "pass --yes"), ("no\n", 1, "Nothing was"), ("y\n", 0, "id is free")):
            monkeypatch.setattr("sys.stdin", io.StringIO(answer))
            assert words in owner("forget", "--run-id", "run", status=status)
        assert "doesn't know the run" in owner("forget", "--run-id", "run", status=1)
        assert list((folder / "snapshots").iterdir()) == []


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (f"invite ana --initial-peers {NOBODY}", "needs the swarm key"),
        (f"invite ana --initial-peers {NOBODY}/key/hunter2", "could guess it offline"),
        (f"invite --initial-peers {NOBODY}/key/{INVITATION} ana", "only an owner can"),
        (f"revoke ana --initial-peers {NOBODY}/key/{INVITATION}", "only an owner can"),
        (f"forget --run-id run --initial-peers {NOBODY}/key/{INVITATION}", "only an owner can"),
        (f"invite --initial-peers {NOBODY}/key/{SWARM_KEY}", "give the guest's NAME"),
        (f"invite ana --expires 90 --initial-peers {NOBODY}/key/{SWARM_KEY}", "one of s, m, h, d, w or y"),
        (f"revoke {INVITATION} --initial-peers {NOBODY}/key/{SWARM_KEY}", "a guest's name has"),
        (f"runs {NOBODY}/key/{SWARM_KEY}", "unrecognized arguments"),
        (f"{NOBODY}/key/{SWARM_KEY}", "invalid choice"),
        (f"runs -v --initial-peers {NOBODY} --swarm-key-file {SWARM_KEY}", "can't read the swarm key file"),
        (f"runs --initial-peers {NOBODY} --proxy {NOBODY}/key/{SWARM_KEY}", "proxy"),
        (f"diagnose --http {NOBODY}/key/{INVITATION}", "expected PORT"),
        ("diagnose --initial-peers 192.0.2.1:7000", "has no key"),
    ],
    ids=range(14),
)
def test_a_mistake_is_named_and_shows_no_key(run, command, words, caplog):
    caplog.set_level(logging.DEBUG, "p2pavg")
    status, output, errors = run(*command.split())
    assert (status, output, words in errors) == (2, "", True)
    assert [each for each in forms_of(SWARM_KEY, INVITATION) if each in (errors + caplog.text).encode()] == []


def test_an_invitation_needs_no_peer_but_is_checked_against_one(run, caplog):
    status, line, _ = run("invite", "ana", "--initial-peers", f"{NOBODY}/key/{SWARM_KEY}", "--timeout", 0.1)
    assert (status, read_key(line).guest, "wasn't checked" in caplog.text) == (0, "ana", True)
    with p2pavg.DHT(swarm_key=generate_swarm_key()) as other:
        address = f"{other.get_visible_maddrs()[0]}/key/{SWARM_KEY}"
        status, line, errors = run("invite", "ana", "--initial-peers", address, "--timeout", 0.5)
    assert (status, line, "wrong swarm key" in errors) == (2, "", True)


def test_without_a_seed_a_revocation_reaches_the_neighbours_with_a_warning(run, caplog):
    with p2pavg.DHT(swarm_key=SWARM_KEY) as peer:
        assert run("revoke", "ana", "--initial-peers", f"{peer.get_visible_maddrs()[0]}/key/{SWARM_KEY}")[0] == 0
        assert peer._service.value.node.gate.revocation_of("ana")
    assert "No owner's seed has stored the order" in caplog.text

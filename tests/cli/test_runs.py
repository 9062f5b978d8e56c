"""`p2pavg runs`, a real seed's folder, and the ways in which a real trainer leaves."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
import trio

import p2pavg
from p2pavg import cli
from p2pavg.cli.dht import _default_folder, _open_folder
from p2pavg.cli.options import UsageError
from p2pavg.seed.store import Store
from tests.cli.test_commands import daemon
from tests.optim.torchrun import ROOT
from tests.optim.trainers import INNER, until
from tests.seed.loopback import keeping_seed

OPTIONS = {"batch_size": 4, "num_inner_steps": 1, "inner_optimizer": INNER, "matchmaking_time": 0}


def train(dht, epochs, run_id="run"):
    optimizer = p2pavg.DiLoCoOptimizer(dht=dht, run_id=run_id, model=(model := torch.nn.Linear(2, 1)), **OPTIONS)
    for _ in range(epochs):
        model(torch.ones(2)).backward()
        optimizer.log_metrics({"loss": 0.5, "[bold]odd": torch.nan})
        optimizer.step()
    return optimizer, model


def test_a_killed_seed_has_its_identity_and_its_runs_again(run, tmp_path):
    with daemon("--data-dir", tmp_path) as (_, address, _), p2pavg.DHT(address, name="paris") as dht:
        assert run("runs", "--initial-peers", address)[:2] == (0, "The swarm knows of no run.\n")
        optimizer, model = train(dht, 2, run_id := "\x1b[2J [red]run")
        optimizer.finish()
        status, _, error = run("dht", "--host-maddrs", "127.0.0.1:0", "--data-dir", tmp_path)
        assert (status, f"another seed is using {tmp_path}" in error) == (2, True)
    with daemon("--data-dir", tmp_path) as (_, again, _), p2pavg.DHT(again) as dht:
        assert again.split("/p2p/")[1] == address.split("/p2p/")[1]
        torch.testing.assert_close(p2pavg.fetch_model(dht, run_id).tensors, dict(model.state_dict()), rtol=0, atol=0)
        train(dht, 1, "live")
        live, ended = json.loads(run("runs", "--initial-peers", again, "--json")[1])["runs"]
        assert (live["run_id"], live["state"], live["epoch"], live["trainers"]) == ("live", "training", 1, 1)
        assert (ended["run_id"], ended["state"], ended["samples"]) == (run_id, "finished", 8)
        last = ended["snapshots"][-1]
        assert (last["epoch"], last["metrics"], ended["ledger"]) == (2, {"loss": 0.5, "[bold]odd": None}, {"paris": 8})
        status, text, _ = run("runs", "--initial-peers", again, "--run-id", run_id)
        assert all(each in text for each in ("\\x1b[2J [red]run", "[bold]odd NaN, loss 0.5", "final", "100.0%"))
        status, _, error = run("runs", "--initial-peers", again, "--run-id", "typo")
        assert (status, "It knows 'live', " in error) == (1, True)


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({}, "/home/user/.local/state/p2pavg/seed-7000"),
        ({"XDG_STATE_HOME": "relative"}, "/home/user/.local/state/p2pavg/seed-7000"),
        ({"XDG_STATE_HOME": "/state"}, "/state/p2pavg/seed-7000"),
        ({"STATE_DIRECTORY": "/var/lib/p2pavg:/var/lib/other", "HOME": "/"}, "/var/lib/p2pavg/seed-7000"),
    ],
)
def test_the_default_folder_is_the_users_or_the_services(monkeypatch, variables, folder):
    monkeypatch.delenv("XDG_STATE_HOME")
    for name, value in {"HOME": "/home/user", **variables}.items():
        monkeypatch.setenv(name, value)
    assert str(_default_folder(7000)) == folder


def test_a_seed_starts_without_its_default_folder_unless_that_has_runs(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    config = p2pavg.DHT([], start=False, host_maddrs="127.0.0.1:7000")._config
    assert _open_folder(config.listen, cli.parse(["dht"]), contextlib.ExitStack()) is None
    assert "keeps nothing on disk" in caplog.text
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (_default_folder(7000) / "runs.sqlite").mkdir(parents=True)
    with pytest.raises(UsageError, match="seed-7000 can't be used"):
        _open_folder(config.listen, cli.parse(["dht"]), contextlib.ExitStack())


PROGRAM = """
import os, signal, sys, time
import p2pavg
from tests.cli.test_runs import train

for name in ("at exit", "by its DHT", "after an error"):
    dht = p2pavg.DHT(sys.argv[1])
    optimizer, _ = train(dht, 30, name)
    if name == "by its DHT":
        dht.shutdown()
    elif name == "after an error":
        try:
            with optimizer:
                raise FloatingPointError
        except FloatingPointError:
            pass
os.kill(os.getpid(), signal.SIGINT)
time.sleep(60)
"""


def test_a_trainer_hands_over_however_it_leaves(run, tmp_path):
    with keeping_seed(tmp_path) as address:
        line = [sys.executable, "-c", PROGRAM, address]
        ended = subprocess.run(line, capture_output=True, text=True, check=False, cwd=ROOT)
        assert ended.stderr.count("Traceback") == ended.stderr.count("KeyboardInterrupt") == 1
        runs = json.loads(run("runs", "--initial-peers", address, "--json")[1])["runs"]
    assert [(each["state"], each["snapshots"][-1]["epoch"]) for each in runs] == [("stopped", 30)] * 3


def test_ctrl_c_skips_the_handover_and_nothing_else(tmp_path, monkeypatch, caplog):
    async def never(*_):
        await trio.sleep_forever()

    def press():
        until(lambda: optimizer._stepper._bridge._driver.recipients)
        os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Store, "begin", never)
    with keeping_seed(tmp_path) as address, p2pavg.DHT(address) as dht:
        optimizer, _ = train(dht, 1)
        (presser := threading.Thread(target=press)).start()
        optimizer.shutdown()
        presser.join()
        assert (optimizer.is_alive(), dht.is_alive()) == (False, True)
    assert "the handover was skipped" in caplog.text
    assert list(tmp_path.glob("snapshots/*")) == []

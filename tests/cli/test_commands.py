"""`p2pavg dht`, `p2pavg keygen`, and what all commands share."""

import json
import os
import signal
import socket
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from p2pavg import DHT, __version__, cli, get_dht_time
from p2pavg.cli.dht import _serve
from p2pavg.dht.settings import read_initial_peers

LOOPBACK = ("--host_maddr", "/ip4/127.0.0.1/tcp/0")
SAVED = Path(__file__).parents[1] / "fixtures" / "diagnosis-v1.json"


@contextmanager
def daemon(*argv, python_options=()):
    """Yields the process, its address as awk would cut it out, and the lines before."""
    command = [sys.executable, *python_options, "-m", "p2pavg", "dht", *LOOPBACK, *map(str, argv)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            while "Running a DHT instance" not in (line := process.stderr.readline()):
                assert line, lines
                lines.append(line)
            yield process, line.split()[-1], lines
        finally:
            process.kill()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_seed_logs_its_address_once_serves_and_stops_cleanly_without_torch(stop):
    with daemon(python_options=["-X", "importtime"]) as (process, address, lines):
        imported = {line.split()[-1] for line in lines}
        assert "trio" in imported
        assert not imported & {"torch", "numpy"}
        with DHT(address, client_mode=True) as client:
            assert client.store("key", 1, get_dht_time() + 60)
        process.send_signal(stop)
        rest = process.stderr.read()
        assert process.wait(30) == 0
        assert "Running a DHT instance" not in rest
        assert "Traceback" not in rest


@pytest.mark.parametrize(
    ("flags", "host", "has_key", "relays"),
    [
        ("", "0.0.0.0", True, True),
        ("--no-relay", "0.0.0.0", True, False),
        ("--host-maddrs 127.0.0.1:0 --relay-rate 8", "127.0.0.1", False, True),
        ("--initial-peers 127.0.0.1:1", "127.0.0.1", False, True),
        ("--initial-peers 127.0.0.1:1/key/secret", "0.0.0.0", True, True),
    ],
)
def test_a_seed_is_closed_or_on_loopback_and_relays(flags, host, has_key, relays, monkeypatch):
    monkeypatch.setattr("p2pavg.cli.dht._allow_more_sockets", lambda: None)
    monkeypatch.setattr(DHT, "__enter__", lambda self: sys.exit([self]))  # before it listens
    with pytest.raises(SystemExit) as stop:
        _serve(cli.parse(["dht", *flags.split()]))
    config = stop.value.code[0]._config
    assert (config.listen[0].host, bool(config.key.psk), config.relay) == (host, has_key, relays)
    assert config.relay_rate == (1e6 if "8" in flags else None)


@pytest.mark.parametrize(
    "flags", ["--relay-rate 0", "--relay-rate nan", "--relay-rate 5 --no-relay", "--proxy ftp://a"]
)
def test_a_bad_relay_or_proxy_option_is_bad_usage(run, flags):
    status, _, errors = run("dht", *LOOPBACK, *flags.split())
    assert status == 2
    assert flags.split()[0][2:] in errors


def test_the_seed_serves_while_its_initial_peer_is_down_and_restarts_after_sigkill(run, tmp_path, monkeypatch):
    assert run("keygen", tmp_path / "key")[0] == 0
    key = (tmp_path / "key").read_text()
    (tmp_path / "edited").write_bytes(b"\xef\xbb\xbf" + key.strip().encode() + b"\r\n\r\n")
    argv = ["--identity_path", tmp_path / "id", f"--swarm_key_file={tmp_path / 'edited'}", "--no_relay"]
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        monkeypatch.setenv("P2PAVG_INITIAL_PEERS", f"127.0.0.1:{down.getsockname()[1]}")
        with daemon(*argv) as (process, address, lines), DHT(address, swarm_key=key) as peer:
            assert any("Starting alone" in line and "refused" in line for line in lines)
            process.kill()
            process.wait()
            with daemon(*argv, "--initial-peers", *peer.get_visible_maddrs()) as (_, again, later):
                assert again.split("/p2p/")[1] == address.split("/p2p/")[1]
                assert not any("WARNING" in line for line in later)


def test_initial_peers_may_be_typed_in_many_ways(monkeypatch):
    def read(*argv):
        return read_initial_peers(cli.parse(["dht", *argv]).initial_peers)[0]

    one, two = "/ip4/127.0.0.1/tcp/1", "/dns/my_host/tcp/2"
    expected, _ = read_initial_peers([one, two])
    assert read() == ()
    assert read("--initial-peers", one, two, one + "/") == expected
    assert read("--initial_peers", one, f"--initial_peers={two}") == expected
    assert read("--initial-peers", f"['{one}',", f"'{two}']") == expected
    monkeypatch.setenv("P2PAVG_INITIAL_PEERS", f'"{one}, {two}"')
    assert read() == expected
    assert read("--initial-peers", two) == expected[1:]
    assert read("--initial-peers", "0.0.0.0:1", one, "/ip4/127.0.0.1/udp/1/quic-v1", two) == expected
    monkeypatch.setenv("P2PAVG_INITIAL_PEERS", "")
    assert read() == ()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--initial-peers", "nonsense"], "bad address 'nonsense'"),
        (["--announce-maddrs", "127.0.0.1:0"], "port 0"),
        (["--identity-path", "corrupt"], "holds no unencrypted Ed25519 key"),
        (["--identity-path", "empty"], "holds no unencrypted Ed25519 key"),
        (["--identity-path", "corrupt/id"], "corrupt/id: Not a directory"),
        (["--identity-path", "."], "can't use the identity file"),
        (["--swarm-key-file", "absent"], "can't read the swarm key file absent"),
        (["--swarm-key-file", "empty"], "swarm key is empty"),
        (["--swarm-key-file", "~no-such-user/key"], "No such file"),
        (["--name", "n" * 129], "1 to 128 printable"),
        (["--use_ipfs"], "no public network"),
        (["--data-dir", "corrupt"], "corrupt can't be used: it is not a folder"),
        (["--data-dir", "corrupt/dir"], "Not a directory"),
        (["--data-dir", ""], "--data-dir is empty"),
        (["--keep-gb", "1"], "--keep-gb needs --data-dir, since it listens on a random port"),
        (["--keep-gb", "-1"], "0 or more"),
        (["--keep-gb", "10GB"], "expected a number of GB"),
        (["--frobnicate"], "unrecognized arguments"),
    ],
)
def test_bad_usage_is_one_line(run, tmp_path, monkeypatch, argv, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corrupt").write_text("not a key")
    (tmp_path / "empty").write_text("\n")
    status, _, error = run("dht", *LOOPBACK, *argv)
    assert (status, error.count("\n")) == (2, 1)
    assert message in error
    assert (tmp_path / "corrupt").read_text() == "not a key"


def test_a_port_in_use_and_a_copied_identity_are_one_line(run, tmp_path):
    with DHT(identity_path=tmp_path / "id", name="first") as first:
        (address,) = first.get_visible_maddrs()
        for argv, message in (
            (["--host-maddrs", address], "the port is in use"),
            ([*LOOPBACK, "--http", address.port], "Address already in use"),
            ([*LOOPBACK, "--identity-path", tmp_path / "id", "--initial-peers", address], "in use by first"),
        ):
            status, _, error = run("dht", *argv)
            assert (status, error.count("\n")) == (1, 1)
            assert message in error


def test_keygen_makes_a_new_key_each_time_and_overwrites_nothing(run, tmp_path):
    (status, first, _), (_, second, _) = run("keygen"), run("keygen")
    assert (status, len(first.split()), len(first) > 64, first != second) == (0, 1, True, True)
    assert run("keygen", tmp_path / "key") == (0, "", "")
    key = (tmp_path / "key").read_text()
    assert stat.S_IMODE((tmp_path / "key").stat().st_mode) == 0o600
    assert run("keygen", tmp_path / "key")[0] == run("keygen", tmp_path / "key" / "below")[0] == 2
    assert (tmp_path / "key").read_text() == key


@pytest.mark.parametrize("argv", [["keygen"], ["diagnose", "--from", SAVED], ["diagnose", "--from", SAVED, "--json"]])
def test_output_that_nobody_reads_ends_a_command_quietly(run, monkeypatch, argv):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, monkeypatch.context() as patch:  # closing flushes, as an exit does
        patch.setattr(sys, "stdout", pipe)
        assert run(*argv) == (cli.BROKEN_PIPE, "", "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
def test_a_full_disk_is_one_line(run, monkeypatch):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert run("keygen") == (1, "", "p2pavg keygen: error: [Errno 28] No space left on device\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_diagnosis_that_windows_saved_reads_the_same(run, tmp_path, encoding):
    (tmp_path / "saved").write_bytes((SAVED.read_text() + "\n\n").replace("\n", "\r\n").encode(encoding))
    status, out, _ = run("diagnose", "--from", tmp_path / "saved", "--json")
    assert (status, json.loads(out)["findings"]) == (1, json.loads(SAVED.read_text())["findings"])


def test_version_and_help(run):
    assert run("--version") == (0, f"p2pavg {__version__}\n", "")
    assert all(name in run("--help")[1] for name in cli.COMMANDS)
    assert "--swarm-key-file" in run("dht", "--help")[1]
    assert run()[0] == run("nonsense")[0] == 2

"""`p2pavg diagnose` and `--http`, on real peers."""

import concurrent.futures
import contextlib
import json
import signal
import socket
import subprocess
import sys
import tracemalloc
import urllib.request

import pytest
import torch

from p2pavg import DHT, DecentralizedAverager, cli
from p2pavg.diagnose import server
from p2pavg.diagnose.diagnosis import Survey
from p2pavg.net.access.key import NO_KEY
from p2pavg.net.address import Address
from tests.cli.test_commands import daemon
from tests.diagnose.faults import break_connections
from tests.diagnose.scenes import summary
from tests.diagnose.test_views import SAVED
from tests.optim import conftest as optim
from tests.optim.trainers import until

KEY = "a key that only this test has"
PATIENT = ("--timeout", "30")  # a busy machine must not make a peer look frozen
training = optim.run


@pytest.fixture
def diagnose(monkeypatch, capsys):
    monkeypatch.setattr(cli, "configure_logging", lambda verbose: None)

    def diagnose(*argv):
        try:
            status = cli.main(["diagnose", *map(str, argv)])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return diagnose


@contextlib.contextmanager
def averaging(size):
    """Yields the DHTs, and a function that runs a round."""
    with contextlib.ExitStack() as stack:
        dhts = []
        for at in range(size):
            dhts.append(stack.enter_context(DHT(dhts and dhts[0].get_visible_maddrs(), name=f"node-{at}")))
        members = [DecentralizedAverager([torch.ones(1 << 14)], it, prefix="p", target_group_size=size) for it in dhts]
        yield dhts, lambda: [step.result(60) for step in [each.step(wait=False) for each in members]]


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as response:
        return response.read().decode()


@pytest.mark.parametrize(
    ("partners", "expected"),
    [((), ("bad_peer", ["node-5"])), (("node-2",), ("bad_link", ["node-2", "node-5"]))],
    ids=["a peer", "a link"],
)
def test_among_eight_peers_it_names_what_resets(diagnose, partners, expected):
    with averaging(8) as (dhts, average):
        for _ in range(3):
            average()
            break_connections(dhts[5], *partners)
        average()
        status, out, _ = diagnose("--initial_peers", dhts[0].get_visible_maddrs()[0], "--json", *PATIENT)
    saved = json.loads(out)
    names = {peer["peer_id"]: peer["name"] for peer in saved["peers"]}
    assert status == 1
    assert (saved["findings"][0]["kind"], [names[each] for each in saved["findings"][0]["peers"]]) == expected


def test_a_healthy_swarm_exits_with_0_in_plain_text_without_torch(tmp_path):
    with averaging(3) as (dhts, average):
        average()
        options = ["--initial-peers", str(dhts[1].get_visible_maddrs()[0]), "--html", tmp_path / "page.html", *PATIENT]
        command = [sys.executable, "-X", "importtime", "-m", "p2pavg", "diagnose", *options]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        probed = Survey(dhts[0].get_visible_maddrs(), probe=True, timeout=30).diagnose()
    assert done.stdout.startswith("Healthy: 3 peers in 1 network")
    assert "\x1b" not in done.stdout
    assert not {line.split()[-1] for line in done.stderr.splitlines()} & {"torch", "numpy", "aiohttp", "uvloop"}
    assert '"labels":["node-0","node-1","node-2"]' in (tmp_path / "page.html").read_text()
    assert [way.probed and not way.problem and way.rate > 0 for link in probed.links for way in link.ways] == [True] * 6


def test_an_optimizer_whose_parameters_drifted_differs_until_it_is_repaired(training):
    def differing():
        diagnosis = Survey(training.address, timeout=30).diagnose()
        return [names for _, kind, names in summary(diagnosis) if kind == "replicas_differ"]

    trainers = training.start(3)
    shared = trainers[0].opt.state_averager.optimizer.param_groups[0]["params"][0]
    for epoch, expected in [(1, []), (2, []), (3, [["t0"]])]:  # the second drift comes too soon to be repaired
        shared.data[0, 0] += 1e-6 * (epoch > 1)
        training.train(trainers, epoch)
        assert differing() == expected


def test_it_shows_a_saved_file_in_each_view(diagnose, tmp_path):
    status, out, _ = diagnose("--from", SAVED, "--html", tmp_path / "page.html")
    assert status == 1
    assert "ERROR   node-2 keeps losing its connections" in out
    assert (tmp_path / "page.html").read_text().startswith("<!doctype html>")
    assert diagnose("--from", SAVED, "--dot")[1].startswith("graph p2pavg {")
    assert json.loads(diagnose("--from", SAVED, "--json")[1])["findings"] == json.loads(SAVED.read_text())["findings"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "give --initial-peers"),
        (["--initial-peers", "nonsense"], "bad address 'nonsense'"),
        (["--from", "missing.json"], "can't read missing.json: No such file"),
        (["--from", __file__], "isn't the output of"),
        (["--from", SAVED, "--probe"], "--from doesn't crawl"),
        (["--from", SAVED, "--html", "no/such/page.html"], "no such directory"),
        (["--from", SAVED, "--timeout", "nan"], "expected between"),
        (["--json", "--dot"], "not allowed with"),
        (["--http", "70000"], "expected PORT or HOST:PORT"),
        (["--http", "0", "--json"], "doesn't go with"),
    ],
)
def test_bad_usage_is_one_line_and_exits_with_2(diagnose, argv, message):
    status, out, err = diagnose(*argv)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_it_needs_the_swarm_key_and_watches_until_interrupted(diagnose, monkeypatch, tmp_path):
    (tmp_path / "key").write_text(KEY)
    pauses = iter([lambda: None, lambda: signal.default_int_handler(signal.SIGINT, None)])
    monkeypatch.setattr("p2pavg.cli.diagnose.sleep", lambda _: next(pauses)())
    monkeypatch.setattr("p2pavg.cli.diagnose.signal.signal", lambda *_: None)
    with DHT(swarm_key=KEY) as dht:
        monkeypatch.setenv("P2PAVG_INITIAL_PEERS", str(dht.get_visible_maddrs()[0]))
        status, out, _ = diagnose(*PATIENT)
        assert status == 1
        assert "it needs a swarm key" in out
        status, out, _ = diagnose("--watch", "--json", "--swarm-key-file", tmp_path / "key", *PATIENT)
    assert (status, [len(json.loads(line)["peers"]) for line in out.splitlines()]) == (0, [1, 1])


def test_the_seed_serves_its_swarm_on_loopback_and_stops_cleanly(monkeypatch):
    monkeypatch.setenv("P2PAVG_SWARM_KEY", KEY)
    with daemon("--http", "0", "--name", "seed") as (process, address, lines), DHT(address, name="peer"):
        url = lines[-1].split()[-1]
        assert url.startswith("http://127.0.0.1:")
        assert fetch(url + "healthz") == "ok\n"
        assert "p2pavg_networks 1.0" in fetch(url + "metrics")
        assert '"labels":["peer","seed"]' in fetch(url)
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.stderr.read()
        assert process.wait(30) == 0


def test_requests_share_one_crawl_and_a_health_check_needs_none():
    crawls = []

    async def source(watched):
        crawls.append(await crawl(watched))
        return crawls[-1]

    with DHT() as dht, concurrent.futures.ThreadPoolExecutor(8) as pool:
        crawl = server.crawling(Survey(dht.get_visible_maddrs(), timeout=30))
        with server.serving(Address.of("127.0.0.1", 0), source, 600, NO_KEY) as url:
            assert (fetch(url + "healthz"), crawls) == ("ok\n", [])
            pages = list(pool.map(fetch, [url + path for path in ("", "metrics", "diagnosis.json", "page.json")] * 2))
    assert len(crawls) == 1
    assert all(str(dht.peer_id) in page for page in pages)


def test_it_crawls_unasked_outlives_a_failed_crawl_and_probes_only_for_a_reader():
    probed = []

    async def source(watched):
        probed.append((diagnosis := await crawl(watched)).probed)
        if len(probed) == 1:
            raise RuntimeError("a crawl that fails")
        return diagnosis

    with DHT() as dht:
        crawl = server.crawling(Survey(dht.get_visible_maddrs(), probe=True, timeout=30))
        with server.serving(Address.of("127.0.0.1", 0), source, 0.05, NO_KEY) as url:
            until(lambda: len(probed) > 2)
            assert not any(probed)
            until(lambda: json.loads(fetch(url + "diagnosis.json"))["probed"])


def test_a_port_in_use_is_reported(diagnose, monkeypatch):
    monkeypatch.setattr("p2pavg.cli.diagnose.signal.signal", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, err = diagnose("--initial-peers", f"127.0.0.1:{port}", "--http", port)
    assert status == 1
    assert f"can't serve HTTP on 127.0.0.1:{port}: Address already in use" in err


def test_a_saved_diagnosis_takes_no_more_memory_than_its_size_needs(diagnose, monkeypatch):
    tracemalloc.start()
    try:
        assert diagnose("--from", SAVED, "--json")[2] == ""
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
    monkeypatch.setattr("p2pavg.cli.diagnose.MAX_FILE", 100)
    assert "larger than any diagnosis" in diagnose("--from", SAVED)[2]

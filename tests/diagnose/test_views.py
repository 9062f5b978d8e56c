"""The saved format, and that peers' words stay text in the terminal, DOT and metrics."""

import io
import json
import math
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from p2pavg.diagnose.findings import find_all
from p2pavg.diagnose.model import FORMAT, Kind, from_json, to_json
from p2pavg.diagnose.views.dot import to_dot
from p2pavg.diagnose.views.metrics import to_metrics
from p2pavg.diagnose.views.terminal import report
from p2pavg.errors import ProtocolError
from p2pavg.net import wire
from p2pavg.status.messages import TrainerStatus
from tests.diagnose.scenes import MARKUP, summary

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "tests" / "fixtures" / "diagnosis-v1.json"
DEFUSED = "\\x1b[2J\\n\\u202e"


def render(diagnosis, width=200):
    console = Console(file=io.StringIO(), width=width)
    console.print(report(diagnosis, width))
    return console.file.getvalue()


def test_a_saved_diagnosis_of_format_1_is_read_and_holds_all_the_evidence():
    diagnosis = from_json(SAVED.read_bytes())
    assert summary(diagnosis) == [("error", "bad_peer", ["node-2"])]
    assert [(each.kind, each.peers) for each in find_all(diagnosis)] == [("bad_peer", diagnosis.findings[0].peers)]


def test_the_json_has_the_documented_keys_and_reads_back_the_same(hostile):
    saved = json.loads(to_json(hostile))
    assert saved["format"] == FORMAT
    assert saved["networks"] == [[peer["peer_id"] for peer in saved["peers"] if peer["reachable"]]]
    assert {peer["name"] for peer in saved["peers"]} == {"a", "b", MARKUP, DEFUSED}
    assert saved["findings"][0].keys() >= {"kind", "severity", "peers", "message", "advice"}
    assert from_json(to_json(hostile)) == hostile


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved.update(format=2, peers=None), "it has format 2"),
        (lambda saved: saved["peers"].pop(), "doesn't list it"),
        (lambda saved: saved["peers"][0].update(peer_id='"><b>'), r"peers\[0\].peer_id"),
        (lambda saved: saved["peers"][0].update(uptime=-1), "uptime"),
        (lambda saved: saved["peers"][0].update(colour="red"), "unknown field `colour`"),
    ],
)
def test_a_damaged_file_is_refused_with_the_reason(change, message):
    change(saved := json.loads(SAVED.read_bytes()))
    with pytest.raises(ValueError, match=message):
        from_json(json.dumps(saved).encode())


def test_the_terminal_gets_no_markup_or_control_codes_from_a_peer_or_a_file(hostile):
    text = render(hostile)
    assert f"{MARKUP} keeps losing its connections" in text
    assert DEFUSED in text
    saved = json.loads(SAVED.read_bytes())
    saved["findings"][0]["evidence"] = ["\x1b]0;title\x07"]
    assert (text + render(from_json(json.dumps(saved).encode()))).replace("\n", "").isprintable()


@pytest.mark.parametrize("width", [60, 80, 120])
@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("/ip4/192.168.100.200/tcp/31337", "192.168.100.200:31337"),
        ("/ip6/2001:db8:85a3:1234:5678:8a2e:370:7334/tcp/31337", "[2001:db8:85a3:1234:5678:8a2e:370:7334]:31337"),
        ("/dns4/trainer-0.trainers.research.svc.example/tcp/31337", "trainer-0.trainers.research.svc.example:31337"),
    ],
)
def test_the_terminal_keeps_every_address_whole(width, address, shown):
    diagnosis = from_json(SAVED.read_bytes())
    peers = tuple(
        replace(peer, name=f"a-host-with-a-long-{peer.name}", addresses=(address,)) for peer in diagnosis.peers
    )
    text = render(replace(diagnosis, peers=peers), width)
    assert text.count(shown) == len(peers)
    assert "Memory" in text


def test_the_terminal_folds_no_cell_of_a_table_that_fits(hostile_run):
    assert "DHT only" in render(hostile_run)


def test_a_run_and_its_metrics_stay_text_in_the_terminal_and_for_prometheus(hostile_run):
    text = render(hostile_run, 300)
    assert text.index("training, epoch 2, 48 samples") < text.index("Departed") < text.index("Memory")
    assert f"{MARKUP} 2.5, {DEFUSED} not finite" in text
    assert text.replace("\n", "").isprintable()
    families = {each.name: each.samples for each in text_string_to_metric_families(to_metrics(hostile_run).decode())}
    logged = {each.labels["metric"]: repr(each.value) for each in families["p2pavg_run_metric"]}
    assert logged == {MARKUP: "2.5", DEFUSED: "nan"}
    assert [(each.labels, each.value) for each in families["p2pavg_run_epoch"]] == [({"run_id": MARKUP}, 2)]
    assert [each.labels["state"] for each in families["p2pavg_run_state"] if each.value] == ["training"]
    assert [each.value for each in families["p2pavg_trainer_share"]] == [0.5, 0.5]
    assert [(each.labels, each.value) for each in families["p2pavg_departed"]] == [({"reason": "left"}, 1)]
    assert from_json(to_json(hostile_run)) == hostile_run


@pytest.mark.parametrize(
    "metrics", [dict.fromkeys(map(str, range(33)), 1.0), {"x" * 257: 1.0}, {"x": math.inf}, {"x": "1"}]
)
def test_a_status_with_metrics_past_the_limits_is_refused(metrics):
    with pytest.raises(ProtocolError, match="metrics"):
        wire.decode(wire.encode(TrainerStatus("Optimizer", 0, 0, metrics=metrics)), TrainerStatus)


def test_graphviz_draws_names_as_they_are(hostile, program):
    drawn = subprocess.run([program("dot"), "-Tsvg"], input=to_dot(hostile).encode(), capture_output=True, check=True)
    texts = [each.text for each in ElementTree.fromstring(drawn.stdout).iter("{http://www.w3.org/2000/svg}text")]
    assert {"a", "b", MARKUP, DEFUSED, "3 resets"} <= set(texts)


def test_metric_labels_hold_names_as_they_are(hostile):
    families = {each.name: each.samples for each in text_string_to_metric_families(to_metrics(hostile).decode())}
    blamed = {sample.labels["name"]: sample.value for sample in families["p2pavg_peer_blamed"]}
    assert blamed == {"a": 0, "b": 0, MARKUP: 1, DEFUSED: 0}
    assert {(each.labels["prefix"], each.value) for each in families["p2pavg_round_number"]} == {(MARKUP, 3)}
    assert families["p2pavg_finding"][0].labels == {"kind": "bad_peer", "severity": "error"}


@pytest.mark.parametrize("page", ["docs/diagnose.md", "tests/diagnose/test_findings.py"])
def test_every_kind_of_finding_has_advice_and_a_scenario(page):
    others = ("test_crawl.py", "test_runs.py") if "test" in page else ()
    text = (ROOT / page).read_text() + "".join(Path(__file__).with_name(each).read_text() for each in others)
    found_now = set(Kind) - {Kind.OPEN_SWARM}  # which only saved diagnoses have
    assert [kind for kind in found_now if f"`{kind}`" not in text and f'"{kind}"' not in text] == []

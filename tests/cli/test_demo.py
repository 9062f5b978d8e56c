"""`p2pavg demo`."""

import codecs
import gzip
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from p2pavg import cli
from p2pavg.cli.demo import data
from p2pavg.cli.demo.display import Display
from p2pavg.cli.demo.messages import Averaged, Ended, Finished
from p2pavg.cli.demo.plan import ALONE, FIRST, SEED, SUCCESSORS, TRAINERS, Plan
from p2pavg.cli.demo.standings import Standings

TEXT = "\n".join(f"Línea {number}: the quick brown fox" for number in range(40))


@contextmanager
def demo(tmp_path, *argv):
    """In a process group of its own, as a shell would start it. It must leave its temporary folder empty."""
    (temporary := tmp_path / "temporary").mkdir()
    variables = os.environ | {"TMPDIR": str(temporary), "P2PAVG_SWARM_KEY": "p2pavg-invite-1-for-another-swarm"}
    command = [sys.executable, "-m", "p2pavg", "demo", *map(str, argv)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, env=variables, **output) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert list(temporary.glob("p2pavg*")) == []


def read_until(process, start):
    lines = []
    while not (line := process.stdout.readline()).startswith(start):
        assert line, lines
        lines.append(line)
    return line


def test_the_run_survives_a_kill_and_then_all_its_trainers_on_the_smallest_text(tmp_path):
    (tmp_path / "text").write_bytes(TEXT.encode()[: data.MIN_BYTES])
    page = tmp_path / "run.html"
    with demo(tmp_path, "--rounds", 6, "--inner-steps", 4, "--data", tmp_path / "text", "--html", page) as process:
        output = process.stdout.read()
        assert process.wait() == 0, output
    first, second = output.split("Every trainer has exited")
    assert re.search(r"4 averaged.*Killing trainer-0.*Starting trainer-4.*trainer-4 has downloaded", first, re.DOTALL)
    assert "trainer-0 was killed by signal 9" in first
    before = float(re.search(r"round  0/6  held-out loss (\S+)", first)[1])
    for name in SUCCESSORS:
        round_, loss = re.search(rf"{name} has downloaded round (\d): held-out loss (\S+)", second).groups()
        assert (int(round_) >= 3, float(loss) < before - 1) == (True, True), output
    digests = re.findall(r"sha256 (\w+)", second)
    assert (len(digests), len(set(digests))) == (4, 1)
    results = re.findall(r"(the run|one machine) +(\S+) after (\d+) steps", second)
    assert [(name, float(loss) < before - 1, steps) for name, loss, steps in results] == [
        ("the run", True, "24"),
        ("one machine", True, "24"),
    ]
    assert not re.search("Keeping runs in|initial parameters|Traceback", output)
    assert all(name in page.read_text() for name in ["trainer-0", *SUCCESSORS])


def test_it_outlives_a_trainer_and_ctrl_c_leaves_nothing(tmp_path):
    with demo(tmp_path, "--rounds", 10_000, "--inner-steps", 1) as process:
        read_until(process, "round  1/")
        children = psutil.Process(process.pid).children(recursive=True)
        assert list(tmp_path.glob("temporary/p2pavg-demo-*/runs.sqlite"))
        sorted(children, key=lambda child: child.pid)[-len(TRAINERS)].kill()  # trainer-1, since one machine is the last
        while "3 averaged" not in read_until(process, "round"):
            pass
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.stdout.read()
        assert process.wait() == cli.INTERRUPTED
        assert len(children) >= 4
        assert psutil.wait_procs(children, timeout=5)[1] == []


def test_a_page_that_could_not_be_saved_is_refused_before_the_work(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli, "configure_logging", lambda verbose: None)
    assert cli.main(["demo", "--html", str(tmp_path / "missing" / "run.html")]) == cli.BAD_USAGE
    assert capsys.readouterr() == (
        "",
        f"p2pavg demo: error: can't write {tmp_path}/missing/run.html: no such directory\n",
    )


def finished(run_loss, alone_loss):
    standings = Standings(dict.fromkeys([SEED, *FIRST, ALONE], 0))
    standings.start([*FIRST, ALONE])
    for name in FIRST:
        standings.record(name, Finished(8, run_loss, "same"))
    standings.record(ALONE, Finished(8, alone_loss, "its own"))
    return standings


def test_replicas_that_differ_or_die_are_a_failure():
    standings = finished(2.0, 2.5)
    assert standings.problem() is None
    standings.record("trainer-1", Finished(8, 2.0, "other"))
    assert standings.problem() == "the replicas differ"
    standings.record("trainer-1", Ended("was killed by signal 9"))
    assert standings.problem() == "trainer-1 was killed by signal 9"


@pytest.mark.parametrize(("name", "is_stuck"), [(SEED, True), (SUCCESSORS[0], True), (FIRST[1], False), (ALONE, False)])
def test_it_doesnt_wait_for_a_round_that_needs_a_dead_process(name, is_stuck):
    standings = Standings(dict.fromkeys([SEED, *TRAINERS, ALONE], 0))
    standings.record(FIRST[0], Averaged(1, 4, 0.9, 2.0))
    standings.record(name, Ended("was killed by signal 9"))
    assert (standings.is_stuck, standings.problem()) == (is_stuck, f"{name} was killed by signal 9")


@pytest.mark.parametrize(
    ("alone", "verdict"), [(2.5, "beat one machine by 0.500"), (2.0004, "didn't beat"), (1.5, "didn't beat")]
)
def test_the_comparison_is_told_whichever_way_it_goes(capsys, alone, verdict):
    Display(Plan(None, 2, 4)).conclude(finished(2.0, alone), seconds=1)
    *_, run, one, last = capsys.readouterr().out.splitlines()
    assert ("2.000" in run, f"{alone:.3f}" in one, last.startswith(f"The run {verdict}")) == (True, True, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\n", "\n \n\n"])
def test_text_from_any_editor_reads_the_same(tmp_path, encoding, ending):
    (tmp_path / "text").write_bytes((TEXT + ending).replace("\n", "\r\n").encode(encoding))
    corpus = data.load_corpus(str(tmp_path / "text"))
    assert b"".join(corpus.shard(rank, 4) for rank in range(4)) + corpus.held_out == TEXT.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "can't read"),
        (codecs.BOM_UTF8, "has 0 bytes of text"),
        (b"hello", f"needs at least {data.MIN_BYTES}"),
        (gzip.compress(TEXT.encode(), mtime=0), "isn't a text file"),
    ],
    ids=["missing", "empty", "tiny", "binary"],
)
def test_a_useless_file_is_one_line(tmp_path, capsys, monkeypatch, content, message):
    monkeypatch.setattr(cli, "configure_logging", lambda verbose: None)
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert cli.main(["demo", "--data", str(tmp_path / "text")]) == cli.BAD_USAGE
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line

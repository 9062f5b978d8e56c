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
from p2pavg.cli.demo.display import Standings
from p2pavg.cli.demo.messages import Averaged, Failed

TEXT = "\n".join(f"Línea {number}: the quick brown fox" for number in range(40))


@contextmanager
def demo(*argv):
    """In a process group of its own, as a shell would start it."""
    command = [sys.executable, "-m", "p2pavg", "demo", *map(str, argv)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, **output) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def read_until(process, start):
    lines = []
    while not (line := process.stdout.readline()).startswith(start):
        assert line, lines
        lines.append(line)
    return line


def test_it_ends_with_identical_replicas_after_a_kill_and_a_late_start_on_the_smallest_text(tmp_path):
    (tmp_path / "text").write_bytes(TEXT.encode()[: data.MIN_BYTES])
    page = tmp_path / "run.html"
    with demo("--rounds", 8, "--inner-steps", 4, "--data", tmp_path / "text", "--html", page) as process:
        output = process.stdout.read()
        assert process.wait() == 0, output
    before, after = map(float, re.search(r"Held-out loss: (\S+) -> (\S+)", output).groups())
    digests = re.findall(r"sha256 (\w+)", output)
    assert after < before - 1
    assert (len(digests), len(set(digests))) == (4, 1)
    assert re.search(r"4 averaged.*Killing trainer-0.*Starting trainer-4.*trainer-4 has downloaded", output, re.DOTALL)
    assert "trainer-0 was killed by signal 9" in output
    assert " INFO " not in output
    assert '"labels":["seed","trainer-0","trainer-1","trainer-2","trainer-3","trainer-4"]' in page.read_text()
    assert "trainer-0 doesn't answer" in page.read_text()


def test_it_outlives_a_trainer_and_ctrl_c_leaves_no_process():
    with demo("--rounds", 10_000, "--inner-steps", 1) as process:
        read_until(process, "round")
        children = psutil.Process(process.pid).children(recursive=True)
        sorted(children, key=lambda child: child.pid)[-2].kill()  # the last one is the latecomer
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


def test_replicas_that_differ_or_die_are_a_failure():
    standings = Standings([1, 2, 3])
    for rank in range(3):
        standings.record(rank, Averaged(1, 3, 0.1, 2.0, "same"))
    assert standings.problem() is None
    standings.record(1, Averaged(2, 3, 0.1, 2.0, "other"))
    assert standings.problem() == "the replicas differ"
    standings.record(1, Failed("was killed by signal 9"))
    assert standings.problem() == "trainer-1 was killed by signal 9"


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

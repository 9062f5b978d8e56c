"""A run's history: what it keeps of a week, and what it marks."""

import itertools

import pytest
from msgspec.structs import replace

from p2pavg.diagnose.history import History
from p2pavg.diagnose.history_format import MAX_MARKS, MAX_POINTS, MAX_RUNS


def test_a_week_of_history_is_bounded_and_keeps_its_shape_and_its_latest_crawls(hostile_run):
    seen, (run,), crawls = History(), hostile_run.runs, 2016
    for at in range(crawls):
        now = replace(run, epoch=at, metrics={"loss": float(at), f"m{at}": 1.0}, peers=run.peers[: 1 + at % 2])
        seen.add(replace(hostile_run, time=300.0 * at + 1, runs=(now,)))
    (history,) = seen.runs.values()
    assert len(history.times) < MAX_POINTS
    assert (len(history.changes), len(history.metrics)) == (MAX_MARKS, 32)
    assert history.epochs[-200:] == tuple(range(crawls - 200, crawls))
    assert max(later - earlier for earlier, later in itertools.pairwise(history.times)) < 2 * 3600
    assert history.metrics["loss"] == pytest.approx(history.epochs, abs=10)
    for at in range(3 * MAX_RUNS):
        seen.add(replace(hostile_run, time=1e6 + at, runs=(replace(run, run_id=str(at)),)))
    assert list(seen.runs) == [str(at) for at in range(2 * MAX_RUNS, 3 * MAX_RUNS)]

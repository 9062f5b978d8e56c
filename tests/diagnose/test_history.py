"""A run's history: what it keeps of a week, and what it marks."""

import itertools
import random

import pytest
from msgspec.structs import replace

from p2pavg.diagnose.history import History
from p2pavg.diagnose.history_format import MAX_MARKS, MAX_POINTS, MAX_RUNS, RunHistory
from p2pavg.diagnose.model import Condition
from p2pavg.diagnose.series import USUAL_LINES
from p2pavg.net import wire
from p2pavg.status.messages import MAX_MEMBERS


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


def with_trainers(diagnosis, time, names, **fields):
    """Those of `names` that are in `fields` have these fields changed."""
    (run,) = diagnosis.runs
    ids = {name: "".join("abcdefghij"[int(digit)] for digit in str(name)).rjust(52, "z") for name in names}
    own = {name: fields.get(f"n{name}", {}) for name in names}
    peers = [replace(run.peers[0], peer_id=id_, name=f"n{name}", **own[name]) for name, id_ in ids.items()]
    return replace(diagnosis, time=time, runs=(replace(run, peers=tuple(peers)),))


def test_every_trainer_of_a_large_run_has_its_line_and_the_whole_stays_bounded(hostile_run, monkeypatch):
    monkeypatch.setattr("p2pavg.diagnose.series.MAX_VALUES", most := 5000)
    seen = History()
    for at in range(60):
        seen.add(with_trainers(hostile_run, 100.0 * at, range(at, at + 100)))
        (history,) = seen.runs.values()
        assert {line.name for line in history.lines} == {f"n{each}" for each in range(at, at + 100)}
        assert len(history.times) * len(history.curves) <= most
    seen.add(with_trainers(hostile_run, 1e4, [0]))
    assert [line.present for line in seen.runs[history.run_id].lines] == [True] + [False] * (USUAL_LINES - 1)


def test_what_a_crawl_adds_can_be_read_back_however_many_came_or_slowed(hostile_run):
    seen, names = History(), range(MAX_MEMBERS + 2)
    seen.add(with_trainers(hostile_run, 1.0, [0]))
    seen.add(with_trainers(hostile_run, 11.0, names, **{f"n{each}": {"condition": Condition.SLOW} for each in names}))
    ((part,),) = seen.parts.values()
    assert wire.decode(wire.encode(part), RunHistory) == part
    assert (len(part.lines), len(part.changes), len(part.marks)) == (MAX_MEMBERS, MAX_MARKS, MAX_MARKS)


def test_a_trainer_without_weight_is_not_said_to_be_wild_when_it_may_be_opposed(hostile_run):
    seen = History()
    seen.add(with_trainers(hostile_run, 1.0, [0], n0={"weight": 0.0, "benched": False}))
    (history,) = seen.runs.values()
    assert [(each.kind, "opposed" in each.detail) for each in history.marks] == [("dropped", True)]


def test_one_trainers_many_troubles_leave_anothers_mark_in_place(hostile_run, monkeypatch):
    monkeypatch.setattr("p2pavg.diagnose.series.MAX_MARKS", 5)
    seen, slow = History(), {"condition": Condition.SLOW}
    for at in range(40):
        troubled = {} if at % 2 else {"n1" if at else "n0": slow}
        seen.add(with_trainers(hostile_run, 100.0 * at, [0, 1], **troubled))
    (history,) = seen.runs.values()
    assert [(each.name, each.time) for each in history.marks] == [
        ("n0", 0.01),
        *(("n1", time) for time in (3200, 3400, 3600, 3800)),
    ]


@pytest.mark.parametrize(("crawls", "hangs"), [(1, []), (3, [(40, 70)])])
def test_a_trainer_that_has_just_thawed_hasnt_hung(hostile_run, crawls, hangs):
    seen = History()
    conditions = [
        Condition.TRAINING,
        Condition.FROZEN,
        Condition.FROZEN,
        *[Condition.HUNG] * crawls,
        Condition.TRAINING,
    ]
    for at, condition in enumerate(conditions, 1):
        now = {"condition": condition, "condition_seconds": 10.0 * at - 15}
        seen.add(with_trainers(hostile_run, 10.0 * at, [0], n0=now))
    (history,) = seen.runs.values()
    assert [(each.time, each.until) for each in history.marks] == [(15, 40), *hangs]


def test_two_hangs_with_steps_between_them_are_two(hostile_run):
    seen = History()
    for at, seconds in enumerate([None, 12, 22, None, None, 11, None], 1):
        now = {"condition": Condition.HUNG, "condition_seconds": seconds} if seconds else {}
        seen.add(with_trainers(hostile_run, 10.0 * at, [0], n0=now))
    (history,) = seen.runs.values()
    assert [(each.time, each.until) for each in history.marks] == [(8, 40), (49, 70)]


def spikes(diagnosis, losses):
    """An epoch lasts two crawls."""
    seen, (run,) = History(), diagnosis.runs
    for at, loss in enumerate(losses):
        seen.add(replace(diagnosis, time=10.0 * at, runs=(replace(run, epoch=at // 2, metrics={"loss": loss}),)))
    return [each.epoch for each in seen.runs[run.run_id].marks]


def test_a_spike_is_marked_once_with_the_last_good_epoch_and_noise_is_not(hostile_run):
    rng = random.Random(0)
    falling = [2 + 8 / (at + 1) + rng.gauss(0, 0.02) for at in range(42)]
    assert spikes(hostile_run, [*falling, 9, 20, 40, 12, 5, *falling[-10:]]) == [20]
    assert spikes(hostile_run, [*falling, None, None, None]) == [20]
    assert spikes(hostile_run, [*falling, 2.6, 3.1, 7, 30]) == [20]
    assert spikes(hostile_run, [rng.gauss(2, 0.5) for _ in range(300)]) == []
    assert spikes(hostile_run, [loss for loss in falling for _ in range(5)]) == []


def test_a_night_names_each_trouble_and_its_time_and_a_restart_loses_none(night):
    (history,) = night.morning.history
    marks = {(each.kind, each.name): each for each in history.marks}
    assert set(marks) == {
        ("slow", "lima"),
        ("hung", "ana"),
        ("dropped", "tokyo"),
        ("spike", ""),
        ("rollback", ""),
        ("clipped", "oslo"),
    }
    slow, hung = marks["slow", "lima"], marks["hung", "ana"]
    assert (slow.time, slow.until) == pytest.approx((night.slow, night.slow + 120), abs=20)
    assert (hung.time, hung.until) == pytest.approx((night.hung, night.hung + 45), abs=12)
    assert history.times[: len(night.before_restart.times)] == night.before_restart.times
    assert [each.name for each in history.changes if not each.joined] == ["ben"]
    assert night.good_epoch - 3 <= night.rolled_back.target.epoch <= night.good_epoch


def test_the_speed_falls_while_a_hang_lasts_and_not_an_epoch_later(night):
    (history,) = night.morning.history
    speeds = dict(zip(history.times, history.samples_per_second, strict=True))
    assert min(speed for time, speed in speeds.items() if night.hung < time < night.hung + 40) == 0

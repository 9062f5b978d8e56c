"""A `Run` by itself: events and the time in, and actions out."""

import dataclasses

import pytest
from msgspec.structs import replace

from p2pavg.matchmaking.messages import Awaited
from p2pavg.matchmaking.report import RoundReport
from p2pavg.run import events as e
from p2pavg.run.catch_up import CatchUp
from p2pavg.run.drift import REPAIR_EPOCHS
from p2pavg.run.events import Intent
from p2pavg.run.lineage import Lineage, Tally
from p2pavg.run.messages import Activity, Update
from p2pavg.run.peers import Peer, Peers
from p2pavg.run.pending_round import RETRY_SECONDS
from p2pavg.run.position import Cadence, Position
from p2pavg.run.run import Adopting, Fresh, Holding, InStep, Listening, Rules, Run
from p2pavg.run.weighing import Weighing
from tests.run.values import LATER, START, A, B, C, arrival, contribution

NEWS_TIMEOUT = 6


class Script:
    """Plays the trainer and the driver of peer `a`. Each method returns the kinds of the actions that follow."""

    def __init__(self, *, heard=True, **cadence):
        cadence = Cadence(steps=4, **cadence)
        times = {"patience": 30, "news_timeout": NEWS_TIMEOUT, "load_timeout": 60}
        self.run = Run(Rules(run_id="run", cadence=cadence, max_update_ratio=20, shares_state=True, **times), A, 0)
        self.position = dataclasses.replace(Position.first(cadence.fragments), lineage=START)
        self.now, self.said, self.last = 0.0, [], {}
        self.recalled = e.Recalled(None)  # the answer that comes at once, if any
        if heard:
            self.hear()

    def send(self, event=None):
        if event:
            self.run.handle(event, self.now)
        actions = self.run.advance(self.now)
        if e.Recall() in actions and self.recalled:
            self.run.handle(self.recalled, self.now)
            actions = [each for each in actions if each != e.Recall()] + self.run.advance(self.now)
        self.said += [each.text for each in actions if isinstance(each, e.Say) and each.warning]
        for each in actions:
            self.last[type(each)] = each
            self.position = getattr(each, "position", self.position)
        return [type(each) for each in actions if not isinstance(each, e.Say)]

    def hear(self, *lineages, activity=Activity.TRAINING):
        peers = tuple(Peer(*pair, activity) for pair in zip((B, C), lineages, strict=False))
        return self.send(e.Heard(Peers(peers, len(peers), complete=True)))

    def ask(self, intent=Intent.STEP):
        return self.send(e.Asked(self.position, intent))

    def step(self, count=1):
        for _ in range(count):
            self.position = self.position.after_step(8)
        return self.ask()

    def wait(self):
        self.now = self.run.deadline
        return self.send()

    def launch(self):
        assert self.step(4 - self.position.step) == [e.Launch]
        return self.ask()

    def commit(self, *others, norm=1.0, digest=b""):
        own = replace(self.last[e.StartRound].contribution, update=Update(norm, digest))
        weighing = Weighing(dict(zip((A.peer_id, B.peer_id, C.peer_id), (own, *others), strict=False)))
        advance = weighing.advance("round", 1)
        mean = None if advance.parent == own.lineage.head else ["theirs"]
        return self.send(e.Committed(RoundReport(), weighing, advance, 0.0, mean))

    def download(self, lineage):
        return self.send(arrival(lineage))

    @property
    def mode(self):
        return type(self.run.mode)


def test_the_first_question_waits_to_hear_of_the_others():
    a = Script(heard=False)
    assert a.mode is Fresh
    assert (a.step(), a.mode) == ([], Listening)
    assert (a.hear(), a.mode) == ([e.Proceed], InStep)


def test_without_news_it_goes_on_after_a_bounded_wait():
    a = Script(heard=False)
    a.step()
    assert (a.wait(), a.now, a.mode) == ([e.Proceed], NEWS_TIMEOUT, InStep)


def test_an_epoch_is_launched_awaited_held_and_landed():
    a = Script()
    assert a.step(3) == [e.Proceed]
    assert (a.launch(), a.run.note.activity) == ([e.StartRound], Activity.LAUNCHED)
    assert (a.commit(contribution()), a.mode) == ([e.Land], Holding)
    assert (a.ask(), a.mode) == ([e.Proceed], InStep)
    report = a.last[e.Proceed].report
    assert (a.position.epoch, a.position.step, report.num_peers, report.global_batch) == (1, 0, 2, 64)


def test_an_overlapped_result_is_announced_at_once_and_lands_at_its_step():
    a = Script(overlap=2)
    assert a.launch() == [e.Proceed, e.StartRound]
    assert (a.commit(), a.run.note.lineage.epoch) == ([], 1)
    assert (a.step(), a.mode, a.position.epoch) == ([e.Proceed], Holding, 0)
    assert a.step() == [e.Land]


def test_a_failed_round_is_tried_again_after_a_pause_while_the_trainer_computes():
    a = Script(overlap=2)
    a.launch()
    first = a.last[e.StartRound]
    assert a.send(e.RoundFailed("no group")) == []
    assert (a.wait(), a.now, a.last[e.StartRound]) == ([e.StartRound], RETRY_SECONDS, first)


def test_a_fatal_round_fails_the_call_and_nobody_awaits_the_peer():
    a, error = Script(), ValueError("another model")
    a.launch()
    assert a.send(e.RoundFailed(fatal=error)) == [e.Fail]
    assert (a.last[e.Fail].error, a.run.awaited) == (error, Awaited.RETIRED)


@pytest.mark.parametrize(("calls_in", "order"), [(True, e.Launch), (False, e.Proceed)])
def test_another_peers_launch_calls_this_one_in_only_where_that_is_the_rule(calls_in, order):
    a = Script(calls_in=calls_in)
    a.step()
    a.hear(START, activity=Activity.LAUNCHED)
    assert (a.run.outlook.urgent, a.step()) == (calls_in, [order])


def test_a_peer_that_is_behind_downloads_adopts_and_says_what_it_drops():
    a = Script()
    a.step(2)
    a.hear(LATER)
    assert (a.step(), a.mode, a.run.awaited) == ([e.StartDownload], CatchUp, Awaited.ALWAYS)
    assert (a.download(LATER), a.mode) == ([e.Adopt], Adopting)
    assert (a.ask(), a.mode, a.position.lineage) == ([e.Proceed], InStep, LATER)
    assert "It drops 24 samples" in a.said[0]


def test_ctrl_c_stops_a_download_and_the_next_step_begins_another():
    a = Script()
    a.hear(LATER)
    a.step()
    assert (a.send(e.Interrupted()), a.mode) == ([e.StopDownload], InStep)
    assert a.step() == [e.StartDownload]


def test_an_update_that_a_vanished_lineage_overwrote_is_given_up_aloud():
    a = Script()
    a.launch()
    assert a.commit(contribution(LATER)) == [e.Retreat]
    assert a.position.is_clean
    assert a.said == ["the peers that were ahead have gone, and 32 samples are lost"]


def test_a_checkpoint_is_loaded_only_once_no_round_is_under_way():
    a = Script(overlap=2)
    a.launch()
    a.position = Position.first(1)
    assert a.ask(Intent.RESET) == [e.Withdraw]
    assert (a.send(e.RoundFailed()), a.mode) == ([e.Proceed], Fresh)


def test_finish_sends_what_is_left_and_then_nobody_awaits_the_peer():
    a = Script()
    a.step(2)
    assert (a.ask(Intent.FINISH), a.ask(Intent.FINISH)) == ([e.Launch], [e.StartRound])
    assert (a.commit(), a.ask(Intent.FINISH)) == ([e.Land], [e.Proceed])
    assert (a.position.current.rest_step, a.position.is_clean, a.run.awaited) == (2, True, Awaited.RETIRED)


def test_a_lead_through_an_absurd_batch_size_is_hidden_from_the_others_and_refused():
    a = Script()
    a.position = dataclasses.replace(a.position, lineage=START.after(b"", Tally(1, 10**9), 1))
    a.hear(Lineage(START.root, b"honest", epoch=50, work=Tally(200, 1600)))
    assert (a.step(), a.run.note.lineage) == ([e.Fail], None)


def test_three_epochs_without_a_finite_update_end_the_run():
    a, ends = Script(), []
    for _ in range(3):
        a.launch()
        a.commit(norm=None)
        ends += a.ask()
    assert ends == [e.Proceed, e.Proceed, e.Fail]


def test_a_drifted_minority_downloads_at_most_once_in_so_many_epochs():
    a, repaired = Script(), []
    for _ in range(REPAIR_EPOCHS + 2):
        a.launch()
        a.commit(*[contribution(a.position.current, digest=b"right")] * 2, digest=b"wrong")
        a.hear(a.position.current, a.position.current)
        if a.ask() == [e.StartDownload]:
            repaired.append(a.position.epoch)
            assert (a.download(a.position.current), a.ask()) == ([e.Adopt], [e.Proceed])
    assert repaired == [1, 1 + REPAIR_EPOCHS]


def test_a_repair_in_a_later_epoch_of_an_undone_history_delays_none():
    def drift(epoch):
        a.position = dataclasses.replace(a.position, lineage=replace(LATER, epoch=epoch))
        a.hear()
        a.launch()
        a.commit(*[contribution(a.position.current, digest=b"right")] * 2, digest=b"wrong")
        a.hear(a.position.current, a.position.current)
        assert a.ask() == [e.StartDownload]
        assert (a.download(a.position.current), a.ask()) == ([e.Adopt], [e.Proceed])

    a = Script()
    drift(1000)
    drift(10)

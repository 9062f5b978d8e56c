"""A `CatchUp` by itself: what peer `a` hears and downloads goes in, and what it does comes out."""

import pytest
from msgspec.structs import replace

from p2pavg.run import events as e
from p2pavg.run.catch_up import (
    ANNOUNCE_SECONDS,
    FORMING_SECONDS,
    MAX_FRESH_STARTS,
    MAX_PAUSE,
    Arrived,
    CatchUp,
    Impossible,
    Pointless,
)
from p2pavg.run.lineage import Lineage, Tally
from p2pavg.run.messages import Activity, Advance, Contribution
from p2pavg.run.peers import Peer, Peers
from p2pavg.run.pending_round import PendingRound
from tests.run.values import LATER, START, B, C, arrival

TIMEOUT = 60
SECOND = LATER.after(b"second", Tally(8, 64), 1)
THIRD = SECOND.after(b"third", Tally(8, 64), 1)


def round_(parent, child):
    return e.Unapplied(Advance(parent.head, 0, child, 1.0), [f"the mean that gives epoch {child.epoch}"])


class Script:
    """Each method returns the kinds of the actions that follow, and leaves the outcome in `end`."""

    def __init__(self, own=START, target=LATER, among=None):
        self.own, self.now, self.others, self.end, self.actions = own, 0.0, Peers(), None, []
        self.pending = PendingRound(self.actions.append)
        self.catch_up = CatchUp(target, among, self.pending, self.actions.append, TIMEOUT, self.now)

    def advance(self):
        self.actions.clear()
        self.end = self.catch_up.advance(self.own, Contribution("a", self.own), self.others, self.now)
        return [type(each) for each in self.actions]

    def hear(self, *lineages, activity=Activity.TRAINING):
        peers = tuple(Peer(*pair, activity) for pair in zip((B, C), lineages, strict=False))
        self.others = Peers(peers, len(peers), complete=True)
        return self.advance()

    def commit(self, parent, child):
        self.pending.on_commit()
        self.catch_up.on_round(parent, round_(parent, child), self.now)
        return self.hear(child)

    def arrive(self, lineage, *held):
        self.catch_up.on_download(arrival(lineage, *held), self.now)
        return self.advance()

    def fail(self, why="it was reset"):
        self.catch_up.on_download(e.DownloadEnded(None, why), self.now)
        return self.advance()

    def wait(self):
        self.now = self.catch_up.deadline
        return self.advance()

    @property
    def holders(self):
        return self.catch_up.holders(self.others)


def test_one_download_from_those_on_the_lineage_is_enough():
    script = Script()
    assert script.hear(LATER, START) == [e.StartDownload]
    assert script.holders == [B]
    assert (script.advance(), script.end) == ([], None)
    script.arrive(LATER)
    assert isinstance(script.end, Arrived)
    assert (script.end.state.header.lineage, script.end.replay) == (LATER, [])


@pytest.mark.parametrize(("came", "held", "replayed"), [(LATER, 0, 2), (LATER, 1, 2), (SECOND, 0, 1), (THIRD, 0, 0)])
def test_the_means_of_attended_rounds_bring_any_snapshot_up_to_date_once(came, held, replayed):
    script, rounds = Script(), [round_(LATER, SECOND), round_(SECOND, THIRD)]
    assert script.hear(LATER, activity=Activity.LAUNCHED) == [e.StartDownload, e.StartRound]
    assert not script.pending.has_update
    assert script.commit(LATER, SECOND) == script.commit(SECOND, THIRD) == []
    script.hear(THIRD, LATER)
    assert script.holders == [B, C]
    script.arrive(came, *rounds[:held])
    assert script.end.replay == rounds[2 - replayed :]


def test_a_state_waits_for_the_round_that_is_under_way():
    script = Script()
    script.hear(LATER, activity=Activity.LAUNCHED)
    assert (script.arrive(LATER), script.end) == ([], None)
    script.commit(LATER, SECOND)
    assert script.end.replay == [round_(LATER, SECOND)]


@pytest.mark.parametrize("still_called", [True, False])
def test_a_peer_that_has_the_state_leaves_a_round_that_does_not_form(still_called):
    script = Script()
    script.hear(LATER, activity=Activity.LAUNCHED)
    script.arrive(LATER)
    assert (script.wait() if still_called else script.hear(LATER)) == [e.Withdraw]
    assert script.now == FORMING_SECONDS * still_called


def test_no_round_is_attended_whose_mean_would_not_fit():
    script = Script()
    script.catch_up.on_room(1)
    script.hear(LATER, activity=Activity.LAUNCHED)
    script.commit(LATER, SECOND)
    assert script.hear(SECOND, activity=Activity.LAUNCHED) == []


def test_a_round_that_goes_by_unattended_starts_the_download_again():
    script = Script()
    script.hear(LATER)
    assert script.hear(SECOND, LATER) == [e.Say, e.StopDownload, e.StartDownload]
    assert script.holders == [B]


def test_a_state_that_no_kept_mean_follows_is_dropped():
    script = Script(target=SECOND)
    script.hear(SECOND)
    assert (script.arrive(LATER), script.end) == ([], None)
    assert f"the state that came was of {LATER}" in script.catch_up.explain(script.others)
    assert script.wait() == [e.StartDownload]


def test_it_ends_when_the_holders_have_gone_but_not_while_their_download_runs():
    script = Script()
    script.hear(LATER)
    assert (script.hear(), script.end) == ([], None)
    script.fail()
    assert isinstance(script.end, Pointless)


def test_when_the_leaders_have_gone_it_turns_to_the_next_best():
    script = Script(target=SECOND)
    script.hear(LATER, SECOND)
    script.hear(LATER)
    script.fail()
    assert script.wait() == [e.StartDownload]
    assert script.holders == [B]


@pytest.mark.parametrize(("shares", "why"), [(True, "it was reset"), (False, "none of them shares its state")])
def test_failures_are_retried_ever_more_slowly_until_the_timeout(shares, why):
    script, pauses = Script(), []
    script.hear(replace(LATER, has_donor=shares))
    while script.end is None:
        script.fail()
        pauses.append(round(script.catch_up.deadline - script.now, 6))
        script.wait()
    assert pauses[:-1] == sorted(pauses[:-1])
    assert (pauses[0] < 0.1, max(pauses), script.now) == (True, MAX_PAUSE, TIMEOUT)
    assert isinstance(script.end, Impossible)
    assert f"no state within 60 s: {LATER} is held by {B}" in script.end.why
    assert why in script.end.why


def test_a_download_that_moved_gets_a_new_timeout_only_a_few_times():
    script, tries = Script(), 0
    script.hear(LATER)
    while script.end is None:
        tries += 1
        script.catch_up.on_bytes()
        script.now += 2 * TIMEOUT
        script.fail()
        if script.end is None:
            assert script.wait() == [e.StartDownload]
    assert (type(script.end), tries) == (Impossible, MAX_FRESH_STARTS + 1)


def test_nothing_is_taken_from_another_run():
    other = Lineage(b"other", b"head", 9, work=Tally(72, 576))
    script = Script(own=LATER, target=other)
    assert script.hear(other) == []
    assert "two different runs use this run_id" in script.end.why


def test_a_repair_takes_only_from_the_trusted_and_attends_nothing_before_bytes_come():
    script = Script(own=LATER, among=[C.peer_id])
    assert script.hear(LATER, LATER, activity=Activity.LAUNCHED) == [e.StartDownload]
    assert script.holders == [C]
    script.catch_up.on_bytes()
    assert script.advance() == [e.StartRound]


def test_a_repair_is_tried_once():
    script = Script(own=LATER, among=[B.peer_id])
    script.hear(LATER)
    assert script.fail() == []
    assert isinstance(script.end, Pointless)


@pytest.mark.parametrize("announces", [True, False])
def test_a_repair_waits_a_moment_for_the_trusted_to_land_the_round(announces):
    script = Script(own=LATER, among=[B.peer_id])
    assert (script.hear(START), script.end, script.catch_up.deadline) == ([], None, ANNOUNCE_SECONDS)
    if announces:
        assert script.hear(LATER) == [e.StartDownload]
    else:
        assert (script.wait(), type(script.end)) == ([], Pointless)


def test_stopping_ends_the_download_and_leaves_the_round():
    script = Script()
    script.hear(LATER, activity=Activity.LAUNCHED)
    script.actions.clear()
    script.catch_up.stop()
    assert script.actions == [e.StopDownload(), e.Withdraw()]

"""Each rule of blame that a story on the simulated network would reach only by luck."""

import math

import pytest

from p2pavg import Reason
from p2pavg.matchmaking import blame
from p2pavg.matchmaking.messages import CallerStatus, Plan, Round, Seat
from p2pavg.matchmaking.participant import Participant
from p2pavg.matchmaking.report import Phase
from p2pavg.matchmaking.standing import Witness
from p2pavg.net.link import Fault
from tests.matchmaking.standings import IDS, MIN_TIME, NOW, join, mark, member, named, standing

TIMEOUT = 15


def cut_off(*blamed):
    """Member 0, which was cut off in round 7."""
    excluded = tuple(named(index, "unresponsive") for index in blamed)
    return standing(0, join=join(comeback=(0, 1, 2, 3), excluded=excluded, aborted=7))


@pytest.mark.parametrize(("applied", "comeback", "blamed"), [(6, (0, 1, 2, 3), ["2", "3"]), (7, (), ["3"])])
def test_one_members_later_round_clears_all_its_live_members(applied, comeback, blamed):
    """Only 1 has been heard from since, and 3 is gone."""
    live = [cut_off(2, 3), standing(1, applied=mark(1, 2, 3, number=applied)), standing(2)]
    left = blame.without_old_blame(live[0], live).join
    assert (left.comeback, [each.name for each in left.excluded]) == (comeback, blamed)


@pytest.mark.parametrize(("applied", "offenders"), [(6, {IDS[0], IDS[3]}), (7, set())])
def test_nobody_sits_out_for_aborts_that_the_others_have_left_behind(applied, offenders):
    live = [cut_off(0, 3, 0, 3), standing(1, applied=mark(1, 2, number=applied)), standing(2), standing(3)]
    assert blame.repeat_offenders([blame.without_old_blame(live[0], live).join]) == offenders


@pytest.mark.parametrize(("aborts", "retrying", "refused"), [(1, True, []), (2, True, [1]), (2, False, [])])
def test_two_aborts_end_the_step_that_they_name(aborts, retrying, refused):
    accuser = standing(0, join=join(comeback=(0, 1), excluded=(named(1, "unreachable"),) * aborts))
    assert list(blame.unfit([accuser, standing(1, join=join(comeback=(0, 1) if retrying else ()))])) == refused


@pytest.mark.parametrize(("deadline", "final"), [(None, NOW + MIN_TIME), (NOW + 1, NOW + 1)])
def test_a_minority_is_refused_only_once_nobody_else_arrives(deadline, final):
    live = [standing(0, added=NOW), standing(1, join=join(deadline=deadline))]
    assert blame.mismatches_stand_at(live, {1: named(1, "schema_mismatch")}) == final
    assert blame.mismatches_stand_at(live, {0: named(0, "schema_mismatch")}) == math.inf  # it hasn't asked


def test_a_member_that_is_heard_but_never_enters_ends_the_round():
    """Without tensors there are no lanes, and so nobody to accuse it."""
    seats = tuple(Seat(member(index), 1, 1.0, b"") for index in range(2))
    round_ = Round(b"id", 1, None, seats, Plan((1, 1), 1, 1, near=False), ())
    participants = [Participant(index, "", lambda: None) for index in range(2)]
    for each in participants:
        each.begin(join())
    participants[0].on_message(round_)
    witnesses = {at: Witness(each.status(0, True, CallerStatus()), None) for at, each in enumerate(participants)}
    assert blame.culprits(round_, witnesses, 2 * TIMEOUT, TIMEOUT) == ()
    (culprit,) = blame.culprits(round_, witnesses, 2 * TIMEOUT + 1, TIMEOUT)
    assert (culprit.name, culprit.detail) == ("1", "it never entered the round")


@pytest.mark.parametrize(
    ("loss", "phase", "reason"),
    [
        (Reason.DISCONNECTED, Phase.MATCHMAKING, Reason.DISCONNECTED),
        (Reason.UNRESPONSIVE, Phase.MATCHMAKING, None),
        (Reason.UNRESPONSIVE, Phase.COMMIT, Reason.UNRESPONSIVE),
        (None, Phase.ALLREDUCE, Reason.UNRESPONSIVE),
    ],
)
def test_a_coordinator_is_named_unless_it_is_only_silent_between_rounds(loss, phase, reason):
    exclusion = blame.lost_coordinator(member(0), loss and Fault(loss, ""), phase)
    assert (exclusion and exclusion.reason) == reason


@pytest.mark.parametrize(
    ("failures", "owners"),
    [
        ([], [0, 1, 2]),
        ([(0, 1, 5)], [2]),
        ([(0, 1, 3), (2, 1, 7)], [0]),
        ([(0, 1, 3), (2, 0, 7)], [2]),
        ([(0, 1, 3), (1, 0, 3), (1, 2, 7), (2, 1, 7)], [0]),
    ],
)
def test_shares_go_to_those_whom_all_have_reached_and_whose_trouble_is_oldest(failures, owners):
    """A failure is from whom, to whom, and in which round."""
    lanes = [tuple((to, number) for start, to, number in failures if start == index) for index in range(3)]
    joins = [(member(index), join(unreachable=each)) for index, each in enumerate(lanes)]
    assert blame.least_troubled(joins, range(3)) == owners

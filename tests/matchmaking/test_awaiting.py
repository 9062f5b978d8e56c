"""Each rule of awaiting as a case, and properties of the decisions over seeded random standings."""

import math
import random

import pytest
from msgspec.structs import replace

from p2pavg.matchmaking.awaiting import ANSWER_SECONDS, Close, decide, review
from p2pavg.matchmaking.messages import Awaited, Join, RoundMark, Terms
from p2pavg.matchmaking.participant import check_bits, next_bits
from p2pavg.matchmaking.schema import Schema, SchemaEntry
from p2pavg.matchmaking.standing import Standing
from tests.matchmaking.standings import (
    IDS,
    MIN_TIME,
    NOW,
    SCHEMA,
    STRAGGLER,
    TERMS,
    join,
    mark,
    member,
    named,
    presence,
    standing,
)

LEASE = 95.0
WITH_IT, WITHOUT_IT = mark(0, 1, 2), mark(0, 1)  # the newest round, and member 2
BEHIND = presence(Awaited.AT_KEY, b"behind")
STARTING = {"schema": None, "added": NOW}
RETRYING = {"comeback": (0, 1)}
AFTER_A_LOSS = {"comeback": (0, 1, 2, 3), "excluded": (named(3, "disconnected"),)}
EXPECTING = {"terms": replace(TERMS, expected=3)}


def closing(live, *, has_bits=False):
    """After how many seconds a group closes if nothing happens, and that group."""
    now = NOW
    while now < math.inf:
        decision = decide([review(each, now, LEASE) for each in live], now, has_bits=has_bits, registered=len(live))
        if isinstance(decision, Close):
            return now - NOW, decision
        now = decision.until
    return math.inf, None


def pair(newest, asking=None, **fields):
    """Members 0 and 1, which have just joined."""
    return [standing(index, join=join(**asking or {}), applied=newest, **fields) for index in range(2)]


def gave_up(reason, **fields):
    return {"gave_up": named(2, reason), "resting": True, **fields}


AVERAGERS = {
    "of the newest round": (WITH_IT, {}, {}, STRAGGLER),
    "of the newest round, and silent": (WITH_IT, {}, {"silent": True}, STRAGGLER),
    "left behind": (WITHOUT_IT, {}, {}, MIN_TIME),
    "left behind, and silent": (WITHOUT_IT, {}, {"silent": True}, 0),
    "silent before the first round": (None, {}, {"silent": True}, 0),
    "left behind, with a scheduled time": (WITHOUT_IT, {"scheduled": NOW + 9}, {}, 9),
    "yet to answer": (WITHOUT_IT, {}, STARTING, ANSWER_SECONDS),
    "yet to answer, after a long wait for company": (None, {"triggered": 0.0}, STARTING, ANSWER_SECONDS),
    "expected": (None, EXPECTING, {}, STRAGGLER),
    "cancelled": (WITH_IT, {}, gave_up("cancelled"), 0),
    "cancelled, a round ago": (WITHOUT_IT, {}, gave_up("cancelled", passed_over=True), MIN_TIME),
    "cancelled, long ago": (WITH_IT, {}, gave_up("cancelled", arrived=NOW - LEASE), STRAGGLER),
    "timed out": (WITH_IT, {}, gave_up("straggler"), STRAGGLER),
    "joined, and fading": (WITHOUT_IT, {}, {"join": join(), "fading": True}, MIN_TIME),
    "in the aborted round": (WITHOUT_IT, {"comeback": (0, 1, 2)}, {}, STRAGGLER),
    "in the aborted round, and silent": (WITH_IT, AFTER_A_LOSS, {"silent": True}, 0),
    "in a round that a handover aborted, and silent": (WITH_IT, {"comeback": (0, 1, 2)}, {"silent": True}, STRAGGLER),
    "in the aborted round, and gave up": (WITH_IT, {"comeback": (0, 1, 2)}, gave_up("cancelled"), 0),
    "not in the aborted round": (WITH_IT, RETRYING, {}, 0),
    "not in the aborted round, and new": (WITHOUT_IT, RETRYING, STARTING, 0),
    "not in the aborted round, and without its trigger": (WITHOUT_IT, RETRYING, {"join": join(triggered=None)}, 0),
    "not in an aborted round of which one is left": (WITH_IT, {"comeback": (0, 7)}, {}, STRAGGLER),
    "named": (WITH_IT, {"comeback": (0, 1, 2), "excluded": (named(2, "unresponsive"),)}, {}, 0),
    "at a failed lane": (WITH_IT, {"comeback": (0, 1, 2), "excluded": (named(2, "unreachable"),)}, {}, STRAGGLER),
    "at two": (WITH_IT, {"comeback": (0, 1, 2), "excluded": (named(2, "unreachable"),) * 2}, {}, 0),
    "without its trigger": (WITHOUT_IT, {}, {"join": join(triggered=None)}, STRAGGLER),
    "without its trigger again": (WITHOUT_IT, {}, {"join": join(triggered=None), "passed_over": True}, MIN_TIME),
    "in a round": (WITH_IT, {}, {"busy": True}, math.inf),
}


@pytest.mark.parametrize(("newest", "asking", "absent", "seconds"), AVERAGERS.values(), ids=AVERAGERS)
def test_how_long_an_averager_is_awaited(newest, asking, absent, seconds):
    assert closing([*pair(newest, asking), standing(2, **absent)])[0] == seconds


TRAINERS = {
    "with the leading key": (WITHOUT_IT, {}, {"presence": presence(Awaited.AT_KEY)}, STRAGGLER),
    "benched": (WITHOUT_IT, {}, {"presence": BEHIND}, 0),
    "yet to announce the newest round's key": (WITH_IT, {}, {"presence": BEHIND}, STRAGGLER),
    "with another key before the first round": (None, {}, {"presence": BEHIND}, STRAGGLER),
    "catching up": (WITHOUT_IT, {}, {"presence": presence(Awaited.ALWAYS, b"behind")}, STRAGGLER),
    "frozen while it caught up": (WITHOUT_IT, {}, {"presence": presence(Awaited.ALWAYS, b""), "silent": True}, 0),
    "frozen, and ahead": (WITHOUT_IT, {}, {"presence": presence(Awaited.AT_KEY, b"more"), "silent": True}, 0),
    "yet to step": (WITHOUT_IT, {}, {"presence": presence(Awaited.BRIEFLY)}, MIN_TIME),
    "yet to step in a new run": (None, {}, {"presence": presence(Awaited.BRIEFLY)}, ANSWER_SECONDS),
    "yet to step, and expected": (None, EXPECTING, {"presence": presence(Awaited.BRIEFLY)}, STRAGGLER),
    "finished, a round ago": (WITHOUT_IT, {}, {"presence": presence(Awaited.RETIRED)}, 0),
    "yet to step, or to download": (WITHOUT_IT, {}, {"presence": presence(Awaited.BRIEFLY, b""), "added": NOW}, 0),
    "starting": (WITHOUT_IT, {}, {"added": NOW}, 0),
    "starting in a new run": (None, {}, {"added": NOW}, ANSWER_SECONDS),
    "turning to this coordinator": (WITH_IT, {}, {}, STRAGGLER),
}


@pytest.mark.parametrize(("newest", "asking", "absent", "seconds"), TRAINERS.values(), ids=TRAINERS)
def test_how_long_a_trainer_is_awaited(newest, asking, absent, seconds):
    waited, group = closing([*pair(newest, asking, presence=presence(Awaited.AT_KEY)), standing(2, **absent)])
    assert waited == seconds
    assert len(group.absent) == (seconds > 0)  # one that wasn't awaited was named before


@pytest.mark.parametrize("asking", [{}, RETRYING])
def test_a_trainer_that_has_just_finished_is_not_awaited_and_has_left(asking):
    finished = standing(2, presence=presence(Awaited.RETIRED), applied=WITH_IT)
    waited, group = closing([*pair(WITH_IT, asking, presence=presence(Awaited.AT_KEY)), finished])
    assert (waited, [each.reason for each in group.absent]) == (0, ["left"])


def test_one_that_has_long_been_silent_is_not_named_again():
    for newest, names in ((WITH_IT, ["2"]), (WITHOUT_IT, [])):
        assert [each.name for each in closing([*pair(newest), standing(2, silent=True)])[1].absent] == names


def test_those_who_come_together_after_a_long_wait_get_in_together():
    first = standing(0, join=join(NOW - 2 * STRAGGLER), applied=WITH_IT)
    assert closing([first, standing(1, join=join(), applied=WITH_IT), standing(2, applied=WITH_IT)])[0] == MIN_TIME


@pytest.mark.parametrize(("waited", "seconds"), [(0, MIN_TIME), (STRAGGLER - 1, 1), (STRAGGLER, 0)])
def test_newcomers_prolong_a_wait_only_so_far(waited, seconds):
    assert closing([*pair(WITHOUT_IT, {"at": NOW - waited}), standing(2, added=NOW, join=join())])[0] == seconds


def test_a_newcomer_has_its_time_to_step_however_long_the_others_have_waited():
    assert closing([*pair(WITHOUT_IT, {"at": NOW - STRAGGLER}), standing(2, added=NOW)])[0] == MIN_TIME


def test_trainers_that_ask_for_several_groups_do_not_break_their_coordinator():
    """No optimizer does, but a join is another peer's input."""
    behind = pair(WITHOUT_IT, {"terms": replace(TERMS, target_size=3)}, presence=BEHIND)
    leading = [standing(index, presence=presence(Awaited.NEVER)) for index in (2, 3)]
    assert len(closing([*behind, *leading])[1].members) == 2


def test_with_group_bits_a_group_that_isnt_full_waits_for_those_on_other_keys():
    assert [closing(pair(WITHOUT_IT), has_bits=bits)[0] for bits in (False, True)] == [0, MIN_TIME]
    assert closing(pair(WITHOUT_IT, RETRYING), has_bits=True)[0] == 0


def random_standings(rng):
    count = rng.randint(1, len(IDS))
    minimum = rng.randint(1, 3)
    terms = Terms(rng.choice([None, minimum, minimum + 2]), minimum, 5.0, 60.0, None, 60.0)
    marks = [None, *(RoundMark(bytes([n]), n, dict.fromkeys(rng.sample(range(8), 4), 0)) for n in (1, 2))]
    live = []
    for index in range(count):
        each = Standing(
            member(index, dialable=rng.random() < 0.7), rng.uniform(0, 10), SCHEMA, applied=rng.choice(marks)
        )
        if not index or rng.random() < 0.7:
            each.arrived = since = rng.uniform(0, 10)
            triggered, deadline = rng.choice([since, since, None]), rng.choice([None, since + 20])
            each.join = Join(terms, b"", since, deadline, triggered=triggered)
        else:
            each.busy, each.silent = rng.random() < 0.1, rng.random() < 0.2
        live.append(each)
    return live, terms


@pytest.mark.parametrize("seed", range(4))
def test_a_group_meets_its_terms_and_a_wait_ends_when_it_says(seed):
    rng, closed = random.Random(seed), 0
    for _ in range(500):
        (live, terms), now, has_bits = random_standings(rng), 10.0, rng.random() < 0.2
        for _ in range(20):
            decision = decide(live, now, has_bits=has_bits, registered=len(live))
            if isinstance(decision, Close) or decision.until == math.inf:
                break
            assert decision.reason
            assert decision.until > now
            now = decision.until
        else:
            pytest.fail("the wait keeps moving")
        if isinstance(decision, Close):
            closed += 1
            members = decision.members
            assert now <= 10 + 2 * terms.straggler_timeout
            assert terms.min_size <= len(members) <= (terms.target_size or math.inf)
            assert all(each.triggered for each in members)
            assert len(members) == 1 or any(each.member.serves for each in members)
            if decision.previous:
                assert any(each.applied == decision.previous for each in members)
                names = {each.peer_id for each in decision.absent}
                assert all(e in members or e.silent or e.peer_id in names for e in live)
    assert closed > 100


def test_a_mismatch_names_the_first_tensor_that_differs_and_both_sides():
    ours = Schema.of(
        [SchemaEntry("size", "1"), SchemaEntry("tensor 0", "a"), SchemaEntry("tensor 1", "b", "tensor 1 (bias)")]
    )
    theirs = Schema.of([SchemaEntry("size", "2"), SchemaEntry("tensor 0", "a"), SchemaEntry("tensor 1", "c")])
    assert ours.first_difference("x", theirs, "y") == "tensor 1 (bias) is b on x but c on y"
    assert (
        Schema.of([SchemaEntry("tensor 0", "a", "one name")]).digest
        == Schema.of([SchemaEntry("tensor 0", "a", "other")]).digest
    )


def test_group_bits_keep_their_length_and_part_a_group():
    assert [next_bits("0110", index, 4) for index in range(4)] == ["1000", "1001", "1010", "1011"]
    assert next_bits("", 3, 4) == ""
    with pytest.raises(ValueError, match="zeros and ones"):
        check_bits("012")

"""Properties of the pure decisions, over seeded random standings."""

import math
import random

import pytest

from p2pavg.matchmaking.awaiting import Close, decide
from p2pavg.matchmaking.messages import Join, Member, RoundMark, Terms
from p2pavg.matchmaking.participant import check_bits, next_bits
from p2pavg.matchmaking.schema import Schema, SchemaEntry
from p2pavg.matchmaking.standing import Standing
from p2pavg.net.address import Address
from p2pavg.net.identity import Identity
from p2pavg.net.wire import Contact

IDS = [Identity(bytes([index]) * 32).peer_id for index in range(8)]
SCHEMA = Schema.of([])


def random_standings(rng):
    count = rng.randint(1, len(IDS))
    minimum = rng.randint(1, 3)
    terms = Terms(rng.choice([None, minimum, minimum + 2]), minimum, 5.0, 60.0, None)
    marks = [None, *(RoundMark(bytes([n]), n, dict.fromkeys(rng.sample(range(8), 4), 0)) for n in (1, 2))]
    live = []
    for index in range(count):
        addresses = (Address.of("127.0.0.1", 1),) if rng.random() < 0.7 else ()
        member = Member(Contact(IDS[index], 0, str(index), addresses), index, 0.0, client_mode=False)
        standing = Standing(member, rng.uniform(0, 10), SCHEMA, applied=rng.choice(marks))
        if not index or rng.random() < 0.7:
            standing.arrived = since = rng.uniform(0, 10)
            triggered, deadline = rng.choice([since, since, None]), rng.choice([None, since + 20])
            standing.join = Join(terms, b"", since, deadline, triggered=triggered)
        else:
            standing.busy, standing.silent = rng.random() < 0.1, rng.random() < 0.2
        live.append(standing)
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
                named = {each.peer_id for each in decision.absent}
                assert all(e in members or e.silent or e.member.contact.peer_id in named for e in live)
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

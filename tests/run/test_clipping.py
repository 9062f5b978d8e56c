"""How much of its weight an update keeps."""

import random

import pytest

from p2pavg.run.clipping import Claim, find_cuts, next_ban
from p2pavg.run.lineage import Tally
from p2pavg.run.messages import Signs


def claim(norm=1.0, steps=4, batch=16, values=2**62, **signs):
    return Claim(norm, Tally(steps, steps * batch), Signs(values, **signs))


def factors(*claims):
    cuts = find_cuts(dict(enumerate(claims)))
    return [cuts[at].factor if at in cuts else 1 for at in range(len(claims))]


@pytest.mark.parametrize(
    ("odd", "factor"),
    [
        (claim(1.5), 1),
        (claim(3), 1 / 4),
        (claim(3, steps=8), 1),
        (claim(3, batch=4), 1),
        (claim(3, values=32), 1),
        (claim(3, steps=2, batch=64), 1 / 4),
        (claim(2.5, response=0.3), 1),
        (claim(5, response=0.3), 1 / 4),
        (claim(3, response=0.3, agreement=0.5), 1 / 4),
        (claim(4, response=0.3, agreement=-0.5), 1),
        (claim(4, response=0.3, agreement=-0.5, peak=2), 1),
        (claim(4, response=0.3, agreement=-0.5, peak=1.9), 0),
        (claim(3, agreement=-0.9), 1 / 4),
        (claim(3, response=0, agreement=-0.2), 0),
        (claim(1.5, response=-0.9, agreement=-0.9, ban=1), 1),
        (claim(1, response=0, ban=2), 0),
        (claim(3, response=0, agreement=0), 1 / 4),
        (claim(3, response=0, agreement=0.5, ban=1), 0),
        (claim(2, response=0.2, agreement=-0.9, ban=5), 1),
    ],
)
def test_beside_three_usual_updates(odd, factor):
    assert factors(claim(), claim(), claim(), odd) == [1, 1, 1, pytest.approx(factor)]


def test_a_ban_lasts_an_epoch_from_the_last_large_update():
    signs, found = {"response": 0, "agreement": -0.5, "ban": 0}, []
    for norm in (1, 3, 1, 3, 1, 1, 1, 1):
        cut = find_cuts({0: claim(), 1: claim(), 2: claim(norm, **signs)}).get(2)
        signs["ban"] = next_ban(cut, signs["ban"], fragments=3)
        found.append(cut.factor if cut else 1)
    assert found == [1, 0, 0, 0, 0, 0, 1, 1]


def test_bans_dont_hold_against_a_majority():
    banned = claim(response=0, ban=3)
    assert [factors(claim(), other, banned) for other in (claim(), banned)] == [[1, 1, 0], [1, 1, 1]]


def test_two_updates_have_no_majority():
    assert factors(claim(), claim(10, response=-1, agreement=-1)) == [1, 1]


def test_a_veteran_is_not_large_beside_joiners_with_one_step():
    assert factors(claim(0.1, steps=1), claim(0.1, steps=1), claim(3, steps=50)) == [1, 1, 1]


def test_at_least_half_count_in_full_whatever_is_declared():
    rng = random.Random(0)
    for _ in range(500):
        signs = {"agreement": rng.uniform(-1, 1), "response": rng.uniform(-1, 1), "ban": rng.choice([0, 1])}
        sizes = [(10 ** rng.uniform(-320, 308), rng.choice([1, 7, 2**31]), rng.choice([1, 2**31])) for _ in range(9)]
        found = factors(*(claim(*each, **signs) for each in sizes[: rng.randint(1, 9)]))
        assert all(0 <= each <= 1 for each in found)
        assert 2 * found.count(1) >= len(found)

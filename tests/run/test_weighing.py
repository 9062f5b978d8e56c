"""What a round means, from what its members sent."""

import random

import pytest
from msgspec.structs import replace

from p2pavg.errors import Reason
from p2pavg.matchmaking.report import ExchangeError
from p2pavg.net import wire
from p2pavg.net.access.key import NO_KEY
from p2pavg.run import masks
from p2pavg.run.lineage import Tally
from p2pavg.run.messages import Contribution, Signs, Update
from p2pavg.run.weighing import Weighing, read_contributions
from tests.run.values import LATER, START, A, B, C, contribution


def weigh(*contributions):
    return Weighing(dict(zip((A.peer_id, B.peer_id, C.peer_id), contributions, strict=False)))


def left_out(weighing):
    return {each.peer_id: each.reason for each in weighing.unweighted}


def test_a_round_belongs_to_the_leading_lineage_even_if_most_are_on_another():
    weighing = weigh(contribution(START), contribution(LATER), contribution(START))
    assert (weighing.parent, list(weighing.counted)) == (LATER, [B.peer_id])
    assert left_out(weighing) == {A.peer_id: Reason.STALE, C.peer_id: Reason.STALE}


def test_the_next_lineage_has_only_the_work_that_counted():
    advance = weigh(contribution(norm=2), contribution(norm=None), contribution(norm=3)).advance("round", 1)
    assert (advance.parent, advance.norm, advance.child.epoch, advance.child.work) == (START.head, 2, 1, Tally(8, 64))


@pytest.mark.parametrize(("recent", "usual"), [(0, 1), (3, 3), (9, 5)])
def test_the_larger_of_two_updates_keeps_the_usual_norm_up_but_never_raises_it(recent, usual):
    assert weigh(contribution(norm=1, recent_norm=recent), contribution(norm=5)).advance("round", 1).norm == usual


@pytest.mark.parametrize(("steps", "top"), [(100, 0.9), (16, 0.9), (4, 0.45)])
def test_the_momentum_is_that_of_the_weights_after_clipping_and_less_for_few_steps(steps, top):
    weighing = weigh(*(replace(contribution(steps=steps), update=Update(n, signs=Signs(10**9))) for n in (1, 1, 3)))
    assert [weighing.share(each.peer_id) for each in (A, B, C)] == pytest.approx([4 / 9, 4 / 9, 1 / 9])
    assert weighing.advance("round", 1).momentum == pytest.approx(top * (1 - 33 / 81) / 6)


def test_a_round_in_which_nothing_counted_has_no_mean_but_moves_on():
    advance = weigh(contribution(norm=None)).advance("round", 1)
    assert (advance.norm, advance.child.samples, advance.child.rounds) == (None, 0, 1)


def test_auxiliary_peers_alone_have_no_round():
    assert weigh(Contribution("a", None), Contribution("b", None)).advance("round", 1) is None


@pytest.mark.parametrize(
    ("odd", "counts"),
    [
        ({"norm": 20}, True),
        ({"norm": 21}, False),
        ({"norm": 40, "steps": 8}, True),
        ({"norm": 41, "steps": 8}, False),
        ({"norm": 100, "recent_norm": 5}, True),
        ({"norm": 21, "max_ratio": None}, False),
        ({"norm": 3, "max_ratio": 2}, False),
    ],
)
def test_an_update_is_wild_only_beyond_every_measure_and_the_strictest_ratio_holds(odd, counts):
    weighing = weigh(contribution(), contribution(), contribution(**odd))
    assert left_out(weighing) == ({} if counts else {C.peer_id: Reason.NON_FINITE})


def test_a_wild_update_with_no_other_counts_and_is_reported():
    weighing = weigh(contribution(norm=100, recent_norm=1))
    assert (list(weighing.counted), weighing.wild_but_alone()) == ([A.peer_id], {A.peer_id: 100})


def test_the_run_comes_to_rest_only_where_all_finish_at_one_step():
    def rest_step(*steps):
        return weigh(*(contribution(rest_step=each) for each in steps)).advance("round", 1).child.rest_step

    assert [rest_step(3, 3), rest_step(3, None), rest_step(3, 2)] == [3, 0, 0]


def test_a_parameter_is_unused_only_if_no_counted_peer_used_it():
    def without(norm, *indices):
        return replace(contribution(), update=Update(norm, unused=masks.of(indices)))

    advance = weigh(without(1, 0, 9), without(1, 9, 12), without(None)).advance("round", 1)
    assert advance.unused == masks.of([9])


def test_peers_that_doubt_their_parameters_have_no_vote_on_the_runs_bits():
    doubters = [contribution(digest=b"wrong", doubtful=True)] * 2
    assert weigh(*doubters, contribution(digest=b"right")).camps()[0] == [C.peer_id]


def test_every_member_comes_to_the_same_whatever_order_it_hears_them_in():
    rng = random.Random(0)
    for _ in range(200):
        items = [
            (each.peer_id, contribution(rng.choice([START, LATER]), rng.choice([None, 1, 2, 99]), digest=bytes([mark])))
            for each, mark in zip((A, B, C), rng.choices(range(2), k=3), strict=True)
        ]
        one, other = Weighing(dict(items)), Weighing(dict(rng.sample(items, 3)))
        assert one.advance("round", 2) == other.advance("round", 2)
        assert (one.unweighted, one.camps()) == (other.unweighted, other.camps())


@pytest.mark.parametrize("data", [None, b"\xc1", wire.encode(contribution(replace(START, fragment=2)))])
def test_a_member_whose_data_is_no_optimizers_is_named(data):
    with pytest.raises(ExchangeError) as caught:
        read_contributions({A.peer_id: wire.encode(contribution()), B.peer_id: data}, 2, NO_KEY, "run", lambda _: None)
    assert (caught.value.exclusion.peer_id, caught.value.exclusion.reason) == (B.peer_id, Reason.SCHEMA_MISMATCH)

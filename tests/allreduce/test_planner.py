"""Properties of the coordinator's plan, and of what members derive from it."""

import itertools
import random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from p2pavg.allreduce import planner
from p2pavg.allreduce.meter import ROUNDS_KEPT, Bandwidth
from p2pavg.allreduce.transfer import BUFFER_BYTES, CIPHER_BUFFERS, choose_sizes, cut_strips
from p2pavg.matchmaking.messages import MAX_MEMBERS, Capacity, Paths, Plan
from p2pavg.net import wire

MBIT = 1e6 / 8
quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def plan(capacities, clients=()):
    return planner.plan_round(
        [
            (
                SimpleNamespace(
                    mailbox=index, seniority=index, serves=index not in clients, contact=SimpleNamespace(dialable=True)
                ),
                SimpleNamespace(capacity=each, unreachable=(), paths=Paths()),
            )
            for index, each in enumerate(capacities)
        ]
    )


def measured(*mbit, size=25_000_000, rtt=0.001):
    return [Capacity(rate * MBIT, rtt=rtt, size=size) for rate in mbit]


def fractions(plan_):
    return [part / sum(plan_.parts) for part in plan_.parts]


def time_of(capacities, shares):
    return planner.slowest_time(capacities, [each.bandwidth for each in capacities], shares)


wild = st.floats(min_value=0, max_value=1e300)
any_capacity = st.builds(
    Capacity, st.none() | wild, st.booleans(), st.booleans(), st.none() | wild, st.integers(0, 2**62)
)


@quick
@given(st.lists(any_capacity, min_size=1, max_size=12), st.sets(st.integers(1, 11)))
def test_any_claims_give_a_valid_plan_in_which_clients_own_nothing(capacities, clients):
    made = plan(capacities, clients)
    assert wire.decode(wire.encode(made), Plan) == made
    assert len(made.parts) == len(capacities)
    assert sum(made.parts) == pytest.approx(planner.PARTS, rel=1e-3)
    assert not any(part for index, part in enumerate(made.parts) if index in clients)


@quick
@given(st.lists(st.tuples(st.floats(1e5, 1e10), st.booleans()), min_size=2, max_size=8), st.integers())
def test_no_other_shares_beat_those_from_declared_rates(members, seed):
    capacities = [Capacity(speed, True, auxiliary, size=10**9) for speed, auxiliary in members]
    capacities += [Capacity(1e8, True, size=10**9)] * 3
    ours, rng = fractions(plan(capacities)), random.Random(seed)
    for step in (1, 0.1, 0.01) * 10:
        other = [share + step * rng.random() ** 4 for share in ours]
        assert time_of(capacities, ours) <= 1.01 * time_of(capacities, [share / sum(other) for share in other])


@quick
@given(st.lists(st.floats(1, 1e4), min_size=3, max_size=20))
def test_shares_from_measured_rates_are_near_the_best_and_rise_with_the_rate(rates):
    capacities = measured(*sorted(rates), size=10**11)
    ours = fractions(plan(capacities))
    best = planner.balance(capacities, [each.bandwidth for each in capacities], range(len(rates)))
    assert time_of(capacities, ours) <= 1.01 * planner.SLACK**2 * time_of(capacities, best)
    assert ours == sorted(ours)


@quick
@given(st.lists(st.floats(0.96, 1.04), min_size=2, max_size=16), st.lists(st.floats(150, 450), min_size=3, max_size=3))
def test_noise_in_measured_rates_changes_no_share(noise, fast):
    assert len(set(plan(measured(*(200 * each for each in noise))).parts)) == 1
    assert fractions(plan(measured(*fast, 50))) == [1 / 3, 1 / 3, 1 / 3, 0]


def test_members_that_lost_their_shares_in_one_bad_round_win_them_back_from_their_pace_alone():
    rates = [200, 40, 40, 40]
    for _ in range(20):
        shares = fractions(plan(measured(*rates)))
        rates = [200 * (1 + 2 * share) / (1 + 2 * max(shares)) for share in shares]
    assert shares == [0.25] * 4


def test_a_small_payload_has_few_owners_who_are_fast_and_old_and_do_not_coordinate():
    def owners(capacities):
        return [index for index, part in enumerate(plan(capacities).parts) if part]

    assert owners(measured(*[10] * 256, size=36)) == [1, 2, 3, 4]
    assert owners(measured(*[10] * 4, size=36)) == [0, 1, 2, 3]
    assert owners(measured(*[10] * 256, size=1 << 20)) == [*range(256)]
    assert owners(measured(*[1] * 128, *[100] * 128, size=1 << 16)) == [*range(128, 192)]


def test_frames_grow_with_the_link():
    sizes = [plan(measured(rate, rate, rate)).frame_bytes for rate in (0.1, 100, 300, 100_000)]
    assert sizes == sorted(set(sizes))
    assert (sizes[0], sizes[-1]) == (planner.SMALLEST_FRAME, planner.LARGEST_FRAME)
    assert plan(measured(150, 150, size=10**6)).frame_bytes == planner.LARGEST_FRAME


def test_lanes_that_loss_holds_back_are_not_taken_for_a_slow_link():
    rtt, window, rate = 0.08, 56_000, 10 * MBIT  # the window of CUBIC at a loss of 0.1%
    for _ in range(5):
        lanes = plan([Capacity(rate, rtt=rtt, size=25_000_000, yields_to_loss=True)] * 3).lanes
        rate = 2 * lanes * window / rtt
    assert lanes == planner.LANES_A_MEMBER // 2


def test_a_first_round_has_several_lanes_and_too_few_in_all_to_choke_a_narrow_uplink():
    new = Capacity(rtt=0.1, size=10**7, is_new=True)
    assert [plan([new] * members).lanes for members in (2, 3, 4, 8)] == [8, 4, 3, 1]


def test_only_links_that_are_long_and_fast_get_several_lanes():
    assert plan(measured(300, 300, rtt=0.1, size=10**9)).lanes == 4
    assert plan(measured(10_000, 10_000, rtt=0.1, size=10**9)).lanes == planner.MOST_BBR_LANES
    assert plan(measured(1000, 1000, rtt=0.001)).lanes == 1
    assert plan(measured(10, 10, rtt=0.1)).lanes == 1
    assert plan(measured(1000, 1000, rtt=0.1, size=100_000)).lanes == 1
    assert plan(measured(*[1000] * 32, rtt=0.1)).lanes == 1
    assert [plan(measured(100, 100, rtt=rtt)).near for rtt in (None, 0.001, 0.1)] == [False, True, False]


@quick
@given(st.lists(st.integers(0, 1000), min_size=1, max_size=9).filter(any), st.integers(1, 4), st.data())
def test_strips_cover_every_chunk_once_in_batches_that_fit_a_frame(parts, lanes, data):
    offsets = [0, *itertools.accumulate(data.draw(st.lists(st.integers(1, 500), max_size=60)))]
    frame = data.draw(st.integers(1, 2000))
    strips = cut_strips(Plan(tuple(parts), frame, lanes, False), offsets, frame)
    batches = [batch for strip in strips for batch in itertools.pairwise(strip.cuts)]
    assert [chunk for batch in batches for chunk in range(*batch)] == list(range(len(offsets) - 1))
    assert all(offsets[stop] - offsets[start] <= frame or stop == start + 1 for start, stop in batches)
    assert all(parts[strip.owner] for strip in strips)


@pytest.mark.parametrize("rtt", [0.001, 0.2])
@pytest.mark.parametrize("members", [2, 3, 4, 16, 100, 500, MAX_MEMBERS])
def test_buffers_stay_within_their_budget_in_a_group_of_any_size(members, rtt):
    made, largest_chunk = plan(measured(*[100_000] * members, size=10**10, rtt=rtt)), 32 << 10
    frame, window = choose_sizes(made)
    total = (members - 1) * made.lanes * (CIPHER_BUFFERS * frame + max(window, largest_chunk))
    assert total <= (BUFFER_BYTES if members <= 100 else 56 << 20)


def test_the_estimate_ignores_a_bad_round_and_small_changes_but_follows_a_lasting_one():
    bandwidth = Bandwidth()
    bandwidth.record(0, 0)
    assert bandwidth.estimate is None
    for up, down in [(100, 500), (10, 10), (102, 500), (0, 400), (97, 500)]:
        bandwidth.record(up, down)
        assert bandwidth.estimate == 100
    for _ in range(ROUNDS_KEPT):
        bandwidth.record(100, 30)
    assert bandwidth.estimate == 30

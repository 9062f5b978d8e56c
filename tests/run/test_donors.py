"""Which lineage a reader takes, what a state says of itself, and which holders donate."""

import math
from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from p2pavg.errors import ProtocolError
from p2pavg.net import values, wire
from p2pavg.net.identity import Identity
from p2pavg.net.wire import Contact
from p2pavg.run.header import Header, read_header
from p2pavg.run.lineage import Tally
from p2pavg.run.messages import Activity, Gauge
from p2pavg.run.peers import Peer, Peers
from p2pavg.run.reader import find_leaders, make_offer, read_offer
from p2pavg.state.choice import MAX_FAILURES, Candidate, Distance, choose, wait_after
from p2pavg.state.messages import Offer
from p2pavg.state.snapshot import Layout, Manifest
from tests.run.values import LATER, START, A, B, C

ALONE = Peers(complete=True)


def candidate(name, priority=0.0, load=0, distance=Distance.DIRECT):
    return Candidate(Contact(Identity(name.encode() * 32).peer_id, 1, name, ()), Offer(priority, load=load), distance)


def donors(*candidates, seed=0, **failures):
    """Their names in order, and the load above which the first declines."""
    counts = Counter({candidate(name).contact.peer_id: count for name, count in failures.items()})
    choice = choose(candidates, counts, Random(seed))
    return choice and ("".join(each.contact.name for each in [choice.first, *choice.helpers]), choice.max_load)


def test_only_the_highest_priority_donates_however_busy_or_far():
    best = candidate("a", -1.0, load=9, distance=Distance.RELAYED)
    assert donors(best, candidate("b", -2.0), candidate("c", None)) == ("a", None)


def test_nobody_donates_who_offers_nothing_or_is_given_up():
    assert donors() is None
    assert donors(candidate("a", None), candidate("b"), b=MAX_FAILURES) is None
    assert donors(candidate("a", 1.0), candidate("b"), a=MAX_FAILURES - 1) == ("a", None)
    assert donors(candidate("a", 1.0), candidate("b"), a=MAX_FAILURES) == ("b", None)


def test_the_three_least_busy_donate_and_the_first_declines_above_the_seconds_load():
    assert donors(*(candidate(name, load=load) for name, load in zip("abcd", (7, 2, 5, 3), strict=True))) == ("bdc", 3)


def test_failures_count_before_distance_and_distance_before_load():
    near, far = candidate("a", load=9), candidate("b", distance=Distance.RELAYED)
    assert donors(near, far) == ("a", None)
    assert donors(near, far, a=1) == ("ba", None)
    assert donors(far, candidate("c", load=1, distance=Distance.RELAYED)) == ("bc", 1)
    assert donors(near, far, candidate("c", load=99, distance=Distance.OWN)) == ("c", None)


def test_chance_decides_among_equals_and_the_order_of_their_answers_does_not():
    equals = [candidate(name) for name in "abc"]
    assert {donors(*equals, seed=seed)[0][0] for seed in range(20)} == set("abc")
    assert all(donors(*equals, seed=seed) == donors(*reversed(equals), seed=seed) for seed in range(20))


def test_the_silent_are_awaited_while_they_could_be_better():
    assert wait_after(Offer(0.0), 0.5, by_priority=False) == 0.5
    assert wait_after(Offer(), 0.5, by_priority=False) == wait_after(Offer(0.0), 0.5, by_priority=True) == math.inf


def beside(lineage):
    return Peers((Peer(C, lineage, Activity.TRAINING, Gauge()),), 1, complete=True)


@pytest.mark.parametrize(
    ("landed", "announced"), [(None, LATER), (LATER, None), (LATER, replace(LATER, has_donor=False))]
)
def test_a_trainer_offers_nothing_while_it_loads_disowns_or_withholds_its_state(landed, announced):
    assert make_offer(landed, announced, ALONE).priority is None


@pytest.mark.parametrize("others", [beside(LATER), Peers(complete=False)])
def test_a_trainer_that_may_be_behind_serves_joiners_but_no_reader(others):
    offer = make_offer(START, START, others)
    assert (offer.priority, read_offer(offer)) == (0, "it is behind the others")
    assert find_leaders({A: offer}) == {}


def test_a_trainer_that_holds_the_last_round_is_not_behind_and_serves_what_has_landed():
    assert read_offer(make_offer(START, LATER, beside(LATER))) == START


def test_a_reader_takes_the_leading_lineage_from_all_who_hold_it():
    def leaders(*lineages):
        return find_leaders(dict(zip((A, B, C), (make_offer(each, each, ALONE) for each in lineages), strict=True)))

    assert leaders(LATER, START, LATER) == {A: LATER, C: LATER}
    long, absurd = replace(LATER, epoch=100), START.after(b"absurd", Tally(1, 10**9), 1)
    assert leaders(absurd, long, START) == {B: long}


def test_an_averager_under_the_runs_name_is_not_read():
    assert read_offer(Offer(3.0)) == "it is not an optimizer"


HEADER = Header(LATER, ((1.0,),), None, (), 2, ("weight", "bias"), b"", False)


def manifest(metadata, tensors=2):
    return Manifest(b"", values.pack(metadata), (Layout("float32", (1,), "none", 4),) * tensors)


def test_a_header_is_read_from_the_manifest_alone():
    assert read_header(manifest((wire.encode(HEADER), "the optimizer's state"))) == HEADER


@pytest.mark.parametrize(
    ("given", "why"),
    [
        (manifest({"epoch": 1}), "not an optimizer's"),
        (manifest((b"\x01",)), "malformed"),
        (manifest((wire.encode(HEADER),), tensors=1), "lacks some of its parameters"),
        (manifest((wire.encode(replace(HEADER, names=("weight", "weight"))),)), "lacks some of its parameters"),
    ],
)
def test_a_header_that_does_not_fit_is_refused(given, why):
    with pytest.raises(ProtocolError, match=why):
        read_header(given)

"""When the coordinator stops listening to what a join says of an aborted round."""

from types import SimpleNamespace

import pytest

from p2pavg.matchmaking.blame import without_old_blame
from p2pavg.matchmaking.candidates import repeat_offenders
from p2pavg.matchmaking.messages import Join, RoundMark, Terms
from p2pavg.matchmaking.standing import Standing


@pytest.mark.parametrize(("applied", "comeback", "blamed"), [(6, (0, 1, 2, 3), [2, 3]), (7, (), [3])])
def test_one_members_later_round_clears_all_its_live_members(applied, comeback, blamed):
    """0 was cut off in round 7. Only 1 has been heard from since, and 3 is gone."""
    live = [Standing(SimpleNamespace(mailbox=n, contact=SimpleNamespace(peer_id=n)), 0.0) for n in range(3)]
    excluded = tuple(SimpleNamespace(peer_id=n) for n in (2, 3))
    live[0].join = Join(Terms(None, 2, 5, 60, None), b"", 0.0, comeback=(0, 1, 2, 3), excluded=excluded, aborted=7)
    live[1].applied = RoundMark(b"id", applied, {1: 0, 2: 0, 3: 0})
    join = without_old_blame(live[0], live).join
    assert (join.comeback, [each.peer_id for each in join.excluded]) == (comeback, blamed)


@pytest.mark.parametrize(("applied", "offenders"), [(6, {0, 3}), (7, set())])
def test_nobody_sits_out_for_aborts_that_the_others_have_left_behind(applied, offenders):
    live = [Standing(SimpleNamespace(mailbox=n, contact=SimpleNamespace(peer_id=n)), 0.0) for n in range(4)]
    excluded = tuple(SimpleNamespace(peer_id=n) for n in (0, 3, 0, 3))
    live[0].join = Join(Terms(None, 2, 5, 60, None), b"", 0.0, comeback=(0, 1, 2, 3), excluded=excluded, aborted=7)
    live[1].applied = RoundMark(b"id", applied, {1: 0, 2: 0})
    assert repeat_offenders([without_old_blame(live[0], live).join]) == offenders

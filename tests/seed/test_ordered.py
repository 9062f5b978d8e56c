"""A sample of the campaign that scripts/campaign simulate --orders runs."""

import pytest

from tests.seed.mutations import MUTATIONS
from tests.seed.obedience import OUT
from tests.seed.ordered import run_orders_seed


@pytest.mark.parametrize(("seed", "event"), [(139, "seeds restarted"), (149, "runs forgotten")])
def test_a_run_obeys_its_owners(seed, event):
    assert run_orders_seed(seed)[event]


def test_the_campaign_fails_where_a_revoked_guest_stays_in(monkeypatch):
    monkeypatch.setattr(*MUTATIONS["void-invitations"])
    with pytest.raises(AssertionError, match=OUT):
        run_orders_seed(139)

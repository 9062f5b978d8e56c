"""A sample of the models that scripts/campaign conformance trains."""

import pytest

from tests.optim.models import Case, check

SAMPLE = [
    Case("ResNet", "streaming", "joiner"),
    Case("MovingAverage", "blocking", "resumed", "bfloat16"),
    Case("Teacher", "gradients", "unseeded"),
]


@pytest.mark.parametrize("case", SAMPLE, ids=str)
def test_peers_and_readers_hold_one_model_that_has_learned(case):
    assert check(case) == "same"

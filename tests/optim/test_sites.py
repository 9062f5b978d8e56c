"""Sites of several ranks, on gloo. One launch runs all the cases, since each costs three imports of torch."""

from tests.optim.torchrun import torchrun


def test_ddp_and_fsdp2_sites_train_join_wait_and_fail_as_one():
    assert torchrun("tests.optim.site_program").count("passed") == 2

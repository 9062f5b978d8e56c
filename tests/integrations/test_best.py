"""The peers' best checkpoint, without a framework. `matrix.py` has the cases with one."""

import torch

from p2pavg.integrations.best import Offer, Outcome, agree
from tests.devices import DEVICE
from tests.optim.trainers import PATIENCE, Run, make_model


def make_odd_model(seed):
    """With values that a mean can't take as they are."""
    model, generator = make_model(seed), torch.Generator().manual_seed(seed)
    model[2].phases = torch.nn.Parameter(torch.randn(3, dtype=torch.complex64, generator=generator).to(DEVICE))
    model.register_buffer("count", torch.tensor(2**53 + seed, device=DEVICE))
    return model


def test_all_get_the_winners_bits_whatever_the_dtypes(one_thread):
    best, offers = make_odd_model(7).state_dict(), [Offer(1, 5.0, 6.0, False), Offer(2, 3.0, 6.0, False)]

    def train(trainer):
        trainer.train(1)
        trainer.model.count += 1
        trainer.train(2)
        trainer.opt.finish()
        return agree(trainer.opt, offers[trainer.index], lambda: trainer.model.load_state_dict(best), PATIENCE)

    with (run := Run()).stack:
        run.meet(trainers := [run.add(model=make_odd_model(0), named=True, expected_peers=2) for _ in offers])
        assert run.each(trainers, train) == [Outcome(offers[1]), Outcome(offers[1], is_own=True)]
    for each in trainers:
        torch.testing.assert_close(each.model.state_dict(), best, rtol=0, atol=0)

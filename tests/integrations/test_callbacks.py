"""The callbacks. scripts/campaign frameworks runs every case of `matrix.py`, and this a few."""

import importlib.util
import subprocess
import sys

import pytest
import torch

from p2pavg.optim.engine.schedule import Rates
from tests.optim.torchrun import ROOT


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["lightning", "peft"])), reason="needs the frameworks")
@pytest.mark.timeout(600)
def test_three_peers_join_late_resume_and_end_alike_and_obey_an_owner_and_the_examples_run():
    """In one process and its forks, since the imports cost more than all the rest."""
    cases = ["resume-mixed", "corners", "examples", "stored", "orders", "converged", "fsdp-full", "sharded"]
    line = [sys.executable, "-m", "tests.integrations.matrix", *cases]
    result = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout.count(": passed")) == (0, 13), result.stdout + result.stderr


def test_rates_go_forward_and_back_to_the_bits_of_stepping_even_past_a_resume():
    def make(step=0, origin=None):
        optimizer = torch.optim.AdamW([torch.zeros(1)])
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=30)
        rates = Rates(optimizer, [scheduler], lambda _: scheduler.step(), step, origin)
        return rates, lambda: (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"])

    rates, read = make()
    stepped = [read()] + [rates.move(step, step + 1) or read() for step in range(20)]
    resumed, read = make(20, rates.origin)
    for old, new in [(20, 3), (3, 17), (17, 0)]:
        resumed.move(old, new)
        assert read() == stepped[new]

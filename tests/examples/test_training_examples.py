"""The programs in docs/examples/ that train."""

import concurrent.futures
import math
import runpy
from pathlib import Path

import torch

from p2pavg import DHT
from tests.optim.torchrun import torchrun

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def test_the_averager_subclass_trains_and_serves_a_joiner():
    example = runpy.run_path(str(EXAMPLES / "averager_subclass.py"))
    models = [example["make_model"]() for _ in range(3)]

    def start(index, dht):
        return example["DiLoCoAverager"](models[index].parameters(), dht, prefix="demo", min_matchmaking_time=0.1)

    with (
        concurrent.futures.ThreadPoolExecutor(2) as pool,
        DHT() as first,
        DHT(first.get_visible_maddrs()) as second,
        DHT(first.get_visible_maddrs()) as third,
    ):
        list(pool.map(example["train"], models, [start(0, first), start(1, second)], [10, 10], timeout=60))
        (joiner := start(2, third)).catch_up()
    assert joiner.epoch == 10
    assert all(torch.equal(model.weight, models[0].weight) for model in models)
    torch.testing.assert_close(models[0].weight, torch.ones(1, 8), rtol=0, atol=0.1)


def test_the_sharded_example_trains_and_resumes(tmp_path):
    module = "docs.examples." + Path("sharded_sine.py").stem
    torchrun(module, "--steps=50", f"--output-dir={tmp_path}")
    output = torchrun(module, "--steps=200", f"--output-dir={tmp_path}", f"--resume={tmp_path}/step-50")
    value = output.partition("After steps 50 to 200, sin(1) is about ")[2]
    assert abs(float(value.split()[0]) - math.sin(1)) < 0.1

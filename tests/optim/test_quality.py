"""`scripts/benchmark quality` batches its peers in one process. Real optimizers must end with the same model."""

import functools

import pytest
import torch
import trio

from scripts.benchmarks.quality import batched, tasks
from scripts.benchmarks.quality.batched import Recipe
from tests.sim.learners import add_learner, together
from tests.sim.world import simulated

RECIPES = {
    "default": Recipe("images", 2, 24, inner_steps=4),
    "paper": Recipe("images", 2, 24, "paper", inner_steps=4),
    "streaming": Recipe("images", 2, 24, inner_steps=8, streams=True, last="small batch"),
    "guarded": Recipe("images", 3, 48, inner_steps=8, inner="SGD", last="climbs"),
}


@pytest.fixture(autouse=True)
def few_images(monkeypatch, one_thread):
    monkeypatch.setattr(tasks, "IMAGES", 2 * tasks.HELD_OUT)


def assert_same_training(task, model, expected):
    """A rounding error can move a value to the next step of a codec, so a few of them may differ."""
    assert (model - expected).norm() < 0.01 * (expected - task.start(0)).norm()


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@simulated
async def test_batched_peers_train_as_real_ones(world, caplog, recipe):
    def train(learner):
        sign = -1 if recipe.last == "climbs" and learner is learners[-1] else 1
        for examples in batched.batches(recipe, 0):
            learner.opt.zero_grad()
            (sign * task.losses(learner.model[0], examples[None, learner.index])).backward()
            learner.opt.step()
        learner.opt.finish()

    task = tasks.TASKS[recipe.task]
    options = recipe.options() | {
        "inner_optimizer": functools.partial(getattr(torch.optim, recipe.inner), lr=task.rates[recipe.inner]),
        "scheduler": lambda it: torch.optim.lr_scheduler.LambdaLR(it, lambda at: tasks.rate_factor(at, recipe.steps)),
    }
    learners = [
        await add_learner(
            world, model=torch.nn.ParameterList([task.start(0)[None]]), batch_size=recipe.batch_size(peer), **options
        )
        for peer in range(recipe.peers)
    ]
    await trio.sleep(2)
    await together(learners, train)
    expected = batched.train(recipe, [0, 1])[0]
    assert_same_training(task, learners[0].model[0].detach()[0], expected.model)
    assert expected.named == {each.index for each in learners if f"{each.name} (.." in caplog.text}
    assert bool(expected.named) == (recipe.last == "climbs")


def test_one_large_batch_trains_as_the_mean_of_the_peers_gradients():
    recipe, task = Recipe("images", 3, 10, "every step"), tasks.TASKS["images"]
    optimizer = torch.optim.AdamW([model := task.start(0)[None].requires_grad_()])
    for step, examples in enumerate(batched.batches(recipe, 0)):
        optimizer.param_groups[0]["lr"] = task.rates["AdamW"] * tasks.rate_factor(step, recipe.steps)
        model.grad = sum(torch.autograd.grad(task.losses(model, each[None]), model)[0] for each in examples) / 3
        optimizer.step()
    assert_same_training(task, model.detach()[0], batched.train(recipe, [0])[0].model)

"""A number for each peer, and the numbers that they publish."""

import itertools

import pytest
import torch
import trio

from p2pavg import SlotSampler
from tests.sim.learners import Learner, add_learner, start_learners, together
from tests.sim.world import simulated, until


def slot_of(learner):
    return learner.opt.slot


@pytest.mark.parametrize("seed", range(5))
@simulated
async def test_slots_are_the_smallest_free_ones_and_outlast_the_coordinator(world, seed):
    reader = await add_learner(world)
    await reader.do(reader.opt.load_state_from_peers)
    learners = [await add_learner(world) for _ in range(4)]
    slots = await together(learners, slot_of)
    assert sorted(slots) == [0, 1, 2, 3]
    reader.process.kill()
    learners.pop(slots.index(1)).process.kill()
    learners[-1].process.freeze()
    await trio.sleep(1)
    learners[-1].process.thaw()
    newcomers = [await add_learner(world) for _ in range(2)]
    assert sorted(await together(newcomers, slot_of)) == [1, 4]
    assert await together(learners, slot_of) == [each for each in slots if each != 1]


@simulated
async def test_of_two_that_got_one_slot_in_a_partition_one_moves_with_its_sampler(world, caplog):
    def draw(learner):
        learner.train(learner.opt.local_epoch + 1)
        return learner.opt.slot, {index % 2 for index in itertools.islice(samplers[learner], 20)}

    first, second = learners = await start_learners(world, 2)
    samplers = {each: iter(SlotSampler(each.opt, 100, shards=2)) for each in learners}
    world.block([first.host], [second.host, world.seed_peer.host])
    world.block([second.host, world.seed_peer.host], [first.host])
    await trio.sleep(40)
    assert await together(learners, slot_of) == [0, 0]
    assert await together(learners, draw) == [(0, {0}), (0, {0})]
    world.heal()
    await until(lambda: "got slot 0 too" in caplog.text, 200)
    assert sorted(await together(learners, draw)) == [(0, {0}), (1, {1})]
    assert caplog.text.count("got slot") == 1


@simulated
async def test_peers_with_the_same_data_are_warned_once(world, caplog):
    learners = [*await start_learners(world, 2, index=0), await add_learner(world)]
    await together(learners, Learner.train, 3)
    warnings = [each for each in caplog.messages if "are identical" in each]
    assert len(warnings) == 2
    assert all("t0" in each and "t1" in each and "t2" not in each for each in warnings)


@pytest.mark.parametrize("options", [{}, {"num_fragments": 3}])
@simulated
async def test_metrics_are_means_weighted_by_samples(world, options):
    small, large = await add_learner(world, batch_size=1, **options), await add_learner(world, batch_size=3, **options)

    def train(learner):
        for step in range(6):
            learner.opt.log_metrics({"loss": torch.tensor(step + 4.0 * learner.index), learner.name: 7})
            learner.step()

    await together([small, large], train)
    assert small.opt.last_round.metrics == large.opt.last_round.metrics == {"loss": 4 + 3, "t0": 7, "t1": 7}
    (shown,) = large.peer.dht.reporter.status().process.averagers
    assert shown.trainer.metrics == {"loss": 9, "t1": 7}


@pytest.mark.parametrize(
    ("metrics", "error", "message"),
    [
        (2.1, TypeError, "must map strings to numbers"),
        ({"loss": "low"}, TypeError, "the metric 'loss' must be a number"),
        ({"é" * 33: 1}, ValueError, "64 bytes"),
        (dict.fromkeys(map(str, range(32)), 0), ValueError, "at most 32"),
    ],
)
@simulated
async def test_bad_metrics(world, metrics, error, message):
    learner = await add_learner(world)
    learner.opt.log_metrics({"first": 1})
    with pytest.raises(error, match=message):
        learner.opt.log_metrics(metrics)

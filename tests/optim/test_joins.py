"""What a newcomer costs those who train. `scripts/benchmark joins` measures it on real sockets."""

import pytest
import trio

from p2pavg.run.catch_up import CatchUp
from tests.optim.trainers import STEPS, assert_identical, make_wide_model
from tests.sim.learners import STEP_SECONDS, add_learner, named, start_learners, train
from tests.sim.world import simulated, until

SLACK = 0.5
EPOCH = STEPS * STEP_SECONDS
USUAL = {"matchmaking_time": 15}


def make_wider_model():
    model = make_wide_model()
    model.unused.data = model.unused.data.repeat(10)
    return model


@pytest.mark.parametrize("options", [{}, {"num_fragments": STEPS, "overlap_steps": 1}], ids=["blocking", "streaming"])
@simulated
async def test_no_round_waits_for_newcomers_that_start_or_download(world, options):
    pair = await start_learners(world, 2, **USUAL, **options)
    await train(pair, 1)
    await add_learner(world, **USUAL, **options)  # as one that compiles its model
    joiners = [await add_learner(world, seed=9, **USUAL, **options) for _ in range(2)]
    for each in joiners:
        each.begin(each.train, 4)
    assert await train(pair, 4) < 3 * EPOCH + STEP_SECONDS + SLACK  # a joiner's steps are out of phase
    await until(lambda: not any(each.busy for each in joiners), 2)
    assert pair[0].opt.last_round.num_peers == 4


@simulated
async def test_a_joiner_that_freezes_as_it_downloads_is_awaited_only_until_it_is_silent(world):
    pair = await start_learners(world, 2, make_wide_model, matchmaking_time=15)
    await train(pair, 1)
    joiner = await add_learner(world, model=make_wide_model())
    joiner.host.rate = 6000
    joiner.begin(joiner.step)
    await train(pair, 2)
    assert isinstance(joiner.driver._run.mode, CatchUp)
    assert named(pair[0].opt.last_round) == [("t2", "stale")]
    joiner.process.freeze()
    assert await train(pair, 3) < joiner.node.peer_timeout + 2 * SLACK
    assert named(pair[0].opt.last_round) == [("t2", "straggler")]


@simulated
async def test_a_joiner_that_pauses_after_its_download_has_neither_left_nor_been_cut_off(world):
    pair = await start_learners(world, 2, make_wide_model)
    await train(pair, 1)
    joiner = await add_learner(world, model=make_wide_model())
    joiner.host.rate = 6000
    joiner.begin(joiner.opt.load_state_from_peers)
    await train(pair, 2)
    assert named(pair[0].opt.last_round) == [("t2", "stale")]
    await until(lambda: not joiner.busy, 60)
    await train(pair, 3)
    assert named(pair[0].opt.last_round) == [("t2", "straggler")]
    joiner.begin(joiner.step)
    await train(pair, 4)
    assert [each.reason for each in joiner.rounds.last_round.excluded] == ["straggler"]


@simulated
async def test_a_download_that_begins_as_a_round_ends_has_all_its_members_as_donors(world):
    trainers = await start_learners(world, 3, make_wider_model)
    await train(trainers, 1)
    joiner = await add_learner(world, model=make_wider_model())
    await trio.sleep(1)
    world.delays |= {(each.host.ip, trainers[0].host.ip): 0.3 for each in trainers[1:]}
    for each in trainers:
        each.begin(each.train, 2)
    await until(lambda: trainers[0].opt.local_epoch == 2, 10, step=0.01)
    joiner.host.rate = 100_000
    joiner.begin(joiner.opt.load_state_from_peers)
    await until(lambda: all(each.driver.count_downloads() for each in trainers), 5)
    await until(lambda: not joiner.busy, 10)
    assert_identical([*trainers, joiner])


@simulated
async def test_a_joiner_that_becomes_the_coordinator_holds_up_no_round(world):
    pair = [await add_learner(world, host=world.add_host(behind=world.add_router()), **USUAL) for _ in range(2)]
    await trio.sleep(10)
    await train(pair, 1)
    joiner = await add_learner(world, seed=9, **USUAL)
    joiner.begin(joiner.train, 4)
    assert await train(pair, 4) < 3 * EPOCH + STEP_SECONDS + SLACK
    assert pair[0].matchmaker.followed.member.contact.peer_id == joiner.id
    assert pair[0].opt.last_round.num_peers == 3

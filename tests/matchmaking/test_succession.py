"""What a coordinator's shutdown costs the others, on the simulated network."""

import pytest
import trio

from p2pavg.matchmaking.succession import REST_SECONDS
from tests.sim.trainers import average, start_trainers
from tests.sim.world import simulated, until


@simulated
async def test_a_swarm_that_shuts_down_oldest_first_elects_nobody_on_the_way(world):
    trainers = await start_trainers(world, 8)
    await average(trainers)
    for index, trainer in enumerate(trainers):
        await trainer.process.exit(1)
        await trio.sleep(0.05)
        assert not any(each.matchmaker.followed for each in trainers[index + 1 :])


@pytest.mark.parametrize("stepping", [0, 2])
@simulated
async def test_a_step_ends_the_rest_for_all(world, stepping):
    first, *others = trainers = await start_trainers(world, 4)
    await average(trainers)
    await first.process.exit()
    others[stepping].step()
    await until(lambda: all(each.matchmaker.followed for each in others), REST_SECONDS / 4)
    assert {each.matchmaker.followed.member.contact.name for each in others} == {"b"}


@simulated
async def test_idle_members_find_the_next_coordinator_after_their_rest(world):
    first, *others = await start_trainers(world, 3)
    await first.process.exit()
    await until(lambda: all(each.matchmaker.followed for each in others), REST_SECONDS + 1)
    assert {each.matchmaker.followed.member.contact.name for each in others} == {"b"}

"""How long the first round waits for peers that have yet to start."""

import pytest
import trio

from tests.sim.learners import add_learner, resume, save, start_learners, train
from tests.sim.world import simulated, until

GOES_ON = "goes on, though only {} of the 3 expected peers have come"
EXPECTING = {"expected_peers": 3, "timeout_waiting_for_peers": 30, "pace": 0}


@pytest.mark.parametrize(("count", "options"), [(1, {}), (2, {}), (2, {"num_fragments": 3})])
@simulated
async def test_it_goes_on_after_the_timeout_and_says_how_many_came(world, caplog, count, options):
    learners = await start_learners(world, count, **EXPECTING, **options)
    assert 30 <= await train(learners, 3) < 33
    assert learners[0].reports[0].num_peers == count
    assert caplog.text.count(GOES_ON.format(count)) == count


@simulated
async def test_min_peers_insists(world):
    first = await add_learner(world, min_peers=2, **EXPECTING)
    first.begin(first.train, 1)
    await trio.sleep(100)
    assert first.opt.local_epoch == 0
    await train([await add_learner(world, min_peers=2, **EXPECTING)], 1)
    await until(lambda: not first.busy, 1)
    assert first.reports[0].num_peers == 2


@simulated
async def test_a_resumed_peer_awaits_them_only_if_no_live_peer_has_had_a_round(world, caplog):
    first, *others = learners = await start_learners(world, 3, **EXPECTING)
    await train(learners, 1)
    saved = save(first)
    for each in others:
        each.process.kill()
    second = await resume(world, saved, 1, **EXPECTING)
    assert await train([first, second], 2) < 10
    assert "expected peers" not in caplog.text
    saved = save(second)
    for each in (first, second):
        each.process.kill()
    last = await resume(world, saved, 1, **EXPECTING)
    assert 30 <= await train([last], 4) < 40
    assert caplog.text.count(GOES_ON.format(1)) == 1


@pytest.mark.parametrize(("timeout", "seconds"), [(None, 600), (100, 100)])
@simulated
async def test_no_wait_gives_the_expected_as_long_to_start(world, timeout, seconds):
    options = EXPECTING | {"timeout_waiting_for_peers": timeout, "all_reduce_strategy": "NO_WAIT"}
    assert seconds <= await train(await start_learners(world, 2, **options), 2) < seconds + 5

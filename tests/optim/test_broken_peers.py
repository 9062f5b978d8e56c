"""A broken peer costs one timeout, once. An epoch takes `STEPS` seconds here."""

import pytest
import torch
import trio

from p2pavg import Optimizer
from tests.optim.trainers import BATCH, STEPS, assert_identical, make_model, make_wide_model
from tests.sim.learners import CtrlC, add_learner, cut_off, named, start_learners, together, train
from tests.sim.trainers import add_averager, when
from tests.sim.world import simulated, until

PATIENCE = 10
PATIENT = {"timeout_waiting_for_peers": PATIENCE}
SLACK = 0.5


def keep_training(learners):
    for each in learners:
        each.begin(each.train, 1000)


async def next_epochs(learner, count):
    """How long each of them takes a learner that trains in the background."""
    epoch = learner.opt.local_epoch
    return [await until(lambda n=n: learner.opt.local_epoch > epoch + n, 60) for n in range(count)]


@simulated
async def test_an_idle_peer_that_has_the_state_is_awaited_once(world):
    pair = await start_learners(world, 2)
    await train(pair, 1)
    idle = await add_learner(world)
    await idle.do(idle.opt.load_state_from_peers)
    assert STEPS + 1 < await train(pair, 2) < STEPS + 2 + SLACK
    for epoch in (3, 4):
        await idle.do(idle.opt.load_state_from_peers)
        assert await train(pair, epoch) < STEPS + SLACK


@simulated
async def test_newcomers_that_keep_crashing_never_extend_a_wait(world):
    async def crash_loop():
        alive = [await add_learner(world)]
        for _ in range(10):
            await trio.sleep(1)
            alive.append(await add_learner(world))
            alive.pop(0).process.kill()

    pair = await start_learners(world, 2, **PATIENT)
    await train(pair, 1)
    world.nursery.start_soon(crash_loop)
    assert await train(pair, 3) < 2 * STEPS + SLACK


@simulated
async def test_a_hung_trainer_is_awaited_once_and_again_when_it_has_stepped(world):
    hung, *others = learners = await start_learners(world, 3, **PATIENT)
    await train(learners, 1)
    assert await train(others, 2) == pytest.approx(STEPS + PATIENCE, abs=SLACK)
    assert named(others[0].opt.last_round) == [("t0", "straggler")]
    assert await train(others, 4) < 2 * STEPS + SLACK
    await hung.do(hung.step)
    await train(learners, 5)
    assert others[0].opt.last_round.num_peers == 3


@simulated
async def test_a_joiner_goes_on_when_the_only_member_hangs(world):
    (hung,) = await start_learners(world, 1, **PATIENT)
    await train([hung], 1)
    joiner = await add_learner(world, seed=9, **PATIENT)
    assert await train([joiner], 4) < 1 + 3 * STEPS + PATIENCE + SLACK


@simulated
async def test_a_joiner_that_hangs_while_it_loads_the_state_is_awaited_once(world):
    pair = await start_learners(world, 2, **PATIENT)
    await train(pair, 1)
    joiner = await add_learner(world, seed=9, **PATIENT)
    joiner.opt._stepper.replica.write_model = lambda: joiner.sleep(1000)  # as on a device that has hung
    joiner.begin(joiner.step)
    assert await train(pair, 2) == pytest.approx(STEPS + PATIENCE, abs=SLACK)
    assert await train(pair, 3) < STEPS + SLACK


@simulated
async def test_clients_repeat_a_round_that_only_their_auxiliary_peer_applied(world):
    options = {"kind": Optimizer, "peer_timeout": 2}
    helper = await add_learner(world, auxiliary=True, **options)
    clients = await start_learners(world, 2, client=True, **options)
    matchmaker = helper.matchmaker

    def cut():
        cut_off(world, [helper])
        world.reset(helper.host)

    when(world, lambda: matchmaker.participant.ready and not matchmaker._coordinator._running, cut)
    keep_training(clients)
    await trio.sleep(18)  # they give up their staged result
    world.heal()
    assert (matchmaker.participant.applied.number, clients[0].opt.local_epoch) == (1, 0)
    await until(lambda: clients[0].opt.local_epoch == 2, 20)


@simulated
async def test_a_trainer_that_hangs_after_every_step_is_benched(world):
    fitful, *others = learners = await start_learners(world, 3, **PATIENT)
    await train(learners, 1)
    fitful.pace = 2 * PATIENCE
    keep_training(learners)
    await trio.sleep(2 * fitful.pace + 1)
    assert max(await next_epochs(others[0], 8)) < STEPS + SLACK


@simulated
async def test_a_slow_peer_misses_one_round_and_then_comes_with_the_steps_that_it_has(world):
    fast, slow = learners = await start_learners(world, 2, num_inner_steps=10, **PATIENT)
    fast.pace, slow.pace = 0.5, 2
    keep_training(learners)
    await next_epochs(fast, 1)
    assert named(fast.opt.last_round) == [("t1", "straggler")]
    assert max(await next_epochs(fast, 2)) < 10 * fast.pace + slow.pace + SLACK
    assert 10 * BATCH < fast.opt.last_round.global_batch < 20 * BATCH


@simulated
async def test_a_vanished_host_isnt_awaited_like_a_frozen_process(world):
    *others, gone = learners = await start_learners(world, 3, peer_timeout=4, timeout_waiting_for_peers=30)
    await train(learners, 1)
    gone.process.vanish()
    assert await train(others, 2) < 2 * 4 + 1
    assert await train(others, 3) < STEPS + SLACK


@pytest.mark.parametrize(("peers", "index"), [(3, 2), (5, 0)], ids=["its lanes stall", "its rounds are never heard"])
@simulated
async def test_a_path_that_drops_large_packets_costs_the_others_once(world, caplog, peers, index):
    learners = await start_learners(world, peers, make_wide_model, peer_timeout=5)
    await train(learners, 1)
    victim, watched = learners[index], learners[1]
    world.drop_large([victim.host], list(world.hosts.values()))
    keep_training(learners)
    first, *later = await next_epochs(watched, 4)
    assert first < STEPS + 2 * 5
    assert max(later) < STEPS + SLACK
    assert [each.num_peers for each in watched.reports[1:]] == [peers - 1] * 4
    (exclusion,) = watched.reports[1].excluded
    assert (exclusion.name, "its path drops large packets" in exclusion.detail) == (victim.name, True)
    assert "this peer is left out, since its path drops large packets" in caplog.text
    world.heal()
    await until(lambda: watched.opt.last_round.num_peers == peers, 20)


@simulated
async def test_a_download_survives_a_donor_that_dies_after_a_round(world, caplog):
    donors = await start_learners(world, 2, make_wide_model)
    await train(donors, 1)
    joiner = await add_learner(world, model=make_wide_model())
    joiner.host.rate = 4000
    joiner.begin(joiner.step)
    await train(donors, 2)
    assert joiner.opt.local_epoch == 0
    donors[0].process.kill()
    await until(lambda: not joiner.busy, 60)
    assert (joiner.error, "starts again" in caplog.text) == (None, False)
    assert_identical([donors[1], joiner])


@simulated
async def test_two_optimizers_of_one_loop_that_wait_for_each_other_give_way(world, caplog):
    async def add_pair():
        critic, model = await add_learner(world, run_id="critic", timeout_waiting_for_peers=60), make_model()
        options = {"run_id": "generator", "model": model, "peer": critic.peer, "timeout_waiting_for_peers": 60}
        return critic, await add_learner(world, pace=0, **options)

    def loop(critic):
        while critic.opt.local_epoch < 4:
            critic.step()
            generators[critic].step()

    generators = dict([await add_pair(), await add_pair()])
    await trio.sleep(2)
    first, second = generators
    await train([*generators, *generators.values()], 1)
    await together([first, generators[second]], lambda each: (each.step(), each.step()))  # now they are out of step
    began = trio.current_time()
    await together([first, second], loop)
    assert trio.current_time() - began < 30
    assert "it was waiting under 'generator'" in caplog.text
    assert (first.opt.last_round.num_peers, generators[first].opt.last_round.num_peers) == (2, 2)


@simulated
async def test_a_trainer_and_an_averager_that_wait_for_each_other_name_both_waits(world, caplog):
    first, second = learners = await start_learners(world, 2)
    averagers = [await add_averager(each.peer, each.name, [torch.zeros(1)], prefix="metrics") for each in learners]
    await train(learners, 1)
    first.begin(first.train, 2)
    averagers[1].step()
    await trio.sleep(STEPS + 10)
    assert "is itself waiting under 'metrics'" in caplog.text
    assert "is itself waiting under 'run'" in caplog.text
    assert second.opt.local_epoch == 1


@simulated
async def test_a_peer_that_is_called_in_after_ctrl_c_doesnt_pass_the_last_step(world):
    first, second = learners = await start_learners(world, 2, num_inner_steps=1, all_reduce_strategy="NO_WAIT")
    await train(learners, 1)

    def go_on_after_ctrl_c():
        with pytest.raises(CtrlC):
            second.step()
        second.pace = 2
        second.train_to(3)

    second.pace = 0.5
    second.begin(go_on_after_ctrl_c)
    first.begin(first.train_to, 3)
    await trio.sleep(0.7)
    second.bridge.interrupt()
    await until(lambda: not (first.busy or second.busy), 30)
    assert [(each.error, each.opt.global_step) for each in learners] == [(None, 3)] * 2
    assert_identical(learners)

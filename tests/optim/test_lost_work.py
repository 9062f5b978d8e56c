"""No work is lost silently, and newcomers can neither end nor overwrite a run."""

import pytest
import torch
import trio

from p2pavg import MatchmakingException, Optimizer
from tests.dht import swarm
from tests.optim.trainers import BATCH, STEPS, assert_identical, flat, make_model
from tests.sim.learners import Learner, add_learner, cut_off, resume, save, start_learners, together, train
from tests.sim.trainers import when
from tests.sim.world import simulated, until

EPOCH = STEPS * BATCH  # samples of one peer


async def checkpoint_of_a_loner(world, epochs, **options):
    loner = await add_learner(world, peer=await swarm.start(world), pace=0.01, **options)
    await train([loner], epochs)
    loner.process.kill()
    return save(loner)


@simulated
async def test_a_long_solo_checkpoint_resumes_just_after_fresh_peers_have_an_epoch(world, caplog):
    saved = await checkpoint_of_a_loner(world, 4, num_inner_steps=20)
    fresh = await start_learners(world, 2)
    await train(fresh, 5)  # more epochs, and fewer samples
    veteran = await resume(world, saved)
    await trio.sleep(2)
    await together([veteran, *fresh], Learner.step)
    assert [each.position.current.samples for each in (veteran, *fresh)] == [80 * BATCH] * 3
    assert caplog.text.count(f"It drops up to {10 * EPOCH + BATCH} samples") == 2
    await train([veteran, *fresh], 5)
    assert_identical([veteran, *fresh])


@simulated
async def test_a_peer_that_alone_applied_a_round_counts_it_among_what_it_drops(world, caplog):
    learners = await start_learners(world, 3, peer_timeout=4)
    lost = learners[0]
    await train(learners, 1)
    deciding = lost.matchmaker._coordinator
    when(world, lambda: lost.matchmaker.participant.ready and not deciding._running, lambda: cut_off(world, [lost]))
    await together(learners, lambda each: each.train(2 if each is lost else 3))
    world.heal()
    await until(lambda: lost.driver.outlook.others.ahead_of(lost.position.current), 30)
    await lost.do(lost.opt.load_state_from_peers)
    assert f"It drops {3 * EPOCH} samples" in caplog.text
    assert_identical(learners)


@simulated
async def test_a_peer_that_resumes_an_earlier_epoch_of_the_run_drops_nothing(world, caplog):
    learners = await start_learners(world, 2)
    await train(learners, 1)
    saved = save(learners[1])
    await train(learners, 3)
    learners[1].process.kill()
    learners[1] = await resume(world, saved)
    assert await learners[1].do(learners[1].opt.load_state_from_peers)
    assert "It drops 0 samples" in caplog.text
    assert_identical(learners)


@simulated
async def test_three_misconfigured_newcomers_raise_and_two_trainers_go_on(world):
    pair = await start_learners(world, 2)
    await train(pair, 2)
    odd = await start_learners(world, 3, num_fragments=2)
    for each in odd:
        each.begin(each.train, 1)
    await train(pair, 4)
    assert [type(each.error) for each in odd] == [MatchmakingException] * 3
    assert "num_fragments is 2" in str(odd[0].error)
    assert_identical(pair)
    assert not pair[0].opt.last_round.excluded


@simulated
async def test_refused_newcomers_that_stay_alive_dont_outvote_a_resumed_trainer(world):
    (first,) = await start_learners(world, 1)
    await train([first], 1)
    for each in await start_learners(world, 2, num_fragments=2):
        each.begin(each.train, 1)
    await train([first], 3)
    first.process.kill()
    resumed = await resume(world, save(first))
    await train([resumed], 4)
    assert resumed.opt.last_round.global_batch == EPOCH


@simulated
async def test_a_process_that_only_loads_and_saves_starts_first(world):
    saver = await add_learner(world, seed=9)
    assert not await saver.do(saver.opt.load_state_from_peers)
    trainers = await start_learners(world, 2)
    await together(trainers, Learner.step)
    shared = trainers[0].opt.state_averager.optimizer.param_groups[0]["params"]
    assert torch.equal(flat(shared), flat(make_model().parameters()))
    await train(trainers, 1)
    assert await train(trainers, 3) < 2 * STEPS + 0.5
    assert await saver.do(saver.opt.load_state_from_peers)
    assert_identical([*trainers, saver])


@simulated
async def test_the_first_load_of_a_new_peer_finds_the_run(world):
    (first,) = await start_learners(world, 1)
    await train([first], 3)
    world.latency = 0.2
    reader = await add_learner(world, seed=9)
    assert await reader.do(reader.opt.load_state_from_peers)
    assert_identical([first, reader])


@simulated
async def test_unrelated_runs_overwrite_nothing(world):
    saved = await checkpoint_of_a_loner(world, 1, seed=9)
    (longer,) = await start_learners(world, 1)
    await train([longer], 3)
    stray = await resume(world, saved)
    before = stray.bits, longer.bits
    with pytest.raises(MatchmakingException, match="two different runs"):
        await stray.do(stray.opt.load_state_from_peers)
    await longer.do(longer.opt.load_state_from_peers)
    assert (stray.bits, longer.bits) == before


@simulated
async def test_a_checkpoint_that_leads_only_through_its_batch_size_raises(world):
    saved = await checkpoint_of_a_loner(world, 1, batch_size=10**9)
    (honest,) = await start_learners(world, 1, pace=0.01)
    await train([honest], 11)
    before, typo = honest.bits, await resume(world, saved)
    with pytest.raises(MatchmakingException, match="would lead only through its batch size"):
        await typo.do(typo.step)
    await honest.do(honest.opt.load_state_from_peers)
    assert honest.bits == before


@simulated
async def test_a_peer_with_nearly_all_the_weight_is_named_once(world, caplog):
    learners = [await add_learner(world, batch_size=10**9), *await start_learners(world, 2)]
    await train(learners, 2)
    assert sum("t0" in each and "100.0% of the weight" in each for each in caplog.messages) == 3


@simulated
async def test_a_resume_in_mid_epoch_that_forgets_the_model_takes_the_shared_parameters(world, caplog):
    learners = await start_learners(world, 2)
    await together(learners, lambda each: each.train_to(STEPS + 1, finish=False))
    saved, shared = save(learners[1]), learners[0].opt.state_averager.optimizer.param_groups[0]["params"]
    learners[1].process.kill()
    learners[1] = await resume(world, saved, with_model=False)
    await learners[1].do(learners[1].opt.load_state_from_peers)
    assert "aren't those of the optimizer's checkpoint" in caplog.text
    assert torch.equal(learners[1].parameters, flat(shared))
    await train(learners, 3)
    assert_identical(learners)


@simulated
async def test_an_optimizer_that_forgets_the_model_takes_another_peers(world):
    learners = await start_learners(world, 2, kind=Optimizer)
    await train(learners, 2)
    saved = save(learners[1])
    learners[1].process.kill()
    learners[1] = await resume(world, saved, with_model=False, kind=Optimizer)
    await learners[1].do(learners[1].step)
    assert_identical(learners)


@simulated
async def test_a_stale_peer_keeps_its_work_if_it_ends_up_alone_in_the_round_that_it_attends(world, caplog):
    stale = await add_learner(world, num_inner_steps=20, pace=0, timeout_waiting_for_peers=3)
    await stale.do(stale.step)
    leader = await add_learner(world, num_inner_steps=20, pace=0.01, timeout_waiting_for_peers=3)
    await train([leader], 1)
    leader.begin(leader.train, 2)
    await until(lambda: stale.driver.outlook.others.calling(leader.position.current), 10, step=0.001)
    when(world, lambda: stale.matchmaker.participant.join, leader.process.kill)
    await stale.do(stale.step)
    assert stale.rounds.last_round.members == (stale.id,)
    assert stale.position.unsent.samples == 2 * BATCH
    assert "samples are lost" not in caplog.text

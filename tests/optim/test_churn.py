"""Peers that join, die, drift and are cut off, with no call by the trainer."""

import itertools
from unittest import mock

import pytest
import trio

from p2pavg import MatchmakingException
from p2pavg.optim.engine.sharing import Source
from p2pavg.run.lineage import Lineage, Tally, leading
from p2pavg.state.download import NoStateError
from tests.optim.trainers import BATCH, OUTER, STEPS, assert_identical, batch, loss_of, make_model, make_wide_model
from tests.sim.learners import add_learner, cut_off, named, start_learners, together, train
from tests.sim.world import simulated, until


@simulated
async def test_different_random_weights_settle_in_the_first_step(world):
    trainers = [await add_learner(world, seed=seed) for seed in range(3)]
    await trio.sleep(2)
    for trainer in trainers:
        await trainer.do(trainer.step)
    assert [each.parameters.tolist() for each in trainers[1:]] == [starting_point()] * 2
    await train(trainers, 1)
    assert_identical(trainers)
    assert [trainer.steps for trainer in trainers] == [STEPS] * 3


def starting_point():
    return [value for parameter in make_model(0).parameters() for value in parameter.flatten().tolist()]


@pytest.mark.parametrize("client_mode", [False, True])
@simulated
async def test_a_joiner_at_epoch_three_has_the_same_bits_two_epochs_later(world, client_mode):
    trainers = await start_learners(world, 2)
    await train(trainers, 3)
    joiner = await add_learner(world, seed=9, client=client_mode)
    await joiner.do(joiner.step)
    assert_identical([*trainers, joiner])
    await train([*trainers, joiner], 5)
    assert_identical([*trainers, joiner])
    assert joiner.opt.last_round.global_batch == 3 * STEPS * BATCH
    assert joiner.opt.scheduler.last_epoch == 5 * STEPS


@simulated
async def test_a_joiners_first_epoch_ends_with_the_swarms(world):
    first = await add_learner(world, num_inner_steps=20)
    await train([first], 1)
    joiner = await add_learner(world, seed=9, num_inner_steps=20)
    await joiner.do(joiner.opt.load_state_from_peers)
    await joiner.do(joiner.step)
    await trio.sleep(2)
    first.begin(first.train, 2)
    await trio.sleep(25)
    await joiner.do(joiner.step)
    await until(lambda: not first.busy, 1)
    assert_identical([first, joiner])
    assert first.opt.last_round.global_batch == 22 * BATCH


@simulated
async def test_a_download_that_outlasts_three_epochs(world, caplog):
    trainers = await start_learners(world, 2, make_wide_model)
    await train(trainers, 1)
    joiner = await add_learner(world, model=make_wide_model())
    joiner.host.rate = 5000
    joiner.begin(joiner.step)
    await until(joiner.driver._run.holders, 5)
    await trio.sleep(1)
    for trainer in trainers:
        trainer.pace = 0.1
    await train(trainers, 4)
    report = trainers[0].opt.last_round
    assert (named(report), report.total_weight) == ([("t2", "stale")], 2 * STEPS * BATCH)
    await until(lambda: not joiner.busy, 60)
    assert_identical([*trainers, joiner])
    assert "starts again" not in caplog.text


@pytest.mark.parametrize(("breaks", "succeeds"), [(2, True), (10, False)])
@simulated
async def test_a_download_that_breaks_off_after_the_timeout_is_tried_again_a_few_times(world, breaks, succeeds):
    await train([first := await add_learner(world)], 1)
    joiner, tries = await add_learner(world, seed=9, load_state_timeout=3), itertools.count()

    async def download(source, *arguments, real=Source.state):
        if next(tries) >= breaks:
            return await real(source, *arguments)
        source._on_progress(1, 2)
        await trio.sleep(5)
        raise NoStateError("run", {first.node.contact: "it was reset"}, {})

    with mock.patch.object(Source, "state", download):
        if succeeds:
            await joiner.do(joiner.opt.load_state_from_peers)
            assert_identical([first, joiner])
        else:
            with pytest.raises(MatchmakingException, match=r"no state within 3 s: .* it was reset"):
                await joiner.do(joiner.opt.load_state_from_peers)


@simulated
async def test_a_client_is_the_only_donor(world):
    client = await add_learner(world, client=True)
    await train([client], 2)
    joiner = await add_learner(world, seed=9)
    await trio.sleep(2)
    await joiner.do(joiner.opt.load_state_from_peers)
    assert_identical([client, joiner])


@simulated
async def test_work_that_nobody_shares_is_not_overwritten(world):
    private = await add_learner(world, averager_opts={"allow_state_sharing": False})
    await train([private], 1)
    before, fresh = private.bits, await add_learner(world, seed=9, load_state_timeout=3)
    with pytest.raises(MatchmakingException, match=r"held by t0 .* none of them"):
        await fresh.do(fresh.step)
    await private.do(private.opt.load_state_from_peers)
    assert private.bits == before


@simulated
async def test_allow_state_sharing_of_none_is_the_default(world):
    donor = await add_learner(world, averager_opts={"allow_state_sharing": None})
    await train([donor], 1)
    joiner = await add_learner(world, seed=9, load_state_timeout=3)
    await joiner.do(joiner.opt.load_state_from_peers)
    assert_identical([donor, joiner])


@simulated
async def test_a_lone_peer_learns_after_its_last_partner_dies(world):
    survivor, victim = await start_learners(
        world, 2, outer_optimizer=lambda params: OUTER(params, momentum=0.3), peer_timeout=4
    )
    await train([survivor, victim], 1)
    held_out = batch(99, 0, 256)
    before = loss_of(survivor.model, *held_out)
    cut_off(world, [victim])
    survivor.pace = 0.1
    await train([survivor], 15)
    assert [each.name for each in survivor.reports[1].excluded] == ["t1"]
    assert survivor.opt.tracker.global_progress.num_peers == 1
    assert loss_of(survivor.model, *held_out) < before


@simulated
async def test_after_a_partition_all_hold_the_larger_sides_model(world, caplog):
    trainers = await start_learners(world, 5, peer_timeout=4)
    small, large = trainers[:2], trainers[2:]  # the small side has the coordinator
    await train(trainers, 1)
    cut_off(world, small)
    await together(trainers, lambda trainer: trainer.train(5 if trainer in small else 4))
    expected = large[0].bits
    assert small[0].opt.last_round.num_peers == 2
    world.heal()
    await until(lambda: all(each.driver.outlook.urgent for each in small), 30)
    await trio.sleep(1)  # the first news may be from before the cut
    await together(small, lambda trainer: trainer.step())
    assert all(trainer.bits == expected for trainer in trainers)
    assert sum("this peer is stale at epoch 5" in message for message in caplog.messages) == len(small)
    await train(trainers, 6)
    assert_identical(trainers)
    assert large[0].opt.last_round.global_batch == 5 * STEPS * BATCH


@simulated
async def test_below_min_peers_the_small_side_waits_and_says_why(world, caplog):
    trainers = await start_learners(world, 5, min_peers=3, peer_timeout=4)
    large, small = trainers[:3], trainers[3:]
    await train(trainers, 1)
    cut_off(world, small)
    for trainer in small:
        trainer.begin(trainer.train, 3)
    await train(large, 3)
    await until(lambda: "2 of the 3 peers that a group needs" in caplog.text, 20, step=1)
    assert [trainer.opt.local_epoch for trainer in small] == [1, 1]
    expected = large[0].bits
    world.heal()
    await until(lambda: not any(each.busy for each in small), 30)
    assert all(trainer.bits == expected for trainer in trainers)
    assert sum("this peer is stale at epoch 1" in message for message in caplog.messages) == len(small)
    await train(trainers, 5)
    assert_identical(trainers)


@simulated
async def test_drift_is_reported_and_repaired_but_not_in_every_round(world, caplog):
    trainers = await start_learners(world, 3)
    await train(trainers, 1)
    shared = trainers[0].opt.state_averager.optimizer.param_groups[0]["params"][0]
    shared.data[0, 0] += 1e-6
    await train(trainers, 2)
    assert_identical(trainers)
    assert "the parameters of t0" in caplog.text
    shared.data[0, 0] += 1e-6
    await train(trainers, 5)
    assert [trainer.opt._stepper.adoptions for trainer in trainers] == [1, 0, 0]


def test_rank():
    root = Lineage(b"a", b"a", born=1.0)
    swarm, loner = root.after(b"1", Tally(2, 8), 1), root.after(b"2", Tally(250, 1000), 1)
    private = Lineage(b"a", b"p", 9, work=Tally(9, 9999), has_donor=False)
    assert leading([loner, swarm, root, None]) is loner
    assert leading([Lineage(b"z", b"z", born=2.0), root]) is root
    assert leading([Lineage(b"z", b"z", born=0.5, stepped=False), root]) is root
    assert leading([private, loner]) is loner
    assert leading([private, root]) is private


@simulated
async def test_a_new_coordinator_does_not_go_by_what_a_member_said_when_it_last_followed_it(world):
    first, second, third = trainers = await start_learners(world, 3)
    first.process.freeze()
    await until(lambda: third.matchmaker.followed.member.contact.peer_id == second.id, 60)
    await trio.sleep(1)
    first.process.thaw()
    await until(lambda: third.matchmaker.followed.member.contact.peer_id == first.id, 60)
    await train(trainers, 2)
    second.begin(second.train, 3)
    await until(lambda: second.position.launched, 60)
    world.delays[third.host.ip, second.host.ip] = 0.5
    first.process.kill()
    await trio.sleep(1)
    await train([third], 3)
    await until(lambda: not second.busy, 10)
    assert second.opt.last_round.global_batch == 2 * STEPS * BATCH

"""Stories of whom a group awaits, and for how long, on the simulated network."""

import logging

import pytest
import trio
from msgspec.structs import replace

from p2pavg import Exclusion, Reason
from p2pavg.matchmaking.messages import RoundMark
from p2pavg.matchmaking.report import Phase
from p2pavg.net.identity import Identity
from tests.averaging.test_faults import check_survivors, mid_round, start_slow
from tests.sim.learners import Learner, start_learners, together
from tests.sim.trainers import average, finish, named, start_trainer, start_trainers
from tests.sim.world import simulated


@simulated
async def test_a_peer_that_fails_and_steps_again_at_once_does_not_starve_the_others(world):
    a, b, c = await start_trainers(world, 3)
    world.delays[b.host.ip, a.host.ip] = 0.1  # so that c is always back first
    c.fill(float("nan"))
    controls = [a.step(), b.step(), *(c.step() for _ in range(40))]
    await finish(controls[:2])
    check_survivors([a, b], 1.5, {"c": "non_finite"})
    assert a.report.attempts == 3


@simulated
async def test_blame_does_not_outlive_the_step_that_earned_it(world):
    a, b = await start_trainers(world, 2)
    waiting = a.step()
    b.fill(float("nan"))
    for _ in range(3):
        await finish([b.step()])
    b.fill(2)
    await finish([waiting, b.step()])
    assert a.value == b.value == 1.5


async def step_raggedly(early, late):
    controls = [trainer.step() for trainer in early]
    await trio.sleep(0.5)
    await finish([*controls, *(trainer.step() for trainer in late)], within=1)
    assert {len(each.report.members) for each in (*early, *late)} == {len(early) + len(late)}


@simulated
async def test_when_all_have_given_up_a_step_the_first_two_back_await_the_rest(world):
    a, b, c, d = trainers = await start_trainers(world, 4)
    await average(trainers)
    d.fill(float("nan"))
    await finish([trainer.step(allow_retries=False) for trainer in trainers])
    d.fill(0)
    await step_raggedly([a, b], [c, d])


@simulated
async def test_a_cancel_long_ago_is_no_reason_to_go_without_a_peer(world):
    a, b, c = trainers = await start_trainers(world, 3)
    await average(trainers)
    control = c.step(require_trigger=True)
    await trio.sleep(1)
    control.cancel()
    await trio.sleep(200)
    await step_raggedly([a, b], [c])


@simulated
async def test_a_latecomers_old_deadline_does_not_rush_the_next_round(world):
    a, b, c, d = trainers = await start_trainers(world, 4, straggler_timeout=20)
    await average(trainers)
    late = d.step(require_trigger=True, timeout=15)
    await average([a, b, c], within=21)
    late.allow_allreduce()
    controls = [a.step()]
    await trio.sleep(0.5)
    await finish([late, *controls, b.step(), c.step()], within=1)
    assert len(d.report.members) == 4


@simulated
async def test_a_trigger_that_never_comes_delays_only_one_round_for_long(world):
    a, b, c = await start_trainers(world, 3, straggler_timeout=20)
    c.step(require_trigger=True)
    await average([a, b], within=21)
    await average([a, b], within=1.5)
    assert named(a.report) == {"c": "straggler"}


@simulated
async def test_a_retry_after_a_kill_does_not_wait_for_a_peer_that_came_during_the_round(world):
    *survivors, dead = trainers = await start_slow(world, min_matchmaking_time=15)
    await average(trainers, within=20)
    controls = await mid_round(trainers)
    await start_trainer(world, "new", world.seed_peer, size=500_000)
    dead.process.kill()
    await finish([controls[each] for each in survivors], within=3)
    assert [each.report.attempts for each in survivors] == [2] * 3


@simulated
async def test_a_trainer_that_finishes_before_the_others_is_said_to_have_left(world, caplog):
    *others, early = learners = await start_learners(world, 3, num_inner_steps=4)
    await together(learners, lambda each: each.train_to(8, finish=each is early))
    caplog.clear()
    await together(others, Learner.train_to, 12)
    assert named(others[0].rounds.last_round) == {early.name: "left"}
    assert "without" not in caplog.text


@pytest.mark.parametrize("slow", [0, 1])
@simulated
async def test_much_gather_data_on_a_slow_link_loses_nobody(world, slow):
    trainers = await start_trainers(world, 3, size=3000)
    trainers[slow].host.rate = 30_000
    await finish([trainers[0].step(bytes(700_000)), trainers[1].step(), trainers[2].step()], within=100)
    check_survivors(trainers, 2, {})
    assert trainers[0].report.attempts == 1


@simulated
async def test_a_short_stall_of_the_coordinator_aborts_nothing(world):
    trainers = await start_slow(world)
    controls = await mid_round(trainers, allow_retries=False)
    trainers[0].process.freeze()
    await trio.sleep(8)
    trainers[0].process.thaw()
    await finish(controls.values())
    check_survivors(trainers, 2.5, {})


@simulated
async def test_a_held_lock_is_named_before_a_short_sender_timeout_blames_the_link(world):
    a, b = trainers = await start_trainers(world, 2, size=50_000, sender_timeout=3, reducer_timeout=3)
    with b.lock.writing():
        controls = [trainer.step() for trainer in trainers]
        await finish(controls[1:])
    assert named(controls[1].exception().report) == {"b": "unresponsive"}
    await finish([controls[0], b.step()])
    assert a.value == 1.5


@simulated
async def test_extreme_values_from_one_member_still_make_a_round_that_all_can_read(world):
    a, b, c = trainers = await start_trainers(world, 3)
    c.participant.applied = RoundMark(b"x", 2**63 - 2, {})
    strangers = [Identity(index.to_bytes(32)).peer_id for index in range(4000)]
    many = tuple(Exclusion(each, "x", Phase.ALLREDUCE, Reason.LEFT, "\U0001f600" * 2000) for each in strangers)
    amend = c.participant.amend
    c.participant.amend = lambda join: amend(replace(join, excluded=many))
    await finish([a.step(), b.step(bytes(3_000_000)), c.step()])
    assert [each.value for each in trainers] == [2] * 3


@simulated
async def test_a_step_that_times_out_during_a_hand_over_does_not_call_itself_unreachable(world):
    b, c = await start_trainers(world, 2)
    host = world.add_host()
    host.clock_skew = -600  # which makes it the most senior
    world.block([host], [c.host])
    control = c.step(timeout=5)
    await start_trainer(world, "senior", world.seed_peer, host=host)
    await finish([control], within=6)
    assert b.matchmaker.followed.member.contact.name == "senior"
    assert "turning to a new coordinator, senior" in str(control.exception())
    await finish([control := c.step(timeout=12)], within=13)
    assert named(control.exception().report) == {c.name: "unreachable"}


@simulated
async def test_a_peer_that_steps_and_then_falls_silent_is_not_said_to_have_missed_its_step(world):
    a, b, c = trainers = await start_trainers(world, 3, straggler_timeout=2)
    await average(trainers)
    c.step()
    await trio.sleep(0.1)
    c.process.freeze()
    await trio.sleep(10)
    await average([a, b])
    assert [each.detail for each in a.report.excluded] == ["it called step, but then fell silent"]


@pytest.mark.parametrize("newcomers", [0, 4])
@simulated
async def test_the_pause_before_a_first_round_is_no_warning_unless_newcomers_prolong_it(world, caplog, newcomers):
    caplog.set_level(logging.INFO, "p2pavg")
    controls = [each.step() for each in await start_trainers(world, 2, min_matchmaking_time=15)]
    for number in range(newcomers):
        await trio.sleep(8)
        controls.append((await start_trainer(world, f"n{number}", world.seed_peer, min_matchmaking_time=15)).step())
    await finish(controls, 20)
    assert {len(each.result()) for each in controls} == {2 + newcomers}
    levels = {record.levelno for record in caplog.records if "others may be starting" in record.getMessage()}
    assert levels == ({logging.INFO, logging.WARNING} if newcomers else {logging.INFO})

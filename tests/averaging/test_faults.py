"""Each known way for a round to go wrong, as a short story on the simulated network."""

import pytest
import torch
import trio
from msgspec.structs import replace

from p2pavg import AllreduceException, Exclusion, Float16Compression, MatchmakingException, Reason
from p2pavg.allreduce.carrier import Carrier
from p2pavg.averaging.request import Agenda, RoundRequest, Signals
from p2pavg.errors import ConnectionLostError
from p2pavg.matchmaking.report import Phase
from p2pavg.net.values import pack
from tests.dht import swarm
from tests.sim.trainers import average, finish, named, start_trainer, start_trainers, when
from tests.sim.world import simulated, until

SECONDS = 4 / 3  # for a slow link to carry the payload once, so that a round of four takes about two
PEER_TIMEOUT = 15


async def start_slow(world, count=4, each=None, size=500_000, **options):
    trainers = await start_trainers(world, count, each, size=size, **options)
    for trainer in trainers:
        trainer.host.rate = 4 * size / SECONDS
    return trainers


async def mid_round(trainers, **options):
    controls = {trainer: trainer.step(**options) for trainer in trainers}
    await until(lambda: all(trainer.participant.round for trainer in trainers), 5)
    await trio.sleep(0.5)
    assert not any(trainer.participant.ready for trainer in trainers)
    return controls


def check_survivors(survivors, mean, lost):
    for trainer in survivors:
        assert trainer.value == pytest.approx(mean, rel=1e-6)
        assert trainer.value == survivors[0].value
        assert set(trainer.report.members) == {each.id for each in survivors}
        assert named(trainer.report) == lost


@pytest.mark.parametrize("victim", range(4))
@simulated
async def test_a_peer_killed_mid_round_leaves_the_survivors_their_mean_and_its_name(world, victim):
    trainers = await start_slow(world, min_matchmaking_time=1)
    controls = await mid_round(trainers)
    dead = trainers.pop(victim)
    dead.process.kill()
    await finish([controls[each] for each in trainers], within=3)
    check_survivors(trainers, (10 - victim - 1) / 3, {dead.name: "disconnected"})
    assert trainers[0].report.attempts == 2


@pytest.mark.parametrize("victim", [0, 2])
@simulated
async def test_a_peer_frozen_mid_round_is_dropped_told_why_and_comes_back(world, victim, caplog):
    trainers = await start_slow(world)
    controls = await mid_round(trainers)
    frozen = trainers.pop(victim)
    frozen.process.freeze()
    await finish([controls[each] for each in trainers], within=PEER_TIMEOUT + 4)
    check_survivors(trainers, (10 - victim - 1) / 3, {frozen.name: "unresponsive"})
    frozen.process.thaw()
    await trio.sleep(5)
    assert frozen.value == victim + 1
    assert f"without this peer, {frozen.name}" in caplog.text
    await finish([controls[frozen], *(each.step() for each in trainers)])
    assert frozen.value == trainers[0].value
    assert (frozen.report.missed_rounds, named(frozen.report)) == (1, {frozen.name: "unresponsive"})


@pytest.mark.parametrize("told", range(3))
@simulated
async def test_the_coordinator_dies_while_it_sends_commit(world, told):
    """If one member has heard it, the others hold their results until they hear of that. Otherwise they try again."""
    a, *others = trainers = await start_trainers(world, 4)
    for deaf in others[told:]:
        world.delays[a.host.ip, deaf.host.ip] = 1.0
    controls = [trainer.step() for trainer in trainers]
    await until(lambda: a.participant.applied, 20, step=0.001)
    await trio.sleep(0.1)
    a.process.kill()
    for deaf in others[told:]:
        world.reset(deaf.host, a.host)
    await finish(controls[1:])
    assert {each.value for each in others} == {2.5 if told else 3}
    assert len({each.report.round_id for each in others}) == 1


@simulated
async def test_a_member_that_heard_commit_passes_it_on_before_it_exits(world):
    a, b, c, d = trainers = await start_trainers(world, 4)
    for deaf in (c, d):
        world.delays[a.host.ip, deaf.host.ip] = 1.0
    controls = [trainer.step() for trainer in trainers]
    await finish([controls[1]], within=20)
    a.process.kill()
    for each in (b, c, d):
        world.reset(each.host, a.host)
    await b.process.exit()
    await finish(controls[2:])
    assert b.value == c.value == d.value == 2.5


@simulated
async def test_a_peer_that_never_steps_is_named_left_behind_told_and_let_back_in(world, caplog):
    a, b, c = trainers = await start_trainers(world, 3, straggler_timeout=30)
    await average(trainers)
    controls = [a.step(), b.step()]
    await trio.sleep(10)
    assert "no step yet from c" in caplog.text
    assert await finish(controls, within=21) > 19
    assert named(a.report) == {"c": "straggler"}
    assert "went on without this peer, c" in caplog.text
    await average(trainers, within=1)
    assert (c.report.missed_rounds, named(c.report), named(a.report)) == (1, {"c": "straggler"}, {})


@simulated
async def test_a_missing_trigger_makes_a_straggler(world):
    a, b, c = await start_trainers(world, 3, straggler_timeout=20)
    late = c.step(require_trigger=True)
    assert await finish([a.step(), b.step()], within=21) > 19
    assert (a.value, c.value, named(a.report)) == (1.5, 3, {"c": "straggler"})
    late.allow_allreduce()
    await finish([late, a.step(), b.step()], within=1)
    assert c.value == 2


@simulated
async def test_latecomers_form_no_second_group(world):
    a, b, c, d = trainers = await start_trainers(world, 4, straggler_timeout=5)
    await average(trainers)
    await average([a, b], within=6)
    late = [c.step(), d.step()]
    await trio.sleep(60)
    assert not any(control.done() for control in late)
    first = a.step()
    await trio.sleep(2)
    await finish([*late, first, b.step()], within=1)
    assert [len(each.report.members) for each in trainers] == [4] * 4
    assert [each.report.missed_rounds for each in trainers] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"size": 20}, r"tensor 0 is float32\[20\].* on {odd} .* but float32\[18\].* on {other}"),
        ({"tensors": [torch.zeros(18).half()]}, r"tensor 0 is float16\[18\].* on {odd} .* but float32"),
        ({"compression": Float16Compression()}, r"Float16Compression on {odd} .* but .*NoCompression on {other}"),
        ({"tensors": [torch.zeros(18), torch.zeros(1)]}, r"tensor 1 is float32\[1\].* on {odd} .* but missing"),
    ],
)
@pytest.mark.parametrize("index", [0, 2])
@simulated
async def test_the_odd_one_out_is_refused_before_any_transfer(world, odd, words, index):
    trainers = await start_trainers(world, 3, {index: odd}, size=18)
    controls = [trainer.step() for trainer in trainers]
    await finish(controls)
    refused = trainers.pop(index)
    with pytest.raises(MatchmakingException, match=words.format(odd=refused.name, other=trainers[0].name)) as caught:
        controls[index].result()
    assert (named(caught.value.report), caught.value.report.bytes_sent) == ({refused.name: "schema_mismatch"}, {})
    check_survivors(trainers, (6 - index - 1) / 2, {refused.name: "schema_mismatch"})


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize("victim", [0, 1])
@simulated
async def test_a_non_finite_peer_is_named_and_the_others_get_a_finite_mean(world, poison, victim):
    trainers = await start_trainers(world, 3)
    trainers[victim].tensors[0][17] = poison
    controls = [trainer.step() for trainer in trainers]
    await finish(controls, within=1)
    sick = trainers.pop(victim)
    with pytest.raises(AllreduceException, match="tensor 0 has a NaN or an infinity") as caught:
        controls[victim].result()
    assert named(caught.value.report) == {sick.name: "non_finite"}
    check_survivors(trainers, (6 - victim - 1) / 2, {sick.name: "non_finite"})


@pytest.mark.parametrize(("period", "pair"), [(0.7, (0, 1)), (0.2, (2, 3))])
@simulated
async def test_a_link_that_is_reset_again_and_again_loses_nobody(world, period, pair):
    trainers = await start_slow(world)
    one, other = (trainers[index] for index in pair)
    controls = await mid_round(trainers)
    for _ in range(int(60 / period)):
        if not all(control.done() for control in controls.values()):
            world.reset(one.host, other.host)
            await trio.sleep(period)
    check_survivors(trainers, 2.5, {})
    assert [set(each.report.resets) for each in (one, other)] == [{other.id}, {one.id}]
    assert all(each.report.attempts == 1 for each in trainers)
    assert not any(each.report.resets for each in trainers if each not in (one, other))


@pytest.mark.parametrize("sleeper", [0, 1])
@simulated
async def test_a_peer_that_stalls_between_rounds_is_awaited_and_reports_it(world, sleeper, caplog):
    trainers = await start_trainers(world, 3)
    await average(trainers)
    writer = trainers.pop(sleeper)
    writer.process.freeze()
    controls = [trainer.step() for trainer in trainers]
    await trio.sleep(40)
    writer.process.thaw()
    await finish([*controls, writer.step()], within=2)
    check_survivors([*trainers, writer], 2, {})
    assert "This peer stalled for 40 s" in caplog.text


@simulated
async def test_a_very_slow_link_that_keeps_moving_is_never_dropped(world):
    trainers = await start_slow(world, 3, size=100_000, peer_timeout=4)
    trainers[1].host.rate = 10_000
    assert await finish([trainer.step(timeout=5) for trainer in trainers], within=200) > 10 * 4
    check_survivors(trainers, 2, {})


@simulated
async def test_two_members_that_cannot_reach_each_other_both_stay_in_without_shares(world):
    _, b, c, _ = trainers = await start_trainers(world, 4, size=50_000)
    world.block([b.host], [c.host])
    await average(trainers, within=PEER_TIMEOUT + 2)
    check_survivors(trainers, 2.5, {})
    await average(trainers, within=1)
    assert c.id not in b.report.bytes_sent


@simulated
async def test_a_peer_whose_tensors_stay_locked_is_the_only_one_dropped(world):
    a, b, c = trainers = await start_trainers(world, 3, size=50_000)
    with b.lock.writing():
        controls = [trainer.step() for trainer in trainers]
        await finish(controls, within=PEER_TIMEOUT + 1)
    with pytest.raises(AllreduceException, match="locked by get_tensors"):
        controls[1].result()
    check_survivors([a, c], 2, {"b": "unresponsive"})


@simulated
async def test_a_cancel_mid_round_withdraws_one_and_the_others_finish(world):
    a, b, c = trainers = await start_slow(world, 3)
    controls = await mid_round(trainers)
    assert controls[b].cancel()
    await finish(controls.values(), within=3)
    assert b.value == 2
    check_survivors([a, c], 2, {"b": "cancelled"})


@pytest.mark.parametrize("at_once", [False, True])
@simulated
async def test_one_that_cancelled_is_not_awaited(world, at_once):
    a, b, c = trainers = await start_trainers(world, 3)
    await average(trainers)
    control = c.step(require_trigger=True)
    if not at_once:
        await trio.sleep(1)
    control.cancel()
    await average([a, b], within=0.5)
    assert named(a.report) == {"c": "cancelled"}


@simulated
async def test_a_cancel_after_ready_is_refused_and_the_round_is_applied(world):
    a, b = await start_trainers(world, 2)
    controls, answers = [a.step(), b.step()], []
    when(world, lambda: b.participant.ready, lambda: answers.append(controls[1].cancel()))
    await finish(controls)
    assert (answers, a.value, b.value, len(controls[1].result())) == ([False], 1.5, 1.5, 2)


@simulated
async def test_without_retries_an_abort_raises_and_leaves_the_tensors_untouched(world):
    a, b, c = trainers = await start_slow(world, 3)
    controls = await mid_round(trainers, allow_retries=False)
    c.process.kill()
    await finish([controls[a], controls[b]], within=1)
    with pytest.raises(AllreduceException, match=r"c \(.*disconnected") as caught:
        controls[a].result()
    assert not isinstance(caught.value, MatchmakingException)
    assert (a.value, b.value, named(caught.value.report)["c"]) == (1, 2, "disconnected")


@simulated
async def test_a_killed_client_is_named_after_peer_timeout(world):
    a, b, c = trainers = await start_slow(world, 3, {2: {"client": True}})
    controls = await mid_round(trainers)
    c.process.kill()
    await finish([controls[a], controls[b]], within=PEER_TIMEOUT + 3)
    check_survivors([a, b], 1.5, {"c": "disconnected"})


@simulated
async def test_the_seed_may_die_and_a_peer_may_restart_with_its_identity(world):
    a, b, c = trainers = await start_trainers(world, 3)
    await average(trainers)
    world.seed_peer.process.kill()
    a.process.kill()
    again = await start_trainer(world, "a", b, host=a.host, identity=a.node.config.identity, value=5)
    await average([again, b, c], within=2)
    assert (again.id, again.value, b.value, again.report.missed_rounds) == (a.id, 3, 3, 1)


@simulated
async def test_both_sides_of_a_partition_rejoin_and_one_learns_that_it_is_stale(world):
    trainers = await start_trainers(world, 5, straggler_timeout=20)
    large, small = trainers[:3], trainers[3:]
    await average(trainers)
    world.block([each.host for each in (world.seed_peer, *large)], [each.host for each in small])
    await average(trainers, within=45)
    assert [len(each.report.members) for each in trainers] == [3, 3, 3, 2, 2]
    await trio.sleep(200)
    world.heal()
    await trio.sleep(30)
    await average(trainers)
    assert [len(each.report.members) for each in trainers] == [5] * 5
    assert [each.report.missed_rounds for each in trainers] == [0, 0, 0, 1, 1]
    assert all(named(each.report) == {each.name: "stale"} for each in small)


@simulated
async def test_a_returning_coordinator_awaits_a_member_whose_path_to_it_mends_last(world):
    a, b, c, d = trainers = await start_trainers(world, 4, straggler_timeout=20)
    await average(trainers)
    world.block([a.host], [each.host for each in (world.seed_peer, b, c, d)])
    await average([b, c, d], within=45)
    world.delays[b.host.ip, c.host.ip] = 0.5  # so c turns back to a before it hears of b's round, which b then aborts
    controls = [each.step() for each in trainers]
    await until(lambda: b.participant.round, 5, step=0.001)
    for still_cut in ([b, d], [d], []):
        world.blocked.clear()
        world.block([a.host], [each.host for each in still_cut])
        world.retransmit()
        await trio.sleep(1)
    await finish(controls)
    assert b.report.attempts == 2
    assert [len(each.report.members) for each in trainers] == [4] * 4
    assert named(b.report) == {}


@simulated
async def test_a_coordinator_whose_commit_reached_nobody_is_the_one_that_is_stale(world):
    a, *others = trainers = await start_trainers(world, 4)
    await average(trainers)
    rest = [each.host for each in (world.seed_peer, *others)]
    when(
        world,
        lambda: all(each.participant.ready for each in others),
        lambda: world.block([a.host], rest, both_ways=False),
    )
    await average(trainers, within=45)
    assert [len(each.report.members) for each in trainers] == [4, 3, 3, 3]
    world.heal()
    await trio.sleep(5)
    await average(trainers)
    assert [each.report.missed_rounds for each in trainers] == [1, 0, 0, 0]


@simulated
async def test_clocks_may_be_apart_and_jump(world):
    hosts = [world.add_host() for _ in range(3)]
    hosts[0].clock_skew, hosts[2].clock_skew = 600, -600
    trainers = await start_trainers(world, 3, {index: {"host": host} for index, host in enumerate(hosts)})
    for jump in (0, 3600, -7200):
        controls = [trainer.step(timeout=10) for trainer in trainers[:2]]
        await trio.sleep(0.2)
        hosts[1].clock_skew += jump
        await finish([*controls, trainers[2].step()], within=2)
        check_survivors(trainers, 2, {})
        await trio.sleep(100)


@simulated
async def test_a_peer_that_joins_and_dies_before_its_first_round_is_named(world):
    a, b, c = await start_trainers(world, 3)
    c.step()
    await trio.sleep(0.1)
    c.process.kill()
    await trio.sleep(1)
    await average([a, b])
    check_survivors([a, b], 1.5, {"c": "disconnected"})


@simulated
async def test_lanes_that_are_answered_and_then_always_break_end_the_round(world, monkeypatch):
    async def reset(*_, **__):
        raise ConnectionLostError("reset")

    trainers = await start_trainers(world, 2, size=50_000)
    monkeypatch.setattr(Carrier, "carry", reset)
    controls = [trainer.step(allow_retries=False) for trainer in trainers]
    await finish(controls, within=40)
    assert "lost 32 lanes to it in a row" in str(controls[0].exception())


@simulated
async def test_a_member_whose_gather_data_is_unreadable_is_named_and_the_others_go_on(world):
    a, b, c = await start_trainers(world, 3)
    amend = c.participant.amend
    c.participant.amend = lambda join: amend(replace(join, gather=b"\xc1"))
    await finish([a.step(), b.step(), control := c.step()])
    assert "its gather data is unreadable" in str(control.exception())
    check_survivors([a, b], 1.5, {"c": "schema_mismatch"})


@simulated
async def test_a_caller_may_reject_a_member_and_choose_each_attempts_weights(world):
    async def drive(trainer):
        request, groups = RoundRequest(payload=trainer.payload, lock=trainer.lock, gather=pack(None)), []
        async with trainer.rounds.step(request, Signals(weight=1, triggered=True)) as step:
            while not step.report:
                groups.append(len(gathered := await step.find_group()))
                if c.id in gathered:
                    await step.reject(Exclusion(c.id, "c", Phase.ALLREDUCE, Reason.SCHEMA_MISMATCH, "odd"))
                else:
                    stale = Exclusion(b.id, "b", Phase.MATCHMAKING, Reason.STALE, "behind")
                    await step.attempt(Agenda(trainer.payload, [stale]))
        return groups

    a, b, c = await start_trainers(world, 3)
    control = c.step()
    assert await swarm.together(a.process.run(drive, a), b.process.run(drive, b)) == [[3, 3, 2]] * 2
    check_survivors([a, b], 1, {"b": "stale", "c": "schema_mismatch"})
    assert (c.value, named(control.exception().report)["c"]) == (3, "schema_mismatch")


@pytest.mark.parametrize("seed", range(4))
@simulated
async def test_a_deadline_that_meets_an_abort_is_not_held_against_the_next_attempt(world, seed):
    a, b = trainers = await start_trainers(world, 2, size=50_000, min_group_size=1, allreduce_timeout=0.5)
    a.host.rate = b.host.rate = 50_000
    controls = [trainer.step() for trainer in trainers]
    await until(lambda: a.participant.round, 5)
    await trio.sleep(0.1)
    a.rounds.steps[0]._unstaged.deadline = b.rounds.steps[0]._unstaged.deadline + world.latency
    await finish(controls, within=40)
    assert controls[1].exception()

"""Stories in which a healthy peer could be forgotten, shunned or blamed, on the simulated network."""

import dataclasses
import itertools
import random

import pytest
import trio

from p2pavg import Reason
from p2pavg.net.link import Fault
from p2pavg.net.routes.messages import REQUEST_ROUTE
from tests.averaging.test_faults import PEER_TIMEOUT, check_survivors, mid_round, start_slow
from tests.sim.trainers import average, finish, start_trainers
from tests.sim.world import simulated, until


@simulated
async def test_a_holder_awaits_the_members_of_its_round_even_if_its_roster_had_lost_them(world):
    a, b, c, d = trainers = await start_trainers(world, 4)
    for deaf in (c, d):
        world.delays[a.host.ip, deaf.host.ip] = 1.0
    for other in (b, c):
        d.matchmaker.roster.remove(other.matchmaker.mailbox, Fault(Reason.DISCONNECTED, "its lease ran out"))
    d.matchmaker._registration.read = trio.sleep_forever
    world.delays[b.host.ip, d.host.ip] = 1.0
    controls = [trainer.step() for trainer in trainers]
    await finish([controls[1]], within=20)
    a.process.kill()
    world.reset(d.host, a.host)
    world.delays[a.host.ip, d.host.ip] = 0.001
    await finish(controls[2:], within=20)
    assert b.value == c.value == d.value == 2.5


@simulated
async def test_a_roster_keeps_its_live_members_between_two_reads(world):
    trainers = await start_trainers(world, 4, peer_timeout=2, straggler_timeout=3)
    for _ in range(45):
        await trio.sleep(1)
        assert [len(trainer.matchmaker.roster.entries) for trainer in trainers] == 4 * [4]


@pytest.mark.parametrize("seed", range(4))
@simulated
async def test_peers_behind_one_nat_vouch_for_each_other_and_the_one_outside_stays_in(world, seed):
    outside, *inside = trainers = await start_trainers(world, 4, size=50_000)
    reaches, hidden = outside.host._reaches, [trainer.host for trainer in inside]
    outside.host._reaches = lambda target: target not in hidden and reaches(target)
    for trainer in inside:  # otherwise they would dial back, and keep their shares
        trainer.node.rpc.withdraw(REQUEST_ROUTE)
    await average(trainers, within=PEER_TIMEOUT + 2)
    check_survivors(trainers, 2.5, {})
    await average(trainers, within=1)
    assert [list(trainer.report.bytes_sent) for trainer in inside] == 3 * [[outside.id]]


@pytest.mark.parametrize("victim", [0, 3])
@simulated
async def test_those_whom_a_cut_off_peer_blamed_are_awaited_when_it_returns(world, victim):
    trainers = await start_slow(world)
    controls = await mid_round(trainers)
    others = [each for each in trainers if each is not trainers[victim]]
    world.block([trainers[victim].host], [each.host for each in (world.seed_peer, *others)])
    await finish([controls[each] for each in others], within=2 * PEER_TIMEOUT)
    await trio.sleep(PEER_TIMEOUT)
    blamed = {each.peer_id for each in trainers[victim].participant.join.excluded}
    world.heal()
    late = [each for each in others if each.id in blamed][-1]
    others.remove(late)
    await until(lambda: late.node.connected(trainers[victim].id), PEER_TIMEOUT)  # it had counted as vanished
    world.block([trainers[victim].host], [late.host])
    await trio.sleep(PEER_TIMEOUT)
    early = [each.step() for each in others]
    await trio.sleep(3)
    world.heal()
    await trio.sleep(PEER_TIMEOUT)
    await finish([late.step(), *early, controls[trainers[victim]]], within=10)
    assert [len(each.report.members) for each in trainers] == [4] * 4


@pytest.mark.parametrize("seed", range(2))
@simulated
async def test_links_that_have_mended_do_not_hide_the_one_that_is_cut_now(world, seed):
    trainers = await start_trainers(world, 5, size=50_000)
    await average(trainers)
    # The coordinator's links stay whole, and it takes no share, so in the end every possible owner is under suspicion.
    trainers[0].rounds.settings = dataclasses.replace(trainers[0].rounds.settings, bandwidth=0)
    pairs = list(itertools.combinations(trainers[1:], 2))
    random.Random(seed).shuffle(pairs)
    for one, other in pairs:
        world.block([one.host], [other.host])
        await average(trainers, within=PEER_TIMEOUT + 2)
        check_survivors(trainers, 3, {})
        await average(trainers, within=1)
        world.heal()

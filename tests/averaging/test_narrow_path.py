"""A path that drops large packets, as one with a wrong MTU does, and a saturated one, which only looks like it."""

import pytest
import trio

from p2pavg import MatchmakingException
from p2pavg.matchmaking.path_check import passes_large_packets
from tests.sim.trainers import average, finish, named, start_trainers
from tests.sim.world import simulated, until

TIMEOUT = 5


async def start_narrow(world, index, way, each=None, size=3000):
    trainers = await start_trainers(world, 3, each, size=size, peer_timeout=TIMEOUT)
    await average(trainers)
    victim = trainers.pop(index)
    ends = [[victim.host], list(world.hosts.values())]
    world.drop_large(*ends[:: -1 if way == "in" else 1], both_ways=way == "both")
    return victim, trainers


async def start_aside(world):
    victim, others = await start_narrow(world, 0, "out")
    victim.matchmaker.path.suspect()
    await until(lambda: victim.matchmaker.member.aside, 2 * TIMEOUT)
    return victim, others


@pytest.mark.parametrize("way", ["in", "out", "both"])
@pytest.mark.parametrize("index", [0, 2], ids=["the coordinator", "a member"])
@simulated
async def test_the_peer_with_the_path_stands_aside_until_it_mends(world, index, way):
    victim, others = await start_narrow(world, index, way)
    refused = victim.step(timeout=3 * TIMEOUT)
    await average(others, within=2 * TIMEOUT)
    assert named(others[0].report) == {victim.name: "unreachable"}
    await finish([refused], within=4 * TIMEOUT)
    with pytest.raises(MatchmakingException, match="its path drops large packets"):
        refused.result()
    await average(others, within=0.5)
    world.heal()
    await until(lambda: not victim.matchmaker.member.aside, 2 * TIMEOUT)
    await trio.sleep(1)
    assert [len(each) for each in await average([victim, *others])] == [3] * 3


@simulated
async def test_one_narrow_link_puts_nobody_aside(world):
    trainers = await start_trainers(world, 3, size=3000, peer_timeout=TIMEOUT)
    await average(trainers)
    world.drop_large([trainers[1].host], [trainers[2].host])
    assert [len(each) for each in await average(trainers, within=2 * TIMEOUT)] == [3] * 3
    await trio.sleep(TIMEOUT)
    assert [len(each) for each in await average(trainers, within=0.5)] == [3] * 3


@simulated
async def test_checking_a_path_costs_the_witness_only_a_few_kilobytes(world):
    doubter, witness = await start_trainers(world, 2)
    before = witness.host.bytes_sent
    assert await doubter.process.run(passes_large_packets, doubter.node, witness.node.contact)
    await trio.sleep(1)
    assert witness.host.bytes_sent - before < 20_000


@simulated
async def test_a_coordinator_that_never_steps_finds_out_from_its_connections(world):
    victim, others = await start_narrow(world, 0, "in")
    await finish([each.step(bytes(5000)) for each in others], within=4 * TIMEOUT)
    assert named(others[0].report) == {victim.name: "unreachable"}


@simulated
async def test_a_client_whose_join_never_arrives_finds_out_too(world):
    victim, _ = await start_narrow(world, 2, "out", {2: {"client": True}})
    victim.step(bytes(5000))
    await until(lambda: victim.matchmaker.member.aside, 3 * TIMEOUT)


@simulated
async def test_a_peer_that_never_retries_finds_out_from_the_abort(world):
    victim, others = await start_narrow(world, 2, "both")
    await finish([each.step(allow_retries=False) for each in (victim, *others)], within=2 * TIMEOUT)
    await until(lambda: victim.matchmaker.member.aside, 2 * TIMEOUT)


@simulated
async def test_a_peer_whose_lanes_stall_and_resume_in_smaller_frames_finds_out_without_an_abort(world):
    victim, others = await start_narrow(world, 2, "in", {2: {"client_mode": True}}, size=1000)
    await average([victim, *others])
    assert (victim.report.attempts, bool(victim.report.resets)) == (1, True)
    await until(lambda: victim.matchmaker.member.aside, 2 * TIMEOUT)


@pytest.mark.parametrize("by_itself", [False, True], ids=["by another program", "by its own round"])
@simulated
async def test_a_peer_whose_uplink_is_three_seconds_behind_stays_in(world, caplog, by_itself):
    first, *_ = trainers = await start_trainers(world, 3, size=200_000 if by_itself else 3000)
    await average(trainers)
    if by_itself:
        first.host.go_home(200_000, 20_000, 3.1)
    else:
        first.host.queued_ahead = 3.1
    steps = [each.step() for each in trainers]
    await trio.sleep(1)
    first.matchmaker.path.suspect()
    assert await first.process.run(passes_large_packets, first.node, world.seed_peer.dht.node.contact)
    await finish(steps, within=90)
    assert [len(each) for each in await average(trainers, within=90)] == [3] * 3
    assert ("large packets" in caplog.text, "frozen" in caplog.text, "aborted" in caplog.text) == (False,) * 3


@simulated
async def test_a_queue_that_only_small_packets_skip_is_no_narrow_path(world):
    doubter, witness = await start_trainers(world, 2)
    doubter.host.rate, doubter.host.busy_until["up"] = 1e6, trio.current_time() + 6
    assert await doubter.process.run(passes_large_packets, doubter.node, witness.node.contact)


@simulated
async def test_one_large_packet_that_is_lost_makes_no_narrow_path(world):
    doubter, witness = await start_trainers(world, 2)

    def lose_the_first(stream, count):
        if count >= 3000:
            world.drop_large([doubter.host], [witness.host])
        elif world.narrow:
            world.on_send, world.narrow = None, set()

    world.on_send = lose_the_first
    assert await doubter.process.run(passes_large_packets, doubter.node, witness.node.contact)
    assert world.on_send is None


@pytest.mark.parametrize("way", ["in", "out"])
@simulated
async def test_a_narrow_path_is_found_also_while_it_is_saturated(world, way):
    victim, *_ = await start_trainers(world, 3)
    victim.host.queued_ahead = 1
    world.drop_large(*[[victim.host], list(world.hosts.values())][:: -1 if way == "in" else 1], both_ways=False)
    victim.matchmaker.path.suspect()
    await until(lambda: "its path drops large packets" in victim.matchmaker.member.aside, 30)


@simulated
async def test_a_peer_stays_aside_while_its_witnesses_are_there_and_cannot_be_asked(world, monkeypatch):
    victim, _ = await start_aside(world)

    async def no_answer(node, contact):
        await trio.sleep(1)

    monkeypatch.setattr("p2pavg.matchmaking.path_check.passes_large_packets", no_answer)
    await trio.sleep(4 * TIMEOUT)
    assert victim.matchmaker.member.aside


@simulated
async def test_a_peer_stays_aside_although_its_path_has_cost_it_every_contact(world):
    victim, _ = await start_aside(world)
    victim.matchmaker.path._known = list
    await trio.sleep(4 * TIMEOUT)
    assert victim.matchmaker.member.aside


@simulated
async def test_a_peer_that_stood_aside_goes_on_once_its_witnesses_have_gone(world):
    victim, others = await start_aside(world)
    for each in (*others, world.seed_peer):
        each.process.kill()
    await until(lambda: not victim.matchmaker.member.aside, 4 * TIMEOUT)

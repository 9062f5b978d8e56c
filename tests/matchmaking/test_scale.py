"""What a large roster sends. `scripts/benchmark scale` has the full sizes."""

from collections import Counter

import trio

from p2pavg.matchmaking import peer, roster
from p2pavg.matchmaking.messages import Board
from tests.sim.crowd import Crowd
from tests.sim.learners import Learner, start_learners, together
from tests.sim.trainers import start_trainers
from tests.sim.world import simulated, until


@simulated
async def test_the_coordinator_sends_little_between_rounds_and_in_one_whatever_trainers_log(world):
    crowd = Crowd(world, metrics=32, pace=0.2)
    crowd.start(await crowd.add(12, num_inner_steps=15))
    await trio.sleep(1)
    between = await crowd.uploads.during(trio.sleep, 1)
    assert between[crowd.coordinator.host] < 0.3e6 / 8
    assert (await crowd.uploads.during(crowd.reach, 1))[crowd.coordinator.host] < 200_000
    assert {(each.opt.last_round.num_peers, len(each.opt.last_round.metrics)) for each in crowd.learners} == {(12, 32)}


@simulated
async def test_news_waits_for_a_connection_that_is_behind_and_is_whole_after_a_reset(world, monkeypatch):
    def samples_known_to(learner):
        return learner.opt.tracker.global_progress.samples_accumulated

    def note_board(link, to, sender, body, sequence=None):
        boards[to] += isinstance(body, Board)
        send_once(link, to, sender, body, sequence)

    boards, send_once = Counter(), peer.send_once
    monkeypatch.setattr(peer, "send_once", note_board)
    monkeypatch.setattr(peer, "BACKLOG", 200)
    first, second, behind = learners = await start_learners(world, 3, num_inner_steps=100, pace=0.2)
    await together(learners, Learner.step)
    world.block([first.host], [behind.host])
    boards.clear()
    await second.do(lambda: second.train_to(30, finish=False))
    assert boards[behind.matchmaker.mailbox] <= 4  # of 29 changes
    world.heal()
    await until(lambda: samples_known_to(behind) == samples_known_to(first) == 4 * 32, 1)
    world.block([first.host], [behind.host])
    second.process.kill()
    await trio.sleep(1)
    world.reset(first.host, behind.host)
    world.heal()
    await until(lambda: behind.opt.tracker.global_progress.num_peers == 2, 3)


@simulated
async def test_few_members_of_a_large_roster_read_the_leases_and_all_keep_it_up_to_date(world, monkeypatch):
    async def count_reads(*arguments):
        reads.append(trio.current_time())
        return await read_members(*arguments)

    def rosters():
        return {len(each.matchmaker.roster.entries) for each in trainers}

    reads, read_members = [], roster.read_members
    monkeypatch.setattr(roster, "read_members", count_reads)
    monkeypatch.setattr(roster, "READERS", 1)
    trainers = await start_trainers(world, 8, straggler_timeout=2)
    reads.clear()
    for _ in range(60):
        await trio.sleep(1)
        assert rosters() == {8}
    assert 3 <= len(reads) <= 10  # of 24 renewals
    trainers.pop(0).process.kill()
    await until(lambda: rosters() == {7}, 100, step=1)
    assert {each.matchmaker.followed.member.mailbox for each in trainers} == {trainers[0].matchmaker.mailbox}
    world.reset(trainers[0].host)
    await trio.sleep(2)
    assert rosters() == {7}

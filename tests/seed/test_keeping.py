"""A run outlives its trainers: a seed keeps it, and nobody starts it again by accident."""

import statistics
from unittest import mock

import pytest
import torch
import trio
import trio.lowlevel

from p2pavg import Float16Compression, MatchmakingException, Optimizer
from p2pavg.run.keeping.reader import NotServedError
from tests.dht import swarm
from tests.optim.trainers import BATCH, STEPS, assert_identical, flat, make_model
from tests.seed.seeds import Seed, add_reader, fetch, runs
from tests.sim.learners import add_learner, resume, save, start_learners, together, train
from tests.sim.world import simulated, until

EPOCH = STEPS * BATCH  # samples of one peer
STREAMING = {"num_inner_steps": 8, "num_fragments": 2, "overlap_steps": 2}


async def leave(learners):
    await together(learners, lambda each: each.opt.shutdown())


async def finished_run(world, step=2 * STEPS + 1, **options):
    learners = await start_learners(world, 2, **options)
    await together(learners, lambda each: (each.train_to(step), each.opt.shutdown()))
    return learners


def has(snapshot, learner):
    return torch.equal(flat(snapshot.tensors.values()), learner.parameters)


def large(seed=0):
    model = make_model(seed)
    model.ballast = torch.nn.Parameter(torch.zeros(100_000))
    return model


async def handing_over(world, seed, rate):
    """A lone trainer, part of whose second epoch has reached the seed."""
    (only,) = await start_learners(world, 1, large)
    await train([only], 1)
    await until(seed.epochs, 10)
    only.host.rate, only.pace = rate, 0
    await train([only], 2)
    only.begin(only.opt.shutdown)
    await until(lambda: (to := only.driver.recipients) and to.transfer.arrived, 20)
    return only


@pytest.mark.parametrize("options", [{}, {"kind": Optimizer}, STREAMING])
@simulated
async def test_trainers_that_leave_together_go_on_where_they_were_after_the_seeds_restart(world, tmp_path, options):
    seed = await Seed(world, tmp_path).start()
    before = await start_learners(world, 2, **options)
    await train(before, 3)
    await leave(before)
    for each in before:
        each.process.kill()
    await seed.restart()
    after = await start_learners(world, 2, seed=5, **options)
    await together(after, lambda each: each.opt.load_state_from_peers())
    for each in after:
        assert each.position.current.head == before[0].position.current.head
        assert each.opt.ledger == before[0].opt.ledger
        shared = [flat(it.opt._stepper.replica.shared) for it in (each, before[0])]
        assert torch.equal(*shared)
    await together(after, lambda each: each.train_to(before[0].opt.global_step + 9))
    assert_identical(after)
    assert sum(after[0].opt.ledger.values()) == after[0].position.current.samples


@pytest.mark.parametrize("step", [2 * STEPS, 2 * STEPS + 1])
@pytest.mark.parametrize("seed", range(3))
@simulated
async def test_the_final_model_is_there_when_all_have_gone(world, tmp_path, step, seed):
    keeper = await Seed(world, tmp_path).start()
    learners = await finished_run(world, step)
    for each in learners:
        each.process.kill()
    await keeper.restart()
    reader = await add_reader(world)
    assert has(await fetch(reader), learners[0])
    (run,) = await runs(reader)
    assert (run.state, run.samples, run.snapshots[-1].final) == ("finished", 2 * step * BATCH, True)
    assert run.ledger == {"t0": step * BATCH, "t1": step * BATCH}


@simulated
async def test_a_trainer_that_leaves_hands_nothing_over_while_another_stays(world, tmp_path):
    seed = await Seed(world, tmp_path).start()
    one, other = await start_learners(world, 2)
    await train([one, other], 1)
    await until(seed.epochs, 10)
    one.pace = other.pace = 0
    await train([one, other], 4)
    began = trio.current_time()
    await leave([one])
    assert trio.current_time() - began < 1
    assert 4 not in seed.epochs()
    await leave([other])
    assert seed.epochs()[-1] == 4


@simulated
async def test_a_trainer_that_is_killed_in_its_handover_leaves_the_snapshot_before(world, tmp_path):
    seed = await Seed(world, tmp_path).start()
    only = await handing_over(world, seed, rate=1e5)
    only.process.kill()
    await trio.sleep(30)
    assert (seed.epochs(), list(tmp_path.glob("snapshots/*"))) == ([1], seed.files())


@simulated
async def test_a_handover_that_would_take_too_long_ends_early_and_says_what_the_seed_has(world, tmp_path, caplog):
    seed = await Seed(world, tmp_path).start()
    (only,) = await start_learners(world, 1, large, load_state_timeout=40)
    await train([only], 1)
    await until(seed.epochs, 10)
    only.host.rate, only.pace = 1e4, 0
    await train([only], 2)
    began = trio.current_time()
    await leave([only])
    assert 10 < trio.current_time() - began < 35
    assert "would take longer than load_state_timeout=40" in caplog.text
    assert "It has epoch 1 " in caplog.text
    assert "Handing the state of 'run' over to seed" in caplog.text


@pytest.mark.parametrize("fault", ["kill", "freeze", "vanish"])
@simulated
async def test_a_lost_seed_holds_a_trainer_that_leaves_up_for_about_one_timeout(world, tmp_path, caplog, fault):
    seed = await Seed(world, tmp_path).start()
    (only,) = await start_learners(world, 1)
    await train([only], 1)
    await until(seed.epochs, 10)
    getattr(seed.peer.process, fault)()
    await train([only], 2)
    began = trio.current_time()
    await leave([only])
    assert trio.current_time() - began < 22
    assert "hasn't kept epoch 2" in caplog.text


@simulated
async def test_a_trainer_that_leaves_lets_its_only_joiner_finish_the_download(world):
    (donor,) = await start_learners(world, 1, large)
    await train([donor], 2)
    donor.host.rate = 1e5
    joiner = await add_learner(world, model=large(3))
    joiner.begin(joiner.opt.load_state_from_peers)
    await until(donor.driver.count_downloads, 10)
    await leave([donor])
    await until(lambda: not joiner.busy, 5)
    assert_identical([donor, joiner])


@simulated
async def test_a_seed_downloads_for_at_most_a_tenth_of_the_time_and_thins_its_snapshots(world, tmp_path):
    seed = await Seed(world, tmp_path).start()
    (only,) = await start_learners(world, 1, large)
    only.host.rate, busy, samples = 4e5, 0, 1200
    only.begin(only.train, 1000)
    for _ in range(samples):
        await trio.sleep(0.25)
        busy += bool(seed.keeper.store._drafts)
    numbers = [each.number for each in seed.keeper.store.entries["run"]]
    assert 0.03 < busy / samples < 0.11
    assert numbers[-4:] == list(range(numbers[-1] - 3, numbers[-1] + 1))
    assert len(numbers) < numbers[-1]
    assert sorted(tmp_path.glob("snapshots/*.snapshot")) == sorted(seed.files())


@simulated
async def test_a_seed_costs_trainers_on_slow_links_under_a_point_of_their_time_computing(world, tmp_path):
    seed = await Seed(world, tmp_path).start()
    learners = await start_learners(world, 2, large)
    for each in learners:
        each.host.rate = 1e5
    await together(learners, lambda each: each.train(5))
    reports, kept = {}, seed.keeper.store.entries["run"][-1].number
    for each in learners:
        each.begin(each.train, 1000)
    while seed.keeper.store.entries["run"][-1].number < kept + 2:
        reports[learners[0].opt.last_round.epoch] = learners[0].opt.last_round
        await trio.sleep(1)
    computing = [each.compute_seconds for each in reports.values()]
    lengths = [each.compute_seconds + each.wait_seconds + each.exchange_seconds for each in reports.values()]
    undisturbed = computing[0] / statistics.median(lengths)
    assert 0.3 < undisturbed < 0.7
    assert 0 < undisturbed - sum(computing) / sum(lengths) < 0.01


@simulated
async def test_a_trainer_that_is_short_of_memory_declines_a_seed_and_serves_a_joiner(world, tmp_path, monkeypatch):
    monkeypatch.setattr("p2pavg.optim.replica.shared_state.available_memory", lambda: 0)
    seed = await Seed(world, tmp_path).start()
    await train([first := await add_learner(world)], 2)
    joiner = await add_learner(world)
    assert await joiner.do(joiner.opt.load_state_from_peers)
    assert_identical([first, joiner])
    assert (seed.epochs(), "too little free memory" in seed.keeper._runs["run"].failure) == ([], True)


@simulated
async def test_trainers_are_the_donors_while_they_live(world, tmp_path):
    seed = await Seed(world, tmp_path).start()
    await train([await add_learner(world, model=large())], 1)
    await until(seed.epochs, 10)
    joiner, sent = await add_learner(world, model=large(3)), seed.host.bytes_sent
    assert await joiner.do(joiner.opt.load_state_from_peers)
    assert seed.host.bytes_sent - sent < 100_000


@simulated
async def test_a_seed_that_was_down_gets_the_run_from_the_other(world, tmp_path):
    first = await Seed(world, tmp_path / "first").start()
    second = await Seed(world, tmp_path / "second", name="second").start(first.peer)
    second.kill()
    learners = await finished_run(world)
    await second.start(first.peer)
    await until(lambda: second.epochs()[-1:] == [3], 90)
    for each in learners:
        each.process.kill()
    first.kill()
    await second.restart()
    assert has(await fetch(await add_reader(world, second.peer)), learners[0])


@simulated
async def test_a_seed_gets_the_state_of_trainers_behind_nat(world, tmp_path):
    seed = await Seed(world, tmp_path, relay=True).start()
    homes = [world.add_host(behind=world.add_router(ports="random")) for _ in range(2)]
    learners = [await add_learner(world, host=each) for each in homes]
    await trio.sleep(2)
    await together(learners, lambda each: (each.train_to(2 * STEPS), each.opt.shutdown()))
    await seed.restart()
    assert has(await fetch(await add_reader(world)), learners[0])


# Fresh, resumed and forked trainers


@simulated
async def test_a_fresh_trainer_waits_for_a_lost_run_says_why_and_raises(world, caplog):
    await train([first := await add_learner(world)], 2)
    await trio.sleep(3)
    first.process.kill()
    fresh, began = await add_learner(world, load_state_timeout=30), trio.current_time()
    with pytest.raises(MatchmakingException, match=r"no state within 30 s: .* epoch 2 .* checkpoint.* another run_id"):
        await fresh.do(fresh.step)
    assert 30 <= trio.current_time() - began < 40
    assert caplog.text.count("Waiting for the state of 'run': the run has reached epoch 2") == 3


@simulated
async def test_a_record_lasts_a_day_beyond_the_last_trainer(world):
    await train([first := await add_learner(world)], 1)
    await leave([first])
    reader = await add_reader(world)
    ((lease,), (listing,)) = [await reader.process.run(reader.dht.fetch, key) for key in ("runs/run", "runs")]
    assert 86400 < min(lease.ttl, listing.ttl) < 86400 + 3601
    assert [(each.state, each.epoch) for each in await runs(reader)] == [("stopped", 1)]


@simulated
async def test_a_fresh_trainer_raises_at_once_in_a_finished_run_that_nobody_serves(world):
    await finished_run(world)
    fresh, began = await add_learner(world), trio.current_time()
    with pytest.raises(MatchmakingException, match=r"has finished, at epoch 3 .* `p2pavg pull --run-id run model/`"):
        await fresh.do(fresh.opt.load_state_from_peers)
    assert trio.current_time() - began < 2


@simulated
async def test_a_fresh_trainer_goes_on_when_the_seed_comes_back(world, tmp_path):
    await add_learner(world, run_id="other", num_fragments=2)  # so that the trainers' own seed keeps nothing
    seed = await Seed(world, tmp_path).start(world.seed_peer)
    await train([first := await add_learner(world)], 2)
    await leave([first])
    seed.kill()
    fresh = await add_learner(world, seed=4)
    fresh.begin(fresh.opt.load_state_from_peers)
    await trio.sleep(200)
    assert fresh.busy
    await seed.start(world.seed_peer)
    await until(lambda: not fresh.busy, 20)
    assert_identical([first, fresh])


@pytest.mark.parametrize("in_the_dht", [True, False])
@simulated
async def test_a_newcomer_whose_only_donor_dies_in_its_download_waits(world, monkeypatch, in_the_dht):
    if not in_the_dht:
        monkeypatch.setattr("p2pavg.run.keeping.directory.read_record", mock.AsyncMock(return_value=None))
    (donor,) = await start_learners(world, 1, large)
    await train([donor], 1)
    donor.host.rate, saved = 1e5, save(donor)
    newcomer = await add_learner(world, model=large(3))
    newcomer.begin(newcomer.train, 2)
    await until(donor.driver.count_downloads, 10)
    donor.process.kill()
    await trio.sleep(60)
    assert (newcomer.busy, newcomer.opt.local_epoch) == (True, 0)
    back = await add_learner(world, model=large(4))
    await back.do(back.opt.load_state_dict, saved["optimizer"])
    back.model.load_state_dict(saved["model"])
    await train([back], 2)
    await until(lambda: not newcomer.busy, 30)
    assert_identical([back, newcomer])


@simulated
async def test_a_founder_goes_on_if_its_partner_dies_with_the_first_epoch(world, caplog):
    slow, fast = await start_learners(world, 2, timeout_waiting_for_peers=3)
    await slow.do(slow.step)
    await train([fast], 1)
    await trio.sleep(3)
    fast.process.kill()
    await train([slow], 1)
    assert slow.opt.last_round.members == (slow.id,)


@simulated
async def test_a_resumed_trainer_goes_on_without_the_newest_state_and_its_end_is_final(world, tmp_path, caplog):
    seed = await Seed(world, tmp_path, room=0).start()
    await train([first := await add_learner(world)], 1)
    saved = save(first)
    await train([first], 6)
    await leave([first])
    seed.room = None
    await seed.restart()
    resumed = await resume(world, saved)
    await resumed.do(lambda: (resumed.train_to(3 * STEPS), resumed.opt.shutdown()))
    assert caplog.text.count(f"its record is 5 epochs and {5 * EPOCH} samples ahead") == 1
    reader = await add_reader(world)
    assert has(await fetch(reader), resumed)
    assert [(each.state, each.epoch) for each in await runs(reader)] == [("finished", 3)]


@simulated
async def test_an_old_checkpoint_takes_the_seeds_later_state(world, tmp_path):
    await Seed(world, tmp_path).start()
    await train([first := await add_learner(world)], 1)
    saved = save(first)
    await train([first], 3)
    await leave([first])
    resumed = await resume(world, saved)
    assert await resumed.do(resumed.opt.load_state_from_peers)
    assert_identical([first, resumed])


@simulated
async def test_a_finished_run_is_trained_further_with_one_warning_and_is_then_not_finished(world, tmp_path, caplog):
    seed = await Seed(world, tmp_path).start()
    await finished_run(world)
    await train([later := await add_learner(world)], 5)
    assert caplog.text.count("steps from here train it further") == 1
    await leave([later])
    assert seed.keeper.store.records["run"].finished is None
    assert [(each.state, each.epoch) for each in await runs(await add_reader(world))] == [("stopped", 5)]


@simulated
async def test_a_run_has_not_finished_while_one_trainer_goes_on(world):
    early, late = learners = await start_learners(world, 2)
    await train(learners, 2)
    await early.do(early.opt.finish)
    await train([late], 4)
    await leave([late])
    await trio.sleep(5)
    await leave([early])
    assert [(each.state, each.epoch) for each in await runs(await add_reader(world))] == [("stopped", 4)]


@simulated
async def test_a_seeds_state_takes_another_codec_and_epoch_length_and_refuses_another_model(world, tmp_path):
    await Seed(world, tmp_path).start()
    await train([first := await add_learner(world)], 2)
    await leave([first])
    odd = await add_learner(world, model=large())
    with pytest.raises(MatchmakingException, match=r"doesn't fit this peer: tensor 0 is .* on this peer but"):
        await odd.do(odd.step)
    await leave([odd])
    later = await add_learner(world, num_inner_steps=10, grad_compression=Float16Compression())
    await later.do(later.opt.load_state_from_peers)
    assert (later.opt.global_step, later.parameters.tolist()) == (2 * STEPS, first.parameters.tolist())
    await train([later], 3)
    assert later.opt.global_step == 2 * STEPS + 10


@simulated
async def test_newcomers_with_the_seeds_state_and_another_codec_dont_oust_the_runs_trainer(world, tmp_path):
    seed = await Seed(world, tmp_path).start()
    await train([first := await add_learner(world)], 1)
    await until(seed.epochs, 10)
    odd = await start_learners(world, 2, grad_compression=Float16Compression())
    for each in odd:
        each.begin(each.train, 2)
    await trio.sleep(20)
    await train([first], 2)
    assert [type(each.error) for each in odd] == [MatchmakingException] * 2


@simulated
async def test_a_seeds_snapshot_doesnt_pull_back_a_trainer_that_shares_nothing(world, tmp_path):
    await Seed(world, tmp_path).start()
    sharing, private = await add_learner(world), await add_learner(world, averager_opts={"allow_state_sharing": False})
    await trio.sleep(2)
    await train([sharing, private], 2)
    await leave([sharing])
    adoptions = private.opt._stepper.adoptions
    await train([private], 20)
    assert private.opt._stepper.adoptions == adoptions


async def checkpoints_of_another_run(world, *epochs):
    other, saved = await add_learner(world, run_id="first", pace=0.01), []
    for epoch in epochs:
        await train([other], epoch)
        saved.append(save(other))
    await leave([other])
    return saved


@simulated
async def test_a_fork_has_its_checkpoints_step_and_ledger_and_later_forks_follow_it(world, caplog):
    good, spoiled = await checkpoints_of_another_run(world, 2, 30)
    organiser = await resume(world, good)
    await train([organiser], 3)
    assert (organiser.opt.global_step, organiser.opt.ledger) == (3 * STEPS, {"t0": 2 * EPOCH, "t1": EPOCH})
    volunteer = await resume(world, spoiled)
    assert await volunteer.do(volunteer.opt.load_state_from_peers)
    assert_identical([organiser, volunteer])
    assert "is from another run_id, and this run has begun without it" in caplog.text


@simulated
async def test_before_a_round_forks_rank_as_their_checkpoints_and_above_fresh_peers(world):
    learners = [await resume(world, each) for each in await checkpoints_of_another_run(world, 2, 5)]
    learners += await start_learners(world, 1, seed=3)
    await together(learners, lambda each: each.opt.load_state_from_peers())
    await train(learners, 6)
    assert_identical(learners)
    assert learners[0].position.current.samples > 5 * EPOCH


@simulated
async def test_a_fork_stays_one_in_its_checkpoints_and_waits_for_a_run_that_has_begun(world):
    good, spoiled = await checkpoints_of_another_run(world, 2, 30)
    volunteer = await resume(world, spoiled)
    spoiled = save(volunteer)
    await leave([volunteer])
    await train([organiser := await resume(world, good)], 3)
    await leave([organiser])
    volunteer = await resume(world, spoiled, load_state_timeout=20)
    with pytest.raises(MatchmakingException, match="has reached epoch 3"):
        await volunteer.do(volunteer.step)


@simulated
async def test_a_side_with_more_samples_and_few_steps_follows(world):
    apart = await add_learner(world, peer=await swarm.start(world), batch_size=512 * BATCH)
    await train([apart], 1)
    await train([veteran := await add_learner(world, pace=0.01)], 11)
    newcomer = await resume(world, save(apart), batch_size=512 * BATCH)
    await trio.sleep(2)
    assert await train([veteran, newcomer], 13) < 4 * STEPS + 5
    assert veteran.opt._stepper.adoptions == 0
    assert_identical([veteran, newcomer])


@simulated
async def test_a_lone_trainer_is_told_once_of_a_live_run_with_its_model(world, caplog):
    await train([gone := await add_learner(world, run_id="gone")], 1)
    gone.process.kill()
    await add_learner(world, run_id="other model", model=large())
    pair = await start_learners(world, 2, run_id="lora")
    caplog.clear()
    lone = await add_learner(world, run_id="Lora")
    await train([lone, *pair], 30)
    (told,) = [each for each in caplog.messages if "is alone" in each and "Run 'other model'" not in each]
    assert told.startswith("Run 'Lora', this peer is alone")
    assert "in the run 'lora'" in told


# Readers


@simulated
async def test_a_reader_is_told_that_a_snapshot_is_behind_and_downloads_only_the_weights(world, tmp_path, caplog):
    seed = await Seed(world, tmp_path).start()
    await train([only := await add_learner(world, model=large())], 1)
    await until(seed.epochs, 10)
    only.pace = 0
    await train([only], 3)
    await until(lambda: seed.keeper.store.records["run"].lineage.epoch == 3, 3)
    only.process.kill()
    reader, sent = await add_reader(world), seed.host.bytes_sent
    assert (await fetch(reader)).epoch == 1
    assert "which is behind its record, epoch 3" in caplog.text
    assert 400_000 < seed.host.bytes_sent - sent < 450_000 < seed.files()[0].stat().st_size


@pytest.mark.parametrize("damage", ["cut", "flipped", "in a manifest", "deleted"])
@pytest.mark.parametrize("restart", [False, True])
@simulated
async def test_a_damaged_snapshot_is_never_served_and_the_one_before_is(world, tmp_path, caplog, damage, restart):
    seed = await Seed(world, tmp_path).start()
    await train([only := await add_learner(world)], 1)
    await until(seed.epochs, 10)
    first, only.pace = only.parameters, 0
    await only.do(lambda: (only.train_to(2 * STEPS), only.opt.shutdown()))
    data = bytearray((path := seed.files()[-1]).read_bytes())
    data[-1 if damage == "in a manifest" else -120] ^= 1
    path.unlink() if damage == "deleted" else path.write_bytes(data[:-150] if damage == "cut" else data)
    if restart:
        await seed.restart()
    joiner, reader = await add_learner(world, seed=3), await add_reader(world)
    await joiner.do(joiner.opt.load_state_from_peers)
    assert torch.equal(joiner.parameters, first)
    assert "its record is 1 epochs" in caplog.text
    await leave([joiner])
    with pytest.raises(NotServedError, match=r"has finished, at epoch 2 .* snapshots of epoch 1; ask for one"):
        await fetch(reader)
    assert torch.equal(flat((await fetch(reader, epoch=1)).tensors.values()), first)
    with pytest.raises(NotServedError, match="no seed has epoch 2"):
        await fetch(reader, epoch=2)


@simulated
async def test_a_reader_never_gets_the_untrained_model_of_a_trainer_that_waits(world):
    await train([first := await add_learner(world)], 2)
    await leave([first])
    fresh = await add_learner(world)
    fresh.begin(fresh.step)
    await trio.sleep(5)
    with pytest.raises(NotServedError, match="it has reached epoch 2"):
        await fetch(await add_reader(world), timeout=5)


# What a writer of the record, or a seed, may lack


@pytest.mark.parametrize("writer", ["stops stepping", "shares nothing"])
@simulated
async def test_a_seed_keeps_up_whichever_trainer_writes_the_record(world, tmp_path, writer):
    seed = await Seed(world, tmp_path).start()
    peers = sorted([await swarm.start(world, seed.peer) for _ in range(2)], key=lambda each: each.id)
    sharing = {"averager_opts": {"allow_state_sharing": writer != "shares nothing"}}
    first = await add_learner(world, peer=peers[0], timeout_waiting_for_peers=3, **sharing)
    other = await add_learner(world, peer=peers[1], timeout_waiting_for_peers=3)
    await train([first, other], 1)
    await train([other] if writer == "stops stepping" else [first, other], 10)
    await until(lambda: seed.epochs()[-1:] == [10], 15)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@simulated
async def test_a_fresh_trainer_whose_seed_is_lost_before_it_could_ask_waits(world, tmp_path, caplog, fault):
    seed = await Seed(world, tmp_path).start()
    learners = await finished_run(world)
    for each in learners:
        each.process.kill()
    await seed.restart()
    peer = await swarm.start(world, seed.peer)
    seed.kill() if fault == "kill" else seed.peer.process.freeze()
    fresh = await add_learner(world, peer=peer, seed=3)
    fresh.begin(fresh.opt.load_state_from_peers)
    await trio.sleep(100)
    assert (fresh.busy, "can't tell whether the run has work" in caplog.text) == (True, True)
    await seed.restart()
    await until(lambda: not fresh.busy, 60)
    assert torch.equal(fresh.parameters, learners[0].parameters)


@simulated
async def test_a_handover_outlasts_a_restart_of_the_seed(world, tmp_path):
    seed = await Seed(world, tmp_path).start()
    only = await handing_over(world, seed, rate=2e5)
    await seed.restart()
    await until(lambda: not only.busy, 30)
    assert seed.epochs() == [1, 2]


@simulated
async def test_an_old_checkpoint_that_finishes_while_the_seed_is_down_doesnt_hide_the_seeds_model(world, tmp_path):
    await add_learner(world, run_id="other", num_fragments=2)  # so that the trainers' own seed keeps nothing
    seed = await Seed(world, tmp_path).start(world.seed_peer)
    await train([first := await add_learner(world)], 1)
    saved = save(first)
    await train([first], 4)
    await leave([first])
    seed.kill()
    resumed = await resume(world, saved)
    await resumed.do(lambda: (resumed.opt.finish(), resumed.opt.shutdown()))
    await seed.start(world.seed_peer)
    await trio.sleep(5)
    assert has(await fetch(await add_reader(world)), first)

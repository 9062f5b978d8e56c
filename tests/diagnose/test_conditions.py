"""How each trainer is, from crawl to crawl: slow, hung, frozen, lost and back. And what a seed knows without them."""

import math
import sys

import pytest
import trio
from msgspec.structs import replace

from p2pavg.diagnose.model import from_json, to_json
from p2pavg.diagnose.words import verdict
from p2pavg.run.keeping.ordering import roll_back
from tests.dht import swarm
from tests.diagnose.scenes import diagnose, summary, text_of
from tests.diagnose.test_runs import CALM, keep_training
from tests.net import homes
from tests.optim.trainers import BATCH, STEPS
from tests.seed.seeds import Seed, add_reader, runs
from tests.sim.learners import add_learner, start_learners, together
from tests.sim.world import simulated, until


def conditions(diagnosis):
    return [peer.condition for peer in diagnosis.runs[0].peers]


def warnings(diagnosis):
    """A relay is a matter of its own."""
    return [(kind, names) for severity, kind, names in summary(diagnosis) if severity != "info" and kind != "relayed"]


async def add_named(world, name, nat=None, **options):
    if nat:
        peer = await homes.at_home(world, world.seed_peer, name=name, ports=nat)
    else:
        peer = await swarm.start(world, world.seed_peer, name=name)
    return await add_learner(world, peer=peer, **{"num_inner_steps": 10} | options)


@simulated
async def test_the_speed_follows_the_steps_and_every_hang_is_named(world):
    learners = await start_learners(world, 2, num_inner_steps=30, pace=2, **CALM)
    hung = keep_training(learners)
    await trio.sleep(75)
    for steps_later in (7, 0):
        assert (await diagnose(world)).runs[0].samples_per_second == pytest.approx(BATCH, rel=0.05)
        hung.add(learners[1])
        await trio.sleep(15)
        diagnosis = await diagnose(world)
        assert (warnings(diagnosis), conditions(diagnosis)) == ([("stopped_trainer", ["t1"])], ["training", "hung"])
        assert diagnosis.runs[0].peers[1].condition_seconds == pytest.approx(15, abs=2.5)
        assert diagnosis.runs[0].samples_per_second == pytest.approx(BATCH / 2, rel=0.05)
        await trio.sleep(50)
        assert (await diagnose(world)).runs[0].samples_per_second == 0
        hung.clear()
        await until(lambda epoch=learners[0].opt.local_epoch: learners[0].opt.local_epoch > epoch, 100, step=1)
        await trio.sleep(13 + steps_later)


@pytest.mark.parametrize("from_the_start", [False, True])
@simulated
async def test_a_slow_trainer_is_named_in_every_phase_of_an_epoch_until_it_mends(world, from_the_start):
    learners = await start_learners(world, 3, num_inner_steps=6, **CALM)
    keep_training(learners)
    await trio.sleep(0 if from_the_start else 20)
    learners[1].pace = 5
    await trio.sleep(16)
    for at in range(1, 10):
        await trio.sleep(7)
        diagnosis = await diagnose(world)
        assert (verdict(diagnosis), warnings(diagnosis)) == ("1 warning", [("straggler", ["t1"])])
        assert conditions(diagnosis) == ["training", "slow", "training"]
        since = diagnosis.runs[0].peers[1].condition_seconds
        assert since is None if from_the_start else since == pytest.approx(16 + 7 * at, abs=3)
    assert [peer.step_seconds for peer in diagnosis.runs[0].peers] == pytest.approx([1, 5, 1])
    learners[1].pace = 1
    await trio.sleep(30)
    diagnosis = await diagnose(world)
    assert (verdict(diagnosis), conditions(diagnosis)) == ("Healthy", ["training"] * 3)


@simulated
async def test_one_that_nobody_waits_for_is_slow_only_beside_its_own_past(world):
    learners = [await add_learner(world, pace=pace, all_reduce_strategy="NO_WAIT", **CALM) for pace in (0.5, 0.5, 1.4)]
    keep_training(learners)
    await trio.sleep(20)
    assert conditions(await diagnose(world)) == ["training"] * 3
    learners[1].pace = 1.2
    await trio.sleep(12)
    diagnosis = await diagnose(world)
    assert conditions(diagnosis) == ["training", "slow", "training"]
    assert "a step takes it 1.2 s, and took 500 ms until" in "".join(map(text_of, diagnosis.findings))


@pytest.mark.parametrize("nat", [None, "keeps"])
@simulated
async def test_a_frozen_trainer_stays_in_its_run_and_its_links_are_not_blamed(world, nat):
    world.seed_peer = await swarm.start(world, name="seed", relay=True)
    learners = [await add_named(world, name, nat, timeout_waiting_for_peers=10) for name in "abc"]
    keep_training(learners)
    await trio.sleep(15)
    learners[2].process.freeze()
    for seconds in (1, 90):
        await trio.sleep(seconds)
        diagnosis = await diagnose(world)
        assert (conditions(diagnosis), diagnosis.departed) == (["training", "training", "frozen"], ())
        assert warnings(diagnosis) == [("unreachable_peer", ["c"])]
        assert from_json(to_json(diagnosis)) == diagnosis
    assert diagnosis.runs[0].peers[2].condition_seconds == pytest.approx(95, abs=4)
    world.reset(learners[2].host)  # as the others' kernels do, once its buffers have long been full
    learners[2].process.thaw()
    for seconds in (0, 20):
        await trio.sleep(seconds)
        found = warnings(await diagnose(world))
        assert [each for each in found if each[0] != "benched"] == [("loop_stalls", ["c"])]


@pytest.mark.parametrize(("nat", "names"), [(None, "c c c"), ("keeps", "box:11 box:12 box:13")])
@simulated
async def test_a_trainer_is_lost_until_it_is_back_however_often(world, nat, names):
    world.seed_peer, (first, *later) = await swarm.start(world, name="seed", relay=True), names.split()
    keep_training(learners := [await add_named(world, name, nat) for name in ("box:10", first)])
    for lost, name in zip([first, *later], later, strict=False):
        await trio.sleep(12)
        learners.pop().process.kill()
        await trio.sleep(8)
        diagnosis = await diagnose(world)
        assert (warnings(diagnosis), [it.name for it in diagnosis.departed]) == ([("unreachable_peer", [lost])], [lost])
        assert "dmesg" in diagnosis.findings[0].advice
        learners.append(await add_named(world, name, nat))
        keep_training(learners[1:])
        await trio.sleep(4)
        diagnosis = await diagnose(world)
        assert (warnings(diagnosis), diagnosis.departed, len(diagnosis.peers)) == ([], (), 3)


@simulated
async def test_a_seed_with_no_folder_is_back_under_another_id(world):
    keep_training(learners := await start_learners(world, 2))
    old = world.seed_peer
    old.process.kill()
    await trio.sleep(20)
    seed = await swarm.start(world, learners[0].peer, name="seed again", host=old.host)
    await trio.sleep(1)
    diagnosis = await diagnose(world, seed)
    assert (diagnosis.departed, len(diagnosis.peers)) == ((), 3)
    assert "unreachable_peer" not in [kind for kind, _ in warnings(diagnosis)]


@simulated
async def test_a_relay_that_restarts_leaves_no_blame_on_those_who_need_it(world, tmp_path):
    seed = await Seed(world, tmp_path, relay=True).start()
    keep_training([await add_named(world, name, "random") for name in "abc"])
    await trio.sleep(15)
    seed.kill()
    await trio.sleep(20)
    await seed.start()
    await trio.sleep(1)
    assert "dead_initial_peer" not in [kind for kind, _ in warnings(await diagnose(world, seed.peer))]
    await trio.sleep(25)
    diagnosis = await diagnose(world, seed.peer)
    assert ([kind for _, kind, _ in summary(diagnosis)], diagnosis.departed) == (["relayed"], ())


@pytest.mark.parametrize("finish", [False, True])
@simulated
async def test_a_seed_that_has_restarted_knows_how_a_run_has_ended_and_whose_work_it_is(
    world, tmp_path, monkeypatch, finish
):
    seed = await Seed(world, tmp_path).start()
    learners = [await add_learner(world, batch_size=size) for size in (BATCH, 3 * BATCH)]
    await together(learners, lambda it: it.train_to(2 * STEPS, finish=finish))
    (live,) = (await diagnose(world)).runs
    assert [(each.name, each.samples) for each in live.ledger] == [("t1", 6 * STEPS * BATCH), ("t0", 2 * STEPS * BATCH)]
    assert (live.state == "finished") == finish
    for each in learners:
        await each.do(each.opt.shutdown)
        await each.process.exit()
    await seed.restart()
    await (await add_reader(world, seed.peer)).process.exit()
    diagnosis = await diagnose(world, seed.peer)
    (run,) = diagnosis.runs
    assert (run.state, verdict(diagnosis)) == (("finished", "Not training") if finish else ("stalled", "1 warning"))
    assert (run.epoch, run.samples, run.ledger, diagnosis.departed) == (2, live.samples, live.ledger, ())
    assert (run.snapshots[-1].epoch, run.snapshots[-1].final, run.snapshots[-1].seed) == (2, finish, "seed")
    monkeypatch.setattr("p2pavg.diagnose.runs.MEMORY_SECONDS", 0.5)
    diagnosis = await diagnose(world, seed.peer)
    assert (diagnosis.runs[0].state, verdict(diagnosis)) == ("finished" if finish else "stopped", "Not training")


@simulated
async def test_a_rollback_and_the_snapshots_that_it_leaves_behind(world, tmp_path):
    seed = await Seed(world, tmp_path).start()
    hung = keep_training(learners := await start_learners(world, 2), lambda it: it.opt.log_metrics({"loss": math.nan}))
    await until(lambda: len(seed.epochs()) >= 3, 60)
    hung.update(learners)
    await trio.sleep(10)
    kept, owner = seed.epochs(), await add_reader(world)
    await owner.process.run(roll_back, owner.dht, "run", kept[0], None, 5)
    hung.clear()
    await until(lambda: all(each.position.lineage.generation for each in learners), 10)
    assert learners[0].driver._progress.metrics == {}
    (run,) = (await diagnose(world)).runs
    assert (run.generation, run.epoch) == (1, kept[0])
    assert [(each.generation, each.epoch, each.from_generation) for each in run.rollbacks] == [(1, kept[0], 0)]
    assert [(each.epoch, each.current) for each in run.snapshots] == [(epoch, epoch == kept[0]) for epoch in kept]
    for each in learners:
        each.process.kill()
    await trio.sleep(3)
    (run,), (listed,) = (await diagnose(world)).runs, await runs(owner)
    assert (run.peers, run.generation, run.epoch, run.samples) == ((), 1, listed.epoch, listed.samples)


@simulated
async def test_only_an_owners_seed_is_believed_about_a_run(world, tmp_path):
    owners = await Seed(world, tmp_path / "owner", key=swarm.KEY).start()
    guests = await Seed(world, tmp_path / "guest", name="ana", key=swarm.guest(world, "ana")).start(owners.peer)
    keep_training([await add_learner(world, key=swarm.KEY)])
    await until(lambda: owners.epochs() and guests.epochs(), 60)
    (run,) = (await diagnose(world, key=swarm.KEY)).runs
    assert {each.seed for each in run.snapshots} == {"seed"}


@simulated
async def test_no_metric_silences_its_trainer_or_the_seed(world, tmp_path, monkeypatch):
    """That name is within what a round allows, though `log_metrics` would refuse it."""
    monkeypatch.setattr("p2pavg.run.metrics.MAX_NAME_BYTES", 256)
    seed = await Seed(world, tmp_path).start()
    keep_training([await add_learner(world)], lambda it: it.opt.log_metrics({"\U000e0001" * 64: sys.float_info.max}))
    await until(seed.epochs, 60)
    diagnosis = await diagnose(world)
    assert [peer.reachable for peer in diagnosis.peers] == [True, True]
    assert [len(name) for name in diagnosis.runs[0].snapshots[-1].metrics] == [256]


@simulated
async def test_a_trainer_cant_claim_a_generation_that_no_rollback_has_begun(world, tmp_path, monkeypatch):
    """The history would keep it for good, and lead from no later spike to a snapshot."""
    seed = await Seed(world, tmp_path).start()
    keep_training([learner := await add_learner(world)])
    await until(seed.epochs, 60)
    describe = (progress := learner.driver._progress).describe
    monkeypatch.setattr(progress, "describe", lambda *args, **more: replace(describe(*args, **more), generation=99))
    assert (await diagnose(world)).runs[0].generation == 0

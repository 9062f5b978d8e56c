"""Real optimizers on the virtual clock, and what a diagnosis says of their run."""

import contextlib
import copy
import json
import math

import pytest
import torch
import trio

from p2pavg import Optimizer
from p2pavg.diagnose.diagnosis import Survey
from p2pavg.diagnose.model import from_json, to_json
from p2pavg.diagnose.monitor import Monitor
from p2pavg.diagnose.words import verdict
from tests.dht import swarm
from tests.diagnose.scenes import diagnose, look, peer_named, summary, text_of
from tests.net import homes
from tests.optim.trainers import BATCH, STEPS, batch, loss_of, make_wide_model
from tests.seed.seeds import Seed
from tests.sim.learners import CtrlC, Learner, add_learner, start_learners, together
from tests.sim.world import simulate, simulated

CALM = {"peer_timeout": 60}  # fewer heartbeats to simulate


def keep_training(learners, before_step=lambda learner: None):
    """Until a learner is put in the set that this returns, where it hangs."""
    hung = set()

    def loop(learner):
        while True:
            while learner in hung:
                learner.sleep(1)
            before_step(learner)
            learner.step()

    for each in learners:
        each.begin(loop, each)
    return hung


def spoil(learner):
    next(learner.model.parameters()).data[0, 0] = math.nan


@pytest.mark.parametrize("options", [{}, {"num_fragments": 3, "overlap_steps": 1}], ids=["blocking", "streaming"])
@simulated
async def test_a_run_tells_its_epoch_speed_shares_and_metrics(world, options):
    a, b = await add_learner(world, **options), await add_learner(world, batch_size=3 * BATCH, pace=0.8, **options)
    assert (verdict(diagnosis := await diagnose(world)), diagnosis.runs[0].state) == ("Not training", "waiting")
    keep_training([a, b], lambda it: it.opt.log_metrics({"loss": 1 + 4 * it.index, "odd": [2, math.inf][it.index]}))
    await trio.sleep(31.5)
    diagnosis = await diagnose(world)
    assert from_json(to_json(diagnosis)) == diagnosis
    assert [each for each in summary(diagnosis) if each[1] not in ("straggler", "waiting")] == []
    (run,) = json.loads(to_json(diagnosis))["runs"]
    assert (run["run_id"], run["state"], run["epoch"]) == ("run", "training", a.opt.last_round.epoch)
    assert run["samples"] == max(each.position.lineage.samples for each in (a, b))
    assert run["samples_per_second"] == pytest.approx(4 * BATCH, rel=0.1)
    assert run["metrics"] == pytest.approx({"loss": 4, "odd": 2}, rel=0.05)
    assert [(peer["name"], peer["share"], peer["route"]) for peer in run["peers"]] == [
        ("t0", 0.25, "direct"),
        ("t1", 0.75, "direct"),
    ]
    assert [peer["computing"] for peer in run["peers"]] == pytest.approx([1.0, 0.8], abs=0.1)
    assert [peer["metrics"] for peer in run["peers"]] == [{"loss": 1, "odd": 2}, {"loss": 5, "odd": None}]
    assert all(peer["seconds_since_step"] < 2 for peer in run["peers"])


@simulated
async def test_a_newcomer_changes_none_of_a_runs_metrics_before_its_work_counts(world, monkeypatch):
    """Its first loss is of untrained weights, and would pass for a spike."""
    keep_training(await start_learners(world, 2, **CALM), lambda it: it.opt.log_metrics({"loss": 2}))
    await trio.sleep(15)
    late = await add_learner(world, **CALM)
    await late.do(late.opt.log_metrics, {"loss": 11} | {f"grad{at}": 1 for at in range(31)})
    (run,) = (await diagnose(world)).runs
    assert [peer.metrics["loss"] for peer in run.peers] == [2, 2, 11]
    assert run.metrics["loss"] == 2
    monkeypatch.setattr("p2pavg.state.download._Download.run", lambda _: trio.Event().wait())
    late.begin(late.step)
    await trio.sleep(5)
    assert (await diagnose(world)).runs[0].peers[2].metrics == {}  # so also where all have restarted


@simulated
async def test_a_trainer_that_stops_is_named_long_before_anybody_waits_for_it(world):
    learners = await start_learners(world, 3, num_inner_steps=60, timeout_waiting_for_peers=30, **CALM)
    hung = keep_training(learners)
    await trio.sleep(65)
    assert verdict(await diagnose(world)) == "Healthy"
    hung.add(learners[1])
    await trio.sleep(12)
    diagnosis = await diagnose(world)
    assert summary(diagnosis) == [("warning", "stopped_trainer", ["t1"])]
    assert "a step usually takes 1 s" in text_of(diagnosis.findings[0])
    assert (diagnosis.runs[0].state, diagnosis.runs[0].peers[1].samples_per_second) == ("training", 0)
    await trio.sleep(300)
    diagnosis = await diagnose(world)
    assert summary(diagnosis) == [("error", "stopped_trainer", ["t1"])]
    assert [peer.share for peer in diagnosis.runs[0].peers] == [0.5, 0, 0.5]
    hung.clear()
    await trio.sleep(130)
    assert summary(await diagnose(world)) == []


@simulated
async def test_a_run_whose_trainers_all_hang_is_stalled(world):
    hung = keep_training(learners := await start_learners(world, 2, **CALM))
    await trio.sleep(10.5)
    hung.update(learners)
    await trio.sleep(12)
    diagnosis = await diagnose(world)
    assert (summary(diagnosis), diagnosis.runs[0].state) == ([("warning", "run_stalled", ["t0", "t1"])], "stalled")
    assert "stalled at epoch 3: no trainer has stepped for 1" in diagnosis.findings[0].message
    await trio.sleep(300)
    assert summary(await diagnose(world)) == [("error", "run_stalled", ["t0", "t1"])]


@pytest.mark.parametrize("end", ["kill", "vanish"])
@simulated
async def test_the_seed_alone_tells_that_a_run_is_gone_and_since_when(world, end):
    keep_training(learners := await start_learners(world, 2) + [await add_learner(world, client=True)])
    await trio.sleep(20)
    for each in learners:
        getattr(each.process, end)()
    await trio.sleep(100)
    diagnosis = await diagnose(world)
    assert [(severity, kind) for severity, kind, _ in summary(diagnosis)] == [("error", "run_gone")]
    assert sorted(each.name for each in diagnosis.departed) == ["t0", "t1", "t2"]
    (run,) = diagnosis.runs
    assert (run.state, run.peers) == ("stalled", ())
    assert (run.epoch, run.seconds_since_step) == (
        pytest.approx(learners[0].opt.local_epoch, abs=1),
        pytest.approx(101, abs=3),
    )


@pytest.mark.parametrize(("finish", "severity"), [(True, "info"), (False, "warning")])
@simulated
async def test_a_run_that_ends_is_no_error_and_not_healthy_either(world, finish, severity):
    learners = await start_learners(world, 2)
    await together(learners, lambda learner: learner.train_to(2 * STEPS, finish=finish))
    for each in learners:
        await each.do(each.opt.shutdown)
        await each.process.exit()
    diagnosis = await diagnose(world)
    assert summary(diagnosis) == [(severity, "run_gone", [None, None])]
    assert (diagnosis.runs[0].epoch, verdict(diagnosis)) == (2, "Not training" if finish else "1 warning")


@pytest.mark.parametrize("error", [ValueError("a secret"), CtrlC(), SystemExit(0)], ids=repr)
@simulated
async def test_a_trainer_that_raises_has_failed_and_only_the_errors_type_is_told(world, error):
    def train(learner):
        with contextlib.suppress(type(error)), learner.opt:
            learner.train(2)
            raise error

    ending, *others = await start_learners(world, 3, **CALM)
    keep_training(others)
    await ending.do(train, ending)
    failed = isinstance(error, Exception)
    for is_dht_up in (True, False):
        await trio.sleep(1)
        diagnosis = await diagnose(world)
        assert [kind for _, kind, _ in summary(diagnosis)] == ["failed_trainer"] * failed
        (left,) = diagnosis.departed
        assert (left.name, left.failed, left.samples) == ("t0", failed, 2 * STEPS * BATCH)
        assert left.run_samples == 3 * left.samples
        assert (left.detail == "it failed with ValueError", b"secret" in to_json(diagnosis)) == (failed, False)
        if is_dht_up:
            await ending.process.exit()


@simulated
async def test_who_left_when_and_why_is_kept_for_a_day(world, monkeypatch):
    learners = await start_learners(world, 3)
    visitor, client = [
        await swarm.start(world, world.seed_peer, name=x, client=x == "client") for x in ("visitor", "client")
    ]
    keep_training(learners)
    await trio.sleep(10)
    learners[2].process.kill()
    world.reset(learners[1].host), world.reset(client.host)  # these come back
    await trio.sleep(20)
    await visitor.process.exit()
    await trio.sleep(40)
    left, killed = (await diagnose(world)).departed
    assert (left.name, left.reason, left.run_id, round(left.seconds_ago)) == ("visitor", "left", None, 40)
    assert (killed.name, killed.reason, killed.run_id, killed.was_training) == ("t2", "disconnected", "run", True)
    assert killed.seconds_ago == pytest.approx(61, abs=1.5)
    assert "its process is gone" in killed.detail
    monkeypatch.setattr("p2pavg.status.departures.MEMORY_SECONDS", 50)
    assert [each.name for each in (await diagnose(world)).departed] == ["visitor"]


@simulated
async def test_a_trainer_that_only_fails_to_answer_is_not_lost_and_nor_is_its_run(world):
    keep_training(learners := await start_learners(world, 2))
    monitor = Monitor(Survey([swarm.address_of(world.seed_peer)]))
    await trio.sleep(5)
    await look(world, monitor)
    learners[0].process.kill(), learners[1].process.freeze()
    diagnosis = await look(world, monitor)
    assert {kind for _, kind, _ in summary(diagnosis)} == {"unreachable_peer"}
    assert [(each.name, each.joined) for each in diagnosis.history[0].changes] == [("t0", False)]


@simulated
async def test_a_monitor_outlives_its_seed_and_remembers_what_a_restarted_one_has_forgotten(world):
    keep_training(learners := await start_learners(world, 2))
    seed, monitor = world.seed_peer, Monitor(Survey([swarm.address_of(world.seed_peer).with_peer(None)]))
    await look(world, monitor)
    seed.process.kill()
    await trio.sleep(7)
    diagnosis = await look(world, monitor)
    assert (diagnosis.runs[0].state, len(diagnosis.runs[0].peers)) == ("training", 2)
    assert ("warning", "dead_initial_peer") in [(severity, kind) for severity, kind, _ in summary(diagnosis)]
    for each in learners:
        each.process.kill()
    assert summary(await look(world, monitor)) == [("error", "dead_initial_peer", [])]
    await swarm.start(world, name="new seed", host=seed.host)
    for _ in range(2):
        await trio.sleep(30)
        diagnosis = await look(world, monitor)
    assert summary(diagnosis) == [("error", "run_gone", ["t0", "t1"])]
    assert diagnosis.runs[0].seconds_since_step == pytest.approx(60, abs=2)
    assert diagnosis.history[0].peers == (2, 2, 0)


@simulated
async def test_visitors_do_not_crowd_a_lost_trainer_out_of_the_record(world, monkeypatch):
    monkeypatch.setattr("p2pavg.status.departures.MAX_DEPARTURES", 3)
    (await start_learners(world, 1))[0].process.kill()
    for at in range(5):
        await (await swarm.start(world, world.seed_peer, name=f"v{at}")).process.exit()
    assert [each.name for each in (await diagnose(world)).departed] == ["v4", "v3", "t0"]


@pytest.mark.parametrize("options", [{}, {"num_fragments": 3}], ids=["blocking", "streaming"])
@simulated
async def test_a_peer_with_a_nan_in_every_epoch_is_named_until_it_mends(world, options):
    learners, sick = await start_learners(world, 3, **options), [True]
    keep_training(learners, lambda it: sick and it.index == 1 and it.steps in range(STEPS, 99, STEPS) and spoil(it))
    await trio.sleep(14.5)
    diagnosis = await diagnose(world)
    assert summary(diagnosis) == [("error", "updates_dropped", ["t1"])]
    assert "in each of its last 3 epochs\nits update has a NaN" in text_of(diagnosis.findings[0])
    assert [peer.weight < 1 for peer in diagnosis.runs[0].peers] == [False, True, False]
    sick.clear()
    await trio.sleep(7)
    assert summary(await diagnose(world)) == [("warning", "non_finite", ["t1"])]


@simulated
async def test_so_is_one_whose_every_step_a_grad_scaler_skips(world):
    def train(learner):
        scaler = torch.amp.GradScaler("cpu")
        while learner.opt.local_epoch < 3:
            learner.sleep(1)
            learner.opt.zero_grad()
            loss = loss_of(learner.model, *batch(learner.index, learner.opt.global_step))
            scaler.scale(loss * [1, math.nan][learner.index]).backward()
            scaler.step(learner.opt)
            scaler.update()

    await together(await start_learners(world, 2), train)
    diagnosis = await diagnose(world)
    assert summary(diagnosis) == [("error", "updates_dropped", ["t1"])]
    assert "GradScaler" in text_of(diagnosis.findings[0])


@simulated
async def test_a_peer_that_is_clipped_in_several_epochs_is_named_until_it_mends(world):
    learners = await start_learners(world, 3, scheduler=None, outer_optimizer=None, **CALM)
    learners[1].opt.param_groups[0]["lr"] *= 8
    await together(learners, Learner.train, 2)
    assert summary(await diagnose(world)) == []
    await together(learners, Learner.train, 4)
    diagnosis = await diagnose(world)
    assert summary(diagnosis) == [("warning", "updates_clipped", ["t1"])]
    assert "in 4 of the last 4 epochs: its update is" in text_of(diagnosis.findings[0])
    assert [peer.weight < 1 for peer in diagnosis.runs[0].peers] == [False, True, False]
    assert all(0 < abs(peer.agreement) <= 1 for peer in diagnosis.runs[0].peers)
    learners[1].opt.param_groups[0]["lr"] /= 8
    await together(learners, Learner.train, 11)
    assert summary(await diagnose(world)) == []


@pytest.mark.parametrize("streams", [False, True])
@simulated
async def test_a_run_bound_by_communication_is_told_to_stream_and_then_is_not(world, streams):
    def wide():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(5, 4096), torch.nn.Linear(4096, 1))

    options = {"num_fragments": 2, "overlap_steps": 2} if streams else {}
    learners = await start_learners(world, 2, wide, num_inner_steps=4, **options)
    for each in learners:
        each.host.rate = 2.5e4
    await together(learners, Learner.train, 4)
    advice = [each.advice for each in (await diagnose(world)).findings if each.kind == "communication_bound"]
    assert ["overlap_steps" in it and "Blockwise4BitQuantization" in it for it in advice] == [True] * (not streams)


@simulated
async def test_a_trainer_that_is_always_too_late_is_benched(world):
    learners = await start_learners(world, 3, timeout_waiting_for_peers=2)
    keep_training(learners)
    await trio.sleep(7)
    learners[2].pace = 8
    await trio.sleep(60)
    diagnosis = await diagnose(world)
    assert summary(diagnosis)[0] == ("warning", "benched", ["t2"])
    assert "DiLoCoOptimizer(timeout_waiting_for_peers" in diagnosis.findings[0].advice


@simulated
async def test_one_peer_with_nearly_all_the_weight_and_peers_with_the_same_data(world):
    options = [{"index": 7}, {"index": 7}, {"batch_size": 1000 * BATCH}]
    learners = [await add_learner(world, **each) for each in options]
    await together(learners, Learner.train, 2)
    assert summary(await diagnose(world)) == [
        ("warning", "same_data", ["t0", "t1"]),
        ("warning", "dominant_peer", ["t2"]),
    ]


@simulated
async def test_a_lone_trainer_beside_a_run_with_its_model(world):
    learners = [await add_learner(world, run_id=each) for each in ("lora", "lora", "Lora")]
    learners.append(await add_learner(world, run_id="wide", model=make_wide_model()))
    await together(learners, Learner.train, 2)
    diagnosis = await diagnose(world)
    assert summary(diagnosis) == [("warning", "separate_runs", ["t2"])]
    assert diagnosis.findings[0].message == "t2 is alone in 'Lora', and the same model is being trained in 'lora'"


@simulated
async def test_a_seed_that_has_no_room_until_it_is_given_more(world, tmp_path):
    seed = await Seed(world, tmp_path, room=100).start()
    keep_training([await add_learner(world)])
    await trio.sleep(10)
    diagnosis = await diagnose(world)
    assert summary(diagnosis) == [("warning", "not_kept", ["seed"])]
    assert "doesn't fit in its room" in diagnosis.findings[0].evidence[0]
    seed.keeper.store.room = 10**6
    await trio.sleep(40)
    assert summary(await diagnose(world)) == []


@simulated
async def test_tensors_that_cross_a_relay(world):
    world.seed_peer = await swarm.start(world, name="seed", relay=True)
    peers = [await homes.at_home(world, world.seed_peer, name=name, ports="random") for name in "ab"]
    learners = [await add_learner(world, peer=peer, expected_peers=2) for peer in peers]
    await together(learners, Learner.train, 2)
    diagnosis = await diagnose(world)
    assert summary(diagnosis) == [("warning", "relayed", ["a", "b"])]
    assert [peer.route for peer in diagnosis.runs[0].peers] == ["relayed"] * 2


@pytest.mark.parametrize("options", [{}, {"kind": Optimizer}], ids=["DiLoCo", "Optimizer"])
@simulated
async def test_epochs_and_rounds_are_those_of_the_log_after_a_resume_too(world, options):
    old = await start_learners(world, 2, **options)
    await together(old, Learner.train, 3)
    saved = [copy.deepcopy((each.model, each.opt.state_dict())) for each in old]
    for each in old:
        each.process.kill()
    new = [await add_learner(world, model=model, **options) for model, _ in saved]
    for each, (_, state) in zip(new, saved, strict=True):
        await each.do(each.opt.load_state_dict, state)
    await trio.sleep(2)
    assert [peer.seconds_since_step for peer in (await diagnose(world)).runs[0].peers] == [None, None]
    await together(new, Learner.train, 5)
    diagnosis = await diagnose(world)
    assert [diagnosis.runs[0].epoch, *(peer.epoch for peer in diagnosis.runs[0].peers)] == [5, 5, 5]
    steps = peer_named(diagnosis, "t2").averagers[0].steps
    assert [(step.number, step.epoch) for step in steps if step.applied] == [(4, 4), (5, 5)]
    assert [report.epoch for report in new[0].reports] == [4, 5]


def test_a_healthy_run_with_evaluations_and_checkpoints_has_no_error():
    """All evaluate for 25 s every 40 epochs, and one saves for 14 s every 35. Only the first ones look like hangs."""

    def chores(learner):
        epoch, at_start = learner.opt.local_epoch, learner.opt.global_step % STEPS == 0
        if epoch and at_start and epoch % 40 == 0:
            learner.sleep(25)
        if epoch and at_start and epoch % 35 == 0 and learner.index == 0:
            learner.opt.state_dict()
            learner.sleep(14)

    async def scenario(world):
        learners = [await add_learner(world, pace=0.2, **CALM) for _ in range(2)]
        keep_training(learners, chores)
        seen = set()
        while (epoch := learners[0].opt.local_epoch) < 110:
            await trio.sleep(5.3)
            seen |= {(epoch > 40, severity, kind) for severity, kind, _ in summary(await diagnose(world))}
        return seen

    seen = simulate(scenario, limit=1000)
    assert not [each for each in seen if each[1] == "error"]
    assert {(False, "warning", "run_stalled"), (True, "info", "stopped_trainer")} <= seen
    assert {kind for later, severity, kind in seen if later and severity == "warning"} <= {"waiting"}

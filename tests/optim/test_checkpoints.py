"""Stopping and resuming."""

from pathlib import Path

import pytest
import torch
import trio

from p2pavg import Optimizer
from p2pavg.diagnose.diagnosis import Survey
from tests.optim.trainers import INNER, STEPS, assert_identical, make_model
from tests.sim import learners
from tests.sim.learners import add_learner, save, start_learners, train
from tests.sim.world import simulated, until

FIXTURE = Path(__file__).parents[1] / "fixtures" / "diloco-checkpoint-v1.pt"


def resume(run, saved, index=None, **options):
    trainer = run.add(index=index, model=make_model(77, saved["model"]["0.weight"].dtype), **options)
    trainer.opt.load_state_dict(saved["optimizer"])
    trainer.model.load_state_dict(saved["model"])
    trainer.steps = saved["steps"]
    return trainer


def take_steps(run, trainers, count):
    run.each(trainers, lambda trainer: [trainer.step() for _ in range(count)])


@pytest.mark.parametrize(
    ("peers", "steps", "dtype", "options"),
    [
        (4, 2 * STEPS, torch.float32, {}),
        (2, 2 * STEPS + 1, torch.bfloat16, {}),
        (1, 8, torch.float32, {"kind": Optimizer}),
        (1, 8, torch.float32, {"kind": Optimizer, "use_local_updates": True}),
    ],
)
def test_a_resume_gives_the_bits_of_an_unbroken_run(run, peers, steps, dtype, options):
    unbroken = [run.add(model=make_model(dtype=dtype), **options) for _ in range(peers)]
    run.meet(unbroken)
    take_steps(run, unbroken, steps)
    checkpoints = [save(trainer) for trainer in unbroken]
    run.train(unbroken, 5)
    for trainer in unbroken:
        trainer.opt.shutdown()
    resumed = [resume(run, saved, index, **options) for index, saved in enumerate(checkpoints)]
    run.meet(resumed)
    run.train(resumed, 5)
    assert_identical(unbroken + resumed)


@simulated
async def test_checkpoints_of_different_epochs(world):
    trainers, checkpoints = await start_learners(world, 2), []
    for epoch, trainer in zip((1, 3), trainers, strict=True):
        await train(trainers, epoch)
        checkpoints.append(save(trainer))
    for trainer in trainers:
        await trainer.do(trainer.opt.shutdown)
    resumed = [await learners.resume(world, saved) for saved in checkpoints]
    await trio.sleep(2)
    await train(resumed, 5)
    assert_identical(resumed)
    assert resumed[0].steps <= checkpoints[0]["steps"] + 3 * STEPS


@pytest.mark.parametrize("source", ["outer", "outer without the model", "OpenDiLoCo"])
@simulated
async def test_fresh_peers_never_overwrite_a_resumed_run(world, source):
    original = await add_learner(world)
    await train([original], 2)
    saved = save(original)
    await original.do(original.opt.shutdown)
    fresh, resumed = await start_learners(world, 2, seed=9), await add_learner(world, seed=8)
    for each in fresh:
        each.begin(each.step)
    await trio.sleep(5)
    outer = saved["optimizer"]["state_dict_outer"]
    if source == "OpenDiLoCo":
        del outer["p2pavg_tensors"], outer["param_groups"][0]["p2pavg"]
        outer["state"]["local_epoch"] = 2
    await resumed.do(resumed.opt.state_averager.optimizer.load_state_dict, outer)
    if source != "outer without the model":
        resumed.model.load_state_dict(saved["model"])
    await resumed.do(resumed.opt.load_state_from_peers)
    await until(lambda: not any(each.busy for each in fresh), 10)
    assert_identical([original, resumed, *fresh])


def test_the_first_format_still_loads(run):
    saved = torch.load(FIXTURE, weights_only=True)
    trainer = resume(run, saved)
    assert (trainer.opt.local_epoch, trainer.opt.tracker.local_progress.samples_accumulated) == (2, 4)
    trainer.train(4)
    unbroken = run.add(index=0, run_id="unbroken")
    unbroken.train(4)
    torch.testing.assert_close(trainer.parameters, unbroken.parameters, rtol=0, atol=1e-5)


def with_frozen_base(seed=0):
    model = make_model(seed)
    model.base = torch.nn.Parameter(torch.arange(4.0), requires_grad=False)
    return model


def test_the_second_format_loads_with_its_fragment_in_flight(run, caplog):
    saved = torch.load(FIXTURE.with_name("diloco-checkpoint-v2.pt"), weights_only=True)
    options = {"num_inner_steps": 8, "num_fragments": 4, "overlap_steps": 2, "fragment_update_alpha": 0.25}
    resumed, unbroken = (
        run.add(index=0, model=with_frozen_base(seed), named=True, run_id=f"run {seed}", **options) for seed in (77, 0)
    )
    resumed.opt.load_state_dict(saved["optimizer"])
    resumed.model.load_state_dict(saved["model"])
    resumed.steps = saved["steps"]
    assert (resumed.opt.local_epoch, resumed.opt.global_step) == (1, 11)
    assert resumed.opt._stepper.position.launched
    run.train([resumed, unbroken], 3)
    torch.testing.assert_close(resumed.parameters, unbroken.parameters, rtol=0, atol=1e-5)
    assert "checkpoint" not in caplog.text.replace(__name__, "")


@pytest.mark.parametrize("damage", ["version", "record", "rank", "shape", "keys"])
def test_a_bad_checkpoint_changes_nothing(run, damage):
    trainer = run.add()
    trainer.train(1)
    saved = save(trainer)["optimizer"]
    trainer.train(2)
    before, outer = trainer.bits, saved["state_dict_outer"]
    if damage == "version":
        outer["param_groups"][0]["p2pavg"]["version"] = 4, {}
    elif damage == "record":
        outer["param_groups"][0]["p2pavg"]["head"] = "not hex"
    elif damage == "rank":
        outer["param_groups"][0]["p2pavg"]["first_rank"] = False
    elif damage == "shape":
        outer["p2pavg_tensors"][1] = torch.zeros(1)
    with pytest.raises(ValueError, match=r"checkpoint|state_dict"):
        trainer.opt.load_state_dict(outer if damage == "keys" else saved)
    assert trainer.bits == before


def test_an_optimizer_refuses_the_other_kinds_checkpoint(run):
    with pytest.raises(ValueError, match="not a torch optimizer's state_dict"):
        run.add(kind=Optimizer).opt.load_state_dict(run.add(run_id="other").opt.state_dict())


def test_a_peer_whose_preloaded_checkpoint_is_refused_leaves_the_run(run):
    model = make_model()
    (loaded := INNER(model.parameters())).param_groups[0]["p2pavg"] = {"version": (4, {})}
    with pytest.raises(ValueError, match="format 1"):
        run.add(kind=Optimizer, model=model, optimizer=loaded)
    assert [peer.averagers for peer in Survey(run.address, timeout=30).diagnose().peers] == [(), ()]


def test_a_checkpoint_from_before_the_first_step_is_a_fresh_start(run):
    trainer = resume(run, save(run.add(run_id="unused")), index=0)
    reference = run.add(index=0, run_id="reference")
    run.train([trainer, reference], 1)
    assert torch.equal(trainer.parameters, reference.parameters)

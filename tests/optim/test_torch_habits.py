"""What trainers and frameworks do with a torch optimizer, and what peers are told when theirs differ."""

import copy
import functools
import io
import logging
import math
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import schedulefree
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim import lr_scheduler

from p2pavg import DiLoCoOptimizer, Optimizer
from p2pavg.optim.site.group import device_for_collectives
from tests.devices import DEVICE
from tests.optim.replica.test_streaming import STREAMING
from tests.optim.trainers import INNER, OUTER, assert_identical, batch, decay, flat, loss_of, make_model
from tests.sim.learners import Learner, add_learner, start_learners, together
from tests.sim.world import simulated

SGD = functools.partial(torch.optim.SGD, lr=0.05)
alone = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")  # the latter, torch 2.10


def take_steps(learner, count):
    for _ in range(count):
        learner.step()
    learner.opt.zero_grad()


def dcp_state(learner, **options):
    parts = get_state_dict(learner.model, learner.opt, options=StateDictOptions(**options))
    return dict(zip(("model", "optimizer"), parts, strict=True))


def dcp_resume(learner, folder, **options):
    dcp.load(state := dcp_state(learner, **options), checkpoint_id=folder)
    given = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(learner.model, learner.opt, **given, options=StateDictOptions(**options))


@alone
@pytest.mark.parametrize(
    ("steps", "options"),
    [
        (7, {}),
        (4, {"inner_optimizer": SGD}),  # it has no state, so torch takes a step with no learning rate at every save
        (11, STREAMING),
        (4, {"num_inner_steps": 1}),
        (12, {"kind": Optimizer}),
    ],
)
@simulated
async def test_a_distributed_checkpoint_resumes_an_unbroken_run(world, tmp_path, steps, options):
    unbroken, saver = [await add_learner(world, index=0, run_id=name, **options) for name in "ab"]
    resumed = await add_learner(world, index=0, seed=9, **options)
    await saver.do(take_steps, saver, steps)
    await saver.do(lambda: dcp.save(dcp_state(saver), checkpoint_id=tmp_path))
    await resumed.do(dcp_resume, resumed, tmp_path)
    resumed.steps = steps
    await together([unbroken, saver, resumed], lambda each: (take_steps(each, 24 - each.steps), each.opt.finish()))
    assert_identical([unbroken, saver, resumed])


@pytest.mark.parametrize(
    ("steps", "earlier", "options"),
    [
        (4, 0, {"inner_optimizer": SGD}),
        (11, 0, STREAMING),
        (11, 1, STREAMING),
        (7, 0, {"outer_optimizer": torch.optim.Adafactor}),
    ],
)
@simulated
async def test_a_full_state_dict_resumes_an_unbroken_run(world, steps, earlier, options):
    """torch flattens it, and lays it over that of an optimizer which may have taken `earlier` steps."""

    def with_statistics(seed):
        return make_model(seed).insert(1, nn.BatchNorm1d(8, device=DEVICE))

    def resume():
        given = {"model_state_dict": saved["model"], "optim_state_dict": saved["optimizer"]}
        set_state_dict(resumed.model, resumed.opt, **given, options=StateDictOptions(full_state_dict=True))

    saver, resumed = [
        await add_learner(world, index=0, model=with_statistics(seed), named=True, run_id=f"run {seed}", **options)
        for seed in (0, 9)
    ]
    await saver.do(take_steps, saver, steps)
    await resumed.do(take_steps, resumed, earlier)
    torch.save(await saver.do(lambda: dcp_state(saver, full_state_dict=True, cpu_offload=True)), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    await resumed.do(resume)
    resumed.steps = steps
    await together([saver, resumed], lambda each: (take_steps(each, 24 - steps), each.opt.finish()))
    assert_identical([saver, resumed])
    assert torch.equal(*(flat(each.model.buffers()) for each in (saver, resumed)))


@alone
@simulated
async def test_a_state_dict_that_is_given_to_dcp_as_it_is_keeps_the_outer_state(world, tmp_path):
    saver, resumed = [await add_learner(world, index=0, run_id=name, inner_optimizer=SGD) for name in "ab"]
    await saver.do(take_steps, saver, 7)
    dcp.save({"model": saver.model.state_dict(), "optimizer": saver.opt.state_dict()}, checkpoint_id=tmp_path)
    dcp.load(
        state := {"model": resumed.model.state_dict(), "optimizer": resumed.opt.state_dict()}, checkpoint_id=tmp_path
    )
    await resumed.do(resumed.opt.load_state_dict, state["optimizer"])
    resumed.steps = 7
    await together([saver, resumed], Learner.train, 4)
    assert_identical([saver, resumed])


@alone
@simulated
async def test_torch_may_make_the_state_of_an_optimizer_that_has_no_usual_batch_size(world):
    learner = await add_learner(world, kind=Optimizer, batch_size_per_step=None)
    assert (await learner.do(dcp_state, learner))["optimizer"]["state"]
    with pytest.raises(ValueError, match="pass batch_size"):
        await learner.do(learner.step)


@simulated
async def test_a_hook_sees_each_step_once(world):
    for kind in (DiLoCoOptimizer, Optimizer):
        learner = await add_learner(world, kind=kind, run_id=kind.__name__)
        learner.opt.register_step_post_hook(hook := mock.Mock())
        await learner.do(take_steps, learner, 2)
        assert hook.call_count == 2


@alone
@simulated
async def test_torchs_get_state_dict_keeps_an_unfinished_epoch(world, tmp_path, caplog):
    saver, resumed = [await add_learner(world, run_id=name, kind=Optimizer) for name in "ab"]
    await saver.do(take_steps, saver, 8)
    await saver.do(lambda: dcp.save(dcp_state(saver), checkpoint_id=tmp_path))
    await resumed.do(dcp_resume, resumed, tmp_path)
    assert resumed.opt.tracker.local_progress.samples_accumulated == 8
    assert torch.equal(*(flat(each.opt._stepper.replica.own_tensors) for each in (saver, resumed)))
    assert "count for nothing" not in caplog.text
    diloco = await add_learner(world)
    with pytest.raises(NotImplementedError, match="Flattening"):
        await diloco.do(lambda: dcp_state(diloco, flatten_optimizer_state_dict=True))


@simulated
async def test_a_part_of_a_state_dict_that_the_trainer_has_replaced_counts(world):
    learner = await add_learner(world)
    await learner.do(learner.train, 1)
    early = copy.deepcopy(learner.opt.state_dict())
    await learner.do(learner.train, 2)
    await learner.do(
        learner.opt.load_state_dict, learner.opt.state_dict() | {"state_dict_outer": early["state_dict_outer"]}
    )
    assert learner.opt.local_epoch == 1


@simulated
async def test_a_second_run_around_one_torch_optimizer_has_its_own_checkpoints(world):
    inner = INNER((model := make_model()).parameters())
    first = await add_learner(world, kind=Optimizer, model=model, optimizer=inner, scheduler=None)
    await first.do(lambda: (first.train(1), first.opt.shutdown()))
    assert first.opt.state_dict()["param_groups"][0]["p2pavg"]["epoch"] == 1
    second = await add_learner(world, kind=Optimizer, model=model, optimizer=inner, scheduler=None, run_id="second")
    await second.do(second.train, 2)
    saved = copy.deepcopy(second.opt.state_dict())
    await second.do(lambda: (second.train(3), second.opt.load_state_dict(saved)))
    assert second.opt.local_epoch == 2


@simulated
async def test_a_framework_may_clip_and_an_overflow_that_clipping_hides_still_counts(world):
    learner, scaler = await add_learner(world), torch.amp.GradScaler(DEVICE.type)
    assert not getattr(learner.opt, "_step_supports_amp_scaling", False)  # Lightning refuses to clip otherwise
    before = learner.parameters
    scaler.scale(sum(math.inf * each.sum() for each in learner.model.parameters())).backward()
    scaler.unscale_(learner.opt.inner_optimizer)
    nn.utils.clip_grad_value_(learner.model.parameters(), 1.0)
    await learner.do(scaler.step, learner.opt)
    assert (learner.opt.global_step, learner.parameters.tolist()) == (1, before.tolist())


def chain(optimizer):
    return lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(optimizer), decay(optimizer)])


def step_both(learner, count):
    for _ in range(count):
        learner.step()
        learner.opt.scheduler.step()


def one_cycle(optimizer):
    """It raises when it is stepped past its end."""
    return lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9)


@pytest.mark.parametrize("factory", [decay, chain, one_cycle])
@simulated
async def test_a_trainer_that_steps_the_scheduler_too_changes_nothing(world, caplog, factory):
    plain, eager = [await add_learner(world, index=0, run_id=name, scheduler=factory) for name in "ab"]
    await plain.do(take_steps, plain, 9)
    eager.opt.scheduler.step()  # in the order of torch before 1.1
    await eager.do(step_both, eager, 9)
    assert_identical([plain, eager])
    assert caplog.text.count("scheduler.step() is ignored") == 1


@pytest.mark.parametrize("factory", [decay, chain, one_cycle])
@simulated
async def test_a_scheduler_is_saved_and_copied_as_a_plain_one(world, factory):
    scheduler, plain = (await add_learner(world, scheduler=factory)).opt.scheduler, factory(INNER([torch.zeros(1)]))
    assert (type(scheduler), scheduler.state_dict()) == (type(plain), plain.state_dict())
    for copied in (pickle.loads(pickle.dumps(scheduler)), copy.deepcopy(scheduler)):
        assert (type(copied), vars(copied).keys()) == (type(plain), vars(plain).keys())


@simulated
async def test_a_joiner_takes_a_rate_that_the_others_have_changed_by_hand(world):
    donor = await add_learner(world, kind=Optimizer)
    await donor.do(donor.train, 2)
    donor.opt.param_groups[0]["lr"] /= 2
    joiner = await add_learner(world, kind=Optimizer)
    await joiner.do(joiner.opt.load_state_from_peers)
    await together([donor, joiner], Learner.train, 4)
    assert_identical([donor, joiner])


@simulated
async def test_a_joiner_does_not_take_the_rate_that_its_donors_trainer_has_stepped_to(world):
    donor = await add_learner(world, kind=Optimizer)
    await donor.do(lambda: (donor.train(2), donor.opt.scheduler.step()))
    joiner = await add_learner(world, kind=Optimizer)
    await joiner.do(joiner.opt.load_state_from_peers)
    await together([donor, joiner], Learner.train, 4)
    assert_identical([donor, joiner])


@simulated
async def test_a_chain_of_schedulers_that_was_loaded_says_where_the_run_stands(world):
    saver, loader = [await add_learner(world, run_id=name, scheduler=chain) for name in "ab"]
    await saver.do(take_steps, saver, 6)
    loader.opt.scheduler.load_state_dict(saver.opt.scheduler.state_dict())
    await loader.do(loader.opt.load_state_from_peers)
    assert (loader.opt.global_step, loader.opt.param_groups[0]["lr"]) == (6, saver.opt.param_groups[0]["lr"])


@pytest.mark.parametrize("kind", [DiLoCoOptimizer, Optimizer])
@simulated
async def test_another_librarys_checkpoint_goes_on_from_its_schedulers_step(world, kind):
    model = make_model()
    inner, outer = INNER(model.parameters()), OUTER(model.parameters())
    scheduler = decay(inner)
    for step in range(30):
        inner.zero_grad()
        loss_of(model, *batch(0, step)).backward()
        inner.step()
        scheduler.step()
    outer.step()
    learner = await add_learner(world, kind=kind, model=copy.deepcopy(model))
    own = [learner.opt.state_averager.optimizer, learner.opt.inner_optimizer, learner.opt.scheduler]
    for part, source in list(zip(own, (outer, inner, scheduler), strict=True))[kind is Optimizer :]:
        await learner.do(part.load_state_dict, source.state_dict())
    await learner.do(learner.train_to, 36)
    joiner = await add_learner(world, kind=kind)
    await joiner.do(joiner.opt.load_state_from_peers)
    for each in (learner, joiner):
        assert (each.opt.global_step, each.opt.param_groups[0]["lr"]) == (36, pytest.approx(0.02 * 0.97**36))
    assert learner.steps == (36 if kind is Optimizer else 6)


@simulated
async def test_a_scheduler_that_is_loaded_in_mid_run_is_moved_back(world, caplog):
    learner = await add_learner(world)
    early = copy.deepcopy(learner.opt.scheduler.state_dict())
    await learner.do(lambda: (learner.train(1), learner.opt.scheduler.load_state_dict(early), learner.step()))
    assert learner.opt.scheduler.last_epoch == 4
    assert "loaded at step 0, and is moved to the run's, 3" in caplog.text


def twins(reverse=False):
    model = nn.Sequential(nn.Linear(5, 5, bias=False), nn.Linear(5, 5, bias=False), nn.Linear(5, 1))
    for each in model.parameters():
        nn.init.constant_(each, 0.1)
    one, two, *rest = model.named_parameters(prefix="module" if reverse is None else "")
    return {"model": model, "params": [two, one, *rest] if reverse else [one, two, *rest]}


@pytest.mark.parametrize(
    ("odd", "said"),
    [
        (lambda: twins(reverse=None), None),
        (lambda: {"num_inner_steps": 5, "scheduler": None}, "num_inner_steps is 3 here but 5 on t1"),
        (lambda: {"scheduler": lambda opt: lr_scheduler.StepLR(opt, 9)}, "learning rate at step 3 was"),
        (lambda: {"batch_size": 8}, "not equally as in OpenDiLoCo: t1"),
    ],
)
@simulated
async def test_a_setting_that_differs_is_named_once_and_the_run_goes_on(world, caplog, odd, said):
    caplog.set_level(logging.INFO, "p2pavg.optim")
    pair = [await add_learner(world, expected_peers=2, **twins() | each) for each in ({}, odd())]
    await together(pair, Learner.train, 4)
    assert pair[0].opt.last_round.num_peers == 2
    if said:
        assert caplog.text.count(said) == (2 if "step 3" in said or "OpenDiLoCo" in said else 1)
    else:
        assert not [word for word in ("order", "inner_steps", "learning rate", "OpenDiLoCo") if word in caplog.text]


@simulated
async def test_only_a_parameter_that_no_peer_used_escapes_weight_decay(world):
    def make():
        model = make_model()
        model.rare, model.unused = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
        return model

    pair = await start_learners(world, 2, make, kind=Optimizer, optimizer=functools.partial(INNER, weight_decay=0.5))
    pair[1].model.register_forward_hook(lambda model, _, output: output + model.rare.sum())
    await together(pair, Learner.train, 3)
    assert_identical(pair)
    assert (pair[0].model.unused.tolist(), pair[0].model.rare[0] < 1) == ([1, 1, 1], True)


@simulated
async def test_modes_reach_the_inner_optimizer_and_a_tensor_is_a_batch_size(world):
    learner = await add_learner(world, inner_optimizer=schedulefree.AdamWScheduleFree)
    learner.opt.train()
    await learner.do(lambda: [learner.step(batch_size=torch.tensor(7)) for _ in range(3)])
    learner.opt.eval()
    assert (learner.opt.param_groups[0]["train_mode"], learner.opt.last_round.global_batch) == (False, 21)


@simulated
async def test_a_joiner_keeps_its_mode_while_its_donor_evaluates(world):
    donor, joiner = [await add_learner(world, kind=Optimizer, optimizer=schedulefree.AdamWScheduleFree) for _ in "ab"]
    for each in (donor, joiner):
        each.opt.train()
    await donor.do(donor.train, 3)
    training = donor.parameters
    donor.opt.eval()
    await joiner.do(joiner.opt.load_state_from_peers)
    assert not torch.allclose(donor.parameters, training)
    torch.testing.assert_close(joiner.parameters, training, rtol=0, atol=1e-6)
    await joiner.do(joiner.step)


class Remembering(torch.optim.SGD):
    def __init__(self, params, memory):
        super().__init__(params, lr=0.1)
        self._memory = memory

    def step(self, closure=None):
        self.state[self.param_groups[0]["params"][0]]["memory"] = self._memory
        self.state["steps"] = self.state.get("steps", 0) + 1
        super().step(closure)


@simulated
async def test_state_of_any_shape_reaches_a_joiner_as_it_is(world):
    columns = torch.arange(40, dtype=torch.int8).view(5, 8).t()
    memory = {"kind": "text", "parts": (torch.Size([2]), torch.float16, [columns, torch.ones(1, dtype=torch.float64)])}
    donor = await add_learner(world, outer_optimizer=lambda params: Remembering(params, memory))
    await donor.do(donor.train, 2)
    joiner = await add_learner(world, outer_optimizer=lambda params: Remembering(params, None))
    await joiner.do(joiner.opt.load_state_from_peers)
    state = joiner.opt.state_averager.optimizer.state_dict()["state"]
    assert (repr(state[0]), state["steps"]) == (repr({"memory": memory}), 2)
    assert state[0]["memory"]["parts"][2][0].stride() == columns.stride()


@simulated
async def test_state_that_cannot_travel_is_named_before_anybody_joins(world, caplog):
    donor = await add_learner(world, outer_optimizer=lambda params: Remembering(params, object()))
    await donor.do(donor.train, 3)
    assert caplog.text.count("the state of its Remembering can't be sent") == 1


@simulated
async def test_offloading_is_said_to_be_ignored_only_where_it_is(world, caplog):
    await add_learner(world, offload_optimizer=True)
    assert "offload_optimizer" not in caplog.text
    await add_learner(world, kind=Optimizer, run_id="other", offload_optimizer=True)
    assert "offload_optimizer is ignored" in caplog.text


def test_a_sites_values_travel_on_the_models_device():
    devices = [torch.device("cpu"), torch.device("cuda", 3)]
    chosen = [
        device_for_collectives(each, devices) for each in ("cpu:gloo,cuda:gloo", "cpu:gloo,cuda:nccl", "cuda:nccl")
    ]
    assert chosen == [devices[0], devices[1], devices[1]]
    assert device_for_collectives("cpu:gloo,cuda:nccl", devices[:1]) == devices[0]


def test_submodules_are_attributes():
    program = "import p2pavg; print(p2pavg.dht.__name__, hasattr(p2pavg, 'nothing'), hasattr(p2pavg, 'a.b'))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == [
        "p2pavg.dht",
        "False",
        "False",
    ]


def test_hiveminds_options_of_a_lookup_are_ignored(run):
    dht = run.add().opt.dht
    assert dht.get("key", beam_size=8) is None
    with pytest.raises(TypeError, match="beam_width"):
        dht.get("key", beam_width=8)

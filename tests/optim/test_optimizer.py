"""Optimizer, whose epochs are counted in the samples of all peers."""

import collections
import math

import pytest
import torch
import trio

from p2pavg import MatchmakingException, Optimizer
from tests.devices import DEVICE
from tests.optim.trainers import BATCH, INNER, assert_identical, batch, decay, flat, loss_of, make_model
from tests.sim.learners import add_learner, start_learners, train
from tests.sim.world import simulated

CLIENT = {"kind": Optimizer, "client": True}


def train_and_record(run, trainers, epochs):
    """Which batches went into each epoch depends on the threads' timing. Each trainer has its own batch size."""
    used = collections.defaultdict(list)

    def train(trainer):
        while (epoch := trainer.opt.local_epoch) < epochs:
            data = batch(trainer.index, trainer.steps, BATCH + trainer.index)
            used[epoch].append((trainer.index, data))
            trainer.steps += 1
            trainer.opt.zero_grad()
            loss_of(trainer.model, *data).backward()
            trainer.opt.step(batch_size=len(data[0]))

    run.each(trainers, train)
    return [used[epoch] for epoch in range(epochs)]


@pytest.mark.parametrize("peers", [1, 3])
def test_it_matches_one_process_on_the_same_samples(run, peers):
    trainers = run.start(peers, kind=Optimizer)
    epochs, model = train_and_record(run, trainers, 4), make_model()
    optimizer = INNER(model.parameters())
    scheduler = decay(optimizer)
    for batches in epochs:
        inputs, targets = map(torch.cat, zip(*(data for _, data in batches), strict=True))
        assert len(inputs) >= 24 if peers > 1 else len(inputs) == 24
        optimizer.zero_grad()
        loss_of(model, inputs, targets).backward()
        optimizer.step()
        scheduler.step()
    assert_identical(trainers)
    assert trainers[0].opt.last_round.global_batch == len(inputs)
    torch.testing.assert_close(trainers[0].parameters, flat(model.parameters()), rtol=0, atol=2e-6)


def test_local_updates_end_in_the_weighted_mean_of_the_parameters(run):
    trainers = run.start(2, kind=Optimizer, use_local_updates=True)
    (batches,), weighted = train_and_record(run, trainers, 1), []
    for index in range(2):
        model, own = make_model(), [data for peer, data in batches if peer == index]
        optimizer = INNER(model.parameters())
        for data in own:
            optimizer.zero_grad()
            loss_of(model, *data).backward()
            optimizer.step()
        weighted.append(len(own) * (BATCH + index) * flat(model.parameters()))
    expected = sum(weighted) / trainers[0].opt.last_round.global_batch
    assert torch.equal(trainers[0].parameters, trainers[1].parameters)
    torch.testing.assert_close(trainers[0].parameters, expected, rtol=0, atol=2e-6)


@simulated
async def test_the_others_samples_count_towards_the_epoch(world):
    first, second = await start_learners(world, 2, kind=Optimizer)
    for trainer in (first, first, first, second, second):
        await trainer.do(trainer.step)
    assert second.opt.tracker.global_progress.samples_accumulated == 5 * BATCH
    second.begin(second.step)
    await trio.sleep(2)
    assert first.opt.tracker.global_progress.samples_accumulated == 6 * BATCH
    await first.do(first.step)
    assert (first.opt.local_epoch, first.opt.last_round.global_batch) == (1, 7 * BATCH)


@simulated
async def test_a_joiner_gets_the_optimizers_state_and_the_schedule(world):
    trainers = await start_learners(world, 2, kind=Optimizer)
    await train(trainers, 3)
    trainers.append(await add_learner(world, seed=9, kind=Optimizer))
    await trainers[-1].do(trainers[-1].step)
    assert_identical(trainers)
    await train(trainers, 5)
    assert_identical(trainers)


@simulated
async def test_a_bf16_model_and_a_batch_of_nans(world):
    trainers = [await add_learner(world, model=make_model(dtype=torch.bfloat16), kind=Optimizer) for _ in range(2)]
    await trio.sleep(2)
    loss_of(trainers[1].model, *batch(1, 0)).backward()
    trainers[1].model[0].weight.grad[0, 0] = math.nan
    await trainers[1].do(trainers[1].opt.step)
    await train(trainers, 2)
    assert [(each.name, each.reason) for each in trainers[0].reports[0].excluded] == [("t1", "non_finite")]
    assert_identical(trainers)
    assert trainers[1].parameters.isfinite().all()


def serve(helper):
    while True:
        helper.opt.step()
        helper.sleep(0.5)


@simulated
async def test_an_auxiliary_peer_carries_two_clients(world):
    helper = await add_learner(world, seed=9, kind=Optimizer, auxiliary=True)
    untouched, clients = helper.parameters, await start_learners(world, 2, **CLIENT)
    await trio.sleep(2)
    helper.begin(serve, helper)
    await train(clients, 3)
    await trio.sleep(1)
    assert_identical(clients)
    assert (helper.opt.local_epoch, clients[0].opt.tracker.global_progress.num_peers) == (3, 2)
    assert torch.equal(helper.parameters, untouched)


@simulated
async def test_clients_with_only_an_auxiliary_peer_say_why_they_get_no_state(world, caplog):
    def add_client(**options):
        return add_learner(world, host=world.add_host(dialable=False), **CLIENT, **options)

    helper = await add_learner(world, kind=Optimizer, auxiliary=True)
    clients = [await add_client(), await add_client()]
    await trio.sleep(2)
    helper.begin(serve, helper)
    await train(clients, 1)
    clients[1].model[0].weight.data[0, 0] += 1e-6
    await train(clients, 3)  # a drift that can't be repaired doesn't stop the run
    assert caplog.text.count("keeps its drifted parameters") == 1

    late = await add_client(load_state_timeout=12)
    await trio.sleep(2)
    with pytest.raises(MatchmakingException, match=r"None of them can be dialled.*--relay"):
        await late.do(late.step)
    assert "Waiting for the state of 'run'" in caplog.text


@pytest.mark.parametrize("through_scaler", [False, True])
def test_scaled_gradients_count_unscaled_and_overflows_not_at_all(run, through_scaler):
    options = {"kind": Optimizer, "index": 0, "optimizer": lambda params: torch.optim.SGD(params, lr=0.1)}
    plain, scaled = run.add(run_id="plain", **options), run.add(**options)
    plain.train(1)
    scaler = torch.amp.GradScaler(DEVICE.type)
    for step in (0, 1, None, 2, 3, 4, 5):
        scaled.opt.zero_grad()
        scaler.scale(loss_of(scaled.model, *batch(0, step or 0)) * (math.inf if step is None else 1)).backward()
        scaler.step(scaled.opt) if through_scaler else scaled.opt.step(grad_scaler=scaler)
        scaler.update()
    assert_identical([plain, scaled])


def test_a_step_needs_a_batch_size(run):
    with pytest.raises(ValueError, match="batch_size_per_step"):
        run.add(kind=Optimizer, batch_size_per_step=None).step()

"""A reader takes the run's weights from whoever leads it, and nobody notices."""

import dataclasses

import pytest
import torch
import trio

import p2pavg
from p2pavg.optim.reading import Reader
from p2pavg.run.keeping.reader import NotServedError
from tests.dht import swarm
from tests.optim.trainers import BATCH, INNER, STEPS, flat
from tests.sim.learners import Learner, add_learner, start_learners, together
from tests.sim.world import simulated, until


async def add_reader(world, **options):
    return await swarm.start(world, world.seed_peer, name="reader", client=True, **options)


async def fetch(peer, run_id="run", timeout=60):
    return (await peer.process.run(Reader(peer.dht, run_id, timeout).fetch)).snapshot


def has(snapshot, learner):
    return torch.equal(flat(snapshot.tensors.values()), learner.parameters)


@simulated
async def test_a_reader_gets_the_shared_weights_and_not_a_peers_own_steps(world):
    a, _ = learners = await start_learners(world, 2)
    await together(learners, Learner.train, 2)
    shared = a.parameters
    await together(learners, Learner.step)
    snapshot = await fetch(await add_reader(world))
    assert (snapshot.epoch, snapshot.samples) == (2, 2 * 2 * STEPS * BATCH)
    assert list(snapshot.tensors) == ["0", "1", "2", "3"]
    assert torch.equal(flat(snapshot.tensors.values()), shared)
    assert not has(snapshot, a)


@pytest.mark.parametrize("named", [True, False])
@simulated
async def test_a_reader_needs_no_model_and_gets_the_same_on_a_trainers_own_node(world, named):
    def make():
        return torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))

    (trainer,) = await start_learners(world, 1, make, named=named)
    await trainer.do(trainer.train, 2)
    expected = trainer.model if named else torch.nn.ParameterList(trainer.model.parameters())
    expected = {**expected.state_dict(), **dict(trainer.model.named_buffers())}
    for peer in (await add_reader(world), trainer.peer):
        got = await fetch(peer)
        torch.testing.assert_close(got.tensors, expected, rtol=0, atol=0)
        assert (got.epoch, got.samples) == (2, 24)


@simulated
async def test_a_reader_that_freezes_holds_nobody_up(world):
    a, _ = learners = await start_learners(world, 2)
    await together(learners, Learner.train, 2)
    reader = await add_reader(world)
    reader.process.start_soon(Reader(reader.dht, "run", 60).fetch, lambda arrived, total: frozen.set())
    await (frozen := trio.Event()).wait()
    reader.process.freeze()
    await together(learners, Learner.train, 5)
    assert [(each.num_peers, each.wait_seconds < 0.1, each.excluded) for each in a.reports[2:]] == [(2, True, ())] * 3


@simulated
async def test_a_hung_peer_is_never_the_donor_even_if_nobody_else_answers(world):
    *live, _ = learners = await start_learners(world, 3, timeout_waiting_for_peers=5)
    await together(learners, Learner.train, 1)
    await together(live, Learner.train, 3)
    reader = await add_reader(world)
    for _ in range(6):
        assert has(await fetch(reader), live[0])
    world.block([reader.host], [each.host for each in live])
    with pytest.raises(NotServedError, match=r"t2 .*: it is behind the others"):
        await fetch(reader, timeout=20)


@simulated
async def test_of_two_sides_of_a_partition_the_one_with_more_work_is_read(world):
    *most, cut = learners = await start_learners(world, 3)
    await together(learners, Learner.train, 1)
    world.block([cut.host], [each.host for each in most] + [world.seed_peer.host])
    await together(learners, Learner.train, 3)
    reader = await add_reader(world)
    for _ in range(4):
        assert has(await fetch(reader), most[0])


@pytest.mark.parametrize("fault", ["freeze", "kill", "vanish"])
@simulated
async def test_a_lost_peer_costs_a_reader_about_a_second(world, fault):
    a, b = learners = await start_learners(world, 2)
    await together(learners, Learner.train, 1)
    reader = await add_reader(world)
    getattr(b.process, fault)()
    await trio.sleep(60)
    began = trio.current_time()
    assert has(await fetch(reader), a)
    assert trio.current_time() - began < 5


@simulated
async def test_when_the_only_leader_dies_in_mid_download_the_next_best_is_read(world):
    a, b = learners = await start_learners(world, 2, timeout_waiting_for_peers=5)
    await together(learners, Learner.train, 1)
    await together([b], Learner.train, 2)
    reader, started, got = await add_reader(world), trio.Event(), []

    async def read():
        got.append(await Reader(reader.dht, "run", 60).fetch(lambda arrived, total: started.set()))

    reader.process.start_soon(read)
    await started.wait()
    b.process.vanish()
    await until(lambda: got, 90)
    assert has(got[0].snapshot, a)


@simulated
async def test_a_reader_waits_for_a_run_to_begin_and_says_why_it_gave_up(world, caplog):
    learner = await add_learner(world)
    private = await add_learner(world, run_id="private", averager_opts={"allow_state_sharing": False})
    reader, began = await add_reader(world), trio.current_time()
    with pytest.raises(NotServedError, match="'typo' for 12 s: no peer of this network has that run_id"):
        await fetch(reader, "typo", 12)
    assert trio.current_time() - began < 13
    assert "Waiting for run 'typo'" in caplog.text
    await together([private], Learner.train, 1)
    for run_id in ("run", "private"):
        with pytest.raises(NotServedError, match="it has yet to take a step, or shares no state"):
            await fetch(reader, run_id, 0)
    learner.begin(lambda: (learner.sleep(20), learner.step()))
    assert (await fetch(reader)).epoch == 0


@simulated
async def test_a_reader_behind_one_nat_reads_a_trainer_behind_another(world):
    world.seed_peer = await swarm.start(world, name="seed", relay=True)
    homes = [world.add_host(behind=world.add_router(ports="random")) for _ in range(2)]
    learner = await add_learner(world, host=homes[0])
    await together([learner], Learner.train, 1)
    assert has(await fetch(await add_reader(world, host=homes[1])), learner)


@pytest.mark.parametrize("kind", [p2pavg.DiLoCoOptimizer, p2pavg.Optimizer])
def test_fetch_model_gives_what_load_state_dict_takes_through_any_dht(kind):
    def make():
        model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))
        model[2].bias.requires_grad_(False).zero_()
        return model

    options = {"batch_size": 4, "num_inner_steps": 1, "inner_optimizer": INNER}
    if kind is p2pavg.Optimizer:
        options = {"target_batch_size": 4, "batch_size_per_step": 4, "optimizer": INNER}
    with (
        p2pavg.DHT() as dht,
        p2pavg.DHT(dht.get_visible_maddrs()) as other,
        kind(dht=dht, run_id="run", model=(model := make()), matchmaking_time=0, **options) as optimizer,
    ):
        model(torch.randn(4, 2)).square().mean().backward()
        optimizer.step()
        for snapshot in (p2pavg.fetch_model(other, "run"), p2pavg.fetch_model(dht, "run")):
            copy = make()
            assert tuple(copy.load_state_dict(snapshot.tensors, strict=False)) == (["2.bias"], [])
            torch.testing.assert_close(copy.state_dict(), model.state_dict(), rtol=0, atol=0)
            assert repr(snapshot) == "ModelSnapshot(epoch=1, samples=4)"
            with pytest.raises(dataclasses.FrozenInstanceError):
                snapshot.epoch = 2
        with pytest.raises(p2pavg.P2PAvgError, match="no peer of this network has that run_id"):
            p2pavg.fetch_model(other, "typo", timeout=0)
        with pytest.raises(TypeError, match=r"dht must be a p2pavg\.DHT, not str"):
            p2pavg.fetch_model("127.0.0.1:7000", "run")
        with pytest.raises(ValueError, match="timeout must be"):
            p2pavg.fetch_model(other, "run", timeout=-1)

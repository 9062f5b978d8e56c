"""An owner revokes a guest, rolls a run back and forgets one, while it goes on."""

import pytest
import torch
import trio

from p2pavg import MatchmakingException, Optimizer
from p2pavg.dht.join import JoinError
from p2pavg.optim.reading import Reader
from p2pavg.run.keeping import ordering
from p2pavg.run.keeping.ordering import OrderError
from p2pavg.run.keeping.reader import NotServedError
from tests.dht import swarm
from tests.dht.swarm import KEY, OTHER_KEY, guest
from tests.diagnose.scenes import diagnose, summary
from tests.optim.trainers import STEPS, assert_identical, flat
from tests.seed.seeds import Seed, add_reader, runs
from tests.seed.test_following import Copy
from tests.sim.learners import add_learner, cut_off, resume, save, start_learners, together, train
from tests.sim.ranks import add_site
from tests.sim.world import simulated, until

STREAMING = {"num_inner_steps": 8, "num_fragments": 2, "overlap_steps": 2}
KINDS = {
    "blocking": {},
    "streaming": STREAMING,
    "gradients": {"kind": Optimizer},
    "local updates": {"kind": Optimizer, "use_local_updates": True},
}
each_kind = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)


async def as_owner(world, function, *args, key=KEY, at=()):
    """As a command does it, from a client that then leaves."""
    client = await add_reader(world, *at, key=key)
    try:
        return await client.process.run(function, client.dht, *args)
    finally:
        await client.process.exit()


async def roll_back(world, epoch, generation=None, **options):
    return await as_owner(world, ordering.roll_back, "run", epoch, generation, 5, **options)


async def read(world, epoch=None, generation=None, key=KEY):
    return await as_owner(world, lambda dht: Reader(dht, "run", 5, epoch, generation).fetch(), key=key)


def weights(reading):
    return flat(reading.snapshot.tensors.values())


async def kept_run(world, tmp_path, count=2, epochs=5, **options):
    """Slow enough for a snapshot of each epoch."""
    seed = await Seed(world, tmp_path / "seed", key=KEY).start()
    learners = await start_learners(world, count, key=KEY, pace=3, **options)
    await train(learners, epochs)
    await until(lambda: seed.epochs()[-1] >= epochs - 1, 30)
    return seed, learners


def step_until_back(learner):
    before = learner.opt._stepper.rollbacks
    while learner.opt._stepper.rollbacks == before:
        learner.step()


async def leave(learners):
    await together(learners, lambda each: each.opt.shutdown())
    for each in learners:
        await each.process.exit()


# Rollback


@each_kind
@simulated
async def test_every_trainer_takes_the_snapshots_bits_and_they_train_on(world, tmp_path, options):
    _, learners = await kept_run(world, tmp_path, **options)
    done, rate = await roll_back(world, 2), learners[0].opt.param_groups[0]["lr"]
    snapshot = await read(world, done.target.epoch, generation=0)
    assert (done.generation, 0 < done.target.epoch <= 2) == (1, True)
    await together(learners, step_until_back)
    for each in learners:
        assert torch.equal(each.parameters, weights(await read(world, done.target.epoch, 1)))
        assert (each.opt.local_epoch, sum(each.opt.ledger.values())) == (done.target.epoch, done.target.samples)
        assert each.opt.param_groups[0]["lr"] > rate
        assert not each.opt.state or not each.opt._stepper.replica.has_copies
    assert snapshot.lineage.head == done.target.head or options is STREAMING
    await together(learners, lambda each: each.train_to(3 * STEPS * 2 + 1 if "kind" not in options else 4))
    assert_identical(learners)
    assert learners[0].position.current.generation == 1


@pytest.mark.parametrize("sharded", [False, True])
@simulated
async def test_all_ranks_of_a_site_go_back(world, tmp_path, sharded):
    await Seed(world, tmp_path, key=KEY).start()
    site = await add_site(world, sharded=sharded, key=KEY, pace=3)
    await train(site, 4)
    done = await roll_back(world, 2)
    await together(site, step_until_back)
    assert torch.equal(site.parameters, weights(await read(world, 2, 0)))
    assert {(each.opt.global_step, len(each.opt.state)) for each in site} == {(done.target.epoch * STEPS, 0)}


@each_kind
@simulated
async def test_one_that_was_cut_off_or_stopped_gives_up_its_larger_number_of_samples(world, tmp_path, options):
    seed, (first, apart, stopped) = await kept_run(world, tmp_path, 3, **options)
    checkpoint = await stopped.do(save, stopped)
    await leave([stopped])
    cut_off(world, [apart])
    apart.begin(step_until_back, apart)
    await trio.sleep(100)
    await seed.restart()
    done = await roll_back(world, 2)
    await first.do(step_until_back, first)
    assert apart.position.current.samples > first.position.current.samples
    world.heal()
    resumed = await resume(world, checkpoint, key=KEY, **options)
    await resumed.do(step_until_back, resumed)
    await until(lambda: not apart.busy, 400)
    assert apart.error is None
    for each in (first, apart, resumed):
        assert torch.equal(each.parameters, weights(await read(world, done.target.epoch, 1)))


@pytest.mark.parametrize("seed", range(3))
@simulated
async def test_two_rollbacks_at_once_end_in_one_history(world, tmp_path, seed):
    _, learners = await kept_run(world, tmp_path, 3)
    for each in learners:
        each.begin(each.train_to, 12 * STEPS)
    both = await swarm.together(roll_back(world, 2), roll_back(world, 4))
    assert [each.generation for each in both] == [1, 1]
    await until(lambda: not any(each.busy for each in learners), 400)
    assert [each.error for each in learners] == [None] * 3
    assert_identical(learners)
    assert {each.position.current.era for each in learners} == {learners[0].driver._orders.latest.start.era}


@simulated
async def test_the_present_history_goes_back_through_a_rollback_and_another_can_be_chosen(world, tmp_path):
    seed, learners = await kept_run(world, tmp_path, epochs=4)
    undone = await read(world, 4)
    await roll_back(world, 2)
    assert torch.equal(weights(await read(world)), weights(await read(world, 2, 0)))
    with pytest.raises(NotServedError, match="no seed has epoch 4"):
        await read(world, 4)
    assert (await roll_back(world, 3)).target.epoch == 2
    with pytest.raises(OrderError, match=r"at or before epoch 0\. There are some of epoch 1, 2"):
        await roll_back(world, 0)
    assert (await roll_back(world, 4, generation=0)).generation == 3
    await together(learners, step_until_back)
    assert torch.equal(learners[0].parameters, weights(undone))
    await train(learners, 30)
    assert {(0, 2), (0, 4), (3, 29)} <= {
        (it.lineage.generation, it.lineage.epoch) for it in seed.keeper.store.served("run")
    }


@simulated
async def test_without_the_seed_no_trainer_goes_on_in_the_undone_history(world, tmp_path):
    seed, (only,) = await kept_run(world, tmp_path, 1, load_state_timeout=20)
    await roll_back(world, 2)
    seed.kill()
    with pytest.raises(MatchmakingException, match=r"no state within 20 s: an owner has rolled the run back"):
        await only.do(step_until_back, only)
    await seed.start()
    await only.do(step_until_back, only)
    assert only.opt.local_epoch == 2


@simulated
async def test_checkpoints_alone_keep_the_later_generation_ahead(world, tmp_path):
    seed, (old, new) = await kept_run(world, tmp_path)
    checkpoints = [await old.do(save, old)]
    await leave([old])
    await roll_back(world, 2)
    await new.do(step_until_back, new)
    checkpoints.append(await new.do(save, new))
    await leave([new])
    seed.kill()
    world.seed_peer = await swarm.start(world, key=KEY)
    resumed = [await resume(world, each, key=KEY) for each in checkpoints]
    await trio.sleep(2)
    await together(resumed, lambda each: each.opt.load_state_from_peers())
    assert [each.position.current.head for each in resumed] == [new.position.current.head] * 2


@simulated
async def test_a_change_of_the_key_keeps_the_history_and_the_checkpoints_work(world, tmp_path):
    seed, (only,) = await kept_run(world, tmp_path, 1)
    await roll_back(world, 1)
    await only.do(step_until_back, only)
    await train([only], 2)
    await until(lambda: seed.epochs()[-2:] == [2, 1], 30)
    seed.kill()
    await train([only], 3)
    checkpoint = await only.do(save, only)
    only.process.kill()
    world.seed_peer = (await Seed(world, seed.path, key=OTHER_KEY).start()).peer
    assert (await read(world, key=OTHER_KEY)).snapshot.epoch == 2
    resumed = await resume(world, checkpoint, key=guest(world, "ana", key=OTHER_KEY))
    await train([resumed], 4)
    assert (resumed.opt._stepper.adoptions, resumed.position.current.generation) == (0, 1)


@simulated
async def test_a_rollback_during_finish_leaves_the_run_unfinished(world, tmp_path):
    _, (only,) = await kept_run(world, tmp_path, 1)
    await roll_back(world, 2)
    await only.do(only.opt.finish)
    await leave([only])
    (listed,) = await runs(await add_reader(world, key=KEY))
    assert (only.opt.local_epoch, listed.epoch, listed.state) == (2, 2, "stopped")


@simulated
async def test_a_finished_run_is_rolled_back_and_a_follower_and_a_second_seed_go_with_it(world, tmp_path):
    seed, learners = await kept_run(world, tmp_path)
    (second := Seed(world, tmp_path / "second", name="second", key=KEY)).host.clock_skew = 0.5
    await second.start(seed.peer)
    copy = Copy(await add_reader(world, key=KEY), every=100)
    await until(lambda: copy.epochs, 10)
    await roll_back(world, 2)
    await until(lambda: copy.epochs[-1] == 2 and 2 in second.epochs(), 100)
    seed.kill()
    await together(learners, step_until_back)
    await together(learners, lambda each: each.train_to(3 * STEPS))
    await leave(learners)
    await seed.start(second.peer)
    await roll_back(world, 2)
    assert (await runs(await add_reader(world, key=KEY)))[0].state == "stopped"
    assert (await read(world)).snapshot.epoch == 2


@simulated
async def test_a_damaged_snapshot_is_no_target(world, tmp_path):
    seed, (only,) = await kept_run(world, tmp_path, 1)
    file = seed.files()[seed.epochs().index(2)]
    file.write_bytes(file.read_bytes()[:-400] + bytes(400))
    with pytest.raises(OrderError, match=r"nothing was rolled back.*damaged"):
        await roll_back(world, 2)
    assert only.node.gate.orders == ()


# Forgetting


@simulated
async def test_a_forgotten_runs_id_is_free_for_good_and_its_checkpoint_is_refused(world, tmp_path):
    seed, learners = await kept_run(world, tmp_path)
    await roll_back(world, 2)
    with pytest.raises(OrderError, match="has trainers"):
        await as_owner(world, ordering.forget, "run", 5)
    checkpoint = await learners[0].do(save, learners[0])
    learners[0].process.kill()
    learners[1].process.freeze()
    with pytest.raises(OrderError, match="may still have trainers: t1"):
        await as_owner(world, ordering.forget, "run", 5)
    learners[1].process.kill()
    assert (await as_owner(world, ordering.forget, "run", 5)).stored_by
    assert not list((seed.path / "snapshots").iterdir())
    await seed.restart()
    assert await runs(await add_reader(world, key=KEY)) == []
    resumed = await resume(world, checkpoint, key=KEY)
    with pytest.raises(MatchmakingException, match="has had the swarm forget"):
        await train([resumed], 6)
    fresh = await add_learner(world, seed=7, key=KEY)
    await train([fresh], 1)
    await until(lambda: seed.epochs() == [1], 30)
    assert (fresh.opt._stepper.adoptions, fresh.position.current.generation) == (0, 0)


# Revoking


@pytest.mark.parametrize("role", ["member", "coordinator", "relay"])
@pytest.mark.parametrize("delay", [0, 1.3, 3.02])
@simulated
async def test_a_revoked_trainer_is_out_at_once_and_stays_out(world, tmp_path, role, delay):
    """It ignores the order, and trains on."""
    seed, invitation = await Seed(world, tmp_path, key=KEY).start(), guest(world, "Mallory")
    relay = await swarm.start(world, seed.peer, key=invitation, relay=True) if role == "relay" else None

    async def add(key):
        host = world.add_host(behind=world.add_router(ports="random")) if relay else None
        return await add_learner(world, host=host, key=key)

    bad = await add(invitation) if role == "coordinator" else None
    others = [await add(guest(world, name)) for name in ("ana", "bo")]
    bad = bad or await add(invitation)
    await trio.sleep(2)
    await train([*others, bad], 3)
    assert (others[0].matchmaker.followed.member.contact.name == "Mallory") == (role == "coordinator")
    if relay:
        await swarm.start(world, seed.peer, key=KEY, relay=True)  # for the others to turn to
        assert others[0].node.connected(others[1].id).connection.channel.relay.name == "Mallory"
    usual = await train([*others, bad], 4)
    bad.begin(bad.train, 1000)

    async def revoke():
        await trio.sleep(delay)
        assert (await as_owner(world, ordering.revoke, "mallory", 5)).stored_by

    seconds, _ = await swarm.together(train(others, 7), revoke())
    assert seconds <= 4 * usual
    credited = others[0].opt.ledger["Mallory"]
    assert bad.node.gate.lockout
    await seed.restart()
    with pytest.raises(JoinError, match="the invitation of 'Mallory' has been revoked"):
        await add(invitation)
    await train(others, 12)
    assert_identical(others)
    assert (set(others[0].opt.ledger), others[0].opt.ledger["Mallory"]) == ({"ana", "bo", "Mallory"}, credited)
    assert not any(link.connections for link in bad.node.links.values())


@simulated
async def test_a_seed_that_was_down_learns_of_an_order_and_stores_it(world, tmp_path):
    seed = await Seed(world, tmp_path, key=KEY).start()
    other = await swarm.start(world, seed.peer, key=KEY)
    seed.kill()
    delivery = await as_owner(world, ordering.revoke, "ana", 5, at=[other])
    assert (delivery.stored_by, len(delivery.problems)) == ([], 1)
    await seed.start()
    await until(lambda: seed.peer.dht.node.gate.orders, 10)
    other.process.kill()
    await trio.sleep(1)
    await seed.restart()
    with pytest.raises(JoinError, match="revoked"):
        await swarm.start(world, seed.peer, key=guest(world, "ana"))


@simulated
async def test_revoked_relays_put_no_blame_on_the_links_that_they_carried(world, tmp_path):
    seed = await Seed(world, tmp_path, key=KEY).start()
    await swarm.start(world, seed.peer, key=guest(world, "r0"), relay=True)
    homes = [world.add_host(behind=world.add_router(ports="random")) for _ in range(2)]
    pair = [await add_learner(world, host=each, key=KEY) for each in homes]
    await trio.sleep(2)
    await train(pair, 3)
    for number in range(2):
        await swarm.start(world, seed.peer, key=guest(world, f"r{number + 1}"), relay=True)
        await as_owner(world, ordering.revoke, f"r{number}", 5)
        await train(pair, 8 + 5 * number)
    assert "error" not in [each[0] for each in summary(await diagnose(world, key=KEY))]


@simulated
async def test_the_seeds_clocks_dont_choose_the_snapshot(world, tmp_path):
    seed, learners = await kept_run(world, tmp_path, 1, epochs=4)
    seed.host.clock_skew = -40
    (late := Seed(world, tmp_path / "late", key=KEY)).host.clock_skew = -3600
    await train(learners, 6)
    await late.start(seed.peer)
    await leave(learners)
    assert min(late.epochs()) > 4
    assert (await roll_back(world, 4)).target.epoch == 4

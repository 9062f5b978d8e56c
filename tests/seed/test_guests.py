"""What a guest can and can't do to a run, with code of its own in place of the commands."""

import copy

import pytest
import torch
import trio
from msgspec.structs import replace

from p2pavg.errors import RemoteError
from p2pavg.net.access.key import Signature
from p2pavg.net.access.orders import revocation
from p2pavg.run.keeping import directory, ordering
from p2pavg.run.keeping.messages import ASK_SEED, STORE_ORDERS, About, Inquiry, OrdersToStore, Served
from p2pavg.run.keeping.ordering import OrderError
from p2pavg.run.lineage import Lineage, Tally
from p2pavg.run.orders import RunOrders, forget_order, rollback_order
from p2pavg.run.record import Record
from p2pavg.seed.kept_run import FAILURE_PAUSE
from tests.dht import swarm
from tests.dht.swarm import KEY, guest
from tests.optim.trainers import assert_identical, flat
from tests.seed.seeds import Seed, add_reader, fetch, runs
from tests.seed.test_orders import as_owner, kept_run, leave, read, roll_back, step_until_back, weights
from tests.sim.learners import add_learner, resume, save, together, train
from tests.sim.world import simulated, until


@simulated
async def test_a_guest_trains_reads_and_is_credited_under_its_own_name_whatever_it_says(world, tmp_path):
    _, (owner,) = await kept_run(world, tmp_path, 1, epochs=2)
    liar = await add_learner(world, key=guest(world, "mallory"), pace=3)
    liar.node.config.__dict__.update(name="t0", credit="t0")
    await train([owner, liar], 5)
    assert_identical([owner, liar])
    assert set(owner.opt.ledger) == {"t0", "mallory"}
    reader = await add_reader(world, key=guest(world, "ana"))
    assert ((await fetch(reader)).epoch, (await runs(reader))[0].ledger) == (5, owner.opt.ledger)


@pytest.mark.parametrize("claim", ["an owner", "another guest"])
@simulated
async def test_a_contribution_that_claims_to_be_anothers_is_left_out(world, tmp_path, claim):
    _, (owner,) = await kept_run(world, tmp_path, 1, epochs=2)
    liar = await add_learner(world, key=guest(world, "mallory"), pace=3)
    grant = guest(world, "ana").grant if claim == "another guest" else None
    liar.driver._signature = Signature(liar.driver._signature.value, grant)
    liar.begin(liar.train, 5)
    await train([owner], 5)
    assert "neither an owner nor a guest" in str(liar.error)
    assert set(owner.opt.ledger) == {"t0"}


@simulated
async def test_a_seed_takes_no_order_of_a_guests(world, tmp_path):
    seed, (owner,) = await kept_run(world, tmp_path, 1, epochs=3)
    liar = await add_reader(world, key=(key := guest(world, "mallory")))
    target, node = seed.keeper.store.served("run")[0].lineage, liar.dht.node
    for request in (
        OrdersToStore((rollback_order(key, "run", target, 0.0, 1, b""),), "run"),
        OrdersToStore((forget_order(key, "run", target.birth),)),
        OrdersToStore((revocation(key, "ana"),)),
    ):
        with pytest.raises(RemoteError, match="only an owner"):
            await liar.process.run(node.call, seed.peer.dht.node.contact, STORE_ORDERS, request, 5)
    assert (owner.node.gate.orders, seed.epochs()) == ((), [1, 2])


@pytest.mark.parametrize("signature", ["none", "its own", "of an earlier rollback"])
@simulated
async def test_a_guest_cant_begin_a_generation(world, tmp_path, monkeypatch, signature):
    """It tells trainers, the seed, the DHT and readers of one, and serves its state."""
    seed, (owner, other) = await kept_run(world, tmp_path, epochs=3)
    early = await other.do(save, other)
    await roll_back(world, 2)
    await together([owner, other], step_until_back)
    await train([owner, other], 5)
    key, real = guest(world, "mallory"), owner.position.current
    forged = RunOrders("run", key, [rollback_order(key, "run", real, 0.0, 7, b"")]).latest.start
    own = {"none": b"", "its own": forged.signature}.get(signature, real.signature)
    order = real.order if signature == "of an earlier rollback" else forged.order
    early["optimizer"]["state_dict_outer"]["param_groups"][0]["p2pavg"]["version"][1].update(
        generation=7, order=(order + own).hex()
    )
    liar = await resume(world, early, key=key)
    monkeypatch.setattr(liar.node.gate.key, "verifies", lambda *_: True)
    liar.begin(liar.train, 50)
    await until(lambda: liar.driver._run.note.lineage and liar.driver._run.note.lineage.generation == 7, 5)
    record = Record("run", replace(liar.position.current, work=Tally(10**6, 10**7)))
    await liar.process.run(directory.write_record, liar.peer.dht, record)
    await liar.process.run(liar.node.call, seed.peer.dht.node.contact, ASK_SEED, Inquiry("run", record=record), 5)
    await train([owner, other], 8)
    assert (owner.position.current.era, owner.opt._stepper.rollbacks) == (real.era, 1)
    assert seed.keeper.store.records["run"].lineage.era == (await read(world)).lineage.era == real.era
    assert max(each.lineage.generation for each in seed.keeper.store.served("run")) == 1


@simulated
async def test_a_guests_seed_is_trusted_with_no_order(world, tmp_path):
    seed, (owner,) = await kept_run(world, tmp_path, 1, epochs=3)
    theirs = await Seed(world, tmp_path / "theirs", key=guest(world, "mallory")).start(seed.peer)
    await until(theirs.epochs, 100)
    seed.kill()
    with pytest.raises(OrderError, match="no owner's seed has a snapshot"):
        await roll_back(world, 3, at=[theirs.peer])
    assert (await as_owner(world, ordering.revoke, "ana", 5, at=[theirs.peer])).stored_by == []
    assert owner.node.gate.revocation_of("ana")


@simulated
async def test_what_a_guest_has_spoiled_is_undone_by_revoking_it_and_rolling_back(world, tmp_path):
    seed, (owner,) = await kept_run(world, tmp_path, 1, epochs=4)
    good = weights(await read(world, 4))
    liar = await add_learner(world, key=guest(world, "mallory"), batch_size=10**6, pace=3)
    liar.begin(liar.train, 1000)
    await train([owner], 8)
    record = Record("run", replace(owner.position.current, head=b"junk", work=Tally(10**12, 10**12)))
    await liar.process.run(liar.node.call, seed.peer.dht.node.contact, ASK_SEED, Inquiry("run", record=record), 5)
    await as_owner(world, ordering.revoke, "mallory", 5)
    await roll_back(world, 4)
    await owner.do(step_until_back, owner)
    assert (torch.equal(owner.parameters, good), set(owner.opt.ledger)) == (True, {"t0"})
    await train([owner], 6)
    await trio.sleep(10)
    assert seed.keeper.store.records["run"].lineage == owner.position.current
    assert [each.trainers for each in await runs(await swarm.start(world, seed.peer, key=KEY))] == [1]


async def plant(world, seed, checkpoint, later=(), **claims):
    """A guest hands a false state over to the seeds, and leaves."""
    position = (checkpoint := copy.deepcopy(checkpoint))["optimizer"]["state_dict_outer"]["param_groups"][0]["p2pavg"]
    position.update({"head": b"junk".hex(), "epoch": 50, "rounds": 10**6, "samples": 10**9, "steps": 10**8} | claims)
    position["version"][1].update(later)
    (key := guest(world, "mallory")).verifies = lambda *_: True
    liar = await resume(world, checkpoint, key=key)
    await liar.do(liar.step)
    await leave([liar])
    assert seed.keeper.store.served("run")[-1].latest.samples == 10**9


@pytest.mark.parametrize("lie", ["an early epoch", "the target's epoch", "the target's head", "the coming era"])
@simulated
async def test_no_snapshot_that_a_guest_has_left_takes_an_earlier_ones_place(world, tmp_path, lie):
    seed, (owner,) = await kept_run(world, tmp_path, 1, epochs=4)
    checkpoint, good = await owner.do(save, owner), await read(world, 2)
    await leave([owner])
    (target,) = [each for each in seed.keeper.store.served("run") if each.lineage.epoch == 2]
    guess = RunOrders("run", KEY, [rollback_order(KEY, "run", target.lineage, target.saved, 1, b"")]).latest.start
    claims = {
        "an early epoch": {"epoch": 1},
        "the target's epoch": {"epoch": 2},
        "the target's head": {"head": good.lineage.head.hex()},
        "the coming era": {"later": {"generation": 1, "order": (guess.order + bytes(64)).hex()}},
    }
    await plant(world, seed, checkpoint, **claims[lie])
    await as_owner(world, ordering.revoke, "mallory", 5)
    assert (await read(world, 2)).lineage == good.lineage
    await roll_back(world, 2)
    joiner = await add_learner(world, key=KEY)
    await joiner.do(joiner.opt.load_state_from_peers)
    assert joiner.position.current == seed.keeper.store.records["run"].lineage == joiner.driver._orders.latest.start
    assert flat(joiner.model.parameters()).tolist() == weights(await read(world)).tolist() == weights(good).tolist()


@simulated
async def test_a_false_snapshot_is_in_no_later_history_and_a_guests_seed_gives_way_to_an_owners(world, tmp_path):
    seed, (owner,) = await kept_run(world, tmp_path, 1, epochs=4)
    checkpoint = await owner.do(save, owner)
    await leave([owner])
    (theirs := Seed(world, tmp_path / "theirs", key=guest(world, "mallory"))).host.clock_skew = -3600
    await theirs.start(seed.peer)
    await plant(world, theirs, checkpoint, epoch=3, rounds=1)
    assert (await read(world, 3)).snapshot.samples < 100
    await as_owner(world, ordering.revoke, "mallory", 5)
    await roll_back(world, 2)
    await trio.sleep(FAILURE_PAUSE)  # since the seed has asked the guest in vain
    await train([await add_learner(world, key=KEY, pace=3)], 5)
    assert (await read(world, 3)).lineage.generation == (await roll_back(world, 3)).target.generation == 1


@simulated
async def test_a_guest_that_makes_runs_up_uses_few_of_the_owners_orders(world, tmp_path):
    seed, learners = await kept_run(world, tmp_path, 1, epochs=2)
    await leave(learners)
    liar = await swarm.start(world, seed.peer, key=guest(world, "mallory"))

    async def make_up(link, inquiry):
        lineages = [Lineage(b"", world.rng.randbytes(8), birth=world.rng.randbytes(16)) for _ in range(100)]
        return (
            About(Record("run", lineages[0]), tuple(map(Served, lineages)))
            if link.contact.name == "reader"
            else About()
        )

    liar.dht.node.rpc.serve(ASK_SEED, make_up)
    await liar.process.run(directory.announce_seed, liar.dht)
    with pytest.raises(OrderError, match="If a guest makes them up, revoke it"):
        await as_owner(world, ordering.forget, "run", 5)
    assert (len(seed.peer.dht.node.gate.orders), seed.epochs()) == (ordering.MAX_BIRTHS, [])
    await as_owner(world, ordering.revoke, "mallory", 5)
    assert await runs(await add_reader(world, key=KEY)) == []

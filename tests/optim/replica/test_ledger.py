"""The ledger, and the sampler that goes on from it."""

import itertools
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader

import p2pavg
from p2pavg import Optimizer, SlotSampler
from p2pavg.optim.sampler import shuffled
from p2pavg.run.ledger import MAX_NAMES, OTHERS, Ledger
from tests.optim.trainers import BATCH, INNER, STEPS
from tests.seed.seeds import Seed
from tests.sim.learners import add_learner, resume, save, start_learners, together, train
from tests.sim.ranks import add_site
from tests.sim.world import simulated

STREAMING = {"num_inner_steps": 8, "num_fragments": 2, "overlap_steps": 2}


def consume(learner, until_step, length=1000, per_step=BATCH, **options):
    """The indices that it trains on."""
    indices, taken = iter(SlotSampler(learner.opt, length, **options)), []
    while learner.opt.global_step < until_step:
        taken += itertools.islice(indices, per_step)
        learner.step()
    return taken


def consume_and_leave(learner, until_step):
    taken = consume(learner, until_step, shards=2)
    learner.opt.finish()
    learner.opt.shutdown()
    return taken


@pytest.mark.parametrize("options", [{}, STREAMING, {"kind": Optimizer}])
@simulated
async def test_a_restarted_run_repeats_no_sample_and_its_ledger_has_them_all(world, tmp_path, options):
    await Seed(world, tmp_path).start()
    taken = []
    for until_step in (7, 13, 20):
        learners = await start_learners(world, 2, **options)
        taken += itertools.chain(*await together(learners, consume_and_leave, until_step))
    assert len(taken) == len(set(taken)) == sum(learners[0].opt.ledger.values())
    assert learners[0].opt.ledger == learners[1].opt.ledger
    assert sorted(learners[0].opt.ledger) == [f"t{number}" for number in range(6)]


@simulated
async def test_a_resume_in_mid_epoch_goes_on_with_the_batches_of_an_unbroken_run(world):
    unbroken = await add_learner(world, run_id="unbroken")
    expected = await unbroken.do(consume, unbroken, 10, 18)
    first = await add_learner(world)
    before = await first.do(consume, first, 4, 18)
    first.process.kill()
    resumed = await resume(world, save(first))
    assert before + await resumed.do(consume, resumed, 10, 18) == expected
    assert sorted(expected[:18]) == sorted(expected[18:36]) == list(range(18))
    assert expected[:18] != expected[18:36]


@simulated
async def test_a_peer_whose_samples_were_dropped_takes_them_again(world):
    slow, fast = await start_learners(world, 2, timeout_waiting_for_peers=3)
    indices = iter(SlotSampler(slow.opt, 1000))
    dropped = await slow.do(lambda: list(itertools.islice(indices, BATCH)))
    await train([fast], 2)
    await slow.do(slow.step)
    assert await slow.do(lambda: list(itertools.islice(indices, BATCH))) == dropped


@simulated
async def test_an_update_that_got_no_weight_moves_its_slot_on_and_earns_no_credit(world):
    sound, spoiled = learners = await start_learners(world, 2)
    await train(learners, 1)
    next(spoiled.model.parameters()).data.fill_(torch.nan)
    await train(learners, 2)
    epoch = STEPS * BATCH
    assert (sound.opt.ledger, dict(sound.position.ledger.slots)) == (
        {"t0": 2 * epoch, "t1": epoch},
        {0: 2 * epoch, 1: 2 * epoch},
    )


@simulated
async def test_a_sites_ranks_share_out_what_one_peer_would_take(world):
    lone = await add_learner(world, run_id="lone")
    expected = await lone.do(consume, lone, 2 * STEPS, 11)
    site = await add_site(world, 2)
    taken = await together(site, lambda each: consume(each, 2 * STEPS, 11, BATCH // 2))
    assert taken == [expected[::2], expected[1::2]]
    assert site[1].opt.ledger == site[0].opt.ledger == {"t1": len(expected)}


@pytest.mark.parametrize("length", [1, 2, 3, 16, 17, 1000])
def test_a_shuffle_is_a_permutation(length):
    assert sorted(shuffled(index, length, 5) for index in range(length)) == list(range(length))


def test_a_shuffle_favours_no_place_and_needs_no_table():
    counts = Counter((index, shuffled(index, 5, key)) for key in range(1000) for index in range(5))
    assert len(counts) == 25
    assert 150 < min(counts.values()) <= max(counts.values()) < 250
    assert len({shuffled(index, 2**62, 0) >> 58 for index in range(200)}) == 16


def test_names_past_the_limit_are_credited_together():
    ledger = Ledger.of((f"peer {number}", 1) for number in range(MAX_NAMES))
    ledger += Ledger.of([("new", 2), ("newer", 3), ("peer 0", 4)], [(0, 2), (0, 3), (1, 4)])
    names = dict(ledger.names)
    assert (len(names), names[OTHERS], names["peer 0"], ledger.slots) == (MAX_NAMES + 1, 5, 5, ((0, 5), (1, 4)))


@pytest.mark.parametrize("name", ["paris", None])
def test_a_loader_takes_it_and_the_ledger_has_the_dhts_name_or_the_hosts(name, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "host")
    options = {"batch_size": 4, "num_inner_steps": 1, "inner_optimizer": INNER, "matchmaking_time": 0}
    with p2pavg.DHT(name=name) as dht:
        optimizer = p2pavg.DiLoCoOptimizer(dht=dht, run_id="run", model=torch.nn.Linear(1, 1), **options)
        assert sorted(next(iter(DataLoader(range(4), 4, sampler=SlotSampler(optimizer, 4)))).tolist()) == [0, 1, 2, 3]
        optimizer.step()
        assert optimizer.ledger == {name or "host": 4}
        with pytest.raises(TypeError):
            optimizer.ledger["x"] = 1
        for error, words, arguments in [
            (TypeError, "optimizer must be", (optimizer.inner_optimizer, 4)),
            (TypeError, "length must be an integer, not range", (optimizer, range(4))),
            (ValueError, "length must be between 1", (optimizer, 0)),
            (TypeError, "seed must be", (optimizer, 4, 0.5)),
            (ValueError, "shards=5 would leave", (optimizer, 4, 0, 5)),
        ]:
            with pytest.raises(error, match=words):
                SlotSampler(*arguments)

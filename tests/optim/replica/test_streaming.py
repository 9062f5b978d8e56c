"""Streaming DiLoCo against its rule in plain torch, and with all that works without it."""

import functools
import itertools
import math
import re

import pytest
import torch
import trio

from p2pavg import Blockwise4BitQuantization, MatchmakingException, Optimizer, compression
from p2pavg.optim.replica.fragments import cut
from tests.devices import DEVICE
from tests.optim.trainers import BATCH, INNER, OUTER, assert_identical, batch, decay, flat, loss_of, make_model
from tests.sim.learners import Learner, add_learner, resume, save, start_learners, together
from tests.sim.world import simulated, until

H = 8
STREAMING = {"num_inner_steps": H, "num_fragments": 4, "overlap_steps": 2}
ADAM = functools.partial(torch.optim.Adam, lr=0.05)
NADAM = functools.partial(torch.optim.NAdam, lr=0.05)  # its state isn't elementwise, so tensors stay whole


def reference(peers, total, fragments, overlap, alpha=0.0, outer=OUTER):
    """The rule in plain torch, on flat vectors with an outer optimizer for each fragment. It ends as `finish` does."""
    models = [make_model() for _ in range(peers)]
    inners = [INNER(model.parameters()) for model in models]
    schedulers = [decay(inner) for inner in inners]
    sizes = [each.numel() for each in models[0].parameters()]
    starts = [0, *itertools.accumulate(sizes)]
    indices = [
        torch.cat([torch.arange(piece.start, piece.stop) + starts[piece.parameter] for piece in fragment])
        for fragment in cut(sizes, fragments, through_tensors=outer is not NADAM)
    ]
    shared = [flat(models[0].parameters()).float()[each].requires_grad_() for each in indices]
    outers, landed, flight = [outer([each]) for each in shared], [0] * fragments, None

    def displacement(f):
        return torch.stack([shared[f].detach() - flat(m.parameters()).float()[indices[f]] for m in models]).mean(0)

    def write(f, keep):
        for model in models:
            values = flat(model.parameters()).float()
            values[indices[f]] = keep * values[indices[f]] + (1 - keep) * shared[f].detach()
            torch.nn.utils.vector_to_parameters(values.to(DEVICE), model.parameters())

    def land(f, mean, step):
        shared[f].grad = mean
        outers[f].step()
        write(f, alpha)
        landed[f] = step

    launches = {e * H + math.ceil((f + 1) * H / fragments): f for e in range(total) for f in range(fragments)}
    for step in range(1, total + 1):
        for peer, (model, inner, scheduler) in enumerate(zip(models, inners, schedulers, strict=True)):
            inner.zero_grad()
            loss_of(model, *batch(peer, step - 1)).backward()
            inner.step()
            scheduler.step()
        if flight and flight[0] == step:
            flight = land(*flight[1:], step)
        if step in launches:
            flight = step + overlap, launches[step], displacement(launches[step])
        if flight and (flight[0] == step or step == total):
            flight = land(*flight[1:], step)
    for f in range(fragments):
        if landed[f] < total:
            land(f, displacement(f), total)
        write(f, 0.0)
    return flat(models[0].parameters())


@pytest.mark.parametrize(
    ("peers", "total", "fragments", "overlap", "alpha", "outer"),
    [
        (1, 24, 4, 2, 0.0, OUTER),
        (2, 21, 4, 2, 0.0, OUTER),
        (4, 19, 3, 1, 0.0, OUTER),
        (2, 24, 8, 1, 0.5, OUTER),
        (2, 18, 1, 4, 0.0, OUTER),
        (2, 21, 1, 0, 0.0, OUTER),
        (2, 17, 4, 0, 0.0, OUTER),
        (2, 1, 4, 2, 0.0, OUTER),
        (2, 21, 4, 2, 0.0, ADAM),
        (2, 21, 2, 3, 0.25, NADAM),
    ],
)
@simulated
async def test_it_matches_the_rule_whatever_the_delays(world, peers, total, fragments, overlap, alpha, outer):
    options = {"num_fragments": fragments, "overlap_steps": overlap, "fragment_update_alpha": alpha}
    learners = await start_learners(world, peers, num_inner_steps=H, outer_optimizer=outer, **options)
    for learner in learners:
        learner.pace, learner.host.rate = world.rng.uniform(0.1, 2), world.rng.choice([3e3, 1e9])
    await together(learners, Learner.train_to, total)
    assert_identical(learners)
    assert [(each.steps, each.opt.global_step, each.opt.scheduler.last_epoch) for each in learners] == [
        (total,) * 3
    ] * peers
    expected = reference(peers, total, fragments, overlap, alpha, outer)
    torch.testing.assert_close(learners[0].parameters, expected, rtol=0, atol=1e-5)
    assert learners[0].position.current.samples <= peers * total * BATCH


@simulated
async def test_the_exchange_is_hidden_and_each_sample_counts_once(world):
    learners = await start_learners(world, 3, grad_compression=Blockwise4BitQuantization(), **STREAMING)
    for learner in learners:
        learner.host.rate = 5e4
    await together(learners, Learner.train, 3)
    report = learners[0].opt.last_round
    assert (report.epoch, report.global_batch, learners[0].opt.global_step) == (3, 3 * H * BATCH, 3 * H + 2)
    assert (report.compute_seconds, report.wait_seconds + report.exchange_seconds) == pytest.approx((H, 0), abs=1e-6)
    assert report.hidden_seconds > 0.01


def make_wide():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 2000), torch.nn.Linear(2000, 1))


@simulated
async def test_following_the_advice_hides_the_exchange(world, caplog):
    async def lost(**options):
        learners = await start_learners(world, 2, make_wide, **options)
        for learner in learners:
            learner.host.rate, learner.pace = 5e4, 0.05
        shares = []
        for epoch in range(2, 8):  # several, since a single one varies from 0 to 3% on so slow a link
            await together(learners, Learner.train, epoch)
            report = learners[0].opt.last_round
            shares.append((report.exchange_seconds + report.wait_seconds) / report.compute_seconds)
        return sum(shares) / len(shares)

    assert await lost(num_inner_steps=16) > 1
    advice = re.search(r"To hide it behind computing, use (.*?)\. ", caplog.text)[1]
    settings = eval(f"dict({advice})", dict(vars(compression)))
    assert await lost(run_id="advised", **{"num_inner_steps": 16} | settings) < 0.02


@pytest.mark.parametrize("stop", [2, 3, 8, 9, 12])
@pytest.mark.parametrize("outer", [OUTER, NADAM])
@simulated
async def test_a_stop_in_flight_resumes_with_the_bits_of_an_unbroken_run(world, stop, outer):
    options = {**STREAMING, "outer_optimizer": outer, "fragment_update_alpha": 0.25}
    unbroken = await start_learners(world, 2, **options)
    await together(unbroken, lambda each: each.train_to(stop, finish=False))
    early = save(unbroken[0])
    await trio.sleep(5)  # the round ends, and that must not show
    checkpoints = [early, save(unbroken[1])]
    await together(unbroken, Learner.train_to, 27)
    resumed = [await resume(world, saved, index, run_id="again", **options) for index, saved in enumerate(checkpoints)]
    await together(resumed, Learner.train_to, 27)
    assert_identical(unbroken + resumed)


@simulated
async def test_the_settings_change_only_at_rest(world):
    learners = await start_learners(world, 2, **STREAMING)
    await together(learners, lambda each: each.train_to(11, finish=False))
    other = {"run_id": "again", "num_inner_steps": 6, "num_fragments": 3, "overlap_steps": 1}
    with pytest.raises(ValueError, match="mid-epoch with num_inner_steps=8, num_fragments=4, overlap_steps=2"):
        await resume(world, save(learners[0]), 0, **other | {"run_id": "refused"})
    await together(learners, lambda each: each.opt.finish())
    resumed = [await resume(world, save(each), each.index, **other) for each in learners]
    assert [each.opt.global_step for each in resumed] == [11, 11]
    await together(resumed, Learner.train_to, 25)
    assert_identical(resumed)
    assert [each.steps for each in resumed] == [25, 25]


@pytest.mark.parametrize("strategy", ["WAIT_FOR_ALL", "NO_WAIT"])
@pytest.mark.parametrize("rate", [1e9, 400])
@simulated
async def test_a_joiner_takes_the_runs_step_and_a_death_in_flight_loses_only_that_peer(world, strategy, rate):
    learners = await start_learners(world, 3, all_reduce_strategy=strategy, **STREAMING)
    learners[1].pace = 1.3
    for learner in learners:
        learner.begin(learner.train_to, 77)
    await until(lambda: learners[2].opt.global_step == 11, 60)
    await until(lambda: learners[2].opt.global_step == 12, 60, step=0.001)
    learners.pop().process.kill()
    learners.append(joiner := await add_learner(world, seed=9, all_reduce_strategy=strategy, **STREAMING))
    joiner.host.rate = rate * 10
    joiner.begin(joiner.train_to, 77)
    await until(lambda: not any(each.busy for each in learners), 900)
    assert [each.error for each in learners] == [None] * 3
    assert_identical(learners)
    assert (joiner.opt.global_step, joiner.opt.last_round.num_peers) == (77, 3)
    assert joiner.steps < 70


@simulated
async def test_a_joiner_gets_a_round_that_the_only_donor_still_holds(world):
    (donor,) = await start_learners(world, 1, **STREAMING)
    await donor.do(lambda: donor.train_to(10, finish=False))
    await trio.sleep(5)
    joiner = await add_learner(world, seed=9, **STREAMING)
    assert await joiner.do(joiner.opt.load_state_from_peers)
    assert (joiner.opt.global_step, joiner.position.current.rounds, donor.position.current.rounds) == (10, 5, 4)
    await together([donor, joiner], Learner.train_to, 20)
    assert_identical([donor, joiner])


@simulated
async def test_a_joiner_gets_a_held_mean_that_its_donors_have_yet_to_decode(world, caplog):
    options = STREAMING | {"grad_compression": Blockwise4BitQuantization()}
    donors = await start_learners(world, 2, **options)
    await together(donors, lambda each: each.train_to(10, finish=False))
    await trio.sleep(5)
    assert all(each.opt._stepper.replica.staged for each in donors)
    joiner = await add_learner(world, seed=9, **options)
    assert await joiner.do(joiner.opt.load_state_from_peers)
    await together([*donors, joiner], Learner.train_to, 20)
    assert_identical([*donors, joiner])
    assert "drifted" not in caplog.text


@pytest.mark.parametrize("options", [STREAMING, {"num_inner_steps": H}])
@simulated
async def test_a_peer_that_finishes_early_drops_its_samples_and_holds_nobody_up(world, options, caplog):
    early, *others = learners = await start_learners(world, 3, **options)
    early.begin(early.train_to, 13)
    began = trio.current_time()
    await together(others, Learner.train_to, 30)
    assert trio.current_time() - began < 33
    assert (early.error, early.opt.global_step, len(learners)) == (None, 13, 3)
    assert "the others train on past step 13, so it drops" in caplog.text
    assert torch.equal(early.parameters, flat(early.opt.state_averager.optimizer.param_groups[0]["params"]))
    assert_identical(others)


@simulated
async def test_training_goes_on_after_finish_and_a_second_finish_has_no_round(world):
    learners = await start_learners(world, 2, **STREAMING)
    await together(learners, Learner.train_to, 11)
    lineage = learners[0].position.lineage
    await together(learners, lambda each: each.opt.finish())
    assert learners[0].position.lineage == lineage
    await together(learners, Learner.train_to, 30)
    assert_identical(learners)
    assert learners[0].steps == 30


@simulated
async def test_an_optimizers_finish_ends_its_epoch_early(world):
    learners = await start_learners(world, 2, kind=Optimizer, target_batch_size=1000)
    await together(learners, lambda each: (each.step(), each.step(), each.opt.finish()))
    assert_identical(learners)
    assert (learners[0].opt.global_step, learners[0].opt.last_round.global_batch) == (1, 4 * BATCH)


@simulated
async def test_a_bf16_model_with_strides_of_its_own_and_a_nan(world):
    def make():
        model = make_model(dtype=torch.bfloat16)
        model[0].weight.data = model[0].weight.data.t().contiguous().t()
        return model

    learners = await start_learners(world, 2, make, **STREAMING)
    await together(learners, lambda each: each.train_to(9, finish=False))
    learners[1].model[0].weight.data[7, 4] = math.nan
    await together(learners, Learner.train_to, 30)
    assert_identical(learners)
    assert [(e.name, e.reason) for report in learners[0].reports for e in report.excluded] == [("t1", "non_finite")]
    assert learners[0].parameters.isfinite().all()


@simulated
async def test_other_streaming_settings_are_refused_by_name(world):
    pair = await start_learners(world, 2, **STREAMING)
    await together(pair, Learner.train, 1)
    odd = await add_learner(world, **STREAMING | {"overlap_steps": 1})
    with pytest.raises(MatchmakingException, match=r"overlap_steps is 1 on t2 .* but 2"):
        await odd.do(odd.train, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_fragments": 9}, "use at most 8"),
        ({"num_fragments": 4, "overlap_steps": 3}, "use 0 to 2, or num_inner_steps of at least 12"),
        ({"overlap_steps": 5}, "use 0 to 4"),
        ({"overlap_steps": -1}, "use 0 to 4"),
        ({"fragment_update_alpha": 1}, "0 to under 1"),
        ({"num_fragments": 5, "outer_optimizer": NADAM}, "use at most 4, as there are 4 trainable tensors"),
    ],
)
@simulated
async def test_an_impossible_combination_names_values_that_work(world, options, message):
    with pytest.raises(ValueError, match=message):
        await add_learner(world, num_inner_steps=H, **options)


@pytest.mark.parametrize("through_tensors", [False, True])
def test_fragments_cover_every_value_once_and_are_about_equal(through_tensors):
    generator = torch.Generator().manual_seed(0)
    for _ in range(300):
        sizes = (10 ** torch.empty(12).uniform_(-0.3, 4, generator=generator)).int().tolist()
        count = int(torch.randint(1, 9, (), generator=generator))
        fragments = cut(sizes, count, through_tensors=through_tensors)
        pieces = sorted(piece for fragment in fragments for piece in fragment)
        for index, size in enumerate(sizes):
            ends = [(each.start, each.stop) for each in pieces if each.parameter == index]
            assert [start for start, _ in ends] + [size] == [0] + [stop for _, stop in ends]
        totals = [sum(each.stop - each.start for each in fragment) for fragment in fragments]
        assert len(totals) == count
        assert max(totals) <= (1.2 * sum(sizes) / count + 1 if through_tensors else sum(sizes) / count + max(sizes))
        assert min(totals) > 0

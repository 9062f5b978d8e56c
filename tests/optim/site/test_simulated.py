"""Sites of several ranks, in the simulator. A partner is a plain peer of the same run."""

import copy
import functools
import math

import pytest
import torch
import trio

from p2pavg import AllreduceException
from p2pavg.optim.site.crew import GroupCrew
from p2pavg.optim.site.tensors import local_part
from tests.optim.replica.test_streaming import STREAMING, reference
from tests.optim.site import contract
from tests.optim.trainers import BATCH, OUTER, STEPS, flat, make_model, make_wide_model, reference_diloco
from tests.sim.learners import CtrlC, Learner, add_learner, together, train
from tests.sim.ledger import BrokenPromiseError
from tests.sim.ranks import GROUP_TIMEOUT, Ranks, add_site
from tests.sim.world import simulated, until

both_kinds = pytest.mark.parametrize("sharded", [False, True], ids=["replicated", "sharded"])
ANOTHER_START = functools.partial(make_model, 9)


async def start_pair(world, size=2, *, sharded=False, timeout=GROUP_TIMEOUT, **options):
    site = await add_site(world, size, sharded=sharded, timeout=timeout, **options)
    partner = await add_learner(world, index=1, **options)
    await trio.sleep(2)
    return site, partner


def assert_alike(site, partner):
    assert site.progress == Ranks([partner]).progress
    assert torch.equal(site.parameters, partner.parameters)


async def call(learners, method):
    return await together(learners, lambda each: getattr(each.opt, method)())


async def fail(learners, function, *args):
    """What each of them raises."""
    for each in learners:
        each.begin(function, each, *args)
    await until(lambda: not any(each.busy for each in learners), 60)
    return [each.error for each in learners]


def press_ctrl_c():
    raise CtrlC


def save(site):
    """Each rank's own file."""
    return [copy.deepcopy((each.model.state_dict(), each.opt.state_dict(), each.steps)) for each in site]


async def load(site, files):
    def load_own(rank):
        model, optimizer, rank.steps = copy.deepcopy(files[site.index(rank)])
        rank.model.load_state_dict(model)
        rank.opt.load_state_dict(optimizer)

    await together(site, load_own)


# The stand-in


@simulated
async def test_the_stand_in_keeps_the_contract(world):
    site, given_up = await add_site(world), trio.Event()
    await together(site, lambda rank: contract.check_collectives(rank.group, rank.group.shard, rank.sleep))

    def meet(rank):
        while rank.group.rank and not given_up.is_set():
            rank.sleep(1)
        given_up.set()

    await together(site, lambda rank: contract.check_timeout(rank.group, GROUP_TIMEOUT, lambda: meet(rank)))
    first, second = await add_site(world, timeout=math.inf)
    second.begin(contract.check_death, second.group, lambda: (second.process.kill(), second.sleep(1)))
    await first.do(contract.check_death, first.group, None)


@simulated
async def test_collectives_that_dont_match_fail_the_test(world):
    site = await add_site(world)
    with pytest.raises(BrokenPromiseError, match=r"is in a broadcast of torch.float32\[\d\], and rank \d in a broad"):
        await together(site, lambda rank: rank.group.broadcast(torch.zeros(1 + rank.group.rank)))


# Training, joining and resuming


@pytest.mark.parametrize(("size", "sharded"), [(2, False), (3, False), (2, True), (3, True)])
@simulated
async def test_a_site_trains_as_one_peer_on_its_whole_batch(world, size, sharded):
    site, partner = await start_pair(world, size, sharded=sharded)
    site[-1].pace *= 2
    await train([*site, partner], 2)
    assert_alike(site, partner)
    torch.testing.assert_close(site.parameters, reference_diloco(2, 2), rtol=0, atol=1e-5)
    reports = {(each.opt.last_round.global_batch, each.opt.tracker.global_progress.num_peers) for each in site}
    assert reports == {(2 * STEPS * BATCH, 2)}


def with_base(seed=0, value=0.0):
    model = make_model(seed)
    model.base = torch.nn.Parameter(torch.zeros(8, 2), requires_grad=False)
    model.base[-1, -1] = value  # on the last rank, if it is sharded
    model.register_buffer("seen", torch.tensor(float(seed)))
    return model


@both_kinds
@simulated
async def test_every_rank_of_a_joiner_gets_the_runs_model_buffers_step_and_slot(world, sharded):
    partner = await add_learner(world, index=1, model=with_base(3), named=True)
    await train([partner], 2)
    site = await add_site(world, 3, sharded=sharded, make=with_base, named=True)
    assert await call(site, "load_state_from_peers") == [True] * 3
    assert_alike(site, partner)
    assert [int(each.model.seen) for each in site] == [3] * 3
    assert await together(site, lambda rank: rank.opt.slot) == [1] * 3
    await train([*site, partner], 3)
    assert_alike(site, partner)


@simulated
async def test_a_frozen_value_that_differs_on_the_last_rank_fails_all_ranks(world):
    await train([await add_learner(world, model=with_base(), named=True)], 1)
    site = await add_site(world, sharded=True, make=lambda: with_base(value=1.0), named=True)
    for error in await fail(site, lambda rank: rank.opt.load_state_from_peers()):
        assert isinstance(error, AllreduceException)
        assert "frozen parameters aren't the run's" in str(error)


@both_kinds
@simulated
async def test_a_site_streams_finishes_and_resumes_with_a_fragment_in_flight(world, sharded):
    """The model's 57 values are in tensors of 40, 8, 8 and 1, so two fragments end inside the first."""
    options = {**STREAMING, "fragment_update_alpha": 0.25}
    site, partner = await start_pair(world, sharded=sharded, **options)
    await together([*site, partner], functools.partial(Learner.train_to, finish=False), 11)
    assert site[0].position.launched
    files, partners_files, saved_progress = save(site), save([partner]), site[0].opt.tracker.local_progress
    await together([*site, partner], Learner.train_to, 17)
    assert_alike(site, partner)
    torch.testing.assert_close(site.parameters, reference(2, 17, 4, 2, 0.25), rtol=0, atol=1e-5)

    resumed, partner = await start_pair(world, sharded=sharded, run_id="again", **options)
    await load(resumed, files if sharded else files[:1] * 2)  # with DDP, all load the first rank's
    await load([partner], partners_files)
    assert resumed.progress[:2] == (1, 11)
    assert [each.opt.tracker.local_progress for each in resumed] == [saved_progress] * 2
    await together([*resumed, partner], Learner.train_to, 17)
    assert_alike(resumed, partner)
    assert torch.equal(resumed.parameters, site.parameters)


@both_kinds
@simulated
async def test_a_site_joins_while_a_fragment_is_in_flight(world, sharded):
    partner = await add_learner(world, index=1, **STREAMING)
    await partner.do(functools.partial(partner.train_to, 7, finish=False))
    assert partner.position.launched
    site = await add_site(world, sharded=sharded, make=ANOTHER_START, **STREAMING)
    assert await call(site, "load_state_from_peers") == [True, True]
    await together([*site, partner], Learner.train_to, 16)
    assert_alike(site, partner)
    assert site[1].opt.last_round.num_peers == 2


@pytest.mark.parametrize("mistake", ["the first rank's model", "no model"])
@simulated
async def test_shards_that_were_loaded_wrongly_give_way_to_the_shared_parameters(world, caplog, mistake):
    site = await add_site(world, sharded=True)
    await together(site, Learner.train, 1)
    shared = site.parameters
    await together(site, Learner.step)
    files, resumed = save(site), await add_site(world, sharded=True, make=ANOTHER_START, run_id="again")
    if mistake != "no model":
        for own, firsts in zip(*(each.model.parameters() for each in (resumed[1], site[0])), strict=True):
            local_part(own).copy_(local_part(firsts)[: len(local_part(own))])
    await load(resumed, [files[0], (resumed[1].model.state_dict(), *files[1][1:])])
    await call(resumed, "load_state_from_peers")
    assert torch.equal(resumed.parameters, shared)
    assert "taking the shared ones" in caplog.text
    assert all(each.opt.state for each in resumed)


@simulated
async def test_replicas_that_begin_unlike_are_named_and_become_alike(world, caplog):
    seeds = iter(range(2))
    site = await add_site(world, make=lambda: make_model(next(seeds)))
    await train(site, 1)
    assert torch.equal(flat(site[0].model.parameters()), flat(site[1].model.parameters()))
    assert "The parameters of rank 1 of process_group differ" in caplog.text


@both_kinds
@simulated
async def test_a_nan_on_the_last_rank_is_gone_from_all_after_the_round(world, sharded):
    site, partner = await start_pair(world, sharded=sharded)
    await train([*site, partner], 1)
    next(site[-1].model.parameters()).detach().mul_(math.nan)
    await train([*site, partner], 3)
    assert_alike(site, partner)
    assert partner.opt.last_round.global_batch == 2 * STEPS * BATCH


# Waiting


@simulated
async def test_a_long_wait_for_a_peer_doesnt_time_the_group_out(world):
    site, partner = await start_pair(world)
    await train([*site, partner], 1)
    partner.pace = 2 * GROUP_TIMEOUT
    await train([*site, partner], 2)
    assert_alike(site, partner)
    assert site[1].opt.last_round.wait_seconds > 4 * GROUP_TIMEOUT


@simulated
async def test_a_long_download_doesnt_time_the_group_out(world):
    partner = await add_learner(world, index=1, model=make_wide_model())
    await train([partner], 1)
    partner.host.rate = 5000
    site, began = await add_site(world, timeout=1, make=make_wide_model), trio.current_time()
    await call(site, "load_state_from_peers")
    assert_alike(site, partner)
    assert trio.current_time() - began > 2


@pytest.mark.parametrize(
    "scenario",
    [test_a_long_wait_for_a_peer_doesnt_time_the_group_out, test_a_long_download_doesnt_time_the_group_out],
)
def test_without_ticks_the_group_times_out(monkeypatch, scenario):
    monkeypatch.setattr(GroupCrew, "tick", lambda _: None)
    with pytest.raises(AllreduceException, match="rank 0 hasn't answered within"):
        scenario()


# Failing


@simulated
async def test_a_failure_on_the_first_rank_reaches_the_others(world):
    await train([await add_learner(world)], 1)
    site = await add_site(world, 3, outer_optimizer=functools.partial(OUTER, lr=0.1))
    first, *later = await fail(site, Learner.train, 1)
    assert all(isinstance(each, AllreduceException) for each in (first, *later))
    assert "outer optimizer's lr is 0.1" in str(first)
    told = f"rank 0, which talks to the swarm, failed: {type(first).__name__}: {first}"
    assert [str(each) for each in later] == [told] * 2


@pytest.mark.parametrize("rank", [0, 1, 2])
@simulated
async def test_a_rank_that_dies_while_its_site_waits_fails_the_other_ranks_and_no_peer(world, rank):
    site, partner = await start_pair(world, 3, timeout=math.inf)
    for each in site:
        each.begin(each.train, 1)
    await trio.sleep(STEPS + 2)
    (dead := site.pop(rank)).process.kill()
    await until(lambda: not any(each.busy for each in site), 2)
    assert [str(each.error) for each in site] == [f"the site has ended, since its rank {dead.group.rank} has died"] * 2
    await call(site, "shutdown")
    assert await train([partner], 2) < 2 * STEPS + 3


@both_kinds
@simulated
async def test_a_rank_that_hangs_inside_a_launch_costs_the_others_one_wait(world, sharded, caplog):
    """The first rank then waits for it, inside `step`."""
    site, partner = await start_pair(world, sharded=sharded, timeout=100, timeout_waiting_for_peers=10)
    site[1].before_step = lambda: site[1].steps == STEPS - 1 and site[1].sleep(math.inf)
    for each in site:
        each.begin(each.train, 9)
    await train([partner], 2)
    assert await train([partner], 5) < 3 * STEPS + 1
    await until(lambda: not site[0].busy, 100, step=1)
    assert "rank 1 hasn't answered within 100 s" in str(site[0].error)
    assert sum(each.endswith("s for its rank 1") for each in caplog.messages) == 10


@pytest.mark.parametrize("signalled", ["all ranks", "the first rank"])
@both_kinds
@simulated
async def test_ctrl_c_in_a_wait_reaches_every_rank_and_the_site_can_go_on(world, sharded, signalled):
    site, partner = await start_pair(world, 3, sharded=sharded, timeout=math.inf)

    def train_until_interrupted(rank):
        with pytest.raises((CtrlC, KeyboardInterrupt)):
            rank.train(1)

    for each in site:
        each.begin(train_until_interrupted, each)
    await trio.sleep(STEPS + 2.1)
    site[0].bridge.interrupt()
    for each in site[1:] if signalled == "all ranks" else ():
        each.group.signals.append(press_ctrl_c)
    await until(lambda: not any(each.busy for each in site), 1)
    assert [each.error for each in site] == [None] * 3
    await together([*site, partner], Learner.train_to, 2 * STEPS)
    assert_alike(site, partner)


class Terminated(SystemExit):
    pass


class Unrepeatable(SystemExit):
    def __init__(self):
        super().__init__(3)


@pytest.mark.parametrize(("first", "later"), [(Terminated(3), Terminated), (Unrepeatable(), SystemExit)])
@simulated
async def test_an_exit_in_a_wait_has_its_class_on_every_rank_for_handlers_that_save_together(world, first, later):
    site, _ = await start_pair(world)
    raised = {}

    def train_until_exit(rank):
        with pytest.raises(SystemExit) as caught:
            rank.train(1)
        raised[rank.group.rank] = caught.type, caught.value.code

    def leave():
        raise first

    for each in site:
        each.begin(train_until_exit, each)
    await trio.sleep(STEPS + 2.1)
    site[0].opt._stepper.site.crew.on_wait.append(leave)
    await until(lambda: not any(each.busy for each in site), 1)
    assert raised == {0: (type(first), 3), 1: (later, 3)}


@simulated
async def test_the_later_ranks_learn_of_an_epoch_that_ended_inside_an_interrupted_call(world):
    site, partner = await start_pair(world, **STREAMING)
    await together([*site, partner], functools.partial(Learner.train_to, finish=False), 15)
    partner.begin(partner.step)  # so that the epoch's last fragment lands, and no further one

    def finish_until_interrupted(rank):
        with pytest.raises((CtrlC, KeyboardInterrupt)):
            rank.opt.finish()

    for each in site:
        each.begin(finish_until_interrupted, each)
    await until(lambda: site[0].opt.local_epoch == 2, 10)
    await trio.sleep(1)
    site[0].bridge.interrupt()
    await until(lambda: not any(each.busy for each in site), 1)
    await together(site, Learner.step)
    assert site.progress[:2] == (2, 16)

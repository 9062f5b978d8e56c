"""Sites whose outer state is cut among their ranks, in the simulator."""

import contextlib
import copy
import functools
import gc
import math
from unittest import mock

import pytest
import torch
import trio

from p2pavg import (
    AllreduceException,
    Blockwise4BitQuantization,
    Float16Compression,
    SizeAdaptiveCompression,
)
from p2pavg.errors import Reason
from p2pavg.optim.checkpoint import packing
from p2pavg.optim.checkpoint.shards import SHARDS
from p2pavg.optim.replica import shared_state
from p2pavg.optim.replica.replica import Replica
from p2pavg.optim.site import mover
from p2pavg.optim.site.tensors import local_part, tensors_in
from tests.optim.site.test_simulated import call, fail, press_ctrl_c
from tests.optim.trainers import flat
from tests.seed.seeds import Seed, add_reader, fetch
from tests.sim.learners import CtrlC, add_learner, together
from tests.sim.ranks import Ranks, add_site, set_gradient
from tests.sim.world import simulated, until

H = 4
FOUR_BITS = {"grad_compression": Blockwise4BitQuantization()}
STREAMING = {"num_fragments": 2, "overlap_steps": 1, **FOUR_BITS}
USUAL = {"num_inner_steps": H, "inner_optimizer": functools.partial(torch.optim.SGD, lr=0.125), "scheduler": None}


def clipping_sgd(parameters):
    optimizer = torch.optim.SGD(parameters, lr=0.7)
    optimizer.register_step_pre_hook(lambda *_: [torch.nn.utils.clip_grad_norm_(parameters, 1.0), None][1])
    return optimizer


SETTINGS = {
    "blocking": {"outer_optimizer": None},
    "streaming": {"outer_optimizer": None, **STREAMING, "fragment_update_alpha": 0.3},
    "Adam": {
        **STREAMING,
        "outer_optimizer": lambda all_: torch.optim.Adam(
            [{"params": [each for each in all_ if each.dim() == dim], "lr": 0.1 * dim} for dim in (2, 1)]
        ),
        "grad_compression": SizeAdaptiveCompression(100, Float16Compression(), Blockwise4BitQuantization()),
    },
    "Adagrad": {"outer_optimizer": functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.5), **STREAMING},
    "a hook": {"outer_optimizer": clipping_sgd},
    "whole tensors": {"outer_optimizer": torch.optim.NAdam, **STREAMING},
}


def make_model(seed=0):
    """With three ranks its shards are uneven or empty, and a fragment ends inside the first tensor."""
    generator = torch.Generator().manual_seed(seed)
    forms = [((101, 70), torch.float32), ((1,), torch.float32), ((2, 1500), torch.bfloat16), ((90,), torch.float64)]
    return torch.nn.ParameterList(torch.randn(shape, generator=generator).to(dtype) for shape, dtype in forms)


def step(learner):
    """The gradients are the same in every layout."""
    learner.sleep(learner.pace)
    generator = torch.Generator().manual_seed(1000 * learner.index + learner.opt.global_step)
    for each in learner.model.parameters():
        set_gradient(each, torch.randn(each.shape, generator=generator).to(each.dtype))
    learner.opt.step()


def train_to(learner, global_step, finish=False):
    while learner.opt.global_step < global_step:
        step(learner)
    if finish:
        learner.opt.finish()


async def add(world, size, index=0, seed=0, **options):
    """Of 0 ranks, it is a plain peer."""
    options = {**USUAL, "index": index, **options}
    if size:
        return await add_site(world, size, sharded=True, make=functools.partial(make_model, seed), **options)
    return Ranks([await add_learner(world, model=make_model(seed), **options)])


async def start(world, *sizes, **options):
    sites = [await add(world, size, index, **options) for index, size in enumerate(sizes)]
    await trio.sleep(2)
    return sites


async def train(sites, global_step, finish=False):
    await together([rank for site in sites for rank in site], train_to, global_step, finish)


def save(site):
    return [copy.deepcopy((each.model.state_dict(), each.opt.state_dict())) for each in site]


def put_together(files):
    """As `full_state_dict` does."""
    model = {name: torch.cat([local_part(own[name]) for own, _ in files]) for name in files[0][0]}
    outer = files[0][1]["state_dict_outer"]
    if SHARDS in outer:
        outer = outer | {SHARDS: torch.cat([local_part(own["state_dict_outer"][SHARDS]) for _, own in files])}
    return model, outer


async def load_whole(site, model, outer):
    """A sharded site's later ranks get what a distributed checkpoint gives them."""

    def load(rank):
        number = site.index(rank)
        for name, each in rank.model.state_dict().items():
            chunks = [*model[name].chunk(len(site)), model[name][:0], model[name][:0]]
            local_part(each).copy_(chunks[number])
        rank.sleep(0 if number else 1)
        rank.opt.state_averager.optimizer.load_state_dict(packing.join(packing.split(outer, is_first_rank=not number)))
        return rank.opt.global_step

    return await together(site, load)


async def load_files(site, files):
    def load(rank):
        if file := copy.deepcopy(files[site.index(rank)]):
            rank.model.load_state_dict(file[0])
            rank.opt.load_state_dict(file[1])

    await together(site, load)


@pytest.mark.parametrize("setting", SETTINGS)
@simulated
async def test_with_the_same_updates_every_layout_gives_the_same_bits(world, caplog, monkeypatch, setting):
    monkeypatch.setattr(mover, "BATCH_VALUES", 1500)
    ends = []
    for sizes, dim in ((0, 0, 0), 0), ((1, 2, 3), 0) if setting in ("blocking", "streaming") else ((3, 0, 0), 1):
        options = {"run_id": str(sizes), **SETTINGS[setting]}
        sites = [await add(world, n, index, **options, **({"dim": dim} if n else {})) for index, n in enumerate(sizes)]
        await trio.sleep(2)
        await train(sites, 2 * H + 1, finish=True)
        assert sites[0][-1].opt.last_round.num_peers == 3
        ends += [site.parameters for site in sites]
        await call([rank for site in sites for rank in site], "shutdown")
    assert all(torch.equal(each, ends[0]) for each in ends)
    assert not torch.equal(ends[0], flat(make_model()))
    assert not [each.message for each in caplog.records if each.levelname == "WARNING"]


@simulated
async def test_no_rank_holds_much_more_than_its_share_and_copies_go_with_their_download(world):
    (site,) = await start(world, 3, **SETTINGS["streaming"])
    await train([site], H + 1)
    await call(joiner := await add(world, 2, 1, **SETTINGS["streaming"]), "load_state_from_peers")
    await trio.sleep(60)
    gc.collect()
    size = sum(each.numel() for each in make_model())
    for rank in site:
        replica = rank.opt._stepper.replica
        assert sum(each.numel() for each in tensors_in([replica.shared, replica.optimizer.state])) < 0.5 * 2 * size
    assert not any(rank.opt._stepper.replica.store.kept for rank in (*site, *joiner))


@pytest.mark.parametrize(("setting", "donor", "joiner"), [("blocking", 0, 2), ("streaming", 2, 0), ("Adam", 3, 2)])
@simulated
async def test_a_slow_joiner_gets_the_state_and_replays_the_rounds_that_it_missed(world, setting, donor, joiner):
    (first,) = await start(world, donor, **SETTINGS[setting])
    await train([first], H + 2)
    first[0].host.rate = 30_000 if setting == "blocking" else 8000
    late = await add(world, joiner, 1, seed=5, **SETTINGS[setting])
    with mock.patch.object(Replica, "replay", autospec=True, side_effect=Replica.replay) as replay:
        await train([first, late], 8 * H, finish=True)
    assert replay.called
    assert late[-1].opt.last_round.num_peers == 2
    assert torch.equal(late.parameters, first.parameters)


@pytest.mark.parametrize(
    ("setting", "before", "after"), [("blocking", 2, 1), ("streaming", 2, 0), ("streaming", 0, 2), ("Adam", 3, 2)]
)
@simulated
async def test_a_checkpoint_goes_on_to_the_same_bits_at_another_size(world, caplog, setting, before, after):
    (site,) = await start(world, before, **SETTINGS[setting])
    await train([site], H + 2)
    assert setting == "blocking" or site[0].position.launched
    saved = put_together(save(site))
    await train([site], 3 * H, finish=True)
    for run_id in "once", "twice":  # what is saved before the first step is as good
        resumed = await add(world, after, seed=5, run_id=run_id, **SETTINGS[setting])
        assert set(await load_whole(resumed, *saved)) == {H + 2}
        saved = put_together(save(resumed))
    await train([resumed], 3 * H, finish=True)
    assert torch.equal(resumed.parameters, site.parameters)
    assert "checkpoint" not in caplog.text


@simulated
async def test_a_finished_runs_checkpoint_loads_with_other_streaming_settings(world):
    adam = {"outer_optimizer": SETTINGS["Adam"]["outer_optimizer"]}
    (site,) = await start(world, 2, **STREAMING, **adam)
    await train([site], H + 1, finish=True)
    files = save(site)
    await load_whole(plain := await add(world, 0, run_id="plain", **adam), *put_together(files))
    with pytest.raises(ValueError, match="only one rank's part"):
        await plain[0].do(plain[0].opt.load_state_dict, files[0][1])
    await load_files(between := await add(world, 2, run_id="between", num_fragments=4, **adam), files)
    resumed = await add(world, 3, run_id="again", **adam)
    assert len({own["state_dict_outer"][SHARDS].shape for _, own in (*files, *save(between))}) == 1
    assert (
        resumed[0].opt.state_averager.optimizer.state_dict()[SHARDS].shape
        == files[0][1]["state_dict_outer"][SHARDS].shape
    )
    await load_whole(resumed, *put_together(save(between)))
    await train([plain, resumed], 3 * H, finish=True)
    assert torch.equal(resumed.parameters, plain.parameters)


@simulated
async def test_ranks_that_load_other_checkpoints_are_refused_and_can_load_again(world):
    site, other = await add(world, 2), await add(world, 2, seed=1, run_id="other")
    await train([site, other], H)
    early, foreign = save(site), save(other)
    await train([site], H + 1)
    late, resumed = save(site), await add(world, 2, run_id="again")
    mistakes = {
        "rank 0 of process_group has loaded the checkpoint of step 5, and rank 1 no checkpoint": [late[0], None],
        "rank 0 of process_group has loaded the checkpoint of step 5, and rank 1 the checkpoint of step 4": [
            late[0],
            early[1],
        ],
        "rank 1 of process_group has loaded wasn't saved with rank 0's": [early[0], foreign[1]],
    }
    for why, files in mistakes.items():
        await load_files(resumed, files)
        assert [why in str(error) and type(error) for error in await fail(resumed, step)] == [ValueError] * 2
    await load_whole(resumed, *put_together([late[0], early[1]]))
    assert all("saved at different steps" in str(error) for error in await fail(resumed, step))
    local_part((spoiled := copy.deepcopy(late))[1][1]["state_dict_outer"][SHARDS])[:, 16:] = 255
    await load_files(resumed, spoiled)
    assert all("rank 1 of process_group has loaded has a NaN" in str(error) for error in await fail(resumed, step))
    await load_files(resumed, late)
    await train([site, resumed], 2 * H)
    assert torch.equal(resumed.parameters, site.parameters)


@pytest.mark.parametrize("delay", [0.0, 0.6])
@simulated
async def test_handlers_that_await_each_other_save_one_checkpoint_whenever_the_round_ends(world, delay):
    """The last rank's signal comes first, and the partner comes while the others still wait for theirs."""
    site, partner = await start(world, 3, 0)
    await train([site, partner], H)
    files = {}

    def handle(rank):
        rank.group.gather("a checkpoint", None)
        files[site.index(rank)] = save([rank])[0]

    for rank in site:
        rank.begin(train_to, rank, 3 * H)
    await partner[0].do(train_to, partner[0], 2 * H - 1)
    await trio.sleep(2)
    partner[0].begin(train_to, partner[0], 3 * H)
    await trio.sleep(0.6)
    for rank in reversed(site):
        rank.group.signals.append(functools.partial(handle, rank))
        await trio.sleep(delay)
    await until(lambda: not any(each.busy for each in (*site, *partner)), 30)
    assert [each.error for each in site] == [None] * 3
    assert torch.equal(site.parameters, partner.parameters)
    await load_files(resumed := await add(world, 3, run_id="again"), files)
    await train([resumed], 3 * H)
    assert resumed.progress[0] == 3


@pytest.mark.parametrize("inside", [0, 1])
@pytest.mark.parametrize("steps", [1, H - 1])
@simulated
async def test_a_site_finishes_after_a_ctrl_c_that_finds_only_one_rank_inside_step(world, inside, steps):
    (site,) = await start(world, 2, timeout=math.inf)
    await train([site], steps)

    def step_and_finish(rank):
        if rank is site[inside]:
            rank.group.signals.append(press_ctrl_c)
            with contextlib.suppress(CtrlC):
                step(rank)
            rank.group.signals.clear()
        else:
            rank.sleep(5)
        rank.opt.finish()
        rank.group.gather("a barrier", None)

    assert await fail(site, step_and_finish) == [None, None]
    assert site.progress[0] == 1


@simulated
async def test_ranks_that_saved_on_both_sides_of_a_launch_are_refused(world):
    (site,) = await start(world, 2, **STREAMING)
    await train([site], H + 1)
    early = []
    site[1].group.signals.append(lambda: early.extend(save(site[1:])))
    site[0].pace = 2
    await train([site], H + 2)
    await load_files(resumed := await add(world, 2, run_id="again", **STREAMING), [*save(site[:1]), *early])
    assert all("wasn't saved with rank 0's" in str(error) for error in await fail(resumed, step))


@simulated
async def test_a_rank_that_dies_takes_its_idle_site_out_at_once_and_all_name_it(world):
    site, (partner,) = await start(world, 3, 0, timeout_waiting_for_peers=500)
    await train([site, [partner]], H)
    site.pop(1).process.kill()
    began = trio.current_time()
    await train([[partner]], 2 * H)
    assert trio.current_time() - began < H + 3
    (lost,) = partner.opt.last_round.excluded
    assert (lost.reason, "its rank 1 has died" in lost.detail) == (Reason.DISCONNECTED, True)
    for error in await fail(site, step):
        assert isinstance(error, AllreduceException)
        assert "rank 1 has died" in str(error)


@simulated
async def test_a_rank_that_raises_is_named_too(world):
    site, (partner,) = await start(world, 2, 0)
    await train([site, [partner]], H)

    def crash():
        with contextlib.suppress(MemoryError), site[1].opt:
            raise MemoryError

    await site[1].do(crash)
    await train([[partner]], 2 * H)
    assert [each.detail for each in partner.opt.last_round.excluded] == ["its rank 1 has raised MemoryError"]


@simulated
async def test_a_later_rank_that_shuts_down_first_stays_until_the_seed_has_the_model(world, tmp_path):
    world.seed_peer = await Seed(world, tmp_path).start()
    (site,) = await start(world, 3, **STREAMING)
    await train([site], H + 1, finish=True)
    world.seed_peer.host.rate = 20_000
    await site[2].do(site[2].opt.shutdown)
    site[2].process.kill()
    await call(site[:2], "shutdown")
    snapshot = await fetch(await add_reader(world, world.seed_peer))
    pairs = zip(snapshot.tensors.values(), make_model(), strict=True)
    assert torch.equal(flat(each.to(like.dtype) for each, like in pairs), site.parameters)


@simulated
async def test_a_rank_that_dies_during_the_handover_ends_it(world, tmp_path):
    world.seed_peer = await Seed(world, tmp_path).start()
    ((first, later),) = await start(world, 2)
    await train([[first, later]], H + 1, finish=True)
    world.seed_peer.host.rate = 1000
    first.begin(first.opt.shutdown)
    await trio.sleep(5)
    assert first.busy
    later.process.kill()
    await until(lambda: not first.busy, 10)


@pytest.mark.parametrize("flaw", ["a NaN", "another size", "a tensor twice", "a count"])
@simulated
async def test_a_donors_bad_state_is_refused_though_only_a_later_rank_would_get_it(world, monkeypatch, caplog, flaw):
    (donor,) = await start(world, 0)
    await train([donor], H)
    contents = shared_state.contents

    def spoiled(*args):
        header, (metadata, tensors) = contents(*args)
        if flaw == "a tensor twice":
            metadata[1][0][1] = metadata[1][0][0]
        elif flaw == "a count":
            metadata[1][0][0]["step"] = "x"
        else:
            tensors[-1] = tensors[-1] * math.nan if flaw == "a NaN" else tensors[-1][1:]
        return header, (metadata, tensors)

    monkeypatch.setattr(shared_state, "contents", spoiled)
    monkeypatch.setattr(shared_state, "_is_finite", lambda *_, **__: True)
    before = (joiner := await add(world, 3, seed=5, load_state_timeout=5)).parameters
    errors = await fail(joiner, lambda rank: rank.opt.load_state_from_peers())
    assert all(isinstance(each, AllreduceException) for each in errors)
    assert ("NaN" if flaw == "a NaN" else "the state is not this run's") in caplog.text
    assert torch.equal(joiner.parameters, before)

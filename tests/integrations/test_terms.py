"""One end, one early stop and one rate, in a loop that does what the callbacks do."""

import pytest
import torch
import trio

from p2pavg.integrations.best import Offer, choose
from p2pavg.integrations.terms import End, SharedRates
from tests.optim.trainers import assert_identical
from tests.sim.learners import add_learner, resume, save
from tests.sim.world import simulated, until

BLOCKING = {"num_inner_steps": 4, "scheduler": None, "named": True}
STREAMING = BLOCKING | {"num_fragments": 2, "overlap_steps": 2}


class Loop:
    """`metrics` and `converges_at` go by the run's step."""

    def __init__(self, learner, asked, *, saved=None, converges_at=None, leaves_at=None, metrics=None, warm_up=0):
        self.learner, self.converges_at, self.leaves_at, self.metrics = learner, converges_at, leaves_at, metrics
        self.warm_up, self.top = warm_up, learner.opt.param_groups[0]["lr"]
        self.end, self.rates, self.shared = End(learner.opt, asked), {}, None
        if metrics:
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(learner.opt.inner_optimizer, patience=2)
            self.shared = SharedRates(learner.opt, [self.plateau])
        learner.begin(self._train, saved)

    @property
    def step(self):
        return self.learner.opt.global_step

    def _train(self, saved):
        optimizer = self.learner.opt
        optimizer.load_state_from_peers()
        self.end.enter(saved)
        if self.shared:
            self.shared.enter()
        while self.step < self.end.last_step and self.step != self.leaves_at:
            if self.step < self.warm_up:
                optimizer.param_groups[0]["lr"] = self.top * (self.step + 1) / self.warm_up
            self.rates[self.step] = optimizer.param_groups[0]["lr"]
            self.learner.step()
            self.end.follow()
            if self.step == self.converges_at:
                self.end.vote_to_stop()
            if self.shared:
                self.shared.follow()
                self.plateau.step(self.metrics(self.step))
                self.shared.settle()
        optimizer.finish()

    async def restart(self, world, asked, options=BLOCKING, **settings):
        saved = save(self.learner)
        await self.learner.do(self.learner.opt.shutdown)
        return Loop(await resume(world, saved, **options), asked, saved=self.end.save(), **settings)


async def ends_of(loops):
    await until(lambda: not any(each.learner.busy for each in loops), 300)
    assert [each.learner.error for each in loops] == [None] * len(loops)
    assert_identical([each.learner for each in loops])
    return {each.step for each in loops}


async def start(world, options, *lengths, **each):
    """In that order. `each` has a value for every one."""
    learners, loops = [await add_learner(world, **options) for _ in lengths], []
    await trio.sleep(2)
    for number, (learner, asked) in enumerate(zip(learners, lengths, strict=True)):
        loops.append(Loop(learner, asked, **{name: values[number] for name, values in each.items()}))
        await trio.sleep(0.1)
    return loops


@pytest.mark.parametrize("lengths", [(10, 21), (21, 10)])
@simulated
async def test_founders_and_a_joiner_end_with_the_first(world, lengths):
    loops = await start(world, BLOCKING, *lengths)
    await until(lambda: loops[0].step >= 5, 60)
    loops.append(Loop(await add_learner(world, **BLOCKING), 3))
    assert await ends_of(loops) == {lengths[0]}


@pytest.mark.parametrize(("asked", "end"), [((21, 6), 21), ((21, 24), 24), ((11, 11), 11)])
@simulated
async def test_a_restart_changes_the_length_only_if_a_trainer_has_changed_its_own(world, asked, end):
    loops = await start(world, BLOCKING, 21, 6, leaves_at=[9, 9])
    assert await ends_of(loops) == {9}
    options = BLOCKING | {"expected_peers": 2}
    loops = [await each.restart(world, length, options) for each, length in zip(loops[::-1], asked[::-1], strict=True)]
    assert await ends_of(loops) == {end}


@simulated
async def test_a_finished_run_goes_on_when_each_doubles_its_passes(world):
    loops = await start(world, BLOCKING, 12, 4)
    assert await ends_of(loops) == {12}
    options = BLOCKING | {"expected_peers": 2}
    loops = [await each.restart(world, length, options) for each, length in zip(loops, (24, 10), strict=True)]
    assert await ends_of(loops) in ({24}, {18})


@pytest.mark.parametrize(
    ("options", "votes"),
    [
        (BLOCKING | {"all_reduce_strategy": "NO_WAIT"}, (None, 7)),
        (STREAMING, (5, 7)),  # the second while the first is in flight, in one fragment or the other
        (STREAMING, (7, 9)),
    ],
)
@simulated
async def test_all_stop_when_one_converges_and_a_restart_trains_on(world, options, votes):
    loops = await start(world, options, 20, 20, converges_at=votes)
    (end,) = await ends_of(loops)
    assert 5 < end <= 16
    loops = [await each.restart(world, 20, options | {"expected_peers": 2}) for each in loops]
    assert await ends_of(loops) == {20}


@simulated
async def test_a_lone_peer_stops_and_cuts_its_rate_at_once(world):
    (loop,) = await start(world, STREAMING, 20, converges_at=[9], metrics=[lambda _: 1.0])
    assert await ends_of([loop]) == {9}
    assert [rate / loop.rates[0] for rate in loop.rates.values()] == pytest.approx([1] * 4 + [0.1] * 3 + [0.01] * 2)


@simulated
async def test_one_plateau_gives_one_cut_at_one_step_also_for_a_joiner(world):
    def flat_from(first):
        return lambda step: 1 / (first if first <= step < 10 else step)

    loops = await start(world, STREAMING, 30, 30, metrics=[flat_from(3), flat_from(4)])
    await until(lambda: loops[0].step >= 17, 100)
    loops.append(Loop(await add_learner(world, **STREAMING), 30, metrics=flat_from(3)))
    assert await ends_of(loops) == {30}
    first, second, joiner = (each.rates for each in loops)
    assert first == second
    assert len(joiner) > 4
    assert joiner.items() <= first.items()
    assert first[29] / first[0] == pytest.approx(0.1)


def test_the_best_checkpoint_gains_most_over_the_final_model_whatever_the_data():
    assert choose({"easy": Offer(5, 0.9, 1.0, False), "hard": Offer(3, 4.0, 5.0, False)}) == "hard"
    assert choose({"easy": Offer(5, 0.9, None, False), "hard": Offer(3, 4.0, 5.0, False)}) == "easy"
    assert choose({"a": Offer(5, 0.8, 0.5, True), "b": Offer(3, 0.7, 0.5, True)}) == "a"
    assert choose({"a": Offer(9, 0.5, 0.5, True), "b": Offer(3, 0.5, 0.5, True)}) == "a"
    assert choose({}) is None


@simulated
async def test_a_warm_up_by_hand_is_no_cut(world):
    loops = await start(world, BLOCKING, 20, 20, metrics=[lambda step: 1 / step] * 2, warm_up=[8, 8])
    assert await ends_of(loops) == {20}
    for each in loops:
        assert list(each.rates.values()) == pytest.approx([each.top * min(step / 8, 1) for step in range(1, 21)])

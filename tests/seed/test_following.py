"""A reader that follows a run ends with its final model, and never goes back to a lesser history."""

import pytest
import trio

from p2pavg.net.tasks import open_tasks
from p2pavg.optim.reading import Reader
from p2pavg.run.keeping.follower import Follower, Mark
from p2pavg.run.keeping.reader import NotServedError
from tests.optim.trainers import BATCH, STEPS
from tests.seed.seeds import Seed, add_reader
from tests.sim.learners import add_learner, resume, save, start_learners, together, train
from tests.sim.world import simulated, until


class Copy:
    """What `p2pavg pull --every` does, without the file."""

    def __init__(self, peer, every, samples=0, run_id="run"):
        self.peer, self.epochs, self.end = peer, [], None
        peer.process.start_soon(self._follow, Reader(peer.dht, run_id, 20), every, samples)

    async def _follow(self, reader, every, samples):
        follower, taken = Follower(reader, every, Mark(0, samples)), None
        try:
            async with open_tasks() as tasks:
                tasks.start_soon(follower.poll)
                while await follower.wait(taken):
                    taken = (await reader.fetch(follower.on_progress)).lineage
                    self.epochs.append(taken.epoch)
            self.end = "final"
        except NotServedError as error:
            self.end = str(error)
        await self.peer.process.exit()


@pytest.mark.parametrize("step", [7 * STEPS, 7 * STEPS + 1, 8 * STEPS])
@simulated
async def test_it_takes_every_so_many_epochs_and_the_final_model_with_no_seed(world, step):
    learners = await start_learners(world, 2)
    await train(learners, 1)
    copy = Copy(await add_reader(world), every=3)
    await together(learners, lambda each: each.train_to(step))
    began = trio.current_time()
    await together(learners, lambda each: each.opt.shutdown())
    assert trio.current_time() - began < 4
    await until(lambda: copy.end, 5)
    assert (copy.end, copy.epochs) == ("final", sorted({1, 4, 7, learners[0].opt.local_epoch}))


@simulated
async def test_it_takes_what_trainers_leave_outlasts_them_and_ignores_a_lesser_history(world, caplog):
    await train([first := await add_learner(world)], 1)
    saved, copy = save(first), Copy(await add_reader(world), every=100)
    await train([first], 6)
    await first.do(first.opt.shutdown)
    assert copy.epochs == [1, 6]
    await trio.sleep(50)
    await train([resumed := await resume(world, saved)], 4)
    await resumed.do(resumed.opt.shutdown)
    assert (copy.epochs, copy.end) == ([1, 6], None)
    assert "The copy stays until it is overtaken" in caplog.text
    resumed = await resume(world, save(resumed))
    await resumed.do(lambda: (resumed.train_to(8 * STEPS), resumed.opt.shutdown()))
    await until(lambda: copy.end, 5)
    assert (copy.epochs, copy.end) == ([1, 6, 8], "final")


@simulated
async def test_it_fails_if_the_final_model_went_with_its_trainer(world):
    await train([only := await add_learner(world)], 1)
    copy = Copy(await add_reader(world), every=100)
    await until(lambda: copy.epochs, 5)
    copy.peer.process.freeze()
    await only.do(only.train_to, 3 * STEPS)
    await trio.sleep(5)
    only.process.kill()
    copy.peer.process.thaw()
    await until(lambda: copy.end, 40)
    assert ("has finished, at epoch 3" in copy.end, copy.epochs) == (True, [1])


@simulated
async def test_a_reader_that_froze_holds_a_trainer_that_leaves_up_only_for_a_while(world):
    await train([only := await add_learner(world)], 1)
    copy = Copy(await add_reader(world), every=100)
    await train([only], 2)
    copy.peer.process.freeze()
    began = trio.current_time()
    await only.do(only.opt.shutdown)
    assert trio.current_time() - began < 31


@pytest.mark.parametrize(("epochs", "end"), [(1, "final"), (3, "less than the copy's")])
@simulated
async def test_it_starts_from_an_earlier_copy_after_the_run_has_ended(world, tmp_path, epochs, end):
    await Seed(world, tmp_path).start()
    only = await add_learner(world)
    await only.do(lambda: (only.train_to(2 * STEPS), only.opt.shutdown()))
    copy = Copy(await add_reader(world), every=5, samples=epochs * STEPS * BATCH)
    await until(lambda: copy.end, 5)
    assert (end in copy.end, copy.epochs) == (True, [2] * (epochs == 1))


@simulated
async def test_it_gives_up_on_a_run_that_nobody_knows(world, caplog):
    await add_learner(world)
    copy = Copy(await add_reader(world), every=1, run_id="typo")
    await until(lambda: copy.end, 25)
    assert "no peer of this network has that run_id" in copy.end
    assert caplog.text.count("Waiting for run 'typo'") == 2

"""A sample of the campaign that scripts/campaign simulate --keeping runs, and short forms of what it has found."""

import pytest
import torch
import trio

from p2pavg.run.keeping.reader import NotServedError
from p2pavg.run.keeping.scribe import CHECK_SECONDS
from tests.dht import swarm
from tests.optim.trainers import STEPS, make_model
from tests.seed.seeds import Seed, add_reader, fetch
from tests.sim.campaign import run_keeping_seed, simulate_life
from tests.sim.learners import add_learner, together, train
from tests.sim.world import simulated


@pytest.mark.parametrize("seed", [1, 2, 3, 13])  # short ones, with a fork, a follower and a refusal
def test_a_run_outlives_its_trainers(seed):
    assert run_keeping_seed(seed)["rounds"] > 0


def test_a_life_replays_exactly():
    def history():
        annals = simulate_life(13).ledger
        return list(annals.advances), [time for each in annals.commits.values() for time, _ in each], annals.counts

    assert history() == history()


@pytest.mark.parametrize("damaged", ["2.weight", "scale"])
@simulated
async def test_a_reader_never_gets_a_bit_that_a_seeds_disk_has_flipped(world, tmp_path, caplog, damaged):
    seed, model = await Seed(world, tmp_path).start(), make_model()
    model.register_buffer("scale", torch.linspace(1, 2, 8))
    only = await add_learner(world, model=model, named=True)
    await only.do(lambda: (only.train_to(STEPS), only.opt.shutdown()))
    data = bytearray((path := seed.files()[-1]).read_bytes())
    data[data.index(model.state_dict()[damaged].cpu().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(NotServedError, match="has finished"):
        await fetch(await add_reader(world))
    assert "is damaged, and won't be served: it doesn't match its checksum" in caplog.text


@simulated
async def test_fresh_trainers_that_began_without_their_seed_all_learn_of_the_run_when_it_is_back(world, tmp_path):
    seed = await Seed(world, tmp_path, room=0).start()
    await train([first := await add_learner(world)], 2)
    await first.do(first.opt.shutdown)
    first.process.kill()
    seed.kill()
    options = {"ensure_bootstrap_success": False, "startup_timeout": 1}
    one = await swarm.start(world, seed.peer, **options)
    other = await swarm.start(world, seed.peer, one, **options)
    fresh = [await add_learner(world, peer=each, timeout_waiting_for_peers=3) for each in (one, other)]
    await together(fresh, lambda each: each.opt.load_state_from_peers())
    await seed.start()
    await trio.sleep(CHECK_SECONDS + 5)
    for each in fresh:
        each.begin(each.train, 1)
    await trio.sleep(15)
    assert [(each.busy, each.opt.local_epoch) for each in fresh] == [(True, 0)] * 2

"""An averager as a donor and as a joiner, on the simulated network. `tests/state/` has the download itself."""

from dataclasses import dataclass

import pytest
import torch
import trio
from msgspec.structs import replace

from p2pavg.allreduce.tensors.payload import make_payload
from p2pavg.averaging.engine import Sharing, open_engine
from p2pavg.averaging.rounds import describe
from p2pavg.averaging.settings import Settings
from p2pavg.averaging.snapshots import copy_state
from p2pavg.compression import NoCompression
from p2pavg.state.snapshot import Snapshot
from tests.dht import swarm
from tests.sim.trainers import Trainer, average, finish
from tests.sim.world import simulated, until

SIZE = 1 << 20  # values, so 4 MiB


@dataclass(eq=False, repr=False)
class Holder(Trainer):
    sharing: Sharing = None
    snapshots: int = 0

    def take_snapshot(self):
        self.snapshots += 1
        with self.lock.reading():
            return copy_state((self.name, self.tensors), NoCompression()).seal()

    async def download(self):
        return await self.process.run(self.engine.download_state, None)


async def start(
    world, name, value=0.0, *, priority=0.0, shares=None, rate=None, client=False, size=SIZE, prefix="test"
):
    if not hasattr(world, "seed_peer"):
        world.seed_peer = await swarm.start(world, name="seed")
    peer = await swarm.start(world, world.seed_peer, name=name, client=client, host=world.add_host(dialable=not client))
    tensors = [torch.full((size,), float(value))]

    def take_snapshot():
        return holder.take_snapshot()  # which a test may replace

    payload, sharing = make_payload(tensors, NoCompression()), Sharing(take_snapshot, shares, priority)
    settings = Settings(prefix=prefix, min_matchmaking_time=1.0)
    opener = open_engine(peer.dht, settings, payload, describe(payload), sharing)
    holder = Holder(name, peer, await peer.process.enter(opener), tensors, payload, sharing=sharing)
    holder.host.rate = rate or holder.host.rate
    return holder


def summary(state):
    name, (tensor,) = state
    return name, tensor.unique().tolist(), len(tensor)


@simulated
async def test_the_highest_priority_wins_as_it_stands_now(world):
    donors = [await start(world, name, value, priority=value) for value, name in enumerate("abc")]
    joiner = await start(world, "joiner", priority=99, shares=True)
    assert summary(await joiner.download()) == ("c", [2.0], SIZE)
    donors[0].sharing.priority = 3
    assert summary(await joiner.download()) == ("a", [0.0], SIZE)
    donors[0].sharing.allowed = False
    assert summary(await joiner.download())[0] == "c"


@simulated
async def test_with_no_donor_it_returns_none_at_once(world):
    joiner = await start(world, "joiner")
    await start(world, "private", shares=False)
    started = trio.current_time()
    assert await joiner.download() is None
    assert trio.current_time() - started < 1


@simulated
async def test_a_cut_stream_returns_nothing(world):
    donor, joiner = await start(world, "donor", 1, rate=1e6), await start(world, "joiner", 7)

    async def cut():
        await until(lambda: donor.host.bytes_sent > 2e6, 60, step=0.01)
        donor.process.kill()

    world.nursery.start_soon(cut)
    assert await joiner.download() is None
    assert joiner.value == 7


@simulated
async def test_rounds_go_on_during_a_download_and_dont_tear_it(world):
    pair = [await start(world, "a", 1, priority=1), await start(world, "b", 3)]
    joiner = await start(world, "joiner", rate=2e5)
    results = []

    async def download():
        results.append(await joiner.download())

    world.nursery.start_soon(download)
    await until(lambda: pair[0].snapshots, 5)
    await average(pair, within=10)
    assert pair[0].value == 2
    assert not results
    await until(lambda: results, 60)
    assert summary(results[0]) == ("a", [1.0], SIZE)


@simulated
async def test_a_donor_serves_in_the_middle_of_its_exchange(world):
    pair = [await start(world, "a", 1, priority=1), await start(world, "b", 3, rate=2e5, shares=False)]
    controls = [each.step() for each in pair]
    await until(lambda: pair[0].participant.round, 5)
    assert summary(await (await start(world, "joiner")).download()) == ("a", [1.0], SIZE)
    assert not controls[0].done()
    await finish(controls, within=60)
    assert [each.value for each in pair] == [2, 2]


@simulated
async def test_a_client_shares_only_when_told_to(world, caplog):
    await start(world, "coordinator", shares=False)
    client = await start(world, "client", 4, client=True)
    joiner = await start(world, "joiner")
    assert await joiner.download() is None
    client.sharing.allowed = True
    assert summary(await joiner.download()) == ("client", [4.0], SIZE)
    assert "couldn't be asked" not in caplog.text


@simulated
async def test_a_client_still_donates_when_the_seed_has_gone(world):
    await start(world, "coordinator", shares=False)
    await start(world, "client", 4, client=True, shares=True)
    joiner = await start(world, "joiner")
    world.seed_peer.process.kill()
    assert summary(await joiner.download()) == ("client", [4.0], SIZE)


@simulated
async def test_a_client_is_told_why_it_gets_no_state_from_another(world, caplog):
    await start(world, "coordinator", shares=False)
    await start(world, "donor", 4, client=True, shares=True)
    joiner = await start(world, "joiner", client=True)
    assert await joiner.download() is None
    assert "these couldn't be asked: donor (" in caplog.text


@pytest.mark.parametrize("damage", ["checksum", "size", "shape", "dtype"])
@simulated
async def test_damaged_state_is_refused(world, damage, caplog):
    bad, _ = await start(world, "bad", 1, priority=1), await start(world, "good", 2)
    snapshot = bad.take_snapshot()
    if damage == "checksum":
        snapshot.buffers[0][5] ^= 1
    else:
        changes = {"size": {"shape": (2**60,)}, "shape": {"shape": (3,)}, "dtype": {"dtype": "float7"}}[damage]
        manifest = replace(snapshot.manifest, layouts=(replace(snapshot.manifest.layouts[0], **changes),))
        snapshot = Snapshot(manifest, snapshot.buffers).seal()
    bad.take_snapshot = lambda: snapshot
    assert summary(await (await start(world, "joiner")).download())[0] == "good"
    assert "from bad" in caplog.text


@pytest.mark.parametrize("prefix", ["p" * 128, "\N{SNOWMAN}" * 512], ids=len)
@simulated
async def test_any_prefix_that_is_accepted_downloads(world, prefix):
    await start(world, "coordinator", shares=False, prefix=prefix, size=4)
    await start(world, "other", 1, priority=1, prefix=prefix[:-1] + "q", size=4)
    await start(world, "client", 4, client=True, shares=True, prefix=prefix, size=4)
    assert summary(await (await start(world, "joiner", prefix=prefix, size=4)).download()) == ("client", [4.0], 4)

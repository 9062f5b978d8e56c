"""State downloads on the simulated network, where donors die, freeze and crawl."""

import logging
from dataclasses import dataclass

import pytest
import torch
import trio
from msgspec.structs import replace

from p2pavg.allreduce.payload import make_payload
from p2pavg.averaging.engine import describe, open_engine
from p2pavg.averaging.settings import Settings
from p2pavg.averaging.state_donor import Sharing
from p2pavg.averaging.state_download import Download
from p2pavg.averaging.state_format import Snapshot, copy_state, seal
from p2pavg.averaging.tensor_lock import TensorLock
from p2pavg.compression import NoCompression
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
        with self.engine.resources.lock.reading():
            return seal(copy_state((self.name, self.tensors), NoCompression()))

    async def download(self, timeout=None):
        return await self.process.run(Download(self.engine.resources, timeout).run)


async def start(world, name, value=0.0, *, priority=0.0, shares=None, rate=None, client=False, size=SIZE):
    if not hasattr(world, "seed_peer"):
        world.seed_peer = await swarm.start(world, name="seed")
    peer = await swarm.start(world, world.seed_peer, name=name, client=client, host=world.add_host(dialable=not client))
    tensors = [torch.full((size,), float(value))]
    payload, sharing = make_payload(tensors, NoCompression()), Sharing(None, shares, priority)
    settings = Settings(prefix="test", min_matchmaking_time=1.0)
    opener = open_engine(peer.dht, settings, payload, TensorLock(), describe(payload), sharing)
    holder = Holder(name, peer, await peer.process.enter(opener), tensors, sharing=sharing)
    sharing.take_snapshot = holder.take_snapshot
    holder.host.rate = rate or holder.host.rate
    return holder


def summary(state):
    name, (tensor,) = state
    return name, tensor.unique().tolist(), len(tensor)


def after_bytes(world, donor, count, action):
    async def watch():
        await until(lambda: donor.host.bytes_sent > count, 60, step=0.01)
        action()

    world.nursery.start_soon(watch)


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


@pytest.mark.parametrize(("fault", "within"), [("kill", 3), ("freeze", 35)])
@simulated
async def test_a_donor_that_is_lost_midway_is_replaced(world, fault, within, caplog):
    first, _ = await start(world, "first", 1, priority=2, rate=1e6), await start(world, "second", 2, priority=1)
    joiner = await start(world, "joiner", shares=False)
    after_bytes(world, first, 2e6, getattr(first.process, fault))
    started = trio.current_time()
    assert summary(await joiner.download()) == ("second", [2.0], SIZE)
    assert trio.current_time() - started < within
    assert "from first" in caplog.text


@simulated
async def test_a_cut_stream_returns_nothing(world):
    donor, joiner = await start(world, "donor", 1, rate=1e6), await start(world, "joiner", 7)
    after_bytes(world, donor, 2e6, donor.process.kill)
    assert await joiner.download() is None
    assert joiner.value == 7


@simulated
async def test_a_slow_donor_is_kept_and_progress_is_told(world, caplog):
    caplog.set_level(logging.INFO)
    slow, _ = await start(world, "slow", 1, priority=1, rate=5e4), await start(world, "fast", 2)
    joiner = await start(world, "joiner")
    started = trio.current_time()
    assert summary(await joiner.download(timeout=2)) == ("slow", [1.0], SIZE)
    assert trio.current_time() - started > 80
    assert slow.snapshots == 1
    assert caplog.text.count("of 4.2 MB at") >= 7


@simulated
async def test_resets_resume_from_the_same_snapshot(world):
    donor, joiner = await start(world, "donor", 1, rate=1e6), await start(world, "joiner")

    async def disturb():
        for _ in range(20):
            await trio.sleep(0.7)
            donor.fill(5)
            world.reset(donor.host, joiner.host)

    world.nursery.start_soon(disturb)
    assert summary(await joiner.download()) == ("donor", [1.0], SIZE)
    assert donor.snapshots == 1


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
async def test_downloads_at_once_share_a_snapshot_and_a_later_one_gets_its_own(world):
    donor = await start(world, "donor", 1, rate=1e7)
    joiners = [await start(world, name, shares=False) for name in "xy"]
    await swarm.together(*(joiner.download() for joiner in joiners))
    assert donor.snapshots == 1
    await trio.sleep(1)
    donor.fill(2)
    assert summary(await joiners[0].download()) == ("donor", [2.0], SIZE)


@simulated
async def test_joiners_spread_over_equal_donors_and_pass_over_a_stale_one(world):
    for name in "abc":
        await start(world, name, 1, priority=5, rate=1e6, size=SIZE // 8)
    await start(world, "stale", 0, priority=4, size=SIZE // 8)
    joiners = [await start(world, f"j{index}", shares=False, size=SIZE // 8) for index in range(6)]
    states = await swarm.together(*(joiner.download() for joiner in joiners))
    assert sorted(name for name, _ in states) == list("aabbcc")


@simulated
async def test_a_client_shares_only_when_told_to_over_lanes_that_it_opens(world, caplog):
    await start(world, "coordinator", shares=False)
    client = await start(world, "client", 4, client=True)
    joiner = await start(world, "joiner")
    assert await joiner.download() is None
    client.sharing.allowed = True
    assert summary(await joiner.download()) == ("client", [4.0], SIZE)
    assert "couldn't be asked" not in caplog.text


@simulated
async def test_a_client_is_told_why_it_gets_no_state_from_another(world, caplog):
    await start(world, "coordinator", shares=False)
    await start(world, "donor", 4, client=True, shares=True)
    joiner = await start(world, "joiner", client=True)
    assert await joiner.download() is None
    assert "these couldn't be asked: donor (" in caplog.text


@pytest.mark.parametrize("damage", ["checksum", "size", "dtype"])
@simulated
async def test_damaged_state_is_refused(world, damage, caplog):
    bad, _ = await start(world, "bad", 1, priority=1), await start(world, "good", 2)
    snapshot = bad.take_snapshot()
    if damage == "checksum":
        snapshot.buffers[0][5] ^= 1
    else:
        changes = {"shape": (2**60,)} if damage == "size" else {"dtype": "float7"}
        manifest = replace(snapshot.manifest, layouts=(replace(snapshot.manifest.layouts[0], **changes),))
        snapshot = seal(Snapshot(manifest, snapshot.buffers))
    bad.sharing.take_snapshot = lambda: snapshot
    assert summary(await (await start(world, "joiner")).download())[0] == "good"
    assert "from bad" in caplog.text

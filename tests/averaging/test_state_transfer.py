"""State downloads on the simulated network, where donors die, freeze and crawl."""

import logging
from dataclasses import dataclass

import pytest
import torch
import trio
from msgspec.structs import replace

from p2pavg.allreduce.tensors.payload import make_payload
from p2pavg.averaging.engine import Sharing, open_engine
from p2pavg.averaging.rounds import describe
from p2pavg.averaging.settings import Settings
from p2pavg.compression import NoCompression
from p2pavg.errors import RemoteError
from p2pavg.state.donor import Donor
from p2pavg.state.download import Downloader, NoStateError, StateRequest
from p2pavg.state.snapshot import Snapshot, copy_state, seal
from tests.dht import swarm
from tests.sim.trainers import Trainer, average, finish
from tests.sim.world import simulated, until

SIZE = 1 << 20  # values, so 4 MiB


@dataclass(eq=False, repr=False)
class Holder(Trainer):
    sharing: Sharing = None
    snapshots: int = 0
    label: str = None  # the metadata, if not its name

    def take_snapshot(self):
        self.snapshots += 1
        with self.lock.reading():
            return seal(copy_state((self.label or self.name, self.tensors), NoCompression()))

    async def download(self, **options):
        return await self.process.run(self.engine.download_state, StateRequest(**options))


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
async def test_a_client_shares_only_when_told_to(world, caplog):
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
    bad.take_snapshot = lambda: snapshot
    assert summary(await (await start(world, "joiner")).download())[0] == "good"
    assert "from bad" in caplog.text


async def start_replicas(world, names, **options):
    """Donors with one state, in which every value differs."""
    donors = [await start(world, name, **{"rate": 2e5, **options}) for name in names]
    for donor in donors:
        donor.label = "run"
        donor.tensors[0].copy_(torch.arange(SIZE))
    return donors


def is_replica(state):
    return state[0] == "run" and torch.equal(state[1][0], torch.arange(SIZE).float())


def move_on(donors):
    """As after a round."""
    for donor in donors:
        donor.fill(-1)
        donor.sharing.priority += 1


@pytest.mark.parametrize(
    ("survivor", "fault", "client"), [(0, "kill", False), (1, "kill", True), (2, "kill", False), (0, "freeze", False)]
)
@simulated
async def test_losing_all_donors_but_one_costs_no_bytes_after_a_round(world, survivor, fault, client):
    await start(world, "coordinator", shares=False)
    donors = await start_replicas(world, "abc", client=client, shares=True)
    joiner, seen = await start(world, "joiner", shares=False), []

    async def disturb():
        await until(lambda: seen and seen[-1] > 1e6, 60)
        move_on(donors)
        await trio.sleep(1)
        for donor in donors[:survivor] + donors[survivor + 1 :]:
            getattr(donor.process, fault)()

    world.nursery.start_soon(disturb)
    assert is_replica(await joiner.download(on_progress=lambda arrived, total: seen.append(arrived)))
    assert seen == sorted(set(seen))
    assert seen[-1] == 4 * SIZE
    assert [donor.snapshots for donor in donors] == [1, 1, 1]


@simulated
async def test_three_donors_at_most_add_up_their_uplinks_and_then_drop_the_snapshot(world):
    donors, joiner = await start_replicas(world, "abcd"), await start(world, "joiner", shares=False)
    started = trio.current_time()
    assert is_replica(await joiner.download())
    assert trio.current_time() - started < 0.45 * 4 * SIZE / 2e5
    assert sorted(donor.snapshots for donor in donors) == [0, 1, 1, 1]
    for _ in range(3):  # a donor that still kept two snapshots would make these wait
        move_on(donors)
        assert await joiner.download(timeout=3)


@simulated
async def test_a_slow_helper_holds_nothing_up(world):
    donors = await start_replicas(world, "ab", rate=1e7) + await start_replicas(world, "c", rate=1e5)
    joiner, started = await start(world, "joiner", shares=False), trio.current_time()
    assert is_replica(await joiner.download())
    assert trio.current_time() - started < 5
    assert all(donor.snapshots for donor in donors)


@simulated
async def test_a_reset_after_a_round_resumes_with_the_donor_that_has_the_snapshot(world):
    donors = [await start(world, name, value, rate=2e5) for value, name in enumerate("ab")]
    joiner, seen = await start(world, "joiner", shares=False), []

    async def disturb():
        await until(lambda: seen and seen[-1] > 1e6, 60)
        move_on(donors)
        for _ in range(3):
            await trio.sleep(0.2)
            for donor in donors:
                world.reset(donor.host, joiner.host)

    world.nursery.start_soon(disturb)
    state = await joiner.download(on_progress=lambda arrived, total: seen.append(arrived))
    assert summary(state) in [("a", [0.0], SIZE), ("b", [1.0], SIZE)]
    assert seen == sorted(set(seen))


@simulated
async def test_a_helper_that_sends_wrong_bytes_is_found_out(world, caplog):
    (bad,), _ = await start_replicas(world, ["bad"], rate=1e6), await start_replicas(world, ["good"], rate=1e6)
    snapshot = bad.take_snapshot()
    snapshot.buffers[0][:] = bytes(4 * SIZE)
    bad.take_snapshot = lambda: snapshot
    assert is_replica(await (await start(world, "joiner")).download())
    assert "one at a time" in caplog.text
    assert "from good" not in caplog.text


@simulated
async def test_a_state_that_the_caller_refuses_names_its_donors_and_is_fetched_once(world, caplog):
    await start_replicas(world, "abcd", priority=1, rate=1e7)
    good, joiner, checked = await start(world, "good", 2), await start(world, "joiner"), []

    def check(state):
        checked.append(state[0])
        return "it has a NaN" if state[0] == "run" else None

    assert summary(await joiner.download(check=check))[0] == "good"
    assert checked == ["run", "good"]
    assert caplog.text.count("its state was refused: it has a NaN") == 4
    good.sharing.allowed = False
    with pytest.raises(NoStateError, match="it has a NaN") as caught:
        await joiner.process.run(joiner.rounds.downloader.download, StateRequest(check=check))
    assert sorted(contact.name for contact in caught.value.failed) == list("abcd")


@simulated
async def test_bare_nodes_donate_and_download_and_a_donor_may_refuse(world, caplog):
    giver = await swarm.start(world, name="giver")
    taker, states = await swarm.start(world, giver, name="taker"), []

    def take_snapshot():
        if not states:
            raise RemoteError("it hasn't taken a step")
        return seal(copy_state(states[0], NoCompression()))

    async def members():
        return [giver.dht.node.contact]

    donor = Donor(giver.dht.node, "p", take_snapshot=take_snapshot, priority=lambda: 0, version=int)
    await giver.process.enter(donor.serving())
    download = Downloader(taker.dht.node, "p", members, 3).download
    with pytest.raises(NoStateError, match=r"giver \(.*\): it hasn't taken a step"):
        await taker.process.run(download, StateRequest())
    assert "get_current_state" not in caplog.text
    states.append(("x", [torch.ones(3), torch.empty(0), torch.arange(70_000)]))
    torch.testing.assert_close((await taker.process.run(download, StateRequest()))[1], states[0][1])


@pytest.mark.parametrize("prefix", ["p" * 116, "p" * 117, "p" * 118, "\N{SNOWMAN}" * 512], ids=len)
@simulated
async def test_any_prefix_that_is_accepted_downloads(world, prefix):
    await start(world, "coordinator", shares=False, prefix=prefix, size=4)
    await start(world, "other", 1, priority=1, prefix=prefix[:-1] + "q", size=4)
    await start(world, "client", 4, client=True, shares=True, prefix=prefix, size=4)
    assert summary(await (await start(world, "joiner", prefix=prefix, size=4)).download()) == ("client", [4.0], 4)

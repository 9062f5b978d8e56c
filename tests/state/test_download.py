"""Downloads between bare nodes on the simulated network, where donors die, freeze and crawl."""

import logging
import subprocess
import sys
from dataclasses import dataclass
from random import Random

import pytest
import trio

from p2pavg.errors import ProtocolError, RemoteError
from p2pavg.state.donor import Donor
from p2pavg.state.download import NoStateError, StateRequest, download
from p2pavg.state.messages import Offer
from p2pavg.state.pace import exchanges_of
from p2pavg.state.snapshot import Layout, Manifest, Snapshot
from tests.dht import swarm
from tests.sim.world import simulated, until

SIZE = 4 << 20
NOISE = Random(0).randbytes(SIZE)  # so that a piece in the wrong place shows


def make_snapshot(label, *parts):
    layouts = tuple(Layout("uint8", (len(part),), "none", len(part)) for part in parts)
    return Snapshot(Manifest(b"", label.encode(), layouts), [memoryview(bytearray(part)) for part in parts]).seal()


async def allocate(manifest):
    return Snapshot(manifest, [memoryview(bytearray(layout.size)) for layout in manifest.layouts])


def read_label(snapshot):
    assert b"".join(snapshot.buffers) == NOISE[: snapshot.manifest.size]
    return snapshot.manifest.metadata.decode()


@dataclass(eq=False)
class Holder:
    peer: swarm.Peer
    label: str
    priority: float | None
    size: int
    snapshots: int = 0

    @property
    def process(self):
        return self.peer.process

    @property
    def host(self):
        return self.process.host

    async def serve(self, which):
        return self.take_snapshot()  # which a test may replace

    def take_snapshot(self):
        self.snapshots += 1
        return make_snapshot(self.label, NOISE[:1000], b"", NOISE[1000 : self.size])


class Swarm:
    def __init__(self, world):
        self.world, self.seed, self.holders = world, None, []

    async def start(self, name, rate=None, client=False):
        self.seed = self.seed or await swarm.start(self.world, name="seed")
        host = self.world.add_host(dialable=not client)
        peer = await swarm.start(self.world, self.seed, name=name, client=client, host=host)
        host.rate = rate or host.rate
        return peer

    async def donor(self, name, *, label=None, priority=0.0, size=SIZE, **options):
        holder = Holder(await self.start(name, **options), label or name, priority, size)
        donor = Donor(
            holder.peer.dht.node,
            "test",
            take_snapshot=holder.serve,
            offer=lambda: Offer(holder.priority),
            version=lambda: holder.label,
        )
        await holder.process.enter(donor.serving())
        self.holders.append(holder)
        return holder

    async def replicas(self, names, **options):
        return [await self.donor(name, **{"label": "run", "rate": 2e5, **options}) for name in names]

    async def download(self, joiner=None, **options):
        async def holders():
            return [each.peer.dht.node.contact for each in self.holders]

        joiner = joiner or await self.start("joiner")
        usual = {"prefix": "test", "holders": holders, "allocate": allocate, "decode": read_label, "by_priority": True}
        return await joiner.process.run(download, joiner.dht.node, StateRequest(**usual | options))


def move_on(donors):
    """As after a round."""
    for donor in donors:
        donor.label += "'"


def after_bytes(world, donor, count, action):
    async def watch():
        await until(lambda: donor.host.bytes_sent > count, 60, step=0.01)
        action()

    world.nursery.start_soon(watch)


@pytest.mark.parametrize(("fault", "within"), [("kill", 3), ("freeze", 35)])
@simulated
async def test_a_donor_that_is_lost_midway_is_replaced(world, fault, within, caplog):
    first = await (peers := Swarm(world)).donor("first", priority=2, rate=1e6)
    await peers.donor("second", priority=1)
    joiner, started = await peers.start("joiner"), trio.current_time()
    after_bytes(world, first, 2e6, getattr(first.process, fault))
    assert await peers.download(joiner) == "second"
    assert trio.current_time() - started < within
    assert "from first" in caplog.text


@pytest.mark.parametrize(("by_priority", "least", "most"), [(True, 10, 18), (False, 0, 2)])
@simulated
async def test_a_silent_holder_is_awaited_only_if_it_could_be_better(world, by_priority, least, most):
    frozen, _ = await (peers := Swarm(world)).replicas("ab", rate=None)
    joiner = await peers.start("joiner")
    frozen.process.freeze()
    started = trio.current_time()
    assert await peers.download(joiner, by_priority=by_priority) == "run"
    assert least <= trio.current_time() - started < most


@simulated
async def test_a_slow_donor_is_kept_and_progress_is_told(world, caplog):
    caplog.set_level(logging.INFO)
    slow = await (peers := Swarm(world)).donor("slow", priority=1, rate=5e4)
    await peers.donor("fast")
    started = trio.current_time()
    assert await peers.download(timeout=2) == "slow"
    assert trio.current_time() - started > 80
    assert slow.snapshots == 1
    assert caplog.text.count("of 4.2 MB at") >= 7


@simulated
async def test_resets_resume_from_the_same_snapshot(world):
    donor, joiner = await (peers := Swarm(world)).donor("donor", rate=1e6), await peers.start("joiner")

    async def disturb():
        for _ in range(20):
            await trio.sleep(0.7)
            move_on([donor])
            world.reset(donor.host, joiner.process.host)

    world.nursery.start_soon(disturb)
    assert await peers.download(joiner) == "donor"
    assert donor.snapshots == 1


@simulated
async def test_downloads_at_once_share_a_snapshot_and_a_later_one_gets_its_own(world):
    donor = await (peers := Swarm(world)).donor("donor", rate=1e7)
    joiners = [await peers.start(name) for name in "xy"]
    await swarm.together(*map(peers.download, joiners))
    assert donor.snapshots == 1
    await trio.sleep(1)
    assert await peers.download(joiners[0]) == "donor"
    assert donor.snapshots == 2


@simulated
async def test_joiners_spread_over_equal_donors_and_pass_over_a_stale_one(world):
    peers = Swarm(world)
    for name in "abc":
        await peers.donor(name, priority=5, rate=1e6, size=SIZE // 8)
    await peers.donor("stale", priority=4, size=SIZE // 8)
    joiners = [await peers.start(f"j{index}") for index in range(6)]
    assert sorted(await swarm.together(*map(peers.download, joiners))) == list("aabbcc")


@pytest.mark.parametrize(
    ("survivor", "fault", "client"), [(0, "kill", False), (1, "kill", True), (2, "kill", False), (0, "freeze", False)]
)
@simulated
async def test_losing_all_donors_but_one_costs_no_bytes_after_a_round(world, survivor, fault, client):
    donors, seen = await (peers := Swarm(world)).replicas("abc", client=client), []

    async def disturb():
        await until(lambda: seen and seen[-1] > 1e6, 60)
        move_on(donors)
        await trio.sleep(1)
        for donor in donors[:survivor] + donors[survivor + 1 :]:
            getattr(donor.process, fault)()

    world.nursery.start_soon(disturb)
    assert await peers.download(on_progress=lambda arrived, total: seen.append(arrived)) == "run"
    assert seen == sorted(set(seen))
    assert seen[-1] == SIZE
    assert [donor.snapshots for donor in donors] == [1, 1, 1]


@simulated
async def test_a_later_donor_with_the_same_snapshot_resumes_what_others_began(world):
    peers, seen = Swarm(world), []
    for donor in await peers.replicas("ab", priority=1):
        after_bytes(world, donor, 1e6, donor.process.kill)
    await peers.replicas(["last"])
    assert await peers.download(on_progress=lambda arrived, total: seen.append(arrived)) == "run"
    assert seen == sorted(seen)


@simulated
async def test_three_donors_at_most_add_up_their_uplinks_and_then_drop_the_snapshot(world):
    donors, joiner = await (peers := Swarm(world)).replicas("abcd"), await peers.start("joiner")
    started = trio.current_time()
    assert await peers.download(joiner) == "run"
    assert trio.current_time() - started < 0.45 * SIZE / 2e5
    assert sorted(donor.snapshots for donor in donors) == [0, 1, 1, 1]
    for _ in range(3):  # a donor that still kept two snapshots would make these wait
        move_on(donors)
        assert await peers.download(joiner, timeout=3) == donors[0].label


@simulated
async def test_of_three_snapshots_the_one_that_two_donors_have_is_downloaded(world):
    peers = Swarm(world)
    donors, joiner = await peers.replicas("abc", size=SIZE // 8), await peers.start("joiner")
    for odd in donors * 2:  # as one that has yet to land a round
        for donor in donors:
            donor.label, donor.host.bytes_sent = "held" if donor is odd else "landed", 0
        assert await peers.download(joiner) == "landed"
        assert [donor.host.bytes_sent > SIZE // 32 for donor in donors] == [donor is not odd for donor in donors]


@simulated
async def test_two_donors_whose_state_is_refused_cost_the_third_nothing(world, caplog):
    async def allocate_if_good(manifest):
        if manifest.metadata != b"good":
            raise ProtocolError("it is of no use")
        return await allocate(manifest)

    await (peers := Swarm(world)).replicas("ab", size=2000)
    await peers.donor("good", size=2000)
    joiner = await peers.start("joiner")
    for _ in range(6):
        assert await peers.download(joiner, allocate=allocate_if_good) == "good"
    assert "from good" not in caplog.text


@simulated
async def test_a_slow_helper_holds_nothing_up(world):
    donors = await (peers := Swarm(world)).replicas("ab", rate=1e7) + await peers.replicas("c", rate=1e5)
    joiner, started = await peers.start("joiner"), trio.current_time()
    assert await peers.download(joiner) == "run"
    assert trio.current_time() - started < 5
    assert all(donor.snapshots for donor in donors)


@simulated
async def test_a_reset_after_a_round_resumes_with_the_donor_that_has_the_snapshot(world):
    peers = Swarm(world)
    donors = [await peers.donor(name, rate=2e5) for name in "ab"]
    joiner, seen = await peers.start("joiner"), []

    async def disturb():
        await until(lambda: seen and seen[-1] > 1e6, 60)
        move_on(donors)
        for _ in range(3):
            await trio.sleep(0.2)
            for donor in donors:
                world.reset(donor.host, joiner.process.host)

    world.nursery.start_soon(disturb)
    assert await peers.download(joiner, on_progress=lambda arrived, total: seen.append(arrived)) in ("a", "b")
    assert seen == sorted(set(seen))


@simulated
async def test_a_helper_that_sends_wrong_bytes_is_found_out(world, caplog):
    bad, _ = await (peers := Swarm(world)).replicas(["bad", "good"], rate=1e6)
    snapshot = bad.take_snapshot()
    snapshot.buffers[2][:] = bytes(SIZE - 1000)
    bad.take_snapshot = lambda: snapshot
    assert await peers.download() == "run"
    assert "one at a time" in caplog.text
    assert "from good" not in caplog.text


@simulated
async def test_a_state_that_the_caller_refuses_names_its_donors_and_is_fetched_once(world, caplog):
    await (peers := Swarm(world)).replicas("abcd", priority=1, rate=1e7)
    good, checked = await peers.donor("good"), []

    def decode(snapshot):
        checked.append(read_label(snapshot))
        if checked[-1] == "run":
            raise ProtocolError("it has a NaN")
        return checked[-1]

    assert await peers.download(decode=decode) == "good"
    assert checked == ["run", "good"]
    assert caplog.text.count("its state was refused: it has a NaN") == 4
    good.priority = None
    with pytest.raises(NoStateError, match="it has a NaN") as caught:
        await peers.download(decode=decode)
    assert sorted(contact.name for contact in caught.value.failed) == list("abcd")


@pytest.mark.parametrize("own", [False, True])
@simulated
async def test_a_donor_may_refuse_and_its_own_node_needs_no_network(world, caplog, own):
    donor = await (peers := Swarm(world)).donor("giver")
    joiner = donor.peer if own else await peers.start("joiner")
    assert await peers.download(joiner) == "giver"
    assert (donor.host.bytes_sent < SIZE) == own

    def refuse():
        raise RemoteError("it hasn't taken a step")

    donor.take_snapshot = refuse
    with pytest.raises(NoStateError, match=r"giver \(.*\): it hasn't taken a step"):
        await peers.download(joiner)
    assert "Traceback" not in caplog.text


async def start_at_home(world):
    """A donor with 10 Mbit/s up and a queue of a second, from which a download takes 3.4 s at best."""
    world.latency = 0.02
    donor, joiner = await (peers := Swarm(world)).donor("donor"), await peers.start("joiner")
    donor.host.go_home(12.5e6, 1.25e6, 1)
    return peers, donor, joiner


@simulated
async def test_a_download_fills_an_uplink_but_not_its_queue(world):
    peers, donor, joiner = await start_at_home(world)
    queued, started = [], trio.current_time()
    world.on_send = lambda *_: queued.append(donor.host.busy_until["up"] - trio.current_time())
    assert await peers.download(joiner) == "donor"
    assert trio.current_time() - started < 4
    assert max(queued) < 0.4


@simulated
async def test_a_download_keeps_its_pace_behind_another_programs_queue(world):
    peers, donor, joiner = await start_at_home(world)
    after_bytes(world, donor, 5e5, lambda: setattr(donor.host, "queued_ahead", 0.7))
    started = trio.current_time()
    assert await peers.download(joiner) == "donor"
    assert trio.current_time() - started < 15


@simulated
async def test_a_download_gives_way_to_its_donors_round(world):
    peers, donor, joiner = await start_at_home(world)
    sent = []

    async def exchange():
        await until(lambda: donor.host.bytes_sent > 2e6, 60, step=0.01)
        with exchanges_of(donor.peer.dht.node).one_more():
            sent.append(donor.host.bytes_sent)
            await trio.sleep(3)
            sent.append(donor.host.bytes_sent)

    world.nursery.start_soon(exchange)
    assert await peers.download(joiner, timeout=2) == "donor"
    assert sent[1] - sent[0] < 5000


@simulated
async def test_a_donor_that_pauses_for_good_is_given_up(world, monkeypatch):
    peers, donor, joiner = await start_at_home(world)
    monkeypatch.setattr("p2pavg.state.donor.may_pause", lambda *_: True)
    with (
        exchanges_of(donor.peer.dht.node).one_more(),
        trio.fail_after(120),
        pytest.raises(NoStateError, match="it paused for"),
    ):
        await peers.download(joiner)


@pytest.mark.parametrize("latency", [0.02, 0.1])
@simulated
async def test_a_donor_whose_rounds_never_rest_still_serves_part_of_the_time(world, latency):
    peers, donor, joiner = await start_at_home(world)
    world.latency = latency
    started = trio.current_time()
    with exchanges_of(donor.peer.dht.node).one_more():
        assert await peers.download(joiner) == "donor"
    assert 6 < trio.current_time() - started < 20


def test_serving_finding_and_downloading_load_no_torch():
    modules = "p2pavg.run.keeping.follower, p2pavg.seed.keeper, p2pavg.cli.runs"
    code = f"import sys, {modules}; print(sorted({{'torch', 'numpy', 'p2pavg._native'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"

"""One scenario for each finding. Each lists all that is found, so a victim that is blamed fails it."""

import functools

import pytest
import torch
import trio
from msgspec.structs import replace

from p2pavg import __version__
from p2pavg.diagnose.findings.hosts import growth
from p2pavg.status.messages import ReplicaStatus, Usage
from p2pavg.status.reporter import REFUSAL_MEMORY
from tests.dht import swarm
from tests.diagnose.scenes import diagnose, peer_named, start_named, summary, text_of, train
from tests.net import homes
from tests.sim.trainers import average, finish, start_trainers
from tests.sim.world import simulated

SLOW_BEAT = {"peer_timeout": 60}  # fewer heartbeats to simulate


async def reset_now_and_then(world, trainers, *hosts):
    for _ in range(3):
        await train(world, trainers, 1)
        world.reset(*hosts)
        await trio.sleep(0.5)


@pytest.mark.parametrize("probe", [False, True])
@simulated
async def test_a_healthy_swarm_gives_no_finding(world, probe):
    trainers = await start_trainers(world, 4, each={3: {"client": True}})
    for host in world.hosts.values():
        host.rate = 1e6
    await train(world, trainers, 5, lambda _: world.rng.uniform(2.0, 2.2))
    await (await swarm.start(world, world.seed_peer, name="visitor")).process.exit()
    diagnosis = await diagnose(world, probe=probe)
    assert summary(diagnosis) == []
    assert [peer.name for peer in diagnosis.peers] == ["a", "b", "c", "d", "seed"]
    assert len(diagnosis.networks) == 1


@pytest.mark.parametrize("culprit", [0, 3])  # the coordinator, and another
@simulated
async def test_a_peer_that_resets_is_blamed_and_its_victims_are_not(world, culprit):
    trainers = await start_trainers(world, 5)
    await reset_now_and_then(world, trainers, trainers[culprit].host)
    diagnosis = await diagnose(world)
    assert summary(diagnosis) == [("error", "bad_peer", [trainers[culprit].name])]
    assert len(diagnosis.findings[0].affected) == 5


@simulated
async def test_a_link_that_resets_is_blamed_and_its_ends_are_not(world):
    _, b, _, d = trainers = await start_trainers(world, 4)
    await reset_now_and_then(world, trainers, b.host, d.host)
    diagnosis = await diagnose(world)
    assert summary(diagnosis) == [("error", "bad_link", ["b", "d"])]
    assert "b is fine with all 3 other peers" in text_of(diagnosis.findings[0])


@simulated
async def test_lanes_that_break_in_rounds_count_where_there_is_no_control_connection(world):
    _, b, c = trainers = await start_trainers(world, 3, size=1 << 17)
    for trainer in trainers:
        trainer.host.rate = 1e6
    for _ in range(2):
        controls = [trainer.step() for trainer in trainers]
        await trio.sleep(0.3)
        for connection in b.node.link(c.node.contact).connections:
            connection.retire()
        await trio.sleep(0.1)
        for stream in [each for each in b.host.streams if each.peer.host is c.host and each.received > 10_000]:
            stream.reset()
        await finish(controls)
    assert summary(await diagnose(world)) == [("error", "bad_link", ["b", "c"])]


@simulated
async def test_two_bad_peers_and_a_bad_link_are_told_apart(world):
    peers = await start_named(world, 8)
    for _ in range(2):
        await swarm.together(
            *(
                one.process.run(one.dht.node.connect, other.dht.node.contact)
                for at, one in enumerate(peers)
                for other in peers[:at]
            )
        )
        await trio.sleep(1)
        world.reset(peers[2].host)
        world.reset(peers[5].host)
        world.reset(peers[3].host, peers[7].host)
        await trio.sleep(1)
    assert sorted(summary(await diagnose(world, peers[0]))) == [
        ("error", "bad_peer", ["node-2"]),
        ("error", "bad_peer", ["node-5"]),
        ("warning", "bad_link", ["node-3", "node-7"]),
    ]


@simulated
async def test_resets_everywhere_blame_no_peer(world):
    peers = await start_named(world, 5)
    for _ in range(2):
        for peer in peers:
            world.reset(peer.host)
        await trio.sleep(1)
    assert [kind for _, kind, _ in summary(await diagnose(world, peers[0]))] == ["bad_network"]


@simulated
async def test_old_resets_and_those_of_an_earlier_run_are_forgotten(world):
    seed, one, other = await start_named(world, 3)
    one.process.kill()
    await swarm.start(world, seed, host=one.host, name="node-1", identity=one.dht.node.config.identity)
    await trio.sleep(2)
    assert summary(await diagnose(world, seed)) == []
    world.reset(other.host)
    await trio.sleep(2)
    assert summary(await diagnose(world, seed)) == [("warning", "bad_peer", ["node-2"])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("p2pavg.status.reporter.RESET_MEMORY", 1.0)
        assert summary(await diagnose(world, seed)) == []


@simulated
async def test_networks_that_never_met_are_an_error_and_stay_apart(world):
    big, small = await start_named(world, 3, prefix="big"), await start_named(world, 2, prefix="small")
    diagnosis = await diagnose(world, small[1], big[0])
    assert summary(diagnosis) == [("error", "separate_networks", ["small-0", "small-1"])]
    await trio.sleep(10)
    assert swarm.all_know_each_other(big)
    assert swarm.all_know_each_other(small)


@simulated
async def test_a_partition_is_found_from_one_side_of_it(world):
    peers = await start_named(world, 5)
    world.block([peer.host for peer in peers[:3]], [peer.host for peer in peers[3:]])
    await trio.sleep(20)
    diagnosis = await diagnose(world, peers[0])
    assert summary(diagnosis) == [("error", "separate_networks", ["node-3", "node-4"])]
    assert "firewalls" in diagnosis.findings[0].advice


@simulated
async def test_a_dead_initial_peer_is_a_warning_until_no_other_answers(world):
    dead = world.add_host()
    peers = await start_named(world, 2, dead, ensure_bootstrap_success=False)
    diagnosis = await diagnose(world, peers[1])
    assert summary(diagnosis) == [("warning", "dead_initial_peer", [])]
    assert "from node-0: connection refused" in text_of(diagnosis.findings[0])
    assert summary(await diagnose(world, dead)) == [("error", "dead_initial_peer", [])]
    assert "P2PAVG_SWARM_KEY" in (await diagnose(world, peers[0], key=swarm.KEY)).findings[0].advice


@simulated
async def test_a_peer_behind_a_nat_is_undialable_and_a_client_by_choice_is_fine(world):
    seed, _ = await start_named(world, 2)
    await swarm.start(world, seed, name="hidden", host=world.add_host(dialable=False))
    await swarm.start(world, seed, name="laptop", client=True)
    diagnosis = await diagnose(world, seed)
    assert summary(diagnosis) == [("warning", "undialable_peer", ["hidden"])]
    assert "tried /ip4/" in text_of(diagnosis.findings[0])


@simulated
async def test_each_link_tells_its_route_and_a_probe_takes_it(world):
    seed = await swarm.start(world, name="seed", relay=True)
    a, b, c = [await homes.at_home(world, seed, name=x, ports="random" if x == "c" else "keeps") for x in "abc"]
    await trio.sleep(100)
    for pair in [(a, b), (a, c)]:
        await homes.watch(*pair)
    for each in (a, b, c):
        each.host.rate = 1e6
    await trio.sleep(3)
    diagnosis = await diagnose(world, seed, probe=True)
    names = {peer.peer_id: peer.name for peer in diagnosis.peers}
    links = {"-".join(map(names.get, link.peers)): link for link in diagnosis.links}
    assert [links[pair].route for pair in ("a-b", "a-c", "a-seed")] == ["punched", "relayed", "direct"]
    assert [links[pair].rate for pair in ("a-b", "a-c")] == 2 * [pytest.approx(1e6, rel=0.2)]
    assert peer_named(diagnosis, "c").relays == (str(seed.id),)
    assert summary(diagnosis) == []


def refuse_dials(source, target):
    """A firewall that drops one host's new connections to another."""
    reaches = source._reaches
    source._reaches = lambda other: other is not target and reaches(other)


@simulated
async def test_a_probe_finds_a_one_way_link(world):
    peers = await start_named(world, 4)
    for peer in peers:
        peer.host.rate = 1e6
    refuse_dials(peers[3].host, peers[1].host)
    assert summary(await diagnose(world, peers[0])) == []
    assert summary(await diagnose(world, peers[0], probe=True)) == [("warning", "one_way_link", ["node-3", "node-1"])]


@simulated
async def test_a_link_that_aborted_a_round_is_found_without_a_probe(world):
    _, b, c, _ = trainers = await start_trainers(world, 4, size=1 << 14)
    world.block([b.host], [c.host])
    await average(trainers, within=60)
    diagnosis = await diagnose(world)
    ((severity, kind, ends),) = summary(diagnosis)
    assert (severity, kind, sorted(ends)) == ("error", "bad_link", ["b", "c"])


@simulated
async def test_a_probe_tells_a_slow_peer_from_a_slow_link(world):
    peers = await start_named(world, 5)
    for peer in peers:
        peer.host.rate = 2e6
    peers[1].host.rate = 1e5
    diagnosis = await diagnose(world, peers[0], probe=True)
    assert summary(diagnosis) == [("warning", "slow_peer", ["node-1"])]
    assert sorted(link.rate for link in diagnosis.links) == pytest.approx([1e5] * 4 + [2e6] * 6, rel=0.5)
    peers[1].host.rate = 2e6
    world.delays[peers[2].host.ip, peers[4].host.ip] = 0.4
    assert summary(await diagnose(world, peers[0], probe=True)) == [("warning", "slow_link", ["node-2", "node-4"])]


@simulated
async def test_a_round_that_waits_names_whom_for(world):
    a, b, c = trainers = await start_trainers(world, 3)
    await average(trainers)
    a.step(), b.step()
    await trio.sleep(3)
    assert summary(await diagnose(world)) == [("info", "waiting", ["c"])]
    await trio.sleep(10)
    diagnosis = await diagnose(world)
    assert summary(diagnosis) == [("warning", "waiting", ["c"])]
    assert "c answers, but hasn't called step since its last one ended 13 s ago" in text_of(diagnosis.findings[0])
    c.process.freeze()
    assert summary(await diagnose(world)) == [("error", "unreachable_peer", ["c"]), ("warning", "waiting", ["c"])]


@simulated
async def test_a_lone_peer_waits_for_nobody_in_particular(world):
    (a,) = await start_trainers(world, 1)
    a.step()
    await trio.sleep(11)
    diagnosis = await diagnose(world)
    assert summary(diagnosis) == [("warning", "waiting", [])]
    assert "no other live peer has this prefix or run_id" in text_of(diagnosis.findings[0])


@simulated
async def test_a_peer_killed_in_a_round_is_named_and_the_abort_blames_no_link(world):
    trainers = await start_trainers(world, 4, size=1 << 15)
    await average(trainers)
    for trainer in trainers:
        trainer.host.rate = 2e5
    controls = [trainer.step() for trainer in trainers]
    await trio.sleep(0.4)
    trainers[2].process.kill()
    await finish([controls[0], controls[1], controls[3]], within=30)
    diagnosis = await diagnose(world)
    assert summary(diagnosis) == [("warning", "unreachable_peer", ["c"])]
    assert "a round of 'test' lost it" in text_of(diagnosis.findings[0])


@simulated
async def test_a_habitual_straggler_is_named_whatever_its_clock_says(world):
    trainers = await start_trainers(world, 3, min_matchmaking_time=1.5)  # b is a second late for round 1
    trainers[1].host.clock_skew = -1.5
    await train(world, trainers, 2, lambda trainer: 3 if trainer.name == "b" else 2)
    assert summary(await diagnose(world)) == []
    await train(world, trainers, 2, lambda trainer: 3 if trainer.name == "b" else 2)
    diagnosis = await diagnose(world)
    assert summary(diagnosis) == [("warning", "straggler", ["b"])]
    assert "4 of its last 4 rounds" in text_of(diagnosis.findings[0])


@simulated
async def test_a_peer_that_froze_missed_a_round_and_differs_until_it_averages_again(world):
    a, b, c = trainers = await start_trainers(world, 3, size=1 << 15, peer_timeout=3)
    await average(trainers)
    await average(trainers)
    c.host.rate = 2e5
    controls = [trainer.step() for trainer in trainers]
    await trio.sleep(0.3)
    c.process.freeze()
    await finish(controls[:2], within=30)
    c.process.thaw()
    await trio.sleep(0.5)
    assert summary(await diagnose(world)) == [
        ("warning", "replicas_differ", ["c"]),
        ("warning", "loop_stalls", ["c"]),
        ("info", "waiting", ["a", "b"]),
        ("info", "dropped_peer", ["c"]),
    ]
    await finish([a.step(), b.step(), controls[2]], within=30)
    assert "replicas_differ" not in [kind for _, kind, _ in summary(await diagnose(world))]


@simulated
async def test_parameters_that_differ_at_one_epoch(world):
    trainers = await start_trainers(world, 4)
    for trainer, (epoch, digest) in zip(trainers, [(7, "aa"), (7, "bb"), (7, "aa"), (8, "cc")], strict=True):
        replica = ReplicaStatus(epoch=epoch, lineage="00", digest=digest)
        trainer.rounds.history.complete = functools.partial(replace, replica=replica)
    assert summary(await diagnose(world)) == [("warning", "replicas_differ", ["b"])]


@simulated
async def test_a_mismatched_schema_names_the_minority_and_the_tensor(world):
    await start_trainers(world, 3, each={0: {"tensors": [torch.zeros(65)]}})
    diagnosis = await diagnose(world)
    assert summary(diagnosis) == [("error", "schema_mismatch", ["a"])]
    assert "tensor 0 is float32[65]" in text_of(diagnosis.findings[0])


@simulated
async def test_a_peer_with_nans_is_named(world):
    trainers = await start_trainers(world, 3, each={1: {"value": float("nan")}})
    await finish([trainer.step() for trainer in trainers], within=30)
    assert summary(await diagnose(world)) == [("error", "non_finite", ["b"])]


@simulated
async def test_a_wrong_clock_is_named_even_from_a_host_with_a_wrong_clock(world):
    peers = await start_named(world, 4)
    peers[2].host.clock_skew, (observer := world.add_host()).clock_skew = -90, 3600
    diagnosis = await diagnose(world, peers[0], host=observer)
    assert summary(diagnosis) == [("warning", "clock_skew", ["node-2"])]
    assert "node-2 is 90 s behind" in text_of(diagnosis.findings[0])


async def start_other_release(world, *initial, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("p2pavg.net.transport.handshake.__version__", "7.1")
        return await swarm.start(world, *initial, ensure_bootstrap_success=False, **options)


@simulated
async def test_an_initial_peer_of_another_release_is_named_with_both(world):
    other = await start_other_release(world)
    (finding,) = (await diagnose(world, other)).findings
    assert (finding.severity, finding.kind) == ("error", "dead_initial_peer")
    assert finding.message.endswith("runs another release")
    assert f"it runs p2pavg 7.1 (protocol 2) and this peer runs p2pavg {__version__} " in text_of(finding)


@simulated
async def test_a_seed_tells_of_peers_of_another_release_for_as_long_as_they_dial_it(world):
    (seed,) = await start_named(world, 1, **SLOW_BEAT)
    other = await start_other_release(world, seed, **SLOW_BEAT)
    await trio.sleep(2 * REFUSAL_MEMORY)
    diagnosis = await diagnose(world, seed)
    assert summary(diagnosis) == [("warning", "version_mismatch", [])]
    (line,) = diagnosis.findings[0].evidence
    assert line.startswith(f"node-0 refused {other.host.ip} ")
    assert "it runs p2pavg 7.1 (protocol 2)" in line
    other.process.kill()
    await trio.sleep(REFUSAL_MEMORY + 1)
    assert summary(await diagnose(world, seed)) == []


@pytest.mark.parametrize(
    ("restart", "replaced", "advice"),
    [
        (start_other_release, 1, "Install one release"),
        (start_other_release, 4, "Install one release"),
        (swarm.start, 1, "Its process is gone"),
    ],
)
@simulated
async def test_a_peer_whose_port_has_a_new_owner_is_not_said_to_be_frozen(world, restart, replaced, advice):
    seed, *others = await start_named(world, 1 + replaced)
    for peer in others:
        peer.process.kill()
        await restart(world, host=peer.host)
    (finding,) = (await diagnose(world, seed)).findings
    assert finding.kind == "unreachable_peer"
    assert advice in finding.advice


@simulated
async def test_descriptors_and_memory_that_keep_growing(world):
    steady, files, memory = await start_named(world, 3, **SLOW_BEAT)
    steady.host.memory += 1 << 30
    for _ in range(20):
        files.host.open_files += 5
        memory.host.memory += 20 << 20
        await trio.sleep(15)
    expected = [("warning", "descriptor_growth", ["node-1"]), ("warning", "memory_growth", ["node-2"])]
    assert summary(await diagnose(world, steady)) == expected
    files.host.max_descriptors = 110
    assert summary(await diagnose(world, steady))[0] == ("error", "descriptor_growth", ["node-1"])


@pytest.mark.parametrize(
    ("series", "grows"),
    [
        ([10 * at for at in range(30)], True),
        ([10 * at + 200 * (at % 3) for at in range(30)], True),
        ([min(100 * at, 800) for at in range(30)], False),
        ([500 * (at > 20) for at in range(30)], False),
        ([100 * (at % 5) for at in range(30)], False),
        ([10 * at for at in range(8)], False),
    ],
    ids=["a leak", "a leak under noise", "warm-up", "one step up", "a sawtooth", "too early to say"],
)
def test_only_a_floor_that_keeps_rising_is_growth(series, grows):
    usage = [Usage(ago=0, descriptors=0, connections=0, memory=each) for each in series]
    assert (growth(usage, lambda each: each.memory) > 0) == grows


@simulated
async def test_a_run_bound_by_communication(world):
    trainers = await start_trainers(world, 3, size=1 << 15)
    for trainer in trainers:
        trainer.host.rate = 6e4
    await train(world, trainers, 3, lambda _: 0.5)
    assert summary(await diagnose(world)) == [("warning", "communication_bound", ["a", "b", "c"])]

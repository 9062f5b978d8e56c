"""The crawl's reach and bounds, and the peers' side of it."""

import pytest
import trio
from msgspec.structs import replace

from p2pavg.diagnose import crawl
from p2pavg.diagnose.diagnosis import Survey
from p2pavg.diagnose.monitor import Monitor
from p2pavg.diagnose.observer import open_observer
from p2pavg.errors import ConnectionLostError, RemoteError
from p2pavg.net.access.key import NO_KEY
from p2pavg.status import link_probe, reporter
from p2pavg.status.messages import AskProbe, AskStatus, AskVia, Flood
from tests.dht import swarm
from tests.diagnose.scenes import diagnose, look, peer_named, start_named, summary
from tests.sim.world import simulated


async def asker(world):
    process = await world.spawn()
    observer = await process.enter(open_observer(process.host, NO_KEY, 3.0))
    return lambda peer, question: process.run(observer.ask, [swarm.address_of(peer)], peer.id, question)


@simulated
async def test_it_reaches_everybody_beyond_one_routing_table_and_leaves_no_trace(world):
    peers = await swarm.start_island(world, 24, bucket_size=3, num_replicas=2)
    await trio.sleep(3)
    assert len(peers[0].known) < 23

    def traces():
        return [(each.known, {key: link.resets for key, link in each.dht.node.links.items()}) for each in peers]

    before, observer = traces(), world.add_host()
    diagnosis = await diagnose(world, peers[0], host=observer)
    assert diagnosis.networks[0] == tuple(peer.peer_id for peer in diagnosis.peers)
    assert {peer.peer_id for peer in diagnosis.peers} == {str(peer.id) for peer in peers}
    assert traces() == before
    assert not observer.streams
    assert not observer.listeners


@simulated
async def test_clients_and_peers_that_it_cannot_dial_answer_through_others(world):
    seed, inner = await start_named(world, 2)
    await swarm.start(world, seed, name="client", client=True)
    world.block([observer := world.add_host()], [inner.host])
    diagnosis = await diagnose(world, seed, host=observer)
    assert summary(diagnosis) == []
    assert [peer_named(diagnosis, name).via for name in ("node-0", "node-1", "client")] == [None, *[str(seed.id)] * 2]
    assert diagnosis.seconds < 1


@pytest.mark.parametrize("frozen", [[2], [0], [1, 2, 3, 5]], ids=["one", "an initial peer", "many, and a client"])
@simulated
async def test_frozen_peers_cost_one_timeout(world, frozen):
    peers = await start_named(world, 5)
    peers.append(await swarm.start(world, peers[0], name="node-5", client=True))
    for index in frozen:
        peers[index].process.freeze()
    diagnosis = await diagnose(world, peers[0], peers[4], timeout=2.0)
    assert [peer.name for peer in diagnosis.peers if not peer.reachable] == [f"node-{index}" for index in frozen]
    assert 2.0 <= diagnosis.seconds < 2.5
    assert "a frozen peer" in peer_named(diagnosis, f"node-{frozen[0]}").error


@simulated
async def test_a_watcher_turns_to_the_peers_that_it_knows_as_soon_as_its_initial_peers_have_failed(world):
    seed, _ = await start_named(world, 2)
    monitor = Monitor(Survey([swarm.address_of(seed)], timeout=30))
    await look(world, monitor)
    seed.process.kill()
    diagnosis = await look(world, monitor)
    assert peer_named(diagnosis, "node-1").reachable
    assert diagnosis.seconds < 1


@simulated
async def test_its_time_and_its_connections_are_bounded(world, monkeypatch):
    monkeypatch.setattr(crawl, "CONCURRENCY", 2)
    peers = await start_named(world, 8)
    for peer in peers[1:]:
        peer.process.freeze()
    observer, dialled = world.add_host(), []
    world.on_send = lambda *_: dialled.append(len(observer.streams))
    diagnosis = await diagnose(world, peers[0], host=observer, timeout=2.0, time_limit=3.0)
    assert diagnosis.seconds == pytest.approx(3.0)
    assert diagnosis.unvisited == 5
    assert summary(diagnosis)[-1] == ("warning", "incomplete", [])
    assert max(dialled) == 4  # a dial and a relay for each


@simulated
async def test_a_peer_that_answers_nonsense_or_for_another_is_listed_as_not_answering(world):
    seed, garbled, impostor = await start_named(world, 3)
    garbled.dht.reporter.status = lambda status=garbled.dht.reporter.status: replace(status(), wall_time=float("nan"))
    impostor.dht.reporter.status = seed.dht.reporter.status
    diagnosis = await diagnose(world, seed)
    assert "malformed message" in peer_named(diagnosis, "node-1").error
    assert peer_named(diagnosis, "node-2").error == "its answer isn't its status"


@simulated
async def test_a_peer_dials_nobody_for_a_relay_and_only_those_that_it_knows_for_a_probe(world):
    (seed, _), (stranger,), ask = await start_named(world, 2), await start_named(world, 1), await asker(world)
    with pytest.raises(RemoteError, match="knows no address of that peer"):
        await ask(seed, AskProbe(stranger.id, 1.0, download=False))
    with pytest.raises(RemoteError, match="no connection to that peer"):
        await ask(seed, AskVia(stranger.id, AskStatus()))
    assert stranger.host.bytes_sent == 0


@simulated
async def test_a_probe_is_bounded_in_bytes_seconds_and_number(world):
    (seed, other), ask = await start_named(world, 2), await asker(world)
    question = AskProbe(other.id, 1.0, download=False)
    before = seed.host.bytes_sent
    assert (await ask(seed, question)).answer.probed.up > 1e7
    assert seed.host.bytes_sent - before < link_probe.MAX_BYTES + 1e4
    with pytest.raises(ConnectionLostError):
        await ask(seed, Flood(60.0, download=True))

    async def refused():
        try:
            await ask(seed, question)
        except RemoteError:
            return True
        return False

    other.host.rate = 1e5
    began = trio.current_time()
    assert sum(await swarm.together(*(refused() for _ in range(5)))) == 5 - reporter.MAX_FLOODS
    assert trio.current_time() - began < 1


@simulated
async def test_samples_stay_few_while_they_span_ever_longer(world):
    (peer,) = await start_named(world, 1, peer_timeout=60)
    await trio.sleep(1700)
    usage = peer.dht.reporter.status().process.usage
    assert len(usage) <= reporter.MAX_SAMPLES + 1
    assert usage[0].ago > 1600


@simulated
async def test_a_peer_that_is_only_in_a_routing_table_is_reached(world):
    one, other = [await swarm.start(world, name=name) for name in ("one", "other")]
    one.dht.table.put(other.dht.node.contact)
    assert [(peer.name, peer.reachable) for peer in (await diagnose(world, one)).peers] == [
        ("one", True),
        ("other", True),
    ]

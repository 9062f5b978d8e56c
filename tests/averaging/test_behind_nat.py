"""Rounds among peers that can't be dialled."""

from dataclasses import replace

import pytest
import torch
import trio

from p2pavg import MatchmakingException
from p2pavg.dht.kademlia import open_kademlia
from p2pavg.net.address import Address
from tests.dht import swarm
from tests.sim.trainers import add_averager, average, finish, start_trainer, start_trainers
from tests.sim.world import simulated, until

SIZE = 100_000  # values


def home(world, ports):
    """Options for a trainer. None is a host that can be dialled."""
    return {"host": world.add_host(behind=ports and world.add_router(ports=ports))}


async def start_at_homes(world, *kinds, **options):
    each = {index: home(world, ports) for index, ports in enumerate(kinds)}
    trainers = await start_trainers(world, len(kinds), each, size=SIZE, **{"relay": True, **options})
    await trio.sleep(3)
    return trainers


def carried(relay):
    return relay.dht.node.routes.relay.carried


def owners(trainers):
    """Those to whom all others sent a part. Where one owns it all, that goes for everybody."""
    return "".join(each.name for each in trainers if len(each.report.bytes_sent) == len(trainers) - 1)


def coordinator(trainers):
    (name,) = {each.matchmaker.followed.member.contact.name for each in trainers}
    return name


@simulated
async def test_homes_whose_routers_keep_ports_need_the_seed_only_to_meet(world):
    a, b, c = trainers = await start_at_homes(world, "keeps", "keeps", "keeps")
    await average(trainers)
    assert [each.value for each in trainers] == [2.0] * 3
    assert owners(trainers) == "abc"
    assert not carried(world.seed_peer)
    world.seed_peer.process.kill()
    await trio.sleep(400)  # longer than a lane is kept, or a lease lasts
    await average(trainers)
    a.process.kill()
    b.fill(3)
    await average([b, c], within=20)
    assert b.value == c.value == 2.5


@pytest.mark.parametrize("fate", ["kill", "vanish"])
@simulated
async def test_a_relayed_round_survives_the_loss_of_one_of_two_relays(world, fate, caplog):
    relays = [await swarm.start(world, relay=True, name=f"relay-{at}") for at in range(2)]
    trainers = [
        await start_trainer(world, name, *relays, size=SIZE, value=value, **home(world, "random"))
        for value, name in enumerate("abc")
    ]
    for each in trainers:
        each.host.rate = 3e5
    await trio.sleep(5)
    controls = [each.step() for each in trainers]
    await until(lambda: max(map(carried, relays)) > 4 * SIZE, 5, step=0.01)
    assert not any(each.done() for each in controls)
    getattr(max(relays, key=carried).process, fate)()
    await finish(controls, within=20)
    assert [(each.value, each.report.attempts, each.report.excluded) for each in trainers] == [(1.0, 1, ())] * 3
    await average(trainers)
    assert caplog.text.count("cross the relay") == 3


@pytest.mark.parametrize(
    ("kinds", "leader", "sharing", "needs_relay"),
    [
        (("random", "random", None), "c", "c", False),
        (("keeps", "keeps", None), "c", "abc", False),
        (("random", "keeps", None), "c", "c", False),
        (("random", "keeps", "keeps"), "b", "abc", True),
    ],
)
@simulated
async def test_the_coordinator_and_the_shares_keep_off_the_relay(world, kinds, leader, sharing, needs_relay):
    trainers = await start_at_homes(world, *kinds)
    for _ in range(2):
        before = carried(world.seed_peer)
        await average(trainers)
        assert (coordinator(trainers), owners(trainers)) == (leader, sharing)
        # With a share of its own, a would move a third more.
        assert (carried(world.seed_peer) - before) / (8 * SIZE) == pytest.approx(float(needs_relay), abs=0.03)


@simulated
async def test_client_mode_behind_nat_still_neither_coordinates_nor_owns(world):
    each = {
        at: home(world, "keeps") | options for at, options in enumerate([{"client": True}, {"client_mode": True}, {}])
    }
    trainers = await start_trainers(world, 3, each, size=SIZE, relay=True)
    await average(trainers)
    assert (coordinator(trainers), owners(trainers)) == ("c", "c")


@pytest.mark.parametrize(("known_as", "listen"), [("127.0.0.1", "127.0.0.1"), ("192.168.1.2", "0.0.0.0")])
@simulated
async def test_a_seed_behind_a_forwarded_port_at_one_of_two_homes(world, known_as, listen):
    host = world.add_host(behind=(router := world.add_router()))
    router.forwarded[443] = (host, 443)
    await swarm.start(world, host=host, port=443, relay=True)
    process = await world.spawn(host)
    config = replace(world.config("a"), listen=(Address.of(listen, 7000),))
    peer = swarm.Peer(process, await process.enter(open_kademlia(config, host, [Address.of(known_as, 443)])))
    a = await add_averager(peer, "a", [torch.ones(SIZE)])
    b = await start_trainer(world, "b", Address.of(router.ip, 443), size=SIZE, value=3, **home(world, "keeps"))
    for _ in range(3):
        await average([a, b], within=8)
        assert (a.value, b.value, a.report.attempts) == (2, 2, 1)
        await trio.sleep(40)


@simulated
async def test_with_no_route_the_error_says_what_is_missing(world):
    trainers = await start_at_homes(world, "random", "random", relay=False)
    with pytest.raises(MatchmakingException, match=r"b \S+ is behind NAT: .*no hole be punched; there is no relay"):
        await average(trainers, within=31, timeout=30)


@simulated
async def test_peers_with_no_route_between_them_stop_making_a_small_group_of_their_own(world):
    a, b, c, d = trainers = await start_at_homes(
        world, "random", "random", None, None, relay=False, target_group_size=2
    )
    controls = [a.step(), b.step()]
    await trio.sleep(40)
    assert not any(each.done() for each in controls)
    await finish([*controls, c.step(), d.step()], within=10)
    assert all(len({a.id, b.id} & set(each.report.members)) == 1 for each in trainers)

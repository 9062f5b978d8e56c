"""The simulator replays exactly, and its faults are real."""

import hashlib
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from p2pavg.errors import DialError, NetworkError
from p2pavg.net.address import Address
from tests.net.harness import never
from tests.net.test_node import ECHO, start
from tests.sim.world import simulate, simulated


async def busy_network(world):
    """Return a digest of who sent how much and when, in order, while peers call each other under faults."""
    trace = hashlib.sha256()
    world.on_send = lambda stream, size: trace.update(repr((trio.current_time(), stream.host.ip, size)).encode())
    peers = [await start(world, str(index)) for index in range(5)]

    async def chatter(node):
        while True:
            try:
                await node.call(world.rng.choice(peers)[1].contact, ECHO, bytes(world.rng.randrange(99)), 2)
            except NetworkError as error:
                trace.update(str(error).encode())
            await trio.sleep(0.3)

    for process, node in peers:
        process.start_soon(chatter, node)
    frozen, killed, cut = (process for process, _ in peers[:3])
    for fault in (frozen.freeze, killed.kill, lambda: world.reset(cut.host), frozen.thaw, world.heal):
        await trio.sleep(2)
        fault()
    return trace.hexdigest()


def test_a_seed_replays_exactly_in_another_process_too():
    digest = simulate(busy_network, 1)
    assert simulate(busy_network, 2) != digest == simulate(busy_network, 1)
    program = "from tests.sim.test_world import *; print(simulate(busy_network, 1))"
    env = os.environ | {"PYTHONHASHSEED": "12345"}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2], env=env, text=True)
    assert output.strip() == digest


def test_the_seed_chooses_the_order_of_tasks():
    async def race(world):
        order = []

        async def run(index):
            order.append(index)

        async with trio.open_nursery() as nursery:
            for index in range(5):
                nursery.start_soon(run, index)
        return tuple(order)

    assert len({simulate(race, seed) for seed in range(10)}) > 5


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("fault", ["freeze", "kill"])
@simulated
async def test_a_stopped_process_takes_not_one_more_step(world, fault, seed):
    process, steps = await world.spawn(), []

    async def count(pause):
        try:
            while True:
                steps.append(pause)
                await trio.sleep(pause)
        finally:
            steps.append("cleaned up")

    async def main():
        async with trio.open_nursery() as nursery:
            for pause in (0.5, 1, 1):
                nursery.start_soon(count, pause)

    process.start_soon(main)
    await trio.sleep(2)  # we wake in the same turn as its tasks
    getattr(process, fault)()
    before = len(steps)
    await trio.sleep(10)
    assert len(steps) == before
    process.thaw()
    await trio.sleep(1)
    assert (len(steps) > before) == (fault == "freeze")


@simulated
async def test_a_frozen_process_keeps_its_port_and_a_killed_one_loses_it(world):
    (process, _), other = await start(world, "a"), world.add_host()
    address = Address.of(process.host.ip, 7000)
    process.freeze()
    stream = await other.connect(address)
    await trio.sleep(10)
    assert stream.try_receive(1) == b""
    process.kill()
    await stream.wait_readable()
    with pytest.raises(NetworkError, match="closed by the other end"):
        stream.try_receive(1)
    with pytest.raises(DialError, match="refused"):
        await other.connect(address)


@simulated
async def test_a_one_way_partition_holds_bytes_until_it_heals(world):
    one, other = world.add_host(), world.add_host()
    listener = await other.listen(Address.of(other.ip, 1))
    ours, theirs = await one.connect(Address.of(other.ip, 1)), await listener.accept()
    world.block([one], [other], both_ways=False)
    ours.try_send(b"there")
    theirs.try_send(b"back")
    await trio.sleep(10)
    assert (theirs.try_receive(9), ours.try_receive(9)) == (b"", b"back")
    world.heal()
    await theirs.wait_readable()
    assert theirs.try_receive(9) == b"there"


def test_a_scenario_fails_if_it_overruns_or_if_the_transport_survived_a_crash():
    async def crash(world):
        logging.getLogger("p2pavg.net.rpc").error("failed", exc_info=KeyError("a bug"))

    with pytest.raises(TimeoutError, match="after 5 virtual seconds"):
        simulate(never, limit=5)
    with pytest.raises(KeyError, match="a bug"):
        simulate(crash)

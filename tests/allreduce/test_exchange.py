"""Exchanges between two nodes, with no matchmaking around them."""

import tracemalloc

import pytest
import torch
import trio

from p2pavg import NoCompression, _native
from p2pavg.allreduce import contributor
from p2pavg.allreduce.butterfly import Butterfly, Scratch
from p2pavg.allreduce.carrier import Carrier
from p2pavg.allreduce.tensors.payload import Payload, make_payload
from p2pavg.allreduce.tensors.tensor_list import TensorList
from p2pavg.allreduce.transfer import Traffic
from p2pavg.matchmaking.blame import Timeouts
from p2pavg.matchmaking.messages import Member, Plan, Round, Seat
from p2pavg.net.tasks import open_tasks
from tests.dht import swarm
from tests.native.support import cpu_backend, host_pipeline
from tests.sim.world import simulated, until

MAILBOX = 5


async def exchange(nodes, butterflies, payloads, number, delay=0):
    """Stage the mean on both, and apply it. The second hears of the round after `delay`. Returns the resets."""
    seats = tuple(Seat(Member(node.contact, MAILBOX, 0.0, False), 0, 1.0, b"") for node in nodes)
    round_, staged = Round(bytes([number]) * 16, number, None, seats, Plan((1, 1), 1 << 16, 1, near=False), ()), []
    traffic = Traffic()
    exchanges = [each.exchange(round_, seat, payloads[seat], traffic) for seat, each in enumerate(butterflies)]
    async with open_tasks() as tasks:
        for each, pause in zip(exchanges, (0, delay), strict=True):
            await trio.sleep(pause)
            tasks.start_soon(each.run, lambda: staged.append(trio.current_time()))
        await until(lambda: len(staged) == 2, 5)
    for payload, each in zip(payloads, exchanges, strict=True):
        assert each.progress() == (0, [])
        payload.apply(each.mean, 1.0)
    return traffic.resets.total()


async def start(world, reducer_timeout=5):
    first = await swarm.start(world, name="a")
    nodes = [first.dht.node, (await swarm.start(world, first, name="b")).dht.node]
    return nodes, [Butterfly(node, Timeouts(5, reducer_timeout), auxiliary=False) for node in nodes]


@simulated
async def test_each_round_may_have_another_payload(world):
    nodes, butterflies = await start(world)
    with butterflies[0].listening(MAILBOX), butterflies[1].listening(MAILBOX):
        for number, size in enumerate([50_000, 70_001, 3, 50_000]):
            tensors = [torch.arange(size) + 2.0 * seat for seat in range(2)]
            await exchange(nodes, butterflies, [make_payload([each], NoCompression()) for each in tensors], number)
            assert all(torch.equal(each, torch.arange(size) + 1.0) for each in tensors)


@pytest.mark.parametrize("borrows", [False, True], ids=["the flow reads", "an answer is awaited"])
@simulated
async def test_an_owner_that_hears_of_the_round_late_keeps_its_lane_alive(world, borrows, monkeypatch):
    monkeypatch.setattr(contributor, "SMALLEST_LOAN", 0)
    monkeypatch.setattr(_native, "may_borrow", lambda pid: borrows)
    monkeypatch.setattr(Carrier, "carry", lambda *args, lend, carry=Carrier.carry: carry(*args, lend=False))
    nodes, butterflies = await start(world, reducer_timeout=1)
    with butterflies[0].listening(MAILBOX), butterflies[1].listening(MAILBOX):
        for number, delay in enumerate([3, 3, 0]):  # on a new lane, and then on a kept one
            payloads = [make_payload([torch.full([50_000], value)], NoCompression()) for value in (1.0, 3.0)]
            assert await exchange(nodes, butterflies, payloads, number, delay) == 0
            assert [each.tensors[0].unique().tolist() for each in payloads] == [[2], [2]]


def test_payloads_share_scratch_of_the_largest_ones_size():
    payloads = [make_payload([torch.zeros(10_000_000 + index % 2)], NoCompression()) for index in range(4)]
    tracemalloc.start()
    try:
        scratch, sizes = Scratch(), []
        for payload in payloads:
            assert len(scratch.lay_out(payload)) == payload.offsets[-1]
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes == [pytest.approx(sizes[0], rel=0.01)] * 4


def test_host_copies_are_kept_for_the_last_payload_alone():
    backend, scratch = cpu_backend("portable", copies=True), Scratch()
    payloads = [Payload(TensorList([torch.ones(9)]), NoCompression(), None, [backend], backend) for _ in range(3)]
    for current in payloads * 2:
        scratch.lay_out(current)
        assert current.encode(0, 1, memoryview(bytearray(36))).cast("f").tolist() == [1.0] * 9
        assert [payload for payload in payloads if payload._holders[0]._copies] == [current]


@simulated
async def test_tensors_on_a_device_are_averaged_when_the_cpu_reduces(world):
    nodes, butterflies = await start(world)
    payloads = [
        Payload(TensorList([tensor]), NoCompression(), 4096, [host_pipeline(True)], cpu_backend("portable"))
        for tensor in (torch.zeros(5000), torch.ones(5000))
    ]
    with butterflies[0].listening(MAILBOX), butterflies[1].listening(MAILBOX):
        await exchange(nodes, butterflies, payloads, 1)
    assert payloads[0].tensors[0].unique().tolist() == [0.5]
    assert payloads[0].uses_device

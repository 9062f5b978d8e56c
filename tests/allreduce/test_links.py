"""How well rounds fill simulated links, in virtual time."""

import struct
import tracemalloc

import pytest
import trio

from p2pavg.allreduce import butterfly, planner, transfer
from p2pavg.allreduce.carrier import Carrier
from p2pavg.net.transport.channel import HEADER
from p2pavg.net.transport.frames import DATA
from tests.sim import network
from tests.sim.trainers import finish, start_trainers
from tests.sim.world import simulated

SIZE = 6_000_000  # bytes
FAST, SLOW = 8e6, 1e6


async def start(world, rates, each=None, size=SIZE):
    world.latency = 0.001
    trainers = await start_trainers(world, len(rates), each, size=size // 4)
    for trainer, rate in zip(trainers, rates, strict=True):
        trainer.host.rate = rate
    return trainers


async def run_round(trainers):
    """Its duration, and the payloads that each member sent."""
    for value, trainer in enumerate(trainers):
        trainer.fill(value)
    seconds = await finish([trainer.step() for trainer in trainers], within=60)
    mean = (len(trainers) - 1) / 2
    assert all((trainer.tensors[0].numpy() == mean).all() for trainer in trainers)
    size = trainers[0].tensors[0].nbytes
    return seconds, [round(sum(trainer.report.bytes_sent.values()) / size, 1) for trainer in trainers]


@pytest.fixture(autouse=True)
def coarse_segments(monkeypatch):
    monkeypatch.setattr(network, "SEGMENT", 64 << 10)  # fewer events, so a quicker test


@pytest.fixture
def coarse_frames(monkeypatch):
    """Fewer events again, where the shares matter more than the last percent of a link."""
    monkeypatch.setattr(planner, "SMALLEST_FRAME", 64 << 10)


@simulated
async def test_a_payload_too_small_to_show_a_rate_has_a_first_rounds_lanes_only_once(world, monkeypatch):
    world.latency, lanes, count_lanes = 0.05, [], planner._lanes
    monkeypatch.setattr(planner, "_lanes", lambda *given: lanes.append(count_lanes(*given)) or lanes[-1])
    trainers = await start_trainers(world, 2, size=100_000)
    for trainer in trainers:
        trainer.host.yields_to_loss = False
    for _ in range(3):
        await run_round(trainers)
    assert lanes == [4, 1, 1]


@pytest.mark.usefixtures("coarse_frames")
@pytest.mark.parametrize("fast", [FAST, 1e9])
@simulated
async def test_a_slow_member_loses_its_share_after_one_round_and_for_good(world, fast):
    trainers = await start(world, [SLOW, fast, fast, fast])
    assert (await run_round(trainers))[1] == [1.5] * 4
    for _ in range(4):
        seconds, sent = await run_round(trainers)
        assert sent == [1.0, 1.7, 1.7, 1.7]
        assert SIZE / SLOW / seconds > 0.92


@pytest.mark.usefixtures("coarse_frames")
@simulated
async def test_a_declared_rate_counts_from_the_first_round(world):
    rates = [FAST, FAST, FAST, SLOW]
    trainers = await start(world, rates, {i: {"bandwidth": rate * 8e-6} for i, rate in enumerate(rates)})
    assert (await run_round(trainers))[1] == [1.7, 1.7, 1.7, 1.0]


@simulated
async def test_equal_links_keep_equal_shares_and_stay_full(world):
    trainers = await start(world, [SLOW] * 4)
    for _ in range(3):
        seconds, sent = await run_round(trainers)
        assert sent == [1.5] * 4
    assert 1.5 * SIZE / SLOW / seconds > 0.95


@pytest.mark.usefixtures("coarse_frames")
@simulated
async def test_shares_follow_a_link_that_recovers_and_then_slows(world):
    trainers = await start(world, [FAST, FAST, FAST, SLOW])
    await run_round(trainers)
    for rate, rounds, sent in ((FAST, 7, 1.5), (SLOW, 4, 1.0)):
        trainers[3].host.rate = rate
        history = [(await run_round(trainers))[1][3] for _ in range(rounds)]
        assert history[-1] == sent
        assert history == sorted(history, reverse=rate == SLOW)


@simulated
async def test_several_lanes_fill_a_long_link_that_one_stream_cannot(world, monkeypatch):
    monkeypatch.setattr(network, "WINDOW", 128 << 10)
    world.latency = 0.05
    trainers = await start_trainers(world, 2, size=16_000_000 // 4)
    seconds = [(await run_round(trainers))[0] for _ in range(3)][-1]
    monkeypatch.setattr(planner, "LANES_A_MEMBER", 1)
    assert (await run_round(trainers))[0] > 2 * seconds


async def start_far(world, rate):
    world.latency = 0.1
    trainers = await start_trainers(world, 3, size=12_000_000 // 4)
    for trainer in trainers:
        trainer.host.rate = rate
    await run_round(trainers)
    return trainers


@simulated
async def test_all_lanes_together_fill_a_long_link_and_keep_its_queue_short(world):
    trainers, queues = await start_far(world, 4e6), []
    world.on_send = lambda stream, _: queues.append(stream.host.busy_until["up"] - trio.current_time())
    seconds, _ = await run_round(trainers)
    assert max(queues) < 2 * world.latency
    assert 16e6 / 4e6 / (seconds - 5 * world.latency) > 0.93  # less the way of the join, plan, data, ready and verdict


@pytest.mark.usefixtures("coarse_frames")
@simulated
async def test_a_long_link_that_has_become_faster_is_filled_within_one_round(world):
    trainers = await start_far(world, 1e6)
    for trainer in trainers:
        trainer.host.rate = 10e6
    assert (await run_round(trainers))[0] < 3  # 16 at the old rate, and 2.1 at best


@simulated
async def test_a_part_that_waits_for_late_means_is_not_taken_for_silence(world):
    a, b = trainers = await start(world, [FAST] * 2, {1: {"sender_timeout": 2}}, size=3_000_000)
    for _ in range(2):
        await run_round(trainers)
    world.delays[b.host.ip, a.host.ip] = 4
    await run_round(trainers)
    assert all(trainer.report.attempts == 1 and not trainer.report.resets for trainer in trainers)


BAD_FRAMES = {
    "a loan from another host": lambda lane: lane.seal(struct.pack(">QQQ", 4096, 8, 4096), 3),
    "an empty one": lambda lane: lane.seal(b"", DATA),
    "one over the limit": lambda lane: HEADER.pack(DATA, 1 << 30),
    "a forged one": lambda lane: HEADER.pack(DATA, 1000) + bytes(1032),
}


@pytest.mark.parametrize("kind", BAD_FRAMES)
@pytest.mark.parametrize("direction", ["part", "mean"])
@simulated
async def test_a_bad_frame_costs_a_reset_and_spoils_nothing(world, kind, direction, monkeypatch):
    trainers = await start_trainers(world, 2, size=25_000)
    pending, carry = [BAD_FRAMES[kind]], Carrier.carry

    async def spoil(carrier, lane, strip, seat, *rest, lend):
        if pending and (strip == seat) == (direction == "part"):  # here each strip has its owner's number
            await lane.write(pending.pop()(lane))
        await carry(carrier, lane, strip, seat, *rest, lend=lend)

    monkeypatch.setattr(Carrier, "carry", spoil)
    await run_round(trainers)
    assert all(trainer.report.attempts == 1 and trainer.report.resets for trainer in trainers)


@simulated
async def test_a_member_that_keeps_sending_bad_frames_is_named_by_the_owner(world, monkeypatch, caplog):
    a, b = await start_trainers(world, 2, size=25_000)
    carry = Carrier.carry

    async def spoil(carrier, lane, strip, seat, *rest, lend):
        if strip == seat and carrier.link(seat).contact.peer_id == a.id:
            await lane.write(lane.seal(b"", DATA))
        await carry(carrier, lane, strip, seat, *rest, lend=lend)

    monkeypatch.setattr(Carrier, "carry", spoil)
    controls = [trainer.step(allow_retries=False) for trainer in (a, b)]
    await finish(controls, within=3)
    assert "closed 3 of its lanes in a row: it sent a frame of kind 1 and 0 bytes" in str(controls[0].exception())
    assert "Closing a lane from b (" in caplog.text
    assert (a.value, b.value) == (1, 2)


@simulated
async def test_a_round_allocates_no_more_than_its_budget(world, monkeypatch):
    budget = 1 << 20
    monkeypatch.setattr(transfer, "BUFFER_BYTES", budget)
    monkeypatch.setattr(butterfly.Scratch, "buffers", lambda _, size: bytearray(size))  # anew in each round
    monkeypatch.setattr(network, "WINDOW", 32 << 10)
    trainers = await start_trainers(world, 3, size=3_000_000 // 4)
    await run_round(trainers)
    tracemalloc.start()
    try:
        await finish([trainer.step() for trainer in trainers], within=60)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert budget / 2 < peak / len(trainers) < 1.5 * budget  # the rest is the simulator's bytes in flight

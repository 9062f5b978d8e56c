"""What only real sockets show: loans, the pump's thread, and the kernel's options."""

import itertools
import os
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from p2pavg import BlockwiseQuantization, NoCompression, _native
from p2pavg.allreduce import carrier, pumps, sealing
from p2pavg.allreduce.tensors.payload import Payload
from p2pavg.net.host.sockets import SocketStream
from p2pavg.net.transport.channel import Channel
from tests.averaging.loopback import Swarm, average
from tests.native.support import host_pipeline

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's mechanisms")
needs_loans = pytest.mark.skipif(not _native.may_borrow(os.getpid()), reason="process_vm_readv is forbidden here")


def inputs(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(size, generator=generator) for size in (1_500_000, 7, 2_000_000)]


def run_round(compression, **options):
    """The mean, which must be right, and the same on both peers."""
    tensors = [inputs(0), inputs(1)]
    with ExitStack() as stack:
        swarm = Swarm(stack)
        averagers = [
            swarm.averager(each, swarm.dht(**options), compression=compression, target_group_size=2) for each in tensors
        ]
        average(averagers)
        reports = [averager.last_round for averager in averagers]
    ours, theirs = map(torch.cat, tensors)
    assert torch.equal(ours, theirs)
    assert (ours - (torch.cat(inputs(0)) + torch.cat(inputs(1))) / 2).abs().max() < 0.1
    assert [report.attempts for report in reports] == [1, 1]
    return ours, reports


@pytest.fixture
def lent(monkeypatch):
    """For each use of a lane, whether it sent its data as loans."""
    uses, carry = [], carrier.Carrier.carry
    monkeypatch.setattr(carrier.Carrier, "carry", lambda *args, lend: uses.append(lend) or carry(*args, lend=lend))
    return uses


@needs_loans
@pytest.mark.parametrize("compression", [NoCompression(), BlockwiseQuantization()], ids=["plain", "8-bit"])
def test_loans_carry_everything_and_give_the_bits_that_tcp_gives(compression, lent):
    over_tcp, _ = run_round(compression, same_host_lanes=False)
    by_loan, reports = run_round(compression, same_host_lanes=True)
    assert torch.equal(by_loan, over_tcp)
    assert lent == [False] * 4 + [True] * 4
    assert not any(report.resets for report in reports)


@needs_loans
@pytest.mark.parametrize("answers", [[False], [True, True, False, False]], ids=["nobody", "some"])
def test_a_receiver_without_the_right_to_borrow_gets_ordinary_frames(answers, lent, monkeypatch):
    rights = itertools.cycle(answers)
    monkeypatch.setattr(_native, "may_borrow", lambda pid: next(rights))
    _, reports = run_round(NoCompression(), same_host_lanes=True)
    assert not all(lent)
    assert any(lent) == any(answers)
    assert not any(report.resets for report in reports)


@needs_loans
def test_a_right_that_is_lost_mid_round_costs_a_reset_and_no_more(monkeypatch):
    pids = [-1]  # for the first lane, a process that can't be read

    def make_sealer(lane):
        lane.stream.peer_pid = pids.pop() if pids else lane.stream.peer_pid
        return sealing.Sealer(lane)

    monkeypatch.setattr(carrier, "Sealer", make_sealer)
    _, reports = run_round(NoCompression(), same_host_lanes=True)
    assert any(report.resets for report in reports)


def test_python_touches_no_frame(monkeypatch):
    calls = set()
    for owner, name in ((Payload, "encode"), (Payload, "reduce"), (Channel, "send_bulk"), (Channel, "read_body_into")):
        spied = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, name=name, spied=spied: calls.add(name) or spied(*args))
    monkeypatch.setattr(sys, "setswitchinterval", calls.add)
    run_round(BlockwiseQuantization(), same_host_lanes=False)
    assert not calls


@pytest.mark.parametrize("reduce_device", [None, "cpu"])
def test_work_on_a_device_has_a_thread_of_its_own_and_gives_the_same_bits(reduce_device, monkeypatch):
    threads, fill = [], pumps.ThreadPump._fill_orders
    monkeypatch.setattr(pumps.ThreadPump, "_fill_orders", lambda *args: threads.append(args) or fill(*args))
    on_cpu, _ = run_round(BlockwiseQuantization(), same_host_lanes=False)
    assert not threads

    def on_device(payload, tensors, compression, chunk_bytes, backends, reducer):
        device = host_pipeline(lazy=False)
        construct(payload, tensors, compression, chunk_bytes, [device] * 3, reducer if reduce_device else device)

    construct = Payload.__init__
    monkeypatch.setattr(Payload, "__init__", on_device)
    assert torch.equal(run_round(BlockwiseQuantization(), same_host_lanes=False)[0], on_cpu)
    assert len(threads) == 2


def test_a_lane_that_is_closed_under_the_pump_is_taken_from_it_first(monkeypatch):
    pending, until = [True], carrier.Carrier.until

    async def close_a_lane(self, condition):
        for lane, use in self._carried.items():
            if lane.on_close and pending and pending.pop():
                lane.close()
                assert use.wire.ending
        await until(self, condition)

    monkeypatch.setattr(carrier.Carrier, "until", close_a_lane)
    _, reports = run_round(NoCompression(), same_host_lanes=False)
    assert any(report.resets for report in reports)


def test_an_error_on_the_pumps_thread_fails_the_step_and_leaves_the_tensors(monkeypatch):
    kernels = Payload.kernels
    monkeypatch.setattr(Payload, "kernels", lambda payload, with_tensors: kernels(payload, with_tensors=False))
    with ExitStack() as stack:
        swarm, tensors = Swarm(stack), [torch.zeros(100_000), torch.ones(100_000)]
        averagers = [swarm.averager([each], swarm.dht(same_host_lanes=False), target_group_size=2) for each in tensors]
        controls = [averager.step(wait=False, allow_retries=False, timeout=30) for averager in averagers]
        assert "tensors that aren't bound" in " ".join(str(control.exception(60)) for control in controls)
    assert [each.unique().tolist() for each in tensors] == [[0], [1]]


@pytest.fixture
def connection():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as ours,
        listener.accept()[0],
    ):
        ours.setblocking(False)
        yield ours


def test_bytes_that_a_full_receiver_refuses_count_as_unacknowledged(connection):
    stream = SocketStream(connection, "127.0.0.1")
    assert stream.unacknowledged() == 0
    written = sum(stream.try_send(bytes(1 << 20)) for _ in range(64))
    assert 0 < stream.unacknowledged() < written


@pytest.mark.parametrize("system", [b"bbr", b"reno"])
def test_only_bbr_is_replaced_and_only_while_the_path_is_short(connection, system):
    if system not in Path("/proc/sys/net/ipv4/tcp_allowed_congestion_control").read_bytes().split():
        pytest.skip(f"this kernel offers no {system.decode()}")
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, system)
    stream, names = SocketStream(connection, "127.0.0.1"), []
    for near in (True, True, False):
        stream.begin_bulk(near=near)
        names.append(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0"))
    assert names[0] == names[1] != b"bbr"
    assert (names[0] == system) == (system == b"reno")
    assert names[2] == system

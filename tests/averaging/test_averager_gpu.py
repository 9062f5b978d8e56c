"""Averagers whose tensors are on a GPU, on real sockets."""

import pytest
import torch

from p2pavg.allreduce.tensors.backends import backend_for
from tests.averaging.loopback import average, results, value
from tests.devices import NEEDS_GPU, capturing, keep_busy
from tests.native.support import CODECS, randn

pytestmark = NEEDS_GPU


@pytest.mark.parametrize("codec", CODECS, ids=lambda codec: codec.wire_name)
def test_peers_with_and_without_a_gpu_get_the_same_bits(swarm, codec):
    def tensors(seed, device):
        given = [randn(700_001, seed=seed), randn(300, 77, dtype=torch.bfloat16, seed=seed).t(), randn(3, seed=seed)]
        return [each.to(device) for each in given]

    peers = [tensors(0, "cuda"), tensors(1, "cpu"), tensors(2, "cuda")]
    mean = sum(each[0].cpu() for each in peers) / 3
    average(swarm.averagers(*peers, compression=codec))
    for own in peers:
        assert all(torch.equal(a.cpu(), b) for a, b in zip(own, peers[1], strict=True))
    assert (peers[1][0] - mean).square().mean() < 0.01


def test_a_round_and_a_download_see_writes_that_are_still_queued(swarm):
    a, b = swarm.averagers(*([torch.zeros(1 << 20, device="cuda")] for _ in range(2)))
    with torch.cuda.stream(torch.cuda.Stream()), a.get_tensors() as tensors:
        keep_busy(500_000_000)
        tensors[0].fill_(4)
    average([a, b])
    assert value(a) == value(b) == 2
    with torch.cuda.stream(torch.cuda.Stream()), a.get_tensors() as tensors:
        keep_busy(500_000_000)
        tensors[0].fill_(7)
    assert b.load_state_from_peers()[1][0].unique().tolist() == [7]


def test_rounds_leave_the_capture_of_a_cuda_graph_alone(swarm):
    averagers = swarm.averagers(*([torch.full((1 << 20,), each, device="cuda")] for each in (1.0, 3.0)))
    count, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    controls = [each.step(wait=False) for each in averagers[:1]]
    with torch.cuda.graph(graph):
        count += 1
        with torch.cuda.stream(torch.cuda.default_stream()):
            controls.append(averagers[1].step(wait=False))
        results(controls)
    graph.replay()
    assert (count.item(), value(averagers[0])) == (1, 2)


@pytest.mark.parametrize("library", ["ON", "OFF"])
def test_a_download_and_a_round_through_copies_leave_a_capture_alone(swarm, monkeypatch, request, library):
    monkeypatch.setenv("P2PAVG_CUDA", library)
    backend_for.cache_clear()
    request.addfinalizer(backend_for.cache_clear)
    a, b = swarm.averagers([torch.full((1 << 20,), 1.0, device="cuda")], [torch.full((1 << 20,), 3.0)])
    control = a.step(wait=False)
    with capturing():
        assert b.load_state_from_peers()[1][0].unique().tolist() == [1]
        results([control, b.step(wait=False)])
    assert value(a) == 2

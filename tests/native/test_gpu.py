"""What only a GPU can show. With one, the payload and codec tests run on it too; scripts/gpu-check runs them all."""

import subprocess
import sys

import pytest
import torch

from p2pavg import BlockwiseQuantization, NoCompression
from p2pavg.allreduce.tensors.payload import make_payload
from tests.devices import NEEDS_GPU, keep_busy
from tests.native.support import REFERENCE, mean_of, randn, wire_of

pytestmark = NEEDS_GPU


def test_the_self_check_passes(caplog):
    assert make_payload([torch.zeros(3, device="cuda")], NoCompression()).kernel == "cuda", caplog.text


@pytest.mark.parametrize("own_stream", [False, True])
def test_reads_wait_for_the_callers_stream(own_stream):
    x = torch.zeros(1 << 20, device="cuda")
    payload = make_payload([x], NoCompression())
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else torch.cuda.default_stream()):
        keep_busy(500_000_000)
        x.fill_(1)
        payload.mark()
    assert wire_of(payload) == torch.ones(1 << 20).numpy().tobytes()


@pytest.mark.parametrize(
    ("devices", "reduce_device"),
    [(["cpu", "cpu"], "cuda"), (["cuda", "cuda"], "cpu"), (["cpu", "cuda"], None), (["cuda", "cuda"], None)],
)
def test_any_placement_gives_the_cpus_bits(devices, reduce_device):
    tensors, codec = [randn(1000), randn(5_000_000)], BlockwiseQuantization()
    placed = [x.to(device) for x, device in zip(tensors, devices, strict=True)]
    payload, reference = make_payload(placed, codec, reduce_device=reduce_device), REFERENCE.payload(tensors, codec)
    other = wire_of(REFERENCE.payload([-x.flip(0) for x in tensors], codec))
    assert payload.kernel.startswith("cuda") == (reduce_device != "cpu")
    assert mean_of(payload, [None, other], [1, 2]) == mean_of(reference, [None, other], [1, 2])


def test_another_gpu_leaves_device_zero_alone():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    program = """
import concurrent.futures, torch, p2pavg
from p2pavg.allreduce.tensors.payload import make_payload
from p2pavg.averaging.snapshots import copy_state
torch.cuda.set_device(1)
payload = make_payload([torch.zeros(9, device="cuda:1")], p2pavg.NoCompression())
concurrent.futures.ThreadPoolExecutor().submit(payload.find_non_finite).result()
concurrent.futures.ThreadPoolExecutor().submit(copy_state, (None, payload.tensors), p2pavg.NoCompression()).result()
print(payload.kernel, torch._C._cuda_hasPrimaryContext(0), torch.cuda.current_device())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100, check=True)
    assert result.stdout.split() == ["cuda", "False", "1"]

"""What can be shown of devices without a GPU."""

import gc
import os
import subprocess
import sys
import types

import pytest
import torch

from p2pavg.optim.site import copier
from p2pavg.optim.site.tensors import ROW_VALUES, digest_in_place
from tests.optim.torchrun import ROOT


@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch has no devices that are written in Python")
def test_peers_on_a_stand_in_device_serve_others_and_no_worker_touches_it():
    """`scripts/gpu-check --stand-in` runs the others."""
    chosen = ["tests/optim/test_serving_gpu.py", "-k", "not diloco"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *chosen]
    variables = os.environ | {"P2PAVG_TEST_DEVICE": "standin"}
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, torch.int32), (torch.bfloat16, torch.int16)], ids=str)
def test_a_digest_that_is_made_in_place_sees_drift_that_a_sum_would_miss(dtype, bits):
    values = torch.randn(4 * ROW_VALUES + 6, generator=torch.Generator().manual_seed(0)).to(dtype)
    digests = [digest_in_place([values]), digest_in_place([-values]), digest_in_place([values.flip(0)])]
    for up, down in [(0, 1), (3, 10), (10, 11), (10, 10 + ROW_VALUES), (-1, 6)]:
        drifted = values.clone()
        drifted.view(bits)[up] += 1
        drifted.view(bits)[down] -= 1
        digests.append(digest_in_place([drifted]))
    assert len(set(digests)) == len(digests)
    matrix = values.view(2, -1)
    assert digest_in_place([matrix.t().contiguous().t()]) == digest_in_place([matrix]) == digests[0]


def test_pinned_memory_is_as_large_as_asked_and_lasts_as_long_as_its_views(monkeypatch):
    pinned = {}
    runtime = types.SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: pinned.update({address: size}), cudaHostUnregister=pinned.pop
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", lambda status: None)
    assert copier.pinned_empty(0, torch.float32).shape == (0,)
    view = copier.pinned_empty(1025, torch.float32)[1:].detach()
    gc.collect()
    assert pinned == {view.data_ptr() - 4: 4100}
    assert view.fill_(1).sum() == 1024
    del view
    assert not pinned

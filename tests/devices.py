"""Where the tests of training put their models, the marks of those that need a device, and what they watch on it.

`P2PAVG_TEST_DEVICE=standin` gives them the device of stand_in.py in place of a GPU.
"""

import contextlib
import gc
import os
import warnings

import pytest
import torch

from tests import stand_in
from tests.stand_in import Meter

_NAME = os.environ.get("P2PAVG_TEST_DEVICE", "cpu")  # scripts/gpu-check sets it
if IS_STAND_IN := _NAME == stand_in.NAME:
    stand_in.install()
DEVICE = torch.device(_NAME)
GPU = DEVICE if IS_STAND_IN else torch.device("cuda")

on_cuda = pytest.mark.skipif(IS_STAND_IN or not torch.cuda.is_available(), reason="needs a CUDA device")
NEEDS_GPU = [pytest.mark.gpu, on_cuda]
NEEDS_DEVICE = [pytest.mark.gpu] if IS_STAND_IN else NEEDS_GPU


def keep_busy(cycles=20_000_000):
    """Holds the current stream for about 10 ms, so that the host runs ahead of it, as it does with a large model."""
    torch.cuda._sleep(cycles)


@contextlib.contextmanager
def refusing_to_wait():
    if IS_STAND_IN:
        before = Meter.waits
        yield
        assert Meter.waits == before
        return
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def capturing():
    """In CUDA's strictest mode, where most waits of any thread break the capture."""
    if IS_STAND_IN:
        before = Meter.strays
        yield
        assert Meter.strays == before
        return
    gc.collect()  # earlier tests' objects, whose own CUDA calls would break it
    count, graph = torch.zeros(1, device=GPU), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="global"):
        count += 1
        yield
        count += 1
    graph.replay()
    assert count.item() == 2


def peak_bytes(action):
    """The most that it adds to the device's memory."""
    if IS_STAND_IN:
        Meter.peak = before = Meter.allocated
        action()
        return Meter.peak - before
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    action()
    return torch.cuda.max_memory_allocated() - before

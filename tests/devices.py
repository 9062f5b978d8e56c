"""Where the tests of training put their models, and the marks of the tests that only a GPU can run."""

import os

import pytest
import torch

DEVICE = torch.device(os.environ.get("P2PAVG_TEST_DEVICE", "cpu"))  # scripts/gpu-check sets it to cuda
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def keep_busy(cycles=20_000_000):
    """Holds the current stream for about 10 ms, so that the host runs ahead of it, as it does with a large model."""
    torch.cuda._sleep(cycles)

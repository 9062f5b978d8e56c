"""A member's part that comes to the flow in wire form."""

import tracemalloc

import pytest
import torch

from p2pavg import Blockwise4BitQuantization, _native
from p2pavg.allreduce.tensors.payload import make_payload


def test_it_gives_the_mean_that_its_tensors_would_and_is_not_copied():
    payload = make_payload(
        [torch.randn(400_000, generator=torch.Generator().manual_seed(0))], Blockwise4BitQuantization()
    )
    chunks, size = len(payload.offsets) - 1, payload.offsets[-1]
    own, other, expected, mean = (memoryview(bytearray(size)) for _ in range(4))
    payload.encode(0, chunks, own)
    payload.reduce(0, chunks, [other, None], [1, 3], expected)
    tracemalloc.start()
    kernels, peak = _native.Kernels(own, payload._reducer), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    kernels.reduce(0, chunks, [other, None], [1, 3], mean)
    assert (mean == expected, peak < size) == (True, True)
    with pytest.raises(ValueError, match="another size"):
        _native.Kernels(own[1:], payload._reducer)

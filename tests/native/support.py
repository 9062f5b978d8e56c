"""The backends that the payload and codec tests run on, and short ways to drive a payload."""

import functools
from dataclasses import dataclass

import pytest
import torch

import p2pavg
from p2pavg import _native
from p2pavg.allreduce.tensors.backends import CPU, Backend, open_cuda_pipeline
from p2pavg.allreduce.tensors.payload import Payload
from p2pavg.allreduce.tensors.tensor_list import TensorList

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
CODECS = [
    p2pavg.NoCompression(),
    p2pavg.Float16Compression(),
    p2pavg.BFloat16Compression(),
    p2pavg.ScaledFloat16Compression(),
    p2pavg.Uniform8BitQuantization(),
    p2pavg.Quantile8BitQuantization(),
    p2pavg.BlockwiseQuantization(),
    p2pavg.Blockwise4BitQuantization(),
]


@dataclass
class Placement:
    """Deals the tensors out to `holders` in turn, and reduces on the last of them."""

    holders: list[Backend]
    device: torch.device = CPU

    def payload(self, tensors, compression=CODECS[0], chunk_bytes=None):
        backends = [self.holders[index % len(self.holders)] for index in range(len(tensors))]
        return Payload(TensorList(tensors), compression, chunk_bytes, backends, self.holders[-1])


def cpu_backend(variant, copies=False):
    return Backend(variant, _native.CpuEngine(variant), CPU, copies)


def host_pipeline(lazy):
    """The CUDA pipeline on threads, with batches so small that every test goes round its ring."""
    return Backend("host pipeline", _native.host_pipeline(lazy, batch_bytes=1 << 14), CPU)


class OnGpu(Placement):
    """Opens the GPU on first use. It skips the self-check, whose fallback would hide a failure."""

    def __init__(self, copies):
        self.copies, self.device = copies, torch.device("cuda", max(torch.cuda.device_count() - 1, 0))

    @functools.cached_property
    def holders(self):
        engine = _native.CpuEngine("portable") if self.copies else open_cuda_pipeline(self.device)
        return [Backend("cuda", engine, self.device, self.copies)]


REFERENCE = Placement([cpu_backend("portable")])
BACKENDS = [
    *(pytest.param(Placement([cpu_backend(variant)]), id=variant) for variant in _native.CpuEngine.variants()),
    pytest.param(Placement([cpu_backend("portable", copies=True)]), id="copies"),
    pytest.param(Placement([host_pipeline(lazy=False)]), id="pipeline"),
    pytest.param(Placement([host_pipeline(lazy=True)]), id="lazy-pipeline"),
]
if torch.cuda.is_available():
    BACKENDS += [
        pytest.param(OnGpu(copies=False), id="cuda", marks=pytest.mark.gpu),
        pytest.param(OnGpu(copies=True), id="cuda-copies", marks=pytest.mark.gpu),
    ]


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


def wire_of(payload):
    return bytes(payload.encode(0, len(payload.offsets) - 1, memoryview(bytearray(payload.offsets[-1]))))


def mean_of(payload, wires, weights):
    out = memoryview(bytearray(payload.offsets[-1]))
    payload.reduce(0, len(payload.offsets) - 1, [w if w is None else memoryview(w) for w in wires], weights, out)
    return out


def average(on, members, weights, compression=CODECS[0]):
    """What the first member's tensors become."""
    own = [tensor.to(on.device, copy=True) for tensor in members[0]]
    payload = on.payload(own, compression)
    others = [wire_of(on.payload([x.to(on.device) for x in tensors], compression)) for tensors in members[1:]]
    payload.apply(mean_of(payload, [None, *others], weights), 1)
    return [tensor.cpu() for tensor in own]


def same_bits(these, those):
    def bits(tensor):
        return tensor.detach().cpu().view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])

    return all(torch.equal(bits(a), bits(b)) for a, b in zip(these, those, strict=True))

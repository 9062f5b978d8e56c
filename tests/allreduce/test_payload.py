"""The contract that every backend keeps: the same bits, and the tensors updated in place."""

import math
import random
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from p2pavg import BlockwiseQuantization, Float16Compression, NoCompression, PerTensorCompression
from p2pavg.allreduce.tensors.payload import TensorSpec, make_payload
from tests.native.support import BACKENDS, CODECS, DTYPES, REFERENCE, average, mean_of, randn, same_bits, wire_of

everywhere = pytest.mark.parametrize("on", BACKENDS)


def odd_tensors(seed, device="cpu"):
    def base(*shape, dtype=torch.float32):
        return randn(*shape, dtype=dtype, seed=seed).to(device)

    return [
        base(),
        base(0, 3),
        base(7, dtype=torch.float16),
        base(50, 70).t(),
        base(3000, dtype=torch.float64)[5::2],
        base(4, 9, 5, 7, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last),
        base(6, 8, 10, 12)[1:, ::3, 2:9].permute(2, 0, 3, 1),
        base(2049),
        base(40, 40, dtype=torch.float16).diagonal(),
    ]


@everywhere
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_mean_is_the_weighted_mean(on, dtype):
    inputs, weights = [randn(5000, dtype=dtype, seed=seed) for seed in range(4)], [0.3, 1.0, 7.0, 2.5]
    exact = sum(x.double() * w for x, w in zip(inputs, weights, strict=True)) / sum(weights)
    [result] = average(on, [[x] for x in inputs], weights)
    assert (result.double() - exact).abs().max() <= 2 * torch.finfo(dtype).eps * exact.abs().max()


@everywhere
def test_small_integers_give_the_correctly_rounded_mean(on):
    inputs = [(randn(999, seed=seed) * 100).round() for seed in range(3)]
    [result] = average(on, [[x] for x in inputs], [1, 2, 4])
    assert torch.equal(result, (inputs[0] + 2 * inputs[1] + 4 * inputs[2]) / 7)


@everywhere
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weights", [[0.1], [0.1] * 3, [1e308] * 5, [5e-324, 1e-320], [1e-300, 1e300, 1]])
def test_values_that_all_agree_on_come_back_exactly(on, dtype, weights):
    info = torch.finfo(dtype)
    edges = torch.tensor([info.max, -info.max, info.tiny, info.tiny * info.eps, 0.0, -0.0], dtype=dtype)
    x = torch.cat([edges, randn(100, dtype=dtype)])
    assert same_bits(average(on, [[x]] * len(weights), weights), [x])


@everywhere
@pytest.mark.parametrize("codec", CODECS)
def test_bits_depend_on_neither_backend_owner_batching_nor_strides(on, codec):
    members = [odd_tensors(seed) for seed in range(3)]
    dense = [REFERENCE.payload([x.contiguous() for x in tensors], codec) for tensors in members]
    wires, weights = [wire_of(payload) for payload in dense], [1.5, 0.25, 3]
    expected = mean_of(dense[0], wires, weights)
    for owner in range(3):
        tensors = odd_tensors(owner, on.device)
        payload = on.payload(tensors, codec, chunk_bytes=1001 + owner)
        assert wire_of(payload) == wires[owner]
        out = memoryview(bytearray(len(expected) + 1))[1:]
        for lo, hi in pairwise([*range(0, len(payload.offsets) - 1, owner + 1), len(payload.offsets) - 1]):
            piece = slice(payload.offsets[lo], payload.offsets[hi])
            parts = [None if member == owner else memoryview(wires[member])[piece] for member in range(3)]
            payload.reduce(lo, hi, parts, weights, out[piece])
        assert out == expected
        alpha = [1, 0.3, 1.5][owner]
        payload.apply(out, alpha)
        contiguous = [x.contiguous() for x in members[owner]]
        REFERENCE.payload(contiguous, codec).apply(out, alpha)
        assert same_bits(tensors, contiguous)


@everywhere
def test_apply_moves_leaves_in_place_and_spares_the_gaps(on):
    base = torch.ones(6, 10, device=on.device)
    leaf = torch.nn.Parameter(torch.ones(5, device=on.device))
    mean = wire_of(REFERENCE.payload([torch.full((6, 5), 5.0), torch.full((5,), 9.0)]))
    on.payload([base[:, ::2], leaf]).apply(memoryview(mean), 0.25)
    assert base.tolist() == [[2.0, 1.0] * 5] * 6
    assert leaf.tolist() == [3.0] * 5


@everywhere
def test_apply_does_not_overflow_between_opposite_extremes(on):
    x = torch.tensor([3e38, -3e38], device=on.device)
    on.payload([x]).apply(memoryview(wire_of(REFERENCE.payload([-x.cpu()]))), 0.5)
    assert x.tolist() == [0, 0]


SHARING = {
    "twice": lambda x: [x, x],
    "transposed": lambda x: [x.t(), x],
    "views then the whole": lambda x: [x[0], x[3:, 5], x],
    "overlapping rows": lambda x: [x[:40], x[20:], x[30:50]],
    "separate columns": lambda x: list(x.chunk(4, dim=1)),
    "overlapping columns": lambda x: [x[:, :30], x[:, 20:], x[:, 20:]],
    "lattices": lambda x: [x[::2, ::3], x[::3, ::2], x[1]],
}


@everywhere
@pytest.mark.parametrize("views", SHARING.values(), ids=SHARING)
@pytest.mark.parametrize("alpha", [1, 0.5])
def test_shared_memory_is_updated_once(on, views, alpha):
    x, mean = randn(60, 48, seed=1), randn(60, 48, seed=2)
    expected = x.clone()
    for target, value in zip(views(expected), views(mean if alpha == 1 else x + alpha * (mean - x)), strict=True):
        target.copy_(value)
    x = x.to(on.device)
    on.payload(views(x)).apply(memoryview(wire_of(REFERENCE.payload(views(mean)))), alpha)
    assert same_bits([x], [expected])


def random_view(base, rng):
    view = base.view(rng.choice([(6, 8, 10), (48, 10), (6, 80), (480,)]))
    starts = [rng.randrange(size) for size in view.shape]
    cuts = [slice(i, rng.randint(i + 1, size), rng.randint(1, 3)) for i, size in zip(starts, view.shape, strict=True)]
    return view[tuple(rng.choice([cut, slice(None)]) for cut in cuts)].permute(rng.sample(range(view.ndim), view.ndim))


def test_any_views_of_one_storage_update_it_once():
    for seed in range(500):
        rng, x, expected = random.Random(seed), torch.zeros(480), torch.zeros(480)
        views = [random_view(x, rng) for _ in range(4)]
        for view in views:
            expected.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(1)
        mean = wire_of(REFERENCE.payload([torch.full(view.shape, 4.0) for view in views]))
        REFERENCE.payload(views).apply(memoryview(mean), 0.25)
        assert torch.equal(x, expected), f"seed {seed}"


@everywhere
@pytest.mark.parametrize("views", SHARING.values(), ids=SHARING)
def test_replicas_agree_on_shared_memory_under_a_lossy_codec(on, views):
    mean = memoryview(wire_of(REFERENCE.payload(views(randn(60, 48)), BlockwiseQuantization())))
    here, there = torch.zeros(60, 48, device=on.device), torch.zeros(60, 48)
    on.payload(views(here), BlockwiseQuantization()).apply(mean, 1)
    REFERENCE.payload(views(there), BlockwiseQuantization()).apply(mean, 1)
    assert same_bits([here], [there])


@everywhere
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_finds_the_first_non_finite_tensor(on, value):
    tensors = odd_tensors(0, on.device)
    tensors[7][0] = torch.finfo(torch.float32).max
    payload = on.payload(tensors)
    assert payload.find_non_finite() is None
    for index in [8, 7, 6, 5, 4, 3, 2, 0]:
        tensors[index][(-1,) * tensors[index].ndim] = value
        payload.open()
        assert payload.find_non_finite() == index


@everywhere
def test_open_follows_replaced_data(on):
    leaf = torch.nn.Parameter(torch.zeros(4, 3, device=on.device))
    payload = on.payload([leaf])
    leaf.data = torch.arange(12.0, device=on.device).reshape(3, 4).t()
    payload.open()
    assert wire_of(payload) == leaf.detach().cpu().contiguous().numpy().tobytes()


@everywhere
def test_threads_can_share_a_payload(on):
    payload = on.payload([randn(400_000).to(on.device)], BlockwiseQuantization(), chunk_bytes=50_000)
    other = memoryview(wire_of(REFERENCE.payload([randn(400_000, seed=1)], BlockwiseQuantization())))
    out = memoryview(bytearray(len(other)))

    def reduce(chunk):
        piece = slice(*payload.offsets[chunk : chunk + 2])
        payload.open()
        payload.reduce(chunk, chunk + 1, [other[piece], None, other[piece]], [1, 2, 3], out[piece])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(reduce, range(len(payload.offsets) - 1)))
    assert out == mean_of(payload, [other, None, other], [1, 2, 3])


@pytest.mark.parametrize("chunk_bytes", [None, 1, 7, 100, 3000, 1 << 40])
def test_chunks_tile_the_wire_and_keep_their_size(chunk_bytes):
    tensors = odd_tensors(0)
    codecs = PerTensorCompression([CODECS[i % len(CODECS)] for i in range(len(tensors))])
    payload = make_payload(tensors, codecs, chunk_bytes=chunk_bytes)
    sizes = [end - start for start, end in pairwise(payload.offsets)]
    assert 0 < min(sizes) <= max(sizes) <= max(payload.chunk_bytes, 2064)
    pieces = [bytes(payload.encode(i, i + 1, memoryview(bytearray(size)))) for i, size in enumerate(sizes)]
    assert b"".join(pieces) == wire_of(payload)


def test_default_chunks_grow_with_the_payload():
    chunks = [make_payload([torch.empty(size)], NoCompression()).chunk_bytes for size in (100, 1 << 18, 1 << 26)]
    assert chunks == [64, 4096, 32768]


def test_small_tensors_share_chunks():
    payload = make_payload([torch.zeros(2) for _ in range(100)], NoCompression(), chunk_bytes=400)
    assert list(payload.offsets) == [0, 400, 800]


@pytest.mark.parametrize("tensors", [[], [torch.empty(0), torch.empty(2, 0)]])
def test_a_payload_may_have_no_values(tensors):
    payload = make_payload(tensors, BlockwiseQuantization())
    assert list(payload.offsets) == [0]
    assert payload.find_non_finite() is None
    assert mean_of(payload, [None], [1]) == wire_of(payload) == b""
    payload.apply(memoryview(b""), 1)


def test_specs_name_shape_dtype_and_codec():
    payload = make_payload([torch.zeros(2, 3), torch.zeros((), dtype=torch.bfloat16)], Float16Compression())
    assert payload.specs == (
        TensorSpec((2, 3), "float32", "Float16Compression"),
        TensorSpec((), "bfloat16", "Float16Compression"),
    )


def test_a_payload_keeps_the_storage_that_it_opened_alive():
    x = torch.zeros(1 << 20)
    payload = make_payload([torch.ones(3), x], NoCompression(), chunk_bytes=12)
    x[0] = 5
    x.data = torch.ones(1)
    assert payload.encode(1, 3, memoryview(bytearray(24))).cast("f").tolist() == [5, 0, 0, 0, 0, 0]


def test_flushing_denormals_changes_nothing():
    inputs = [[torch.full((100,), value)] for value in (1e-40, 3e-40)]
    expected = average(REFERENCE, inputs, [1, 1], BlockwiseQuantization())
    torch.set_flush_denormal(True)
    try:
        result = average(REFERENCE, inputs, [1, 1], BlockwiseQuantization())
    finally:
        torch.set_flush_denormal(False)
    assert same_bits(result, expected)
    assert result[0][0] > 1e-40


def test_kernels_release_the_gil():
    payload = make_payload([torch.zeros(1 << 20)], NoCompression())
    go, ran = threading.Event(), []
    thread = threading.Thread(target=lambda: go.wait() and ran.append(True))
    thread.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # now the other thread runs only if a call lets it
    try:
        go.set()
        assert any(payload.find_non_finite() or ran for _ in range(20_000))
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_the_interpreter_exits_while_a_daemon_thread_is_in_a_kernel():
    program = """
import threading, numpy
from p2pavg._native import Bound, CpuEngine, Format, Layout
layout = Layout([(1 << 17, Format.FLOAT32, Format.FLOAT32)], 0)
bound, started = Bound(CpuEngine("portable"), layout, [numpy.zeros(1 << 17, "f")]), threading.Event()
def spin():
    for _ in range(10**6):
        bound.find_non_finite()
        started.set()
threading.Thread(target=spin, daemon=True).start()
started.wait()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60, check=False)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_strided_tensor_is_never_copied_whole():
    def peak_kib():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    x, wire = torch.ones(4096, 4096)[:, 1:], memoryview(bytearray(b"\1") * (4096 * 4095 * 4))
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = peak_kib()
    payload = make_payload([x], NoCompression())
    chunks = len(payload.offsets) - 1
    payload.reduce(0, chunks, [None, payload.encode(0, chunks, wire)], [1, 1], wire)
    payload.apply(wire, 0.5)
    assert payload.find_non_finite() is None
    assert peak_kib() - before < 8 << 10

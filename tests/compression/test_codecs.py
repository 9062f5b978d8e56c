"""Each codec against the bounds of docs/reference/compression.md and the formats of compression/codecs.py."""

import json
import random
from pathlib import Path

import numpy
import pytest
import torch

import p2pavg
from tests.native.support import BACKENDS, CODECS, DTYPES, REFERENCE, average, mean_of, randn, same_bits, wire_of

NONE, FP16, BF16, SCALED, UNIFORM, QUANTILE, BLOCKWISE, FOUR_BITS = CODECS
BLOCK = 1024
GROUP = 32

everywhere = pytest.mark.parametrize("on", BACKENDS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_codec = pytest.mark.parametrize("codec", CODECS, ids=repr)


def decode(wire, like, codec, on=REFERENCE):
    result = torch.empty_like(like, device=on.device)
    on.payload([result], codec).apply(memoryview(wire), 1)
    return result.cpu()


def round_trip(x, codec, on=REFERENCE):
    return decode(wire_of(on.payload([x.to(on.device)], codec)), x, codec, on)


def hard_blocks(dtype):
    """One block a row."""
    info, noise = torch.finfo(dtype), randn(BLOCK, dtype=torch.float64)
    unit = noise / noise.abs().max()
    rows = [
        *(unit * scale for scale in (1, info.max, info.max**0.5, info.tiny**0.5, info.tiny, 99 * info.tiny * info.eps)),
        *(torch.full_like(noise, value) for value in (0, 0.1, -7, info.max, -info.max, info.tiny * info.eps)),
        unit.sign() * info.max,
        unit.abs() * info.max,
        1000 + noise,
        noise**5,
        noise.relu(),
        torch.where(unit.abs() == 1, info.max, noise),
        unit * torch.logspace(0, -20, BLOCK, base=2),
    ]
    return torch.stack(rows).to(dtype)


def error_bound(codec, x):
    """For blocks as rows of float64. Halves keep the widths finite."""
    lo, hi, peak = x.amin(1, keepdim=True), x.amax(1, keepdim=True), x.abs().amax(1, keepdim=True)
    half_width, offset = hi / 2 - lo / 2, torch.zeros_like(lo).clamp(lo, hi)
    group_peak = x.abs().unflatten(1, (-1, GROUP)).amax(2).repeat_interleave(GROUP, 1)
    return {
        SCALED: (x - offset).abs() * (2**-11 + 2**-24) + half_width * 2**-38,
        UNIFORM: half_width / 255,
        QUANTILE: half_width / 17,
        BLOCKWISE: x.abs().sqrt() * peak.sqrt() / 127 + peak / 254**2,
        FOUR_BITS: group_peak.maximum(peak / 2**16) / 13,
    }[codec]


@each_dtype
@pytest.mark.parametrize("codec", [SCALED, UNIFORM, QUANTILE, BLOCKWISE, FOUR_BITS], ids=repr)
def test_block_codecs_keep_their_error_bounds(dtype, codec):
    x = hard_blocks(dtype)
    result, exact, info = round_trip(x, codec).double(), x.double(), torch.finfo(dtype)
    arithmetic = exact.abs().amax(1, keepdim=True) * (4 * min(info.eps, 2**-23))
    rounding = result.abs() * (info.eps / 2) + 2 * info.tiny * info.eps
    assert ((result - exact).abs() <= error_bound(codec, exact) + arithmetic + rounding).all()


@each_dtype
@pytest.mark.parametrize("codec", [SCALED, UNIFORM, QUANTILE, BLOCKWISE, FOUR_BITS], ids=repr)
def test_block_codecs_keep_constants(dtype, codec):
    constants = hard_blocks(dtype)[6:12]
    assert torch.equal(round_trip(constants, codec), constants)


@pytest.mark.parametrize("codec", [FP16, BF16, SCALED, BLOCKWISE, FOUR_BITS], ids=repr)
def test_zeros_stay_zero(codec):
    x = randn(5000)
    x[::3] = 0
    assert not round_trip(x, codec)[::3].any()


@everywhere
@each_dtype
@each_codec
def test_extreme_values_stay_finite_and_give_the_same_bits_everywhere(on, dtype, codec):
    x = hard_blocks(dtype)
    members = [[x], [x], [x.flip(0)], [-x.roll(1, 0)], [x], [x.roll(1, 1)]]
    for count in (2, 6):
        weights = [0.1, 0.7, 0.3, 0.9, 1e-3, 0.2][:count]
        result = average(on, members[:count], weights, codec)
        assert result[0].isfinite().all()
        assert same_bits(result, average(REFERENCE, members[:count], weights, codec))


@each_dtype
@each_codec
def test_the_mean_is_of_the_decoded_parts(dtype, codec):
    inputs, weights = [randn(3000, dtype=dtype, seed=seed) + seed for seed in range(5)], [3, 1, 4, 1, 5]
    exact = sum(round_trip(x, codec).double() * w for x, w in zip(inputs, weights, strict=True)) / sum(weights)
    [result] = average(REFERENCE, [[x] for x in inputs], weights, codec)
    one_encoding = (round_trip(exact.to(dtype), codec).double() - exact).square().mean()
    assert (result.double() - exact).square().mean() <= 1.5 * one_encoding + (3 * torch.finfo(dtype).eps) ** 2


@pytest.mark.parametrize(
    ("codec", "limit", "bits"),
    [
        (FP16, 5e-8, 16),
        (SCALED, 5e-8, 16.0625),
        (BF16, 3e-6, 16),
        (UNIFORM, 7e-5, 8.0625),
        (QUANTILE, 4e-4, 8.5),
        (BLOCKWISE, 7e-5, 8.03125),
        (FOUR_BITS, 1e-2, 4.28125),
    ],
    ids=repr,
)
def test_error_and_size_on_normal_data(codec, limit, bits):
    x = randn(1 << 19)
    assert 0 < (round_trip(x, codec) - x).square().mean() < limit
    assert 8 * len(wire_of(REFERENCE.payload([x], codec))) / x.numel() == bits


@everywhere
@pytest.mark.parametrize(("codec", "narrow"), [(FP16, torch.float16), (BF16, torch.bfloat16)], ids=repr)
def test_16_bit_codecs_clamp_and_round_as_torch_does(on, codec, narrow):
    every = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(narrow).double()
    every = every[every.isfinite()].sort().values
    ties = ((every[1:] + every[:-1]) / 2).float()
    x = torch.cat(
        [every.float(), ties, ties.nextafter(ties * 0), ties.nextafter(ties * 2), torch.tensor([3.4e38, -3.4e38])]
    )
    limit = torch.finfo(narrow).max
    assert same_bits([round_trip(x, codec, on)], [x.clamp(-limit, limit).to(narrow).float()])


def test_bfloat16_does_not_round_an_fp16_tensor_to_infinity():
    assert round_trip(torch.tensor([65504, -65504], dtype=torch.float16), BF16).tolist() == [65280, -65280]


def test_scaling_keeps_what_plain_fp16_loses():
    for x in (randn(BLOCK) * 1e-10, randn(BLOCK) * 1e10, 1000 + randn(BLOCK) / 100):
        assert (round_trip(x, SCALED) - x).abs().max() < 0.01 * x.std()
        assert (round_trip(x, FP16) - x).abs().max() > x.std()


def test_quantile_levels_are_used_about_equally():
    x = randn(64 * BLOCK).exp()
    codes = numpy.frombuffer(wire_of(REFERENCE.payload([x], QUANTILE)), numpy.uint8).reshape(64, -1)[:, 64:]
    shares = numpy.bincount(codes.ravel() // 17)[:15] / x.numel()
    assert 0.6 / 15 < shares.min() <= shares.max() < 1.4 / 15
    assert (round_trip(x, QUANTILE) - x).abs().median() < (round_trip(x, UNIFORM) - x).abs().median() / 4


def test_an_outlier_costs_blockwise_little():
    x = randn(2 * BLOCK)
    x[0] = 1000
    error = (round_trip(x, BLOCKWISE) - x).abs()
    assert error[:BLOCK].mean() < (round_trip(x, UNIFORM) - x).abs()[:BLOCK].mean() / 5
    assert error[BLOCK:].max() < 0.04


def test_an_outlier_costs_4_bits_only_its_group():
    x = randn(BLOCK)
    x[0] = 10_000
    assert (round_trip(x, FOUR_BITS) - x)[GROUP:].square().mean() < 0.012


def test_4_bits_favour_no_sign_and_no_size():
    x = randn(1 << 18)
    result = round_trip(x, FOUR_BITS)
    assert torch.equal(round_trip(-x, FOUR_BITS), -result)
    assert abs(result @ x / (x @ x) - 1) < 1e-3


def decode_as_documented(codec, header, body):
    if codec is SCALED:
        lo, hi = header
        offset = numpy.clip(0, lo, hi)
        exponent = numpy.floor(numpy.log2(max(hi - offset, offset - lo)))
        return numpy.clip(offset + body.view("<f2") * 2.0 ** (exponent - 14), lo, hi)
    if codec is BLOCKWISE:
        level = body.view("i1") / 127
        return level * abs(level) * header[0]
    return numpy.interp(body, numpy.linspace(0, 255, len(header)), header)


@pytest.mark.parametrize(("codec", "fields"), [(SCALED, 2), (UNIFORM, 2), (QUANTILE, 16), (BLOCKWISE, 1)], ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shift", [0, 10])
def test_the_documented_format_is_enough_to_decode(codec, fields, dtype, shift):
    x = randn(BLOCK + 100, dtype=dtype) + shift
    wire, width = numpy.frombuffer(wire_of(REFERENCE.payload([x], codec)), numpy.uint8), x.element_size()
    blocks = numpy.split(wire, [fields * width + BLOCK * (2 if codec is SCALED else 1)])
    values = [
        decode_as_documented(codec, block[: fields * width].view(f"<f{width}").astype(float), block[fields * width :])
        for block in blocks
    ]
    numpy.testing.assert_allclose(numpy.concatenate(values), round_trip(x, codec), atol=1e-5)


@everywhere
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("count", [1, 2, 31, 32, 33, 1023, 1024, 1025, 2 * BLOCK + 99])
def test_the_documented_4_bit_format_is_enough_to_decode(on, dtype, count):
    x = randn(count, dtype=dtype) * torch.logspace(0, -7, count, dtype=dtype)
    wire, values = numpy.frombuffer(wire_of(on.payload([x.to(on.device)], FOUR_BITS)), numpy.uint8), []
    for size in map(len, x.split(BLOCK)):
        ends = numpy.cumsum([x.element_size(), -(-size // GROUP), -(-size // 2)])
        peak, scales, pairs, wire = numpy.split(wire, ends)
        fractions = 2.0 ** -(scales // 16).astype(int) * (1 - scales % 16 / 32)
        codes = (numpy.stack([pairs & 15, pairs >> 4], 1).ravel().astype(int) ^ 8) - 8
        assert not codes[size:].any()
        values += [*peak.view(f"<f{len(peak)}") * fractions.repeat(GROUP)[:size] * codes[:size] / 7]
    assert not len(wire)
    numpy.testing.assert_allclose(values, round_trip(x, FOUR_BITS, on), rtol=1e-6)


@everywhere
@each_dtype
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_4_bits_hide_no_bad_number_and_keep_it_to_its_block(on, dtype, bad):
    x = randn(2 * BLOCK, dtype=dtype)
    x[100] = bad
    assert on.payload([x.to(on.device)], FOUR_BITS).find_non_finite() == 0
    result = round_trip(x, FOUR_BITS, on)
    assert not result[100].isfinite()
    assert torch.equal(result[BLOCK:], round_trip(x[BLOCK:], FOUR_BITS))


@everywhere
@pytest.mark.parametrize("name", ["wire_v1.json", "wire_4bit_v1.json"])
def test_the_wire_format_has_not_changed(on, name):
    """A change here needs a new protocol version, because old and new peers would decode different values."""
    fixture = json.loads(Path(__file__).with_name(name).read_text())
    for case in fixture["cases"]:
        x = torch.tensor(fixture["values"], dtype=getattr(torch, case["dtype"]))
        payload = on.payload([x.to(on.device)], getattr(p2pavg, case["codec"])())
        assert wire_of(payload).hex() == case["wire"]
        assert round_trip(x, getattr(p2pavg, case["codec"])(), on).tolist() == case["decoded"]


@everywhere
@each_dtype
@each_codec
def test_arbitrary_bytes_touch_nothing_but_their_targets(on, dtype, codec):
    memory = torch.full((3, BLOCK + 7), 5, dtype=dtype, device=on.device)
    payload = on.payload([memory[1]], codec)
    size = payload.offsets[-1]
    for junk in (random.Random(0).randbytes(size), b"\xff" * size, b"\x80" * size, (b"\0\0\x80\x7f" * size)[:size]):
        guarded = memoryview(bytearray(size + 128))
        payload.reduce(0, len(payload.offsets) - 1, [memoryview(junk), None], [1, 1], guarded[64:-64])
        assert guarded[:64] == guarded[-64:] == bytes(64)
        payload.apply(memoryview(junk), 0.5)
        assert (memory[::2] == 5).all()


@everywhere
@each_codec
@pytest.mark.parametrize("count", [1, 4, 5, 9])
def test_the_output_may_replace_a_part(on, codec, count):
    wires = [wire_of(REFERENCE.payload([randn(5000, seed=seed)], codec)) for seed in range(count)]
    payload, out = on.payload([torch.zeros(5000, device=on.device)], codec), memoryview(bytearray(wires[-1]))
    payload.reduce(0, len(payload.offsets) - 1, [*map(memoryview, wires[:-1]), out], [1] * count, out)
    assert out == mean_of(payload, wires, [1] * count)

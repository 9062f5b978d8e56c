"""The native passes over a fragment, beside plain torch."""

import functools
import math

import pytest
import torch

from p2pavg import NoCompression, _native
from p2pavg._native import Format
from p2pavg.allreduce.tensors.payload import make_payload
from p2pavg.averaging.snapshots import CODECS
from p2pavg.optim.replica import passes
from p2pavg.optim.replica.fragments import cut, lay_out, whole
from p2pavg.optim.replica.measures import Meter
from p2pavg.optim.replica.outer_rule import default_optimizer
from p2pavg.optim.replica.outer_step import SgdStep, SlicedStep, make_ahead_step
from p2pavg.optim.replica.spread import Spread
from p2pavg.optim.replica.update_payload import UpdatePayload
from p2pavg.optim.site.tensors import wide
from p2pavg.run.lineage import Lineage
from p2pavg.run.messages import Advance

SIZES = [0, 1, 5000, 300_001]


def noise(seed, dtype=torch.float32, sizes=SIZES):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(size, dtype=dtype, generator=generator) for size in sizes]


def subtract(shared, launched, dtype=torch.float32, *, in_place=False):
    update = [each.clone() if in_place else torch.empty_like(each) for each in launched]
    meter = Meter(Spread([whole(list(map(len, shared)))], 1), 0)
    return update, meter.subtract(0, shared, update if in_place else launched, update, [dtype] * len(shared))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64])
def test_an_update_is_torchs_and_measures_alike_everywhere(on_any_host, monkeypatch, dtype):
    shared, launched = noise(0, wide(dtype)), noise(1, wide(dtype))
    shared[2] *= 1e-6  # which fp16 holds with fewer bits
    expected = [each.to(dtype) - own for each, own in zip(shared, launched, strict=True)]
    results = [subtract(shared, launched, dtype, in_place=each) for each in (False, True)]
    monkeypatch.setattr(passes, "engine", _native.OuterEngine("portable"))
    monkeypatch.setattr(passes, "count_threads", lambda _: 1)
    usual = subtract(shared, launched, dtype)[1]
    for update, reading in results:
        assert all(map(torch.equal, update, expected))
        assert (reading.norm, reading.digest, reading.fingerprint) == (usual.norm, usual.digest, usual.fingerprint)
    assert usual.norm == pytest.approx(float(torch.cat(expected).to(torch.complex128).norm()), rel=1e-12)


@pytest.mark.parametrize(
    ("value", "dtype", "norm"),
    [
        (math.nan, torch.float32, None),
        (-math.inf, torch.float64, None),
        (3e38, torch.float32, 3e38),
        (1e-30, torch.float32, 1e-30),
        (1e200, torch.float64, 1e200),
    ],
)
def test_only_a_nan_or_an_infinity_leaves_an_update_without_a_norm(on_any_host, value, dtype, norm):
    for at in 0, 1500, 4999:
        launched = torch.zeros(5000, dtype=dtype)
        launched[at] = value
        found = subtract([torch.zeros_like(launched)], [launched], dtype)[1].norm
        assert found == (norm and pytest.approx(norm, rel=1e-6, abs=0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_digest_tells_any_bit_and_any_order_of_the_shared_values_apart(dtype):
    def digest(values):
        return passes.engine.subtract([(values, room, room, wire)], [(0, 0, len(values))], 1)[1]

    (start,), room = noise(0, dtype, [2 * 1024 + 7]), torch.zeros(2 * 1024 + 7, dtype=dtype)
    wire = Format.FLOAT32 if dtype == torch.float32 else Format.FLOAT64
    others = [start.flip(0), start.roll(1), torch.cat([start[1024:2048], start[:1024], start[2048:]]), -start]
    for word in range(start.nbytes // 4):
        others.append(changed := start.clone())
        changed.view(torch.int32)[word] ^= 1 << word % 31
    assert len({digest(each) for each in (start, *others)}) == 1 + len(others)


def test_tensors_that_dont_fit_are_refused():
    values, settings = torch.zeros(8), (1.0, 0.0, 0.0, 0.0, False, False)
    for other in torch.zeros(7), torch.zeros(8, dtype=torch.float64), torch.zeros(8, dtype=torch.int32):
        with pytest.raises(ValueError, match="all of one size"):
            passes.engine.step([(values, values, None, other, None, settings)], 1)
        with pytest.raises(ValueError, match="all of one size"):
            passes.engine.subtract([(values, values, other, Format.FLOAT32)], [], 1)
    with pytest.raises(TypeError):
        passes.engine.step([(values, values, None, torch.zeros(16)[::2], None, settings)], 1)
    for span in (1, 0, 0), (0, -1, 2), (0, 3, 2), (0, 0, 9):
        with pytest.raises(ValueError, match="outside its piece"):
            passes.engine.subtract([(values, values, values, Format.FLOAT32)], [span], 1)


@pytest.mark.parametrize(
    ("values", "idle", "threads"), [(10**5, 63, 1), (10**7, 0, 1), (10**7, 2, 3), (10**9, 63, passes.MOST_THREADS)]
)
def test_a_large_pass_takes_the_idle_cores_whatever_torch_is_given(monkeypatch, values, idle, threads):
    monkeypatch.setattr(passes, "idle_cores", lambda: idle)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert passes.count_threads(values) == threads


def decaying_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.7, momentum=0.9, weight_decay=0.1)


@pytest.mark.parametrize("outer", [default_optimizer, decaying_sgd])
def test_streaming_has_one_result_for_a_model_on_the_host_or_on_a_device_and_in_slices(on_any_host, outer):
    """The slices go through the whole optimizer's step, which has a plain reference of its own."""
    fragments, results = cut(SIZES, 3, through_tensors=True), []
    for device in "cpu", "meta", None:
        shared = [each.requires_grad_() for each in noise(0)]
        given, model = (optimizer := outer(shared), shared, fragments), [torch.empty(0, device=device)]
        step = make_ahead_step(*given, model) if device else SlicedStep(*given, lay_out(fragments, shared))
        assert isinstance(step, SgdStep) == bool(device)
        results.append(seen := [])
        for number, momentum in enumerate([0.5, 0, 0.5, 0.25, 0.25, 0, 0.75]):
            advance = Advance(b"", number % 3, Lineage(b"", b""), 1.0, momentum=momentum)
            whole_mean, before = noise(1 + number), [each.detach().clone() for each in shared]
            mean = [piece.of(whole_mean[piece.parameter]) for piece in fragments[advance.fragment]]
            step.read_settings()
            step.prepare(advance, mean)
            assert all(map(torch.equal, shared, before))
            seen += [each.clone() for each in step.land(advance, mean)]
            assert step.is_settled == (device == "cpu")
            step.settle()
        seen += [*shared, *(optimizer.state[each]["momentum_buffer"] for each in shared)]
    assert all(torch.equal(one, two) and torch.equal(one, three) for one, two, three in zip(*results, strict=True))


@pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)
def test_a_mean_that_stays_staged_is_sampled_stepped_and_decoded_as_one_in_the_buffers(on_any_host, codec):
    def make(seed):
        return [*noise(seed, sizes=[0, 1, 70_001]), *noise(seed, torch.float64, [3000])]

    def after_step(mean):
        shared = make(0)
        step = SgdStep(decaying_sgd(shared), shared, fragments, None)
        step.read_settings()
        return step.land(Advance(b"", 0, Lineage(b"", b""), 1.0), mean)

    expected, buffers = [*make(1), torch.ones(3)], [*make(2), torch.zeros(3)]
    plain, fragments = make_payload(expected, codec()), [whole(list(map(len, buffers[:-1])))]
    plain.apply(wire := plain.encode(0, len(plain.offsets) - 1, memoryview(bytearray(plain.offsets[-1]))), 1.0)
    payload = make_payload(buffers, codec(), kind=functools.partial(UpdatePayload, buffers=4, leaves_staged=True))
    payload.apply(wire, 1.0)
    assert all(map(torch.equal, buffers, [*make(2), expected.pop()]))
    staged, meter = payload.take_staged(), Meter(Spread(fragments, 1), 0)
    assert meter.sample(0, buffers[:-1], staged).tolist() == meter.sample(0, expected).tolist()
    assert all(map(torch.equal, after_step(staged), after_step(expected)))
    for mean, buffer, values in zip(staged, buffers, expected, strict=False):
        passes.engine.decode(mean, 0, 1, buffer)
        assert torch.equal(buffer, values)
    with pytest.raises(ValueError, match="another size or dtype"):
        after_step(staged[::-1])
    with pytest.raises(ValueError, match="doesn't fit its layout"):
        payload.apply(wire[1:], 1.0)


def test_a_round_looks_for_nans_only_in_the_extras():
    tensors = [torch.full([3], math.nan), torch.zeros(3), torch.full([3], math.inf)]
    kind = functools.partial(UpdatePayload, buffers=1, leaves_staged=False)
    assert [make_payload(tensors[:n], NoCompression(), kind=kind).find_non_finite() for n in (1, 2, 3)] == [
        None,
        None,
        2,
    ]

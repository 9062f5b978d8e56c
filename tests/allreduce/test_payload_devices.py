"""Placement, the self-check and the fallback, on the threads that stand in for a GPU."""

import math

import pytest
import torch

from p2pavg import NoCompression, PerTensorCompression, _native
from p2pavg.allreduce.tensors import backends
from p2pavg.allreduce.tensors.backends import CPU, checked_backend, choose_reduce_device
from p2pavg.allreduce.tensors.payload import Payload, make_payload
from p2pavg.allreduce.tensors.tensor_list import TensorList
from tests.native.support import (
    CODECS,
    REFERENCE,
    Placement,
    average,
    cpu_backend,
    host_pipeline,
    mean_of,
    randn,
    same_bits,
    wire_of,
)

MIXED = PerTensorCompression(CODECS)


def member(seed):
    return [randn(3001 + 700 * index, seed=seed) for index in range(len(CODECS))]


def test_tensors_on_several_devices_average_as_one():
    spread = Placement(
        [host_pipeline(True), cpu_backend("portable"), cpu_backend("portable", True), host_pipeline(True)]
    )
    members = [member(seed) for seed in range(3)]
    assert same_bits(average(spread, members, [1, 2, 3], MIXED), average(REFERENCE, members, [1, 2, 3], MIXED))


def test_the_first_non_finite_tensor_is_found_on_any_device():
    tensors = member(0)
    tensors[3][5] = tensors[4][5] = math.nan
    assert Placement([host_pipeline(True), cpu_backend("portable")]).payload(tensors).find_non_finite() == 3


@pytest.mark.parametrize("tensors_on_device", [False, True])
def test_the_reduction_may_run_elsewhere_than_the_tensors(tensors_on_device):
    holder, reducer = [cpu_backend("portable"), host_pipeline(True)][:: -1 if tensors_on_device else 1]
    payload = Payload(TensorList(member(0)), MIXED, None, [holder] * len(CODECS), reducer)
    reference, other = REFERENCE.payload(member(0), MIXED), wire_of(REFERENCE.payload(member(1), MIXED))
    assert payload.kernel == reducer.name
    assert mean_of(payload, [other, None], [1, 2]) == mean_of(reference, [other, None], [1, 2])


def test_the_ring_grows_for_a_large_group():
    wires = [wire_of(REFERENCE.payload([randn(2500, dtype=torch.float64, seed=seed)])) for seed in range(70)]
    tensors, weights = [torch.zeros(2500, dtype=torch.float64)], range(1, 71)
    payload = Placement([host_pipeline(True)]).payload(tensors)
    assert mean_of(payload, wires, weights) == mean_of(REFERENCE.payload(tensors), wires, weights)


def test_thousands_of_tiny_tensors_fill_several_batches():
    tensors = list(randn(5000, dtype=torch.float16).unbind())
    tensors[4500].fill_(math.inf)
    payload = Placement([host_pipeline(True)]).payload(tensors)
    assert wire_of(payload) == wire_of(REFERENCE.payload(tensors))
    assert payload.find_non_finite() == 4500


def test_a_correct_engine_passes_its_self_check_quietly(caplog):
    engine, state = _native.host_pipeline(lazy=True, batch_bytes=2 << 20), torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"):
        backend = checked_backend(CPU, lambda device: engine)
    assert (backend.engine, backend.copies, caplog.records) == (engine, False, [])
    assert torch.equal(state, torch.get_rng_state())


def test_one_wrong_bit_fails_the_self_check_and_copies_take_over(caplog, monkeypatch):
    faulty = _native.host_pipeline(lazy=False, batch_bytes=2 << 20)

    class Bound(_native.Bound):
        def __init__(self, engine, *arguments):
            super().__init__(engine, *arguments)
            self.is_faulty = engine is faulty

        def reduce(self, lo, hi, parts, weights, out):
            super().reduce(lo, hi, parts, weights, out)
            out[-1] ^= self.is_faulty

    monkeypatch.setattr(_native, "Bound", Bound)
    backend = checked_backend(CPU, lambda device: faulty)
    [warning] = caplog.messages
    assert "self-check failed: the mean of 2 parts differs" in warning
    members = [member(0), member(1)]
    assert same_bits(average(Placement([backend]), members, [1, 2]), average(REFERENCE, members, [1, 2]))


@pytest.fixture
def forget_backends():
    backends.backend_for.cache_clear()
    yield
    backends.backend_for.cache_clear()


@pytest.mark.usefixtures("forget_backends")
@pytest.mark.parametrize(("content", "reason"), [(None, "built without its CUDA library"), (b"junk", "library.so")])
def test_a_missing_or_broken_library_warns_once(caplog, monkeypatch, tmp_path, content, reason):
    monkeypatch.delenv("P2PAVG_CUDA", raising=False)
    monkeypatch.setattr(backends, "CUDA_LIBRARY", tmp_path / "library.so")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    if content:
        backends.CUDA_LIBRARY.write_bytes(content)
    for _ in range(2):
        payload = make_payload([torch.ones(3)], NoCompression(), reduce_device="cuda:1")
        assert mean_of(payload, [None, bytes(12)], [1, 1]).cast("f").tolist() == [0.5] * 3
    [warning] = caplog.messages
    assert "cuda:1" in warning
    assert reason in warning


@pytest.mark.usefixtures("forget_backends")
@pytest.mark.parametrize(("setting", "opens"), [("OFF", False), ("off", False), ("0", False), ("ON", True), ("", True)])
def test_the_cuda_library_can_be_switched_off_at_run_time(caplog, monkeypatch, setting, opens):
    def open_pipeline(device):
        opened.append(device)
        raise RuntimeError("there is no GPU")

    opened = []
    monkeypatch.setenv("P2PAVG_CUDA", setting)
    monkeypatch.setattr(backends, "open_cuda_pipeline", open_pipeline)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    payload = make_payload([torch.ones(3)], NoCompression(), reduce_device="cuda:0")
    assert mean_of(payload, [None, bytes(12)], [1, 1]).cast("f").tolist() == [0.5] * 3
    assert payload.kernel.endswith("through copies")
    assert bool(opened) == ("WARNING" in caplog.text) == opens


def test_the_reduction_follows_the_tensors_and_never_assumes_device_zero(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    tensors = [torch.zeros(5), torch.zeros(3, device="meta"), torch.zeros(3, device="meta")]
    assert choose_reduce_device(None, tensors) == torch.device("meta")
    assert choose_reduce_device(None, []) == choose_reduce_device("cpu", tensors) == CPU
    assert choose_reduce_device("cuda", tensors) == torch.device("cuda:2")
    assert choose_reduce_device(3, tensors) == torch.device("cuda:3")


@pytest.mark.parametrize(
    ("device", "message"),
    [("gpu", "is not a device"), (1.5, "is not a device"), ("meta", "must be the CPU or"), ("cuda:99", "torch sees")],
)
def test_a_bad_reduce_device_is_refused(device, message):
    with pytest.raises(ValueError, match=message):
        make_payload([torch.zeros(1)], NoCompression(), reduce_device=device)

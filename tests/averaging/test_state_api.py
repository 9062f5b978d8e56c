"""`get_current_state` and `load_state_from_peers`, on real sockets."""

import contextlib
import threading

import pytest
import torch

from p2pavg import DHT, DecentralizedAverager, Float16Compression, Uniform8BitQuantization


class Custom(DecentralizedAverager):
    def __init__(self, dht, state=None, **options):
        self.state = state
        super().__init__([torch.zeros(3)], dht, prefix="state", **options)

    def get_current_state(self):
        return self.state()


@pytest.fixture
def dhts():
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(DHT())
        yield first, stack.enter_context(DHT(first.get_visible_maddrs()))


def test_by_default_the_averaged_tensors_are_shared_and_nothing_is_applied(dhts):
    tensors = [torch.arange(6.0).reshape(2, 3).t().requires_grad_()], [torch.zeros(3, 2)]
    donor, joiner = (DecentralizedAverager(own, dht, prefix="state") for own, dht in zip(tensors, dhts, strict=True))
    _, (loaded,) = joiner.load_state_from_peers(wait=False).result(10)
    assert torch.equal(loaded, tensors[0][0])
    assert not tensors[1][0].any()
    donor.allow_state_sharing = False
    assert joiner.load_state_from_peers() is None


def test_any_dtypes_and_shapes_travel_from_one_call_off_the_network_thread(dhts):
    tensors = [
        torch.tensor(2**53 + 1),
        torch.tensor([True, False]),
        torch.randn(5, 7).bfloat16(),
        torch.empty(0, 4),
        torch.randn(3, dtype=torch.complex64).conj(),
        torch.tensor([float("inf"), 1e-40]),
    ]
    metadata, threads = {"step": 3, "shape": (1, 2), 5: None}, []

    def state():
        threads.append(threading.current_thread().name)
        with donor.get_tensors():
            return metadata, tensors

    donor = Custom(dhts[0], state)
    loaded_metadata, loaded = Custom(dhts[1]).load_state_from_peers()
    assert loaded_metadata == metadata
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    assert len(threads) == 1
    assert threads[0] not in ("p2pavg", "MainThread")


@pytest.mark.parametrize("codec", [Float16Compression(), Uniform8BitQuantization()])
def test_state_compression_spares_integers_and_infinities(dhts, codec):
    tensors = [torch.rand(5000), torch.arange(70_000), torch.tensor([-float("inf"), 0.1])]
    Custom(dhts[0], lambda: (None, tensors, ["a", "b", "c"]), state_compression=codec)
    _, loaded = Custom(dhts[1]).load_state_from_peers()
    assert 0 < (loaded[0] - tensors[0]).abs().max() < 0.003
    torch.testing.assert_close(loaded[1:], tensors[1:], rtol=0, atol=0)


def test_a_failing_override_is_told_to_the_joiner_and_the_donor_lives_on(dhts, caplog):
    donor, joiner = Custom(dhts[0], lambda: [torch.zeros(1)]), Custom(dhts[1])
    assert joiner.load_state_from_peers() is None
    assert "it failed to take a snapshot: TypeError" in caplog.text
    donor.state = lambda: ("fine", [])
    assert joiner.load_state_from_peers() == ("fine", [])


def test_the_timeout_bounds_a_donor_that_holds_its_tensors(dhts, caplog):
    donor, joiner = Custom(dhts[0], lambda: (1, [])), Custom(dhts[1])
    with donor.get_tensors():
        assert joiner.load_state_from_peers(timeout=0.6) is None
    assert "0.6 s" in caplog.text


def test_bad_settings_are_refused(dhts):
    with pytest.raises(TypeError, match="state_compression"):
        Custom(dhts[0], state_compression="fp16")
    averager = Custom(dhts[0], client_mode=True)
    assert not averager.allow_state_sharing
    with pytest.raises(ValueError, match="finite"):
        averager.state_sharing_priority = float("nan")
    with pytest.raises(ValueError, match="timeout"):
        averager.load_state_from_peers(timeout=-1)

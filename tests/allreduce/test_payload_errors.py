import math
from types import SimpleNamespace

import pytest
import torch

from p2pavg import NoCompression
from p2pavg.allreduce.tensors.payload import make_payload
from tests.native.support import BACKENDS


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def without_storage():
    tensor = torch.zeros(8)
    tensor.untyped_storage().resize_(0)
    return tensor


BAD = {
    "has dtype int64": lambda: torch.zeros(3, dtype=torch.int64),
    "has dtype bool": lambda: torch.zeros(3, dtype=torch.bool),
    "has dtype complex64": lambda: torch.zeros(3, dtype=torch.complex64),
    "has dtype float8_e5m2": lambda: torch.zeros(3, dtype=torch.float8_e5m2),
    "is sparse": lambda: torch.zeros(3).to_sparse(),
    "is on the meta device": lambda: torch.zeros(3, device="meta"),
    "is expanded": lambda: torch.zeros(1, 3).expand(4, 3),
    "is expanded or overlaps itself": lambda: torch.zeros(9).unfold(0, 3, 2),
    "is of type NoneType": lambda: None,
    "is of type ndarray": lambda: torch.zeros(3).numpy(),
    "is not initialised": torch.nn.UninitializedParameter,
    "is a lazily negated": lambda: torch.zeros(3, dtype=torch.complex64).conj().imag,
    "is a Wrapper": lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (3,)),
    "has no storage": without_storage,
}


@pytest.mark.parametrize("problem", BAD)
def test_a_bad_tensor_is_named(problem):
    with pytest.raises((TypeError, ValueError), match=rf"tensor 1 \(bias\) {problem}"):
        make_payload([torch.zeros(2), BAD[problem]()], NoCompression(), tensor_infos=["weight", "bias"])


@pytest.mark.parametrize("on", BACKENDS)
def test_every_backend_refuses_an_expanded_tensor(on):
    with pytest.raises(ValueError, match="tensor 0 is expanded"):
        on.payload([torch.zeros(1, device=on.device).expand(4)])


@pytest.mark.parametrize(
    ("info", "label"),
    [(SimpleNamespace(key="w"), r"0 \(w\)"), (SimpleNamespace(name="w"), r"0 \(w\)"), (SimpleNamespace(key=0), "0")],
)
def test_names_come_from_tensor_infos(info, label):
    with pytest.raises(TypeError, match=f"tensor {label} has dtype"):
        make_payload([torch.tensor(1)], NoCompression(), tensor_infos=[info])


def test_memory_shared_under_two_dtypes_is_refused():
    x = torch.zeros(8)
    with pytest.raises(ValueError, match="tensor 0 shares memory with tensor 1, which has another dtype"):
        make_payload([x, x.view(torch.float16)], NoCompression())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tensors": torch.zeros(2)}, "not one tensor"),
        ({"compression": NoCompression}, r"write NoCompression\(\)"),
        ({"compression": "fp16"}, "must be a p2pavg codec"),
        ({"tensor_infos": ["a", "b"]}, "2 entries for 1 tensors"),
        ({"chunk_bytes": 0}, "positive number of bytes"),
        ({"chunk_bytes": 1.5}, "positive number of bytes"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_payload(**{"tensors": [torch.zeros(2)], "compression": NoCompression()} | arguments)


@pytest.mark.parametrize("data", [torch.zeros(3, 2), torch.zeros(2, 3, dtype=torch.float64)])
def test_open_names_a_tensor_that_changed(data):
    leaf = torch.nn.Parameter(torch.zeros(2, 3))
    payload = make_payload([leaf], NoCompression(), tensor_infos=["w"])
    leaf.data = data
    with pytest.raises(ValueError, match=r"tensor 0 \(w\) was float32 \(2, 3\) on cpu and is now"):
        payload.open()


def buffer(size):
    return memoryview(bytearray(size))


CALLS = {
    "chunks 0:3 are not within 0:2": lambda p: p.encode(0, 3, buffer(99)),
    "chunks -1:1 are not": lambda p: p.encode(-1, 1, buffer(99)),
    "chunks 2:1 are not": lambda p: p.reduce(2, 1, [buffer(0)], [1], buffer(0)),
    "scratch buffer has 15 bytes instead of 16": lambda p: p.encode(0, 2, buffer(15)),
    "part 1 has 7 bytes instead of 8": lambda p: p.reduce(0, 1, [None, buffer(7)], [1, 1], buffer(8)),
    "part 0 has 9 bytes instead of 8": lambda p: p.reduce(0, 1, [buffer(9)], [1], buffer(8)),
    "output has 9 bytes instead of 8": lambda p: p.reduce(0, 1, [None], [1], buffer(9)),
    "at least one part": lambda p: p.reduce(0, 1, [], [], buffer(8)),
    "differ in number": lambda p: p.reduce(0, 1, [None], [1, 1], buffer(8)),
    "part 0 needs a finite, positive weight": lambda p: p.reduce(0, 1, [None], [0], buffer(8)),
    "part 0 needs a finite": lambda p: p.reduce(0, 1, [None], [math.nan], buffer(8)),
    "part 0 needs": lambda p: p.reduce(0, 1, [None], [math.inf], buffer(8)),
    "staged result has 15 bytes instead of 16": lambda p: p.apply(buffer(15), 1),
    "alpha must be finite": lambda p: p.apply(buffer(16), math.nan),
}


@pytest.mark.parametrize("on", BACKENDS)
@pytest.mark.parametrize("message", CALLS)
def test_a_bad_call_raises_and_changes_nothing(on, message):
    x = torch.ones(4, device=on.device)
    with pytest.raises(ValueError, match=message):
        CALLS[message](on.payload([x], chunk_bytes=8))
    assert x.tolist() == [1] * 4


def test_outputs_must_be_writable():
    with pytest.raises(BufferError):
        make_payload([torch.ones(2)], NoCompression()).reduce(0, 1, [None], [1], memoryview(bytes(8)))

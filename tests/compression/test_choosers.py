import pickle

import numpy as np
import pytest
import torch

from p2pavg import (
    BlockwiseQuantization,
    Float16Compression,
    NoCompression,
    PerTensorCompression,
    SizeAdaptiveCompression,
)
from p2pavg.allreduce.tensors.payload import make_payload

RAW, HALF, BYTE = NoCompression(), Float16Compression(), BlockwiseQuantization()


def chosen(compression, sizes, names=None):
    payload = make_payload([torch.zeros(size) for size in sizes], compression, tensor_infos=names)
    return [spec.codec for spec in payload.specs]


def names_of(*codecs):
    return [type(codec).__name__ for codec in codecs]


def test_size_adaptive_counts_values():
    assert chosen(SizeAdaptiveCompression(6, HALF, BYTE), [5, 6, (2, 3), 0]) == names_of(HALF, BYTE, BYTE, HALF)
    assert chosen(SizeAdaptiveCompression(np.prod([2, 3]), HALF, BYTE), [5, 6]) == names_of(HALF, BYTE)


def test_per_tensor_goes_by_position_or_by_name():
    assert chosen(PerTensorCompression([BYTE, RAW]), [1, 1], ["a", "b"]) == names_of(BYTE, RAW)
    assert chosen(PerTensorCompression({"b": HALF, "a": RAW}), [1, 1], ["a", "b"]) == names_of(RAW, HALF)


def test_choosers_nest_and_survive_pickling():
    nested = SizeAdaptiveCompression(4, RAW, PerTensorCompression([HALF, SizeAdaptiveCompression(9, HALF, BYTE), BYTE]))
    assert chosen(pickle.loads(pickle.dumps(nested)), [4, 9, 3]) == names_of(HALF, BYTE, RAW)


def test_a_subclass_matches_its_codec():
    class Mine(Float16Compression):
        pass

    assert chosen(Mine(), [1]) == names_of(HALF)


def test_a_tensor_without_a_codec_is_named():
    with pytest.raises(ValueError, match=r"has 1 codecs, but none for tensor 1 \(b\)"):
        chosen(PerTensorCompression([RAW]), [1, 1], ["a", "b"])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PerTensorCompression([RAW, NoCompression]), r"tensor_compressions\[1\] must be an instance"),
        (lambda: SizeAdaptiveCompression(4, RAW, None), "greater_equal must be a p2pavg codec"),
        (lambda: SizeAdaptiveCompression(RAW, RAW, RAW), "threshold must be a number"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(TypeError, match=message):
        build()

"""Users' values on the wire."""

import enum
import math
import sys
from collections import OrderedDict

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from p2pavg.errors import ProtocolError
from p2pavg.net import wire
from p2pavg.net.identity import Identity
from p2pavg.net.nesting import check_depth
from p2pavg.net.values import MAX_NESTING, pack, unpack

LEAVES = st.one_of(
    st.sampled_from([None, True, False, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1, Identity(bytes(32)).peer_id]),
    st.integers(),
    st.floats(),
    st.text("a\0\u00e9\U0001f600"),
    st.binary(),
)
KEYS = LEAVES | st.tuples(LEAVES, LEAVES)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner), max_leaves=12
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(VALUES)
def test_a_value_comes_back_with_its_types(value):
    assert repr(unpack(pack(value))) == repr(value)


def test_subclasses_and_numpy_scalars_come_back_plain():
    colour = enum.StrEnum("Colour", ["red"]).red
    value = OrderedDict(a=np.int8(3), b=np.float32(0.5), c=colour, d=bytearray(b"x"), e=(math.inf, [3, b"x"]))
    assert repr(unpack(pack(value))) == "{'a': 3, 'b': 0.5, 'c': 'red', 'd': b'x', 'e': (inf, [3, b'x'])}"


@pytest.mark.parametrize(("value", "name"), [({1}, "set"), (1j, "complex"), (np.zeros(1), "numpy.ndarray")])
def test_another_type_is_refused_by_name(value, name):
    with pytest.raises(TypeError, match=f"a {name} can't be sent"):
        pack({"key": [value]})


def test_nesting_is_limited_on_both_sides():
    value = []
    for _ in range(MAX_NESTING - 1):
        value = [value]
    assert unpack(pack(value)) == value
    (cycle := []).append(cycle)
    for too_deep in ([value], cycle):
        with pytest.raises(ValueError, match="nested more than 64 deep"):
            pack(too_deep)
    with pytest.raises(ProtocolError, match="nested more than 64 deep"):
        unpack(b"\x92\x00" + pack(value))
    with pytest.raises(ProtocolError, match="malformed"):
        unpack(b"\x92\x00" * 1_000_000)


def test_a_raised_recursion_limit_does_not_let_a_message_overflow_the_stack():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10**7)
    try:
        with pytest.raises(ProtocolError, match="malformed message"):
            unpack(b"\x92\x00" * 1_000_000)
        assert unpack(pack([[b"\x91" * 9999]] * 20)) == [[b"\x91" * 9999]] * 20
    finally:
        sys.setrecursionlimit(limit)


def test_the_depth_scan_steps_over_every_kind_of_item():
    sizes = [0, 1, 2, 4, 8, 15, 16, 31, 200, 300, 70_000]
    # Their bytes look like the heads of arrays, so a wrong step changes the depth.
    items = [sign * int.from_bytes(b"\x11" + b"\x91" * size) for size in (0, 1, 3, 7) for sign in (1, -1)]
    items += [None, True, 0x91, -0x6F, msgspec.Raw(b"\xca" + b"\x91" * 4), msgspec.Raw(b"\xcb" + b"\x91" * 8)]
    for size in sizes:
        items += [b"\x91" * size, "\u0451" * (size // 2), msgspec.msgpack.Ext(1, b"\x91" * size)]
    items += [[0] * 16, [0] * 66_000, {0: 0}, dict.fromkeys(range(16)), dict.fromkeys(range(66_000))]
    for item in items:
        data = memoryview(wire.encode([item, [[0]]]))
        check_depth(data, 3)
        with pytest.raises(ProtocolError, match="more than 2 deep"):
            check_depth(data, 2)


@pytest.mark.parametrize("tagged", [[], [9], {"a": 1}, [2, "key alone"], [2, [0], "a list as key"], [4, b"short"]])
def test_a_malformed_value_is_the_peers_fault(tagged):
    with pytest.raises(ProtocolError, match="malformed value"):
        unpack(wire.encode(tagged))

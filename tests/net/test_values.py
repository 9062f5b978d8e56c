"""Users' values on the wire."""

import enum
import math
import subprocess
import sys
import tracemalloc
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from p2pavg.errors import ProtocolError
from p2pavg.net import wire
from p2pavg.net.identity import Identity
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


DEEP = r"""
import sys, threading
from p2pavg.errors import ProtocolError
from p2pavg.net import values, wire
from p2pavg.net.connection import Control

def read(decode, data):
    try:
        decode(data)
    except ProtocolError as error:
        return str(error)
    return "accepted"

def main():
    # A user's value, and a body that is only skipped.
    readers = [(values.unpack, b""), (lambda data: wire.decode(data, Control), b"\x94\x02\x01\x01")]
    for decode, start in readers:
        for level in (b"\x91", b"\x81\x00", b"\xdc\x00\x01"):
            read(decode, start + level * (wire.MAX_DEPTH - 1) + b"\0")  # the most that reaches a decoder
            for depth in (wire.MAX_DEPTH + 1, 4999, 1_000_000):
                print(read(decode, start + level * depth + b"\0"))

sys.setrecursionlimit(10**7)
threading.stack_size(1 << 20)
threading.Thread(target=main).start()
"""


def test_deep_nesting_overflows_no_stack_even_a_small_one_under_a_raised_recursion_limit():
    """In a process of its own, since the failure is a crash."""
    done = subprocess.run([sys.executable, "-c", DEEP], capture_output=True, text=True, timeout=100, check=True)
    assert done.stdout.splitlines() == ["malformed message: nested more than 1024 deep"] * 18


def test_bytes_that_look_like_nesting_are_not_taken_for_it():
    assert unpack(pack([[b"\x91" * 9999]] * 20)) == [[b"\x91" * 9999]] * 20


def test_arrays_that_claim_more_items_than_follow_allocate_nothing():
    data = (b"\xdd" + (1 << 20).to_bytes(4)) * 100 + bytes(1 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError, match="cut short"):
            unpack(data)
        assert tracemalloc.get_traced_memory()[1] < 2 * len(data)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "data", [b"", b"\xc1", b"\0\0", b"\xa1\xff", b"\xd4\x03\x01", b"\xd6\xff" + bytes(4), b"\x81\x90\0"]
)
def test_what_is_no_value_is_the_peers_fault(data):
    with pytest.raises(ProtocolError, match=r"malformed value: \S"):
        unpack(data)


@pytest.mark.parametrize("tagged", [[], [9], {"a": 1}, [2, "key alone"], [2, [0], "a list as key"], [4, b"short"]])
def test_a_malformed_value_is_the_peers_fault(tagged):
    with pytest.raises(ProtocolError, match="malformed value"):
        unpack(wire.encode(tagged))

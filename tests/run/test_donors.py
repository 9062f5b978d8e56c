"""What a state says of itself, and which holders donate."""

import pytest
from msgspec.structs import replace

from p2pavg.errors import ProtocolError
from p2pavg.net import values, wire
from p2pavg.run.header import Header, read_header
from p2pavg.state.snapshot import Layout, Manifest
from tests.run.values import LATER

HEADER = Header(LATER, ((1.0,),), None, (), 2, ("weight", "bias"), b"", False)


def manifest(metadata, tensors=2):
    return Manifest(b"", values.pack(metadata), (Layout("float32", (1,), "none", 4),) * tensors)


def test_a_header_is_read_from_the_manifest_alone():
    assert read_header(manifest((wire.encode(HEADER), "the optimizer's state"))) == HEADER


@pytest.mark.parametrize(
    ("given", "why"),
    [
        (manifest({"epoch": 1}), "not an optimizer's"),
        (manifest((b"\x01",)), "malformed"),
        (manifest((wire.encode(HEADER),), tensors=1), "lacks some of its parameters"),
        (manifest((wire.encode(replace(HEADER, names=("weight", "weight"))),)), "lacks some of its parameters"),
    ],
)
def test_a_header_that_does_not_fit_is_refused(given, why):
    with pytest.raises(ProtocolError, match=why):
        read_header(given)

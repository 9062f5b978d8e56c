"""A message is exactly what its type declares, or it is the peer's fault."""

import pytest

from p2pavg.errors import ProtocolError
from p2pavg.net import wire
from p2pavg.net.address import Address
from p2pavg.net.connection import Bye, Control, Ping, Pong
from p2pavg.net.identity import Identity, PeerID
from p2pavg.net.transport.handshake import Refusal
from p2pavg.net.wire import Contact
from p2pavg.status.messages import Question, Stalled
from tests.net.harness import on

PEER_ID = Identity(bytes(32)).peer_id


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (Control, [4, 1.0], [4, 1.0, "more"]),
        (Control, [8], [99]),
        (Question, [0], [99]),
        (Refusal, [1, "busy", "why"], [1, "sleepy", "why"]),
        (Address, ["dns", "a", 1, None], ["dns", "a", 1, None, "more"]),
        (PeerID, [PEER_ID.to_bytes()], [PEER_ID.to_bytes(), "more"]),
        (Contact, [PEER_ID, 1, "a", [["dns", "a", 1]]], [PEER_ID, 1, "a", [["onion", "a", 1]]]),
        (Stalled, {"ago": 1, "seconds": 1}, {"ago": 1, "seconds": 1, "more": 1}),
    ],
    ids=["field", "message", "question", "reason", "address's field", "id's field", "address", "named field"],
)
def test_an_extra_field_or_an_unknown_kind_is_refused(kind, good, bad):
    assert isinstance(wire.decode(wire.encode(good), kind), kind)
    with pytest.raises(ProtocolError, match="malformed message"):
        wire.decode(wire.encode(bad), kind)


@on("memory")
async def test_an_unknown_control_message_ends_the_connection_with_the_reason(bench):
    channel = await bench.raw(await bench.node("a"), await bench.node("b"))
    for message in (Ping(1.0), [99]):
        await channel.send(wire.encode(message))
    assert isinstance(wire.decode(await channel.receive(), Control), Pong)
    assert "malformed message: Invalid value 99" in wire.decode(await channel.receive(), Bye).complaint

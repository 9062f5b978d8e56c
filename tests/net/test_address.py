"""Addresses as people type them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from p2pavg.errors import ProtocolError
from p2pavg.net import wire
from p2pavg.net.address import Address, parse_addresses
from p2pavg.net.identity import Identity

ID = Identity(bytes(32)).peer_id
A, B = f"/ip4/10.0.0.1/tcp/7000/p2p/{ID}", "[::1]:80"
BOTH = (Address("ip4", "10.0.0.1", 7000, ID), Address("ip6", "::1", 80))
QUIC = f"/ip4/10.0.0.1/udp/7000/quic-v1/p2p/{ID}"


@pytest.mark.parametrize(
    "typed",
    [
        [A, B],
        BOTH,
        [A.encode(), B.encode()],
        f"{A},{B}",
        f" {A} ,  {B}, ",
        f"{A} {B}",
        f"\ufeff{A}\r\n{B}\r\n\r\n",
        f"\"{A}\" '{B}'",
        f"\u201c{A}\u201d; {B}",
        repr([A, B]),
        repr(list(BOTH)),
        f"[{A}, {B}]",
        f"{{{A!r}, {B!r}}}",
        [f"['{A}',", f"'{B}']"],
        f"[<Multiaddr {A}>, <Multiaddr /ip6/::1/tcp/80>]",
        ["[<Multiaddr", f"{A}>,", "<Multiaddr", "/ip6/::1/tcp/80>]"],
        f"[Multiaddr({A!r}), Multiaddr('/ip6/::1/tcp/80')]",
        [f"{A}/", f"tcp://{B}/"],
        [A, B, A, f"10.0.0.1:7000/p2p/{ID}", A.replace("p2p", "ipfs")],
    ],
    ids=str,
)
def test_every_way_to_type_a_list_gives_the_same(typed):
    assert parse_addresses(typed) == BOTH


@pytest.mark.parametrize("typed", [None, "", " ", [], "[]", [""]])
def test_nothing_is_no_address(typed):
    assert parse_addresses(typed) == ()


def test_another_transport_is_skipped_beside_tcp_and_refused_alone(caplog):
    assert parse_addresses([QUIC, A, "/dns/ws/tcp/1"]) == (BOTH[0], Address("dns", "ws", 1))
    assert caplog.messages == [f"Skipping the address {QUIC}: only TCP is spoken"]
    with pytest.raises(ValueError, match="only TCP is spoken"):
        parse_addresses(QUIC)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("seed", "expected /ip4/HOST"),
        ("http://seed:80", "expected /ip4/HOST"),
        ("seed:http", "not a port number"),
        ("seed:\u0661", "not a port number"),
        ("seed:65536", "not between 0 and 65535"),
        ("10.0.0.256:1", "neither an IP address nor a host name"),
        ("/ip4/seed/tcp/1", "not an IPv4 address"),
        ("/ip6/10.0.0.1/tcp/1", "not an IPv6 address"),
        ("a." * 200 + "b:1", "at most 253"),
        (A[:-1], "not a peer id"),
        ("/ip4/10.0.0.1/tcp/1/p2p/Qm" + "a" * 44, "Hivemind's"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_address_is_named_with_its_cause(typed, cause):
    with pytest.raises(ValueError, match=f"bad address .*{cause}"):
        parse_addresses([A, typed])


@pytest.mark.parametrize("fields", [["ip4", "x", 1], ["dns", "a b", 1], ["dns", "a", -1], ["ip4", "1" * 999, 1]])
def test_a_peers_address_is_checked_like_a_typed_one(fields):
    with pytest.raises(ProtocolError):
        wire.decode(wire.encode(fields), Address)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.ip_addresses().map(str) | st.sampled_from(["localhost", "a-b.example.", "node_1"]),
    st.integers(0, 65535),
    st.sampled_from([None, ID]),
)
def test_an_address_reads_back_from_its_text_and_from_the_wire(host, port, peer_id):
    address = Address.of(host, port, peer_id)
    assert parse_addresses(repr([address])) == (address,)
    assert Address.parse(f"[{host}]:{port}" if ":" in host else f"{host}:{port}") == address.with_peer(None)
    assert wire.decode(wire.encode(address), Address) == address

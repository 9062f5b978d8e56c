"""Reads and checks a DHT's arguments, and the environment variables that stand in for them."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence

from p2pavg.dht.keys import check_in_address
from p2pavg.net.address import Address, parse_addresses, split_keys
from p2pavg.net.transport.proxy import Proxy
from p2pavg.net.wire import MAX_ADDRESSES, MAX_NAME

ALL_INTERFACES = Address.of("0.0.0.0", 0)
LOOPBACK = Address.of("127.0.0.1", 0)
MAX_INITIAL_PEERS = 1024
_OFF, _ON = ("0", "false", "no", "off"), ("", "1", "true", "yes", "on")


def read_initial_peers(given: object) -> tuple[tuple[Address, ...], list[str]]:
    """By default those in P2PAVG_INITIAL_PEERS. Beside them, the keys at their ends."""
    what = "initial_peers"
    if given is None:
        given = os.environ.get(what := "P2PAVG_INITIAL_PEERS")
    words, keys = split_keys(given)
    try:
        for key in keys:
            check_in_address(key)
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None
    addresses = _read_addresses(what, words, MAX_INITIAL_PEERS)
    for address in addresses:
        if not address.port:
            raise ValueError(f"{what}: {address} has port 0; use the address that the peer logged at start-up")
    return tuple(dict.fromkeys(map(dialable, addresses))), keys


def dialable(address: Address) -> Address:
    """A seed's own 0.0.0.0 is often pasted, and means this machine."""
    here = {"ip4": "127.0.0.1", "ip6": "::1"}
    return Address.of(here[address.kind], address.port, address.peer_id) if address.is_wildcard else address


def read_proxy(given: object = None) -> Proxy | None:
    """By default the one in P2PAVG_PROXY. An empty string means none."""
    what = "proxy"
    if given is None:
        given = os.environ.get(what := "P2PAVG_PROXY", "")
    if not isinstance(given, str):
        raise TypeError(f"proxy must be a str, not {type(given).__name__}")
    try:
        return Proxy.parse(given) if given.strip() else None
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None


def read_announced(given: object) -> tuple[Address, ...]:
    addresses = _read_addresses("announce_maddrs", given, MAX_ADDRESSES)
    for address in addresses:
        if not address.port:
            raise ValueError(
                f"announce_maddrs: {address} has port 0, which nobody can dial; "
                "listen on a fixed port, and announce the port that leads to it"
            )
        if address.is_wildcard:
            raise ValueError(f"announce_maddrs: {address} names no machine; announce the address that others dial")
    return addresses


def read_listen(given: object, known: Sequence[Address]) -> tuple[Address, ...]:
    """By default on loopback, unless one of the `known` addresses is remote."""
    if addresses := _read_addresses("host_maddrs", given, MAX_ADDRESSES):
        return addresses
    remote = [address for address in known if not address.is_loopback]
    if not remote:
        return (LOOPBACK,)
    return (Address.of("::", 0),) if all(address.kind.endswith("6") for address in remote) else (ALL_INTERFACES,)


def host_name() -> str:
    return socket.gethostname()[: MAX_NAME - 16]


def read_name(name: object) -> str:
    if name is None:
        return f"{host_name()}:{os.getpid()}"
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
    if not 0 < len(name) <= MAX_NAME or not name.isprintable():
        raise ValueError(f"name must be 1 to {MAX_NAME} printable characters, not {name[: MAX_NAME + 1]!r}")
    return name


def same_host_lanes_allowed() -> bool:
    setting = os.environ.get("P2PAVG_SAME_HOST_LANES", "").strip().lower()
    if setting not in _OFF + _ON:
        raise ValueError(f"P2PAVG_SAME_HOST_LANES must be 0 or 1, not {setting!r}")
    return setting in _ON


def _read_addresses(name: str, given: object, most: int) -> tuple[Address, ...]:
    try:
        addresses = parse_addresses(given)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if len(addresses) > most:
        raise ValueError(f"{name} has {len(addresses)} addresses, and the limit is {most}")
    return addresses

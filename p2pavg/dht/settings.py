"""Reads and checks a DHT's arguments, and the environment variables that stand in for them."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Sequence

from p2pavg.net.address import Address, parse_addresses
from p2pavg.net.node import NodeConfig
from p2pavg.net.swarm_key import find_slip, stretch_swarm_key
from p2pavg.net.transport.proxy import Proxy
from p2pavg.net.wire import MAX_ADDRESSES, MAX_NAME

logger = logging.getLogger(__name__)

ALL_INTERFACES = Address.of("0.0.0.0", 0)
LOOPBACK = Address.of("127.0.0.1", 0)
MAX_INITIAL_PEERS = 1024
_OFF, _ON = ("0", "false", "no", "off"), ("", "1", "true", "yes", "on")


def read_initial_peers(given: object) -> tuple[Address, ...]:
    """By default those in P2PAVG_INITIAL_PEERS."""
    what = "initial_peers"
    if given is None:
        given = os.environ.get(what := "P2PAVG_INITIAL_PEERS")
    addresses = _read_addresses(what, given, MAX_INITIAL_PEERS)
    for address in addresses:
        if not address.port:
            raise ValueError(f"{what}: {address} has port 0; use the address that the peer logged at start-up")
    # A seed's own 0.0.0.0 is often pasted, and means this machine.
    here = {"ip4": "127.0.0.1", "ip6": "::1"}
    dialable = (Address.of(here[a.kind], a.port, a.peer_id) if a.is_wildcard else a for a in addresses)
    return tuple(dict.fromkeys(dialable))


def read_psk(swarm_key: str | bytes | None = None) -> bytes | None:
    """The handshake's pre-shared key, by default from P2PAVG_SWARM_KEY."""
    if swarm_key is None:
        swarm_key = os.environ.get("P2PAVG_SWARM_KEY") or None  # an empty variable is an unset one, as in a shell
    if isinstance(swarm_key, str) and os.path.isfile(swarm_key):  # noqa: PTH113 - pathlib's raises for a long key
        logger.warning(
            "The swarm key is the name of a file. That name is used as the secret, and the file isn't read: "
            "give its contents as swarm_key or P2PAVG_SWARM_KEY"
        )
    elif swarm_key is not None and (slip := find_slip(swarm_key)):
        logger.warning(
            "The swarm key %s. All of the text is used as the secret, so only peers with that very text can join. "
            "If that isn't meant, give every peer the key alone, in its file or variable",
            slip,
        )
    return None if swarm_key is None else stretch_swarm_key(swarm_key)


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


def report_exposure(config: NodeConfig, listening: Sequence[Address]) -> None:
    exposed = [address for address in listening if not address.is_loopback]
    if exposed and config.psk is None:
        logger.warning(
            "Listening on %s without a swarm key: anybody who can reach that port can join, and read or spoil the "
            "tensors. Make a key with `p2pavg keygen`, and set P2PAVG_SWARM_KEY on every peer",
            exposed[0],
        )
    elif listening and not exposed:
        logger.info("Listening on loopback alone. For other machines, set host_maddrs to %s", ALL_INTERFACES)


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

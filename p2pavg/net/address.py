"""Addresses, in the subset of libp2p's multiaddr text that names a TCP port.

People's addresses may end in `/key/KEY`. That is taken off as they are read, so an `Address` can be shown and sent.
"""

from __future__ import annotations

import functools
import ipaddress
import logging
import re
from collections.abc import Iterable, Mapping

import msgspec

from p2pavg.net.identity import PeerID

logger = logging.getLogger(__name__)

MAX_HOST = 253
KINDS = ("ip4", "ip6", "dns", "dns4", "dns6")
_MULTIADDR = re.compile(r"/(ip4|ip6|dns|dns4|dns6)/([^/]+)/tcp/([^/]+)(?:/(?:p2p|ipfs)/([^/]+))?")
_HOST_PORT = re.compile(r"(?:tcp://)?(?:\[([^\]/]+)\]|([^:/\[\]]+)):([^:/]+)(?:/p2p/([^/]+))?")
_OTHER_TRANSPORT = re.compile(r"/(udp|quic|quic-v1|ws|wss|p2p-circuit|webtransport)(/|$)")
_HOST_NAME = re.compile(r"\w[\w-]{0,62}(\.\w[\w-]{0,62})*\.?", re.ASCII)
_KEY_PART = re.compile(r"(?<!/dns)(?<!/dns[46])/key(?:/|$)")
_SECRET = re.compile(rf"({_KEY_PART.pattern}|p2pavg-(?:swarm|invite)-|\b(?=[0-9a-f]{{64}}))\S+")
_FORMS = "/ip4/HOST/tcp/PORT/p2p/ID or HOST:PORT"


class Address(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    kind: str
    host: str
    port: int
    peer_id: PeerID | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ValueError(f"port {self.port} is not between 0 and 65535")
        if len(self.host) > MAX_HOST:  # before anything caches it
            raise ValueError(f"a host has at most {MAX_HOST} characters")
        if self.kind not in KINDS:
            raise ValueError(f"{self.kind[:80]!r} is not a kind of address")
        if self.kind.startswith("ip"):
            if kind_of(self.host) != self.kind:
                raise ValueError(f"{self.host[:80]!r} is not an IPv{self.kind[2]} address")
        elif not _HOST_NAME.fullmatch(self.host) or self.host.replace(".", "").isdigit():
            raise ValueError(f"{self.host[:80]!r} is neither an IP address nor a host name")

    @classmethod
    def of(cls, host: str, port: int, peer_id: PeerID | None = None) -> Address:
        return cls(kind_of(host), host, port, peer_id)

    @classmethod
    def parse(cls, text: str) -> Address:
        bare = text.strip().rstrip("/")
        try:
            if match := _MULTIADDR.fullmatch(bare):
                kind, host, port, peer = match.groups()
            elif match := _HOST_PORT.fullmatch(bare):
                host, port, peer = match[1] or match[2], match[3], match[4]
                kind = kind_of(host)
            else:
                raise ValueError("only TCP is spoken" if _OTHER_TRANSPORT.search(bare) else f"expected {_FORMS}")
            if not (port.isascii() and port.isdigit() and len(port) < 10):
                raise ValueError(f"{port[:20]!r} is not a port number")
            return cls(kind, host, int(port), PeerID.from_base58(peer) if peer else None)
        except ValueError as error:
            if _SECRET.search(text):
                raise ValueError("bad address: a key or an invitation goes at the end, as HOST:PORT/key/KEY") from None
            raise ValueError(f"bad address {text[:200]!r}: {error}") from None

    def with_peer(self, peer_id: PeerID | None) -> Address:
        return Address(self.kind, self.host, self.port, peer_id)

    @property
    def is_loopback(self) -> bool:
        ip = _ip(self.host)
        return ip.is_loopback if ip else self.host.lower().rstrip(".") == "localhost"

    @property
    def is_wildcard(self) -> bool:
        ip = _ip(self.host)
        return ip is not None and ip.is_unspecified

    @property
    def is_global(self) -> bool:
        ip = _ip(self.host)
        return ip is not None and ip.is_global

    @property
    def is_unicast(self) -> bool:
        """Whether it is an IP address that another machine could have."""
        ip = _ip(self.host)
        ip = getattr(ip, "ipv4_mapped", None) or ip
        return ip is not None and not (ip.is_loopback or ip.is_unspecified or ip.is_multicast or ip.is_link_local)

    def __str__(self) -> str:
        return f"/{self.kind}/{self.host}/tcp/{self.port}" + (f"/p2p/{self.peer_id}" if self.peer_id else "")

    def __repr__(self) -> str:
        return repr(str(self))  # so that a printed list can be pasted back as initial peers


class KeyedAddress(Address, frozen=True):
    """A peer's own, with the key that lets others in. Only the key's maker shows that in its text."""

    key: str = ""
    shown: bool = False

    def __rich_repr__(self) -> list[str]:  # type: ignore[override]  # msgspec's would list every field
        return [str(self)]

    def __str__(self) -> str:
        return Address.__str__(self) + (f"/key/{self.key}" if self.shown else "")


def hide_keys(text: str) -> str:
    """For a message that may repeat what a user has typed."""
    return _SECRET.sub(r"\1...", text)


def kind_of(host: str) -> str:
    ip = _ip(host)
    return "dns" if ip is None else "ip4" if ip.version == 4 else "ip6"


@functools.lru_cache(maxsize=4096)
def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return None if "%" in host else ipaddress.ip_address(host)
    except ValueError:
        return None


def split_keys(given: object) -> tuple[list[str], list[str]]:
    """Addresses as people pass them: one or many, with commas, spaces or quotes, or as a pasted Python list.

    Return them as words, and apart from those the keys at their ends.
    """
    # One of the `multiaddr` package's addresses is a mapping.
    items = given if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) else [given]
    words, keys = [], []
    for item in () if given is None else items:
        if isinstance(item, KeyedAddress):
            keys.append(item.key)
        for word in _words(item.decode(errors="replace") if isinstance(item, bytes) else str(item)):
            address, *key = _KEY_PART.split(word, maxsplit=1)
            words.append(address)
            keys += [each.rstrip("/") for each in key]
    return words, list(dict.fromkeys(keys))


def parse_addresses(given: object) -> tuple[Address, ...]:
    """Repeats and keys are dropped. One of another transport is skipped with a warning, if a TCP one is beside it."""
    words, _ = split_keys(given)
    skipped = [word for word in words if _OTHER_TRANSPORT.search(word) and not _MULTIADDR.fullmatch(word.rstrip("/"))]
    if len(skipped) == len(words):
        skipped = []
    for word in skipped:
        logger.warning("Skipping the address %s: only TCP is spoken", word)
    return tuple(dict.fromkeys(Address.parse(word) for word in words if word not in skipped))


def _words(text: str) -> list[str]:
    words = re.split(
        "[\\s,;'\"`(){}<>\u2018\u2019\u201c\u201d\ufeff]+", re.sub(r"<Multiaddr\b|\bMultiaddr\(", " ", text)
    )
    # Brackets belong to a list, except the pair around an IPv6 host.
    words = [re.sub(r"^\[+(?![0-9a-fA-F:.]+\]:)|\]+$", "", word) for word in words]
    return [word for word in words if word]

"""The blocking DHT class, which turns users' keys and values into records and back."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any, Literal, NamedTuple, TypeVar, overload

from p2pavg.arguments import check_between, check_count
from p2pavg.dht import keys, settings
from p2pavg.dht.hivemind_options import check_options
from p2pavg.dht.join import JoinError
from p2pavg.dht.kademlia import Kademlia, open_kademlia
from p2pavg.dht.messages import MAX_CONTACTS, MAX_SUBKEY, MAX_VALUE, Record
from p2pavg.dht.records import PLAIN
from p2pavg.errors import ProtocolError
from p2pavg.net.access.gate import Gate, day_of
from p2pavg.net.address import Address, parse_addresses, split_keys
from p2pavg.net.host.platforms import require_posix
from p2pavg.net.host.system import System
from p2pavg.net.identity import Identity, PeerID, load_identity
from p2pavg.net.node import NodeConfig
from p2pavg.net.values import pack, unpack
from p2pavg.runtime import Future
from p2pavg.service import Background, Service

T = TypeVar("T")
Addresses = str | Address | Iterable[object] | None
logger = logging.getLogger(__name__)

STOP_SECONDS = 3.0
MIN_PEER_TIMEOUT = 0.1

DHTExpiration = float


class ValueWithExpiration(NamedTuple):
    value: Any
    expiration_time: DHTExpiration


def get_dht_time() -> DHTExpiration:
    """The clock of expiration times: this machine's time of day. Peers' clocks need not agree."""
    return time.time()


class DHT(Background[Kademlia]):
    """A peer's place in the network, and a table of expiring records that all peers share.

    Any number of threads and averagers may use one. See docs/reference/dht.md for the arguments.
    """

    def __init__(
        self,
        initial_peers: Addresses = None,
        *,
        start: bool = True,
        await_ready: bool = True,
        host_maddrs: Addresses = None,
        announce_maddrs: Addresses = None,
        identity_path: str | os.PathLike[str] | None = None,
        client_mode: bool = False,
        startup_timeout: float = 60,
        ensure_bootstrap_success: bool = True,
        bucket_size: int = 20,
        num_replicas: int = 5,
        name: str | None = None,
        swarm_key: str | bytes | None = None,
        peer_timeout: float = 15,
        same_host_lanes: bool = True,
        relay: bool = False,
        use_relay: bool = True,
        proxy: str | None = None,
        **hivemind_options: object,
    ) -> None:
        require_posix()
        check_options("DHT", hivemind_options)
        self.initial_peers, in_addresses = settings.read_initial_peers(initial_peers)
        self._bucket_size = check_count("bucket_size", bucket_size, MAX_CONTACTS)
        self._num_replicas = check_count("num_replicas", num_replicas, MAX_CONTACTS)
        self._startup_timeout = check_between("startup_timeout", startup_timeout, 0.0, math.inf)
        self._insist = bool(ensure_bootstrap_success)
        if relay and client_mode:
            raise ValueError("a relay has to be dialled, so relay=True doesn't go with client_mode=True")
        announce = settings.read_announced(announce_maddrs)
        listen = settings.read_listen(host_maddrs, [*self.initial_peers, *announce])
        config = NodeConfig(
            identity=Identity(),
            name=settings.read_name(name),
            credit=name or settings.host_name(),
            listen=() if client_mode else listen,
            announce=announce,
            peer_timeout=check_between("peer_timeout", peer_timeout, MIN_PEER_TIMEOUT, 1e6),
            same_host_lanes=settings.same_host_lanes_allowed() and bool(same_host_lanes),
            relay=bool(relay),
            use_relay=bool(use_relay),
            proxy=settings.read_proxy(proxy),
        )
        kept, own = keys.kept_file(identity_path), (*config.listen, *announce)
        access = keys.given_or_kept(keys.read_given(swarm_key, in_addresses), kept)
        if self.initial_peers and not access.key.psk:
            keys.refuse_beyond_loopback([*self.initial_peers, *own])
        # Only now, so that no file is created until all else has passed.
        identity = config.identity if identity_path is None else load_identity(identity_path)
        self._access = access if access.key.psk or all(each.is_loopback for each in own) else keys.make(kept)
        self._config = dataclasses.replace(config, identity=identity, key=self._access.key)
        self._companion: Callable[[Kademlia], AbstractAsyncContextManager[object]] = lambda _: nullcontext()
        self._service = Service("DHT", self._open, stop_timeout=STOP_SECONDS)
        if start:
            self.run_in_background(await_ready)

    @property
    def peer_id(self) -> PeerID:
        return self._config.identity.peer_id

    @property
    def client_mode(self) -> bool:
        """Whether others can't dial this peer: by choice, or because dial-back failed."""
        kademlia = self._service.value
        return not (kademlia.node.contact.dialable if kademlia else self._config.listen)

    @property
    def _listens(self) -> bool:
        return bool(self._config.listen)

    @property
    def _can_be_found(self) -> bool:
        """Whether it has been told of a peer, or has an address that others could have been told of."""
        return bool(self.initial_peers or self._config.announce or any(each.port for each in self._config.listen))

    def _make_seed(self, config: NodeConfig, keeper: Callable[[Kademlia], AbstractAsyncContextManager[object]]) -> None:
        """Before the start, for what only `p2pavg dht` has."""
        self._config, self._companion = config, keeper

    @overload
    def store(
        self,
        key: object,
        value: object,
        expiration_time: DHTExpiration,
        subkey: object = None,
        return_future: Literal[False] = False,
    ) -> bool: ...

    @overload
    def store(
        self,
        key: object,
        value: object,
        expiration_time: DHTExpiration,
        subkey: object = None,
        *,
        return_future: Literal[True],
    ) -> Future[bool]: ...

    def store(
        self,
        key: object,
        value: object,
        expiration_time: DHTExpiration,
        subkey: object = None,
        return_future: bool = False,
    ) -> bool | Future[bool]:
        """Store `value` until `expiration_time`, a time from `get_dht_time()`.

        Return False if it has expired, the key has a value that expires later, or no holder took it.
        """
        name, record = pack(key), to_record(value, expiration_time, subkey)
        return self._call(lambda kademlia: kademlia.store(name, record), return_future)

    @overload
    def get(
        self, key: object, latest: bool = False, return_future: Literal[False] = False, **hivemind_options: object
    ) -> ValueWithExpiration | None: ...

    @overload
    def get(
        self, key: object, latest: bool = False, *, return_future: Literal[True], **hivemind_options: object
    ) -> Future[ValueWithExpiration | None]: ...

    def get(
        self, key: object, latest: bool = False, return_future: bool = False, **hivemind_options: object
    ) -> ValueWithExpiration | Future[ValueWithExpiration | None] | None:
        """The key's value, or `{subkey: ValueWithExpiration}` as its value. Nothing is cached, so it is the latest."""
        check_options("DHT.get", hivemind_options)
        name = pack(key)

        async def read(kademlia: Kademlia) -> ValueWithExpiration | None:
            return from_records(await kademlia.get(name))

        return self._call(read, return_future)

    def get_visible_maddrs(self, latest: bool = False) -> list[Address]:
        """Addresses to give other peers as `initial_peers`, the likeliest first. With `client_mode` there are none.

        If this peer has made the swarm's key, their text ends with that, and is a secret.
        """
        node = self._service.wait().node
        addresses = node.contact.addresses or node.own_addresses
        return [self._access.attach_to(each.with_peer(self.peer_id)) for each in addresses]

    def __repr__(self) -> str:
        return f"DHT(name={self._config.key.guest or self._config.name!r}, peer_id={self.peer_id})"

    def _call(self, function: Callable[[Kademlia], Awaitable[T]], return_future: bool) -> T | Future[T]:
        return self._service.submit(function) if return_future else self._service.run(function)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[Kademlia]:
        async with open_kademlia(
            self._config,
            System(),
            self.initial_peers,
            bucket_size=self._bucket_size,
            num_replicas=self._num_replicas,
            startup_timeout=self._startup_timeout,
            ensure_bootstrap_success=self._insist,
            companion=self._companion,
        ) as kademlia:
            node = kademlia.node
            node.gate.listeners.append(functools.partial(self._fail_if_shut_out, node.gate))
            self._fail_if_shut_out(node.gate)
            if grant := node.gate.key.grant:
                logger.info("This peer is the guest %r, invited until %s", grant.name, day_of(grant.expires))
            if node.listening and all(each.is_loopback for each in node.listening):
                logger.info(
                    "Listening on loopback alone. For other machines, set host_maddrs to %s", settings.ALL_INTERFACES
                )
            yield kademlia

    def _fail_if_shut_out(self, gate: Gate) -> None:
        """Or its trainer would go on alone, and take that for the run."""
        if gate.lockout and self._service.alive:
            self._service.fail(JoinError(gate.lockout))


def to_record(value: object, expiration_time: object, subkey: object = None) -> Record:
    """Raises TypeError and ValueError."""
    expiration = max(check_between("expiration_time", expiration_time, -math.inf, math.inf), -1e308)
    try:
        hash(subkey)
    except TypeError:
        raise TypeError(f"a subkey must be hashable, and this {type(subkey).__name__} isn't") from None
    record = Record(PLAIN if subkey is None else pack(subkey), pack(value), expiration)
    if len(record.subkey) > MAX_SUBKEY:
        raise ValueError(f"the subkey takes {len(record.subkey)} bytes, and the limit is {MAX_SUBKEY}")
    if len(record.value) > MAX_VALUE:
        raise ValueError(f"the value takes {len(record.value)} bytes, and the limit is {MAX_VALUE}")
    return record


def from_records(records: list[Record]) -> ValueWithExpiration | None:
    subkeys: dict[Any, ValueWithExpiration] = {}
    for record in records:
        try:
            found = ValueWithExpiration(unpack(record.value), record.expiration)
            if record.subkey == PLAIN:
                return found
            subkeys[unpack(record.subkey)] = found
        except (ProtocolError, TypeError) as error:
            logger.warning("Skipping a malformed record: %s", error)
    return ValueWithExpiration(subkeys, max(each.expiration_time for each in subkeys.values())) if subkeys else None


def check_dht(dht: object) -> None:
    if not isinstance(dht, DHT):
        given = f"{type(dht).__module__}.{type(dht).__name__}".removeprefix("builtins.")  # Hivemind has a DHT too
        raise TypeError(f"dht must be a p2pavg.DHT, not {given}")


def log_visible_maddrs(visible_maddrs: Addresses, only_p2p: bool = False) -> None:
    """Log one line that ends with the first address, for people and launch scripts to copy.

    `only_p2p` is accepted for Hivemind's callers; an id alone can't be dialled here.
    """
    given = list(visible_maddrs) if isinstance(visible_maddrs, Iterator) else visible_maddrs
    addresses, made = parse_addresses(given), _made_key(given)
    level = logging.INFO if logger.isEnabledFor(logging.INFO) else logging.WARNING  # the caller wants to see it
    if not addresses:
        logger.log(level, "This peer is a client, so others can't use it as an initial peer")
        return
    logger.log(level, "Running a DHT instance. Others can join it with --initial-peers %s%s", addresses[0], made)
    if made:
        logger.log(level, "That address ends in the swarm's key, so keep it secret. `p2pavg invite` lets others in")
    if addresses[1:]:
        logger.log(level, "Its other addresses: %s", " ".join(map(str, addresses[1:])))


def _made_key(addresses: Addresses) -> str:
    """The end of their text, if that shows a key."""
    items = addresses if isinstance(addresses, Iterable) and not isinstance(addresses, str) else [addresses]
    shown = split_keys([str(each) for each in items])[1]
    return f"/key/{shown[0]}" if shown else ""

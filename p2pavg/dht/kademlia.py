"""A DHT node on the network thread: users' records, and the library's leases."""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import TypeVar

import trio

from p2pavg.dht import authors
from p2pavg.dht.contacts import Contacts
from p2pavg.dht.holder import RecordHolder
from p2pavg.dht.join import Bootstrap
from p2pavg.dht.leases import TOMBSTONE_MARGIN, Lease, Publisher
from p2pavg.dht.merge import Merger
from p2pavg.dht.messages import (
    FIND,
    MAX_VALUE,
    STORE,
    Find,
    Found,
    Key,
    Receipt,
    Record,
    Space,
    Store,
    StoreEntry,
    StoreOutcome,
)
from p2pavg.dht.queries import LookupResult, Poll, look_up
from p2pavg.dht.records import Held, winners
from p2pavg.dht.routing import position
from p2pavg.errors import ProtocolError
from p2pavg.net.address import Address
from p2pavg.net.host.environment import Environment
from p2pavg.net.identity import PeerID
from p2pavg.net.link import Link
from p2pavg.net.node import Node, NodeConfig, open_node
from p2pavg.net.routes.dialback import DialBack, is_loopback_only
from p2pavg.net.routes.routes import Routes
from p2pavg.net.tasks import call_each, open_tasks
from p2pavg.net.wire import Contact, decode, printable
from p2pavg.status.reporter import Reporter

T = TypeVar("T")
logger = logging.getLogger(__name__)

SPARE_WIDTH = 2  # nodes asked beyond the holders, which still have a record while it is being handed over
MAX_USER_CALLS = 64  # at once; others wait their turn, and leases don't
PUBLISH_ATTEMPTS = 3
WITHDRAW_SECONDS = 1.5
RETURNS_A_MINUTE = 3  # of one contact, that call the merge listeners
WARNING_SECONDS = 10.0


class Kademlia:
    def __init__(
        self, node: Node, nursery: trio.Nursery, initial_peers: Sequence[Address], bucket_size: int, num_replicas: int
    ) -> None:
        self.node = node
        self.merge_listeners: list[Callable[[], None]] = []  # called on new neighbours, and when a contact returns
        self.contacts = Contacts(node, nursery, bucket_size)
        self.table = self.contacts.table
        self.holder = RecordHolder(self.contacts, num_replicas)
        self.dial_back = DialBack(node)
        self._merger = Merger(self.contacts)
        self._bootstrap = Bootstrap(self.contacts, self._merger, initial_peers)
        self.initial_peers = self._bootstrap.initial_peers
        self.reporter = Reporter(
            node, self.dial_back, self.table.by_position.values(), self.contacts.lost, self.initial_peers
        )
        self._num_replicas = num_replicas
        self._publisher = Publisher(node.config.identity, node.env.wall_time())
        self._lease_deadlines: dict[Key, float] = {}
        self._latest: dict[Key, Held] = {}  # the newest lease that is on its way; an older one must not outbid it
        self._user_calls = trio.Semaphore(MAX_USER_CALLS)
        self._returns: deque[tuple[PeerID, float]] = deque(maxlen=64)  # the latest that were news
        self._warned = -math.inf
        self.contacts.arrival_listeners.append(self._on_arrival)
        self.contacts.recovery_listeners.append(self._on_return)
        node.rpc.serve(FIND, self._serve_find)

    async def store(self, key: bytes, record: Record) -> bool:
        """Store a user's record. Return whether a holder has it and none has a newer one."""
        target = Key.of(Space.USER, key)
        held = self._signed(target, record)
        async with self._user_calls:
            return _is_stored(await self._send(target, held, await self._find_holders(target)))

    async def get(self, key: bytes) -> list[Record]:
        """A key's plain record, or one for each of its subkeys."""
        async with self._user_calls:
            return await self._read(Key.of(Space.USER, key))

    async def publish(self, key: str, payload: bytes, ttl: float) -> bool:
        """Set this peer's lease under `key` for `ttl` seconds. Return whether a holder has it."""
        if len(payload) > MAX_VALUE or not 0 < ttl < math.inf:
            raise ValueError(f"a lease needs a finite, positive ttl and at most {MAX_VALUE} bytes")
        target, now = Key.of(Space.LEASE, key.encode()), trio.current_time()
        deadline = max(now + ttl, self._lease_deadlines.get(target, now))
        self._lease_deadlines = {each: end for each, end in self._lease_deadlines.items() if end > now}
        self._lease_deadlines[target] = deadline
        return await self._publish(target, payload, ttl)

    async def withdraw(self, key: str) -> None:
        """End this peer's lease under `key`, as far as that can be done quickly."""
        target = Key.of(Space.LEASE, key.encode())
        remaining = max(0.0, self._lease_deadlines.get(target, -math.inf) - trio.current_time())
        with trio.move_on_after(WITHDRAW_SECONDS):
            await self._publish(target, None, remaining + TOMBSTONE_MARGIN)

    async def fetch(self, key: str) -> list[Lease]:
        """The live leases under `key` that any of its holders has, ordered by peer id."""
        records, leases = await self._read(Key.of(Space.LEASE, key.encode())), []
        for record in records:
            peer_id, ttl = PeerID(record.subkey), record.expiration - self.node.env.wall_time()
            if record.seal and peer_id == self.node.peer_id:
                self._publisher.outrank(record.seal.order)
            if record.seal and not record.seal.withdrawn and ttl > 0:
                leases.append(Lease(peer_id, record.value, ttl, record.author.guest))
        return leases

    async def fetch_as(self, key: str, kind: type[T]) -> list[tuple[Lease, T]]:
        """Those whose payload is a message of that kind."""
        found = []
        for lease in await self.fetch(key):
            try:
                found.append((lease, decode(lease.payload, kind)))
            except ProtocolError as error:
                logger.debug("Skipping the lease of %s under %r: %s", lease.peer_id, key, error)
        return found

    async def _publish(self, key: Key, payload: bytes | None, ttl: float) -> bool:
        # Signed before the first await, so that leases rank in the order of the calls.
        def sign() -> Held:
            return self._signed(key, self._publisher.sign(key, payload, self.node.env.wall_time() + ttl))

        held = sign()
        self._latest[key] = held
        try:
            holders = await self._find_holders(key)
            for _ in range(PUBLISH_ATTEMPTS):
                receipts = await self._send(key, held, holders)
                newer = [receipt.newer for receipt in receipts if receipt.newer]
                if not newer or self._latest.get(key) is not held:
                    return bool(newer) or _is_stored(receipts)
                self._publisher.outrank(max(newer))
                held = self._latest[key] = sign()
            return False
        finally:
            if self._latest.get(key) is held:
                del self._latest[key]

    def _signed(self, key: Key, record: Record) -> Held:
        now = self.holder.now()
        return Held.of(authors.signed(self.node.gate, key, record, now.wall), now)

    async def _read(self, key: Key) -> list[Record]:
        found, now = (await self._look_up(key, key.space)).records, self.node.env.wall_time()
        copies = filter(None, (authors.vetted(self.node.gate, key, each, now) for each in found))
        return winners(key, [*self._local(key), *copies], now)

    def _local(self, key: Key) -> list[Record]:
        now = self.holder.now()
        return [held.at(now) for held in self.holder.stores[key.space].held(key, now)]

    async def _look_up(self, key: Key, space: Space | None) -> LookupResult:
        known, holding = self.table.nearest(key.position, len(self.table)), self.holder.is_holder(key)
        start = [each for each in known if not self.contacts.is_doubtful(each)] or ([] if holding else known)
        width = self._num_replicas + SPARE_WIDTH
        return await look_up(self.contacts, key.position, width, start, space=space, answered=holding)

    async def _find_holders(self, key: Key) -> list[Contact]:
        found = (await self._look_up(key, None)).answered
        current = [link.contact if (link := self.node.connected(each.peer_id)) else each for each in found]
        able = [each for each in [*current, self.node.contact] if each.dialable]
        return sorted(able, key=lambda each: position(each.peer_id) ^ key.position)[: self._num_replicas]

    async def _send(self, key: Key, held: Held, holders: list[Contact]) -> list[Receipt]:
        now = self.holder.now()
        entry = StoreEntry(key, held.at(now), tuple(each.peer_id for each in holders))
        receipts = [(self.node.contact, self.holder.put(entry))] if self.node.peer_id in entry.holders else []
        poll = Poll(self.contacts, STORE, answered=bool(receipts))
        for contact in holders:
            if contact.peer_id != self.node.peer_id:
                poll.ask(contact, Store([entry], now.wall))
        while poll.pending:
            contact, answer = await poll.next()
            receipts += [(contact, answer[0])] if answer else []
        if receipts and all(receipt.outcome is StoreOutcome.REFUSED for _, receipt in receipts):
            self._report_refusal(*receipts[0])
        return [receipt for _, receipt in receipts]

    def _report_refusal(self, holder: Contact, receipt: Receipt) -> None:
        if trio.current_time() - self._warned >= WARNING_SECONDS:
            self._warned = trio.current_time()
            logger.warning("No holder took a record. %s refused it: %s", holder, printable(receipt.reason))

    async def _serve_find(self, link: Link, request: Find) -> Found:
        self.contacts.hear(link)
        near = self.table.nearest(int.from_bytes(request.target), self.table.bucket_size + 1)
        others = [each for each in near if each.peer_id != link.contact.peer_id][: self.table.bucket_size]
        if self.dial_back.is_remote(link):
            others = [each for each in others if not is_loopback_only(each)]  # it would dial its own ports
        records = [] if request.space is None else self._local(Key(request.space, request.target))
        return Found(others, records, self.node.env.wall_time())

    def _on_arrival(self, contact: Contact, returned: bool) -> None:
        if returned:
            self._on_return(contact)
        elif self.table.is_neighbour(contact.peer_id):
            call_each(self.merge_listeners)

    def _on_return(self, contact: Contact) -> None:
        """An overloaded peer falls silent again and again. If all read anew each time, it would stay overloaded."""
        now = self.node.pulse.now()
        if sum(peer_id == contact.peer_id and now - at < 60 for peer_id, at in self._returns) < RETURNS_A_MINUTE:
            self._returns.append((contact.peer_id, now))
            call_each(self.merge_listeners)

    async def _start(self, nursery: trio.Nursery, timeout: float, insist: bool) -> None:
        for task in (self.holder.run, self.holder.sweep, self._merger.run):
            nursery.start_soon(task)
        await self._bootstrap.join(nursery, timeout, insist=insist)
        await self.dial_back.check()
        self.node.set_addresses(self.node.contact.addresses)  # now with the vias that start-up has found
        nursery.start_soon(self.dial_back.run)


def _is_stored(receipts: list[Receipt]) -> bool:
    outcomes = [receipt.outcome for receipt in receipts]
    return (StoreOutcome.STORED in outcomes or StoreOutcome.KNOWN in outcomes) and StoreOutcome.STALE not in outcomes


@asynccontextmanager
async def open_kademlia(
    config: NodeConfig,
    env: Environment,
    initial_peers: Sequence[Address] = (),
    *,
    bucket_size: int = 20,
    num_replicas: int = 5,
    startup_timeout: float = 60.0,
    ensure_bootstrap_success: bool = True,
    companion: Callable[[Kademlia], AbstractAsyncContextManager[object]] = lambda _: nullcontext(),
) -> AsyncIterator[Kademlia]:
    """Open a node and join the network, with a first dial-back if anybody was reached.

    `companion` is open from before the node answers anybody. Raises ListenError and JoinError.
    """
    async with open_node(config, env, Routes) as node, open_tasks() as nursery:
        kademlia = Kademlia(node, nursery, initial_peers, bucket_size, num_replicas)
        async with companion(kademlia):
            await kademlia._start(nursery, startup_timeout, ensure_bootstrap_success)
            yield kademlia
        await kademlia.holder.leave()

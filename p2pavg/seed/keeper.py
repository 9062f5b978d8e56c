"""The keeper: it answers for the runs that a seed has, and learns of others from trainers, seeds and the DHT.

It answers from the moment that its node listens, so that nobody who meets a seed in its restart takes a run for new.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable

import trio

from p2pavg.dht.kademlia import Kademlia
from p2pavg.errors import RemoteError
from p2pavg.net.link import Link
from p2pavg.net.tasks import Signal, open_tasks
from p2pavg.net.wire import printable
from p2pavg.run.keeping import directory
from p2pavg.run.keeping.listing import read_seeds_runs
from p2pavg.run.keeping.messages import (
    ASK_SEED,
    LIST_RUNS,
    STORE_ORDERS,
    About,
    Inquiry,
    OrdersToStore,
    RunSummaries,
    RunSummary,
    Served,
    Stored,
    Transfer,
    best_of,
)
from p2pavg.run.ledger import Ledger
from p2pavg.run.orders import orders_of
from p2pavg.run.record import Record
from p2pavg.run.status import describe_kept
from p2pavg.seed.folder import Folder
from p2pavg.seed.kept_run import KeptRun
from p2pavg.seed.store import NoRoomError, Store
from p2pavg.status.messages import MAX_KEPT_RUNS, Kept

MAX_DOWNLOADS = 4  # at once
LOOK_SECONDS = 60.0
LEDGER_SECONDS = 0.5  # that a diagnosis waits for the disk
RETRY_SECONDS = 2.0  # and the least pause after news of the network


class Keeper:
    def __init__(self, dht: Kademlia, store: Store, tasks: trio.Nursery) -> None:
        self.store = store
        self._dht, self._tasks = dht, tasks
        self._runs: dict[str, KeptRun] = {}
        self._turns = trio.Semaphore(MAX_DOWNLOADS)
        self._refused: dict[str, str] = {}  # the last run whose record was, and why
        self._changes, self._changed = 0, Signal()  # in the network
        self._has_orders = trio.Event()
        self._ledgers: dict[str, Ledger | None] = {}
        self._reading: trio.Event | None = None  # set when they have been read
        for run_id in store.entries:
            self._run(run_id)

    def _run(self, run_id: str) -> KeptRun:
        if run_id not in self._runs:
            self._runs[run_id] = run = KeptRun(self._dht, self.store, run_id, self._turns)
            self._tasks.start_soon(run.run)
        return self._runs[run_id]

    def unkept(self) -> dict[str, str]:
        """The runs for which it has no room, and why."""
        return {run_id: run.failure for run_id, run in self._runs.items() if run.lacks_room} | self._refused

    async def kept(self) -> tuple[Kept, ...]:
        """For a diagnosis: the runs with the latest snapshots. A busy disk leaves their ledgers as they last were."""
        store, gate = self.store, self._dht.node.gate
        saved = {run_id: entries[-1].served.saved for run_id, entries in store.entries.items() if entries}
        records = sorted(store.records.values(), key=lambda each: saved.get(each.run_id, 0))[-MAX_KEPT_RUNS:]
        if self._reading is None or self._reading.is_set():
            self._reading = trio.Event()
            self._tasks.start_soon(self._read_ledgers, [each.run_id for each in records], self._reading)
        with trio.move_on_after(LEDGER_SECONDS):
            await self._reading.wait()
        return tuple(
            describe_kept(it, orders_of(gate, it.run_id), store.served(it.run_id), self._ledgers.get(it.run_id))
            for it in records
        )

    async def _read_ledgers(self, run_ids: list[str], done: trio.Event) -> None:
        self._ledgers = {run_id: await self.store.read_ledger(run_id) for run_id in run_ids}
        done.set()

    async def _note(self, record: Record) -> bool:
        """Return whether it takes snapshots of that run."""
        try:
            await self.store.note(record)
        except NoRoomError as error:
            self._refused = {record.run_id: str(error)}
        return self.store.takes_snapshots and record.run_id in self.store.records

    async def _answer(self, link: Link, inquiry: Inquiry) -> About:
        run_id, store = inquiry.run_id, self.store
        if inquiry.record and inquiry.record.run_id != run_id:
            raise RemoteError("that record is another run's")
        if inquiry.record and await self._note(inquiry.record):
            self._run(run_id).on_offer(Served(inquiry.record.lineage))  # its writer may not have that state itself
            if inquiry.exposure is not None:
                self._run(run_id).on_exposure(inquiry.exposure)
            if inquiry.offered:
                self._run(run_id).on_offer(inquiry.offered, link.contact, leaving=inquiry.leaving)
        run, refused = self._runs.get(run_id), self._refused.get(run_id, "")
        ledger = await store.read_ledger(run_id) if inquiry.with_ledger else None
        return About(
            store.records.get(run_id),
            store.served(run_id),
            ledger,
            is_seed=True,
            takes_snapshots=store.takes_snapshots,
            transfer=run.transfer if run else Transfer(),
            refusal=run.refusal if run else refused,
        )

    async def _store_orders(self, link: Link, request: OrdersToStore) -> Stored:
        gate = self._dht.node.gate
        if link.grant or not all(each.is_owners(gate.key) for each in request.orders):
            raise RemoteError("only an owner can give an order")
        if not gate.has_room_for(request.orders):
            raise RemoteError("it is at its limit of orders of that kind")
        if request.run_id:
            for order in request.orders:
                await self.store.take_rollback(request.run_id, order)
            return Stored()
        gate.add(request.orders)
        await self.store.save()
        return Stored(printable(self.store.obstacle), tuple(gate.guests))

    def _on_orders(self) -> None:
        self.store.apply_orders()
        self._has_orders.set()

    async def _save_orders(self) -> None:
        """Those that come by way of other peers. After a rollback, another seed has a state that this one wants."""
        while True:
            await self._has_orders.wait()
            self._has_orders = trio.Event()
            await self.store.save()
            for run_id, record in self.store.records.items():
                if record.lineage.generation and self.store.takes_snapshots:
                    self._run(run_id).on_offer(Served(record.lineage))

    async def _list(self, *_: object) -> RunSummaries:
        records = self.store.records.items()
        return RunSummaries(tuple(RunSummary(each, best_of(self.store.served(run_id))) for run_id, each in records))

    async def _look_around(self) -> bool:
        """For what happened while this seed was down or cut off."""
        for summary in await read_seeds_runs(self._dht, self._dht.node.peer_timeout):
            if await self._note(summary.record) and summary.best:
                self._run(summary.record.run_id).on_offer(summary.best)
        for run_id in dict.fromkeys(each.run_id for each in await directory.read_listings(self._dht)):
            if record := await directory.read_record(self._dht, run_id):
                await self._note(record)
        await self.store.save()
        return True

    def _on_change(self) -> None:
        self._changes += 1
        self._changed.notify()

    async def _repeat(self, task: Callable[[], Awaitable[bool]], seconds: float, least: float) -> None:
        """Sooner if it fails, or the network changes, but with a pause of `least`."""
        while True:
            changes, succeeded = self._changes, await task()
            await trio.sleep(least)
            with trio.move_on_after(seconds - least if succeeded else 0):
                while changes == self._changes:
                    await self._changed.wait()


@contextlib.asynccontextmanager
async def open_keeper(dht: Kademlia, folder: Folder | None, room: int | None = None) -> AsyncIterator[Keeper]:
    """`room` is for snapshots, in bytes."""
    node = dht.node
    async with open_tasks() as tasks:
        keeper = Keeper(dht, Store(node.env, node.gate, folder, room), tasks)
        node.rpc.serve(ASK_SEED, keeper._answer)
        node.rpc.serve(LIST_RUNS, keeper._list)
        node.rpc.serve(STORE_ORDERS, keeper._store_orders)
        node.gate.listeners.append(keeper._on_orders)
        tasks.start_soon(keeper._save_orders)
        node.contact_listeners.append(keeper._on_change)
        dht.merge_listeners.append(keeper._on_change)
        dht.reporter.unkept, dht.reporter.kept = keeper.unkept, keeper.kept
        announce = functools.partial(directory.announce_seed, dht)
        tasks.start_soon(keeper._repeat, announce, directory.SEED_RENEWAL_SECONDS, RETRY_SECONDS)
        tasks.start_soon(keeper._repeat, keeper._look_around, LOOK_SECONDS, LOOK_SECONDS / 6)
        try:
            yield keeper
        finally:
            node.rpc.withdraw(ASK_SEED)
            node.rpc.withdraw(LIST_RUNS)
            node.rpc.withdraw(STORE_ORDERS)
            node.gate.listeners.remove(keeper._on_orders)

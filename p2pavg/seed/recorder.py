"""The recorder: a seed watches its swarm's runs, whether or not anybody looks, and keeps their histories.

1. It crawls while some run has trainers, and less often in a large swarm. Its own page may ask for more crawls.
2. What a crawl adds is on disk before the next. After `MAX_PARTS`, or a write that failed, it writes the whole again.
3. A history goes when its run is forgotten, and so does the news of its trainers' loss. One of a run that never had a
   round, which nobody can forget, goes a day after its last trainer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import AsyncIterator

import trio

from p2pavg.dht.kademlia import Kademlia
from p2pavg.dht.settings import dialable
from p2pavg.diagnose.diagnosis import Survey
from p2pavg.diagnose.history import History, trainers_of
from p2pavg.diagnose.history_format import Mark, RunHistory
from p2pavg.diagnose.model import Diagnosis
from p2pavg.diagnose.monitor import Monitor
from p2pavg.diagnose.series import joined
from p2pavg.errors import ProtocolError
from p2pavg.net import wire
from p2pavg.net.tasks import open_tasks
from p2pavg.run.keeping.directory import LASTING_SECONDS
from p2pavg.run.orders import orders_of
from p2pavg.run.record import Record
from p2pavg.seed.folder import Folder, HistoryPart
from p2pavg.seed.store import Store

logger = logging.getLogger(__name__)

IDLE_SECONDS = 1.0
LEAST_PAUSE, LONGEST_PAUSE = 10.0, 300.0
LINKS_A_SECOND = 500  # a crawl's bytes and time grow with them
MAX_PARTS = 100


@dataclasses.dataclass
class _Stored:
    """What the folder has of a history."""

    run_id: str  # as its trainers have it, and not made printable
    forgotten: int
    parts: int = MAX_PARTS  # so that the first write is of the whole
    is_behind: bool = False  # a write has failed


class Recorder:
    def __init__(self, dht: Kademlia, store: Store, folder: Folder | None) -> None:
        self._dht, self._node, self._store, self._folder = dht, dht.node, store, folder
        self._stored: dict[str, _Stored] = {}
        self._history = History(self._load(folder) if folder else (), self._node.env.wall_time())
        self._turn = trio.Lock()
        self._going: set[str] = set()  # from the folder
        self._crawl_at = -math.inf
        self._records: dict[str, Record] = dict(store.records)  # at the last crawl

    def _load(self, folder: Folder) -> list[RunHistory]:
        try:
            parts = folder.read_history()
        except OSError as error:
            logger.warning("The runs' histories in %s can't be read: %s", folder.path, error.strerror)
            return []
        runs: dict[str, RunHistory] = {}
        for run_id, forgotten, data in parts:
            try:
                part = wire.decode(data, RunHistory)
                runs[part.run_id] = joined(runs[part.run_id], part) if part.run_id in runs else part
                self._stored[part.run_id] = _Stored(run_id, forgotten)
            except (ProtocolError, ValueError) as error:
                logger.warning("A part of the history of %r is damaged, and left out: %s", run_id, error)
        return list(runs.values())

    @functools.cached_property
    def _monitor(self) -> Monitor:
        """The crawl starts where the seed listens, since its announced address may not work from inside."""
        others = [each.address for each in self._dht.initial_peers if not each.is_self]
        survey = Survey([dialable(self._node.listening[0]), *others], self._node.config.key)
        return Monitor(survey, self._history, asks_seeds=False)

    def histories(self) -> dict[str, RunHistory]:
        return {key: each for key, each in self._history.runs.items() if not self._has_expired(each)}

    def marks(self, run_id: str) -> tuple[Mark, ...]:
        return history.marks if (history := self.histories().get(wire.printable(run_id))) else ()

    def _has_expired(self, history: RunHistory) -> bool:
        if (stored := self._stored.get(history.run_id)) is None:
            return False
        is_old = self._node.env.wall_time() - history.times[-1] > LASTING_SECONDS and not trainers_of(history)
        is_forgotten = len(orders_of(self._node.gate, stored.run_id).forgotten) > stored.forgotten
        return is_forgotten or (is_old and stored.run_id not in self._store.records)

    async def diagnose(self) -> Diagnosis:
        async with self._turn:
            await self._remove_expired()
            self._crawl_at, self._records = trio.current_time() + LEAST_PAUSE, dict(self._store.records)
            diagnosis = await self._monitor.look(self._node.env)
            self._crawl_at += min(max(len(diagnosis.links) / LINKS_A_SECOND, LEAST_PAUSE), LONGEST_PAUSE) - LEAST_PAUSE
            await self._save()
        return diagnosis

    def _has_trainers(self) -> bool:
        """Or has had some. They leave their cards with their initial peers, and send their records to every seed."""
        is_heard = self._dht.reporter.departures.runs_heard() or self._records != self._store.records
        return bool(is_heard) or any(map(trainers_of, self._history.runs.values()))

    async def run(self) -> None:
        while True:
            await trio.sleep(IDLE_SECONDS)
            try:
                async with self._turn:
                    await self._remove_expired()
                is_behind = any(each.is_behind for each in self._stored.values())
                if trio.current_time() >= self._crawl_at and (is_behind or self._has_trainers()):
                    await self.diagnose()
            except Exception:  # the runs matter more than their histories
                logger.exception("A crawl failed")

    async def _remove_expired(self) -> None:
        """And those that have made way for others. What the disk refuses is tried again."""
        if expired := self._stored.keys() - self.histories().keys():
            self._monitor.forget(expired)
            self._dht.reporter.departures.forget(expired)
        self._going |= {self._stored.pop(key).run_id for key in expired}
        for run_id in list(self._going):
            with contextlib.suppress(OSError):
                if self._folder:
                    await self._node.env.compute(math.inf, self._folder.remove_history, run_id)
                self._going.remove(run_id)

    async def _save(self) -> None:
        """An id with a backslash may have been made printable, so it has to wait for its record."""
        exact = {wire.printable(each): each for each in self._store.records}
        for key in self._history.parts.keys() - self._stored.keys():
            if run_id := exact.get(key, "" if "\\" in key else key):
                self._stored[key] = _Stored(run_id, len(orders_of(self._node.gate, run_id).forgotten))
        for key, stored in self._stored.items():
            if self._folder and key in self._history.runs and (key in self._history.parts or stored.is_behind):
                had_failed = any(each.is_behind for each in self._stored.values())
                try:
                    await self._node.env.compute(math.inf, self._write, self._folder, key, stored)
                except OSError as error:
                    stored.is_behind, path = True, self._folder.path
                    if not had_failed:
                        logger.warning("The runs' histories can't be written to %s: %s", path, error.strerror)

    def _write(self, folder: Folder, key: str, stored: _Stored) -> None:
        whole = stored.is_behind or stored.parts >= MAX_PARTS
        for part in [self._history.runs[key]] if whole else self._history.parts[key]:
            folder.save_history(HistoryPart(stored.run_id, stored.forgotten, wire.encode(part)), whole)
        stored.parts, stored.is_behind = 1 if whole else stored.parts + 1, False
        self._going.discard(stored.run_id)


@contextlib.asynccontextmanager
async def open_recorder(dht: Kademlia, store: Store, folder: Folder | None) -> AsyncIterator[Recorder]:
    """A guest's seed crawls only for its own page, since nobody takes a history from it."""
    recorder = await dht.node.env.compute(math.inf, Recorder, dht, store, folder)
    dht.reporter.histories, store.marks = recorder.histories, recorder.marks
    async with open_tasks() as tasks:
        if not dht.node.config.key.guest:
            tasks.start_soon(recorder.run)
        yield recorder

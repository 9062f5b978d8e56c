"""A trainer's part in keeping its run: it recalls and writes the record, tells the seeds, and hands its state over.

1. One trainer writes for all: the one with the least peer id. So does any that knows the run to have finished.
2. It writes when the record or its state has changed, at most every `PACE_SECONDS`, and checks now and then that the
   DHT and the seeds still have it, since either may have lost it in a restart. Any trainer that knows of no record
   looks as often, since its holders may have been down, and the writer tells no other trainer.
3. A trainer that leaves first says so to whoever asks, and then asks others whether they stay with its head. So of
   any two that leave together, at least one hands over. `handover.py` says for how long.
4. One that is alone is told of each other live run with the same model, since their ids may be meant to be the same.
"""

from __future__ import annotations

import logging
import math
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import NamedTuple

import trio

from p2pavg.dht.kademlia import Kademlia
from p2pavg.net.identity import PeerID
from p2pavg.net.link import Link
from p2pavg.net.tasks import Signal, open_tasks
from p2pavg.net.wire import Contact
from p2pavg.reminders import listed, remind
from p2pavg.run import events as e
from p2pavg.run.keeping import directory
from p2pavg.run.keeping.directory import Listing
from p2pavg.run.keeping.handover import Handover, Recipients
from p2pavg.run.keeping.inquiry import Answers, Whom, answering, ask, inquire, read_trainers
from p2pavg.run.keeping.messages import About, Following, Inquiry, Served, best_of
from p2pavg.run.ledger import Ledger
from p2pavg.run.lineage import outranks
from p2pavg.run.messages import Activity
from p2pavg.run.peers import Kept
from p2pavg.run.record import Record, merged
from p2pavg.run.run import Rules, Run

logger = logging.getLogger(__name__)

PACE_SECONDS = 2.0
CHECK_SECONDS = 30.0
BRIEF_SECONDS = 2.0  # for what a trainer that leaves can do without
POLL_SECONDS = 0.1
WITNESSES = 3  # that are asked whether they stay, or whether their run is live
MAX_READERS = 256
MAX_TWINS = 16  # other runs that are looked at, each time


class OwnState(NamedTuple):
    """The state that this trainer would serve."""

    served: Served
    ledger: Callable[[], Ledger]  # which is seldom asked for
    exposure: float | None


class _Reader(NamedTuple):
    link: Link
    following: Following
    heard: float


class Scribe:
    """It only reads `run`, and tells it things through `send`."""

    def __init__(
        self,
        dht: Kademlia,
        run: Run,
        rules: Rules,
        model: bytes,
        own: Callable[[], OwnState | None],
        send: Callable[[e.Event], None],
        say: Callable[[e.Say], None],
    ) -> None:
        self.recipients: Recipients | None = None  # in a handover. Any thread may read it
        self._dht, self._node, self._run, self._rules = dht, dht.node, run, rules
        self._listing, self._own, self._send, self._say = Listing(rules.run_id, model), own, send, say
        self._seeds: dict[PeerID, Contact] = {}  # that have answered
        self._readers: dict[PeerID, _Reader] = {}
        self._told: tuple[Record | None, Served | None] = None, None  # to the seeds
        self._stored: Record | None = None  # in the DHT, at the last look
        self._check_at = self._renew_at = -math.inf
        self._twins: set[str] = set()
        self._leaving = False
        self._changed = Signal()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._dht.merge_listeners.append(self._check_soon)
        try:
            with answering(self._node, self._rules.run_id, self._answer):
                async with open_tasks() as tasks:
                    tasks.start_soon(self._write_on)
                    yield
        finally:
            self._dht.merge_listeners.remove(self._check_soon)

    def poke(self) -> None:
        """Call it when the run may have changed."""
        if self._leaving or self._is_due():
            self._changed.notify()

    def _check_soon(self) -> None:
        self._check_at = -math.inf
        self.poke()

    def _answer(self, link: Link | None, inquiry: Inquiry) -> About:
        if link and inquiry.following:
            self._readers.pop(link.contact.peer_id, None)
            self._readers[link.contact.peer_id] = _Reader(link, inquiry.following, self._node.pulse.now())
            if len(self._readers) > MAX_READERS:
                del self._readers[next(iter(self._readers))]
        own, note, others = self._own(), self._run.note, self._run.others
        is_passed = note.lineage is None or others.ahead_of(note.lineage) is not None
        return About(
            self._run.memory.record,
            (own.served,) if own else (),
            own.ledger() if own and inquiry.with_ledger else None,
            is_behind=is_passed or not (others.complete or self._leaving),
            is_training=note.activity is not Activity.IDLE,
            is_leaving=self._leaving,
        )

    # The record

    async def recall(self) -> None:
        await self._exchange(Inquiry(self._rules.run_id))

    async def _exchange(self, inquiry: Inquiry) -> Answers:
        answers = await inquire(self._dht, inquiry, self._node.peer_timeout, choose_trainers=None)
        self._stored = answers.stored
        self._note_seeds(answers.seeds)
        kept = (Kept(seed, best.latest) for seed, about in answers.seeds.items() if (best := best_of(about.served)))
        self._send(e.Recalled(answers.record, tuple(kept), "" if answers.seeds else self._find_silence(answers)))
        return answers

    def _find_silence(self, answers: Answers) -> str:
        """Who might have had a record: a known seed, or the initial peers if this one has lost all the others too."""
        if answers.errors:
            return listed((f"the seed {seed} gave no answer ({why})" for seed, why in answers.errors.items()), "; ")
        lost = {
            each.peer_id: each for each in (*answers.silent, *(it.contact for it in self._dht.contacts.lost.values()))
        }
        has_joined = any(not each.is_self for each in self._dht.initial_peers)
        if has_joined and lost and all(each.peer_id in lost for each in self._dht.table.contacts):
            return f"it has lost touch with {listed(lost.values())}"
        return ""

    def _note_seeds(self, seeds: Iterable[Contact]) -> None:
        known = {each.peer_id: each for each in seeds}
        known |= {peer_id: each for peer_id, each in self._seeds.items() if peer_id not in known}
        self._seeds = dict(list(known.items())[: directory.MAX_SEEDS])

    def _news(self) -> tuple[Record | None, Served | None]:
        record, own = self._run.memory.record, self._own()
        return record, own.served if own and record else None

    def _is_due(self) -> bool:
        record, others = self._run.memory.record, self._run.others
        is_first = others.complete and all(self._node.peer_id < each.contact.peer_id for each in others.peers)
        is_news = (is_first or bool(record and record.finished)) and self._news() != self._told
        return not self._leaving and (is_news or (is_first and trio.current_time() >= self._check_at))

    async def _write_on(self) -> None:
        while True:
            while not self._is_due():
                with trio.move_on_after(CHECK_SECONDS):
                    await self._changed.wait()
                if self._run.memory.record is None and not (self._leaving or self._is_due()):
                    await self.recall()
            is_check, self._check_at = trio.current_time() >= self._check_at, trio.current_time() + CHECK_SECONDS
            await self._write(is_check)
            await trio.sleep(PACE_SECONDS)

    async def _write(self, is_check: bool) -> None:
        was_told, due = self._told[0], trio.current_time() >= self._renew_at
        self._told = record, offered = self._news()
        exposure = own.exposure if (own := self._own()) else None
        inquiry = Inquiry(self._rules.run_id, record=record, offered=offered, exposure=exposure)
        async with open_tasks(wait=True) as tasks:
            if record and merged([self._stored, record]) != self._stored:
                tasks.start_soon(directory.write_record, self._dht, record)
            answers = await self._exchange(inquiry)
        is_lost = record is not None and record == was_told and answers.stored is None
        if due or is_lost:
            stored = await directory.write_listing(self._dht, self._listing)
            stored &= record is None or await directory.write_record(self._dht, record)
            self._renew_at = trio.current_time() + (directory.RENEWAL_SECONDS if stored else 0)
        if (is_check or not was_told) and self._run.others.complete and not self._run.others.count:
            await self._name_twins()

    async def _name_twins(self) -> None:
        own, listings = self._listing, await directory.read_listings(self._dht)
        others = [each.run_id for each in listings if each.model == own.model and each.run_id not in self._twins]
        for run_id in self._node.env.rng.sample(others, min(len(others), MAX_TWINS)):
            found = [] if run_id == own.run_id else await read_trainers(self._dht, run_id)
            whom = Whom(trainers=[each for each in found if each.peer_id != self._node.peer_id][-WITNESSES:])
            answers = await ask(self._node, whom, Inquiry(run_id), BRIEF_SECONDS)
            if live := [each for each, about in answers.trainers.items() if not about.is_leaving]:
                self._twins.add(run_id)
                text = f"this peer is alone, and {listed(live)} has the same model in the run {run_id!r}"
                self._say(e.Say(f"{text}. If they are meant to train together, give them the same run_id"))

    # Leaving

    async def hand_over(self, downloads: Callable[[], int]) -> None:
        """`downloads` counts those that this trainer is serving."""
        self._leaving = True
        self._send(e.Leaving())
        with trio.move_on_after(BRIEF_SECONDS):
            await self._changed.wait()
            while self._run.memory.is_finishing:  # the others' word that they have finished too may be on its way
                await self._changed.wait()
        own, record = self._own(), self._run.memory.record
        if not (own and record and own.served.latest.birth) or self._run.others.ahead_of(own.served.latest):
            return
        is_last = not await self._does_another_stay(own.served)
        async with open_tasks(wait=True) as tasks:
            if is_last or record.finished:
                tasks.start_soon(self._write_last, record)
            if is_last:
                await self._serve_on(own.served, downloads)

    async def _does_another_stay(self, own: Served) -> bool:
        """Just after a round, the others' word that they have it too is still on its way."""

        def stays(about: About) -> bool:
            has_it = any(each.head == head or outranks(each, own.latest) for each in (it.latest for it in about.served))
            return has_it and not about.is_leaving

        head, donors = own.latest.head, [each for each in self._run.others.peers if each.lineage.has_donor]
        donors.sort(key=lambda each: (each.lineage.head != head, each.activity is Activity.IDLE))
        whom = Whom(trainers=[each.contact for each in donors[:WITNESSES]])
        inquiry = Inquiry(self._rules.run_id)
        answers = await ask(self._node, whom, inquiry, BRIEF_SECONDS, lambda about: 0 if stays(about) else math.inf)
        return any(map(stays, answers.trainers.values()))

    async def _write_last(self, record: Record) -> None:
        with trio.move_on_after(self._rules.news_timeout):
            async with open_tasks(wait=True) as tasks:
                if self._renew_at < trio.current_time():
                    tasks.start_soon(directory.write_listing, self._dht, self._listing)
                if merged([self._stored, record]) != self._stored:
                    await directory.write_record(self._dht, record)

    async def _serve_on(self, own: Served, downloads: Callable[[], int]) -> None:
        node, run_id = self._node, self._rules.run_id
        with trio.move_on_after(BRIEF_SECONDS):
            self._note_seeds(await directory.read_seeds(self._dht))
        handover = Handover(self._rules.load_timeout, node.peer_timeout, trio.current_time(), self._say)
        whom = Whom(seeds=list(self._seeds.values()), guesses=directory.initial_peers(self._dht))
        async with open_tasks() as tasks:
            tasks.start_soon(remind, self._remind)
            while True:
                own = latest.served if (latest := self._own()) else own  # a round that had formed may have ended
                inquiry = Inquiry(run_id, record=self._run.memory.record, offered=own, leaving=True)
                answers = await ask(node, whom, inquiry, node.peer_timeout)
                seeds: dict[Contact, About | str] = {**answers.errors, **answers.seeds}
                self.recipients = handover.judge(own, seeds, self._following(), downloads(), trio.current_time())
                if self.recipients is None:
                    return
                whom = Whom(seeds=self.recipients.seeds)
                await trio.sleep(POLL_SECONDS)

    def _following(self) -> dict[Contact, Following]:
        since = self._node.pulse.now() - 2 * self._node.peer_timeout
        live = (each for each in self._readers.values() if each.heard >= since and each.link.connections)
        return {each.link.contact: each.following for each in live}

    def _remind(self) -> None:
        seeds, readers, transfer = self.recipients or (list(self._seeds.values()), [], None)
        whom = listed([*seeds, *readers]) or "those who are downloading it"
        far = f": {transfer.arrived / 1e6:.1f} of {transfer.total / 1e6:.1f} MB" if transfer and transfer.total else ""
        logger.warning("Handing the state of %r over to %s%s. Ctrl-C skips that", self._rules.run_id, whom, far)

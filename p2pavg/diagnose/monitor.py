"""What a process that watches carries from one crawl to the next: the peers, who has left, and the history.

It takes a run's history from an owner's seed that has one, and goes on with it by its own crawls.
"""

from __future__ import annotations

import dataclasses
import logging
import math

import trio
from msgspec.structs import replace

from p2pavg.diagnose.crawl import Crawl
from p2pavg.diagnose.diagnosis import Survey, analyse
from p2pavg.diagnose.history import History
from p2pavg.diagnose.history_format import MAX_RUNS, MAX_VALUES, RunHistory
from p2pavg.diagnose.model import Diagnosis, defused
from p2pavg.diagnose.observer import TimedAnswer, open_observer
from p2pavg.diagnose.probes import Probes
from p2pavg.errors import NetworkError, ProtocolError
from p2pavg.net import wire
from p2pavg.net.host.environment import Environment
from p2pavg.status.messages import AskHistory

logger = logging.getLogger(__name__)

ASK_SECONDS = 60.0  # between two questions for a history


class Monitor:
    """One `look` at a time. Without `asks_seeds` it has only the history that it sees itself."""

    def __init__(self, survey: Survey, history: History | None = None, *, asks_seeds: bool = True) -> None:
        self._survey, self._history = survey, history or History()
        self._last: Diagnosis | None = None
        self._ask_at = -math.inf if asks_seeds else math.inf
        self._told: dict[str, float] = {}  # the end of each history that has come from a seed

    async def look(self, env: Environment, *, may_probe: bool = True) -> Diagnosis:
        crawl, probes = await dataclasses.replace(self._survey, probe=self._survey.probe and may_probe).gather(env)
        if trio.current_time() >= self._ask_at:
            await self._ask_seeds(env, crawl)
        return await env.compute(math.inf, self._absorb, crawl, probes)

    def _absorb(self, crawl: Crawl, probes: Probes | None) -> Diagnosis:
        """A crawl that reaches nobody may be this machine's fault, so it makes the monitor forget nobody."""
        diagnosis = analyse(crawl, probes, self._last)
        if answerers := crawl.answerers():
            self._survey, self._last = dataclasses.replace(self._survey, known=answerers), diagnosis
        self._history.add(diagnosis)
        return replace(diagnosis, history=tuple(each for each in self._history.runs.values() if len(each.times) > 1))

    async def _ask_seeds(self, env: Environment, crawl: Crawl) -> None:
        """The initial peers come first. A history that the seeds no longer list is of a run that was forgotten."""
        survey, initial = self._survey, {each.peer_id for each in crawl.seeds}
        replies = [each.reply for each in crawl.visits.values() if each.reply and not each.via]
        replies.sort(key=lambda each: str(each.address.peer_id) not in initial)
        sources: dict[str, tuple[TimedAnswer, float]] = {}
        for reply in replies:
            if (status := reply.answer.status) and status.histories is not None and not reply.is_guests:
                self._ask_at = trio.current_time() + ASK_SECONDS
                sources |= {run_id: (reply, end) for run_id, end in status.histories.items() if run_id not in sources}
        if self._ask_at <= trio.current_time():
            return
        for run_id in self._told.keys() - sources.keys():
            del self._told[run_id]
            self._history.drop(run_id, unless_trained=True)
        wanted = [each for each in list(sources)[:MAX_RUNS] if self._told.get(each) != sources[each][1]]
        deadline = trio.current_time() + survey.time_limit
        async with open_observer(env, survey.key, survey.timeout, survey.proxy) as observer:
            for run_id in wanted:
                (seed, end), why = sources[run_id], f"it didn't come within {survey.time_limit:g} s"
                try:
                    with trio.move_on_at(deadline):
                        reply = await observer.ask([seed.address], seed.address.peer_id, AskHistory(run_id))
                        self._history.adopt(await env.compute(math.inf, _read, run_id, reply.answer.history))
                        self._told[run_id] = end
                        continue
                except NetworkError as error:
                    why = str(error)
                logger.warning("The seed at %s gave no history of %r: %s", seed.address, run_id, why)


def _read(run_id: str, data: bytes) -> RunHistory:
    history = wire.decode(data, RunHistory)
    if history.run_id != run_id or not history.generations:
        raise ProtocolError("it sent another run's, or an empty one")
    if len(history.times) * len(history.curves) > MAX_VALUES:
        raise ProtocolError(f"it sent over {MAX_VALUES:,} values")
    return defused(history)

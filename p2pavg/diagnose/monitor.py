"""What a process that watches carries from one crawl to the next: the peers, who has left, and the history.

It takes a run's history from an owner's seed that has one, and goes on with it by its own crawls.
"""

from __future__ import annotations

import dataclasses
import logging
import math
from typing import NamedTuple

import trio
from msgspec.structs import replace

from p2pavg.diagnose.crawl import Crawl
from p2pavg.diagnose.diagnosis import Survey, analyse
from p2pavg.diagnose.history import History
from p2pavg.diagnose.history_format import MAX_RUNS, MAX_VALUES, RunHistory
from p2pavg.diagnose.model import Diagnosis, defused
from p2pavg.diagnose.observer import open_observer
from p2pavg.diagnose.probes import Probes
from p2pavg.errors import NetworkError, ProtocolError
from p2pavg.net import wire
from p2pavg.net.address import Address
from p2pavg.net.host.environment import Environment
from p2pavg.status.messages import AskHistory

logger = logging.getLogger(__name__)

ASK_SECONDS = 60.0  # between two questions for a history


class _Source(NamedTuple):
    seed: Address
    end: float  # of its history


class Monitor:
    """One `look` at a time. Without `asks_seeds` it has only the history that it sees itself."""

    def __init__(self, survey: Survey, history: History | None = None, *, asks_seeds: bool = True) -> None:
        self._survey, self._history = survey, history or History()
        self._last: Diagnosis | None = None
        self._ask_at = -math.inf if asks_seeds else math.inf
        self._told: dict[str, float] = {}  # the end of each history that has come from a seed

    async def look(self, env: Environment, *, may_probe: bool = True) -> Diagnosis:
        crawl, probes = await dataclasses.replace(self._survey, probe=self._survey.probe and may_probe).gather(env)
        listed = set(self._told)
        if trio.current_time() >= self._ask_at and (sources := _sources(crawl)) is not None:
            self._ask_at = trio.current_time() + ASK_SECONDS
            await self._ask_seeds(env, sources)
        return await env.compute(math.inf, self._absorb, crawl, probes, listed - self._told.keys())

    def forget(self, run_ids: set[str]) -> None:
        self._history.drop(run_ids)
        if last := self._last:
            runs, lost = (it for it in last.runs if it.run_id not in run_ids), last.departed
            self._last = replace(last, runs=tuple(runs), departed=tuple(it for it in lost if it.run_id not in run_ids))

    def _absorb(self, crawl: Crawl, probes: Probes | None, unlisted: set[str]) -> Diagnosis:
        """A crawl that reaches nobody may be this machine's fault, so it makes the monitor forget nobody.

        A run that has no trainers, and whose history the seeds no longer list, has been forgotten. Its loss is still
        news if they have all restarted since, for one with no folder lists nothing then.
        """
        diagnosis = analyse(crawl, probes, self._last)
        self._history.drop(unlisted := unlisted - {run.run_id for run in diagnosis.runs if run.peers})
        seeds = (it.status for it in crawl.visits.values() if it.status and it.status.histories is not None)
        uptime = max((each.process.uptime or 0.0 for each in seeds), default=0.0)
        if forgotten := unlisted & {run.run_id for run in diagnosis.runs if (run.seconds_since_step or 0.0) < uptime}:
            self.forget(forgotten)
            diagnosis = analyse(crawl, probes, self._last)
        if answerers := crawl.answerers():
            self._survey, self._last = dataclasses.replace(self._survey, known=answerers), diagnosis
        self._history.add(diagnosis)
        return replace(diagnosis, history=tuple(each for each in self._history.runs.values() if len(each.times) > 1))

    async def _ask_seeds(self, env: Environment, sources: dict[str, _Source]) -> None:
        survey, self._told = self._survey, {run_id: end for run_id, end in self._told.items() if run_id in sources}
        deadline = trio.current_time() + survey.time_limit
        async with open_observer(env, survey.key, survey.timeout, survey.proxy) as observer:
            for run_id, (seed, end) in sources.items():
                if self._told.get(run_id) == end:
                    continue
                try:
                    with trio.fail_at(deadline):
                        reply = await observer.ask([seed], seed.peer_id, AskHistory(run_id))
                    self._history.adopt(await env.compute(math.inf, _read, run_id, reply.answer.history))
                    self._told[run_id] = end
                except (NetworkError, trio.TooSlowError) as error:
                    why = str(error) or f"it didn't come within {survey.time_limit:g} s"
                    logger.warning("The seed at %s gave no history of %r: %s", seed, run_id, why)


def _sources(crawl: Crawl) -> dict[str, _Source] | None:
    """By run, the latest first, or None if no owner's seed has answered. An initial peer is preferred."""
    initial = {each.peer_id for each in crawl.seeds}
    replies = [each.reply for each in crawl.visits.values() if each.reply and not each.via and not each.reply.is_guests]
    replies.sort(key=lambda each: str(each.address.peer_id) in initial)
    lists = [(it.address, it.answer.status.histories) for it in replies if it.answer.status]
    if all(ends is None for _, ends in lists):
        return None
    sources = {run_id: _Source(seed, end) for seed, ends in lists for run_id, end in (ends or {}).items()}
    return dict(sorted(sources.items(), key=lambda each: -each[1].end)[:MAX_RUNS])


def _read(run_id: str, data: bytes) -> RunHistory:
    history = wire.decode(data, RunHistory)
    if history.run_id != run_id or not history.generations:
        raise ProtocolError("it sent another run's, or an empty one")
    if len(history.times) * len(history.curves) > MAX_VALUES:
        raise ProtocolError(f"it sent over {MAX_VALUES:,} values")
    return defused(history)

"""For how long a trainer that leaves goes on serving, when no trainer that stays has its state. Pure.

1. It waits for each seed that takes snapshots, until that has its state or a better one, or refuses. One that is
   lost has `patience` to come back, as from a restart.
2. It waits for each reader that follows the run, until that has its head or won't take it.
3. It lets other downloads from it end, such as a joiner's.
4. All that ends after `timeout`, and it gives up earlier on one whose speed shows that it would take longer.
5. If it leaves a seed without its state, it says why, and what that seed has.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from p2pavg.net.identity import PeerID
from p2pavg.net.wire import Contact, printable
from p2pavg.run.events import Say
from p2pavg.run.keeping.messages import About, Following, Served, Transfer, best_of, is_wanted

MEASURE_SECONDS = 10.0  # of a download, before its speed is believed
GAP_SECONDS = 1.0  # between the two parts of a joiner's download


class Recipients(NamedTuple):
    seeds: list[Contact]
    readers: list[Contact]
    transfer: Transfer  # of them all


class Handover:
    def __init__(self, timeout: float, patience: float, now: float, say: Callable[[Say], None]) -> None:
        self._timeout, self._deadline, self._say = timeout, now + timeout, say
        self._patience, self._start = patience, now
        self._heard: dict[PeerID, float] = {}
        self._has: dict[PeerID, Served | None] = {}  # what each seed last had
        self._began: dict[PeerID, tuple[float, Transfer]] = {}
        self._given_up: set[PeerID] = set()
        self._busy_until = -math.inf

    def judge(
        self,
        own: Served,
        seeds: Mapping[Contact, About | str],
        readers: Mapping[Contact, Following],
        downloads: int,
        now: float,
    ) -> Recipients | None:
        """`seeds` has why for one that gave no answer. None means that it may leave."""
        wanting = {seed: about for seed, about in seeds.items() if self._wants(own, seed, about, now)}
        transfers = {seed: Transfer() if isinstance(about, str) else about.transfer for seed, about in wanting.items()}
        awaited = Recipients(list(transfers), [], Transfer())
        for reader, following in readers.items():
            if own.lineage.head not in following.settled and reader.peer_id not in self._given_up:
                if why := self._find_delay(reader, following.transfer, now):
                    self._give_up(reader, f"the reader {reader} won't get epoch {own.lineage.epoch}: {why}")
                else:
                    awaited.readers.append(reader)
                    transfers[reader] = following.transfer
        if transfers:
            arrived, total = sum(it.arrived for it in transfers.values()), sum(it.total for it in transfers.values())
            return awaited._replace(transfer=Transfer(arrived, total))
        if downloads and not self._given_up:
            self._busy_until = now + GAP_SECONDS
        return awaited if now < min(self._busy_until, self._deadline) else None

    def _wants(self, own: Served, seed: Contact, about: About | str, now: float) -> bool:
        if isinstance(about, str):
            why = about if now - self._heard.get(seed.peer_id, self._start) >= self._patience else None
        elif not about.takes_snapshots:
            self._say(Say(f"the seed {seed} keeps no snapshots, so the run's state goes with this peer", warning=False))
            return False
        else:
            self._has[seed.peer_id] = best = best_of(about.served)
            self._heard[seed.peer_id] = now
            if not is_wanted(own, about.served, about.record):
                if best and seed.peer_id in self._began:
                    self._say(Say(f"the seed {seed} has kept epoch {own.latest.epoch}", warning=False))
                return False
            why = printable(about.refusal) or self._find_delay(seed, about.transfer, now)
        if why:
            has = self._has.get(seed.peer_id)
            known = f"It has {has.latest}" if has else "It has no snapshot of this run"
            self._give_up(
                seed,
                f"the seed {seed} hasn't kept {own.latest}: {why}. {known + '. ' if seed.peer_id in self._has else ''}"
                "Later work is only in the trainers' own checkpoints",
            )
        return not why

    def _find_delay(self, follower: Contact, transfer: Transfer, now: float) -> str | None:
        limit = f"load_state_timeout={self._timeout:g}"
        if now >= self._deadline:
            return f"it took longer than {limit}"
        since, first = self._began.get(follower.peer_id, (now, Transfer()))
        if not 0 < first.arrived <= transfer.arrived or first.total != transfer.total:
            since, first = now, transfer
        self._began[follower.peer_id] = since, first
        if now - since < MEASURE_SECONDS:
            return None
        rate = (transfer.arrived - first.arrived) / (now - since)
        if transfer.total - transfer.arrived <= rate * (self._deadline - now):
            return None
        return f"its {transfer.total / 1e6:.1f} MB would take longer than {limit}, at {rate / 1e6:.2f} MB/s"

    def _give_up(self, follower: Contact, text: str) -> None:
        self._given_up.add(follower.peer_id)
        self._say(Say(text))

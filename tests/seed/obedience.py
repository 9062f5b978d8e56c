"""Follows a run that its owners give orders about, and checks each round and each adoption against those.

A round is *tainted* if it was committed with a guest in it later than `TIMEOUT` after that was put out, or comes after
such a round. Only that guest may ever have it. The start of a generation must have the bits that the trainers had at
its target, and all else in that generation must come from its start.
"""

import math
from collections import Counter, defaultdict
from contextlib import contextmanager

import torch
import trio

from p2pavg.optim.site import tensors
from p2pavg.run import events
from p2pavg.run.lineage import FIRST_ERA
from p2pavg.run.messages import Advance
from p2pavg.run.orders import orders_of
from tests.optim.trainers import flat
from tests.sim.chronicle import Chronicle
from tests.sim.ledger import require

RUN, TIMEOUT = "run", 4
OUT, CHEAP = "a revoked trainer is out, and stays out", "a revocation costs the others at most a round"
BACK, ONE = "after a rollback every trainer has the snapshot's bits", "rollbacks end in one history"
FREE, CALM = "a forgotten run's id is free", "an order is no error in a diagnosis"


def orders_at(peer):
    return orders_of(peer.dht.node.gate, RUN)


def is_downloading(pupil):
    return bool(getattr(pupil.driver._run.mode, "_downloading", False))


def is_finishing(pupil):
    return pupil.driver._run._asking is events.Intent.FINISH


MOMENTS = {
    "a commit": lambda pupil: pupil.matchmaker.participant.round and pupil.matchmaker.participant.ready,
    "a download": is_downloading,
    "a finish": is_finishing,
    "a round": lambda pupil: pupil.matchmaker.participant.round,
}


class Obedience(Chronicle):
    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.put_out = defaultdict(lambda: math.inf)  # when, by name
        self.tainted = {}  # by head, the name
        self._states = {}  # by head, the shared parameters and a digest of those with the outer optimizer's state
        self._heard_at = {}  # when each pupil last got an order
        self._sent_back = {}  # the position at which each has just come into another era

    def is_out(self, pupil):
        return self.put_out[pupil.name] <= trio.current_time()

    def follow(self, pupil):
        super().follow(pupil)
        stepper = pupil.opt._stepper
        obey = stepper._obey

        def watch(order, news):
            if not pupil.has_loaded_parts:  # between two orders, no rank is changing its part
                self.note_state(pupil)
            era = pupil.position.current.era
            if isinstance(order, events.Launch):
                self._check_launch(pupil)
            news = obey(order, news)
            if isinstance(order, events.Adopt):
                self._check_adoption(pupil, era)
            return news

        def on_order():
            self._heard_at[pupil] = trio.current_time()
            for target, _, start in orders_at(pupil.peer).rollbacks.values():  # as a round that changes nothing
                self.advances.setdefault(start.head, Advance(target.head, target.fragment, start, None))
            if not self.is_out(pupil):
                moment = next((name for name, is_now in MOMENTS.items() if is_now(pupil)), "between rounds")
                self.counts[f"orders heard: {moment}"] += 1

        stepper._obey = watch
        pupil.node.gate.listeners.append(on_order)

    # Revocations

    def _on_commit(self, pupil, weighing, advance):
        is_new, now = advance.child.head not in self.advances, trio.current_time()
        super()._on_commit(pupil, weighing, advance)
        late = [each.name for each in weighing.contributions.values() if now > self.put_out[each.name] + TIMEOUT]
        require(not late or self.is_out(pupil), OUT, f"{pupil} has had a round with {late}")
        if is_new and (name := self.tainted.get(advance.parent) or next(iter(late), None)):
            self.tainted[advance.child.head] = name

    def check_untainted(self, lineage, whose):
        name = self.tainted.get(lineage.head)
        require(not name, OUT, f"{whose} has {lineage}, with later work of {name}")

    # Rollbacks

    def note_state(self, pupil):
        if (lineage := pupil.position.lineage) and lineage.head not in self._states:
            self._states[lineage.head] = self._read_state(pupil)

    def _read_state(self, pupil):
        shared, state = pupil.outer_state()
        return flat(shared), tensors.fast_digest([*shared, *state])

    def _check_launch(self, pupil):
        own, latest = pupil.position.current, orders_at(pupil.peer).latest
        is_stale = latest and own.birth and latest.start.era > own.era
        has_just_heard = self._heard_at.get(pupil) == trio.current_time()
        require(not is_stale or has_just_heard, BACK, f"{pupil} knows of the rollback, and goes on from {own}")

    def _check_adoption(self, pupil, era):
        own = pupil.position.current
        require(own.era >= era, ONE, f"{pupil} has gone from generation {era[0]} to {own}")
        if own.era == FIRST_ERA:
            return
        rollback = orders_at(pupil.peer).rollbacks.get(own.era)
        require(rollback and rollback.start.head in self._history(own.head), BACK, f"{pupil} has taken {own}")
        is_start = own.head == rollback.start.head
        if expected := self._states.get(rollback.target.head if is_start else own.head):
            require(self._read_state(pupil)[1] == expected[1], BACK, f"{pupil} has other bits at {own}")
            self.counts["adoptions of a snapshot" if is_start else "adoptions of what followed one"] += 1
        require(expected or not is_start, BACK, f"no trainer ever had {rollback.target}")
        if own.era != era:
            self._sent_back[pupil] = pupil.position

    @contextmanager
    def call(self, pupil):
        with super().call(pupil):
            yield
        if (own := pupil.position.lineage) and not self.is_out(pupil):
            self.check_untainted(own, pupil)
        if (taken := self._sent_back.pop(pupil, None)) and pupil.opt._stepper.replica.has_copies:
            require(not pupil.opt._stepper.inner.state, BACK, f"{pupil} has kept its inner optimizer's state")
        if taken and taken.current.head == own.head:
            weights = self._read_state(pupil)[0]
            require(torch.equal(pupil.parameters, weights), BACK, f"{pupil}'s model isn't that of {own}")
            require(sum(pupil.opt.ledger.values()) == own.samples, BACK, f"{pupil}'s ledger isn't that of {own}")

    def _check_work(self, pupil, old, new, warnings):
        if new.era == old.era:
            super()._check_work(pupil, old, new, warnings)
        self.counts["rollbacks that took samples from a trainer"] += new.era > old.era and new.samples < old.samples

"""Follows every lineage and every call of a simulated training run, and checks promises 6 to 8 as they happen."""

import logging
import re
from collections import defaultdict
from contextlib import contextmanager

import trio

from p2pavg.optim.site import tensors
from p2pavg.run import events
from tests.sim.ledger import REMINDER, Causes, require
from tests.sim.world import current_process

SANE = 1e3  # the model's values are about 1, and wild ones a million
WORK, PACE, HOME = "no work is lost silently", "a broken peer costs one timeout", "a bad number stays at home"
BITS = "equal heads have equal bits"


class Chronicle(logging.Handler):
    def __init__(self):
        super().__init__(logging.INFO)
        self.causes = defaultdict(Causes)  # by peer id
        self.network_cut = False
        self.advances = {}  # by the head that each led to
        self.commits = defaultdict(list)  # pupil -> the time and the meeting of each round that it committed
        self.warnings = defaultdict(list)  # by process
        self.poisoned = set()  # the peers that were ever given a bad number
        self.diverging = set()  # those of them whose gradients have the wrong sign, and grow with every step
        self.may_drift = False  # a peer had no way to get its lineage's parameters back
        self.ruined = set()  # heads that took a wild update which had no sound one to be compared to
        self._bits, self._checked = {}, set()
        self._quiet_since = {}  # by the process of a trainer that is in a call
        self._callers = {}  # those trainers, likewise

    def emit(self, record):
        if record.exc_info:
            raise record.exc_info[1]
        if (process := current_process.get()) in self._quiet_since:
            self._quiet_since[process] = trio.current_time()
        if record.levelno >= logging.WARNING:
            self.warnings[process].append(record.getMessage())

    def follow(self, pupil):
        send = pupil.driver.send

        def overhear(event):
            if isinstance(event, events.Committed):
                self._on_commit(pupil, event.weighing, event.advance)
            send(event)

        pupil.driver.send = overhear

    def _on_commit(self, pupil, weighing, advance):
        self.commits[pupil].append((trio.current_time(), weighing))
        head = advance.child.head
        require(self.advances.setdefault(head, advance) == advance, BITS, f"{pupil} read its round differently")
        sound = [id_ for id_, each in weighing.counted.items() if 0 < each.update.norm < SANE]
        outnumbered = (advance.norm or 0) > 0 and len(sound) * 2 < len(weighing.counted)
        if self.diverging & weighing.counted.keys():  # then it takes a majority, and clipping
            outnumbered |= len(set(sound) - self.diverging) < 2 or not pupil.opt._stepper.replica.has_copies
        if advance.parent in self.ruined or outnumbered:
            self.ruined.add(head)
        elif not self.may_drift:
            wronged = [weighing.label(id_) for id_ in weighing.spoiled if id_ not in self.poisoned]
            require(not wronged or self.ruined, HOME, f"the sound update of {wronged} was thrown away")

    @contextmanager
    def call(self, pupil):
        """Around each call of a trainer into its optimizer."""
        before, process = pupil.position, pupil.process
        adoptions, said = pupil.opt._stepper.adoptions, len(self.warnings[process])
        self._quiet_since[process], self._callers[process] = trio.current_time(), pupil
        try:
            yield
        finally:
            del self._quiet_since[process]
        if before.lineage and pupil.opt._stepper.adoptions != adoptions:
            self._check_work(pupil, before.lineage, pupil.position.current, self.warnings[process][said:])
        self.check_state(pupil)

    def _history(self, head):
        heads = [head]
        while head in self.advances:
            heads.append(head := self.advances[head].parent)
        return heads

    def _check_work(self, pupil, old, new, warnings):
        require(new.samples >= old.samples, WORK, f"{pupil} gave up {old} for {new}")
        require(not old.is_unrelated_to(new), WORK, f"{pupil}'s run was overwritten by another")
        kept = set(self._history(new.head))
        fork = next((self.advances.get(head) for head in self._history(old.head) if head in kept), None)
        if lost := old.samples - (fork.child.samples if fork else 0):
            counts = [int(count) for each in warnings for count in re.findall(r"drops (?:up to )?(\d+) samples", each)]
            require(sum(counts) >= lost, WORK, f"{pupil} dropped {lost} samples, and said only {warnings}")

    def check_state(self, pupil):
        """It leaves a replica alone that has yet to settle, since reading that would settle it."""
        replica, lineage = pupil.opt._stepper.replica, pupil.position.lineage
        is_settled = pupil.has_whole_state and all(each.is_settled for each in pupil.replicas)
        if lineage is None or not is_settled or (pupil, lineage.head) in self._checked:
            return
        self._checked.add((pupil, lineage.head))
        shared, state = pupil.outer_state()
        values = [*shared, *state]
        require(tensors.are_finite(values), HOME, f"{pupil}'s shared state isn't finite")
        if lineage.head not in self.ruined:
            require(tensors.norm(shared) < SANE, HOME, f"{pupil}'s shared parameters are wild")
        bits = tensors.fast_digest([*values, *(each for _, each in sorted(replica.extras.values.items()))])
        require(self.may_drift or self._bits.setdefault(lineage.head, bits) == bits, BITS, f"{pupil} at {lineage}")

    async def watch_for_silence(self):
        while True:
            await trio.sleep(1)
            now = trio.current_time()
            for process, since in self._quiet_since.items():
                if self._callers[process].is_held_up:
                    self._quiet_since[process] = now
                else:
                    require(now - since <= REMINDER + 1, "no silent wait", f"{process.host.ip} says nothing")

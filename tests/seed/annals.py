"""Follows a run's whole life, and checks promise 11 as it goes. It ranks by its own count, and reads no record.

A second *birth*, which is a round with work on top of none, is a run started from scratch. That is excused only if
none of its members could have known better. A member could, if before its first call

- a seed that it reached had the run's record, and stayed up for long enough to say so; or
- a trainer with work was live in the same network, likewise; or
- the plain DHT node had been given the record: by a trainer that left, or that had work for `GRACE` beside it.

So could one that had heard of a second epoch before it launched. That leaves the founders, who began before any work,
those who came while every holder was down, or said that they start alone, and those who came after work that died
before it could be written.
"""

import contextlib
from collections import Counter, defaultdict

import trio

from p2pavg.run import events
from p2pavg.seed.snapshot_file import open_part
from tests.sim.chronicle import BITS, Chronicle
from tests.sim.ledger import require

RUN, TIMEOUT = "run", 4
GRACE = 3 * TIMEOUT  # for news to get round, though a lost peer is in its way
SCRATCH, KEPT, FINAL = "nobody starts a run from scratch", "a seed gives a run back", "only the final model is final"
CREDIT, DATA, GOES_ON = "the ledger adds up", "no sample is counted twice", "a trainer goes on"


def raw(values):
    return b"".join(each.detach().numpy().tobytes() for each in values)


class Annals(Chronicle):
    def __init__(self):
        super().__init__()
        self.students, self.counts = [], Counter()
        self.births = []  # the lineage that each led to
        self.worked = {}  # the lineages that have work under RUN, by head
        self.ends = {}  # those at which a trainer's `finish` returned
        self.shared_slots = set()  # that two live trainers had at once, as they may after a split
        self._weights = {}  # by head
        self._credits = defaultdict(Counter)  # by head, the samples of each name
        self._read = defaultdict(Counter)  # by head, those of each slot, also where they got no weight
        self._data = defaultdict(frozenset)  # by head, each slot and index that it has counted
        self._opened = set()  # files

    def size(self, lineage):
        """A fork has nothing yet."""
        return (self._credits[lineage.head].total(), lineage.rounds) if lineage.head in self.worked else (0, 0)

    def has_work(self, student):
        return (lineage := student.position.lineage) is not None and lineage.head in self.worked

    def follow(self, student):
        super().follow(student)
        self.students.append(student)
        stepper, send = student.opt._stepper, student.driver.send
        obey = stepper._obey

        def overhear(event):
            for each in event.others.peers if isinstance(event, events.Heard) else ():
                student.has_heard |= each.lineage.head in self.worked and each.lineage.epoch > 1
            send(event)

        def watch(order, news):
            self._note_weights(student)
            if isinstance(order, events.Launch):
                student.had_heard = student.has_heard
            return obey(order, news)

        student.driver.send, stepper._obey = overhear, watch

    # Rounds

    def _on_commit(self, pupil, weighing, advance):
        is_new, child = advance.child.head not in self.advances, advance.child
        super()._on_commit(pupil, weighing, advance)
        if not is_new:
            return
        members = {self._find(id_, advance.parent): each.uncounted.samples for id_, each in weighing.counted.items()}
        self._count(members, advance)
        read = [(each.slot, each.uncounted.samples) for each in weighing.current.values() if each.slot is not None]
        self._read[child.head] = sum((Counter(dict([each])) for each in read), self._read[advance.parent])
        if pupil.opt.run_id != RUN:
            return
        for each in members:
            self._check_start(each, weighing.parent)
        if advance.parent in self.worked:
            self.worked[child.head] = child
        elif members:
            for each in members:
                self._check_birth(each)
            self.counts["excused second births"] += bool(self.births)
            self.worked[child.head] = child
            self.births.append(child)

    def _find(self, peer_id, head):
        named = [each for each in self.students if each.id == peer_id and each.position.launched]
        return next(each for each in reversed(named) if each.position.current.head == head)

    def _count(self, members, advance):
        head, data = advance.child.head, set(self._data[advance.parent])
        self._credits[head] = self._credits[advance.parent] + Counter({each.name: it for each, it in members.items()})
        total = self._credits[head].total()
        require(total == advance.child.samples, CREDIT, f"{advance.child} has counted {total} samples")
        for student, count in members.items():
            for slot, index in student.sent(count):
                is_new = (slot, index) not in data or slot in self.shared_slots
                require(is_new, DATA, f"{student} has sample {index} of slot {slot} again, for {advance.child}")
                data.add((slot, index))
                self.counts["samples of slots"] += 1
        self._data[head] = frozenset(data)

    def _check_birth(self, student):
        until = min(student.entered + GRACE, trio.current_time())
        holders = [each for each in student.holders if each.died > until]
        require(not holders, SCRATCH, f"{student} did, though {holders} remembered it")
        require(not student.had_heard, SCRATCH, f"{student} did, though it had heard of a second epoch")

    def _check_start(self, student, parent):
        """A trainer without work of its own starts from no less than the seeds had."""
        offers, student.offers = student.offers, {}
        for seed, lineage in offers.items():
            is_enough = self.size(parent) >= self.size(lineage) or seed.died <= trio.current_time()
            require(is_enough, KEPT, f"{student} trains from {parent}, though {seed} has {lineage}")

    def _check_work(self, pupil, old, new, warnings):
        require(new.head in self.worked or old.head not in self.worked, SCRATCH, f"{pupil} gave the run up for {new}")
        if old.head in self.worked or new.head not in self.worked:  # a fork gives way, whatever it has
            super()._check_work(pupil, old, new, warnings)

    # States

    def check_state(self, pupil):
        super().check_state(pupil)
        if lineage := pupil.position.lineage:
            ledger, own = dict(pupil.opt.ledger), self._credits[lineage.head]
            require(ledger == own, CREDIT, f"{pupil} has {ledger} at {lineage}, and not {own}")
            slots, own = dict(pupil.position.ledger.slots), self._read[lineage.head]
            require(slots == own, CREDIT, f"{pupil}'s slots have {slots} at {lineage}, and not {own}")

    def _note_weights(self, student):
        if lineage := student.position.lineage:
            weights = raw(student.opt._stepper.replica.shared)
            require(self._weights.setdefault(lineage.head, weights) == weights, BITS, f"{student} at {lineage}")

    def check_weights(self, weights, lineage, whose):
        for each in self.students if lineage.head not in self._weights else ():
            if each.position.lineage and each.position.lineage.head == lineage.head:
                self._note_weights(each)
        require(self._weights.get(lineage.head) == weights, KEPT, f"{whose} isn't what the trainers had at {lineage}")

    def check_reading(self, reading, whose):
        self.check_weights(raw(reading.snapshot.tensors.values()), reading.lineage, whose)
        require(reading.lineage.head in self.worked or not self.births, SCRATCH, f"{whose} is untrained")

    def check_folder(self, seed):
        """All that it lists opens, and it never has less than it had."""
        for entry in seed.keeper.store.entries.get(RUN, ()):
            if (key := (seed.peer.process, entry.file)) not in self._opened:
                self._opened.add(key)
                with contextlib.closing(open_part(seed.host, seed.path / "snapshots" / entry.file, own=False)) as part:
                    header = part._file.header
                    size = sum(each.size for each in part.manifest.layouts[: header.count])
                    self.check_weights(b"".join(part.chunks())[:size], entry.served.lineage, f"{seed}'s snapshot")
                names = dict(header.ledger.names)
                require(names == self._credits[header.lineage.head], CREDIT, f"{seed} has {names} at {header.lineage}")
                self.counts["snapshots opened"] += 1
        best = max(map(self.size, seed.lineages), default=(0, 0))
        require(best >= seed.had, KEPT, f"{seed} had {seed.had} samples and rounds, and now has {best}")
        seed.had = best

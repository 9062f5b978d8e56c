"""Who takes part in a run's life: trainers that come back, seeds that die as they write, and a reader that follows."""

import contextlib
import math
from dataclasses import dataclass, field
from unittest import mock

import trio

from p2pavg.optim.reading import Reader
from p2pavg.optim.sampler import SlotSampler
from p2pavg.run.keeping.follower import Follower
from p2pavg.run.keeping.reader import NotServedError
from p2pavg.state.download import NoStateError
from tests.seed.annals import FINAL, KEPT, RUN, raw
from tests.seed.seeds import Seed
from tests.sim.ledger import require
from tests.sim.pupils import BATCH, Pupil

DATASET = 1 << 20  # more than any slot reads, so all is in one pass


@dataclass(eq=False, repr=False)
class Student(Pupil):
    """`run` is its `Life`."""

    began: float = 0.0  # to join the network
    entered: float = math.inf  # at its first call
    working_since: float = math.inf
    died: float = math.inf  # or began to leave
    holders: tuple = ()  # who remembered the run when it entered
    offers: dict = field(default_factory=dict)  # what the seeds had then, if it had no work
    has_heard: bool = False  # of a second epoch
    had_heard: bool = False  # when it last launched
    must_leave: bool = False
    has_raised: bool = False
    drawn: list = field(default_factory=list)  # the slot and the index of each sample
    _indices: object = None
    _unstepped: int = 0  # of those

    def live(self, saved, *, loads_first):
        if saved:
            self.resume(saved)
            self.drawn = list(saved["drawn"])
        if loads_first:
            self.attempt(self.opt.load_state_from_peers)
        while not self.must_leave and self.opt.global_step < self.run.goal:
            self.step()
        if not self.must_leave and self.attempt(self.opt.finish) and self.run.ledger.has_work(self):
            self.finished = True
            self.run.ledger.ends[self.position.current.head] = self.position.current
        self.save()

    def attempt(self, call, **options):
        if self.entered == math.inf:
            self.run.on_entry(self)
        returned = super().attempt(call, **options)
        if self.run.ledger.has_work(self):
            self.working_since = min(self.working_since, trio.current_time())
        return returned

    def step(self):
        if not self.run.has_sampler or self.attempt(self._draw):
            super().step()

    def _draw(self):
        self._indices = self._indices or iter(SlotSampler(self.opt, DATASET))
        indices = [next(self._indices) for _ in range(BATCH)]
        self.drawn += [(self.opt.slot, each) for each in indices]
        if any(each is not self and each.driver._slot == self.opt.slot for each in self.run.live):
            self.run.ledger.shared_slots.add(self.opt.slot)

    def sent(self, count):
        """What is in flight, but for a checkpoint's samples that have come back under another slot."""
        end = len(self.drawn) - self._unstepped - (self.position.done - self.position.launched).samples
        return [each for each in self.drawn[max(end - count, 0) : max(end, 0)] if each[0] == self.driver._slot]

    def sleep(self, seconds):
        self._unstepped = BATCH
        super().sleep(seconds)
        self._unstepped = 0

    def _keep(self, saved):
        super()._keep(saved | {"drawn": list(self.drawn)})


class _PowerCut(Exception):
    pass


@dataclass(eq=False)
class Spell:
    """For how long a holder of the record has been up."""

    name: str
    since: float
    died: float = math.inf

    def __repr__(self):
        return self.name


class MortalSeed(Seed):
    """Its disk takes `latency` for each call. It dies in the one that `doom` counts down to."""

    def __init__(self, world, path, latency, **options):
        super().__init__(world, path, **options)
        self.latency, self.doom, self.spell = latency, math.inf, None
        self.had = (0, 0)
        self.cut_short = 0
        self.host.compute = self._compute

    def __repr__(self):
        return self._options["name"]

    @property
    def lineages(self):
        """A joiner gets these, and a reader those before a round that comes with them."""
        return [each.latest for each in self.keeper.store.served(RUN)]

    @property
    def remembers(self):
        return RUN in self.keeper.store._saved

    async def start(self, *initial):
        self.host.reappear()
        await super().start(*initial)
        self.spell = Spell(repr(self), trio.current_time())

    def kill(self):
        self.doom, self.spell.died = math.inf, trio.current_time()
        super().kill()

    async def _compute(self, size, function, *args):
        def cut(*_):
            raise _PowerCut

        if self.latency:
            with trio.CancelScope(shield=True):
                await trio.sleep(self.latency)
        self.doom -= 1
        if self.doom > 0 or not self.up:
            return function(*args)
        with mock.patch.object(self.keeper.store._folder, "_write", cut), contextlib.suppress(_PowerCut):
            function(*args)  # so that a file may be renamed, and never listed
        self.cut_short += 1
        self.kill()
        return await trio.lowlevel.checkpoint()  # from which a killed process returns only when the world ends


class Subscriber:
    """As `p2pavg pull --every`."""

    def __init__(self, peer, annals, every, timeout):
        self.copy, self.error, self.ended = None, None, math.inf
        self.peer, self._annals, self._reader = peer, annals, Reader(peer.dht, RUN, timeout)
        self._follower = Follower(self._reader, every)
        peer.process.start_soon(self._run)

    async def _run(self):
        async with trio.open_nursery() as tasks:
            tasks.start_soon(self._follower.poll)
            try:
                await self._follow()
                require(self.copy.head in self._annals.ends, FINAL, f"the follower ends with {self.copy}")
            except NotServedError as error:
                self.error = error
            tasks.cancel_scope.cancel()
        self.ended = trio.current_time()
        await self.peer.process.exit()

    async def _follow(self):
        annals, taken = self._annals, None
        while await self._follower.wait(taken):
            taken = None
            try:
                reading = await self._reader.fetch(self._follower.on_progress)
            except (NotServedError, NoStateError):
                continue
            if not self._follower.is_lesser(reading.lineage):
                taken = reading.lineage
                annals.check_weights(raw(reading.snapshot.tensors.values()), taken, "the follower's copy")
                is_more = self.copy is None or annals.size(taken)[0] >= annals.size(self.copy)[0]
                require(is_more, KEPT, f"the follower gives up {self.copy} for {taken}")
                self.copy = taken
                annals.counts["copies of followers"] += 1

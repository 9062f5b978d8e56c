"""One seeded life of a run. In each cycle trainers come, train together and all go, while seeds die and return.

`Annals` checks each round and each state. This checks what a parting leaves behind. A seed is its *witness* if it was
up from `GRACE` before it, or from before the trainers came, to its end. Every witness then has the leavers' best state
or a greater one, and while one is up a reader gets no less. Of a finished run, it gets the final model. With no witness
it gets that or an error, provided that the plain DHT node had the record.

There are two exceptions. A seed that was down may come back with a longer history than the one that finished. And a
trainer may hand over a round that it has yet to land, which a joiner applies and a reader doesn't.
"""

import contextvars
import logging
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import trio

from p2pavg import MatchmakingException, Optimizer
from p2pavg.net.identity import Identity
from p2pavg.optim.reading import Reader
from p2pavg.run.keeping.reader import NotServedError
from tests.dht import swarm
from tests.seed.annals import FINAL, GOES_ON, GRACE, KEPT, RUN, TIMEOUT, Annals
from tests.seed.cast import MortalSeed, Spell, Student, Subscriber
from tests.sim import nat
from tests.sim.faults import listening
from tests.sim.learners import as_thread, open_optimizer
from tests.sim.ledger import require
from tests.sim.pupils import BATCH, STRIDE_SECONDS, make_model, pick_recipe
from tests.sim.world import current_process

LOAD_TIMEOUT = 16
PATIENCE = 30 * TIMEOUT
PARTINGS = ("together", "together", "staggered", "killed", "killed_in_handover", "finish", "finish", "orphaning")


class Parting(NamedTuple):
    best: object  # the leavers' lineage
    is_final: bool
    witnesses: list


class Life:
    extras = None
    keeps_checkpoints = True

    def __init__(self, world, folder):
        self.world, self.rng, self.ledger = world, (rng := world.rng), Annals()
        self.counts, self.size = self.ledger.counts, rng.choice([1] * 7 + [2] * 9 + [3, 3, 3, 4])
        self.kind, self.recipe, self.stride = pick_recipe(rng, self.size, TIMEOUT)
        self.recipe["load_state_timeout"] = LOAD_TIMEOUT
        self.values, self.numbers = rng.choice([24, 24, 3000]), np.random.default_rng(rng.getrandbits(32))
        self.has_sampler, self._same_start, self._at_home = rng.random() < 0.5, rng.random() < 0.5, rng.random() < 0.15
        self._identities = defaultdict(lambda: Identity(rng.randbytes(32)))
        self._keeps_identities = rng.random() < 0.3
        self.checkpoints, self.goal = defaultdict(list), math.inf
        options = {"peer_timeout": TIMEOUT, "relay": self._at_home}
        self.seeds = [
            MortalSeed(world, folder / name, rng.choice([0, 0, 0.002, 0.03]), name=name, **options)
            for name in ["seed", "second"][: rng.choice([1, 1, 1, 2])]
        ]
        self._plain = world.add_host() if rng.random() < 0.2 else None  # a DHT node that keeps no runs, and never dies
        self._plain_spell = None  # once it must have the record
        self._subscriber = None
        self._gathered = 0.0  # when this cycle's first trainer came
        self._coming, self._starting = 0, set()

    def note(self, text):
        logging.getLogger("p2pavg.chaos").debug(text)

    @property
    def live(self):
        return [each for each in self.ledger.students if not (each.exited or each.process.killed)]

    @property
    def _up(self):
        return [each for each in self.seeds if each.up]

    async def run(self):
        rng = self.rng
        self.note(f"{self.recipe}, {self.seeds}, plain: {bool(self._plain)}, at home: {self._at_home}")
        with listening(self.ledger):
            self.world.nursery.start_soon(self.ledger.watch_for_silence)
            if self._plain:
                await swarm.start(self.world, host=self._plain, name="plain", peer_timeout=TIMEOUT)
            await self._revive()
            if rng.random() < 0.2:
                await self._train_another_run()
            self.world.nursery.start_soon(self._watch)
            for _ in range(rng.choice([2, 2, 2, 2, 3])):
                await self._gather()
                await self._train()
                await self._rest(await self._part())
        self.counts.update({"rounds": len(self.ledger.worked), "runs behind NAT": int(self._at_home)})
        self.counts["seeds killed as they wrote"] = sum(each.cut_short for each in self.seeds)
        return self

    def _later(self, seconds, function, *args):
        async def run():
            await trio.sleep(seconds)
            await function(*args)

        contextvars.Context().run(self.world.nursery.start_soon, run)

    async def _await(self, condition, promise, failure, within=PATIENCE):
        with trio.move_on_after(within):
            while not condition():
                await trio.sleep(0.25)
            return
        require(False, promise, f"{failure}; {[(each, each.driver._run.explain()) for each in self.live]}")

    # Seeds

    def _addresses(self, but=None):
        return [each.host for each in self.seeds if each is not but] + [self._plain] * bool(self._plain)

    async def _start_seed(self, seed):
        if not (seed.up or seed in self._starting):
            self.note(f"{seed} starts")
            self._starting.add(seed)
            remembered = seed.keeper and seed.remembers
            await seed.start(*self._addresses(seed))
            self._starting.remove(seed)
            require(seed.remembers or not remembered, KEPT, f"{seed} has forgotten the run")
            self.ledger.check_folder(seed)

    async def _revive(self):
        await swarm.together(*map(self._start_seed, self.seeds))
        await self._await(lambda: not self._starting, KEPT, "a seed doesn't start")

    def _kill_seed(self, seed):
        if seed.up:
            self.note(f"FAULT {seed} is killed")
            self.counts["seeds killed"] += 1
            self.ledger.check_folder(seed)
            if self.rng.random() < 0.1:
                seed.host.vanish()
            seed.kill()

    async def _watch(self):
        """A run that has had work for a while is remembered."""
        while True:
            await trio.sleep(1)
            before = trio.current_time() - GRACE
            if any(each.working_since < before and each.died == math.inf for each in self.live):
                self._give_plain()
                for each in self._up:
                    require(each.remembers or each.spell.since > before, KEPT, f"{each} has no record")

    def _give_plain(self):
        if self._plain and not self._plain_spell:
            self._plain_spell = Spell("the plain DHT node", trio.current_time())

    async def _join(self, name, **options):
        options |= {"peer_timeout": TIMEOUT, "ensure_bootstrap_success": False, "startup_timeout": 2}
        return await swarm.start(self.world, *self._addresses(), name=name, **options)

    # Trainers

    async def _make_student(self, name, **options):
        rng, began = self.rng, trio.current_time()
        router = self.world.add_router(ports=rng.choice(["keeps", *nat.KINDS])) if self._at_home else None
        host = self.world.add_host(behind=router)
        host.clock_skew = rng.choice([0, 0, rng.uniform(-600, 600)])
        if self.values > 1000 and rng.random() < 0.3:
            host.rate = rng.uniform(1e5, 3e5)
        for other in self.world.hosts.values():
            for path in (host.ip, other.ip), (other.ip, host.ip):
                self.world.delays[path] = rng.choice([0.001, 0.005, 0.02, 0.05])
        identity = self._identities[name if self._keeps_identities else host]
        peer = await self._join(name, host=host, identity=identity)
        model = make_model(0 if self._same_start else rng.getrandbits(16), self.values)
        optimizer = await open_optimizer(self.kind, dht=peer, params=model.parameters(), **self.recipe | options)
        student = Student(name, 0, peer, model, optimizer, run=self, began=began)
        student.pace = rng.choice([1, 0.5, rng.uniform(0.2, 1)]) * STRIDE_SECONDS / self.stride / 2
        self.ledger.follow(student)
        return student

    async def _train_another_run(self):
        def train():
            while student.position.lineage is None or student.position.current.rounds < rounds:
                student.step()
                student.save()
            student.opt.shutdown()

        student, rounds = await self._make_student("fork", run_id="another"), self.rng.choice([1, 2, 5])
        student.pace, student.batch = 0.01, BATCH if self.has_sampler else 5 * BATCH  # so that it may lead in samples
        await student.do(train)
        await self._exit(student)

    async def _start(self, name, origin):
        student, saved = await self._make_student(name), self.checkpoints["fork" if origin == "fork" else name]
        origin = origin if saved else "fresh"
        chosen = None if origin == "fresh" else saved[-1] if origin == "latest" else self.rng.choice(saved)
        self.note(f"{name} comes at {student.host.ip}: {origin}")
        self.counts[f"trainers: {origin}"] += 1
        loads_first = self.rng.random() < 0.3

        def program():
            try:
                student.live(chosen, loads_first=loads_first)
            except MatchmakingException as error:
                self.note(f"{student} raises {error}")
                self._check_refusal(student, str(error))
                student.has_raised = True
            if student.finished:
                student.sleep(self.rng.choice([0, 0, 1.5]))
            self.note(f"{student} shuts down at {student.position.lineage}")
            student.died = trio.current_time()
            with self.ledger.call(student):
                student.opt.shutdown()

        async def run():
            await as_thread(program)
            self._later(0, self._exit, student)

        student.process.start_soon(run)
        self._coming -= 1

    def _come(self, name, origin, delay):
        self._coming += 1
        self._later(delay, self._start, name, origin)

    async def _exit(self, student):
        await student.process.exit()
        student.host.close_sockets()
        student.exited = True

    def _kill(self, student):
        self.note(f"FAULT {student} is killed at {student.position.lineage}")
        student.died = min(student.died, trio.current_time())
        student.process.vanish() if self.rng.random() < 0.1 else student.process.kill()

    def on_entry(self, student):
        student.entered = now = trio.current_time()
        if any(each.startswith("Starting alone") for each in self.ledger.warnings[student.process]):
            return
        reached = [each for each in self._up if each.spell.since <= student.began]
        holders = [each.spell for each in reached if each.remembers] + [self._plain_spell] * bool(self._plain_spell)
        for other in self.live:
            is_beside = any(each.spell.since <= other.began for each in reached) or (self._plain and not self._at_home)
            holders += [other] * bool(is_beside and other.working_since < now - 1)
        student.holders = holders
        if not self.ledger.has_work(student):
            student.offers = {each.spell: max(each.lineages, key=self.ledger.size) for each in reached if each.lineages}

    def _check_refusal(self, student, message):
        annals, now = self.ledger, trio.current_time()
        if "two different runs" in message:
            self.counts["refusals of a second run"] += 1
            roots = {each.root for each in annals.births}
            is_fork = student.position.current.samples and not annals.has_work(student)
            require(len(roots) > 1 and not is_fork, GOES_ON, f"{student} raised: {message}")
            return
        is_told = "it has finished, at" in message and annals.ends
        has_waited = "won't start it from scratch" in message and now - student.entered >= LOAD_TIMEOUT
        require(annals.births and (is_told or has_waited), GOES_ON, f"{student} raised: {message}")
        require(not annals.has_work(student), GOES_ON, f"{student} has resumed, and raised: {message}")
        since = max(student.began, now - GRACE) if has_waited else student.began
        donors = [each for each in self._up if each.lineages and each.spell.since <= since]
        donors += [each for each in self.live if each.working_since < now - GRACE and each.died == math.inf]
        require(not donors, KEPT, f"{donors} could serve {student}, which raised: {message}")
        self.counts["fresh trainers that waited and raised" if has_waited else "fresh trainers told of the end"] += 1

    # A cycle

    async def _gather(self):
        rng, self.goal = self.rng, math.inf
        self.note("GATHER")
        self.counts["cycles"] += 1
        if rng.random() < 0.75:
            await self._revive()
        elif self._at_home or not self._plain or rng.random() < 0.5:
            for each in self.seeds:
                self._later(rng.uniform(0, 2 * TIMEOUT), self._start_seed, each)
        if self._subscriber is None and self._up and rng.random() < 0.12:
            peer = await self._join("follower", client=True)
            self._subscriber = Subscriber(peer, self.ledger, rng.choice([1, 2, 100]), LOAD_TIMEOUT)
            self.counts["followers"] += 1
        self._gathered = min([trio.current_time(), *(each.began for each in self.live)])
        origins = rng.choice([["fresh"], ["latest"], ["fresh", "latest", "old"], ["fresh", "old"]])
        if self.checkpoints["fork"] and rng.random() < 0.7:
            origins = ["fork", "fork", *origins]
        for number in rng.sample(range(self.size), rng.choice([self.size, rng.randint(1, self.size)])):
            self._come(f"t{number}", rng.choice(origins), rng.choice([0, 0, rng.uniform(0, TIMEOUT)]))

    def _are_together(self, since, rounds=1):
        staying = [each for each in self.live if each.died == math.inf]
        if self._coming or len(staying) < len(self.live):
            return False
        commits = [weighing for each in staying[:1] for time, weighing in self.ledger.commits[each] if time > since]
        whole = [all(each.id in it.current and it.current[each.id].update for each in staying) for it in commits]
        return not staying or (len(whole) >= rounds and all(whole[-rounds:]))

    async def _train(self):
        rng, since = self.rng, trio.current_time()
        if rng.random() < 0.2:
            await trio.sleep(rng.uniform(0, TIMEOUT))
            seed = rng.choice(self.seeds)
            self._kill_seed(seed)
            self._later(rng.uniform(0, TIMEOUT), self._start_seed, seed)
            await trio.sleep(TIMEOUT)
        rounds = rng.choice([1, 1, 1, 1, 2, 3])
        await self._await(lambda: self._are_together(since, rounds), GOES_ON, "they don't all train together")
        await trio.sleep(rng.choice([0, rng.uniform(0, STRIDE_SECONDS)]))

    async def _part(self):
        rng, leavers, way = self.rng, self.live, self.rng.choice(PARTINGS)
        if not leavers:
            return None
        self.note(f"PART {way}")
        self.counts[f"partings: {way.replace('_', ' ')}"] += 1
        for each in self._up if not self._at_home else ():
            if (luck := rng.random()) < 0.12:
                self._kill_seed(each)
            elif luck < 0.25:
                each.doom = rng.randint(1, 20)
        began = trio.current_time()
        is_graceful = await getattr(self, f"_{way}")(leavers)
        await self._await(lambda: not set(leavers) & set(self.live), "no silent wait", "a trainer doesn't leave")
        for each in self.seeds:
            each.doom = math.inf
        ends = [each.position.current for each in leavers if self.ledger.has_work(each) and not each.has_raised]
        if not (is_graceful and ends):
            return None
        self._give_plain()
        is_final = all(each.finished or each.has_raised for each in leavers) and len({it.head for it in ends}) == 1
        witnesses = [each for each in self._up if each.spell.since <= max(self._gathered, began - GRACE)]
        await self._check_parting(parting := Parting(max(ends, key=self.ledger.size), is_final, witnesses), began)
        return parting

    def _stop(self, student):
        student.must_leave = True
        if student.bridge.is_asking and self.rng.random() < 0.5:
            student.bridge.interrupt()

    async def _together(self, leavers):
        for each in leavers:
            self._stop(each)
        return True

    async def _staggered(self, leavers):
        for each in leavers:
            self._stop(each)
            await trio.sleep(self.rng.choice([0.1, 1, STRIDE_SECONDS]) * self.rng.random())
        return True

    async def _finish(self, leavers):
        ahead = self.rng.randint(1, 2) if self.kind is Optimizer else self.stride + self.rng.randint(0, 2)
        self.goal = max(each.opt.global_step for each in leavers) + ahead
        return True

    async def _killed(self, leavers):
        for each in leavers:
            self._kill(each)
            await trio.sleep(self.rng.choice([0, 0, self.rng.random()]))

    def _kill_at_a_write(self, students, condition, most):
        skips = {each.process: (each, [self.rng.randrange(most)]) for each in students}

        def on_send(stream, count):
            student, skip = skips.get(current_process.get(), (None, None))
            if student and not student.process.killed and condition(student):
                skip[0] -= 1
                if skip[0] < 0:
                    self._kill(student)

        self.world.on_send = on_send

    async def _killed_in_handover(self, leavers):
        self._kill_at_a_write(leavers, lambda each: each.died < math.inf, 25)
        await self._together(leavers)

    async def _orphaning(self, leavers):
        """The last trainer dies as it serves a newcomer, who stays for the next cycle."""
        donor, *others = leavers
        await self._killed(others)
        self._kill_at_a_write([donor], lambda each: each.driver.count_downloads() and not self._coming, 3)
        self._come(f"newcomer{self.counts['cycles']}", "fresh", 0)
        with trio.move_on_after(GRACE):
            while self._coming or not donor.process.killed:
                await trio.sleep(0.25)
        if donor in self.live:
            self._kill(donor)
        await trio.sleep(self.rng.uniform(0, 2 * TIMEOUT))

    async def _check_parting(self, parting, since):
        annals, best = self.ledger, parting.best
        for seed in parting.witnesses:
            heads = [each.lineage.head for each in seed.keeper.store.served(RUN)]
            has_enough = any(annals.size(each) >= annals.size(best) for each in seed.lineages)
            is_kept = best.head in heads or (has_enough and not self._is_the_end(parting))
            require(is_kept, KEPT, f"the trainers left at {best}, and {seed} has {list(map(str, seed.lineages))}")
            self.counts["handovers"] += 1
        if (reader := self._subscriber) and parting.witnesses and self._is_the_end(parting):
            await self._await(lambda: reader.ended < math.inf, FINAL, "the follower doesn't end", 2 * LOAD_TIMEOUT)
            if reader.ended > since:  # otherwise it came to a run that had finished before
                has_more = reader.copy and annals.size(reader.copy)[0] >= annals.size(best)[0]
                is_right = reader.copy.head == best.head if not reader.error else has_more
                require(is_right, FINAL, f"the run ended at {best}, and its follower at {reader.copy}: {reader.error}")
                self.counts["followers that ended with the run"] += 1

    def _is_the_end(self, parting):
        """Whether no holder that missed it can know of more."""
        size, best = self.ledger.size, parting.best
        is_best = all(size(each) < size(best) for each in self.ledger.worked.values() if each.head != best.head)
        all_know = len(parting.witnesses) == len(self.seeds) and not self._has_ended_later(best)
        return parting.is_final and (is_best or all_know)

    def _has_ended_later(self, lineage):
        """Whether the run's furthest work is another end, which a lesser one doesn't replace."""
        furthest = max(self.ledger.worked.values(), key=self.ledger.size)
        return furthest.head != lineage.head and furthest.head in self.ledger.ends

    async def _rest(self, parting):
        rng = self.rng
        self.note("REST")
        self.world.on_send = None
        for each in self._up:
            self.ledger.check_folder(each)
            if rng.random() < 0.5:
                self._kill_seed(each)
        if (reader := self._subscriber) and reader.ended < math.inf:
            require(self.ledger.ends or not reader.error or not reader.copy, FINAL, f"the follower: {reader.error}")
            self._subscriber = None
        if not self.live and rng.random() < 0.6:
            await self._revive()
            await self._read(parting)

    async def _read(self, parting):
        annals, peer = self.ledger, await self._join("reader", client=True)
        kept = [each for seed in self._up for each in seed.keeper.store.served(RUN)]
        is_known = parting and (parting.witnesses or self._plain)
        try:
            reading = await peer.process.run(Reader(peer.dht, RUN, 2).fetch)
        except NotServedError as error:
            self.note(f"the reader raises {error}")
            ends = [each for each in annals.ends.values() if all(it.lineage.head != each.head for it in kept)]
            if parting and len(parting.witnesses) == len(self.seeds):  # they all know which ends have been passed
                ends = [each for each in ends if annals.size(each) >= annals.size(parting.best)]
                is_the_end = parting.is_final and not self._has_ended_later(parting.best)
                require(not is_the_end, FINAL, f"the run ended at {parting.best}, but {error}")
            has_model = any(each.lineage.head in annals.worked for each in kept)
            require(ends or not has_model, KEPT, f"a reader gets nothing: {error}")
            self.counts["readers refused"] += 1
        else:
            annals.check_reading(reading, "a reader's model")
            got = reading.lineage
            if is_known and self._is_the_end(parting):
                require(got.head == parting.best.head, FINAL, f"the run ended at {parting.best}; a reader got {got}")
            elif parting and parting.witnesses:
                whole = max([got, *(each.latest for each in kept if each.lineage.head == got.head)], key=annals.size)
                require(annals.size(whole) >= annals.size(parting.best), KEPT, f"a reader got only {got}")
            self.counts["readers served"] += 1
        await peer.process.exit()


async def life(world, folder):
    return await Life(world, folder).run()

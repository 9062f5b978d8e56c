"""One seeded run whose owners put guests out, roll it back, and may forget it and use its id again.

`Obedience` checks each round and each adoption. This gives the orders, at chosen moments and beside other faults, and
checks what each leaves behind. A guest that is put out ignores that, and trains on.

The time that a revocation costs is that of whole epochs from the last round before it, less as many usual rounds, and
less any delay that there already was. The usual round, from one commit to the next, is the longer of those before and
after, since fewer peers take longer to fill a `target_batch_size`.
"""

import contextlib
import contextvars
import copy
import functools
import logging
import math
import os
import random
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import trio

from p2pavg import AllreduceException, Optimizer
from p2pavg.dht.join import JoinError
from p2pavg.diagnose.diagnosis import Survey
from p2pavg.diagnose.model import Kind, Severity
from p2pavg.diagnose.monitor import Monitor
from p2pavg.optim.reading import Reader
from p2pavg.run.keeping import ordering
from p2pavg.run.keeping.messages import STORE_ORDERS
from p2pavg.run.lineage import FIRST_ERA
from tests.dht import swarm
from tests.dht.swarm import KEY, guest
from tests.diagnose import scenes
from tests.optim.trainers import flat
from tests.seed.obedience import BACK, CALM, CHEAP, FREE, MOMENTS, ONE, OUT, RUN, TIMEOUT, Obedience, orders_at
from tests.seed.seeds import Seed
from tests.sim import nat
from tests.sim.campaign import MEMORY
from tests.sim.faults import listening
from tests.sim.learners import as_thread, open_optimizer
from tests.sim.ledger import require
from tests.sim.network import EPOCH
from tests.sim.pupils import STRIDE_SECONDS, Pupil, RankPupil, make_model, pick_recipe
from tests.sim.ranks import Job, later_rank
from tests.sim.world import simulate

PATIENCE = 30 * TIMEOUT
LIFETIME = 10 * TIMEOUT  # of an invitation that expires, by when all have trained together
ORDERS = ("revoke", "revoke", "roll_back", "roll_back", "roll_back_twice", "roll_back_apart")
ABSENCES = (None, None, "cut off", "frozen", "resumed", "replaced")
BREAKS = (Kind.BAD_PEER, Kind.BAD_LINK, Kind.BAD_NETWORK)
OPTIONS = {"peer_timeout": TIMEOUT, "ensure_bootstrap_success": False, "startup_timeout": 2}


class Ordered:
    keeps_checkpoints = True

    def __init__(self, world, folder):
        self.world, self.rng, self.ledger = world, (rng := world.rng), Obedience()
        self.counts, self.size = self.ledger.counts, rng.choice([2, 3, 3, 3, 4])
        self.kind, self.recipe, self.stride = pick_recipe(rng, self.size, TIMEOUT)
        self.values, self.numbers = rng.choice([24, 24, 3000]), np.random.default_rng(rng.getrandbits(32))
        self.checkpoints, self.goal, self.pupils = defaultdict(list), math.inf, []
        self._fragments, self._plan = self.recipe.get("num_fragments", 1), rng.choices(ORDERS, k=rng.choice([1, 2, 2]))
        self._homes = rng.choice([None] * 4 + ["seeds relay", "seeds relay", "a guest relays"])
        self._expires = rng.random() < 0.2
        if self._expires or self._homes == "a guest relays":
            self._plan[0] = "revoke"
        self._latencies = rng.choice([[0.001], [0.001, 0.005, 0.02], [0.001, 0.005, 0.02, 0.05], [0.05]])
        names = ["seed", "second"][: 2 if "roll_back_apart" in self._plan else rng.choice([1, 1, 2])]
        options = {"key": KEY, "peer_timeout": TIMEOUT, "relay": self._homes == "seeds relay"}
        self.seeds = [Seed(world, folder / name, name=name, **options) for name in names]
        self._keys, self._layouts, self._relays, self._leaving = {}, {}, [], set()
        self._crashed, self._cut_off = set(), set()  # the ids of those that a diagnosis may report for that
        self._era, self._monitor = FIRST_ERA, None
        self.extras = random.Random(f"extras {world.seed}").choice([None, "before", "after"])  # when its buffers change

    def note(self, text):
        logging.getLogger("p2pavg.chaos").debug(text)

    @property
    def live(self):
        """Without those who were put out."""
        return [each for each in self.pupils if not (each.exited or each.process.killed or self.ledger.is_out(each))]

    async def run(self):
        rng = self.rng
        self.note(f"{self.recipe}, {self._plan}, homes: {self._homes}, expires: {self._expires}, {self._latencies}")
        with listening(self.ledger):
            self.world.nursery.start_soon(self.ledger.watch_for_silence)
            for each in self.seeds:
                self._place(each.host)
                await self._start_seed(each)
            await self._gather()
            for order in self._plan:
                await getattr(self, f"_{order}")()
                await self._diagnose()
            await self._finish()
            if rng.random() < 0.25:
                await self._forget()
        style = "Optimizer" if self.kind is Optimizer else "streaming" if "num_fragments" in self.recipe else "blocking"
        self.counts.update({"rounds": len(self.ledger.advances), f"runs: {style}": 1, "sites": len(self._layouts)})
        self.counts.update({f"runs with {len(self.seeds)} seeds": 1, "runs behind NAT": bool(self._homes)})
        return self

    async def _await(self, condition, promise, failure, within=PATIENCE):
        with trio.move_on_after(within):
            while not condition():
                await trio.sleep(0.25)
            return
        states = [(each, str(each.position.lineage), each.driver._run.explain()) for each in self.live]
        require(False, promise, f"{failure}; {states}")

    # Machines

    def _place(self, host):
        for other in self.world.hosts.values():
            for path in (host.ip, other.ip), (other.ip, host.ip):
                self.world.delays[path] = self.rng.choice(self._latencies)
        return host

    async def _start_seed(self, seed):
        await seed.start(*(each.host for each in self.seeds if each is not seed and each.peer))

    async def _restart_seed(self, seed, pause=1.0):
        self.note(f"FAULT the seed at {seed.host.ip} restarts")
        self.counts["seeds restarted"] += 1
        self._cut_off.update(str(each.id) for each in self.live if self._homes == "seeds relay")
        seed.kill()
        await trio.sleep(pause)
        await self._start_seed(seed)

    async def _join(self, name, key, *, at=None, host=None, **options):
        initial, host = [each.host for each in at or self.seeds], host or self._place(self.world.add_host())
        return await swarm.start(self.world, *initial, name=name, key=key, host=host, **OPTIONS | options)

    def _new_name(self, *, is_guest=False, seconds=86400):
        rng, name = self.rng, f"t{len(self._keys)}"
        self._keys[name] = guest(self.world, name, seconds) if is_guest or rng.random() < 0.7 else KEY
        if self.kind is not Optimizer and rng.random() < 0.15:
            self._layouts[name] = rng.random() < 0.5
        return name

    async def _make_pupil(self, name):
        rng = self.rng
        ports = "random" if self._homes == "a guest relays" else rng.choice(nat.KINDS)
        host = self._place(self.world.add_host(behind=self.world.add_router(ports=ports) if self._homes else None))
        if self.values > 1000 and rng.random() < 0.3:
            host.rate = rng.uniform(1e5, 3e5)
        peer, whole, site = (
            await self._join(name, self._keys[name], host=host),
            make_model(0, self.values, self.extras),
            [],
        )
        if name not in self._layouts:
            optimizer = await open_optimizer(self.kind, dht=peer, params=whole.parameters(), **self.recipe)
            return Pupil(name, 0, peer, whole, optimizer, run=self)
        for group in Job(2, 10 * PATIENCE).groups:
            peer, model = await later_rank(self.world) if group.rank else peer, copy.deepcopy(whole)
            own = {"params": (group.shard(model) if self._layouts[name] else model).parameters()}
            optimizer = await open_optimizer(self.kind, dht=peer, process_group=group, **own, **self.recipe)
            group.started(peer.process)
            site.append(RankPupil(name, 0, peer, model, optimizer, run=self, group=group, site=site))
        return site[0]

    async def _start(self, name, saved=None):
        pupil, pace = await self._make_pupil(name), self.rng.uniform(0.8, 1) * STRIDE_SECONDS / self.stride
        self.note(f"{name} comes at {pupil.host.ip}, {'with' if saved else 'without'} a checkpoint")
        self.ledger.follow(pupil)
        self.pupils.append(pupil)

        def program(rank):
            if saved:
                rank.resume(saved)
            while not rank.agreed(lambda: pupil in self._leaving):
                if rank.agreed(lambda: rank.opt.global_step < self.goal):
                    rank.finished = False
                    rank.step()
                elif rank.finished:
                    rank.sleep(0.25)
                else:
                    rank.finished = rank.attempt(rank.opt.finish)
            rank.save()
            rank.opt.shutdown()

        async def run(rank):
            try:
                await as_thread(program, rank)
            except AllreduceException as error:
                is_refused = "has had the swarm forget" in str(error) and saved and self._era is None
                require(is_refused or self.ledger.is_out(pupil), "a trainer goes on", f"{pupil} raised: {error}")
                rank.error = error
            rank.busy = False

        for each in pupil.ranks:
            each.pace, each.busy = pace, True
            each.process.start_soon(run, each)
        return pupil

    def _kill(self, pupil):
        self.note(f"FAULT {pupil} is killed at {pupil.position.lineage}")
        self._crashed.add(str(pupil.id))
        for each in pupil.ranks:
            each.process.kill()

    def _cut(self, side):
        self.note(f"FAULT {[each.ip for each in side]} are cut off")
        self.world.block(side, [each for each in self.world.hosts.values() if each not in side])
        peers = [*self.live, *self._relays, *(each.peer for each in self.seeds)]
        self._cut_off.update(str(each.id) for each in peers if len(side) > 1 or each.host in side)

    async def _gather(self):
        """The first is a guest, and most likely coordinates."""
        first = self._new_name(is_guest=True, seconds=LIFETIME if self._expires else 86400)
        if self._homes == "a guest relays" and not self._relays:
            self._relays.append(await self._join(first, self._keys[first], relay=True))
        await self._start(first)
        await swarm.together(*(self._start(self._new_name()) for _ in range(self.size - 1)))
        await self._train_together(BACK)
        if len(self._relays) == 1:
            self._relays.append(await self._join("spare", KEY, relay=True))
        await self._diagnose()

    async def _train_together(self, promise, rounds=2):
        since = trio.current_time()

        def is_whole(weighing):
            return all(each.id in weighing.current and weighing.current[each.id].update for each in self.live)

        def are_together():
            commits = [weighing for time, weighing in self.ledger.commits[self.live[0]] if time > since][-rounds:]
            in_era = all(each.position.lineage and each.position.current.era == self._era for each in self.live)
            return in_era and len(commits) == rounds and all(map(is_whole, commits))

        await self._await(are_together, promise, f"they don't all train together in generation {self._era[0]}")

    # Moments

    async def _wait_for(self, moment):
        """Until some write to the network in that moment, which it brings about if need be."""
        rng, reached = self.rng, trio.Event()
        if moment is None:
            return await trio.sleep(rng.uniform(0, STRIDE_SECONDS))
        skips = rng.randrange(6)

        def on_send(*_):
            nonlocal skips
            if any(map(MOMENTS[moment], self.live)) and (skips := skips - 1) < 0:
                reached.set()

        self.world.on_send = on_send
        if moment == "a download":
            contextvars.Context().run(self.world.nursery.start_soon, self._start, self._new_name())
        elif moment == "a finish":
            self._set_goal()
        with trio.move_on_after(4 * STRIDE_SECONDS):
            while not (reached.is_set() or all(each.finished for each in self.live)):
                with trio.move_on_after(0.25):
                    await reached.wait()
        self.world.on_send = None
        return None

    def _set_goal(self):
        self.goal = max(each.opt.global_step for each in self.live) + self.rng.randint(1, 2)

    @contextlib.asynccontextmanager
    async def _owner(self, at=None, host=None):
        """A command's client. One that is near all the others hits the moment that it aims at."""
        client = await self._join("owner", KEY, at=at, host=host, client=True)
        if self.rng.random() < 0.7:
            for each in self.world.hosts.values():
                self.world.delays[client.host.ip, each.ip] = 0.0005
        yield client
        await client.process.exit()

    # Revoking

    def _round_times(self, pupil):
        return [time for time, weighing in self.ledger.commits[pupil] if weighing.contributions[pupil.id].update]

    def _usual_round(self, pupil):
        rounds, times = self._epoch_rounds, self._round_times(pupil)
        return (times[-1] - times[-1 - rounds]) / rounds

    async def _usual_rounds(self, pupils):
        """A newcomer may commit the last round that this needs a moment after the others."""

        def can_be_timed():
            return all(len(self._round_times(each)) > self._epoch_rounds for each in pupils)

        await self._await(can_be_timed, OUT, "they don't all commit their rounds")
        return {each: self._usual_round(each) for each in pupils}

    @property
    def _epoch_rounds(self):
        return max(self._fragments, 2)

    async def _revoke(self):
        rng, is_first = self.rng, not any(each < math.inf for each in self.ledger.put_out.values())
        while len(self.live) < 2 or not any(self._keys[each.name].guest for each in self.live):
            await self._start(self._new_name(is_guest=True))
        await self._train_together(OUT, self._epoch_rounds + 1)
        guests = [each for each in self.live if self._keys[each.name].guest]
        leader = self.live[0].matchmaker.followed.member.contact.peer_id
        victim = rng.choice(guests + [each for each in guests if each.id == leader])
        victim = self.pupils[0] if is_first and (self._expires or self._relays) else victim
        role = "coordinator" if victim.id == leader else "member"
        usual = await self._usual_rounds([each for each in self.live if each is not victim])
        channels = [link.connection.channel for each in usual for link in each.node.links.values() if link.connection]
        role += " and relay" * any(each.relay and each.relay.name == victim.name for each in channels)
        is_expiry, moment = is_first and self._expires, rng.choice([None, "a round", *MOMENTS])
        down = rng.choice(self.seeds) if len(self.seeds) > 1 and not self._homes and rng.random() < 0.3 else None
        if down:
            down.kill()
        if is_expiry:
            await trio.sleep_until(self._keys[victim.name].grant.expires - EPOCH)
            self._put_out(victim, f"expiries of a {role}")
        else:
            async with self._owner() as owner:
                await self._wait_for(moment)
                self._put_out(victim, f"revocations of a {role}")
                usual = {each: seconds for each, seconds in usual.items() if not each.finished}
                delivery = await owner.process.run(ordering.revoke, owner.dht, victim.name, TIMEOUT)
                require(delivery.stored_by, OUT, f"no seed has stored the order: {delivery.problems}")
        await self._check_cost(usual, self.ledger.put_out[victim.name])
        if down:
            await self._start_seed(down)
            await trio.sleep(TIMEOUT)
        await self._check_return(victim, "expired on" if is_expiry else "has been revoked")
        await self._train_together(OUT)
        for seed in self.seeds:
            for each in seed.keeper.store.served(RUN):
                self.ledger.check_untainted(each.latest, "a seed")
        if rng.random() < 0.5:
            for each in victim.ranks:
                each.process.kill()

    def _put_out(self, victim, what):
        self.note(f"ORDER {what}: {victim}")
        self.counts[what] += 1
        self.ledger.put_out[victim.name] = trio.current_time()

    async def _check_cost(self, usual, since):
        def after(pupil):
            return [each for each in self._round_times(pupil) if each > since]

        def has_settled(pupil):
            return pupil.finished or len(after(pupil)) >= rounds + self._epoch_rounds

        def idle():
            return {each: trio.current_time() for each in usual if each.finished}

        rounds, idle_since = self._epoch_rounds, idle()
        with trio.move_on_after(PATIENCE):
            while not all(map(has_settled, usual)):
                await trio.sleep(0.05)
                idle_since = idle() | idle_since
        require(all(map(has_settled, usual)), CHEAP, "the others have no more rounds")
        has_goal, self.goal = self.goal < math.inf, math.inf
        if has_goal:
            await self._train_together(CHEAP, rounds + 1)
        for each, before in usual.items():
            began = max(time for time in [since - before, *self._round_times(each)] if time <= since)
            times = [time for time in after(each) if time <= idle_since.get(each, math.inf)][:rounds]
            end = times[-1] if len(times) == rounds else idle_since.get(each, since)
            round_ = max(before, self._usual_round(each))
            lost = end - began - max(len(times), 1) * round_
            require(lost <= round_, CHEAP, f"{each} has lost {lost:.2f} s, beside a round of {round_:.2f} s")
            share = next(it for it in (25, 50, 100) if lost / round_ <= it / 100)
            self.counts[f"trainers that lost up to {share:3}% of a round"] += 1

    async def _check_return(self, victim, reason):
        """The seed that has restarted hears nobody else meanwhile, so it knows only what it has stored."""
        seed, host = self.rng.choice(self.seeds), self._place(self.world.add_host())
        self.world.block([seed.host], [each for each in self.world.hosts.values() if each is not host])
        await self._restart_seed(seed)
        try:
            await self._join(victim.name, self._keys[victim.name], at=[seed], host=host, ensure_bootstrap_success=True)
        except JoinError as error:
            require(reason in str(error), OUT, f"{victim} is told only: {error}")
        else:
            require(False, OUT, f"{victim} has come back")
        self.world.heal()

    # Rolling back

    def _snapshots(self, seed):
        kept = (each.lineage for each in seed.keeper.store.served(RUN))
        return sorted(each.epoch for each in kept if each.birth and orders_at(seed.peer).leads_to(each, self._era))

    async def _choose_epochs(self, count):
        """Not the oldest snapshot if there are more, since that may be thinned out meanwhile."""
        await self._await(lambda: all(map(self._snapshots, self.seeds)), BACK, "a seed has no snapshot")
        least = max(self._snapshots(each)[:2][-1] for each in self.seeds)
        return [self.rng.randint(least, max(least, self.live[0].opt.local_epoch)) for _ in range(count)]

    async def _order_rollbacks(self, epochs, owners, moment=None):
        """Each command looks around, and then all give their orders at that moment."""
        arrived, now = set(), trio.Event()

        async def give(owner, epoch):
            async def call(contact, method, *arguments):
                if method is STORE_ORDERS:
                    arrived.add(owner)
                    await now.wait()
                return await usual(contact, method, *arguments)

            usual, owner.dht.node.call = owner.dht.node.call, call
            try:
                done = await owner.process.run(ordering.roll_back, owner.dht, RUN, epoch, None, TIMEOUT)
            except ordering.OrderError as error:
                require("has no such snapshot" in str(error), BACK, f"the order for epoch {epoch} failed: {error}")
                self.counts["rollbacks to a snapshot that had just been thinned out"] += 1
                return
            self.note(f"ORDER back to {done.target}, as generation {done.generation}")
            require(done.target.epoch <= epoch, BACK, f"it went to {done.target}, and not to epoch {epoch}")
            seed = next(each for each in self.seeds if each.peer.id == done.seed.peer_id)
            self._era = max(self._era, orders_at(seed.peer).latest.start.era)
            self.counts["rollbacks"] += 1

        async def release():
            await self._await(lambda: len(arrived) == len(owners), BACK, "a command gives no order")
            await self._wait_for(moment)
            for each in self.pupils:
                if each.has_whole_state and (not each.position.launched or each.opt._stepper.replica.is_settled):
                    self.ledger.note_state(each)
            now.set()

        await swarm.together(release(), *map(give, owners, epochs))

    async def _roll_back(self, count=1):
        rng, epochs = self.rng, await self._choose_epochs(count)
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._absence(rng.choice(ABSENCES) if len(self.live) > 1 else None))
            owners = [await stack.enter_async_context(self._owner([rng.choice(self.seeds)])) for _ in epochs]
            await self._order_rollbacks(epochs, owners, rng.choice([None, "a round", *MOMENTS]))
            if rng.random() < 0.25:
                await self._restart_seed(rng.choice(self.seeds), rng.uniform(0, TIMEOUT))
            await trio.sleep(rng.choice([0, rng.uniform(0, 2 * TIMEOUT)]))
        self.goal = math.inf
        await self._train_together(BACK)

    async def _roll_back_twice(self):
        self.counts["pairs of rollbacks"] += 1
        await self._roll_back(2)

    async def _roll_back_apart(self):
        """Each side of a partition has a seed, and its own order."""
        rng, epochs = self.rng, await self._choose_epochs(2)
        async with self._owner(self.seeds[:1]) as one, self._owner(self.seeds[1:]) as other:
            side = [self.seeds[1].host, other.host, *(each.host for each in self.live if rng.random() < 0.5)]
            self._cut(side)
            await self._order_rollbacks(epochs, [one, other])
        await trio.sleep(rng.uniform(0, 3 * TIMEOUT))
        self.note("HEAL")
        self.world.heal()
        self.counts["pairs of rollbacks across a partition"] += 1
        await self._train_together(ONE)

    @contextlib.asynccontextmanager
    async def _absence(self, kind):
        """One trainer misses what happens in the block."""
        rng, absent = self.rng, self.rng.choice(self.live)
        self.note(f"FAULT {absent} is {kind}" if kind else "Nobody is absent")
        self.counts[f"rollbacks with a trainer {kind}"] += bool(kind)
        if kind == "cut off":
            self._cut([absent.host])
        elif kind == "frozen":
            absent.process.freeze()
        elif kind:
            self._kill(absent)
        await trio.sleep(rng.choice([0, rng.uniform(0, 3 * TIMEOUT)]))
        yield
        self.note(f"{absent} is back")
        self.world.heal()
        if kind == "frozen":
            absent.process.thaw()
        elif kind in ("resumed", "replaced"):
            saved = self.checkpoints[absent.name]
            await self._start(absent.name, saved[-1] if saved and kind == "resumed" else None)

    # Afterwards

    async def _diagnose(self):
        """As the seed's page does, which remembers its last crawl."""
        self._monitor = self._monitor or Monitor(Survey([swarm.address_of(each.host) for each in self.seeds], KEY))
        for each in (await scenes.look(self.world, self._monitor)).findings:
            self.note(f"FINDING {each.severity} {each.kind}: {each.message}")
            is_true = each.kind in BREAKS and not self._cut_off.isdisjoint(each.peers)
            is_true |= bool(each.peers) and self._crashed.issuperset(each.peers)
            self.counts[f"findings: {each.severity} {each.kind}"] += not is_true
            require(each.severity is not Severity.ERROR or is_true, CALM, scenes.text_of(each))

    async def _finish(self):
        self._set_goal()
        self.goal += self.stride
        await self._await(lambda: all(it.finished for each in self.live for it in each.ranks), ONE, "they don't finish")
        first, *others = self.live
        end = first.position.current
        require(end.era == self._era, ONE, f"{first} ends at {end}")
        for each in others:
            is_same = each.position.current.head == end.head and torch.equal(each.parameters, first.parameters)
            is_same &= each.extras == first.extras
            require(is_same and each.opt.ledger == first.opt.ledger, ONE, f"{each} and {first} end differently")
        whole, leavers = flat([first.parameters, *(each for _, each in sorted(first.model.named_buffers()))]), self.live
        self._leaving.update(leavers)
        await self._await(lambda: not any(each.busy for each in leavers), ONE, "they don't shut down")
        for each in leavers:
            await each.process.exit()
            each.exited = True
        async with self._owner() as reader:
            reading = await reader.process.run(Reader(reader.dht, RUN, TIMEOUT).fetch)
        read = flat(each for _, each in sorted(reading.snapshot.tensors.items()))
        is_final = reading.lineage.head == end.head and torch.equal(read, whole)
        require(is_final, ONE, f"the run ended at {end}, and a reader gets {reading.lineage}")

    async def _forget(self):
        rng, old = self.rng, next(each for each in reversed(self.pupils) if each.exited)
        down = rng.choice(self.seeds) if len(self.seeds) > 1 and rng.random() < 0.5 else None
        if down:
            down.kill()
        await trio.sleep(rng.choice([0, TIMEOUT]))
        async with self._owner() as owner:
            await self._forget_when_allowed(owner)
        self.counts["runs forgotten"] += 1
        self._era, self.goal, self._expires = None, math.inf, False
        await self._restart_seed(down or rng.choice(self.seeds))
        await trio.sleep(TIMEOUT)
        require(not any(list(each.path.glob("snapshots/*")) for each in self.seeds), FREE, "a seed has its snapshots")
        resumed = await self._start(old.name, self.checkpoints[old.name][-1])
        await self._await(lambda: resumed.error, FREE, "its checkpoint isn't refused")
        self._kill(resumed)
        self._era, known = FIRST_ERA, set(self._keys)
        await self._gather()
        names = {name for each in self.live for name in each.opt.ledger}
        require(not names & known, FREE, f"the new run has work of {names & known}")
        if rng.random() < 0.5:
            await self._roll_back()
        await self._finish()

    async def _forget_when_allowed(self, owner):
        """A trainer that was killed may be alive, for all that the swarm knows, until its lease ends."""
        for _ in range(20):
            try:
                return await owner.process.run(ordering.forget, owner.dht, RUN, TIMEOUT)
            except ordering.OrderError as error:
                require("may still have trainers" in str(error), FREE, str(error))
                self.counts["refusals to forget yet"] += 1
                await trio.sleep(3 * TIMEOUT)
        return require(False, FREE, "it may have trainers for ever")


async def ordered(world, folder):
    return await Ordered(world, folder).run()


def run_orders_seed(seed):
    """Return counts of what happened. The seeds' folders are in memory where that can be."""
    parent = MEMORY if os.access(MEMORY, os.W_OK) else None
    try:
        with tempfile.TemporaryDirectory(prefix="orders-", dir=parent) as folder:
            return +simulate(functools.partial(ordered, folder=Path(folder)), seed, limit=3600).counts
    except Exception as error:
        error.add_note(f"Replay it with: scripts/campaign simulate --orders {seed} -v")
        raise

"""One seeded training run under faults. `Chronicle` checks each call as it ends.

After the faults the network is healed, but peers that are broken for good stay so. The others must come together, be
back at their old pace, and finish with the same bits. In some DiLoCo runs, some peers are sites of several ranks.

Its seed keeps no runs. So if all who had the run's work have died, the others rightly wait. They then take another
run_id, as they are advised to, and are held to all the same.
"""

import copy
import math
import random
from collections import defaultdict

import numpy as np
import trio

from p2pavg import AllreduceException, Optimizer
from p2pavg.errors import ShutdownError
from p2pavg.matchmaking.awaiting import ANSWER_SECONDS
from p2pavg.net.identity import Identity
from p2pavg.optim.site.lines import RankError
from tests.dht import swarm
from tests.sim.chronicle import BITS, PACE, WORK, Chronicle
from tests.sim.faults import FAULTS, Faults, Machine, listening
from tests.sim.learners import as_thread, open_optimizer
from tests.sim.ledger import REMINDER, require
from tests.sim.pupils import STRIDE_SECONDS, WILD, Pupil, RankPupil, make_model, pick_recipe
from tests.sim.ranks import IN_STEP, GroupError, Job, later_rank

TIMEOUT = 4
RESUMES = ("resume", "old", "damaged", "forgetful", "full_stop")
MISHAPS = (
    *("hang", "hang", "stall", "stall", "vanish", "nan", "wild", "ctrl_c", "ctrl_c", "absurd", "narrow"),
    *("idle", "loader", "misfits", "crash_loop", "joiner", "joiner", *RESUMES),
)
LASTING = ("hang", "vanish", "narrow", "idle", "loader", "misfits", "crash_loop")
PACED_ROUNDS = 2
ROUND_SECONDS = 1.0  # at most, over the longest links here


class Training(Faults):
    def __init__(self, world, faults=None):
        super().__init__(world)
        rng = self.rng
        self.timeout, self.size = TIMEOUT, rng.choice([2, 2, 2, 3, 3, 3, 3, 4] if rng.random() < 0.97 else [1, 5, 8])
        self.kind, self.recipe, self.stride = pick_recipe(rng, self.size, TIMEOUT)
        self.values = rng.choice([24, 24, 3000])
        weather = FAULTS[rng.choice(list(FAULTS))]
        self.faults = faults or [rng.choice(rng.choice([weather, MISHAPS])) for _ in range(rng.randint(1, 3))]
        self.ledger, self.numbers = Chronicle(), np.random.default_rng(rng.getrandbits(32))
        self.checkpoints, self.keeps_checkpoints = defaultdict(list), not set(RESUMES).isdisjoint(self.faults)
        self.goal = math.inf
        self._same_start = rng.random() < 0.7
        self._pupils, self._resuming, self._visitors = [], {}, 0
        self.hung = []
        self._stood_aside = lambda: False  # the peer whose path is narrow for good
        self.disturbed = 0.0  # when a peer last came, or went on after a stall
        # A generator of its own, so that a seed's other choices don't depend on whether it has sites.
        self._site_rng = random.Random(f"sites {world.seed}")
        self._has_sites = self.kind is not Optimizer and self._site_rng.random() < 0.35
        if not faults and random.Random(f"divergence {world.seed}").random() < 0.15:  # likewise
            self.faults.insert(0, "diverge")
        self.extras = random.Random(f"extras {world.seed}").choice([None, "before", "after"])  # a step; likewise
        self.layouts = {}  # for a machine that has several ranks, how many, and whether they are sharded
        self.machines = []
        for _ in range(self.size):
            self._add_machine()

    def _add_machine(self):
        rng = self.rng
        roles = ["node"] * 12 + ["nat", "client", "client_mode"] + ["auxiliary"] * 3 * (self.kind is Optimizer)
        role = rng.choice(roles) if self.machines else "node"
        host = self._add_host(dialable=role != "nat")
        host.clock_skew = rng.choice([0, 0, rng.uniform(-600, 600)])
        if self.values > 1000 and rng.random() < 0.3:
            host.rate = rng.uniform(1e5, 3e5)
        for other in self.machines:
            for path in (host.ip, other.host.ip), (other.host.ip, host.ip):
                self.world.delays[path] = rng.choice([0.001, 0.005, 0.02, 0.05])
        options = {role: True} if role not in ("node", "nat") else {}
        name, identity = f"t{len(self.machines)}", Identity(rng.randbytes(32))
        self.machines.append(machine := Machine(name, host, identity, options, has_relay=bool(self.at_home)))
        if self._has_sites and self._site_rng.random() < 0.7:
            self.layouts[name] = self._site_rng.choice([2, 2, 3]), self._site_rng.random() < 0.4
        return machine

    @property
    def label(self):
        if self.kind is Optimizer:
            return "local updates" if self.recipe["use_local_updates"] else "gradients"
        way = "streaming" if "num_fragments" in self.recipe else "blocking"
        return f"{way} {self.recipe.get('all_reduce_strategy', 'WAIT_FOR_ALL')}"

    @property
    def healthy(self):
        up = [machine.trainer for machine in self.machines if machine.up and not machine.options.get("auxiliary")]
        return [each for each in up if not each.broken]

    async def run(self):
        rng = self.rng
        roles = [(each.host.dialable, each.options) for each in self.machines]
        self.note(f"{self.label}, {self.faults}, {self.recipe}, {roles}, sites: {self.layouts}, extras: {self.extras}")
        with listening(self.ledger):
            self.world.nursery.start_soon(self.ledger.watch_for_silence)
            await self._start_seed()
            await swarm.together(*(self._start(each, rng.choice([0, rng.uniform(0, 2)])) for each in self.machines))
            await trio.sleep(rng.choice([0, 1, 1, 2]) * rng.uniform(0.5, 1) * TIMEOUT)
            for fault in self.faults:
                await self._strike(fault)
                await trio.sleep(rng.choice([0, 0, 0.3, 1.5]) * rng.uniform(0, TIMEOUT))
            await trio.sleep(rng.uniform(0, (3.5 if self.ledger.network_cut else 0.5) * TIMEOUT))
            await self._heal()
            for each in self.healthy if len(self.healthy) == 1 else ():
                each.gain = 1.0  # a lone trainer that diverges rightly ends by raising, and nobody would finish
            if "narrow" in self.faults:
                await self._come_together(1)  # or it might hold the only copy of the run's work
                self._narrow_for_good()
            lasting = not set(LASTING).isdisjoint(self.faults)
            await self._come_together(2 if lasting else 1)
            if lasting or rng.random() < 0.2:
                await self._keep_pace()
            await self._finish()
        return self

    # Trainers

    async def _make_pupil(self, name, host, identity, options, values=None):
        rng, options = self.rng, dict(options)
        dht = {"client": options.pop("client", False), "peer_timeout": TIMEOUT, "identity": identity}
        dht |= {"ensure_bootstrap_success": False, "startup_timeout": 10}
        peer = await swarm.start(self.world, self.seed, name=name, host=host, **dht)
        model = make_model(0 if self._same_start else rng.getrandbits(16), values or self.values, self.extras)
        if name in self.layouts:
            pupil = await self._make_site(name, peer, model, options)
        else:
            optimizer = await open_optimizer(self.kind, dht=peer, params=model.parameters(), **self.recipe, **options)
            pupil = Pupil(name, 0, peer, model, optimizer, run=self)
        pace = rng.choice([1, 1, rng.uniform(0.5, 1)]) * STRIDE_SECONDS / self.stride
        for each in pupil.ranks:
            each.pace = pace
        self.ledger.follow(pupil)
        self._pupils.append(pupil)
        self.disturbed = trio.current_time()
        return pupil

    async def _make_site(self, name, first, whole, options):
        """Its group's timeout outlasts the stalls that are planned, and not the waits that a run may have."""
        (size, sharded), site = self.layouts[name], []
        stalls = sum(map(self.faults.count, ("stall", "freeze")))
        for group in Job(size, (1 + 5 * stalls) * TIMEOUT).groups:
            peer, model = await later_rank(self.world) if group.rank else first, copy.deepcopy(whole)
            own = {"params": (group.shard(model) if sharded else model).parameters(), "process_group": group}
            optimizer = await open_optimizer(self.kind, dht=peer, **own, **self.recipe, **options)
            group.process, label = peer.process, f"{name}'s rank {group.rank}" if group.rank else name
            site.append(RankPupil(label, 0, peer, model, optimizer, run=self, group=group, site=site))
        return site[0]

    async def _start(self, machine, delay=0.0):
        machine.trainer, machine.down = None, False
        await trio.sleep(delay)
        machine.trainer = pupil = await self._make_pupil(machine.name, machine.host, machine.identity, machine.options)
        prepare, loads_first = self._resuming.pop(machine, None), self.rng.random() < 0.3

        def program(rank):
            if machine.options.get("auxiliary"):
                rank.serve()
            if prepare:
                prepare(rank)
            if loads_first:
                rank.attempt(rank.opt.load_state_from_peers)
            rank.train_and_finish()

        async def run(rank):
            try:
                await as_thread(program, rank)
            except ShutdownError:
                require(pupil.exited, WORK, f"{pupil} was shut down")
            except (GroupError, RankError) as error:
                self.note(f"{rank} raises {error}")
                require(pupil in self.hung or pupil.exited or pupil.process.killed, IN_STEP, f"{rank}: {error}")
                self._later(0, self._end_job, machine, pupil)
            except AllreduceException as error:
                self.note(f"{rank} raises {error}")
                if rank is pupil:  # its other ranks only repeat it
                    require(self._may_raise(pupil, str(error)), WORK, f"{pupil} is healthy, and raised: {error}")
                    if machine.trainer is pupil:
                        self._later(0, self._replace, machine, pupil)

        for each in pupil.ranks:
            each.process.start_soon(run, each)

    async def _end_job(self, machine, pupil):
        """As torchrun does when a rank has failed."""
        if machine.up and machine.trainer is pupil:
            self._kill(machine)
            self.disturbed = trio.current_time()

    async def _replace(self, machine, pupil):
        """As the message of a refusal advises."""
        if machine.up and machine.trainer is pupil:
            self._restart(machine)

    def _may_raise(self, pupil, message):
        own = pupil.position.lineage
        known = [each.child for each in self.ledger.advances.values()]
        if "two different runs" in message:
            return any(each.root != own.root and each.samples >= own.samples for each in known)
        if "no peer has had a sound update" in message:  # it has diverged with nobody beside it
            is_alone = self.ledger.commits[pupil][-1][1].spoiled.keys() == {pupil.id}
            return pupil.gain < 0 and (is_alone or pupil.position.current.head in self.ledger.ruined)
        if "schema_mismatch" in message:
            misfits = [each.position.lineage for each in self._pupils if each.name.startswith("misfit")]
            return (own.samples if own else 0) <= max(each.samples if each else 0 for each in misfits)
        return "only through its batch size" in message and "absurd" in self.faults

    def _leave(self, trainer):
        return trainer.do(trainer.opt.shutdown)

    # Mishaps of a trainer

    def _others_remain(self, machine):
        return any(each is not machine and each.serves and each.trainer in self.healthy for each in self.machines)

    def _hang(self, machine):
        if self._others_remain(machine) and not machine.options.get("auxiliary"):
            machine.trainer.broken = True
            self.hung.append(machine.trainer)
            rank = self._site_rng.choice(machine.trainer.ranks)
            if rank is not machine.trainer and self._site_rng.random() < 0.5:
                self.struck["a later rank dies"] += 1
                rank.process.kill()
            else:
                rank.mishaps.append(lambda: rank.sleep(math.inf))

    def _stall(self, machine):
        seconds, rank = self.rng.uniform(1, 5 * TIMEOUT), self._site_rng.choice(machine.trainer.ranks)
        rank.mishaps.append(lambda: rank.sleep(seconds))

    def _vanish(self, machine):
        machine.host.vanish()
        self._kill(machine)
        machine.host = self.world.add_host(dialable=machine.host.dialable)

    def _nan(self, machine):
        machine.trainer.poison(self.rng.choice([math.nan, math.inf]))

    def _wild(self, machine):
        machine.trainer.poison(WILD)

    def _diverge(self, machine):
        machine.trainer.diverge()

    def _absurd(self, machine):
        machine.trainer.batch = 10**9

    def _ctrl_c(self, machine):
        async def press(bridge):
            with trio.move_on_after(2 * TIMEOUT):
                while not bridge.is_asking:
                    await trio.sleep(0.05)
                bridge.interrupt()

        self._later(0, press, machine.trainer.bridge)

    def _resume(self, machine, mistake=None, *, latest=True):
        if saved := self.checkpoints[machine.name]:
            chosen = saved[-1] if latest else self.rng.choice(saved)
            self._resuming[machine] = lambda pupil: pupil.resume(chosen, mistake)
        self._restart(machine)

    def _old(self, machine):
        self._resume(machine, latest=False)

    def _damaged(self, machine):
        self._resume(machine, "damaged")

    def _forgetful(self, machine):
        self._resume(machine, "forgetful")

    def _full_stop(self, _):
        for machine in [machine for machine in self.machines if machine.up]:
            self._resume(machine)

    # Newcomers

    def _joiner(self, _):
        self._later(0, self._start, self._add_machine())

    def _visit(self, role, program, values=None):
        async def visit():
            identity = Identity(self.rng.randbytes(32))
            pupil = await self._make_pupil(name, self.world.add_host(), identity, {}, values)
            pupil.begin(program, pupil)

        self._visitors += 1
        name = f"{role}{self._visitors}"
        self._later(0, visit)

    def _idle(self, _):
        self._visit("idle", lambda pupil: None)

    def _loader(self, _):
        self._visit("loader", lambda pupil: pupil.attempt(pupil.opt.load_state_from_peers))

    def _misfits(self, _):
        def train(pupil):
            try:
                while not self.calm:
                    pupil.step()
            except AllreduceException:
                if self.rng.random() < 0.5 and not pupil.position.current.samples:
                    return
            pupil.opt.shutdown()

        for _ in range(self.rng.randint(1, 3)):
            self._visit("misfit", train, self.values + 1)

    def _crash_loop(self, _, lives=3):
        def live(pupil):
            async def crash():
                pupil.process.kill()
                if lives > 1:
                    self._crash_loop(None, lives - 1)

            self._later(self.rng.uniform(0.2, TIMEOUT), crash)
            if self.rng.random() < 0.3:
                pupil.step()

        self._visit("crasher", live)

    # After the faults

    def _can_go_on(self, machines):
        trainers = [machine for machine in machines if not machine.options.get("auxiliary")]
        return any(machine.serves and not (machine.up and machine.trainer.broken) for machine in trainers)

    def _narrow_for_good(self):
        """It takes two witnesses to tell whose path is broken."""
        up = [machine for machine in self.machines if machine.up]
        machine = self.rng.choice(up)
        witnesses = sum(each.serves for each in up if each is not machine) + (not self.seed.process.killed)
        if witnesses >= 2 and self._others_remain(machine) and not machine.host.router:
            self.note(f"FAULT narrow at {machine.name}, for good")
            machine.trainer.broken = True
            self._narrow(machine)
            warnings = self.ledger.warnings[machine.trainer.process]
            known = len(warnings)
            self._stood_aside = lambda: any("This peer is left out, since" in each for each in warnings[known:])

    def _rounds_together(self, since):
        """When each of the last rounds ended that had an update of every healthy peer, and none of a hung one.

        A fragment that was in flight when its trainer hung still arrives, so the others' one wait comes a round later.
        """
        if not all(machine.down or machine.trainer for machine in self.machines) or not (healthy := self.healthy):
            return []
        times, hung = [], [machine.trainer.id for machine in self.machines if machine.trainer in self.hung]
        for time, weighing in self.ledger.commits[healthy[0]]:
            whole = all(each.id in weighing.current and weighing.current[each.id].update for each in healthy)
            whole &= not any(each in weighing.counted for each in hung)
            times = [*times, time] if whole and time > max(since, self.disturbed) else []
        return times

    async def _come_together(self, rounds):
        healed = trio.current_time()

        def together():
            stalling = any(rank.mishaps for each in self.healthy for rank in each.ranks)
            return not stalling and len(self._rounds_together(healed)) >= rounds

        def is_settled():
            return together() or self._is_lost(healed)

        await self._await(is_settled, "after healing, they don't all train together", PACE, within=15 * TIMEOUT)
        if not together():
            await self._start_anew()
            await self._come_together(rounds)

    def _is_lost(self, since):
        """Whether the run has had work, no living peer has any, and every trainer has said twice that it waits."""
        had_work = any(each.child.samples for each in self.ledger.advances.values())
        living = [each for each in self._pupils if not (each.exited or each.process.killed) and each.opt.is_alive()]
        if self.recipe["run_id"] != "run" or not had_work or trio.current_time() < since + 2 * REMINDER:
            return False
        aides = [machine.trainer for machine in self.machines if machine.options.get("auxiliary")]  # they have no model
        if any(each.position.lineage and each.position.lineage.samples for each in living if each not in aides):
            return False
        said = [self.ledger.warnings[each.process][-2:] for each in self.healthy]
        return bool(said) and all(sum("won't start it from scratch" in text for text in last) == 2 for last in said)

    async def _start_anew(self):
        self.note("LOST")
        self.struck["runs that were lost"] += 1
        self.recipe["run_id"] = "anew"
        if self.seed.process.killed:  # they know no other peer when they start
            await self._start_seed(self.seed.host)
        for machine in [machine for machine in self.machines if machine.up and not machine.trainer.broken]:
            self._restart(machine)

    async def _keep_pace(self):
        """A narrow path does no harm until a large packet is sent. If its one timeout falls here, measure again."""
        began, watched, paid = trio.current_time(), self.healthy[0], self._stood_aside()
        count = len(self.ledger.commits[watched]) + PACED_ROUNDS
        each_round = STRIDE_SECONDS
        if self.kind is Optimizer:  # fewer peers take longer over an epoch's samples
            each_round = (math.ceil(self.stride * self.size / len(self.healthy)) + 1) * STRIDE_SECONDS / self.stride
        await self._await(lambda: len(self.ledger.commits[watched]) >= count, "they don't go on", PACE)
        if self.disturbed > began:
            each_round += ANSWER_SECONDS
        took = self.ledger.commits[watched][count - 1][0] - began
        pays_now = not paid and self._stood_aside()
        bound = PACED_ROUNDS * (each_round + ROUND_SECONDS) + 1 + pays_now * TIMEOUT
        require(took <= bound, PACE, f"{PACED_ROUNDS} rounds took {took:.1f} s")
        if pays_now:
            await self._keep_pace()

    async def _finish(self):
        ahead = self.rng.randint(1, 2) if self.kind is Optimizer else self.stride + self.rng.randint(0, 2)
        self.goal = max(each.opt.global_step for each in self.healthy) + ahead
        self.note(f"FINISH at {self.goal}")
        if len(self.healthy) > 2 and self.rng.random() < 0.3:
            await trio.sleep(self.rng.uniform(0, 2 * STRIDE_SECONDS))
            if self._others_remain(machine := self.rng.choice([machine for machine in self.machines if machine.up])):
                self._inflict(self.rng.choice(["kill", "reset", "ctrl_c"]), machine)
        await self._await(lambda: all(each.finished for each in self.healthy), "finish() hangs", within=10 * TIMEOUT)
        first, *others = self.healthy
        for each in others:
            same = each.position.current.head == first.position.current.head and each.bits == first.bits
            require(same, BITS, f"{first} finished at {first.position.lineage}, and {each} at {each.position.lineage}")
        extras = {str(each): each.extras for each in self.healthy}
        require(all(each == first.extras for each in extras.values()), BITS, f"they finished with the buffers {extras}")
        require(first.opt.global_step == self.goal, BITS, f"they finished at step {first.opt.global_step}")
        self.ledger.check_state(first)


async def training(world, **options):
    return await Training(world, **options).run()

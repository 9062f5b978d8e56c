"""One seeded run of averagers under faults: break things, heal them, and require convergence.

`Ledger` checks each step as it ends.
"""

import math

import numpy as np
import torch
import trio

from p2pavg.net.identity import Identity
from tests.dht import swarm
from tests.sim.faults import FAULTS, Faults, Machine, listening
from tests.sim.ledger import Ledger
from tests.sim.trainers import start_trainer


class Chaos(Faults):
    def __init__(self, world, size=None, aim=None, tardy=None):
        """`tardy` is the share of steps that come very late."""
        super().__init__(world, aim)
        self.tardy = tardy or world.rng.choice([0.03, 0.03, 0.03, 0.25])
        rng = world.rng
        self.size = size or self._pick_size()
        self.kind = rng.choice(list(FAULTS))
        self.timeout = rng.choice([4, 4, 4, 4, 4, 15])
        self.values = rng.choice([3, 300, 6000])
        self.options = {
            "peer_timeout": self.timeout,
            "straggler_timeout": self.timeout * rng.choice([0.75, 2]),
            "min_matchmaking_time": rng.choice([0.3, 1.0]),
            "ensure_bootstrap_success": False,
            "startup_timeout": 10,
        }
        grouped = self.size > 3 and rng.random() < 0.15
        if grouped:
            self.options |= {"target_group_size": rng.randint(2, self.size - 1)}
        self.ledger = Ledger(one_sequence=not grouped)
        self.machines = [self._make_machine(index) for index in range(self.size)]
        self._numbers = np.random.default_rng(rng.getrandbits(32))

    def _pick_size(self):
        draw = self.rng.random()
        if draw < 0.002:
            return self.rng.choice([16, 24, 32])
        return self.rng.randint(7, 12) if draw < 0.015 else self.rng.choice([2, 2, 3, 3, 3, 3, 3, 4, 4, 4, 5, 6])

    def _make_machine(self, index):
        rng = self.rng
        role = rng.choice(["node"] * 10 + ["nat", "client", "client_mode", "auxiliary"]) if index else "node"
        host = self._add_host(dialable=role != "nat")
        host.clock_skew = rng.choice([0, 0, rng.uniform(-600, 600)])
        if self.values > 1000 and rng.random() < 0.3:
            host.rate = rng.uniform(3e4, 3e5)
        options = {role: True} if role not in ("node", "nat") else {}
        return Machine(f"t{index}", host, Identity(rng.randbytes(32)), options, has_relay=bool(self.at_home))

    async def run(self):
        rng, world = self.rng, self.world
        machines = [(s.name, s.options, s.host.dialable, s.host.router and s.host.router.ports) for s in self.machines]
        self.note(f"{self.kind}, {self.options}, {machines}")
        for one in self.machines:
            for other in self.machines:
                world.delays[one.host.ip, other.host.ip] = rng.choice([0.001, 0.005, 0.02, 0.08])
        with listening(self.ledger):
            await self._start_seed()
            await swarm.together(
                *(self._start(machine, rng.choice([0, rng.uniform(0, 2)])) for machine in self.machines)
            )
            for _ in range(rng.randint(1, 4)):
                await self._strike(rng.choice(FAULTS[self.kind]))
                await trio.sleep(rng.choice([0, 0, 0.3, 1.5]) * rng.uniform(0, self.timeout))
            await trio.sleep(rng.uniform(0, 1.5 * self.timeout))
            await self._heal()
            await self._converge()
            self.ledger.check_agreement()
        return self

    async def _start(self, machine, delay=0.0):
        machine.trainer, machine.down = None, False
        await trio.sleep(delay)
        tensors = [torch.zeros(self.values)]
        options = {
            **self.options,
            **machine.options,
            "host": machine.host,
            "identity": machine.identity,
            "chunk_bytes": 256,
        }
        machine.trainer = trainer = await start_trainer(self.world, machine.name, self.seed, tensors=tensors, **options)
        # A group may consist of those who can't be dialled, and with no relay they truly can't reach each other.
        if not machine.serves and sum(not each.serves for each in self.machines) > 1:
            self.ledger.causes[trainer.id].reasons.add("unreachable")
        trainer.process.start_soon(self._train, trainer)

    async def _train(self, trainer):
        rng = self.rng
        while not trainer.exited:
            await self._step(trainer)
            slow = not self.calm and rng.random() < self.tardy
            await trio.sleep(rng.uniform(0, 3 * self.timeout) if slow else rng.uniform(0.3, 0.6) * self.timeout)

    async def _step(self, trainer):
        rng, ledger = self.rng, self.ledger
        mood = "plain" if self.calm else rng.choice(["plain"] * 14 + ["late", "late", "cancel", "hasty", "once", "nan"])
        values = trainer.tensors[0].numpy()
        values[:] = self._numbers.random(len(values), np.float32)
        weight = 0.0 if trainer.rounds.settings.auxiliary else rng.choice([0.0, 1.0, 1.0, 1.0, 2.5, 7.0])
        if mood == "nan":
            values[rng.randrange(len(values))] = math.nan
            ledger.causes[trainer.id].reasons.add("non_finite")
        if mood in ("cancel", "once"):
            ledger.causes[trainer.id].reasons.add("cancelled")
        number, call = ledger.begin(trainer, weight)
        timeout = rng.uniform(0.1, self.timeout) if mood == "hasty" else None
        options = {"weight": weight, "timeout": timeout, "allow_retries": mood != "once"}
        call.control = control = trainer.step(number, require_trigger=mood == "late", **options)
        self.note(f"{trainer} steps: {mood}")
        done = trio.Event()
        control.add_done_callback(lambda _: done.set())
        call.triggered = mood != "late"
        if mood in ("late", "cancel"):
            with trio.move_on_after(rng.choice([0.02, 0.2, 1, 3]) * rng.uniform(0, self.timeout)):
                await done.wait()
            control.cancel() if mood == "cancel" else control.allow_allreduce()
        call.triggered = True
        while not done.is_set():
            with trio.move_on_after(2) as waiting:
                await done.wait()
            if waiting.cancelled_caught and not ledger.causes[trainer.id].cut_off:
                ledger.check_talking(call)
        ledger.end(call)
        self.note(f"{trainer} ends: {call.report and (call.report.round_id[:6], len(call.report.members))}")
        if not call.report:
            await trio.sleep(rng.choice([0, 0.5]))
            ledger.check_untouched(call)

    async def _converge(self):
        up, healed = [machine.trainer for machine in self.machines if machine.up], len(self.ledger.calls)

        def converged():
            fresh = [call for call in self.ledger.calls[healed:] if call.report]
            if self.ledger.one_sequence:
                fresh = [call for call in fresh if len(call.report.members) == len(up)]
            return {call.trainer for call in fresh} >= set(up)

        await self._await(converged, "after healing, they don't all average together", "no coordinator to lose")
        nodes = [trainer.peer for trainer in up if trainer.node.contact.dialable]
        if len(nodes) <= 20:
            known = lambda: all(set(one.known) >= {n.id for n in nodes if n is not one} for one in nodes)  # noqa: E731
            await self._await(known, "some nodes don't know each other", "one network")


async def chaos(world, **options):
    return await Chaos(world, **options).run()

"""What can be done to any swarm, of averagers or of optimizers, and how it is healed.

Faults strike at a random time, or just before a chosen write of a peer that is at a chosen step of the protocol, so
they also fall between two messages of one broadcast.
"""

import contextvars
import logging
import math
from collections import Counter
from contextlib import contextmanager

import trio

from tests.dht import swarm
from tests.sim import nat
from tests.sim.ledger import require
from tests.sim.world import current_process

CRASHES = ("kill", "kill", "restart", "exit", "reset", "kill_seed", "jump", "delay")
FAULTS = {
    "crashes": CRASHES,
    "freezes": (*CRASHES, "freeze", "freeze", "freeze", "freeze"),
    "partitions": (*CRASHES, "freeze", "partition", "partition", "one_way", "cut_link", "cut_link", "narrow"),
}
STEPS = {
    "any": lambda each: True,
    "joined": lambda each: each.participant.join is not None,
    "exchanging": lambda each: each.participant.round is not None and not each.participant.ready,
    "ready": lambda each: each.participant.ready,
    "deciding": lambda each: each.participant.ready and each.participant.round.id not in each._coordinator._running,
    "holding": lambda each: each.participant.holding,
}
CONVERGENCE = 120.0  # seconds after healing


@contextmanager
def listening(handler):
    logger = logging.getLogger("p2pavg")
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(min(logger.level or logging.INFO, logging.INFO))
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


class Machine:
    """A host and an identity, which may run one trainer after another."""

    def __init__(self, name, host, identity, options, has_relay):
        self.has_relay = has_relay
        self.name, self.host, self.identity, self.options = name, host, identity, options
        self.trainer = None
        self.down = False

    @property
    def serves(self):
        listens = not self.options.get("client") and not self.options.get("client_mode")
        return listens and (self.host.dialable or self.has_relay)

    @property
    def up(self):
        return self.trainer is not None and not self.down


class Faults:
    """A subclass sets `machines`, `ledger` and `timeout`, and has `_start(machine)`.

    `aim`, a fault and a step of the protocol, makes every fault that one, at the coordinator.
    """

    def __init__(self, world, aim=None):
        self.world, self.rng, self.aim = world, world.rng, aim
        self.calm = False
        self.struck = Counter()
        self.seed = None
        # With a relay any peer may be behind a router, and in half of those swarms all are.
        self.at_home = 0 if aim else self.rng.choice([0, 0, 0, 0, 0.5, 1])
        self.routers = []

    def _add_host(self, *, dialable=True):
        router = self._pick_router() if self.rng.random() < self.at_home else None
        return self.world.add_host(dialable=dialable, behind=router)

    def _pick_router(self):
        rng = self.rng
        if not self.routers or rng.random() < 0.8:
            options = {"hairpin": rng.random() < 0.5, "idle_timeout": rng.choice([math.inf, 30])}
            self.routers.append(self.world.add_router(ports=rng.choice(["keeps", *nat.KINDS]), **options))
        return self.routers[-1]

    async def _start_seed(self, host=None):
        options = {"name": "seed", "peer_timeout": self.timeout, "relay": bool(self.at_home)}
        self.seed = await swarm.start(self.world, host=host, **options)

    def note(self, text):
        logging.getLogger("p2pavg.chaos").debug(text)

    async def _strike(self, fault):
        rng = self.rng
        step, coordinators_only = rng.choice([*STEPS, "ready", "deciding", "deciding"]), rng.random() < 0.6
        if self.aim:
            (fault, step), coordinators_only = self.aim, True
        at_step, skip, struck = STEPS[step], rng.randrange(len(self.machines)), trio.Event()

        def on_send(stream, count):
            nonlocal skip
            machine = next((s for s in self.machines if s.up and s.trainer.process is current_process.get()), None)
            if machine and at_step(machine.trainer.matchmaker):
                coordinator = machine.trainer.matchmaker.followed
                if not coordinators_only or (coordinator and coordinator.member.contact.peer_id == machine.trainer.id):
                    skip -= 1
                    if skip < 0:
                        self.world.on_send = None
                        self._inflict(fault, machine)
                        struck.set()

        self.world.on_send = on_send
        with trio.move_on_after(1.5 * self.timeout):
            await struck.wait()
        self.world.on_send = None
        if not struck.is_set() and (up := [machine for machine in self.machines if machine.up]):
            self._inflict(fault, rng.choice(up))

    def _inflict(self, fault, machine):
        self.note(f"FAULT {fault} at {machine.name}")
        self.struck[fault] += 1
        getattr(self, f"_{fault}")(machine)
        # With no dialable member left, the others have no way to each other.
        self.ledger.network_cut |= not any(each.up and each.serves for each in self.machines)

    def _later(self, seconds, function, *args):
        """The task belongs to no process, though a fault may strike from inside one."""

        async def run():
            await trio.sleep(seconds)
            await function(*args)

        contextvars.Context().run(self.world.nursery.start_soon, run)

    def _kill(self, machine):
        self.ledger.causes[machine.trainer.id].reasons.add("disconnected")
        machine.down = True
        machine.trainer.process.kill()

    def _restart(self, machine):
        self._kill(machine)
        machine.down = False
        machine.trainer = None
        self._later(self.rng.choice([0, 0.1, self.timeout]), self._start, machine)

    def _exit(self, machine):
        trainer, machine.trainer = machine.trainer, None
        self.ledger.causes[trainer.id].reasons.add("left")
        self.ledger.causes[trainer.id].exits[trainer.process] = trio.current_time()
        trainer.exited = True

        async def leave():
            await self._leave(trainer)
            await trainer.process.exit()
            trainer.process.host.close_sockets()
            machine.down = True

        self._later(0, leave)

    async def _leave(self, trainer):
        """Before its process exits."""

    def _kill_seed(self, _):
        self.seed.process.kill()
        self.ledger.network_cut |= bool(self.at_home)  # it was their relay

    def _reset(self, machine):
        async def again():
            self.world.reset(machine.host, other)

        other = self.rng.choice([None, self.rng.choice(self.machines).host])
        self.world.reset(machine.host, other)
        for index in range(self.rng.choice([0, 4])):
            self._later(0.2 * (index + 1), again)

    def _jump(self, machine):
        machine.host.clock_skew += self.rng.uniform(-3600, 3600)

    def _delay(self, machine):
        for other in self.machines:
            self.world.delays[machine.host.ip, other.host.ip] = self.rng.uniform(0, self.timeout / 20)

    def _freeze(self, machine):
        process = machine.trainer.process

        async def thaw():
            self.note(f"{machine.name} thaws")
            process.thaw()

        self.ledger.causes[machine.trainer.id].cut_off = True
        process.freeze()
        self._later(self.rng.uniform(0, 3 * self.timeout), thaw)

    def _block(self, some, others, **options):
        self.ledger.network_cut = True
        self.world.block(some, others, **options)
        if self.rng.random() < 0.3:
            for one in some:
                for other in others:
                    self.world.reset(one, other)

    def _partition(self, machine, **options):
        hosts = [self.seed.host, *(each.host for each in self.machines)]
        side = [host for host in hosts if host is machine.host or self.rng.random() < 0.3]
        sides = [side, [host for host in hosts if host not in side]]
        self.rng.shuffle(sides)
        self._block(*sides, **options)

    def _one_way(self, machine):
        self._partition(machine, both_ways=False)

    def _cut_link(self, machine):
        self._block([machine.host], [self.rng.choice(self.machines).host], both_ways=self.rng.random() < 0.7)

    def _narrow(self, machine):
        """Its path drops large packets, one way or both."""
        self.ledger.network_cut = True
        ends = [[machine.host], list(self.world.hosts.values())]
        self.rng.shuffle(ends)
        self.world.drop_large(*ends, both_ways=self.rng.random() < 0.5)

    async def _heal(self):
        self.note("HEAL")
        self.calm = True
        self.world.heal()
        for process in self.world.processes:
            process.thaw()
        # The seed stays dead unless somebody who is starting knows no other peer.
        await self._await(
            lambda: all(machine.down or machine.trainer for machine in self.machines), "start-up or exit hangs"
        )
        wanted = [machine for machine in self.machines if machine.down and self.rng.random() < 0.3]
        staying = [machine for machine in self.machines if machine.up or machine in wanted]
        if not self._can_go_on(staying):
            wanted = [machine for machine in self.machines if machine.down]
        if self.seed.process.killed and (wanted or self.struck["restart"] or self.at_home or not self._has_hub()):
            await self._start_seed(self.seed.host)
        await swarm.together(*map(self._start, wanted))

    def _can_go_on(self, machines):
        return len(machines) > 1 and any(machine.serves for machine in machines)

    def _has_hub(self):
        """Whether all survivors have heard of one among them that can be dialled."""
        up = [machine.trainer for machine in self.machines if machine.up]
        return any(
            hub.node.contact.dialable and all(each is hub or hub.id in each.peer.known for each in up) for hub in up
        )

    async def _await(self, condition, failure, promise="no silent wait", within=CONVERGENCE):
        with trio.move_on_after(within):
            while not condition():
                await trio.sleep(0.5)
            return
        waits = [
            f"{s.name}: {s.trainer.rounds.steps[0].explain()}" for s in self.machines if s.up and s.trainer.rounds.steps
        ]
        require(False, promise, f"{failure}; {waits}")

"""Optimizers as simulated processes. A trainer's blocking code runs unchanged, in a greenlet in place of its thread."""

import contextvars
import functools
import io
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from unittest import mock

import greenlet
import outcome
import torch
import trio

from p2pavg import DiLoCoOptimizer, Optimizer
from p2pavg.errors import ShutdownError
from p2pavg.net.tasks import open_tasks
from p2pavg.optim.engine.driver import open_driver
from p2pavg.optim.sharded.replica import ShardedReplica
from p2pavg.optim.site import site
from p2pavg.optim.site.tensors import tensors_in
from p2pavg.service import unwinding_error
from tests.dht import swarm
from tests.optim.trainers import BATCH, INNER, OUTER, STEPS, batch, decay, flat, loss_of, make_model
from tests.sim.world import current_process

STEP_SECONDS = 1.0
_DHT_OPTIONS = ("host", "key", "client", "identity", "peer_timeout", "ensure_bootstrap_success", "startup_timeout")


class CtrlC(BaseException):
    """In place of KeyboardInterrupt, which would end the test run."""


def block(function, *args):
    """In a trainer's greenlet: wait for an async function, as a thread would."""
    with torch.enable_grad():  # a thread's mode would be its own
        return greenlet.getcurrent().parent.switch(functools.partial(function, *args))


async def as_thread(function, *args):
    thread = greenlet.greenlet(function)
    thread.gr_context = contextvars.Context()
    thread.gr_context.run(current_process.set, current_process.get())  # so that its log is that process's
    wanted = thread.switch(*args)
    while not thread.dead:
        try:
            result = await wanted()
        except BaseException as error:
            wanted = thread.throw(error)
        else:
            wanted = thread.switch(result)
    return wanted


class Bridge:
    """Stands in for `p2pavg.optim.engine.bridge.Bridge`."""

    def __init__(self, peer, membership, replica):
        self.driver = None
        self._peer, self._opener = peer, open_driver(peer.dht, membership, replica)
        self._ready, self._stop, self._stopped = trio.Event(), trio.Event(), trio.Event()
        self._asking = trio.CancelScope()
        self.is_asking = self._leaving = False

    async def open(self):
        self._peer.process.start_soon(self._hold)
        await self._ready.wait()

    async def _hold(self):
        async with self._opener as self.driver:
            self._ready.set()
            await self._stop.wait()
            self._asking.cancel()
        self._stopped.set()

    @property
    def outlook(self):
        return self.driver.outlook

    def tell(self, call):
        if self.is_alive():
            call(self.driver)

    def ask(self, question):
        async def ask():
            self.is_asking = True
            try:
                with trio.CancelScope() as self._asking:
                    return await self.driver.ask(question)
            finally:
                self.is_asking = False
            raise CtrlC if self.is_alive() else ShutdownError("the optimizer was shut down")

        return _Answer(self._peer.process, ask)

    def interrupt(self):
        """Ctrl-C, if the trainer is waiting for an answer."""
        self._asking.cancel()

    def take_slot(self):
        return _Answer(self._peer.process, self.driver.take_slot)

    def is_alive(self):
        return not self._stop.is_set()

    def wait_until_ready(self):
        if not self.is_alive():
            raise ShutdownError("the optimizer was shut down")

    def shutdown(self):
        """A second caller waits for the first one's handover."""
        if self.is_alive() and not self._leaving:
            self._leaving = True
            if error := unwinding_error():
                self.driver.on_failure(error)
            try:
                block(self.driver.hand_over)
            finally:
                self._stop.set()
        block(self._stopped.wait)

    leave = shutdown


class Crew(site.Crew):
    def _is_done(self, future):
        return True  # so that `result` waits, with no ticks


class _Answer:
    """Stands in for a future. `result` asks in the trainer's own task, unless `wait` has begun to in another."""

    def __init__(self, process, ask):
        self._process, self._ask = process, ask
        self._scope, self._done, self._outcome = trio.CancelScope(), None, None

    def result(self):
        return self._outcome.unwrap() if self._outcome else block(self._ask)

    def wait(self, seconds):
        """Return whether it is done. Ctrl-C raises here."""

        async def ask():
            with self._scope:
                try:
                    self._outcome = outcome.Value(await self._ask())
                except (Exception, CtrlC) as error:
                    self._outcome = outcome.Error(error)
                self._done.set()

        async def wait():
            with trio.move_on_after(seconds):
                await self._done.wait()

        if self._done is None:
            self._done = trio.Event()
            self._process.start_soon(ask)
        block(wait)
        if isinstance(getattr(self._outcome, "error", None), CtrlC):
            raise CtrlC
        return self._done.is_set()

    def cancel(self):
        self._scope.cancel()


@dataclass(eq=False)
class Learner:
    """Its plain methods are the trainer's code. Run them with `do` or `begin`."""

    name: str
    index: int  # chooses its batches
    peer: swarm.Peer
    model: torch.nn.Module
    opt: torch.optim.Optimizer
    pace: float = STEP_SECONDS
    steps: int = 0
    reports: list = field(default_factory=list)
    error: Exception | None = None  # that ended what `begin` started
    busy: bool = False

    def __repr__(self):
        return self.name

    @property
    def process(self):
        return self.peer.process

    @property
    def host(self):
        return self.peer.host

    @property
    def position(self):
        return self.opt._stepper.position

    @property
    def bridge(self):
        return self.opt._stepper._bridge

    @property
    def driver(self):
        return self.bridge.driver

    @property
    def rounds(self):
        return self.driver._rounds

    @property
    def matchmaker(self):
        return self.rounds.matchmaker

    @property
    def node(self):
        return self.peer.dht.node

    @property
    def id(self):
        return self.peer.id

    @property
    def parameters(self):
        return flat(self.model.parameters())

    @property
    def ranks(self):
        return [self]

    @property
    def replicas(self):
        """Those of its ranks that have a part of the state."""
        own = [each.opt._stepper.replica for each in self.ranks]
        return own if isinstance(own[0], ShardedReplica) else own[:1]

    @property
    def has_loaded_parts(self):
        """Which its ranks have yet to compare."""
        return any(isinstance(each, ShardedReplica) and each.loaded for each in self.replicas)

    @property
    def has_whole_state(self):
        """Not while its ranks change theirs, or have yet to compare what they have loaded."""
        first = self.replicas[0]
        return not (self.has_loaded_parts or (isinstance(first, ShardedReplica) and first.site.crew._is_together))

    def outer_state(self):
        """The shared parameters, and the tensors of their optimizer, as a peer of one process has them."""
        parts = []
        for replica in self.replicas:
            replica.settle()
            parts.append([{"": each, **replica.optimizer.state.get(each, {})} for each in replica.shared])
        whole = _join(self.replicas, parts) if isinstance(self.replicas[0], ShardedReplica) else parts[0]
        state = [[each[key] for key in sorted(each) if key] for each in whole]
        return [each[""].detach() for each in whole], list(tensors_in(state))

    @property
    def bits(self):
        """All that peers of one run must agree on when nothing is unsent."""
        tensors = flat([self.parameters, *itertools.chain(*self.outer_state())])
        return self.opt.local_epoch, self.opt.global_step, self.opt.param_groups[0]["lr"], tensors.tolist()

    def sleep(self, seconds):
        block(trio.sleep, seconds)

    def backward(self):
        loss_of(self.model, *batch(self.index, self.steps)).backward()

    def step(self, **options):
        self.sleep(self.pace)
        self.opt.zero_grad()
        self.backward()
        self.steps += 1
        self.opt.step(**options)
        if (report := self.opt.last_round) and not (self.reports and self.reports[-1] is report):
            self.reports.append(report)

    def train(self, epoch):
        while self.opt.local_epoch < epoch:
            self.step()

    def train_to(self, global_step, *, finish=True):
        while self.opt.global_step < global_step:
            self.step()
        if finish:
            self.opt.finish()

    async def do(self, function, *args):
        return await self.process.run(as_thread, function, *args)

    def begin(self, function, *args):
        """Like `do`, but in the background."""

        async def run():
            try:
                await as_thread(function, *args)
            except Exception as error:
                self.error = error
            self.busy = False

        self.error, self.busy = None, True
        self.process.start_soon(run)


def _join(replicas, parts):
    found = [defaultdict(list) for _ in parts[0]]
    for fragment in zip(*(each.fragments for each in replicas), strict=True):
        for pieces, own in zip(fragment, parts, strict=True):
            for piece in pieces:
                for key, each in own[piece.parameter].items():
                    found[piece.parameter][key].append(each if key == "step" else piece.of(each.detach()))
    return [
        {key: each[0] if key == "step" else torch.cat(each).view(form.shape) for key, each in items.items()}
        for items, form in zip(found, replicas[0].forms, strict=True)
    ]


async def open_optimizer(kind, *, dht, **options):
    """A `process_group` is a stand-in, from ranks.py."""
    stand_ins = {"Group": lambda group, _: group, "Crew": Crew}
    with mock.patch("p2pavg.optim.base.Bridge", Bridge), mock.patch.multiple(site, **stand_ins):
        optimizer = kind(dht=dht if dht.dht else None, **options)
    if dht.dht:
        await optimizer._stepper._bridge.open()
    return optimizer


async def add_learner(world, *, index=None, model=None, seed=0, kind=DiLoCoOptimizer, pace=STEP_SECONDS, **options):
    """The next of t0, t1, t2... around a seed of their own. With `peer`, it shares that one's DHT.

    With `named` the optimizer is given `model=`.
    """
    if not hasattr(world, "seed_peer"):
        world.seed_peer = await swarm.start(world, name="seed")
    number = world.added = getattr(world, "added", -1) + 1
    name, model = f"t{number}", make_model(seed) if model is None else model
    dht_options = {key: options.pop(key) for key in _DHT_OPTIONS if key in options}
    peer = options.pop("peer", None) or await swarm.start(world, world.seed_peer, name=name, **dht_options)
    usual = {"run_id": "run", "params": model.parameters(), "matchmaking_time": 2, "scheduler": decay}
    if kind is Optimizer:
        usual |= {"target_batch_size": 24, "batch_size_per_step": BATCH, "optimizer": INNER}
    else:
        usual |= {"batch_size": BATCH, "num_inner_steps": STEPS, "inner_optimizer": INNER, "outer_optimizer": OUTER}
    if options.pop("named", False):
        usual |= {"model": model, "params": None}
    optimizer = await open_optimizer(kind, dht=peer, **usual | options)
    return Learner(name, number if index is None else index, peer, model, optimizer, pace)


async def start_learners(world, count, make=make_model, **options):
    learners = [await add_learner(world, model=make(), **options) for _ in range(count)]
    await trio.sleep(2)
    return learners


async def together(learners, function, *args):
    """Run `function(learner, *args)` on each as its trainer, and return the results."""
    results = {}

    async def run(learner):
        results[learner] = await learner.do(function, learner, *args)

    async with open_tasks(wait=True) as tasks:
        for learner in learners:
            tasks.start_soon(run, learner)
    return [results[learner] for learner in learners]


async def train(learners, epoch):
    """Return how long that took."""
    began = trio.current_time()
    await together(learners, Learner.train, epoch)
    return trio.current_time() - began


def cut_off(world, learners):
    """They still reach one another."""
    side = [each.host for each in learners]
    world.block(side, [host for host in world.hosts.values() if host not in side])


def save(learner):
    saved = {"model": learner.model.state_dict(), "optimizer": learner.opt.state_dict(), "steps": learner.steps}
    torch.save(saved, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


async def resume(world, saved, index=None, *, with_model=True, **options):
    learner = await add_learner(world, index=index, model=make_model(77, saved["model"]["0.weight"].dtype), **options)
    await learner.do(learner.opt.load_state_dict, saved["optimizer"])
    if with_model:
        learner.model.load_state_dict(saved["model"])
    learner.steps = saved["steps"]
    return learner


def named(report):
    return [(each.name, each.reason) for each in report.excluded]

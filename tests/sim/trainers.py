"""Averagers as simulated processes: the real DHT, matchmaking, butterfly and kernels, with no threads."""

import math
from dataclasses import dataclass, field

import torch
import trio

from p2pavg.allreduce.tensors.payload import Payload, make_payload
from p2pavg.averaging.control import StepControl
from p2pavg.averaging.engine import Engine, Sharing, open_engine
from p2pavg.averaging.request import RoundRequest, Signals
from p2pavg.averaging.rounds import describe
from p2pavg.averaging.settings import Settings
from p2pavg.averaging.tensor_lock import TensorLock
from p2pavg.compression import NoCompression
from p2pavg.net.values import pack
from tests.dht import swarm
from tests.sim.world import until

_DHT_OPTIONS = (
    "host",
    "use_relay",
    "client",
    "identity",
    "peer_timeout",
    "ensure_bootstrap_success",
    "startup_timeout",
)


@dataclass(eq=False)
class Trainer:
    name: str
    peer: swarm.Peer
    engine: Engine
    tensors: list
    payload: Payload
    lock: TensorLock = field(default_factory=TensorLock)
    exited: bool = False

    def __repr__(self):
        return self.name

    @property
    def process(self):
        return self.peer.process

    @property
    def host(self):
        return self.process.host

    @property
    def rounds(self):
        return self.engine.rounds

    @property
    def matchmaker(self):
        return self.rounds.matchmaker

    @property
    def participant(self):
        return self.matchmaker.participant

    @property
    def node(self):
        return self.matchmaker.node

    @property
    def id(self):
        return self.node.peer_id

    @property
    def report(self):
        return self.rounds.last_round

    @property
    def value(self):
        """The one value that all its elements have."""
        (value,) = {bound.item() for tensor in self.tensors if tensor.numel() for bound in tensor.aminmax()}
        return value

    def fill(self, value):
        for tensor in self.tensors:
            tensor.fill_(value)

    def step(self, gather=None, *, weight=1.0, timeout=None, allow_retries=True, require_trigger=False, delay=0.0):
        request = RoundRequest(
            payload=self.payload,
            lock=self.lock,
            gather=pack(gather),
            timeout=math.inf if timeout is None else timeout,
            allow_retries=allow_retries,
        )
        signals = Signals(weight=weight, scheduled_time=self.host.wall_time() + delay)
        control = StepControl(signals, allow_retries, on_trigger=self.payload.mark, on_change=self.rounds.wake)
        if not require_trigger:
            control.allow_allreduce()

        async def submit():
            self.engine.submit(request, signals, control)

        self.process.start_soon(submit)
        return control


async def start_trainer(world, name, *initial, tensors=None, size=64, value=0.0, compression=None, **options):
    peer = await swarm.start(world, *initial, name=name, **{k: options.pop(k) for k in _DHT_OPTIONS if k in options})
    return await add_averager(peer, name, tensors or [torch.full((size,), float(value))], compression, **options)


async def add_averager(peer, name, tensors, compression=None, **options):
    payload = make_payload(tensors, compression or NoCompression(), chunk_bytes=options.pop("chunk_bytes", None))
    settings = Settings(**{"prefix": "test", "min_matchmaking_time": 1.0, **options})
    engine = await peer.process.enter(
        open_engine(peer.dht, settings, payload, describe(payload), Sharing(None, allowed=False))
    )
    return Trainer(name, peer, engine, tensors, payload)


async def start_trainers(world, count, each=None, *, relay=False, **options):
    """Trainers a, b, c... with the values 1, 2, 3..., in order of seniority, around a seed of their own.

    `each` maps an index to that trainer's own options.
    """
    world.seed_peer = await swarm.start(world, name="seed", relay=relay)
    trainers = []
    for index in range(count):
        name = chr(ord("a") + index) if count <= 26 else f"t{index}"
        own = {"value": index + 1, **options, **(each or {}).get(index, {})}
        trainers.append(await start_trainer(world, name, world.seed_peer, **own))
    await trio.sleep(2)
    return trainers


async def finish(controls, within=5):
    """Wait for steps to end, one way or another. Return how long that took."""
    return await until(lambda: all(control.done() for control in controls), within, step=0.01)


async def average(trainers, within=5, **options):
    controls = [trainer.step(trainer.name, **options) for trainer in trainers]
    await finish(controls, within)
    return [control.result() for control in controls]


def named(report):
    return {each.name: str(each.reason) for each in report.excluded}


def when(world, condition, action):
    """Do `action()` once, just before the first bytes that any host sends while `condition()` holds."""

    def check(stream, count):
        if condition():
            world.on_send = None
            action()

    world.on_send = check

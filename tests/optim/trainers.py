"""Trainers as threads of the test's process, on loopback."""

import concurrent.futures
import contextlib
import functools
import itertools
import time

import torch
from torch import nn

from p2pavg import DHT, DiLoCoOptimizer, Optimizer
from tests.devices import DEVICE

BATCH = 4
STEPS = 3  # in an epoch
PATIENCE = 60  # seconds, for what takes a fraction of one
INNER = functools.partial(torch.optim.AdamW, lr=0.02)
OUTER = functools.partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True)


def decay(optimizer):
    """Each rate follows from the one before, which is the harder kind to resume."""
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)


def make_model(seed=0, dtype=torch.float32, device=DEVICE):
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3, generator=generator)
    return model.to(device, dtype)


def make_wide_model():
    model = make_model()
    model.register_parameter("unused", torch.nn.Parameter(torch.zeros(3000, device=DEVICE)))
    return model


def batch(peer, step, size=BATCH):
    inputs = torch.randn(size, 5, generator=torch.Generator().manual_seed(1000 * peer + step))
    return inputs, inputs.sum(1, keepdim=True).sin()


def loss_of(model, inputs, targets):
    like = next(model.parameters())
    return nn.functional.mse_loss(model(inputs.to(like.device, like.dtype)).float(), targets.to(like.device))


def flat(tensors):
    return torch.cat([tensor.detach().flatten().double().cpu() for tensor in tensors])


def until(condition):
    give_up = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.005)


class Trainer:
    def __init__(self, index, model, optimizer):
        self.index, self.model, self.opt = index, model, optimizer
        self.steps, self.reports = 0, []

    @property
    def parameters(self):
        return flat(self.model.parameters())

    @property
    def bits(self):
        """All that peers of one run must agree on at the end of an epoch."""
        outer = self.opt.state_averager.optimizer
        state = [value for each in outer.state_dict()["state"].values() for value in each.values()]
        tensors = flat([*self.model.parameters(), *outer.param_groups[0]["params"], *state])
        return self.opt.local_epoch, self.opt.param_groups[0]["lr"], tensors.tolist()

    @property
    def rounds(self):
        return self.opt._stepper._bridge._driver._rounds

    def backward(self):
        self.opt.zero_grad()
        loss_of(self.model, *batch(self.index, self.steps)).backward()
        self.steps += 1

    def step(self, **options):
        self.backward()
        self.opt.step(**options)
        if self.opt.last_round and self.opt.last_round not in self.reports:
            self.reports.append(self.opt.last_round)

    def train(self, epoch, **options):
        while self.opt.local_epoch < epoch:
            self.step(**options)


class Run:
    def __init__(self):
        self.stack = contextlib.ExitStack()
        self._pool = self.stack.enter_context(concurrent.futures.ThreadPoolExecutor(16))
        self._indices = itertools.count()
        self.address = self.stack.enter_context(DHT(name="seed")).get_visible_maddrs()

    def add(self, *, index=None, model=None, seed=0, kind=DiLoCoOptimizer, dht_opts=None, **options):
        index, model = next(self._indices) if index is None else index, model or make_model(seed)
        dht = DHT(self.address, name=f"t{index}", same_host_lanes=False, **dht_opts or {})
        self.stack.enter_context(dht)
        usual = {"run_id": "run", "params": model.parameters(), "matchmaking_time": 0.05, "scheduler": decay}
        if kind is Optimizer:
            usual |= {"target_batch_size": 24, "batch_size_per_step": BATCH, "optimizer": INNER}
        else:
            usual |= {"batch_size": BATCH, "num_inner_steps": STEPS, "inner_optimizer": INNER, "outer_optimizer": OUTER}
        if options.pop("named", False):
            usual |= {"model": model, "params": None}
        return Trainer(index, model, kind(dht=dht, **usual | options))

    def start(self, count, **options):
        """Trainers that all know of one another."""
        trainers = [self.add(**options) for _ in range(count)]
        self.meet(trainers)
        return trainers

    def meet(self, trainers):
        until(lambda: all(each.opt._stepper.others.count >= len(trainers) - 1 for each in trainers))

    def spawn(self, function, *args):
        return self._pool.submit(function, *args)

    def each(self, trainers, function):
        futures = [self.spawn(function, trainer) for trainer in trainers]
        concurrent.futures.wait(futures, PATIENCE, concurrent.futures.FIRST_EXCEPTION)
        return [future.result(0) for future in sorted(futures, key=lambda future: not future.done())]

    def train(self, trainers, epoch, **options):
        self.each(trainers, lambda trainer: trainer.train(epoch, **options))


def assert_identical(trainers):
    assert all(trainer.bits == trainers[0].bits for trainer in trainers[1:])


def reference_diloco(peers, epochs, make=make_model, groups=lambda model: model.parameters(), before_step=None):
    """The algorithm, in plain PyTorch. Returns the final parameters."""
    shared, models = make(), [make() for _ in range(peers)]
    outer = OUTER([each for each in shared.parameters() if each.requires_grad])
    inners = [INNER(groups(model)) for model in models]
    schedulers = [decay(inner) for inner in inners]
    for epoch in range(epochs):
        for peer, (model, inner, scheduler) in enumerate(zip(models, inners, schedulers, strict=True)):
            model.load_state_dict(shared.state_dict())
            for step in range(STEPS):
                inner.zero_grad()
                loss_of(model, *batch(peer, epoch * STEPS + step)).backward()
                if before_step:
                    before_step(model)
                inner.step()
                scheduler.step()
        for parameter, *own in zip(shared.parameters(), *(model.parameters() for model in models), strict=True):
            parameter.grad = torch.stack([parameter - each for each in own]).mean(0).detach()
        outer.step()
    return flat(shared.parameters())

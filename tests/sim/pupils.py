"""The trainers of the training campaign: a tiny model with hand-set gradients, and a program with mishaps."""

import contextlib
import copy
import functools
import math
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
import trio

import p2pavg
from p2pavg.optim.site import tensors
from p2pavg.optim.site.tensors import is_sharded
from tests.optim.trainers import flat
from tests.sim.chronicle import HOME
from tests.sim.learners import CtrlC, Learner
from tests.sim.ledger import require
from tests.sim.ranks import IN_STEP, Group, put_together, set_gradient

BATCH = 4
WILD, GROWTH = 1e7, 2.0
STRIDE_SECONDS = 3.0  # of computing between two rounds, at most


def pick_recipe(rng, size, timeout):
    """The optimizer's class and arguments, and the number of steps between two rounds."""
    stride = rng.choice([1, 1, 2, 2, 3])
    inner = functools.partial(torch.optim.SGD, lr=0.1, momentum=rng.choice([0, 0.5]), foreach=False)
    codecs = [p2pavg.Float16Compression, p2pavg.Uniform8BitQuantization, p2pavg.Blockwise4BitQuantization]
    codec = rng.choice([p2pavg.NoCompression] * 4 + codecs)()
    usual = {"run_id": "run", "matchmaking_time": rng.choice([0.5, 1.5]), "averaging_timeout": 2 * timeout}
    if rng.random() < 0.25:
        local = rng.random() < 0.4
        usual |= {"state_averaging_compression" if local else "grad_compression": codec, "use_local_updates": local}
        usual |= {"target_batch_size": stride * size * BATCH, "batch_size_per_step": BATCH, "optimizer": inner}
        return p2pavg.Optimizer, usual, stride
    fragments = rng.choice([1, 1, 1, 2, 2, 2, 3, 4])
    steps = fragments * stride + rng.randrange(fragments)
    usual |= {"batch_size": BATCH, "num_inner_steps": steps, "inner_optimizer": inner, "grad_compression": codec}
    if fragments > 1 or rng.random() < 0.25:
        most = steps // max(fragments, 2)
        usual |= {"num_fragments": fragments, "overlap_steps": rng.choice([most, rng.randint(0, most)])}
        usual |= {"fragment_update_alpha": rng.choice([0, 0, 0.5])}
    outers = [functools.partial(torch.optim.SGD, lr=0.7, momentum=0.5, nesterov=True)] * 2 + [None] * 4
    outers += [functools.partial(torch.optim.Adam, lr=0.1), functools.partial(torch.optim.NAdam, lr=0.1)]
    usual |= {"outer_optimizer": rng.choice(outers[: 8 if fragments <= 2 else 7])}
    if rng.random() < 0.35:
        usual |= {"all_reduce_strategy": "NO_WAIT", "matchmaking_time": STRIDE_SECONDS / stride + 0.5}
    else:
        usual |= {"timeout_waiting_for_peers": timeout * rng.choice([1.5, 3])}
    return p2pavg.DiLoCoOptimizer, usual, -(-steps // fragments)


def make_model(seed, values, has_extras=False):
    numbers = np.random.default_rng(seed)
    model = torch.nn.ParameterList(torch.from_numpy(numbers.random(size, np.float32)) for size in (values, 8))
    if has_extras:
        model.register_buffer("statistic", torch.zeros(3))
        model.register_buffer("counter", torch.tensor(2**60))
        model.register_buffer("constant", torch.tensor(float(seed)))
    return model


@dataclass(eq=False, repr=False)
class Pupil(Learner):
    """`run` is its `Training`."""

    run: object = None
    exited: bool = False
    finished: bool = False
    broken: bool = False  # for good
    mishaps: deque = field(default_factory=deque)  # methods to call before its next step
    batch: int = BATCH
    gain: float = 1.0  # of its gradients; a negative one grows
    _bad: float | None = None

    @property
    def is_held_up(self):
        """Whether its trainer can't say anything."""
        return self.process.stopped

    def agreed(self, choose):
        """What all its ranks are to do."""
        return choose()

    def attempt(self, call, **options):
        """One call into the optimizer. After Ctrl-C the trainer goes on, as one with a handler would."""
        try:
            with self.run.ledger.call(self):
                call(**options)
        except CtrlC:
            self.run.note(f"{self} is interrupted")
            self.save()
            return False
        return True

    def step(self):
        self.sleep(self.pace * self.run.rng.uniform(0.9, 1))
        self.backward()
        self._move_extras("before")
        self.attempt(self.opt.step, batch_size=self.batch)
        self._move_extras("after")
        self.run.note(f"{self} has stepped to {self.opt.global_step}, at {self.position.lineage}")
        if self.agreed(self.run.rng.random) < 0.3:
            self.save()

    def _move_extras(self, when):
        if self.run.extras == when:
            self.model.statistic.lerp_(torch.full((3,), self.pace), 0.1)
            self.model.counter += 1

    @property
    def extras(self):
        first, *later = ([each.tolist() for each in rank.model.buffers()] for rank in self.ranks)
        require(all(each == first for each in later), IN_STEP, f"{self} has the buffers {first}, and not {later}")
        return first

    def backward(self):
        self._suffer()
        for each, gradient in zip(self.model.parameters(), self._gradients(self.model.parameters()), strict=True):
            each.grad = gradient

    def _suffer(self):
        while self.mishaps:
            self.mishaps[0]()
            self.mishaps.popleft()
            self.run.disturbed = trio.current_time()

    def _gradients(self, parameters):
        arrays, bad, self._bad = [each.detach().numpy() for each in parameters], self._bad, None
        gradients = [torch.from_numpy(each - 3 * self.run.numbers.random(len(each), np.float32)) for each in arrays]
        if self.gain < 0:
            self.gain = max(GROWTH * self.gain, -WILD)
        return [each.fill_(bad) if bad else each.mul_(self.gain) for each in gradients]

    def train_and_finish(self):
        while self.agreed(lambda: self.opt.global_step < self.run.goal):
            self.step()
        while not self.attempt(self.opt.finish):
            pass
        self.finished = True

    def serve(self):
        """An auxiliary peer attends rounds by itself, so its loop can be slow."""
        while True:
            with contextlib.suppress(CtrlC):
                self.opt.step()
            self.sleep(2)

    def poison(self, value):
        self.run.ledger.poisoned.add(self.id)
        self._bad = value

    def diverge(self):
        self.run.ledger.poisoned.add(self.id)
        self.run.ledger.diverging.add(self.id)
        self.gain = -1.0

    def save(self):
        if self.run.keeps_checkpoints:
            saved = {"model": self.model.state_dict(), "optimizer": self.opt.state_dict()}
            self._keep(copy.deepcopy(saved))

    def _keep(self, saved):
        self.run.checkpoints[self.name].append(saved)

    def resume(self, saved, mistake=None):
        saved = copy.deepcopy(saved)
        if mistake == "damaged" and self.agreed(lambda: self._refuses_damaged(saved["optimizer"])):
            return  # it starts afresh, as the message advises
        self.opt.load_state_dict(saved["optimizer"])
        if mistake != "forgetful":
            self.model.load_state_dict(saved["model"])
        elif not self.opt._stepper.replica.has_copies:
            self.run.ledger.may_drift = True

    def _refuses_damaged(self, saved):
        """False if it has nothing to damage."""
        if (tensor := _shared_tensor(saved, self.opt)) is None:
            return False
        tensor.view(-1)[0] = math.nan
        try:
            self.opt.load_state_dict(saved)
        except ValueError:
            return True
        return require(False, HOME, f"{self} loaded a checkpoint with a NaN")


@dataclass(eq=False, repr=False)
class RankPupil(Pupil):
    """One rank of a site. The first stands for the site in the run. All must agree after every call that returns."""

    group: Group = None
    site: list = None  # all its ranks

    @property
    def ranks(self):
        return self.site

    @property
    def is_held_up(self):
        return self.process.stopped or self.group.is_blocked

    @property
    def parameters(self):
        return flat(put_together([each.model for each in self.site]))

    @property
    def _is_sharded(self):
        return any(map(is_sharded, self.model.parameters()))

    def agreed(self, choose):
        return self.group.gather("the first rank's choice", None if self.group.rank else choose())[0]

    def attempt(self, call, **options):
        """Ctrl-C goes to the first rank alone, which has to pass it on."""
        if returned := self._follow(call, **options) if self.group.rank else super().attempt(call, **options):
            inner = self.opt.inner_optimizer
            values = [*self.model.parameters(), *tensors.tensors_in(inner.state)]
            bits = len(values) if self._is_sharded else tensors.fast_digest(values)
            first, *later = self.group.gather("a check", (self.opt.global_step, self.opt.local_epoch, bits))
            require(all(each == first for each in later), IN_STEP, f"{self.site[0]} has {first}, and not {later}")
        return returned

    def _follow(self, call, **options):
        try:
            call(**options)
        except KeyboardInterrupt as error:
            if not error.args:  # a person's
                raise
            self.save()
            return False
        return True

    def backward(self):
        """A mishap comes after the trainer's last collective, so the other ranks wait inside the optimizer."""
        whole = [self.group.whole(each) for each in self.model.parameters()]
        gradients, self.batch = self.agreed(lambda: (self._gradients(whole), self.batch))
        for each, gradient in zip(self.model.parameters(), gradients, strict=True):
            set_gradient(each, gradient)
        self._suffer()

    def _keep(self, saved):
        files = self.group.gather("a distributed checkpoint", saved)
        if not self.group.rank:
            super()._keep(files)

    def resume(self, saved, mistake=None):
        super().resume(saved[self.group.rank if self._is_sharded else 0], mistake)


def _shared_tensor(saved, optimizer):
    outer, has_copies = saved.get("state_dict_outer", saved), optimizer._stepper.replica.has_copies
    if has_copies:
        within = outer["param_groups"][0]["p2pavg"]["version"][1]
        return next(iter({**outer, **within}.get("p2pavg_tensors", ())), None)
    return next((each for state in outer["state"].values() for each in state.values() if each is not None), None)

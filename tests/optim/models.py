"""Models with more than trained parameters, in the simulator. Peers with different data and a reader must hold one."""

import copy
import functools
import itertools
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import trio
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, normalize

from p2pavg import Blockwise4BitQuantization, Optimizer
from tests.seed.seeds import Seed, add_reader, fetch
from tests.sim.learners import add_learner, save, together
from tests.sim.world import simulate

BATCH, EPOCH, LATE, LAST = 16, 4, 9, 26  # the last step is within an epoch
HELD_OUT = 99


def images(generator, size):
    """Far from a mean of 0 and a variance of 1, so that a model is no good without its statistics."""
    labels = torch.randint(2, (size,), generator=generator)
    return 3 + 2 * labels.view(-1, 1, 1, 1) + 2 * torch.randn(size, 3, 6, 6, generator=generator), labels


def tokens(generator, size):
    labels = torch.randint(2, (size,), generator=generator)
    return torch.randint(8, (size, 6), generator=generator) + 8 * labels.view(-1, 1), labels


class Classifier(nn.Module):
    draw = staticmethod(images)
    moving = ()  # parts of the names of tensors that must change, though they have no gradient

    def loss(self, inputs, labels):
        return cross_entropy(self(inputs).float(), labels)

    def after_step(self):
        pass


class ResNet(Classifier):
    moving = ("running_mean", "running_var", "num_batches_tracked")

    def __init__(self):
        super().__init__()

        def layer(inputs, **options):
            return nn.Sequential(nn.Conv2d(inputs, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4, **options))

        self.stem, self.head = layer(3), nn.Linear(4, 2)
        self.block = nn.Sequential(layer(4), nn.ReLU(), layer(4, momentum=None))

    def forward(self, inputs):
        inputs = self.stem(inputs).relu()
        return self.head((inputs + self.block(inputs)).relu().mean((2, 3)))


class MovingAverage(Classifier):
    """It writes one buffer in place and replaces another, as people do. A third is random and constant."""

    moving = ("mean", "scale", "calls", "is_warm")

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 2)
        buffers = {"mean": torch.zeros(3), "scale": torch.ones(3), "calls": torch.tensor(0)}
        for name, value in (buffers | {"is_warm": torch.tensor(False), "gain": 0.5 + torch.rand(3)}).items():
            self.register_buffer(name, value)

    def forward(self, inputs):
        features = inputs.mean((2, 3))
        if self.training:
            self.mean.lerp_(features.mean(0), 0.3)
            self.scale = 0.7 * self.scale + 0.3 * features.std(0)
            self.calls += 1
            self.is_warm |= self.calls > 6
        return self.head((features - self.mean) / self.scale * self.gain)


class Teacher(Classifier):
    """It predicts with the moving average of its student, and keeps a queue of that, as MoCo does."""

    moving = ("teacher", "queue", "pointer")

    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Flatten(), nn.Linear(108, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.register_buffer("queue", normalize(torch.randn(101 * BATCH, 2)))
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.long))

    def forward(self, inputs):
        return self.teacher(inputs)

    def loss(self, inputs, labels):
        if not self.training:
            return super().loss(inputs, labels)
        own, taught = self.student(inputs).float(), self.teacher(inputs).float()
        self.queue[int(self.pointer) :][:BATCH] = normalize(taught)
        self.pointer[0] = (self.pointer + BATCH) % len(self.queue)
        return cross_entropy(own, labels) + 0.1 * mse_loss(own, taught)

    @torch.no_grad()
    def after_step(self):
        for own, taught in zip(self.student.parameters(), self.teacher.parameters(), strict=True):
            taught.data = 0.7 * taught.data + 0.3 * own.data


class Wrapped(Classifier):
    def forward(self, inputs):
        return self.net(inputs).logits


class TransformersResNet(Wrapped):
    moving = ResNet.moving

    def __init__(self):
        from transformers import ResNetConfig, ResNetForImageClassification

        super().__init__()
        config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
        self.net = ResNetForImageClassification(config)


class LoraClassifier(Wrapped):
    """Its base lacks the pooler and the head, so those are random. Both are frozen, but for a copy of the head."""

    draw = staticmethod(tokens)

    def __init__(self):
        from peft import LoraConfig, get_peft_model
        from transformers import BertConfig, BertForSequenceClassification, BertModel, logging

        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
        sizes |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}  # a checkpoint has no random state
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            base = BertModel(config := BertConfig(vocab_size=16, initializer_range=0.1, **sizes), False)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        net = BertForSequenceClassification.from_pretrained(None, config=config, state_dict=base.state_dict()).train()
        self.net = get_peft_model(net, LoraConfig(task_type="SEQ_CLS", r=2))


MODELS = {each.__name__: each for each in (ResNet, MovingAverage, Teacher, TransformersResNet, LoraClassifier)}
ADAM = functools.partial(torch.optim.Adam, lr=0.02)
_DILOCO = {"batch_size": BATCH, "num_inner_steps": EPOCH, "inner_optimizer": ADAM, "outer_optimizer": None}
_LARGE = {"kind": Optimizer, "batch_size_per_step": BATCH, "optimizer": ADAM, "target_batch_size": 2 * BATCH}
STYLES = {
    "blocking": _DILOCO,
    "streaming": _DILOCO | {"num_fragments": 2, "overlap_steps": 2, "grad_compression": Blockwise4BitQuantization()},
    "gradients": _LARGE,
    "local updates": _LARGE | {"use_local_updates": True, "target_batch_size": 4 * BATCH},
}
CASTS = ("together", "unseeded", "joiner", "resumed")


class Case(NamedTuple):
    model: str
    style: str = "blocking"
    cast: str = "together"  # the others are a pair with different seeds; a late third; a pair that stops and resumes
    dtype: str = "float32"

    def __str__(self):
        return ", ".join(self)

    def build(self, seed):
        torch.manual_seed(seed)
        model = MODELS[self.model]().to(getattr(torch, self.dtype))
        for each in model.modules():
            if getattr(each, "momentum", None):
                each.momentum = 0.5  # or a batch norm would lag far behind its weights, in so short a run
        return model

    def batch(self, index, step, size=BATCH):
        inputs, labels = MODELS[self.model].draw(torch.Generator().manual_seed(1000 * index + step), size)
        return inputs.to(getattr(torch, self.dtype)) if inputs.is_floating_point() else inputs, labels


def every_case():
    return itertools.starmap(Case, itertools.product(MODELS, STYLES, CASTS, ("float32", "bfloat16")))


def differences(one, other):
    """The names under which two `state_dict()`s differ in any bit."""

    def bits(tensor):
        return tensor.dtype, tensor.shape, tensor.detach().flatten().contiguous().view(torch.uint8).tolist()

    return sorted(one.keys() ^ other.keys()) or [name for name in one if bits(one[name]) != bits(other[name])]


def load_snapshot(model, snapshot):
    """As the manual says. The values are cast to the model's dtype."""
    unexpected = model.load_state_dict(snapshot.tensors, strict=False).unexpected_keys
    assert not unexpected, f"a reader got {unexpected}"
    return model


@torch.no_grad()
def _evaluate(case, model):
    inputs, labels = case.batch(HELD_OUT, 0, 64)
    return model.eval()(inputs), float(model.loss(inputs, labels))


async def _train(world, case, folder):
    """Return the models of those who finish, and of a reader of theirs and of the seed's."""

    def train_to(learner, last):
        while learner.opt.global_step < last:
            learner.sleep(1)
            learner.opt.zero_grad()
            learner.model.loss(*case.batch(learner.index, learner.opt.global_step)).backward()
            learner.opt.step()
            learner.model.after_step()
        if last == LAST:
            learner.opt.finish()

    async def add(index, seed):
        options = {"named": True, "scheduler": None, **STYLES[case.style]}
        return await add_learner(world, index=index, model=case.build(seed), **options)

    await Seed(world, folder).start()
    learners = [await add(0, 0), await add(1, 0 if case.cast in ("together", "resumed") else 1)]
    await trio.sleep(2)
    await together(learners, train_to, LATE)
    if case.cast == "joiner":
        learners.append(await add(2, 2))
    elif case.cast == "resumed":
        checkpoints = [save(each) for each in learners]
        for each in learners:
            each.process.kill()
        learners = [await add(0, 3), await add(1, 4)]
        for learner, saved in zip(learners, checkpoints, strict=True):
            learner.model.load_state_dict(saved["model"])
            await learner.do(learner.opt.load_state_dict, saved["optimizer"])
    await together(learners, train_to, LAST)
    assert all(each.opt.last_round.num_peers == len(learners) for each in learners), "they didn't train together"
    reader, models = await add_reader(world), {each.name: each.model for each in learners}
    models["a reader"] = load_snapshot(case.build(5), await fetch(reader))
    await together(learners, lambda each: each.opt.shutdown())
    return models | {"a reader of the seed": load_snapshot(case.build(6), await fetch(reader))}


def _simulate(case):
    with tempfile.TemporaryDirectory() as folder:
        return simulate(lambda world: _train(world, case, Path(folder)), limit=3600)


def check(case):
    (_, first), *others = _simulate(case).items()
    if case.cast == "resumed" and "kind" not in STYLES[case.style]:  # an Optimizer's epochs depend on timing
        others.append(("an unbroken run", _simulate(case._replace(cast="together"))["t0"]))
    outputs, loss = _evaluate(case, first)
    for name, model in others:
        assert not (odd := differences(first.state_dict(), model.state_dict())), f"{name} has another {odd}"
        assert torch.equal(_evaluate(case, model)[0], outputs), f"{name} has other outputs"
    initial = case.build(0)
    changed = differences(first.state_dict(), initial.state_dict())
    trained = {name for name, each in initial.named_parameters() if each.requires_grad}
    moving = {name for name in initial.state_dict() if any(part in name for part in initial.moving)}
    assert not (still := (trained | moving) - set(changed)), f"{sorted(still)} never changed"
    before = _evaluate(case, initial)[1]
    assert loss < 0.5 * before, f"its loss went from {before:.3f} to {loss:.3f}"
    return "same"

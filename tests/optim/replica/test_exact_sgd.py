"""The outer step is torch's SGD, rounded in one way on every processor."""

import os
import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from p2pavg.optim.replica import exact_sgd

SETTINGS = [
    {},
    {"momentum": 0.9},
    {"momentum": 0.9, "nesterov": True},
    {"momentum": 0.6, "dampening": 0.3, "weight_decay": 0.01},
    {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "maximize": True},
    {"weight_decay": 0.1, "maximize": True},
]
STEPS = 3


def noise(seed, shape=(1003,), dtype="float32"):  # torch's own generator depends on the processor
    return torch.from_numpy(np.asarray(np.random.default_rng(seed).standard_normal(shape, dtype=dtype)))


def train(step, start, kind=torch.optim.SGD, **settings):
    parameter = torch.nn.Parameter(start.clone())
    optimizer = kind([parameter], **{"lr": 0.7, **settings})
    for index in range(STEPS):
        parameter.grad = noise(index + 1, start.shape).to(start.dtype)
        step(optimizer)
    return parameter.detach(), optimizer.state_dict()["state"]


def by_torch(optimizer):
    optimizer.step()


def by_numpy(start, momentum=0, dampening=0, weight_decay=0, nesterov=False, maximize=False):
    """The algorithm in `torch.optim.SGD`'s documentation. numpy rounds after every operation."""
    value, buffer = start.numpy(), None
    for index in range(STEPS):
        gradient = noise(index + 1).to(start.dtype).numpy() * (-1 if maximize else 1) + weight_decay * value
        if momentum:
            buffer = gradient if buffer is None else momentum * buffer + (1 - dampening) * gradient
            gradient = gradient + momentum * buffer if nesterov else buffer
        value = value - 0.7 * gradient
    return torch.from_numpy(value)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_it_is_torchs_step_with_every_operation_rounded(settings, dtype):
    start = noise(0, dtype=dtype)
    result = train(exact_sgd.step, start, **settings)
    torch.testing.assert_close(result, train(by_torch, start, **settings))
    assert torch.equal(result[0], by_numpy(start, **settings))


# It gets its optimizers ready-made, since torch's constructor takes seconds to import its compiler.
OTHER_KERNELS = """
import gc, pickle, sys
gc.disable()
import torch
from p2pavg.optim.replica import exact_sgd
for optimizer, gradients, expected in pickle.load(sys.stdin.buffer):
    (parameter,) = optimizer.param_groups[0]["params"]
    for parameter.grad in gradients:
        exact_sgd.step(optimizer)
    assert torch.equal(parameter, expected), optimizer
print(torch.backends.cpu.get_cpu_capability())
"""


def test_torchs_other_kernels_give_the_same_bits():
    cases = [
        (
            torch.optim.SGD([start.clone()], lr=0.7, **settings),
            [noise(index + 1).to(start.dtype) for index in range(STEPS)],
            by_numpy(start, **settings),
        )
        for start in (noise(0), noise(0, dtype="float64"))
        for settings in SETTINGS
    ]
    for capability in {"AVX512": ["AVX2", "DEFAULT"]}.get(torch.backends.cpu.get_cpu_capability(), ["DEFAULT"]):
        environment = os.environ | {"ATEN_CPU_CAPABILITY": capability.lower(), "PYTHONPATH": os.pathsep.join(sys.path)}
        line = [sys.executable, "-c", OTHER_KERNELS]
        run = subprocess.run(line, input=pickle.dumps(cases), env=environment, capture_output=True, check=False)
        assert run.stdout.decode().strip() == capability, run.stderr


@pytest.mark.parametrize(
    "start",
    [
        noise(0, ()),
        noise(0, (0, 3)),
        noise(0, (1, 1003)),
        noise(0, (3, 250)),
        noise(0, (250, 3)).T,
        noise(0, (5, 7, 4, 9)).to(memory_format=torch.channels_last),
    ],
    ids=lambda start: f"{tuple(start.shape)} by {start.stride()}",
)
def test_slices_are_bounded_and_change_nothing(start, monkeypatch):
    whole = train(exact_sgd.step, start, **SETTINGS[4])
    monkeypatch.setattr(exact_sgd, "SLICE_VALUES", 100)
    assert max(each.numel() for (each,) in exact_sgd._slices([start])) <= 100
    torch.testing.assert_close(train(exact_sgd.step, start, **SETTINGS[4]), whole, rtol=0, atol=0)


def test_groups_keep_their_settings_and_a_parameter_without_a_gradient_rests():
    first, second, resting = (torch.nn.Parameter(torch.ones(2)) for _ in range(3))
    groups = [{"params": [first, resting]}, {"params": [second], "lr": torch.tensor(0.25)}]
    optimizer = torch.optim.SGD(groups, lr=0.5, momentum=0.5)
    first.grad, second.grad = torch.ones(2), torch.ones(2)
    exact_sgd.step(optimizer)
    assert [each.tolist() for each in (first, second, resting)] == [[0.5] * 2, [0.75] * 2, [1] * 2]
    assert resting not in optimizer.state


def test_hooks_and_schedulers_see_a_step():
    parameter, seen = torch.nn.Parameter(torch.zeros(())), []
    optimizer = torch.optim.SGD([parameter], lr=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_pre_hook(lambda *_: setattr(parameter, "grad", parameter.grad.clamp(max=2)))
    optimizer.register_step_post_hook(lambda *_: seen.append((parameter.item(), parameter.grad.item())))
    for _ in range(2):
        parameter.grad = torch.tensor(8.0)
        exact_sgd.step(optimizer)
        scheduler.step()  # warns, which is an error here, if it missed the step
    assert seen == [(-2, 2), (-3, 2)]


class Doubled(torch.optim.SGD):
    def step(self):
        super().step()
        super().step()


def patched(parameters, **settings):
    optimizer = torch.optim.SGD(parameters, **settings)
    optimizer.step = lambda: None
    return optimizer


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (torch.optim.Adam, torch.float32),
        (Doubled, torch.float32),
        (patched, torch.float32),
        (partial(torch.optim.SGD, momentum=0.9), torch.bfloat16),
        (partial(torch.optim.SGD, momentum=0.9), torch.complex64),
    ],
)
def test_anything_else_takes_its_own_step(kind, dtype):
    start = noise(0).to(dtype)
    torch.testing.assert_close(train(exact_sgd.step, start, kind), train(by_torch, start, kind), rtol=0, atol=0)


def test_a_sparse_gradient_takes_torchs_step():
    parameter = torch.nn.Parameter(torch.zeros(3))
    parameter.grad = torch.tensor([0.0, 2, 0]).to_sparse()
    exact_sgd.step(torch.optim.SGD([parameter], lr=0.5, momentum=0.9))
    assert parameter.tolist() == [0, -1, 0]

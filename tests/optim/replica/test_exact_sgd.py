"""The outer step is torch's SGD, rounded in one way on every processor."""

from functools import cache, partial

import numpy as np
import pytest
import torch

from p2pavg.optim.replica import exact_sgd
from p2pavg.optim.replica.outer_rule import default_optimizer

SETTINGS = [
    {},
    {"momentum": 0.9},
    {"momentum": 0.9, "nesterov": True},
    {"momentum": 0.6, "dampening": 0.3, "weight_decay": 0.01},
    {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "maximize": True},
    {"weight_decay": 0.1, "maximize": True},
]
STEPS = 3
SEVERAL_TASKS = 3 * 2**16 + 1003  # values


@cache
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
        gradient = (
            noise(index + 1, start.shape).to(start.dtype).numpy() * (-1 if maximize else 1) + weight_decay * value
        )
        if momentum:
            buffer = gradient if buffer is None else momentum * buffer + (1 - dampening) * gradient
            gradient = gradient + momentum * buffer if nesterov else buffer
        value = value - 0.7 * gradient
    return torch.as_tensor(value), None if buffer is None else torch.as_tensor(buffer)


def assert_as_numpy(start, **settings):
    values, state = train(exact_sgd.step, start, **settings)
    result = values, state.get(0, {}).get("momentum_buffer")
    torch.testing.assert_close(result, by_numpy(start, **settings), rtol=0, atol=0)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_it_is_torchs_step(settings):
    torch.testing.assert_close(train(exact_sgd.step, noise(0), **settings), train(by_torch, noise(0), **settings))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_operation_is_rounded_on_every_kernel_and_number_of_threads(on_any_host, dtype):
    for settings in SETTINGS:
        assert_as_numpy(noise(0, (SEVERAL_TASKS,), dtype), **settings)


def test_tiny_values_are_kept_on_a_thread_that_flushes_them(on_any_host):
    parameter = torch.nn.Parameter(torch.full([SEVERAL_TASKS], 3 * 2.0**-140))
    parameter.grad = torch.full_like(parameter, 2.0**-140)
    try:
        torch.set_flush_denormal(True)
        exact_sgd.step(torch.optim.SGD([parameter], lr=1))
    finally:
        torch.set_flush_denormal(False)
    assert parameter.unique().tolist() == [2 * 2.0**-140]


def test_parameters_that_share_memory_step_in_turn(on_any_host):
    memory = torch.ones(SEVERAL_TASKS)
    parameters = [torch.nn.Parameter(memory[: 2**16 - each]) for each in range(12)]
    for number, each in enumerate(parameters):
        each.grad = torch.full_like(each, number)
    exact_sgd.step(torch.optim.SGD(parameters, lr=1, weight_decay=2))  # x = -x - number
    assert memory[: 2**16 - 11].unique().tolist() == [-5]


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
def test_shapes_and_strides_change_nothing(start):
    assert_as_numpy(start, **SETTINGS[4])


def test_a_parameter_with_gaps_and_a_buffer_of_another_dtype_are_stepped_where_they_are():
    memory, buffer = torch.zeros(2, 4), torch.ones(2, 2, dtype=torch.float64)
    parameter = torch.nn.Parameter(memory[:, ::2])
    parameter.grad = torch.tensor([[1.0, 2], [3, 4]])
    optimizer = torch.optim.SGD([parameter], lr=1, momentum=0.5)
    optimizer.state[parameter]["momentum_buffer"] = buffer
    exact_sgd.step(optimizer)
    assert buffer.tolist() == [[1.5, 2.5], [3.5, 4.5]]
    assert memory.tolist() == [[-1.5, 0, -2.5, 0], [-3.5, 0, -4.5, 0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_at_momentum_0_the_default_rule_keeps_the_gradient(dtype):
    optimizer = default_optimizer([parameter := torch.nn.Parameter(torch.zeros(2, dtype=dtype))])
    optimizer.param_groups[0].update(weight_decay=0.5)
    for value in 4, 1:
        parameter.grad = torch.full_like(parameter, value)
        exact_sgd.step(optimizer)
    assert (parameter.tolist(), optimizer.state[parameter]["momentum_buffer"].tolist()) == ([-3, -3], [1, 1])


def test_autograd_notices_the_step():
    parameter = torch.nn.Parameter(torch.ones(2))
    loss, parameter.grad = parameter.square().sum(), torch.ones(2)
    exact_sgd.step(torch.optim.SGD([parameter], lr=1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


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

"""Peers whose models are on a device serve others, and no worker of theirs gets in the trainer's way."""

import contextlib
import types

import pytest
import torch
from torch import nn

from p2pavg import DHT, Optimizer, fetch_model
from p2pavg.allreduce.tensors import torch_bridge
from p2pavg.optim.site import errands
from tests.devices import GPU, NEEDS_DEVICE, capturing
from tests.optim.trainers import PATIENCE, flat, make_model
from tests.seed.loopback import keeping_seed
from tests.stand_in import Meter

pytestmark = NEEDS_DEVICE

GRADIENTS = {"kind": Optimizer, "target_batch_size": 8}
each_kind = pytest.mark.parametrize("options", [GRADIENTS, {}], ids=["gradients", "diloco"])


def add(run, device, seed=0, frozen=0.0, **options):
    first, _, last = make_model(seed, device="cpu")
    model = nn.Sequential(first, nn.BatchNorm1d(8), last)
    model.head = nn.Parameter(torch.full((2,), frozen), requires_grad=False)
    return run.add(model=model.to(device), named=True, **options)


def state_of(trainer):
    outer = trainer.opt.state_averager.optimizer
    moments = [
        each[key] for each in map(outer.state.get, outer.param_groups[0]["params"]) for key in sorted(each or ())
    ]
    return flat([*trainer.model.state_dict().values(), *moments]).tolist()


@pytest.fixture
def only_errands(monkeypatch):
    """A trainer leaves no copies before it has finished, as on CUDA, and a worker never reads aside."""

    def refuse(devices):
        raise AssertionError("a worker read the device")

    bridge = types.SimpleNamespace(can_work_aside=lambda device: True, aside=refuse, mark_aside=torch_bridge.mark_aside)
    monkeypatch.setattr(errands, "torch_bridge", bridge)
    monkeypatch.setattr(errands, "AWAY_SECONDS", PATIENCE)


@each_kind
def test_a_trainer_that_has_paused_serves_a_joiner_and_a_reader_during_a_capture(run, options):
    (donor := add(run, GPU, **options)).train(2)
    run.meet([donor, joiner := add(run, "cpu", seed=9, **options)])
    with capturing():
        assert run.spawn(joiner.opt.load_state_from_peers).result(PATIENCE)
        joiner.opt.shutdown()
        read = fetch_model(joiner.opt.dht, "run").tensors
    assert state_of(joiner) == state_of(donor)
    assert all(torch.equal(each, donor.model.state_dict()[name].cpu()) for name, each in read.items())


@each_kind
@pytest.mark.usefixtures("only_errands")
def test_a_trainer_that_has_finished_serves_from_host_memory(run, options):
    (donor := add(run, GPU, **options)).train(1)
    donor.step()
    donor.opt.finish()
    run.meet([donor, joiner := add(run, "cpu", seed=9, **options)])
    assert joiner.opt.load_state_from_peers()
    assert state_of(joiner) == state_of(donor)


@each_kind
@pytest.mark.usefixtures("only_errands")
def test_a_trainer_copies_its_state_and_a_frozen_parameter_in_its_next_steps(run, options):
    (donor := add(run, GPU, frozen=3.0, **options)).train(2)
    run.meet([donor, joiner := add(run, GPU, seed=9, **options)])
    joined = run.spawn(joiner.opt.load_state_from_peers)
    while not joined.done():
        if donor.opt._stepper.replica.errands._waiting:
            donor.step()
        with contextlib.suppress(TimeoutError):
            joined.result(0.01)
    assert joined.result()
    assert joiner.model.head.tolist() == [3, 3]
    assert joiner.opt.local_epoch >= 2


@pytest.mark.usefixtures("only_errands")
def test_a_trainer_that_waits_for_a_joiner_serves_it_meanwhile(run):
    options = GRADIENTS | {"averager_opts": {"min_group_size": 2}}
    run.meet(pair := [add(run, GPU, **options) for _ in range(2)])
    run.train(pair, 1)
    pair.pop().opt.shutdown()
    waiting = run.spawn(pair[0].train, 2)
    pair.append(add(run, GPU, seed=9, **options))
    run.train(pair[1:], 2)
    waiting.result(PATIENCE)
    assert state_of(pair[0]) == state_of(pair[1])


@pytest.mark.usefixtures("only_errands")
def test_a_trainer_copies_its_state_for_the_seed_as_it_shuts_down(run, tmp_path):
    with keeping_seed(tmp_path) as run.address:
        (donor := add(run, GPU, **GRADIENTS)).train(2)
        donor.opt.shutdown()
        with DHT(run.address) as reader:
            kept = fetch_model(reader, "run")
    assert kept.epoch == 2
    assert torch.equal(kept.tensors["0.weight"], donor.model[0].weight.cpu())


@pytest.mark.usefixtures("only_errands")
def test_a_worker_reads_aside_only_once_the_trainer_has_stayed_away(run, monkeypatch):
    @contextlib.contextmanager
    def aside(devices):
        read.append({each.type for each in devices})
        with torch_bridge.aside(devices), pytest.MonkeyPatch.context() as patch:
            patch.setattr(Meter, "admits_workers", True)
            yield

    read = []
    monkeypatch.setattr(errands.torch_bridge, "aside", aside)
    monkeypatch.setattr(errands, "AWAY_SECONDS", 0.01)
    (donor := add(run, GPU, **GRADIENTS)).train(2)
    run.meet([donor, joiner := add(run, "cpu", seed=9, **GRADIENTS)])
    assert joiner.opt.load_state_from_peers()
    assert read == [{GPU.type}]
    assert state_of(joiner) == state_of(donor)


def test_a_finished_trainer_serves_the_state_of_its_present_mode(run):
    class Shifting(torch.optim.SGD):
        """As a schedule-free one, it has other values in the parameters for each mode."""

        def eval(self, mode=False):
            if self.param_groups[0].setdefault("train_mode", True) != mode:
                self.param_groups[0]["train_mode"] = mode
                for each in self.param_groups[0]["params"]:
                    each.detach().mul_(0.5 if mode else 2)

        def train(self):
            self.eval(mode=True)

    options = GRADIENTS | {"optimizer": Shifting}
    (donor := add(run, GPU, **options)).train(2)
    donor.opt.finish()
    expected = donor.parameters
    donor.opt.eval()
    run.meet([donor, joiner := add(run, "cpu", seed=9, **options)])
    assert joiner.opt.load_state_from_peers()
    assert torch.equal(joiner.parameters, expected)

"""What a device pays for an exchange: waits, bytes over the bus, its own memory, and pinned memory."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from p2pavg import Optimizer
from p2pavg.optim.site import copier, errands, tensors
from tests.devices import GPU, IS_STAND_IN, NEEDS_DEVICE, capturing, on_cuda, peak_bytes, refusing_to_wait
from tests.optim.trainers import flat, make_model, until

pytestmark = NEEDS_DEVICE

VALUES, TENSORS = 1 << 18 | 1, 16  # so that the whole is just over a power of two
TENSOR_BYTES, MODEL_BYTES = 4 * VALUES, 4 * VALUES * TENSORS


def add(run, device=GPU, **options):
    """It needs no gradients to step."""
    generator = torch.Generator().manual_seed(0)
    model = nn.ParameterList(torch.randn(VALUES, generator=generator) for _ in range(TENSORS))
    return run.add(model=model.to(device), scheduler=None, **options)


def step(trainer, count=1):
    for _ in range(count):
        trainer.opt.step()


class Transfers(TorchDispatchMode):
    """This thread's copies between the host and a device."""

    def __init__(self):
        super().__init__()
        self.to_host, self.blocking = 0, 0  # bytes; and copies, either way, that wait for the device

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs := kwargs or {}))
        if operation in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default):
            source = args[operation is torch.ops.aten.copy_.default]
            if source.is_cpu != result.is_cpu:
                host, is_queued = source if source.is_cpu else result, kwargs.get("non_blocking") or any(args[2:])
                self.to_host += result.nbytes * result.is_cpu
                self.blocking += not (is_queued and host.is_pinned())
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_a_digest_is_the_same_on_the_device_and_the_host(dtype):
    given = [torch.randn(shape, dtype=dtype) for shape in ((), (0,), (5,), (1000, 333), (tensors.ROW_VALUES,))]
    given.append(given[3].t())
    assert tensors.digest_in_place(each.to(GPU) for each in given) == tensors.digest_in_place(given)


def test_a_round_of_gradients_leaves_the_model_on_the_device(run, monkeypatch):
    if IS_STAND_IN:  # which has no kernels, so its gradients do cross, and which would leave copies for joiners
        monkeypatch.setattr(errands, "available_memory", lambda: 0)
    options = {"kind": Optimizer, "target_batch_size": 8, "averager_opts": {"min_group_size": 2}}
    run.meet(pair := [add(run, each, **options) for each in (GPU, "cpu")])

    def train(trainer, epoch):
        while trainer.opt.local_epoch < epoch:
            step(trainer)

    other = run.spawn(train, pair[1], 2)
    train(pair[0], 1)
    with Transfers() as transfers:
        train(pair[0], 2)
    other.result()
    assert transfers.to_host < MODEL_BYTES * (IS_STAND_IN + 0.05)
    own, theirs = (each.opt._stepper._bridge._driver._runner.brought for each in pair)
    assert own.digest == theirs.digest


def test_mixing_a_fragment_into_the_model_holds_only_a_few_pieces_on_the_device(run):
    trainer = add(run, num_inner_steps=4, num_fragments=2, overlap_steps=1, fragment_update_alpha=0.5)
    step(trainer, 5)
    assert peak_bytes(lambda: step(trainer, 8)) <= 4.1 * TENSOR_BYTES
    assert trainer.opt.local_epoch == 3


@on_cuda
def test_blocking_diloco_queues_its_copies_through_pinned_memory_of_the_models_size(run):
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    step(trainer := add(run, num_inner_steps=1), 2)
    with Transfers() as transfers:
        assert peak_bytes(lambda: step(trainer)) <= 2.1 * TENSOR_BYTES
    assert (transfers.to_host, transfers.blocking) == (MODEL_BYTES, 0)
    first = trainer.opt._stepper.replica.launched[0][0]
    assert first.is_pinned()
    assert first.untyped_storage().nbytes() < 1.01 * MODEL_BYTES
    assert torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) - before < TENSOR_BYTES


@on_cuda
def test_pinned_memory_is_given_back_with_its_last_view():
    for _ in range(3):  # the same addresses come again, and can't be pinned twice
        view = copier.pinned_empty(VALUES, torch.float32)[1:]
        assert view.is_pinned()
        del view


def test_a_fragment_in_flight_leaves_a_capture_alone(run):
    options = {"num_inner_steps": 4, "num_fragments": 2, "overlap_steps": 1, "min_peers": 2}
    run.meet(pair := [add(run, each, **options) for each in (GPU, "cpu")])
    run.each(pair, lambda each: step(each, 5))
    step(pair[0])
    stepper = pair[0].opt._stepper
    with capturing():
        run.spawn(stepper.site.copier.wait).result()  # as a round's worker does, which may have been quicker than this
        run.spawn(step, pair[1]).result()
        until(lambda: stepper.replica.held)


@contextlib.contextmanager
def site_of_one_rank(folder):
    """On NCCL alone. FSDP2 can't use the stand-in, so there its model is on the CPU, with gloo."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
            patch.setenv(name, "lo")
        backend = "gloo" if IS_STAND_IN else "nccl"
        dist.init_process_group(backend, init_method=(folder / "ranks").as_uri(), rank=0, world_size=1)
        try:
            yield init_device_mesh("cpu" if IS_STAND_IN else "cuda", (1,))
        finally:
            dist.destroy_process_group()


@pytest.mark.parametrize("streaming", [{}, {"num_fragments": 3, "overlap_steps": 1}], ids=["blocking", "streaming"])
def test_a_site_whose_shards_are_offloaded_trains_with_a_plain_peer(run, tmp_path, streaming):
    with site_of_one_rank(tmp_path) as mesh:
        model, options = make_model(device="cpu"), {"num_inner_steps": 6, "min_peers": 2, **streaming}
        fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=not IS_STAND_IN))
        site = run.add(model=model, process_group=dist.group.WORLD, **options)
        with site.opt:
            plain = run.add(model=make_model(device="cpu"), **options)
            partner = run.spawn(lambda: (plain.train(2), plain.opt.finish()))
            while site.opt.local_epoch < 2:
                site.opt.zero_grad()
                model(torch.ones(4, 5, device=mesh.device_type)).sum().backward()
                site.opt.step()
            site.opt.finish()
            partner.result()
        assert torch.equal(flat(each.to_local() for each in model.parameters()), plain.parameters)
        assert not torch.equal(plain.parameters, flat(make_model(device="cpu").parameters()))


def test_a_sites_step_within_an_epoch_never_waits_for_the_device(run, tmp_path):
    with site_of_one_rank(tmp_path):
        trainer = add(run, process_group=dist.group.WORLD, num_inner_steps=100)
        with trainer.opt:
            step(trainer, 2)
            with Transfers() as transfers, refusing_to_wait():
                step(trainer, 10)
    assert (transfers.blocking, trainer.opt.global_step) == (0, 12)

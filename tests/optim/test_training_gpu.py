"""What training on a GPU adds: a host that runs ahead, streams, and peers without one.

scripts/gpu-check also runs the other tests of this folder with their models on the GPU.
"""

import functools
import io

import pytest
import torch

from p2pavg import Blockwise4BitQuantization, Optimizer
from tests.devices import GPU, NEEDS_DEVICE, keep_busy, on_cuda, refusing_to_wait
from tests.optim.replica.test_streaming import STREAMING
from tests.optim.trainers import assert_identical, batch, flat, make_model

pytestmark = NEEDS_DEVICE

KINDS = {
    "blocking": {},
    "streaming": {**STREAMING, "grad_compression": Blockwise4BitQuantization(), "fragment_update_alpha": 0.25},
    "gradients": {"kind": Optimizer, "target_batch_size": 8},
    "local updates": {"kind": Optimizer, "target_batch_size": 8, "use_local_updates": True},
}
each_kind = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)


def add(run, seed=0, device=GPU, dtype=torch.float32, **options):
    return run.add(model=make_model(seed, dtype, device), **options)


def train(trainer, steps, *, behind=False):
    """Nothing here waits for the GPU, so with `behind` it has work queued whenever the optimizer runs."""
    like = next(trainer.model.parameters())
    batches = [batch(trainer.index, trainer.steps + step) for step in range(steps)]
    for inputs, targets in [[each.to(like) for each in pair] for pair in batches]:
        trainer.opt.zero_grad()
        if behind:
            keep_busy()
        (trainer.model(inputs) - targets).square().mean().backward()
        trainer.opt.step()
    trainer.steps += steps


@pytest.mark.parametrize("kind", ["blocking", "streaming", "local updates"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_peers_with_and_without_a_gpu_end_with_the_same_bits(run, kind, dtype):
    run.meet(trainers := [add(run, device=each, dtype=dtype, **KINDS[kind]) for each in (GPU, "cpu")])
    run.train(trainers, 3)
    run.each(trainers, lambda each: each.opt.finish())
    assert torch.equal(trainers[0].parameters, trainers[1].parameters)
    assert not torch.equal(trainers[0].parameters, flat(make_model(0, dtype).parameters()))


@on_cuda
@each_kind
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_gpu_that_is_behind_the_host_gives_the_same_bits(run, options, own_stream):
    def result(behind):
        with torch.cuda.stream(torch.cuda.Stream() if own_stream and behind else None):
            trainer = add(run, index=0, run_id=f"behind: {behind}", **options)
            train(trainer, 21, behind=behind)
            trainer.opt.finish()
            return trainer.bits

    assert result(behind=True) == result(behind=False)


@pytest.mark.parametrize("kind", ["blocking", "gradients", "local updates"])
def test_a_step_within_an_epoch_never_waits_for_the_gpu(run, kind):
    longer = {"num_inner_steps": 100} if kind == "blocking" else {"target_batch_size": 400}
    trainer = add(run, **KINDS[kind] | longer)
    train(trainer, 2)
    with refusing_to_wait():
        for _ in range(10):
            trainer.opt.step()
    assert trainer.opt._stepper.position.unsent.samples == 48


@on_cuda
@each_kind
def test_a_checkpoint_that_is_loaded_onto_the_gpu_resumes_bit_for_bit(run, options):
    unbroken = add(run, index=0, **options)
    train(unbroken, 11)
    torch.save((unbroken.model.state_dict(), unbroken.opt.state_dict()), saved := io.BytesIO())
    model, optimizer = torch.load(io.BytesIO(saved.getvalue()), map_location="cuda", weights_only=True)
    resumed = add(run, seed=9, index=0, run_id="resumed", **options)
    resumed.model.load_state_dict(model)
    resumed.opt.load_state_dict(optimizer)
    resumed.steps = unbroken.steps
    for each in (unbroken, resumed):
        train(each, 10)
        each.opt.finish()
    assert_identical([unbroken, resumed])


@on_cuda
@each_kind
@pytest.mark.parametrize("inner", [{"fused": True}, {"capturable": True}], ids=str)
@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
def test_a_peer_joins_with_the_gpu_as_its_default_device(run, options, inner):
    factory = functools.partial(torch.optim.AdamW, lr=0.02, **inner)
    options = options | {"optimizer" if "kind" in options else "inner_optimizer": factory}
    donor = add(run, **options)
    train(donor, 10)
    donor.opt.finish()
    model = make_model(9, device="cuda")
    with torch.device("cuda"):
        joiner = run.add(model=model, **options)
        run.meet([donor, joiner])
        assert joiner.opt.load_state_from_peers()
        assert torch.equal(joiner.parameters, donor.parameters)
        donor.opt.shutdown()
        for _ in range(10):
            model(torch.ones(4, 5)).sum().backward()
            joiner.opt.step()
    assert joiner.opt.local_epoch > donor.opt.local_epoch


@on_cuda
def test_a_download_has_the_step_that_is_still_queued_on_the_donors_stream(run):
    def lagging(parameters):
        (inner := torch.optim.SGD(parameters, lr=0.1)).register_step_pre_hook(lambda *_: keep_busy(1_000_000_000))
        return inner

    options = KINDS["gradients"] | {"optimizer": lagging}
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        train(donor := add(run, **options), 2)
    run.meet([donor, joiner := add(run, seed=9, device="cpu", **options)])
    assert joiner.opt.load_state_from_peers()
    stream.synchronize()
    assert torch.equal(joiner.parameters, donor.parameters)

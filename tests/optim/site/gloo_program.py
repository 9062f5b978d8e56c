"""One of the two ranks of a site, for what the simulator lacks: a real backend, torch's wrappers and its checkpoints.

The first rank also runs a plain partner peer on a thread.
"""

import datetime
import functools
import io
import logging
import math
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from p2pavg import DHT, AllreduceException, DiLoCoOptimizer
from p2pavg.optim.site.group import Group
from tests.devices import DEVICE
from tests.optim import trainers
from tests.optim.replica.test_streaming import STREAMING, reference
from tests.optim.site import contract
from tests.optim.test_torch_habits import dcp_resume, dcp_state
from tests.optim.torchrun import set_up_rank
from tests.optim.trainers import BATCH, INNER, OUTER, STEPS, batch, decay, flat, loss_of, make_model
from tests.stored import fixtures
from tests.stored.loops import SITES

SHORT_TIMEOUT = 0.5


class Site:
    def __init__(self, dht, wrap, run_id, seed=0, scaler=None, make=make_model, **options):
        self.model, self.steps, self.scaler = make(seed), 0, scaler
        self.forward = wrap(self.model)
        self.opt = DiLoCoOptimizer(
            dht=dht,
            run_id=run_id,
            batch_size=BATCH,
            params=self.model.parameters(),
            model=self.forward if make is not make_model else None,
            inner_optimizer=INNER,
            outer_optimizer=OUTER,
            scheduler=decay,
            matchmaking_time=0.05,
            process_group=dist.group.WORLD,
            **{"num_inner_steps": STEPS} | options,
        )

    def step(self, factor=1.0):
        self.opt.zero_grad()
        loss = factor * loss_of(self.forward, *(half.chunk(2)[dist.get_rank()] for half in batch(0, self.steps)))
        self.steps += 1
        if self.scaler is None:
            loss.backward()
            self.opt.step()
            return
        self.scaler.scale(loss).backward()
        self.scaler.step(self.opt) if self.steps % 2 else self.opt.step(scaler=self.scaler)
        self.scaler.update()

    def train_to(self, global_step):
        while self.opt.global_step < global_step:
            self.step()

    def finish_at(self, global_step):
        self.train_to(global_step)
        self.opt.finish()
        return self.check_same_bits()

    def save(self):
        """This rank's own file."""
        torch.save((self.model.state_dict(), self.opt.state_dict(), self.steps), stream := io.BytesIO())
        return stream.getvalue()

    def load(self, saved):
        model, optimizer, self.steps = torch.load(io.BytesIO(saved), weights_only=False)
        self.model.load_state_dict(model)
        self.opt.load_state_dict(optimizer)

    def check_same_bits(self, partner=None):
        """On both ranks and on the partner."""
        whole = flat(each.full_tensor() if hasattr(each, "full_tensor") else each for each in self.model.parameters())
        seen = [None, None]
        dist.all_gather_object(seen, (self.opt.local_epoch, self.opt.param_groups[0]["lr"], whole.tolist()))
        assert seen[0] == seen[1]
        if partner:
            assert seen[0] == (partner.opt.local_epoch, partner.opt.param_groups[0]["lr"], partner.parameters.tolist())
        return whole


def shard(model):
    mesh = init_device_mesh(DEVICE.type, (2,))
    for each in model.children():
        if isinstance(each, torch.nn.Linear):
            fully_shard(each, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def with_base(seed):
    model = make_model(seed)
    model.base = torch.nn.Parameter(torch.arange(16.0, device=DEVICE).view(8, 2), requires_grad=False)
    model.register_buffer("seen", torch.tensor(float(seed), device=DEVICE))
    return model


def check_joining(run, dht, name, wrap):
    """The wrapped model's names, frozen parameters and buffers have to match a plain one's."""
    partner = run and run.add(index=1, run_id=name, model=with_base(3), named=True)
    if run:
        partner.train(1)
    site = Site(dht, wrap, name, make=with_base)
    assert site.opt.load_state_from_peers()
    site.check_same_bits(partner)
    assert site.model.seen == 3
    site.step()
    finished = run and run.spawn(partner.train, 3)
    site.train_to(3 * STEPS)
    if run:
        finished.result(60)
    site.check_same_bits(partner)
    site.opt.shutdown()


def check_streaming(dht, name, wrap):
    """The model's 57 values are in tensors of 40, 8, 8 and 1, so two fragments end inside the first."""
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=256)
    site = Site(dht, wrap, name, scaler=scaler, **STREAMING, fragment_update_alpha=0.25)
    torch.testing.assert_close(site.finish_at(13), reference(1, 13, 4, 2, 0.25), rtol=0, atol=1e-5)
    site.step(math.inf if dist.get_rank() else 1.0)
    assert (site.opt.global_step, scaler.get_scale()) == (14, 128)
    assert site.finish_at(16).isfinite().all()
    site.opt.shutdown()


def check_stored():
    """A rank's own file has a pickled DeviceMesh, which a torch from before the one that wrote it can't read."""
    for name in SITES if torch.__version__ >= (2, 13) else ["fsdp2-dcp"]:
        for stored, expected in fixtures(name):
            assert SITES[name].resume(stored) == expected, stored


def check_checkpoints(dht, folder, warnings):
    """Under FSDP2, with a fragment in flight."""
    site = Site(dht, shard, "saved", **STREAMING)
    site.train_to(11)
    files = [None, None]
    dist.all_gather_object(files, site.save())
    dcp.save(dcp_state(site), checkpoint_id=folder)
    unbroken = site.finish_at(15)

    resumed = Site(dht, shard, "from DCP", seed=9, **STREAMING)
    dcp_resume(resumed, folder)
    resumed.steps = resumed.opt.global_step
    assert torch.equal(resumed.finish_at(15), unbroken)
    resumed = Site(dht, shard, "from each rank's file", seed=9, **STREAMING)
    resumed.load(files[dist.get_rank()])
    assert torch.equal(resumed.finish_at(15), unbroken)
    if DEVICE.type == "cpu":
        check_stored()
    assert "checkpoint" not in warnings.getvalue()

    mistaken = Site(dht, shard, "from the first rank's file", seed=9, **STREAMING)
    mistaken.load(files[0])
    with pytest.raises(ValueError, match="rank 1 of process_group has loaded is another rank's"):
        mistaken.opt.load_state_from_peers()


def check_fsdp1_is_refused(dht):
    for original in (False, True):
        wrap = functools.partial(FullyShardedDataParallel, device_id=DEVICE, use_orig_params=original)
        site = Site(dht, wrap, f"FSDP1 {original}")
        before = flat(site.model.parameters())
        with pytest.raises(ValueError if dht else AllreduceException, match="different parts of the model"):
            site.opt.load_state_from_peers()
        assert torch.equal(flat(site.model.parameters()), before)


def check_pipeline_is_refused(dht):
    mesh = init_device_mesh(DEVICE.type, (2, 1), mesh_dim_names=("stages", "shards"))["shards"]
    site = Site(dht, functools.partial(fully_shard, mesh=mesh), "pipeline", seed=dist.get_rank())
    with pytest.raises(ValueError if dht else AllreduceException, match="as a pipeline's stages do"):
        site.opt.load_state_from_peers()


def say_passed():
    sys.stdout.write(f"rank {dist.get_rank()} passed\n")
    sys.stdout.flush()


def check_failures():
    """Only of gloo, since NCCL ends the process where this raises. The second rank doesn't return."""
    (hasty := dist.new_group()).set_timeout(datetime.timedelta(seconds=SHORT_TIMEOUT))
    contract.check_timeout(Group(hasty, []), SHORT_TIMEOUT, dist.barrier)
    dist.barrier()
    contract.check_death(Group(dist.group.WORLD, []), lambda: say_passed() or os._exit(0))


def main(rendezvous, folder, rank):
    backend = set_up_rank(int(rank))
    dist.init_process_group(backend, init_method=rendezvous, rank=int(rank), world_size=2)
    contract.check_collectives(Group(dist.group.WORLD, [DEVICE]), shard, time.sleep)
    run = trainers.Run() if dist.get_rank() == 0 else None
    dht = run and run.stack.enter_context(DHT(run.address))
    for name, wrap in (("DDP", DistributedDataParallel), ("FSDP2", shard)):
        check_joining(run, dht, name, wrap)
        check_streaming(dht, f"{name}, streaming", wrap)
    logging.getLogger("p2pavg").addHandler(logging.StreamHandler(warnings := io.StringIO()))
    check_checkpoints(dht, folder, warnings)
    check_fsdp1_is_refused(dht)
    check_pipeline_is_refused(dht)
    if run:
        run.stack.close()
    if backend == "gloo":
        check_failures()
    say_passed()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

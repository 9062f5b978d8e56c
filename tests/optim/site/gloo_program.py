"""One of the two ranks of a site. The first rank also runs a plain partner peer on a thread."""

import datetime
import functools
import io
import logging
import math
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from p2pavg import DHT, AllreduceException, DiLoCoOptimizer
from tests.devices import DEVICE
from tests.optim import trainers
from tests.optim.test_checkpoints import resume, save
from tests.optim.test_streaming import STREAMING, reference
from tests.optim.test_torch_habits import dcp_resume, dcp_state
from tests.optim.torchrun import set_up_rank
from tests.optim.trainers import BATCH, INNER, OUTER, STEPS, batch, decay, flat, loss_of, make_model, reference_diloco
from tests.stored import fixtures
from tests.stored.loops import SITES

GROUP_TIMEOUT = 3.0


class Site:
    def __init__(self, run, wrap, run_id, seed=0, group=None, outer=OUTER, scaler=None, make=make_model, **options):
        self.model, self.steps, self.scaler = make(seed), 0, scaler
        self.forward = wrap(self.model)
        dht = run and run.stack.enter_context(DHT(run.address))
        self.opt = DiLoCoOptimizer(
            dht=dht,
            run_id=run_id,
            batch_size=BATCH,
            params=self.model.parameters(),
            model=self.forward if make is not make_model else None,
            inner_optimizer=INNER,
            outer_optimizer=outer,
            scheduler=decay,
            matchmaking_time=0.05,
            process_group=group or dist.group.WORLD,
            **{"num_inner_steps": STEPS} | options,
        )
        if run:
            trainers.until(lambda: self.opt._stepper.others.count or outer is not OUTER or "alone" in run_id)
        dist.barrier()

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

    def train(self, epoch):
        while self.opt.local_epoch < epoch:
            self.step()

    def save(self):
        """This rank's own file."""
        torch.save((self.model.state_dict(), self.opt.state_dict(), self.steps), stream := io.BytesIO())
        return stream.getvalue()

    def load(self, saved):
        model, optimizer, self.steps = torch.load(io.BytesIO(saved), weights_only=False)
        self.model.load_state_dict(model)
        self.opt.load_state_dict(optimizer)

    def check_same_bits(self, partner):
        """On both ranks and on the partner."""
        whole = flat(each.full_tensor() if hasattr(each, "full_tensor") else each for each in self.model.parameters())
        seen = [None, None]
        dist.all_gather_object(seen, (self.opt.local_epoch, self.opt.param_groups[0]["lr"], whole.tolist()))
        assert seen[0] == seen[1]
        if partner:
            assert seen[0] == (partner.opt.local_epoch, partner.opt.param_groups[0]["lr"], partner.parameters.tolist())
        return whole


def train_both(run, site, partner, epoch, delay=0.0):
    finished = run and run.spawn(lambda: time.sleep(delay) or partner.train(epoch))
    site.train(epoch)
    if finished:
        finished.result(60)
    return site.check_same_bits(partner)


def shard(model):
    mesh = init_device_mesh(DEVICE.type, (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check(run, name, wrap):
    partner = run and run.add(index=1, run_id=name)
    site = Site(run, wrap, name)
    torch.testing.assert_close(train_both(run, site, partner, 3), reference_diloco(2, 3), rtol=0, atol=1e-5)
    assert (site.opt.last_round.global_batch, site.opt.tracker.global_progress.num_peers) == (2 * STEPS * BATCH, 2)
    saved = site.opt.state_dict()
    site.opt.shutdown()

    late = Site(run, wrap, name, seed=9)
    late.opt.load_state_from_peers()
    late.check_same_bits(partner)
    late.opt.load_state_dict(saved)
    train_both(run, late, partner, 5)
    late.opt.shutdown()
    return partner


def check_waiting_and_failing(run, partner):
    group = dist.new_group(timeout=datetime.timedelta(seconds=GROUP_TIMEOUT))
    site = Site(run, torch.nn.parallel.DistributedDataParallel, "fsdp", group=group)
    train_both(run, site, partner, 6, delay=GROUP_TIMEOUT + 1)
    assert site.opt.last_round.wait_seconds > GROUP_TIMEOUT
    odd = Site(run, torch.nn.parallel.DistributedDataParallel, "fsdp", outer=lambda params: OUTER(params, lr=0.1))
    with pytest.raises(AllreduceException, match=r"outer optimizer's lr is 0\.1"):
        odd.train(1)


def stream_both(run, site, partner, global_step, *, finish=True):
    def train(trainer):
        while trainer.opt.global_step < global_step:
            trainer.step()
        if finish:
            trainer.opt.finish()

    finished = run and run.spawn(train, partner)
    train(site)
    if finished:
        finished.result(60)
    return site.check_same_bits(partner) if finish else None


def check_streaming(run, name, wrap):
    """The model's 57 values are in tensors of 40, 8, 8 and 1, so two fragments end inside the first."""
    options = {**STREAMING, "fragment_update_alpha": 0.25}
    partner = run and run.add(index=1, run_id=name, **options)
    site = Site(run, wrap, name, scaler=torch.amp.GradScaler(DEVICE.type, init_scale=256), **options)
    stream_both(run, site, partner, 11, finish=False)
    assert site.opt._stepper.position.launched
    saved, partner_saved = site.save(), partner and (save(partner))
    unbroken = stream_both(run, site, partner, 21)
    torch.testing.assert_close(unbroken, reference(2, 21, 4, 2, 0.25), rtol=0, atol=1e-5)
    site.opt.shutdown()

    late = Site(run, wrap, name, seed=9, scaler=torch.amp.GradScaler(DEVICE.type, init_scale=256), **options)
    while run and partner.opt.global_step < 23:  # it launches a fragment, which is in flight as the site joins
        partner.step()
    assert late.opt.load_state_from_peers()
    # The flight awaits a site that hasn't stepped only briefly, so its first step may go on catching up again.
    stream_both(run, late, partner, 28, finish=False)
    late.step(math.inf if dist.get_rank() else 1.0)
    assert (late.opt.global_step, late.scaler.get_scale()) == (29, 128)
    assert stream_both(run, late, partner, 34).isfinite().all()
    assert late.opt.last_round.num_peers == 2
    late.opt.shutdown()

    partner = run and resume(run, partner_saved, 1, run_id=f"{name} again", **options)
    resumed = Site(run, wrap, f"{name} again", seed=7, **options)
    resumed.load(saved)
    assert resumed.opt.global_step == 11
    assert torch.equal(stream_both(run, resumed, partner, 21), unbroken)
    resumed.opt.shutdown()


def check_checkpoints(run, folder, warnings):
    """Under FSDP2, with a fragment in flight."""
    site = Site(run, shard, "alone", **STREAMING)
    for _ in range(11):
        site.step()
    files = [None, None]
    dist.all_gather_object(files, site.save())
    dcp.save(dcp_state(site), checkpoint_id=folder)
    unbroken = stream_both(None, site, None, 21)

    resumed = Site(run, shard, "alone, from DCP", seed=9, **STREAMING)
    dcp_resume(resumed, folder)
    resumed.steps = resumed.opt.global_step
    assert torch.equal(stream_both(None, resumed, None, 21), unbroken)
    assert "checkpoint" not in warnings.getvalue()

    mistaken = Site(run, shard, "alone, from the first rank's file", seed=9, **STREAMING)
    mistaken.load(files[0])
    mistaken.opt.load_state_from_peers()
    shared = (
        flat(torch.load(io.BytesIO(files[0]), weights_only=False)[1]["state_dict_outer"]["p2pavg_tensors"])
        if run
        else None
    )
    whole = mistaken.check_same_bits(None)
    assert not mistaken.opt.state
    if run:
        assert torch.equal(whole, shared)
        assert "is another rank's shard" in warnings.getvalue()


def check_stored(warnings):
    before = warnings.getvalue()
    for name, program in SITES.items():
        for folder, expected in fixtures(name):
            assert program.resume(folder) == expected, folder
    assert warnings.getvalue() == before


def with_base(seed=0, value=0.0):
    model = make_model(seed)
    model.base = torch.nn.Parameter(torch.zeros(8, 2, device=DEVICE), requires_grad=False)
    model.base[-1, -1] = value  # on the second rank
    model.register_buffer("seen", torch.tensor(float(seed), device=DEVICE))
    return model


def check_model(run):
    model = with_base(3)
    partner = run and run.add(index=1, run_id="named", model=model, named=True)
    if run:
        partner.train(1)
    site = Site(run, shard, "named", make=with_base)
    assert site.opt.load_state_from_peers()
    site.check_same_bits(partner)
    assert site.model.seen == 3
    site.opt.shutdown()
    odd = Site(run, shard, "named", make=lambda seed: with_base(seed, 1.0))
    with pytest.raises(AllreduceException, match="frozen parameters here differ"):
        odd.opt.load_state_from_peers()


def check_plain_shards(run, warnings):
    for original in (False, True):
        wrap = functools.partial(FullyShardedDataParallel, device_id=DEVICE, use_orig_params=original)
        site = Site(run, wrap, f"alone, FSDP1 {original}")
        before = flat(site.model.parameters())
        with pytest.raises(ValueError if run else AllreduceException, match="different parts of the model"):
            site.opt.load_state_from_peers()
        assert torch.equal(flat(site.model.parameters()), before)
    unlike = Site(run, lambda model: model, "alone, with two seeds", seed=dist.get_rank())
    unlike.train(1)
    unlike.check_same_bits(None)
    assert not run or "The parameters of rank 1 of process_group differ" in warnings.getvalue()


def main(rendezvous, folder, rank):
    backend = set_up_rank(int(rank))
    dist.init_process_group(backend, init_method=rendezvous, rank=int(rank), world_size=2)
    run = trainers.Run() if dist.get_rank() == 0 else None
    check(run, "ddp", torch.nn.parallel.DistributedDataParallel)
    check_waiting_and_failing(run, check(run, "fsdp", shard))
    check_streaming(run, "streaming ddp", torch.nn.parallel.DistributedDataParallel)
    check_streaming(run, "streaming fsdp", shard)
    logging.getLogger("p2pavg").addHandler(logging.StreamHandler(warnings := io.StringIO()))
    check_checkpoints(run, folder, warnings)
    if DEVICE.type == "cpu":
        check_stored(warnings)
    check_model(run)
    check_plain_shards(run, warnings)
    if run:
        run.stack.close()
    sys.stdout.write(f"rank {dist.get_rank()} passed\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

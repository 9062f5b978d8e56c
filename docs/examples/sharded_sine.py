"""Fit a sine under FSDP2. Run one copy on each site, with any number of ranks:

P2PAVG_INITIAL_PEERS=SEED torchrun --standalone --nproc-per-node 2 sharded_sine.py --steps 500
"""

import argparse
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import p2pavg

parser = argparse.ArgumentParser()
parser.add_argument("--run-id", default="sharded-sine", help="the same on all sites, and new for each experiment")
parser.add_argument("--steps", type=int, default=500, help="the run's step at which to end")
parser.add_argument("--output-dir", type=Path, default=Path("out"), help="for this site's checkpoints")
parser.add_argument("--resume", type=Path, help="one of those, such as out/step-500")
own = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))
torch.manual_seed(0)
model = fully_shard(nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1)), mesh=mesh)
data = torch.linspace(-3, 3, 100_000).unsqueeze(1)

optimizer = p2pavg.DiLoCoOptimizer(
    dht=p2pavg.DHT() if dist.get_rank() == 0 else None,
    process_group=dist.group.WORLD,
    run_id=own.run_id,
    model=model,
    batch_size=32 * dist.get_world_size(),
    num_inner_steps=20,
    inner_optimizer=partial(torch.optim.Adam, lr=0.01),
    matchmaking_time=1,
)


def state_dicts():
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state}


with optimizer:
    if own.resume:
        dcp.load(state := state_dicts(), checkpoint_id=own.resume)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    first = optimizer.global_step
    for batch in torch.utils.data.DataLoader(data, batch_size=32, sampler=p2pavg.SlotSampler(optimizer, len(data))):
        if optimizer.global_step >= own.steps:
            break
        x = batch.to(device)
        (model(x) - x.sin()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.finish()
    dcp.save(state_dicts(), checkpoint_id=own.output_dir / f"step-{optimizer.global_step}")

value = model(torch.ones(1, 1, device=device)).item()
if dist.get_rank() == 0:
    print(f"After steps {first} to {optimizer.global_step}, sin(1) is about {value:.6f}")
dist.destroy_process_group()

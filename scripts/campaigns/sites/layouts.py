"""A tiny model, and the ways to spread it over a site's ranks.

Most tensors have several of a codec's blocks and a number of rows that 2, 3 or 4 doesn't divide. The gate has one row,
so all later ranks have an empty shard of it.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

TOKENS, WIDTH, HIDDEN, ADAPTER = 101, 48, 250, 23


class Layout(NamedTuple):
    kind: str
    ranks: int

    def __str__(self) -> str:
        return self.kind if self == PLAIN else f"{self.kind}{self.ranks}"


PLAIN = Layout("plain", 1)


def fsdp(ranks: int) -> Layout:
    return Layout("fsdp", ranks)


class Net(nn.Module):
    def __init__(self, variant: str | None) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(TOKENS, WIDTH), nn.LayerNorm(WIDTH)
        self.block = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, WIDTH))
        self.adapter = nn.Sequential(nn.Linear(WIDTH, ADAPTER, bias=False), nn.Linear(ADAPTER, WIDTH, bias=False))
        self.gate, self.head = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, TOKENS)
        self.register_buffer("seen", torch.zeros(3))
        if variant == "tied":
            self.head.weight = self.embedding.weight
        elif variant in ("adapters", "unfrozen"):
            self.requires_grad_(False).adapter.requires_grad_(True)
        elif variant == "bf16":
            self.to(torch.bfloat16)
        elif variant == "dtypes":
            self.block.to(torch.bfloat16)
            self.adapter.to(torch.float64)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.norm(self.embedding(tokens))
        dtype = hidden.dtype
        for each in (self.block, self.adapter):
            hidden = hidden + each(hidden.to(each[0].weight.dtype)).to(dtype)
        return self.head(hidden * self.gate(hidden).sigmoid())


def _shard(model: Net, mesh: DeviceMesh, **options: Any) -> None:
    for each in (model.block, model.adapter, model):
        fully_shard(each, mesh=mesh, **options)


def _parallelize(model: Net, mesh: DeviceMesh) -> None:
    parallelize_module(model.block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def lay_out(model: Net, layout: Layout) -> tuple[nn.Module, dist.ProcessGroup | None]:
    """The module to call, and the site's ranks. A job with more ranks than the layout is several sites."""
    if layout == PLAIN:
        return model, None
    size = dist.get_world_size()
    if layout.kind in ("hsdp", "fsdp+tp"):
        mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("outer", "inner"))
        if layout.kind == "fsdp+tp":
            _parallelize(model, mesh["inner"])
        _shard(model, mesh if layout.kind == "hsdp" else mesh["outer"])
        return model, dist.group.WORLD
    if size == layout.ranks:
        mesh = init_device_mesh("cpu", (size,))
    else:  # their ranks alternate
        mesh = init_device_mesh("cpu", (layout.ranks, size // layout.ranks), mesh_dim_names=("rank", "site"))["rank"]
    match layout.kind:
        case "ddp":
            return DistributedDataParallel(model, process_group=mesh.get_group()), mesh.get_group()
        case "tp":
            _parallelize(model, mesh)
        case "fsdp":
            _shard(model, mesh)
        case "columns":
            _shard(model, mesh, shard_placement_fn=lambda each: Shard(1) if each.shape[1:] == (WIDTH,) else None)
        case "ignored":
            _shard(model, mesh, ignored_params={*model.norm.parameters(), model.head.weight})
        case "offloaded":
            _shard(model, mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
        case "gathered":
            _shard(model, mesh, reshard_after_forward=False, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float64))
        case _:
            raise ValueError(f"there is no layout {layout.kind}")
    return model, mesh.get_group()


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def laid_out_like(values: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    values = values.to(tensor.dtype)
    if not isinstance(tensor, DTensor):
        return values
    return distribute_tensor(values, tensor.device_mesh, tensor.placements, src_data_rank=None)

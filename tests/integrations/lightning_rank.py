"""One rank of an ordinary script for Lightning's `ModelParallelStrategy`. `lightning_sharded.py` runs it.

Whatever the layout, a site's step has the same 12 examples. A run has three passes of 6 steps, in epochs of 4.
"""

import contextlib
import json
import logging
import os
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from lightning import pytorch as pl
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, IterableDataset

import p2pavg
from p2pavg.integrations.lightning import DiLoCoCallback
from tests.devices import DEVICE
from tests.integrations.ordered import command
from tests.integrations.trainers import wait_for
from tests.optim.torchrun import set_up_rank
from tests.stored import values_of

BATCH, PER_PASS, TOTAL = 12, 6, 18
ROWS = torch.randn(BATCH * PER_PASS, 4, generator=torch.Generator().manual_seed(0))
INPUTS = ROWS[:8]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def make_net(seed):
    """With three ranks, one has no shard of the last layer."""
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))


def loss_of(net, x):
    return (net(x) - x.sum(1, keepdim=True)).square().mean()


class Module(pl.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.net, self.is_configured = job, make_net(job.init), False
        self.register_buffer("seen_steps", torch.zeros(()))
        self.seen, self.rates, self.validated = {}, {}, {}
        if job.frozen:
            self.net[0].weight = torch.nn.Parameter(make_net(0)[0].weight.detach(), requires_grad=False)

    def forward(self, x):
        return self.net(x)

    def configure_model(self):
        layout, mesh = self.job.layout, self.device_mesh
        if self.is_configured or layout == "ddp":
            return
        self.is_configured = True
        if "tp" in layout:
            parallelize_module(self.net, mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        if layout == "hsdp":
            mesh = init_device_mesh(DEVICE.type, (2, self.job.size // 2), mesh_dim_names=("replicate", "shard"))
        else:
            mesh = mesh["tensor_parallel" if layout == "auto" else "data_parallel"]
        policy = MixedPrecisionPolicy(torch.bfloat16 if self.job.bf16 else None)
        for each in () if layout == "tp" else (self.net[0], self if self.job.shards_all else self.net):
            fully_shard(each, mesh=mesh, mp_policy=policy)
        if self.job.compiled:
            self.net = torch.compile(self.net, backend="eager")

    def train_dataloader(self):
        rows, replicas = list(enumerate(ROWS)), self.job.size // (2 if "tp" in self.job.layout else 1)
        if self.job.streams:
            return DataLoader(Stream(rows[self.job.rank * replicas // self.job.size :: replicas]), BATCH // replicas)
        return DataLoader(rows, self.job.batch or BATCH // replicas, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Stream([INPUTS]), None)

    def training_step(self, batch):
        self.seen.setdefault(self.global_step, []).extend(batch[0].tolist())
        self.rates[self.global_step] = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.seen_steps += 1
        return loss_of(self, batch[1])

    def validation_step(self, batch):
        self.validated[self.global_step] = float(loss_of(self, batch))
        self.log("score", float(abs(self.global_step - self.job.best)), batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Copier(pl.Callback):
    """It saves before the peer has joined, as a signal's handler may."""

    def __init__(self, job):
        self.path = job.copies and Path(job.folder, f"{job.site}.ckpt")

    def on_train_start(self, trainer, _):
        if self.path:
            trainer.save_checkpoint(self.path)


class Events(pl.Callback):
    def __init__(self, job):
        self.job, self.folder = job, Path(job.folder)

    def mark(self, what):
        (self.folder / f"{self.job.site}.{what}").touch()

    def on_train_batch_start(self, trainer, module, *_):
        job, step = self.job, trainer.global_step
        if len(module.seen) < 2:  # steps take so little that a run might end without a peer
            self.mark(what := "stepped" if module.seen else "joined")
            wait_for(lambda: all((self.folder / f"{each}.{what}").exists() for each in job.company), "the others")
        if step == job.hold_at:
            dist.barrier()
            self.mark("held")
            wait_for((self.folder / job.gate).exists, job.gate)
        if (
            step == job.rolls_back_at
            and trainer.is_global_zero
            and not (peer := trainer.callbacks[1].optimizer).rollbacks
        ):
            listing = ("runs", f"--initial-peers={job.seed}", "--run-id=run", "--json")
            wait_for(lambda: '"epoch": 1' in command(*listing).partition("snapshots")[2], "a snapshot")
            command("rollback", f"--initial-peers={job.seed}", "--run-id=run", "--epoch=1")
            wait_for(lambda: peer._stepper._bridge._driver._orders.latest, "the order")
        if step == job.mark_at:
            self.mark("marked")
        if [job.rank, step] == job.dies:
            os._exit(0)
        if [job.rank, step] == job.raises:
            raise FloatingPointError

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.job.save_at:  # the last time counts
            trainer.save_checkpoint(self.folder / f"{self.job.site}.ckpt")


class FSDPStrategyOnCPU(FSDPStrategy):
    """Lightning demands a GPU only of the class itself."""


def make_trainer(job, *callbacks):
    tensor_parallel = 2 if "tp" in job.layout else 1
    sizes = () if job.layout == "auto" else (job.size // tensor_parallel, tensor_parallel)
    strategy = ModelParallelStrategy(*sizes, save_distributed_checkpoint=job.distributed)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    return pl.Trainer(
        accelerator=DEVICE.type,
        devices=job.size,
        strategy={"ddp": "ddp", "fsdp1": FSDPStrategyOnCPU()}.get(job.layout, strategy),
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(each, pl.callbacks.ModelCheckpoint) for each in callbacks),
        default_root_dir=Path(job.folder, job.site),
        **quiet,
        **{"max_epochs": TOTAL // PER_PASS, **job.settings},
    )


def weights(module):
    return values_of(get_model_state_dict(module))


def loss_at(values):
    net = make_net(0)
    net.load_state_dict(
        {name: torch.tensor(values[f"net.{name}"]).view_as(each) for name, each in net.state_dict().items()}
    )
    with torch.no_grad():
        return float(loss_of(net, INPUTS))


def train(job, alone):
    options = {"run_id": "run", "num_inner_steps": 4, "matchmaking_time": 0.1, **job.options}
    options["outer_optimizer"] = job.outer and getattr(torch.optim, job.outer)
    diloco = DiLoCoCallback(dht=(lambda: p2pavg.DHT(job.seed, name=job.site)) if job.seed else alone, **options)
    module, others = Module(job), [getattr(pl.callbacks, kind)(**given) for kind, given in job.callbacks.items()]
    trainer, report = (
        make_trainer(job, Copier(job), *[diloco] * (not job.no_callback), Events(job), *others),
        {"error": None},
    )
    pl.seed_everything(0)
    try:
        trainer.fit(module, ckpt_path=job.resume and Path(job.folder, job.resume))
    except (Exception, SystemExit) as error:
        return {"error": f"{type(error).__name__}: {error}", "step": trainer.global_step}
    last = diloco.optimizer and diloco.optimizer.last_round
    report |= {
        "step": trainer.global_step,
        "weights": weights(module),
        "round": last and [last.num_peers, last.global_batch],
    }
    report |= {"seen": module.seen, "rates": module.rates, "validated": dict(module.validated)}
    report["samples"] = diloco.optimizer and sum(diloco.optimizer.ledger.values())
    report["best"] = trainer.checkpoint_callback and trainer.checkpoint_callback.best_model_path
    report["loss"] = loss_at(report["weights"])
    for each in job.afterwards:
        if each == "save":
            trainer.save_checkpoint(Path(job.folder, f"{job.site}.ckpt"))
        elif each == "fit":
            trainer.fit_loop.max_epochs += 1
            trainer.fit(module)
            report["again"] = [diloco.optimizer.global_step, diloco.optimizer.local_epoch]
        else:
            trainer.validate(module, ckpt_path=each, verbose=False)
            report["loaded"] = weights(module)
    return report


def main(text):
    job = SimpleNamespace(**json.loads(text))
    for name in ("lightning.pytorch", "lightning.fabric", "torch.distributed.tensor._redistribute"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view|Detected an existing checkpoint")
    torch.set_num_threads(1)
    os.environ.update(job.environment, LOCAL_RANK=str(job.rank))
    store = f"file://{job.folder}/{job.site}.store"
    dist.init_process_group(set_up_rank(job.rank), init_method=store, rank=job.rank, world_size=job.size)
    Path(job.folder, f"{job.name}.pid").write_text(str(os.getpid()))
    with contextlib.nullcontext() if job.rank or job.seed else p2pavg.DHT([]) as alone:
        report = train(job, alone)
    Path(job.folder, f"{job.name}.0.json").write_text(json.dumps(report))
    if not report.get("error"):
        dist.barrier()
        dist.destroy_process_group()

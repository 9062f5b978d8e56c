"""The Lightning trainer of `frameworks.py`, on two ranks under FSDP2. It also resumes what that one has stored."""

from unittest import mock

import torch

from tests.stored.frameworks import RANKS, Lightning, Sharded, check


class ShardedLightning(Sharded, Lightning):
    def __init__(self, *, distributed):
        self._distributed = distributed

    def train(self, model, *others):
        from lightning import pytorch as pl
        from torch.distributed.fsdp import fully_shard

        class Module(type(model)):
            def configure_model(self):
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def make_trainer(kind=pl.Trainer, **settings):
            strategy = pl.strategies.ModelParallelStrategy(RANKS, 1, save_distributed_checkpoint=self._distributed)
            return kind(**settings, devices=RANKS, strategy=strategy)

        def make_loader(rows, batch_size, kind=torch.utils.data.DataLoader, **settings):
            return kind(rows, batch_size // RANKS, **settings)

        model.__class__ = Module
        with mock.patch.object(pl, "Trainer", make_trainer), mock.patch("torch.utils.data.DataLoader", make_loader):
            return super().train(model, *others)


SHARDED_LIGHTNING = {
    "lightning-fsdp2": ShardedLightning(distributed=True),
    "lightning-fsdp2-file": ShardedLightning(distributed=False),
}


def main(_, folder):
    """tests/integrations/lightning_sharded.py calls this."""
    for name in ("lightning", *SHARDED_LIGHTNING):
        check(ShardedLightning(distributed=True), name, folder)

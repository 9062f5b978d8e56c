"""The Lightning trainer of `frameworks.py`, on two ranks under FSDP2. It also resumes what that one has stored."""

import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch

from tests.stored import fixtures
from tests.stored.frameworks import Lightning

RANKS = 2


class ShardedLightning(Lightning):
    def __init__(self, *, distributed):
        self._distributed = distributed

    def store(self, folder):
        return self._on_ranks(super().store, folder, resumes=False)

    def resume(self, folder):
        return self._on_ranks(super().resume, folder, resumes=True)

    def _on_ranks(self, lead, folder, *, resumes):
        from tests.integrations.sharded import on_ranks

        def run():
            if torch.distributed.get_rank():
                self._run(None, lambda: None, folder, resumes=resumes)
            else:
                result.write_text(json.dumps(lead(folder)))

        with tempfile.TemporaryDirectory() as scratch:
            result = Path(scratch, "result.json")
            on_ranks(RANKS, run)
            return json.loads(result.read_text())

    def train(self, model, *others):
        from lightning import pytorch as pl
        from torch.distributed.fsdp import fully_shard

        class Sharded(type(model)):
            def configure_model(self):
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def make_trainer(kind=pl.Trainer, **settings):
            strategy = pl.strategies.ModelParallelStrategy(RANKS, 1, save_distributed_checkpoint=self._distributed)
            return kind(**settings, devices=RANKS, strategy=strategy)

        def make_loader(rows, batch_size, kind=torch.utils.data.DataLoader, **settings):
            return kind(rows, batch_size // RANKS, **settings)

        model.__class__ = Sharded
        with mock.patch.object(pl, "Trainer", make_trainer), mock.patch("torch.utils.data.DataLoader", make_loader):
            return super().train(model, *others)


SHARDED_LIGHTNING = {
    "lightning-fsdp2": ShardedLightning(distributed=True),
    "lightning-fsdp2-file": ShardedLightning(distributed=False),
}


def main(_, folder):
    """tests/integrations/lightning_sharded.py calls this."""
    for stored, expected in (each for name in ("lightning", *SHARDED_LIGHTNING) for each in fixtures(name)):
        resumed = ShardedLightning(distributed=True).resume(shutil.copytree(stored, Path(folder, *stored.parts[-2:])))
        for rounded in ("model", "rates"):
            torch.testing.assert_close(resumed.pop(rounded), expected.pop(rounded), rtol=1e-5, atol=1e-7)
        assert resumed == expected, (resumed, expected)

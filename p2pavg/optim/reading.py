"""A run's shared weights, as tensors, for somebody who takes no part in it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from p2pavg.arguments import check_between, check_count
from p2pavg.dht import DHT
from p2pavg.dht.dht import check_dht
from p2pavg.optim.arguments import check_run_id
from p2pavg.optim.engine.sharing import Source
from p2pavg.run.header import Pretrained
from p2pavg.run.keeping.reader import Found, RunReader
from p2pavg.run.lineage import Lineage
from p2pavg.run.origin import COMPANION
from p2pavg.state.download import SNAPSHOT_SECONDS, OnProgress


@dataclass(frozen=True)
class ModelSnapshot:
    """A run's shared weights, after `epoch` epochs and `samples` samples of all its peers."""

    tensors: dict[str, torch.Tensor] = field(repr=False)  # by name, or by position where the run has no `model`
    epoch: int
    samples: int
    config: dict[str, Any] = field(default_factory=dict, repr=False)  # what decides the model's function


class Reading(NamedTuple):
    snapshot: ModelSnapshot
    lineage: Lineage
    pretrained: Pretrained | None


class Reader(RunReader):
    async def fetch(self, on_progress: OnProgress | None = None) -> Reading:
        """The shared parameters as of the donor's last landing. Raises NotServedError, or NoStateError."""
        return await self.read(functools.partial(self._download, on_progress))

    async def _download(self, on_progress: OnProgress | None, found: Found) -> Reading:
        has_seed = any(each in found.answers.seeds for each in found.holders)  # which first checks its whole file
        stall = max(self.timeout, SNAPSHOT_SECONDS if has_seed else self._node.peer_timeout)
        source = Source(self._node, self.run_id, lambda: found.holders, stall, on_progress)
        header, weights = await source.weights(found.lineage.head)
        own, lineage = await source.own(header), header.lineage
        self.tell_if_behind(lineage, found.answers)
        tensors = dict(zip((*(header.names or map(str, range(header.count))), *header.moved), weights, strict=False))
        tensors |= {
            name: each for name, each in own.extras.items() if name not in tensors and not name.startswith(COMPANION)
        }
        config = header.origin.settings() if header.origin else {}
        return Reading(ModelSnapshot(tensors, lineage.epoch, lineage.samples, config), lineage, own.pretrained)


def fetch_model(dht: DHT, run_id: str, timeout: float = 60, epoch: int | None = None) -> ModelSnapshot:
    """Download a run's shared weights from the peers that lead it or from a seed, with no part in its rounds.

    With `epoch`, it is that snapshot of a seed's. Raises P2PAvgError if nobody serves them for `timeout` seconds, or if
    the run has finished and its final model isn't to be had. A download that moves may take longer.
    """
    check_dht(dht)
    check_run_id(run_id)
    timeout = check_between("timeout", timeout, 0.0, math.inf)
    epoch = None if epoch is None else check_count("epoch", epoch, least=0)
    return dht._service.run(lambda kademlia: Reader(kademlia, run_id, timeout, epoch).fetch()).snapshot

"""A run's shared weights, as tensors, for somebody who takes no part in it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch

from p2pavg.arguments import check_between
from p2pavg.dht import DHT
from p2pavg.dht.dht import check_dht
from p2pavg.optim.arguments import check_run_id
from p2pavg.optim.engine.sharing import download_state
from p2pavg.run.reader import RunReader
from p2pavg.state.download import OnProgress


@dataclass(frozen=True)
class ModelSnapshot:
    """A run's shared weights, after `epoch` epochs and `samples` samples of all its peers."""

    tensors: dict[str, torch.Tensor] = field(repr=False)  # by name, or by position where the run has no `model`
    epoch: int
    samples: int


class Reader(RunReader):
    async def fetch(self, on_progress: OnProgress | None = None) -> ModelSnapshot:
        """The shared parameters as of the donor's last landing. Raises NotServedError, or NoStateError."""
        node, stall = self._node, max(self._timeout, self._node.peer_timeout)
        state = await self.read(lambda held: download_state(node, self._run_id, lambda: held, None, stall, on_progress))
        header = state.header
        parameters = dict(zip(header.names or map(str, range(header.count)), state.parameters, strict=True))
        return ModelSnapshot({**(state.buffers or {}), **parameters}, header.lineage.epoch, header.lineage.samples)


def fetch_model(dht: DHT, run_id: str, timeout: float = 60) -> ModelSnapshot:
    """Download a run's shared weights from the peers that lead it, with no model and no part in its rounds.

    Raises P2PAvgError if nobody serves the run for `timeout` seconds. A download that moves may take longer.
    """
    check_dht(dht)
    check_run_id(run_id)
    timeout = check_between("timeout", timeout, 0.0, math.inf)
    return dht._service.run(lambda kademlia: Reader(kademlia, run_id, timeout).fetch())

"""How advice spells a setting, which depends on who takes it.

Advice names an option only in backticks, and only with its owner, so that a test can try each one.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from p2pavg.diagnose.model import ObservedPeer
from p2pavg.status.messages import AveragerStatus


class Spellings(NamedTuple):
    patience: str
    fewer_peers: str
    bandwidth: str
    lateness: str  # what else helps against a slow peer
    cheaper: str  # ways to spend less time on exchanges
    batch: str = ""


_CODECS = (
    "`Float16Compression()` halves fp32, `Uniform8BitQuantization()` quarters it, and `Blockwise4BitQuantization()` "
    "sends under a seventh"
)
_AVERAGER = Spellings(
    patience="`DecentralizedAverager(straggler_timeout=60)`",
    fewer_peers="`DecentralizedAverager(min_group_size=2, expected_peers=2)`",
    bandwidth="`DecentralizedAverager(bandwidth=100)`",
    lateness="A lower `DecentralizedAverager(straggler_timeout=5)` waits less for it.",
    cheaper=f"Average less often, or compress with `DecentralizedAverager(compression=...)`: {_CODECS}.",
)
_DILOCO = Spellings(
    patience="`DiLoCoOptimizer(timeout_waiting_for_peers=600)`",
    fewer_peers="`DiLoCoOptimizer(min_peers=1, expected_peers=2)`",
    bandwidth='`DiLoCoOptimizer(averager_opts={"bandwidth": 100})`',
    lateness="`DiLoCoOptimizer(all_reduce_strategy=AllReduceStrategy.NO_WAIT)` takes the steps that it has.",
    cheaper="Hide the exchange behind computing by streaming, as with `DiLoCoOptimizer(num_inner_steps=200, "
    "num_fragments=8, overlap_steps=20)`, and raise the first and the last if it still shows. Or compress with "
    f"`DiLoCoOptimizer(grad_compression=...)`: {_CODECS}.",
    batch="`DiLoCoOptimizer(batch_size=32)`",
)
_OPTIMIZER = Spellings(
    patience="`Optimizer(averaging_timeout=60)`",
    fewer_peers='`Optimizer(averager_opts={"min_group_size": 1})`',
    bandwidth='`Optimizer(averager_opts={"bandwidth": 100})`',
    lateness="With a smaller batch it comes sooner when it is called.",
    cheaper="Raise `Optimizer(target_batch_size=4096)`, or compress with `Optimizer(grad_compression=...)`, or with "
    f"`Optimizer(use_local_updates=True, state_averaging_compression=...)` for local updates: {_CODECS}.",
    batch="`Optimizer(batch_size_per_step=32)`",
)


def options_of(averagers: Iterable[AveragerStatus]) -> Spellings:
    for each in averagers:
        if each.trainer:
            return _OPTIMIZER if each.trainer.optimizer == "Optimizer" else _DILOCO
    return _AVERAGER


def how_to_listen(peers: Iterable[ObservedPeer]) -> str:
    """A peer with no averager may be the command, or a program that has only a DHT."""
    library = "`DHT(host_maddrs=..., announce_maddrs=...)`"
    if all(peer.averagers for peer in peers):
        return library
    return f"{library}, or for a seed `p2pavg dht --host-maddrs ADDRESS --announce-maddrs ADDRESS`"

"""DiLoCo (Douillard et al., 2023): many inner steps on each peer, then one outer step on their mean displacement."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any

import torch

from p2pavg.arguments import check_count, check_number
from p2pavg.compression.codecs import CompressionBase, NoCompression, check_compression
from p2pavg.dht import DHT
from p2pavg.dht.hivemind_options import check_options
from p2pavg.optim.arguments import check_averager_opts, check_cadence, check_ratio, check_waits
from p2pavg.optim.base import SwarmOptimizer
from p2pavg.optim.checkpoint import packing
from p2pavg.optim.checkpoint.shards import SHARDS, make_room
from p2pavg.optim.engine.config import RunOptions
from p2pavg.optim.engine.schedule import SchedulerFactory
from p2pavg.optim.replica.combined import group_sizes, load_standard_state_dict, standard_state_dict
from p2pavg.optim.replica.outer_rule import default_optimizer
from p2pavg.optim.replica.torch_optimizers import Factory, Given, describe_optimizer, given_optimizer
from p2pavg.optim.sharded.replica import make_replica
from p2pavg.optim.site.site import make_site

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_NO_COMPRESSION = NoCompression()


class AllReduceStrategy(Enum):
    WAIT_FOR_ALL = "WAIT_FOR_ALL"  # every live peer takes all its inner steps
    NO_WAIT = "NO_WAIT"  # the first peer to finish calls the others in


class DiLoCoOptimizer(SwarmOptimizer):
    """Call `step` as with any optimizer. Every `num_inner_steps`th call also averages and takes the outer step.

    With `num_fragments` and `overlap_steps` the model travels in fragments as the steps go on (Douillard et al., 2025).

    With a `process_group` every rank makes one and calls `step`, only the first needs a `dht`, and `batch_size` counts
    the samples of all ranks. See docs/api.md for the other arguments.
    """

    use_local_updates = True

    def __init__(
        self,
        *,
        dht: DHT | None,
        run_id: str,
        batch_size: int,
        num_inner_steps: int,
        outer_optimizer: Factory | None = None,
        inner_optimizer: Given,
        params: Iterable[Any] | None = None,
        scheduler: SchedulerFactory | None = None,
        grad_compression: CompressionBase = _NO_COMPRESSION,
        state_averaging_compression: CompressionBase = _NO_COMPRESSION,
        all_reduce_strategy: AllReduceStrategy = AllReduceStrategy.WAIT_FOR_ALL,
        timeout_waiting_for_peers: float | None = None,
        matchmaking_time: float = 15.0,
        averaging_timeout: float = 60.0,
        load_state_timeout: float = 600.0,
        client_mode: bool | None = None,
        averager_opts: Mapping[str, Any] | None = None,
        tracker_opts: Mapping[str, Any] | None = None,
        verbose: bool = False,
        min_peers: int = 1,
        expected_peers: int | None = None,
        process_group: ProcessGroup | None = None,
        max_update_ratio: float | None = 20.0,
        num_fragments: int = 1,
        overlap_steps: int = 0,
        fragment_update_alpha: float = 0.0,
        model: torch.nn.Module | None = None,
        config: Mapping[str, Any] | None = None,
        **hivemind_options: object,
    ) -> None:
        if not hivemind_options.pop("use_local_updates", True) or hivemind_options.pop("auxiliary", False):
            raise ValueError("DiLoCo always steps locally and has no auxiliary peers; Optimizer offers both choices")
        check_options("Optimizer", hivemind_options)
        check_compression(state_averaging_compression, "state_averaging_compression")
        self.batch_size_per_step = check_count("batch_size", batch_size)
        try:
            strategy = AllReduceStrategy(all_reduce_strategy)
        except ValueError:
            raise ValueError(
                f"all_reduce_strategy must be p2pavg's WAIT_FOR_ALL or NO_WAIT, not {all_reduce_strategy!r}"
            ) from None
        calls_in = strategy is AllReduceStrategy.NO_WAIT
        cadence = check_cadence(num_inner_steps, num_fragments, overlap_steps, fragment_update_alpha, calls_in=calls_in)
        self.num_inner_steps = int(num_inner_steps)
        self.target_batch_size = self.batch_size_per_step * self.num_inner_steps  # as in OpenDiLoCo: this peer's own
        self.averaging_timeout = check_number("averaging_timeout", averaging_timeout, zero=False)
        matchmaking_time = check_number("matchmaking_time", matchmaking_time)
        patience, at_first = check_waits(timeout_waiting_for_peers, matchmaking_time, expected_peers, calls_in=calls_in)
        averager_options = {
            "min_group_size": check_count("min_peers", min_peers),
            "min_matchmaking_time": matchmaking_time,
            "straggler_timeout": patience,
            "expected_peers": expected_peers,
            "expected_timeout": at_first,
            "client_mode": client_mode,
            **check_averager_opts(averager_opts),
        }
        super().__init__(given_optimizer("inner_optimizer", inner_optimizer, params, model), model, scheduler, config)
        site = make_site(self._model, process_group)
        replica = make_replica(site, default_optimizer if outer_optimizer is None else outer_optimizer, cadence)
        options = RunOptions(
            run_id=run_id,
            cadence=cadence,
            batch=self.batch_size_per_step,
            compression=check_compression(grad_compression, "grad_compression"),
            compression_name="grad_compression",
            max_update_ratio=check_ratio(max_update_ratio),
            schema=describe_optimizer("the outer optimizer", replica.optimizer),
            round_timeout=max(patience, at_first) + self.averaging_timeout,
            load_timeout=check_number("load_state_timeout", load_state_timeout, zero=False),
            verbose=verbose,
            averager_options=averager_options,
        )
        self._start(dht, site, replica, replica.optimizer, options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """For parameters that the model had from the start."""
        self.inner_optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """With the model's own, all that a resume needs, at any step. It is no collective."""
        outer, inner = self.state_averager.optimizer.state_dict(), standard_state_dict(self.inner_optimizer)
        stepper = self._stepper
        if self._was_probed and stepper.position.lineage is None and SHARDS not in outer:
            outer |= make_room(stepper.site, stepper.replica, stepper.cadence)
        return packing.pack(outer, inner, is_first_rank=stepper.site.is_first_rank)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        outer, inner = packing.unpack(state_dict)
        if group_sizes(inner["param_groups"]) != group_sizes(self.param_groups):  # before the outer half is loaded
            raise ValueError("this checkpoint's inner optimizer has other parameter groups")
        self.state_averager.optimizer.load_state_dict(outer)
        load_standard_state_dict(self.inner_optimizer, inner)
        self._checkpoints.undo_casts(self.inner_optimizer, inner)

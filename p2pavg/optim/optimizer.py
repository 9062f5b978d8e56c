"""Epochs of a fixed number of samples, counted over all peers."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from p2pavg.arguments import check_count, check_number
from p2pavg.compression.codecs import CompressionBase, NoCompression, check_compression
from p2pavg.dht import DHT
from p2pavg.dht.hivemind_options import check_options
from p2pavg.internals.torch import takes_state_hooks
from p2pavg.matchmaking.schema import SchemaEntry
from p2pavg.optim.arguments import check_averager_opts, check_ratio
from p2pavg.optim.base import SwarmOptimizer
from p2pavg.optim.engine.config import RunOptions
from p2pavg.optim.engine.schedule import SchedulerFactory
from p2pavg.optim.replica.combined import Combined
from p2pavg.optim.replica.gradients import GradientReplica
from p2pavg.optim.replica.outer import OuterReplica
from p2pavg.optim.replica.replica import Replica
from p2pavg.optim.replica.torch_optimizers import Given, describe_optimizer, given_optimizer
from p2pavg.optim.site.site import make_site
from p2pavg.run.events import Intent
from p2pavg.run.position import Cadence

logger = logging.getLogger(__name__)

_NO_COMPRESSION = NoCompression()
_TAKE_THE_MEAN = functools.partial(torch.optim.SGD, lr=1.0)  # a whole step along the mean displacement


class Optimizer(SwarmOptimizer):
    """Peers accumulate gradients until they have `target_batch_size` samples between them, average, and all step.

    With `use_local_updates` each steps on its own batches instead, and the parameters are averaged. The scheduler steps
    once an epoch. See docs/api.md for the other arguments.
    """

    def __init__(
        self,
        *,
        dht: DHT,
        run_id: str,
        target_batch_size: int,
        optimizer: Given,
        batch_size_per_step: int | None = None,
        params: Iterable[Any] | None = None,
        scheduler: SchedulerFactory | None = None,
        use_local_updates: bool = False,
        matchmaking_time: float = 15.0,
        averaging_timeout: float = 60.0,
        grad_compression: CompressionBase = _NO_COMPRESSION,
        state_averaging_compression: CompressionBase = _NO_COMPRESSION,
        client_mode: bool | None = None,
        auxiliary: bool = False,
        averager_opts: Mapping[str, Any] | None = None,
        verbose: bool = False,
        max_update_ratio: float | None = 20.0,
        model: torch.nn.Module | None = None,
        load_state_timeout: float = 600.0,
        config: Mapping[str, Any] | None = None,
        **hivemind_options: object,
    ) -> None:
        check_options("Optimizer", hivemind_options)
        if hivemind_options.get("offload_optimizer"):
            logger.warning(
                "offload_optimizer is ignored: the optimizer's state stays on the model's device, which needs the "
                "memory for it. Only DiLoCoOptimizer's outer optimizer lives on the host"
            )
        check_compression(grad_compression, "grad_compression")
        check_compression(state_averaging_compression, "state_averaging_compression")
        cadence = Cadence(samples=check_count("target_batch_size", target_batch_size), calls_in=True)
        if batch_size_per_step is not None:
            batch_size_per_step = check_count("batch_size_per_step", batch_size_per_step)
        self.batch_size_per_step = batch_size_per_step
        self.target_batch_size, self.use_local_updates = int(target_batch_size), bool(use_local_updates)
        matchmaking_time = check_number("matchmaking_time", matchmaking_time)
        self.averaging_timeout = averaging_timeout = check_number("averaging_timeout", averaging_timeout, zero=False)
        averager_options = {
            "min_group_size": 1,
            "min_matchmaking_time": matchmaking_time,
            "straggler_timeout": averaging_timeout,
            "client_mode": client_mode,
            "auxiliary": auxiliary,
            **check_averager_opts(averager_opts),
        }
        inner = given_optimizer("optimizer", optimizer, params, model)
        inner = inner if takes_state_hooks(inner) else Combined([inner])  # a checkpoint's position travels in those
        super().__init__(inner, model, scheduler, config)
        site, schema = make_site(self._model, None), [SchemaEntry("use_local_updates", str(self.use_local_updates))]
        replica: Replica
        if use_local_updates:
            replica = OuterReplica(site, _TAKE_THE_MEAN, cadence)
        else:
            replica = GradientReplica(site, inner)
            schema += describe_optimizer("the optimizer", inner)
        options = RunOptions(
            run_id=run_id,
            cadence=cadence,
            batch=int(batch_size_per_step or 1),
            compression=state_averaging_compression if use_local_updates else grad_compression,
            compression_name="state_averaging_compression" if use_local_updates else "grad_compression",
            max_update_ratio=check_ratio(max_update_ratio),
            schema=schema,
            round_timeout=matchmaking_time + 2 * averaging_timeout,
            load_timeout=check_number("load_state_timeout", load_state_timeout, zero=False),
            verbose=verbose,
            averager_options=averager_options,
        )
        self._start(dht, site, replica, inner, options)

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        batch_size: int | None = None,
        scaler: Any = None,
        **aliases: Any,
    ) -> Any:
        """Count a batch, and end the epoch if that is due. `grad_scaler` is Hivemind's name for `scaler`.

        An auxiliary peer calls it in a loop, with no arguments. It returns when it has served a round, or shortly.
        """
        scaler = aliases.pop("grad_scaler", scaler)  # as a named parameter, it would change what `GradScaler.step` does
        if aliases:
            raise TypeError(f"step() got an unexpected keyword argument {next(iter(aliases))!r}")
        if not self.auxiliary:
            return super().step(closure, batch_size, scaler)
        if closure or batch_size or scaler:
            raise ValueError("an auxiliary peer doesn't train, so its step() takes no arguments")
        self._stepper.ask(Intent.STEP)
        return None

    def load_state_from_peers(self) -> bool:
        return not self.auxiliary and super().load_state_from_peers()

    def finish(self) -> None:
        if not self.auxiliary:
            super().finish()

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, which carries the epoch and the lineage too."""
        return self.inner_optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.inner_optimizer.load_state_dict(state_dict)

    def _use_gradients(self, closure: Callable[[], Any] | None, samples: int) -> Any:
        if not isinstance(replica := self._stepper.replica, GradientReplica):
            return super()._use_gradients(closure, samples)
        with torch.enable_grad():
            loss = closure() if closure else None
        replica.accumulate(self._stepper.position.unsent.samples, samples)
        return loss

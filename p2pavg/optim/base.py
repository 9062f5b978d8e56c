"""What both optimizers are: a torch optimizer around the trainer's own, on every rank of a site."""

from __future__ import annotations

import contextlib
import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from p2pavg.dht import DHT
from p2pavg.errors import ShutdownError
from p2pavg.matchmaking.schema import Entry
from p2pavg.optim.checkpoint import Checkpoints
from p2pavg.optim.epochs import Epochs, Rules
from p2pavg.optim.ledger import Ledger
from p2pavg.optim.replica import Replica, fingerprint, parameters_of
from p2pavg.optim.report import EpochReport, advise
from p2pavg.optim.scaling import unscale
from p2pavg.optim.schedule import Schedule, SchedulerFactory
from p2pavg.optim.site import Site, is_sharded
from p2pavg.optim.swarm import Swarm
from p2pavg.optim.tracker import Tracker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StateAverager:
    """The optimizers, under the names that Hivemind's trainers save them by."""

    optimizer: torch.optim.Optimizer
    inner_optimizer: torch.optim.Optimizer


@dataclass(frozen=True, kw_only=True)
class Terms:
    """How an optimizer takes part in its run."""

    dht: DHT | None
    run_id: str
    schema: Sequence[Entry]  # what all peers must agree on, besides the tensors' shapes
    round_timeout: float  # for finding a group, after which the peer warns and asks again
    load_timeout: float
    verbose: bool
    averager_options: dict[str, Any]


class _News(NamedTuple):
    """From a site's first rank to the others."""

    ledger: Ledger
    report: EpochReport | None
    model_changed: bool


class SwarmOptimizer(torch.optim.Optimizer, ABC):
    """`param_groups`, `state` and `defaults` are those of the optimizer that holds the model's parameters."""

    _step_supports_amp_scaling = True  # so that a step whose gradients overflowed still counts towards the epoch

    def __init__(self, inner: torch.optim.Optimizer, scheduler: SchedulerFactory | None) -> None:
        self.inner_optimizer = inner
        self.__setstate__({})  # sets up torch's hooks, without the groups of its own that `__init__` would make
        parameters = parameters_of(inner)
        self._trainable = [each for each in parameters if each.requires_grad]
        self._frozen = [each for each in parameters if not each.requires_grad]
        if not self._trainable:
            raise ValueError("no parameter has requires_grad set, so there is nothing to train")
        self._schedule, self._ledger = Schedule(inner, scheduler), Ledger()
        self.scheduler = self._schedule.scheduler
        self.last_round: EpochReport | None = None
        self._inner_resets = 0
        self._advised = self._warned_of_scheduler = self._closed = False

    def _start(self, site: Site, replica: Replica, saved: torch.optim.Optimizer, terms: Terms) -> None:
        """`saved` is the optimizer whose `state_dict` carries the lineage."""
        if not isinstance(terms.run_id, str) or not terms.run_id:
            raise ValueError(f"run_id must be a string that names the run, not {terms.run_id!r}")
        self._site, self._replica = site, replica
        self.state_averager = StateAverager(saved, self.inner_optimizer)
        self._swarm: Swarm | None = None
        if site.leads:
            if terms.dht is None:
                raise TypeError("dht must be a p2pavg.DHT; only the later ranks of a process_group may pass None")
            options = {"prefix": terms.run_id, **terms.averager_options}
            self._swarm = swarm = Swarm(replica, self._ledger, terms.dht, terms.schema, terms.round_timeout, **options)
            rules = Rules(terms.load_timeout, terms.verbose, self._seek, self._frozen_digest)
            self._epochs = Epochs(swarm, replica, self._ledger, site, rules)
        exclusive = self._swarm.changing if self._swarm else contextlib.nullcontext
        try:
            Checkpoints(saved, replica, self._ledger, exclusive, leads=site.leads)  # its hooks keep it alive
        except BaseException:  # nobody has the object to shut it down, and the others would wait for it
            self.shutdown()
            raise
        self.tracker = Tracker(self._ledger, self._swarm, lambda: self.last_round)

    @abstractmethod
    def _position(self) -> int:
        """How often the scheduler has stepped, by the ledger."""

    @abstractmethod
    def _is_due(self, swarm: Swarm) -> bool:
        """Whether this peer's epoch has ended."""

    @abstractmethod
    def _advice_terms(self) -> tuple[str, int, str]:
        """The setting that makes epochs longer, its value, and the setting for the codec."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.inner_optimizer.param_groups

    @property
    def state(self) -> dict[torch.Tensor, Any]:  # type: ignore[override]
        return self.inner_optimizer.state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.inner_optimizer.defaults

    @property
    def local_epoch(self) -> int:
        """How many rounds are behind this peer's parameters, its own or those of the peers that it took them from."""
        return self._ledger.epoch

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner_optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ValueError("the parameters of a run are fixed; make a new optimizer, with a new run_id, for other ones")

    def load_state_from_peers(self) -> None:
        """Take the run's state now if others are ahead. `step` does the same whenever it is needed."""
        self._prepare()
        self._lead(self._catch_up)

    def is_alive(self) -> bool:
        return self._swarm.is_alive() if self._swarm else not self._closed

    def shutdown(self) -> None:
        """Leave the run, so that the others don't wait for this peer. The DHT keeps running."""
        self._closed = True
        if self._swarm:
            self._swarm.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(f"a {type(self).__name__} holds connections and can't be pickled; save its state_dict()")

    def _step(self, closure: Callable[[], Any] | None, samples: int, scaler: Any) -> Any:
        if closure is not None and not callable(closure):
            raise TypeError(
                f"closure must be callable, not {type(closure).__name__}; pass batch_size and scaler by name"
            )
        if scaler is not None and not hasattr(scaler, "unscale_"):
            raise TypeError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}")
        if closure is not None and scaler is not None:
            raise ValueError("step() takes a closure or a scaler, not both")
        outdated = self._prepare() and closure is None  # the gradients are of parameters that have been replaced
        loss, ledger = None, self._ledger
        if unscale(self, self.inner_optimizer, scaler) and not outdated:
            loss = self._use_gradients(closure, samples)
            ledger.samples += samples
        ledger.step += 1
        self._seek()
        self._lead(self._after_step)
        return loss

    def _use_gradients(self, closure: Callable[[], Any] | None, samples: int) -> Any:
        return self.inner_optimizer.step() if closure is None else self.inner_optimizer.step(closure)

    def _prepare(self) -> bool:
        """Read the model if this is the first step, or the first after a checkpoint. Return whether it was changed."""
        if self._closed:
            raise ShutdownError("the optimizer was shut down")
        if self._ledger.checked:
            return False
        self._schedule.rewind()  # the trainer may have loaded the learning rates, and not the scheduler's position
        return self._lead(lambda: self._news(self._epochs.begin()))

    def _lead(self, action: Callable[[], _News | None]) -> bool:
        """Run `action` on the first rank, and bring every rank up to date with it."""
        if (news := self._site.run(action)) is None:
            return False
        ledger = self._ledger
        vars(ledger).update(vars(news.ledger), checked=True)
        self.last_round = news.report
        self._seek()
        if ledger.inner_resets != self._inner_resets and self._replica.has_copies:
            self.inner_optimizer.state.clear()
        self._inner_resets = ledger.inner_resets
        return news.model_changed

    def _news(self, model_changed: bool = True) -> _News:
        return _News(copy.copy(self._ledger), self._epochs.report, model_changed)

    def _catch_up(self) -> _News | None:
        downloads = self._epochs.downloads
        self._epochs.catch_up()
        if self._epochs.downloads == downloads:
            return None
        outside = self.scheduler is None and "initial_lr" in self.param_groups[0]
        if outside and self._ledger.joining and not self._warned_of_scheduler:
            self._warned_of_scheduler = True
            logger.warning(
                "This peer has joined at epoch %d, and a scheduler that was made outside the optimizer doesn't know. "
                "Pass it as scheduler=, a factory, and it follows the run",
                self._ledger.epoch,
            )
        return self._news()

    def _after_step(self) -> _News | None:
        if (swarm := self._swarm) is None:
            raise RuntimeError("only a site's first rank talks to the swarm")
        swarm.wait_until_ready()
        swarm.publish()
        news = self._catch_up()
        if not self._is_due(swarm):
            return news
        if any(each.requires_grad for each in self._frozen):
            raise ValueError("a parameter was unfrozen, and isn't averaged; make a new optimizer, with a new run_id")
        whole_epoch = not self._ledger.joining
        self._epochs.end_epoch()
        if whole_epoch and not self._advised and (report := self._epochs.report):
            if advice := advise(report, *self._advice_terms(), swarm.bytes_per_value):
                self._advised = True
                logger.warning("Run %r: %s", swarm.prefix, advice)
        return self._news()

    def _seek(self) -> None:
        self._schedule.seek(self._position())

    def _frozen_digest(self) -> bytes:
        whole = [each for each in self._frozen if not is_sharded(each)]
        return fingerprint(whole) if whole else b""

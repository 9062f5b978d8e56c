"""What both optimizers are: a torch optimizer around the trainer's own, on every rank of a site."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, Self, SupportsFloat

import torch

from p2pavg.arguments import check_count
from p2pavg.dht import DHT
from p2pavg.internals import torch as internals
from p2pavg.locks import signals_deferred
from p2pavg.optim.arguments import check_run_id
from p2pavg.optim.checkpoint.hooks import Checkpoints
from p2pavg.optim.engine.bridge import Bridge
from p2pavg.optim.engine.config import RunConfig, RunOptions
from p2pavg.optim.engine.holdings import nested
from p2pavg.optim.engine.inner import Follower
from p2pavg.optim.engine.outside import OutsideSchedulers
from p2pavg.optim.engine.schedule import Schedule, SchedulerFactory
from p2pavg.optim.engine.stepper import Stepper
from p2pavg.optim.engine.warnings import SettingsWarnings
from p2pavg.optim.replica.combined import members_of
from p2pavg.optim.replica.replica import Replica
from p2pavg.optim.replica.torch_optimizers import has_modes, is_evaluating, parameters_of, set_mode
from p2pavg.optim.site.model import Model
from p2pavg.optim.site.site import Site
from p2pavg.optim.site.tensors import local_part
from p2pavg.optim.tracker import Tracker
from p2pavg.run.events import Intent
from p2pavg.run.report import EpochReport
from p2pavg.service import overlook_handled_error


@dataclass(frozen=True)
class StateAverager:
    """The optimizers, under the names that Hivemind's trainers save them by."""

    optimizer: torch.optim.Optimizer
    inner_optimizer: torch.optim.Optimizer


class SwarmOptimizer(internals.ScaledOptimizer):
    """`param_groups`, `state` and `defaults` are those of the optimizer that holds the model's parameters."""

    batch_size_per_step: int | None
    _was_probed = False  # so a distributed checkpoint may be about to be loaded
    _keeps_average = False  # through the last `finish`

    def __init__(
        self,
        inner: torch.optim.Optimizer,
        model: torch.nn.Module | None,
        scheduler: SchedulerFactory | None,
        config: Mapping[str, Any] | None,
    ) -> None:
        internals.check()
        overlook_handled_error()
        self.inner_optimizer = inner
        self.__setstate__({})  # sets up torch's hooks, without the groups of its own that `__init__` would make
        self._model = Model(model, self._in_order(parameters_of(inner)), config)
        self._schedule = Schedule(inner, scheduler)
        self._warnings: SettingsWarnings | None = None  # only on a site's first rank

    def _in_order(self, parameters: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """In which all peers have them."""
        return parameters

    def _start(
        self, dht: DHT | None, site: Site, replica: Replica, saved: torch.optim.Optimizer, options: RunOptions
    ) -> None:
        """`saved` is the optimizer whose `state_dict` carries the lineage."""
        check_run_id(options.run_id)
        self.dht, self.run_id = dht, options.run_id
        self.matchmaking_time = float(options.averager_options["min_matchmaking_time"])
        self.client_mode = bool(options.averager_options["client_mode"] or not getattr(dht, "_listens", True))
        self.auxiliary = bool(options.averager_options.get("auxiliary"))
        self._stepper = stepper = Stepper(site, replica, options.cadence, self.inner_optimizer, self._schedule)
        followers = [Follower(each, is_written=replica.has_copies) for each in members_of(self.inner_optimizer)]
        self._followers, self._downloaded = (followers, []) if replica.has_copies else ([], followers)
        self._outside: list[OutsideSchedulers] = []
        if self._has_stray_scheduler():
            self._outside.append(OutsideSchedulers(stepper, [self, *nested(self.inner_optimizer)], self._schedule.own))
        if replica.has_copies and site.size == 1:
            self._outside.append(OutsideSchedulers(stepper, [replica.optimizer], []))
        site.around_write = self._around_write
        self.state_averager, self.tracker = StateAverager(saved, self.inner_optimizer), Tracker(stepper)
        self._checkpoints = Checkpoints(saved, stepper, options.run_id, options.batch)
        if site.is_first_rank:
            try:
                self._connect(dht, options)
            except BaseException:
                stepper.shutdown()  # or the later ranks would wait for it
                raise

    def _connect(self, dht: DHT | None, options: RunOptions) -> None:
        if dht is None:
            raise TypeError("dht must be a p2pavg.DHT; only the later ranks of a process_group may pass None")
        config = RunConfig(options, self._stepper.replica, self._model)
        self._warnings = SettingsWarnings(self._stepper, config)
        self._stepper.connect(Bridge(dht, config, self._stepper.replica), config.payloads)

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
    def scheduler(self) -> Any:
        return self._schedule.scheduler

    @property
    def local_epoch(self) -> int:
        """How many epochs are behind this peer's parameters, its own or those of the peers that it took them from."""
        return self._stepper.position.epoch

    @property
    def global_step(self) -> int:
        """The run's count of steps, which the scheduler follows. It jumps when this peer joins or is called in."""
        return self._stepper.global_step

    @property
    def last_round(self) -> EpochReport | None:
        return self._stepper.report

    @property
    def ledger(self) -> Mapping[str, int]:
        """The samples that the whole run has counted, by the name of whoever trained on them."""
        return MappingProxyType(dict(self._stepper.position.ledger.names))

    @property
    def slot(self) -> int:
        """The least number that no other live peer had, for choosing a shard or a seed. The first read waits for it."""
        return self._stepper.slot()

    def log_metrics(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Publish numbers such as the loss. It never waits, and `last_round.metrics` has all peers' means."""
        self._stepper.log_metrics(metrics)

    def step(self, closure: Callable[[], Any] | None = None, batch_size: int | None = None, scaler: Any = None) -> Any:
        """Take a step, and whatever else is due. When it returns, the model's parameters may be others'."""
        samples = self.batch_size_per_step if batch_size is None else check_count("batch_size", batch_size)
        return self._step(closure, samples, scaler)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner_optimizer.zero_grad(set_to_none)

    def train(self) -> None:
        """Passed on to an optimizer that has modes, as the schedule-free ones do."""
        self._set_mode("train")

    def eval(self) -> None:
        self._set_mode("eval")

    def _set_mode(self, mode: Literal["train", "eval"]) -> None:
        """After `finish` the model is the run's, whatever average of its own the optimizer would put there."""
        is_final = self._stepper.position.finished and self._followers and has_modes(self.inner_optimizer)
        is_final = is_final and not self._keeps_average
        with signals_deferred(), self._stepper.replica.lock:  # a handler's `shutdown` would need that lock
            kept = [(own, own.to("cpu", copy=True)) for own in map(local_part, self._model.trainable) if is_final]
            self._checkpoints.before_mode_change()
            set_mode(self.inner_optimizer, mode)
            for own, values in kept:
                own.copy_(values)
            if has_modes(self.inner_optimizer) and self._stepper.site.is_first_rank:  # copies for joiners are stale
                self._stepper.replica.errands.on_change()
                self._stepper.replica.before_return(finished=self._stepper.position.finished)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ValueError("the parameters of a run are fixed; make a new optimizer, with a new run_id, for other ones")

    def load_state_from_peers(self) -> bool:
        """Take the run's state now if others are ahead, and return whether they were. `step` does the same."""
        self._prepare()
        for schedulers in self._outside:
            schedulers.before_call(steps=False)
        with self._around_call(steps=False):
            return self._stepper.ask(Intent.LOAD)

    def finish(self) -> None:
        """Exchange what hasn't been, and leave the run's model in the parameters. Nobody awaits this peer after it."""
        self._finish(ends_run=True)

    def _finish(self, *, ends_run: bool) -> None:
        """A schedule-free optimizer's result is its `eval` point, so that is what the last update is made of.

        With no update left the run's model is the training point, and only a lone peer can keep its own average.
        """
        self._prepare()
        stepper, was_evaluating = self._stepper, is_evaluating(self.inner_optimizer)
        is_clean, modal = stepper.position.is_clean, has_modes(self.inner_optimizer)
        if modal:
            sends_average = stepper.replica.has_copies and not is_clean and (ends_run or was_evaluating)
            self._set_mode("eval" if sends_average else "train")
        adopted = stepper.ask(Intent.FINISH, ends_run=ends_run)
        is_alone = not adopted and stepper.report is not None and stepper.report.num_peers == 1
        self._keeps_average = is_clean and is_alone
        if not self._keeps_average:
            self._level_modes()
        if modal:
            self._set_mode("eval" if was_evaluating else "train")

    def _prepare(self) -> bool:
        for each in self._followers:
            each.forget()
        for schedulers in self._outside:
            schedulers.attach()
        return self._stepper.prepare()

    @contextlib.contextmanager
    def _around_write(self, parameter: torch.Tensor) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for each in self._followers:
                stack.enter_context(each.around_write(parameter, after_load=not self._stepper.begun))
            yield

    def _level_modes(self) -> None:
        """The model is the run's, and is to stay so through `eval` and `train`."""
        for each in self._followers:
            each.level_modes()

    def is_alive(self) -> bool:
        return self._stepper.is_alive()

    def shutdown(self) -> None:
        """Leave the run. If no trainer stays, it first hands its state over to the seeds. The DHT keeps running."""
        self._stepper.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(f"a {type(self).__name__} holds connections and can't be pickled; save its state_dict()")

    def _step(self, closure: Callable[[], Any] | None, samples: int | None, scaler: Any) -> Any:
        if closure is not None and not callable(closure):
            raise TypeError(
                f"closure must be callable, not {type(closure).__name__}; pass batch_size and scaler by name"
            )
        if scaler is not None and not hasattr(scaler, "unscale_"):
            raise TypeError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}")
        if closure is not None and scaler is not None:
            raise ValueError("step() takes a closure or a scaler, not both")
        if closure is None and self._is_probe():
            self._was_probed = True
            with signals_deferred(), self._stepper.replica.lock:
                return self.inner_optimizer.step()
        if samples is None:
            raise ValueError("pass batch_size to step(), or batch_size_per_step to the constructor")
        before = self.global_step if self._stepper.begun else None
        outdated = self._prepare() and closure is None  # the gradients are of parameters that were replaced
        is_finite = internals.unscale(self, self.inner_optimizer, members_of(self.inner_optimizer), scaler)
        counts = is_finite and not outdated
        if outdated and before not in (None, self.global_step):
            return None  # the end of a broken-off call has moved it on, and one more step could pass the run's last
        for schedulers in self._outside:
            schedulers.before_call(steps=True)
        loss = self._use_gradients(closure, samples) if counts else None
        for each in self._followers if counts and samples else ():
            each.after_step()
        with self._around_call(steps=True):
            self._stepper.step(samples if counts else 0)
        return loss

    def _is_probe(self) -> bool:
        """Whether the step is the one by which torch.distributed.checkpoint makes an optimizer create its state."""
        if torch.is_grad_enabled() or self.state or any(group.get("lr", 1) for group in self.param_groups):
            return False
        return all(each.grad is not None and not local_part(each.grad).any() for each in self._model.trainable)

    def _use_gradients(self, closure: Callable[[], Any] | None, samples: int) -> Any:
        return self.inner_optimizer.step() if closure is None else self.inner_optimizer.step(closure)

    def _has_stray_scheduler(self) -> bool:
        """Whether the trainer may make a scheduler outside this optimizer, and step it by itself."""
        return True

    @contextlib.contextmanager
    def _around_call(self, *, steps: bool) -> Iterator[None]:
        adoptions = self._stepper.adoptions
        with self._warnings.around_call(steps=steps) if self._warnings else contextlib.nullcontext():
            yield
        for schedulers in self._outside:
            schedulers.after_call()
        if self._stepper.adoptions != adoptions:
            self._level_modes()
            try:
                for each in self._downloaded:
                    each.after_download(has_stepped=bool(self.local_epoch))
            except ValueError:
                self.shutdown()  # its next step would spoil the state that it offers
                raise

"""DiLoCo around an optimizer that a framework steps by itself. All that the callbacks have in common."""

from __future__ import annotations

import contextlib
import inspect
import logging
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from p2pavg.arguments import check_count
from p2pavg.dht import DHT
from p2pavg.dht.hivemind_options import check_options
from p2pavg.integrations import shuffling
from p2pavg.matchmaking.report import MatchmakingException
from p2pavg.optim import DiLoCoOptimizer
from p2pavg.optim.engine.schedule import Rates
from p2pavg.optim.site.model import Model
from p2pavg.run.header import Pretrained
from p2pavg.run.record import new_run_advice, pull_command

logger = logging.getLogger(__name__)

Network = DHT | Callable[[], DHT] | None
VERSION = 1
_FRAMEWORKS_OWN = ("inner_optimizer", "params", "model", "scheduler")

# A framework may not say that training was interrupted, as in a notebook, so a successor ends the one before it.
_attached: weakref.WeakValueDictionary[tuple[object, str], Attachment] = weakref.WeakValueDictionary()


class CallbackBase:
    """It checks what can be told before training begins."""

    _attachment: Attachment
    _rates: Rates

    def __init__(self, *, dht: Network, run_id: str, num_inner_steps: int, **options: Any) -> None:
        if not (dht is None or isinstance(dht, DHT) or callable(dht)):
            raise TypeError(f"dht must be a p2pavg.DHT, or a function that makes one, not {type(dht).__name__}")
        if given := [name for name in _FRAMEWORKS_OWN if name in options]:
            raise TypeError(f"DiLoCoCallback takes no {given[0]}: it uses the trainer's")
        check_count("num_inner_steps", num_inner_steps)
        known = inspect.signature(DiLoCoOptimizer).parameters
        try:
            check_options("Optimizer", {name: value for name, value in options.items() if name not in known})
        except TypeError as error:
            raise TypeError(str(error).replace("Optimizer()", "DiLoCoCallback()")) from None
        self._dht, self._options = dht, {"run_id": run_id, "num_inner_steps": num_inner_steps, **options}
        self.optimizer: DiLoCoOptimizer | None = None  # once training has begun


class _Counter(DiLoCoOptimizer):
    """Its `step` follows a step that the inner optimizer has taken already."""

    def _use_gradients(self, closure: Callable[[], Any] | None, samples: int) -> None:
        pass

    def _has_stray_scheduler(self) -> bool:
        return False  # the callback moves the framework's

    @property
    def adoptions(self) -> int:
        return self._stepper.adoptions

    @property
    def rollbacks(self) -> int:
        return self._stepper.rollbacks

    def count(self, samples: int) -> None:
        self._step(None, samples, None)

    def begin_at(self, step: int, batch: int) -> None:
        """The model is from a checkpoint that was saved without the callback. Its steps count as this peer's."""
        self._stepper.begin_at(step, batch)

    def end(self, *, ends_run: bool) -> None:
        self._finish(ends_run=ends_run)

    def describe_for_readers(self, describe: Callable[[Model], Pretrained | None]) -> None:
        if self._stepper.site.is_first_rank:
            self._model.pretrained = describe(self._model)

    def refuse_if_over(self, last_step: float, *, resumed: bool) -> None:
        """The trainer would go on to save a model. Its user may have meant a new run, or have a better one there."""
        stepper, reached = self._stepper, self.global_step
        if (end := stepper.finished) and end.head != stepper.position.current.head and not resumed:
            reached = max(reached, stepper.cadence.global_step(end, 0))  # a seed had only an earlier state
        if reached >= last_step:
            state = "has finished, at" if end else "is already at"
            raise MatchmakingException(
                f"run {self.run_id!r} {state} step {reached}, and this trainer would end at step {last_step:.0f}. "
                f"Nothing was overwritten. To get the model, run {pull_command(self.run_id)}. To train it further, "
                f"raise the number of steps. {new_run_advice(self.run_id)}"
            )


class Attachment:
    """One peer, for one call of the framework's training loop. Every rank makes one, and makes the same calls."""

    def __init__(
        self,
        dht: Network,
        options: Mapping[str, Any],
        *,
        model: torch.nn.Module,
        inner: torch.optim.Optimizer,
        batch_size: int,
        ranks: int,
    ) -> None:
        options = {"batch_size": batch_size, "process_group": dist.group.WORLD if ranks > 1 else None, **options}
        self._is_first_rank = options["process_group"] is None or dist.get_rank(options["process_group"]) == 0
        self._batch_size: int = options["batch_size"]
        self._entry_step = self._rollbacks = 0
        self._last_step = math.inf
        self._stepped = self._finished = False
        if earlier := _attached.get(key := (dht, options["run_id"])):
            earlier.close()
        with contextlib.ExitStack() as stack:
            own = None if not self._is_first_rank else stack.enter_context(dht()) if callable(dht) else dht
            if isinstance(own, DHT) and callable(dht) and not own._can_be_found:
                raise ValueError(
                    "this trainer would train alone: its DHT has no initial peer, and no address that another machine "
                    "could know. To join a swarm, set P2PAVG_INITIAL_PEERS and P2PAVG_SWARM_KEY. To start one, listen "
                    "on a fixed port with host_maddrs. To train alone on purpose, pass dht=DHT([])"
                )
            self.optimizer = stack.enter_context(_Counter(dht=own, model=model, inner_optimizer=inner, **options))
            stack.enter_context(inner.register_step_post_hook(self._on_inner_step))
            self._stack = stack.pop_all()
        _attached[key] = self

    def _on_inner_step(self, *_: object) -> None:
        self._stepped = True

    def join(self, saved: Mapping[str, Any] | None, step: int, last_step: float) -> int:
        """`saved` is from the checkpoint that the framework resumed at `step`. Return the run's step."""
        self._last_step = last_step
        if saved is not None:
            if saved.get("version") != VERSION:
                raise ValueError("this checkpoint's callback state has an unknown format, as of a later p2pavg")
            self.optimizer.state_averager.optimizer.load_state_dict(saved["outer"])
        elif step:
            self.optimizer.begin_at(step, self._batch_size)
        self.optimizer.load_state_from_peers()
        if step < last_step:
            self.optimizer.refuse_if_over(last_step, resumed=saved is not None)
        self._entry_step = self.optimizer.global_step if saved is None else saved["entry_step"]
        return self.optimizer.global_step

    @property
    def salt(self) -> int:
        """For seeds; 0 for a run's first peer. One that takes over a dead peer's slot doesn't repeat its batches."""
        return self.optimizer.slot + (self._entry_step << 16)

    def vary_data(self, loaders: Sequence[object], advice: str) -> None:
        """`advice` says how to make the framework shuffle."""
        if salt := self.salt:
            shuffling.reseed_process(salt)
            shuffled = [shuffling.reseed_loader(each, salt) for each in loaders]
            if not all(shuffled) and self._is_first_rank:
                logger.warning(
                    "The training data comes in an order that p2pavg can't change, so peers with the same data take "
                    "the same batches, and gain nothing from each other. Unless each has its own, %s, or choose a "
                    "shard by the callback's optimizer.slot when iteration begins",
                    advice,
                )

    def warn_of_own_pace(self, scheduler: object, why: str) -> None:
        if self._is_first_rank:
            logger.warning(
                "%s %s, so it can't follow the run: each peer's learning rate goes its own way, and a joiner's starts "
                "anew",
                type(scheduler).__name__,
                why,
            )

    def after_step(self, loss: float | None, samples: int | None = None) -> int:
        """Call it also when a gradient scaler has skipped the step. Return the run's step."""
        stepped, self._stepped, self._finished = self._stepped, False, False
        if loss is not None and stepped:
            self.optimizer.log_metrics({"loss": loss})
        self.optimizer.count((samples or self._batch_size) if stepped else 0)
        return self.optimizer.global_step

    def take_rollback(self) -> bool:
        """Whether the run was rolled back since the last call."""
        known, self._rollbacks = self._rollbacks, self.optimizer.rollbacks
        return known != self._rollbacks

    def finish(self, *, again: bool = False, ends_run: bool = True) -> bool:
        """Return False if the run has gone back meanwhile, and so hasn't finished.

        A stop for a time limit or a pre-emption doesn't end the run, so its model isn't called final.
        """
        if again or not self._finished:
            optimizer = self.optimizer
            step, adoptions, rollbacks = optimizer.global_step, optimizer.adoptions, optimizer.rollbacks
            optimizer.end(ends_run=ends_run)
            is_earlier = optimizer.adoptions != adoptions and optimizer.global_step < self._last_step <= step
            self._finished = optimizer.rollbacks == rollbacks and not is_earlier
        return self._finished

    def ask_for_restart(self) -> NoReturn:
        raise MatchmakingException(
            f"run {self.optimizer.run_id!r} went back to an earlier step, and this trainer has no pass over its data "
            f"left to make up for that. The run hasn't finished, and is at step {self.optimizer.global_step}. Start "
            "this trainer again without a checkpoint, and it goes on from the run's state"
        )

    def save(self) -> dict[str, Any]:
        outer = self.optimizer.state_averager.optimizer.state_dict()
        return {"version": VERSION, "outer": outer, "entry_step": self._entry_step}

    def on_close(self, undo: Callable[[], object]) -> None:
        self._stack.callback(undo)

    def close(self) -> None:
        self._stack.close()

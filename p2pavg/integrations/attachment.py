"""DiLoCo around an optimizer that a framework steps by itself. All that the callbacks have in common."""

from __future__ import annotations

import contextlib
import inspect
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from p2pavg.arguments import check_count
from p2pavg.dht import DHT
from p2pavg.dht.hivemind_options import check_options
from p2pavg.integrations import best
from p2pavg.integrations.terms import End, SharedRates
from p2pavg.matchmaking.report import MatchmakingException
from p2pavg.optim import DiLoCoOptimizer
from p2pavg.optim.arguments import WAIT_SECONDS, check_run_id
from p2pavg.optim.replica.torch_optimizers import parameters_of
from p2pavg.optim.site.model import Model
from p2pavg.optim.site.tensors import is_sharded
from p2pavg.progress import logs_above_bars
from p2pavg.run.header import Pretrained
from p2pavg.run.keeping.inquiry import inquire
from p2pavg.run.keeping.messages import Inquiry
from p2pavg.run.lineage import IMPORTED
from p2pavg.run.origin import COMPANION
from p2pavg.run.record import new_run_advice, pull_command

logger = logging.getLogger(__name__)

Network = DHT | Callable[[], DHT] | None
Describe = Callable[[Model, Sequence[str]], Pretrained | None]
VERSION = 2  # since which a framework may keep the outer state apart from the rest
INQUIRY_SECONDS = 10.0
_FRAMEWORKS_OWN = ("inner_optimizer", "params", "model", "scheduler")

# A framework may not say that training has failed as it began, so a successor ends the one before it.
_attached: weakref.WeakValueDictionary[tuple[object, str], Attachment] = weakref.WeakValueDictionary()


def check_version(saved: Mapping[str, Any]) -> None:
    if saved.get("version") not in range(1, VERSION + 1):
        raise ValueError("this checkpoint's callback state has an unknown format, as of a later p2pavg")


class CallbackBase:
    """It checks what can be told before training begins."""

    _attachment: Attachment

    def __init__(self, *, dht: Network, run_id: str, num_inner_steps: int, **options: Any) -> None:
        if not (dht is None or isinstance(dht, DHT) or callable(dht)):
            raise TypeError(f"dht must be a p2pavg.DHT, or a function that makes one, not {type(dht).__name__}")
        if given := [name for name in _FRAMEWORKS_OWN if name in options]:
            raise TypeError(f"DiLoCoCallback takes no {given[0]}: it uses the trainer's")
        check_run_id(run_id)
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

    def __init__(self, order: Sequence[torch.Tensor] | None, **options: Any) -> None:
        self._given_order = order
        super().__init__(**options)

    def _in_order(self, parameters: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return self._given_order or parameters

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
        """The model is from a checkpoint without the run's state. It begins a run, unless one can be joined."""
        if not self._stepper.site.run(self._is_served):
            self._stepper.begin_at(step, batch)
        elif self._stepper.site.is_first_rank:
            logger.warning("The checkpoint has no state of run %r, so this peer takes the run's model", self.run_id)

    def _is_served(self) -> bool:
        """One that began with such a checkpoint is left out: the further of the two leads."""
        if self.dht is None:
            return False
        asking = self.dht._service.submit(lambda kademlia: inquire(kademlia, Inquiry(self.run_id), INQUIRY_SECONDS))
        answers = self._stepper.site.wait(asking)
        served = (each.latest for about in (answers.trainers | answers.seeds).values() for each in about.served)
        return any(each.birth and each.root != IMPORTED for each in served)

    def end(self, *, ends_run: bool) -> None:
        self._finish(ends_run=ends_run)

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

    _end: End  # once it has joined

    def __init__(
        self,
        dht: Network,
        options: Mapping[str, Any],
        *,
        model: torch.nn.Module,
        inner: torch.optim.Optimizer,
        batch_size: int,
        ranks: int,
        order: Sequence[torch.Tensor] | None = None,  # of its parameters, if other peers' optimizers have another
    ) -> None:
        is_site = ranks > 1 or any(map(is_sharded, (*parameters_of(inner), *model.parameters())))
        options = {"batch_size": batch_size, "process_group": dist.group.WORLD if is_site else None, **options}
        self._is_first_rank = options["process_group"] is None or dist.get_rank(options["process_group"]) == 0
        self._batch_size: int = options["batch_size"]
        self.patience: float = options.get("timeout_waiting_for_peers") or WAIT_SECONDS
        self._entry_step = self._rollbacks = 0
        self._shared_rates: SharedRates | None = None
        self._describe: Describe | None = None
        self._described: set[str] | None = None  # the extras that had moved
        self._stepped = self._finished = False
        if earlier := _attached.get(key := (dht, options["run_id"])):
            earlier.close()
        with contextlib.ExitStack() as stack:
            stack.enter_context(logs_above_bars())
            own = None if not self._is_first_rank else stack.enter_context(dht()) if callable(dht) else dht
            if isinstance(own, DHT) and callable(dht) and not own._can_be_found:
                raise ValueError(
                    "this trainer would train alone: its DHT has no initial peer, and no address that another machine "
                    "could know. To join a swarm, set P2PAVG_INITIAL_PEERS and P2PAVG_SWARM_KEY. To start one, listen "
                    "on a fixed port with host_maddrs. To train alone on purpose, pass dht=DHT([])"
                )
            self.optimizer = stack.enter_context(
                _Counter(order, dht=own, model=model, inner_optimizer=inner, **options)
            )
            stack.enter_context(inner.register_step_post_hook(self._on_inner_step))
            self._stack = stack.pop_all()
        _attached[key] = self

    def _on_inner_step(self, inner: torch.optim.Optimizer, *_: object) -> None:
        """A scaler calls a fused optimizer even after an overflow, and tells it of that."""
        self._stepped = not getattr(inner, "found_inf", None)

    def describe_for_readers(self, describe: Describe) -> None:
        """Before `join`. It is called again whenever other extras of the model are in the run's state."""
        self._describe = describe

    def share_rates(self, schedulers: Sequence[Any], *, every_change: bool = False) -> None:
        """Before `join`, for schedulers that follow a metric."""
        self._shared_rates = SharedRates(self.optimizer, schedulers, every_change=every_change)

    def join(self, saved: Mapping[str, Any] | None, step: int, last_step: float) -> int:
        """`saved` is from the checkpoint that the framework resumed at `step`. Return the run's step."""
        self._end = End(self.optimizer, last_step)
        if saved is not None:
            check_version(saved)
            self.optimizer.state_averager.optimizer.load_state_dict(saved["outer"])
        elif step:
            self.optimizer.begin_at(step, self._batch_size)
        self._update_description()
        self.optimizer.load_state_from_peers()
        self._update_description()
        self._end.enter(None if saved is None else saved.get("end", {}))
        if step < self.length:
            self.optimizer.refuse_if_over(self.length, resumed=saved is not None)
        if self._shared_rates:
            self._shared_rates.enter()
        self._entry_step = self.optimizer.global_step if saved is None else saved["entry_step"]
        return self.optimizer.global_step

    @property
    def length(self) -> float:
        """The run's number of steps, for schedules. `join`, `after_step` and `finish` may change it."""
        return self._end.length

    @property
    def last_step(self) -> float:
        """At which to finish: the run's length, or an early stop."""
        return self._end.last_step

    def refuse_other_length(self, what: str) -> NoReturn:
        raise ValueError(
            f"run {self.optimizer.run_id!r} ends at step {self.length}, and {what} was made for a trainer that would "
            f"end at another. Give every peer the same max_steps, here max_steps={self.length}"
        )

    def vote_to_stop(self) -> None:
        """Training has converged. It goes on to `last_step`, where all peers stop."""
        self._end.vote_to_stop()

    def settle_rates(self) -> None:
        """After a scheduler may have followed its metric, and before the next step."""
        if self._shared_rates:
            self._shared_rates.settle()

    def _follow(self) -> None:
        self._end.follow()
        self._update_description()
        if self._shared_rates:
            self._shared_rates.follow()

    def _update_description(self) -> None:
        if self._describe and self._is_first_rank:
            model, moved = self.optimizer._model, self.optimizer._stepper.replica.extras.values
            if moved.keys() != self._described:
                model.pretrained = self._describe(model, [name for name in moved if not name.startswith(COMPANION)])
                self._described = set(moved)

    @property
    def salt(self) -> int:
        """For seeds; 0 for a run's first peer. One that takes over a dead peer's slot doesn't repeat its batches."""
        return self.optimizer.slot + (self._entry_step << 16)

    def after_step(self, loss: float | None, samples: int | None = None) -> int:
        """Call it also when a gradient scaler has skipped the step. Return the run's step."""
        stepped, self._stepped, self._finished = self._stepped, False, False
        if loss is not None and stepped:
            self.optimizer.log_metrics({"loss": loss})
        self.settle_rates()
        self.optimizer.count((samples or self._batch_size) if stepped else 0)
        self._follow()
        return self.optimizer.global_step

    @contextlib.contextmanager
    def interruptible(self, is_asked: Callable[[], bool]) -> Iterator[None]:
        """A wait for other peers ends the block once `is_asked`, which has to become true on every rank."""

        def check() -> None:
            if is_asked():
                raise KeyboardInterrupt

        (on_wait := self.optimizer._stepper.site.crew.on_wait).append(check)
        try:
            yield
        except KeyboardInterrupt:
            if not is_asked():
                raise
        finally:
            on_wait.remove(check)

    def take_rollback(self) -> bool:
        """Whether the run was rolled back since the last call."""
        known, self._rollbacks = self._rollbacks, self.optimizer.rollbacks
        return known != self._rollbacks

    def finish(self, *, again: bool = False, ends_run: bool = True) -> bool:
        """Return False if the run has gone back or been lengthened meanwhile, and so hasn't finished.

        A stop for a time limit or a pre-emption doesn't end the run, so its model isn't called final.
        """
        if again or not self._finished:
            optimizer = self.optimizer
            was_at_end, rollbacks = optimizer.global_step >= self.last_step, optimizer.rollbacks
            optimizer.end(ends_run=ends_run)
            self._follow()
            is_short = was_at_end and optimizer.global_step < self.last_step
            self._finished = optimizer.rollbacks == rollbacks and not is_short
        return self._finished

    @property
    def state_name(self) -> str:
        """Of the run's present state."""
        return self.optimizer._stepper.position.current.head.hex()[:8]

    def take_best(self, own: best.Offer | None, load: Callable[[], object]) -> best.Outcome | None:
        """After `finish`. None if no other peer has finished with this one, and the model is then as it was."""
        return best.agree(self.optimizer, own, load, self.patience)

    def ask_for_restart(self) -> NoReturn:
        raise MatchmakingException(
            f"run {self.optimizer.run_id!r} has gone back or is longer than this trainer's own, and the trainer has no "
            f"data left to make up for that. The run hasn't finished, and is at step {self.optimizer.global_step}. "
            "Start this trainer again without a checkpoint, and it goes on from the run's state"
        )

    def save(self) -> dict[str, Any]:
        outer = self.optimizer.state_averager.optimizer.state_dict()
        return {"version": VERSION, "outer": outer, "entry_step": self._entry_step, "end": self._end.save()}

    def on_close(self, undo: Callable[[], object]) -> None:
        self._stack.callback(undo)

    def close(self) -> None:
        self._stack.close()

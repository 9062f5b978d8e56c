"""Lightning's finetuning callbacks, by the run's passes in place of this peer's own.

So all peers unfreeze at one step, a joiner makes up for the passes that it has missed, and a rollback freezes again.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning

_HOOK = "on_train_epoch_start"


class TrainerView:
    """The trainer, with other values for some attributes. It notes whether any of those is read."""

    def __init__(self, trainer: Trainer, **values: object) -> None:
        self._viewed, self._values, self.was_read = trainer, values, False

    def __getattr__(self, name: str) -> Any:
        self.was_read |= name in self._values
        return self._values[name] if name in self._values else getattr(self._viewed, name)


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: copy.copy(each) if type(each) in (dict, list, set) else each for name, each in attributes.items()}


class Finetuning:
    """Make it before a checkpoint is loaded."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.callbacks = [each for each in trainer.callbacks if isinstance(each, BaseFinetuning)]
        self._first_states = [_copied(vars(each)) for each in self.callbacks]
        self._first_flags: list[tuple[object, str, bool]] = []
        self._first_groups = 0
        self.begun = 0  # the passes that the callbacks have been called for

    def count_groups(self) -> None:
        """Before the callbacks put back those of a checkpoint."""
        self._first_groups = len(self._trainer.optimizers[0].param_groups)

    @contextlib.contextmanager
    def as_at_first(self, begun: int) -> Iterator[None]:
        """A resumed peer has to share the same parameters as a fresh one. Afterwards it has `begun` passes behind it.

        Lightning itself would put their groups back, but leave them frozen.
        """
        module, inner = self._trainer.lightning_module, self._trainer.optimizers[0]
        for name, parts in (("requires_grad", module.parameters()), ("track_running_stats", module.modules())):
            self._first_flags += [(each, name, getattr(each, name)) for each in parts if hasattr(each, name)]
        groups, states = inner.param_groups, [_copied(vars(each)) for each in self.callbacks]
        if self.callbacks:
            inner.param_groups = [dict(each) for each in groups]
        try:
            self.rewind()
            yield
            self.begin_passes(begun)
        finally:
            if self.callbacks:  # a wrapper such as Lookahead may not let them be set
                inner.param_groups = groups
            self._load(states)

    def take_over(self, on_close: Callable[[Callable[[], object]], object]) -> None:
        for each in self.callbacks:
            vars(each)[_HOOK] = lambda *_: None
            on_close(functools.partial(vars(each).pop, _HOOK))

    def _load(self, states: list[dict[str, Any]]) -> None:
        for callback, state in zip(self.callbacks, states, strict=True):
            vars(callback).update(_copied(state))

    def rewind(self) -> None:
        if self.callbacks:
            del self._trainer.optimizers[0].param_groups[self._first_groups :]
            for part, name, flag in self._first_flags:
                setattr(part, name, flag)
            self._load(self._first_states)
        self.begun = 0

    def begin_passes(self, count: int) -> None:
        for number in range(self.begun, count) if self.callbacks else ():
            view = TrainerView(self._trainer, current_epoch=number)
            for each in self.callbacks:
                getattr(type(each), _HOOK)(each, view, self._trainer.lightning_module)
        self.begun = max(self.begun, count)

    def drop_stray_state(self) -> None:
        """An optimizer can't save the state of a parameter that it no longer has."""
        if self.callbacks:
            inner = self._trainer.optimizers[0]
            for each in inner.state.keys() - {each for group in inner.param_groups for each in group["params"]}:
                del inner.state[each]

"""Notices when a checkpoint or a download replaces the settings that this peer gave its outer optimizer."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from p2pavg.net.wire import printable
from p2pavg.optim.replica.optimizer_state import hyperparameters
from p2pavg.optim.replica.outer_rule import RULE
from p2pavg.optim.replica.replica import Replica
from p2pavg.optim.replica.torch_optimizers import given_settings

_Settings = dict[str, Any]  # of one group


class OuterSettings:
    """Both come through the optimizer's `load_state_dict`."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._optimizer = replica, replica.optimizer
        self._names = {*inspect.signature(type(self._optimizer)).parameters, "lr", RULE}  # the rest may be state
        self._own = self._before = self._loaded = self._read()
        self._source: str | None = None  # of settings that are yet to be reported
        self._optimizer.register_load_state_dict_pre_hook(self._before_load, prepend=True)  # before anything changes
        self._optimizer.register_load_state_dict_post_hook(self._after_load)

    def _read(self) -> list[_Settings]:
        return [self._settings(group) for group in self._optimizer.param_groups]

    def _settings(self, group: Mapping[str, Any]) -> _Settings:
        """Without what a scheduler or the default rule has made of them."""
        moving = {"momentum", "betas"} if group.get(RULE) or "max_momentum" in group else set()
        names = self._names - moving
        return {key: _plain(value) for key, value in given_settings(group).items() if key in names}

    def _before_load(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        self._before = self._read()
        for own, theirs in zip(optimizer.param_groups, saved.get("param_groups", ()), strict=False):
            lacking = [key for key in _numbers(own) if key in self._names and key not in theirs]
            if lacking and (strange := [key for key in _numbers(theirs) if key not in (*own, "initial_lr")]):
                raise ValueError(
                    f"this checkpoint's outer optimizer is no {type(optimizer).__name__}: it has {strange[0]!r}, and "
                    f"no {lacking[0]!r}. Pass the outer_optimizer that it was saved with; or to change that, load only "
                    "the model, under a new run_id"
                )

    def _after_load(self, optimizer: torch.optim.Optimizer) -> None:
        if (loaded := self._read()) != self._before:
            self._loaded, self._source = loaded, "the other peers" if self._replica.in_transit else "its checkpoint"

    def take_warning(self) -> str | None:
        """To be asked after a step, since until then the trainer may set them itself."""
        source, self._source = self._source, None
        if source is None or self._read() != self._loaded:
            return None
        for index, (own, theirs) in enumerate(zip(self._own, self._loaded, strict=True)):
            if lost := {key: value for key, value in own.items() if theirs.get(key) != value}:
                taken = {key: value for key, value in theirs.items() if own.get(key) != value}
                if "lr" in lost and "initial_lr" in self._optimizer.param_groups[index]:
                    lost["initial_lr"] = lost["lr"]
                whose = "default outer optimizer" if own[RULE] else "outer_optimizer"
                return (
                    f"this peer has taken {_arguments(taken)} from {source}, in place of the settings of its {whose}. "
                    "To change the run's, resume every peer, and on each call optimizer.state_averager.optimizer."
                    f"param_groups[{index}].update({_arguments(lost)}) before the first step"
                )
        return None


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, tuple | list) else value


def _numbers(group: Mapping[str, Any]) -> list[str]:
    """Releases of torch differ in their switches, so only these tell one kind of optimizer from another."""
    return [key for key, value in hyperparameters(group).items() if not isinstance(value, bool | str | None)]


def _arguments(settings: _Settings) -> str:
    return printable(", ".join(f"{key}={value!r}" for key, value in sorted(settings.items())))

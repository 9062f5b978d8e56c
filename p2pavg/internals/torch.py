"""How a GradScaler and a scheduler treat an optimizer, what a module saves, who has written a tensor, and timeouts."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from p2pavg.internals import check_parts

RELEASES = ">=2.9.1,<2.15"
# Under these attributes torch.compile, activation checkpointing and FSDP1 keep the module that they wrap.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class ScaledOptimizer(torch.optim.Optimizer):
    """A wrapper that a GradScaler steps after an overflow too, so that the step counts towards the epoch."""

    _scaler: Any = None  # the one that last asked about this optimizer

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Yes to a GradScaler, and no to Lightning, which would refuse to clip the gradients.

        Only the caller's frame tells them apart, or says which scaler it is: torch warns of a `grad_scaler` parameter.
        Without the scaler, gradients that were unscaled through the inner optimizer would be unscaled twice.
        """
        caller = sys._getframe(1).f_locals.get("self")
        if is_scaler := hasattr(type(caller), "unscale_"):
            self._scaler = caller
        return is_scaler


def unscale(wrapper: ScaledOptimizer, inner: torch.optim.Optimizer, members: Sequence[Any], scaler: Any) -> bool:
    """Unscale the gradients unless the trainer has, through any of the optimizers. Return False if they overflowed.

    `members` are those that `inner` consists of, or else itself.
    """
    through_wrapper = hasattr(wrapper, "found_inf")  # the call came from `scaler.step(wrapper)`
    scaler = wrapper._scaler if through_wrapper else scaler
    if not through_wrapper and (scaler is None or not scaler.is_enabled()):
        return True
    scaled = [] if _overflows(scaler, inner) else [each for each in members if not _overflows(scaler, each)]
    if through_wrapper and (scale := vars(wrapper)["grad_scale"]) is not None:
        factor = 1 / float(scale)  # on the host, since not every device has float64
        for group in (group for each in scaled for group in each.param_groups):
            for gradient in (each.grad for each in group["params"] if each.grad is not None):
                gradient.mul_(factor)
    elif not _overflows(scaler, wrapper):
        for each in scaled:
            scaler.unscale_(each)
    return not any(flag for each in {wrapper, inner, *members} for flag in _overflows(scaler, each))


def _overflows(scaler: Any, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """For each device, whether its gradients overflowed. It is empty until the scaler has looked at them."""
    states = getattr(scaler, "_per_optimizer_states", {})
    return list(states[id(optimizer)]["found_inf_per_device"].values()) if id(optimizer) in states else []


def has_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    """Whether one has wrapped its `step`. All that the wrapper does is `note_step`."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Keeps its schedulers from warning that they are stepped before it is."""
    vars(optimizer)["_opt_called"] = True


def step_between_hooks(optimizer: torch.optim.Optimizer, step: Callable[[torch.optim.Optimizer], None]) -> None:
    torch.optim.Optimizer.profile_hook_step(step)(optimizer)


def save_between_hooks(optimizer: torch.optim.Optimizer, save: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    for before in optimizer._optimizer_state_dict_pre_hooks.values():
        before(optimizer)
    saved = save()
    for after in optimizer._optimizer_state_dict_post_hooks.values():
        saved = after(optimizer, saved) or saved
    return saved


def load_between_hooks(
    optimizer: torch.optim.Optimizer, load: Callable[[dict[str, Any]], None], saved: dict[str, Any]
) -> None:
    saved = dict(saved)
    for before in optimizer._optimizer_load_state_dict_pre_hooks.values():
        saved = before(optimizer, saved) or saved
    load(saved)
    for after in optimizer._optimizer_load_state_dict_post_hooks.values():
        after(optimizer)


def is_hook(name: str) -> bool:
    """Whether an attribute is what others have hung on an optimizer or a module, through torch or p2pavg."""
    return name.endswith("_hooks") or name.startswith("_p2pavg")


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def takes_state_hooks(optimizer: object) -> bool:
    """A wrapper that skips torch's constructor doesn't."""
    return hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks")


def saved_buffers(module: torch.nn.Module) -> list[str]:
    """Its own, even those that are None for now. `state_dict` would run hooks, which under FSDP are collectives."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def is_pretrained(parameter: torch.Tensor) -> bool:
    """Whether Transformers has loaded it from a file. Without this mark a reader only gets less."""
    return "_is_hf_initialized" in vars(parameter)


def is_fsdp1(parameter: torch.Tensor) -> bool:
    return bool(vars(parameter).keys() & {"_is_flat_param", "_fsdp_flattened"})


def timeout_of(group: Any) -> float:
    """A process group's, in seconds. Backends from outside torch may not say."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return float(getattr(options, "_timeout", torch.distributed.default_pg_timeout).total_seconds())


def count_writes(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


class _Probe(ScaledOptimizer):
    """It skips torch's constructor, so its steps don't reach the program's global hooks."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self.param_groups, self.inner = groups, self

    def step(self, closure: object = None) -> Any:
        return unscale(self, self.inner, [self.inner], None)


def _unscales_once() -> bool:
    parameter, scaler = torch.ones((), dtype=torch.float32, device="cpu"), torch.amp.GradScaler("cpu", init_scale=4)
    parameter.grad, probe = scaler.scale(parameter), _Probe([{"params": [parameter]}])
    probe.inner = _Probe(probe.param_groups)
    scaler.unscale_(probe.inner)
    return bool(scaler.step(probe) and parameter.grad == 1)


def _sees_steps() -> bool:
    torch.optim.lr_scheduler.StepLR(probe := _Probe([{"params": [], "lr": 1.0}]), 1)
    return has_scheduler(probe) and probe.step() and vars(probe)["_opt_called"] is True


def _runs_state_hooks() -> bool:
    probe = torch.optim.Optimizer([torch.zeros(1, device="cpu")], {})
    probe.register_state_dict_post_hook(lambda *_: {"saved": True})
    probe.register_load_state_dict_pre_hook(lambda _, saved: saved | {"loaded": True})
    load_between_hooks(probe, (loaded := dict[str, Any]()).update, save_between_hooks(probe, dict))
    return takes_state_hooks(probe) and not has_step_hooks(probe) and len(loaded) == 2


def _has_backends() -> bool:
    kind = getattr(torch.distributed, "ProcessGroup", None) if torch.distributed.is_available() else None
    return kind is None or (hasattr(kind, "_get_backend") and hasattr(kind, "_device_types"))


@functools.cache
@torch.inference_mode(False)
def check() -> None:
    parts = {
        "GradScaler._per_optimizer_states and _step_supports_amp_scaling": _unscales_once,
        "LRScheduler's _wrapped_by_lr_sched and _opt_called": _sees_steps,
        "Optimizer.profile_hook_step": lambda: torch.optim.Optimizer.profile_hook_step,
        "Optimizer's state_dict hooks": _runs_state_hooks,
        "Module._buffers": lambda: "running_mean" in saved_buffers(torch.nn.BatchNorm1d(1, device="cpu")),
        "ProcessGroup._get_backend and _device_types": _has_backends,
        "Tensor._version": lambda: count_writes(torch.zeros(1, device="cpu").add_(1)) == 1,
    }
    check_parts("torch", torch.__version__, RELEASES, parts)

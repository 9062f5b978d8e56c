"""Puts a peer's position into an optimizer's own `state_dict`, since trainers save that optimizer directly.

`param_groups[0]["p2pavg"]` is a record of plain values. The key `"p2pavg_tensors"` has what the model's own checkpoint
lacks: the shared parameters where they are copies, or else the gradients accumulated so far. `"p2pavg_launched"` has
the fragment that is in flight, as it left the model.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from p2pavg.net import wire
from p2pavg.optim.checkpoint.formats import SavedPosition
from p2pavg.optim.checkpoint.packing import OUTER
from p2pavg.optim.engine.stepper import Resumed, Stepper
from p2pavg.optim.replica import optimizer_state
from p2pavg.optim.replica.optimizer_state import KEY
from p2pavg.optim.replica.outer_rule import RULE
from p2pavg.optim.replica.replica import OuterReplica
from p2pavg.optim.replica.shared_state import check_shapes
from p2pavg.optim.replica.torch_optimizers import describe_groups
from p2pavg.optim.site import tensors
from p2pavg.optim.site.site import local_part
from p2pavg.run.position import Position

logger = logging.getLogger(__name__)

TENSORS = "p2pavg_tensors"
LAUNCHED = "p2pavg_launched"
_HOOKS = "_p2pavg_hooks"


class _Loading(NamedTuple):
    record: SavedPosition
    position: Position
    tensors: Sequence[torch.Tensor] | None = None
    launched: Sequence[torch.Tensor] | None = None
    saved: dict[str, Any] | None = None  # what torch is given


class Checkpoints:
    """`batch` is this peer's usual batch size, for checkpoints that don't count their steps."""

    def __init__(self, optimizer: torch.optim.Optimizer, stepper: Stepper, run_id: str, batch: int) -> None:
        self._stepper, self._replica, self._cadence, self._batch = stepper, stepper.replica, stepper.cadence, batch
        self._is_first_rank, self._run_id = stepper.site.is_first_rank, run_id
        self._loading: _Loading | None = None
        self._loaded = SavedPosition()
        if KEY in optimizer.param_groups[0]:  # it was loaded before it was handed to us
            record = SavedPosition.read(optimizer.param_groups[0].pop(KEY), {}, self._cadence, batch)
            self._restore(_Loading(record, record.position(self._cadence, run_id)))
        # They outlive a shutdown, so that a finished run can be saved, but not a later run around the same optimizer.
        for hook in vars(optimizer).get(_HOOKS, ()):
            hook.remove()
        vars(optimizer)[_HOOKS] = [
            optimizer.register_state_dict_pre_hook(lambda _: self._replica.settle()),
            optimizer.register_state_dict_post_hook(self._on_save),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load),
        ]

    def _describe_layout(self) -> str:
        own = map(local_part, self._stepper.site.parameters)
        return xxhash.xxh3_64_hexdigest(repr([(tuple(each.shape), each.dtype) for each in own]).encode())

    def _describe_model(self) -> tuple[str, str]:
        """This rank's own parameters, with no collective."""
        return self._describe_layout(), tensors.fingerprint(map(local_part, self._stepper.site.parameters)).hex()

    def _is_model_loaded(self) -> bool | None:
        """None if that can't be told, as when the model has been cast or sharded anew."""
        layout, values = self._describe_model()
        return values == self._loaded.model_values if layout == self._loaded.model_layout else None

    def _on_save(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        replica, position = self._replica, self._stepper.position
        with replica.lock:
            if replica.in_transit:
                return
        record = SavedPosition.of(position, self._cadence, self._run_id)
        record.first_rank, record.frozen = self._is_first_rank, self._stepper.site.model.required_digest.hex()
        unread = self._loaded.model_layout, self._loaded.model_values
        record.model_layout, record.model_values = self._describe_model() if self._stepper.begun else unread
        # Once a round has begun, the accumulated gradients may have become its mean.
        if self._is_first_rank and (
            replica.position if replica.has_copies else position.unsent.samples and not position.launched
        ):
            saved[TENSORS] = [tensor.detach() for tensor in replica.own_tensors]
            record.has_tensors, record.unused = True, tuple(sorted(replica.unused))
        record.signs, record.default_rule = replica.signs.memory, saved["param_groups"][0].get(RULE, False)
        for group in saved["param_groups"]:
            group.pop(RULE, None)
        saved["param_groups"][0][KEY] = record.plain()
        if self._is_first_rank and record.launched and isinstance(replica, OuterReplica):
            saved[LAUNCHED] = replica.copy_launched(record.fragment)

    def _before_load(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
        """All is checked before anything changes."""
        with self._replica.lock:
            if self._replica.in_transit:
                return None
        if missing := [key for key in ("state", "param_groups") if key not in saved]:
            raise ValueError(f"this is not a torch optimizer's state_dict: it has no {missing[0]!r}")
        if OUTER in saved:
            raise ValueError("this is not a torch optimizer's state_dict, but a whole DiLoCoOptimizer's")
        groups, state = [dict(group) for group in saved["param_groups"]], dict(saved["state"])
        record = SavedPosition.read(groups[0].pop(KEY, None), state, self._cadence, self._batch)
        if group_sizes(groups) != group_sizes(optimizer.param_groups):
            raise ValueError("this checkpoint has other parameter groups, or another number of parameters")
        if RULE in optimizer.param_groups[0]:
            groups = [group | {RULE: record.default_rule} for group in groups]
            theirs = describe_groups("", groups)
            if record.head == record.root and theirs != describe_groups("", optimizer.param_groups):
                # Before its first round a fresh peer has the same head, and would download no settings.
                record.head = tensors.root_digest((), wire.encode((record.head, theirs))).hex()
        # A site's other ranks hold no outer state, and may be given the first one's checkpoint all the same.
        plain = {key: value for key, value in saved.items() if key not in (TENSORS, LAUNCHED)}
        plain |= {"state": state if self._is_first_rank else {}, "param_groups": groups}
        loading = _Loading(record, record.position(self._cadence, self._run_id), saved=plain)
        if self._is_first_rank:
            loading = loading._replace(tensors=saved.get(TENSORS), launched=saved.get(LAUNCHED))
            self._check(loading, state if optimizer is self._replica.optimizer else {})
        self._loading = loading
        self._stepper.before_load()
        return plain

    def _check(self, loading: _Loading, shared_state: dict[Any, Any]) -> None:
        if not loading.record.first_rank:
            raise ValueError("this checkpoint is from a site's later rank, which has no outer state; load the first's")
        if loading.tensors is not None:
            check_shapes("this checkpoint", loading.tensors, self._replica.own_tensors)
        if loading.launched is not None and loading.position.launched:
            own = self._replica.buffers[loading.record.fragment]
            check_shapes("this checkpoint's fragment in flight", loading.launched, own)
        parameters = loading.tensors if self._replica.has_copies else None
        for what, values in (("parameters have", parameters), ("optimizer state has", shared_state)):
            if not tensors.are_finite(tensors.tensors_in(values)):
                raise ValueError(
                    f"this checkpoint's shared {what} a NaN or an infinity, which would spread to every peer. Resume "
                    "from an earlier one, or start without one and take the state of the others"
                )

    def _after_load(self, optimizer: torch.optim.Optimizer) -> None:
        if loading := self._loading:
            self._loading = None
            with self._replica.lock:  # so that nobody downloads the state in between
                self._restore(loading)
                self.undo_casts(optimizer, loading.saved)

    def undo_casts(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any] | None) -> None:
        """If the model has been cast since the checkpoint that was just loaded, torch was right to cast the state."""
        if saved and self._loaded.model_layout == self._describe_layout():
            optimizer_state.undo_casts(optimizer, saved)

    def _restore(self, loading: _Loading) -> None:
        replica, position, self._loaded = self._replica, loading.position, loading.record
        replica.restore_unused(loading.record.unused)
        replica.signs.memory = loading.record.signs
        lacks_tensors = self._is_first_rank and loading.tensors is None  # the later ranks never have any
        if lacks_tensors and loading.record.has_tensors and not loading.record.at_rest:
            logger.warning(
                "This checkpoint is from mid-epoch and has lost its %r, so %d samples count for nothing. Only "
                "state_dict() and load_state_dict() keep those, and not torch's get_state_dict",
                TENSORS,
                position.unsent.samples,
            )
        for own, saved in zip(replica.own_tensors, loading.tensors or (), strict=False):
            own.detach().copy_(saved)
        if lacks_tensors:
            position = position.cleaned()
        elif position.launched and loading.launched is not None and isinstance(replica, OuterReplica):
            replica.restore_launched(loading.record.fragment, loading.launched)
        else:
            position = dataclasses.replace(position, launched=None)
        has_shared = loading.tensors is not None and position.lineage is not None and replica.has_copies
        resumed = Resumed(self._is_model_loaded, bytes.fromhex(loading.record.frozen), loading.record.first_rank)
        self._stepper.after_load(position, resumed, has_shared=has_shared)


def group_sizes(groups: Sequence[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]

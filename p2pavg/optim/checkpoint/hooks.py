"""Puts a peer's position into an optimizer's own `state_dict`, since trainers save that optimizer directly.

`param_groups[0]["p2pavg"]` is a record of plain values. Beside it are the tensors that the model's checkpoint lacks:

    p2pavg_tensors    the shared parameters where they are copies, or else the gradients accumulated so far
    p2pavg_launched   the fragment that is in flight, as it left the model
    p2pavg_extras     the run's values of the extras that have moved, and those in flight
    p2pavg_shards     on a sharded site, in place of the first two: see `shards.py`

`torch.distributed.checkpoint` keeps no such key of the model's own optimizer, so there they go inside the record's
`version`, which it stores as one item.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from p2pavg.net import wire
from p2pavg.optim.checkpoint.formats import SavedPosition
from p2pavg.optim.checkpoint.packing import OUTER
from p2pavg.optim.checkpoint.shards import SHARDS, Shards, put_together
from p2pavg.optim.engine.stepper import Resumed, Stepper
from p2pavg.optim.replica import optimizer_state
from p2pavg.optim.replica.combined import group_sizes
from p2pavg.optim.replica.extras import Saved
from p2pavg.optim.replica.optimizer_state import KEY
from p2pavg.optim.replica.outer import OuterReplica
from p2pavg.optim.replica.outer_rule import RULE
from p2pavg.optim.replica.shared_state import check_shapes
from p2pavg.optim.replica.torch_optimizers import describe_groups, has_modes, is_evaluating
from p2pavg.optim.sharded.replica import Loaded, ShardedReplica
from p2pavg.optim.site import tensors
from p2pavg.optim.site.tensors import local_part
from p2pavg.run.position import Position

logger = logging.getLogger(__name__)

TENSORS = "p2pavg_tensors"
LAUNCHED = "p2pavg_launched"
EXTRAS = "p2pavg_extras"
_HELD = (TENSORS, LAUNCHED, EXTRAS, SHARDS)
_HOOKS = "_p2pavg_hooks"


class _Loading(NamedTuple):
    record: SavedPosition
    position: Position
    tensors: Sequence[torch.Tensor] | None = None
    launched: Sequence[torch.Tensor] | None = None
    saved: dict[str, Any] | None = None  # what torch is given
    extras: Any = ({}, {})
    shards: Loaded | None = None


def _take_held(record: Any, saved: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The record without its tensors, and those, wherever they were kept."""
    match record:
        case {"version": [number, dict(later)]}:
            record = {**record, "version": (number, {key: each for key, each in later.items() if key not in _HELD})}
            saved = {**saved, **later}
    return record, {key: saved[key] for key in _HELD if key in saved}


class Checkpoints:
    """`batch` is this peer's usual batch size, for checkpoints that don't count their steps."""

    def __init__(self, optimizer: torch.optim.Optimizer, stepper: Stepper, run_id: str, batch: int) -> None:
        self._stepper, self._replica, self._cadence, self._batch = stepper, stepper.replica, stepper.cadence, batch
        self._is_first_rank, self._run_id = stepper.site.is_first_rank, run_id
        self._loading: _Loading | None = None
        self.shards = Shards(self._replica) if isinstance(self._replica, ShardedReplica) else None
        self._loaded, self._was_loaded = SavedPosition(), False
        if KEY in optimizer.param_groups[0]:  # it was loaded before it was handed to us
            fields, held = _take_held(optimizer.param_groups[0].pop(KEY), {})
            record = SavedPosition.read(fields, {}, self._cadence, batch)
            self._restore(self._with_tensors(_Loading(record, record.position(self._cadence, run_id)), held))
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
        """None if that can't be told, as when the model has been cast or sharded anew, or a mode has changed it."""
        layout, values = self._describe_model()
        if layout != self._loaded.model_layout:
            return None
        if self._was_loaded or values == self._loaded.model_values:
            return True
        return None if has_modes(self._stepper.inner) and not is_evaluating(self._stepper.inner) else False

    def before_mode_change(self) -> None:
        """A schedule-free optimizer is saved in its mode for evaluation, and leaving that changes the model."""
        self._was_loaded = not self._stepper.begun and bool(self._is_model_loaded())

    def _on_save(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        replica, position = self._replica, self._stepper.position
        with replica.lock:
            if replica.in_transit:
                return
        record = SavedPosition.of(position, self._cadence, self._run_id)
        extras, held = replica.extras.save(), dict[str, Any]()
        record.first_rank, record.frozen = self._is_first_rank, extras.frozen.hex()
        record.origin, record.changed = extras.origin, extras.changed
        is_own = self._is_first_rank or not self._loaded.first_rank
        unread = (self._loaded.model_layout, self._loaded.model_values) if is_own else ("", "")
        record.model_layout, record.model_values = self._describe_model() if self._stepper.begun else unread
        if self.shards:
            own, _, _, flying = self.shards.save(saved, record) or ((), {}, 0, ())
        else:
            own, flying = self._own_tensors(record) if self._is_first_rank else ((), ())
        if own:
            held[TENSORS] = list(own)
            record.has_tensors, record.unused = True, tuple(sorted(replica.unused))
        if flying:
            held[LAUNCHED] = list(flying)
        record.signs, record.default_rule = replica.signs.memory, saved["param_groups"][0].get(RULE, False)
        for group in saved["param_groups"]:
            group.pop(RULE, None)
        launched = extras.launched if record.launched else {}
        if self._is_first_rank and (extras.values or launched):
            held[EXTRAS] = dict(extras.values), dict(launched)
        saved["param_groups"][0][KEY] = plain = record.plain()
        (plain["version"][1] if optimizer is self._stepper.inner else saved).update(held)

    def _own_tensors(self, record: SavedPosition) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
        """And the fragment in flight. Once a round has begun, the accumulated gradients may have become its mean."""
        replica, position = self._replica, self._stepper.position
        has_own = replica.position if replica.has_copies else position.unsent.samples and not position.launched
        flying = replica.copy_launched(record.fragment) if record.launched and isinstance(replica, OuterReplica) else ()
        return [tensor.detach() for tensor in replica.own_tensors] if has_own else (), flying

    def _before_load(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
        """All is checked before anything changes."""
        with self._replica.lock:
            if self._replica.in_transit:
                return None
        saved = self._complete(saved)
        if missing := [key for key in ("state", "param_groups") if key not in saved]:
            raise ValueError(f"this is not a torch optimizer's state_dict: it has no {missing[0]!r}")
        if OUTER in saved:
            raise ValueError("this is not a torch optimizer's state_dict, but a whole DiLoCoOptimizer's")
        groups, state = [dict(group) for group in saved["param_groups"]], dict(saved["state"])
        fields, held = _take_held(groups[0].pop(KEY, None), saved)
        record = SavedPosition.read(fields, state, self._cadence, self._batch)
        if group_sizes(groups) != group_sizes(optimizer.param_groups):
            raise ValueError("this checkpoint has other parameter groups, or another number of parameters")
        own, state = self._take_shards(held, saved | {"state": state}, record)
        if RULE in optimizer.param_groups[0]:
            groups = [group | {RULE: record.default_rule} for group in groups]
            theirs = describe_groups("", groups)
            if record.head == record.root and theirs != describe_groups("", optimizer.param_groups):
                # Before its first round a fresh peer has the same head, and would download no settings.
                record.head = tensors.root_digest((), wire.encode((record.head, theirs))).hex()
        # A site's other ranks hold no outer state, and may be given the first one's checkpoint all the same.
        plain = {key: value for key, value in saved.items() if key not in _HELD}
        plain |= {"state": state if self._is_first_rank else {}, "param_groups": groups}
        loading = self._with_tensors(_Loading(record, record.position(self._cadence, self._run_id), saved=plain), held)
        if self._is_first_rank:
            self._check(record, optimizer, plain)
        if self.shards:
            whole = loading.tensors or (), (loading.position.launched and loading.launched) or ()
            loading = loading._replace(shards=own or self.shards.read_whole(plain, record.fragment, *whole))
            plain["state"] = {}  # until all ranks have compared theirs
        self._loading = loading
        self._stepper.before_load()
        return plain

    def _complete(self, saved: dict[str, Any]) -> dict[str, Any]:
        """A distributed checkpoint has only the first rank's record, so a later one waits until that is loaded."""
        crew = self._stepper.site.crew
        crew.announce({key: saved.get(key) for key in ("state", "param_groups")} if SHARDS in saved else None)
        return (crew.hear() or {}) | saved if saved.keys() == {SHARDS} and not self._is_first_rank else saved

    def _take_shards(
        self, held: dict[str, Any], saved: Mapping[str, Any], record: SavedPosition
    ) -> tuple[Loaded | None, dict[Any, Any]]:
        """This rank's own part and the state. Without sharding, that and what `held` gets are whole."""
        if (shards := held.pop(SHARDS, None)) is None:
            return None, saved["state"]
        if not record.has_tensors and record.root is None:  # a new optimizer's
            return None, {}
        if self.shards:
            return self.shards.read_own(shards, saved, record), saved["state"]
        if not self._is_first_rank:
            return None, {}
        state, held[TENSORS], launched = put_together(self._replica, shards, saved, record)
        held |= {LAUNCHED: launched} if launched else {}
        return None, state

    def _with_tensors(self, loading: _Loading, held: Mapping[str, Any]) -> _Loading:
        """Raises ValueError."""
        if not self._is_first_rank:
            return loading
        own, launched, extras = held.get(TENSORS), held.get(LAUNCHED), held.get(EXTRAS, ({}, {}))
        if own is not None:
            check_shapes("this checkpoint", own, self._replica.forms)
            _check_finite("parameters have", own if self._replica.has_copies else None)
        if launched is not None and loading.position.launched:
            buffers = self._replica.forms_in(loading.record.fragment)
            check_shapes("this checkpoint's fragment in flight", launched, buffers)
        if not (isinstance(extras, list | tuple) and len(extras) == 2 and all(map(_are_named_tensors, extras))):
            raise ValueError(f"this checkpoint's {EXTRAS!r} is damaged")
        for name, (_, _, ours) in self._stepper.site.model.extras.items():
            if ours is not None and (shape := extras[0].get(name, ours).shape) != ours.shape:
                raise ValueError(f"{name} is {list(shape)} in this checkpoint but {list(ours.shape)} in the model")
        extras = [{name: each.to("cpu", copy=True).contiguous() for name, each in part.items()} for part in extras]
        return loading._replace(tensors=own, launched=launched, extras=extras)

    def _check(self, record: SavedPosition, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        if not record.first_rank:
            raise ValueError("this checkpoint is from a site's later rank, which has no outer state; load the first's")
        if optimizer is self._replica.optimizer:
            owners = optimizer_state.owners_of(optimizer, saved["param_groups"])
            if self.shards:
                forms = dict(zip(map(id, self._replica.shared), self._replica.forms, strict=True))
                owners = {key: forms[id(each)] for key, each in owners.items()}
            try:
                optimizer_state.check_state(optimizer, saved["state"], owners)
            except ValueError as error:
                raise ValueError(f"this checkpoint is of another model: {error}") from None
            _check_finite("optimizer state has", saved["state"])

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
        self._was_loaded = False
        replica.restore_unused(loading.record.unused)
        replica.signs.memory = loading.record.signs
        has_rows = loading.shards is not None and loading.shards.mark is not None
        lacks_tensors = self._is_first_rank and loading.tensors is None and not has_rows  # later ranks never have any
        if lacks_tensors and loading.record.has_tensors and not loading.record.at_rest:
            logger.warning(
                "This checkpoint is from mid-epoch and has lost its %r, so %d samples count for nothing",
                TENSORS,
                position.unsent.samples,
            )
        if lacks_tensors:
            position = position.cleaned()
        elif not (has_rows or (loading.launched is not None and replica.has_copies)):
            position = dataclasses.replace(position, launched=None)
        has_shared = loading.tensors is not None and position.lineage is not None and replica.has_copies
        if isinstance(replica, ShardedReplica):
            replica.loaded, has_shared = loading.shards, False
        else:
            for own, saved in zip(replica.own_tensors, loading.tensors or (), strict=False):
                own.detach().copy_(saved)
            if position.launched and loading.launched and isinstance(replica, OuterReplica):
                replica.restore_launched(loading.record.fragment, loading.launched)
        record = loading.record
        extras = Saved(record.origin, bytes.fromhex(record.frozen), record.changed, *loading.extras)
        resumed = Resumed(self._is_model_loaded, extras, record.first_rank)
        self._stepper.after_load(position, resumed, has_shared=has_shared)


def _are_named_tensors(part: object) -> bool:
    return isinstance(part, dict) and all(isinstance(each, torch.Tensor) for each in part.values())


def _check_finite(what: str, values: object) -> None:
    if not tensors.are_finite(tensors.tensors_in(values)):
        raise ValueError(
            f"this checkpoint's shared {what} a NaN or an infinity, which would spread to every peer. Resume from an "
            "earlier one, or start without one and take the state of the others"
        )

"""Puts a peer's standing into an optimizer's own `state_dict`, since trainers save that optimizer directly.

`param_groups[0]["p2pavg"]` is a record of plain values. The key `"p2pavg_tensors"` has what the model's own
checkpoint lacks: the shared parameters where they are copies, or else the gradients accumulated so far.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import msgspec
import torch

from p2pavg.matchmaking.lineage import Lineage
from p2pavg.net.wire import Count
from p2pavg.optim.ledger import Ledger
from p2pavg.optim.replica import Replica

RECORD = "p2pavg"
TENSORS = "p2pavg_tensors"
VERSION = 1
IMPORTED = b"imported"  # the root of all runs that come from another library's checkpoint
DOWNLOADED = object()  # in place of a record: the library is loading a peer's state, and keeps the ledger itself


class _Record(msgspec.Struct):
    version: int = VERSION
    root: str | None = None  # in hex; None before the first step
    head: str = ""
    epoch: Count = 0
    samples: Count = 0
    shared_samples: Count = 0
    epoch_steps: Count = 0
    epoch_samples: Count = 0
    joining: bool = False
    first_rank: bool = True

    def lineage(self) -> Lineage | None:
        if self.root is None:
            return None
        born = 0.0 if self.epoch else time.time()
        root, head = bytes.fromhex(self.root), bytes.fromhex(self.head)
        return msgspec.convert((root, head, self.epoch, self.samples, self.shared_samples, born), Lineage)


def _read_record(saved: object, state: dict[Any, Any]) -> _Record:
    """A checkpoint of plain torch, Hivemind or OpenDiLoCo has no record, and still counts as work."""
    if saved is None:
        epoch = state.pop("local_epoch", 0)
        work = max(epoch, 1)
        saved = (
            {"root": IMPORTED.hex(), "epoch": epoch, "samples": work, "shared_samples": work} if epoch or state else {}
        )
    elif not isinstance(saved, dict) or saved.get("version") != VERSION:
        raise ValueError(f"this checkpoint is not in p2pavg's format {VERSION}; a later p2pavg may have written it")
    try:
        (record := msgspec.convert(saved, _Record)).lineage()
    except ValueError as error:
        raise ValueError(f"this checkpoint's {RECORD!r} record is damaged: {error}") from None
    return record


class Checkpoints:
    """`exclusive` keeps state downloads out, and tells the others of what has changed."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        replica: Replica,
        ledger: Ledger,
        exclusive: Callable[[], AbstractContextManager[object]],
        *,
        leads: bool,
    ) -> None:
        self._replica, self._ledger, self._exclusive, self._leads = replica, ledger, exclusive, leads
        self._loading: tuple[_Record, Sequence[torch.Tensor] | None] | None = None
        if RECORD in optimizer.param_groups[0]:  # it was loaded before it was handed to us
            self._restore(_read_record(optimizer.param_groups[0].pop(RECORD), {}), None)
        optimizer.register_state_dict_post_hook(self._on_save)
        optimizer.register_load_state_dict_pre_hook(self._before_load)
        optimizer.register_load_state_dict_post_hook(self._after_load)

    @property
    def _tensors(self) -> Sequence[torch.Tensor]:
        return self._replica.shared if self._replica.has_copies else self._replica.buffers

    def _on_save(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        ledger, record = self._ledger, _Record()
        if own := ledger.lineage:
            chain = (own.root.hex(), own.head.hex(), own.epoch, own.samples, own.shared_samples)
            record = _Record(VERSION, *chain, ledger.step, ledger.samples, ledger.joining)
        record.first_rank = self._leads
        saved["param_groups"][0][RECORD] = msgspec.structs.asdict(record)
        if self._leads and (ledger.visible if self._replica.has_copies else ledger.samples):
            saved[TENSORS] = [tensor.detach() for tensor in self._tensors]

    def _before_load(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """All is checked before anything changes."""
        if missing := [key for key in ("state", "param_groups") if key not in saved]:
            raise ValueError(f"this is not a torch optimizer's state_dict: it has no {missing[0]!r}")
        groups, state = [dict(group) for group in saved["param_groups"]], dict(saved["state"])
        if (marker := groups[0].pop(RECORD, None)) is not DOWNLOADED:
            record, tensors = _read_record(marker, state), saved.get(TENSORS) if self._leads else None
            if group_sizes(groups) != group_sizes(optimizer.param_groups):
                raise ValueError("this checkpoint has other parameter groups, or another number of parameters")
            if self._leads and not record.first_rank:
                raise ValueError(
                    "this checkpoint is from a site's later rank, which has no outer state; load the first's"
                )
            if tensors is not None:
                check_shapes("this checkpoint", tensors, self._tensors)
            self._loading = record, tensors
            with self._exclusive():
                self._ledger.visible = self._ledger.checked = False
        # A site's other ranks hold no outer state, and may be given the first one's checkpoint all the same.
        return {"state": state if self._leads else {}, "param_groups": groups}

    def _after_load(self, optimizer: torch.optim.Optimizer) -> None:
        if loading := self._loading:
            self._loading = None
            with self._exclusive():
                self._restore(*loading)

    def _restore(self, record: _Record, tensors: Sequence[torch.Tensor] | None) -> None:
        ledger = self._ledger
        if tensors is not None:
            for own, saved in zip(self._tensors, tensors, strict=True):
                own.detach().copy_(saved)
        ledger.lineage, ledger.step, ledger.joining = record.lineage(), record.epoch_steps, record.joining
        ledger.samples = 0 if tensors is None else record.epoch_samples
        ledger.visible = tensors is not None and ledger.lineage is not None and self._replica.has_copies


def group_sizes(groups: Sequence[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def check_shapes(what: str, given: Sequence[torch.Tensor], own: Sequence[torch.Tensor]) -> None:
    if len(given) != len(own):
        raise ValueError(f"{what} has {len(given)} trainable parameters, and the model has {len(own)}")
    for index, (theirs, ours) in enumerate(zip(given, own, strict=True)):
        if theirs.shape != ours.shape:
            raise ValueError(f"parameter {index} is {list(theirs.shape)} in {what} but {list(ours.shape)} in the model")

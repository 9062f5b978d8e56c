"""The versions of a checkpoint's record, a peer's position as plain values. It reads 1 to 3, and writes 3.

`torch.distributed.checkpoint` stores a record key by key, and refuses a checkpoint that lacks a key of the record which
it loads into. So format 3 has the keys of format 2, and keeps its own with its number, in the one item `version`.
"""

from __future__ import annotations

import dataclasses
import time
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from p2pavg.errors import ProtocolError
from p2pavg.net.wire import Count
from p2pavg.optim.replica.optimizer_state import KEY
from p2pavg.optim.replica.signs import Memory
from p2pavg.run.ledger import Ledger
from p2pavg.run.lineage import HASH_BYTES, IMPORTED, Lineage, Tally
from p2pavg.run.messages import Norms, Step
from p2pavg.run.origin import Origin
from p2pavg.run.position import Cadence, Position

VERSION = 3
_WITH_THE_VERSION = (
    "default_rule",
    "signs",
    "run_id",
    "birth",
    "forked",
    "generation",
    "ledger",
    "order",
    "origin",
    "changed",
    "rows_fragments",
)


class SavedPosition(msgspec.Struct):
    """Its fields' names are the format."""

    version: int = VERSION
    root: str | None = None  # in hex; None before the first step
    head: str = ""
    epoch: Count = 0
    samples: Count = 0
    epoch_steps: Step = 0
    epoch_samples: Count = 0  # that the next fragment's update stands for
    joining: bool = False
    first_rank: bool = True
    # Since format 2. Each tally is a pair of steps and samples.
    steps: Count = 0
    fragment: Count = 0
    rounds: Count = 0
    rest: tuple[Count, Count] = (0, 0)  # an epoch, and the global step at which it began
    global_step: Count | None = None
    done: Tally = Tally()
    landed: Annotated[tuple[Tally, ...], msgspec.Meta(min_length=1)] = (Tally(),)
    counted: Tally = Tally()
    launched: Tally | None = None
    norms: Norms = ((),)
    finished: bool = False
    at_rest: bool = True
    unused: tuple[Count, ...] = ()  # the parameters that have no part in the accumulated gradients
    has_tensors: bool = False  # whether they were saved beside it
    num_inner_steps: Count | None = None
    overlap_steps: Count = 0
    fragment_update_alpha: float = 0.0
    model_layout: str = ""  # digests of the rank's own parameters: of their shapes and dtypes,
    model_values: str = ""  # and of their values
    frozen: Annotated[str, msgspec.Meta(pattern="^([0-9a-f]{32})?$")] = ""  # of the frozen ones, under `model=`
    # Since format 3. In earlier ones `norms` are each round's largest, and not its usual one.
    default_rule: bool = False  # whether each round sets the outer optimizer's momentum
    signs: Memory = Memory()
    run_id: str | None = None  # without one, it counts as that of the run which loads it
    birth: Annotated[str, msgspec.Meta(pattern="^([0-9a-f]{32})?$")] = ""
    forked: bool = False
    generation: Count = 0
    ledger: Ledger = Ledger()
    order: Annotated[str, msgspec.Meta(pattern="^([0-9a-f]{32}([0-9a-f]{128})?)?$")] = ""  # and then its signature
    origin: Origin | None = None  # in place of `frozen`
    changed: dict[str, str] = {}  # the digests of the extras in which the model differed from the run
    rows_fragments: Count = 0  # by which a sharded site's rows are laid out

    @classmethod
    def of(cls, position: Position, cadence: Cadence, run_id: str) -> SavedPosition:
        record = cls(
            run_id=run_id,
            ledger=position.ledger,
            epoch_steps=position.step,
            epoch_samples=position.unsent.samples,
            joining=position.joining,
            global_step=cadence.global_step(position.lineage, position.step),
            done=position.done,
            landed=position.landed,
            counted=position.counted,
            launched=position.launched if cadence.overlap and not position.closing else None,  # or the model has it
            norms=position.norms,
            finished=position.finished,
            at_rest=cadence.is_at_rest(position),
            num_inner_steps=cadence.steps,
            overlap_steps=cadence.overlap,
            fragment_update_alpha=cadence.keep,
        )
        if own := position.lineage:
            record.root, record.head, record.epoch = own.root.hex(), own.head.hex(), own.epoch
            record.samples, record.steps, record.fragment = own.samples, own.work.steps, own.fragment
            record.rounds, record.rest = own.rounds, (own.rest_epoch, own.rest_step)
            record.birth, record.forked, record.generation = own.birth.hex(), own.forked, own.generation
            record.order = (own.order + own.signature).hex()
        return record

    def plain(self) -> dict[str, Any]:
        record: dict[str, Any] = msgspec.to_builtins(self)
        record["version"] = self.version, {key: record.pop(key) for key in _WITH_THE_VERSION}
        return record

    @classmethod
    def read(cls, saved: object, state: dict[Any, Any], cadence: Cadence, batch: int) -> SavedPosition:
        """A checkpoint of plain torch, Hivemind or OpenDiLoCo has no record. Its epochs count as this peer's would."""
        fields: Any
        match saved:
            case None:
                epoch = state.pop("local_epoch", 0)
                samples = max(epoch * int(cadence.samples if cadence.steps is None else cadence.steps * batch), 1)
                work = {"root": IMPORTED.hex(), "epoch": epoch, "samples": samples} if epoch or state else {}
                fields = {"version": 1, **work}
            case {"version": 1 | 2}:
                fields = saved
            case {"version": [3, dict(later)], **earlier}:
                fields = {**earlier, **later, "version": 3}
            case _:
                raise ValueError(
                    f"this checkpoint is not in p2pavg's format 1 to {VERSION}; a later p2pavg may have written it"
                )
        try:
            record = msgspec.convert(fields, cls)
            if record.version == 1:
                record.done, record.at_rest = Tally(record.epoch_steps, record.epoch_samples), not record.epoch_steps
                record.steps, record.rounds = -(-record.samples // batch), record.epoch
            record._check()
        except (ProtocolError, ValueError) as error:
            raise ValueError(f"this checkpoint's {KEY!r} record is damaged: {error}") from None
        return record

    def _check(self) -> None:
        self._lineage()
        if self.origin:
            self.origin.settings()
        if not self.fragment < len(self.landed) == len(self.norms):
            raise ValueError("its fragments don't add up")
        latest = self.launched or self.done
        if any(each.samples > latest.samples or each.steps > latest.steps for each in (*self.landed, self.counted)):
            raise ValueError("its samples don't add up")

    def _lineage(self) -> Lineage | None:
        if self.root is None:
            return None
        chain = (bytes.fromhex(self.root), bytes.fromhex(self.head), self.epoch, self.fragment, self.rounds)
        born = 0.0 if self.rounds else time.time()
        lineage = msgspec.convert((*chain, (self.steps, self.samples), *self.rest, born), Lineage)
        if self.run_id is None:
            return replace(lineage, birth=lineage.root if self.head and self.rounds and self.samples else b"")
        order = bytes.fromhex(self.order)
        lineage = replace(lineage, generation=self.generation, order=order[:HASH_BYTES], signature=order[HASH_BYTES:])
        return replace(lineage, birth=bytes.fromhex(self.birth), forked=self.forked)

    def position(self, cadence: Cadence, run_id: str) -> Position:
        """Raises ValueError if the streaming settings have changed while something was unsent."""
        lineage = self._lineage()
        if lineage and self.run_id not in (None, run_id):
            lineage = lineage.as_fork()
        if self._streaming() == (cadence.fragments, cadence.overlap, cadence.keep):
            if not cadence.streams or self.num_inner_steps == cadence.steps:
                return Position(
                    lineage=lineage,
                    step=self.epoch_steps,
                    done=self.done,
                    landed=self.landed,
                    counted=self.counted,
                    launched=self.launched,
                    norms=self.norms,
                    ledger=self.ledger,
                    joining=self.joining,
                    finished=self.finished,
                )
        if not self.at_rest:
            fragments, overlap, keep = self._streaming()
            steps = f"num_inner_steps={self.num_inner_steps}, " if self.num_inner_steps else ""
            raise ValueError(
                f"this checkpoint was saved in mid-epoch with {steps}num_fragments={fragments}, "
                f"overlap_steps={overlap} and fragment_update_alpha={keep:g}. Resume with those. To change them, call "
                "finish() and then save"
            )
        step = cadence.global_step(lineage, 0) if self.global_step is None else self.global_step
        first = Position.first(cadence.fragments)
        return dataclasses.replace(first, lineage=lineage and lineage.at_rest(step), ledger=self.ledger, finished=True)

    def _streaming(self) -> tuple[int, int, float]:
        return len(self.landed), self.overlap_steps, self.fragment_update_alpha

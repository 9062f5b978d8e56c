"""One rank's program, as methods that a case calls.

Unless the gradients are `real`, they depend only on the peer and the step, and the inner optimizer multiplies by powers
of two. So every layout makes the same updates, bit for bit.
"""

import contextlib
import dataclasses
import functools
import logging.handlers
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

import p2pavg
from scripts.campaigns.sites.layouts import PLAIN, TOKENS, Layout, Net, laid_out_like, lay_out, whole
from scripts.rig.checks import digest

STEPS = 6


def _clipped_sgd(parameters: Sequence[torch.Tensor]) -> torch.optim.Optimizer:
    def clip(*_: object) -> None:
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)

    optimizer = torch.optim.SGD(parameters, lr=0.7)
    optimizer.register_step_pre_hook(clip)
    return optimizer


OUTER = {
    None: None,
    "nesterov": functools.partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True),
    "adam": functools.partial(torch.optim.Adam, lr=0.03),
    "adafactor": functools.partial(torch.optim.Adafactor, lr=0.03),  # which isn't elementwise
    "clipped": _clipped_sgd,
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What all peers of a run have in common."""

    streams: bool = False
    codec: str | None = "4 bits"
    variant: str | None = None  # of the model
    outer: str | None = None
    alpha: float = 0.0
    real: bool = False
    nan: bool = False  # one value of the first peer's gradients is, once. Only its last rank has that

    def options(self) -> dict[str, Any]:
        four_bits = p2pavg.Blockwise4BitQuantization()
        larger = p2pavg.SizeAdaptiveCompression(5000, p2pavg.Uniform8BitQuantization(), four_bits)
        mixed = p2pavg.SizeAdaptiveCompression(1000, p2pavg.Float16Compression(), larger)
        codec = {None: p2pavg.NoCompression(), "4 bits": four_bits, "mixed": mixed}[self.codec]
        streaming = {"num_fragments": 3, "overlap_steps": 1} if self.streams else {}
        outer = {"outer_optimizer": OUTER[self.outer], "fragment_update_alpha": self.alpha}
        return {"grad_compression": codec, **outer, **streaming}


class Peer(NamedTuple):
    """One trainer's part in a run."""

    address: str
    run_id: str
    recipe: Recipe
    layout: Layout = PLAIN
    number: int = 0  # which decides its data
    seed: int = 0  # of its first weights
    options: Mapping[str, Any] = {}


def bits(tensors: Mapping[str, torch.Tensor]) -> str:
    return digest(whole(tensors[name]).double().contiguous() for name in sorted(tensors))[:16]


class Trainer:
    def __init__(self) -> None:
        self._dht: p2pavg.DHT | None = None
        self._warnings = logging.handlers.BufferingHandler(sys.maxsize)
        self._warnings.setLevel(logging.WARNING)
        logging.getLogger("p2pavg").addHandler(self._warnings)

    def start(self, peer: Peer) -> None:
        torch.manual_seed(peer.seed)
        self._model = Net(peer.recipe.variant)
        self._module, self._group = lay_out(self._model, peer.layout)
        first = dist.get_process_group_ranks(self._group)[0] if self._group else 0
        self._recipe, self._layout, self._number = peer.recipe, peer.layout, peer.number + first
        if dist.get_rank() == first and self._dht is None:
            self._dht = p2pavg.DHT(peer.address, host_maddrs="127.0.0.1:0", name=f"peer-{self._number}")
        exact = functools.partial(torch.optim.SGD, lr=2**-6, momentum=0.5)
        self.optimizer = p2pavg.DiLoCoOptimizer(
            dht=self._dht,
            run_id=peer.run_id,
            model=self._module,
            process_group=self._group,
            inner_optimizer=functools.partial(torch.optim.AdamW, lr=0.01) if peer.recipe.real else exact,
            batch_size=8 + self._number,
            num_inner_steps=STEPS,
            **{"matchmaking_time": 0.1, **peer.recipe.options(), **peer.options},
        )

    def stop(self) -> None:
        """Leave the swarm."""
        self.optimizer.shutdown()
        if self._dht:
            self._dht.shutdown()
            self._dht = None

    def warnings(self) -> list[str]:
        return [each.getMessage() for each in self._warnings.buffer]

    # Training

    def _loss(self, model: torch.nn.Module, seed: int) -> torch.Tensor:
        tokens = torch.randint(TOKENS, (8,), generator=torch.Generator().manual_seed(seed))
        return torch.nn.functional.cross_entropy(model(tokens).float(), (tokens + 1) % TOKENS)

    def step(self) -> int:
        if self._recipe.real:
            own = 0 if self._layout.kind in ("tp", "fsdp+tp", "ignored") else dist.get_rank()  # nothing averages there
            self._loss(self._module, (self.optimizer.global_step * 16 + self._number) * 16 + own).backward()
            return self._step()
        return self.step_without_model()

    def step_without_model(self) -> int:
        """It has no collective but p2pavg's."""
        step = self.optimizer.global_step
        if self._recipe.variant == "unfrozen" and step == 2:
            self._model.gate.requires_grad_(True)
            self._model.block.requires_grad_(True)
        generator = torch.Generator().manual_seed(step * 16 + self._number)
        for each in self._model.parameters():
            if each.requires_grad:
                gradient = torch.randn(each.shape, generator=generator)
                if self._recipe.nan and (step, self._number) == (STEPS + 1, 0) and each is self._model.head.weight:
                    gradient[-1, -1] = torch.nan
                each.grad = laid_out_like(gradient, each)
        return self._step()

    def _step(self) -> int:
        self._model.seen.add_(1 + self._number)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.optimizer.global_step

    def train_to(self, end: int) -> dict[int, str]:
        """The model's bits after each step."""
        trace = {}
        while self.optimizer.global_step < end:
            step = self.step()
            trace[step] = self.bits()
        return trace

    def train_without_model(self, end: int) -> None:
        while self.optimizer.global_step < end:
            self.step_without_model()

    def train_until_interrupted(self) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            self.train_without_model(sys.maxsize)

    def train_until_rolled_back(self) -> int:
        for _ in range(300):
            before = self.optimizer.global_step
            if self.step() <= before:
                break
            time.sleep(0.1)
        return self.optimizer.global_step

    def finish(self) -> str:
        self.optimizer.finish()
        return self.bits()

    def catch_up(self) -> tuple[int, str]:
        self.optimizer.load_state_from_peers()
        return self.optimizer.global_step, self.bits()

    def bits(self) -> str:
        """With a tied parameter once, as a reader gets it."""
        names = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        return bits({name: each for name, each in self._model.state_dict().items() if name in names})

    def peers_in_last_epoch(self) -> int:
        return self.optimizer.last_round.num_peers

    @torch.no_grad()
    def evaluate(self) -> float:
        """This leaves the root's parameters gathered."""
        return float(self._loss(self._module, 0))

    # Checkpoints

    def _state(self, **options: bool) -> dict[str, Any]:
        parts = get_state_dict(self._module, self.optimizer, options=StateDictOptions(**options))
        return dict(zip(("model", "optimizer"), parts, strict=True))

    def save(self, way: str, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        match way:
            case "dcp" | "cpu_offload":
                state = self._state(cpu_offload=way == "cpu_offload")
                dcp.save(state, checkpoint_id=folder, process_group=self._group)
            case "async_save":  # on a group of its own, since training goes on meanwhile
                self._saving = dcp.async_save(self._state(), checkpoint_id=folder, process_group=dist.new_group())
            case "full" | "full-everywhere":
                state = self._state(full_state_dict=True, cpu_offload=True)
                if dist.get_rank() == 0:
                    torch.save(state, folder / "whole.pt")
            case "files":
                state = {"model": self._model.state_dict(), "optimizer": self.optimizer.state_dict()}
                torch.save(state, folder / f"{dist.get_rank()}.pt")

    def wait_until_saved(self) -> None:
        self._saving.result()

    def load(self, way: str, folder: Path) -> int:
        if way == "files":
            state = torch.load(folder / f"{dist.get_rank()}.pt", weights_only=True)
            self._model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
            return self.optimizer.global_step
        if way in ("full", "full-everywhere"):
            options = {"full_state_dict": True, "broadcast_from_rank0": way == "full"}
            state = {"model": {}, "optimizer": {}}
            if dist.get_rank() == 0 or way != "full":
                state = torch.load(folder / "whole.pt", weights_only=True)
        else:
            options = {"cpu_offload": way == "cpu_offload"}
            dcp.load(state := self._state(**options), checkpoint_id=folder, process_group=self._group)
        # One by one, since `set_state_dict` skips the model on a rank that is given none.
        set_model_state_dict(self._module, state["model"], options=StateDictOptions(**options))
        set_optimizer_state_dict(self._module, self.optimizer, state["optimizer"], options=StateDictOptions(**options))
        return self.optimizer.global_step

    def save_on_signal(self, folder: Path) -> None:
        def handle(*_: object) -> None:
            self.save("dcp", folder)
            (folder / f"saved by {dist.get_rank()}").touch()

        signal.signal(signal.SIGUSR1, handle)

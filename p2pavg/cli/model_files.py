"""Where `p2pavg pull` writes a model: a safetensors file, or a folder that `from_pretrained` loads."""

from __future__ import annotations

import contextlib
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from p2pavg.cli.options import UsageError, check_writable, file_errors, replacing
from p2pavg.errors import P2PAvgError
from p2pavg.net.files import expand
from p2pavg.net.wire import printable
from p2pavg.progress import size_of
from p2pavg.run.keeping.follower import NO_COPY, Mark

if TYPE_CHECKING:
    import torch

    from p2pavg.optim.reading import Reading
    from p2pavg.run.header import Pretrained

logger = logging.getLogger(__name__)

WEIGHTS, ADAPTER = "model.safetensors", "adapter_model.safetensors"


class Destination:
    """It raises UsageError for a path that can't be written, before anything is downloaded."""

    def __init__(self, name: str, run_id: str) -> None:
        self.name, self._run_id, self._path = name, run_id, expand(name)
        self._is_folder = name.endswith(os.sep) or self._path.is_dir()
        if not self._is_folder:
            check_writable(name, as_draft=True)
            return
        nearest = next(each for each in (self._path, *self._path.absolute().parents) if each.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UsageError(f"can't write {name}: {nearest} {'is read-only' if nearest.is_dir() else 'is a file'}")

    def read_mark(self) -> Mark:
        """Of what an earlier pull of this run has left here."""
        from safetensors import SafetensorError, safe_open

        for path in [self._path / WEIGHTS, self._path / ADAPTER] if self._is_folder else [self._path]:
            with contextlib.suppress(OSError, SafetensorError, ValueError, KeyError), safe_open(path, "pt") as file:
                if (metadata := file.metadata() or {}).get("run_id") == self._run_id:
                    return Mark(int(metadata.get("generation", 0)), int(metadata["samples"]))
        return NO_COPY

    def write(self, reading: Reading) -> None:
        snapshot, path, tensors = reading.snapshot, self.name, reading.snapshot.tensors
        if self._is_folder:
            weights, tensors = self._prepare_folder(reading.pretrained, tensors)
            path = str(self._path / weights)
        counts = {"epoch": str(snapshot.epoch), "samples": str(snapshot.samples)}
        if generation := reading.lineage.generation:
            counts["generation"] = str(generation)
        with replacing(path) as draft:
            size = _save(tensors, {"format": "pt", "run_id": self._run_id, **counts}, draft)
        logger.info("Wrote epoch %d of %r to %s: %s", snapshot.epoch, self._run_id, path, size_of(size))

    def _prepare_folder(
        self, pretrained: Pretrained | None, tensors: dict[str, torch.Tensor]
    ) -> tuple[str, dict[str, torch.Tensor]]:
        """Return the name of the weights' file, and what goes into it."""
        if pretrained and (pretrained.obstacle or not tensors.keys() >= set(pretrained.names.values())):
            raise P2PAvgError(
                f"from_pretrained couldn't load a folder of the run {self._run_id!r}, since "
                f"{printable(pretrained.obstacle) or 'its state lacks some of the weights'}. Pull to a file such as "
                f"{WEIGHTS}, and give that to load_state_dict of the model that the trainers began with"
            )
        other = "config.json" if pretrained and pretrained.weights == ADAPTER else "adapter_config.json"
        if pretrained and (self._path / other).exists():
            raise UsageError(f"{self.name} has another model's {other}, which from_pretrained would mix with this one")
        with file_errors(f"write {self.name}"):
            self._path.mkdir(parents=True, exist_ok=True)
        if pretrained is None:
            logger.info("Run %r has no Transformers model, so the folder gets only its weights", self._run_id)
            return WEIGHTS, tensors
        for name, data in pretrained.files.items():
            with replacing(str(self._path / name)) as draft:
                draft.write_bytes(data)
        first = {own: name for name, own in pretrained.names.items()}  # a file's tensors share no memory
        named = {
            name: tensors[own] if first[own] == name else tensors[own].clone() for name, own in pretrained.names.items()
        }
        return pretrained.weights, named


def _save(tensors: dict[str, torch.Tensor], metadata: dict[str, str], path: Path) -> int:
    """Return the file's size."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    path.touch()
    mode = path.stat().st_mode  # safetensors would let only the owner read it
    try:
        save_file({name: each.contiguous() for name, each in tensors.items()}, path, metadata)
    except (SafetensorError, KeyError, ValueError, RuntimeError) as error:  # a full disk, or a dtype that it lacks
        raise OSError(None, f"safetensors says {printable(str(error))}") from None
    path.chmod(mode)
    return path.stat().st_size

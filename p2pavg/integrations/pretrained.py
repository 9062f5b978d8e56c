"""What a reader needs, beside a run's weights, to write a folder that `from_pretrained` loads."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from transformers import PreTrainedModel

from p2pavg.net.wire import printable
from p2pavg.optim.site.model import Model
from p2pavg.optim.site.tensors import is_sharded, local_part
from p2pavg.reminders import listed
from p2pavg.run.header import FileName, Pretrained


def describe_folder(module: torch.nn.Module, model: Model, moved: Sequence[str] = ()) -> Pretrained | None:
    """`moved` are the extras in the run's state. None for a class of the user's own, without `from_pretrained`."""
    try:
        return _describe(extract_model_from_parallel(module, keep_torch_compile=False), model, moved)
    except Exception as error:  # a model that can't be saved can still be trained
        return Pretrained({}, "model.safetensors", {}, printable(f"its trainers couldn't describe it: {error!r}"))


def _own_parts(module: torch.nn.Module) -> dict[str, Any]:
    """Only the first rank describes the model, and peft would gather what is sharded."""
    return {name: local_part(each) if is_sharded(each) else each for name, each in module.state_dict().items()}


def _moved_tensors(model: Model, names: Sequence[str]) -> dict[str, torch.Tensor]:
    found = {name: model.extras[name].get() for name in names if name in model.extras}
    shards = {name: local_part(it) for name, it in found.items() if it is not None and is_sharded(it)}
    return model.plain(names) | shards


def _describe(module: torch.nn.Module, model: Model, moved: Sequence[str]) -> Pretrained | None:
    if getattr(module, "peft_config", None):
        return _describe_adapter(module, model, moved)
    if not isinstance(module, PreTrainedModel):
        return None
    config = copy.deepcopy(module.config)
    config.architectures, config.dtype = [type(module).__name__.removeprefix("FSDP")], module.dtype
    files: dict[FileName, bytes] = {"config.json": config.to_json_string().encode()}
    if module.can_generate() and (generation := getattr(module, "generation_config", None)):
        files["generation_config.json"] = generation.to_json_string().encode()
    names, obstacle = _match(_own_parts(module), model, moved)
    first = {own: name for name, own in reversed(names.items())}  # of a tied tensor, as Transformers saves it
    return Pretrained(files, "model.safetensors", {name: own for own, name in sorted(first.items())}, obstacle)


def _describe_adapter(module: Any, model: Model, moved: Sequence[str]) -> Pretrained:
    import peft

    (adapter, config), *others = module.peft_config.items()
    saved = peft.get_peft_model_state_dict(
        module, _own_parts(module), adapter_name=adapter, save_embedding_layers=False
    )
    if config.is_prompt_learning and len(prompts := list(module.prompt_encoder[adapter].parameters())) == 1:
        saved["prompt_embeddings"] = prompts[0]  # of which peft has given a copy
    used = [name for name in moved if ".original_module." not in name]  # peft calls a copy of each of those
    # Every loader takes the base's own tensors from an adapter's file too, unless peft has wrapped their layer.
    saved |= _moved_tensors(model, [name for name in used if not {"base_layer", adapter} & set(name.split("."))])
    if not isinstance(module, peft.PeftModel):  # Transformers' own add_adapter
        saved = {f"base_model.model.{name}": each for name, each in saved.items()}
    settings = {key: sorted(value) if isinstance(value, set) else value for key, value in config.to_dict().items()}
    text = json.dumps({**settings, "inference_mode": True}, indent=2, sort_keys=True, default=str)
    files: dict[FileName, bytes] = {"adapter_config.json": text.encode()}
    names, obstacle = _match(saved, model, moved)
    if unsaved := [name for name in (*(model.names or ()), *used) if name not in names.values()]:
        obstacle = printable(f"it changes {listed(unsaved)}, which peft doesn't save as they are")
    if others:
        obstacle = "its model has several adapters"
    elif _is_resized(module, config.base_model_name_or_path) and not _trains_embeddings(module):
        obstacle = "its base model's embeddings were resized and are frozen, and what is frozen never travels"
    return Pretrained(files, "adapter_model.safetensors", names, obstacle)


def _trains_embeddings(module: Any) -> bool:
    weight = getattr(module.get_input_embeddings(), "weight", None)
    return weight is not None and bool(weight.requires_grad)


def _is_resized(module: Any, base: str | None) -> bool:
    try:
        saved = type(module.config).from_pretrained(base, local_files_only=True) if base else module.config
    except OSError:  # the base was never saved, so a reader has to make it as the trainers did
        return False
    return bool(getattr(saved, "vocab_size", None) != getattr(module.config, "vocab_size", None))


def _match(saved: Mapping[str, Any], model: Model, moved: Sequence[str]) -> tuple[dict[str, str], str]:
    """The run's name of each tensor that the folder needs, and what is wrong with that."""

    def identity(tensor: torch.Tensor) -> object:
        return (own := local_part(tensor)).device, own.data_ptr(), own.shape

    shared = {
        **model.buffers(),
        **_moved_tensors(model, moved),
        **dict(zip(model.names or (), model.trainable, strict=False)),
    }
    known = {identity(each): name for name, each in shared.items()}
    found = {name: known.get(identity(each)) for name, each in saved.items() if isinstance(each, torch.Tensor)}
    lacking = [name for name, own in found.items() if own is None]
    obstacle = printable(f"it doesn't change {listed(lacking)}, and what is constant never travels") if lacking else ""
    return {name: own for name, own in found.items() if own}, obstacle

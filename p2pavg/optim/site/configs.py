"""What the Transformers and peft configs in a model say of its function. It imports neither library.

Peers are refused for a difference in any of it, and others see it. So it leaves out where the model came from, how it
was initialised, how it is computed or regularised, what a trainer rewrites, and what the tensors' names say anyway.
"""

from __future__ import annotations

import enum
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash
from torch import nn

MAX_CHARACTERS = 100  # of a value, beyond which its digest stands for it

_ORIGIN = r"^_|(^|_)(path|dir|folder|file|url|repo|name|revision|version|commit|token|key|secret|password)$|^unsloth"
_LOADING = r"^(architectures|auto_map(ping)?|custom_pipelines|tokenizer_class|finetuning_task|task_specific_params)$"
_INITIALISING = r"(^|_)init(_|ializer)|^(loftq|eva|corda|lora_ga)_config$|pretrained"
_COMPUTING = (
    r"dtype|device|cache|checkpointing|implementation|^use_.*(kernel|flash|cuda|triton)|^megatron|^chunk_size_|"
    r"^(quantization_config|runtime_config|pretraining_tp|return_dict|torchscript|reference_compile)$|"
    r"^output_(attentions|hidden_states|router_logits|past|scores)$"
)
_REGULARISING = r"dropout|pdrop|layerdrop|drop_path"
_REWRITTEN = (
    r"^((pad|bos|eos)_token_id|problem_type|label2id|keys_to_ignore_at_inference|inference_mode|task_type|"
    r"fan_in_fan_out|rank_pattern|(target|exclude)_modules|modules_to_(save|tie)|layers_(to_transform|pattern))$"
)
_LEFT_OUT = re.compile(f"{_ORIGIN}|{_LOADING}|{_INITIALISING}|{_COMPUTING}|{_REGULARISING}|{_REWRITTEN}")
_PRIVATE_TEXT = re.compile(r"[/\\]|^hf_")  # a path or a token, under a key of the user's own
_MARKS = {"model": "model_type", "peft": "peft_type"}  # an attribute of each kind of config
_TABLES = ("id2label", "alpha_pattern")  # in which an entry that only one peer has is a difference

Value = bool | int | float | str | None


def describe_configs(model: nn.Module) -> dict[str, Value]:
    """Empty if it has none. Configs are counted and not named by their place, which wrappers change."""
    found: dict[str, list[Mapping[str, Any]]] = {"model": [], "peft": []}
    seen: set[int] = set()
    for module in model.modules():
        adapters = getattr(module, "peft_config", None)
        given = [("peft", adapters[name]) for name in sorted(adapters)] if isinstance(adapters, dict) else []
        own: Any = getattr(module, "config", None)
        for kind, config in [("model", own), *given]:
            if id(config) not in seen and hasattr(config, _MARKS[kind]) and hasattr(config, "to_dict"):
                found[kind].append(config.to_dict())
                seen.update(map(id, [config, *vars(config).values()]))  # a part's config is in the whole's
    return {
        key: value
        for kind, configs in found.items()
        for number, settings in enumerate(configs, 1)
        for key, value in _flatten(kind if number == 1 else f"{kind} {number}", settings)
    }


def _flatten(prefix: str, settings: Mapping[Any, Any]) -> Iterator[tuple[str, Value]]:
    for key, value in settings.items():
        if _LEFT_OUT.search(str(key)) or (key == "id2label" and _are_unnamed(value)):
            continue
        if isinstance(value, Mapping) and key not in _TABLES:
            yield from _flatten(f"{prefix}.{key}", value)
            continue
        try:
            plain = _plain(value)
        except TypeError:
            continue
        text = plain if isinstance(plain, str) else json.dumps(plain, sort_keys=True)
        if key not in _TABLES and _PRIVATE_TEXT.search(text):
            continue
        if len(text) > MAX_CHARACTERS:
            yield f"{prefix}.{key}", f"digest {xxhash.xxh3_64_hexdigest(text.encode())}"
        else:
            yield f"{prefix}.{key}", text if isinstance(plain, list | dict) else plain


def _are_unnamed(labels: Mapping[Any, Any] | None) -> bool:
    return all(name == f"LABEL_{number}" for number, name in (labels or {}).items())


def _plain(value: object) -> Any:
    """As it would be after a trip through a config's file. Raises TypeError for what no such file holds."""
    match value:
        case enum.Enum():
            return _plain(value.value)
        case float() if value.is_integer():
            return int(value)
        case None | bool() | int() | float() | str():
            return value
        case Mapping():
            return {str(key): _plain(each) for key, each in value.items()}
        case set() | frozenset():
            return sorted(map(_plain, value), key=repr)
        case list() | tuple():
            return [_plain(each) for each in value]
    raise TypeError(type(value).__name__)

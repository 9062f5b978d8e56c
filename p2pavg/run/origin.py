"""What decides a model's function and never travels in a round. Every peer of a lineage has the same. Pure.

Its digest is part of the lineage's root, so peers that differ in it meet through a download, and are compared there.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec

from p2pavg.errors import ProtocolError
from p2pavg.net import wire
from p2pavg.run.lineage import HASH_BYTES, Hash
from p2pavg.run.messages import MAX_EXTRAS

MAX_CONFIG = 1 << 20  # characters of JSON
SHOWN = 60  # characters of a value
COMPANION = "p2pavg:"  # begins the name of an extra that is no part of the model
Json = Annotated[str, msgspec.Meta(max_length=MAX_CONFIG)]


class Origin(wire.Message, frozen=True):
    # Each extra's digest before it moved, or none if that isn't known. Rounds number the extras in this order.
    tensors: Annotated[dict[str, Hash], msgspec.Meta(max_length=MAX_EXTRAS)] = msgspec.field(default_factory=dict)
    config: Json = "{}"  # the user's
    found: Json = "{}"  # what the model says of itself. Libraries add keys, so only those that both sides have count
    order: tuple[str, ...] = ()  # the trainable parameters' names, where they are matched by position

    @property
    def digest(self) -> bytes:
        """Parameters in another order give another root by themselves."""
        plain = msgspec.structs.replace(self, order=())
        return b"" if plain == Origin() else hashlib.sha256(wire.encode(plain)).digest()[:HASH_BYTES]

    def settings(self) -> dict[str, Any]:
        """Raises ProtocolError."""
        return _parse(self.found) | _parse(self.config)


def came_late(name: str) -> str:
    return (
        f"{name} wasn't in the model when the run began, so it can't be shared. Have it there, frozen if need be, "
        "before you make the optimizer with model=. Or make a new one, with a new run_id"
    )


def to_json(config: object) -> str:
    """Raises TypeError or ValueError."""
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict, not {type(config).__name__}")

    def as_plain(value: object) -> object:
        if isinstance(value, Mapping):
            return dict(value)
        raise TypeError(f"it has a {type(value).__name__}")

    try:
        text = json.dumps(json.loads(json.dumps(config, default=as_plain)), sort_keys=True)
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"config may hold only dicts, lists, strings, numbers and None, but {error}") from None
    if len(text) > MAX_CONFIG:
        raise ValueError(f"config takes {len(text):,} characters as JSON, and the limit is {MAX_CONFIG:,}")
    return text


def _parse(text: str) -> dict[str, Any]:
    try:
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    except (ValueError, RecursionError):
        pass
    raise ProtocolError("its config is not a JSON object")


def _differences(ours: Any, theirs: Any, key: str, *, strict: bool) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for each in sorted(ours.keys() | theirs.keys() if strict else ours.keys() & theirs.keys()):
            yield from _differences(ours.get(each, ...), theirs.get(each, ...), f"{key}[{each!r}]", strict=strict)
    elif ours != theirs and repr(ours) != repr(theirs):  # 1 is 1.0, and a NaN is itself
        yield key, ours, theirs


def _show(value: object) -> str:
    text = "missing" if value is ... else repr(value)
    return text if len(text) <= SHOWN else f"{text[:SHOWN]}..."


def find_difference(ours: Origin, theirs: Origin, whose: str) -> str | None:
    """In the settings. Raises ProtocolError."""
    order = zip(ours.order, theirs.order, strict=True) if sorted(ours.order) == sorted(theirs.order) else ()
    found = [
        *_differences(_parse(ours.config), _parse(theirs.config), "config", strict=True),
        *_differences(_parse(ours.found), _parse(theirs.found), "the model's config", strict=False),
        *((f"parameter {number}", *pair) for number, pair in enumerate(order) if pair[0] != pair[1]),
    ]
    if not found:
        return None
    key, own, other = found[0]
    more = f", and {len(found) - 1} more differ" if len(found) > 1 else ""
    return wire.printable(f"{key} is {_show(own)} here but {_show(other)} in {whose}{more}")

"""How the wire grows within one protocol version.

1. Each side announces its features: in its hello, where they become `Channel.features` and `Link.features`, and in a
   join. Release 0.1.0 announces none, and skips the field.
2. A peer sends a new kind of message, frame or address, or a new reason, only to one that has announced it. Release
   0.1.0 closes the connection on any of these. A field that is appended with a default needs no feature.
3. A peer skips the features, kinds of message and kinds of address that it doesn't know, and reads a reason that it
   doesn't know as a stand-in. So it never passes on what it doesn't understand.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Annotated, Any, TypeVar, cast

import msgspec

from p2pavg.errors import Reason

T = TypeVar("T")

MAX_FEATURES = 64
MAX_FEATURE_NAME = 48
# A tuple, since a set's bytes would differ from process to process.
Features = Annotated[
    tuple[Annotated[str, msgspec.Meta(max_length=MAX_FEATURE_NAME)], ...], msgspec.Meta(max_length=MAX_FEATURES)
]

# Each reason that release 0.1.0 lacks, and the one of that release that a peer without it gets instead.
OLDER_REASON: dict[Reason, Reason] = {}


def reason_feature(reason: Reason) -> str:
    return f"reason/{reason}"


ROUTES = "routes"  # it takes and passes on invitations
RELAY = "relay"  # it joins legs; only a peer that has opted in says so
FEATURES: Features = (
    ROUTES,
    *map(reason_feature, OLDER_REASON),
)  # what every peer of this release announces


def degraded(message: T, features: Collection[str]) -> T:
    """`message` as a peer with these features can read it: with an older reason for each that it hasn't announced."""
    lacking = {new: old for new, old in OLDER_REASON.items() if reason_feature(new) not in features}
    return cast("T", _replaced(message, lacking)) if lacking else message


def _replaced(value: Any, reasons: Mapping[Reason, Reason]) -> Any:
    if isinstance(value, Reason):
        return reasons.get(value, value)
    if isinstance(value, tuple | list):
        items = [_replaced(item, reasons) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: _replaced(item, reasons) for key, item in value.items()}
    if isinstance(value, msgspec.Struct):
        names = value.__struct_fields__
    elif dataclasses.is_dataclass(value):
        names = tuple(field.name for field in dataclasses.fields(value))
    else:
        return value
    return cast("Any", type(value))(**{name: _replaced(getattr(value, name), reasons) for name in names})

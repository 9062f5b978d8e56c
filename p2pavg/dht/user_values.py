"""Users' keys and values as records, and back."""

from __future__ import annotations

import logging
import math
import time
from typing import Any, NamedTuple

from p2pavg.arguments import check_between
from p2pavg.dht.messages import MAX_SUBKEY, MAX_VALUE, Record
from p2pavg.dht.records import PLAIN
from p2pavg.errors import ProtocolError
from p2pavg.net.values import pack, unpack

logger = logging.getLogger(__name__)

DHTExpiration = float


class ValueWithExpiration(NamedTuple):
    value: Any
    expiration_time: DHTExpiration


def get_dht_time() -> DHTExpiration:
    """The clock of expiration times: this machine's time of day. Peers' clocks need not agree."""
    return time.time()


def to_record(value: object, expiration_time: object, subkey: object = None) -> Record:
    """Raises TypeError and ValueError."""
    expiration = max(check_between("expiration_time", expiration_time, -math.inf, math.inf), -1e308)
    try:
        hash(subkey)
    except TypeError:
        raise TypeError(f"a subkey must be hashable, and this {type(subkey).__name__} isn't") from None
    record = Record(PLAIN if subkey is None else pack(subkey), pack(value), expiration)
    if len(record.subkey) > MAX_SUBKEY:
        raise ValueError(f"the subkey takes {len(record.subkey)} bytes, and the limit is {MAX_SUBKEY}")
    if len(record.value) > MAX_VALUE:
        raise ValueError(f"the value takes {len(record.value)} bytes, and the limit is {MAX_VALUE}")
    return record


def from_records(records: list[Record]) -> ValueWithExpiration | None:
    subkeys: dict[Any, ValueWithExpiration] = {}
    for record in records:
        try:
            found = ValueWithExpiration(unpack(record.value), record.expiration)
            if record.subkey == PLAIN:
                return found
            subkeys[unpack(record.subkey)] = found
        except (ProtocolError, TypeError) as error:
            logger.warning("Skipping a malformed record: %s", error)
    return ValueWithExpiration(subkeys, max(each.expiration_time for each in subkeys.values())) if subkeys else None

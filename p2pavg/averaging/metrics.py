"""Averaging a few named numbers, where peers need not have the same names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, SupportsFloat

from p2pavg.arguments import check_number, check_text, to_metrics
from p2pavg.averaging.averager import DecentralizedAverager
from p2pavg.averaging.settings import MAX_PREFIX
from p2pavg.dht import DHT
from p2pavg.errors import ProtocolError
from p2pavg.locks import SafeLock
from p2pavg.net.identity import PeerID

_SUFFIX = "/metrics"
_creating = SafeLock()
_averagers: dict[tuple[DHT, str], DecentralizedAverager] = {}


def average_metrics(
    dht: DHT,
    prefix: str,
    metrics: Mapping[str, SupportsFloat],
    weight: float = 1,
    *,
    timeout: float | None = None,
    **averager_options: Any,
) -> dict[str, float]:
    """Return every key that any member gave, with its weighted mean over those members. All get the same result.

    A key whose weights are all 0 is left out. The first call for a prefix starts an averager, with `averager_options`,
    that lasts as long as the DHT, so later calls cost one round trip. It doesn't meet those that average tensors.
    """
    check_text("prefix", prefix, MAX_PREFIX - len(_SUFFIX))
    gather = (check_number("weight", weight), to_metrics(metrics))
    return combine(_averager(dht, prefix, averager_options).step(gather, timeout=timeout))


def _averager(dht: DHT, prefix: str, options: dict[str, Any]) -> DecentralizedAverager:
    with _creating:
        for key in [key for key, averager in _averagers.items() if not averager.is_alive()]:
            del _averagers[key]
        if (dht, prefix) not in _averagers:
            _averagers[dht, prefix] = DecentralizedAverager([], dht, prefix=prefix + _SUFFIX, **options)
        return _averagers[dht, prefix]


def combine(gathered: Mapping[PeerID, Any]) -> dict[str, float]:
    samples: dict[str, list[tuple[float, float]]] = {}
    for peer_id, data in gathered.items():
        match data:
            case (float(weight), dict(metrics)) if 0 <= weight < math.inf and _are_metrics(metrics):
                for key, value in metrics.items() if weight else ():
                    samples.setdefault(key, []).append((weight, value))
            case _:
                raise ProtocolError(f"{peer_id} sent something other than metrics")
    return {key: _mean(pairs) for key, pairs in sorted(samples.items())}


def _are_metrics(metrics: dict[object, object]) -> bool:
    return all(isinstance(key, str) and isinstance(value, float) for key, value in metrics.items())


def _mean(pairs: list[tuple[float, float]]) -> float:
    """Exact, and rounded once. A NaN or an infinity shows in the result: a loss that diverged is worth seeing."""
    if special := [value for _, value in pairs if not math.isfinite(value)]:
        return sum(special)
    return float(
        sum(Fraction(weight) * Fraction(value) for weight, value in pairs) / sum(Fraction(w) for w, _ in pairs)
    )

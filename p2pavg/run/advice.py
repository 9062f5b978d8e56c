"""Which settings would keep the exchange from costing time, from an epoch's measured times. Pure functions."""

from __future__ import annotations

import math

from p2pavg.run.position import Cadence
from p2pavg.run.report import EpochReport

TARGET_SHARE = 0.05  # of the time, for the exchange
COSTLY_SHARE, COSTLY_SECONDS = 0.1, 1.0  # of an epoch
FRAGMENTS = 8
MARGIN = 1.25  # for a round that is slower than the measured one
_CODECS = (  # with their bytes a value
    ("Float16Compression()", 2.0),
    ("Uniform8BitQuantization()", 1.0),
    ("Blockwise4BitQuantization()", 0.54),
)


def advise(report: EpochReport, cadence: Cadence, codec_setting: str, bytes_per_value: float) -> str | None:
    lost, computing = report.exchange_seconds, report.compute_seconds
    if report.num_peers < 2 or computing <= 0:
        return None
    share = lost / (lost + computing)
    if lost <= computing and (share < COSTLY_SHARE or lost < COSTLY_SECONDS):
        return None
    codecs = [(f"{codec_setting}={codec}", size / bytes_per_value) for codec, size in _CODECS]
    codecs = [each for each in codecs if each[1] < 0.75]
    ratio = (lost + report.hidden_seconds) / computing
    ways = [] if cadence.steps is None else [_hide(ratio, cadence.steps, cadence, codecs)]
    if not cadence.streams:
        ways.append(_lengthen(ratio, cadence, codecs))
    proviso = " A codec helps only if bandwidth is the limit" if codecs else ""
    return f"exchanging takes {share:.0%} of the time. {' '.join(ways)}{proviso}"


def _hide(ratio: float, steps: int, cadence: Cadence, codecs: list[tuple[str, float]]) -> str:
    """A fragment can travel from one launch to the next. The least lossy codec that fits wins."""
    choices = [("", 1.0), *codecs]
    codec, size = next((each for each in choices if MARGIN * ratio * each[1] <= 1), choices[-1])
    travel = MARGIN * ratio * size * steps  # of the whole model, in steps
    fragments = max(cadence.fragments, min(FRAGMENTS, max(steps, math.ceil(travel), 2)))
    overlap = max(math.ceil(travel / fragments), cadence.overlap + (not codec))  # what it has was too little
    longer = [f"num_inner_steps={overlap * fragments}"] if overlap * fragments > steps else []
    settings = [*longer, f"num_fragments={fragments}", f"overlap_steps={overlap}", *filter(None, [codec])]
    return f"To hide it behind computing, use {', '.join(settings)}."


def _lengthen(ratio: float, cadence: Cadence, codecs: list[tuple[str, float]]) -> str:
    setting = "target_batch_size" if cadence.steps is None else "num_inner_steps"
    needed = (cadence.steps or cadence.samples) * ratio * (1 - TARGET_SHARE) / TARGET_SHARE
    options = [f"{setting}={math.ceil(needed)}", *(f"{math.ceil(needed * size)} with {c}" for c, size in codecs)]
    return f"For under {TARGET_SHARE:.0%}, use {', or '.join(options)}."

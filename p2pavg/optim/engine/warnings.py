"""Warns the trainer, once each, of its own settings: above all of those that make the exchange cost time."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Iterator

from p2pavg.optim.engine.config import RunConfig
from p2pavg.optim.engine.stepper import Stepper
from p2pavg.optim.replica.outer_settings import OuterSettings
from p2pavg.optim.replica.shared_state import find_obstacle
from p2pavg.run.position import Cadence
from p2pavg.run.report import EpochReport

logger = logging.getLogger(__name__)

TARGET_SHARE = 0.05  # of the time, for the exchange
COSTLY_SHARE, COSTLY_SECONDS = 0.1, 1.0  # of an epoch
FRAGMENTS = 8
MARGIN = 1.25  # for a round that is slower than the measured one
_CODECS = (  # with their bytes a value
    ("Float16Compression()", 2.0),
    ("Uniform8BitQuantization()", 1.0),
    ("Blockwise4BitQuantization()", 0.54),
)


class SettingsWarnings:
    def __init__(self, stepper: Stepper, config: RunConfig) -> None:
        self._stepper, self._options = stepper, config.options
        values = sum(each.numel() for each in stepper.replica.shared)
        self._bytes_per_value = sum(each.offsets[-1] for each in config.payloads) / max(values, 1)
        # Whether this epoch's times will be worth advice. A stream's first has start-up costs, and a joiner's is short.
        self._typical = not stepper.cadence.streams
        self._advised = False
        self._outer = OuterSettings(stepper.replica) if stepper.cadence.steps else None

    @contextlib.contextmanager
    def around_call(self, *, steps: bool) -> Iterator[None]:
        stepper = self._stepper
        adoptions, report = stepper.adoptions, stepper.report
        yield
        if steps and self._outer and (warning := self._outer.take_warning()):
            logger.warning("Run %r: %s", self._options.run_id, warning)
        if stepper.adoptions != adoptions and stepper.position.epoch:
            self._typical = False
        if stepper.report and stepper.report is not report:
            self._on_epoch(stepper.report, is_first=report is None)

    def _on_epoch(self, report: EpochReport, *, is_first: bool) -> None:
        options, replica = self._options, self._stepper.replica
        typical, self._typical = self._typical, True
        if is_first and replica.is_settled and (obstacle := find_obstacle(replica)):
            logger.warning("Run %r: no peer will be able to join from this one, since %s", options.run_id, obstacle)
        if typical and not self._advised:
            if advice := advise(report, options.cadence, options.compression_name, self._bytes_per_value):
                self._advised = True
                logger.warning("Run %r: %s", options.run_id, advice)


def advise(report: EpochReport, cadence: Cadence, codec_setting: str, bytes_per_value: float) -> str | None:
    """Which settings would keep the exchange from costing time, from an epoch's measured times."""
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

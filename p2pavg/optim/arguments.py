"""The optimizers' arguments, checked once."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from p2pavg.arguments import check_between, check_count, check_number, check_text
from p2pavg.run.header import own_prefix
from p2pavg.run.position import Cadence
from p2pavg.run.record import MAX_RUN_ID

MAX_FRAGMENTS = 4096
WAIT_SECONDS = 600.0
_ONE_GROUP = "all peers of a run average in one group, or their models would part"
_FIXED = {
    "target_group_size": _ONE_GROUP,
    "initial_group_bits": _ONE_GROUP,
    "averaging_alpha": "every peer takes the whole mean",
    "state_compression": "downloads are lossless, so that a joiner gets the others' bits",
    "compression": "pass grad_compression",
    "auxiliary": "pass it to Optimizer itself",
    "prefix": "pass run_id",
    "start": "an optimizer starts at once",
}


def check_averager_opts(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise TypeError(f"averager_opts must be a dict, not {type(options).__name__}")
    for name, advice in _FIXED.items():
        if options and options.get(name) not in (None, ""):
            raise ValueError(f"averager_opts can't set {name}: {advice}")
    return {name: value for name, value in (options or {}).items() if name not in _FIXED}


def check_ratio(ratio: float | None) -> float | None:
    if ratio is None or ratio == math.inf:
        return None
    return check_between("max_update_ratio", ratio, 1, 1e30)


def check_cadence(steps: int, fragments: int, overlap: int, alpha: float, *, calls_in: bool) -> Cadence:
    steps, fragments = check_count("num_inner_steps", steps), check_count("num_fragments", fragments)
    if fragments > min(steps, MAX_FRAGMENTS):
        limit = f"with num_inner_steps={steps}, " if steps < MAX_FRAGMENTS else ""
        raise ValueError(f"num_fragments={fragments} is too many: {limit}use at most {min(steps, MAX_FRAGMENTS)}")
    if isinstance(overlap, bool) or not isinstance(overlap, numbers.Integral):
        raise TypeError(f"overlap_steps must be an integer, not {type(overlap).__name__}")
    most = steps // max(fragments, 2)
    if not 0 <= overlap <= most:
        longer = f", or num_inner_steps of at least {overlap * max(fragments, 2)}" if overlap > 0 else ""
        raise ValueError(
            f"overlap_steps={overlap} is impossible with num_inner_steps={steps} and num_fragments={fragments}, since "
            f"a fragment must land before the next leaves, and within half an epoch: use 0 to {most}{longer}"
        )
    keep = check_between("fragment_update_alpha", alpha, 0, 1)
    if keep == 1:
        raise ValueError("with fragment_update_alpha=1 the model would never take the shared values: use 0 to under 1")
    return Cadence(steps=steps, fragments=fragments, overlap=int(overlap), keep=keep, calls_in=calls_in)


def check_waits(
    given: float | None, matchmaking_time: float, expected_peers: int | None, *, calls_in: bool
) -> tuple[float, float]:
    """For a slow peer, and for those that are expected, which may take minutes to start under either strategy."""
    if calls_in and given is not None and expected_peers is None:
        raise ValueError(
            "timeout_waiting_for_peers is for WAIT_FOR_ALL and expected_peers; NO_WAIT waits for matchmaking_time"
        )
    seconds = WAIT_SECONDS if given is None else check_number("timeout_waiting_for_peers", given)
    return matchmaking_time if calls_in else seconds, seconds if calls_in and expected_peers else 0.0


def check_run_id(run_id: object) -> None:
    if check_text("run_id", run_id, MAX_RUN_ID).endswith(ending := own_prefix("")):
        raise ValueError(f"run_id can't end in {ending!r}, under which another run serves its buffers")

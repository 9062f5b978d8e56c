"""What an outer step tells of itself."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from p2pavg.averaging.report import RoundReport
from p2pavg.optim.outcome import Outcome

TARGET_SHARE = 0.05  # of the time, for the exchange
_CODECS = (("Float16Compression()", 2), ("Uniform8BitQuantization()", 1))  # with their bytes a value


@dataclass(frozen=True, kw_only=True)
class EpochReport(RoundReport):
    """The three times are this peer's, and add up to the epoch."""

    epoch: int  # that this round completed, counted from 1
    num_peers: int  # the members, without auxiliary ones
    global_batch: int  # samples behind the mean
    compute_seconds: float
    wait_seconds: float  # for a group, or for a download
    exchange_seconds: float  # from reading the model to writing it, without that wait

    def __str__(self) -> str:
        return (
            f"epoch {self.epoch}: {self.num_peers} peer{'' if self.num_peers == 1 else 's'}, "
            f"global batch {self.global_batch}; {self.compute_seconds:.2f} s computing, "
            f"{self.wait_seconds:.2f} s waiting, {self.exchange_seconds:.2f} s exchanging"
        )


def report_epoch(outcome: Outcome, times: tuple[float, float, float] | None = None) -> EpochReport:
    """Without `times`, for a peer that only attended, they are the round's own."""
    phases = outcome.report.seconds
    computing, waiting, exchanging = times or (0.0, phases["matchmaking"], phases["allreduce"] + phases["commit"])
    fields = {each.name: getattr(outcome.report, each.name) for each in dataclasses.fields(RoundReport)}
    fields["excluded"] = (*outcome.report.excluded, *outcome.non_finite)
    return EpochReport(
        **fields,
        epoch=outcome.child.epoch,
        num_peers=outcome.num_peers,
        global_batch=outcome.samples,
        compute_seconds=computing,
        wait_seconds=waiting,
        exchange_seconds=exchanging,
    )


def advise(report: EpochReport, setting: str, value: int, codec_setting: str, bytes_per_value: float) -> str | None:
    """What would bring the exchange under its target, if it takes longer than computing. `value` is the setting's."""
    if report.num_peers < 2 or not report.exchange_seconds > report.compute_seconds > 0:
        return None
    needed = value * report.exchange_seconds / report.compute_seconds * (1 - TARGET_SHARE) / TARGET_SHARE
    share = report.exchange_seconds / (report.exchange_seconds + report.compute_seconds)
    options = [f"{setting}={math.ceil(needed)}"]
    options += [
        f"{math.ceil(needed * size / bytes_per_value)} with {codec_setting}={codec}"
        for codec, size in _CODECS
        if size < 0.75 * bytes_per_value
    ]
    proviso = ", if bandwidth is what limits it" if options[1:] else ""
    return (
        f"exchanging takes {share:.0%} of the time. For under {TARGET_SHARE:.0%}, use {', or '.join(options)}{proviso}"
    )

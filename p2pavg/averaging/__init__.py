"""Averaging tensors with other peers."""

from p2pavg.averaging.averager import AveragingMode, DecentralizedAverager
from p2pavg.averaging.control import StepControl
from p2pavg.averaging.metrics import average_metrics
from p2pavg.averaging.request import AveragingStage
from p2pavg.errors import Reason
from p2pavg.matchmaking.report import AllreduceException, Exclusion, MatchmakingException, RoundReport

__all__ = [
    "AllreduceException",
    "AveragingMode",
    "AveragingStage",
    "DecentralizedAverager",
    "Exclusion",
    "MatchmakingException",
    "Reason",
    "RoundReport",
    "StepControl",
    "average_metrics",
]

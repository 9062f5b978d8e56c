"""Goes once its importers name `p2pavg.averaging.request`."""

from p2pavg.averaging.request import AveragingStage, Signals

__all__ = ["AveragingStage", "Signals"]

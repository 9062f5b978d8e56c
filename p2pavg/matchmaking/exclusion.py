"""Goes once its importers name `p2pavg.matchmaking.report`."""

from p2pavg.matchmaking.report import ExchangeError, Exclusion, Phase, exclude

__all__ = ["ExchangeError", "Exclusion", "Phase", "exclude"]

"""Goes once its importers name `p2pavg.matchmaking.awaiting`."""

from p2pavg.matchmaking.awaiting import ANSWER_SECONDS

__all__ = ["ANSWER_SECONDS"]

"""Goes once its importers name `p2pavg.matchmaking.participant`."""

from p2pavg.matchmaking.participant import check_bits

__all__ = ["check_bits"]

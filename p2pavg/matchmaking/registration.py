"""Goes once its importers name `p2pavg.matchmaking.roster`."""

from p2pavg.matchmaking.roster import read_members

__all__ = ["read_members"]

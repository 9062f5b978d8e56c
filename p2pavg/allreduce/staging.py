"""Goes once its importers name `p2pavg.allreduce.butterfly`."""

from p2pavg.allreduce.butterfly import Scratch

__all__ = ["Scratch"]

"""Where p2pavg runs. What only Linux has is optional, and has a fallback where it is used; POSIX is required."""

import sys

from p2pavg.errors import P2PAvgError


def require_posix() -> None:
    if sys.platform == "win32":
        raise P2PAvgError("p2pavg doesn't run on Windows itself; use it in WSL or in a Linux container")

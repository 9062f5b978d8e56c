"""What p2pavg needs of other libraries that is private or undocumented, in one file for each library.

A part belongs here only if nothing public does its job. Each file tries its parts before they are relied on, and
pyproject.toml admits only its `RELEASES`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping


def check_parts(library: str, version: str, releases: str, parts: Mapping[str, Callable[[], object]]) -> None:
    """Raises RuntimeError unless each part's trial returns something true."""
    for part, works in parts.items():
        message = f"p2pavg relies on {part}, which {library} {version} has changed. Install '{library}{releases}'"
        try:
            passed = works()
        except Exception as error:
            raise RuntimeError(message) from error
        if not passed:
            raise RuntimeError(message)

"""Bad usage, as every command reports it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(Exception):
    """A bad option or file. The command prints it on one line and exits with 2."""


@contextmanager
def usage_errors() -> Iterator[None]:
    """Report the ValueError of a bad argument as bad usage."""
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from None

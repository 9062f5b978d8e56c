"""Reads and writes the files that options name. Every failure is a UsageError."""

from __future__ import annotations

import os
from contextlib import suppress

from p2pavg.cli.usage import UsageError
from p2pavg.net.files import expand


def read_file(name: str, most: int, what: str = "") -> bytes:
    """The first `most` bytes. `what` goes before the name in a message."""
    try:
        with expand(name).open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise UsageError(f"can't read {f'{what} {name}'.lstrip()}: {error.strerror}") from None


def check_writable(name: str) -> None:
    """So that a mistyped path is reported before the work, and not after it."""
    path = expand(name)
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"can't write {name}: {'it is a directory' if path.is_dir() else 'no such directory'}")


def write_file(name: str, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    path = expand(name)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):  # such as /dev/stdout, which must stay
            path.write_text(text, encoding="utf-8")
        else:
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise UsageError(f"can't write {name}: {error.strerror}") from None

"""The files that people name: their paths, their text as any editor saves it, and new ones that hold a secret."""

from __future__ import annotations

import contextlib
import io
import json
import os
import tempfile
from pathlib import Path

MAX_KEY_FILE = 64 << 10


def expand(name: str | os.PathLike[str]) -> Path:
    """As in a shell, a `~` that names no known home stays as it is. Containers often run as such a user."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 - pathlib's raises


def plain_text(data: bytes) -> str:
    """From UTF-8, or the UTF-16 that PowerShell's `>` writes. Other bytes are spelt out, so they stay distinct."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "backslashreplace").read()


def create_secret_file(file: Path, data: bytes) -> bool:
    """Write a file that only its owner can read, whole or not at all. Return False if one is there already."""
    with contextlib.suppress(FileExistsError):  # a file in the folder's place is named better by the next call
        file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent, prefix=f".{file.name}.") as draft:
        draft.write(data)
        draft.flush()
        os.fsync(draft.fileno())
        try:
            try:
                os.link(draft.name, file)
            except FileExistsError:
                raise
            except OSError:  # a file system without hard links
                with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
                    stream.write(data)
        except FileExistsError:
            return False
    return True

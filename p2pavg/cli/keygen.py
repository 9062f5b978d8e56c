"""`p2pavg keygen`: a new swarm key."""

from __future__ import annotations

import argparse
from pathlib import Path

from p2pavg.cli.options import UsageError
from p2pavg.net.identity import create_secret_file
from p2pavg.net.swarm_key import generate_swarm_key


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", help="a new file, which only you can read (default: print the key)")


def run(arguments: argparse.Namespace) -> int:
    key = generate_swarm_key()
    if arguments.file is None:
        print(key)
        return 0
    try:
        created = create_secret_file(Path(arguments.file).expanduser(), f"{key}\n".encode())
    except OSError as error:
        raise UsageError(f"can't write {arguments.file}: {error.strerror}") from None
    if not created:
        raise UsageError(f"{arguments.file} exists, and was left as it is")
    return 0

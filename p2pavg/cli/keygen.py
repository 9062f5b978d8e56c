"""`p2pavg keygen`: a new swarm key."""

from __future__ import annotations

import argparse

from p2pavg.cli.usage import UsageError
from p2pavg.net.files import create_secret_file, expand
from p2pavg.net.swarm_key import generate_swarm_key


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", help="a new file, which only you can read (default: print the key)")


def run(arguments: argparse.Namespace) -> int:
    key = generate_swarm_key()
    if arguments.file is None:
        print(key)
        return 0
    try:
        created = create_secret_file(expand(arguments.file), f"{key}\n".encode())
    except OSError as error:
        raise UsageError(f"can't write {arguments.file}: {error.strerror}") from None
    if not created:
        raise UsageError(f"{expand(arguments.file)} exists, and was left as it is")
    return 0

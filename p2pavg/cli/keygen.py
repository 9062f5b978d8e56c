"""`p2pavg keygen`: a new swarm key."""

from __future__ import annotations

import argparse

from p2pavg.cli.options import UsageError, file_errors
from p2pavg.net.access.text import generate_swarm_key
from p2pavg.net.files import create_secret_file, expand


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", help="a new file, which only you can read (default: print the key)")


def run(arguments: argparse.Namespace) -> int:
    key = generate_swarm_key()
    if arguments.file is None:
        print(key)
        return 0
    with file_errors(f"write {arguments.file}"):
        created = create_secret_file(expand(arguments.file), f"{key}\n".encode())
    if not created:
        raise UsageError(f"{expand(arguments.file)} exists, and was left as it is")
    return 0

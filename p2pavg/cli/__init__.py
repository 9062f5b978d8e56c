"""The `p2pavg` command.

Each command is a module of this package with `add_arguments(parser)` and `run(arguments) -> int`. Only the one that
is asked for is imported.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from p2pavg import __version__
from p2pavg.cli.options import UsageError, configure_logging
from p2pavg.errors import P2PAvgError

COMMANDS = {
    "demo": "train a small model on four local peers",
    "dht": "run a seed that other peers can join",
    "diagnose": "show a swarm's peers and links, and name what is wrong",
    "keygen": "make a swarm key",
}
FAILED, BAD_USAGE, INTERRUPTED = 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_USAGE, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        configure_logging(verbose=arguments.verbose)
        try:
            status: int = arguments.run(arguments)
        except (UsageError, P2PAvgError) as error:
            print(f"p2pavg {arguments.command}: error: {error}", file=sys.stderr)
            return BAD_USAGE if isinstance(error, UsageError) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    return status


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="p2pavg", description="Fault-tolerant peer-to-peer averaging of PyTorch tensors.")
    parser.add_argument("--version", action="version", version=f"p2pavg {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in argv[:1]:
            module = import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.add_argument("-v", "--verbose", action="store_true", help="log debugging detail")
            command.set_defaults(run=module.run)
    return parser.parse_args([_with_hyphens(word) for word in argv])


def _with_hyphens(word: str) -> str:
    """Hivemind's commands spell their options with underscores."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word

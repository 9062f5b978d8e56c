"""The `p2pavg` command.

Each command is a module of this package with `add_arguments(parser)` and `run(arguments) -> int`. Only the one that
is asked for is imported.
"""

from __future__ import annotations

import argparse
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from p2pavg.cli.options import UsageError
from p2pavg.errors import P2PAvgError
from p2pavg.net.address import hide_keys
from p2pavg.net.host.platforms import require_posix
from p2pavg.version import __version__

logger = logging.getLogger(__name__)

COMMANDS = {
    "demo": "train a small model on four local peers",
    "dht": "run a seed that other peers can join, and that keeps their runs",
    "diagnose": "show a swarm's peers and links, and name what is wrong",
    "forget": "delete a run's record and snapshots, and free its id",
    "invite": "print a line with which a guest can join",
    "keygen": "make a swarm key",
    "pull": "write a run's model to a safetensors file, or a folder",
    "revoke": "put a guest out, for good",
    "rollback": "take a run back to one of a seed's snapshots",
    "runs": "list a swarm's runs, live or not, and their snapshots",
}
FAILED, BAD_USAGE, INTERRUPTED, BROKEN_PIPE = 1, 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_USAGE, f"{self.prog}: error: {hide_keys(message)} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        configure_logging(verbose=arguments.verbose)
        return _run(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED


def _run(arguments: argparse.Namespace) -> int:
    try:
        require_posix()
        status: int = arguments.run(arguments)
        _flush()
    except BrokenPipeError:  # such as `| head`
        status = BROKEN_PIPE
    except (UsageError, P2PAvgError, OSError) as error:
        logger.debug("The command failed\n%s", hide_keys(traceback.format_exc()))
        print(f"p2pavg {arguments.command}: error: {hide_keys(str(error))}", file=sys.stderr)
        status = BAD_USAGE if isinstance(error, UsageError) else FAILED
    try:
        _flush()
    except OSError:  # the flush at exit would fail as well, with a traceback
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status


def _flush() -> None:
    if sys.stdout:  # there is none after `>&-`
        sys.stdout.flush()


def configure_logging(*, verbose: bool) -> None:
    """One flushed, unwrapped line a message, on standard error."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("p2pavg").setLevel(logging.DEBUG if verbose else logging.INFO)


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

"""Options and logging that the commands share."""

from __future__ import annotations

import argparse
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from p2pavg.net.address import Address

MAX_KEY_FILE = 64 << 10
CRAWL_INTERVAL = 5.0


class UsageError(Exception):
    """A bad option or file. The command prints it on one line and exits with 2."""


@contextmanager
def usage_errors() -> Iterator[None]:
    """Report the ValueError of a bad argument as bad usage."""
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from None


def configure_logging(*, verbose: bool) -> None:
    """One flushed, unwrapped line a message, on standard error."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("p2pavg").setLevel(logging.DEBUG if verbose else logging.INFO)


def add_addresses(parser: argparse.ArgumentParser, flag: str, explanation: str) -> None:
    parser.add_argument(flag, nargs="*", action="extend", metavar="ADDRESS", help=explanation)


def add_swarm_options(parser: argparse.ArgumentParser) -> None:
    """The options that `initial_peers` and `swarm_key` read."""
    add_addresses(parser, "--initial-peers", "peers of the network (default: $P2PAVG_INITIAL_PEERS)")
    parser.add_argument(
        "--swarm-key-file", metavar="FILE", help="a file with the swarm key (default: the key in $P2PAVG_SWARM_KEY)"
    )


def initial_peers(arguments: argparse.Namespace) -> list[str]:
    given: list[str] | None = arguments.initial_peers
    return [os.environ.get("P2PAVG_INITIAL_PEERS", "")] if given is None else given


def swarm_key(arguments: argparse.Namespace) -> bytes | None:
    """None leaves the choice to $P2PAVG_SWARM_KEY."""
    if (name := arguments.swarm_key_file) is None:
        return None
    try:
        with Path(name).expanduser().open("rb") as file:
            key = file.read(MAX_KEY_FILE + 1)
    except OSError as error:
        raise UsageError(f"can't read the swarm key file {name}: {error.strerror}") from None
    if len(key) > MAX_KEY_FILE:
        raise UsageError(f"the swarm key file {name} is over {MAX_KEY_FILE} bytes, so it can hardly be a key")
    return key


def add_http(parser: argparse._ActionsContainer) -> None:
    explanation = "serve a live diagnosis, /metrics and /healthz there (a bare port means loopback)"
    parser.add_argument("--http", type=_http_address, metavar="[HOST:]PORT", help=explanation)


def _http_address(text: str) -> Address:
    from p2pavg.net.address import Address

    try:
        return Address.parse(f"127.0.0.1:{text}" if text.isdigit() else text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected PORT or HOST:PORT, not {text!r}") from None


def check_writable(name: str) -> None:
    """So that a mistyped path is reported before the work, and not after it."""
    path = Path(name).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"can't write {name}: {'it is a directory' if path.is_dir() else 'no such directory'}")


def write_file(name: str, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    path = Path(name).expanduser()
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

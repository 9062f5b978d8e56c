"""Options that the commands share."""

from __future__ import annotations

import argparse
import contextlib
import signal
from typing import TYPE_CHECKING

from p2pavg.cli.files import read_file
from p2pavg.cli.usage import UsageError

if TYPE_CHECKING:
    from p2pavg.net.address import Address

MAX_KEY_FILE = 64 << 10
CRAWL_INTERVAL = 5.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def add_addresses(parser: argparse.ArgumentParser, flag: str, explanation: str) -> None:
    parser.add_argument(flag, nargs="*", action="extend", metavar="ADDRESS", help=explanation)


def add_swarm_options(parser: argparse.ArgumentParser) -> None:
    add_addresses(parser, "--initial-peers", "peers of the network (default: $P2PAVG_INITIAL_PEERS)")
    parser.add_argument(
        "--swarm-key-file", metavar="FILE", help="a file with the swarm key (default: the key in $P2PAVG_SWARM_KEY)"
    )
    parser.add_argument("--proxy", metavar="URL", help="dial through this HTTP CONNECT proxy (default: $P2PAVG_PROXY)")


def swarm_key(arguments: argparse.Namespace) -> bytes | None:
    """None leaves the choice to $P2PAVG_SWARM_KEY."""
    if (name := arguments.swarm_key_file) is None:
        return None
    key = read_file(name, MAX_KEY_FILE + 1, "the swarm key file")
    if len(key) > MAX_KEY_FILE:
        raise UsageError(f"the swarm key file {name} is over {MAX_KEY_FILE} bytes, so it can hardly be a key")
    return key


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.05 <= float(text) <= 86400:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected between 0.05 and 86400 seconds, not {text!r}")


def count(text: str) -> int:
    with contextlib.suppress(ValueError):
        if int(text) > 0:
            return int(text)
    raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")


def add_http(parser: argparse._ActionsContainer) -> None:
    explanation = "serve a live diagnosis, /metrics and /healthz there (a bare port means loopback)"
    parser.add_argument("--http", type=_http_address, metavar="[HOST:]PORT", help=explanation)


def _http_address(text: str) -> Address:
    from p2pavg.net.address import Address

    try:
        return Address.parse(f"127.0.0.1:{text}" if text.isdigit() else text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected PORT or HOST:PORT, not {text!r}") from None

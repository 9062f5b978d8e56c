"""What the commands share: options, the files that they name, and the error for a bad one of either."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from p2pavg.arguments import check_text
from p2pavg.net.files import MAX_KEY_FILE, expand

if TYPE_CHECKING:
    from p2pavg.dht import DHT
    from p2pavg.net.address import Address

CRAWL_INTERVAL = 5.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class UsageError(Exception):
    """A bad option or file. The command prints it on one line and exits with 2."""


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    """Report the ValueError of a bad argument as bad usage."""
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from None


def add_addresses(parser: argparse.ArgumentParser, flag: str, explanation: str) -> None:
    parser.add_argument(flag, nargs="*", action="extend", metavar="ADDRESS", help=explanation)


def add_swarm_options(parser: argparse.ArgumentParser) -> None:
    add_addresses(parser, "--initial-peers", "peers, which may end in /key/KEY (default: $P2PAVG_INITIAL_PEERS)")
    parser.add_argument(
        "--swarm-key-file", metavar="FILE", help="a file with the key or an invitation (default: $P2PAVG_SWARM_KEY)"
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


def client(arguments: argparse.Namespace) -> DHT:
    """For a command that only asks the swarm. It isn't started."""
    from p2pavg.dht import DHT
    from p2pavg.dht.settings import read_initial_peers

    with usage_errors():
        if not read_initial_peers(arguments.initial_peers)[0]:
            raise UsageError("give --initial-peers or $P2PAVG_INITIAL_PEERS")
        return DHT(
            arguments.initial_peers,
            start=False,
            client_mode=True,
            name=f"p2pavg {arguments.command}",  # so that nobody takes it for a trainer that has left
            swarm_key=swarm_key(arguments),
            proxy=arguments.proxy,
            startup_timeout=arguments.timeout,
        )


def run_id(text: str) -> str:
    from p2pavg.run.record import MAX_RUN_ID

    try:
        return check_text("run_id", text, MAX_RUN_ID)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_seconds(parser: argparse.ArgumentParser, flag: str, default: float, meaning: str) -> None:
    parser.add_argument(
        flag, type=_seconds, default=default, metavar="SECONDS", help=f"{meaning} (default: {default:g})"
    )


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.05 <= float(text) <= 86400:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected between 0.05 and 86400 seconds, not {text!r}")


def count(text: str, least: int = 1) -> int:
    with contextlib.suppress(ValueError):
        if int(text) >= least:
            return int(text)
    raise argparse.ArgumentTypeError(f"expected a whole number, {least} or more, not {text!r}")


def add_http(add_argument: Callable[..., object]) -> None:
    explanation = "serve a live diagnosis, /metrics and /healthz there (a bare port means loopback)"
    add_argument("--http", type=_http_address, metavar="[HOST:]PORT", help=explanation)


def _http_address(text: str) -> Address:
    from p2pavg.net.address import Address

    try:
        return Address.parse(f"127.0.0.1:{text}" if text.isdigit() else text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected PORT or HOST:PORT, not {text!r}") from None


@contextlib.contextmanager
def file_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"can't {doing}: {error.strerror}") from None


def read_file(name: str, most: int, what: str = "") -> bytes:
    """The first `most` bytes. `what` goes before the name in a message."""
    with file_errors(f"read {f'{what} {name}'.lstrip()}"), expand(name).open("rb") as file:
        data = bytearray()
        while piece := file.read(min(most - len(data), 1 << 20)):  # one read would reserve `most`, whatever the size
            data += piece
        return bytes(data)


def check_writable(name: str, *, as_draft: bool = False) -> None:
    """So that a mistyped path is reported before the work, and not after it."""
    path = expand(name)
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"can't write {name}: {'it is a directory' if path.is_dir() else 'no such directory'}")
    if as_draft and path.exists() and not path.is_file():
        raise UsageError(f"can't write {name}: it is not a regular file")
    if as_draft and not os.access(path.resolve().parent, os.W_OK):
        raise UsageError(f"can't write {name}: its directory isn't writable")


@contextlib.contextmanager
def replacing(name: str) -> Iterator[Path]:
    """Yields a draft to write, which then takes the file's place. A reader sees the old file or the new one."""
    path = expand(name).resolve()  # a link stays one
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with file_errors(f"write {name}"):
            yield draft
            with draft.open("rb") as written:  # or a crash could leave neither, and a network's disk hide its error
                os.fsync(written.fileno())
            draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_file(name: str, text: str) -> None:
    path = expand(name)
    if path.is_symlink() or (path.exists() and not path.is_file()):  # such as /dev/stdout, which must stay
        with file_errors(f"write {name}"):
            path.write_text(text, encoding="utf-8")
    else:
        with replacing(name) as draft:
            draft.write_text(text, encoding="utf-8")

"""`p2pavg dht`: a seed, which runs until SIGINT or SIGTERM."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import logging
import math
import os
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from p2pavg.cli import options
from p2pavg.cli.options import STOP_SIGNALS, UsageError, usage_errors
from p2pavg.errors import ShutdownError
from p2pavg.net.files import expand

if TYPE_CHECKING:
    from p2pavg.dht import DHT
    from p2pavg.dht.kademlia import Kademlia
    from p2pavg.diagnose.model import Diagnosis
    from p2pavg.net.address import Address
    from p2pavg.seed.folder import Folder
    from p2pavg.seed.recorder import Recorder

logger = logging.getLogger(__name__)

RELAY_DESCRIPTORS = 8192
SLOWEST_RELAY = 0.1  # Mbit/s
ALL_INTERFACES = "/ip4/0.0.0.0/tcp/0"
STARTUP_SECONDS = 2.0  # for initial peers that don't answer, before the address is logged regardless


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_swarm_options(parser)
    options.add_addresses(parser, "--host-maddrs", f"where to listen (default: {ALL_INTERFACES}, any free port)")
    options.add_addresses(parser, "--announce-maddrs", "where others reach this peer, if not where it listens")
    parser.add_argument(
        "--data-dir", metavar="DIR", help="keeps its runs and its keys (default: ~/.local/state/p2pavg/seed-PORT)"
    )
    parser.add_argument(
        "--keep-gb",
        type=_room,
        metavar="N",
        help="the room for snapshots; 0 keeps only records (default: half the free)",
    )
    parser.add_argument("--identity-path", metavar="FILE", help="keeps the peer id elsewhere; made if missing")
    parser.add_argument("--name", help="what other peers' logs call this one (default: HOSTNAME:PID)")
    parser.add_argument(
        "--relay",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="carry the traffic of peers that can't reach each other, as it does by default",
    )
    parser.add_argument("--relay-rate", type=_rate, metavar="MBIT", help="relay at most this many Mbit/s in all")
    options.add_http(parser.add_argument)
    # Launch scripts for Hivemind's seed pass these.
    for flag in ("--use-ipfs", "--use-auto-relay"):
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--refresh-period", help=argparse.SUPPRESS)


def _rate(text: str) -> float:
    """In bytes a second."""
    with contextlib.suppress(ValueError):
        if SLOWEST_RELAY <= (mbit := float(text)) < math.inf:
            return mbit * 1e6 / 8
    raise argparse.ArgumentTypeError(f"expected a number of Mbit/s, {SLOWEST_RELAY} or more, not {text!r}")


def _room(text: str) -> int:
    """In bytes."""
    with contextlib.suppress(ValueError):
        if 0 <= (gigabytes := float(text)) < 1e9:
            return math.ceil(gigabytes * 1e9)
    raise argparse.ArgumentTypeError(f"expected a number of GB, 0 or more, not {text!r}")


def run(arguments: argparse.Namespace) -> int:
    with contextlib.suppress(KeyboardInterrupt):
        for number in STOP_SIGNALS:
            signal.signal(number, _stop)
        _serve(arguments)
    return 0


def _stop(*_: object) -> None:
    for number in STOP_SIGNALS:  # shutdown is bounded, and a second signal would only cut off its goodbyes
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _serve(arguments: argparse.Namespace) -> None:
    from p2pavg.dht import DHT, log_visible_maddrs  # after the signal handlers, since this is most of start-up
    from p2pavg.seed.keeper import open_keeper
    from p2pavg.seed.recorder import open_recorder

    if arguments.relay_rate and not arguments.relay:
        raise UsageError("--relay-rate doesn't go with --no-relay")
    swarm_key = options.swarm_key(arguments)
    with contextlib.ExitStack() as stack:
        with usage_errors():
            listen = _choose_listen(arguments, swarm_key)
            folder = _open_folder(listen, arguments, stack)
            identity_path = arguments.identity_path
            dht = DHT(
                arguments.initial_peers,
                start=False,
                host_maddrs=listen,
                announce_maddrs=arguments.announce_maddrs,
                identity_path=folder.path / "identity.pem" if folder and identity_path is None else identity_path,
                name=arguments.name,
                swarm_key=swarm_key,
                startup_timeout=STARTUP_SECONDS,
                ensure_bootstrap_success=False,
                relay=arguments.relay,
                proxy=arguments.proxy,
                use_ipfs=arguments.use_ipfs,
            )
        if arguments.relay:
            _allow_more_sockets()
        config = dataclasses.replace(dht._config, relay_rate=arguments.relay_rate)
        recorders: list[Recorder] = []

        @contextlib.asynccontextmanager
        async def keep(kademlia: Kademlia) -> AsyncIterator[None]:
            async with (
                open_keeper(kademlia, folder, arguments.keep_gb) as keeper,
                open_recorder(kademlia, keeper.store, folder) as recorder,
            ):
                recorders.append(recorder)
                yield

        dht._make_seed(config, keep)
        stack.enter_context(dht)
        if arguments.http:
            stack.enter_context(_serving_http(dht, recorders[0], arguments.http))
        log_visible_maddrs(dht.get_visible_maddrs())
        while dht.is_alive():
            time.sleep(1)
    raise ShutdownError("the DHT stopped, for the reason logged above")


def _choose_listen(arguments: argparse.Namespace, swarm_key: bytes | None) -> tuple[Address, ...]:
    """By default on all interfaces, unless it joins a swarm that has no key."""
    from p2pavg.dht import settings

    initial_peers, in_addresses = settings.read_initial_peers(arguments.initial_peers)
    is_keyless = initial_peers and not (in_addresses or swarm_key or os.environ.get("P2PAVG_SWARM_KEY"))
    return settings.read_listen(arguments.host_maddrs or (None if is_keyless else ALL_INTERFACES), initial_peers)


def _default_folder(port: int) -> Path:
    """Under systemd's `StateDirectory=`, a service may have no home."""
    name = f"seed-{port}"
    if given := os.environ.get("STATE_DIRECTORY"):
        return Path(given.split(":")[0], name)
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not (state := state if state.is_absolute() else expand("~/.local/state")).is_absolute():
        raise OSError(None, "this user has no home folder")
    return state / "p2pavg" / name


def _open_folder(
    listen: Sequence[Address], arguments: argparse.Namespace, stack: contextlib.ExitStack
) -> Folder | None:
    """A seed that has no runs, and wasn't asked to keep any, still starts on a read-only file system."""
    from p2pavg.seed.folder import DATABASE, FolderRefusedError, open_folder

    given, port = arguments.data_dir, next((each.port for each in listen if each.port), None)
    path: Path | None = None
    if given == "":
        raise UsageError("--data-dir is empty")
    try:
        if given is None and port is None:
            raise OSError(None, "it listens on a random port")
        folder = stack.enter_context(open_folder(path := expand(given) if given else _default_folder(port or 0)))
    except FolderRefusedError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        why = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        why = f"{path} can't be used: {why}" if path else why
        if given or (path and os.path.exists(path / DATABASE)):  # noqa: PTH110 - pathlib's raises
            raise UsageError(why) from None
        if arguments.keep_gb:
            raise UsageError(f"--keep-gb needs --data-dir, since {why}") from None
        advice = "Pass --data-dir" + ("" if port else ", or a port in --host-maddrs")
        level = logging.WARNING if port else logging.INFO
        logger.log(level, "This seed keeps nothing on disk, since %s. %s, and runs outlive their trainers", why, advice)
        return None
    runs, what = len(folder.records), "only the records of " * (arguments.keep_gb == 0)
    logger.info("Keeping %sruns in %s, which has %d so far", what, folder.path, runs)
    return folder


def _allow_more_sockets() -> None:
    """The usual soft limit of 1,024 would leave a relay 128 circuits, which eight trainers can fill."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = RELAY_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(RELAY_DESCRIPTORS, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(OSError, ValueError):  # macOS has a limit of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _serving_http(dht: DHT, recorder: Recorder, address: Address) -> contextlib.AbstractContextManager[str]:
    from p2pavg.diagnose import server

    def source(_: bool) -> Awaitable[Diagnosis]:
        return dht._service.submit(lambda _: recorder.diagnose())

    return server.serving(address, source, options.CRAWL_INTERVAL, dht._config.key)

"""`p2pavg dht`: a seed, which runs until SIGINT or SIGTERM."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import logging
import math
import signal
import time
from typing import TYPE_CHECKING

from p2pavg.cli import options
from p2pavg.cli.options import STOP_SIGNALS, UsageError, usage_errors
from p2pavg.errors import ShutdownError

if TYPE_CHECKING:
    from p2pavg.dht import DHT
    from p2pavg.net.node import NodeConfig

logger = logging.getLogger(__name__)

RELAY_DESCRIPTORS = 8192
SLOWEST_RELAY = 0.1  # Mbit/s
ALL_INTERFACES = "/ip4/0.0.0.0/tcp/0"
STARTUP_SECONDS = 2.0  # for initial peers that don't answer, before the address is logged regardless


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_swarm_options(parser)
    options.add_addresses(parser, "--host-maddrs", f"where to listen (default: {ALL_INTERFACES}, any free port)")
    options.add_addresses(parser, "--announce-maddrs", "where others reach this peer, if not where it listens")
    parser.add_argument("--identity-path", metavar="FILE", help="keeps the peer id across restarts; made if missing")
    parser.add_argument("--name", help="what other peers' logs call this one (default: HOSTNAME:PID)")
    parser.add_argument(
        "--relay",
        action=argparse.BooleanOptionalAction,
        help="carry the traffic of peers that can't reach each other (default: with a swarm key, or on loopback alone)",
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

    with usage_errors():
        dht = DHT(
            arguments.initial_peers,
            start=False,
            host_maddrs=arguments.host_maddrs or ALL_INTERFACES,
            announce_maddrs=arguments.announce_maddrs,
            identity_path=arguments.identity_path,
            name=arguments.name,
            swarm_key=options.swarm_key(arguments),
            startup_timeout=STARTUP_SECONDS,
            ensure_bootstrap_success=False,
            proxy=arguments.proxy,
            use_ipfs=arguments.use_ipfs,
        )
    dht._revise(lambda config: _with_relay(config, arguments))
    with dht, contextlib.ExitStack() as stack:
        if arguments.http:
            stack.enter_context(_serving_http(dht, arguments))
        log_visible_maddrs(dht.get_visible_maddrs())
        while dht.is_alive():
            time.sleep(1)
    raise ShutdownError("the DHT stopped, for the reason logged above")


def _with_relay(config: NodeConfig, arguments: argparse.Namespace) -> NodeConfig:
    """Unasked, a seed relays only where strangers can't use it."""
    closed = config.psk is not None or all(address.is_loopback for address in config.listen)
    relay = closed if arguments.relay is None else arguments.relay
    if arguments.relay_rate and not relay:
        raise UsageError("--relay-rate needs a relay: pass --relay, or a swarm key")
    if not relay and arguments.relay is None:
        logger.info("Not relaying for peers behind NAT, since there is no swarm key. --relay does so regardless")
    if relay:
        _allow_more_sockets()
    return dataclasses.replace(config, relay=relay, relay_rate=arguments.relay_rate)


def _allow_more_sockets() -> None:
    """The usual soft limit of 1,024 would leave a relay 128 circuits, which eight trainers can fill."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = RELAY_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(RELAY_DESCRIPTORS, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(OSError, ValueError):  # macOS has a limit of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _serving_http(dht: DHT, arguments: argparse.Namespace) -> contextlib.AbstractContextManager[str]:
    """The crawl starts where the seed listens, since its announced address may not work from inside."""
    from p2pavg.dht.settings import read_initial_peers
    from p2pavg.diagnose import server
    from p2pavg.diagnose.diagnosis import Survey

    kademlia = dht._service.wait()
    node, others = kademlia.node, [each.address for each in kademlia.initial_peers if not each.is_self]
    survey = Survey([*read_initial_peers(node.listening[0]), *others], node.config.psk)
    return server.serving(arguments.http, server.crawling(survey), options.CRAWL_INTERVAL)

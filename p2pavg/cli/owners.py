"""What the owners' commands share."""

from __future__ import annotations

import argparse
import logging

from p2pavg.cli import options
from p2pavg.cli.options import UsageError
from p2pavg.dht import DHT
from p2pavg.net.access.text import check_guest_name
from p2pavg.run.keeping.ordering import Delivery

logger = logging.getLogger(__name__)

TIMEOUT = 5.0


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_swarm_options(parser)
    options.add_seconds(parser, "--timeout", TIMEOUT, "for one peer to answer")


def add_run_id(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--run-id", type=options.run_id, required=True, metavar="RUN", help="as `p2pavg runs` lists it")


def add_name(parser: argparse.ArgumentParser, explanation: str) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help=explanation)


def read_name(arguments: argparse.Namespace) -> str:
    """`--initial-peers` takes all that follows it, and no name looks like an address."""
    peers = arguments.initial_peers
    if arguments.name is None and peers and not {":", "/"} & set(peers[-1]):
        arguments.name = peers.pop()
    if arguments.name is None:
        raise UsageError("give the guest's NAME")
    with options.usage_errors():
        return check_guest_name(arguments.name.strip())


def client(arguments: argparse.Namespace) -> DHT:
    """It isn't started."""
    dht = options.client(arguments)
    if guest := dht._config.key.guest:
        raise UsageError(f"only an owner can do that, with the swarm key, and this is the invitation of {guest!r}")
    return dht


def keyed_client(arguments: argparse.Namespace) -> DHT:
    """For a command about guests, which a swarm with no key can't have."""
    dht = client(arguments)
    if not dht._config.key.psk:
        raise UsageError("this needs the swarm key: give the seed's whole address, which ends in /key/...")
    return dht


def report(delivery: Delivery) -> None:
    for problem in delivery.problems:
        logger.warning("%s%s", problem[0].upper(), problem[1:])
    if not delivery.stored_by:
        logger.warning(
            "No owner's seed has stored the order, so it lasts only while a peer that has heard it is running. Give it "
            "again once a seed with a fixed port or --data-dir is up"
        )

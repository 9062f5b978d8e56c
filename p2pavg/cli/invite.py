"""`p2pavg invite`: one line, with which a guest joins. It needs no peer to be up, but checks what it can if one is."""

from __future__ import annotations

import argparse
import logging
import math
import re
import secrets
import time

from p2pavg.cli import options, owners
from p2pavg.cli.options import UsageError
from p2pavg.dht import DHT
from p2pavg.dht.join import JoinError
from p2pavg.errors import DialFailure
from p2pavg.net.access.gate import day_of
from p2pavg.net.access.key import KEY_BYTES
from p2pavg.net.access.text import write_invitation

logger = logging.getLogger(__name__)

TIMEOUT = 3.0
UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}
LONGEST = 100 * UNITS["y"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    owners.add_name(parser, "what the page and the ledger call this guest, whose machines all share the invitation")
    options.add_swarm_options(parser)
    parser.add_argument(
        "--expires", type=_duration, default="90d", metavar="TIME", help="such as 12h, 30d, 4w or 1y (default: 90d)"
    )
    options.add_seconds(parser, "--timeout", TIMEOUT, "for the check that the swarm takes it")


def _duration(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([smhdwy])", text.strip())
    if match and 1 <= (seconds := float(match[1]) * UNITS[match[2]]) <= LONGEST:
        return seconds
    raise argparse.ArgumentTypeError(f"expected a number and one of s, m, h, d, w or y, up to 100y, not {text!r}")


def run(arguments: argparse.Namespace) -> int:
    name, dht = owners.read_name(arguments), owners.keyed_client(arguments)
    if not dht._access.can_invite:
        raise UsageError(
            "p2pavg didn't generate this swarm key, so a guest could guess it offline, and become an owner. Make one "
            "with `p2pavg keygen`, and restart every peer with it"
        )
    _check_swarm(dht, name)
    expires = math.ceil(time.time() + arguments.expires)
    invitation = write_invitation(dht._config.key.invite(name, expires, secrets.token_bytes(KEY_BYTES)))
    print(f"{','.join(map(str, dht.initial_peers))}/key/{invitation}")
    logger.info(
        "With that line as P2PAVG_INITIAL_PEERS, %r can join until %s. Send it privately", name, day_of(expires)
    )
    if all(each.is_loopback for each in dht.initial_peers):
        logger.warning("Its address works only on this machine. For another, put the seed's public one before /key/")
    return 0


def _check_swarm(dht: DHT, name: str) -> None:
    try:
        with dht:
            is_revoked = dht._service.wait().node.gate.revocation_of(name)
    except JoinError as error:
        if DialFailure.WRONG_KEY in error.failures:
            raise UsageError(f"the invitation wouldn't work, since {error}") from None
        logger.warning("The invitation wasn't checked against the swarm, since %s", error)
        return
    if is_revoked:
        raise UsageError(f"the name {name!r} has been revoked for good; choose another")

"""`p2pavg revoke`: void a guest's name."""

from __future__ import annotations

import argparse
import logging

from p2pavg.cli import owners
from p2pavg.net.access.orders import guest_subject
from p2pavg.reminders import listed
from p2pavg.run.keeping.ordering import revoke

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    owners.add_name(parser, "the name in the guest's invitation, which can't be used again")
    owners.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    name, dht = owners.read_name(arguments), owners.keyed_client(arguments)
    with dht:
        delivery = dht._service.run(lambda kademlia: revoke(kademlia, name, arguments.timeout))
    print(f"Revoked {name!r}." + (f" Stored by {listed(delivery.stored_by)}." if delivery.stored_by else ""))
    owners.report(delivery)
    if delivery.stored_by and guest_subject(name) not in map(guest_subject, delivery.guests):
        logger.warning(
            "Check the name: no guest %r has come to a seed since that started. The guests that have: %s. A peer that "
            "has the swarm key itself can be put out only by changing the key",
            name,
            listed(map(repr, sorted(delivery.guests))) or "none",
        )
    return 0

"""What the DHT has of runs, as leases: each run's record, the list of runs, and the seeds that keep them."""

from __future__ import annotations

import weakref
from typing import Annotated

import msgspec

from p2pavg.dht.kademlia import Kademlia
from p2pavg.net import wire
from p2pavg.net.wire import Contact, Message
from p2pavg.run.orders import orders_of
from p2pavg.run.record import Record, RunId, merged

RENEWAL_SECONDS = 3600.0
LASTING_SECONDS = 86400.0 + RENEWAL_SECONDS  # a day beyond the last trainer
SEED_RENEWAL_SECONDS = 60.0
MAX_LISTED = 1024  # by one peer
MAX_SEEDS = 16
_RUNS, _SEEDS = "runs", "seeds"


class Listing(Message, frozen=True):
    run_id: RunId
    model: Annotated[bytes, msgspec.Meta(max_length=32)]  # equal for runs whose trainers could share a state


class _Listings(Message, frozen=True):
    runs: Annotated[tuple[Listing, ...], msgspec.Meta(max_length=MAX_LISTED)]


# A peer has one lease under a key, so that names all the runs that it has listed.
_listed: weakref.WeakKeyDictionary[Kademlia, dict[str, Listing]] = weakref.WeakKeyDictionary()


async def read_record(dht: Kademlia, run_id: str) -> Record | None:
    found, orders = await dht.fetch_as(f"{_RUNS}/{run_id}", Record), orders_of(dht.node.gate, run_id)
    return merged(orders.vet_record(each) for _, each in found if each.run_id == run_id)


async def write_record(dht: Kademlia, record: Record) -> bool:
    return await dht.publish(f"{_RUNS}/{record.run_id}", wire.encode(record), LASTING_SECONDS)


async def read_listings(dht: Kademlia) -> list[Listing]:
    found = {each for _, listings in await dht.fetch_as(_RUNS, _Listings) for each in listings.runs}
    return sorted(found, key=lambda each: (each.run_id, each.model))


async def write_listing(dht: Kademlia, listing: Listing) -> bool:
    own = _listed.setdefault(dht, {})
    own.pop(listing.run_id, None)
    own[listing.run_id] = listing
    if len(own) > MAX_LISTED:
        del own[next(iter(own))]
    return await dht.publish(_RUNS, wire.encode(_Listings(tuple(own.values()))), LASTING_SECONDS)


async def read_seeds(dht: Kademlia) -> list[Contact]:
    """But for this peer."""
    found = await dht.fetch_as(_SEEDS, Contact)
    return [each for lease, each in found if dht.node.peer_id != lease.peer_id == each.peer_id][:MAX_SEEDS]


async def announce_seed(dht: Kademlia) -> bool:
    return await dht.publish(_SEEDS, wire.encode(dht.node.contact), 3 * SEED_RENEWAL_SECONDS)


def initial_peers(dht: Kademlia) -> list[Contact]:
    """They may be seeds, and one that has only just started has no lease yet."""
    return [each.link.contact for each in dht.initial_peers if each.link][:MAX_SEEDS]

"""How an owner gives an order, and learns that it holds. Only an owner's seed is believed.

1. A revocation goes out at once, and then the seeds are asked to store it.
2. A rollback goes only to a seed that has the snapshot. That checks it and stores the order before anybody else hears,
   so no run is sent back to a state that nobody has.
3. A run is forgotten only if none of its trainers may be alive.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from p2pavg.dht.kademlia import Kademlia
from p2pavg.errors import DialError, NetworkError, P2PAvgError, RemoteError
from p2pavg.net.access.orders import DIGEST_BYTES, MAX_ORDERS, Order, revocation
from p2pavg.net.node import Node
from p2pavg.net.rpc import MAX_CALL_SECONDS
from p2pavg.net.tasks import open_tasks
from p2pavg.net.transport.dialler import PROVES_ABSENCE
from p2pavg.net.wire import Contact, printable
from p2pavg.reminders import listed
from p2pavg.run.keeping import directory
from p2pavg.run.keeping.inquiry import Answers, inquire, read_trainers, snapshot_at
from p2pavg.run.keeping.messages import STORE_ORDERS, Inquiry, OrdersToStore
from p2pavg.run.lineage import Lineage
from p2pavg.run.orders import forget_order, rollback_order

MAX_BIRTHS = 16  # that one command forgets, since a guest can make them up and each takes an order


class OrderError(P2PAvgError):
    """The order wasn't given, or nobody took it."""


@dataclass
class Delivery:
    stored_by: list[Contact] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # of the seeds that didn't store it
    guests: set[str] = field(default_factory=set)  # whom the seeds have seen


class RolledBack(NamedTuple):
    target: Lineage
    saved: float
    generation: int
    seed: Contact
    trainers: int


def _check_room(node: Node, orders: Sequence[Order]) -> None:
    if not node.gate.has_room_for(orders):
        raise OrderError(f"the swarm is at its limit of {MAX_ORDERS:,} orders of that kind")


async def _deliver(dht: Kademlia, orders: Sequence[Order], timeout: float) -> Delivery:
    """A call follows the orders on its connection, so even a refusal shows that they have arrived."""
    node, delivery, is_heard = dht.node, Delivery(), False
    _check_room(node, orders)
    node.gate.add(orders)
    seeds = {each.peer_id: each for each in await directory.read_seeds(dht)}
    neighbours = {link.contact.peer_id: link.contact for link in node.links.values() if link.connections}

    async def tell(contact: Contact) -> None:
        nonlocal is_heard
        try:
            stored = await node.call(contact, STORE_ORDERS, OrdersToStore(tuple(orders)), timeout)
        except NetworkError as error:
            if isinstance(error, RemoteError):
                is_heard = True
            if contact.peer_id in seeds:
                delivery.problems.append(f"the seed {contact} didn't store it: {error}")
            return
        is_heard = True
        if stored.obstacle:
            delivery.problems.append(f"the seed {contact} didn't store it: {printable(stored.obstacle)}")
        elif node.is_owner(contact.peer_id):
            delivery.stored_by.append(contact)
        delivery.guests.update(map(printable, stored.guests))

    async with open_tasks(wait=True) as tasks:
        for contact in (seeds | neighbours).values():
            tasks.start_soon(tell, contact)
    if not is_heard:
        raise OrderError("no peer has confirmed that it has the order, so it may not hold. Give it again")
    return delivery


async def revoke(dht: Kademlia, name: str, timeout: float) -> Delivery:
    return await _deliver(dht, [revocation(dht.node.gate.key, name)], timeout)


async def _look_at(dht: Kademlia, run_id: str, timeout: float) -> Answers:
    answers = await inquire(dht, Inquiry(run_id), timeout)
    if answers.record is None and not answers.trainers:
        raise OrderError(f"the swarm doesn't know the run {run_id!r}. `p2pavg runs` lists the runs")
    return answers


async def roll_back(dht: Kademlia, run_id: str, epoch: int, generation: int | None, timeout: float) -> RolledBack:
    """To the newest snapshot at or before `epoch`, in the present history or that of `generation`."""
    node, answers = dht.node, await _look_at(dht, run_id, timeout)
    kept = [(seed, it) for seed, it in answers.snapshots(generation) if it.lineage.birth and seed not in answers.guests]
    if (found := snapshot_at(kept, epoch)) is None:
        epochs = listed(sorted({each.lineage.epoch for _, each in kept}))
        history = "" if generation is None else f" in the history of generation {generation}"
        has = f"There are some of epoch {epochs}" if kept else "`p2pavg runs --run-id RUN` lists the snapshots"
        silent = "".join(f". {each} gave no answer: {why}" for each, why in answers.errors.items())
        raise OrderError(
            f"no owner's seed has a snapshot of {run_id!r} at or before epoch {epoch}{history}. {has}{silent}"
        )
    seed, chosen = found
    target, new, salt = chosen.lineage, answers.era[0] + 1, node.env.rng.randbytes(DIGEST_BYTES)
    _check_room(node, [order := rollback_order(node.gate.key, run_id, target, chosen.saved, new, salt)])
    try:
        await node.call(seed, STORE_ORDERS, OrdersToStore((order,), run_id), MAX_CALL_SECONDS)
    except RemoteError as error:
        raise OrderError(f"nothing was rolled back, since {seed} can't keep epoch {target.epoch}: {error}") from None
    except NetworkError as error:
        why = f"the seed {seed} gave no answer ({error}), and may have taken the order. `p2pavg runs` shows if so"
        raise OrderError(why) from None
    return RolledBack(target, chosen.saved, new, seed, len(answers.trainers))


async def check_forgettable(dht: Kademlia, run_id: str, timeout: float) -> Answers:
    answers = await _look_at(dht, run_id, timeout)
    if answers.trainers:
        raise OrderError(f"the run {run_id!r} has trainers: {listed(answers.trainers)}. Stop them first")
    unsure: list[Contact] = []

    async def look_for(trainer: Contact) -> None:
        unsure.append(trainer)
        with dht.node.pulse.patience(timeout):
            try:
                await dht.node.connect(trainer)
            except DialError as error:
                if error.failure in PROVES_ABSENCE:
                    unsure.remove(trainer)

    async with open_tasks(wait=True) as tasks:
        for trainer in await read_trainers(dht, run_id):
            tasks.start_soon(look_for, trainer)
    if unsure:
        raise OrderError(
            f"the run {run_id!r} may still have trainers: {listed(unsure)} gave no answer. One that has died drops "
            "off the list within a few minutes"
        )
    return answers


async def forget(dht: Kademlia, run_id: str, timeout: float) -> Delivery:
    """A record that another had hidden shows once that is gone, so it looks again."""
    answers, delivery, left = await check_forgettable(dht, run_id, timeout), Delivery(), MAX_BIRTHS
    while not answers.trainers and (births := _births(answers)):  # or a new run has taken the id already
        if not left:
            raise OrderError(
                f"{MAX_BIRTHS} runs of that id were forgotten, and there are more. If a guest makes them up, revoke "
                "it. Then forget again"
            )
        orders = [forget_order(dht.node.gate.key, run_id, each) for each in births[:left]]
        delivery, left = await _deliver(dht, orders, timeout), left - len(orders)
        answers = await inquire(dht, Inquiry(run_id), timeout)
    return delivery


def _births(answers: Answers) -> list[bytes]:
    owners = replace(
        answers, seeds={seed: about for seed, about in answers.seeds.items() if seed not in answers.guests}
    )
    named = [*owners.lineages, *([answers.record.lineage] if answers.record else [])]
    return [each for each in dict.fromkeys(each.birth for each in named) if each]

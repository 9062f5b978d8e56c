"""Asking a run's trainers, and the seeds, what they have of it."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import trio

from p2pavg.dht.kademlia import Kademlia
from p2pavg.errors import NetworkError, RemoteError
from p2pavg.matchmaking.roster import read_members
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.tasks import open_tasks
from p2pavg.net.wire import Contact, Method
from p2pavg.run.keeping import directory
from p2pavg.run.keeping.messages import ASK_SEED, About, Inquiry, Served, ask_trainer
from p2pavg.run.lineage import FIRST_ERA, Era, Lineage, outranks
from p2pavg.run.orders import RunOrders, orders_of
from p2pavg.run.record import Record, merged

GUESS_SECONDS = 3.0  # for an initial peer that isn't known to be a seed

# For a reader on a trainer's own node, which can't dial itself.
_own: weakref.WeakKeyDictionary[Node, dict[str, Callable[[Link | None, Inquiry], About]]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def answering(node: Node, run_id: str, answer: Callable[[Link | None, Inquiry], About]) -> Iterator[None]:
    """As a trainer of that run."""

    async def serve(link: Link, inquiry: Inquiry) -> About:
        return answer(link, inquiry)

    own = _own.setdefault(node, {})
    own[run_id] = answer
    node.rpc.serve(method := ask_trainer(run_id), serve)
    try:
        yield
    finally:
        node.rpc.withdraw(method)
        del own[run_id]


@dataclass
class Answers:
    stored: Record | None = None  # in the DHT
    trainers: dict[Contact, About] = field(default_factory=dict)
    seeds: dict[Contact, About] = field(default_factory=dict)
    errors: dict[Contact, str] = field(default_factory=dict)  # for each that gave no answer
    silent: list[Contact] = field(default_factory=list)  # the guesses that didn't even say that they aren't seeds
    guests: set[Contact] = field(default_factory=set)  # the seeds that aren't known to be an owner's
    orders: RunOrders = field(default_factory=lambda: RunOrders(""))

    @property
    def record(self) -> Record | None:
        return self.orders.applied_to(merged(self._records))

    @property
    def _records(self) -> list[Record | None]:
        return [self.stored, *(each.record for each in (self.trainers | self.seeds).values())]

    @property
    def lineages(self) -> list[Lineage]:
        """All that anybody has named."""
        served = (each.latest for about in (self.trainers | self.seeds).values() for each in about.served)
        starts = (each.start for each in self.orders.rollbacks.values())
        return [*(each.lineage for each in self._records if each), *served, *starts]

    @property
    def era(self) -> Era:
        return max((each.era for each in self.lineages), default=FIRST_ERA)

    def snapshots(self, generation: int | None = None) -> list[tuple[Contact, Served]]:
        """Those of the seeds that are in the present history, or in that of `generation`."""
        eras = [each.era for each in self.lineages if generation in (None, each.generation)]
        kept = ((seed, each) for seed, about in self.seeds.items() for each in about.served)
        return [(seed, each) for seed, each in kept if eras and self.orders.leads_to(each.lineage, max(eras))]

    @property
    def final(self) -> Lineage | None:
        """None also where the next round will clear it: a trainer goes on, or a seed has a better state for one."""
        if (end := record.finished if (record := self.record) else None) is None:
            return None
        goes_on = any(each.is_training and not each.is_behind for each in self.trainers.values())
        is_passed = any(outranks(each.latest, end) for about in self.seeds.values() for each in about.served)
        return None if goes_on or is_passed else end


def snapshot_at(snapshots: Iterable[tuple[Contact, Served]], epoch: int) -> tuple[Contact, Served] | None:
    """The newest of one history at or before that epoch. Each seed's must be in the order in which they came.

    An epoch is a donor's word, and only that order is the seed's. So a snapshot never displaces an earlier one of its
    epoch, and one that came after the run had passed `epoch` counts only if nothing else is there.
    """
    passed: set[Contact] = set()
    firsts: dict[tuple[Contact, int], tuple[bool, Served]] = {}
    for seed, each in snapshots:
        if each.lineage.epoch > epoch:
            passed.add(seed)
        else:
            firsts.setdefault((seed, each.lineage.epoch), (seed not in passed, each))
    best = max(firsts, key=lambda key: (firsts[key][0], key[1], -firsts[key][1].saved), default=None)
    return best and (best[0], firsts[best][1])


@dataclass
class Whom:
    trainers: Iterable[Contact] = ()
    seeds: Iterable[Contact] = ()
    guesses: Iterable[Contact] = ()  # that may be seeds


async def ask(
    node: Node, whom: Whom, inquiry: Inquiry, timeout: float, wait_after: Callable[[About], float] = lambda _: math.inf
) -> Answers:
    """`wait_after` says how long the rest have, once one has answered."""
    answers, run_id = Answers(), inquiry.run_id

    async def ask_one(contact: Contact, method: Method[Inquiry, About], *, is_guess: bool = False) -> None:
        try:
            if contact.peer_id != node.peer_id:
                about = await node.call(contact, method, inquiry, min(timeout, GUESS_SECONDS) if is_guess else timeout)
            elif own := _own.get(node, {}).get(run_id):
                about = own(None, inquiry)
            else:
                raise NetworkError("it has shut down")
            if about.record and about.record.run_id != run_id:
                raise NetworkError("it answered about another run")
        except NetworkError as error:
            if not is_guess:
                answers.errors[contact] = str(error)
            elif not isinstance(error, RemoteError):
                answers.silent.append(contact)
            return
        answers.errors.pop(contact, None)
        about = about.vetted(orders_of(node.gate, run_id))
        if method is ASK_SEED and not node.is_owner(contact.peer_id):
            answers.guests.add(contact)
        (answers.seeds if method is ASK_SEED else answers.trainers)[contact] = about
        asking.cancel_scope.deadline = min(asking.cancel_scope.deadline, trio.current_time() + wait_after(about))

    trainers, seeds = ({each.peer_id: each for each in some} for some in (whom.trainers, whom.seeds))
    guesses = {each.peer_id: each for each in whom.guesses}
    seeds |= {peer_id: each for peer_id, each in guesses.items() if peer_id in seeds}  # newer than a lease may be
    answers.errors = dict.fromkeys([*trainers.values(), *seeds.values()], "it doesn't answer")
    async with open_tasks(wait=True) as asking:
        for contact in trainers.values():
            asking.start_soon(ask_one, contact, ask_trainer(run_id))
        for peer_id, contact in (guesses | seeds).items():
            asking.start_soon(functools.partial(ask_one, contact, ASK_SEED, is_guess=peer_id not in seeds))
    answers.orders = orders_of(node.gate, run_id)
    return answers


async def read_trainers(dht: Kademlia, run_id: str) -> list[Contact]:
    """Some may have died."""
    return [member.contact for member, _ in await read_members(dht, run_id)]


async def inquire(
    dht: Kademlia,
    inquiry: Inquiry,
    timeout: float,
    *,
    choose_trainers: Callable[[list[Contact]], Iterable[Contact]] | None = list,
    wait_after: Callable[[About], float] = lambda _: math.inf,
) -> Answers:
    """Read the record, and ask the seeds and the chosen trainers."""
    whom, stored = Whom(), None

    async def find_record() -> None:
        nonlocal stored
        stored = await directory.read_record(dht, inquiry.run_id)

    async def find_seeds() -> None:
        whom.seeds = await directory.read_seeds(dht)

    async with open_tasks(wait=True) as tasks:
        tasks.start_soon(find_record)
        tasks.start_soon(find_seeds)
        if choose_trainers:
            whom.trainers = choose_trainers(await read_trainers(dht, inquiry.run_id))
    whom.guesses = directory.initial_peers(dht)
    answers = await ask(dht.node, whom, inquiry, timeout, wait_after)
    answers.stored = stored
    return answers

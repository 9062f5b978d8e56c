"""Puts one question to one peer. The observer is no node: it doesn't listen, and has no routing table or links."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

import trio

from p2pavg.errors import DialError, ProtocolError
from p2pavg.net import wire
from p2pavg.net.access.gate import Gate
from p2pavg.net.access.key import Key
from p2pavg.net.address import Address
from p2pavg.net.host.environment import Environment
from p2pavg.net.identity import Identity, PeerID
from p2pavg.net.pulse import Pulse
from p2pavg.net.tasks import open_tasks
from p2pavg.net.transport.dialler import Dialler
from p2pavg.net.transport.handshake import Handshaker, Hello, Purpose
from p2pavg.net.transport.proxy import Proxy
from p2pavg.net.wire import Contact
from p2pavg.status.messages import MAX_HISTORY, MAX_STATUS, AskHistory, AskStatus, Question, StatusAnswer

TICK = 0.1
NOTABLE_STALL = 10.0


class TimedAnswer(NamedTuple):
    answer: StatusAnswer
    address: Address  # where it came from, with that peer's id
    ip: str
    asked: float  # on trio's clock
    answered: float
    is_guests: bool  # the peer that was dialled is a guest


class Observer:
    def __init__(self, env: Environment, key: Key, timeout: float, proxy: Proxy | None) -> None:
        self.env, self.timeout = env, timeout
        self.pulse = Pulse(3 * NOTABLE_STALL)
        self.pulse.interval = TICK
        identity = Identity(env.rng.randbytes(32))
        contact = Contact(identity.peer_id, 0, key.guest or "p2pavg diagnose", ())
        self._gate = Gate(key, env.wall_time)
        handshaker = Handshaker(identity, self._gate, env)
        self._dialler = Dialler(
            env, self.pulse, handshaker, lambda why: Hello(contact, why, env.wall_time()), timeout, proxy
        )

    async def ask(
        self,
        addresses: Sequence[Address],
        peer_id: PeerID | None,
        question: Question,
        on_error: Callable[[Address, DialError], None] | None = None,
    ) -> TimedAnswer:
        """Raises NetworkError. The caller bounds the wait for the answer. Without an id, only one address is tried."""
        if peer_id is None:
            channel, hello, address = await self._dialler.dial(addresses[0], Purpose.OBSERVE)
        else:
            channel, hello, address = await self._dialler.race(addresses, peer_id, Purpose.OBSERVE, on_error)
        try:
            asked = trio.current_time()
            await channel.send(wire.encode(question))
            data = await channel.receive(MAX_HISTORY if isinstance(question, AskHistory) else MAX_STATUS)
            answered = trio.current_time()
        finally:
            channel.close()
        where = (address or addresses[0]).with_peer(hello.contact.peer_id)
        self._gate.add((answer := StatusAnswer.read(data)).revocations)
        if answer.status and isinstance(question, AskStatus) and channel.grant:
            if answer.status.contact.name != channel.grant.name:
                raise ProtocolError(f"the guest {channel.grant.name!r} gave another name")
        return TimedAnswer(answer, where, channel.remote_ip, asked, answered, channel.grant is not None)


@asynccontextmanager
async def open_observer(
    env: Environment, key: Key, timeout: float, proxy: Proxy | None = None
) -> AsyncIterator[Observer]:
    observer = Observer(env, key, timeout, proxy)
    async with open_tasks() as tasks:
        tasks.start_soon(observer.pulse.run)
        yield observer

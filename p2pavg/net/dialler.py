"""Opens channels: the first of a peer's addresses to finish the handshake wins."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import trio

from p2pavg.errors import DialError, DialFailure
from p2pavg.net.address import Address
from p2pavg.net.channel import Channel
from p2pavg.net.environment import Environment, Stream
from p2pavg.net.handshake import Handshaker, Hello, Purpose
from p2pavg.net.identity import PeerID
from p2pavg.net.pulse import Pulse
from p2pavg.net.tasks import open_tasks

STAGGER = 0.25  # an address's head start on the next
# When addresses fail in different ways, the one that says most is reported. Proof that the peer is gone comes last,
# because it holds only if every address gives it.
_TELLING = (
    DialFailure.DUPLICATE_IDENTITY,
    DialFailure.WRONG_KEY,
    DialFailure.WRONG_VERSION,
    DialFailure.BUSY,
    DialFailure.SILENT,
    DialFailure.CLOSED,
    DialFailure.UNREACHABLE,
    DialFailure.UNRESOLVED,
    DialFailure.WRONG_PEER,
    DialFailure.NOT_P2PAVG,
    DialFailure.REFUSED,
    DialFailure.SELF,
)


class Dialled(NamedTuple):
    channel: Channel
    hello: Hello
    address: Address


class Dialler:
    def __init__(
        self, env: Environment, pulse: Pulse, handshaker: Handshaker, hello: Callable[[Purpose], Hello], timeout: float
    ) -> None:
        self.timeout = timeout
        self._env, self._pulse, self._handshaker, self._hello = env, pulse, handshaker, hello

    async def dial(self, address: Address, purpose: Purpose, timeout: float | None = None) -> Dialled:
        """Raises DialError. An address with a peer id accepts that peer alone."""
        timeout = timeout or self.timeout
        stream = None
        with self._pulse.patience(timeout):
            stream = await self._env.connect(address)
            return Dialled(*await self.greet(stream, purpose, address.peer_id), address.with_peer(None))
        if stream is None:
            raise DialError(
                DialFailure.UNREACHABLE, f"no answer in {timeout:g} s: the host is down, or a firewall drops the port"
            )
        raise DialError(
            DialFailure.SILENT,
            f"it accepted the connection but stayed silent for {timeout:g} s: a frozen peer, or not a p2pavg port",
        )

    async def greet(self, stream: Stream, purpose: Purpose, peer_id: PeerID | None) -> tuple[Channel, Hello]:
        channel = Channel(stream, self._env, self._pulse)
        try:
            return channel, await self._handshaker.dial(channel, self._hello(purpose), peer_id)
        except BaseException:
            channel.close()
            raise

    async def race(
        self,
        addresses: Sequence[Address],
        peer_id: PeerID,
        purpose: Purpose,
        on_error: Callable[[Address, DialError], None] | None = None,
    ) -> Dialled:
        """Raises DialError. Among several addresses, `on_error` learns of each failure while the others go on."""
        if not addresses:
            raise DialError(DialFailure.UNREACHABLE, "it is a client, which can't be dialled")
        if len(addresses) == 1:
            return await self.dial(addresses[0].with_peer(peer_id), purpose)
        winners: list[Dialled] = []
        errors: list[DialError] = []

        async def attempt(address: Address, failed: trio.Event) -> None:
            try:
                winners.append(await self.dial(address.with_peer(peer_id), purpose))
                nursery.cancel_scope.cancel()
            except DialError as error:
                errors.append(error)
                failed.set()
                if on_error:
                    on_error(address, error)

        try:
            async with open_tasks(wait=True) as nursery:
                for address in addresses:
                    nursery.start_soon(attempt, address, failed := trio.Event())
                    with trio.move_on_after(STAGGER):
                        await failed.wait()
            if winners:
                return winners.pop(0)
        finally:
            for loser in winners:
                loser.channel.close()
        raise min(errors, key=lambda error: _TELLING.index(error.failure))

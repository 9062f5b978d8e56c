"""Opens channels: the first of a peer's addresses to finish the handshake wins."""

from __future__ import annotations

import functools
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from p2pavg.errors import DialError, DialFailure
from p2pavg.net.address import Address
from p2pavg.net.host.environment import Environment, Port
from p2pavg.net.identity import PeerID
from p2pavg.net.pulse import Pulse
from p2pavg.net.tasks import first_of
from p2pavg.net.transport.channel import Channel
from p2pavg.net.transport.handshake import Handshaker, Hello, Purpose
from p2pavg.net.transport.proxy import Proxy

STAGGER = 0.25  # an address's head start on the next
PROVES_ABSENCE = (DialFailure.REFUSED, DialFailure.WRONG_PEER, DialFailure.NOT_P2PAVG, DialFailure.SELF)


class Dialled(NamedTuple):
    channel: Channel
    hello: Hello
    address: Address | None  # where a direct route led


class Dialler:
    def __init__(
        self,
        env: Environment,
        pulse: Pulse,
        handshaker: Handshaker,
        hello: Callable[[Purpose], Hello],
        timeout: float,
        proxy: Proxy | None = None,
    ) -> None:
        self.timeout = timeout
        self._env, self._pulse, self._handshaker, self._hello, self._proxy = env, pulse, handshaker, hello, proxy

    async def dial(
        self,
        address: Address,
        purpose: Purpose,
        timeout: float | None = None,
        *,
        ticket: bytes = b"",
        port: Port | None = None,
        connect_timeout: float | None = None,
    ) -> Dialled:
        """Raises DialError. An address with a peer id accepts that peer alone."""
        timeout = timeout or self.timeout
        channel = None
        with self._pulse.patience(timeout):
            with self._pulse.patience(connect_timeout or math.inf):
                channel = await self._connect(address, port)
            if channel is None:
                raise DialError(DialFailure.UNREACHABLE, f"no answer in {connect_timeout:g} s")
            return Dialled(
                channel, await self.greet(channel, purpose, address.peer_id, ticket), address.with_peer(None)
            )
        if channel is None and self._proxy:
            raise DialError(
                DialFailure.UNREACHABLE, f"no answer in {timeout:g} s through the proxy {self._proxy.address}"
            )
        if channel is None:
            raise DialError(
                DialFailure.UNREACHABLE, f"no answer in {timeout:g} s: the host is down, or a firewall drops the port"
            )
        if channel.arrived:
            raise DialError(
                DialFailure.SILENT, f"it answered, but its handshake took over {timeout:g} s: a link may be saturated"
            )
        raise DialError(
            DialFailure.SILENT,
            f"it accepted the connection but stayed silent for {timeout:g} s: a frozen peer, or not a p2pavg port",
        )

    async def _connect(self, address: Address, port: Port | None) -> Channel:
        """With a proxy, a private address is first tried without it: the peer may be of the same cluster.

        A proxy on another machine is never asked for a loopback address, which would be its own.
        """

        async def plainly() -> Channel:
            return Channel(await (port or self._env).connect(address), self._env, self._pulse)

        if port or not self._proxy or (address.is_loopback and not self._proxy.address.is_loopback):
            return await plainly()
        ways: list[Callable[[], Awaitable[Channel]]] = [plainly] if address.is_unicast and not address.is_global else []
        ways.append(functools.partial(self._proxy.connect, address, self._env, self._pulse))
        errors: list[DialError] = []
        if channel := await first_of([(way, STAGGER) for way in ways], errors, Channel.close):
            return channel
        raise next((error for error in errors if error.failure is DialFailure.REFUSED), errors[-1])

    async def greet(self, channel: Channel, purpose: Purpose, peer_id: PeerID | None, ticket: bytes = b"") -> Hello:
        """Raises DialError, and closes the channel then."""
        try:
            return await self._handshaker.dial(channel, replace(self._hello(purpose), ticket=ticket), peer_id)
        except BaseException:
            channel.close()
            raise

    async def race(
        self,
        addresses: Sequence[Address],
        peer_id: PeerID,
        purpose: Purpose,
        on_error: Callable[[Address, DialError], None] | None = None,
        *,
        ticket: bytes = b"",
        connect_timeout: float | None = None,
    ) -> Dialled:
        """Raises DialError. `on_error` learns of each address's failure while the others go on."""
        if not addresses:
            raise DialError(DialFailure.UNREACHABLE, "it is a client, which can't be dialled")
        errors: list[DialError] = []

        async def attempt(address: Address) -> Dialled:
            try:
                return await self.dial(
                    address.with_peer(peer_id), purpose, ticket=ticket, connect_timeout=connect_timeout
                )
            except DialError as error:
                if on_error:
                    on_error(address, error)
                raise

        attempts = [(functools.partial(attempt, address), STAGGER) for address in addresses]
        if dialled := await first_of(attempts, errors, lambda loser: loser.channel.close()):
            return dialled
        raise min(errors, key=lambda error: list(DialFailure).index(error.failure))

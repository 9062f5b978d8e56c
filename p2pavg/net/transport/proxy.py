"""Dials through an HTTP proxy, with CONNECT (RFC 9110, section 9.3.6)."""

from __future__ import annotations

import base64
import contextlib
import urllib.parse
from dataclasses import dataclass, field

import h11

from p2pavg.errors import ConnectionLostError, DialError, DialFailure
from p2pavg.net.address import Address
from p2pavg.net.host.environment import Environment
from p2pavg.net.pulse import Pulse
from p2pavg.net.transport.channel import Channel
from p2pavg.net.wire import printable

MAX_ANSWER = 16 << 10
MAX_REASON = 100
_ADVICE = {
    403: "; many proxies allow only port 443",
    407: "; give the proxy as http://USER:PASSWORD@HOST:PORT",
}


@dataclass(frozen=True)
class Proxy:
    address: Address
    credentials: bytes | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, text: str) -> Proxy:
        """Raises ValueError, which never quotes the text: it may hold a password."""
        try:
            url = urllib.parse.urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
            address = Address.of(url.hostname or "", 80 if url.port is None else url.port)
        except ValueError:
            address = None
        if address is None or not address.port or url.scheme != "http" or url.path.strip("/") or url.query:
            raise ValueError("expected http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT")
        if url.username is None:
            return cls(address)
        return cls(address, b":".join(map(urllib.parse.unquote_to_bytes, (url.username, url.password or ""))))

    async def connect(self, target: Address, env: Environment, pulse: Pulse) -> Channel:
        """Raises DialError, always as `unreachable`: what a proxy says is no proof that a peer is gone."""
        try:
            channel = Channel(await env.connect(self.address), env, pulse)
        except DialError as error:
            raise self._failure(f"can't be dialled: {error}") from None
        try:
            await self._open_tunnel(channel, _host_and_port(target))
        except BaseException as error:
            channel.close()
            if isinstance(error, ConnectionLostError):
                raise self._failure(f"hung up ({error})") from None
            raise
        channel.remote_ip, channel.proxied = target.host, True
        return channel

    async def _open_tunnel(self, channel: Channel, target: str) -> None:
        http, headers = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_ANSWER), [("Host", target)]
        if self.credentials is not None:
            headers.append(("Proxy-Authorization", f"Basic {base64.b64encode(self.credentials).decode()}"))
        await channel.write(http.send(h11.Request(method="CONNECT", target=target, headers=headers)))
        if (answer := await _read_answer(channel, http)) is None:
            raise self._failure("doesn't answer as an HTTP proxy does")
        if (status := answer.status_code) >= 300:
            reason = printable(answer.reason[:MAX_REASON].decode("latin-1"))
            raise self._failure(f"answers {status} {reason}{_ADVICE.get(status, '')}")

    def _failure(self, detail: str) -> DialError:
        return DialError(DialFailure.UNREACHABLE, f"the proxy {_host_and_port(self.address)} {detail}")


async def _read_answer(channel: Channel, http: h11.Connection) -> h11.Response | None:
    """Byte by byte, so that the peer's own first bytes, which may follow at once, stay in the channel."""
    if (start := await channel.read(5)) != b"HTTP/":  # h11 would wait for the end of another protocol's greeting
        return None
    http.receive_data(start)
    with contextlib.suppress(h11.RemoteProtocolError):
        for _ in range(MAX_ANSWER):  # for all answers together, since any number of interim ones may come first
            http.receive_data(await channel.read(1))
            if isinstance(event := http.next_event(), h11.Response):
                return event
    return None


def _host_and_port(address: Address) -> str:
    return f"[{address.host}]:{address.port}" if address.kind == "ip6" else f"{address.host}:{address.port}"

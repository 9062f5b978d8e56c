"""Dials through an HTTP proxy, with CONNECT (RFC 9110, section 9.3.6)."""

from __future__ import annotations

import base64
import re
import urllib.parse
from dataclasses import dataclass, field

from p2pavg.errors import ConnectionLostError, DialError, DialFailure
from p2pavg.net.address import Address
from p2pavg.net.host.environment import Environment
from p2pavg.net.pulse import Pulse
from p2pavg.net.transport.channel import Channel
from p2pavg.net.wire import printable

MAX_ANSWER = 16 << 10
_STATUS = re.compile(rb"HTTP/1\.\d (\d{3})[^\r\n]{0,100}")
_ADVICE = {
    b"403": "; many proxies allow only port 443",
    b"407": "; give the proxy as http://USER:PASSWORD@HOST:PORT",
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
            await channel.write(self._request(target))
            await self._read_answer(channel)
        except BaseException as error:
            channel.close()
            if isinstance(error, ConnectionLostError):
                raise self._failure(f"hung up ({error})") from None
            raise
        channel.remote_ip, channel.proxied = target.host, True
        return channel

    def _request(self, target: Address) -> bytes:
        where = _host_and_port(target).encode()
        lines = [b"CONNECT " + where + b" HTTP/1.1", b"Host: " + where]
        if self.credentials is not None:
            lines.append(b"Proxy-Authorization: Basic " + base64.b64encode(self.credentials))
        return b"\r\n".join([*lines, b"", b""])

    async def _read_answer(self, channel: Channel) -> None:
        """Byte by byte, since the peer's own first bytes may follow at once."""
        answer = bytearray()
        while not answer.endswith((b"\n\r\n", b"\n\n")):
            if len(answer) >= MAX_ANSWER or not b"HTTP/".startswith(answer[:5]):
                raise self._failure("doesn't answer as an HTTP proxy does")
            answer += await channel.read(1)
        if not (status := _STATUS.match(bytes(answer))):
            raise self._failure("doesn't answer as an HTTP proxy does")
        if not status[1].startswith(b"2"):
            raise self._failure(f"answers {printable(status[0][9:].decode('latin-1'))}{_ADVICE.get(status[1], '')}")

    def _failure(self, detail: str) -> DialError:
        return DialError(DialFailure.UNREACHABLE, f"the proxy {_host_and_port(self.address)} {detail}")


def _host_and_port(address: Address) -> str:
    return f"[{address.host}]:{address.port}" if address.kind == "ip6" else f"{address.host}:{address.port}"

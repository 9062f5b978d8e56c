"""Frames over a stream: a kind, a length, and a body sealed with AES-GCM under a counter nonce.

The kind has 1 byte, and the length 4, big-endian. The tag of 16 bytes follows the body, and covers that header too.
Each direction's secret is its half of Noise's split, from which `Cipher` derives the keys.
"""

from __future__ import annotations

import contextlib
import hmac
import math
import struct
from collections.abc import Callable
from enum import StrEnum

import trio
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from p2pavg.errors import ConnectionLostError, NetworkError, ProtocolError
from p2pavg.net.access.key import Grant
from p2pavg.net.host.environment import Environment, Stream
from p2pavg.net.pulse import Pulse
from p2pavg.net.transport.noise import TAG_SIZE
from p2pavg.net.wire import MAX_MESSAGE, Contact

HEADER = struct.Struct(">BI")
MESSAGE = 0  # the kind of frame that holds msgpack; lanes define others
MAX_FRAME = MAX_MESSAGE
# TLS 1.3 allows an AES-GCM key about 360 GiB in 2**24.5 records. A frame counts as at least a KiB here.
REKEY_BYTES = 16 << 30
READ_AHEAD = 4096
BULK_KEY_SIZE = 16


class Route(StrEnum):
    """How a stream came about, the cheapest first."""

    DIRECT = "direct"
    REVERSE = "reverse"
    PUNCHED = "punched"
    RELAYED = "relayed"


STRAIGHT = (Route.DIRECT, Route.REVERSE)  # one end has simply dialled the other's port, whichever wanted the stream


class Cipher:
    """One direction's key and counter. Both ends rekey after the same frame, so nothing announces it."""

    def __init__(self, secret: bytes, key_size: int) -> None:
        self._secret, self._key_size = secret, key_size
        self._bulk_secret = hmac.digest(secret, b"bulk", "sha256")
        self._rekey()

    def _rekey(self) -> None:
        self._aead = AESGCM(hmac.digest(self._secret, b"key", "sha256")[: self._key_size])
        self._secret = hmac.digest(self._secret, b"next", "sha256")
        self._frames = self._bytes = 0

    def next(self, size: int) -> tuple[AESGCM, bytes]:
        """The key and nonce for the next frame, whose body has `size` bytes."""
        if self._bytes >= REKEY_BYTES:
            self._rekey()
        self._frames += 1
        self._bytes += max(size, 1024)
        return self._aead, self._frames.to_bytes(12)

    def next_bulk_key(self) -> bytes:
        """A key for another cipher, which no other call returns."""
        secret, self._bulk_secret = self._bulk_secret, hmac.digest(self._bulk_secret, b"next", "sha256")
        return hmac.digest(secret, b"key", "sha256")[:BULK_KEY_SIZE]


class Channel:
    """One task may send while another receives. A cancelled send or receive leaves it unusable."""

    def __init__(self, stream: Stream, env: Environment, pulse: Pulse) -> None:
        self.stream = stream
        self.heard = pulse.now()  # when a byte last arrived
        self.moved = -math.inf  # when a frame that took several reads or writes last advanced
        self.written = self.arrived = 0  # bytes
        self.remote_ip = stream.remote_ip  # through a proxy, the host that was asked for
        self.grant: Grant | None = None  # of the other end, if the handshake has shown it to be a guest
        self.proxied = False
        self.route = Route.DIRECT
        self.relay: Contact | None = None
        self.on_damage: Callable[[], None] | None = None  # blames the relay
        self.on_close: Callable[[], None] | None = None  # takes the stream back from a thread that uses it
        self._env, self._pulse = env, pulse
        self._sending: Cipher | None = None
        self._receiving: Cipher | None = None
        self._delivered = 0
        self._ahead = b""
        self._header = b""
        self._outgoing = self._incoming = memoryview(b"")

    def protect(self, sending: Cipher | None, receiving: Cipher | None) -> None:
        self._sending, self._receiving = sending, receiving

    def stripped(self, route: Route) -> Channel:
        """Make a leg ready for the handshake of the two ends."""
        self.protect(None, None)
        self.route = route
        return self

    def close(self) -> None:
        if self.on_close:
            self.on_close()
        self.stream.close()

    def next_bulk_keys(self) -> tuple[bytes, bytes] | None:
        """New keys for sending and for receiving, which the other end gets from its next call. None if unsealed."""
        if self._sending is None or self._receiving is None:
            return None
        return self._sending.next_bulk_key(), self._receiving.next_bulk_key()

    def take_read_ahead(self) -> bytes:
        """What was read beyond the last frame, for whoever reads the stream next."""
        ahead, self._ahead = self._ahead, b""
        return ahead

    def note_carried(self, written: int, arrived: int, heard: float) -> None:
        """Count bytes that another has moved on the stream, of which the last arrived at `heard` on trio's clock."""
        self.written, self.arrived = self.written + written, self.arrived + arrived
        if arrived:
            self.heard = max(self.heard, self._pulse.now() - max(trio.current_time() - heard, 0))

    def drop_buffers(self) -> None:
        self._outgoing = self._incoming = memoryview(b"")

    def delivered(self) -> int:
        """How many of the bytes that `write` took have reached the other host."""
        with contextlib.suppress(ConnectionLostError):
            self._delivered = self.written - self.stream.unacknowledged()
        return self._delivered

    def seal(self, body: bytes, kind: int = MESSAGE) -> bytes:
        """Make a whole frame. Frames must be written in the order in which they were sealed."""
        header = HEADER.pack(kind, len(body))
        if self._sending is None:
            return header + body
        aead, nonce = self._sending.next(len(body))
        return header + aead.encrypt(nonce, body, header)

    async def send(self, body: bytes, kind: int = MESSAGE) -> None:
        await self.write(self.seal(body, kind))

    async def send_bulk(self, body: memoryview, kind: int) -> None:
        """Send a big frame, with no allocation and no copy but the cipher's."""
        header = HEADER.pack(kind, len(body))
        if self._sending is None:
            await self.write(header)
            await self.write(body)
        else:
            size = HEADER.size + len(body) + TAG_SIZE
            if len(self._outgoing) < size:
                self._outgoing = memoryview(bytearray(size))
            frame = self._outgoing[:size]
            frame[: HEADER.size] = header
            aead, nonce = self._sending.next(len(body))
            await self._env.compute(size, aead.encrypt_into, nonce, body, header, frame[HEADER.size :])
            await self.write(frame)
        await trio.lowlevel.checkpoint()

    async def next_frame(self, limit: int = MAX_FRAME) -> tuple[int, int]:
        """Return the next frame's kind and size. `read_body` or `read_body_into` must follow."""
        self._header = await self.read(HEADER.size)
        kind, size = HEADER.unpack(self._header)
        if size > limit:
            raise self.damage(f"a frame of {size} bytes is over the limit of {limit}")
        return kind, size

    async def read_body(self, size: int, on_piece: Callable[[int], None] | None = None) -> bytes:
        if self._receiving is None:
            return await self.read(size, on_piece)
        aead, nonce = self._receiving.next(size)
        try:
            return aead.decrypt(nonce, await self.read(size + TAG_SIZE, on_piece), self._header)
        except InvalidTag:
            raise self.damage("a frame was damaged on its way") from None

    async def read_body_into(self, body: memoryview) -> None:
        if self._receiving is None:
            await self._read_into(body)
            return
        size = len(body) + TAG_SIZE
        if len(self._incoming) < size:
            self._incoming = memoryview(bytearray(size))
        sealed = self._incoming[:size]
        await self._read_into(sealed)
        aead, nonce = self._receiving.next(len(body))
        try:
            await self._env.compute(size, aead.decrypt_into, nonce, sealed, self._header, body)
        except InvalidTag:
            raise self.damage("a frame was damaged on its way") from None

    def damage(self, what: str) -> NetworkError:
        """On a relayed route it counts as a reset: the peer isn't at fault, and another relay may do."""
        if self.on_damage is None:
            return ProtocolError(what)
        self.on_damage()
        return ConnectionLostError(f"{what}, through the relay {self.relay}")

    async def receive(self, limit: int = MAX_FRAME, on_piece: Callable[[int], None] | None = None) -> bytes:
        """Read one frame that holds a message. If it takes several reads, `on_piece` is told the size of each."""
        kind, size = await self.next_frame(limit)
        if kind != MESSAGE:
            raise self.damage(f"a frame of kind {kind} came where a message was due")
        return await self.read_body(size, on_piece)

    async def write(self, data: bytes | memoryview) -> None:
        sent = self.stream.try_send(data)
        self.written += sent
        while sent < len(data):
            await self.stream.wait_writable()
            count = self.stream.try_send(memoryview(data)[sent:])
            sent, self.written = sent + count, self.written + count
            self.moved = self._pulse.now()

    async def read(self, size: int, on_piece: Callable[[int], None] | None = None) -> bytes:
        """Memory grows with the bytes that arrive, not with the size that a peer claims."""
        if len(self._ahead) >= size:
            data, self._ahead = self._ahead[:size], self._ahead[size:]
            return data
        gathered = bytearray(self._ahead)
        while (missing := size - len(gathered)) > 0:
            # Waiting first saves a call that would mostly find nothing, and gives other tasks their turn.
            await self.stream.wait_readable()
            if piece := self.stream.try_receive(min(missing + READ_AHEAD, 1 << 20)):
                self.heard = self._pulse.now()
                self.arrived += len(piece)
                gathered += piece[:missing]
                self._ahead = piece[missing:]
                if size > HEADER.size:
                    self.moved = self.heard
                if on_piece:
                    on_piece(len(piece))
        return bytes(gathered)

    async def read_some(self, limit: int) -> bytes:
        piece, self._ahead = self._ahead[:limit], self._ahead[limit:]
        while not piece:
            await self.stream.wait_readable()
            piece = self.stream.try_receive(limit)
        return piece

    async def _read_into(self, buffer: memoryview) -> None:
        have = min(len(self._ahead), len(buffer))
        buffer[:have], self._ahead = self._ahead[:have], self._ahead[have:]
        while have < len(buffer):
            if count := self.stream.try_receive_into(buffer[have:]):
                self.heard = self._pulse.now()
                have, self.arrived = have + count, self.arrived + count
            if have < len(buffer):
                await self.stream.wait_readable()

"""Turns a stream into a channel to a known peer, or says exactly why not.

    dialler   preamble, Noise message 1
    listener  preamble, Noise message 2 with its proof
    dialler   Noise message 3 with its proof and its hello
    listener  its hello or a refusal, sealed; or an empty plain frame if message 3 didn't decrypt

A proof is an identity's signature on its Noise static key. A swarm key enters at message 3, so no name is shown to
anybody who lacks it.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Awaitable, Callable
from enum import IntEnum
from typing import Annotated

import msgspec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from p2pavg.errors import ConnectionLostError, DialError, DialFailure, ProtocolError
from p2pavg.net import wire
from p2pavg.net.address import Address
from p2pavg.net.features import Features
from p2pavg.net.host.environment import Environment
from p2pavg.net.identity import Identity, PeerID
from p2pavg.net.transport.channel import Channel, Cipher, Route
from p2pavg.net.transport.noise import NoiseHandshake
from p2pavg.net.wire import Contact, Finite, Message, Text

PROTOCOL_VERSION = 1
MAX_HANDSHAKE_MESSAGE = 16 << 10
TICKET_SIZE = 16
GARBLED = (DialFailure.NOT_P2PAVG, DialFailure.WRONG_KEY, DialFailure.WRONG_VERSION, DialFailure.WRONG_PEER)
_MAGIC = b"p2pavg "
# A line of text, so that a line-based server answers with an error of its own and doesn't wait for more.
_PREAMBLE = re.compile(rb"p2pavg (\d{4}) (.)\r\n", re.DOTALL)
_PREAMBLE_SIZE = 15
_PROOF_CONTEXT = b"p2pavg noise static key\0"


class Purpose(IntEnum):
    CONTROL = 0
    LANE = 1
    CHECK = 2  # only to learn whether an address works
    OBSERVE = 3  # one question of a diagnosis, which makes no link
    LEG = 4  # part of a route, to a peer that has asked for it


Ticket = Annotated[bytes, msgspec.Meta(max_length=TICKET_SIZE)]


class Hello(Message, frozen=True):
    contact: Contact
    purpose: Purpose
    wall_time: Finite
    features: Features = ()
    seen: Address | None = None  # from a listener: where the connection came from
    ticket: Ticket = b""  # for a leg


class Refusal(Message, frozen=True):
    failure: DialFailure
    detail: Text


class _Proof(Message, frozen=True):
    peer_id: PeerID
    signature: Annotated[bytes, msgspec.Meta(max_length=64)]
    hello: Hello | None = None


class _Answer(Message, frozen=True):
    hello: Hello | None
    refusal: Refusal | None


class Handshaker:
    def __init__(self, identity: Identity, psk: bytes | None, env: Environment) -> None:
        self._psk, self._env, self._peer_id = psk, env, identity.peer_id
        self._static = X25519PrivateKey.from_private_bytes(env.rng.randbytes(32))
        self._signature = identity.sign(_PROOF_CONTEXT + self._static.public_key().public_bytes_raw())
        self._preamble = _MAGIC + b"%04d %s\r\n" % (PROTOCOL_VERSION, b"k" if psk else b"o")

    async def dial(self, channel: Channel, hello: Hello, expected: PeerID | None) -> Hello:
        """Raises DialError."""
        try:
            return await self._dial(channel, hello, expected)
        except ConnectionLostError as error:
            raise DialError(DialFailure.CLOSED, f"the connection ended during the handshake ({error})") from None
        except ProtocolError as error:
            raise DialError(DialFailure.NOT_P2PAVG, f"it doesn't speak p2pavg's handshake ({error})") from None

    async def _dial(self, channel: Channel, hello: Hello, expected: PeerID | None) -> Hello:
        noise = self._noise(initiator=True)
        await channel.write(self._preamble + channel.seal(noise.write(b"")))
        await self._check_preamble(channel)
        proof = _read_proof(noise, noise.read(await channel.receive(MAX_HANDSHAKE_MESSAGE)))
        if expected not in (None, proof.peer_id):
            raise DialError(DialFailure.WRONG_PEER, f"wrong peer id: {proof.peer_id} listens there, not {expected}")
        await channel.send(noise.write(wire.encode(_Proof(self._peer_id, self._signature, hello))))
        _protect(channel, noise, hello.purpose)
        _, size = await channel.next_frame(MAX_HANDSHAKE_MESSAGE)
        if not size:
            raise DialError(DialFailure.WRONG_KEY, "wrong swarm key: that peer has a different one")
        answer = wire.decode(await channel.read_body(size), _Answer)
        if answer.refusal:
            raise DialError(answer.refusal.failure, wire.printable(answer.refusal.detail))
        theirs = _checked(answer.hello, proof)
        channel.features = frozenset(theirs.features)
        return theirs

    async def accept(self, channel: Channel, admit: Callable[[Hello], Awaitable[Hello | Refusal]]) -> Hello:
        """Return the dialler's hello, if `admit` answers it with ours. Raises NetworkError."""
        await channel.write(self._preamble)
        await self._check_preamble(channel)
        noise = self._noise(initiator=False)
        noise.read(await channel.receive(MAX_HANDSHAKE_MESSAGE))
        await channel.send(noise.write(wire.encode(_Proof(self._peer_id, self._signature))))
        last = await channel.receive(MAX_HANDSHAKE_MESSAGE)
        try:
            payload = noise.read(last)
        except ProtocolError:
            if not self._psk:
                raise
            await channel.send(b"")
            raise DialError(DialFailure.WRONG_KEY, "it has a different swarm key") from None
        proof = _read_proof(noise, payload)
        hello = _checked(proof.hello, proof)
        channel.features = frozenset(hello.features)
        _protect(channel, noise, hello.purpose)
        answer = await admit(hello)
        if isinstance(answer, Refusal):
            await channel.send(wire.encode(_Answer(None, Refusal(answer.failure, wire.printable(answer.detail)))))
            raise DialError(answer.failure, answer.detail)
        if channel.route is Route.DIRECT and channel.stream.remote_port:
            answer = msgspec.structs.replace(answer, seen=Address.of(channel.remote_ip, channel.stream.remote_port))
        await channel.send(wire.encode(_Answer(answer, None)))
        return hello

    def _noise(self, *, initiator: bool) -> NoiseHandshake:
        ephemeral = self._env.rng.randbytes(32)
        return NoiseHandshake(
            initiator=initiator, static=self._static, ephemeral=ephemeral, prologue=self._preamble, psk=self._psk
        )

    async def _check_preamble(self, channel: Channel) -> None:
        seen = b""
        while len(seen) < len(_MAGIC) and _MAGIC.startswith(seen):
            seen += await channel.read(1)
        if seen == _MAGIC:
            seen += await channel.read(_PREAMBLE_SIZE - len(seen))
        if seen == self._preamble:
            return
        if not (match := _PREAMBLE.fullmatch(seen)):
            raise DialError(
                DialFailure.NOT_P2PAVG, "not a p2pavg peer: another kind of server answered; check the port"
            )
        if int(match[1]) != PROTOCOL_VERSION:
            raise DialError(
                DialFailure.WRONG_VERSION,
                f"it speaks protocol version {int(match[1])} and this peer speaks {PROTOCOL_VERSION}; "
                "install the same p2pavg release on both",
            )
        if match[2] not in b"ko":
            raise ProtocolError("its preamble is damaged")
        if self._psk:
            raise DialError(DialFailure.WRONG_KEY, "this peer has a swarm key and that one has none")
        raise DialError(DialFailure.WRONG_KEY, "it needs a swarm key and this peer has none; set P2PAVG_SWARM_KEY")


def _read_proof(noise: NoiseHandshake, payload: bytes) -> _Proof:
    proof = wire.decode(payload, _Proof)
    if not _owns(proof.peer_id, noise.remote_static, proof.signature):
        raise ProtocolError("its identity didn't sign its key")
    return proof


@functools.lru_cache(maxsize=4096)
def _owns(peer_id: PeerID, static: bytes, signature: bytes) -> bool:
    return peer_id.has_signed(_PROOF_CONTEXT + static, signature)


def _checked(hello: Hello | None, proof: _Proof) -> Hello:
    if hello is None or hello.contact.peer_id != proof.peer_id:
        raise ProtocolError("its hello names another identity")
    return hello


def _protect(channel: Channel, noise: NoiseHandshake, purpose: Purpose) -> None:
    key_size = 16 if purpose is Purpose.LANE else 32  # the cipher is much of a lane's cost
    sending, receiving = noise.split()
    channel.protect(Cipher(sending, key_size), Cipher(receiving, key_size))

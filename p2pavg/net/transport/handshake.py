"""Turns a stream into a channel to a known peer, or says exactly why not.

    dialler   preamble, Noise message 1
    listener  preamble, Noise message 2 with its proof
    dialler   Noise message 3 with its proof, its credential and its hello
    listener  its credential, and its hello or a refusal, sealed; or an empty plain frame if message 3 didn't decrypt

A preamble is two lines, each ended by CRLF. The first is like `p2pavg 0002 k`: the protocol, and `k` with a swarm key
or `o` without. The second is the release. Peers of different releases refuse each other as soon as they have read it,
so nothing is negotiated. Its form must never change. It is Noise's prologue, so only the handshake's end proves it.

A proof is an identity's signature on its Noise static key. A credential is an owner's or a guest's on both, so it is of
no use to another process. Each side puts the other's to its gate, before it believes anything else that was said.
The pre-shared key enters at message 3, so no name is shown to anybody who lacks it.
"""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from enum import IntEnum
from typing import Annotated, NamedTuple

import msgspec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from p2pavg.errors import ConnectionLostError, DialError, DialFailure, ProtocolError
from p2pavg.net import wire
from p2pavg.net.access.gate import Gate
from p2pavg.net.access.key import Signature, Use
from p2pavg.net.access.orders import Digest, Order
from p2pavg.net.address import Address
from p2pavg.net.host.environment import Environment
from p2pavg.net.identity import Identity, PeerID
from p2pavg.net.transport.channel import Channel, Cipher, Route
from p2pavg.net.transport.noise import NoiseHandshake
from p2pavg.net.wire import Contact, Finite, Message, Text
from p2pavg.version import __version__

PROTOCOL_VERSION = 2
MAX_RELEASE = 64
MAX_HANDSHAKE_MESSAGE = 16 << 10
TICKET_SIZE = 16
GARBLED = (DialFailure.NOT_P2PAVG, DialFailure.WRONG_KEY, DialFailure.WRONG_VERSION, DialFailure.WRONG_PEER)
_MAGIC = b"p2pavg "
# A line of text, so that a line-based server answers with an error of its own and doesn't wait for more.
_FIRST_LINE = re.compile(rb"p2pavg (\d{4}) ([ko])\r\n")
_FIRST_LINE_SIZE = 15
_RELEASE_LINE = re.compile(rb"([\w.+!-]+)\r\n")  # the characters of a Python package's version
_PROOF_CONTEXT = b"p2pavg noise static key\0"


class Purpose(IntEnum):
    CONTROL = 0
    LANE = 1
    CHECK = 2  # only to learn whether an address works
    OBSERVE = 3  # one question of a diagnosis, which makes no link
    LEG = 4  # part of a route, to a peer that has asked for it


Ticket = Annotated[bytes, msgspec.Meta(max_length=TICKET_SIZE)]


class Hello(Message, frozen=True, tag=0):
    contact: Contact
    purpose: Purpose
    wall_time: Finite
    relays: bool = False  # it has opted in to joining legs
    seen: Address | None = None  # from a listener: where the connection came from
    ticket: Ticket = b""  # for a leg
    orders: Digest = b""  # of those that it has


class Refusal(Message, frozen=True, tag=1):
    failure: DialFailure
    detail: Text


class _Proof(Message, frozen=True):
    peer_id: PeerID
    signature: Annotated[bytes, msgspec.Meta(max_length=64)]
    hello: Hello | None = None
    credential: Signature = Signature()


class _Answer(Message, frozen=True):
    body: Hello | Refusal
    credential: Signature
    revocation: Order | None = None  # of the dialler's invitation


class _Preamble(NamedTuple):
    protocol: int
    has_key: bool
    release: str

    def encode(self) -> bytes:
        return _MAGIC + b"%04d %s\r\n%s\r\n" % (self.protocol, b"k" if self.has_key else b"o", self.release.encode())

    def __str__(self) -> str:
        return f"p2pavg {self.release} (protocol {self.protocol})"


class Handshaker:
    def __init__(self, identity: Identity, gate: Gate, env: Environment) -> None:
        self._gate, self._psk, self._env, self._peer_id = gate, gate.key.psk, env, identity.peer_id
        self._static = X25519PrivateKey.from_private_bytes(env.rng.randbytes(32))
        public = self._static.public_key().public_bytes_raw()
        self._signature = identity.sign(_PROOF_CONTEXT + public)
        self._credential = gate.key.sign(Use.HANDSHAKE, self._peer_id, public)
        self._preamble = _Preamble(PROTOCOL_VERSION, bool(self._psk), __version__)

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
        await channel.write(self._preamble.encode() + channel.seal(noise.write(b"")))
        await self._check_preamble(channel)
        proof = _read_proof(noise, noise.read(await channel.receive(MAX_HANDSHAKE_MESSAGE)))
        if expected not in (None, proof.peer_id):
            raise DialError(DialFailure.WRONG_PEER, f"wrong peer id: {proof.peer_id} listens there, not {expected}")
        await channel.send(noise.write(wire.encode(_Proof(self._peer_id, self._signature, hello, self._credential))))
        _protect(channel, noise, hello.purpose)
        _, size = await channel.next_frame(MAX_HANDSHAKE_MESSAGE)
        if not size:
            other = "this invitation is for another swarm, or from before its key was changed"
            why = other if self._gate.key.grant else "wrong swarm key: that peer has a different one"
            raise DialError(DialFailure.WRONG_KEY, why)
        answer = wire.decode(await channel.read_body(size), _Answer)
        self._gate.add([answer.revocation] if answer.revocation else [])
        self._let_in(channel, answer.credential, answer.body, proof.peer_id, noise)
        if isinstance(answer.body, Refusal):
            raise DialError(answer.body.failure, wire.printable(answer.body.detail))
        return _checked(answer.body, proof)

    def _let_in(
        self, channel: Channel, credential: Signature, said: Hello | Refusal, peer_id: PeerID, noise: NoiseHandshake
    ) -> None:
        """Raises DialError."""
        self._gate.admit(channel, credential, peer_id, noise.remote_static)
        if isinstance(said, Hello) and credential.guest not in (None, said.contact.name):
            raise DialError(DialFailure.NOT_INVITED, f"the guest {credential.guest!r} gave another name")
        channel.grant = credential.grant

    async def accept(self, channel: Channel, admit: Callable[[Hello], Awaitable[Hello | Refusal]]) -> Hello:
        """Return the dialler's hello, if `admit` answers it with ours. Raises NetworkError."""
        await channel.write(self._preamble.encode())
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
        _protect(channel, noise, hello.purpose)
        try:
            self._let_in(channel, proof.credential, hello, proof.peer_id, noise)
        except DialError as error:
            answer: Hello | Refusal = Refusal(error.failure, error.detail)
        else:
            answer = await admit(hello)
        if isinstance(answer, Refusal):
            refusal = Refusal(answer.failure, wire.printable(answer.detail))
            revocation = self._gate.revocation_of(proof.credential.guest)
            await channel.send(wire.encode(_Answer(refusal, self._credential, revocation)))
            raise DialError(answer.failure, answer.detail)
        if channel.route is Route.DIRECT and channel.stream.remote_port:
            answer = msgspec.structs.replace(answer, seen=Address.of(channel.remote_ip, channel.stream.remote_port))
        await channel.send(wire.encode(_Answer(answer, self._credential)))
        return hello

    def _noise(self, *, initiator: bool) -> NoiseHandshake:
        ephemeral, prologue = self._env.rng.randbytes(32), self._preamble.encode()
        return NoiseHandshake(
            initiator=initiator, static=self._static, ephemeral=ephemeral, prologue=prologue, psk=self._psk
        )

    async def _check_preamble(self, channel: Channel) -> None:
        ours, theirs = self._preamble, await _read_preamble(channel)
        if (theirs.protocol, theirs.release) != (ours.protocol, ours.release):
            raise DialError(
                DialFailure.WRONG_VERSION,
                f"it runs {theirs} and this peer runs {ours}; install the same release on both",
            )
        if ours.has_key and not theirs.has_key:
            raise DialError(DialFailure.WRONG_KEY, "this peer has a swarm key and that one has none")
        if theirs.has_key and not ours.has_key:
            advice = "use the whole address that ends in /key/..., or set P2PAVG_SWARM_KEY"
            raise DialError(DialFailure.WRONG_KEY, f"it needs a swarm key and this peer has none; {advice}")


async def _read_preamble(channel: Channel) -> _Preamble:
    line = b""
    while len(line) < len(_MAGIC) and _MAGIC.startswith(line):
        line += await channel.read(1)
    if line != _MAGIC:
        raise DialError(DialFailure.NOT_P2PAVG, "not a p2pavg peer: another kind of server answered; check the port")
    if not (first := _FIRST_LINE.fullmatch(line + await channel.read(_FIRST_LINE_SIZE - len(line)))):
        raise ProtocolError("its preamble is damaged")
    protocol, has_key = int(first[1]), first[2] == b"k"
    if protocol == 1:  # it had no second line
        return _Preamble(protocol, has_key, "0.2.0 or 0.1.0")
    line = b""
    while not line.endswith(b"\n") and len(line) < MAX_RELEASE + 2:
        line += await channel.read(1)
    if not (second := _RELEASE_LINE.fullmatch(line)):
        raise ProtocolError("its preamble names no release")
    return _Preamble(protocol, has_key, second[1].decode())


def _read_proof(noise: NoiseHandshake, payload: bytes) -> _Proof:
    proof = wire.decode(payload, _Proof)
    if not proof.peer_id.has_signed(_PROOF_CONTEXT + noise.remote_static, proof.signature):
        raise ProtocolError("its identity didn't sign its key")
    return proof


def _checked(hello: Hello | None, proof: _Proof) -> Hello:
    if hello is None or hello.contact.peer_id != proof.peer_id:
        raise ProtocolError("its hello names another identity")
    return hello


def _protect(channel: Channel, noise: NoiseHandshake, purpose: Purpose) -> None:
    key_size = 16 if purpose is Purpose.LANE else 32  # the cipher is much of a lane's cost
    sending, receiving = noise.split()
    channel.protect(Cipher(sending, key_size), Cipher(receiving, key_size))

"""The Noise handshake against another implementation, identity proofs, and the frames' cipher."""

import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from noise.connection import Keypair, NoiseConnection

from p2pavg.errors import DialError, ProtocolError
from p2pavg.net.identity import Identity
from p2pavg.net.transport import channel
from p2pavg.net.transport.channel import Cipher
from p2pavg.net.transport.handshake import Purpose
from p2pavg.net.transport.noise import NoiseHandshake
from tests.dht.swarm import KEY
from tests.net.harness import ECHO, on

PSK = bytes(range(32))


def handshake(initiator, psk=None, prologue=b"prologue"):
    static = X25519PrivateKey.from_private_bytes(bytes([1 + initiator]) * 32)
    ephemeral = bytes([3 + initiator]) * 32
    return NoiseHandshake(initiator=initiator, static=static, ephemeral=ephemeral, prologue=prologue, psk=psk)


@pytest.mark.parametrize("psk", [None, PSK], ids=["XX", "XXpsk3"])
@pytest.mark.parametrize("initiator", [True, False])
def test_the_handshake_agrees_with_the_noiseprotocol_package(initiator, psk):
    ours = handshake(initiator, psk)
    theirs = NoiseConnection.from_name(b"Noise_XX%s_25519_AESGCM_SHA256" % (b"psk3" if psk else b""))
    (theirs.set_as_responder if initiator else theirs.set_as_initiator)()
    theirs.set_keypair_from_private_bytes(Keypair.STATIC, b"\x09" * 32)
    theirs.set_prologue(b"prologue")
    if psk:
        theirs.set_psks(psk)
    theirs.start_handshake()
    for turn, payload in enumerate([b"", b"second", b"third"]):
        if (turn % 2 == 0) == initiator:
            assert theirs.read_message(ours.write(payload)) == payload
        else:
            assert ours.read(bytes(theirs.write_message(payload))) == payload
    assert ours.remote_static == X25519PrivateKey.from_private_bytes(b"\x09" * 32).public_key().public_bytes_raw()
    sending, receiving = ours.split()
    assert theirs.decrypt(AESGCM(sending).encrypt(bytes(12), b"there", b"")) == b"there"
    assert AESGCM(receiving).decrypt(bytes(12), theirs.encrypt(b"back"), b"") == b"back"


def converse(one, other, spoil=lambda turn, message: message):
    for turn, (writer, reader) in enumerate([(one, other), (other, one), (one, other)]):
        reader.read(spoil(turn, writer.write(b"")))


@pytest.mark.parametrize("psk", [None, PSK], ids=["XX", "XXpsk3"])
@pytest.mark.parametrize(("turn", "size"), [(0, 32), (1, 96), (2, 64)])
def test_a_changed_or_cut_handshake_message_is_noticed(psk, turn, size):
    for index in range(size):
        for spoil in (lambda m, i=index: m[:i] + bytes([m[i] ^ 128]) + m[i + 1 :], lambda m, i=index: m[:i]):
            with pytest.raises(ProtocolError):
                converse(handshake(True, psk), handshake(False, psk), lambda t, m, f=spoil: f(m) if t == turn else m)


def test_another_key_another_prologue_and_a_zero_point_are_noticed():
    with pytest.raises(ProtocolError, match="doesn't decrypt"):
        converse(handshake(True, PSK), handshake(False, PSK[::-1]))
    with pytest.raises(ProtocolError, match="doesn't decrypt"):
        converse(handshake(True), handshake(False, prologue=b"other"))
    with pytest.raises(ProtocolError, match="invalid key"):
        converse(handshake(True), handshake(False), lambda turn, message: bytes(32))


@on("memory")
async def test_an_identity_can_not_be_claimed_without_its_key(bench):
    impostor = Identity()
    impostor.peer_id = Identity().peer_id
    honest, false = await bench.node("honest"), await bench.node("false", identity=impostor)
    with pytest.raises(DialError, match="didn't sign its key"):
        await honest.connect(false.contact)
    with pytest.raises(DialError, match="ended during the handshake"):
        await false.connect(honest.contact)
    assert honest.connected(impostor.peer_id) is None


@on("memory")
async def test_no_name_or_request_crosses_the_wire_in_the_clear(bench, monkeypatch):
    a, b = await bench.node("first-name", key=KEY), await bench.node("second-name", key=KEY)
    kind, seen = type((await bench.raw(a, b, Purpose.CHECK)).stream), bytearray()
    send = kind.try_send
    monkeypatch.setattr(kind, "try_send", lambda stream, data: seen.extend(data) or send(stream, data))
    await a.call(b.contact, ECHO, b"the request", 5)
    assert seen.count(b"p2pavg 0002 k\r\n") == 2
    assert not any(secret in seen for secret in (b"-name", b"request", b"echo", a.peer_id.to_bytes()))


def test_a_key_is_replaced_after_its_share_of_bytes_and_no_nonce_repeats_under_one(monkeypatch):
    monkeypatch.setattr(channel, "REKEY_BYTES", 4096)
    cipher = Cipher(b"secret", 32)
    uses = [cipher.next(1) for _ in range(12)]
    assert [int.from_bytes(nonce) for _, nonce in uses] == [1, 2, 3, 4] * 3
    assert len({aead.encrypt(nonce, bytes(16), b"") for aead, nonce in uses}) == 12


@on("memory")
async def test_calls_go_on_across_many_rekeys(bench, monkeypatch):
    monkeypatch.setattr(channel, "REKEY_BYTES", 2048)
    a, b = await bench.node("a"), await bench.node("b")
    for size in range(0, 5000, 100):
        assert await a.call(b.contact, ECHO, bytes(size), 5) == bytes(size)
    assert a.link(b.contact).resets == 0


@on("memory")
@pytest.mark.parametrize("bulk", [False, True])
@pytest.mark.parametrize("fault", ["kind", "body", "tag", "replayed", "reordered"])
async def test_a_damaged_replayed_or_reordered_frame_is_refused(bench, fault, bulk):
    sender, receiver = map(bench.channel, await bench.streams())
    sender.protect(Cipher(b"secret", 32), None)
    receiver.protect(None, Cipher(b"secret", 32))
    first, second, third = (bytearray(sender.seal(b"body")) for _ in range(3))
    if index := {"kind": -25, "body": 6, "tag": -1}.get(fault):
        second[index] ^= 1
    await sender.write(first + {"replayed": first, "reordered": third}.get(fault, second))
    assert await receiver.receive() == b"body"
    await receiver.next_frame()
    with pytest.raises(ProtocolError, match="damaged"):
        await (receiver.read_body_into(memoryview(bytearray(4))) if bulk else receiver.read_body(4))

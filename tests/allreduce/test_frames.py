"""The bytes of a round's lane, against p2pavg/allreduce/sealing.py and with no flow at the other end.

PyNaCl seals the frames that these tests expect, so libsodium checks libaegis.
"""

import ctypes
import hmac
import os
import random
import struct

import pytest
import torch
from nacl.bindings import crypto_aead_aegis128l_encrypt

from p2pavg import NoCompression, _native
from p2pavg.allreduce.sealing import Sealer
from p2pavg.allreduce.tensors.payload import make_payload
from p2pavg.net.pulse import Pulse
from p2pavg.net.transport.channel import HEADER, Channel, Cipher

ROUND = b"sixteen bytes id"
PART, MEAN = struct.pack("<2f", 1, 2), struct.pack("<2f", 3, 4)
OURS, THEIRS = bytes(range(32)), bytes(range(32, 64))
TERMS = {"frame_bytes": 2048, "window_bytes": 4096, "keepalive": 1, "lead": 1, "hold": 1, "burst": 0}
TERMS["uplink"] = None
needs_loans = pytest.mark.skipif(not _native.may_borrow(os.getpid()), reason="process_vm_readv is forbidden here")


class Script:
    remote_ip = "127.0.0.1"

    def __init__(self, pid):
        self.peer_pid, self.sent, self.coming = pid, b"", b""

    def descriptor(self):
        return None

    def try_send(self, data):
        self.sent += data
        return len(data)

    def try_receive_into(self, buffer):
        piece, self.coming = self.coming[: len(buffer)], self.coming[len(buffer) :]
        buffer[: len(piece)] = piece
        return len(piece)


def make_lane(*, sealed=True, pid=None):
    lane = Channel(Script(pid), None, Pulse(10))
    if sealed:
        lane.protect(Cipher(OURS, 16), Cipher(THEIRS, 16))
    return lane


def contribute(lane, answer, *, lend=False, sealer=None):
    """One use of the lane: its flow and wire, what it sent, and the mean that it staged."""
    payload, mean = make_payload([torch.tensor([1.0, 2.0])], NoCompression()), bytearray(8)
    flow = _native.Flow(
        payload.kernels(with_tensors=True), mean, bytearray, ROUND, 0, [1, 1], [(0, 1, [0, 1])], **TERMS
    )
    lane.stream.sent, lane.stream.coming = b"", answer
    flow.attach(wire := (sealer or Sealer(lane)).make_wire(), 0, 1, 0, 2048, lend, 0)
    flow.advance(0)
    return flow, wire, lane.stream.sent, bytes(mean)


def mac(secret, word):
    return hmac.digest(secret, word, "sha256")


def bulk_frame(secret, use, count, kind, body):
    secret = mac(secret, b"bulk")
    for _ in range(use):
        secret = mac(secret, b"next")
    header, key = HEADER.pack(kind, len(body)), mac(secret, b"key")[:16]
    return header + crypto_aead_aegis128l_encrypt(body, header, count.to_bytes(16), key)


KEY, NONCE = bytes([16, 1]) + bytes(14), bytes([16, 0, 2]) + bytes(13)
SPECIFICATION = [  # its five vectors for AEGIS-128L: associated data, message, ciphertext, and the tag of 256 bits
    (
        b"",
        bytes(16),
        "c1c0e58bd913006feba00f4b3cc3594e",
        "25835bfbb21632176cf03840687cb968cace4617af1bd0f7d064c639a5c79ee4",
    ),
    (b"", b"", "", "1360dc9db8ae42455f6e5b6a9d488ea4f2184c4e12120249335c4ee84bafe25d"),
    (
        range(8),
        range(32),
        "79d94593d8c2119d7e8fd9b8fc77845c5c077a05b2528b6ac54b563aed8efe84",
        "022cb796fe7e0ae1197525ff67e309484cfbab6528ddef89f17d74ef8ecd82b3",
    ),
    (
        range(8),
        range(14),
        "79d94593d8c2119d7e8fd9b8fc77",
        "86f1b80bfb463aba711d15405d094baf4a55a15dbfec81a76f35ed0b9c8b04ac",
    ),
    (
        range(42),
        range(16, 56),
        "b31052ad1cca4e291abcf2df3502e6bdb1bfd6db36798be3607b1f94d34478aa7ede7f7a990fec10",
        "b91e2947a33da8bee89b6794e647baf0fc835ff574aca3fc27c33be0db2aff98",
    ),
]


@pytest.mark.parametrize(("header", "body", "ciphertext", "tag"), SPECIFICATION, ids=range(1, 6))
def test_the_cipher_is_the_aegis_128l_of_its_specification(header, body, ciphertext, tag):
    assert _native.aegis128l(KEY, NONCE, bytes(header), bytes(body)).hex() == ciphertext + tag


def test_the_cipher_agrees_with_libsodium_on_every_size_of_a_last_block():
    noise = random.Random(0).randbytes
    for size in (*range(300), 65_537, 1 << 20):
        key, nonce, header, body = noise(16), noise(16), noise(size % 70), noise(size)
        assert _native.aegis128l(key, nonce, header, body) == crypto_aead_aegis128l_encrypt(body, header, nonce, key)


def test_a_key_of_another_size_is_refused():
    with pytest.raises(ValueError, match="16 bytes"):
        _native.aegis128l(KEY[:15], NONCE, b"", b"")


BULK_VECTORS = [  # PART, as the first frame of a lane's first and second use, under the secret OURS
    "01000000081d0205f45ba19eec208e7c9c5863ee0d8ef80bebbc64af993b56691c75ef89273ad04378e493db49",
    "0100000008712b11998de3f401ee34dce70884f927b6dbcca23bf77daee3c3f7e7838b1bb61998b5c67a0bb69d",
]


async def test_each_use_of_a_lane_has_new_keys():
    lane = make_lane()
    for use, vector in enumerate(BULK_VECTORS):
        waits = bulk_frame(THEIRS, use, 1, 2, b"")
        halves = bulk_frame(THEIRS, use, 2, 1, MEAN[:4]) + bulk_frame(THEIRS, use, 3, 1, MEAN[4:])
        _, wire, sent, mean = contribute(lane, waits + halves)
        assert (wire.ending, mean) == (_native.Ending.DONE, MEAN)
        assert sent == bulk_frame(OURS, use, 1, 1, PART) == bytes.fromhex(vector)


async def test_the_flow_counts_on_from_the_waits_that_were_sent_before_it():
    sealer = Sealer(lane := make_lane())
    await sealer.send_wait()
    await sealer.send_wait()
    assert lane.stream.sent == bulk_frame(OURS, 0, 1, 2, b"") + bulk_frame(OURS, 0, 2, 2, b"")
    assert contribute(lane, b"", sealer=sealer)[2] == bulk_frame(OURS, 0, 3, 1, PART)


async def test_a_wait_on_a_lane_with_no_cipher_is_its_header():
    await Sealer(lane := make_lane(sealed=False)).send_wait()
    assert lane.stream.sent == HEADER.pack(2, 0)


@pytest.mark.parametrize(
    "answer",
    [
        bulk_frame(THEIRS, 0, 1, 1, MEAN),
        bulk_frame(THEIRS, 1, 2, 1, MEAN),
        bulk_frame(OURS, 1, 1, 1, MEAN),
        bulk_frame(THEIRS, 1, 1, 1, MEAN + MEAN).replace(HEADER.pack(1, 16), HEADER.pack(1, 8)),
        HEADER.pack(2, 0) + bytes(32),
        bulk_frame(THEIRS, 1, 1, 0, MEAN),
        bulk_frame(THEIRS, 1, 1, 1, b""),
    ],
    ids=["from the last use", "after a dropped frame", "reflected", "cut short", "a forged wait", "a message", "empty"],
)
async def test_a_frame_that_is_not_the_next_one_is_refused(answer):
    contribute(lane := make_lane(), b"")
    flow, wire, _, _ = contribute(lane, answer)
    assert (wire.ending, flow.staged(0)) == (_native.Ending.DAMAGE, 0)


async def test_an_owner_says_that_it_waits_only_while_python_vouches_for_it():
    """A thread that holds the GIL doesn't stop the pump, but it stops the member from ever finishing the round."""
    kernels, lane = make_payload([torch.ones(2)], NoCompression()).kernels(with_tensors=True), make_lane(sealed=False)
    flow = _native.Flow(kernels, bytearray(8), bytearray, ROUND, 0, [1, 1], [(0, 0, [0, 1])], **TERMS)
    flow.attach(Sealer(lane).make_wire(), 0, 1, 0, 2048, False, 0)
    flow.vouch(2.5)
    assert [flow.advance(now) for now in range(10)] == list(range(1, 11))
    assert lane.stream.sent == HEADER.pack(2, 0) * 2
    flow.vouch(11)
    flow.advance(10)
    assert lane.stream.sent == HEADER.pack(2, 0) * 3


async def test_a_loan_names_the_part_and_a_seal_that_is_wiped_when_the_round_ends():
    flow, _, sent, _ = contribute(make_lane(sealed=False, pid=os.getpid()), b"", lend=True)
    kind, address, size, seal = struct.unpack(">B4xQQQ", sent)
    assert kind == 3
    assert (ctypes.string_at(address, size), ctypes.string_at(seal, 16)) == (PART, ROUND)
    flow.stop()
    assert ctypes.string_at(seal, 16) == bytes(16)


@needs_loans
@pytest.mark.parametrize(
    ("lent", "seal", "problem"),
    [
        (MEAN, ROUND, ""),
        (MEAN, bytes(16), "taken back"),
        (MEAN, ROUND[::-1], "taken back"),
        (b"", ROUND, "bad address"),
    ],
)
async def test_a_loan_counts_only_with_this_rounds_seal(lent, seal, problem):
    lent, seal = lent and ctypes.create_string_buffer(lent), ctypes.create_string_buffer(seal)
    note = struct.pack(">BIQQQ", 3, 24, ctypes.addressof(lent) if lent else 0, 8, ctypes.addressof(seal))
    flow, wire, _, mean = contribute(make_lane(sealed=False, pid=os.getpid()), note)
    if problem:
        assert (wire.ending, problem in wire.problem, flow.staged(0)) == (_native.Ending.LOST, True, 0)
    else:
        assert (wire.ending, mean) == (_native.Ending.DONE, MEAN)

"""The bytes of a round's lane, against docs/transport.md and with no flow at the other end."""

import ctypes
import hmac
import os
import struct

import nacl.bindings
import pytest
import torch
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from p2pavg import NoCompression, _native
from p2pavg.allreduce import sealing
from p2pavg.allreduce.tensors.payload import make_payload
from p2pavg.net.pulse import Pulse
from p2pavg.net.transport.channel import HEADER, Channel, Cipher

ROUND = b"sixteen bytes id"
PART, MEAN = struct.pack("<2f", 1, 2), struct.pack("<2f", 3, 4)
OURS, THEIRS = bytes(range(32)), bytes(range(32, 64))
TERMS = {"frame_bytes": 2048, "window_bytes": 4096, "keepalive": 1, "lead": 1, "hold": 1, "burst": 0}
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


def contribute(lane, answer, *, lend=False):
    """One use of the lane: its flow and wire, what it sent, and the mean that it staged."""
    payload, mean = make_payload([torch.tensor([1.0, 2.0])], NoCompression()), bytearray(8)
    flow = _native.Flow(
        payload.kernels(with_tensors=True), mean, bytearray, ROUND, 0, [1, 1], [(0, 1, [0, 1])], **TERMS
    )
    lane.stream.sent, lane.stream.coming = b"", answer
    flow.attach(wire := sealing.make_wire(lane), 0, 1, 0, 2048, lend, 0)
    flow.advance(0)
    return flow, wire, lane.stream.sent, bytes(mean)


def mac(secret, word):
    return hmac.digest(secret, word, "sha256")


def bulk_frame(secret, use, count, kind, body):
    secret = mac(secret, b"bulk")
    for _ in range(use):
        secret = mac(secret, b"next")
    header, key = HEADER.pack(0x80 | kind, len(body)), mac(secret, b"key")[:16]
    return header + nacl.bindings.crypto_aead_aegis128l_encrypt(body, header, count.to_bytes(16), key)


def own_frame(secret, count, kind, body):
    header = HEADER.pack(kind, len(body))
    return header + AESGCM(mac(secret, b"key")[:16]).encrypt(count.to_bytes(12), body, header)


def test_the_function_that_the_flow_calls_is_aegis_128l():
    """The third test vector of the cipher's specification, with the tag of 256 bits."""
    pointer, size = ctypes.c_char_p, ctypes.c_ulonglong
    signature = ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer, pointer, size, pointer, size, *[pointer] * 3)
    key, nonce, sealed = bytes([16, 1]) + bytes(14), bytes([16, 0, 2]) + bytes(13), ctypes.create_string_buffer(64)
    signature(sealing.ENCRYPT)(sealed, None, bytes(range(32)), 32, bytes(range(8)), 8, None, nonce, key)
    assert sealed.raw.hex() == (
        "79d94593d8c2119d7e8fd9b8fc77845c5c077a05b2528b6ac54b563aed8efe84"
        "022cb796fe7e0ae1197525ff67e309484cfbab6528ddef89f17d74ef8ecd82b3"
    )


BULK_VECTORS = [  # PART, as the first frame of a lane's first and second use, under the secret OURS
    "81000000081d0205f45ba19eec6fcf83dc22486781a19e5fb7c114252fcdd0dda42a2c946dbb3a61113d172e1e",
    "8100000008712b11998de3f4017bebb67333329297cffc5291231963e39ff4d78e1048069ab471286034f19b4b",
]


async def test_each_use_of_a_lane_has_new_keys_and_its_own_cipher_goes_on_between_them():
    lane = make_lane()
    for use, vector in enumerate(BULK_VECTORS):
        waits = own_frame(THEIRS, use + 1, 2, b"") + bulk_frame(THEIRS, use, 1, 2, b"")
        halves = bulk_frame(THEIRS, use, 2, 1, MEAN[:4]) + bulk_frame(THEIRS, use, 3, 1, MEAN[4:])
        _, wire, sent, mean = contribute(lane, waits + halves)
        assert (wire.ending, mean) == (_native.Ending.DONE, MEAN)
        assert sent == bulk_frame(OURS, use, 1, 1, PART) == bytes.fromhex(vector)


@pytest.mark.parametrize(
    "answer",
    [
        bulk_frame(THEIRS, 0, 1, 1, MEAN),
        bulk_frame(THEIRS, 1, 2, 1, MEAN),
        bulk_frame(OURS, 1, 1, 1, MEAN),
        own_frame(THEIRS, 1, 1, MEAN),
    ],
    ids=["from the last use", "after a dropped frame", "reflected", "under the other cipher"],
)
async def test_a_frame_from_elsewhere_is_refused(answer):
    contribute(lane := make_lane(), b"")
    flow, wire, _, _ = contribute(lane, answer)
    assert (wire.ending, flow.staged(0)) == (_native.Ending.DAMAGE, 0)


async def test_an_owner_says_that_it_waits_only_while_python_vouches_for_it():
    """A thread that holds the GIL doesn't stop the pump, but it stops the member from ever finishing the round."""
    kernels, lane = make_payload([torch.ones(2)], NoCompression()).kernels(with_tensors=True), make_lane(sealed=False)
    flow = _native.Flow(kernels, bytearray(8), bytearray, ROUND, 0, [1, 1], [(0, 0, [0, 1])], **TERMS)
    flow.attach(sealing.make_wire(lane), 0, 1, 0, 2048, False, 0)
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

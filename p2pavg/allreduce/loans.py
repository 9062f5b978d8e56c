"""On a same-host lane a frame may name its bytes instead of carrying them. The receiver copies them out of the sender.

That is one copy where a socket makes two. It needs Linux's process_vm_readv and the right to use it, which Yama and
some containers withhold, so each receiver says whether it has that right, and otherwise gets ordinary frames.

A lender can't know when a frozen peer will read. So it keeps the round's id in a seal, which it wipes before its memory
may change, and the receiver reads that seal after the bytes.
"""

from __future__ import annotations

import ctypes
import errno
import os
import struct
import sys

import numpy as np

from p2pavg.errors import ConnectionLostError

NOTE = struct.Struct(">QQQ")  # the bytes' address, their number, and the seal's address

_Vectors = ctypes.c_size_t * 4  # two iovecs
_read = getattr(ctypes.CDLL(None, use_errno=True), "process_vm_readv", None) if sys.platform == "linux" else None
if _read:
    _read.restype = ctypes.c_ssize_t
    _read.argtypes = (ctypes.c_int, _Vectors, ctypes.c_ulong, _Vectors, ctypes.c_ulong, ctypes.c_ulong)


def _address(view: memoryview) -> int:
    return int(np.frombuffer(view, np.uint8).__array_interface__["data"][0])


def may_borrow(pid: int | None) -> bool:
    """Rights are checked before addresses, so asking for address 0 tells whether we have them, and reads nothing."""
    if not pid or not _read:
        return False
    byte = ctypes.c_char()
    failed = _read(pid, _Vectors(ctypes.addressof(byte), 1), 1, _Vectors(0, 1), 1, 0) < 0
    return bool(failed) and ctypes.get_errno() == errno.EFAULT


def borrow(pid: int | None, address: int, seal: int, round_id: bytes, into: memoryview) -> None:
    """Raises ConnectionLostError, and `into` then holds nothing of use."""
    found = ctypes.create_string_buffer(len(round_id))
    ours = _Vectors(_address(into), len(into), ctypes.addressof(found), len(found))
    count = _read(pid, ours, 2, _Vectors(address, len(into), seal, len(found)), 2, 0) if pid and _read else 0
    if count < 0:
        raise ConnectionLostError(f"its memory can't be read: {os.strerror(ctypes.get_errno()).lower()}")
    if count != len(into) + len(found) or found.raw != round_id:
        raise ConnectionLostError("it has taken back the memory that it lent")


class Lender:
    def __init__(self, round_id: bytes) -> None:
        self._seal = ctypes.create_string_buffer(round_id, len(round_id))

    def lend(self, data: memoryview) -> bytes:
        """`data` must keep its bytes until the receiver has them, or until `take_back`."""
        return NOTE.pack(_address(data), len(data), ctypes.addressof(self._seal))

    def take_back(self) -> None:
        self._seal.raw = bytes(len(self._seal))

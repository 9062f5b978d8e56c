"""The kinds of frame that lanes carry, in rounds and in state downloads, and how one end makes the other wait.

Once a lane of a round is open, native/flow/wire.h reads and writes its frames, and adds loans.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

import msgspec
import trio

from p2pavg.errors import ProtocolError
from p2pavg.net.tasks import Signal
from p2pavg.net.transport.channel import MESSAGE, Channel

DATA = 1
WAIT = 2  # an empty frame: the sender is alive and awaits somebody else, so only the root of a stall is blamed
MIN_FRAME_BYTES = 1024
MAX_FRAME_BYTES = 16 << 20

FrameBytes = Annotated[int, msgspec.Meta(ge=MIN_FRAME_BYTES, le=MAX_FRAME_BYTES)]


async def wait_aloud(lane: Channel, signal: Signal, seconds: float) -> None:
    """Wait for `signal`, or send WAIT after `seconds`. Callers loop."""
    with trio.move_on_after(seconds) as idle:
        await signal.wait()
    if idle.cancelled_caught:
        await lane.send(b"", WAIT)


async def read_answer(lane: Channel, limit: int, on_wait: Callable[[], None] = lambda: None) -> bytes:
    """The message that follows any WAIT frames."""
    while (frame := await lane.next_frame(limit)) == (WAIT, 0):
        await lane.read_body(0)
        on_wait()
    if frame[0] != MESSAGE:
        raise ProtocolError(f"it sent a frame of kind {frame[0]} where its answer was due")
    return await lane.read_body(frame[1])

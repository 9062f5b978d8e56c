"""Tests the link to another peer: a fresh connection, one round trip, and a short flood of zeros.

The zeros aren't framed or encrypted, so the figure is the link's and not the cipher's.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import trio

from p2pavg.errors import ConnectionLostError, NetworkError, RemoteError
from p2pavg.net import wire
from p2pavg.net.node import Node
from p2pavg.net.tasks import open_tasks
from p2pavg.net.transport.channel import Channel
from p2pavg.net.transport.dialler import Dialled
from p2pavg.status.messages import ECHO_BYTES, AskProbe, Flood, Probed, StatusAnswer

MAX_BYTES = 16 << 20
PIECE = 256 << 10
SHORTEST, LONGEST = 0.3, 2.0  # seconds of one flood
ROUND_TRIPS = 12  # in a flood, so that TCP is past its slow start
MAX_ANSWER = 4 * wire.MAX_TEXT + 64
Dial = Callable[[], Awaitable[Dialled]]


def time_limit(dial_timeout: float) -> float:
    """For a whole probe."""
    return 2 * (dial_timeout + 2 * LONGEST)


async def probe(node: Node, dial: Dial, request: AskProbe) -> Probed:
    """Raises RemoteError if the other peer declines."""
    try:
        rtt, up = await _flood(node, dial, request, download=False)
        down = (await _flood(node, dial, request, download=True))[1] if request.download else None
    except RemoteError:
        raise
    except NetworkError as error:
        return Probed(wire.printable(str(error)))
    return Probed(None, rtt, up, down)


async def _flood(node: Node, dial: Dial, request: AskProbe, *, download: bool) -> tuple[float, float | None]:
    began = trio.current_time()
    with node.pulse.patience(request.timeout) as dialling:
        channel = (await dial()).channel
    if dialling.cancelled_caught:
        raise ConnectionLostError(f"no connection in {request.timeout:g} s")
    asked = trio.current_time()
    seconds = min(max(ROUND_TRIPS * (asked - began) / 3, SHORTEST), LONGEST)  # a dial takes three round trips
    try:
        with node.pulse.patience(2 * LONGEST):
            await channel.send(wire.encode(Flood(seconds, download)))
            await read_answer(channel)
            rtt = trio.current_time() - asked
            return rtt, await (_gauge(channel, seconds) if download else _upload(channel))
        raise ConnectionLostError("it connects, but then no data gets through")
    finally:
        channel.close()


async def echo(channel: Channel) -> None:
    """The caller bounds the wait, which on a saturated link is many seconds."""
    await channel.send(wire.encode(StatusAnswer()))
    await channel.write(await channel.read(ECHO_BYTES))


async def serve(channel: Channel, flood: Flood) -> None:
    with trio.move_on_after(2 * LONGEST):
        await channel.send(wire.encode(StatusAnswer()))
        if flood.download:
            await _pour(channel)
        else:
            await channel.send(wire.encode(StatusAnswer(probed=Probed(up=await _gauge(channel, flood.seconds)))))
        # To close with zeros unread would reset the connection, and could lose what was just sent.
        while True:
            await channel.read(PIECE)


async def read_answer(channel: Channel) -> StatusAnswer:
    return StatusAnswer.read(await channel.receive(MAX_ANSWER))


async def _upload(channel: Channel) -> float | None:
    async with open_tasks() as tasks:
        tasks.start_soon(_pour, channel)
        answer = await read_answer(channel)
    return answer.probed.up if answer.probed else None


async def _pour(channel: Channel) -> None:
    zeros = bytes(PIECE)
    for _ in range(MAX_BYTES // PIECE):
        await channel.write(zeros)
        await trio.lowlevel.checkpoint()


async def _gauge(channel: Channel, seconds: float) -> float | None:
    """Bytes a second, after the first to arrive. None if they all came at one instant."""
    buffer, stream = memoryview(bytearray(PIECE)), channel.stream
    await stream.wait_readable()
    first, began, count = stream.try_receive_into(buffer), trio.current_time(), 0
    with trio.move_on_after(seconds):
        while first + count < MAX_BYTES - PIECE:  # the channel may have read a little ahead
            await stream.wait_readable()
            count += stream.try_receive_into(buffer)
    elapsed = trio.current_time() - began
    return count / elapsed if elapsed > 1e-6 else None

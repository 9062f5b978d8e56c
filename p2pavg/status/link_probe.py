"""Tests the link to another peer: a fresh connection, one round trip, and a short flood of zeros.

The zeros aren't framed or encrypted, so the figure is the link's and not the cipher's.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Awaitable, Callable

import trio

from p2pavg.errors import ConnectionLostError, NetworkError, RemoteError
from p2pavg.net import wire
from p2pavg.net.node import Node
from p2pavg.net.tasks import open_tasks
from p2pavg.net.transport.channel import Channel
from p2pavg.net.transport.dialler import Dialled
from p2pavg.net.transport.handshake import Purpose
from p2pavg.net.wire import Contact
from p2pavg.status.messages import AskProbe, Flood, Probed, StatusAnswer

MAX_BYTES = 16 << 20
PIECE = 256 << 10
SAMPLE_BYTES, SAMPLE_SECONDS = 3000, 1e-3  # two whole packets, which is all that so brief a flood asks for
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
            await _read_answer(channel)
            rtt = trio.current_time() - asked
            return rtt, await (_gauge(channel, seconds) if download else _upload(channel))
        raise ConnectionLostError("it connects, but then no data gets through")
    finally:
        channel.close()


async def passes_large_packets(node: Node, contact: Contact) -> bool | None:
    """Both ways. None if it can't be told: the peer doesn't answer at all, is busy, or is on this very host."""
    link = node.link(contact)
    dial = functools.partial(node.routes.open, link)
    if contact.dialable:
        dial = functools.partial(node.dialler.race, link.addresses, contact.peer_id)
    for download in (False, True):
        passes = None
        with node.pulse.patience(node.peer_timeout) as scope, contextlib.suppress(NetworkError):
            channel = (await dial(Purpose.OBSERVE)).channel
            with contextlib.closing(channel):
                if channel.stream.remote_ip not in node.env.local_ips():
                    await channel.send(wire.encode(Flood(SAMPLE_SECONDS, download)))
                    await _read_answer(channel)
                    passes = False
                    scope.deadline = trio.current_time() + min(max(node.peer_timeout / 5, 1), 1.5 * LONGEST)
                    passes = await _sample(channel, download=download)
        if not passes:
            return passes
    return True


async def _sample(channel: Channel, *, download: bool) -> bool | None:
    try:
        if download:
            await channel.read(SAMPLE_BYTES)
        else:
            await channel.write(bytes(SAMPLE_BYTES))
            await _read_answer(channel)
    except NetworkError:
        return None
    return True


async def serve(channel: Channel, flood: Flood) -> None:
    with trio.move_on_after(2 * LONGEST):
        await channel.send(wire.encode(StatusAnswer()))
        if flood.download and flood.seconds <= SAMPLE_SECONDS:
            await channel.write(bytes(SAMPLE_BYTES))  # a flood would choke a slow link, which would then look broken
        elif flood.download:
            await _pour(channel)
        else:
            await channel.send(wire.encode(StatusAnswer(probed=Probed(up=await _gauge(channel, flood.seconds)))))
        # To close with zeros unread would reset the connection, and could lose what was just sent.
        while True:
            await channel.read(PIECE)


async def _read_answer(channel: Channel) -> StatusAnswer:
    return StatusAnswer.read(await channel.receive(MAX_ANSWER))


async def _upload(channel: Channel) -> float | None:
    async with open_tasks() as tasks:
        tasks.start_soon(_pour, channel)
        answer = await _read_answer(channel)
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

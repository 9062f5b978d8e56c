"""An HTTP CONNECT proxy, on a simulated host or on real sockets."""

import contextlib

from p2pavg.errors import NetworkError
from p2pavg.net.address import Address
from p2pavg.net.pulse import Pulse
from p2pavg.net.tasks import open_tasks
from p2pavg.net.transport.channel import Channel


async def serve_proxy(env, listener, requests, *, ports=None, refusal=None):
    """Each request is added to `requests`."""

    async def copy(source, target, tasks):
        with contextlib.suppress(NetworkError):
            while True:
                await target.write(await source.read_some(1 << 16))
        tasks.cancel_scope.cancel()

    async def serve(near):
        with contextlib.closing(near), contextlib.suppress(NetworkError):
            request = b""
            while not request.endswith(b"\r\n\r\n"):
                request += await near.read(1)
            requests.append(request.decode())
            target = Address.parse(requests[-1].split()[1])
            if refusal or (ports and target.port not in ports):
                await near.write(refusal or b"HTTP/1.1 403 Forbidden\r\n\r\n")
                return
            with contextlib.closing(Channel(await env.connect(target), env, Pulse(1e6))) as far:
                await near.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
                async with open_tasks(wait=True) as tasks:
                    tasks.start_soon(copy, near, far, tasks)
                    tasks.start_soon(copy, far, near, tasks)

    async with open_tasks() as serving:
        while True:
            serving.start_soon(serve, Channel(await listener.accept(), env, Pulse(1e6)))

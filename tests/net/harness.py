"""Runs one scenario on the simulated network or on real loopback sockets."""

import functools
import inspect
from contextlib import AsyncExitStack

import pytest
import trio

from p2pavg import __version__
from p2pavg.errors import ConnectionLostError
from p2pavg.net.address import Address
from p2pavg.net.host.system import System
from p2pavg.net.identity import Identity
from p2pavg.net.node import NodeConfig, open_node
from p2pavg.net.pulse import Pulse
from p2pavg.net.routes.routes import Routes
from p2pavg.net.tasks import open_tasks
from p2pavg.net.transport.channel import Channel
from p2pavg.net.transport.handshake import Purpose
from p2pavg.net.wire import Method
from tests.sim.world import simulate

ECHO = Method("echo", bytes, bytes)
LOOPBACK = Address.of("127.0.0.1", 0)
PREAMBLE = f"p2pavg 0002 o\r\n{__version__}\r\n".encode()
REAL_SECONDS = 30


async def echo(link, data):
    return data


async def never(*_):
    await trio.sleep_forever()


class Bench:
    """Makes streams and nodes of one kind: "memory", "tcp", or "unix", whose streams and lanes are same-host ones."""

    def __init__(self, kind, nursery, stack, world=None):
        self.kind, self.nursery, self.world, self._stack = kind, nursery, world, stack

    def host(self):
        """An environment, and an address in it to listen on."""
        if self.world is None:
            return System(), LOOPBACK
        host = self.world.add_host()
        return host, Address.of(host.ip, 0)

    def closing(self, thing):
        self._stack.callback(thing.close)
        return thing

    async def listener(self):
        env, address = self.host()
        listener = self.closing(await env.listen(address))
        return listener, Address.of(address.host, listener.port)

    async def connect(self, address):
        return self.closing(await self.host()[0].connect(address))

    async def streams(self):
        if self.kind == "unix":
            env, name = System(), f"p2pavg/test/{Identity().peer_id}"
            listener = self.closing(env.listen_same_host(name))
            ours = self.closing(await env.connect_same_host(name))
        else:
            listener, address = await self.listener()
            ours = await self.connect(address)
        return ours, self.closing(await listener.accept())

    def channel(self, stream):
        return Channel(stream, self.host()[0], Pulse(3600))

    async def node(self, name, *, client=False, descriptors=None, **options):
        """A node that serves ECHO. `await node.leave()` ends it early."""
        env, address = self.host()
        if descriptors:
            env.max_descriptors = descriptors
        options.setdefault("identity", Identity(env.rng.randbytes(32)))
        options.setdefault("listen", () if client else (address,))
        config = NodeConfig(name=name, same_host_lanes=self.kind == "unix", **options)
        stop, stopped = trio.Event(), trio.Event()

        async def hold(task_status):
            async with open_node(config, env, Routes) as node:
                task_status.started(node)
                await stop.wait()
            stopped.set()

        async def leave():
            stop.set()
            await stopped.wait()

        node = await self.nursery.start(hold)
        node.rpc.serve(ECHO, echo)
        node.leave = leave
        return node

    async def raw(self, node, target, purpose=Purpose.CONTROL):
        """A channel from `node` to `target` that has been through the handshake, and that nobody serves."""
        return self.closing((await node.dialler.dial(target.contact.addresses[0], purpose)).channel)


def run_on(kind, scenario):
    async def main(world=None):
        async with AsyncExitStack() as stack, open_tasks() as nursery:
            with trio.fail_after(3600 if world else REAL_SECONDS):
                return await scenario(Bench(kind, nursery, stack, world))

    return simulate(main) if kind == "memory" else trio.run(main)


def on(*kinds):
    """Make `async def test(bench, ...)` a pytest test for each kind of network."""

    def decorate(test):
        @functools.wraps(test)
        def run(kind, **arguments):
            run_on(kind, lambda bench: test(bench, **arguments))

        first, *others = inspect.signature(test).parameters.values()
        run.__signature__ = inspect.Signature([first.replace(name="kind"), *others])
        del run.__wrapped__
        return pytest.mark.parametrize("kind", kinds)(run)

    return decorate


async def eventually(condition):
    while not condition():
        await trio.sleep(0.002)


async def read_to_end(stream):
    data = b""
    try:
        while True:
            await stream.wait_readable()
            data += stream.try_receive(1 << 16)
    except ConnectionLostError:
        return data

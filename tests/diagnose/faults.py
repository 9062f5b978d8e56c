"""Breaks a real peer's connections, as a bad network card would."""

import contextlib
import socket
import struct


def break_connections(dht, *names):
    """Reset its control connections and kept lanes to the peers with these names, or to all."""

    async def reset(kademlia):
        node = kademlia.node
        for key, link in node.links.items():
            if not names or link.contact.name in names:
                for channel in [*(each.channel for each in link.connections), *node.lanes._idle.get(key, ())]:
                    with contextlib.suppress(OSError):  # it may be closed already
                        channel.stream._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    channel.close()

    dht._service.run(reset)

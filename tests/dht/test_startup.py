"""Start-up against each kind of bad initial peer, on real loopback sockets."""

import socket
import socketserver
import threading
from contextlib import ExitStack, suppress

import pytest

from p2pavg import get_dht_time
from p2pavg.dht.join import JoinError
from p2pavg.errors import ListenError
from p2pavg.net.identity import Identity


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def closed_port(stack):
    """Bound, so that nobody else takes it, but not listening."""
    sock = stack.enter_context(socket.socket())
    sock.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{sock.getsockname()[1]}"


def silent_port(stack):
    return f"127.0.0.1:{stack.enter_context(socket.create_server(('127.0.0.1', 0))).getsockname()[1]}"


def server_that_says(stack, greeting):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.settimeout(5)
            with suppress(OSError):
                self.request.sendall(greeting)
                while self.request.recv(4096):
                    pass

    server = stack.enter_context(socketserver.TCPServer(("127.0.0.1", 0), Handler))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    stack.callback(server.shutdown)
    return f"127.0.0.1:{server.server_address[1]}"


@pytest.fixture
def bad_peers(stack, make_dht):
    """Addresses, by what the message about each must say."""
    return {
        "connection refused": closed_port(stack),
        "stayed silent": silent_port(stack),
        "another kind of server": server_that_says(stack, b"HTTP/1.1 400 Bad Request\r\n\r\n"),
        "p2pavg 7.1 (protocol 9999)": server_that_says(stack, b"p2pavg 9999 k\r\n7.1\r\n"),
        "wrong peer id": make_dht(swarm_key="ours").get_visible_maddrs()[0].with_peer(Identity().peer_id),
        "wrong swarm key": make_dht(swarm_key="theirs").get_visible_maddrs()[0],
        "that one has none": make_dht().get_visible_maddrs()[0],
    }


def test_each_kind_of_bad_initial_peer_gets_its_own_reason(make_dht, bad_peers):
    with pytest.raises(JoinError, match="no initial peer was reached in 2 s") as caught:
        make_dht(bad_peers.values(), swarm_key="ours", startup_timeout=2)
    for reason, line in zip(bad_peers, str(caught.value).splitlines()[1:], strict=True):
        assert [each for each in bad_peers if each in line] == [reason], line


def test_one_live_initial_peer_is_enough_with_no_wait_for_the_rest(make_dht, bad_peers):
    seed = make_dht(swarm_key="ours")
    seed.store("key", 1, get_dht_time() + 60)
    # Waiting for the silent listener would take longer than the test may.
    initial = [*bad_peers.values(), *seed.get_visible_maddrs()]
    assert make_dht(initial, swarm_key="ours", peer_timeout=3600, startup_timeout=3600).get("key").value == 1


def test_waiting_can_time_out_and_shutdown_ends_a_start_up(stack, make_dht):
    dht = make_dht(silent_port(stack), await_ready=False)
    pending = dht.get("key", return_future=True)
    with pytest.raises(TimeoutError, match="still starting"):
        dht.wait_until_ready(0.05)
    assert dht.is_alive()
    dht.shutdown()
    assert "shut down" in str(pending.exception(10))


def test_a_port_in_use_is_named(stack, make_dht):
    with pytest.raises(ListenError, match="port is in use"):
        make_dht(host_maddrs=silent_port(stack))


def test_a_copied_identity_file_is_refused_by_name(make_dht, tmp_path):
    seed = make_dht().get_visible_maddrs()
    first = make_dht(seed, identity_path=tmp_path / "id", name="first")
    for initial in (seed, first.get_visible_maddrs()):
        with pytest.raises(JoinError, match="in use by first"):
            make_dht(initial, identity_path=tmp_path / "id", startup_timeout=3600)
    first.shutdown()
    assert make_dht(seed, identity_path=tmp_path / "id").peer_id == first.peer_id

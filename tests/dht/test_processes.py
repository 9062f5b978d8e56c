"""Signals, exits and forks, in real processes."""

import signal
import socket
import subprocess
import sys
import textwrap
from contextlib import contextmanager

from p2pavg import get_dht_time

PRELUDE = """
import os, signal, sys, time
from p2pavg import DHT, get_dht_time
"""


@contextmanager
def python(code, *arguments):
    command = [sys.executable, "-uc", PRELUDE + textwrap.dedent(code), *map(str, arguments)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_ctrl_c_ends_a_start_up_that_is_waiting():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with python("DHT(sys.argv[1], startup_timeout=3600)", address) as process, silent.accept()[0]:
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=30)[1].splitlines()[-1] == "KeyboardInterrupt"


def test_the_interpreter_exits_without_shutdown_and_the_node_says_goodbye(make_dht):
    seed = make_dht()
    code = "dht = DHT(sys.argv[1]); dht.store('key', 1, get_dht_time() + 60); print('torch' in sys.modules)"
    with python(code, *seed.get_visible_maddrs()) as process:
        assert process.communicate(timeout=30) == ("False\n", "")
        assert process.returncode == 0
    assert seed.get("key").value == 1
    assert [lost.reason for lost in seed._service.value.contacts.lost.values()] == ["it shut down"]


def test_forked_workers_neither_disturb_their_parent_nor_keep_it_looking_alive(make_dht, tmp_path):
    seed = make_dht()
    seed.store("key", "value", get_dht_time() + 600)
    code = """
        dht = DHT(sys.argv[1], identity_path=sys.argv[2])
        if not os.fork():
            try:
                dht.get("key")
            except RuntimeError as error:
                print(error)
            print(DHT(sys.argv[1]).get("key").value)
            sys.exit()
        os.wait()
        print(dht.store("parent", 1, get_dht_time() + 600), dht.is_alive())
        if not os.fork():
            print("forked")
        sys.stdin.read()
    """
    with python(code, *seed.get_visible_maddrs(), tmp_path / "id") as process:
        lines = [process.stdout.readline().strip() for _ in range(4)]
        assert "belongs to the parent process" in lines[0]
        assert lines[1:] == ["value", "True True", "forked"]
        (parent,) = seed._service.value.table.contacts
        process.kill()
        process.wait()
        # The second worker lives on until its input closes. The same port and identity work at once all the same.
        again = make_dht(seed.get_visible_maddrs(), identity_path=tmp_path / "id", host_maddrs=parent.addresses)
        assert (again.peer_id, again.get("parent").value) == (parent.peer_id, 1)

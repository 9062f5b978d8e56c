"""The background thread, its futures, and what becomes of them at Ctrl-C, exit and fork."""

import asyncio
import concurrent.futures
import queue
import subprocess
import sys
import textwrap
import threading

import pytest
import trio

from p2pavg.runtime import Future, Runtime, waker

WAIT = 30


async def double(number):
    await trio.sleep(0.001)
    return 2 * number


async def fail(error):
    raise error


class Blocked:
    def __init__(self):
        self.began, self.ended = threading.Event(), threading.Event()

    async def run(self):
        self.began.set()
        try:
            await trio.sleep_forever()
        finally:
            self.ended.set()


def test_many_threads_share_one_runtime():
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda number: Runtime.get().run(double, number), range(50))) == list(range(0, 100, 2))
    assert [thread.name for thread in threading.enumerate()].count("p2pavg") == 1


@pytest.mark.parametrize("error", [KeyError("x"), SystemExit(1)])
def test_any_error_goes_to_its_caller_and_the_thread_lives_on(error):
    with pytest.raises(type(error)):
        Runtime.get().run(fail, error)
    assert Runtime.get().run(double, 1) == 2


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "asyncio"])
def test_a_future_can_be_awaited(run):
    async def main():
        with pytest.raises(KeyError):
            await Runtime.get().submit(fail, KeyError())
        future = Runtime.get().submit(double, 2)
        return await future, await future

    assert run(main) == (4, 4)


@pytest.mark.parametrize("library", ["trio", "asyncio"])
def test_cancelling_the_waiter_cancels_the_work(library):
    blocked = Blocked()
    future = Runtime.get().submit(blocked.run)
    assert blocked.began.wait(WAIT)

    async def in_trio():
        with trio.move_on_after(0.001):
            await future

    async def in_asyncio():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 0.001)

    trio.run(in_trio) if library == "trio" else asyncio.run(in_asyncio())
    assert blocked.ended.wait(WAIT)
    assert future.cancelled()


def test_a_cancelled_future_counts_as_done_for_those_who_wait_on_several():
    future = Future()
    assert future.cancel()
    assert future.cancel()
    assert concurrent.futures.wait([future], 0).done == {future}
    assert not future.set_running_or_notify_cancel()


def test_work_that_is_cancelled_before_its_turn_never_starts():
    runtime, gate, blocked = Runtime.get(), threading.Event(), Blocked()
    runtime.call_soon(gate.wait, WAIT)
    runtime.submit(blocked.run).cancel()
    gate.set()
    runtime.run(double, 1)
    assert not blocked.began.is_set()


def test_calls_keep_their_order_when_more_come_than_the_pipe_holds():
    runtime, gate, seen = Runtime.get(), threading.Event(), []
    runtime.call_soon(gate.wait, WAIT)
    for number in range(70_000):
        runtime.call_soon(seen.append, number)
    gate.set()
    runtime.run(double, 1)
    assert seen == list(range(70_000))


def test_a_callback_of_a_future_that_a_users_thread_ends_runs_there_once_and_can_be_interrupted():
    def interrupt(_):
        raise KeyboardInterrupt

    future, seen = Future(), []
    for callback in (lambda _: seen.append(threading.current_thread()), interrupt):
        future.add_done_callback(callback)
    with pytest.raises(KeyboardInterrupt):
        future.set_result(1)
    future.add_done_callback(seen.append)
    assert seen == [threading.current_thread(), future]


def test_a_callback_runs_off_the_network_thread_and_may_block_on_it():
    runtime, gate, seen = Runtime.get(), trio.Event(), queue.Queue()
    runtime.submit(gate.wait).add_done_callback(lambda _: seen.put((Runtime.is_own_thread(), runtime.run(double, 1))))
    runtime.call_soon(gate.set)
    assert seen.get(timeout=WAIT) == (False, 2)


def test_the_network_thread_goes_on_while_a_signal_handler_blocks_inside_get():
    async def wake_itself():
        waker(event := trio.Event())()
        await event.wait()

    runtime = Runtime.get()
    with Runtime._creating:
        assert runtime.submit(wake_itself).exception(WAIT) is None


def test_blocking_on_the_network_thread_raises():
    async def block():
        Runtime.get().run(double, 1)

    with pytest.raises(RuntimeError, match="network thread"):
        Runtime.get().run(block)


PRELUDE = """
import os, signal, socket, sys, threading, trio
from p2pavg.errors import ShutdownError
from p2pavg.net.address import Address
from p2pavg.net.identity import Identity
from p2pavg.net.node import NodeConfig, open_node
from p2pavg.net.host.system import System
from p2pavg.net.routes.routes import Routes
from p2pavg.runtime import Runtime
from p2pavg.service import Service

def start(name):
    config = NodeConfig(Identity(), name, listen=(Address.of("127.0.0.1", 0),))
    service = Service("node", lambda: open_node(config, System(), Routes), stop_timeout=5)
    service.start()
    return service, service.wait()
"""


def run_program(body):
    program = PRELUDE + textwrap.dedent(body)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=WAIT, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_ctrl_c_cancels_a_blocked_call_and_the_node_goes_on():
    assert run_program("""
        (a, _), (_, other), ended = start("a"), start("b"), threading.Event()

        async def block(node):
            try:
                await trio.sleep(0.1)
                os.kill(os.getpid(), signal.SIGINT)
                await trio.sleep_forever()
            finally:
                ended.set()

        try:
            a.run(block)
        except KeyboardInterrupt:
            print(ended.wait(10), a.run(lambda node: node.connect(other.contact)).contact.name)
    """) == ["True b"]


def test_exit_without_shutdown_says_goodbye_despite_a_blocked_call_and_a_failing_hook():
    assert run_program("""
        import logging
        logging.basicConfig(handlers=[logging.NullHandler()])
        (a, _), (b, other) = start("a"), start("b")

        async def watch(node):
            link = await node.connect(other.contact)
            link.watch(lambda: link.fault and link.connections and print(link.fault.reason))

        a.run(watch)
        b.submit(lambda node: trio.sleep_forever())
        Runtime.get().on_exit(lambda: 1 / 0)
    """) == ["left"]


def test_a_task_still_gets_calls_while_it_ends_at_exit_and_a_later_call_is_refused():
    assert run_program("""
        runtime, began = Runtime.get(), threading.Event()

        async def linger():
            try:
                began.set()
                await trio.sleep_forever()
            finally:
                runtime.call_soon((called := trio.Event()).set)
                with trio.CancelScope(shield=True):
                    await called.wait()
                print("ended")

        runtime.submit(linger)
        began.wait()
        runtime._exit()
        try:
            runtime.call_soon(print, "called")
        except ShutdownError as error:
            print(error)
    """) == ["ended", "the interpreter is exiting"]


def test_a_forked_child_gives_up_the_sockets_and_starts_its_own_runtime():
    assert run_program("""
        import gc, psutil, warnings
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        (a, node), (b, other) = start("a"), start("b")
        link = a.run(lambda node: node.connect(other.contact))
        if not (child := os.fork()):
            gc.collect()
            print("sockets", len(psutil.Process().net_connections("tcp")), a.alive)
            try:
                a.run(lambda node: trio.sleep(0))
            except ShutdownError as error:
                print(error)
            a.stop()
            print(start("c")[0].run(lambda node: node.connect(other.contact)).contact.name)
            sys.exit(0)
        print("exit", os.waitpid(child, 0)[1], bool(link.connection), link.resets, link.fault)
    """) == [
        "sockets 0 False",
        "this node belongs to the parent process; make a new one after a fork",
        "b",
        "exit 0 True 0 None",
    ]


@pytest.mark.parametrize("error", [KeyError("x"), SystemExit(1)])
def test_a_callback_that_fails_is_logged_and_the_rest_go_on(error, caplog):
    def explode(*_):
        raise error

    runtime, gate, later = Runtime.get(), trio.Event(), threading.Event()
    future = runtime.submit(gate.wait)
    future.add_done_callback(explode)
    future.add_done_callback(lambda _: later.set())
    runtime.call_soon(explode)
    runtime.call_soon(gate.set)
    assert later.wait(WAIT)
    assert runtime.run(double, 1) == 2
    assert [record.exc_info[1] for record in caplog.records] == [error] * 2

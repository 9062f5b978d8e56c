"""Ctrl-C at every place where the interpreter can raise it: at the start of a function, and behind a call into C."""

import gc
import itertools
import sys
import threading
from contextlib import asynccontextmanager

import pytest
import trio

from p2pavg import locks
from p2pavg.averaging.tensor_lock import TensorLock
from p2pavg.runtime import Future, Runtime, resolve
from p2pavg.service import Service

WAIT = 10


def at_each_place(prepare, act, handler=None):
    """For each place in `act`, yield what `prepare` made, after an interrupt there."""
    for place in itertools.count():
        subject, countdown = prepare(), itertools.count(place, -1)

        def interrupt(frame, event, argument, subject=subject, countdown=countdown):
            # The interpreter ignores what a finalizer raises, and a generator's frame is only ever interrupted inside.
            skipped = frame.f_code.co_name in ("__del__", "_remove") or (event == "call" and frame.f_code.co_flags & 32)
            if event in ("call", "c_return") and not skipped and next(countdown) == 0:
                if handler is None:
                    raise KeyboardInterrupt
                handler(subject)

        gc.disable()
        try:
            sys.setprofile(interrupt)
            act(subject)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
            gc.enable()
        if next(countdown) >= 0:
            assert place > 3
            return
        yield subject


def elsewhere(function, *args):
    """Whether another thread gets through `function`."""
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    thread.join(WAIT)
    return not thread.is_alive()


def test_a_lock_is_held_no_more_often_than_before():
    def nest(lock):
        with lock, lock:
            pass

    def take(lock):
        with lock:
            pass

    for lock in at_each_place(locks.SafeLock, nest):
        assert elsewhere(take, lock)


def time_out(future):
    try:
        future.result(0.0001)
    except TimeoutError:
        future.add_done_callback(repr)


@pytest.mark.parametrize("act", [time_out, Future.cancel])
def test_a_future_can_still_be_settled(act):
    for future in at_each_place(Future, act):
        assert elsewhere(resolve, future, 1)
        assert future.done()


def test_a_waiter_wakes_even_if_the_notice_is_cut_off(monkeypatch):
    monkeypatch.setattr(locks, "RECHECK_SECONDS", 0.01)
    monkeypatch.setattr(locks.MonitorLock, "notify_all", lambda self: None)
    future = Future()
    threading.Timer(0.02, resolve, (future, 1)).start()
    assert elsewhere(future.result)


def test_the_network_thread_goes_on():
    runtime = Runtime.get()
    for _ in at_each_place(list, lambda _: runtime.run(trio.lowlevel.checkpoint)):
        assert elsewhere(runtime.run, trio.lowlevel.checkpoint)


@pytest.mark.parametrize("use", [TensorLock.writing, TensorLock.reading])
def test_the_tensors_are_free_again(use):
    def hold(lock, use=use):
        with use(lock):
            pass

    for lock in at_each_place(TensorLock, hold):
        assert not lock.held_by_this_thread()
        assert elsewhere(hold, lock, TensorLock.writing)


@pytest.mark.parametrize("handler", [None, Service.stop], ids=["KeyboardInterrupt", "a handler that shuts down"])
def test_a_service_that_was_starting_can_be_stopped(handler, monkeypatch):
    monkeypatch.setattr("p2pavg.service.CANCEL_SECONDS", 0.01)
    running, runtime = [], Runtime.get()

    @asynccontextmanager
    async def opener():
        running.append(True)
        try:
            yield
        finally:
            running.pop()

    async def drain():
        while running:
            await trio.sleep(0.001)

    for service in at_each_place(lambda: Service("DHT", opener, stop_timeout=0), start_or_refuse, handler):
        assert elsewhere(service.stop)
        runtime.submit(drain).result(WAIT)


def start_or_refuse(service):
    try:
        service.start()
    except RuntimeError as error:
        assert "shut down" in str(error)  # noqa: PT017

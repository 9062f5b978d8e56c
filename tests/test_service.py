"""Starting, using and stopping a long-lived object from blocking code."""

import functools
import math
import threading
from contextlib import asynccontextmanager

import pytest
import trio

from p2pavg.errors import ShutdownError
from p2pavg.net.tasks import open_tasks
from p2pavg.runtime import Runtime
from p2pavg.service import Service

WAIT = 30


@pytest.fixture
def log():
    return []


@pytest.fixture
def make(log):
    services = []

    def make(name, *, enter=trio.lowlevel.checkpoint, leave=trio.lowlevel.checkpoint, stop_timeout=WAIT, **options):
        @asynccontextmanager
        async def opener():
            await enter()
            log.append(f"+{name}")
            try:
                yield name
                await leave()
            finally:
                log.append(f"-{name}")

        services.append(Service(name, opener, stop_timeout=stop_timeout, **options))
        return services[-1]

    yield make
    for service in services:
        service.stop()


def started(service):
    service.start()
    return service


async def value(held):
    return held


async def never(_):
    await trio.sleep_forever()


async def fail():
    raise OSError("no port")


def test_starting_and_stopping_are_harmless_twice_and_use_outside_them_is_refused(make, log):
    service = make("DHT", stop_timeout=math.inf)
    with pytest.raises(ShutdownError, match="isn't started"):
        service.run(value)
    started(started(service))
    assert (service.run(value), service.wait(), service.value, service.alive) == ("DHT", "DHT", "DHT", True)
    service.stop()
    service.stop()
    assert (log, service.alive) == (["+DHT", "-DHT"], False)
    for use in (service.start, service.wait, lambda: service.run(value)):
        with pytest.raises(ShutdownError, match="the DHT was shut down"):
            use()


def test_stopping_ends_the_calls_that_are_under_way(make):
    service = started(make("DHT"))
    blocked = service.submit(never)
    service.run(value)
    service.stop()
    assert isinstance(blocked.exception(WAIT), ShutdownError)


def test_stopping_cancels_a_start_up_and_a_slow_exit(make, log):
    starting, unstarted = started(make("a", enter=trio.sleep_forever)), make("b")
    slow = started(make("c", leave=trio.sleep_forever, stop_timeout=0.01))
    with pytest.raises(TimeoutError, match="still starting"):
        starting.wait(0.001)
    slow.wait()
    for service in (starting, unstarted, slow):
        service.stop()
    assert log == ["+c", "-c"]
    assert [each.value for each in (starting, unstarted, slow)] == [None, None, "c"]
    for service in (starting, unstarted):
        with pytest.raises(ShutdownError):
            service.wait(0)


def test_a_failed_start_is_raised_to_the_waiter_and_named_to_callers_and_children(make):
    parent = started(make("DHT", enter=fail))
    child = started(make("averager", parent=parent))
    with pytest.raises(OSError, match="no port"):
        parent.wait()
    for error in (parent.submit(value), child.submit(value)):
        assert "the DHT failed: no port" in str(error.exception(WAIT))
    with pytest.raises(ShutdownError, match="the DHT failed: no port"):
        child.wait()


def test_a_child_starts_after_its_parent_and_stops_before_it(make, log):
    parent = started(make("DHT", enter=functools.partial(trio.sleep, 0.01)))
    child = started(make("averager", parent=parent))
    child.wait()
    parent.stop()
    assert log == ["+DHT", "+averager", "-averager", "-DHT"]
    with pytest.raises(ShutdownError, match="the DHT was shut down"):
        make("late", parent=parent).start()


def test_a_child_stops_at_once_while_its_parent_is_still_starting(make, caplog):
    child = started(make("averager", parent=started(make("DHT", enter=trio.sleep_forever)), stop_timeout=0))
    call = child.submit(value)
    child.stop()
    assert isinstance(call.exception(WAIT), ShutdownError)
    assert not caplog.messages


def test_a_later_failure_is_logged_once_and_ends_calls_and_children(make, caplog):
    trigger = trio.Event()

    async def break_later():
        await trigger.wait()
        await fail()

    @asynccontextmanager
    async def opener():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(break_later)
            yield

    parent = started(Service("DHT", opener, stop_timeout=WAIT))
    child = started(make("averager", parent=parent))
    calls = [each.submit(never) for each in (parent, child)]
    child.wait()
    Runtime.get().call_soon(trigger.set)
    assert [type(call.exception(WAIT)) for call in calls] == [ShutdownError] * 2
    parent.stop()
    assert caplog.messages == ["The DHT failed"]


def test_a_stop_on_the_network_thread_does_not_wait_for_itself(make, caplog):
    left = threading.Event()

    async def leave():
        left.set()

    service = started(make("DHT", leave=leave, stop_timeout=1))
    service.wait()
    Runtime.get().call_soon(service.stop)
    assert left.wait(WAIT)
    assert not caplog.messages


@pytest.mark.parametrize("error", [KeyError("lost"), SystemExit("lost")])
@pytest.mark.parametrize("where", ["task", "callback"])
def test_a_failure_ends_its_own_service_with_the_cause_and_no_other(make, where, error, caplog):
    def explode():
        raise error

    async def in_task():
        explode()

    @asynccontextmanager
    async def opener():
        async with open_tasks() as tasks:
            yield tasks

    parent = started(make("DHT"))
    failing, sibling = started(Service("averager", opener, stop_timeout=WAIT, parent=parent)), make("b", parent=parent)
    tasks, blocked = failing.wait(), failing.submit(never)
    failing.call_soon(*((explode,) if where == "callback" else (tasks.start_soon, in_task)))
    assert isinstance(blocked.exception(WAIT), ShutdownError)
    assert (started(sibling).run(value), parent.run(value), failing.alive) == ("b", "DHT", False)
    for use in (failing.wait, lambda: failing.run(value)):
        with pytest.raises(ShutdownError, match=r"the averager failed: .?lost") as caught:
            use()
        assert caught.value.__cause__ is error
    assert caplog.messages == ["The averager failed"]


@pytest.mark.parametrize("slow", ["DHT", "optimizer"])
@pytest.mark.parametrize("where", ["task", "callback"])
def test_calls_that_a_failure_interrupts_are_told_the_cause(slow, where):
    """One of the two takes longer to close than the calls do to end."""

    @asynccontextmanager
    async def opener(name):
        async with open_tasks() as tasks:
            try:
                yield tasks
            finally:
                with trio.CancelScope(shield=True):
                    for _ in range(20 * (name == slow)):
                        await trio.lowlevel.checkpoint()

    parent = started(Service("DHT", functools.partial(opener, "DHT"), stop_timeout=WAIT))
    child = started(Service("optimizer", functools.partial(opener, "optimizer"), stop_timeout=WAIT, parent=parent))
    calls = [each.submit(never) for each in (parent, child)]
    child.run(value)
    parent.call_soon(*((parent.fail, OSError("no port")) if where == "callback" else (parent.wait().start_soon, fail)))
    try:
        assert [str(each.exception(WAIT)) for each in calls] == [
            "the DHT failed: no port",
            "the optimizer failed: the DHT failed: no port",
        ]
    finally:
        parent.stop()


def test_a_call_has_the_cause_also_while_its_service_is_slow_to_close(make, monkeypatch):
    monkeypatch.setattr("p2pavg.service.CANCEL_SECONDS", 0.01)
    may_close = trio.Event()

    @asynccontextmanager
    async def opener():
        try:
            yield
        finally:
            with trio.CancelScope(shield=True):
                await may_close.wait()

    parent = started(make("DHT"))
    child = started(Service("optimizer", opener, stop_timeout=WAIT, parent=parent))
    call = child.submit(never)
    child.run(value)
    parent.call_soon(parent.fail, OSError("revoked"))
    try:
        assert str(call.exception(WAIT)) == "the optimizer failed: the DHT failed: revoked"
    finally:
        Runtime.get().call_soon(may_close.set)

"""StepControl, as a user's threads and event loops see it."""

import asyncio
import concurrent.futures
import queue
import threading

import pytest
import trio

from p2pavg import AveragingStage, MatchmakingException, StepControl, get_dht_time
from tests.averaging.loopback import PATIENCE, average, named, results, until, value


def test_stages_and_nothing_is_read_before_the_trigger(swarm):
    a, b = swarm.averagers(float("nan"), 3)
    first = a.step(wait=False, require_trigger=True)
    assert isinstance(first, StepControl)
    assert isinstance(first, concurrent.futures.Future)
    until(lambda: first.stage is AveragingStage.LOOKING_FOR_GROUP)
    second = b.step(wait=False)
    until(lambda: (first.stage, second.stage) == (AveragingStage.AWAITING_TRIGGER, AveragingStage.RUNNING_ALLREDUCE))
    assert (first.triggered, first.began_allreduce, second.triggered, value(b)) == (False, False, True, 3)
    with a.get_tensors() as (tensor,):
        tensor.fill_(7)
    first.weight = 3
    first.allow_allreduce()
    first.allow_allreduce()
    results([first, second])
    first.allow_allreduce()
    assert (first.stage, first.triggered, first.began_allreduce) == (AveragingStage.FINISHED, True, True)
    assert (value(a), value(b), first.cancel(), first.cancelled()) == (6, 6, False, False)


def test_a_weight_may_change_until_the_group_closes(swarm, caplog):
    a, b = swarm.averagers(0, 4)
    untriggered = b.step(wait=False, require_trigger=True)
    control = a.step(wait=False, require_trigger=True, weight=100)
    control.weight = 3
    control.allow_allreduce()
    untriggered.allow_allreduce()
    results([control, untriggered])
    assert (value(a), caplog.text) == (1, "")
    control.weight = 5
    assert "set it before the trigger" in caplog.text


def test_moving_the_scheduled_time_forward_closes_the_group(swarm):
    a, b, _idle = (swarm.averager(x) for x in (1, 3, 9))
    controls = [peer.step(scheduled_time=get_dht_time() + 600, wait=False) for peer in (a, b)]
    until(lambda: "no step yet from c" in controls[0]._waiting_for())
    with pytest.raises(TimeoutError):
        controls[0].result(0.2)
    controls[0].scheduled_time = get_dht_time()
    results(controls)
    assert (value(a), named(a.last_round)) == (2, {"c": "straggler"})


def test_a_timeout_of_result_says_that_it_does_not_cancel(swarm):
    a, b = swarm.averagers(1, 3)
    control = a.step(wait=False)
    with pytest.raises(TimeoutError, match=r"still running; cancel\(\) withdraws it"):
        control.result(0.05)
    b.step(timeout=PATIENCE)
    assert len(control.result(PATIENCE)) == 2


@pytest.mark.parametrize("mid_round", [False, True])
def test_a_cancel_leaves_the_tensors_alone_and_the_others_go_on(swarm, mid_round):
    a, b, c = peers = swarm.averagers(1, 3, 9)
    with c.get_tensors():
        controls = [peer.step(wait=False, require_trigger=peer is c and not mid_round) for peer in peers]
        until(lambda: c._tensor_lock._exchanging or controls[2].stage is AveragingStage.AWAITING_TRIGGER)
        assert (controls[2].cancel(), controls[2].cancel(), controls[2].stage) == (True, True, AveragingStage.FINISHED)
    assert not concurrent.futures.wait(controls, PATIENCE).not_done
    with pytest.raises(concurrent.futures.CancelledError):
        controls[2].result()
    assert [value(peer) for peer in peers] == [2, 2, 9]
    assert named(a.last_round) == named(b.last_round) == {"c": "cancelled"}


def test_a_step_may_follow_a_cancelled_one_at_once(swarm):
    a, b = swarm.averagers(1, 3)
    for _ in range(200):
        assert a.step(wait=False, require_trigger=True).cancel()
    average([a, b])
    assert value(a) == 2


def test_a_callback_may_block_and_step_again(swarm):
    a, b = swarm.averagers(1, 3)
    done = queue.Queue()
    a.step(wait=False).add_done_callback(lambda _: done.put((threading.current_thread().name, a.step("again"))))
    b.step(timeout=PATIENCE)
    assert b.step(timeout=PATIENCE)[a.peer_id] == "again"
    assert done.get(timeout=PATIENCE)[0] != "p2pavg"


async def await_steps(a, b):
    with pytest.raises(MatchmakingException):
        await a.step(wait=False, timeout=0.01)
    controls = [peer.step(wait=False) for peer in (a, b)]
    return [await control for control in controls]


def test_asyncio_awaits_and_cancels(swarm):
    a, b = swarm.averagers(1, 3)
    assert [len(each) for each in asyncio.run(await_steps(a, b))] == [2, 2]
    control = a.step(wait=False)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(control, 0.01))
    assert control.cancelled()


def test_trio_awaits_and_cancels(swarm):
    async def give_up(control):
        with trio.move_on_after(0.01):
            await control

    a, b = swarm.averagers(1, 3)
    assert [len(each) for each in trio.run(await_steps, a, b)] == [2, 2]
    trio.run(give_up, control := a.step(wait=False))
    assert control.cancelled()

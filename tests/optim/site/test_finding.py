"""The search among all of a process's objects."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

from torch import nn
from torch.optim import SGD, lr_scheduler

from p2pavg.optim.engine.outside import _find
from p2pavg.optim.site.finding import find_modules, live_instances


class Sought:
    pass


def test_it_breaks_no_thread_that_builds_tuples_meanwhile():
    sought, began, ended = Sought(), threading.Event(), threading.Event()

    def build():
        began.set()
        while not ended.is_set():
            tuple(each for each in range(1000))

    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(build)
        try:
            began.wait(60)
            assert [live_instances(Sought, sought) for _ in range(3)] == [[sought]] * 3
        finally:
            ended.set()
        building.result()


def test_a_model_and_a_scheduler_are_found_after_gc_freeze_and_stay_frozen():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    scheduler = lr_scheduler.StepLR(optimizer := SGD(model.parameters()), 1)
    gc.freeze()
    assert find_modules(list(model.parameters()))[""] is model
    assert _find([optimizer], []) == [scheduler]
    assert not any(each is model for each in gc.get_objects())

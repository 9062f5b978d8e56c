"""The search among all of a process's objects."""

import threading
from concurrent.futures import ThreadPoolExecutor

from p2pavg.optim.site.finding import live_instances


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
            assert [live_instances(Sought) for _ in range(3)] == [[sought]] * 3
        finally:
            ended.set()
        building.result()

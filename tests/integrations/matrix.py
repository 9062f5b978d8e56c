"""Runs the scripts of `trainers.py` as peers on loopback, and checks them against a trainer without the callback.

A run has 21 steps: three passes of 7 over the data, in epochs of 4. Its third peer joins at step 9.
"""

import contextlib
import functools
import importlib
import itertools
import json
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from p2pavg import DHT
from tests.integrations import homes, lightning_sharded, sharded
from tests.optim.torchrun import ROOT, command, rank_environment

FRAMEWORKS = ("transformers", "lightning")
TOTAL, LATE, SAVED = 21, 9, 15
WAIT_SECONDS = 600
STREAMING = {"num_fragments": 2, "overlap_steps": 2}
DEFAULTS = {"accumulation": 1, "bf16": False, "ranks": 1, "workers": 0, "options": {}, "init": 0, "seed": None}
DEFAULTS |= {"gate": "c.stepped"} | dict.fromkeys(["hold_at", "die_at", "stop_at", "resume"])


def _call_main(module, *arguments):
    importlib.import_module(module).main(*arguments)


def _fork(module, *arguments):
    """So that the imports are paid for once."""
    (process := multiprocessing.get_context("forkserver").Process(target=_call_main, args=(module, *arguments))).start()
    return process, lambda: process.exitcode


class Swarm:
    def __init__(self, framework, stack, **settings):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.job = DEFAULTS | {"framework": framework, "folder": str(self.folder), **settings}
        self.seed = str(stack.enter_context(DHT([])).get_visible_maddrs()[0])
        self._processes, self._sizes = {}, {}
        stack.callback(self.kill)

    def start(self, name, *, plain=False, company="", module="tests.integrations.trainers", **changes):
        job = self.job | {"name": name, "seed": None if plain else self.seed, "company": company, **changes}
        self._processes[name] = self._launch(module, json.dumps(job))
        self._sizes[name] = job.get("forks", job["ranks"])  # such a module starts its own ranks

    def _launch(self, module, *arguments):
        if self.job["ranks"] == 1:
            return _fork(module, *arguments)
        process = subprocess.Popen(command(module, *arguments), cwd=ROOT, env=rank_environment())
        return process, process.poll

    def run_alone(self, module, *arguments):
        self._processes[module] = _, poll = self._launch(module, self.job["framework"], str(self.folder), *arguments)
        self._wait(lambda: poll() == 0, module)

    def _wait(self, condition, what):
        deadline = time.monotonic() + WAIT_SECONDS
        while not condition():
            assert not {name: status for name, (_, poll) in self._processes.items() if (status := poll())}
            assert time.monotonic() < deadline, f"still waiting for {what}"
            time.sleep(0.1)

    def wait_for(self, *marks):
        self._wait(lambda: all((self.folder / mark).exists() for mark in marks), marks)

    def kill(self):
        running = []
        for process, poll in self._processes.values():
            with contextlib.suppress(psutil.NoSuchProcess):
                if poll() is None:
                    running += [*(parent := psutil.Process(process.pid)).children(recursive=True), parent]
        for each in running:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        for _, poll in self._processes.values():
            while poll() is None:
                time.sleep(0.1)
        self._processes.clear()

    def reports(self, *names):
        """Of each rank of each, once they have ended."""
        self._wait(lambda: all(self._processes[name][1]() == 0 for name in names), names)
        files = [self.folder / f"{name}.{rank}.json" for name in names for rank in range(self._sizes[name])]
        return [json.loads(file.read_text()) for file in files]

    def start_three(self, **changes):
        """With different initial weights, as when a script makes its model before it sets a seed."""
        self.start("a", company="ab", hold_at=LATE, **changes)
        self.start("b", company="ab", hold_at=LATE, init=1, **changes)
        self.wait_for("a.held", "b.held")
        self.start("c", init=2, **changes)


def check(swarm, reports, plain, total=TOTAL):
    job = swarm.job
    assert {each["step"] for each in reports} == {total}
    assert len({each["weights"] for each in reports}) == 1, [each["weights"] for each in reports]
    for each in reports:
        assert each["rates"] == {step: plain["rates"][step] for step in each["rates"]}, (each["rates"], plain["rates"])
        assert each["dtypes"] == ["torch.bfloat16" if job["bf16"] else "torch.float32"]
    for one, other in itertools.combinations(reports, 2):
        assert one["seen"][:6] != other["seen"][:6]
        assert one["seen"][-6:] != other["seen"][-6:]
    losses = [loss for each in reports for loss in each["losses"]]
    for each in reports[:: job["ranks"]]:
        assert min(losses) <= each["round"]["loss"] <= max(losses)
        if total == TOTAL:
            assert each["checkpoint"] == each["weights"]
        if each["logged"] and job["ranks"] == 1:
            loss, batches = each["logged"][0]  # fewer than usual at the end of a pass
            assert math.isclose(loss, statistics.mean(each["losses"][:batches]), rel_tol=1e-4)


def late(swarm):
    swarm.start("plain", plain=True)
    swarm.start_three()
    reports = swarm.reports("a", "b", "c")
    check(swarm, reports, swarm.reports("plain")[0])
    job, first, last = swarm.job, reports[0], reports[-1]
    assert len(first["rates"]) == TOTAL
    assert TOTAL - LATE <= len(last["rates"]) <= TOTAL - LATE + 1
    assert first["round"]["peers"] == 3
    if not job["options"]:
        assert first["round"]["samples"] == 3 * 2 * job["accumulation"] * job["ranks"]  # the last epoch has one step
    founders = [each["losses"] for each in reports[: 2 * job["ranks"]]]  # either may get either slot, and so its data
    assert sum(sum(each[-7:]) for each in founders) < sum(sum(each[:7]) for each in founders)


def resume(swarm):
    """All three are killed, and resume from the middle of an epoch."""
    swarm.start("plain", plain=True)
    (plain, *_) = swarm.reports("plain")
    swarm.start_three(die_at=SAVED)
    swarm.wait_for("a.dying", "b.dying", "c.dying")
    swarm.kill()
    for name in "abc":
        swarm.start(name, resume=SAVED, init=3, options=swarm.job["options"] | {"expected_peers": 3})
    check(swarm, reports := swarm.reports("a", "b", "c"), plain)
    assert {(len(each["rates"]), each["round"]["peers"]) for each in reports} == {(TOTAL - SAVED, 3)}


def adopt(swarm):
    """Two resume from a checkpoint that was saved without the callback, and a fresh one joins them."""
    swarm.start("a", plain=True)
    (plain, *_) = swarm.reports("a")
    for path in (swarm.folder / "a").iterdir():
        if str(SAVED) not in path.name:
            path.rename(swarm.folder / path.name)
        else:
            (swarm.folder / "b").mkdir()
            (swarm.folder / "b" / path.name).symlink_to(path)
    for name in "ab":
        swarm.start(name, company="ab", resume=SAVED, hold_at=SAVED + 4, options={"expected_peers": 2})
    swarm.wait_for("a.held", "b.held")
    swarm.start("c", init=2)
    reports = swarm.reports("a", "b", "c")
    assert [len(each["rates"]) for each in reports] == [6, 6, 2]
    assert len({each["weights"] for each in reports}) == 1
    assert all(each["rates"].items() <= plain["rates"].items() for each in reports)


def stall(swarm):
    """One hangs at step 6, and jumps to the others' step, 17, in the middle of its loop."""
    swarm.start("plain", plain=True)
    for name in "ab":
        swarm.start(name, company="abc", hold_at=17, gate="c.went-on")
    swarm.start("c", company="abc", hold_at=6, gate="go")
    swarm.wait_for("a.held", "b.held")
    (swarm.folder / "go").touch()
    check(swarm, reports := swarm.reports("a", "b", "c"), swarm.reports("plain")[0])
    assert list(map(int, reports[2]["rates"])) == [*range(7), *range(17, TOTAL)]


def stop_early(swarm):
    swarm.start("plain", plain=True)
    swarm.start_three(stop_at=18)
    check(swarm, swarm.reports("a", "b", "c"), swarm.reports("plain")[0], total=18)


def alone(swarm):
    """Until its first outer step, a run's first peer trains exactly as it would without the callback."""
    swarm.start("plain", plain=True)
    swarm.start("a", options={"num_inner_steps": 100})
    ours, plain = swarm.reports("a", "plain")
    assert [ours[key] == plain[key] for key in ("seen", "losses", "rates", "logged")] == [True] * 4


CASES = {
    "alone": (alone, {}),
    "corners": (lambda swarm: swarm.run_alone("tests.integrations.corners"), {}),
    "examples": (lambda swarm: swarm.run_alone("tests.integrations.ordered", "examples"), {}),
    "stored": (lambda swarm: swarm.run_alone("tests.stored.frameworks"), {}),
    "orders": (lambda swarm: swarm.run_alone("tests.integrations.ordered"), {}),
    "orders-widely": (lambda swarm: swarm.run_alone("tests.integrations.ordered", "check_widely"), {}),
    "two-ranks-orders": (lambda swarm: swarm.run_alone("tests.integrations.ordered", "check_ranks"), {"ranks": 2}),
    "callbacks": (lambda swarm: swarm.run_alone("tests.integrations.lightning_callbacks"), {}),
    "data": (lambda swarm: swarm.run_alone("tests.integrations.orders_of_data"), {}),
    "two-ranks-data": (lambda swarm: swarm.run_alone("tests.integrations.orders_of_data"), {"ranks": 2}),
    "late": (late, {}),
    "accumulation": (late, {"accumulation": 3}),
    "bf16": (late, {"bf16": True}),
    "streaming": (late, {"options": STREAMING}),
    "workers": (late, {"workers": 1}),
    "stall": (stall, {"options": {"timeout_waiting_for_peers": 10}}),
    "stop-early": (stop_early, {}),
    "resume": (resume, {}),
    "adopt": (adopt, {}),
    "resume-mixed": (resume, {"accumulation": 3, "bf16": True, "options": STREAMING}),
    "two-ranks": (late, {"ranks": 2}),
    "two-ranks-resume-mixed": (resume, {"ranks": 2, "accumulation": 3, "bf16": True, "options": STREAMING}),
}

OF_TRANSFORMERS = {
    "saves-ddp": (lambda swarm: swarm.run_alone("tests.integrations.saves", "ddp"), {}),
    "saves-fsdp": (lambda swarm: swarm.run_alone("tests.integrations.saves", "fsdp"), {}),
    "lengths": (homes.lengths, {}),
    "two-ranks-lengths": (homes.lengths, {"ranks": 2}),
    "shorter": (homes.shorter, {}),
    "own-scheduler": (homes.own_scheduler, {}),
    "converged": (homes.early_stop, {}),
    "converged-streaming": (homes.early_stop, {"options": STREAMING}),
    "two-ranks-converged": (homes.early_stop, {"ranks": 2}),
    "time-limit": (homes.time_limit, {}),
    "stop-together": (homes.stop_together, {}),
    "best-of-three": (homes.best_of_three, {}),
    "best-again": (homes.best_again, {}),
    "best-of-one": (homes.best_in_vain, {}),
    "best-after-a-death": (functools.partial(homes.best_in_vain, arguments=homes.BEST, dies_at=8), {}),
    "best-of-the-dying": (
        functools.partial(homes.best_in_vain, arguments=homes.BEST, scores={"6": -999}, dies_loading=True),
        {},
    ),
    "streams": (homes.streams, {}),
    "plateau": (homes.plateau, {}),
    "two-ranks-plateau": (homes.plateau, {"ranks": 2}),
    "greedy": (functools.partial(homes.plateau, kind="greedy", min_lr=1e-4), {}),
    "overflows": (homes.overflows, {}),
    "interrupted": (homes.interrupted, {}),
    "rejoin": (homes.rejoin, {}),
    "other-config": (homes.other_config, {}),
    "schedule-free": (homes.schedule_free, {}),
    **{kind: (functools.partial(homes.pulled, kind=kind), {}) for kind in ("classifier", "sft", "dpo")},
}
OF_TRANSFORMERS |= sharded.CASES
CASES |= OF_TRANSFORMERS | lightning_sharded.CASES


def run(frameworks, cases):
    os.environ.update(rank_environment())
    multiprocessing.set_forkserver_preload(["tests.integrations.preload"])
    for case, framework in itertools.product(cases, frameworks):
        if case in {"lightning": OF_TRANSFORMERS, "transformers": lightning_sharded.CASES}[framework]:
            continue
        scenario, settings = CASES[case]
        with contextlib.ExitStack() as stack:
            scenario(Swarm(framework, stack, **settings))
        print(f"{framework} {case}: passed", flush=True)


if __name__ == "__main__":
    run(FRAMEWORKS, sys.argv[1:])

"""Runs plans on real peers, all at once, each on links of its own. It checks that the peers did synchronise."""

import contextlib
import os
import select
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from scripts.benchmarks.torchft import offline
from scripts.benchmarks.torchft.plans import PEERS, RTT_MS, STEP_SECONDS, TASK, Job, Landing, Link, Plan
from scripts.rig import netns
from scripts.rig.checks import require
from scripts.rig.processes import HANG_SECONDS, open_command

HEAD_START = 3.0  # seconds, for p2pavg's peers to find each other
STAGGER = 0.37  # seconds between the starts, so that races don't want the processor at the same moments
# A resolver may be a daemon outside the namespace. `ip netns exec` has given this shell mounts of its own.
_NO_RESOLVER = """set -e
mount --bind "$0" /etc/nsswitch.conf
[ ! -d /run/nscd ] || mount -t tmpfs none /run/nscd
exec "$@"
"""


class Entry(NamedTuple):
    plan: Plan
    link: Link


class Result(NamedTuple):
    seconds: float  # until the last peer's last step; if it was stopped, at the pace that it had
    loss: float | None  # None if it was stopped
    stalls: list[float]  # the seconds that each round added, on the peer that lost most
    overrun: float  # the share by which steps outlasted their pace, on a busy machine
    received: float  # bytes, by the mean peer


class _Launcher:
    """Its processes are all in namespaces with no route out, and inherit no proxy and no setting for telemetry."""

    def __init__(self, stack: contextlib.ExitStack, system: str, python: str, jobs: list[Job], limit: float) -> None:
        self._jobs, self._limit = jobs, limit
        self._file = file = jobs[0].examples.with_name(system)
        torch.save(jobs, file)
        (names := file.with_name("nsswitch.conf")).write_text("hosts: files\n")
        program = [python, "-m", "scripts.benchmarks.torchft.peers", system, file, limit]
        environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(Path(__file__).parents[3])}
        environment |= {"GLOO_SOCKET_IFNAME": "eth0", "TORCHFT_USE_OTEL": "false"}
        command = ["sh", "-c", _NO_RESOLVER, names, "nice", *program]  # so that the links never wait for the peers
        log = file.with_suffix(".log")
        self._process = stack.enter_context(open_command(command, log, host=jobs[0].hosts[0], environment=environment))

    def wait_until_ready(self) -> None:
        output = self._process.stdout
        self._require(select.select([output], [], [], HANG_SECONDS)[0] and output.readline())

    def start(self, when: float) -> None:
        os.write(self._process.stdin.fileno(), f"{when}\n".encode())

    def results(self) -> Iterator[tuple[netns.Host, Result]]:
        """By each race's first host."""
        self._require(not self._process.wait(self._limit + HANG_SECONDS))
        races = torch.load(self._file.with_suffix(".landings"), weights_only=False)
        for job, peers in zip(self._jobs, races, strict=True):
            yield job.hosts[0], judge(job.plan, peers, sum(host.traffic() for host in job.hosts) / PEERS)

    def _require(self, condition: object) -> None:
        require(condition, f"{self._file.name}'s peers failed:\n{self._file.with_suffix('.log').read_text()[-4000:]}")


def judge(plan: Plan, peers: list[list[Landing]], received: float) -> Result:
    """`peers` has each one's landings."""
    together = [each for each in zip(*peers, strict=False) if not each[0].is_end]  # some may have been stopped earlier
    require(together or not plan.landings, f"{plan} ended no round in time")
    for landings in together:
        values = torch.tensor([each.values for each in landings])
        apart = float((values - values[0]).abs().max())
        require(apart <= (1e-4 if plan.settings.alpha else 0), f"{plan}: peers differ at step {landings[0].step}")
    due = len(together) * plan.round_bytes * 2 * (PEERS - 1) / PEERS
    require(received >= due, f"{plan}: a peer received {received:.0f} bytes, and its rounds take {due:.0f}")
    lost = [max(each.seconds - each.computing for each in landings) for landings in together]
    stalls = [after - before for before, after in zip([0, *lost], lost, strict=False)]
    last = [each[-1] for each in peers]
    overrun = max(each.computing / (each.step * STEP_SECONDS) for each in last) - 1
    if all(each.is_end for each in last):
        loss = offline.held_out_loss(torch.tensor([each.values for each in last]))
        return Result(max(each.seconds for each in last), loss, stalls, overrun, received)
    later = stalls[1:] or stalls  # the first round is slower
    rest = (len(plan.landings) - len(stalls)) * sum(later) / len(later)
    return Result(plan.steps * STEP_SECONDS + lost[-1] + rest, None, stalls, overrun, received)


def race(entries: Sequence[Entry], torchft_python: str, limit: float) -> list[Result]:
    """Those that take more than `limit` seconds are stopped."""
    down, up = zip(*((it.link.down_mbit, it.link.up_mbit) for it in entries for _ in range(PEERS)), strict=True)
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(netns.long_links(len(down), mbit=down, up_mbit=up, rtt_ms=RTT_MS))
        examples = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="p2pavg-torchft-")), "examples")
        steps = max(each.plan.steps for each in entries)
        torch.save(torch.stack(offline.examples(PEERS, offline.RACE_SEED, steps)), examples)
        start = TASK.start(offline.RACE_SEED)
        jobs = [
            Job(each.plan, hosts[at * PEERS : (at + 1) * PEERS], start, examples, at * STAGGER)
            for at, each in enumerate(entries)
        ]
        launchers = [
            _Launcher(stack, system, python, own, limit)
            for system, python in (("p2pavg", sys.executable), ("torchft", torchft_python))
            if (own := [each for each in jobs if each.plan.settings.system == system])
        ]
        for each in launchers:
            each.wait_until_ready()
        for each in launchers:
            each.start(time.monotonic() + HEAD_START)
        results = dict(result for each in launchers for result in each.results())
    return [results[each.hosts[0]] for each in jobs]

"""A case's processes: a seed, the jobs, and the commands that an owner types."""

import contextlib
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from p2pavg import DHT
from p2pavg.net.access.text import generate_swarm_key
from scripts.campaigns.sites.layouts import Layout
from scripts.campaigns.sites.trainer import Peer, Recipe, Trainer, bits
from scripts.rig.checks import require
from scripts.rig.processes import HANG_SECONDS, open_seed
from scripts.rig.ranks import Job, hear, together


class _Meeting:
    """In place of a seed. It keeps no snapshots, and starts sooner."""

    def open(self) -> str:
        self._dht = DHT([], host_maddrs="127.0.0.1:0")
        return str(self._dht.get_visible_maddrs()[0])


class Swarm(contextlib.ExitStack):
    """Its files and logs go to `folder`, and its processes end with the `with` block."""

    address, run_id = "", "run"

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self._numbers = folder, itertools.count()
        folder.mkdir(parents=True, exist_ok=True)

    def open_meeting(self) -> None:
        """Peers that start from here on know nothing of the earlier ones."""
        self.address = self.enter_context(Job("meeting", 1, _Meeting, self.folder)).call("open")[0]

    def open_seed(self) -> None:
        folder = self.folder / f"seed-{next(self._numbers)}"
        (key := folder.with_suffix(".key")).write_text(generate_swarm_key())
        options = "--host-maddrs", "127.0.0.1:0", "--swarm-key-file", key
        seed = self.enter_context(open_seed(self.folder / "seed.log", *options, data_dir=folder))
        self.address = f"{seed.address}/key/{key.read_text()}"

    def open_job(self, layout: Layout) -> Job:
        return self.enter_context(Job(f"{next(self._numbers)}-{layout}", layout.ranks, Trainer, self.folder))

    def start(
        self, layouts: Sequence[Layout], recipe: Recipe, *, number: int = 0, seed: int = 0, **options: object
    ) -> list[Job]:
        """A job for each, which await each other. They are numbered from `number`."""
        if not self.address:
            self.open_meeting()
        jobs, options = [self.open_job(each) for each in layouts], {"expected_peers": len(layouts), **options}
        for at, (job, layout) in enumerate(zip(jobs, layouts, strict=True), number):
            job.send("start", Peer(self.address, self.run_id, recipe, layout, at, seed, options))
        hear(jobs)
        return jobs

    def command(self, *words: object) -> str:
        command = [sys.executable, "-m", "p2pavg", *map(str, words), "--initial-peers", self.address]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=HANG_SECONDS, check=False)
        require(not ended.returncode or (words[0] == "diagnose" and ended.stdout), f"p2pavg {words[0]}: {ended.stderr}")
        return ended.stdout

    def pull(self, *options: object) -> str:
        """The bits."""
        self.command("pull", "--run-id", self.run_id, *options, file := self.folder / "pulled.safetensors")
        return bits(load_file(file))

    def snapshots(self) -> list[dict[str, Any]]:
        runs = json.loads(self.command("runs", "--json"))["runs"]
        return [each for run in runs if run["run_id"] == self.run_id for each in run["snapshots"]]


def agreed(jobs: Sequence[Job], method: str, *arguments: object) -> Any:
    """What all their ranks answer."""
    answers = together(jobs, method, *arguments)
    told = "; ".join(f"{job.name} has {each}" for job, each in zip(jobs, answers, strict=True))
    require(all(each == answers[0][0] for job in answers for each in job), f"after {method}, {told}")
    return answers[0][0]


def stop(jobs: Sequence[Job]) -> None:
    together(jobs, "stop")
    for each in jobs:
        each.kill()


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        require(time.monotonic() < deadline, f"{what} didn't come in {HANG_SECONDS:g} s")
        time.sleep(0.5)

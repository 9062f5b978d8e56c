"""Real seeds, and forked programs that know nothing but a seed's address and key, in network namespaces."""

import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from p2pavg.net.access.text import generate_swarm_key
from scripts.rig import netns
from scripts.rig.checks import require
from scripts.rig.processes import Process, open_seed

PORT = 7000


class Sites(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.log, self._key_file, self._key = folder / "log", folder / "swarm.key", generate_swarm_key()
        self._seeds: list[str] = []
        require(not (lack := netns.missing(nat=True, long=True)), f"a NAT {lack}")
        self._key_file.write_text(self._key)
        self.log.touch()
        self._log_start = self.log.stat().st_size

    def seed(self, host: netns.Host) -> subprocess.Popen:
        """A `p2pavg dht` that keeps no snapshots, so that its traffic and memory are those of a relay."""
        options = ["--host-maddrs", f"0.0.0.0:{PORT}", "--swarm-key-file", self._key_file]
        seed = self.enter_context(open_seed(self.log, *options, "--initial-peers", *self._seeds, host=host))
        self._seeds.append(f"{host.ip}:{PORT}")
        return seed.process

    def start(self, name: str, host: netns.Host, function: Callable, *arguments: object) -> Process:
        """Runs `function(pipe, dht_options, *arguments)`."""
        options = {"initial_peers": list(self._seeds), "swarm_key": self._key, "name": name}
        return self.enter_context(Process(name, function, options, *arguments, host=host, log=self.log))

    def logged(self, text: str) -> list[str]:
        return [line for line in self.log.read_bytes()[self._log_start :].decode().splitlines() if text in line]

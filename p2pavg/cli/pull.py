"""`p2pavg pull`: write a run's shared weights to a safetensors file, once or as the run goes on."""

from __future__ import annotations

import argparse
import contextlib
import functools
import logging
import signal
from pathlib import Path
from time import sleep
from typing import TYPE_CHECKING

from rich import progress
from rich.console import Console

from p2pavg.cli import options
from p2pavg.cli.options import UsageError, check_writable, replacing, usage_errors
from p2pavg.dht import DHT
from p2pavg.dht.settings import read_initial_peers
from p2pavg.errors import P2PAvgError, ShutdownError

if TYPE_CHECKING:
    from p2pavg.optim.reading import ModelSnapshot
    from p2pavg.run.lineage import Lineage

logger = logging.getLogger(__name__)

TIMEOUT = 60.0
POLL_SECONDS = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="the .safetensors file to write or replace")
    options.add_swarm_options(parser)
    parser.add_argument("--run-id", required=True, metavar="RUN", help="the run_id that the trainers were given")
    parser.add_argument(
        "--every", type=options.count, metavar="EPOCHS", help="write it again after so many epochs, until interrupted"
    )
    options.add_seconds(parser, "--timeout", TIMEOUT, "how long to wait for a peer that serves the run")


def run(arguments: argparse.Namespace) -> int:
    peers = arguments.initial_peers
    if arguments.file is None and peers and peers[-1].endswith(".safetensors"):  # that option takes all that follows
        arguments.file = peers.pop()
    if not arguments.file:
        raise UsageError("give the FILE to write, such as model.safetensors")
    if not arguments.run_id:
        raise UsageError("--run-id is empty")
    check_writable(arguments.file, as_draft=True)
    with usage_errors():
        if not read_initial_peers(peers):
            raise UsageError("give --initial-peers or $P2PAVG_INITIAL_PEERS")
        dht = DHT(
            peers,
            start=False,
            client_mode=True,
            name="p2pavg pull",  # so that nobody takes it for a trainer that has left
            swarm_key=options.swarm_key(arguments),
            proxy=arguments.proxy,
            startup_timeout=arguments.timeout,
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no draft is left behind
    with contextlib.suppress(*([KeyboardInterrupt] if arguments.every else [])):
        puller = _Puller(dht, arguments)
        with dht:
            puller.pull()
            if arguments.every:
                puller.follow(arguments.every)
    return 0


class _Puller:
    def __init__(self, dht: DHT, arguments: argparse.Namespace) -> None:
        try:
            from p2pavg.optim.reading import Reader
        except ImportError as error:
            raise UsageError(f"this needs all of p2pavg, and not a seed's install: {error}") from None
        self._service, self._file, self._run_id = dht._service, arguments.file, arguments.run_id
        self._reader = functools.partial(Reader, run_id=arguments.run_id, timeout=arguments.timeout)
        self._epoch = 0  # of the file

    def pull(self) -> None:
        console = Console(stderr=True)
        columns = "{task.description}", progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
        with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Downloading", total=None, visible=False)

            def show(arrived: int, total: int) -> None:
                bar.update(task, completed=arrived, total=total, visible=True)

            snapshot = self._service.run(lambda kademlia: self._reader(kademlia).fetch(show))
        with replacing(self._file) as draft:
            size = _save(snapshot, self._run_id, draft)
        self._epoch = snapshot.epoch
        logger.info("Wrote epoch %d of %r to %s: %.1f MB", snapshot.epoch, self._run_id, self._file, size / 1e6)

    def follow(self, every: int) -> None:
        """It outlasts the run, which may be started again."""
        last: Lineage | None = None
        while True:
            sleep(POLL_SECONDS)
            try:
                now = self._service.run(lambda kademlia: self._reader(kademlia).find())
                begun_anew = last is not None and (now.root != last.root or now.epoch < self._epoch - 1)
                if begun_anew or now.epoch >= self._epoch + every:
                    self.pull()
                last = now
            except ShutdownError:
                raise
            except P2PAvgError as error:
                logger.warning("%s stays at epoch %d: %s", self._file, self._epoch, error)


def _save(snapshot: ModelSnapshot, run_id: str, path: Path) -> int:
    """Return the file's size."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    metadata = {"format": "pt", "run_id": run_id, "epoch": str(snapshot.epoch), "samples": str(snapshot.samples)}
    path.touch()
    mode = path.stat().st_mode  # safetensors would let only the owner read it
    try:
        save_file({name: each.contiguous() for name, each in snapshot.tensors.items()}, path, metadata)
    except (SafetensorError, KeyError, ValueError) as error:  # a full disk, or a dtype that the format lacks
        raise OSError(None, f"safetensors says {error}") from None
    path.chmod(mode)
    return path.stat().st_size

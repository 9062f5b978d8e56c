"""`p2pavg pull`: write a run's shared weights to a file or a folder, once or as the run goes on."""

from __future__ import annotations

import argparse
import contextlib
import functools
import logging
import os
import signal
from typing import TYPE_CHECKING

from p2pavg.cli import options
from p2pavg.cli.model_files import Destination
from p2pavg.cli.options import UsageError
from p2pavg.dht import DHT
from p2pavg.net.address import split_keys
from p2pavg.net.files import expand
from p2pavg.progress import transfer_bar
from p2pavg.run.keeping.follower import POLL_SECONDS, Follower
from p2pavg.run.keeping.reader import NotServedError
from p2pavg.runtime import wait_until_done
from p2pavg.state.download import NoStateError, OnProgress

if TYPE_CHECKING:
    from p2pavg.optim.reading import Reader, Reading
    from p2pavg.run.lineage import Lineage

logger = logging.getLogger(__name__)

TIMEOUT = 60.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    explanation = "a .safetensors file to write or replace; or a folder/, for what from_pretrained loads"
    parser.add_argument("path", nargs="?", metavar="PATH", help=explanation)
    options.add_swarm_options(parser)
    parser.add_argument(
        "--run-id", type=options.run_id, required=True, metavar="RUN", help="the run_id that the trainers were given"
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--every", type=options.count, metavar="EPOCHS", help="write it again after so many epochs, until the run ends"
    )
    which.add_argument(
        "--epoch",
        type=functools.partial(options.count, least=0),
        metavar="N",
        help="a seed's snapshot of that epoch, as `p2pavg runs --run-id RUN` lists them",
    )
    parser.add_argument(
        "--generation",
        type=functools.partial(options.count, least=0),
        metavar="G",
        help="a seed's snapshot from that history, such as one that a rollback has undone",
    )
    options.add_seconds(parser, "--timeout", TIMEOUT, "how long to wait for a peer that serves the run")


def run(arguments: argparse.Namespace) -> int:
    peers = arguments.initial_peers
    if arguments.path is None and peers and _is_path(peers[-1]):  # that option takes all that follows
        arguments.path = peers.pop()
    if not arguments.path:
        raise UsageError("give the PATH to write, such as model.safetensors or model/")
    if arguments.every and arguments.generation is not None:
        raise UsageError("--every follows the present history, so it doesn't go with --generation")
    destination, dht = Destination(arguments.path, arguments.run_id), options.client(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no draft is left behind
    with contextlib.suppress(*([KeyboardInterrupt] if arguments.every else [])):
        try:
            from p2pavg.optim.reading import Reader
        except ImportError as error:
            raise UsageError(f"this needs all of p2pavg, and not a seed's install: {error}") from None
        with dht:
            reader = Reader(
                dht._service.wait(), arguments.run_id, arguments.timeout, arguments.epoch, arguments.generation
            )
            if arguments.every:
                _follow(dht, reader, destination, arguments.every)
            else:
                destination.write(_fetch(dht, reader))
    return 0


def _is_path(word: str) -> bool:
    """Hivemind's addresses look like paths too, and may end in a slash."""
    if split_keys(word)[1]:
        return False
    is_folder = word.endswith(os.sep) and not word.startswith(("/ip4/", "/ip6/", "/dns"))
    return word.endswith(".safetensors") or is_folder or expand(word).is_dir()


def _fetch(dht: DHT, reader: Reader, also: OnProgress = lambda arrived, total: None) -> Reading:
    with transfer_bar("Downloading") as show:

        def on_progress(arrived: int, total: int) -> None:
            show(arrived, total)
            also(arrived, total)

        return dht._service.run(lambda _: reader.fetch(on_progress))


def _follow(dht: DHT, reader: Reader, destination: Destination, every: int) -> None:
    follower = Follower(reader, every, destination.read_mark())
    polling = dht._service.submit(lambda _: follower.poll())  # it ends with the DHT

    def wait(taken: Lineage | None) -> bool:
        waiting = dht._service.submit(lambda _: follower.wait(taken))
        while not wait_until_done(waiting, POLL_SECONDS):
            if polling.done():
                polling.result()  # which raises why
        return waiting.result()

    taken: Lineage | None = None
    while wait(taken):
        taken = None
        try:
            reading = _fetch(dht, reader, follower.on_progress)
        except (NotServedError, NoStateError) as error:
            logger.warning("%s stays as it is: %s", destination.name, error)
            continue
        if not follower.is_lesser(reading.lineage):  # those who had a better one may have gone meanwhile
            destination.write(reading)
            taken = reading.lineage
        del reading  # so that its memory is free for the next
    logger.info("Run %r has finished, and %s has its final model", reader.run_id, destination.name)

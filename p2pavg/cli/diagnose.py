"""`p2pavg diagnose`: crawl a swarm, and report how its runs are doing and what is wrong with it."""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
from time import sleep

from msgspec.structs import replace
from rich.console import Console

from p2pavg.cli import options
from p2pavg.cli.options import UsageError, check_writable, read_file, usage_errors, write_file
from p2pavg.dht import keys
from p2pavg.dht.settings import read_initial_peers, read_proxy
from p2pavg.diagnose.diagnosis import TIME_LIMIT, TIMEOUT, Survey
from p2pavg.diagnose.model import Diagnosis, Severity, from_json, to_json
from p2pavg.diagnose.monitor import Monitor
from p2pavg.diagnose.views.dot import to_dot
from p2pavg.diagnose.views.page import to_html
from p2pavg.diagnose.views.terminal import report
from p2pavg.net.files import plain_text
from p2pavg.net.host.system import System
from p2pavg.runtime import Runtime

MAX_FILE = 1 << 30
PIPED_WIDTH = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_swarm_options(parser)
    parser.add_argument("--from", dest="saved", metavar="FILE", help="show a saved --json diagnosis, and don't crawl")
    parser.add_argument("--probe", action="store_true", help="have the peers test their links for reach and speed")
    view = parser.add_mutually_exclusive_group()
    view.add_argument("--json", action="store_true", help="print one JSON object instead of the report")
    view.add_argument("--dot", action="store_true", help="print the peer graph for Graphviz instead of the report")
    parser.add_argument("--html", metavar="FILE", help="also save a page that needs no network")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--watch", action="store_true", help="repeat until interrupted")
    options.add_http(mode.add_argument)
    options.add_seconds(parser, "--interval", options.CRAWL_INTERVAL, "between crawls, with --watch or --http")
    options.add_seconds(parser, "--timeout", TIMEOUT, "for one peer to answer")
    options.add_seconds(parser, "--time-limit", TIME_LIMIT, "for the whole crawl, and again for the probes")


def run(arguments: argparse.Namespace) -> int:
    if arguments.http and (arguments.json or arguments.dot or arguments.html or arguments.saved):
        raise UsageError("--http serves a live crawl, so it doesn't go with --json, --dot, --html or --from")
    if arguments.saved and (arguments.initial_peers or arguments.probe or arguments.watch):
        raise UsageError("--from doesn't crawl, so it doesn't go with --initial-peers, --probe or --watch")
    if arguments.html:
        check_writable(arguments.html)
    if arguments.saved:
        return _show(_load(arguments.saved), arguments)
    survey = _survey(arguments)
    if not (arguments.http or arguments.watch):
        return _show(_look(Monitor(survey, asks_seeds=bool(arguments.html or arguments.json))), arguments)
    with contextlib.suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        (_serve if arguments.http else _watch)(survey, arguments)
    return 0


def _survey(arguments: argparse.Namespace) -> Survey:
    with usage_errors():
        initial_peers, in_addresses = read_initial_peers(arguments.initial_peers)
        if not initial_peers:
            raise UsageError("give --initial-peers, $P2PAVG_INITIAL_PEERS or --from")
        key, proxy = keys.read_given(options.swarm_key(arguments), in_addresses).key, read_proxy(arguments.proxy)
        if not key.psk:
            keys.refuse_beyond_loopback(initial_peers)
    return Survey(initial_peers, key, arguments.probe, arguments.timeout, arguments.time_limit, proxy)


def _load(name: str) -> Diagnosis:
    if len(data := read_file(name, MAX_FILE + 1)) > MAX_FILE:
        raise UsageError(f"can't read {name}: it is larger than any diagnosis")
    try:
        return from_json(plain_text(data).encode())
    except ValueError as error:
        raise UsageError(f"can't read {name}: {error}") from None


def _show(diagnosis: Diagnosis, arguments: argparse.Namespace) -> int:
    if arguments.html:
        write_file(arguments.html, to_html(diagnosis))
    if arguments.watch:  # its lines are the history
        diagnosis = replace(diagnosis, history=())
    if arguments.json or arguments.dot:
        _print(to_json(diagnosis) + b"\n" if arguments.json else to_dot(diagnosis).encode())
    elif (console := Console(highlight=False)).is_terminal:
        if arguments.watch:
            console.clear()
        console.print(report(diagnosis, console.width))
    else:
        console = Console(highlight=False, width=PIPED_WIDTH)
        with console.capture() as captured:
            console.print(report(diagnosis, PIPED_WIDTH))
        lines = [line.rstrip() for line in captured.get().splitlines()] + [""] * arguments.watch
        _print("".join(f"{line}\n" for line in lines).encode(console.encoding, "backslashreplace"))
    return int(diagnosis.count(Severity.ERROR) > 0)


def _print(data: bytes) -> None:
    if sys.stdout:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def _look(monitor: Monitor) -> Diagnosis:
    return Runtime.get().run(monitor.look, System())


def _watch(survey: Survey, arguments: argparse.Namespace) -> None:
    monitor = Monitor(survey, asks_seeds=bool(arguments.html))
    while True:
        _show(_look(monitor), arguments)
        sleep(arguments.interval)


def _serve(survey: Survey, arguments: argparse.Namespace) -> None:
    from p2pavg.diagnose import server

    with server.serving(arguments.http, server.crawling(survey), arguments.interval, survey.key):
        while True:
            sleep(1)

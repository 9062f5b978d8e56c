"""Times whole step() calls of p2pavg beside gloo and Hivemind, checks every result, and writes a table and a chart.

    python3 -m venv ~/hivemind
    ~/hivemind/bin/pip install torch==2.13.0 hivemind==1.1.12 'numpy<2.4'
    sudo scripts/benchmark rounds --hivemind ~/hivemind/bin/python

All cases take about 35 minutes and 14 GiB. Without --hivemind that system is left out. Shaped links need root and
iproute2, and long links also a C++ compiler. A case that can't run is skipped, with the reason.

Each peer is a process with one torch thread. Within a case the systems take turns, round by round. A round lasts from
the moment when all peers call step() until the last one returns, so it includes matchmaking, the check for NaNs and the
commit. Figures are medians, without the first round or two. Every round has new N(0, 1) inputs, every value of every
result is checked against the true mean, and p2pavg's peers must also agree on a checksum of their bits.

    p2pavg     has fixed group sizes and a swarm key, uses TCP unless it is `same-host`, and otherwise has its defaults
    gloo       runs one asynchronous all_reduce for each tensor, and divides
    hivemind   has the same group sizes, min_matchmaking_time=1 and part_size_bytes=2**20
    tcp-N      moves as many bytes as an all-reduce, between all pairs at once, on N connections that it keeps

No system is told a bandwidth. Shaped links are network namespaces with tbf in both directions and a queue of 50 ms.
Long links pass through scripts/rig/longlink.cpp, which delays, shapes and loses packets, and queues one round trip;
`scripts/benchmark links` checks what it delivers. A rate includes packet headers, so TCP delivers at most 95.6% of it.
"""

import argparse
import contextlib
import dataclasses
import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from scripts.benchmarks.rounds import chart, report
from scripts.benchmarks.rounds.cases import CASES
from scripts.benchmarks.rounds.runner import open_launcher, run_case
from scripts.rig import netns
from scripts.rig.arguments import make_parser


def parse_arguments() -> argparse.Namespace:
    systems = sorted({system for case in CASES.values() for system in case.systems})
    parser = make_parser("benchmark rounds", __doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--systems", nargs="+", choices=systems, default=systems)
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds of each system (default: %(default)s)")
    parser.add_argument("--hivemind", metavar="PYTHON", help="the interpreter of an environment that has Hivemind")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="(default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.hivemind and not shutil.which(arguments.hivemind):
        parser.error(f"--hivemind: {arguments.hivemind} is not a program")
    return arguments


def measure(arguments: argparse.Namespace) -> report.Results:
    results = {}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ours = stack.enter_context(open_launcher("p2pavg", sys.executable, folder))
        launchers = {system: ours for system in arguments.systems if system != "hivemind"}
        if arguments.hivemind and "hivemind" in arguments.systems:
            python = str(Path(shutil.which(arguments.hivemind)).absolute())
            launchers["hivemind"] = stack.enter_context(open_launcher("hivemind", python, folder))
        for name in arguments.cases:
            case = CASES[name]
            if case.needs_namespaces and (reason := netns.missing(long=bool(case.rtt_ms))):
                print(f"{case.title}: skipped, it {reason}", file=sys.stderr)
                continue
            chosen = {system: launchers[system] for system in case.systems if system in launchers}
            results[name] = run_case(case, chosen, arguments.rounds, folder)
            for system, result in results[name].items():
                times = [" ".join(f"{seconds:.3f}" for seconds in each) for each in (result.warmups, result.seconds)]
                print(f"{case.title}: {system}: ({times[0]}) {times[1]}", file=sys.stderr)
            save(results, arguments.out)  # so that an interrupted run keeps what it has
    return results


def save(results: report.Results, folder: Path) -> None:
    (folder / "results.json").write_text(json.dumps(results, default=dataclasses.asdict, indent=1))
    (folder / "results.md").write_text(report.render(results))
    (folder / "results.svg").write_text(chart.render(results))


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that peers and namespaces are cleaned up
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = measure(arguments)
    print(report.render(results))
    return any(result.failure for case in results.values() for result in case.values())


if __name__ == "__main__":
    sys.exit(main())

"""Sharded sites of 1 to 4 ranks, as real processes with gloo on loopback, through the public API.

    scripts/campaign sites
    scripts/campaign sites 'life-*' layout-hsdp4

    life, kill        sites of 1, 2 and 3 ranks train together through a join, a kill and a resume at another size
    layout, setting   with the same updates, a site has a plain peer's bits after every step
    resume, signal    a checkpoint repeats the unbroken run, at another number of ranks too
    idle, handover, rollback    joiners, readers and seeds get a plain peer's state from a site, and it gets theirs
    exit              under torchrun, each way to end the program is clean, and hands the state over

It exits with 1 if a case fails, and keeps that one's logs.
"""

import fnmatch
import shutil
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch._dynamo  # torch's optimizers import it on first use, which each rank would repeat

from scripts.campaigns.sites.cases import list_cases
from scripts.campaigns.sites.swarm import Swarm
from scripts.rig.arguments import make_parser
from scripts.rig.checks import CheckError
from scripts.rig.processes import unwind_on_sigterm


def main() -> None:
    parser, cases = make_parser("campaign sites", __doc__), list_cases()
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="CASE", help="names, or patterns with *")
    parser.add_argument("--list", action="store_true", help="only print the cases' names")
    arguments = parser.parse_args()
    if unknown := [each for each in arguments.patterns if not fnmatch.filter(cases, each)]:
        parser.error(f"there is no case {unknown[0]}; --list prints them")
    names = [name for name in cases if any(fnmatch.fnmatch(name, each) for each in arguments.patterns)]
    if arguments.list:
        print(*names, sep="\n")
        return
    unwind_on_sigterm()
    torch.set_num_threads(1)
    failed = []
    for name in names:
        folder, began = Path(tempfile.mkdtemp(prefix=f"p2pavg-{name}-")), time.monotonic()
        try:
            with Swarm(folder) as swarm:
                cases[name](swarm)
        except CheckError as error:
            failed.append(name)
            print(f"{name}: FAILED: {error}\n    The logs are in {folder}", flush=True)
        else:
            shutil.rmtree(folder)
            print(f"{name}: passed in {time.monotonic() - began:.0f} s", flush=True)
    if failed:
        sys.exit(f"FAILED: {len(failed)} of {len(names)} cases: {' '.join(failed)}")
    print(f"All {len(names)} cases passed")


if __name__ == "__main__":
    main()

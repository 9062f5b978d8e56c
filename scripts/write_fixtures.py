"""Has a release of p2pavg store something, for tests/test_stored.py to open with every later one.

Run it with the Python in which that release is installed: `RELEASE/.venv/bin/python scripts/write_fixtures.py NAME...`.
Each name is a program of tests/stored/. It never replaces a fixture.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import re
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

import p2pavg  # before this clone is on the path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.optim.torchrun import rank_environment
from tests.stored import FIXTURES, RESUMED
from tests.stored.frameworks import FRAMEWORKS
from tests.stored.loops import LOOPS, SITES
from tests.stored.outputs import OUTPUTS
from tests.stored.sharded_lightning import SHARDED_LIGHTNING

PROGRAMS = LOOPS | SITES | FRAMEWORKS | SHARDED_LIGHTNING | OUTPUTS


def store_and_resume(name: str, rank: int) -> None:
    """The folder's path is relative, since some formats record it."""
    if name in SITES:
        os.environ.update(rank_environment())
        dist.init_process_group("gloo", init_method=Path("rendezvous").resolve().as_uri(), rank=rank, world_size=2)
    unbroken = PROGRAMS[name].store(folder := Path(name))
    resumed = PROGRAMS[name].resume(folder)
    if any(resumed[key] != value for key, value in unbroken.items()):
        sys.exit(f"{name}: this release itself doesn't resume as its unbroken run went on:\n{resumed}\n{unbroken}")
    if rank == 0:
        lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in resumed.items())
        (folder / RESUMED).write_text(f"{{\n{lines}\n}}\n")


def mentions(file: Path, text: str) -> bool:
    """A host's name has to stand alone, since a short one is in any long run of base64."""
    pattern = re.escape(text) if text.startswith("/") else rf"\b{re.escape(text)}\b"
    return re.search(pattern.encode(), file.read_bytes()) is not None


def write(name: str, target: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path(name).mkdir()
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=store_and_resume, args=(name, rank)) for rank in range(2 if name in SITES else 1)]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()
        if any(each.exitcode for each in ranks):
            sys.exit(f"{name} has failed")
        local = [scratch, sys.prefix, str(Path(p2pavg.__file__).parent), str(FIXTURES.parents[1]), socket.gethostname()]
        for file in filter(Path.is_file, Path(name).rglob("*")):
            if found := [each for each in local if mentions(file, each)]:
                sys.exit(f"{file} names this machine: {found}")
        shutil.copytree(name, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=PROGRAMS, metavar="NAME", help=", ".join(PROGRAMS))
    targets = {name: FIXTURES / p2pavg.__version__ / name for name in parser.parse_args().names}
    if written := [str(each) for each in targets.values() if each.exists()]:
        parser.error(f"a fixture is never written again: {', '.join(written)}")
    for name, target in targets.items():
        write(name, target)
        print(f"{Path(p2pavg.__file__).parent} wrote {target}")


if __name__ == "__main__":
    main()

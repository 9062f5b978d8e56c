"""Real processes, signals and sockets, on Linux. Exits with 1 at the first broken promise, and keeps the peers' log.

    steady     500 rounds of 4 peers, with jittered arrivals and busy interpreters, must lose no peer
    faults     216 faults: no survivors may disagree or hang, and every exclusion must have the right name and reason
    training   200 faults against real trainers, blocking and streaming: after each, the others must have their old
               pace within one timeout, and in the end all must have the same bits
    recovery   the time from a kill, and from a freeze, to the survivors' mean, 3 times for each role
    gil        a peer that holds the GIL for 40 s between rounds must be awaited
    nat        two peers behind a real NAT, with one that is dialable and then without, for 20 rounds each
    homes      trainers in three homes, which know only a seed: punched, then relayed, and the death of the seeds
    circuits   a relay's rate, bytes and memory, the time to a route at 100 ms, and a router that forgets (5 minutes)
    leaks      memory and descriptors must stay flat over 1,000 rounds, half of them aborted
    keeper     100 kills of a seed while it writes a snapshot: it must then serve all that it had listed, bit for bit
    orders     a first seed's key and token; then 16 revocations and rollbacks by the real commands: a guest must be out
               within one timeout and for good, and every trainer must take the snapshot's bits

`nat`, `homes`, `circuits` and `orders` need root and nftables.
As root, `faults` and `training` give each peer a network namespace and also make partitions. Nothing else is
listened on or dialled but loopback. A seed fixes the faults and their moments, though not the kernel's scheduling. On a
machine so loaded that peers log stalls which no fault caused, raise --peer-timeout.
"""

import gc
import shutil
import sys
import tempfile
import time
from pathlib import Path

import torch

from scripts.campaigns.soak import circuits, faults, homes, keeper, modes, orders, training
from scripts.rig.arguments import make_parser
from scripts.rig.checks import CheckError
from scripts.rig.processes import unwind_on_sigterm

MODES = {
    "steady": modes.run_steady,
    "faults": faults.run_campaign,
    "training": training.run_campaign,
    "recovery": modes.run_recovery,
    "gil": modes.run_gil,
    "nat": modes.run_nat,
    "homes": homes.run,
    "circuits": circuits.run,
    "leaks": modes.run_leaks,
    "keeper": keeper.run,
    "orders": orders.run,
}


def main() -> int:
    parser = make_parser("campaign soak", __doc__)
    parser.add_argument("mode", choices=[*MODES, "all"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, help="instead of the mode's number above")
    parser.add_argument(
        "--peer-timeout", type=float, help="default: 5 s for `faults`, `training` and `orders`, or the library's"
    )
    kinds = dict.fromkeys([*faults.REASONS, *training.KINDS])
    parser.add_argument("--kinds", nargs="+", choices=kinds, metavar="KIND", help=", ".join(kinds))
    options = parser.parse_args()
    if options.count is not None and options.count < (100 if options.mode in ("leaks", "all") else 1):
        parser.error("--count must be at least 1, and 100 for `leaks`")
    unwind_on_sigterm()
    torch.set_num_threads(1)
    gc.freeze()  # the peers are forked, and their collector needn't walk torch
    for name in MODES if options.mode == "all" else [options.mode]:
        folder, started = Path(tempfile.mkdtemp(prefix="p2pavg-soak-")), time.monotonic()
        try:
            MODES[name](options, folder)
        except CheckError as error:
            print(f"\nFAIL {name}, seed {options.seed}: {error}\nThe peers' log is {folder / 'log'}")
            return 1
        shutil.rmtree(folder)
        print(f"PASS {name}, seed {options.seed}, in {time.monotonic() - started:.0f} s", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())

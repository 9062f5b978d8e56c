"""Crosses torch optimizers with roles, dtypes, memory formats, schedulers, scalers and wrappers, in the simulator.

In each cell a lone peer, a joiner and a resumed peer must end as plain torch does, or the constructor must refuse.
Then, with every inner optimizer at hand, two peers with complementary data must both learn all of it.
"""

import functools
import logging
import sys
import time
from collections import Counter

import torch

from scripts.rig.arguments import make_parser
from tests.optim import conformance, own_weights


def main() -> int:
    parser = make_parser("campaign conformance", __doc__)
    parser.add_argument(
        "--depth", type=int, default=3, choices=range(1, 8), help="axes to cross wholly; the others are drawn. 7 is all"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="cells whose description has this text")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    verdicts: Counter[str] = Counter()
    checks = {
        str(cell): functools.partial(conformance.check, cell)
        for cell in conformance.covering(arguments.depth, arguments.seed)
    }
    for name in own_weights.EVERY:
        for start in ((torch.float32, 0.0), (torch.bfloat16, 0.3)):
            checks[f"two halves, {name}, {start[0]}"] = functools.partial(own_weights.check, name, *start)
    for title, check in checks.items():
        if arguments.only in title:
            try:
                verdicts[check()] += 1
            except Exception as error:
                verdicts["WRONG"] += 1
                print(f"WRONG {title}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
    print(
        ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()),
        f"in {time.process_time():.0f} s of CPU",
    )
    return int("WRONG" in verdicts)


if __name__ == "__main__":
    sys.exit(main())

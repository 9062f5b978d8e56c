"""Checks that training through p2pavg leaves what it should, in five parts.

optimizers  Crosses torch optimizers with roles, dtypes, memory formats, schedulers, scalers and wrappers. In each cell
            a lone peer, a joiner and a resumed peer must end as plain torch does, or the constructor must refuse.
halves      With every inner optimizer at hand, two peers with complementary data must both learn all of it.
writes      With each of those, what is written to the model must last as if the weights had begun there.
models      Trains ResNets, a moving average, a momentum teacher and a LoRA classifier. Peers with different data and a
            reader must end with the same state_dict() and outputs, bit for bit, and the model must have learned.
trl         The same for TRL's SFTTrainer and DPOTrainer, as real processes. The other parts run in the simulator.
"""

import logging
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch

from scripts.rig.arguments import make_parser
from tests.integrations import tuners
from tests.optim import conformance, models, own_weights

PARTS = ("optimizers", "halves", "writes", "models", "trl")
Check = Callable[[], str]


def main() -> int:
    parser = make_parser("campaign conformance", __doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="(default: all)")
    parser.add_argument(
        "--depth", type=int, default=3, choices=range(1, 8), help="axes to cross wholly; the others are drawn. 7 is all"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="cells whose description has this text")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    wrong = 0
    for part in arguments.parts:
        began, checks = time.monotonic(), _checks(part, arguments.depth, arguments.seed)
        verdicts = Counter(_judge(title, check) for title, check in checks.items() if arguments.only in title)
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
        print(f"{part}: {counts or 'none'} in {time.monotonic() - began:.0f} s", flush=True)
        wrong += verdicts["WRONG"]
    return int(wrong > 0)


def _checks(part: str, depth: int, seed: int) -> dict[str, Check]:
    if part == "optimizers":
        return {str(cell): partial(conformance.check, cell) for cell in conformance.covering(depth, seed)}
    if part == "halves":
        return {
            f"two halves, {name}, {start[0]}": partial(own_weights.check, name, *start)
            for name in own_weights.EVERY
            for start in ((torch.float32, 0.0), (torch.bfloat16, 0.3))
        }
    if part == "writes":
        return {
            f"a write, {name}, {dtype}": partial(own_weights.check_write, name, dtype)
            for name in own_weights.EVERY
            for dtype in (torch.float32, torch.bfloat16)
        }
    cases = models if part == "models" else tuners
    return {str(case): partial(cases.check, case) for case in cases.every_case()}


def _judge(title: str, check: Check) -> str:
    try:
        return check()
    except Exception as error:
        print(f"WRONG {title}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
        return "WRONG"


if __name__ == "__main__":
    sys.exit(main())

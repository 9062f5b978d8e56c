"""What is compared: each system at its best settings and at the other's, and at p2pavg's defaults."""

from dataclasses import replace

from scripts.benchmarks.torchft.plans import Settings
from scripts.benchmarks.torchft.search import AXES

_BUT_BITS = [each for each in AXES if each != "bits"]


def _starts(system: str, bits: int) -> list[Settings]:
    return [Settings(system, epochs, fragments, overlap=1, bits=bits) for epochs, fragments in ((12, 4), (3, 8))]


SEARCHES = {  # where each starts, and what it may change
    "p2pavg": (_starts("p2pavg", 4), list(AXES)),
    "torchft": (_starts("torchft", 32), _BUT_BITS),
    "torchft-8bit": (_starts("torchft", 8), _BUT_BITS),
    "p2pavg-defaults": ([Settings("p2pavg", 6)], ["epochs"]),  # the inner steps have no default
}
BEST = {  # what they found
    "even": {
        "p2pavg": Settings("p2pavg", 24, 4, overlap=1, rate=1.2, momentum=0.5, bits=4),
        "torchft": Settings("torchft", 12, 4, overlap=1, rate=1.2),
        "torchft-8bit": Settings("torchft", 16, 4, overlap=0.75, rate=1.2, bits=8),
        "p2pavg-defaults": Settings("p2pavg", 6),
    },
    "asymmetric": {
        "p2pavg": Settings("p2pavg", 12, 4, overlap=1, rate=1.4, bits=4),
        "torchft": Settings("torchft", 3, 8, overlap=1, rate=1.2),
        "torchft-8bit": Settings("torchft", 6, 8, overlap=1, rate=1.2, bits=8),
        "p2pavg-defaults": Settings("p2pavg", 2),
    },
}


def rows(best: dict[str, Settings]) -> dict[str, Settings]:
    return {
        **{name: best[name] for name in ("p2pavg", "torchft", "torchft-8bit")},
        "p2pavg-as-torchft": replace(best["torchft"], system="p2pavg"),
        "torchft-as-p2pavg": replace(best["p2pavg"], system="torchft", bits=32),
        "p2pavg-defaults": best["p2pavg-defaults"],
        "torchft-as-defaults": replace(best["p2pavg-defaults"], system="torchft"),
    }
